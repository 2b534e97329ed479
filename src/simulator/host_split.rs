//! The verdict on a model that is split between a GPU and its host.

use super::{Simulation, Simulator};
use crate::compile::HostShare;
use crate::error::Result;
use crate::report::{Bound, DeviceReport, MemorySplit, Report};
use crate::scenario::{Extent, Job, Scenario};

pub(super) fn add_host(job: &Job, share: HostShare, report: &mut Report) {
    let bytes = share.weight_bytes.saturating_add(share.cache_bytes);
    if bytes == 0 {
        return;
    }
    let (host, mesh) = (job.target.cluster.host(), &job.target.mesh);
    let copies = (host.devices / mesh.pipeline).max(1);
    let required_bytes = bytes.saturating_mul(copies);
    let excess_bytes = host
        .cpu
        .memory
        .map_or(0, |capacity| required_bytes.saturating_sub(capacity));
    report.fits &= excess_bytes == 0;
    if report.time.host_seconds > report.time.compute_seconds {
        // The host's time goes on reading its weights, and not on launches.
        report.bound = Bound::Memory;
    }
    report.hosts.push(DeviceReport {
        name: "host".to_owned(),
        count: mesh.ranks().div_ceil(host.devices),
        stage: None,
        fits: excess_bytes == 0,
        capacity_bytes: host.cpu.memory,
        peak_bytes: required_bytes,
        allocated_bytes: required_bytes,
        reserved_bytes: required_bytes,
        required_bytes,
        engine_bytes: 0,
        required_low_bytes: required_bytes,
        required_high_bytes: required_bytes,
        excess_bytes,
        memory: MemorySplit {
            weights_bytes: share.weight_bytes.saturating_mul(copies),
            kv_cache_bytes: share.cache_bytes.saturating_mul(copies),
            ..MemorySplit::default()
        },
        peak_node: None,
        peak_tensors: Vec::new(),
        areas: Vec::new(),
    });
}

impl Simulator {
    /// The run with the most layers that the devices hold, or with none if they hold none.
    pub(super) fn most_gpu_layers(&self, scenario: &Scenario) -> Result<Simulation> {
        let with = |layers: u64| {
            let mut scenario = scenario.clone();
            scenario.settings.gpu_layers = Some(Extent::Exactly(layers));
            self.evaluate(&scenario)
        };
        let job = self.job(scenario)?;
        let all = job
            .model()
            .architecture
            .as_ref()
            .map_or(0, |architecture| architecture.layer_count() + 1);
        let (mut fitting, mut too_many) = (if job.target.cluster.host().is_unified { all } else { 0 }, all + 1);
        while fitting + 1 < too_many {
            let layers = fitting.midpoint(too_many);
            if with(layers)?.report.devices.iter().all(|device| device.fits) {
                fitting = layers
            } else {
                too_many = layers
            }
        }
        with(fitting)
    }
}
