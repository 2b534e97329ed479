//! torchtitan: the options of 0.3, the TOML files of 0.2, and the built-in recipes of 0.3 and 0.4.

use super::Tool;
use super::hugging_face::offload;
use crate::error::{Result, error};
use crate::graph::DType;
use crate::import::transformer::presets;
use crate::recipes::draft::{Draft, Plan};
use crate::recipes::keys::{Keys, look_up, redacted};
use crate::recipes::reading::Reading;
use crate::runtime::LossKind;
use crate::scenario::{Extent, List, MasterWeights, Offload, Overlap, Recompute, Schedule};

pub const TOOL: Tool = Tool {
    name: "torchtitan",
    runtimes: &["torchtitan"],
    programs: "torchtitan.train|torchtitan/train.py|run_train.sh",
    file_option: "job.config_file",
    telling: "model.flavor|training.seq_len|training.local_batch_size|parallelism.*_degree",
    harmless: "job|checkpoint*|validat*|comm|comm_backend|profil*|dataloader|training.dataset*|training.max_norm|\
        training.gc_*|optimizer.beta*|optimizer.eps|optimizer.lr|*hf_assets_path|*print_*|resume_step|compile.backend|\
        compile.components|*disable_cuda_graphs|*precompute_float8*|*filter_fqns|*_load_balancer",
    read,
    write,
    ..Tool::PLAIN
};

/// What one of its own recipe functions sets.
struct BuiltIn {
    function: &'static str,
    model: &'static str,
    /// The batch, the length, and tensor and expert parallelism.
    sizes: [u64; 4],
    recompute: Recompute,
}

const fn built_in(function: &'static str, model: &'static str, sizes: [u64; 4], recompute: Recompute) -> BuiltIn {
    BuiltIn {
        function,
        model,
        sizes,
        recompute,
    }
}

/// As in 0.3. Those of 0.4 take the model's whole context as their length.
const BUILT_IN: &[BuiltIn] = &[
    built_in("llama3_8b", "llama-3.1-8b", [1, 8192, 1, 1], Recompute::Ops),
    built_in("llama3_70b", "llama-3.1-70b", [8, 8192, 8, 1], Recompute::Full),
    built_in("llama3_405b", "llama-3.1-405b", [2, 8192, 8, 1], Recompute::Full),
    built_in("qwen3_0_6b", "qwen3-0.6b", [4, 4096, 1, 1], Recompute::Ops),
    built_in("qwen3_1_7b", "qwen3-1.7b", [4, 4096, 1, 1], Recompute::Ops),
    built_in("qwen3_14b", "qwen3-14b", [4, 4096, 1, 1], Recompute::Full),
    built_in("qwen3_30b_a3b", "qwen3-30b-a3b", [2, 4096, 1, 1], Recompute::Full),
    built_in("qwen3_32b", "qwen3-32b", [2, 4096, 1, 1], Recompute::Full),
    built_in("deepseek_v3_671b", "deepseek-v3", [4, 4096, 1, 2], Recompute::Ops),
    built_in("gpt_oss_20b", "gpt-oss-20b", [1, 8192, 1, 1], Recompute::Full),
    built_in("gpt_oss_120b", "gpt-oss-120b", [1, 8192, 1, 1], Recompute::Full),
];
/// It alone converts its linear layers to fp8, and compiles.
const NARROW_FUNCTION: &str = "llama3_405b";
const MODULES: [&str; 4] = ["llama3", "qwen3", "deepseek_v3", "gpt_oss"];
/// The flavors of 0.2 that have no recipe function.
const OTHER_FLAVORS: &[(&str, &str)] = &[
    ("qwen3_8b", "qwen3-8b"),
    ("qwen3_235b_a22b", "qwen3-235b-a22b"),
    ("llama4_17bx16e*", "llama-4-scout"),
    ("llama4_17bx128e*", "llama-4-maverick"),
];
const SCHEDULES: &[(&str, Schedule)] = &[
    ("1f1b", Schedule::OneForwardOneBackward),
    ("interleaved1f1b", Schedule::Interleaved),
    ("zbvzerobubble|interleavedzerobubble", Schedule::ZeroBubble),
    ("dualpipev", Schedule::DualPipe),
];

