//! The arguments of one call.

use std::collections::VecDeque;

use super::Term;
use crate::error::{Result, bail};

#[derive(Debug, Default)]
pub struct Arguments<'a> {
    pub positional: VecDeque<Term<'a>>,
    pub named: Vec<(&'a str, Term<'a>)>,
}

impl<'a> Arguments<'a> {
    fn remove(&mut self, name: &str) -> Option<Term<'a>> {
        let place = self.named.iter().position(|(given, _)| *given == name)?;
        Some(self.named.remove(place).1)
    }

    /// The argument of that name, or else the next one without a name.
    pub fn given(&mut self, name: &str) -> Option<Term<'a>> {
        self.remove(name).or_else(|| self.positional.pop_front())
    }

    /// The same, and `none` if it is left out.
    pub fn take(&mut self, name: &str) -> Term<'a> {
        self.given(name).unwrap_or_default()
    }

    /// An argument that must be given by its name; `none` if it is left out.
    pub fn named(&mut self, name: &str) -> Term<'a> {
        self.remove(name).unwrap_or_default()
    }

    pub fn rest(&mut self) -> Vec<Term<'a>> {
        self.positional.drain(..).collect()
    }

    /// Refuses what the callee has not taken.
    pub fn finish(self, callee: &str) -> Result<()> {
        match (self.named.first(), self.positional.front()) {
            (Some((name, _)), _) => bail!("`{callee}` has no argument `{name}`"),
            (_, Some(_)) => bail!("`{callee}` is given too many arguments"),
            _ => Ok(()),
        }
    }
}
