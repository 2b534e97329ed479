//! Tests of the built command, from outside.

mod runtime_calibration;
mod serving;
mod support;
mod sweep;
mod training;
