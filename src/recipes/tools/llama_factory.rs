//! LLaMA-Factory 0.9.5.

use super::hugging_face::{self as hf, TRAINER, WITH_DEEPSPEED};
use super::{Tool, accelerate, deepspeed};
use crate::error::{Result, error};
use crate::graph::DType;
use crate::recipes::draft::{Draft, Pairs, Plan};
use crate::recipes::keys::Keys;
use crate::recipes::reading::Reading;
use crate::runtime::{LossKind, Rule};
use crate::scenario::{AttentionKernel, Extent, MasterWeights, Method, Offload, Optimizer, Recompute, Settings};
use crate::transform::LoraTarget;

const UNSLOTH: &str = "unsloth";

pub const TOOL: Tool = Tool {
    name: "LLaMA-Factory",
    runtimes: &[TRAINER, WITH_DEEPSPEED, UNSLOTH],
    programs: "llamafactory-cli train|lmf train|src/train.py",
    operand: Some("config"),
    file_option: "config",
    telling: "model_name_or_path|finetuning_type|cutoff_len",
    harmless: "template|max_samples|val_size|overwrite_*|preprocessing_*|plot_loss|train_on_prompt|mask_history|\
        buffer_size|mix_strategy|interleave_probs|tool_format|default_system|*_thinking|tokenized_path|resize_vocab|\
        *special_tokens*|add_tokens|adapter_name_or_path|create_new_adapter|pissa_*|pref_ftx|pref_bco_weight|\
        moe_aux_loss_coef|rope_scaling|print_param_status|disable_shuffling|use_*_loss|compute_accuracy|do_predict|\
        predict_with_generate|gradient_checkpointing*|*_min_pixels|fp8_backend|placement_strategy|resources_per_worker",
    read,
    write,
    refuses,
    ..Tool::PLAIN
};

/// Those of TRL's scripts, whose defaults differ.
const FOREIGN_KEYS: &str = "dataset_name|dataset_mixer*|use_peft|lora_r|max_seq_length";

fn refuses(settings: &Settings) -> Option<&'static [Rule]> {
    use Rule::*;
    match settings.runtime.as_deref()? {
        WITH_DEEPSPEED => Some(&[
            Pipeline,
            ContextParallelism,
            ExpertParallelism,
            SplitQuantizedWeights,
            OffloadBeyondStage,
        ]),
        TRAINER => Some(&[
            TensorParallelism,
            Pipeline,
            ContextParallelism,
            ExpertParallelism,
            OptimizerSharding,
            PartialOffload,
        ]),
        _ => None,
    }
}

const STAGES: [&str; 6] = ["pt", "sft", "rm", "ppo", "dpo", "kto"];

fn read(reading: &mut Reading<'_>, keys: &Keys) -> Result<()> {
    if let Some(entry) = keys.get(FOREIGN_KEYS) {
        let help = "dryfit reads no config of TRL; give its settings as flags, with --runtime hf-trainer";
        return Err(error!("LLaMA-Factory has no such key", help("{help}")).at(entry.place()));
    }
    reading.name_model(keys, "model_name_or_path")?;
    let has_unsloth = keys.is_on("use_unsloth")?;
    let settings = &mut reading.stated.settings;
    settings.train = true;
    settings.runtime = Some(if has_unsloth { UNSLOTH } else { TRAINER }.to_owned());
    settings.seq = Some(Extent::Exactly(keys.count("cutoff_len")?.unwrap_or(2048)));
    settings.batch = Some(Extent::Exactly(keys.count("per_device_train_batch_size")?.unwrap_or(8)));
    settings.accumulate = keys.count("gradient_accumulation_steps")?.or(Some(1));
    settings.epochs = keys
        .number("num_train_epochs")?
        .filter(|&epochs| epochs > 0.0)
        .or(Some(3.0));
    let recomputes = !keys.is_on("disable_gradient_checkpointing")?;
    settings.recompute = Some(if recomputes { Recompute::Full } else { Recompute::None });
    let has_liger = keys.is_on("enable_liger_kernel")? || has_unsloth;
    let stage = keys.choice("stage", &STAGES.map(|name| (name, name)))?.unwrap_or("sft");
    // The other stages need the logits.
    let hides_logits = has_liger && ["pt", "sft"].contains(&stage);
    settings.loss = Some(if hides_logits {
        LossKind::FusedLinear
    } else {
        LossKind::Plain
    });
    settings.fused_kernels = Some(has_liger);
    let is_eager = keys.text("flash_attn").is_some_and(|name| name == "disabled");
    settings.attention = is_eager.then_some(AttentionKernel::Unfused);
    reading.stated.steps = keys.limit("max_steps")?;
    reading.stated.devices = keys.count("ray_num_workers")?.or(reading.stated.devices);
    if keys.is_on("use_unsloth_gc")? || has_unsloth {
        hf::offload(reading, &[Offload::Activations]);
    }
    if !(keys.switch("packing")?.unwrap_or(stage == "pt") | keys.is_on("neat_packing")?) {
        hf::guess_full_rows(reading, "cutoff_len");
    }
    if !keys.is_on("do_train")? {
        reading.guess(
            "do_train",
            "it is not set, and a training step is simulated all the same",
        );
    }
    hf::read_optimizer(reading, keys, "optim");
    if keys.is_on("use_muon")? {
        reading.stated.settings.optimizer = Some(Optimizer::Muon);
    }
    read_tuning(reading, keys)?;
    read_precision(reading, keys)?;
    read_stage(reading, keys, stage);
    let options = keys.list("fsdp");
    if !options.is_empty() {
        hf::read_fsdp(reading, keys, &options, "fsdp_config.*")?;
    }
    reading.include(&deepspeed::TOOL, keys, "deepspeed")?;
    keys.allow_all(&[hf::HARMLESS, hf::HARMLESS_TO_FSDP]);
    Ok(())
}

