//! Keeps what the forward pass saves on the host. The backward pass reads copies, so the originals are freed.

use rustc_hash::FxHashMap;

use crate::graph::{Graph, MemoryKind, Node, Op, Phase, Role, ValueId};

/// A saved tensor, and the copy that comes back.
#[derive(Debug, Clone, Copy)]
pub struct Offloaded {
    pub saved: ValueId,
    pub fetched: ValueId,
}

/// Each copy appears just before its first reader. The program times the traffic.
pub fn offload_activations(graph: &mut Graph) -> Vec<Offloaded> {
    let roots = graph.storage_roots();
    let is_saving =
        |node: &&Node| node.phase == Phase::Forward && !node.is_stored() && node.role() != Some(Role::Input);
    let is_forward = graph.marking(
        graph
            .nodes
            .iter()
            .filter(is_saving)
            .flat_map(|node| node.outputs.clone()),
    );
    let mut copies = FxHashMap::<ValueId, ValueId>::default();
    let mut offloaded = Vec::new();
    graph.rewrite(|graph, _, mut node| {
        for port in (0..node.inputs.len())
            .filter(|_| node.phase != Phase::Forward)
            .collect::<Vec<_>>()
        {
            let (input, saved) = (node.inputs[port], roots[node.inputs[port]]);
            if !is_forward[input] || !is_forward[saved] || graph[saved].kind != MemoryKind::Activations {
                continue;
            }
            let mut copy_of = |model: ValueId, op, inputs: &[ValueId]| {
                let copy = graph.add_value_like(model);
                graph.nodes.push(node.derive("/fetch", "FromHost", op, inputs, &[copy]));
                copy
            };
            let fetched = *copies.entry(saved).or_insert_with(|| {
                let fetched = copy_of(saved, Op::Source(Role::Argument), &[]);
                offloaded.push(Offloaded { saved, fetched });
                fetched
            });
            let view = *copies
                .entry(input)
                .or_insert_with(|| copy_of(input, Op::View, &[fetched]));
            node.inputs[port] = view;
        }
        graph.nodes.push(node);
    });
    offloaded
}
