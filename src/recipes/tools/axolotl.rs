//! axolotl 0.21, and the keys of earlier releases that recipes still have.

use serde_json::Value;

use super::hugging_face::{self as hf, TRAINER, WITH_DEEPSPEED};
use super::{Tool, deepspeed};
use crate::error::Result;
use crate::graph::DType;
use crate::recipes::draft::{Draft, Pairs, Plan};
use crate::recipes::keys::Keys;
use crate::recipes::reading::Reading;
use crate::runtime::{LossKind, Rule};
use crate::scenario::{AttentionKernel, Extent, MasterWeights, Method, Offload, Optimizer, Recompute, Settings};
use crate::transform::LoraTarget;

pub const TOOL: Tool = Tool {
    name: "axolotl",
    runtimes: &[TRAINER, WITH_DEEPSPEED],
    programs: "axolotl train|axolotl.cli.train",
    operand: Some("config"),
    file_option: "config",
    telling: "base_model|sequence_len",
    harmless: "strict|val_set_size|*tokens|special_tokens|tokens|train_on_inputs|loss_watchdog_*|cosine_*|eta_min|\
        jagged_restart_*|shuffle_*|curriculum_sampling|sample_packing_*|*multipack*|min_sample_len|pad_to_*|\
        processor_*|model_type|type_of_model|revision_of_model|cls_model_config|base_model_config|is_*_derived_model|\
        reinit_weights|resize_token_embeddings_to_32x|experimental_skip_move_to_device|lora_fan_in_fan_out|\
        lora_on_cpu|gpu_memory_limit|peft|peft_init_lora_weights|default_system_message|excess_length_strategy|\
        flex_attn_compile_kwargs|gradient_checkpointing_kwargs|accelerator_config|torch_compile_*|gc_*|launcher|\
        num_labels|center_rewards_coefficient|*output_router_logits|dpo_*|eaft_*|use_eaft|use_dft|image_resize_*|\
        trl.beta|trl.reward_*|trl.temperature|trl.top_*|trl.*completions*|trl.scale_rewards|trl.epsilon*|\
        trl.loss_type|trl.multi_objective_aggregation|*use_double_quant|qlora_sharded_model_loading|fsdp_final_*",
    rivals: &[
        ("gradient_accumulation_steps", "batch_size"),
        ("gradient_checkpointing", "fsdp_config.*activation_checkpointing"),
        (
            "attn_implementation",
            "flash_attention|sdp_attention|xformers_attention|flex_attention|eager_attention",
        ),
        ("fsdp_version", "fsdp"),
        (
            "fsdp_config.reshard_after_forward",
            "fsdp|fsdp_config.*sharding_strategy|fsdp_config.fsdp_reshard_*",
        ),
        ("fsdp_config.offload_params", "fsdp_config.fsdp_offload_params"),
        ("tensor_parallel_size", "dp_shard_size"),
        ("context_parallel_size", "dp_shard_size|sequence_parallel_degree"),
    ],
    read,
    write,
    refuses,
    ..Tool::PLAIN
};

const CUT_CROSS_ENTROPY: &str = "axolotl.integrations.cut_cross_entropy.CutCrossEntropyPlugin";
const LIGER: &str = "axolotl.integrations.liger.LigerPlugin";
const EXPERT_PARALLEL: &str = "axolotl.integrations.expert_parallel.ExpertParallelPlugin";
/// They are modelled, or act only through keys of their own.
const KNOWN_PLUGINS: &str = "*CutCrossEntropy*|*Liger*|*ExpertParallel*|*SwanLab*|*LMEval*|*Kernels*";
const FUSED_KERNELS: [&str; 3] = ["liger_rope", "liger_rms_norm", "liger_glu_activation"];

fn refuses(settings: &Settings) -> Option<&'static [Rule]> {
    use Rule::*;
    Some(match settings.runtime.as_deref() {
        Some(WITH_DEEPSPEED) => &[
            Pipeline,
            ExpertParallelism,
            SplitQuantizedWeights,
            SplitFusedKernels,
            OffloadBeyondStage,
        ],
        _ => &[
            Pipeline,
            SplitQuantizedWeights,
            SplitFusedKernels,
            TensorWithExperts,
            ShardedQuantizedPairs,
            OptimizerSharding,
            PartialOffload,
        ],
    })
}

