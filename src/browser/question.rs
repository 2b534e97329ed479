//! A command as a form holds it, and as a shell reads it.

use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::api::{Arity, Command, Parameter, Request, Role};
use crate::error::{Result, ensure, error};
use crate::files::command_line;
use crate::names;

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub struct Question {
    command: String,
    model: Option<String>,
    /// In order. A switch has no value.
    flags: Vec<(String, Option<String>)>,
}

/// A flag that changes the question. The others write files or style the terminal.
fn setting(parameters: &[Parameter], name: &str) -> Result<Parameter> {
    let flags = parameters.iter().filter(|flag| flag.role != Role::Operand);
    let found = flags
        .clone()
        .find(|flag| flag.name == name || flag.aliases().contains(&name));
    let flag = found.ok_or_else(|| names::unknown("flag", name, flags.map(|flag| flag.name)))?;
    ensure!(
        flag.role == Role::Setting,
        "--{name} is for the command line",
        help("drop it")
    );
    Ok(*flag)
}

impl Question {
    /// The line may start with `dryfit`.
    pub fn parse(line: &str) -> Result<Self> {
        let words =
            shlex::split(line).ok_or_else(|| error!("a quote is not closed", help("copy the whole command")))?;
        let mut words = words
            .into_iter()
            .skip_while(|word| word == "dryfit")
            .filter(|word| word != "--json");
        let command = words.next().unwrap_or_default();
        let parameters = Command::named(&command)?.parameters();
        let (mut model, mut flags) = (None, Vec::new());
        while let Some(word) = words.next() {
            let Some(flag) = word.strip_prefix("--") else {
                ensure!(
                    model.is_none(),
                    "`{word}` is one operand too many",
                    help("name one model")
                );
                model = Some(word);
                continue;
            };
            let (name, attached) = flag
                .split_once('=')
                .map_or((flag, None), |(name, value)| (name, Some(value.to_owned())));
            let Parameter { name, arity, .. } = setting(&parameters, name)?;
            let is_switch = arity == Arity::Switch;
            let value = if is_switch {
                attached
            } else {
                attached.or_else(|| words.next())
            };
            ensure!(
                value.is_none() == is_switch,
                "--{name} takes {} value",
                if is_switch { "no" } else { "a" }
            );
            flags.push((name.to_owned(), value));
        }
        Ok(Self { command, model, flags })
    }

    pub fn line(&self) -> String {
        let flags = self
            .flags
            .iter()
            .flat_map(|(name, value)| [Some(format!("--{name}")), value.clone()]);
        command_line(
            &self.command,
            &self
                .model
                .clone()
                .into_iter()
                .chain(flags.flatten())
                .collect::<Vec<_>>(),
        )
    }

    pub fn request(&self) -> Result<Request> {
        let parameters = Command::named(&self.command)?.parameters();
        self.flags
            .iter()
            .try_fold(Request::new(&self.command, &self.model), |request, (name, value)| {
                setting(&parameters, name)?;
                Ok(request.with(name, value.as_deref().map_or(Value::Bool(true), Value::from)))
            })
    }
}
