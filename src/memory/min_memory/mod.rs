//! An order of the nodes that keeps the peak low: the lowest there is, unless the search runs out of work.

mod demands;
mod search;
#[cfg(test)]
mod tests;

use self::demands::Demands;
use self::search::Search;
use super::Rules;
use crate::graph::{Arena, Graph, NodeId};

/// Each node's place in the order. It is program order unless another has a lower peak.
pub fn min_memory_ranks(graph: &Graph, rules: Rules<'_>) -> Arena<NodeId, i64> {
    let demands = Demands::of(graph, rules);
    let mut search = Search::new(&demands);
    let program: Vec<NodeId> = graph.nodes.ids().collect();
    // Each start is good where the other is poor, and the search mends only what is near a peak.
    [program, depth_first(&demands)]
        .iter()
        .for_each(|start| search.improve(start));
    places(search.best())
}

pub fn program_ranks(graph: &Graph) -> Arena<NodeId, i64> {
    (0..).take(graph.nodes.len()).collect()
}

fn places(order: &[NodeId]) -> Arena<NodeId, i64> {
    let mut places = Arena::filled(order.len(), 0);
    (0..).zip(order).for_each(|(place, &node)| places[node] = place);
    places
}

/// Each node as late as it can be, and of its operands first the one that needs the most beyond what it leaves. This is
/// Sethi and Ullman's rule for registers.
fn depth_first(demands: &Demands) -> Vec<NodeId> {
    let mut needs = Arena::<NodeId, u64>::filled(demands.made.len(), 0);
    let operands = |node: NodeId, needs: &Arena<NodeId, u64>| {
        let mut operands = demands.before[node].to_vec();
        operands.sort_by_key(|&operand| std::cmp::Reverse(needs[operand] - demands.made[operand]));
        operands
    };
    for node in demands.made.ids() {
        let (mut held, mut need) = (0u64, 0);
        for operand in operands(node, &needs) {
            need = held.saturating_add(needs[operand]).max(need);
            held += demands.made[operand];
        }
        needs[node] = need.max(held + demands.made[node] + demands.passing[node]);
    }
    let (mut order, mut is_seen) = (Vec::new(), Arena::<NodeId, bool>::filled(needs.len(), false));
    let sinks = needs.ids().rev().filter(|&node| demands.after[node].is_empty());
    let mut stack: Vec<(NodeId, bool)> = sinks.map(|node| (node, false)).collect();
    while let Some((node, has_operands)) = stack.pop() {
        if has_operands {
            order.push(node);
        } else if !std::mem::replace(&mut is_seen[node], true) {
            stack.push((node, true));
            stack.extend(operands(node, &needs).into_iter().rev().map(|operand| (operand, false)));
        }
    }
    order
}
