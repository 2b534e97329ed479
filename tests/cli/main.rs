//! Tests of the built command, from outside.

mod support;
mod training;
