//! Tests of the built command, from outside.

mod calibration;
mod check;
mod completions;
mod exports;
mod fixes;
mod fleet;
mod generation;
mod guides;
mod hardware;
mod help;
mod layers;
mod memory;
mod outputs;
mod recipes;
mod runtime_calibration;
mod search;
mod serving;
mod stored;
mod support;
mod surprises;
mod sweep;
mod tensorflow;
mod timing;
mod training;
mod training_choices;
mod trust;
