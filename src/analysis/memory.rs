//! The verdict on each device, from the ledger.

use std::cmp::Reverse;

use super::failure;
use crate::cluster::Device;
use crate::error::Result;
use crate::graph::{MemoryKind, Part};
use crate::machine::Trace;
use crate::machine::ledger::{Ledger, Snapshot};
use crate::memory::{Area, Buffer, ByKind, Lifetimes, interpreter_bytes, least_capacity, overhead};
use crate::report::{AreaReport, DeviceReport, Failure, FailureCause, LISTED_TENSORS, LiveTensor, MemorySplit};
use crate::scenario::Job;

#[derive(Default)]
pub struct MemoryVerdict {
    /// Each device of each stage.
    pub devices: Vec<DeviceReport>,
    /// For each of them, the part of the node at its peak.
    pub peak_parts: Vec<Option<Part>>,
    /// Those of each stage, where anything is offloaded.
    pub hosts: Vec<DeviceReport>,
    /// Of the first that runs out of working memory.
    pub failure: Option<Failure>,
}

impl MemoryVerdict {
    pub fn of(job: &Job, trace: &Trace, ledger: &Ledger<'_>) -> Result<Self> {
        let mut verdict = Self::default();
        for stage in 0..trace.program.stages.len() {
            for device in (0..).take(ledger.site().placement.devices.len()) {
                verdict.add(job, trace, ledger, stage, Area::working(device))?;
            }
        }
        if job.training().is_some_and(|training| !training.offload.is_empty()) {
            verdict.hosts = super::hosts::verdicts(job, ledger, &verdict.devices);
        }
        Ok(verdict)
    }

    fn add(&mut self, job: &Job, trace: &Trace, ledger: &Ledger<'_>, stage: usize, area: Area) -> Result<()> {
        let placement = &ledger.site().placement;
        let device = &placement.devices[usize::from(area.device)];
        let runtime = &job.target.runtime;
        let segment = trace
            .program
            .library
            .segments
            .iter()
            .nth(stage)
            .filter(|_| area.device == 0);
        let interpreter = segment.map_or(0, |segment| interpreter_bytes(&segment.graph, runtime));
        let overhead = overhead(device, runtime).saturating_add(interpreter);
        let limit = device.memory.map(|bytes| bytes.saturating_sub(overhead));
        let account = ledger.account(stage, area);
        let usage = account.usage(runtime, limit);
        let peak_at = account.peak_position();
        let peak = peak_at.map(|position| account.snapshot(&position)).unwrap_or_default();
        let peak_node = peak_at.and_then(|position| ledger.node_at(&position));
        let required_bytes = usage.reserved.saturating_add(overhead);
        let is_replicated = area.device == 0 && !placement.is_spread;
        let mut report = DeviceReport {
            name: placement.names[usize::from(area.device)].clone(),
            count: if is_replicated {
                job.target.mesh.ranks_per_stage()
            } else {
                1
            },
            stage: (trace.program.stages.len() > 1).then_some(stage as u64),
            fits: device
                .memory
                .is_none_or(|capacity| least_capacity(required_bytes, runtime) <= capacity),
            capacity_bytes: device.memory,
            peak_bytes: account.peak,
            allocated_bytes: usage.allocated,
            reserved_bytes: usage.reserved,
            required_bytes,
            engine_bytes: 0,
            required_low_bytes: required_bytes,
            required_high_bytes: required_bytes,
            excess_bytes: device
                .memory
                .map_or(0, |capacity| required_bytes.saturating_sub(capacity)),
            memory: MemorySplit::of(peak.bytes),
            peak_node: peak_node.map(|node| node.name.to_string()),
            peak_tensors: largest_tensors(ledger, &peak, area),
            areas: Vec::new(),
        };
        if let Some(position) = usage
            .exhausted_at
            .or(peak_at)
            .filter(|_| !report.fits && self.failure.is_none())
        {
            let is_fragmented = usage.reserved > usage.allocated && limit.is_some_and(|limit| usage.allocated <= limit);
            let cause = if is_fragmented {
                FailureCause::Fragmentation
            } else {
                FailureCause::OutOfMemory
            };
            let failure = failure::exhaustion(trace, ledger, &position, cause)?;
            self.failure = failure.map(|failure| Failure {
                room_bytes: limit,
                ..failure
            });
        }
        report.areas.extend(weight_area(
            device,
            ledger,
            stage,
            Area {
                holds_weights: true,
                ..area
            },
        ));
        report.fits &= report.overfull_area().is_none();
        self.devices.push(report);
        self.peak_parts.push(peak_node.map(|node| node.part));

        Ok(())
    }
}

