//! The answers, as plain data. Their JSON is what the commands print with `--json`.

mod inspection;
mod launch;

mod outcome;
mod parts;
mod phrases;
mod search;
mod serving;
mod serving_phrases;
mod summary;
mod sweep;
mod trust;

mod verdict;

use schemars::JsonSchema;
use serde::Serialize;

pub use inspection::{Inspection, NamedTensor, WorkShare};
pub use launch::{Edit, Launch};

pub(crate) use outcome::{Outcome, Point, Swept};
pub use parts::{
    AreaReport, Bound, Budget, ChainReport, DeviceReport, Failure, FailureCause, Fix, Iteration, Largest, LiveTensor,
    MemorySplit, MergeReport, NodeReport, OpTime, TensorReport, TimeSplit,
};
pub use search::{NearestPlan, Objective, RankedPlan, SearchReport};
pub(crate) use serving::LatencyKind;
pub use serving::{
    Latency, Limit, PromptPool, RejectedDevice, ServingMemory, ServingPlan, ServingPlans, ServingReport,
};
pub use sweep::{SweepReport, SweepResult};
pub(crate) use verdict::fullest_index;
pub use verdict::{Rejection, Verdict};

pub(crate) use trust::{Reach, guess_lines};

pub use crate::evidence::Evidence;
pub use crate::graph::{Figure, Guess, Influence, MemoryKind, Phase};

/// The lengths of a report's lists of the costliest nodes, and of the largest tensors.
pub(crate) const LISTED_NODES: usize = 20;
pub(crate) const LISTED_TENSORS: usize = 10;

