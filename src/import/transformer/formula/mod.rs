//! The formulas that families are written in. `docs/families.md` describes them for their writers.

mod arguments;
mod functions;
mod parser;
mod term;
mod tokens;

use std::sync::OnceLock;

pub use arguments::Arguments;
pub use functions::{call_function, operate};
use serde_json::Value;
pub use term::{Data, Term};

use crate::error::{Located, Result};

#[derive(Debug)]
pub enum Expression {
    Literal(Value),
    /// A variable, a definition or something built in.
    Name(String),
    /// `$hidden_size`
    Key(String),
    List(Vec<Expression>),
    Not(Box<Expression>),
    Binary(Operator, Box<[Expression; 2]>),
    /// `a if b else c`, in that order.
    Choice(Box<[Expression; 3]>),
    Member(Box<Expression>, String),
    Call(Box<Expression>, Vec<Argument>),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Operator {
    Or,
    And,
    /// `??`: the right side stands in for `none`, but not for `false` or 0.
    Otherwise,
    Equal,
    NotEqual,
    Less,
    LessEqual,
    Greater,
    GreaterEqual,
    In,
    Add,
    Subtract,
    Multiply,
    Divide,
    FloorDivide,
    Remainder,
    Index,
}

#[derive(Debug)]
pub struct Argument {
    pub name: Option<String>,
    pub value: Expression,
}

#[derive(Debug)]
pub struct Parameter {
    pub name: String,
    pub default: Option<Expression>,
}

#[derive(Debug)]
pub struct Statement {
    pub targets: Vec<String>,
    pub returns: bool,
    pub value: Expression,
    /// A trailing `if` without an `else`.
    pub condition: Option<Expression>,
}

#[derive(Debug)]
pub struct Formula {
    pub parameters: Vec<Parameter>,
    pub statements: Vec<Statement>,
}

/// One key of a family's row: a value such as `heads`, or a block such as `mlp(x)`. It is parsed when first used.
#[derive(Debug)]
pub struct Definition {
    row: String,
    heading: String,
    body: Value,
    parsed: OnceLock<Result<Formula>>,
}

impl Definition {
    pub fn new(row: &str, heading: String, body: Value) -> Self {
        Self {
            row: row.to_owned(),
            heading,
            body,
            parsed: OnceLock::new(),
        }
    }

    pub fn name(&self) -> &str {
        self.heading.split('(').next().unwrap_or_default().trim()
    }

    pub fn is_block(&self) -> bool {
        self.heading.contains('(')
    }

    pub fn place(&self) -> String {
        format!("`{}` of [{}]", self.name(), self.row)
    }

    pub fn parsed(&self) -> Result<&Formula> {
        let parse = || parser::parse(&self.heading, &self.body).at(|| self.place());
        self.parsed.get_or_init(parse).as_ref().map_err(Clone::clone)
    }

    pub fn mentions(&self, word: &str) -> bool {
        let text = self.body.as_str().unwrap_or_default();
        let is_whole = |(at, _): (usize, &str)| {
            !text[..at].ends_with(tokens::is_in_word) && !text[at + word.len()..].starts_with(tokens::is_in_word)
        };
        text.match_indices(word).any(is_whole)
    }
}
