//! The command line: it turns arguments into a request, and prints the response.

mod arguments;
mod completions;
mod schema;
mod signals;
mod terminal;

use std::ffi::OsString;

use clap::{ArgMatches, Command};

use crate::Simulator;
use crate::api::{self, Monitor};
use crate::error::{ErrorKind, Result};

const FITS: u8 = 0;
const AGAINST: u8 = 1;
const BAD_INPUT: u8 = 2;
/// As a shell reports Ctrl-C.
const INTERRUPTED: u8 = 130;

// clap wraps such text to the terminal. So in every command, a paragraph is one line, and examples stay within 80
// columns, where they can be pasted.
const HELP: &str = "Exit codes: 0 it fits, 1 a verdict against the plan, 2 bad input.

Example:
  dryfit run llama-3-8b --cluster h100-sxm";

/// `with_arguments` adds the arguments to a command of the API, at once or when they are needed.
fn program(with_arguments: fn(Command) -> Command) -> Command {
    let commands = api::Command::ALL.iter().map(|command| {
        Command::new(command.name)
            .about(command.about)
            .after_help(command.examples)
    });
    Command::new("dryfit")
        .version(env!("CARGO_PKG_VERSION"))
        .about("A virtual cluster: does the model fit, how long is a step, what does it cost")
        .after_help(HELP)
        .max_term_width(100)
        .subcommand_required(true)
        .arg_required_else_help(true)
        .subcommands(commands.map(with_arguments))
        .subcommands([schema::command(), completions::command()])
}

/// Runs the `dryfit` command with these arguments, the first being its own name. Returns the exit code.
///
/// It is meant to be all that a process does: it leaves memory for the exit to free. It is public only for the binary's
/// sake, and is not stable API.
#[doc(hidden)]
pub fn run_command_line(args: impl IntoIterator<Item = OsString>) -> u8 {
    let args: Vec<OsString> = args.into_iter().collect();
    let matches = match program(|command| command.defer(arguments::define)).try_get_matches_from(&args) {
        Ok(matches) => matches,
        Err(usage) => {
            match arguments::foreign_flag(&usage, &args) {
                Some(error) => terminal::complain(&error),
                None => _ = usage.print(),
            }
            return if usage.use_stderr() { BAD_INPUT } else { FITS };
        }
    };
    let print = |text: String| terminal::print_text(&text).map(|()| FITS);
    let code = match matches.subcommand() {
        Some(("schema", matches)) => schema::text(matches).and_then(print),
        Some(("completions", matches)) => completions::script(matches).and_then(print),
        Some((name, matches)) => respond(name, matches),
        None => Ok(BAD_INPUT),
    };
    code.unwrap_or_else(|error| {
        terminal::complain(&error);
        match error.kind() {
            ErrorKind::Cancelled => INTERRUPTED,
            _ => BAD_INPUT,
        }
    })
}

/// Nothing is printed until the command has succeeded.
fn respond(name: &str, matches: &ArgMatches) -> Result<u8> {
    let request = arguments::request(api::Command::named(name)?, matches);
    let bar = terminal::ProgressBar::new();
    let monitor = bar.attach(Monitor::new());
    let watched = monitor.clone();
    // The first Ctrl-C ends a search with what it has, and a second one the process.
    signals::handle(move || {
        let is_first = !watched.is_cancelled();
        watched.cancel();
        is_first && watched.is_searching()
    });
    let simulator = Simulator::new();
    let response = simulator.respond(&request, &monitor);
    drop(bar);
    let response = response?;
    terminal::print_response(&response, matches.get_flag(arguments::JSON))?;
    let code = match response.is_against() {
        // Scripts rely on the verdict of a `plan` that they have stopped.
        _ if response.is_interrupted() && name != "plan" => INTERRUPTED,
        true => AGAINST,
        false => FITS,
    };
    // The process is about to end, and freeing a large graph node by node takes a tenth of a run.
    std::mem::forget((response, simulator));
    Ok(code)
}
