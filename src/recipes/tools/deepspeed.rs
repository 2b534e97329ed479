//! DeepSpeed's JSON config. `auto` leaves a key to the Trainer's arguments.

use super::hugging_face::{self as hf, WITH_DEEPSPEED};
use super::{Tool, megatron};
use crate::error::Result;
use crate::graph::DType;
use crate::recipes::draft::{Draft, Pairs, Plan};
use crate::recipes::keys::Keys;
use crate::recipes::reading::{Reading, Stated};
use crate::runtime::Rule;
use crate::scenario::{Extent, List, MasterWeights, Offload, Overlap};

pub const TOOL: Tool = Tool {
    name: "DeepSpeed",
    telling: "zero_optimization*|train_micro_batch_size_per_gpu|train_batch_size|bf16.enabled|fp16.enabled",
    harmless: "fp16|scheduler|optimizer.params|gradient_clipping|steps_per_print|wall_clock_breakdown|monitor_config|\
        csv_monitor|comms_*|flops_profiler|checkpoint|aio|dump_state|prescale_gradients|zero_allow_untested_optimizer|\
        zero_force_ds_cpu_optimizer|*pin_memory|*nvme_path|*16bit_weights_on_model_save|*fp16_weights_on_model_save|\
        *contiguous_gradients|*allgather_partitions|*reduce_scatter|*round_robin_gradients|*sub_group_size",
    read,
    refuses: |_| Some(&[Rule::Pipeline, Rule::ExpertParallelism, Rule::OffloadBeyondStage]),
    ..Tool::PLAIN
};

pub fn stage(keys: &Keys, key: &str) -> Result<Option<u64>> {
    keys.choice(key, &[("0|0.0", 0), ("1|1.0", 1), ("2|2.0", 2), ("3|3.0", 3)])
}

/// `devices` are the keys that say where the optimizer's state and the weights are kept.
pub fn read_stage(reading: &mut Reading<'_>, keys: &Keys, stage: u64, devices: [&str; 2]) -> Result<()> {
    let settings = &mut reading.stated.settings;
    settings.zero = Some(stage);
    settings.master_weights = Some(MasterWeights::Fp32);
    let gradients: &[Offload] = if stage >= 2 {
        &[Offload::Optimizer, Offload::Gradients]
    } else {
        &[Offload::Optimizer]
    };
    for (key, least_stage, items) in [(devices[0], 1, gradients), (devices[1], 3, &[Offload::Weights])] {
        let place = keys.choice(key, &["cpu", "nvme", "none"].map(|name| (name, name)))?;
        if place.is_some_and(|place| place != "none") && stage >= least_stage {
            hf::offload(reading, items);
        }
        if place == Some("nvme") {
            reading.guess(
                "nvme",
                "what goes to NVMe is taken to stay in the host's memory, which is faster",
            );
        }
    }
    Ok(())
}

fn read(reading: &mut Reading<'_>, keys: &Keys) -> Result<()> {
    let stage = stage(keys, "zero_optimization.stage")?
        .or(reading.stated.settings.zero)
        .unwrap_or(0);
    let devices = [
        "zero_optimization.offload_optimizer.device",
        "zero_optimization.offload_param.device",
    ];
    read_stage(reading, keys, stage, devices)?;
    if keys.is_on("zero_optimization.cpu_offload")? {
        hf::offload(reading, &[Offload::Optimizer, Offload::Gradients]);
    }
    hf::read_optimizer(reading, keys, "optimizer.type");
    let settings = &mut reading.stated.settings;
    let is_alone = !std::mem::replace(&mut settings.train, true);
    let is_megatron = matches!(
        settings.runtime.as_deref(),
        Some("megatron-core" | megatron::WITH_DEEPSPEED)
    );
    settings.runtime = Some(
        if is_megatron {
            megatron::WITH_DEEPSPEED
        } else {
            WITH_DEEPSPEED
        }
        .to_owned(),
    );
    let overlaps = keys.switch("zero_optimization.overlap_comm")?.unwrap_or(stage == 3);
    settings.overlap = Some(overlaps.then_some(Overlap::Data).into_iter().collect::<List<_>>());
    settings.shard_group = keys.limit("zero_optimization.mics_shard_size")?;
    settings.tp = keys.limit("tensor_parallel.autotp_size")?.or(settings.tp);
    settings.cp = keys.limit("sequence_parallel_size")?.or(settings.cp);
    let types = [("fp32", DType::Fp32), ("bf16", DType::Bf16), ("fp16", DType::Fp16)];
    settings.gradient_precision = keys.choice("data_types.grad_accum_dtype", &types)?;
    read_precision(reading, keys, is_alone)?;
    for (key, usual) in [
        ("*.reduce_bucket_size", 5e8),
        ("*.allgather_bucket_size", 5e8),
        ("*max_live_parameters", 1e9),
        ("*max_reuse_distance", 1e9),
    ] {
        keys.allow(key, &format!("{usual}|{usual:?}"));
    }
    read_batches(reading, keys)
}

