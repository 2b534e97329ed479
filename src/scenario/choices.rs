//! Flags that take a comma-separated list of names.

use std::fmt;
use std::marker::PhantomData;
use std::str::FromStr;

use super::flag::FlagValue;
use crate::error::{Error, Result};
use crate::names::{self, Choice, choice};

choice! {
    /// What a stack hides behind compute.
    pub enum Overlap as "kind of overlap" {
        Tensor = "tp",
        Data = "dp",
        Pipeline = "pp",
        Expert = "ep",
        /// Each weight is updated as soon as its gradient is there.
        Optimizer = "optimizer",
    }
}

/// A set of choices, written `a,b` or `none`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct List<T>(u32, PhantomData<T>);

impl<T> Default for List<T> {
    fn default() -> Self {
        Self(0, PhantomData)
    }
}

impl<T: Choice> List<T> {
    pub fn has(self, item: T) -> bool {
        self.0 & 1 << item.index() != 0
    }

    pub fn with(self, item: T) -> Self {
        Self(self.0 | 1 << item.index(), PhantomData)
    }

    pub fn is_empty(self) -> bool {
        self.0 == 0
    }

    pub fn iter(self) -> impl Iterator<Item = T> {
        T::ALL.iter().copied().filter(move |&item| self.has(item))
    }
}

impl<T: Choice> FromIterator<T> for List<T> {
    fn from_iter<I: IntoIterator<Item = T>>(items: I) -> Self {
        items.into_iter().fold(Self::default(), Self::with)
    }
}

impl<T: Choice> FromStr for List<T> {
    type Err = Error;
    fn from_str(text: &str) -> Result<Self> {
        if names::fold(text) == "none" {
            return Ok(Self::default());
        }
        text.trim()
            .trim_end_matches(',')
            .split(',')
            .map(str::parse::<T>)
            .collect()
    }
}

impl<T: Choice> fmt::Display for List<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let names: Vec<String> = self.iter().map(|item| item.to_string()).collect();
        f.write_str(&if self.is_empty() {
            "none".to_owned()
        } else {
            names.join(",")
        })
    }
}

impl<T: Choice> FlagValue for List<T> {
    fn parse(text: &str) -> Result<Self> {
        text.parse()
    }
    fn text(&self) -> String {
        self.to_string()
    }
    fn schema() -> serde_json::Value {
        Self::schema_beside(&["none"])
    }
}

impl<T: Choice> List<T> {
    /// Of a list, or one of some `words`.
    pub(super) fn schema_beside(words: &[&str]) -> serde_json::Value {
        let items: Vec<String> = T::ALL.iter().map(ToString::to_string).collect();
        let (words, item) = (words.join("|"), items.join("|"));
        serde_json::json!({ "type": "string", "pattern": format!("^({words}|({item})(, *({item}))*)$") })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_list_is_a_set_in_one_spelling() {
        let spelled = |text: &str| text.parse::<List<Overlap>>().map(|list| list.to_string());
        assert_eq!(spelled("PP, tp,pp,").unwrap(), "tp,pp");
        assert_eq!(spelled("None").unwrap(), "none");
        assert_eq!(
            spelled("tp,optimiser").unwrap_err().help(),
            Some("did you mean `optimizer`?")
        );
        assert!(spelled("").is_err());
    }
}
