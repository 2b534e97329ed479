//! What each node asks of memory, whatever the order. It is read off the tracker's replay, so views, in-place merges,
//! companions and scratch space count as they will in the report.

use crate::graph::{Arena, Graph, Id, Lists, NodeId, Role};
use crate::memory::{Rules, tracker};

/// A buffer that several nodes use, or that outlasts the pass.
#[derive(Debug, Clone, Copy)]
pub struct Shared {
    pub size: u64,
    /// The caller is one of them, if it keeps the buffer.
    pub users: u32,
}

/// Stored tensors are left out, since they are there in any order.
pub struct Demands {
    /// The bytes of the inputs.
    pub initial: u64,
    /// The bytes of the shared buffers that each node allocates.
    pub made: Arena<NodeId, u64>,
    /// The most that it needs beside them while it runs.
    pub passing: Arena<NodeId, u64>,
    pub shared: Vec<Shared>,
    /// Indices into `shared`.
    pub uses: Lists<NodeId, u32>,
    /// The nodes that each waits for, and those that wait for it.
    pub before: Lists<NodeId, NodeId>,
    pub after: Lists<NodeId, NodeId>,
}

impl Demands {
    pub fn of(graph: &Graph, rules: Rules<'_>) -> Self {
        let (tracked, uses) = tracker::uses(graph, rules);
        let count = graph.nodes.len();
        // A loop has many steps.
        let mut nodes = graph.nodes.ids().peekable();
        let mut current = NodeId::new(0);
        let owners: Vec<NodeId> = (tracked.points.iter())
            .map(|step| {
                current = nodes
                    .next_if(|&next| std::ptr::eq(&graph[next], step.node()))
                    .unwrap_or(current);
                current
            })
            .collect();
        let mut uses: Vec<(u32, Option<NodeId>)> = uses
            .into_iter()
            .map(|(buffer, step)| (buffer, owners.get(step as usize).copied()))
            .collect();
        uses.sort_unstable();
        uses.dedup();

        let (mut initial, mut made) = (0, Arena::<NodeId, u64>::filled(count, 0));
        let (mut shared, mut shared_uses, mut own) = (Vec::new(), Vec::new(), Vec::new());
        for users in uses.chunk_by(|a, b| a.0 == b.0) {
            let buffer = &tracked.buffers[users[0].0 as usize];
            let maker = owners[buffer.origin as usize];
            match graph[maker].role() {
                _ if buffer.is_stored || buffer.size == 0 => continue,
                Some(Role::Input | Role::Argument) => initial += buffer.size,
                _ if users.len() > 1 => made[maker] += buffer.size,
                _ => {
                    own.push(buffer);
                    continue;
                }
            }
            shared_uses.extend(users.iter().filter_map(|&(_, node)| Some((node?, shared.len() as u32))));
            shared.push(Shared {
                size: buffer.size,
                users: users.len() as u32,
            });
        }
        let mut passing = Arena::<NodeId, u64>::filled(count, 0);
        for (&node, bytes) in owners.iter().zip(tracked.sum_by_point(own.into_iter())) {
            passing[node] = bytes.max(passing[node]);
        }

        let producers = &graph.producers();
        let waits = graph
            .nodes
            .entries()
            .flat_map(|(id, node)| node.awaited().filter_map(move |value| Some((id, producers[value]?))));
        let mut waits: Vec<(NodeId, NodeId)> = waits.collect();
        waits.sort_unstable();
        waits.dedup();
        let awaited: Vec<_> = waits.iter().map(|&(node, earlier)| (earlier, node)).collect();
        let (before, after) = (Lists::group(count, &waits), Lists::group(count, &awaited));
        Self {
            initial,
            made,
            passing,
            shared,
            uses: Lists::group(count, &shared_uses),
            before,
            after,
        }
    }

    /// No order has a lower peak than the hungriest node.
    pub fn lower_bound(&self) -> u64 {
        let held = |node| {
            self.uses[node]
                .iter()
                .map(|&buffer| self.shared[buffer as usize].size)
                .sum::<u64>()
        };
        self.passing
            .entries()
            .map(|(node, passing)| passing + held(node))
            .fold(self.initial, u64::max)
    }
}
