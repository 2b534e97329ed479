//! Which parallel plans can be built. Runs, searches and fixes all ask here.

use super::defaults::refuse_given;
use super::{Extent, Schedule, Settings, Training, Workload};
use crate::cluster::{Cluster, Device, DeviceKind, Mesh};
use crate::error::{Result, bail, ensure};
use crate::files::shell_line;
use crate::graph::{Group, Labels};
use crate::import::{Format, Model};
use crate::runtime::{Executor, Order, Runtime};
use crate::vela::Npu;

const MOST_CHUNKS: u64 = 1024;
/// In an error's help.
const MOST_LISTED: usize = 24;

pub fn divisors(number: u64) -> Vec<u64> {
    let small = (1..=number.isqrt().min(1 << 20)).filter(|&divisor| number.is_multiple_of(divisor));
    let mut all: Vec<u64> = small.flat_map(|divisor| [divisor, number / divisor]).collect();
    all.sort_unstable();
    all.dedup();
    all
}

pub fn listed(values: impl IntoIterator<Item = u64>) -> String {
    let texts: Vec<String> = values
        .into_iter()
        .take(MOST_LISTED)
        .map(|value| value.to_string())
        .collect();
    texts.join(", ")
}

/// Too few key/value heads are replicated.
fn splits_heads(labels: &Labels, tensor: u64) -> bool {
    labels.heads.is_multiple_of(tensor)
        && (labels.kv_heads.is_multiple_of(tensor) || tensor.is_multiple_of(labels.kv_heads))
}

/// The sizes of tensor parallelism that a model's heads allow.
pub fn tensor_sizes(labels: &Labels) -> Vec<u64> {
    divisors(labels.heads)
        .into_iter()
        .filter(|&size| splits_heads(labels, size))
        .collect()
}

/// Whether the experts can lie on runs of `expert` devices, in a stage of `stage_ranks` with this tensor parallelism.
pub fn spreads_experts(labels: &Labels, expert: u64, tensor: u64, stage_ranks: u64) -> bool {
    let nests = expert.is_multiple_of(tensor) || tensor.is_multiple_of(expert);
    expert == 1
        || (labels.experts > 0 && labels.experts.is_multiple_of(expert) && stage_ranks.is_multiple_of(expert) && nests)
}

/// The sizes of expert parallelism that go with the rest of a mesh.
pub fn expert_sizes(labels: &Labels, mesh: &Mesh) -> Vec<u64> {
    let spreads = |&size: &u64| spreads_experts(labels, size, mesh.tensor, mesh.ranks_per_stage());
    divisors(labels.experts.max(1)).into_iter().filter(spreads).collect()
}

/// An interleaved schedule takes its micro-batches in groups of one for each stage.
pub fn interleaves(micro_batches: u64, stages: u64) -> bool {
    stages > 1 && micro_batches.is_multiple_of(stages)
}