fn read(reading: &mut Reading<'_>, keys: &Keys) -> Result<()> {
    let (module, function) = (keys.text("module"), keys.text("config"));
    let own = BUILT_IN.iter().find(|own| Some(own.function) == function.as_deref());
    if let Some(function) = function.as_ref().filter(|_| own.is_none()) {
        let message =
            format!("`{function:.60}` is Python, which is never run; what it sets is left at torchtitan's defaults");
        reading.guess("config", message);
    }
    let name = keys.text("model.name").unwrap_or_else(|| "llama3".to_owned());
    let flavor = keys
        .text("model.flavor")
        .map(|flavor| format!("{name}_{flavor}").to_lowercase().replace(['-', '.'], "_"));
    let of_flavor = flavor.and_then(|flavor| {
        let found = BUILT_IN.iter().find(|own| flavor.starts_with(own.function));
        found.map(|own| own.model).or(look_up(OTHER_FLAVORS, &flavor))
    });
    reading.stated.model = own.map(|own| own.model).or(of_flavor).map(str::to_owned);
    if let Some(entry) = keys
        .get("model.flavor")
        .filter(|_| reading.stated.model.is_none() && !reading.has_own_model())
    {
        let help = "name the model before --from: its config.json, or one from `dryfit models`";
        return Err(error!(
            "dryfit does not know the sizes of this flavor of `{:.40}`",
            redacted(&name),
            help("{help}")
        )
        .at(entry.place()));
    }
    let architecture = reading.architecture()?;
    let [batch, mut seq, tp, ep] = own.map_or([8, 2048, 1, 1], |own| own.sizes);
    if own.is_some() && module.is_some_and(|module| module.starts_with("torchtitan_recipes")) {
        seq = architecture.position_limit.unwrap_or(seq);
    }
    let is_narrow = function.as_deref() == Some(NARROW_FUNCTION);
    reading.stated.steps = keys.limit("training.steps")?;
    let settings = &mut reading.stated.settings;
    settings.train = true;
    settings.runtime = Some("torchtitan".to_owned());
    settings.seq = Some(Extent::Exactly(keys.count("training.seq_len")?.unwrap_or(seq)));
    let compiles =
        !keys.is_on("compile.no_enable")? && keys.switch("compile.enable|training.compile")?.unwrap_or(is_narrow);
    settings.fused_kernels = Some(compiles);
    // Before recipe functions, the loss was not chunked.
    settings.loss = function
        .is_none()
        .then_some(if compiles { LossKind::Fused } else { LossKind::Plain });
    let types = [("bfloat16", DType::Bf16), ("float32", DType::Fp32)];
    let converters = keys.list("model.converters").concat();
    let narrow = [
        (converters.contains("mx"), DType::Mxfp8),
        (converters.contains("float8") || is_narrow, DType::Fp8),
    ];
    let narrow = narrow.into_iter().find_map(|(is_on, dtype)| is_on.then_some(dtype));
    settings.precision = narrow
        .or(keys.choice("training.mixed_precision_param", &types)?)
        .or(Some(DType::Bf16));
    let is_pure = keys.choice("training.dtype", &types)? == Some(DType::Bf16);
    settings.master_weights = Some(if is_pure {
        MasterWeights::None
    } else {
        MasterWeights::Fp32
    });
    keys.allow("training.mixed_precision_reduce", "float32");
    keys.allow("optimizer.name", "adamw|adam");
    keys.allow("optimizer.implementation", "fused");
    read_checkpoints(reading, keys, own, architecture.layer_count())?;
    read_parallelism(reading, keys, [batch, tp, ep], architecture.layer_count())
}

