//! The verdict on the machines that hold what is offloaded.

use std::cmp::Reverse;

use super::memory::largest_tensors;
use crate::machine::ledger::Ledger;
use crate::memory::{Area, ByKind};
use crate::report::{DeviceReport, LISTED_TENSORS, LiveTensor, MemorySplit};
use crate::scenario::Job;

/// One for each distinct machine. Where it holds several stages, their peaks are taken to come together.
pub fn verdicts(job: &Job, ledger: &Ledger<'_>, devices: &[DeviceReport]) -> Vec<DeviceReport> {
    let host = job.target.cluster.host();
    let capacity = host.cpu.memory;
    let stage_ranks = job.target.mesh.ranks_per_stage();
    let ranks = stage_ranks.min(host.devices);
    let stages: Vec<usize> = (0..ledger.program.stages.len()).collect();
    let of_stages = |stages: &[usize]| {
        let (mut held, mut shared, mut kinds, mut peak_tensors) = (0u64, 0u64, Vec::new(), Vec::new());
        for &stage in stages {
            let account = ledger.account(stage, Area::HOST);
            let peak = account
                .peak_position()
                .map(|position| account.snapshot(&position))
                .unwrap_or_default();
            held = held.saturating_add(account.peak.saturating_mul(ranks));
            shared = shared.saturating_add(if host.is_unified {
                devices[stage].required_bytes
            } else {
                0
            });
            kinds.push(peak.bytes.times(ranks as i64));
            peak_tensors.extend(
                largest_tensors(ledger, &peak, Area::HOST)
                    .into_iter()
                    .map(|tensor| LiveTensor {
                        bytes: tensor.bytes.saturating_mul(ranks),
                        copies: tensor.copies.saturating_mul(ranks),
                        ..tensor
                    }),
            );
        }
        peak_tensors.sort_by_key(|tensor| Reverse(tensor.bytes));
        peak_tensors.truncate(LISTED_TENSORS);
        let required_bytes = held.saturating_add(shared);
        DeviceReport {
            name: "host".to_owned(),
            count: stage_ranks.div_ceil(host.devices),
            stage: devices[stages[0]].stage,
            fits: capacity.is_none_or(|capacity| required_bytes <= capacity),
            capacity_bytes: capacity,
            peak_bytes: held,
            allocated_bytes: held,
            reserved_bytes: held,
            required_bytes,
            engine_bytes: 0,
            required_low_bytes: required_bytes,
            required_high_bytes: required_bytes,
            excess_bytes: capacity.map_or(0, |capacity| required_bytes.saturating_sub(capacity)),
            memory: MemorySplit::of(kinds.into_iter().sum::<ByKind>()),
            peak_node: None,
            peak_tensors,
            areas: Vec::new(),
        }
    };
    stages
        .chunks(host.devices.div_ceil(ranks) as usize)
        .map(of_stages)
        .collect()
}
