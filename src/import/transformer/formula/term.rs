//! What a formula comes to.

use std::borrow::Cow;
use std::fmt;
use std::rc::Rc;

use serde_json::{Map, Value};

use super::Definition;
use crate::error::{Error, Result, error};
use crate::graph::Axis;
use crate::import::transformer::plan::Width;
use crate::import::transformer::trace::{Matrix, Traced};

/// No size in a real config comes near this, and products of a few stay far from overflow.
const MOST_SIZE: u64 = 1 << 28;

#[derive(Debug, Clone, Default)]
pub enum Data<'a> {
    #[default]
    None,
    Flag(bool),
    Number(f64),
    Text(Cow<'a, str>),
    List(Rc<[Term<'a>]>),
    /// A list as the config has it.
    Array(&'a [Value]),
    Object(&'a Map<String, Value>),
    Width(Width),
    Matrix(Rc<Matrix>),
    Tensor(Traced),
    /// A place in the list of configs.
    Config(usize),
    Block(usize, &'a Definition),
}

#[derive(Debug, Clone, Default)]
pub struct Term<'a> {
    pub data: Data<'a>,
    /// The key of the config that it goes back to, which gets the blame if it is unfit.
    pub key: Option<&'a str>,
}

impl<'a> From<Data<'a>> for Term<'a> {
    fn from(data: Data<'a>) -> Self {
        Self { data, key: None }
    }
}

impl<'a> Term<'a> {
    pub fn of_json(value: Option<&'a Value>, key: Option<&'a str>) -> Self {
        let data = match value {
            None | Some(Value::Null) => Data::None,
            Some(Value::Bool(flag)) => Data::Flag(*flag),
            Some(Value::Number(number)) => number.as_f64().map_or(Data::None, Data::Number),
            Some(Value::String(text)) => Data::Text(text.into()),
            Some(Value::Array(items)) => Data::Array(items),
            Some(Value::Object(keys)) => Data::Object(keys),
        };
        Self { data, key }
    }

    pub fn of_count(count: Option<u64>) -> Self {
        count.map_or(Data::None, |count| Data::Number(count as f64)).into()
    }

    pub fn is_none(&self) -> bool {
        matches!(self.data, Data::None)
    }

    /// As in Python: `none`, `false`, 0 and what is empty do not hold.
    pub fn holds(&self) -> bool {
        match &self.data {
            Data::None => false,
            Data::Flag(flag) => *flag,
            Data::Number(number) => *number != 0.0,
            _ => self.length() != Some(0),
        }
    }

    pub fn length(&self) -> Option<usize> {
        match &self.data {
            Data::Text(text) => Some(text.len()),
            Data::List(items) => Some(items.len()),
            Data::Array(items) => Some(items.len()),
            Data::Object(keys) => Some(keys.len()),
            _ => None,
        }
    }

    /// `none` beyond the end.
    pub fn item(&self, index: usize) -> Self {
        match &self.data {
            Data::List(items) => items.get(index).cloned().unwrap_or_default(),
            Data::Array(items) => Self::of_json(items.get(index), self.key),
            Data::Text(text) => Self {
                data: text
                    .get(index..=index)
                    .map_or(Data::None, |letter| Data::Text(letter.to_owned().into())),
                key: self.key,
            },
            _ => Self::of_json(None, self.key),
        }
    }

    pub fn items(&self) -> impl Iterator<Item = Self> {
        (0..self.length().unwrap_or(0)).map(|index| self.item(index))
    }

    pub fn equals(&self, other: &Self) -> bool {
        match (&self.data, &other.data) {
            (Data::None, Data::None) => true,
            (Data::Flag(a), Data::Flag(b)) => a == b,
            (Data::Text(a), Data::Text(b)) => a == b,
            (Data::Width(a), Data::Width(b)) => a == b,
            (Data::Number(_) | Data::Width(_), Data::Number(_) | Data::Width(_)) => self.number() == other.number(),
            _ => false,
        }
    }

    /// The error for a term that is not `wanted`.
    pub fn unfit(&self, wanted: &str) -> Error {
        match (self.key, self.holds()) {
            (Some(key), false) => error!(
                "`{key}` is missing or 0",
                help("pass the model's own, whole config.json")
            ),
            (Some(key), true) => error!("`{key}` gives {self}", help("it must give {wanted}")),
            (None, _) => error!("{self} stands in the place of {wanted}"),
        }
    }

    pub fn number(&self) -> Result<f64> {
        match self.data {
            Data::Number(number) => Ok(number),
            Data::Width(width) => Ok(width.size as f64),
            Data::Flag(flag) if self.key.is_none() => Ok(u8::from(flag).into()),
            _ => Err(self.unfit("a number, without quotes")),
        }
    }

    pub fn count(&self) -> Result<u64> {
        let number = self.number()?;
        match number.fract() == 0.0 && (0.0..=MOST_SIZE as f64).contains(&number) {
            true => Ok(number as u64),
            false => Err(self.unfit(&format!("a whole number from 0 to {MOST_SIZE}"))),
        }
    }

    pub fn size(&self) -> Result<u64> {
        match self.count()? {
            0 => Err(self.unfit("a size of 1 or more")),
            size => Ok(size),
        }
    }

    /// A size where `none`, `false` and 0 mean that there is none.
    pub fn optional_size(&self) -> Result<Option<u64>> {
        self.holds().then(|| self.size()).transpose()
    }

    pub fn width(&self) -> Result<Width> {
        match self.data {
            Data::Width(width) => Ok(width),
            _ => Ok(Width::new(self.size()?, Axis::Whole)),
        }
    }

    pub fn text(&self) -> Result<&str> {
        match &self.data {
            Data::Text(text) => Ok(text),
            _ => Err(self.unfit("a name in quotes")),
        }
    }

    pub fn text_or<'t>(&'t self, default: &'t str) -> Result<&'t str> {
        if self.is_none() { Ok(default) } else { self.text() }
    }

    pub fn tensor(&self) -> Result<Traced> {
        match self.data {
            Data::Tensor(tensor) => Ok(tensor),
            _ => Err(self.unfit("a tensor")),
        }
    }
}

impl fmt::Display for Term<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.data {
            Data::None => f.write_str("none"),
            Data::Flag(flag) => write!(f, "{flag}"),
            Data::Number(number) if number.abs() < 1e18 => write!(f, "{number}"),
            Data::Number(number) => write!(f, "{number:e}"),
            Data::Width(width) => write!(f, "{}", width.size),
            Data::Text(text) => write!(f, "\"{text:.80}\""),
            Data::List(_) | Data::Array(_) => f.write_str("a list"),
            Data::Object(_) | Data::Config(_) => f.write_str("a table"),
            Data::Matrix(_) => f.write_str("a matrix"),
            Data::Tensor(_) => f.write_str("a tensor"),
            Data::Block(..) => f.write_str("a block"),
        }
    }
}
