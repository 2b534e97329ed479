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

/// Guesses in the order they were made, each subject once.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Guesses(Vec<Guess>);

impl Guesses {
    pub fn add(&mut self, subject: impl Into<String>, message: impl Into<String>) {
        let subject = subject.into();
        if !self.has(&subject) {
            self.0.push(Guess {
                subject,
                message: message.into(),
            });
        }
    }

    pub fn has(&self, subject: &str) -> bool {
        self.0.iter().any(|guess| guess.subject == subject)
    }

    pub fn extend(&mut self, others: &Self) {
        for guess in &others.0 {
            self.add(&guess.subject, &guess.message);
        }
    }

    pub fn into_vec(self) -> Vec<Guess> {
        self.0
    }
}