fn read(reading: &mut Reading<'_>, keys: &Keys) -> Result<()> {
    reading.name_model(keys, "base_model")?;
    let half = hf::half_type(reading);
    let settings = &mut reading.stated.settings;
    settings.train = true;
    settings.runtime = Some(TRAINER.to_owned());
    let (seq, batch) = (
        keys.count("sequence_len")?.unwrap_or(512),
        keys.count("micro_batch_size")?.unwrap_or(1),
    );
    (settings.seq, settings.batch) = (Some(Extent::Exactly(seq)), Some(Extent::Exactly(batch)));
    let of_total = keys.count("batch_size")?.map(|total| (total / batch).max(1));
    settings.accumulate = keys.count("gradient_accumulation_steps")?.or(of_total).or(Some(1));
    settings.precision = Some(precision(keys, half)?);
    settings.epochs = keys.number("num_epochs")?.filter(|&epochs| epochs > 0.0);
    reading.stated.steps = keys.limit("max_steps")?;
    reading.stated.devices = keys.count("ray_num_workers")?.or(reading.stated.devices);
    if !keys.is_on("sample_packing")? && !keys.is_on("pad_to_sequence_len")? {
        hf::guess_full_rows(reading, "sequence_len");
    }
    hf::read_optimizer(reading, keys, "optimizer");
    read_adapter(reading, keys)?;
    read_checkpoints(reading, keys)?;
    read_kernels(reading, keys)?;
    read_method(reading, keys, seq)?;
    read_sharding(reading, keys)?;
    keys.allow_all(&[hf::HARMLESS, hf::HARMLESS_TO_FSDP]);
    Ok(())
}

fn precision(keys: &Keys, half: DType) -> Result<DType> {
    let [bf16, fp16] = [keys.switch("bf16")?, keys.switch("fp16")?];
    let [pure_bf16, pure_fp16] = [keys.is_on("bfloat16")?, keys.is_on("float16")?];
    let has_tf32 = keys.switch("tf32")?.unwrap_or(half == DType::Bf16);
    Ok(match bf16 {
        _ if keys.is_on("fp8")? => DType::Fp8,
        _ if pure_bf16 || bf16 == Some(true) => DType::Bf16,
        _ if pure_fp16 || fp16 == Some(true) => DType::Fp16,
        None => half,
        _ if has_tf32 => DType::Tf32,
        _ => DType::Fp32,
    })
}

fn read_adapter(reading: &mut Reading<'_>, keys: &Keys) -> Result<()> {
    let (rank, modules) = (keys.limit("lora_r")?, keys.list("lora_target_modules"));
    let (has_all, parameters) = (keys.is_on("lora_target_linear")?, keys.list("lora_target_parameters"));
    let (saved, dropout) = (keys.list("lora_modules_to_save"), hf::lora_dropout(keys)?);
    let widths = [
        (keys.is_on("load_in_4bit")?, DType::Nf4),
        (keys.is_on("load_in_8bit")?, DType::Int8),
    ];
    let Some(adapter) = keys.text("adapter") else {
        // It loads the model in the compute type, and trains those very weights.
        reading.stated.settings.master_weights = Some(MasterWeights::None);
        return Ok(());
    };
    if !["lora", "qlora"].contains(&adapter.as_str()) {
        reading.guess("adapter", format!("`{adapter:.40}` is simulated as LoRA"));
    }
    let settings = &mut reading.stated.settings;
    // PEFT's default.
    settings.lora = rank.or(Some(8));
    settings.lora_dropout = dropout;
    settings.weight_precision = widths.into_iter().find_map(|(is_on, dtype)| is_on.then_some(dtype));
    let more = [
        (has_all, LoraTarget::All),
        (
            parameters.iter().any(|name| name.contains("experts")),
            LoraTarget::Experts,
        ),
        (hf::saves_embeddings(&saved), LoraTarget::Embeddings),
    ];
    let more: Vec<LoraTarget> = more
        .into_iter()
        .filter_map(|(is_on, target)| is_on.then_some(target))
        .collect();
    let is_open = modules.is_empty() && parameters.is_empty() && !has_all;
    let modules = if is_open {
        vec!["q_proj,v_proj".to_owned()]
    } else {
        modules
    };
    hf::read_lora_targets(reading, &modules, &more);
    Ok(())
}

