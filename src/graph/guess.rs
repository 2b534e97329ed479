//! Assumptions that the answer rests on.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::names::choice;

choice! {
    /// A part of an answer.
    pub enum Figure as "figure" {
        /// Every time, and so the cost too.
        Time = "time",
        /// The cost alone.
        Cost = "cost",
    }
}

/// How far a guess moves an answer.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct Influence {
    /// What it moves.
    pub figure: Figure,
    /// Nine times in ten, by no more than this.
    pub percent: u32,
}

impl Influence {
    pub(crate) fn on(figure: Figure, spread: f64) -> Self {
        Self {
            figure,
            percent: (100.0 * spread).round() as u32,
        }
    }
}

/// Something that dryfit assumed because nobody told it.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct Guess {
    /// What the guess is about: a flag, a dimension, an op type or a device.
    pub subject: String,
    /// What was assumed, and how to replace the assumption.
    pub message: String,
    /// How far that moves the answer, where this is known.
    #[serde(default)]
    pub moves: Option<Influence>,
}

impl Guess {
    pub(crate) const ABOUT_EVIDENCE: &str = "evidence";
    pub(crate) const ABOUT_ROUTING: &str = "routing";

    /// For a view that states the evidence beside the verdict. That guess then adds only how far it moves the answer.
    pub(crate) fn is_apart_from_evidence(&self) -> bool {
        self.subject != Self::ABOUT_EVIDENCE || self.moves.is_some()
    }

    /// Those that move the time come first, by how far. What is not known to be small comes before what is.
    pub(crate) fn rank(&self) -> impl Ord + use<> {
        let (place, percent) = match self.moves {
            Some(Influence {
                figure: Figure::Time,
                percent: percent @ 1..,
            }) => (0, percent),
            None => (1, 0),
            Some(Influence { percent, .. }) => (2, percent),
        };
        (place, std::cmp::Reverse(percent))
    }
}

/// Guesses, each subject once, and the warnings that belong beside the verdict.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Guesses {
    guesses: Vec<Guess>,
    warnings: Vec<String>,
}

impl Guesses {
    pub fn add(&mut self, subject: impl Into<String>, message: impl Into<String>) {
        self.add_moving(subject, message, None);
    }

    pub fn add_moving(&mut self, subject: impl Into<String>, message: impl Into<String>, moves: Option<Influence>) {
        let subject = subject.into();
        if !self.has(&subject) {
            self.guesses.push(Guess {
                subject,
                message: message.into(),
                moves,
            });
        }
    }

    /// Adds the guesses that `make` makes, which all move the answer so far.
    pub fn all_moving(&mut self, moves: Option<Influence>, make: impl FnOnce(&mut Self)) {
        let earlier = self.guesses.len();
        make(self);
        self.guesses[earlier..].iter_mut().for_each(|guess| guess.moves = moves);
    }

    /// Says how far a guess moves the answer, once that is known.
    pub fn quantify(&mut self, subject: &str, moves: Influence) {
        let about = self.guesses.iter_mut().filter(|guess| guess.subject == subject);
        about.for_each(|guess| guess.moves = Some(moves));
    }

    pub fn push(&mut self, guess: Guess) {
        self.add_moving(guess.subject, guess.message, guess.moves);
    }

    /// States, once, something that can change the whole answer.
    pub fn warn(&mut self, warning: String) {
        if !self.warnings.contains(&warning) {
            self.warnings.push(warning);
        }
    }

    pub fn warnings(&self) -> &[String] {
        &self.warnings
    }

    pub fn has(&self, subject: &str) -> bool {
        self.guesses.iter().any(|guess| guess.subject == subject)
    }

    pub fn extend(&mut self, others: &Self) {
        for guess in &others.guesses {
            self.push(guess.clone());
        }
        others.warnings.iter().for_each(|warning| self.warn(warning.clone()));
    }

    /// What matters most comes first; else they keep the order in which they were made.
    pub fn into_vec(mut self) -> Vec<Guess> {
        self.guesses.sort_by_key(Guess::rank);
        self.guesses
    }
}