/// `is_alone`: no recipe or launcher fills in `auto`.
fn read_precision(reading: &mut Reading<'_>, keys: &Keys, is_alone: bool) -> Result<()> {
    const SWITCHES: [(&str, DType); 2] = [
        ("bf16.enabled|bfloat16.enabled", DType::Bf16),
        ("fp16.enabled", DType::Fp16),
    ];
    let Stated { settings, guesses, .. } = &mut reading.stated;
    let mut enabled = None;
    for (key, dtype) in SWITCHES {
        let switch = keys.switch(key)?;
        enabled = enabled.or((switch == Some(true)).then_some(dtype));
        let has_trainer = settings.runtime.as_deref() == Some(WITH_DEEPSPEED);
        if switch == Some(false) && settings.precision == Some(dtype) && has_trainer {
            guesses.warn(format!(
                "DeepSpeed's config switches off {dtype} and the recipe asks for it, which the Trainer refuses; write \"auto\""
            ));
        }
    }
    if settings.precision != Some(DType::Fp8) {
        settings.precision = enabled.or(settings.precision);
    }
    if is_alone && enabled.is_none() {
        let open = SWITCHES.into_iter().find(|(key, _)| keys.is_auto(key));
        settings.precision = Some(open.map_or(DType::Fp32, |(_, dtype)| dtype));
        let why = match open {
            Some((_, dtype)) => format!("the config leaves `{dtype}` to the Trainer, and it is taken to be on"),
            None => "the config enables neither `bf16` nor `fp16`, which means fp32".to_owned(),
        };
        reading.guess("precision", format!("{why}; --precision overrides it"));
    }
    Ok(())
}

fn read_batches(reading: &mut Reading<'_>, keys: &Keys) -> Result<()> {
    let (batch, passes) = (
        keys.count("train_micro_batch_size_per_gpu")?,
        keys.count("gradient_accumulation_steps")?,
    );
    let (total, devices) = (keys.count("train_batch_size")?, reading.devices());
    let settings = &mut reading.stated.settings;
    let own_batch = settings.batch.and_then(Extent::exact);
    let differs =
        |ours: Option<u64>, theirs: Option<u64>| ours.zip(theirs).is_some_and(|(ours, theirs)| ours != theirs);
    if differs(batch, own_batch) || differs(passes, settings.accumulate) {
        let warning =
            "the batch sizes of DeepSpeed's config are not the recipe's, which the Trainer refuses; write \"auto\"";
        reading.stated.guesses.warn(warning.to_owned());
        return Ok(());
    }
    settings.accumulate = passes.or(settings.accumulate);
    let replicas = (devices / settings.tp.unwrap_or(1) / settings.cp.unwrap_or(1)).max(1);
    let of_total = total.map(|total| (total / replicas / settings.accumulate.unwrap_or(1)).max(1));
    settings.batch = batch.or(own_batch).or(of_total).map(Extent::Exactly);
    if total.is_some() {
        (settings.global_batch, settings.accumulate) = (total, None);
    }
    Ok(())
}

/// Adds a plan's config, and returns its name. Only Hugging Face's Trainer fills in `auto`.
pub fn add_file(plan: &Plan<'_>, draft: &mut Draft) -> String {
    let mut keys = Pairs::default();
    let has_trainer = plan.runtime() == WITH_DEEPSPEED;
    let size = |size: u64| {
        if has_trainer {
            "auto".into()
        } else {
            serde_json::Value::from(size)
        }
    };
    keys.set("train_micro_batch_size_per_gpu", size(plan.batch()));
    keys.set("gradient_accumulation_steps", size(plan.passes()));
    keys.set("train_batch_size", size(plan.global_batch()));
    keys.set("gradient_clipping", plan.user_file(&TOOL).is_none().then(|| size(1)));
    let precision = plan.settings.precision.unwrap_or(DType::Bf16);
    keys.set("bf16.enabled", precision == DType::Bf16 || precision.is_narrow());
    keys.set("fp16.enabled", precision == DType::Fp16);
    keys.set(
        "data_types.grad_accum_dtype",
        plan.settings.gradient_precision.map(DType::name),
    );
    keys.set("zero_optimization.stage", plan.zero());
    keys.set("zero_optimization.overlap_comm", plan.overlaps(Overlap::Data));
    let host = |item| plan.offloads(item).then_some("cpu");
    keys.set("zero_optimization.offload_optimizer.device", host(Offload::Optimizer));
    keys.set("zero_optimization.offload_param.device", host(Offload::Weights));
    keys.set(
        "zero_optimization.mics_shard_size",
        plan.shard_groups().map(|(size, _)| size),
    );
    keys.set(
        "zero_optimization.stage3_gather_16bit_weights_on_model_save",
        (plan.zero() == 3).then_some(true),
    );
    if has_trainer {
        keys.size("tensor_parallel.autotp_size", plan.tp());
        keys.switch("zero_allow_untested_optimizer", true);
    }
    draft.add_file(plan, &TOOL, "deepspeed.json", keys)
}
