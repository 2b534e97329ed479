//! Which workload a scenario is, which flags apply to it, and the default of each that is not given.

use super::job::{Fault, Generation, Iterations, Training, Workload, Zero};
use super::{AttentionKernel, Extent, MasterWeights, Optimizer, Recompute, Scenario, Settings};
use crate::cluster::{Device, Mesh};
use crate::error::{Result, bail, ensure};
use crate::import::{Format, Model};
use crate::schedule::FailWhen;
use crate::units::show;
use crate::vela::Npu;

pub const DEFAULT_PROMPT: u64 = 1024;
pub const DEFAULT_OUTPUT: u64 = 256;
const PARALLEL_RUNTIME: &str = "megatron";

pub fn runtime(model: &Model, workload: &Workload, mesh: &Mesh, device: &Device) -> &'static str {
    match (workload, model.format) {
        (Workload::Generate(_), _) => "vllm",
        (Workload::Train(_), Format::Transformer) if mesh.tensor * mesh.pipeline > 1 => PARALLEL_RUNTIME,
        (Workload::Train(_), _) | (_, Format::PyTorch | Format::Transformer) => "eager",
        (_, Format::TfLite) if Npu::of(device).is_some() => "vela",
        (_, Format::TfLite) => "tflite-micro",
        (_, Format::TensorFlow | Format::Onnx) => "graph",
    }
}

/// The default runtime follows the parallel plan, so plans that are to be compared need a fixed one.
pub fn fix_runtime(scenario: &mut Scenario, model: &Model) {
    if scenario.settings.train && model.architecture.is_some() {
        scenario
            .settings
            .runtime
            .get_or_insert_with(|| PARALLEL_RUNTIME.to_owned());
    }
}

/// A quantized checkpoint runs in its own types, unless the user names others.
pub fn fill_types(settings: &mut Settings, model: &Model) {
    let Some(architecture) = model
        .architecture
        .as_ref()
        .filter(|_| !settings.train || settings.lora.is_some())
    else {
        return;
    };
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

/// Refuses the first of some flags that is given.
pub(super) fn refuse_given(flags: &[(&str, bool)], reason: &str, help: &str) -> Result<()> {
    match flags.iter().find(|(_, is_given)| *is_given) {
        Some((flag, _)) => bail!("--{flag} {reason}", help("{help}")),
        None => Ok(()),
    }
}

/// Decides the workload, and fills in its defaults.
pub(super) fn workload(settings: &mut Settings, model: &Model, warnings: &mut Vec<String>) -> Result<Workload> {
    fill_types(settings, model);
    let architecture = model.architecture.as_ref();
    let generates = !settings.train && architecture.is_some_and(|architecture| architecture.is_decoder());
    refuse_foreign_flags(settings, model, generates)?;
    if architecture.is_some() {
        settings.attention.get_or_insert(AttentionKernel::Flash);
    }
    Ok(if settings.train {
        Workload::Train(training(settings, model, warnings)?)
    } else if generates {
        let generation = generation(settings)?;
        warnings.extend(position_warning(generation.prompt + generation.output, model));
        Workload::Generate(generation)
    } else {
        Workload::Forward(iterations(settings))
    })
}

fn refuse_foreign_flags(given: &Settings, model: &Model, generates: bool) -> Result<()> {
    if !generates {
        let flags = [
            ("prompt", given.prompt.is_some()),
            ("output", given.output.is_some()),
            ("kv-precision", given.kv_precision.is_some()),
        ];
        let help = "for a graph file or for training, give the length with --seq";
        refuse_given(&flags, "is for generating with a decoder's config", help)?;
    }
    if !given.train {
        let flags = [
            ("optimizer", given.optimizer.is_some()),
            ("lora", given.lora.is_some()),
            ("master-weights", given.master_weights.is_some()),
            ("tokens", given.tokens.is_some()),
            ("recompute", given.recompute.is_some_and(|mode| mode != Recompute::None)),
            ("zero", given.zero > Some(0)),
            ("cp", given.cp > Some(1)),
            ("virtual-stages", given.virtual_stages > Some(1)),
            ("sequence-parallel", given.sequence_parallel),
        ];
        refuse_given(&flags, "is for training", "add --train, or drop the flag")?;
    }
    if given.train || generates || given.pp > Some(1) || given.global_batch.is_some() {
        let flags = [
            ("iterations", given.iterations.is_some()),
            ("inputs", given.inputs.is_some()),
            ("fail-at", given.fail_at.is_some()),
            ("tap", !given.taps.is_empty()),
        ];
        let help = "drop it, or drop the training, generation and pipeline flags";
        refuse_given(&flags, "is for one plain pass of a graph", help)?;
    }
    if model.architecture.is_some() {
        let flags = [
            ("fetch", !given.fetches.is_empty()),
            ("feed", !given.feeds.is_empty()),
            ("channels-last", given.channels_last),
        ];
        refuse_given(
            &flags,
            "does not apply to a config",
            "drop it, or export the model as a graph",
        )?;
    }
    Ok(())
}

pub fn position_warning(length: u64, model: &Model) -> Option<String> {
    let limit = model
        .architecture
        .as_ref()?
        .position_limit
        .filter(|&limit| length > limit)?;
    Some(format!(
        "{} tokens are beyond the model's limit of {} positions",
        show::grouped(length),
        show::grouped(limit)
    ))
}

/// For when the attention kernel is settled.
pub(super) fn recompute_warning(settings: &Settings) -> Option<String> {
    let is_idle =
        settings.recompute == Some(Recompute::Selective) && settings.attention != Some(AttentionKernel::Unfused);
    is_idle.then(|| "selective recomputation drops the attention scores, which flash attention never stores".to_owned())
}

fn iterations(settings: &Settings) -> Iterations {
    Iterations {
        count: settings.iterations,
        inputs: settings.inputs.clone(),
        fault: settings.fail_at.clone().map(|node| Fault {
            node,
            iteration: settings.fail_iteration,
            when: settings.fail_when.unwrap_or(FailWhen::Launch),
        }),
    }
}

fn generation(settings: &mut Settings) -> Result<Generation> {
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
    Ok(Generation {
        batch: settings.batch.get_or_insert(Extent::Exactly(1)).exact().unwrap_or(1),
        prompt: *settings.prompt.get_or_insert(seq.unwrap_or(DEFAULT_PROMPT)),
        output: *settings.output.get_or_insert(DEFAULT_OUTPUT),
    })
}

fn training(settings: &mut Settings, model: &Model, warnings: &mut Vec<String>) -> Result<Training> {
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
    let usual_master = if is_config || settings.precision.is_some() {
        MasterWeights::Fp32
    } else {
        MasterWeights::None
    };
    let training = Training {
        optimizer: *settings.optimizer.get_or_insert(Optimizer::AdamW),
        has_master_weights: *settings.master_weights.get_or_insert(usual_master) == MasterWeights::Fp32,
        recompute: *settings.recompute.get_or_insert(Recompute::None),
        sharding: Zero::STAGES[*settings.zero.get_or_insert(0) as usize],
        virtual_stages: *settings.virtual_stages.get_or_insert(1),
        token_budget: settings.tokens,
    };
    if settings.sequence_parallel && settings.tp <= Some(1) {
        let advice = "to split a long sequence over devices, use --cp";
        warnings.push(format!("--sequence-parallel does nothing without --tp; {advice}"));
    }
    if is_config && settings.dims.is_empty() && settings.shapes.is_empty() {
        settings.batch.get_or_insert(Extent::Exactly(1));
    }
    Ok(training)
}
