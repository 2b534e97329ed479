//! From words to statements, with Python's precedence.

use serde_json::Value;

use super::tokens::{Token, is_in_word, tokens};
use super::{Argument, Expression, Formula, Operator, Parameter, Statement};
use crate::error::{Error, Result, ensure, error};

const MOST_DEPTH: usize = 24;
const KEYWORDS: [&str; 7] = ["if", "else", "and", "or", "not", "in", "return"];
/// The loosest first. `not` binds just looser than the comparisons.
const LEVELS: [&[(&str, Operator)]; 6] = [
    &[("or", Operator::Or)],
    &[("and", Operator::And)],
    &[
        ("==", Operator::Equal),
        ("!=", Operator::NotEqual),
        ("<", Operator::Less),
        ("<=", Operator::LessEqual),
        (">", Operator::Greater),
        (">=", Operator::GreaterEqual),
        ("in", Operator::In),
    ],
    &[("??", Operator::Otherwise)],
    &[("+", Operator::Add), ("-", Operator::Subtract)],
    &[
        ("*", Operator::Multiply),
        ("/", Operator::Divide),
        ("//", Operator::FloorDivide),
        ("%", Operator::Remainder),
    ],
];
const COMPARISONS: usize = 2;

/// A body that is no string stands for itself.
pub fn parse(heading: &str, body: &Value) -> Result<Formula> {
    let mut parser = Parser::new(heading)?;
    parser.name()?;
    let parameters = if parser.takes("(") {
        parser.listed(")", Parser::parameter)?
    } else {
        Vec::new()
    };
    if parser.next < parser.tokens.len() {
        return Err(parser.expected("the end of the name"));
    }
    let statements = match body {
        Value::String(text) => Parser::new(text)?.statements()?,
        other => vec![Statement {
            targets: Vec::new(),
            returns: true,
            value: Expression::Literal(other.clone()),
            condition: None,
        }],
    };
    Ok(Formula { parameters, statements })
}

struct Parser<'a> {
    tokens: Vec<Token<'a>>,
    next: usize,
    depth: usize,
}

impl<'a> Parser<'a> {
    fn new(text: &'a str) -> Result<Self> {
        Ok(Self {
            tokens: tokens(text)?,
            next: 0,
            depth: 0,
        })
    }

    fn is_at(&self, ahead: usize, word: &str) -> bool {
        self.tokens.get(self.next + ahead) == Some(&Token::Word(word))
    }

    fn takes(&mut self, word: &str) -> bool {
        let is_there = self.is_at(0, word);
        self.next += usize::from(is_there);
        is_there
    }

    fn needs(&mut self, word: &str) -> Result<()> {
        if self.takes(word) {
            Ok(())
        } else {
            Err(self.expected(&format!("`{word}`")))
        }
    }

    fn expected(&self, what: &str) -> Error {
        let found = match self.tokens.get(self.next) {
            None | Some(Token::Word("\n")) => "the end of the line".to_owned(),
            Some(Token::Word(word) | Token::Key(word) | Token::Text(word)) => format!("`{word:.40}`"),
            Some(Token::Number(number)) => format!("`{number}`"),
        };
        error!(
            "{what} should stand in the place of {found}",
            help("docs/families.md describes formulas")
        )
    }

    fn name(&mut self) -> Result<String> {
        match self.tokens.get(self.next) {
            Some(&Token::Word(word)) if word.starts_with(is_in_word) && !KEYWORDS.contains(&word) => {
                self.next += 1;
                Ok(word.to_owned())
            }
            _ => Err(self.expected("a name or a value")),
        }
    }

    fn listed<T>(&mut self, end: &str, item: fn(&mut Self) -> Result<T>) -> Result<Vec<T>> {
        let mut items = Vec::new();
        while !self.takes(end) {
            items.push(item(self)?);
            if !self.takes(",") {
                return self.needs(end).map(|()| items);
            }
        }
        Ok(items)
    }

    fn parameter(&mut self) -> Result<Parameter> {
        let name = self.name()?;
        let default = self.takes("=").then(|| self.expression()).transpose()?;
        Ok(Parameter { name, default })
    }