/// Lays the plan over the cluster, and fills in the sizes that are not given.
pub(super) fn mesh(settings: &mut Settings, model: &Model, cluster: &Cluster) -> Result<Mesh> {
    let mut mesh = Mesh {
        tensor: *settings.tp.get_or_insert(1),
        context: *settings.cp.get_or_insert(1),
        pipeline: *settings.pp.get_or_insert(1),
        expert: *settings.ep.get_or_insert(1),
        expert_split: settings.expert_tp,
        per_node: cluster.per_node(),
        ..Mesh::SINGLE
    };
    let kinds = cluster
        .members
        .iter()
        .filter(|member| member.device.kind != DeviceKind::Cpu)
        .count();
    ensure!(
        kinds <= 1 || !(settings.train || mesh.tensor > 1 || mesh.pipeline > 1),
        "a parallel plan needs one kind of device, and the cluster has {kinds}",
        help("give one [[device]] with a `count`")
    );
    check_model(settings, model, &mesh)?;
    let devices = cluster.main().count;
    let needed = mesh.tensor.saturating_mul(mesh.pipeline).saturating_mul(mesh.context);
    ensure!(
        devices.is_multiple_of(needed),
        "tp x pp x cp is {needed}, which does not divide the cluster's {devices} devices",
        help(
            "their product can be {}; or use --cluster {}",
            listed(divisors(devices)),
            shell_line(&[settings.cluster_of(needed)?])
        )
    );
    mesh.data = devices / needed;
    ensure!(
        mesh.pipeline.saturating_mul(settings.virtual_stages.unwrap_or(1)) <= MOST_CHUNKS,
        "a pipeline can have at most {MOST_CHUNKS} chunks",
        help("lower --pp or --virtual-stages")
    );
    ensure!(
        mesh.pipeline > 1 || settings.virtual_stages <= Some(1),
        "--virtual-stages needs a pipeline",
        help("add --pp 2 or more")
    );
    if let Some(labels) = model.architecture.as_ref().map(|architecture| &architecture.labels) {
        // A server fills its devices up with redundant experts.
        let is_padded = !settings.train && mesh.expert > mesh.tensor && mesh.expert < labels.experts;
        let held = Labels {
            experts: if is_padded { mesh.expert } else { labels.experts },
            ..*labels
        };
        ensure!(
            spreads_experts(&held, mesh.expert, mesh.tensor, mesh.ranks_per_stage()),
            "{} experts do not spread over ep={} of a stage's {} devices",
            labels.experts,
            mesh.expert,
            mesh.ranks_per_stage(),
            help("--ep can be {}", listed(expert_sizes(labels, &mesh)))
        );
        let fits = |&split: &u64| mesh.ranks_per_stage().is_multiple_of(split.saturating_mul(mesh.expert));
        let splits: Vec<u64> = divisors(mesh.tensor).into_iter().filter(fits).collect();
        ensure!(
            splits.contains(&mesh.expert_tensor()),
            "--expert-tp must divide tp={}, and with ep={} a stage's {} devices",
            mesh.tensor,
            mesh.expert,
            mesh.ranks_per_stage(),
            help("--expert-tp can be {}", listed(splits))
        );
    }
    let (replicas, _) = mesh.size_and_stride(Group::Data);
    if let Some(group) = settings
        .shard_group
        .filter(|&group| group < replicas && !replicas.is_multiple_of(group))
    {
        bail!(
            "{replicas} replicas do not split into groups of {group}",
            help("--shard-group can be {}", listed(divisors(replicas)))
        );
    }
    check_context(settings.seq.and_then(Extent::exact), mesh.context)?;
    Ok(mesh)
}

fn check_model(settings: &Settings, model: &Model, mesh: &Mesh) -> Result<()> {
    let Some(labels) = model.architecture.as_ref().map(|architecture| &architecture.labels) else {
        let flags = [
            ("tp", mesh.tensor > 1),
            ("cp", mesh.context > 1),
            ("ep", mesh.expert > 1),
            ("expert-tp", settings.expert_tp > Some(1)),
            ("sequence-parallel", settings.sequence_parallel),
        ];
        let help = "pass its config.json; a graph file takes --pp, --zero and data parallelism";
        return refuse_given(&flags, "needs to know a model's heads and experts", help);
    };
    ensure!(
        splits_heads(labels, mesh.tensor),
        "{} heads, with {} key/value heads, do not split over tp={}",
        labels.heads,
        labels.kv_heads,
        mesh.tensor,
        help("--tp can be {}", listed(tensor_sizes(labels)))
    );
    ensure!(
        mesh.expert == 1 || labels.experts > 0,
        "the model has no experts to spread",
        help("drop --ep")
    );
    ensure!(
        settings.expert_tp <= Some(1) || labels.experts > 0,
        "the model has no experts to split",
        help("drop --expert-tp")
    );
    Ok(())
}

pub fn check_context(length: Option<u64>, context: u64) -> Result<()> {
    if let Some(length) = length.filter(|length| !length.is_multiple_of(context)) {
        bail!(
            "{length} tokens do not split over cp={context}",
            help("--cp can be {}", listed(divisors(length)))
        );
    }
    Ok(())
}

