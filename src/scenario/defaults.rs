//! Which workload a scenario is, which flags apply to it, and the default of each that is not given.

use super::job::{Fault, Generation, Iterations, Workload};
use super::{AttentionKernel, Extent, Method, Recompute, Settings, Sources, Training};
use crate::cluster::{Device, Mesh};
use crate::error::{Result, bail, ensure};
use crate::graph::DType;
use crate::import::{Format, Model};
use crate::runtime::Runtime;
use crate::schedule::FailWhen;
use crate::units::show;
use crate::vela::Npu;

pub const DEFAULT_PROMPT: u64 = 1024;
pub const DEFAULT_OUTPUT: u64 = 256;
/// It is the same for every parallel plan, so that plans can be compared.
const TRAINING_RUNTIME: &str = "eager";

pub fn runtime(settings: &Settings, model: &Model, workload: &Workload, device: &Device) -> &'static str {
    match (workload, model.format) {
        (Workload::Generate(_), _) => generating_runtime(settings, model, device),
        (Workload::Train(_), _) => TRAINING_RUNTIME,
        (_, Format::PyTorch | Format::Transformer | Format::Gguf) => "eager",
        (_, Format::TfLite) if Npu::of(device).is_some() => "vela",
        (_, Format::TfLite) => "tflite-micro",
        (_, Format::TensorFlow | Format::Onnx) => "graph",
    }
}

pub fn generating_runtime(settings: &Settings, model: &Model, device: &Device) -> &'static str {
    let has_ggml_types = model.format == Format::Gguf || settings.weight_precision.is_some_and(DType::is_ggml);
    if has_ggml_types || device.entry.is_apple() {
        "llama-cpp"
    } else {
        "vllm"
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
    let types = &architecture.quantization;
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

/// Adapts the types to what will run them. `given` is what the user asked for.
pub(super) fn adapt_types(settings: &mut Settings, given: &Settings, device: &Device, runtime: &Runtime) {
    // An engine runs a checkpoint on an older device by widening its weights.
    let lacks =
        |products: &DType| products.is_narrow() && device.nearest_type(products.unscaled()) != products.unscaled();
    if let Some(products) = settings
        .precision
        .filter(|products| given.precision.is_none() && lacks(products))
    {
        settings.precision = None;
        settings.weight_precision.get_or_insert(products);
    }
    if runtime.ggml && settings.weight_precision == Some(DType::Mxfp4) {
        settings.weight_precision = Some(DType::Mxfp4Moe);
    }
}

/// Engines load a float32 checkpoint in 16 bits, unless they are told otherwise.
pub(super) fn narrow_fp32(settings: &mut Settings, model: &Model, device: &Device, runtime: &Runtime) {
    let is_wide = model
        .architecture
        .as_ref()
        .is_some_and(|architecture| architecture.dtype == DType::Fp32);
    if is_wide && runtime.narrows_fp32 && !settings.train {
        settings.precision.get_or_insert(if device.entry.is_before_ampere() {
            DType::Fp16
        } else {
            DType::Bf16
        });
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
pub(super) fn workload(
    sources: &Sources,
    settings: &mut Settings,
    model: &Model,
    warnings: &mut Vec<String>,
) -> Result<Workload> {
    fill_types(settings, model);
    let architecture = model.architecture.as_ref();
    let generates = !settings.train && architecture.is_some_and(|architecture| architecture.is_decoder());
    refuse_foreign_flags(settings, model, generates)?;
    let media_tokens = architecture.map_or(Ok(0), |architecture| architecture.media_tokens(settings.media()))?;
    if architecture.is_some() {
        settings.attention.get_or_insert(AttentionKernel::Flash);
    }
    Ok(if settings.train {
        let profile = sources.profile(settings.runtime.as_deref().unwrap_or(TRAINING_RUNTIME))?;
        Workload::Train(Training::of(settings, model, &profile, warnings)?)
    } else if generates {
        let mut generation = generation(settings)?;
        generation.prompt = generation.prompt.saturating_add(media_tokens);
        warnings.extend(position_warning(generation.prompt + generation.output, model));
        Workload::Generate(generation)
    } else {
        Workload::Forward(iterations(settings))
    })
}

fn refuse_foreign_flags(given: &Settings, model: &Model, generates: bool) -> Result<()> {
    if !generates {
        let flags = [
            ("prompt", given.prompt.is_some() && given.method != Some(Method::Grpo)),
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
            ("accumulate", given.accumulate.is_some()),
            ("tokens", given.tokens.is_some()),
            ("samples", given.samples.is_some()),
            ("epochs", given.epochs.is_some()),
            ("mtbf", given.mtbf.is_some()),
            ("storage", given.storage.is_some()),
            ("method", given.method.is_some()),
            ("rollouts", given.rollouts.is_some()),
            ("offload", given.offload.is_some()),
            ("overlap", given.overlap.is_some()),
            ("schedule", given.schedule.is_some()),
            ("shard-group", given.shard_group.is_some()),
            ("recompute-layers", given.recompute_layers.is_some()),
            ("gradient-precision", given.gradient_precision.is_some()),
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
    if model.architecture.is_none() {
        let flags = [
            ("family", !given.families.is_empty()),
            ("images", given.images.is_some()),
            ("image-size", given.image_size.is_some()),
            ("audio", given.audio.is_some()),
        ];
        refuse_given(
            &flags,
            "is for a config",
            "for a graph file, size the inputs with --shape",
        )?;
    } else {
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

/// For when the runtime and the replicas are settled.
pub(super) fn training_warnings(settings: &Settings, runtime: &Runtime, mesh: &Mesh) -> Vec<String> {
    let mut warnings = Vec::new();
    if settings.train && (runtime.is_paged() || runtime.ggml || runtime.persistent_arena) {
        let name = settings.runtime.as_deref().unwrap_or_default();
        warnings.push(format!(
            "{name} is for inference, and does not train; `dryfit runtimes` lists stacks that do"
        ));
    }
    // Offloading goes through ZeRO even on one device.
    let offloads = settings.offload.is_some_and(|kinds| !kinds.is_empty());
    if settings.zero > Some(0) && mesh.data * mesh.context == 1 && !offloads {
        warnings.push("--zero shards nothing, as there is only one data-parallel replica".to_owned());
    }
    warnings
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
