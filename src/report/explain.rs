//! Turns live ranges and timelines into the records of a report.

use std::cmp::Reverse;

use super::{ChainReport, DeviceReport, LiveTensor, MemoryKind, MemorySplit, MergeReport, NodeReport, TensorReport};
use crate::cluster::Device;
use crate::graph::Graph;
use crate::memory::{Buffer, Lifetimes, Merge, Step, Usage, overhead};
use crate::runtime::Runtime;
use crate::schedule::{Clocks, Timeline};

pub const LISTED_TENSORS: usize = 10;

/// The largest of some buffers, by name.
pub fn live_tensors<'a>(lifetimes: &Lifetimes<'_>, buffers: impl Iterator<Item = &'a Buffer>) -> Vec<LiveTensor> {
    let mut largest: Vec<(usize, &Buffer)> = buffers.enumerate().collect();
    let rank = |&(position, buffer): &(usize, &Buffer)| (Reverse(buffer.bytes()), position);
    if largest.len() > LISTED_TENSORS {
        largest.select_nth_unstable_by_key(LISTED_TENSORS, rank);
        largest.truncate(LISTED_TENSORS);
    }
    largest.sort_by_key(rank);
    largest
        .into_iter()
        .map(|(_, buffer)| LiveTensor::of(lifetimes, buffer))
        .collect()
}

impl LiveTensor {
    pub(crate) fn of(lifetimes: &Lifetimes<'_>, buffer: &Buffer) -> Self {
        let Step { graph, node, .. } = lifetimes.steps[buffer.origin as usize];
        let name = match (
            buffer.value,
            node.outputs.iter().position(|&output| Some(output) == buffer.value),
        ) {
            (_, Some(port)) => graph.output_name(node, port).into_owned(),
            (Some(value), None) if !graph[value].name.is_empty() => graph[value].name.to_string(),
            (Some(_), None) => format!("^{}", node.name),
            (None, None) => format!("{}@scratch", node.name),
        };
        let last_reader = buffer
            .last_reader
            .map(|step| lifetimes.steps[step as usize].node.name.to_string());
        Self {
            name,
            bytes: buffer.bytes(),
            copies: buffer.copies,
            kind: buffer.kind,
            producer: node.name.to_string(),
            last_reader,
        }
    }
}

/// The figures and the verdict for a device's working memory.
pub fn memory_report(device: &Device, runtime: &Runtime, usage: &Usage) -> DeviceReport {
    let required_bytes = usage.reserved.saturating_add(overhead(device, runtime));
    let bytes = |kind| usage.peak.bytes(kind);
    DeviceReport {
        name: device.name.clone(),
        count: 1,
        // Grappler also refuses a plan that fits exactly.
        fits: device
            .memory
            .is_none_or(|capacity| required_bytes < capacity || (required_bytes == capacity && !runtime.parity)),
        capacity_bytes: device.memory,
        peak_bytes: usage.peak.total().max(0) as u64,
        allocated_bytes: usage.allocated,
        reserved_bytes: usage.reserved,
        required_bytes,
        excess_bytes: device
            .memory
            .map_or(0, |capacity| required_bytes.saturating_sub(capacity)),
        memory: MemorySplit {
            weights_bytes: bytes(MemoryKind::Weights),
            gradients_bytes: bytes(MemoryKind::Gradients),
            optimizer_bytes: bytes(MemoryKind::Optimizer),
            activations_bytes: bytes(MemoryKind::Activations),
            kv_cache_bytes: bytes(MemoryKind::KvCache),
            other_bytes: bytes(MemoryKind::Other),
        },
        ..DeviceReport::default()
    }
}

impl NodeReport {
    /// Appends the nodes of a timeline that is entered at `entry` and run `runs` times.
    pub(crate) fn list(
        graph: &Graph,
        timeline: &Timeline,
        entry: Clocks,
        runs: u64,
        devices: &[String],
        list: &mut Vec<Self>,
    ) {
        for (slot, body) in timeline.levels(graph) {
            let node = &graph[slot.node];
            if let Some((repeat, body)) = node.repeat().zip(body) {
                let entry = Clocks {
                    host: entry.host + slot.launch.0,
                    device: entry.at(slot.start),
                };
                Self::list(
                    &repeat.body,
                    body,
                    entry,
                    runs.saturating_mul(repeat.count),
                    devices,
                    list,
                );
                continue;
            }
            let work = graph.work(node);
            list.push(Self {
                name: node.name.to_string(),
                op: node.op_name.to_string(),
                device: devices[usize::from(node.device)].clone(),
                stream: slot.lane.to_string(),
                phase: node.phase,
                runs,
                start_seconds: entry.at(slot.start).seconds(),
                seconds: slot.cost.total.seconds(),
                compute_seconds: slot.cost.compute.seconds(),
                memory_seconds: slot.cost.memory.seconds(),
                flops: work.flops,
                bytes: work.bytes,
                outputs: node
                    .outputs
                    .iter()
                    .map(|&output| TensorReport::of(&graph[output]))
                    .collect(),
                fused: node
                    .absorbed
                    .iter()
                    .flat_map(|absorbed| &absorbed.names)
                    .map(ToString::to_string)
                    .collect(),
            });
        }
    }
}

impl MergeReport {
    pub(crate) fn of(merge: &Merge<'_>) -> Self {
        let producer = merge.input_producer.map(|id| &merge.graph[id]);
        let name = producer.and_then(|node| {
            Some(
                merge
                    .graph
                    .output_name(node, node.outputs.iter().position(|&output| output == merge.input)?),
            )
        });
        Self {
            node: merge.node.name.to_string(),
            input: name.unwrap_or_default().into_owned(),
            refused: merge.refused.map(str::to_owned),
        }
    }
}

impl ChainReport {
    pub(crate) fn list(graph: &Graph, timeline: &Timeline) -> Vec<Self> {
        let reports = timeline.chains.iter().map(|chain| Self {
            nodes: chain.nodes.iter().map(|&id| graph[id].name.to_string()).collect(),
            submitted_seconds: chain.submitted.seconds(),
            pool_wait_seconds: (chain.taken - chain.submitted).seconds(),
            run_seconds: (chain.released - chain.taken).seconds(),
            to_scheduled_seconds: chain
                .is_asynchronous
                .then(|| (chain.released - chain.submitted).seconds()),
            to_succeeded_seconds: (chain.succeeded - chain.submitted).seconds(),
        });
        reports.collect()
    }
}
