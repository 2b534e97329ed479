//! The operands and flags of commands, declared once for every front end.

use crate::Export;
use crate::scenario::{Arity, Flag, Scenario};

/// One operand or flag of a [`Command`](super::Command).
#[derive(Debug, Clone, Copy)]
#[non_exhaustive]
pub struct Parameter {
    /// As on the command line, without the dashes in front.
    pub name: &'static str,
    /// A letter that stands for the flag.
    pub short: Option<char>,
    /// A placeholder for its value, as in `N` or `NAME=N`.
    pub value_name: &'static str,
    /// What it does.
    pub help: &'static str,
    /// The group that it is listed under.
    pub heading: Option<&'static str>,
    /// How many values it takes.
    pub arity: Arity,
    /// What its value is for.
    pub role: Role,
    /// The command cannot do without it.
    pub is_required: bool,
    /// Help leaves it out, since another command's help has it.
    pub is_hidden: bool,
}

/// What the value of a [`Parameter`] is for.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Role {
    /// It is given by position: a model, a file or a name.
    Operand,
    /// It changes the question.
    Setting,
    /// It only chooses the form of the response's text.
    TextStyle,
    /// The path of an export of the response.
    Export(Export),
    /// The path of the file that the command makes.
    Output,
}

impl Parameter {
    pub(super) const MODEL: Self = Self::operand(
        "model",
        "MODEL",
        "A model file or folder, a name from `dryfit models`, or a scenario file",
    );
    /// For a command that takes `--from`.
    pub(super) const MODEL_OR_RECIPE: Self = Self {
        is_required: false,
        help: "A model file or folder, a name from `dryfit models`, a scenario file, or a recipe.yaml",
        ..Self::MODEL
    };
    pub(super) const HTML: Self = Self::export(
        "html",
        Export::Html,
        "Write the report as one HTML file that works offline",
    );
    pub(super) const TRACE: Self = Self::export(
        "trace",
        Export::Trace,
        "Write a trace for Perfetto; compressed if FILE ends in .gz",
    );

    /// Other tools' names for the flag.
    pub fn aliases(&self) -> &'static [&'static str] {
        super::spellings::aliases(self.name)
    }

    pub(super) const fn option(name: &'static str, value_name: &'static str, help: &'static str) -> Self {
        Self {
            name,
            short: None,
            value_name,
            help,
            heading: None,
            arity: Arity::One,
            role: Role::Setting,
            is_required: false,
            is_hidden: false,
        }
    }

    pub(super) const fn operand(name: &'static str, value_name: &'static str, help: &'static str) -> Self {
        Self {
            role: Role::Operand,
            ..Self::option(name, value_name, help).required()
        }
    }

    pub(super) const fn switch(name: &'static str, help: &'static str) -> Self {
        Self {
            arity: Arity::Switch,
            ..Self::option(name, "", help)
        }
    }

    pub(super) const fn text_style(name: &'static str, help: &'static str) -> Self {
        Self {
            role: Role::TextStyle,
            ..Self::switch(name, help).under("Output")
        }
    }

    pub(super) const fn export(name: &'static str, export: Export, help: &'static str) -> Self {
        Self {
            role: Role::Export(export),
            ..Self::option(name, "FILE", help).under("Output")
        }
    }

    pub(super) const fn under(self, heading: &'static str) -> Self {
        Self {
            heading: Some(heading),
            ..self
        }
    }

    pub(super) const fn required(self) -> Self {
        Self {
            is_required: true,
            ..self
        }
    }

    pub(super) const fn repeated(self) -> Self {
        Self {
            arity: Arity::Many,
            ..self
        }
    }

    pub(super) const fn with_help(self, help: &'static str) -> Self {
        Self { help, ..self }
    }

    pub(super) fn of(flag: &Flag) -> Self {
        Self {
            arity: flag.arity,
            ..Self::option(flag.name, flag.value_name, flag.help).under(flag.heading)
        }
    }

    /// The flags of `dryfit run` whose names `applies` picks.
    pub(super) fn settings(applies: impl Fn(&str) -> bool) -> impl Iterator<Item = Self> {
        Scenario::FLAGS
            .iter()
            .filter(move |flag| applies(flag.name))
            .map(Self::of)
    }
}
