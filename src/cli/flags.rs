//! Arguments that several commands share.

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use clap::{Arg, ArgAction, ArgMatches, Command, ValueHint, value_parser};

use crate::Export;
use crate::error::Result;
use crate::files::FileSet;
use crate::scenario::{Arity, Flag, Scenario};

/// An argument that only exists when a program calls a command.
pub const CALLER: &str = "caller";

pub fn switch(name: &'static str, help: &'static str) -> Arg {
    Arg::new(name)
        .long(name)
        .help(help)
        .action(ArgAction::SetTrue)
        .help_heading("Output")
}

pub fn json() -> Arg {
    switch("json", "Print one JSON document")
}

/// A flag that names a file to write.
pub fn output(name: &'static str, help: &'static str) -> Arg {
    Arg::new(name)
        .long(name)
        .value_name("FILE")
        .help(help)
        .value_parser(value_parser!(PathBuf))
        .value_hint(ValueHint::FilePath)
        .help_heading("Output")
}

pub fn html() -> Arg {
    output("html", "Write a page that works offline")
}

pub fn from_table(flag: &Flag) -> Arg {
    let arg = Arg::new(flag.name)
        .long(flag.name)
        .help(flag.help)
        .help_heading(flag.heading);
    match flag.arity {
        Arity::Switch => arg.action(ArgAction::SetTrue),
        Arity::One => arg.value_name(flag.value_name).allow_negative_numbers(true),
        Arity::Many => arg.value_name(flag.value_name).action(ArgAction::Append),
    }
}

/// Adds the model, `--json`, and the settings that `applies` picks. A later value of a flag replaces an earlier one.
pub fn with_scenario(command: Command, applies: impl Fn(&Flag) -> bool) -> Command {
    let model = Arg::new("model")
        .value_name("MODEL")
        .required(true)
        .value_hint(ValueHint::AnyPath)
        .help("A model file or folder, a name from `dryfit models`, or a scenario file");
    command
        .args_override_self(true)
        .arg(model)
        .args(Scenario::FLAGS.iter().filter(|flag| applies(flag)).map(from_table))
        .arg(json())
}

/// Gives `set` each value of each of the `flags` that the command line has.
pub fn each_given(matches: &ArgMatches, flags: &[Flag], mut set: impl FnMut(&str, &str) -> Result<()>) -> Result<()> {
    for flag in flags {
        match flag.arity {
            Arity::Switch if matches!(matches.try_get_one(flag.name), Ok(Some(true))) => set(flag.name, "true")?,
            Arity::Switch => {}
            _ => matches
                .try_get_many::<String>(flag.name)
                .into_iter()
                .flatten()
                .flatten()
                .try_for_each(|text| set(flag.name, text))?,
        }
    }
    Ok(())
}

pub fn model(matches: &ArgMatches) -> &str {
    matches.get_one::<String>("model").map_or("", String::as_str)
}

pub fn scenario(matches: &ArgMatches) -> Result<Scenario> {
    let mut scenario = Scenario::from_argument(model(matches))?;
    each_given(matches, Scenario::FLAGS, |flag, text| scenario.settings.set(flag, text))?;
    Ok(scenario)
}

/// Where a program is calling the command: a flag that it sets once it no longer waits for the answer.
pub fn caller_has_left(matches: &ArgMatches) -> Option<&Arc<AtomicBool>> {
    matches.try_get_one(CALLER).ok()?
}

/// Opens the set of a command's outputs, and checks their paths before any work starts.
pub fn outputs(matches: &ArgMatches, exports: &[(&str, Export)], scenario: &Scenario) -> Result<FileSet> {
    let words = matches
        .ids()
        .filter_map(|id| matches.try_get_many::<String>(id.as_str()).ok()?)
        .flatten();
    let named = words.flat_map(|word| word.split([',', '=']).chain([word.as_str()]));
    let files = FileSet::open(&named.map(PathBuf::from).chain(scenario.files()).collect::<Vec<_>>());
    let mut paths = Vec::new();
    for &(name, export) in exports {
        if let Some(path) = matches.get_one::<PathBuf>(name) {
            paths.extend(export.least_files(path)?);
        }
    }
    files.check(&paths).map(|()| files)
}

pub const PAGE: &[(&str, Export)] = &[("html", Export::Html)];
