//! The records within a [`Report`](super::Report).

use super::{MemoryKind, Phase, records};
use crate::graph::DType;
use crate::names::choice;

choice! {
    /// What limits a step or a kernel.
    #[derive(Default)]
    pub enum Bound as "bound" {
        /// Arithmetic.
        #[default]
        Compute = "compute",
        /// Traffic to the device's memory.
        Memory = "memory",
        /// The host, and the fixed cost of starting a kernel.
        Launch = "launch",
        /// Traffic between devices.
        Communication = "communication",
        /// Waiting for another stage of a pipeline.
        Bubble = "bubble",
    }
}

choice! {
    /// Why a run stopped.
    pub enum FailureCause as "cause of failure" {
        /// `--fail-at`.
        Injected = "injected",
        /// The tensors need more than the device has.
        OutOfMemory = "out_of_memory",
        /// The tensors would fit, but not in the pieces that the allocator has left.
        Fragmentation = "fragmentation",
    }
}

records! {
    /// The parts of a step, which add up to it. Only exposed time counts.
    #[derive(Default, Copy)]
    pub struct TimeSplit {
        /// A kernel is running.
        pub compute_seconds: f64,
        /// Kernels wait for a transfer or a collective.
        pub communication_seconds: f64,
        /// The busiest pipeline stage waits for another.
        pub bubble_seconds: f64,
        /// Kernels wait for the host.
        pub host_seconds: f64,
    }

    /// The memory of one device, or of each device of one pipeline stage.
    #[derive(Default)]
    pub struct DeviceReport {
        /// As in the catalogue or the cluster file.
        pub name: String,
        /// How many devices do this same work.
        pub count: u64,
        /// Its place in a pipeline, from 0.
        pub stage: Option<u64>,
        /// Whether it has room, in every area.
        pub fits: bool,
        /// Unknown capacity rejects nothing.
        pub capacity_bytes: Option<u64>,
        /// The most bytes of tensors alive at once in working memory.
        pub peak_bytes: u64,
        /// The most that the allocator had handed out, with its rounding.
        pub allocated_bytes: u64,
        /// What the allocator takes to hold them: its arena, or its cached segments.
        pub reserved_bytes: u64,
        /// That, plus the driver's and the runtime's own. This is held against the capacity.
        pub required_bytes: u64,
        /// The part of that which a paged engine keeps free, for its largest step and as a margin.
        #[serde(skip)]
        pub(crate) engine_bytes: u64,
        /// The lower end of a 90% interval on that.
        pub required_low_bytes: u64,
        /// Its upper end.
        pub required_high_bytes: u64,
        /// By how much the requirement exceeds the capacity.
        pub excess_bytes: u64,
        /// The peak by kind.
        pub memory: MemorySplit,
        /// The node that is running at the peak.
        pub peak_node: Option<String>,
        /// The largest tensors alive there.
        pub peak_tensors: Vec<LiveTensor>,
        /// Memory beside the working one.
        pub areas: Vec<AreaReport>,
    }

    /// The parts of a peak, which add up to it.
    #[derive(Default, Copy)]
    pub struct MemorySplit {
        /// Parameters and other stored tensors.
        pub weights_bytes: u64,
        /// Gradients of parameters.
        pub gradients_bytes: u64,
        /// Moments, master weights and the update's temporaries.
        pub optimizer_bytes: u64,
        /// Inputs, results and their gradients.
        pub activations_bytes: u64,
        /// Keys and values kept for generation.
        pub kv_cache_bytes: u64,
        /// Recurrent state, scratch space and communication buffers.
        pub other_bytes: u64,
    }

    /// One memory area, such as flash.
    pub struct AreaReport {
        /// As in the cluster file.
        pub name: String,
        /// Unknown capacity rejects nothing.
        pub capacity_bytes: Option<u64>,
        /// What it must hold.
        pub required_bytes: u64,
        /// The largest tensors in it.
        pub tensors: Vec<LiveTensor>,
    }

    /// A tensor that is alive at some moment.
    pub struct LiveTensor {
        /// As the file names it.
        pub name: String,
        /// Of all its copies together.
        pub bytes: u64,
        /// More than one for repeated layers and micro-batches in flight.
        pub copies: u64,
        /// What it is for.
        pub kind: MemoryKind,
        /// The node that makes it.
        pub producer: String,
        /// The last node that reads it.
        pub last_reader: Option<String>,
    }

    /// The time of one node, or of all nodes of one op type.
    pub struct OpTime {
        /// The node's name, or the op type.
        pub name: String,
        /// The op, as the file names it.
        pub op: String,
        /// How often it runs in a step.
        pub runs: u64,
        /// Over all those runs.
        pub seconds: f64,
        /// Its share of the time of all nodes.
        pub share: f64,
        /// Operations over all those runs.
        pub flops: f64,
        /// Traffic over all those runs.
        pub bytes: f64,
        /// What limits most of its time.
        pub bound: Bound,
        /// The data sheet's best time over its own: 1 is the hardware's limit. Absent for communication.
        pub efficiency: Option<f64>,
    }

    /// A change that makes a rejected plan fit.
    pub struct Fix {
        /// The change, in words.
        pub change: String,
        /// The complete arguments of `dryfit run`.
        pub args: Vec<String>,
        /// With `--launch` or a recipe: what starts the changed plan.
        pub launch: Option<super::Launch>,
        /// The step after the change.
        pub step_seconds: f64,
        /// The rate after the change, which is comparable when the batch differs.
        pub samples_per_second: Option<f64>,
        /// The same in tokens, which is comparable when the length differs too.
        pub tokens_per_second: Option<f64>,
        /// The rent after the change.
        pub dollars_per_hour: Option<f64>,
        /// What the fullest device then requires.
        pub required_bytes: u64,
        /// What it has.
        pub capacity_bytes: Option<u64>,
        /// It might still not fit.
        pub close_call: bool,
    }

    /// The result of searching for a size.
    pub struct Largest {
        /// `batch` or `seq`.
        pub flag: String,
        /// The largest that fits, or the smallest there is when none does.
        pub size: u64,
        /// Why it is no larger.
        pub limit: String,
    }

    /// A whole training run.
    pub struct Budget {
        /// Over all epochs.
        pub tokens: u64,
        /// Optimizer steps.
        pub steps: u64,
        /// With no evaluations, and with restarts and checkpoints only where there is a `goodput`.
        pub days: f64,
        /// The lower end of a 90% interval on that.
        pub low_days: f64,
        /// Its upper end.
        pub high_days: f64,
        /// Over all devices.
        pub device_hours: f64,
        /// Where the price is known.
        pub dollars: Option<f64>,
        /// The lower end of a 90% interval on that.
        pub low_dollars: Option<f64>,
        /// Its upper end.
        pub high_dollars: Option<f64>,
        /// With `--mtbf` or `--storage`: the part of the time that goes to steps which are kept.
        pub goodput: Option<f64>,
        /// With those: the trained weights and the optimizer's state.
        pub checkpoint_bytes: Option<u64>,
    }

    /// An element-wise op that could write over an input.
    pub struct MergeReport {
        /// The op.
        pub node: String,
        /// The input.
        pub input: String,
        /// Why it may not; absent when it does.
        pub refused: Option<String>,
    }

    /// A run of ops that one worker launches together.
    pub struct ChainReport {
        /// In order.
        pub nodes: Vec<String>,
        /// When it was submitted to its pool.
        pub submitted_seconds: f64,
        /// From submission until a worker takes it.
        pub pool_wait_seconds: f64,
        /// The worker's time: only launches, on a GPU.
        pub run_seconds: f64,
        /// From submission until all its ops are launched. Absent on a CPU.
        pub to_scheduled_seconds: Option<f64>,
        /// From submission until all its ops have ended.
        pub to_succeeded_seconds: f64,
    }

    /// One iteration from cold.
    pub struct Iteration {
        /// Its length, with any compilation.
        pub seconds: f64,
    }

    /// A post-mortem.
    pub struct Failure {
        /// Why the run stopped.
        pub cause: FailureCause,
        /// The node that failed.
        pub node: String,
        /// Its device.
        pub device: String,
        /// Its stream.
        pub stream: String,
        /// Its part of the step.
        pub phase: Phase,
        /// From 0.
        pub iteration: u64,
        /// When it failed, from the start of the first iteration.
        pub failed_seconds: f64,
        /// When the work under way had drained.
        pub ended_seconds: f64,
        /// The largest tensors alive at the failure.
        pub live_tensors: Vec<LiveTensor>,
        /// All that is alive then.
        #[serde(skip)]
        pub(crate) live: MemorySplit,
        /// What the device has for tensors, where it is memory that runs out.
        #[serde(skip)]
        pub(crate) room_bytes: Option<u64>,
    }

    /// One node's run.
    pub struct NodeReport {
        /// As in the file; a pass that adds nodes extends the name of their origin.
        pub name: String,
        /// As the file names it.
        pub op: String,
        /// Where it runs.
        pub device: String,
        /// The stream or link that it occupies.
        pub stream: String,
        /// Its part of the step.
        pub phase: Phase,
        /// How often it runs in a step.
        pub runs: u64,
        /// The start of its first run.
        pub start_seconds: f64,
        /// The length of one run.
        pub seconds: f64,
        /// What its arithmetic alone would take.
        pub compute_seconds: f64,
        /// What its traffic alone would take.
        pub memory_seconds: f64,
        /// Operations in one run.
        pub flops: f64,
        /// Traffic in one run.
        pub bytes: u64,
        /// Its results.
        pub outputs: Vec<TensorReport>,
        /// The file's nodes that were fused into it.
        pub fused: Vec<String>,
    }

    /// The type and size of a tensor.
    pub struct TensorReport {
        /// The type of its elements.
        pub dtype: DType,
        /// Its sizes.
        pub shape: Vec<u64>,
        /// Its size in memory.
        pub bytes: u64,
        /// The shape depends on data, and is an upper bound.
        pub dynamic: bool,
    }
}

impl MemorySplit {
    /// Each part with its kind.
    pub fn parts(&self) -> impl Iterator<Item = (MemoryKind, u64)> + use<> {
        let bytes = [
            self.weights_bytes,
            self.gradients_bytes,
            self.optimizer_bytes,
            self.activations_bytes,
            self.kv_cache_bytes,
            self.other_bytes,
        ];
        crate::memory::ByKind::KINDS.into_iter().zip(bytes)
    }
}

impl TimeSplit {
    /// Each part with its label. The first is not "compute", which would contradict "bound by memory" beside it.
    pub(crate) fn parts(&self) -> impl Iterator<Item = (&'static str, f64)> + use<> {
        let seconds = [
            self.compute_seconds,
            self.communication_seconds,
            self.bubble_seconds,
            self.host_seconds,
        ];
        ["kernels", "communication", "bubble", "host"].into_iter().zip(seconds)
    }
}

impl TensorReport {
    pub(crate) fn of(tensor: &crate::graph::Tensor) -> Self {
        Self {
            dtype: tensor.dtype,
            shape: tensor.shape.to_vec(),
            bytes: tensor.bytes(),
            dynamic: tensor.dynamic,
        }
    }
}
