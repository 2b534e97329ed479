//! Splits a backward pass in two: the gradients that the layer before waits for, and then those of the weights.

use crate::graph::{Graph, Op, Phase, ValueId};

/// Moves the products that lead only to the weights' gradients, which are `finished`, to the end, with all that follows
/// from them. Returns where they begin.
pub fn defer_weight_gradients(graph: &mut Graph, finished: impl IntoIterator<Item = ValueId>) -> usize {
    let is_finished = graph.marking(finished);
    let mut is_urgent = graph.marking(graph.outputs.iter().copied().filter(|&output| !is_finished[output]));
    for node in graph.nodes.iter().rev() {
        if node.produced().any(|value| is_urgent[value]) {
            node.awaited().for_each(|value| is_urgent[value] = true);
        }
    }
    let mut is_late = graph.marking([]);
    let mut deferred = Vec::new();
    graph.rewrite(|graph, _, node| {
        let is_product = node.phase == Phase::Backward && matches!(node.op, Op::Contract(_) | Op::Conv(_));
        let can_wait = is_product && !node.produced().any(|value| is_urgent[value]);
        if can_wait || node.awaited().any(|value| is_late[value]) {
            node.produced().for_each(|value| is_late[value] = true);
            deferred.push(node);
        } else {
            graph.nodes.push(node);
        }
    });
    let start = graph.nodes.len();
    deferred.into_iter().for_each(|node| _ = graph.nodes.push(node));
    start
}
