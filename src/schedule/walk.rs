//! The walk over a graph: a node becomes ready once all that it waits for has been dispatched.

use super::order::{Ready, ReadyQueue};
use crate::graph::{Arena, Graph, Lists, Node, NodeId, ValueId};
use crate::units::Picos;

pub struct Walk<'a> {
    graph: &'a Graph,
    queue: Box<dyn ReadyQueue<'a> + 'a>,
    priorities: Option<Arena<NodeId, i64>>,
    readers: Lists<ValueId, NodeId>,
    missing: Arena<NodeId, u32>,
    ready_at: Arena<NodeId, Picos>,
}

/// The order in which Grappler meets the nodes: depth first from the fetches. It decides FIFO and LIFO.
fn discovery_order(graph: &Graph) -> Vec<NodeId> {
    let producers = graph.producers();
    let mut seen = Arena::<NodeId, bool>::filled(graph.nodes.len(), false);
    let mut order = Vec::with_capacity(graph.nodes.len());
    let mut stack: Vec<NodeId> = graph
        .nodes
        .ids()
        .chain(graph.outputs.iter().filter_map(|&value| producers[value]))
        .collect();
    while let Some(id) = stack.pop() {
        if !std::mem::replace(&mut seen[id], true) {
            order.push(id);
            stack.extend(graph[id].awaited().filter_map(|value| producers[value]));
        }
    }
    order
}

impl<'a> Walk<'a> {
    /// `by_discovery` matters only to queues that depend on the order in which nodes are added.
    pub fn new(
        graph: &'a Graph,
        queue: Box<dyn ReadyQueue<'a> + 'a>,
        priorities: Option<Arena<NodeId, i64>>,
        by_discovery: bool,
    ) -> Self {
        let order = if by_discovery {
            discovery_order(graph)
        } else {
            graph.nodes.ids().collect()
        };
        let waits_of = |node: &Node| (node.inputs.len() + node.after.len()) as u32;
        let missing: Arena<NodeId, u32> = graph.nodes.iter().map(waits_of).collect();
        let mut edges = Vec::with_capacity(missing.iter().map(|&count| count as usize).sum());
        for &id in &order {
            edges.extend(graph[id].awaited().map(|value| (value, id)));
        }
        let mut walk = Self {
            graph,
            queue,
            priorities,
            readers: Lists::group(graph.values.len(), &edges),
            missing,
            ready_at: Arena::filled(graph.nodes.len(), Picos::ZERO),
        };
        for id in order {
            if walk.missing[id] == 0 {
                walk.queue.push(walk.ready(id));
            }
        }
        walk
    }

    fn ready(&self, id: NodeId) -> Ready<'a> {
        let priority = self.priorities.as_ref().map_or(0, |priorities| priorities[id]);
        Ready {
            id,
            node: &self.graph[id],
            at: self.ready_at[id],
            priority,
        }
    }

    /// The next node to dispatch, and when its inputs are there.
    pub fn next(&mut self, free_at: &[Picos]) -> Option<(NodeId, Picos)> {
        self.queue.pop(free_at).map(|ready| (ready.id, ready.at))
    }

    /// Releases the readers of a node: control readers first, then from the last port down. `ready_at` gives the time at
    /// which a reader is ready now, from what it was.
    pub fn dispatched(&mut self, id: NodeId, ready_at: impl Fn(Picos) -> Picos) {
        for value in self.graph[id].produced().rev() {
            for &reader in &self.readers[value] {
                self.ready_at[reader] = ready_at(self.ready_at[reader]);
                self.missing[reader] = self.missing[reader].wrapping_sub(1);
                if self.missing[reader] == 0 {
                    self.queue.push(self.ready(reader));
                }
            }
        }
    }
}
