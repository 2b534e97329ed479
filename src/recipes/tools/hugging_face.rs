//! What the tools on top of Hugging Face's Trainer share: its optimizers, PEFT's targets, and FSDP.

use crate::error::Result;
use crate::graph::DType;
use crate::recipes::draft::{Pairs, Plan};
use crate::recipes::keys::{Keys, look_up};
use crate::recipes::reading::Reading;
use crate::scenario::{List, Offload, Optimizer, Settings};
use crate::transform::LoraTarget;
use crate::units::Share;

pub const TRAINER: &str = "hf-trainer";
pub const WITH_DEEPSPEED: &str = "hf-deepspeed";

/// Keys of `TrainingArguments`, and their like, that change no step's cost.
pub const HARMLESS: &str = "*dataset*|dataloader_*|*eval*|save_*|saves_*|*_save|hub_*|push_*|resume_*|*_resume_*|\
    early_stopping*|load_best_model_at_end|metric_for_best_model|greater_is_better|ddp_find_unused_parameters|\
    remove_unused_columns|group_by_length|low_cpu_mem_usage|neftune_*|include_*|*profil*|streaming*|lora_alpha|\
    *_rslora|loraplus_*|*_beta|*_gamma|*_alpha|kto_*|*label_smoothing*|local_rank|use_ray|ray_*|\
    *use_reentrant*|disable_tqdm|*_chat_template";

/// Those of FSDP that only say how it wraps, loads and saves.
pub const HARMLESS_TO_FSDP: &str = "*state_dict_type|*auto_wrap_policy|*cls_to_wrap|*cpu_ram_efficient_loading|\
    *sync_module_states|*use_orig_params|*limit_all_gathers|*backward_prefetch*|*pin_memory|*min_num_params";

const OPTIMIZERS: &[(&str, Optimizer)] = &[
    (
        "adamw|adam|adamw_hf|adamw_torch|adamw_torch_fused|adamw_apex_fused|adamw_torch_npu_fused",
        Optimizer::AdamW,
    ),
    (
        "fusedadam|cpuadam|deepspeedcpuadam|adopt_adamw|adamc|stable_adamw",
        Optimizer::AdamW,
    ),
    (
        "adamw_8bit|adamw_bnb_8bit|adamw_torch_8bit|ao_adamw_8bit|ao_adamw_fp8",
        Optimizer::Adam8Bit,
    ),
    ("adafactor", Optimizer::Adafactor),
    ("sgd", Optimizer::Sgd),
    ("muon", Optimizer::Muon),
];
/// For the others, the one with about as much state.
const NEAREST_OPTIMIZERS: &[(&str, Optimizer)] = &[
    ("*8bit*|*4bit*|flash_*", Optimizer::Adam8Bit),
    ("*lion*|rmsprop*|adagrad", Optimizer::Momentum),
    ("*adafactor*", Optimizer::Adafactor),
    ("*sgd*|*lomo", Optimizer::Sgd),
    ("dion|*muon*", Optimizer::Muon),
];

pub fn read_optimizer(reading: &mut Reading<'_>, keys: &Keys, key: &str) {
    let Some(name) = keys.text(key) else { return };
    let exact = look_up(OPTIMIZERS, &name);
    let optimizer = exact.or(look_up(NEAREST_OPTIMIZERS, &name)).unwrap_or(Optimizer::AdamW);
    reading.stated.settings.optimizer = Some(optimizer);
    if exact.is_none() {
        let paging = if name.starts_with("paged") {
            ", whose state never moves to the host"
        } else {
            ""
        };
        reading.guess("optimizer", format!("`{name:.40}` is simulated as {optimizer}{paging}"));
    }
}

