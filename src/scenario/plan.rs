//! What is run and how it is spread: the defaults of a plan, and the reasons why one cannot be built.

use super::{AttentionKernel, Extent, MasterWeights, Optimizer, Recompute, Settings};
use crate::cluster::{Cluster, Mesh};
use crate::error::{Result, bail, ensure};
use crate::graph::Labels;
use crate::import::Model;
use crate::runtime::{Executor, Order, Runtime};
use crate::units::show;

pub const MOST_STAGES: u64 = 1024;
pub const DEFAULT_PROMPT: u64 = 1024;
pub const DEFAULT_OUTPUT: u64 = 256;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Workload {
    Pass,
    Train,
    Generate,
}

pub fn divisors(number: u64) -> Vec<u64> {
    let small = (1..=number.isqrt().min(1 << 20)).filter(|&divisor| number.is_multiple_of(divisor));
    let mut all: Vec<u64> = small.flat_map(|divisor| [divisor, number / divisor]).collect();
    all.sort_unstable();
    all.dedup();
    all
}

pub fn listed(values: impl IntoIterator<Item = u64>) -> String {
    values
        .into_iter()
        .take(24)
        .map(|value| value.to_string())
        .collect::<Vec<_>>()
        .join(", ")
}

/// The sizes of tensor parallelism that a model's heads allow. Too few key/value heads are replicated.
pub fn tensor_sizes(labels: &Labels) -> Vec<u64> {
    divisors(labels.heads)
        .into_iter()
        .filter(|&size| labels.kv_heads.is_multiple_of(size) || size.is_multiple_of(labels.kv_heads))
        .collect()
}

/// A quantized checkpoint runs in its own types, unless the user names others.
pub fn with_config_types(mut settings: Settings, model: &Model) -> Settings {
    if let Some(architecture) = model
        .architecture
        .as_ref()
        .filter(|_| !settings.train || settings.lora.is_some())
    {
        let types = architecture.quantization;
        if settings.train {
            settings.weight_precision = settings.weight_precision.or(types.weights).or(types.products);
        } else {
            settings.precision = settings
                .precision
                .or(types.products.filter(|_| settings.weight_precision.is_none()));
            settings.weight_precision = settings.weight_precision.or(types.weights);
            settings.kv_precision = settings
                .kv_precision
                .or(types.cache.filter(|_| architecture.is_decoder()));
        }
    }
    settings
}

fn refuse_given(flags: &[(&str, bool)], reason: &str, help: &str) -> Result<()> {
    match flags.iter().find(|(_, is_given)| *is_given) {
        Some((flag, _)) => bail!("--{flag} {reason}", help("{help}")),
        None => Ok(()),
    }
}

/// Decides the workload and fills in its defaults. Returns it with any warnings.
pub fn resolve_workload(settings: &mut Settings, model: &Model) -> Result<(Workload, Vec<String>)> {
    *settings = with_config_types(std::mem::take(settings), model);
    let (architecture, mut warnings) = (model.architecture.as_ref(), Vec::new());
    let workload = match architecture {
        _ if settings.train => Workload::Train,
        Some(architecture) if architecture.is_decoder() => Workload::Generate,
        _ => Workload::Pass,
    };
    let s = &*settings;
    if workload != Workload::Generate {
        let flags = [
            ("prompt", s.prompt.is_some()),
            ("output", s.output.is_some()),
            ("kv-precision", s.kv_precision.is_some()),
        ];
        refuse_given(
            &flags,
            "is for generating with a decoder's config",
            "for a graph file or for training, give the length with --seq",
        )?;
    }
    if workload != Workload::Train {
        let above = |value: Option<u64>, usual| value.is_some_and(|value| value > usual);
        let flags = [
            ("optimizer", s.optimizer.is_some()),
            ("lora", s.lora.is_some()),
            ("master-weights", s.master_weights.is_some()),
            ("tokens", s.tokens.is_some()),
            ("recompute", s.recompute.is_some_and(|mode| mode != Recompute::None)),
            ("zero", above(s.zero, 0)),
            ("cp", above(s.cp, 1)),
            ("virtual-stages", above(s.virtual_stages, 1)),
            ("sequence-parallel", s.sequence_parallel),
        ];
        refuse_given(&flags, "is for training", "add --train, or drop the flag")?;
    }
    if workload != Workload::Pass || s.pp > Some(1) || s.global_batch.is_some() {
        let flags = [
            ("iterations", s.iterations.is_some()),
            ("inputs", s.inputs.is_some()),
            ("fail-at", s.fail_at.is_some()),
            ("tap", !s.taps.is_empty()),
        ];
        refuse_given(
            &flags,
            "is for one plain pass of a graph",
            "drop it, or drop the training, generation and pipeline flags",
        )?;
    }
    if architecture.is_some() {
        let flags = [
            ("fetch", !s.fetches.is_empty()),
            ("feed", !s.feeds.is_empty()),
            ("channels-last", s.channels_last),
        ];
        refuse_given(
            &flags,
            "does not apply to a config",
            "drop it, or export the model as a graph",
        )?;
        settings.attention.get_or_insert(AttentionKernel::Flash);
    }
    match workload {
        Workload::Generate => fill_generation(settings)?,
        Workload::Train => fill_training(settings, model, &mut warnings)?,
        Workload::Pass => {}
    }
    warnings.extend(position_warning(
        settings.prompt.map(|prompt| prompt + settings.output.unwrap_or(0)),
        model,
    ));
    Ok((workload, warnings))
}

