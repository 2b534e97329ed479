//! Tests of the built command, from outside.

mod support;
mod sweep;
mod training;
