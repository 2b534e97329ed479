//! The verdict on the machines that hold what is offloaded.

use super::memory::largest_tensors;
use crate::machine::ledger::Ledger;
use crate::memory::Area;
use crate::report::{DeviceReport, MemorySplit};
use crate::scenario::Job;

/// One for each stage, as if all the devices in a machine were of that stage.
pub fn verdicts(job: &Job, ledger: &Ledger<'_>, devices: &[DeviceReport]) -> Vec<DeviceReport> {
    let host = job.target.cluster.host();
    let capacity = host.cpu.memory;
    let of_stage = |(stage, device): (usize, &DeviceReport)| {
        let account = ledger.account(stage, Area::HOST);
        let peak = account
            .peak_position()
            .map(|position| account.snapshot(&position))
            .unwrap_or_default();
        let held = account.peak.saturating_mul(host.devices);
        let required_bytes = held.saturating_add(if host.is_unified { device.required_bytes } else { 0 });
        let mut peak_tensors = largest_tensors(ledger, &peak, Area::HOST);
        for tensor in &mut peak_tensors {
            tensor.bytes = tensor.bytes.saturating_mul(host.devices);
            tensor.copies = tensor.copies.saturating_mul(host.devices);
        }
        DeviceReport {
            name: "host".to_owned(),
            count: device.count.div_ceil(host.devices),
            stage: device.stage,
            fits: capacity.is_none_or(|capacity| required_bytes <= capacity),
            capacity_bytes: capacity,
            peak_bytes: held,
            allocated_bytes: held,
            reserved_bytes: held,
            required_bytes,
            excess_bytes: capacity.map_or(0, |capacity| required_bytes.saturating_sub(capacity)),
            memory: MemorySplit::of(peak.bytes.times(host.devices as i64)),
            peak_node: None,
            peak_tensors,
            areas: Vec::new(),
        }
    };
    devices.iter().enumerate().map(of_stage).collect()
}
