//! An op that overwrites a buffer waits for its earlier readers, and later readers wait for it.

use rustc_hash::FxHashMap;

use crate::graph::{Graph, Node, NodeId, Repeat, ValueId};

#[derive(Default)]
struct History {
    writer: Option<NodeId>,
    readers: Vec<NodeId>,
}

/// The positions of the inputs that a node writes over. A loop writes over those that its body does.
fn overwritten(node: &Node) -> Vec<usize> {
    let Some(Repeat { body, .. }) = node.repeat() else {
        return (node.in_place && !node.inputs.is_empty())
            .then_some(0)
            .into_iter()
            .collect();
    };
    let roots = body.storage_roots();
    let is_written = body.marking(targets(body).map(|target| roots[target]));
    (0..body.inputs.len())
        .filter(|&position| is_written[body.inputs[position]])
        .collect()
}

fn targets(graph: &Graph) -> impl Iterator<Item = ValueId> {
    graph
        .nodes
        .iter()
        .flat_map(|node| overwritten(node).into_iter().map(|position| node.inputs[position]))
}

pub fn order_overwrites(graph: &mut Graph) {
    let targets: Vec<ValueId> = targets(graph).collect();
    if targets.is_empty() {
        return;
    }
    let roots = graph.storage_roots();
    let mut histories: FxHashMap<ValueId, History> = targets
        .into_iter()
        .map(|target| (roots[target], History::default()))
        .collect();
    for id in graph.nodes.ids() {
        let node = &graph[id];
        let (mut earlier, written) = (Vec::new(), overwritten(node));
        for (position, &input) in node.inputs.iter().enumerate().filter(|_| !node.is_free()) {
            let Some(history) = histories.get_mut(&roots[input]) else {
                continue;
            };
            earlier.extend(history.writer);
            if written.contains(&position) {
                earlier.append(&mut history.readers);
                history.writer = Some(id);
            } else {
                history.readers.push(id);
            }
        }
        for other in earlier.into_iter().filter(|&other| other != id) {
            if !graph[other]
                .outputs
                .iter()
                .any(|output| graph[id].inputs.contains(output))
            {
                let token = graph.token_of(other);
                graph[id].after.push(token);
            }
        }
    }
}