pub fn optimizer_name(plan: &Plan<'_>) -> &'static str {
    match plan.settings.optimizer {
        // bitsandbytes' does not work on sharded tensors.
        Some(Optimizer::Adam8Bit) if plan.tp() > 1 || uses_fsdp(plan) => "adamw_torch_8bit",
        Some(Optimizer::Adam8Bit) => "adamw_bnb_8bit",
        Some(Optimizer::Adafactor) => "adafactor",
        Some(Optimizer::Sgd | Optimizer::Momentum) => "sgd",
        _ => "adamw_torch_fused",
    }
}

const ATTENTION: [LoraTarget; 4] = [
    LoraTarget::Query,
    LoraTarget::Key,
    LoraTarget::Value,
    LoraTarget::Output,
];

/// By the words in a module's name.
const MODULE_WORDS: &[(&str, &[LoraTarget])] = &[
    ("all", &[LoraTarget::All]),
    ("q|wq|query", &[LoraTarget::Query]),
    ("k|wk|key", &[LoraTarget::Key]),
    ("v|wv|value", &[LoraTarget::Value]),
    ("kv", &[LoraTarget::Key, LoraTarget::Value]),
    ("qkv|wqkv", &[LoraTarget::Query, LoraTarget::Key, LoraTarget::Value]),
    ("o|wo", &[LoraTarget::Output]),
    ("gate|up|down|fc1|fc2|fc|w1|w2|w3|4h", &[LoraTarget::Mlp]),
    ("head", &[LoraTarget::Head]),
];

/// From PEFT's `target_modules`: names, or a regular expression. `more` is trained beside them.
pub fn read_lora_targets(reading: &mut Reading<'_>, modules: &[String], more: &[LoraTarget]) {
    let mut targets: List<LoraTarget> = more.iter().copied().collect();
    let mut unknown = Vec::new();
    for module in modules.iter().flat_map(|names| names.split(',')) {
        let words = module.split(|next: char| !next.is_ascii_alphanumeric());
        let mut own: Vec<LoraTarget> = words
            .filter_map(|word| look_up(MODULE_WORDS, word))
            .flatten()
            .copied()
            .collect();
        if module.contains("experts") && !module.contains("shared") {
            own = vec![LoraTarget::Experts];
        }
        unknown.extend(own.is_empty().then(|| format!("`{:.40}`", module.trim())));
        targets = own.into_iter().fold(targets, List::with);
    }
    let is_inner = |target: &LoraTarget| ATTENTION.contains(target) || *target == LoraTarget::Mlp;
    let adapts_nothing = targets.iter().all(|target| target == LoraTarget::Embeddings);
    if targets.iter().filter(is_inner).count() == 5 || targets.has(LoraTarget::All) || adapts_nothing {
        targets = targets
            .iter()
            .filter(|target| !is_inner(target))
            .collect::<List<_>>()
            .with(LoraTarget::All);
    }
    if !unknown.is_empty() && !targets.has(LoraTarget::All) {
        let message = format!(
            "adapters of {} are left out",
            unknown[..unknown.len().min(8)].join(", ")
        );
        reading.guess("lora-targets", message);
    }
    reading.stated.settings.lora_targets = Some(targets).filter(|&own| own != List::default().with(LoraTarget::All));
}

/// Whether PEFT's `modules_to_save` has the token table or the output layer.
pub fn saves_embeddings(modules: &[String]) -> bool {
    modules
        .iter()
        .any(|name| name.contains("embed") || name.contains("lm_head"))
}

/// Both tools default to none.
pub fn lora_dropout(keys: &Keys) -> Result<Option<Share>> {
    match (keys.number("lora_dropout")?, keys.get("lora_dropout")) {
        (Some(share), Some(entry)) if !(0.0..1.0).contains(&share) => Err(entry.unfit("a number from 0 to below 1")),
        (share, _) => Ok(Some(Share(share.unwrap_or(0.0)))),
    }
}

pub fn write_lora_dropout(settings: &Settings, keys: &mut Pairs) {
    keys.set(
        "lora_dropout",
        settings.lora_dropout.map(|share| share.0).filter(|&share| share > 0.0),
    );
}

pub fn lora_targets(settings: &Settings) -> List<LoraTarget> {
    settings.lora_targets.unwrap_or(List::default().with(LoraTarget::All))
}

/// The names of the adapted modules in Llama's layout, apart from those of `all`.
pub fn lora_modules(targets: List<LoraTarget>) -> Vec<&'static str> {
    let names = |target| match target {
        LoraTarget::Query => &["q_proj"][..],
        LoraTarget::Key => &["k_proj"],
        LoraTarget::Value => &["v_proj"],
        LoraTarget::Output => &["o_proj"],
        LoraTarget::Mlp => &["gate_proj", "up_proj", "down_proj"],
        LoraTarget::Head => &["lm_head"],
        _ => &[],
    };
    targets.iter().flat_map(names).copied().collect()
}

const STAGES_OF_FSDP: &[(&str, (u64, bool))] = &[
    ("full_shard|1|true", (3, false)),
    ("shard_grad_op|2|false", (2, false)),
    ("no_shard|3", (0, false)),
    ("hybrid_shard|4", (3, true)),
    ("hybrid_shard_zero2|5", (2, true)),
];

/// FSDP, which is on. `options` are the words of the Trainer's `fsdp`; `prefix` is a pattern for what starts each key.
pub fn read_fsdp(reading: &mut Reading<'_>, keys: &Keys, options: &[String], prefix: &str) -> Result<()> {
    let key = |name: &str| format!("{prefix}{name}");
    let options: Vec<&str> = options.iter().flat_map(|words| words.split_whitespace()).collect();
    let named = options.iter().find_map(|option| look_up(STAGES_OF_FSDP, option));
    let strategy = keys.choice(&key("sharding_strategy"), STAGES_OF_FSDP)?;
    let resharding = keys.choice(&key("reshard_after_forward"), STAGES_OF_FSDP)?;
    let (stage, is_hybrid) = strategy.or(resharding).or(named).unwrap_or((3, false));
    let per_node = reading.cluster.per_host();
    let settings = &mut reading.stated.settings;
    settings.zero = Some(stage);
    settings.shard_group = settings.shard_group.or(is_hybrid.then_some(per_node));
    if keys.is_on(&key("offload_params"))? || options.contains(&"offload") {
        offload(reading, &[Offload::Weights, Offload::Gradients, Offload::Optimizer]);
    }
    if keys.is_on(&key("activation_checkpointing"))? {
        reading.stated.settings.recompute = Some(crate::scenario::Recompute::Full);
    }
    Ok(())
}

pub fn guess_fsdp2(reading: &mut Reading<'_>) {
    reading.guess(
        "fsdp",
        "FSDP2 is simulated as FSDP1, which needs somewhat more beside frozen weights",
    );
}

pub fn offload(reading: &mut Reading<'_>, items: &[Offload]) {
    let list = reading.stated.settings.offload.get_or_insert_default();
    *list = items.iter().copied().fold(*list, List::with);
}

pub fn uses_fsdp(plan: &Plan<'_>) -> bool {
    plan.runtime() == TRAINER && plan.zero() >= 2
}

/// The 16-bit type that a device has.
pub fn half_type(reading: &Reading<'_>) -> DType {
    if reading.cluster.main().device.entry.is_before_ampere() {
        DType::Fp16
    } else {
        DType::Bf16
    }
}

/// Batches are padded only as far as their longest sample, unless samples are packed.
pub fn guess_full_rows(reading: &mut Reading<'_>, key: &str) {
    let message = format!("every sample is taken to be `{key}` long; shorter ones need less memory and time");
    reading.guess("samples", message);
}
