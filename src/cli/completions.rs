//! `dryfit completions`

use clap::builder::PossibleValuesParser;
use clap::{Arg, ArgMatches, Command, value_parser};
use clap_complete::Shell;
use serde_json::Value;

use super::Answer;
use crate::cluster::catalogue;
use crate::error::{Error, Result};
use crate::runtime::BUILT_IN;
use crate::scenario::{Flag, Scenario};

const EXAMPLES: &str = "Examples:
  dryfit completions bash > ~/.local/share/bash-completion/completions/dryfit
  dryfit completions zsh > ~/.zfunc/_dryfit
  dryfit completions fish > ~/.config/fish/completions/dryfit.fish";

pub fn define(command: Command) -> Command {
    let shell =
        Arg::new("shell").value_name("SHELL").required(true).ignore_case(true).value_parser(value_parser!(Shell));
    command.arg(shell).after_help(EXAMPLES)
}

pub fn act(matches: &ArgMatches) -> Result<Answer> {
    // The parser takes more than these values, such as files and counts of devices, so only completion lists them.
    let suggest = |arg: Arg| {
        let flag = Scenario::FLAGS.iter().find(|flag| arg.get_long() == Some(flag.name));
        match flag.map(suggestions).filter(|values| !values.is_empty()) {
            Some(values) => arg.value_parser(PossibleValuesParser::new(values)),
            None => arg,
        }
    };
    let mut command = super::command(|name, define| define(Command::new(name)).mut_args(suggest));
    let (shell, mut script) = (matches.get_one("shell").copied().unwrap_or(Shell::Bash), Vec::new());
    clap_complete::generate(shell, &mut command, "dryfit", &mut script);
    String::from_utf8(script).map(Answer::text).map_err(Error::new)
}

fn suggestions(flag: &Flag) -> Vec<String> {
    let is_taken =
        |name: &String| Scenario::new("").with(flag.name, name).is_ok_and(|scenario| scenario.settings.check().is_ok());
    match flag.name {
        "cluster" => {
            catalogue::entries().iter().filter_map(|entry| entry.name.clone()).chain(["host".into()]).collect()
        }
        "runtime" => BUILT_IN.iter().map(|&(name, _)| name.to_owned()).collect(),
        name if name.ends_with("precision") => choices(&(flag.schema)()).into_iter().filter(is_taken).collect(),
        _ => choices(&(flag.schema)()),
    }
}

/// The names that a schema allows, if it is that of an enum.
fn choices(schema: &Value) -> Vec<String> {
    let listed = |key: &str| schema[key].as_array().into_iter().flatten();
    let names = listed("enum").chain([&schema["const"]]).filter_map(Value::as_str).map(str::to_owned);
    names.chain(listed("oneOf").flat_map(choices)).collect()
}
