//! How settings are spelled. One table serves the command line, scenario files, sweeps and Python.

use std::fmt::Display;

use serde_json::{Value, json};

use crate::cluster::Prices;
use crate::error::{Result, bail, ensure, error};
use crate::graph::Shape;
use crate::units::{self, show};

/// How many values a flag takes.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Arity {
    /// None: it is on or off.
    Switch,
    /// One.
    One,
    /// One each time, and it may be repeated.
    Many,
}

/// The description of one setting.
#[derive(Debug, Clone, Copy)]
pub struct Flag {
    /// As on the command line, without the dashes in front.
    pub name: &'static str,
    /// A placeholder for its value, as in `N` or `NAME=N`.
    pub value_name: &'static str,
    /// What it does.
    pub help: &'static str,
    /// The group that it is listed under.
    pub heading: &'static str,
    /// How many values it takes.
    pub arity: Arity,
    /// The JSON Schema of its value in a scenario file.
    pub schema: fn() -> Value,
    /// It changes what is computed, and not only how, so runs that differ in it are no alternatives to each other.
    pub changes_work: bool,
}

/// A value that a flag can have.
pub trait FlagValue: Sized {
    fn parse(text: &str) -> Result<Self>;
    /// Text that parses back to it.
    fn text(&self) -> String;
    fn json(&self) -> Value {
        self.text().into()
    }
    fn schema() -> Value {
        json!({ "type": ["string", "number"] })
    }
}

/// The field of a setting.
pub trait Field {
    const ARITY: Arity;
    fn set(&mut self, text: &str) -> Result<()>;
    fn push_args(&self, name: &str, args: &mut Vec<String>);
    fn json(&self) -> Value;
    fn schema() -> Value;
}

fn push_pair(name: &str, text: String, args: &mut Vec<String>) {
    if text.starts_with('-') {
        args.push(format!("--{name}={text}"))
    } else {
        args.extend([format!("--{name}"), text])
    }
}

impl Field for bool {
    const ARITY: Arity = Arity::Switch;
    fn set(&mut self, text: &str) -> Result<()> {
        FlagValue::parse(text).map(|value| *self = value)
    }
    fn push_args(&self, name: &str, args: &mut Vec<String>) {
        args.extend(self.then(|| format!("--{name}")));
    }
    fn json(&self) -> Value {
        (*self).into()
    }
    fn schema() -> Value {
        <Self as FlagValue>::schema()
    }
}

impl<T: FlagValue> Field for Option<T> {
    const ARITY: Arity = Arity::One;
    fn set(&mut self, text: &str) -> Result<()> {
        T::parse(text).map(|value| *self = Some(value))
    }
    fn push_args(&self, name: &str, args: &mut Vec<String>) {
        self.iter().for_each(|value| push_pair(name, value.text(), args));
    }
    fn json(&self) -> Value {
        self.as_ref().map_or(Value::Null, T::json)
    }
    fn schema() -> Value {
        T::schema()
    }
}

impl Field for Vec<String> {
    const ARITY: Arity = Arity::Many;
    fn set(&mut self, text: &str) -> Result<()> {
        self.extend((!self.iter().any(|known| known == text)).then(|| text.to_owned()));
        Ok(())
    }
    fn push_args(&self, name: &str, args: &mut Vec<String>) {
        self.iter().for_each(|value| push_pair(name, value.clone(), args));
    }
    fn json(&self) -> Value {
        self.clone().into()
    }
    fn schema() -> Value {
        json!({ "type": ["array", "string"], "items": { "type": "string" } })
    }
}

/// `NAME=VALUE` pairs. A later value for a name replaces an earlier one, and a bare value has an empty name.
impl<T: FlagValue> Field for Vec<(String, T)> {
    const ARITY: Arity = Arity::Many;
    fn set(&mut self, text: &str) -> Result<()> {
        let (name, value) = text.rsplit_once('=').unwrap_or(("", text));
        let value = T::parse(value).map_err(|error| error.or_help("write NAME=VALUE"))?;
        self.retain(|(known, _)| known != name);
        self.push((name.to_owned(), value));
        Ok(())
    }
    fn push_args(&self, flag: &str, args: &mut Vec<String>) {
        for (name, value) in self {
            push_pair(
                flag,
                if name.is_empty() {
                    value.text()
                } else {
                    format!("{name}={}", value.text())
                },
                args,
            );
        }
    }
    fn json(&self) -> Value {
        Value::Object(self.iter().map(|(name, value)| (name.clone(), value.json())).collect())
    }
    fn schema() -> Value {
        json!({ "type": ["object", "array", "string", "integer"], "additionalProperties": T::schema() })
    }
}

impl Field for Prices {
    const ARITY: Arity = Arity::Many;
    fn set(&mut self, text: &str) -> Result<()> {
        self.add(text).map(drop)
    }
    fn push_args(&self, flag: &str, args: &mut Vec<String>) {
        let pairs: Vec<(String, f64)> = self.iter().map(|(name, dollars)| (name.to_owned(), dollars)).collect();
        pairs.push_args(flag, args);
    }
    /// One price for all is a plain number.
    fn json(&self) -> Value {
        match self.iter().collect::<Vec<_>>()[..] {
            [] => Value::Null,
            [("", dollars)] => dollars.into(),
            ref pairs => pairs.iter().copied().collect(),
        }
    }
    fn schema() -> Value {
        json!({ "type": ["object", "array", "string", "number"], "additionalProperties": f64::schema() })
    }
}

