//! When an element-wise op may write its result over an input.
//!
//! The walk gives every result a buffer. Merges are judged afterwards, when every reader of each buffer is known.

use smallvec::SmallVec;

use super::{Homes, Tracker};
use crate::graph::{Arena, Graph, Node, NodeId, Op, Role, ValueId};
use crate::memory::Point;

/// An element-wise node, and the input that it overwrites or the first reason why it may not.
#[derive(Debug, Clone)]
pub struct Merge<'a> {
    pub graph: &'a Graph,
    pub node: &'a Node,
    pub input: ValueId,
    pub input_producer: Option<NodeId>,
    pub refused: Option<&'static str>,
}

/// Facts about one buffer, which all its views share.
#[derive(Debug, Clone, Copy, Default)]
pub struct Storage {
    bytes: u64,
    device: u16,
    last_reader: Option<u32>,
    has_several_readers: bool,
    is_callers: bool,
    crosses_devices: bool,
    pub is_output: bool,
    /// It enters or leaves the body of a loop.
    pub crosses_loop: bool,
}

impl Storage {
    pub fn made_by(node: &Node, bytes: u64) -> Self {
        let is_callers = matches!(node.role(), Some(Role::Input | Role::Argument));
        let crosses_devices = matches!(node.op, Op::Transfer(_));
        Self {
            bytes,
            device: node.device,
            is_callers,
            crosses_devices,
            ..Self::default()
        }
    }

    pub fn note_reader(&mut self, node: &Node, at: u32) {
        self.has_several_readers |= self.last_reader.replace(at).is_some_and(|earlier| earlier != at);
        self.crosses_devices |= matches!(node.op, Op::Transfer(_)) || node.device != self.device;
    }
}

/// One run of an element-wise node.
pub struct Candidate<'a> {
    graph: &'a Graph,
    node: &'a Node,
    /// The buffer of each input, and of the result.
    read: SmallVec<[Option<u32>; 2]>,
    written: u32,
    /// The producer of each input, if the verdict is to be explained.
    producers: Option<Box<[Option<NodeId>]>>,
}

impl<'a> Candidate<'a> {
    /// `None` for a node that is not element-wise, or that the file already puts in place.
    pub fn of(point: Point<'a>, homes: &Homes, producers: Option<&Arena<ValueId, Option<NodeId>>>) -> Option<Self> {
        let Point { graph, node, .. } = point;
        let (Op::Map(_), Some(&output), false) = (&node.op, node.outputs.first(), node.in_place || node.folded) else {
            return None;
        };
        let read = node.inputs.iter().map(|&input| homes[input]).collect();
        let producers = producers.map(|producers| node.inputs.iter().map(|&input| producers[input]).collect());
        Some(Self {
            graph,
            node,
            read,
            written: homes[output]?,
            producers,
        })
    }
}

impl Tracker<'_, '_> {
    pub(super) fn merge_in_place(&mut self) {
        if self.candidates.is_empty() {
            return;
        }
        // Merges chain, and the first buffer of a chain stands for all.
        let mut heads: Vec<u32> = (0..self.found.buffers.len() as u32).collect();
        for candidate in std::mem::take(&mut self.candidates) {
            let verdicts = || (0..candidate.read.len()).map(|position| (position, self.refusal(&candidate, position)));
            let verdict = verdicts()
                .find(|(_, refused)| refused.is_none())
                .or_else(|| verdicts().next());
            let Some((position, refused)) = verdict else { continue };
            let Candidate {
                graph,
                node,
                read,
                written,
                producers,
            } = candidate;
            if let Some(overwritten) = read[position].filter(|_| refused.is_none()) {
                let (head, result) = (heads[overwritten as usize], self.found.buffers[written as usize]);
                heads[written as usize] = head;
                self.found.buffers[written as usize].size = 0;
                let merged = &mut self.found.buffers[head as usize];
                (merged.size, merged.last) = (merged.size.max(result.size), merged.last.max(result.last));
                merged.last_reader = merged.last_reader.max(result.last_reader);
            }
            let input = node.inputs[position];
            let merge = producers.map(|producers| Merge {
                graph,
                node,
                input,
                input_producer: producers[position],
                refused,
            });
            self.found.merges.extend(merge);
        }
        self.uses
            .iter_mut()
            .flatten()
            .for_each(|(buffer, _)| *buffer = heads[*buffer as usize]);
    }

    fn refusal(&self, candidate: &Candidate<'_>, position: usize) -> Option<&'static str> {
        let Candidate { graph, node, .. } = *candidate;
        let Some(buffer) = candidate.read[position].filter(|&buffer| !self.found.buffers[buffer as usize].is_stored)
        else {
            return Some("the input is a constant or a variable");
        };
        let (read, written) = (
            self.storages[buffer as usize],
            self.storages[candidate.written as usize],
        );
        let (input, output) = (&graph[node.inputs[position]], &graph[node.outputs[0]]);
        let is_broadcast = input.touched.is_some() && !input.dynamic;
        let tests = [
            (read.is_callers, "the input belongs to the caller"),
            (read.is_output, "the input is an output of the graph"),
            (written.is_output, "the result is an output of the graph"),
            (
                read.crosses_loop || written.crosses_loop,
                "the input or the result enters or leaves a loop",
            ),
            (
                read.crosses_devices || written.crosses_devices,
                "the input or the result crosses to another device",
            ),
            (read.has_several_readers, "the input has another reader"),
            (input.dtype != output.dtype, "the types differ"),
            (input.shape != output.shape, "the shapes differ"),
            (
                read.bytes != input.bytes() || is_broadcast,
                "the input is a view of a tensor of another size",
            ),
        ];
        // As in `x + transpose(x)`, which reads an element after it has been overwritten.
        let is_read_otherwise = || {
            let mut operands = node.inputs.iter().zip(&candidate.read);
            operands.any(|(&other, &home)| home == Some(buffer) && other != node.inputs[position])
        };
        let failed = tests.into_iter().find(|&(fails, _)| fails).map(|(_, reason)| reason);
        failed.or_else(|| is_read_otherwise().then_some("the op also reads the input through another view"))
    }
}
