//! The headline figures of a report, and which way each gets worse.

use std::fmt;

use serde::Serialize;

use super::Snapshot;
use crate::units::show;

/// A value with its unit, which is its key in JSON.
#[derive(Debug, Clone, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Amount {
    Seconds(f64),
    Bytes(f64),
    Dollars(f64),
    Flops(f64),
    Count(f64),
    PerSecond(f64),
    Text(String),
}

impl fmt::Display for Amount {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&match *self {
            Self::Seconds(seconds) => show::seconds(seconds),
            Self::Bytes(bytes) => show::bytes(bytes as u64),
            Self::Dollars(dollars) => show::dollars(dollars),
            Self::Flops(flops) => show::flops(flops),
            Self::Count(count) => show::count(count),
            Self::PerSecond(rate) => format!("{}/s", show::count(rate)),
            Self::Text(ref text) => text.clone(),
        })
    }
}

/// The tolerance that a figure is held to.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Gate {
    Time,
    Memory,
    /// It follows from the others, or only explains them.
    None,
}

pub struct Figure {
    pub name: &'static str,
    pub unit: fn(f64) -> Amount,
    pub gate: Gate,
    pub more_is_better: bool,
    pub read: fn(&Snapshot) -> Option<f64>,
}

impl Figure {
    const fn new(name: &'static str, unit: fn(f64) -> Amount, gate: Gate, read: fn(&Snapshot) -> Option<f64>) -> Self {
        Self {
            name,
            unit,
            gate,
            more_is_better: false,
            read,
        }
    }

    const fn the_more_the_better(self) -> Self {
        Self {
            more_is_better: true,
            ..self
        }
    }
}

pub const STEP: Figure = Figure::new("step", Amount::Seconds, Gate::Time, |s| Some(s.step_seconds));
pub const FIRST_TOKEN: Figure = Figure::new("first token", Amount::Seconds, Gate::Time, |s| s.first_token_seconds);
pub const PER_TOKEN: Figure = Figure::new("time per token", Amount::Seconds, Gate::Time, |s| s.per_token_seconds);
pub const PEAK: Figure = Figure::new("peak of tensors", Amount::Bytes, Gate::Memory, |s| {
    Some(s.fullest()?.peak_bytes as f64)
});
pub const MEMORY: Figure = Figure::new("memory needed", Amount::Bytes, Gate::Memory, |s| {
    s.devices
        .iter()
        .map(|device| device.required_bytes as f64)
        .reduce(f64::max)
});
pub const WEIGHTS: Figure = Figure::new("size of weights", Amount::Bytes, Gate::Memory, |s| {
    Some(s.weight_bytes())
});
pub const SAMPLES: Figure =
    Figure::new("sample rate", Amount::PerSecond, Gate::None, |s| s.samples_per_second).the_more_the_better();
pub const TOKENS: Figure =
    Figure::new("token rate", Amount::PerSecond, Gate::None, |s| s.tokens_per_second).the_more_the_better();
pub const COST: Figure = Figure::new("cost of a step", Amount::Dollars, Gate::None, |s| s.dollars_per_step);
pub const MATMUL: Figure = Figure::new("matrix work", Amount::Flops, Gate::None, |s| Some(s.matmul_flops));

pub const ALL: [Figure; 12] = [
    STEP,
    FIRST_TOKEN,
    PER_TOKEN,
    PEAK,
    MEMORY,
    WEIGHTS,
    Figure::new("largest size", Amount::Count, Gate::Memory, |s| {
        Some(s.largest.as_ref()?.size as f64)
    })
    .the_more_the_better(),
    SAMPLES,
    TOKENS,
    COST,
    Figure::new("parameters", Amount::Count, Gate::None, |s| Some(s.parameters as f64)),
    MATMUL,
];
