//! The command line: one file for each command, which parses, calls the library and prints.

mod calibrate;
#[cfg(feature = "python")]
pub mod call;
mod catalogues;
mod check;
mod completions;
mod diff;
mod flags;
mod inspect;
mod kernels;
mod pack;
mod plan;
mod run;
mod schema;
mod serving;
mod signals;
mod sweep;
mod view;

use std::ffi::OsString;
use std::io::{ErrorKind, Write};
use std::path::PathBuf;

use clap::{ArgMatches, Command};
use serde::Serialize;

use crate::error::{Error, Result};
use crate::files::{FileSet, Sink};

const FITS: u8 = 0;
const AGAINST: u8 = 1;
const BAD_INPUT: u8 = 2;

// clap wraps such text to the terminal. So in every command, a paragraph is one line, and examples stay within 80
// columns, where they can be pasted.
const HELP: &str = "Exit codes: 0 it fits, 1 a verdict against the plan, 2 bad input.

Example:
  dryfit run llama-3-8b --cluster h100-sxm";

/// What a command prints. Nothing reaches stdout until it has succeeded.
#[derive(Default)]
pub struct Answer {
    pub text: String,
    /// Printed instead of the text.
    pub json: Option<String>,
    pub warnings: Vec<String>,
    /// Draws the result as a page.
    pub page: Option<Box<dyn Fn() -> String + Send + Sync>>,
    /// The verdict is against the user's plan.
    pub is_against: bool,
}

impl Answer {
    fn text(text: String) -> Self {
        Self {
            text,
            ..Self::default()
        }
    }

    /// The result as JSON if `--json` is given, and otherwise as `view` draws it. A calling program gets both.
    fn of<T: Serialize>(matches: &ArgMatches, result: &T, view: impl FnOnce(&T) -> String) -> Result<Self> {
        let (as_json, as_both) = (matches.get_flag("json"), flags::caller_has_left(matches).is_some());
        let json = (as_json || as_both)
            .then(|| serde_json::to_string_pretty(result))
            .transpose()
            .map_err(Error::new)?;
        let text = if as_json { String::new() } else { view(result) };
        Ok(Self {
            json: json.map(|json| json + "\n"),
            ..Self::text(text)
        })
    }

    fn with_warnings<'a>(self, warnings: impl IntoIterator<Item = &'a String>) -> Self {
        Self {
            warnings: warnings.into_iter().cloned().collect(),
            ..self
        }
    }

    /// Keeps a way to draw the page, and writes it now if `--html` is given.
    fn with_page(
        self,
        matches: &ArgMatches,
        mut files: FileSet,
        draw: impl Fn() -> String + Send + Sync + 'static,
    ) -> Result<Self> {
        if let Some(path) = matches.get_one::<PathBuf>("html") {
            files.write(path, &mut |out| out.write_all(draw().as_bytes()))?;
        }
        files.commit()?;
        Ok(Self {
            page: Some(Box::new(draw)),
            ..self
        })
    }

    fn against_if(self, is_against: bool) -> Self {
        Self { is_against, ..self }
    }
}

/// A command's name and summary, the rest of its definition, and its action.
type Entry = (
    &'static str,
    &'static str,
    fn(Command) -> Command,
    fn(&ArgMatches) -> Result<Answer>,
);

const COMMANDS: &[Entry] = &[
    (
        "run",
        "Does the model fit, how long is a step, and what does it cost",
        run::define,
        run::act,
    ),
    (
        "inspect",
        "What is in a model: inputs, outputs, parameters and work",
        inspect::define,
        inspect::act,
    ),
    (
        "plan",
        "Search for the best parallel plan, by time or by dollars",
        plan::define,
        plan::act,
    ),
    (
        "sweep",
        "Try every combination of some flags, and mark the best",
        sweep::define,
        sweep::act,
    ),
    (
        "check",
        "Hold scenario files to their baselines and limits",
        check::define,
        check::act,
    ),
    (
        "diff",
        "What differs between two saved reports",
        diff::define,
        diff::act,
    ),
    (
        "serving",
        "Latency and cost of a language model under load, or the cheapest way to serve it",
        serving::define,
        serving::act,
    ),
    (
        "kernels",
        "Price each row of a table of kernels",
        kernels::define,
        kernels::act,
    ),
    (
        "calibrate",
        "Fit a device to measured kernels, or a runtime to whole runs",
        calibrate::define,
        calibrate::act,
    ),
    ("pack", "Give each buffer of a table an offset", pack::define, pack::act),
    (
        "devices",
        "List the built-in devices, or print one as a file to edit",
        catalogues::define,
        catalogues::devices,
    ),
    (
        "models",
        "List the built-in models, or print one as a config to edit",
        catalogues::define,
        catalogues::models,
    ),
    (
        "runtimes",
        "List the built-in runtimes, or print one as a file to edit",
        catalogues::define,
        catalogues::runtimes,
    ),
    (
        "schema",
        "Print the JSON Schema of a result or of an input file",
        schema::define,
        schema::act,
    ),
    (
        "completions",
        "Print a script that completes commands in a shell",
        completions::define,
        completions::act,
    ),
];

/// `subcommand` makes each command from its name and its definition.
fn command(subcommand: impl Fn(&'static str, fn(Command) -> Command) -> Command) -> Command {
    let commands = COMMANDS
        .iter()
        .map(|&(name, about, define, _)| subcommand(name, define).about(about));
    Command::new("dryfit")
        .version(env!("CARGO_PKG_VERSION"))
        .about("A virtual cluster: does the model fit, how long is a step, what does it cost")
        .after_help(HELP)
        .max_term_width(100)
        .subcommand_required(true)
        .arg_required_else_help(true)
        .subcommands(commands)
}

/// Runs the `dryfit` command with these arguments, the first being its own name. Returns the exit code.
///
/// It is meant to be all that a process does: it leaves memory for the exit to free. It is public only for the binary's
/// sake, and is not stable API.
#[doc(hidden)]
pub fn run_command_line(args: impl IntoIterator<Item = OsString>) -> u8 {
    let matches = match command(|name, define| Command::new(name).defer(define)).try_get_matches_from(args) {
        Ok(matches) => matches,
        Err(usage) => {
            let _ = usage.print();
            return if usage.use_stderr() { BAD_INPUT } else { FITS };
        }
    };
    // A search handles signals itself.
    if matches.subcommand_name() != Some("plan") {
        signals::handle(|| false);
    }
    let Some((&(.., act), matches)) = matches
        .subcommand()
        .and_then(|(name, matches)| Some((COMMANDS.iter().find(|entry| entry.0 == name)?, matches)))
    else {
        return BAD_INPUT;
    };
    match act(matches).and_then(print) {
        Ok(code) => code,
        Err(error) => {
            view::complain(&error);
            BAD_INPUT
        }
    }
}

fn print(answer: Answer) -> Result<u8> {
    // The process is about to end, and freeing a large graph node by node takes a tenth of a run.
    std::mem::forget(answer.page);
    answer.warnings.iter().for_each(|warning| view::warn(warning));
    let mut out = anstream::stdout().lock();
    match out
        .write_all(answer.json.unwrap_or(answer.text).as_bytes())
        .and_then(|()| out.flush())
    {
        Err(error) if error.kind() != ErrorKind::BrokenPipe => Err(Error::new(error).at("standard output")),
        _ => Ok(if answer.is_against { AGAINST } else { FITS }),
    }
}
