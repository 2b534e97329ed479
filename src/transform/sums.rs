//! Branches that are added, such as routed and shared experts, need only one sum over the ranks.

use crate::graph::{Collective, CollectiveKind, Func, Graph, NodeId, Op, ValueId};

/// Where an addition has several terms that were each summed over the ranks, keeps the traffic of the last one only. It
/// stands for the sum of their sum, which has the same size.
pub fn join_sums(graph: &mut Graph) {
    let (producers, readers) = (graph.producers(), graph.readers());
    let sole_source = |value: ValueId| producers[value].filter(|_| readers[value].len() == 1);
    let sum_behind = |value: ValueId| {
        let mut id = sole_source(value)?;
        // A scale is the same on every rank.
        if graph[id].op == Op::Map(Func::Mul) {
            id = sole_source(*graph[id].inputs.first()?)?;
        }
        matches!(
            graph[id].op,
            Op::Collective(Collective {
                forward: Some(CollectiveKind::AllReduce),
                ..
            })
        )
        .then_some(id)
    };
    let mut spared: Vec<NodeId> = Vec::new();
    for node in graph.nodes.iter().filter(|node| node.op == Op::Map(Func::Add)) {
        let sums = node.inputs.iter().filter_map(|&term| sum_behind(term));
        let last = sums.clone().max();
        spared.extend(sums.filter(|&id| Some(id) != last));
    }
    for id in spared {
        if let Op::Collective(collective) = &mut graph[id].op {
            collective.forward = None;
        }
    }
}
