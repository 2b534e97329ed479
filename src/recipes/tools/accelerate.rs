//! A config of `accelerate launch`, or its options.

use super::hugging_face::{self as hf, TRAINER, WITH_DEEPSPEED};
use super::{Tool, deepspeed};
use crate::error::Result;
use crate::graph::DType;
use crate::recipes::draft::{Draft, Pairs, Plan};
use crate::recipes::keys::Keys;
use crate::recipes::reading::Reading;
use crate::scenario::Offload;

pub const TOOL: Tool = Tool {
    name: "accelerate",
    file_option: "config_file",
    telling: "compute_environment|distributed_type|num_processes|fsdp_config.*|deepspeed_config.*",
    harmless: "compute_environment|machine_rank|num_machines|main_*|rdzv_*|same_network|gpu_ids|multi_gpu|program|m|\
        module|enable_cpu_affinity|*zero3_init_flag|*zero3_save_16bit_model|*gradient_clipping|*deepspeed_hostfile|\
        *deepspeed_multinode_launcher|*nvme_path|CUDA_*|HF_*|NCCL_*|WANDB_*",
    read,
    ..Tool::PLAIN
};

fn read(reading: &mut Reading<'_>, keys: &Keys) -> Result<()> {
    let is_alone = !std::mem::replace(&mut reading.stated.settings.train, true);
    reading.stated.devices = keys.count("num_processes")?.or(reading.stated.devices);
    let settings = &mut reading.stated.settings;
    settings.runtime.get_or_insert_with(|| TRAINER.to_owned());
    let types = [
        ("bf16", DType::Bf16),
        ("fp16", DType::Fp16),
        ("fp8", DType::Fp8),
        ("no|false", DType::Fp32),
    ];
    let precision = keys.choice("mixed_precision", &types)?;
    // The Trainer's own arguments decide, where there are any.
    if is_alone {
        settings.precision = precision;
    }
    let size = |axis: &str| keys.count(&format!("*parallelism_config_{axis}_size"));
    settings.tp = size("tp")?.or(keys.count("tp_config.tp_size")?).or(settings.tp);
    settings.cp = size("cp")?.or(settings.cp);
    if let (Some(shards), Some(2..)) = (size("dp_shard")?, size("dp_replicate")?) {
        settings.shard_group = Some(shards.saturating_mul(settings.cp.unwrap_or(1)));
    }
    let kinds = [("fsdp", "fsdp"), ("deepspeed", "deepspeed"), ("multi_*|no", "plain")];
    let kind = keys.known("distributed_type", &kinds);
    if kind == Some("fsdp") || keys.is_on("use_fsdp")? {
        hf::read_fsdp(reading, keys, &[], "*fsdp_")?;
        if keys.count("*fsdp_version")? == Some(2) {
            hf::guess_fsdp2(reading);
        }
    }
    if kind == Some("deepspeed") || keys.is_on("use_deepspeed")? {
        read_deepspeed(reading, keys)?;
    }
    keys.allow_all(&[hf::HARMLESS_TO_FSDP]);
    Ok(())
}

fn read_deepspeed(reading: &mut Reading<'_>, keys: &Keys) -> Result<()> {
    let passes = keys.count("*gradient_accumulation_steps")?;
    let settings = &mut reading.stated.settings;
    settings.accumulate = settings.accumulate.or(passes);
    settings.runtime = Some(WITH_DEEPSPEED.to_owned());
    let key = if keys.has("deepspeed_config_file") {
        "deepspeed_config_file"
    } else {
        "deepspeed_config.deepspeed_config_file"
    };
    if !reading.include(&deepspeed::TOOL, keys, key)? {
        let stage = deepspeed::stage(keys, "*zero_stage")?.unwrap_or(2);
        deepspeed::read_stage(
            reading,
            keys,
            stage,
            ["*offload_optimizer_device", "*offload_param_device"],
        )?;
    }
    Ok(())
}

/// Adds the config that starts a plan's processes, with FSDP if it shards. Returns its name.
pub fn add_file(plan: &Plan<'_>, draft: &mut Draft) -> String {
    let mut keys = Pairs::default();
    let plain = if plan.devices > 1 { "MULTI_GPU" } else { "NO" };
    keys.set("compute_environment", "LOCAL_MACHINE");
    keys.set("distributed_type", if hf::uses_fsdp(plan) { "FSDP" } else { plain });
    let precision = match plan.settings.precision {
        Some(DType::Fp32 | DType::Tf32) => "no",
        Some(DType::Fp16) => "fp16",
        _ => "bf16",
    };
    keys.set("mixed_precision", precision);
    keys.set("num_machines", plan.nodes());
    keys.set("num_processes", plan.devices);
    if hf::uses_fsdp(plan) {
        // FSDP2 has one key for both stages, and takes its groups from elsewhere.
        let has_own_switch = plan
            .parts
            .iter()
            .any(|part| part.tool == &TOOL && part.keys.iter().any(|key| key.ends_with("reshard_after_forward")));
        keys.set("fsdp_config.fsdp_auto_wrap_policy", "TRANSFORMER_BASED_WRAP");
        if has_own_switch {
            keys.set("fsdp_config.fsdp_version", 2);
            keys.set("fsdp_config.fsdp_reshard_after_forward", plan.zero() == 3);
        } else {
            let strategy = match (plan.zero(), plan.shard_groups().is_some()) {
                (3, false) => "FULL_SHARD",
                (3, true) => "HYBRID_SHARD",
                (_, false) => "SHARD_GRAD_OP",
                (_, true) => "HYBRID_SHARD_ZERO2",
            };
            keys.set("fsdp_config.fsdp_version", 1);
            keys.set("fsdp_config.fsdp_sharding_strategy", strategy);
            keys.set("fsdp_config.fsdp_use_orig_params", true);
        }
        keys.set("fsdp_config.fsdp_offload_params", plan.offloads(Offload::Weights));
    }
    draft.add_file(plan, &TOOL, "accelerate.yaml", keys)
}
