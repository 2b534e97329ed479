//! Kernels that move only a part of a tensor, or move it many times.

use crate::graph::{Graph, Node, Op, Value, ValueId};

impl Graph {
    /// Appends `node`, with `factor` times the traffic for each of its tensors. Other nodes may use the same tensors,
    /// so it sees them through views of its own.
    pub(super) fn push_with_traffic(&mut self, mut node: Node, factor: impl Fn(&Value) -> f64) {
        let origin = node.clone();
        let view = |from: ValueId, to: ValueId| Node {
            folded: true,
            ..origin.derive("/portion", "View", Op::View, &[from], &[to])
        };
        let mut results = Vec::new();
        for input in &mut node.inputs {
            if let Some(seen) = self.stand_in(*input, factor(&self[*input])) {
                self.nodes.push(view(std::mem::replace(input, seen), seen));
            }
        }
        for output in &mut node.outputs {
            if let Some(written) = self.stand_in(*output, factor(&self[*output])) {
                results.push(view(written, std::mem::replace(output, written)));
            }
        }
        self.nodes.push(node);
        results.into_iter().for_each(|view| _ = self.nodes.push(view));
    }

    fn stand_in(&mut self, value: ValueId, factor: f64) -> Option<ValueId> {
        let touched = (self[value].touched_elements() as f64 * factor).round() as u64;
        (factor != 1.0).then(|| {
            let mut scaled = self[value].clone();
            (scaled.touched, scaled.companion) = (Some(touched), None);
            self.add_value(scaled)
        })
    }
}