impl FlagValue for bool {
    fn parse(text: &str) -> Result<Self> {
        match text.trim().to_lowercase().as_str() {
            "true" | "yes" | "on" | "1" => Ok(true),
            "false" | "no" | "off" | "0" => Ok(false),
            _ => bail!("`{text}` is neither true nor false"),
        }
    }
    fn text(&self) -> String {
        self.to_string()
    }
    fn json(&self) -> Value {
        (*self).into()
    }
    fn schema() -> Value {
        json!({ "type": "boolean" })
    }
}

macro_rules! numeric {
    ($($type:ty => $parse:expr),+) => {$(
        impl FlagValue for $type {
            fn parse(text: &str) -> Result<Self> {
                $parse(text)
            }
            fn text(&self) -> String {
                self.to_string()
            }
            fn json(&self) -> Value {
                (*self).into()
            }
        }
    )+};
}
numeric!(u64 => units::parse_count, f64 => |text: &str| units::parse_number(text.trim().trim_start_matches('$')),
    i64 => |text: &str| text.trim().parse().map_err(|_| error!("`{text}` is not a whole number")));

impl FlagValue for String {
    fn parse(text: &str) -> Result<Self> {
        ensure!(!text.trim().is_empty(), "the value is empty");
        Ok(text.to_owned())
    }
    fn text(&self) -> String {
        self.clone()
    }
}

impl FlagValue for Shape {
    fn parse(text: &str) -> Result<Self> {
        let sizes = text.trim().trim_matches(['[', ']', '(', ')']);
        let sizes = sizes
            .split(['x', 'X', '×', ','])
            .filter(|_| !["", "scalar"].contains(&sizes));
        sizes
            .map(units::parse_count)
            .collect::<Result<_>>()
            .map_err(|error| error.with_help("write a shape like input=2x3x224x224"))
    }
    fn text(&self) -> String {
        show::shape(self)
    }
    fn json(&self) -> Value {
        self.to_vec().into()
    }
    fn schema() -> Value {
        json!({ "type": ["array", "string", "integer"], "items": { "type": "integer", "minimum": 0 } })
    }
}

/// A size that may be left for dryfit to find.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Extent {
    Exactly(u64),
    /// The largest that fits.
    Max,
}

impl Extent {
    pub fn exact(self) -> Option<u64> {
        if let Self::Exactly(size) = self {
            Some(size)
        } else {
            None
        }
    }
}

impl FlagValue for Extent {
    fn parse(text: &str) -> Result<Self> {
        if text.trim().eq_ignore_ascii_case("max") {
            Ok(Self::Max)
        } else {
            units::parse_count(text).map(Self::Exactly)
        }
    }
    fn text(&self) -> String {
        self.exact().map_or_else(|| "max".to_owned(), |size| size.to_string())
    }
    fn json(&self) -> Value {
        self.exact().map_or_else(|| "max".into(), Into::into)
    }
}

/// Marks a type whose own `FromStr` and `Display` are its spelling.
pub trait Spelled: std::str::FromStr<Err = crate::Error> + Display + schemars::JsonSchema {}

impl<T: Spelled> FlagValue for T {
    fn parse(text: &str) -> Result<Self> {
        text.parse()
    }
    fn schema() -> Value {
        T::json_schema(&mut schemars::SchemaGenerator::default()).to_value()
    }
    fn text(&self) -> String {
        self.to_string()
    }
}

/// Declares a struct of settings, with its table of flags and its conversions to and from text. `[work]` after a
/// type marks a flag that [changes the work](Flag::changes_work).
macro_rules! settings {
    ($(#[$meta:meta])* pub struct $name:ident {
        $($heading:literal { $(#[doc = $help:literal] $field:ident = $flag:literal $value:literal: $type:ty $([$mark:ident])?,)+ })+
    }) => {
        $(#[$meta])*
        #[derive(Debug, Clone, Default, PartialEq)]
        pub struct $name { $($(#[doc = $help] pub $field: $type,)+)+ }

        impl $name {
            pub const FLAGS: &[$crate::scenario::Flag] = &[$($($crate::scenario::Flag {
                name: $flag,
                value_name: $value,
                help: $help.trim_ascii(),
                heading: $heading,
                arity: <$type as $crate::scenario::Field>::ARITY,
                schema: <$type as $crate::scenario::Field>::schema,
                changes_work: matches!(stringify!($($mark)?).as_bytes(), b"work"),
            },)+)+];

            /// Sets a flag from its text. Its name may be spelled with `_`.
            pub fn set(&mut self, flag: &str, text: &str) -> $crate::error::Result<()> {
                match $crate::names::fold(flag).trim_start_matches('-') {
                    $($($flag => $crate::scenario::Field::set(&mut self.$field, text)
                        .map_err(|error| error.at(concat!("--", $flag))),)+)+
                    _ => Err($crate::names::unknown("setting", flag, Self::FLAGS.iter().map(|flag| flag.name))),
                }
            }

            /// The settings that are given, as words of a command line.
            pub fn args(&self) -> Vec<String> {
                let mut args = Vec::new();
                $($($crate::scenario::Field::push_args(&self.$field, $flag, &mut args);)+)+
                args
            }

            /// The flags that differ from not being given.
            pub fn given(&self) -> Vec<&'static str> {
                let flags = [$($(($flag, self.$field != <$type>::default()),)+)+];
                flags.into_iter().filter_map(|(flag, is_given)| is_given.then_some(flag)).collect()
            }

            pub fn json(&self) -> serde_json::Map<String, serde_json::Value> {
                [$($(($flag.to_owned(), $crate::scenario::Field::json(&self.$field)),)+)+].into_iter().collect()
            }
        }
    };
}
pub(crate) use settings;
