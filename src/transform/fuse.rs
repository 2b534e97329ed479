//! Fuses small ops into single kernels, whose inner results never reach memory.

use crate::graph::{Absorbed, Arena, Graph, Lists, MemoryKind, Movement, Node, NodeId, NormKind, Op, ValueId, Values};
use crate::runtime::Fusion;

const MOST_MEMBERS: usize = 32;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Part {
    /// Costs nothing, and joins only to let a kernel reach through it.
    View,
    ElementWise,
    /// A kernel has at most one of these.
    Reduction,
}

fn part(node: &Node, graph: &Graph, fusion: Fusion) -> Option<Part> {
    let changes_state = node.in_place
        && node
            .inputs
            .first()
            .is_some_and(|&target| graph[target].kind != MemoryKind::Activations);
    if node.folded || node.token.is_some() || !node.after.is_empty() || node.outputs.is_empty() || changes_state {
        return None;
    }
    match (&node.op, fusion) {
        (Op::Map(_), _) => Some(Part::ElementWise),
        (Op::View, _) if node.outputs.len() == 1 => Some(Part::View),
        (_, Fusion::None | Fusion::Pairs) => None,
        (Op::Copy(Movement::Slice), _) => None,
        (Op::Copy(_), _) => Some(Part::ElementWise),
        (Op::Norm(norm), _) if norm.kind == NormKind::StoredBatch => Some(Part::ElementWise),
        (Op::Reduce(_) | Op::Norm(_) | Op::Softmax { .. } | Op::Pool(_), _) => Some(Part::Reduction),
        _ => None,
    }
}

struct Groups<'a> {
    graph: &'a Graph,
    readers: Lists<ValueId, NodeId>,
    is_output: Arena<ValueId, bool>,
    parts: Arena<NodeId, Option<Part>>,
    /// The last member of each node's group so far.
    leaders: Arena<NodeId, NodeId>,
    members: Arena<NodeId, Vec<NodeId>>,
}

impl Groups<'_> {
    /// A group moves down to its reader, which it may do if nothing in between needs its results.
    fn can_join(&self, group: NodeId, reader: NodeId, input: ValueId) -> bool {
        let (graph, members) = (self.graph, &self.members[group]);
        let (from, to) = (&graph[group], &graph[reader]);
        let both = || members.iter().chain(&self.members[reader]);
        let is_private = self.readers[input].len() == 1 && !self.is_output[input];
        let keeps_size = to
            .outputs
            .iter()
            .all(|&output| graph[output].elements() == graph[input].elements());
        let results = || members.iter().flat_map(|&member| &graph[member].outputs);
        (from.phase, from.region, &from.details.placement) == (to.phase, to.region, &to.details.placement)
            && both().count() <= MOST_MEMBERS
            && both()
                .filter(|&&member| self.parts[member] == Some(Part::Reduction))
                .count()
                <= 1
            && members.iter().any(|&member| self.parts[member] > Some(Part::View))
            && (self.parts[reader] != Some(Part::View) || (is_private && keeps_size))
            && results()
                .flat_map(|&result| &self.readers[result])
                .all(|&other| other >= reader || [group, reader].contains(&self.leaders[other]))
    }

    /// The kernel that a group becomes. It is named and priced after its heaviest member.
    fn kernel(&self, leader: NodeId) -> Node {
        let (graph, mut members) = (self.graph, self.members[leader].clone());
        members.sort_unstable();
        let results: Vec<ValueId> = members
            .iter()
            .flat_map(|&member| graph[member].outputs.iter().copied())
            .collect();
        let is_needed = |&result: &ValueId| {
            self.is_output[result]
                || self.readers[result]
                    .iter()
                    .any(|&reader| self.leaders[reader] != leader)
        };
        let mut inputs = Values::new();
        for &input in members
            .iter()
            .flat_map(|&member| &graph[member].inputs)
            .filter(|input| !results.contains(input))
        {
            inputs.extend((!inputs.contains(&input)).then_some(input));
        }
        // The result of the last member comes first, and is kept even if nothing reads it.
        let outputs = results
            .iter()
            .rev()
            .copied()
            .filter(|result| is_needed(result) || *result == graph[leader].outputs[0])
            .collect();
        let flops = |member: NodeId| graph.work(&graph[member]).flops;
        let anchor = members
            .iter()
            .copied()
            .max_by(|&a, &b| self.parts[a].cmp(&self.parts[b]).then(flops(a).total_cmp(&flops(b))))
            .unwrap_or(leader);
        let names = members
            .iter()
            .flat_map(|&member| match &graph[member].details.absorbed {
                Some(earlier) => earlier.names.clone(),
                None => vec![graph[member].name.clone()],
            });
        let op = match &graph[anchor].op {
            Op::Copy(Movement::Fill) => Op::Copy(Movement::Plain),
            op => op.clone(),
        };
        let mut kernel = Node {
            op,
            inputs,
            outputs,
            in_place: false,
            ..graph[anchor].clone()
        };
        kernel.details.absorbed = None;
        let uncounted = members.iter().map(|&member| flops(member)).sum::<f64>() - graph.work(&kernel).flops;
        kernel.details.absorbed = Some(Box::new(Absorbed {
            names: names.collect(),
            flops: uncounted.max(0.0),
        }));
        kernel
    }
}