fn read_checkpoints(reading: &mut Reading<'_>, keys: &Keys) -> Result<()> {
    let modes = [
        ("true|1", (true, false)),
        ("false|0", (false, false)),
        ("offload*|unsloth", (true, true)),
    ];
    let (recomputes, offloads) = keys.choice("gradient_checkpointing", &modes)?.unwrap_or_default();
    let places = [("true|legacy|hidden_states", true), ("false", false)];
    let is_on_disk = keys.text("activation_offloading").is_some_and(|place| place == "disk");
    let offloads = offloads || is_on_disk || keys.choice("activation_offloading", &places)? == Some(true);
    reading.stated.settings.recompute = Some(if recomputes { Recompute::Full } else { Recompute::None });
    if offloads {
        hf::offload(reading, &[Offload::Activations]);
    }
    let replaces_recomputation = keys
        .text("activation_offloading")
        .is_none_or(|place| place != "hidden_states");
    if offloads && replaces_recomputation && reading.stated.settings.lora.is_some() {
        let message = "only the checkpoints are taken to go to the host; with an adapter, axolotl sends all \
            activations there in place of recomputing them, which is --recompute none";
        reading.guess("activation_offloading", message);
    }
    Ok(())
}

fn read_kernels(reading: &mut Reading<'_>, keys: &Keys) -> Result<()> {
    let plugins = keys.list("plugins");
    let strange = plugins
        .iter()
        .find(|plugin| !crate::recipes::keys::matches(KNOWN_PLUGINS, plugin));
    if let Some(name) = strange.and_then(|plugin| plugin.rsplit('.').next()) {
        reading.guess("plugins", format!("`{name:.60}` is not modelled"));
    }
    let has_plugin = plugins.iter().any(|plugin| plugin.contains("CutCrossEntropy"));
    let losses = [
        (
            keys.switch("cut_cross_entropy")?.unwrap_or(has_plugin),
            LossKind::FusedLinear,
        ),
        (keys.is_on("liger_fused_linear_cross_entropy")?, LossKind::FusedLinear),
        (
            keys.is_on("liger_cross_entropy")? | keys.is_on("flash_attn_cross_entropy")?,
            LossKind::Fused,
        ),
        (keys.is_on("unsloth_cross_entropy_loss")?, LossKind::Fused),
        (keys.is_on("chunked_cross_entropy")?, LossKind::Chunked),
    ];
    let settings = &mut reading.stated.settings;
    settings.loss = losses
        .into_iter()
        .find_map(|(is_on, loss)| is_on.then_some(loss))
        .or(Some(LossKind::Plain));
    let has_norms =
        keys.is_on("liger_rms_norm")? | keys.is_on("liger_layer_norm")? | keys.is_on("liger_rms_norm_gated")?;
    let has_gates = keys.is_on("liger_glu_activation")? | keys.is_on("liger_swiglu")?;
    let has_rope = keys.is_on("liger_rope")?;
    settings.fused_kernels = Some(has_norms && has_gates);
    let is_eager =
        keys.is_on("eager_attention")? | keys.text("attn_implementation").is_some_and(|name| name == "eager");
    settings.attention = is_eager.then_some(AttentionKernel::Unfused);
    keys.get("flash_attention|sdp_attention|xformers_attention|flex_attention");
    if !(has_norms && has_gates) && (has_norms || has_gates || has_rope) {
        reading.guess("liger", "only some of Liger's kernels are on, and none is simulated");
    }
    Ok(())
}

