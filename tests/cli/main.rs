//! Tests of the built command, from outside.

mod check;
mod fixes;
mod guides;
mod runtime_calibration;
mod serving;
mod support;
mod sweep;
mod training;
