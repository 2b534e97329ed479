//! One timed call: what ran, and how long dryfit expects it to take.

use std::sync::Arc;

use crate::cluster::{Cluster, Measured, Mesh, Span};
use crate::cost::{self, Fabric, KernelClass, KnownCosts, Pricer};
use crate::error::{Result, ensure};
use crate::graph::{CollectiveKind, Graph, Node, Op, Value};
use crate::runtime::{EstimatorKind, Runtime};

/// Sums of the bytes of tensors below this size cannot overflow.
const MOST_ELEMENTS: u64 = 1 << 50;

#[derive(Debug, Clone)]
pub enum Call {
    /// Kernels that run one after another. The last gives the call its kind.
    Kernels(Graph),
    Collective {
        kind: CollectiveKind,
        bytes: u64,
        span: Span,
        /// Replaces the cluster's rate between nodes.
        network: Option<f64>,
    },
}

/// One kernel with its operands and results.
pub struct SampledKernel {
    pub op: Op,
    pub inputs: Vec<Value>,
    pub outputs: Vec<Value>,
    pub in_place: bool,
}

impl SampledKernel {
    pub fn new<V: Into<Value>>(op: Op, inputs: impl IntoIterator<Item = V>, output: V) -> Self {
        Self {
            op,
            inputs: inputs.into_iter().map(Into::into).collect(),
            outputs: vec![output.into()],
            in_place: false,
        }
    }
}

impl Call {
    pub fn of(steps: impl IntoIterator<Item = SampledKernel>) -> Result<Self> {
        let mut graph = Graph::default();
        for SampledKernel {
            op,
            inputs,
            outputs,
            in_place,
        } in steps
        {
            let is_possible = inputs
                .iter()
                .chain(&outputs)
                .all(|value| value.elements() <= MOST_ELEMENTS);
            ensure!(
                is_possible,
                "a tensor of these sizes fits no device",
                help("check the sizes")
            );
            let mut add = |values: Vec<Value>| values.into_iter().map(|value| graph.add_value(value)).collect();
            let node = Node {
                op,
                inputs: add(inputs),
                outputs: add(outputs),
                in_place,
                ..Node::named("", "")
            };
            graph.nodes.push(node);
        }
        Ok(Self::Kernels(graph))
    }

    pub fn kind(&self) -> Measured {
        let Self::Kernels(graph) = self else {
            return Measured::Collective;
        };
        let class = graph.nodes.iter().last().and_then(|node| KernelClass::of(&node.op));
        class.map_or(Measured::Collective, KernelClass::measured)
    }

    /// Its time on the cluster's main device.
    pub fn seconds(&self, cluster: &Cluster, runtime: &Runtime, estimator: EstimatorKind) -> f64 {
        match self {
            Self::Kernels(graph) => {
                let (estimator, known) = (cost::built_in(estimator), &KnownCosts::default());
                let devices = std::slice::from_ref(&cluster.main().device);
                let pricer = Pricer {
                    estimator,
                    runtime,
                    cluster,
                    devices,
                    mesh: Mesh::SINGLE,
                    known,
                };
                graph
                    .nodes
                    .iter()
                    .map(|node| pricer.price(graph, node).total.seconds())
                    .sum()
            }
            &Self::Collective {
                kind,
                bytes,
                span,
                network,
            } => {
                let fabric = Fabric::of(cluster).with_network(network);
                match estimator {
                    EstimatorKind::Calibrated => fabric.time(kind, bytes, span).seconds(),
                    _ => fabric.ideal_time(kind, bytes, span).seconds(),
                }
            }
        }
    }
}

#[derive(Debug, Clone)]
pub struct Sample {
    pub call: Call,
    /// The speeds of the stack that ran it.
    pub runtime: Arc<Runtime>,
    /// The host's part of the timing.
    pub dispatch_seconds: f64,
    pub measured_seconds: f64,
    /// Its say in a fit; 1 on average.
    pub weight: f64,
}

impl Sample {
    /// The predicted time over the measured one.
    pub fn ratio(&self, cluster: &Cluster) -> f64 {
        (self.dispatch_seconds + self.call.seconds(cluster, &self.runtime, EstimatorKind::Calibrated))
            / self.measured_seconds
    }

    pub fn ideal_seconds(&self, cluster: &Cluster) -> f64 {
        self.call.seconds(cluster, &Runtime::default(), EstimatorKind::Roofline)
    }
}
