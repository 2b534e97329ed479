//! Megatron's `pretrain_gpt.py`, as of Megatron-Core 0.21, and Megatron-DeepSpeed's.

mod model;
mod pipeline;

use super::hugging_face::offload;
use super::{Tool, deepspeed};
use crate::error::Result;
use crate::graph::DType;
use crate::recipes::draft::{Draft, Pairs, Plan};
use crate::recipes::keys::{Keys, look_up};
use crate::recipes::reading::Reading;
use crate::scenario::{AttentionKernel, Extent, List, Offload, Optimizer, Overlap, Recompute, Routing};
use crate::transform::Module;

pub const WITH_DEEPSPEED: &str = "deepspeed";

pub const TOOL: Tool = Tool {
    name: "Megatron",
    runtimes: &["megatron-core", "megatron", WITH_DEEPSPEED],
    programs: "pretrain_gpt*.py",
    telling: "tensor_model_parallel_size|num_attention_heads|global_batch_size",
    harmless: "*data_path|data_*|*_data|split|*_file|*cache_path|num_workers|dataloader_*|*mmap*|num_dataset_*|\
        save*|load|no_save_*|no_load_*|*ckpt*|async_save|finetune|use_checkpoint_*|exit_*|eval_*|*profil*|timing_*|\
        *one_logger*|*_decay_*|clip_grad|init_method*|*loss_scale*|hysteresis|*epsilon|*rotary*|*rope_scaling*|\
        rope_type|mscale*|yarn_*|*_coeff|*scaling_factor|moe_router_load_balancing_type|moe_router_score_function|\
        moe_router_*bias*|moe_router_pre_softmax|moe_router_dtype|moe_grouped_gemm|moe_permute_fusion|\
        moe_router_fusion|use_mcore_models|use_flash_attn|distributed_backend|manual_gc*|\
        attention_softmax_in_fp32|apply_layernorm_1p|apply_query_key_layer_scaling|no_masked_softmax_fusion|\
        eod_mask_loss|reset_*|no_create_attention_mask_in_dataloader|no_check_for_nan*|calculate_per_token_loss|\
        fp8_amax_*|fp8_margin|cross_entropy_*|use_cpu_initialization|\
        override_opt_param_scheduler|sgd_momentum|muon_*|local_rank|enable_experimental|ds_pipeline_enabled",
    read,
    write,
    ..Tool::PLAIN
};

const MODULES: [(&str, Module); 6] = [
    ("core_attn", Module::Attention),
    ("mla_up_proj", Module::Projection),
    ("mlp", Module::Mlp),
    ("moe", Module::Experts),
    ("moe_act", Module::Activation),
    ("layernorm", Module::Norm),
];
const STRATEGIES: [(&str, u64); 4] = [
    ("no_shard", 0),
    ("optim", 1),
    ("optim_grads", 2),
    ("optim_grads_params", 3),
];

fn read(reading: &mut Reading<'_>, keys: &Keys) -> Result<()> {
    model::read(reading, keys)?;
    let architecture = reading.architecture()?;
    reading.stated.steps = keys.limit("train_iters")?;
    let settings = &mut reading.stated.settings;
    settings.train = true;
    settings.runtime = Some("megatron-core".to_owned());
    settings.seq = keys.count("seq_length|encoder_seq_length")?.map(Extent::Exactly);
    settings.batch = keys.count("micro_batch_size")?.map(Extent::Exactly);
    settings.global_batch = keys.count("global_batch_size")?;
    settings.accumulate = settings.global_batch.is_none().then_some(1);
    (settings.samples, settings.tokens) = (keys.limit("train_samples")?, keys.limit("train_tokens")?);
    settings.samples = settings.samples.filter(|_| settings.tokens.is_none());
    let optimizers = [
        ("adam", Optimizer::AdamW),
        ("sgd", Optimizer::Momentum),
        ("muon|dist_muon", Optimizer::Muon),
    ];
    settings.optimizer = keys.known("optimizer", &optimizers);
    let backend = keys.known("attention_backend", &[("unfused|local", false), ("flash|fused", true)]);
    let is_local = keys.text("transformer_impl").is_some_and(|name| name == "local");
    let is_flash = backend.unwrap_or(!is_local || keys.has("use_flash_attn*"));
    settings.attention = (!is_flash).then_some(AttentionKernel::Unfused);
    settings.tp = keys.count("tensor_model_parallel_size")?;
    settings.cp = keys.count("context_parallel_size")?;
    settings.sequence_parallel = keys.is_on("sequence_parallel")? && settings.tp > Some(1);
    let (ep, expert_tp) = (
        keys.count("*expert_model_parallel_size")?,
        keys.count("expert_tensor_parallel_size")?,
    );
    let is_forced = keys.is_on("moe_router_force_load_balancing")?;
    if architecture.labels.experts > 0 {
        (settings.ep, settings.expert_tp) = (ep, expert_tp.or(settings.tp));
        settings.routing = is_forced.then_some(Routing::Even);
    }
    let predicts = keys.limit("mtp_num_layers")?.is_some();
    settings.multi_token = (architecture.prediction_layers() > 0).then_some(predicts);
    keys.allow("moe_token_dispatcher_type", "alltoall|flex");
    read_types(reading, keys)?;
    pipeline::read(reading, keys, architecture.layer_count())?;
    read_recomputation(reading, keys)?;
    read_sharding(reading, keys)
}

