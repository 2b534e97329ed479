//! A request, checked against the parameters of its command.

use std::borrow::Cow;
use std::path::{Path, PathBuf};

use serde_json::Value;

use super::request::Given;
use super::{Command, Parameter, Request, Role};
use crate::cluster::Prices;
use crate::error::{Error, ErrorKind, Located, Result, bail, error};
use crate::scenario::{Arity, Flag, Scenario, Settings, flag_texts};
use crate::{Export, names};

/// One for each value that was given, in order. A switch that is on has the value `true`.
pub struct Arguments(Vec<Argument>);

struct Argument {
    parameter: Parameter,
    value: PathBuf,
}

fn usage(error: Error) -> Error {
    error.with_kind(ErrorKind::Usage)
}

impl Arguments {
    pub fn read(command: &Command, request: &Request) -> Result<Self> {
        let parameters = command.parameters();
        let mut arguments = Self(Vec::new());
        let mut operands = request.operands.iter().cloned();
        for parameter in parameters.iter().filter(|parameter| parameter.role == Role::Operand) {
            let most = if parameter.arity == Arity::Many { usize::MAX } else { 1 };
            arguments.add(*parameter, operands.by_ref().take(most));
        }
        if let Some(extra) = operands.next() {
            return Err(usage(error!("`{}` is one operand too many", extra.display())));
        }
        for (name, given) in &request.flags {
            let parameter = find_flag(&parameters, name)?;
            match given {
                Given::Path(path) => arguments.add(parameter, [path]),
                Given::Value(value) => {
                    arguments.add(parameter, texts_of(&parameter, value).at(|| format!("`{name}`"))?)
                }
            }
        }
        Prices::check_together(arguments.texts("price"))?;
        let is_missing = |parameter: &&Parameter| parameter.is_required && !arguments.has(parameter.name);
        match parameters.iter().find(is_missing) {
            Some(Parameter { name, help, .. }) => Err(usage(error!("`{name}` is missing", help("{help}")))),
            None => Ok(arguments),
        }
    }

    /// A later value replaces an earlier one, unless the parameter takes many.
    fn add(&mut self, parameter: Parameter, values: impl IntoIterator<Item = impl Into<PathBuf>>) {
        for value in values {
            if parameter.arity != Arity::Many {
                self.0.retain(|earlier| earlier.parameter.name != parameter.name);
            }
            let value = value.into();
            self.0.push(Argument { parameter, value });
        }
    }

    pub fn paths(&self, name: &str) -> impl Iterator<Item = &Path> {
        let given = self.0.iter().filter(move |argument| argument.parameter.name == name);
        given.map(|argument| argument.value.as_path())
    }

    /// The value of a required parameter.
    pub fn path(&self, name: &str) -> &Path {
        self.paths(name).next().unwrap_or(Path::new(""))
    }

    pub fn texts(&self, name: &str) -> impl Iterator<Item = Cow<'_, str>> {
        self.paths(name).map(Path::to_string_lossy)
    }

    pub fn has(&self, name: &str) -> bool {
        self.paths(name).next().is_some()
    }

    pub fn parse<T>(&self, name: &str, parse: impl FnOnce(&str) -> Result<T>) -> Result<Option<T>> {
        let parsed = self.texts(name).next().map(|text| parse(&text));
        parsed.transpose().at(|| format!("--{name}"))
    }

    /// Gives `set` each value of each of the `flags`.
    pub fn each_setting(&self, flags: &[Flag], mut set: impl FnMut(&str, &str) -> Result<()>) -> Result<()> {
        self.0
            .iter()
            .filter(|Argument { parameter, .. }| {
                parameter.role == Role::Setting && flags.iter().any(|flag| flag.name == parameter.name)
            })
            .try_for_each(|argument| set(argument.parameter.name, &argument.value.to_string_lossy()))
    }

    /// For a command that has no model.
    pub fn settings(&self) -> Result<Settings> {
        let mut settings = Settings::default();
        self.each_setting(Scenario::FLAGS, |flag, text| settings.set(flag, text))?;
        settings.check().map(|()| settings)
    }

    pub fn exports(&self) -> impl Iterator<Item = (Export, &Path)> {
        self.0.iter().filter_map(|argument| match argument.parameter.role {
            Role::Export(export) => Some((export, argument.value.as_path())),
            _ => None,
        })
    }

    /// The inputs that can be told before any work. The others are known once they have been read.
    pub fn named_files(&self) -> Vec<PathBuf> {
        let mut files = Vec::new();
        for Argument { parameter, value } in &self.0 {
            match parameter.role {
                Role::Operand => files.push(value.clone()),
                Role::Setting => {
                    let text = value.to_string_lossy();
                    let words = text.split([',', '=']).map(Path::new).chain([value.as_path()]);
                    files.extend(words.filter(|word| word.is_file()).map(Path::to_owned));
                }
                _ => {}
            }
        }
        files
    }
}

fn find_flag(parameters: &[Parameter], name: &str) -> Result<Parameter> {
    let flags = || parameters.iter().filter(|parameter| parameter.role != Role::Operand);
    // `from` is a keyword of Python, which spells it `from_`.
    let dashed = name.trim_end_matches('_').replace('_', "-");
    flags()
        .find(|flag| flag.name == dashed || flag.aliases().contains(&dashed.as_str()))
        .copied()
        .ok_or_else(|| {
            // A suggestion has to be a keyword that Python takes.
            let separator = if name.contains('-') { "-" } else { "_" };
            let known: Vec<String> = flags().map(|flag| flag.name.replace('-', separator)).collect();
            let error = usage(names::unknown("flag", name, known.iter().map(String::as_str)));
            super::spellings::advice(&format!("--{dashed}"))
                .into_iter()
                .fold(error, Error::with_help)
        })
}

fn texts_of(parameter: &Parameter, value: &Value) -> Result<Vec<String>> {
    match (parameter.arity, value) {
        (Arity::Switch, Value::Bool(true)) => Ok(vec![true.to_string()]),
        (Arity::Switch, Value::Bool(false) | Value::Null) => Ok(Vec::new()),
        (Arity::Switch, _) => bail!("it is a switch", help("pass True or False")),
        // Here a list is the values to try, where elsewhere it would be a shape.
        (_, Value::Object(varied)) if parameter.name == "vary" => varied
            .iter()
            .map(|(name, values)| Ok(format!("{name}={}", flag_texts(values, true)?.join(","))))
            .collect(),
        (arity, _) => flag_texts(value, arity == Arity::Many),
    }
}
