//! Assumptions that the answer rests on.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// Something that dryfit assumed because nobody told it.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct Guess {
    /// What the guess is about: a flag, a dimension, an op type or a device.
    pub subject: String,
    /// What was assumed, and how to replace the assumption.
    pub message: String,
}

/// Guesses in the order they were made, each subject once, and the warnings that belong beside the verdict.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Guesses {
    guesses: Vec<Guess>,
    warnings: Vec<String>,
}

impl Guesses {
    pub fn add(&mut self, subject: impl Into<String>, message: impl Into<String>) {
        let subject = subject.into();
        if !self.has(&subject) {
            self.guesses.push(Guess {
                subject,
                message: message.into(),
            });
        }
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
            self.add(&guess.subject, &guess.message);
        }
        others.warnings.iter().for_each(|warning| self.warn(warning.clone()));
    }

    pub fn into_vec(self) -> Vec<Guess> {
        self.guesses
    }
}
