//! `dryfit completions`

use clap::builder::PossibleValuesParser;
use clap::{Arg, ArgMatches, Command, ValueHint, value_parser};
use clap_complete::Shell;
use serde_json::Value;

use crate::cluster::{catalogue, instances};
use crate::error::{Error, Result};
use crate::import::transformer::presets::PRESETS;
use crate::runtime::BUILT_IN;
use crate::scenario::{Flag, Scenario};

/// Leads a list of names where a file will do too: clap_complete offers either names or files.
const FILES_TOO: &str = "FILES_TOO";

const EXAMPLES: &str = "Examples:
  dryfit completions bash > ~/.local/share/bash-completion/completions/dryfit
  dryfit completions zsh > ~/.zfunc/_dryfit
  dryfit completions fish > ~/.config/fish/completions/dryfit.fish";

pub fn command() -> Command {
    let shell = Arg::new("shell")
        .value_name("SHELL")
        .required(true)
        .ignore_case(true)
        .value_parser(value_parser!(Shell));
    Command::new("completions")
        .about("Print a script that completes commands in a shell")
        .arg(shell)
        .after_help(EXAMPLES)
}

pub fn script(matches: &ArgMatches) -> Result<String> {
    let shell = matches.get_one("shell").copied().unwrap_or(Shell::Bash);
    let mut command = super::program(|command| {
        let name = command.get_name().to_owned();
        super::arguments::define(command).mut_args(|arg| suggest(&name, arg))
    });
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut command, "dryfit", &mut script);
    let script = String::from_utf8(script).map_err(Error::new)?;
    Ok(script.lines().map(|line| with_files(shell, line) + "\n").collect())
}

/// The real parser takes more than these values, such as files and counts of devices, so only completion lists them.
fn suggest(command: &str, arg: Arg) -> Arg {
    if !arg.get_action().takes_values() {
        return arg;
    }
    let placeholder = arg
        .get_value_names()
        .and_then(<[_]>::first)
        .map_or("", |name| name.as_str());
    let or_files = |names: Vec<String>| [vec![FILES_TOO.to_owned()], names].concat();
    let values = match (command, arg.get_id().as_str()) {
        ("devices", "name") => devices(),
        ("models", "name") => models(),
        ("runtimes", "name") => runtimes(),
        (_, "model") if arg.is_positional() => or_files(models()),
        (_, "cluster") => or_files(devices()),
        (_, "runtime") => or_files(runtimes()),
        // As in `time|cost`.
        _ if placeholder.contains('|') => placeholder.split('|').map(str::to_owned).collect(),
        (_, id) => Scenario::FLAGS
            .iter()
            .find(|flag| flag.name == id)
            .map(choices_of)
            .unwrap_or_default(),
    };
    match arg.get_value_hint() {
        _ if !values.is_empty() => arg.value_parser(PossibleValuesParser::new(values)),
        ValueHint::Unknown if ["CSV", "MODEL"].contains(&placeholder) => arg.value_hint(ValueHint::AnyPath),
        // Without a hint, a shell would offer files for a number.
        ValueHint::Unknown => arg.value_hint(ValueHint::Other),
        _ => arg,
    }
}

/// Replaces [`FILES_TOO`] in a line of a script with the shell's way to add files to a list.
fn with_files(shell: Shell, line: &str) -> String {
    let Some((before, after)) = line.split_once(FILES_TOO) else {
        return line.to_owned();
    };
    match (shell, before.strip_suffix('('), after.split_once(')')) {
        (Shell::Zsh, Some(before), Some((names, rest))) => format!("{before}{{_files; compadd{names}}}{rest}"),
        (Shell::Fish, ..) => before.replace(" -r -f ", " -r -F ") + after.trim_start_matches("\\t''"),
        // Bash turns to files by itself when no name matches.
        _ => format!("{before}{}", after.trim_start()),
    }
}

fn devices() -> Vec<String> {
    let instances = instances::all().map(|instance| instance.name.as_str());
    catalogue::names()
        .chain(instances)
        .chain(["host"])
        .map(str::to_owned)
        .collect()
}

fn models() -> Vec<String> {
    PRESETS.keys().cloned().collect()
}

fn runtimes() -> Vec<String> {
    BUILT_IN.iter().map(|&(name, _)| name.to_owned()).collect()
}

fn choices_of(flag: &Flag) -> Vec<String> {
    let is_taken = |name: &String| {
        Scenario::new("")
            .with(flag.name, name)
            .is_ok_and(|scenario| scenario.settings.check().is_ok())
    };
    let names = choices(&(flag.schema)());
    if flag.name.ends_with("precision") {
        names.into_iter().filter(is_taken).collect()
    } else {
        names
    }
}

/// The names that a schema allows, if it is that of an enum.
fn choices(schema: &Value) -> Vec<String> {
    let listed = |key: &str| schema[key].as_array().into_iter().flatten();
    let names = listed("enum")
        .chain([&schema["const"]])
        .filter_map(Value::as_str)
        .map(str::to_owned);
    names.chain(listed("oneOf").flat_map(choices)).collect()
}