fn read_tuning(reading: &mut Reading<'_>, keys: &Keys) -> Result<()> {
    let kind = keys.choice(
        "finetuning_type",
        &["lora", "full", "freeze", "oft"].map(|name| (name, name)),
    )?;
    let (rank, modules) = (keys.count("lora_rank")?, keys.list("lora_target"));
    let dropout = hf::lora_dropout(keys)?;
    let embeddings = hf::saves_embeddings(&keys.list("additional_target")).then_some(LoraTarget::Embeddings);
    match kind.unwrap_or("lora") {
        "full" => return Ok(()),
        "freeze" => {
            reading.guess("finetuning_type", "`freeze` is simulated as `full`, which needs more");
            return Ok(());
        }
        "oft" => reading.guess("finetuning_type", "`oft` is simulated as LoRA"),
        _ => {}
    }
    hf::read_lora_targets(reading, &modules, embeddings.as_slice());
    let is_bitsandbytes = keys
        .text("quantization_method")
        .is_none_or(|name| name.starts_with('b'));
    let four = if is_bitsandbytes { DType::Nf4 } else { DType::Int4 };
    let widths = [
        ("8", DType::Int8),
        ("6", DType::Int6),
        ("5", DType::Int5),
        ("4", four),
        ("3", DType::Int3),
        ("2", DType::Int2),
    ];
    let settings = &mut reading.stated.settings;
    settings.lora = rank.or(Some(8));
    settings.lora_dropout = dropout;
    settings.weight_precision = keys.choice("quantization_bit", &widths)?;
    keys.get("quantization_type");
    if keys.switch("double_quantization")? == Some(false) {
        reading.guess(
            "double_quantization",
            "it is taken to be on, which saves 0.37 bits a weight",
        );
    }
    Ok(())
}

fn read_precision(reading: &mut Reading<'_>, keys: &Keys) -> Result<()> {
    let is_pure = keys.is_on("pure_bf16")?;
    let types = [
        (keys.is_on("fp8")?, DType::Fp8),
        (keys.is_on("bf16")? || is_pure, DType::Bf16),
        (keys.is_on("fp16")?, DType::Fp16),
    ];
    let wide = if keys.is_on("tf32")? { DType::Tf32 } else { DType::Fp32 };
    let settings = &mut reading.stated.settings;
    // It widens the weights that it trains, so without autocast they compute in fp32.
    let usual = settings.lora.is_none().then_some(wide);
    settings.precision = types
        .into_iter()
        .find_map(|(is_on, dtype)| is_on.then_some(dtype))
        .or(usual);
    settings.master_weights = Some(if is_pure {
        MasterWeights::None
    } else {
        MasterWeights::Fp32
    });
    Ok(())
}

