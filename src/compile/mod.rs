//! From a model to scheduled blocks. Every workload and format goes through the one list of [`passes`], and a typed
//! key is its only input, so whatever shares a key shares the work.

mod adapters;
mod cut;
mod ggml;
mod host_layers;
mod npu;
pub mod passes;
mod segment;
mod site;
#[cfg(test)]
mod tests;
mod traffic;
mod training;
mod update;

use std::sync::Arc;

pub use cut::{Cut, EndCosts, layer_shares};
pub use host_layers::{HostLayers, HostShare};
pub use segment::{Block, GroupBytes, Pass, Segment, StoredTensor, Tracking, replicas_of};
pub use site::Site;
pub use training::spread_evenly;
pub use update::{Matrices, UpdateKey};

use crate::cache::{Cache, Shared};
use crate::error::Result;
use crate::graph::{DType, Guesses};
use crate::import::Facts;
use crate::scenario::{Job, Recompute, Target, Variant};
use crate::transform::Destination;

/// A graph of this many nodes weighs as much in the cache as one more entry.
const NODES_PER_ENTRY: usize = 1000;

/// All that a compilation depends on.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Key {
    pub variant: Variant,
    pub target: Target,
    pub purpose: Purpose,
    pub cut: Cut,
    pub host_layers: HostLayers,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Purpose {
    Forward,
    /// A forward pass with the runtime's kernels and launches for decoding.
    Decode,
    /// A forward pass that replays captured graphs.
    Captured,
    Train(Backward),
}

/// What shapes the backward pass.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Backward {
    pub recompute: Recompute,
    pub destination: Destination,
    pub has_master_weights: bool,
    /// From `--overlap`.
    pub hides_tensor_traffic: bool,
    pub hides_expert_traffic: bool,
    /// How many of the model's layers `recompute` applies to. `None` is all.
    pub recomputed_layers: Option<u64>,
    /// In which gradients are kept and reduced. `None` leaves it to the runtime.
    pub gradient_type: Option<DType>,
    /// Each weight is updated as soon as its gradient is there.
    pub frees_gradients: bool,
    pub offloads_activations: bool,
    /// The weights' gradients are a pass of their own.
    pub is_split: bool,
}

impl Key {
    /// A forward pass of the job's model, in one part for each stage.
    pub fn forward(job: &Job) -> Self {
        Self {
            variant: job.variant.clone(),
            target: job.target.clone(),
            purpose: Purpose::Forward,
            host_layers: HostLayers {
                whole: job.engine.host_layers,
                experts: job.engine.host_experts,
            },
            cut: Cut::Into {
                parts: job.target.mesh.pipeline,
                balance: job.target.runtime.stage_balance,
            },
        }
    }
}

/// One rank's share of a model.
pub struct Compiled {
    /// In the model's order.
    pub segments: Vec<Arc<Segment>>,
    pub site: Shared<Site>,
    pub facts: Facts,
    /// What is left to the host, beside the segments.
    pub on_host: HostShare,
    pub guesses: Guesses,
    /// Of the whole model, as its file has them.
    pub parameters: u64,
    /// Of one pass of one replica, with its backward pass if it has one.
    pub matmul_flops: f64,
    /// Of its forward pass alone.
    pub forward_flops: f64,

    /// The type that most of the model is in.
    pub dtype: Option<DType>,
    /// The weights are narrow, and the optimizer works on copies in fp32.
    pub is_mixed: bool,
}

/// Compiles each key once.
#[derive(Default)]
pub struct Compiler {
    models: Cache<Key, Compiled>,
    updates: Cache<UpdateKey, Segment>,
}

impl Compiler {
    pub fn compile(&self, key: &Key) -> Result<Arc<Compiled>> {
        self.models.get(key, |key| {
            let compiled = passes::run(key)?;
            let nodes: usize = compiled.segments.iter().map(|segment| segment.graph.nodes.len()).sum();
            self.models.add_weight(nodes / NODES_PER_ENTRY);
            Ok(compiled)
        })
    }

    pub fn update(&self, key: &UpdateKey) -> Result<Arc<Segment>> {
        self.updates.get(key, update::compile)
    }
}
