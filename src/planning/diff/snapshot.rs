//! The part of a report that is compared. Its JSON is a subset of a report's, so one reader serves both.

use std::path::Path;

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use crate::error::{Error, Located, Result, ensure};
use crate::files;
use crate::report::Report;
use crate::scenario::Sources;

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Snapshot {
    pub scenario: Map<String, Value>,
    pub fits: bool,
    pub largest: Option<Largest>,
    pub step_seconds: f64,
    pub first_token_seconds: Option<f64>,
    pub per_token_seconds: Option<f64>,
    pub samples_per_second: Option<f64>,
    pub tokens_per_second: Option<f64>,
    pub dollars_per_hour: Option<f64>,
    pub dollars_per_step: Option<f64>,
    pub parameters: u64,
    pub matmul_flops: f64,
    pub time: Map<String, Value>,
    pub devices: Vec<Device>,
    pub ops: Vec<Timed>,
    pub costliest: Vec<Timed>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Largest {
    pub size: u64,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Device {
    pub peak_bytes: u64,
    pub required_bytes: u64,
    pub memory: Map<String, Value>,
    pub peak_tensors: Vec<Tensor>,
    pub areas: Vec<Area>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Area {
    pub required_bytes: u64,
    pub tensors: Vec<Tensor>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Tensor {
    pub name: String,
    pub bytes: u64,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Timed {
    pub name: String,
    pub seconds: f64,
}

impl Snapshot {
    pub fn of(report: &Report) -> Result<Self> {
        files::from_json(&serde_json::to_value(report).map_err(Error::new)?)
    }

    /// Reads what `dryfit run --json` printed, or a baseline.
    pub fn read(path: &Path, sources: &Sources) -> Result<Self> {
        let document = sources.document(path)?;
        let parse = || {
            files::check_format(&document)?;
            let report = document.get("report").unwrap_or(&document);
            ensure!(
                report.get("step_seconds").is_some(),
                "this is neither a report nor a baseline",
                help("save one with `dryfit run MODEL --json > FILE`")
            );
            files::from_json(report)
        };
        parse().at(|| path.display())
    }

    /// The device whose tensors take the most.
    pub fn fullest(&self) -> Option<&Device> {
        self.devices.iter().rev().max_by_key(|device| device.peak_bytes)
    }

    /// Of one device of each stage, in working memory and beside it.
    pub fn weight_bytes(&self) -> f64 {
        let of = |device: &Device| {
            let beside: f64 = device.areas.iter().map(|area| area.required_bytes as f64).sum();
            beside
                + device
                    .memory
                    .get("weights_bytes")
                    .and_then(Value::as_f64)
                    .unwrap_or(0.0)
        };
        self.devices.iter().map(of).sum()
    }
}
