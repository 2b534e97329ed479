//! A job as the evidence sees it: its workload, stack, device and the mechanisms that it uses.

use super::Tally;
use crate::evidence::{Feature, Setup, Workload};
use crate::scenario::{Job, Method, Zero};

pub fn setup_of(job: &Job, tally: &Tally) -> Setup {
    let (mesh, settings, training) = (&job.target.mesh, &job.resolved, job.training());
    let architecture = job.model().architecture.as_ref();
    let offloads = training.is_some_and(|own| !own.offload.is_empty());
    let features = [
        (Feature::GraphFile, architecture.is_none()),
        (Feature::Experts, architecture.is_some_and(|own| own.labels.experts > 0)),
        (Feature::Recurrence, tally.has_recurrence),
        (Feature::Media, settings.media() != Default::default()),
        (Feature::TensorParallelism, mesh.tensor > 1),
        (Feature::Pipeline, mesh.pipeline > 1),
        (Feature::ContextParallelism, mesh.context > 1),
        (Feature::ExpertParallelism, mesh.expert > 1),
        (Feature::SeveralNodes, tally.crosses_nodes),
        (
            Feature::ShardedWeights,
            training.is_some_and(|own| own.sharding == Zero::Weights),
        ),
        (Feature::Adapters, job.variant.lora_rank.is_some()),
        (Feature::QuantizedWeights, tally.widens_weights),
        (
            Feature::NarrowProducts,
            tally.product_types.iter().any(|&(_, dtype)| dtype.is_narrow()),
        ),
        (
            Feature::Offload,
            offloads || settings.gpu_layers.is_some() || settings.cpu_experts.is_some(),
        ),
        (
            Feature::Preferences,
            training.is_some_and(|own| own.method != Method::Sft),
        ),
    ];
    let workload = match (training, job.generation()) {
        (Some(_), _) => Workload::Training,
        (_, Some(_)) => Workload::Generation,
        _ => Workload::Forward,
    };
    let stack = job.target.runtime.stack.as_ref().or(settings.runtime.as_ref());
    Setup {
        workload,
        stack: stack.cloned().unwrap_or_default(),
        device: match job.device() {
            device if device.is_edited() => format!("{} as edited", device.name),
            device => device.name.clone(),
        },
        features: features
            .into_iter()
            .filter(|&(_, is_used)| is_used)
            .map(|(feature, _)| feature)
            .collect(),
        // Replicas that do not train never wait for each other.
        devices: mesh.ranks() / if training.is_some() { 1 } else { mesh.data },
    }
}
