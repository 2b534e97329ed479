//! What Vela has settled about a node, kept among its attributes, and the estimator that reads it.

use std::sync::Arc;

use crate::cluster::Device;
use crate::cost::{self, Cost, Estimator, Kernel};
use crate::graph::{Attribute, Attributes, Node};
use crate::runtime::EstimatorKind;
use crate::units::Picos;

const COMPUTE: &str = "@npu_compute";
const MEMORY: &str = "@npu_memory";
const LEFT_TO_CPU: &str = "@left_to_cpu";

/// Marks a node as a job of the NPU that takes this long, or with `None` as left to the CPU.
pub(super) fn mark(node: &mut Node, cost: Option<Cost>) {
    let attributes = match cost {
        Some(cost) => vec![
            (COMPUTE.into(), Attribute::Float(cost.compute.seconds())),
            (MEMORY.into(), Attribute::Float(cost.memory.seconds())),
        ],
        None => vec![(LEFT_TO_CPU.into(), Attribute::Int(1))],
    };
    node.details.attributes = Some(Arc::new(Attributes(attributes)));
}

fn cost_on_npu(node: &Node) -> Option<Cost> {
    let time = |key| node.attributes().float(key).map(Picos::from_seconds);
    Some(Cost::overlapped(time(COMPUTE)?, time(MEMORY)?))
}

pub fn is_on_npu(node: &Node) -> bool {
    cost_on_npu(node).is_some()
}

pub fn is_left_to_cpu(node: &Node) -> bool {
    node.attributes().flag(LEFT_TO_CPU)
}

/// A job's time depends on the whole plan, so the pass works it out. Any other kernel is priced as usual.
pub struct PlannedTimes;

impl Estimator for PlannedTimes {
    fn estimate(&self, kernel: &Kernel<'_>, device: &Device) -> Cost {
        cost_on_npu(kernel.node).unwrap_or_else(|| cost::built_in(EstimatorKind::Calibrated).estimate(kernel, device))
    }
}