fn read_types(reading: &mut Reading<'_>, keys: &Keys) -> Result<()> {
    let [bf16, fp16] = [keys.is_on("bf16")?, keys.is_on("fp16")?];
    let is_scaled_in_blocks = keys.known("fp8_recipe", &[("mxfp8", true), ("delayed", false)]) == Some(true);
    let types = [
        (keys.get("fp4_format").is_some(), DType::Nvfp4),
        (
            keys.get("fp8_format").is_some(),
            if is_scaled_in_blocks { DType::Mxfp8 } else { DType::Fp8 },
        ),
        (bf16, DType::Bf16),
        (fp16, DType::Fp16),
    ];
    let settings = &mut reading.stated.settings;
    settings.precision = types
        .into_iter()
        .find_map(|(is_on, dtype)| is_on.then_some(dtype))
        .or(Some(DType::Fp32));
    // Gradients are summed in fp32 beside bf16 weights, and in fp16 beside fp16 ones.
    let is_wide = keys.is_on("accumulate_allreduce_grads_in_fp32")?;
    let is_narrow = keys.is_on("grad_reduce_in_bf16")?;
    settings.gradient_precision =
        (!is_wide && (fp16 || is_narrow)).then_some(if fp16 { DType::Fp16 } else { DType::Bf16 });
    if !keys.is_on("fp8_param_gather")? && settings.precision == Some(DType::Fp8) {
        reading.guess(
            "fp8-param-gather",
            "it is taken to be on; without it, the weights are kept in 16 bits too",
        );
    }
    Ok(())
}

fn read_recomputation(reading: &mut Reading<'_>, keys: &Keys) -> Result<()> {
    let is_full = keys.choice("recompute_granularity", &[("full", true), ("selective", false)])?;
    let is_full = is_full.or(keys.is_on("recompute_activations")?.then_some(false));
    let is_full = is_full.or(keys
        .is_on("checkpoint_activations|deepspeed_activation_checkpointing")?
        .then_some(true));
    let names = keys.list("recompute_modules");
    let modules: List<Module> = names.iter().filter_map(|name| look_up(&MODULES, name)).collect();
    let is_block = keys.choice("recompute_method", &[("block", true), ("uniform", false)])? == Some(true);
    let count = keys.count("recompute_num_layers")?;
    let settings = &mut reading.stated.settings;
    settings.recompute = Some(match is_full {
        None => Recompute::None,
        Some(true) => Recompute::Full,
        Some(false) if !modules.is_empty() => Recompute::Modules(modules),
        Some(false) if settings.attention.is_some() => Recompute::Selective,
        Some(false) => Recompute::Modules(List::default().with(Module::Attention)),
    });
    let chunks = settings
        .pp
        .unwrap_or(1)
        .saturating_mul(settings.virtual_stages.unwrap_or(1));
    settings.recompute_layers = count
        .filter(|_| is_block && is_full == Some(true))
        .map(|each| each.saturating_mul(chunks));
    if is_full == Some(true) && !is_block && count > Some(1) {
        reading.guess(
            "recompute-num-layers",
            "each layer is taken to be a checkpoint of its own",
        );
    }
    if modules.iter().count() < names.len() {
        reading.guess(
            "recompute-modules",
            "some of them are not modelled, and are taken to be saved",
        );
    }
    Ok(())
}

