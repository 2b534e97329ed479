//! Other tools' settings, in and out: recipes and command lines become scenarios, and answers become lines to launch.
//!
//! Each of the [`tools`] reads its [`keys`] into a [`reading`], and writes a [`draft`] of a plan. [`Start`] lays the
//! user's flags over what was read, and afterwards adds the guesses and the launch lines to a report.

mod document;
mod draft;
mod edits;
mod keys;
mod launch;
mod models;
mod reading;
mod start;
mod tools;
mod words;

pub use start::{Aim, Start, both};