fn weight_area(device: &Device, ledger: &Ledger<'_>, stage: usize, area: Area) -> Option<AreaReport> {
    let described = device.weight_area.as_ref()?;
    let account = ledger.account(stage, area);
    let peak = account
        .peak_position()
        .map(|position| account.snapshot(&position))
        .unwrap_or_default();
    Some(AreaReport {
        name: described.name.clone(),
        capacity_bytes: described.capacity(),
        required_bytes: account.peak,
        tensors: largest_tensors(ledger, &peak, area),
    })
}

impl MemorySplit {
    pub(super) fn of(live: ByKind) -> Self {
        Self {
            weights_bytes: live.bytes(MemoryKind::Weights),
            gradients_bytes: live.bytes(MemoryKind::Gradients),
            optimizer_bytes: live.bytes(MemoryKind::Optimizer),
            activations_bytes: live.bytes(MemoryKind::Activations),
            kv_cache_bytes: live.bytes(MemoryKind::KvCache),
            other_bytes: live.bytes(MemoryKind::Other),
        }
    }
}

/// The same tensor of several trips is listed once, with its copies.
pub(super) fn largest_tensors(ledger: &Ledger<'_>, snapshot: &Snapshot<'_, '_>, area: Area) -> Vec<LiveTensor> {
    let library = &ledger.program.library;
    let lots = snapshot.lots.iter();
    let state = lots.flat_map(|&lot| library.buffers_in(lot, area).map(move |buffer| (buffer, lot.copies)));
    let state = largest(state, |(buffer, copies)| buffer.bytes.saturating_mul(*copies)).map(|(buffer, copies)| {
        let owner = buffer
            .owner
            .map(|(segment, node)| library.segments[segment].graph[node].name.as_str());
        LiveTensor {
            name: format!("{}{}", owner.unwrap_or_default(), buffer.name),
            bytes: buffer.bytes.saturating_mul(copies),
            copies,
            kind: buffer.kind,
            producer: owner.unwrap_or(buffer.name).to_owned(),
            last_reader: None,
        }
    });
    let mut tensors: Vec<LiveTensor> = state.collect();
    for trips in &snapshot.trips {
        let earlier = tensors.len();
        for buffer in largest(trips.buffers.iter().copied(), |buffer| buffer.bytes()) {
            let tensor = live_tensor(trips.lifetimes, buffer, trips.count);
            let is_same =
                |other: &&mut LiveTensor| other.name == tensor.name && other.bytes / other.copies == buffer.size;
            match tensors[..earlier].iter_mut().find(is_same) {
                Some(same) => {
                    same.bytes = same.bytes.saturating_add(tensor.bytes);
                    same.copies += tensor.copies;
                }
                None => tensors.push(tensor),
            }
        }
    }
    largest(tensors.into_iter(), |tensor| tensor.bytes).collect()
}

/// As many as are listed, largest first and else in their order.
fn largest<T>(items: impl Iterator<Item = T>, bytes_of: impl Fn(&T) -> u64) -> impl Iterator<Item = T> {
    let mut ranked: Vec<(usize, T)> = items.enumerate().collect();
    let rank = |(position, item): &(usize, T)| (Reverse(bytes_of(item)), *position);
    if ranked.len() > LISTED_TENSORS {
        ranked.select_nth_unstable_by_key(LISTED_TENSORS, rank);
        ranked.truncate(LISTED_TENSORS);
    }
    ranked.sort_by_key(rank);
    ranked.into_iter().map(|(_, item)| item)
}

fn live_tensor(lifetimes: &Lifetimes<'_>, buffer: &Buffer, trips: u64) -> LiveTensor {
    let name_at = |point: u32| lifetimes.points[point as usize].node().name.to_string();
    LiveTensor {
        name: lifetimes.name_of(buffer),
        bytes: buffer.bytes().saturating_mul(trips),
        copies: buffer.copies.saturating_mul(trips),
        kind: buffer.kind,
        producer: name_at(buffer.origin),
        last_reader: buffer.last_reader.map(name_at),
    }
}
