//! The keys of a runtime profile.

use serde::{Deserialize, Serialize};

use super::{Allocator, EstimatorKind, Executor, Fusion, Order, Views};
use crate::error::{Result, ensure};
use crate::units::{ByteSize, Duration, Share};

pub const MOST_LANES: u64 = 256;

/// `docs/runtimes.md` explains each key.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Runtime {
    pub format: u64,
    pub base: Option<String>,
    pub description: String,
    /// Reproduce TensorFlow's VirtualCluster, defects included.
    pub parity: bool,
    pub estimator: EstimatorKind,

    pub recover_idioms: bool,
    pub fusion: Fusion,
    pub views: Views,

    pub executor: Executor,
    pub order: Order,
    pub streams: u64,
    pub workers: u64,
    pub collective_stream: bool,
    /// A chain may be launched once its parents are, without waiting for them to finish.
    pub launch_ahead: bool,
    /// Host time to launch one kernel.
    pub launch_time: Duration,
    /// What one call shows beyond `launch_time` when it is timed alone, on a device that has to wake up for it.
    pub wake_time: Duration,
    /// Host time for an op that launches nothing.
    pub view_time: Duration,
    /// Host time before the first launch of a pass.
    pub pass_time: Duration,
    pub shape_time: Duration,
    /// Host time to compile one kernel for shapes that it has not seen.
    pub compile_time: Duration,
    pub callback_time: Duration,

    /// The speed of this stack's kernels beside those that the devices were calibrated on.
    pub product_speed: f64,
    pub attention_speed: f64,
    pub memory_speed: f64,
    pub collective_speed: f64,
    /// How far nine in ten measured steps lie from the prediction, where whole runs were measured.
    pub spread: Option<Share>,

    pub allocator: Allocator,
    pub alignment: ByteSize,
    pub in_place: bool,
    /// The caller keeps the inputs alive for the whole pass.
    pub holds_inputs: bool,
    /// Recurrent kernels take their scratch buffers from the arena.
    pub kernel_scratch: bool,
    /// Library workspaces and the like, on an accelerator.
    pub reserve: ByteSize,
    /// PyTorch's `max_split_size_mb`.
    pub max_split_size: Option<ByteSize>,
}

impl Default for Runtime {
    fn default() -> Self {
        Self {
            format: 1,
            base: None,
            description: String::new(),
            parity: false,
            estimator: EstimatorKind::Calibrated,
            recover_idioms: false,
            fusion: Fusion::None,
            views: Views::Contiguous,
            executor: Executor::Direct,
            order: Order::FirstReady,
            streams: 1,
            workers: 1,
            collective_stream: true,
            launch_ahead: true,
            launch_time: Duration::default(),
            wake_time: Duration::default(),
            view_time: Duration::default(),
            pass_time: Duration::default(),
            shape_time: Duration::default(),
            compile_time: Duration::default(),
            callback_time: Duration::default(),
            product_speed: 1.0,
            attention_speed: 1.0,
            memory_speed: 1.0,
            collective_speed: 1.0,
            spread: None,
            allocator: Allocator::Ideal,
            alignment: ByteSize(1),
            in_place: false,
            holds_inputs: false,
            kernel_scratch: false,
            reserve: ByteSize(0),
            max_split_size: None,
        }
    }
}

impl Runtime {
    pub fn checked(self) -> Result<Self> {
        for (key, count) in [("streams", self.streams), ("workers", self.workers)] {
            ensure!((1..=MOST_LANES).contains(&count), "`{key}` is {count}"; "give a number from 1 to {MOST_LANES}");
        }
        let alignment = self.alignment.0;
        ensure!(alignment.is_power_of_two() && alignment <= 1 << 30, "`alignment` is {alignment}"; "give a power of two, up to 1 GiB");
        ensure!(self.reserve.0 < 1 << 50, "`reserve` is larger than any device");
        for speed in [self.product_speed, self.attention_speed, self.memory_speed, self.collective_speed] {
            ensure!((0.001..=1000.0).contains(&speed), "a speed of {speed} is out of range"; "1 is the calibrated speed");
        }
        Ok(self)
    }
}
