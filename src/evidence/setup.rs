//! What makes two runs alike, and how far a run lies from those that were measured.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use super::deviation;
use crate::names::choice;
use crate::units::show;

// Each is an assumed spread.
const NEW_STACK: f64 = 0.25;
/// A device and a stack that were each measured, but not together.
const NEW_PAIR: f64 = 0.1;
const NEW_FEATURE: f64 = 0.15;
/// For each doubling of the devices beyond twice the most that were measured.
const NEW_SCALE: f64 = 0.08;

choice! {
    /// What a run does.
    #[derive(Default)]
    pub enum Workload as "workload" {
        #[default]
        Forward = "forward",
        Training = "training",
        Generation = "generation",
        Serving = "serving",
    }
}

impl Workload {
    /// A server runs the steps of generation.
    fn is_like(self, other: Self) -> bool {
        let generates = |workload| matches!(workload, Self::Generation | Self::Serving);
        self == other || (generates(self) && generates(other))
    }
}

choice! {
    /// A mechanism that only some plans use.
    pub enum Feature as "feature" {
        GraphFile = "a graph file",
        Experts = "experts",
        Recurrence = "recurrent layers",
        Media = "images or audio",
        TensorParallelism = "tensor parallelism",
        Pipeline = "a pipeline",
        ContextParallelism = "context parallelism",
        ExpertParallelism = "expert parallelism",
        SeveralNodes = "several nodes",
        ShardedWeights = "sharded weights",
        Adapters = "LoRA",
        QuantizedWeights = "quantized weights",
        NarrowProducts = "products of 8 bits or fewer",
        Offload = "offloading",
        Preferences = "DPO or GRPO",
        Speculation = "speculation",
        SplitPools = "disaggregated prefill" | "a pool for prompts",
        AttentionReplicas = "attention replicas",
    }
}

/// One run, or all the measured ones of a workload, stack and device.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Setup {
    pub workload: Workload,
    pub stack: String,
    pub device: String,
    pub features: BTreeSet<Feature>,
    /// That work together; of several runs, the most.
    pub devices: u64,
}

impl Setup {
    pub fn shares_device_with(&self, other: &Self) -> bool {
        self.workload.is_like(other.workload) && self.device == other.device
    }

    /// One for each workload, stack and device, in their order.
    pub fn merged<'a>(runs: impl IntoIterator<Item = &'a Self>) -> Vec<Self> {
        let mut setups: Vec<Self> = runs.into_iter().cloned().collect();
        setups.sort_by(|a, b| a.key().cmp(&b.key()));
        setups.dedup_by(|later, first| {
            let is_same = later.key() == first.key();
            if is_same {
                first.features.append(&mut later.features);
                first.devices = first.devices.max(later.devices);
            }
            is_same
        });
        setups
    }

    fn key(&self) -> (Workload, &str, &str) {
        (self.workload, &self.stack, &self.device)
    }
}

/// What a run has that no measured one had.
#[derive(Debug, Clone, PartialEq)]
pub struct Novelty<'a> {
    run: &'a Setup,
    pub has_new_device: bool,
    pub has_new_stack: bool,
    has_new_pair: bool,
    /// Under its stack, where that was measured.
    pub features: Vec<Feature>,
    most_devices: u64,
}

impl<'a> Novelty<'a> {
    pub fn of(run: &'a Setup, measured: &[Setup]) -> Self {
        let alike = || measured.iter().filter(|other| other.workload.is_like(run.workload));
        let has_new_stack = alike().all(|other| other.stack != run.stack);
        let guides = || alike().filter(|other| has_new_stack || other.stack == run.stack);
        let is_new = |feature: &Feature| guides().all(|other| !other.features.contains(feature));
        Self {
            run,
            has_new_device: alike().all(|other| other.device != run.device),
            has_new_stack,
            has_new_pair: guides().all(|other| other.device != run.device),
            features: run.features.iter().copied().filter(is_new).collect(),
            most_devices: guides().map(|other| other.devices).max().unwrap_or(run.devices),
        }
    }

    fn doublings(&self) -> f64 {
        (self.run.devices as f64 / (2.0 * self.most_devices.max(1) as f64))
            .log2()
            .max(0.0)
    }

    /// Of the logarithm of a time. What a new device adds depends on the kernels, and is not in it.
    pub fn deviation(&self) -> f64 {
        let software = match (self.has_new_stack, self.has_new_pair && !self.has_new_device) {
            (true, _) => deviation(NEW_STACK),
            (_, true) => deviation(NEW_PAIR),
            _ => 0.0,
        };
        software
            .hypot(deviation(NEW_FEATURE) * (self.features.len() as f64).sqrt())
            .hypot(deviation(NEW_SCALE) * self.doublings())
    }

    /// `None` where nothing is new. `are_own` says that the measured runs are the user's.
    pub fn describe(&self, are_own: bool) -> Option<String> {
        let Setup {
            stack, device, devices, ..
        } = self.run;
        let (stack, mut news) = (format!("the `{stack}` runtime"), Vec::new());
        if self.has_new_device {
            news.push(format!("on {device}"));
        } else if self.has_new_pair && !self.has_new_stack {
            news.push(format!("under {stack} on {device}"));
        }
        if self.has_new_stack {
            news.push(format!("under {stack}"));
        } else if !self.features.is_empty() {
            let features: Vec<&str> = self.features.iter().map(|feature| feature.name()).collect();
            news.push(format!("under {stack} with {}", features.join(" or ")));
        }
        if self.doublings() > 0.0 && !self.has_new_stack {
            let [most, own] = [self.most_devices, *devices].map(show::grouped);
            news.push(format!("on as many as {own} devices, the most being {most}"));
        }
        let run = match self.run.workload {
            Workload::Forward => "forward pass",
            Workload::Training => "training run",
            Workload::Generation | Workload::Serving => "generation",
        };
        let whose = if are_own { " of yours" } else { "" };
        (!news.is_empty()).then(|| format!("no {run}{whose} was measured {}", news.join(", nor ")))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn setup(stack: &str, device: &str, features: &[Feature], devices: u64) -> Setup {
        Setup {
            workload: Workload::Training,
            stack: stack.into(),
            device: device.into(),
            features: features.iter().copied().collect(),
            devices,
        }
    }

    #[test]
    fn each_step_away_from_the_measured_runs_is_named_and_widens() {
        let measured = Setup::merged(&[
            setup("a", "x", &[Feature::Pipeline], 8),
            setup("a", "x", &[], 64),
            setup("b", "y", &[Feature::Adapters], 1),
        ]);
        assert_eq!(measured[0], setup("a", "x", &[Feature::Pipeline], 64));
        let known = setup("a", "x", &[Feature::Pipeline], 128);
        let novelty = Novelty::of(&known, &measured);
        assert_eq!((novelty.describe(false), novelty.deviation()), (None, 0.0));
        for (run, words, spread) in [
            (setup("a", "y", &[], 8), "under the `a` runtime on y", NEW_PAIR),
            (setup("c", "x", &[], 8), "under the `c` runtime", NEW_STACK),
            (
                setup("a", "x", &[Feature::Adapters], 8),
                "under the `a` runtime with LoRA",
                NEW_FEATURE,
            ),
            (
                setup("a", "x", &[], 256),
                "on as many as 256 devices, the most being 64",
                NEW_SCALE,
            ),
        ] {
            let novelty = Novelty::of(&run, &measured);
            assert_eq!(
                novelty.describe(false),
                Some(format!("no training run was measured {words}"))
            );
            assert_eq!(novelty.deviation(), deviation(spread));
        }
    }
}
