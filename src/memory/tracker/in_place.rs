//! When an element-wise op may write its result over an input.
//!
//! The walk gives every result a buffer. Merges are judged afterwards, when every reader of each buffer is known.

use std::ops::Range;

use rustc_hash::FxHashMap;

use super::{Homes, Tracker};
use crate::graph::{Arena, Graph, Node, NodeId, Op, Role, ValueId};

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
    device: u16,
    /// Meaningless until it `is_read`.
    last_reader: u32,
    is_read: bool,
    has_several_readers: bool,
    is_callers: bool,
    crosses_devices: bool,
    pub is_output: bool,
    /// It enters or leaves the body of a loop.
    pub crosses_loop: bool,
}

impl Storage {
    pub fn made_by(node: &Node) -> Self {
        let is_callers = matches!(node.role(), Some(Role::Input | Role::Argument));
        let crosses_devices = matches!(node.op, Op::Transfer(_));
        Self {
            device: node.device,
            is_callers,
            crosses_devices,
            ..Self::default()
        }
    }

    pub fn note_reader(&mut self, node: &Node, at: u32) {
        self.has_several_readers |= self.is_read && self.last_reader != at;
        self.last_reader = at;
        self.is_read = true;
        self.crosses_devices |= matches!(node.op, Op::Transfer(_)) || node.device != self.device;
    }
}

/// One run of an element-wise node.
struct Candidate {
    at: u32,
    /// Into the lists of all candidates' inputs.
    inputs: Range<u32>,
    /// The buffer of its result.
    written: u32,
}

#[derive(Default)]
pub struct Candidates {
    runs: Vec<Candidate>,
    /// The buffer of each input.
    read: Vec<Option<u32>>,
    /// By point: the producer of each input, if the verdict is to be explained.
    producers: FxHashMap<u32, Vec<Option<NodeId>>>,
}

impl Candidates {
    /// Passes over a node that is not element-wise, or that the file already puts in place.
    pub fn add(&mut self, node: &Node, at: u32, homes: &Homes, producers: Option<&Arena<ValueId, Option<NodeId>>>) {
        let written = node.outputs.first().and_then(|&output| homes[output]);
        let (Op::Map(_), Some(written), false) = (&node.op, written, node.in_place || node.folded) else {
            return;
        };
        let start = self.read.len() as u32;
        self.read.extend(node.inputs.iter().map(|&input| homes[input]));
        let inputs = start..self.read.len() as u32;
        self.runs.push(Candidate { at, inputs, written });
        if let Some(producers) = producers {
            self.producers
                .insert(at, node.inputs.iter().map(|&input| producers[input]).collect());
        }
    }
}

impl Tracker<'_, '_> {
    pub(super) fn merge_in_place(&mut self) {
        let candidates = std::mem::take(&mut self.candidates);
        if candidates.runs.is_empty() {
            return;
        }
        // Merges chain, and the first buffer of a chain stands for all.
        let mut heads: Vec<u32> = (0..self.found.buffers.len() as u32).collect();
        for candidate in &candidates.runs {
            let read = &candidates.read[candidate.inputs.start as usize..candidate.inputs.end as usize];
            let verdicts = || (0..read.len()).map(|position| (position, self.refusal(candidate, read, position)));
            let verdict = verdicts()
                .find(|(_, refused)| refused.is_none())
                .or_else(|| verdicts().next());
            let Some((position, refused)) = verdict else { continue };
            let written = candidate.written;
            if let Some(overwritten) = read[position].filter(|_| refused.is_none()) {
                let (head, result) = (heads[overwritten as usize], self.found.buffers[written as usize]);
                heads[written as usize] = head;
                self.found.buffers[written as usize].size = 0;
                let merged = &mut self.found.buffers[head as usize];
                (merged.size, merged.last) = (merged.size.max(result.size), merged.last.max(result.last));
                merged.last_reader = merged.last_reader.max(result.last_reader);
            }
            let point = self.found.points[candidate.at as usize];
            let (graph, node) = (point.graph, point.node());
            let merge = candidates.producers.get(&candidate.at).map(|producers| Merge {
                graph,
                node,
                input: node.inputs[position],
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

    fn refusal(&self, candidate: &Candidate, buffers: &[Option<u32>], position: usize) -> Option<&'static str> {
        let point = self.found.points[candidate.at as usize];
        let (graph, node) = (point.graph, point.node());
        let Some(buffer) = buffers[position].filter(|&buffer| !self.found.buffers[buffer as usize].is_stored) else {
            return Some("the input is a constant or a variable");
        };
        let (read, written) = (
            self.storages[buffer as usize],
            self.storages[candidate.written as usize],
        );
        let (input, output) = (&graph[node.inputs[position]], &graph[node.outputs[0]]);
        let is_broadcast = input.touched.is_some() && !input.dynamic;
        let made = &self.found.buffers[buffer as usize];
        let made_bytes = made
            .value
            .map(|value| self.found.points[made.origin as usize].graph[value].bytes());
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
                made_bytes != Some(input.bytes()) || is_broadcast,
                "the input is a view of a tensor of another size",
            ),
        ];
        // As in `x + transpose(x)`, which reads an element after it has been overwritten.
        let is_read_otherwise = || {
            let mut operands = node.inputs.iter().zip(buffers);
            operands.any(|(&other, &home)| home == Some(buffer) && other != node.inputs[position])
        };
        let failed = tests.into_iter().find(|&(fails, _)| fails).map(|(_, reason)| reason);
        failed.or_else(|| is_read_otherwise().then_some("the op also reads the input through another view"))
    }
}
