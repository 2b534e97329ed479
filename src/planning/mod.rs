//! Decisions. Everything here only builds scenarios and reads reports.

mod answer;
pub mod calibration;