pub fn position_warning(length: Option<u64>, model: &Model) -> Option<String> {
    let limit = model.architecture.as_ref()?.position_limit?;
    let [length, limit] = [length.filter(|&length| length > limit)?, limit].map(show::grouped);
    Some(format!(
        "{length} tokens are beyond the model's limit of {limit} positions"
    ))
}

fn fill_generation(settings: &mut Settings) -> Result<()> {
    let seq = settings.seq.take().and_then(Extent::exact);
    ensure!(
        seq.is_none() || settings.prompt.is_none(),
        "--seq and --prompt both give the prompt's length",
        help("drop one of them")
    );
    let flags = [
        ("dim", !settings.dims.is_empty()),
        ("shape", !settings.shapes.is_empty()),
        ("global-batch", settings.global_batch.is_some()),
    ];
    refuse_given(
        &flags,
        "does not apply to generation",
        "give --batch, --prompt and --output",
    )?;
    settings.prompt = settings.prompt.or(seq).or(Some(DEFAULT_PROMPT));
    settings.output.get_or_insert(DEFAULT_OUTPUT);
    settings.batch.get_or_insert(Extent::Exactly(1));
    Ok(())
}

fn fill_training(settings: &mut Settings, model: &Model, warnings: &mut Vec<String>) -> Result<()> {
    let is_config = model.architecture.is_some();
    ensure!(
        settings.weight_precision.is_none() || settings.lora.is_some(),
        "quantized weights cannot be trained",
        help("add --lora RANK to train adapters beside them, or drop --weight-precision")
    );
    ensure!(
        settings.precision.is_none_or(|dtype| dtype.is_float()),
        "training needs a floating-point --precision",
        help("choose bf16, fp16, fp8, tf32 or fp32")
    );
    let is_mixed = is_config || settings.precision.is_some();
    settings.master_weights.get_or_insert(if is_mixed {
        MasterWeights::Fp32
    } else {
        MasterWeights::None
    });
    settings.optimizer.get_or_insert(Optimizer::AdamW);
    settings.zero.get_or_insert(0);
    settings.virtual_stages.get_or_insert(1);
    if *settings.recompute.get_or_insert(Recompute::None) == Recompute::Selective
        && settings.attention != Some(AttentionKernel::Unfused)
    {
        warnings
            .push("selective recomputation drops the attention scores, which flash attention never stores".to_owned());
    }
    if settings.sequence_parallel && settings.tp <= Some(1) {
        let advice = "to split a long sequence over devices, use --cp";
        warnings.push(format!("--sequence-parallel does nothing without --tp; {advice}"));
    }
    if is_config && settings.dims.is_empty() && settings.shapes.is_empty() {
        settings.batch.get_or_insert(Extent::Exactly(1));
    }
    Ok(())
}