fn read_method(reading: &mut Reading<'_>, keys: &Keys, seq: u64) -> Result<()> {
    let is_reward = keys.is_on("reward_model")?;
    let Some(name) = keys.text("rl").or(is_reward.then(|| "reward_model".to_owned())) else {
        return Ok(());
    };
    let settings = &mut reading.stated.settings;
    if ["grpo", "gdpo", "ebft"].contains(&name.as_str()) {
        // Its batch counts completions, and need not hold all those of one prompt.
        (settings.method, settings.rollouts) = (Some(Method::Grpo), Some(1));
        let completion = keys.count("trl.max_completion_length")?.filter(|&tokens| tokens < seq);
        settings.prompt = completion.map(|tokens| seq - tokens);
        keys.get("trl.num_generations");
        let message = format!("`{name}` is simulated as GRPO in which each completion has a prompt of its own");
        reading.guess("rl", message);
    } else {
        settings.method = Some(Method::Dpo);
        if !["dpo", "ipo"].contains(&name.as_str()) {
            reading.guess(
                "rl",
                format!("`{name:.40}` is simulated as DPO, with pairs and a reference model"),
            );
        }
    }
    Ok(())
}

fn read_sharding(reading: &mut Reading<'_>, keys: &Keys) -> Result<()> {
    let settings = &mut reading.stated.settings;
    settings.tp = keys.count("tensor_parallel_size")?;
    settings.cp = keys.count("context_parallel_size|sequence_parallel_degree|context_parallel.size")?;
    settings.ep = keys.count("expert_parallel_size")?;
    let (shards, copies) = (keys.count("dp_shard_size")?, keys.count("dp_replicate_size")?);
    settings.shard_group = shards
        .filter(|_| copies > Some(1))
        .map(|shards| shards.saturating_mul(settings.cp.unwrap_or(1)));
    let (options, version) = (keys.list("fsdp"), keys.count("*fsdp_version")?);
    if !options.is_empty() || keys.has("fsdp_config.*") {
        hf::read_fsdp(reading, keys, &options, "fsdp_config.*")?;
        if version.unwrap_or(if options.is_empty() { 2 } else { 1 }) == 2 {
            hf::guess_fsdp2(reading);
        } else {
            // Accelerate widens what FSDP1 trains. axolotl prepares FSDP2 itself, and does not.
            reading.stated.settings.master_weights = Some(MasterWeights::Fp32);
            reading.guess(
                "fsdp_version",
                "this is FSDP1, with master weights in fp32, which axolotl 0.21 no longer starts",
            );
        }
    }
    reading.include(&deepspeed::TOOL, keys, "deepspeed").map(drop)
}

