//! `dryfit check`

use std::path::PathBuf;

use clap::{Arg, ArgAction, ArgMatches, Command, value_parser};

use super::view::{self, Markdown, Page};
use super::{Answer, flags};
use crate::error::{Located, Result};
use crate::planning::check::Options;
use crate::units::Share;
use crate::{Scenario, Simulator};

const EXAMPLES: &str =
    "A scenario file has `model` and flags of `dryfit run` as keys, and may have a [check] table of \
    tolerances and limits. Any flag of `dryfit run` overrides every file.

Examples:
  dryfit check scenarios/*.toml --update
  dryfit check scenarios/*.toml --tolerance 2% --markdown";

/// The flags that `diff` has too.
pub fn with_comparison(command: Command, tolerance_help: &'static str) -> Command {
    command
        .args_override_self(true)
        .arg(
            Arg::new("tolerance")
                .long("tolerance")
                .value_name("SHARE")
                .allow_hyphen_values(true)
                .help(tolerance_help),
        )
        .arg(flags::json())
        .arg(flags::switch("markdown", "Print Markdown, for a pull request").conflicts_with("json"))
}

pub fn tolerance(matches: &ArgMatches) -> Result<Option<Share>> {
    matches
        .get_one::<String>("tolerance")
        .map(|text| text.parse())
        .transpose()
        .at(|| "--tolerance")
}

pub fn define(command: Command) -> Command {
    let files = Arg::new("files")
        .value_name("SCENARIO.toml")
        .required(true)
        .num_args(1..)
        .value_parser(value_parser!(PathBuf));
    let update = Arg::new("update")
        .long("update")
        .action(ArgAction::SetTrue)
        .help("Write the baselines anew");
    with_comparison(
        command
            .arg(files.help("Each is compared with the SCENARIO.baseline.json beside it"))
            .arg(update),
        "How much worse time and memory may get [default: the file's, or 5%]",
    )
    .args(Scenario::FLAGS.iter().map(|flag| flags::from_table(flag).hide(true)))
    .after_help(EXAMPLES)
}

pub fn act(matches: &ArgMatches) -> Result<Answer> {
    let files: Vec<PathBuf> = view::distinct(matches.get_many::<PathBuf>("files").into_iter().flatten())
        .into_iter()
        .cloned()
        .collect();
    let mut options = Options {
        update: matches.get_flag("update"),
        tolerance: tolerance(matches)?,
        overrides: Vec::new(),
    };
    flags::each_given(matches, Scenario::FLAGS, |flag, text| {
        options.overrides.push((flag.to_owned(), text.to_owned()));
        Ok(())
    })?;
    let checked = Simulator::new().check(&files, &options)?;
    for scenario in &checked.scenarios {
        scenario
            .warnings
            .iter()
            .for_each(|warning| view::warn(&format!("{}: {warning}", scenario.file)));
    }
    let draw = if matches.get_flag("markdown") {
        view::check::<Markdown>
    } else {
        view::check::<Page>
    };
    Ok(Answer::of(matches, &checked, draw)?.against_if(!checked.passed))
}