/// Nodes that `is_pinned` picks keep their identity.
pub fn fuse(graph: &mut Graph, fusion: Fusion, is_pinned: &dyn Fn(&Node) -> bool) {
    if fusion == Fusion::None {
        return;
    }
    // A node that only holds tensors must not force them into memory.
    graph
        .nodes
        .retain(|_, node| !(node.folded && node.op == Op::Control && node.produced().next().is_none()));
    let producers = graph.producers();
    let mut groups = Groups {
        graph,
        readers: graph.readers(),
        is_output: graph.marking(graph.outputs.iter().copied()),
        parts: graph
            .nodes
            .iter()
            .map(|node| part(node, graph, fusion).filter(|_| !is_pinned(node)))
            .collect(),
        leaders: graph.nodes.ids().collect(),
        members: Arena::filled(graph.nodes.len(), Vec::new()),
    };
    for (id, node) in graph.nodes.entries() {
        groups.members[id].extend(groups.parts[id].map(|_| id));
        for &input in &node.inputs {
            let Some(group) = producers[input].map(|producer| groups.leaders[producer]) else {
                continue;
            };
            if groups.parts[id].and(groups.parts[group]).is_some() && group != id && groups.can_join(group, id, input) {
                let joining = std::mem::take(&mut groups.members[group]);
                joining.iter().for_each(|&member| groups.leaders[member] = id);
                groups.members[id].extend(joining);
            }
        }
    }
    let works = |leader: NodeId| {
        groups.members[leader]
            .iter()
            .filter(|&&member| groups.parts[member] > Some(Part::View))
            .count()
    };
    let is_fused: Arena<NodeId, bool> = graph.nodes.ids().map(|id| works(id) > 1).collect();
    let kernels: Vec<(NodeId, Node)> = graph
        .nodes
        .ids()
        .filter(|&id| is_fused[id])
        .map(|id| (id, groups.kernel(id)))
        .collect();
    let leaders = groups.leaders;
    let mut kernels = kernels.into_iter().peekable();
    // A group with a single kernel stays as it is, but it too moves down to its last member.
    let mut waiting = rustc_hash::FxHashMap::<NodeId, Vec<Node>>::default();
    graph.rewrite(|graph, id, node| {
        if let Some((_, kernel)) = kernels.next_if(|(leader, _)| *leader == id) {
            graph.nodes.push(kernel);
        } else if leaders[id] == id {
            waiting
                .remove(&id)
                .into_iter()
                .flatten()
                .chain([node])
                .for_each(|node| _ = graph.nodes.push(node));
        } else if !is_fused[leaders[id]] {
            waiting.entry(leaders[id]).or_default().push(node);
        }
    });
}