fn read_checkpoints(reading: &mut Reading<'_>, keys: &Keys, own: Option<&BuiltIn>, layers: u64) -> Result<()> {
    let modes = [
        ("none", Recompute::None),
        ("full", Recompute::Full),
        ("selective", Recompute::Ops),
    ];
    let mode = keys
        .known("activation_checkpoint.mode", &modes)
        .or(own.map(|own| own.recompute));
    let option = "activation_checkpoint.selective_ac_option";
    let is_by_op = keys.text(option).map_or(keys.has("config"), |option| option == "op");
    let settings = &mut reading.stated.settings;
    settings.recompute = mode.or(Some(Recompute::Ops));
    if settings.recompute == Some(Recompute::Ops) && !is_by_op {
        let period = keys.count(option)?.unwrap_or(2);
        (settings.recompute, settings.recompute_layers) = (Some(Recompute::Full), Some((layers / period).max(1)));
    }
    Ok(())
}

fn read_parallelism(reading: &mut Reading<'_>, keys: &Keys, [batch, tp, ep]: [u64; 3], layers: u64) -> Result<()> {
    let degree = |axis: &str| keys.count(&format!("parallelism.{axis}_degree"));
    let (tp, pp, cp) = (
        degree("tensor_parallel")?.unwrap_or(tp),
        degree("pipeline_parallel")?.unwrap_or(1),
        degree("context_parallel")?.unwrap_or(1),
    );
    let copies = degree("data_parallel_replicate")?.unwrap_or(1);
    let shards = degree("data_parallel_shard")?.unwrap_or((reading.devices() / tp / pp / cp / copies).max(1));
    let has_experts = reading.architecture()?.labels.experts > 0;
    if keys.is_on("training.enable_cpu_offload")? {
        offload(reading, &[Offload::Weights, Offload::Gradients, Offload::Optimizer]);
    }
    let settings = &mut reading.stated.settings;
    (settings.tp, settings.pp, settings.cp) = (Some(tp), Some(pp), Some(cp));
    settings.ep = Some(degree("expert_parallel")?.unwrap_or(ep)).filter(|_| has_experts);
    settings.expert_tp = degree("expert_tensor_parallel")?.filter(|&size| has_experts && size > 1);
    let splits = !keys.is_on("parallelism.no_enable_sequence_parallel")?;
    settings.sequence_parallel = keys.switch("parallelism.enable_sequence_parallel")?.unwrap_or(splits) && tp > 1;
    let policies = [("default", pp == 1), ("always", true), ("never", false)];
    let reshards = keys
        .choice("parallelism.fsdp_reshard_after_forward", &policies)?
        .unwrap_or(pp == 1);
    let group = shards.saturating_mul(cp);
    settings.zero = Some(if group == 1 { 0 } else { 2 + u64::from(reshards) });
    settings.shard_group = (copies > 1 && group > 1).then_some(group);
    let overlaps = [
        (keys.is_on("*.enable_async_tensor_parallel")?, Overlap::Tensor),
        (keys.is_on("optimizer.early_step_in_backward")?, Overlap::Optimizer),
    ];
    let more: List<Overlap> = overlaps
        .into_iter()
        .filter_map(|(is_on, kind)| is_on.then_some(kind))
        .collect();
    settings.overlap = (!more.is_empty()).then(|| more.with(Overlap::Data).with(Overlap::Pipeline));

    // A pipeline cuts the local batch into its passes.
    let local = keys
        .count("training.local_batch_size|training.batch_size")?
        .unwrap_or(batch);
    let pass = keys
        .count("parallelism.pipeline_parallel_microbatch_size")?
        .unwrap_or(1);
    let pass = if pp > 1 { pass } else { local };
    settings.batch = Some(Extent::Exactly(pass));
    settings.global_batch = keys.count("training.global_batch_size")?;
    settings.accumulate = settings.global_batch.is_none().then_some((local / pass).max(1));
    let schedule = keys.known("parallelism.pipeline_parallel_schedule", SCHEDULES);
    let per_chunk = keys.count("parallelism.pipeline_parallel_layers_per_stage")?;
    settings.schedule = schedule.filter(|_| pp > 1);
    // The embedding and the head each count as a layer.
    let chunks = per_chunk.map(|each| (layers + 2).div_ceil(each).div_ceil(pp).max(2));
    settings.virtual_stages = chunks.filter(|_| settings.schedule == Some(Schedule::Interleaved));
    Ok(())
}

