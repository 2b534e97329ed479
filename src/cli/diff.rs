//! `dryfit diff`

use std::path::PathBuf;

use clap::{Arg, ArgMatches, Command, value_parser};
use serde::Serialize;

use super::view::{self, Markdown, Page};
use super::{Answer, check};
use crate::error::{Result, error};
use crate::planning::diff::{Comparison, Snapshot, Tolerances, compare};
use crate::report::FormatVersion;

const EXAMPLES: &str = "Example:
  dryfit run model.onnx --cluster l4 --json > before.json
  dryfit run model.onnx --cluster l4 --precision fp16 --json > after.json
  dryfit diff before.json after.json";

#[derive(Serialize)]
struct Document {
    format: FormatVersion,
    #[serde(flatten)]
    comparison: Comparison,
}

pub fn define(command: Command) -> Command {
    let file = |name: &'static str| {
        Arg::new(name)
            .required(true)
            .value_parser(value_parser!(PathBuf))
            .help("What `dryfit run --json` printed, or a baseline")
    };
    check::with_comparison(
        command.args(["BEFORE", "AFTER"].map(file)),
        "Exit with 1 if time or memory is worse by more than this, as in 5%",
    )
    .after_help(EXAMPLES)
}

pub fn act(matches: &ArgMatches) -> Result<Answer> {
    let read = |name: &str| {
        let path = matches
            .get_one::<PathBuf>(name)
            .ok_or_else(|| error!("{name} is missing"))?;
        Snapshot::read(path).map(|snapshot| (path.display(), snapshot))
    };
    let tolerances = check::tolerance(matches)?.map(|share| Tolerances {
        time: share.0,
        memory: share.0,
    });
    let ((first, before), (second, after)) = (read("BEFORE")?, read("AFTER")?);
    let mut comparison = compare(&before, &after, tolerances);
    if tolerances.is_some() && before.fits && !after.fits {
        comparison.failures.insert(0, "it no longer fits".to_owned());
    }
    let draw = if matches.get_flag("markdown") {
        view::diff::<Markdown>
    } else {
        view::diff::<Page>
    };
    let (title, is_worse) = (format!("From {first} to {second}"), !comparison.failures.is_empty());
    let document = Document {
        format: FormatVersion::default(),
        comparison,
    };
    Ok(Answer::of(matches, &document, |document| draw(&title, &document.comparison))?.against_if(is_worse))
}