/// Declares public records that serialize as JSON, have a schema, and may gain fields.
macro_rules! records {
    ($($(#[$meta:meta])* pub struct $name:ident $(<$generic:ident = $default:ty>)? { $($(#[$field_meta:meta])* $vis:vis $field:ident: $type:ty,)+ })+) => {$(
        #[derive(Debug, Clone, PartialEq, serde::Serialize, schemars::JsonSchema)]
        $(#[$meta])*
        #[non_exhaustive]
        pub struct $name $(<$generic = $default>)? { $($(#[$field_meta])* $vis $field: $type,)+ }
    )+};
}
pub(crate) use records;

/// The `"format": 1` of every JSON document.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, JsonSchema)]
pub struct FormatVersion(u64);

impl FormatVersion {
    /// The number.
    pub fn get(self) -> u64 {
        self.0
    }
}

impl Default for FormatVersion {
    fn default() -> Self {
        Self(crate::files::FORMAT)
    }
}

records! {
    /// Everything that one simulated run shows.
    #[derive(Default)]
    pub struct Report {
        /// The version of this layout.
        pub format: FormatVersion,
        /// The model and every setting as resolved, defaults included, under its flag's name.
        pub scenario: serde_json::Map<String, serde_json::Value>,
        /// No device or host needs more memory than it has.
        pub fits: bool,
        /// Some capacity lies within the interval of its requirement, so that verdict could go either way.
        pub close_call: bool,
        /// Whether runs like this one were measured.
        pub evidence: Evidence,
        #[serde(skip)]
        pub(crate) basis: crate::evidence::Basis,
        /// The stack would start this plan. If not, a warning names its rule.
        pub launchable: bool,
        /// With `--batch max` or `--seq max`: what the search found.
        pub largest: Option<Largest>,
        /// A pass, an optimizer step, or a whole generated batch, in the steady state. Given even when it does not fit.
        pub step_seconds: f64,
        /// The lower end of a 90% interval on the step.
        pub step_low_seconds: f64,
        /// The upper end of that interval.
        pub step_high_seconds: f64,
        /// When generating: the time to process the prompts.
        pub first_token_seconds: Option<f64>,
        /// The lower end of a 90% interval on that.
        pub first_token_low_seconds: Option<f64>,
        /// Its upper end.
        pub first_token_high_seconds: Option<f64>,
        /// When generating: the mean time of each further token.
        pub per_token_seconds: Option<f64>,
        /// The lower end of a 90% interval on that.
        pub per_token_low_seconds: Option<f64>,
        /// Its upper end.
        pub per_token_high_seconds: Option<f64>,
        /// What the step is spent on.
        pub time: TimeSplit,
        /// What takes the largest share of the step.
        pub bound: Bound,
        /// The model's parameters.
        pub parameters: u64,
        /// Twice the multiply-adds of products, convolutions and attention in one step, over the whole cluster.
        pub matmul_flops: f64,
        /// Model FLOPs utilization: `matmul_flops`, less masked attention, over what the cluster's peak does in a step.
        pub utilization: Option<f64>,
        /// Over the whole cluster, where the batch is known.
        pub samples_per_second: Option<f64>,
        /// Tokens trained on or generated, over the whole cluster.
        pub tokens_per_second: Option<f64>,
        /// The rent of the whole cluster, where its price is known.
        pub dollars_per_hour: Option<f64>,
        /// The rent for one step.
        pub dollars_per_step: Option<f64>,
        /// The lower end of a 90% interval on that. It is wider than the step's where a price is guessed.
        pub low_dollars_per_step: Option<f64>,
        /// Its upper end.
        pub high_dollars_per_step: Option<f64>,
        /// With `--tokens` or `--samples`: the whole training run.
        pub budget: Option<Budget>,
        /// One entry for each distinct device or pipeline stage, first stage first.
        pub devices: Vec<DeviceReport>,
        /// In a pipeline that trains a config: the layers of each chunk, in the model's order.
        pub layers_by_chunk: Option<Vec<u64>>,
        /// Where anything is offloaded: the machines that the devices of each stage sit in.
        pub hosts: Vec<DeviceReport>,
        /// When it does not fit: small changes that were simulated, and do.
        pub fixes: Vec<Fix>,
        /// With `--launch`: what starts this plan.
        pub launch: Option<Launch>,
        /// Time by op type, costliest first.
        pub ops: Vec<OpTime>,
        /// The costliest nodes.
        pub costliest: Vec<OpTime>,
        /// With `--nodes`: each element-wise op that works in place, or why it may not.
        pub merges: Option<Vec<MergeReport>>,
        /// With `--nodes`, where the runtime has chains.
        pub chains: Option<Vec<ChainReport>>,
        /// With `--iterations`: those that completed.
        pub iterations: Option<Vec<Iteration>>,
        /// The rows of `--inputs` ran out before the iterations did.
        pub end_of_input: bool,
        /// Where the run stopped, if it was made to fail or ran out of memory.
        pub failure: Option<Failure>,
        /// Everything that was assumed.
        pub guesses: Vec<Guess>,
        /// Settings that were honoured but look like mistakes.
        pub warnings: Vec<String>,
        /// With `--nodes`: every node, in the order of dispatch. The body of a loop or a repeated layer is listed once.
        pub nodes: Option<Vec<NodeReport>>,
        #[serde(skip)]
        pub(crate) is_training: bool,
    }
}

impl Report {
    /// It fits, its stack would start it, and it runs to its end. Only such a plan is recommended.
    pub(crate) fn works(&self) -> bool {
        self.fits && self.launchable && self.failure.is_none()
    }

    /// The work done in a second with its unit: tokens where they are counted, else samples, else steps.
    pub(crate) fn rate(&self) -> (f64, &'static str) {
        match (self.tokens_per_second, self.samples_per_second) {
            (Some(rate), _) => (rate, "tokens"),
            (_, Some(rate)) => (rate, "samples"),
            _ => (1.0 / self.step_seconds.max(f64::MIN_POSITIVE), "steps"),
        }
    }

    /// The layers of each chunk, where they differ.
    pub(crate) fn layout_line(&self) -> Option<String> {
        let runs: Vec<&[u64]> = self.layers_by_chunk.as_ref()?.chunk_by(|a, b| a == b).collect();
        let words = runs.iter().enumerate().map(|(index, run)| {
            let place = match index {
                0 => "first",
                _ if index + 1 == runs.len() => "last",
                _ => "next",
            };
            match run.len() {
                1 => format!("{} in the {place}", run[0]),
                count => format!("{} in each of the {place} {count}", run[0]),
            }
        });
        let stage = if self.size("virtual-stages") > 1 {
            "virtual"
        } else {
            "pipeline"
        };
        let words = words.collect::<Vec<_>>().join(", ");
        (runs.len() > 1)
            .then(|| format!("layers per {stage} stage, besides the embedding and the output layer: {words}"))
    }

    /// Leaves what a row of a table needs: the figures, the settings that apply, the guesses and the warnings.
    pub(crate) fn drop_details(&mut self) {
        let settings = std::mem::take(&mut self.scenario).into_iter();
        let applying: Vec<_> = settings.filter(|(_, value)| !value.is_null()).collect();
        self.scenario = applying.into_iter().collect();
        for device in self.devices.iter_mut().chain(&mut self.hosts) {
            device.peak_tensors = Vec::new();
        }
        self.ops = Vec::new();
        self.costliest = Vec::new();
        self.merges = None;
        self.chains = None;
        self.iterations = None;
        self.nodes = None;
    }

    /// The rent for a million of the units of [`Self::rate`].
    pub(crate) fn dollars_per_million(&self) -> Option<f64> {
        self.dollars_per_hour
            .map(|dollars| dollars / 3600.0 / self.rate().0 * 1e6)
    }

    /// What a user waits for: a whole step, or in training, where the batch may differ, one unit of work.
    pub(crate) fn waiting_seconds(&self) -> f64 {
        if self.is_training {
            1.0 / self.rate().0
        } else {
            self.step_seconds
        }
    }
}
