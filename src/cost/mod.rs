//! From work to time: one op on one device.

mod calibrated;
mod collective;
mod grappler;
mod pricer;
mod roofline;
mod weights;

pub use collective::{Fabric, collective_time, transfer_time};
pub use grappler::grappler_bytes;
pub use pricer::{KnownCosts, Pricer};
pub use roofline::Roofline;

use crate::cluster::{Device, Measured};
use crate::graph::{DType, Graph, MemoryKind, Node, Op, Work};
use crate::runtime::EstimatorKind;
use crate::units::Picos;

/// Predicts how long one kernel takes on one device.
///
/// It is asked about every node that does work. Transfers and collectives are priced by the cluster's links instead.
/// [`Simulator`](crate::Simulator) has an example.
pub trait Estimator: Send + Sync {
    /// The cost of one run of `kernel`. The same arguments must always give the same answer.
    fn estimate(&self, kernel: &Kernel<'_>, device: &Device) -> Cost;
}

pub fn built_in(kind: EstimatorKind) -> &'static dyn Estimator {
    match kind {
        EstimatorKind::Calibrated => &calibrated::Calibrated,
        EstimatorKind::Roofline => &Roofline,
        EstimatorKind::Grappler => &grappler::Grappler,
    }
}

/// The time of one kernel: its arithmetic alone, its memory traffic alone, and the whole.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Cost {
    /// What the arithmetic alone would take.
    pub compute: Picos,
    /// What the memory traffic alone would take.
    pub memory: Picos,
    /// How long the kernel occupies its device.
    pub total: Picos,
}

impl Cost {
    /// Arithmetic and traffic run side by side: the slower one decides.
    pub fn overlapped(compute: Picos, memory: Picos) -> Self {
        Self {
            compute,
            memory,
            total: compute.max(memory),
        }
    }

    /// Arithmetic and traffic take turns.
    pub fn sequential(compute: Picos, memory: Picos) -> Self {
        Self {
            compute,
            memory,
            total: compute + memory,
        }
    }

    /// The same parts with another total, for a model that has floors or partial overlap.
    pub fn with_total(self, total: Picos) -> Self {
        Self { total, ..self }
    }

    pub(crate) fn scaled(self, factor: f64) -> Self {
        Self {
            compute: self.compute.scaled(factor),
            memory: self.memory.scaled(factor),
            total: self.total.scaled(factor),
        }
    }
}

/// One node of a graph, as an [`Estimator`] sees it.
#[derive(Debug, Clone, Copy)]
pub struct Kernel<'a> {
    pub(crate) graph: &'a Graph,
    pub(crate) node: &'a Node,
    pub(crate) work: Work,
}

impl<'a> Kernel<'a> {
    pub(crate) fn new(graph: &'a Graph, node: &'a Node) -> Self {
        Self {
            graph,
            node,
            work: graph.work(node),
        }
    }

    /// The node's name.
    pub fn name(&self) -> &'a str {
        &self.node.name
    }

    /// The op, as the model file names it.
    pub fn op(&self) -> &'a str {
        &self.node.op_name
    }

    /// The operations that it executes.
    pub fn flops(&self) -> f64 {
        self.work.flops
    }

    /// The least that it reads and writes.
    pub fn bytes(&self) -> u64 {
        self.work.bytes
    }

    /// The type that its arithmetic is done in.
    pub fn dtype(&self) -> DType {
        self.work.dtype
    }

    /// Whether it is a product, a convolution or attention, which matrix units can run.
    pub fn is_matrix(&self) -> bool {
        self.work.is_matrix
    }

    /// The type and shape of each input.
    pub fn inputs(&self) -> impl Iterator<Item = (DType, &'a [u64])> + use<'a> {
        let graph = self.graph;
        self.node
            .inputs
            .iter()
            .map(move |&value| (graph[value].dtype, &graph[value].shape[..]))
    }

    /// The type and shape of each output.
    pub fn outputs(&self) -> impl Iterator<Item = (DType, &'a [u64])> + use<'a> {
        let graph = self.graph;
        self.node
            .outputs
            .iter()
            .map(move |&value| (graph[value].dtype, &graph[value].shape[..]))
    }

    /// Seconds for its arithmetic at the data sheet's peak.
    pub(crate) fn ideal_compute_seconds(&self, device: &Device) -> f64 {
        self.work.flops
            / if self.work.is_matrix {
                device.flops_per_second(self.work.dtype)
            } else {
                device.vector_flops_per_second()
            }
    }

    /// Seconds for its traffic at the data sheet's bandwidths, with weights coming from their own area if they have
    /// one.
    pub(crate) fn ideal_memory_seconds(&self, device: &Device) -> f64 {
        let Some(slow) = device.weight_area.as_ref().and_then(|area| area.bandwidth) else {
            return self.work.bytes as f64 / device.bandwidth;
        };
        let weights = self
            .node
            .inputs
            .iter()
            .map(|&input| &self.graph[input])
            .filter(|value| value.kind == MemoryKind::Weights);
        let weight_bytes = weights
            .map(|value| value.touched_bytes())
            .sum::<u64>()
            .min(self.work.bytes);
        (self.work.bytes - weight_bytes) as f64 / device.bandwidth + weight_bytes as f64 / slow.0
    }
}

/// The families of kernels, whose errors are measured apart.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum KernelClass {
    Product,
    Conv,
    Attention,
    MemoryBound,
}

impl KernelClass {
    /// `None` for communication.
    pub fn of(op: &Op) -> Option<Self> {
        Some(match op {
            Op::Collective(_) | Op::Transfer(_) => return None,
            Op::Contract(_) | Op::Recurrent(_) => Self::Product,
            Op::Conv(_) => Self::Conv,
            Op::Attention(_) | Op::Recurrence(_) => Self::Attention,
            _ => Self::MemoryBound,
        })
    }

    /// Its key in a device's record of errors.
    pub fn measured(self) -> Measured {
        [
            Measured::Product,
            Measured::Conv,
            Measured::Attention,
            Measured::MemoryBound,
        ][self as usize]
    }
}