fn write(plan: &Plan<'_>) -> Draft {
    let (settings, mut draft) = (plan.settings, Draft::with_torchrun(plan, &["-m", "torchtitan.train"]));
    let preset = presets::find(&plan.model.name);
    let own = BUILT_IN
        .iter()
        .find(|own| preset.is_some() && presets::find(own.model) == preset);
    let function = own.map_or("my_recipe", |own| own.function);
    let options = &mut draft.options;
    options.set(
        "--module",
        *MODULES
            .iter()
            .find(|module| function.starts_with(**module))
            .unwrap_or(&"my_recipes"),
    );
    options.set("--config", function);
    options.set("--training.seq_len", plan.seq());
    let local = if plan.pp() > 1 {
        plan.batch().saturating_mul(plan.passes())
    } else {
        plan.batch()
    };
    options.set("--training.local_batch_size", local);
    options.set("--training.global_batch_size", plan.global_batch());
    options.set(
        "--training.dtype",
        (settings.master_weights == Some(MasterWeights::None)).then_some("bfloat16"),
    );
    let is_wide = settings.precision.is_some_and(|dtype| dtype.width() >= 4.0);
    options.set("--training.mixed_precision_param", is_wide.then_some("float32"));
    options.switch("--training.enable_cpu_offload", plan.offloads(Offload::Weights));
    let replicas = plan.replicas();
    let copies = if plan.zero() < 2 {
        replicas
    } else {
        plan.shard_groups().map_or(1, |(_, groups)| groups)
    };
    options.size("--parallelism.data_parallel_replicate_degree", copies);
    options.set("--parallelism.data_parallel_shard_degree", (replicas / copies).max(1));
    let policy = (plan.zero() >= 2).then_some(if plan.zero() == 3 { "always" } else { "never" });
    options.set("--parallelism.fsdp_reshard_after_forward", policy);
    options.set("--parallelism.tensor_parallel_degree", plan.tp());
    options.switch(
        "--parallelism.no-enable_sequence_parallel",
        plan.tp() > 1 && !settings.sequence_parallel,
    );
    options.size("--parallelism.context_parallel_degree", plan.cp());
    let has_experts = plan.architecture.labels.experts > 0;
    options.set("--parallelism.expert_parallel_degree", has_experts.then_some(plan.ep()));
    if plan.pp() > 1 {
        let schedule = match settings.schedule {
            Some(Schedule::Interleaved) => "Interleaved1F1B",
            Some(Schedule::ZeroBubble | Schedule::ZeroBubbleDouble) => "ZBVZeroBubble",
            Some(Schedule::DualPipe) => "DualPipeV",
            _ => "1F1B",
        };
        // It refuses them in a pipeline.
        options.switch("--training.disable_cuda_graphs", true);
        options.set("--parallelism.pipeline_parallel_degree", plan.pp());
        options.set("--parallelism.pipeline_parallel_schedule", schedule);
        options.set("--parallelism.pipeline_parallel_microbatch_size", plan.batch());
        let chunks = settings
            .virtual_stages
            .filter(|&chunks| chunks > 2)
            .map(|chunks| chunks * plan.pp());
        let per_chunk = chunks.map(|chunks| (plan.architecture.layer_count() + 2).div_ceil(chunks));
        options.set("--parallelism.pipeline_parallel_layers_per_stage", per_chunk);
    }
    options.switch("--compile.enable", settings.fused_kernels != Some(false));
    options.switch("--compile.enable_async_tensor_parallel", plan.overlaps(Overlap::Tensor));
    let policy = match settings.recompute {
        None | Some(Recompute::None) => "none",
        Some(Recompute::Full) => "full",
        Some(_) => "selective",
    };
    options.switch(&format!("activation-checkpoint:{policy}"), true);
    if own.is_none() {
        draft.note("torchtitan has no recipe for this model: name your own in --module and --config");
    }
    draft.note("these are the options of torchtitan 0.3; from 0.4 on, a recipe function sets them");
    draft
}