pub fn resolve_mesh(settings: &mut Settings, model: &Model, cluster: &Cluster) -> Result<Mesh> {
    let [tensor, pipeline, context, expert] =
        [&mut settings.tp, &mut settings.pp, &mut settings.cp, &mut settings.ep].map(|size| *size.get_or_insert(1));
    let devices = cluster.main().count;
    let others = cluster
        .members
        .iter()
        .filter(|member| member.device.kind != crate::DeviceKind::Cpu)
        .count();
    ensure!(
        others <= 1 || !(settings.train || tensor > 1 || pipeline > 1),
        "a parallel plan needs one kind of device, and the cluster has {others}",
        help("give one [[device]] with a `count`")
    );
    match &model.architecture {
        Some(architecture) => {
            let labels = &architecture.labels;
            ensure!(
                tensor == 1 || tensor_sizes(labels).contains(&tensor),
                "{} heads, with {} key/value heads, do not split over tp={tensor}",
                labels.heads,
                labels.kv_heads,
                help("--tp can be {}", listed(tensor_sizes(labels)))
            );
            ensure!(
                expert == 1 || labels.experts > 0,
                "the model has no experts to spread",
                help("drop --ep")
            );
        }
        None => {
            let flags = [
                ("tp", tensor > 1),
                ("cp", context > 1),
                ("ep", expert > 1),
                ("sequence-parallel", settings.sequence_parallel),
            ];
            refuse_given(
                &flags,
                "needs to know a model's heads and experts",
                "pass its config.json; a graph file takes --pp, --zero and data parallelism",
            )?;
        }
    }
    let needed = tensor.saturating_mul(pipeline).saturating_mul(context);
    ensure!(
        devices.is_multiple_of(needed),
        "tp x pp x cp is {needed}, which does not divide the cluster's {devices} devices",
        help(
            "their product can be {}; or use --cluster {needed}x{}",
            listed(divisors(devices)),
            cluster.main().device.name
        )
    );
    ensure!(
        pipeline.saturating_mul(settings.virtual_stages.unwrap_or(1)) <= MOST_STAGES,
        "a pipeline can have at most {MOST_STAGES} chunks",
        help("lower --pp or --virtual-stages")
    );
    ensure!(
        pipeline > 1 || settings.virtual_stages <= Some(1),
        "--virtual-stages needs a pipeline",
        help("add --pp 2 or more")
    );
    let mesh = Mesh {
        tensor,
        context,
        data: devices / needed,
        pipeline,
        expert,
        per_node: cluster.per_node(),
    };
    if let Some(architecture) = model.architecture.as_ref().filter(|_| expert > 1) {
        let tiles = |&size: &u64| {
            mesh.ranks_per_stage().is_multiple_of(size) && (size.is_multiple_of(tensor) || tensor.is_multiple_of(size))
        };
        let sizes: Vec<u64> = divisors(architecture.labels.experts)
            .into_iter()
            .filter(tiles)
            .collect();
        ensure!(
            sizes.contains(&expert),
            "{} experts do not spread over ep={expert} of a stage's {} devices",
            architecture.labels.experts,
            mesh.ranks_per_stage(),
            help("--ep can be {}", listed(sizes))
        );
    }
    check_context(settings.seq.and_then(Extent::exact), context)?;
    Ok(mesh)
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

pub fn check_runtime(settings: &Settings, workload: Workload, model: &Model, runtime: &Runtime) -> Result<()> {
    let name = settings.runtime.as_deref().unwrap_or_default();
    ensure!(
        !runtime.parity || (workload == Workload::Pass && model.architecture.is_none() && settings.pp == Some(1)),
        "the runtime `{name}` runs a graph file as it stands",
        help("choose another runtime for configs, training and pipelines")
    );
    let is_in_order = runtime.executor == Executor::Direct && (runtime.streams, runtime.workers) == (1, 1);
    ensure!(
        workload != Workload::Train || is_in_order,
        "training is simulated on one compute stream, with one worker",
        help("drop --streams and --workers, and choose a runtime such as eager or megatron")
    );
    ensure!(
        workload != Workload::Train || matches!(runtime.order, Order::Program | Order::FirstReady),
        "a training step runs in program order, not in the order `{}`",
        runtime.order,
        help("drop --order")
    );
    Ok(())
}

/// The passes that each replica makes in a step.
pub fn micro_batches(settings: &Settings, mesh: &Mesh, batch: Option<u64>) -> Result<u64> {
    let Some(global) = settings.global_batch else {
        return Ok(1);
    };
    let Some(batch) = batch.filter(|&batch| batch > 0) else {
        bail!(
            "--global-batch needs to know the batch of one pass",
            help("add --batch")
        )
    };
    let together = batch.saturating_mul(mesh.data);
    ensure!(
        global.is_multiple_of(together),
        "a global batch of {global} does not split into passes of {batch} on {} replicas",
        mesh.data,
        help(
            "--global-batch can be {}, and so on",
            listed((0..4).map(|more| together.saturating_mul((global / together).max(1) + more)))
        )
    );
    Ok(global / together)
}
