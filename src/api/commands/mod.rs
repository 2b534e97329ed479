//! One file for each command, which declares its parameters, calls the library and chooses the views.

mod calibrate;
mod catalogues;
mod check;
mod diff;
mod inspect;
mod kernels;
mod pack;
mod plan;
mod refit;
mod run;
mod serving;
mod sweep;
mod sweep_csv;
mod sweep_json;

use super::{Call, Parameter, Response};
use crate::error::{ErrorKind, Result};
use crate::names;

/// The description of a command, from which a front end makes its help, keywords or form.
#[derive(Debug)]
pub struct Command {
    /// As on the command line.
    pub name: &'static str,
    /// What it does, in one line.
    pub about: &'static str,
    /// What its help ends with. A paragraph is one line, and examples stay within 80 columns.
    pub examples: &'static str,
    parameters: fn() -> Vec<Parameter>,
    pub(super) act: fn(Call<'_>) -> Result<Response>,
}

impl Command {
    /// In the order of the help.
    pub const ALL: &[Self] = &[
        run::COMMAND,
        inspect::COMMAND,
        plan::COMMAND,
        sweep::COMMAND,
        check::COMMAND,
        diff::COMMAND,
        serving::COMMAND,
        kernels::COMMAND,
        calibrate::COMMAND,
        refit::COMMAND,
        pack::COMMAND,
        catalogues::DEVICES,
        catalogues::MODELS,
        catalogues::RUNTIMES,
    ];

    /// The one of that name.
    pub fn named(name: &str) -> Result<&'static Self> {
        let known = Self::ALL.iter().map(|command| command.name);
        let found = Self::ALL.iter().find(|command| command.name == name);
        found.ok_or_else(|| names::unknown("command", name, known).with_kind(ErrorKind::Usage))
    }

    /// Its operands and flags.
    pub fn parameters(&self) -> Vec<Parameter> {
        (self.parameters)()
    }
}