fn read_sharding(reading: &mut Reading<'_>, keys: &Keys) -> Result<()> {
    let strategy = keys.choice("data_parallel_sharding_strategy", &STRATEGIES)?;
    let stages = [
        keys.is_on("use_megatron_fsdp|use_custom_fsdp")?
            .then_some(strategy.unwrap_or(3)),
        keys.is_on("use_torch_fsdp2")?.then_some(3),
        deepspeed::stage(keys, "zero_stage")?,
        keys.is_on("use_distributed_optimizer")?.then_some(1),
    ];
    let stage = stages.into_iter().flatten().next().unwrap_or(0);
    let groups = keys
        .count("num_distributed_optimizer_instances")?
        .filter(|&groups| groups > 1);
    let devices = reading.devices();
    let settings = &mut reading.stated.settings;
    settings.zero = Some(stage);
    let ranks = devices / settings.tp.unwrap_or(1) / settings.pp.unwrap_or(1);
    settings.shard_group = groups.map(|groups| (ranks / groups).max(1));
    let overlaps = [
        (keys.is_on("tp_comm_overlap")?, Overlap::Tensor),
        (keys.is_on("overlap_grad_reduce")? || stage >= 2, Overlap::Data),
        (!keys.is_on("no_overlap_p2p_communication")?, Overlap::Pipeline),
        (keys.is_on("overlap_moe_expert_parallel_comm")?, Overlap::Expert),
    ];
    settings.overlap = Some(
        overlaps
            .into_iter()
            .filter_map(|(is_on, kind)| is_on.then_some(kind))
            .collect(),
    );
    if !keys.is_on("overlap_param_gather")? && stage == 1 && keys.is_on("overlap_grad_reduce")? {
        reading.guess(
            "overlap-param-gather",
            "it is taken to be on, like --overlap-grad-reduce",
        );
    }
    if keys.is_on("optimizer_cpu_offload")? {
        keys.allow("optimizer_offload_fraction", "1|1.0");
        keys.get("use_precision_aware_optimizer");
        offload(reading, &[Offload::Optimizer]);
    }
    if keys.is_on("deepspeed")? {
        reading.stated.settings.runtime = Some(WITH_DEEPSPEED.to_owned());
        reading.include(&deepspeed::TOOL, keys, "deepspeed_config")?;
    }
    Ok(())
}

fn write(plan: &Plan<'_>) -> Draft {
    let (settings, mut draft) = (plan.settings, Draft::with_torchrun(plan, &["pretrain_gpt.py"]));
    // Before Blackwell, it stops without this. Its FSDP and its overlap of experts need more connections.
    if plan.tp() * plan.cp() > 1 && plan.zero() < 2 && !plan.overlaps(Overlap::Expert) {
        draft
            .program
            .splice(..0, ["env", "CUDA_DEVICE_MAX_CONNECTIONS=1"].map(str::to_owned));
    }
    model::write(plan, &mut draft);
    let options = &mut draft.options;
    options.set("--seq-length", plan.seq());
    options.set("--micro-batch-size", plan.batch());
    options.set("--global-batch-size", plan.global_batch());
    options.size("--tensor-model-parallel-size", plan.tp());
    options.switch("--sequence-parallel", settings.sequence_parallel && plan.tp() > 1);
    options.size("--context-parallel-size", plan.cp());
    options.size("--expert-model-parallel-size", plan.ep());
    let expert_tp = settings.expert_tp.unwrap_or((plan.tp() / plan.ep()).max(1));
    let has_experts = plan.architecture.labels.experts > 0;
    options.set(
        "--expert-tensor-parallel-size",
        (has_experts && expert_tp != plan.tp()).then_some(expert_tp),
    );
    pipeline::write(plan, options);
    write_types(plan, options);
    write_recomputation(plan, options);
    let optimizer = match settings.optimizer {
        Some(Optimizer::Sgd | Optimizer::Momentum) => Some("sgd"),
        Some(Optimizer::Muon) => Some("muon"),
        _ => None,
    };
    options.set("--optimizer", optimizer);
    let is_unfused = settings.attention == Some(AttentionKernel::Unfused);
    if plan.runtime() == "megatron-core" {
        options.set("--attention-backend", is_unfused.then_some("unfused"));
    } else {
        options.set("--transformer-impl", "local");
        options.switch("--use-flash-attn", !is_unfused);
    }
    if plan.runtime() == WITH_DEEPSPEED {
        let file = deepspeed::add_file(plan, &mut draft);
        draft.note("the model's options are Megatron-LM's, of which Megatron-DeepSpeed may spell some otherwise");
        draft.options.switch("--deepspeed", true);
        draft.options.set("--deepspeed_config", file);
        draft.options.set("--zero-stage", plan.zero());
    } else {
        write_sharding(plan, options);
    }
    draft.note("add the options for your data, tokenizer, learning rate and checkpoints");
    draft
}

