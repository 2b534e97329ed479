//! Between clap and the API: parameters become arguments, and matches a request.

use std::ffi::OsString;
use std::path::PathBuf;

use clap::error::{ContextKind, ErrorKind};
use clap::{Arg, ArgAction, ArgMatches, Command, ValueHint, value_parser};

use crate::api::{self, Arity, Parameter, Request, Role};
use crate::error::error;

pub const JSON: &str = "json";

/// Adds the arguments of the API's command of this name.
pub fn define(command: Command) -> Command {
    let parameters = api::Command::named(command.get_name()).map_or(Vec::new(), api::Command::parameters);
    let json = Arg::new(JSON)
        .long(JSON)
        .help("Print one JSON document")
        .action(ArgAction::SetTrue)
        .help_heading("Output");
    let (outputs, others): (Vec<_>, Vec<_>) = parameters
        .iter()
        .partition(|parameter| parameter.heading == Some("Output"));
    command
        .args_override_self(true)
        .args(others.into_iter().map(argument))
        .arg(json)
        .args(outputs.into_iter().map(argument))
}

fn argument(parameter: &Parameter) -> Arg {
    let arg = Arg::new(parameter.name)
        .short(parameter.short)
        .help(parameter.help)
        .help_heading(parameter.heading)
        .required(parameter.is_required)
        .hide(parameter.is_hidden);
    let arg = match parameter.arity {
        Arity::Switch => arg.action(ArgAction::SetTrue),
        Arity::One => arg.value_name(parameter.value_name),
        Arity::Many => arg.value_name(parameter.value_name).action(ArgAction::Append),
    };
    match parameter.role {
        Role::Operand => arg.value_parser(value_parser!(PathBuf)),
        // A negative value gets our own message, and is not taken for a flag.
        Role::Setting => arg
            .long(parameter.name)
            .aliases(parameter.aliases())
            .aliases(
                parameter
                    .aliases()
                    .iter()
                    .filter(|alias| alias.contains('-'))
                    .map(|alias| alias.replace('-', "_")),
            )
            .allow_negative_numbers(parameter.arity == Arity::One)
            .allow_hyphen_values(parameter.value_name == "SHARE"),
        Role::TextStyle => arg.long(parameter.name).conflicts_with(JSON),
        Role::Export(_) | Role::Output => arg
            .long(parameter.name)
            .value_parser(value_parser!(PathBuf))
            .value_hint(ValueHint::FilePath),
    }
}

pub fn request(command: &api::Command, matches: &ArgMatches) -> Request {
    let parameters = command.parameters();
    let paths = |name| matches.get_many::<PathBuf>(name).into_iter().flatten();
    let operands = parameters.iter().filter(|parameter| parameter.role == Role::Operand);
    let mut request = Request::new(command.name, operands.flat_map(|operand| paths(operand.name)));
    for &Parameter { name, role, arity, .. } in &parameters {
        request = match role {
            Role::Operand => request,
            Role::Export(_) | Role::Output => {
                paths(name).fold(request, |request, path| request.with_output(name, path))
            }
            _ if arity == Arity::Switch => request.with(name, matches.get_flag(name)),
            _ => {
                let texts = matches.get_many::<String>(name).into_iter().flatten();
                texts.fold(request, |request, text| request.with(name, text.as_str()))
            }
        };
    }
    request
}

/// An error for a flag that clap does not know, if it is another tool's. `words` are the whole command line.
pub fn foreign_flag(usage: &clap::Error, words: &[OsString]) -> Option<crate::Error> {
    let unknown = usage
        .get(ContextKind::InvalidArg)
        .filter(|_| usage.kind() == ErrorKind::UnknownArgument)?
        .to_string();
    // Of `-tp`, clap names only `-t`.
    let typed = words
        .iter()
        .filter_map(|word| word.to_str())
        .find(|word| word.starts_with(&unknown))?;
    let (typed, advice) = (typed.split('=').next()?, api::spellings::advice(typed)?);
    Some(error!("this command has no flag `{typed}`", help("{advice}")))
}
