//! An op that overwrites a buffer waits for its earlier readers, and later readers wait for it.

use rustc_hash::FxHashMap;

use crate::graph::{Graph, NodeId, ValueId};

#[derive(Default)]
struct History {
    writer: Option<NodeId>,
    readers: Vec<NodeId>,
}

pub fn order_overwrites(graph: &mut Graph) {
    if !graph.nodes.iter().any(|node| node.in_place) {
        return;
    }
    let roots = graph.storage_roots();
    let targets = graph.nodes.iter().filter(|node| node.in_place).filter_map(|node| node.inputs.first());
    let mut histories: FxHashMap<ValueId, History> =
        targets.map(|&target| (roots[target], History::default())).collect();
    for id in graph.nodes.ids() {
        let node = &graph[id];
        let mut earlier = Vec::new();
        for (position, &input) in node.inputs.iter().enumerate().filter(|_| !node.is_free()) {
            let Some(history) = histories.get_mut(&roots[input]) else { continue };
            earlier.extend(history.writer);
            if node.in_place && position == 0 {
                earlier.append(&mut history.readers);
                history.writer = Some(id);
            } else {
                history.readers.push(id);
            }
        }
        for other in earlier.into_iter().filter(|&other| other != id) {
            if !graph[other].outputs.iter().any(|output| graph[id].inputs.contains(output)) {
                let token = graph.token_of(other);
                graph[id].after.push(token);
            }
        }
    }
}
