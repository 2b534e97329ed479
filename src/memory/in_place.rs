//! When an element-wise op may write its result over an input.

use crate::graph::{Arena, Graph, Id, Node, NodeId, Op, Role, ValueId};

/// An element-wise node, and the input that it overwrites or the first reason why it may not.
#[derive(Debug, Clone)]
pub struct Merge<'a> {
    pub graph: &'a Graph,
    pub node: &'a Node,
    pub input: ValueId,
    pub input_producer: Option<NodeId>,
    pub refused: Option<&'static str>,
}

/// Facts about one storage, which all its views share.
#[derive(Debug, Clone, Copy, Default)]
struct Storage {
    readers: u32,
    last_reader: u32,
    is_output: bool,
    crosses_devices: bool,
}

pub struct InPlace<'a> {
    graph: &'a Graph,
    roots: Arena<ValueId, ValueId>,
    producers: Arena<ValueId, Option<NodeId>>,
    storages: Arena<ValueId, Storage>,
}

impl<'a> InPlace<'a> {
    pub fn new(graph: &'a Graph) -> Self {
        let (roots, producers) = (graph.storage_roots(), graph.producers());
        let mut storages = Arena::<ValueId, Storage>::filled(graph.values.len(), Storage::default());
        for (id, node) in graph.nodes.entries() {
            let is_transfer = matches!(node.op, Op::Transfer(_));
            // A view reads nothing, and a shape needs no data.
            let reads = !matches!(node.op, Op::View | Op::Forward | Op::Control);
            for root in node.inputs.iter().map(|&input| roots[input]).filter(|_| reads) {
                let storage = &mut storages[root];
                storage.readers += u32::from(storage.readers == 0 || storage.last_reader != id.index() as u32);
                storage.last_reader = id.index() as u32;
                storage.crosses_devices |=
                    is_transfer || producers[root].is_some_and(|producer| graph[producer].device != node.device);
            }
            node.outputs
                .iter()
                .filter(|_| is_transfer)
                .for_each(|&output| storages[roots[output]].crosses_devices = true);
        }
        graph.outputs.iter().for_each(|&output| storages[roots[output]].is_output = true);
        Self { graph, roots, producers, storages }
    }

    /// `None` for a node that is not element-wise, or that the file already puts in place.
    pub fn judge(&self, node: &'a Node) -> Option<Merge<'a>> {
        let (Op::Map(_), Some(&output), false) = (&node.op, node.outputs.first(), node.in_place || node.folded) else {
            return None;
        };
        let verdicts = || node.inputs.iter().map(|&input| (input, self.refusal(input, output)));
        let (input, refused) = verdicts().find(|(_, refused)| refused.is_none()).or_else(|| verdicts().next())?;
        Some(Merge { graph: self.graph, node, input, input_producer: self.producers[input], refused })
    }

    fn refusal(&self, input: ValueId, output: ValueId) -> Option<&'static str> {
        let (graph, root) = (self.graph, self.roots[input]);
        let (read, written) = (self.storages[root], self.storages[output]);
        let producer = &graph[self.producers[root]?];
        let tests = [
            (producer.is_stored(), "the input is a constant or a variable"),
            (matches!(producer.role(), Some(Role::Input | Role::Argument)), "the input belongs to the caller"),
            (producer.repeat().is_some(), "the input belongs to a loop"),
            (read.is_output, "the input is an output of the graph"),
            (written.is_output, "the result is an output of the graph"),
            (read.crosses_devices || written.crosses_devices, "the input or the result crosses to another device"),
            (read.readers > 1, "the input has another reader"),
            (graph[input].dtype != graph[output].dtype, "the types differ"),
            (graph[input].shape != graph[output].shape, "the shapes differ"),
            (graph[root].bytes() != graph[input].bytes(), "the input is a view of a tensor of another size"),
        ];
        tests.into_iter().find(|&(fails, _)| fails).map(|(_, reason)| reason)
    }
}