pub(super) fn check_runtime(settings: &Settings, workload: &Workload, model: &Model, runtime: &Runtime) -> Result<()> {
    let is_plain = matches!(workload, Workload::Forward(_)) && model.architecture.is_none() && settings.pp == Some(1);
    ensure!(
        is_plain || !runtime.parity,
        "the runtime `{}` runs a graph file as it stands",
        settings.runtime.as_deref().unwrap_or_default(),
        help("choose another runtime for configs, training and pipelines")
    );
    if settings.train {
        ensure!(
            runtime.executor == Executor::Direct && runtime.streams == 1 && runtime.workers == 1,
            "training is simulated on one compute stream, with one worker",
            help("drop --streams and --workers, and choose a runtime such as eager or megatron")
        );
        ensure!(
            matches!(runtime.order, Order::Program | Order::FirstReady),
            "a training step runs in program order, not in the order `{}`",
            runtime.order,
            help("drop --order")
        );
    }
    Ok(())
}

/// Vela and an Ethos-U belong together. Returns a warning for an Ethos-U without it.
pub(super) fn check_npu(
    settings: &Settings,
    model: &Model,
    device: &Device,
    runtime: &Runtime,
) -> Result<Option<String>> {
    let (is_npu, name) = (Npu::of(device).is_some(), device.name());
    if runtime.vela.is_none() {
        let fix = if model.format == Format::TfLite {
            "use --runtime vela"
        } else {
            "quantize the model and convert it to that"
        };
        return Ok(is_npu.then(|| {
            format!("{name} runs only what Vela makes of a quantized .tflite file, so its real memory and time differ from these; {fix}")
        }));
    }
    ensure!(
        is_npu,
        "Vela compiles only for an Ethos-U, and not for {name}",
        help("use --cluster ethos-u55-128 or another Ethos-U, or --runtime tflite-micro")
    );
    ensure!(
        model.format == Format::TfLite && !settings.train,
        "Vela compiles only the forward pass of a .tflite file",
        help("quantize the model and convert it to that, or choose another runtime")
    );
    Ok(None)
}

/// Turns `--accumulate` into a global batch, once the batch is a number. Returns a warning if another is given.
pub(super) fn accumulate(settings: &mut Settings, mesh: &Mesh) -> Option<String> {
    let passes = settings.accumulate?;
    let Some(batch) = settings.batch.and_then(Extent::exact) else {
        return Some("--accumulate has no effect without --batch".to_owned());
    };
    let samples = batch.saturating_mul(passes).saturating_mul(mesh.data);
    (*settings.global_batch.get_or_insert(samples) != samples)
        .then(|| "--accumulate has no effect beside --global-batch".to_owned())
}

/// The passes that each replica makes in a step, where one pass takes `batch` samples.
pub fn micro_batches(global_batch: Option<u64>, batch: Option<u64>, mesh: &Mesh) -> Result<u64> {
    let Some(global) = global_batch else { return Ok(1) };
    let Some(batch) = batch.filter(|&batch| batch > 0) else {
        bail!(
            "--global-batch needs to know the batch of one pass",
            help("add --batch")
        )
    };
    let together = batch.saturating_mul(mesh.data);
    let nearby = (0..4).map(|more| together.saturating_mul((global / together).max(1) + more));
    ensure!(
        global.is_multiple_of(together),
        "a global batch of {global} does not split into passes of {batch} on {} replicas",
        mesh.data,
        help("--global-batch can be {}, and so on", listed(nearby))
    );
    Ok(global / together)
}

pub fn check_schedule(training: &Training, micro_batches: u64, stages: u64) -> Result<()> {
    ensure!(
        training.schedule != Schedule::DualPipe || (micro_batches >= 2 * stages && micro_batches.is_multiple_of(2)),
        "DualPipe needs an even number of micro-batches on each replica, and at least {}, not {micro_batches}",
        2 * stages,
        help("raise --global-batch, or lower --batch or --pp")
    );
    ensure!(
        training.virtual_stages == 1 || interleaves(micro_batches, stages),
        "an interleaved schedule needs a multiple of {stages} micro-batches on each replica, not {micro_batches}",
        help(
            "change --global-batch or --batch, or drop --virtual-stages; with these, --pp can be {}",
            listed(divisors(micro_batches))
        )
    );
    Ok(())
}