fn write(plan: &Plan<'_>) -> Draft {
    let (settings, mut draft, mut keys) = (plan.settings, Draft::default(), Pairs::default());
    keys.set("base_model", plan.checkpoint);
    keys.set("sequence_len", plan.seq());
    keys.set(
        "micro_batch_size",
        plan.batch().saturating_mul(settings.rollouts.unwrap_or(1)),
    );
    keys.set("gradient_accumulation_steps", plan.passes());
    let precision = settings.precision.unwrap_or(DType::Bf16);
    keys.set("bf16", precision == DType::Bf16 || precision.is_narrow());
    keys.switch("fp16", precision == DType::Fp16);
    keys.switch("fp8", precision.is_narrow());
    keys.set("tf32", (precision.width() >= 4.0).then_some(precision == DType::Tf32));
    let is_muon = settings.optimizer == Some(Optimizer::Muon);
    keys.set("optimizer", if is_muon { "muon" } else { hf::optimizer_name(plan) });
    keys.set(
        "gradient_checkpointing",
        settings.recompute.is_some_and(|mode| mode != Recompute::None),
    );
    keys.set(
        "activation_offloading",
        plan.offloads(Offload::Activations).then_some("hidden_states"),
    );
    let is_unfused = settings.attention == Some(AttentionKernel::Unfused);
    keys.set(
        "attn_implementation",
        if is_unfused { "eager" } else { "flash_attention_2" },
    );
    write_adapter(settings, &mut keys);
    write_kernels(plan, &mut keys);
    keys.set(
        "rl",
        settings
            .method
            .filter(|&method| method != Method::Sft)
            .map(Method::name),
    );
    if settings.method == Some(Method::Grpo) {
        keys.size("trl.num_generations", settings.rollouts.unwrap_or(1));
        let completion = plan
            .seq()
            .map(|seq| seq.saturating_sub(settings.prompt.unwrap_or(seq / 2)));
        keys.set("trl.max_completion_length", completion);
    }
    keys.size("tensor_parallel_size", plan.tp());
    keys.size("context_parallel_size", plan.cp());
    keys.size("expert_parallel_size", plan.ep());
    if hf::uses_fsdp(plan) {
        keys.set("fsdp_version", 2);
        keys.set("fsdp_config.auto_wrap_policy", "TRANSFORMER_BASED_WRAP");
        keys.set("fsdp_config.reshard_after_forward", plan.zero() == 3);
        keys.set("fsdp_config.offload_params", plan.offloads(Offload::Weights));
        if let Some((size, groups)) = plan.shard_groups() {
            keys.set("dp_shard_size", (size / plan.cp()).max(1));
            keys.set("dp_replicate_size", groups);
        }
    } else if plan.runtime() == WITH_DEEPSPEED {
        keys.set("deepspeed", deepspeed::add_file(plan, &mut draft));
    }
    let file = draft.add_file(plan, &TOOL, "axolotl.yaml", keys);
    draft.program = vec!["axolotl".to_owned(), "train".to_owned(), file];
    if plan.user_file(&TOOL).is_none() {
        draft.note("add your `datasets`, `learning_rate` and `output_dir` to the recipe");
    }
    draft.note_nodes(
        plan.nodes(),
        "`--launcher torchrun --` and its --nnodes, --node_rank and --master_addr",
    );
    draft
}

fn write_adapter(settings: &Settings, keys: &mut Pairs) {
    let Some(rank) = settings.lora else { return };
    let width = settings.weight_precision.map(DType::width);
    let has_4_bits = width.is_some_and(|bytes| bytes < 1.0);
    keys.set("adapter", if has_4_bits { "qlora" } else { "lora" });
    keys.switch("load_in_4bit", has_4_bits);
    keys.switch("load_in_8bit", width.is_some_and(|bytes| (1.0..2.0).contains(&bytes)));
    keys.set("lora_r", rank);
    keys.set("lora_alpha", 2 * rank);
    hf::write_lora_dropout(settings, keys);
    let targets = hf::lora_targets(settings);
    let list = |names: Vec<&str>| (!names.is_empty()).then(|| Value::from(names));
    let if_has = |target, names: [&'static str; 2]| targets.has(target).then(|| names.to_vec());
    keys.switch("lora_target_linear", targets.has(LoraTarget::All));
    keys.set("lora_target_modules", list(hf::lora_modules(targets)));
    let experts = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"];
    keys.set("lora_target_parameters", if_has(LoraTarget::Experts, experts));
    keys.set(
        "lora_modules_to_save",
        if_has(LoraTarget::Embeddings, ["embed_tokens", "lm_head"]),
    );
}

fn write_kernels(plan: &Plan<'_>, keys: &mut Pairs) {
    let (loss, is_fused) = (plan.settings.loss, plan.settings.fused_kernels == Some(true));
    let plugins = [
        (loss == Some(LossKind::FusedLinear), CUT_CROSS_ENTROPY),
        (is_fused || loss == Some(LossKind::Fused), LIGER),
        (plan.ep() > 1, EXPERT_PARALLEL),
    ];
    let plugins: Vec<&str> = plugins
        .into_iter()
        .filter_map(|(is_on, plugin)| is_on.then_some(plugin))
        .collect();
    keys.set("plugins", (!plugins.is_empty()).then_some(plugins));
    keys.switch("liger_cross_entropy", loss == Some(LossKind::Fused));
    keys.switch("chunked_cross_entropy", loss == Some(LossKind::Chunked));
    FUSED_KERNELS.iter().for_each(|key| keys.switch(key, is_fused));
}
