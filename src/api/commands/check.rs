//! `dryfit check`

use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::Command;
use crate::Scenario;
use crate::api::view::{self, Markdown, Page};
use crate::api::{Call, Parameter, Response};
use crate::error::Result;
use crate::planning::check::Options;

pub const COMMAND: Command = Command {
    name: "check",
    about: "Test scenario files and recipes for regressions in time and memory",
    examples: EXAMPLES,
    parameters,
    act,
};

const EXAMPLES: &str =
    "A scenario file has `model` and flags of `dryfit run` as keys, and may have a [check] table of \
    tolerances and limits. Any flag of `dryfit run` overrides every file.

Examples:
  dryfit check scenarios/*.toml --update
  dryfit check scenarios/*.toml --tolerance 2% --markdown
  dryfit check axolotl.yaml --cluster 8xa100-sxm-80gb";

pub const MARKDOWN: Parameter = Parameter::text_style("markdown", "Print Markdown, for a pull request");

fn parameters() -> Vec<Parameter> {
    let own = [
        Parameter::operand(
            "files",
            "SCENARIO.toml|RECIPE.yaml",
            "Each is compared with the SCENARIO.baseline.json beside it",
        )
        .repeated(),
        Parameter::switch("update", "Write new baselines from the current results"),
        Parameter::option(
            "tolerance",
            "SHARE",
            "How much worse time and memory may get [default: the file's, or 5%]",
        ),
        MARKDOWN,
    ];
    let overrides = Parameter::settings(|_| true).map(|flag| Parameter {
        is_hidden: true,
        ..flag
    });
    own.into_iter().chain(overrides).collect()
}

fn act(call: Call<'_>) -> Result<Response> {
    call.refuse_files_in_memory()?;
    let Call {
        simulator, arguments, ..
    } = call;
    let files: Vec<PathBuf> = crate::names::distinct(arguments.paths("files").map(Path::to_owned));
    let mut options = Options {
        update: arguments.has("update"),
        tolerance: arguments.parse("tolerance", str::parse)?,
        overrides: Vec::new(),
    };
    arguments.each_setting(Scenario::FLAGS, |flag, text| {
        options.overrides.push((flag.to_owned(), text.to_owned()));
        Ok(())
    })?;
    let checked = Arc::new(simulator.check(&files, &options)?);
    let warnings = checked.scenarios.iter().flat_map(|scenario| {
        let in_file = |warning| format!("{}: {warning}", scenario.file);
        scenario.warnings.iter().map(in_file)
    });
    let draw = if arguments.has("markdown") {
        view::check::<Markdown>
    } else {
        view::check::<Page>
    };
    Ok(Response::of(&checked, draw)
        .with_warnings(warnings)
        .against_if(!checked.passed))
}