    fn argument(&mut self) -> Result<Argument> {
        let name = self.is_at(1, "=").then(|| self.name()).transpose()?;
        self.next += usize::from(name.is_some());
        let value = self.expression()?;
        Ok(Argument { name, value })
    }

    fn statements(&mut self) -> Result<Vec<Statement>> {
        let mut statements = Vec::new();
        while self.next < self.tokens.len() {
            if !self.takes("\n") {
                statements.push(self.statement()?);
                if self.next < self.tokens.len() && !self.is_at(0, "\n") {
                    return Err(self.expected("the end of the line"));
                }
            }
        }
        Ok(statements)
    }

    fn statement(&mut self) -> Result<Statement> {
        let returns = self.takes("return");
        let assigns = !returns && (self.is_at(1, "=") || self.is_at(1, ","));
        let targets = if assigns {
            self.listed("=", Self::name)?
        } else {
            Vec::new()
        };
        let (mut value, mut condition) = (self.binary(0)?, None);
        if self.takes("if") {
            let holds = self.binary(0)?;
            match self.takes("else") {
                true => value = Expression::Choice(Box::new([value, holds, self.expression()?])),
                false => condition = Some(holds),
            }
        }
        Ok(Statement {
            targets,
            returns,
            value,
            condition,
        })
    }

    fn deeper(&mut self, parse: impl FnOnce(&mut Self) -> Result<Expression>) -> Result<Expression> {
        self.depth += 1;
        ensure!(
            self.depth <= MOST_DEPTH,
            "the formula nests more than {MOST_DEPTH} deep",
            help("split it into several")
        );
        let parsed = parse(self);
        self.depth -= 1;
        parsed
    }

    fn expression(&mut self) -> Result<Expression> {
        self.deeper(|parser| {
            let value = parser.binary(0)?;
            if !parser.takes("if") {
                return Ok(value);
            }
            let condition = parser.binary(0)?;
            parser.needs("else")?;
            Ok(Expression::Choice(Box::new([value, condition, parser.expression()?])))
        })
    }

    fn binary(&mut self, level: usize) -> Result<Expression> {
        let Some(operators) = LEVELS.get(level) else {
            return self.suffixed();
        };
        if level == COMPARISONS && self.takes("not") {
            return Ok(Expression::Not(Box::new(self.deeper(|parser| parser.binary(level))?)));
        }
        let mut left = self.binary(level + 1)?;
        while let Some(&(_, operator)) = operators.iter().find(|(sign, _)| self.takes(sign)) {
            left = Expression::Binary(operator, Box::new([left, self.binary(level + 1)?]));
        }
        Ok(left)
    }

    fn suffixed(&mut self) -> Result<Expression> {
        let mut value = self.atom()?;
        loop {
            value = if self.takes(".") {
                Expression::Member(Box::new(value), self.name()?)
            } else if self.takes("(") {
                Expression::Call(Box::new(value), self.listed(")", Self::argument)?)
            } else if self.takes("[") {
                let index = self.expression()?;
                self.needs("]")?;
                Expression::Binary(Operator::Index, Box::new([value, index]))
            } else {
                return Ok(value);
            };
        }
    }

    fn atom(&mut self) -> Result<Expression> {
        let token = self.tokens.get(self.next).copied();
        self.next += 1;
        Ok(match token {
            Some(Token::Number(number)) => Expression::Literal(number.into()),
            Some(Token::Text(text)) => Expression::Literal(text.into()),
            Some(Token::Key(key)) => Expression::Key(key.to_owned()),
            Some(Token::Word("true")) => Expression::Literal(true.into()),
            Some(Token::Word("false")) => Expression::Literal(false.into()),
            Some(Token::Word("none")) => Expression::Literal(Value::Null),
            Some(Token::Word("[")) => Expression::List(self.listed("]", Self::expression)?),
            Some(Token::Word("-")) => {
                let sides = [Expression::Literal(0.into()), self.deeper(Self::suffixed)?];
                Expression::Binary(Operator::Subtract, Box::new(sides))
            }
            Some(Token::Word("(")) => {
                let inner = self.expression()?;
                self.needs(")")?;
                inner
            }
            _ => {
                self.next -= 1;
                Expression::Name(self.name()?)
            }
        })
    }
}
