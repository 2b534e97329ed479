//! What one trip of a segment does to memory, apart from the tensors that outlive the step.

use std::ops::Range;

use crate::graph::{Graph, MemoryKind, Role};
use crate::memory::{Area, Buffer, ByKind, Lifetimes, Rules, Tape};
use crate::report::{LiveTensor, live_tensors};

/// The step of a tape at which the optimizer has used the gradients.
pub const RELEASE: u32 = u32::MAX - 1;

/// The tensors of a segment that are alive at one moment.
#[derive(Debug, Clone, Default)]
pub struct Snapshot {
    pub bytes: ByKind,
    pub total: i64,
    /// The largest of them.
    pub tensors: Vec<LiveTensor>,
}

pub struct Footprint {
    /// The peaks of the forward and the backward pass, each with the node that runs there.
    pub peaks: [(Snapshot, String); 2],
    /// From the forward pass until the backward one.
    pub saved: Snapshot,
    /// From the backward pass until the optimizer has run: gradients, and the inputs that the caller holds.
    pub kept: Snapshot,
    /// At each node.
    pub curve: Vec<ByKind>,
    pub tape: Tape,
    /// The tape's steps of the forward and the backward pass.
    pub steps: [Range<u32>; 2],
}

impl Footprint {
    /// `handover` is the last node of the forward pass. Nothing is kept unless this `is_only_pass` of its step.
    pub fn of(graph: &Graph, handover: u32, rules: Rules<'_>, is_only_pass: bool) -> Self {
        let mut lifetimes = Lifetimes::of(
            graph,
            None,
            Rules {
                explains: false,
                ..rules
            },
        );
        let end = lifetimes.steps.len() as u32;
        lifetimes.buffers.retain(|buffer| !buffer.is_stored);
        let is_kept = |buffer: &Buffer| {
            let is_input = lifetimes.steps[buffer.origin as usize].node.role() == Some(Role::Input);
            is_only_pass && buffer.last + 1 == end && (is_input || buffer.kind == MemoryKind::Gradients)
        };
        let snapshot = |is_alive: &dyn Fn(&Buffer) -> bool| {
            let alive = lifetimes.buffers.iter().filter(|buffer| is_alive(buffer));
            let bytes: ByKind = alive
                .clone()
                .map(|buffer| ByKind::of(buffer.kind, buffer.bytes()))
                .sum();
            Snapshot {
                bytes,
                total: bytes.total(),
                tensors: live_tensors(&lifetimes, alive),
            }
        };
        let (curve, steps) = (lifetimes.curve(Area::working(0)), [0..handover + 1, handover + 1..end]);
        let peaks = steps.clone().map(|steps| {
            let step = steps
                .rev()
                .max_by_key(|&step| curve[step as usize].total())
                .unwrap_or(handover);
            (
                snapshot(&|buffer| buffer.is_alive_at(step)),
                lifetimes.steps[step as usize].node.name.to_string(),
            )
        });
        let requests = lifetimes.buffers.iter().map(|buffer| {
            (
                buffer.first,
                if is_kept(buffer) { RELEASE } else { buffer.last },
                buffer.size,
                0,
            )
        });
        let saved = snapshot(&|buffer| buffer.first <= handover && (handover < buffer.last || is_kept(buffer)));
        Self {
            peaks,
            saved,
            kept: snapshot(&is_kept),
            curve,
            tape: Tape::of(requests),
            steps,
        }
    }
}