fn read_stage(reading: &mut Reading<'_>, keys: &Keys, stage: &str) {
    let loss = keys
        .text("pref_loss")
        .filter(|loss| ["orpo", "simpo"].contains(&loss.as_str()));
    let settings = &mut reading.stated.settings;
    match (stage, loss) {
        ("pt" | "sft", _) => {}
        ("dpo", None) => settings.method = Some(Method::Dpo),
        ("ppo", _) => {
            (settings.method, settings.rollouts) = (Some(Method::Grpo), Some(1));
            reading.guess(
                "stage",
                "`ppo` is simulated as GRPO, with no reward model and no value head",
            );
        }
        (stage, loss) => {
            settings.method = Some(Method::Dpo);
            let name = loss.as_deref().unwrap_or(stage);
            reading.guess(
                "stage",
                format!("`{name:.40}` is simulated as DPO, with pairs and a reference model"),
            );
        }
    }
}

fn write(plan: &Plan<'_>) -> Draft {
    let (settings, mut draft, mut keys) = (plan.settings, Draft::default(), Pairs::default());
    let has_unsloth = plan.runtime() == UNSLOTH;
    keys.set("model_name_or_path", plan.checkpoint);
    keys.set(
        "stage",
        if settings.method == Some(Method::Dpo) {
            "dpo"
        } else {
            "sft"
        },
    );
    keys.set("do_train", true);
    keys.set("finetuning_type", if settings.lora.is_some() { "lora" } else { "full" });
    if let Some(rank) = settings.lora {
        let targets = hf::lora_targets(settings);
        let modules = if targets.has(LoraTarget::All) {
            vec!["all"]
        } else {
            hf::lora_modules(targets)
        };
        keys.set("lora_rank", rank);
        hf::write_lora_dropout(settings, &mut keys);
        keys.set("lora_target", modules.join(","));
        keys.set(
            "additional_target",
            targets.has(LoraTarget::Embeddings).then_some("embed_tokens,lm_head"),
        );
        let narrow = settings.weight_precision.filter(|dtype| dtype.is_narrow());
        keys.set(
            "quantization_bit",
            narrow.map(|dtype| if dtype.width() < 1.0 { 4 } else { 8 }),
        );
    }
    keys.set("cutoff_len", plan.seq());
    keys.set("per_device_train_batch_size", plan.batch());
    keys.set("gradient_accumulation_steps", plan.passes());
    let precision = settings.precision.unwrap_or(DType::Bf16);
    keys.switch("bf16", precision == DType::Bf16 || precision.is_narrow());
    keys.switch("fp16", precision == DType::Fp16);
    keys.switch("fp8", precision.is_narrow());
    keys.switch("tf32", precision == DType::Tf32);
    keys.switch(
        "pure_bf16",
        precision == DType::Bf16 && settings.master_weights == Some(MasterWeights::None),
    );
    keys.set("optim", hf::optimizer_name(plan));
    keys.switch("use_muon", settings.optimizer == Some(Optimizer::Muon));
    keys.set(
        "disable_gradient_checkpointing",
        settings.recompute.is_none_or(|mode| mode == Recompute::None),
    );
    keys.set(
        "flash_attn",
        (settings.attention == Some(AttentionKernel::Unfused)).then_some("disabled"),
    );
    let needs_liger = settings.fused_kernels == Some(true) || settings.loss.is_some_and(|loss| loss != LossKind::Plain);
    keys.switch("use_unsloth", has_unsloth);
    keys.switch("enable_liger_kernel", needs_liger && !has_unsloth);
    keys.switch("use_unsloth_gc", plan.offloads(Offload::Activations) && !has_unsloth);
    if plan.runtime() == WITH_DEEPSPEED {
        keys.set("deepspeed", deepspeed::add_file(plan, &mut draft));
    }
    let file = draft.add_file(plan, &TOOL, "llama-factory.yaml", keys);
    if hf::uses_fsdp(plan) || plan.user_file(&accelerate::TOOL).is_some() {
        let config = accelerate::add_file(plan, &mut draft);
        let words = ["accelerate", "launch", "--config_file", &config, "src/train.py", &file];
        draft.program = words.map(str::to_owned).to_vec();
        draft.note_nodes(plan.nodes(), "accelerate's --machine_rank and --main_process_ip");
    } else {
        // DeepSpeed needs a launcher, which one device would not get.
        let forced = (plan.runtime() == WITH_DEEPSPEED && plan.devices == 1).then_some(["env", "FORCE_TORCHRUN=1"]);
        let words = forced.into_iter().flatten().chain(["llamafactory-cli", "train", &file]);
        draft.program = words.map(str::to_owned).collect();
        draft.note_nodes(plan.nodes(), "the variables NNODES, NODE_RANK and MASTER_ADDR");
    }
    if plan.user_file(&TOOL).is_none() {
        draft.note("add your `dataset`, `template` and `output_dir` to the recipe");
    }
    draft
}
