//! A command as a function, for the Python package: the flags are typed values, and nothing is printed.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use clap::{Arg, ArgAction, Command};
use serde_json::{Map, Value};

use super::{Answer, COMMANDS, Entry, flags::CALLER};
use crate::error::{Error, Located, Result, bail};
use crate::names;
use crate::scenario::{Arity, flag_texts};

/// These only choose how the terminal shows a result.
const TERMINAL_FLAGS: [&str; 2] = ["json", "csv"];

pub enum Refusal {
    /// The command has no such flag, or lacks one that it needs.
    Usage(Error),
    Input(Error),
}

fn find(name: &str) -> Result<(Command, &'static Entry)> {
    let entry = COMMANDS.iter().find(|entry| entry.0 == name);
    let entry = entry.ok_or_else(|| names::unknown("command", name, COMMANDS.iter().map(|entry| entry.0)))?;
    Ok((entry.2(Command::new(entry.0).no_binary_name(true)), entry))
}

/// Each flag of a command, spelled as a keyword, with its arity and its help.
pub fn keywords(command: &str) -> Result<Vec<(String, Arity, String)>> {
    let describe = |arg: &Arg| {
        let name = arg.get_long().filter(|name| !TERMINAL_FLAGS.contains(name))?;
        let arity = match arg.get_action() {
            ArgAction::SetTrue => Arity::Switch,
            ArgAction::Append => Arity::Many,
            _ => Arity::One,
        };
        Some((
            name.replace('-', "_"),
            arity,
            arg.get_help().map(ToString::to_string).unwrap_or_default(),
        ))
    };
    Ok(find(command)?.0.get_arguments().filter_map(describe).collect())
}

/// Long work ends early once `has_left` is set.
pub fn call(name: &str, model: &str, flags: &Map<String, Value>, has_left: Arc<AtomicBool>) -> Result<Answer, Refusal> {
    let known = keywords(name).map_err(Refusal::Usage)?;
    let mut args = Vec::new();
    for (keyword, value) in flags {
        let unknown = || {
            Refusal::Usage(names::unknown(
                "keyword",
                keyword,
                known.iter().map(|(name, ..)| name.as_str()),
            ))
        };
        let &(_, arity, _) = known
            .iter()
            .find(|(name, ..)| *name == keyword.replace('-', "_"))
            .ok_or_else(unknown)?;
        args.extend(
            words(&keyword.replace('_', "-"), arity, value)
                .at(|| format!("`{keyword}`"))
                .map_err(Refusal::Input)?,
        );
    }
    args.extend(["--".to_owned(), model.to_owned()]);
    let (command, &(.., act)) = find(name).map_err(Refusal::Usage)?;
    let caller = Arg::new(CALLER)
        .long(CALLER)
        .default_value("")
        .value_parser(move |_: &str| Ok::<_, Error>(has_left.clone()));
    let parsed = command.arg(caller).try_get_matches_from(args);
    let matches = parsed.map_err(|usage| {
        let text = usage.to_string();
        let cause = text
            .trim_start_matches("error: ")
            .split("\n\n")
            .next()
            .unwrap_or_default();
        Refusal::Usage(Error::new(cause.split_whitespace().collect::<Vec<_>>().join(" ")))
    })?;
    act(&matches).map_err(Refusal::Input)
}

fn words(flag: &str, arity: Arity, value: &Value) -> Result<Vec<String>> {
    let texts = match (arity, value) {
        (Arity::Switch, Value::Bool(true)) => return Ok(vec![format!("--{flag}")]),
        (Arity::Switch, Value::Bool(false) | Value::Null) => Vec::new(),
        (Arity::Switch, _) => bail!("it is a switch", help("pass True or False")),
        // Here a list is the values to try, where elsewhere it would be a shape.
        (_, Value::Object(varied)) if flag == "vary" => {
            let text =
                |(name, values): (&String, &Value)| Ok(format!("{name}={}", flag_texts(values, true)?.join(",")));
            varied.iter().map(text).collect::<Result<_>>()?
        }
        _ => flag_texts(value, arity == Arity::Many)?,
    };
    Ok(texts.iter().map(|text| format!("--{flag}={text}")).collect())
}
