//! Which runs were scored, and how far they lay from predictions that had not seen their source.

use std::sync::LazyLock;

use serde::{Deserialize, Serialize};

use super::{Feature, Setup, Workload};
use crate::names::choice;

choice! {
    /// What is measured of a run.
    pub enum Quantity as "quantity" {
        Step = "step",
        FirstToken = "first token",
        PerToken = "per token",
        Memory = "memory",
    }
}

/// Measured over predicted: one run in twenty lies below `low`, and one above `high`.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Ratios {
    pub low: f64,
    pub high: f64,
}

impl Ratios {
    pub const EXACT: Self = Self { low: 1.0, high: 1.0 };

    /// The narrowest that holds both.
    pub fn or(self, other: Self) -> Self {
        Self {
            low: self.low.min(other.low),
            high: self.high.max(other.high),
        }
    }
}

/// Of one group of runs.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Residuals {
    pub workload: Workload,
    pub quantity: Quantity,
    /// Only the models with experts, or only those without.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub experts: Option<bool>,
    /// One whose kernels were never timed alone. Its runs were predicted without any of its own.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub device: Option<String>,
    pub runs: usize,
    /// For times of all devices, without the part that each run's own doubts account for.
    pub low: f64,
    pub high: f64,
    /// Nine in ten lie within this share of the median of their source, stack and device.
    pub scatter: f64,
}

impl Residuals {
    pub fn ratios(&self) -> Ratios {
        Ratios {
            low: self.low,
            high: self.high,
        }
    }
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Record {
    pub residuals: Vec<Residuals>,
    pub setups: Vec<Setup>,
}

impl Record {
    pub fn built_in() -> &'static Self {
        static RECORD: LazyLock<Record> = LazyLock::new(|| {
            serde_json::from_str(include_str!("../../datasets/evidence/record.json")).expect("the record is tested")
        });
        &RECORD
    }

    /// JSON, since every answer reads it and TOML takes a millisecond. Each entry has a line, for the sake of diffs.
    pub fn text(&self) -> serde_json::Result<String> {
        fn lines<T: Serialize>(entries: &[T]) -> serde_json::Result<String> {
            let lines: serde_json::Result<Vec<_>> = entries.iter().map(serde_json::to_string).collect();
            Ok(lines?.join(",\n"))
        }
        let (residuals, setups) = (lines(&self.residuals)?, lines(&self.setups)?);
        Ok(format!(
            "{{\n\"residuals\": [\n{residuals}\n],\n\"setups\": [\n{setups}\n]\n}}\n"
        ))
    }

    fn of(&self, workload: Workload, quantity: Quantity) -> impl Iterator<Item = &Residuals> {
        let all = self.residuals.iter();
        all.filter(move |group| group.workload == workload && group.quantity == quantity)
    }

    /// Of the narrowest group of all devices that the run belongs to.
    pub fn of_kind(&self, run: &Setup, quantity: Quantity) -> Option<&Residuals> {
        let experts = run.features.contains(&Feature::Experts);
        let groups = self.of(run.workload, quantity);
        let groups = groups.filter(|group| group.device.is_none() && group.experts.is_none_or(|own| own == experts));
        groups.max_by_key(|group| group.experts.is_some())
    }

    pub fn has_device(&self, run: &Setup) -> bool {
        let mut groups = self.residuals.iter().filter(|group| group.workload == run.workload);
        groups.any(|group| group.device.as_ref() == Some(&run.device))
    }

    pub fn of_device(&self, run: &Setup, quantity: Quantity) -> Option<&Residuals> {
        self.of(run.workload, quantity)
            .find(|group| group.device.as_ref() == Some(&run.device))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_record_is_written_as_it_is_read() {
        let text = Record::built_in().text().unwrap();
        assert_eq!(&serde_json::from_str::<Record>(&text).unwrap(), Record::built_in());
    }
}
