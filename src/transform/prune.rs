//! Keeps only what the fetches need, starting from the feeds.

use crate::error::{Located, Result};
use crate::graph::{Graph, MemoryKind, Node, NodeId, Op, Role, ValueId, Values};

/// The values that a name stands for: one tensor, all of a node's outputs, or the token of a node that has none.
pub fn values_named(graph: &mut Graph, name: &str) -> Result<(NodeId, Values)> {
    let (id, port) = graph.find(name)?;
    let values = match port {
        Some(port) => Values::from_slice(&[graph[id].outputs[port]]),
        None if graph[id].outputs.is_empty() => Values::from_slice(&[graph.token_of(id)]),
        None => graph[id].outputs.clone(),
    };
    Ok((id, values))
}

/// The `taps` and the `kept` values survive as well.
pub fn prune(graph: &mut Graph, fetches: &[String], feeds: &[String], taps: &[String], kept: &[ValueId]) -> Result<()> {
    if fetches.is_empty() && feeds.is_empty() {
        return Ok(());
    }
    if !fetches.is_empty() {
        graph.outputs.clear();
    }
    for name in fetches {
        let (_, values) = values_named(graph, name).at(|| "--fetch")?;
        graph.outputs.extend(values);
    }
    let mut roots = [&graph.outputs, kept].concat();
    for name in taps {
        roots.extend(values_named(graph, name).at(|| "--tap")?.1);
    }
    let mut fed = Vec::new();
    for name in feeds {
        fed.extend(values_named(graph, name).at(|| "--feed")?.1);
    }
    cut_at(graph, &fed);
    keep_ancestors(graph, roots);
    Ok(())
}

/// Gives each fed value a source of its own.
fn cut_at(graph: &mut Graph, fed: &[ValueId]) {
    graph.rewrite(|graph, _, mut node| {
        for port in 0..node.outputs.len() {
            let value = node.outputs[port];
            if !fed.contains(&value) || node.role() == Some(Role::Input) {
                continue;
            }
            let name = graph.output_name(&node, port).into_owned();
            let source = Node {
                op: Op::Source(Role::Input),
                outputs: Values::from_slice(&[value]),
                ..Node::named(name, "Feed")
            };
            // The source also stands in for the node in control edges.
            graph.nodes.push(Node {
                details: node.details.placed_alike(),
                token: node.token.take(),
                ..source
            });
            graph.inputs.push(value);
            graph[value].kind = MemoryKind::Activations;
            node.outputs[port] = graph.add_value_like(value);
        }
        graph.nodes.push(node);
    });
}

/// Drops every node that `roots` do not depend on. An in-place write to storage that is needed counts as needed.
pub fn keep_ancestors(graph: &mut Graph, roots: Vec<ValueId>) {
    let storage = graph.storage_roots();
    let (mut needed, mut needed_storage) = (
        graph.marking(roots.iter().copied()),
        graph.marking(roots.iter().map(|&root| storage[root])),
    );
    let mut is_kept = crate::graph::Arena::<NodeId, bool>::filled(graph.nodes.len(), false);
    for (id, node) in graph.nodes.entries().rev() {
        let writes_needed = node.in_place
            && node
                .inputs
                .first()
                .is_some_and(|&target| needed_storage[storage[target]] && graph[target].kind != MemoryKind::Weights);
        is_kept[id] = writes_needed || node.produced().any(|value| needed[value]);
        for value in node.awaited().filter(|_| is_kept[id]) {
            (needed[value], needed_storage[storage[value]]) = (true, true);
        }
    }
    graph.nodes.retain(|id, _| is_kept[id]);
    graph.inputs.retain(|&input| needed[input]);
}