fn write_types(plan: &Plan<'_>, options: &mut Pairs) {
    let precision = plan.settings.precision.unwrap_or(DType::Bf16);
    let gradients = plan.settings.gradient_precision;
    options.switch("--bf16", precision == DType::Bf16 || precision.is_narrow());
    options.switch("--fp16", precision == DType::Fp16);
    options.set(
        "--fp8-format",
        [DType::Fp8, DType::Mxfp8].contains(&precision).then_some("hybrid"),
    );
    options.set("--fp8-recipe", (precision == DType::Mxfp8).then_some("mxfp8"));
    options.switch("--fp8-param-gather", precision == DType::Fp8 && plan.zero() > 0);
    options.set("--fp4-format", (precision == DType::Nvfp4).then_some("e2m1"));
    options.switch("--grad-reduce-in-bf16", gradients == Some(DType::Bf16));
    options.switch(
        "--accumulate-allreduce-grads-in-fp32",
        precision == DType::Fp16 && gradients != Some(DType::Fp16),
    );
}

fn write_recomputation(plan: &Plan<'_>, options: &mut Pairs) {
    match plan.settings.recompute {
        None | Some(Recompute::None) => {}
        Some(Recompute::Full) => {
            let chunks = plan.pp() * plan.settings.virtual_stages.unwrap_or(1);
            let some = plan.settings.recompute_layers.map(|layers| layers.div_ceil(chunks));
            options.set("--recompute-granularity", "full");
            options.set("--recompute-method", if some.is_some() { "block" } else { "uniform" });
            options.set("--recompute-num-layers", some.unwrap_or(1));
        }
        Some(mode) => {
            options.set("--recompute-granularity", "selective");
            if let Recompute::Modules(modules) = mode {
                let names = MODULES
                    .iter()
                    .filter(|(_, module)| modules.has(*module))
                    .map(|&(name, _)| name);
                options.set("--recompute-modules", names.collect::<Vec<_>>());
            }
        }
    }
}

fn write_sharding(plan: &Plan<'_>, options: &mut Pairs) {
    let (stage, overlaps) = (plan.zero(), plan.overlaps(Overlap::Data));
    options.switch("--use-distributed-optimizer", stage > 0);
    if stage >= 2 {
        options.switch("--use-megatron-fsdp", true);
        options.set("--data-parallel-sharding-strategy", STRATEGIES[stage as usize].0);
        options.set("--ckpt-format", "fsdp_dtensor");
    }
    options.set(
        "--num-distributed-optimizer-instances",
        plan.shard_groups().map(|(_, groups)| groups),
    );
    options.switch("--overlap-grad-reduce", overlaps);
    options.switch("--overlap-param-gather", overlaps && stage > 0);
    options.switch("--tp-comm-overlap", plan.overlaps(Overlap::Tensor));
    options.switch("--overlap-moe-expert-parallel-comm", plan.overlaps(Overlap::Expert));
    options.switch(
        "--no-overlap-p2p-communication",
        plan.pp() > 1 && !plan.overlaps(Overlap::Pipeline),
    );
    for option in ["--optimizer-cpu-offload", "--use-precision-aware-optimizer"] {
        options.switch(option, plan.offloads(Offload::Optimizer));
    }
}
