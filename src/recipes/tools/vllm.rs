//! `vllm serve`, as of vLLM 0.36.

use serde_json::json;

use super::{Tool, engines};
use crate::error::Result;
use crate::graph::DType;
use crate::recipes::draft::{Draft, Plan};
use crate::recipes::keys::Keys;
use crate::recipes::models::checkpoint_name;
use crate::recipes::reading::Reading;
use crate::scenario::defaults::{DEFAULT_OUTPUT, DEFAULT_PROMPT};

pub const TOOL: Tool = Tool {
    name: "vLLM",
    trains: false,
    runtimes: &["vllm"],
    programs: "vllm serve|vllm.entrypoints.*|vllm-openai*",
    operand: Some("model"),
    file_option: "config",
    telling: "tensor_parallel_size|max_model_len|gpu_memory_utilization|max_num_seqs",
    harmless: "enable_chunked_prefill|async_scheduling|data_parallel_*|config_format|model_impl|swap_space|n|r|\
        *.rejection_sample_method|prefix_caching_hash_algo|mm_processor_cache_*|enable_prompt_embeds",
    read,
    write,
    ..Tool::PLAIN
};

fn read(reading: &mut Reading<'_>, keys: &Keys) -> Result<()> {
    reading.name_model(keys, "model")?;
    engines::read_types(reading, keys, "kv_cache_dtype")?;
    let length = keys.count("max_model_len")?;
    // `auto` or -1.
    reading.stated.fits_context =
        length.is_none() && keys.has("max_model_len") && reading.given.settings.max_model_len.is_none();
    // A server is held to the model's limit anyway, and a run only to one that is given.
    let limit = reading
        .model()?
        .architecture
        .as_ref()
        .and_then(|own| own.position_limit);
    let limit = limit
        .filter(|&limit| !reading.serves && !reading.stated.fits_context && limit >= DEFAULT_PROMPT + DEFAULT_OUTPUT);
    let settings = &mut reading.stated.settings;
    settings.runtime = Some("vllm".to_owned());
    settings.max_model_len = length.or(limit);
    settings.step_tokens = keys.count("max_num_batched_tokens")?;
    settings.step_sequences = keys.count("max_num_seqs")?;
    settings.memory_fraction = engines::fraction(keys, "gpu_memory_utilization|device_memory_utilization")?;
    let never_caches = keys.is_on("no_enable_prefix_caching|disable_prefix_caching")?;
    reading.stated.options.prefix_caching = never_caches.then_some(false).or(keys.switch("enable_prefix_caching")?);

    let size = |names| keys.count(names).map(|size| size.unwrap_or(1));
    let [tp, pp] = [
        size("tensor_parallel_size|tensor_parallel|tp")?,
        size("pipeline_parallel_size|pp")?,
    ];
    let data = size("data_parallel_size|dp")?;
    // The ranks of a model with experts step together. Those of a dense one are separate replicas.
    let has_experts = reading
        .model()?
        .architecture
        .as_ref()
        .is_some_and(|own| own.labels.experts > 0);
    let (attention, replicas) = if has_experts { (data, 1) } else { (1, data) };
    let ep = if keys.is_on("enable_expert_parallel|ep")? {
        tp.saturating_mul(attention)
    } else {
        1
    };
    engines::lay_out(reading, [tp, attention, pp], ep, replicas)?;

    let spelled = |key: &str, flag: &str| format!("speculative_config.{key}|sc.{key}|{flag}");
    let drafts = keys.count(&spelled("num_speculative_tokens", "spec_tokens|num_speculative_tokens"))?;
    let (method, model) = (
        keys.text(&spelled("method", "spec_method")),
        keys.text(&spelled("model", "spec_model|speculative_model")),
    );
    if drafts.is_some() || method.is_some() {
        engines::speculate(
            reading,
            method.as_deref().unwrap_or("draft_model"),
            drafts.unwrap_or(1),
            model,
        )?;
    }
    if keys.section("kv_transfer_config").is_some() {
        engines::guess_pools(reading);
    }
    keys.allow_all(&[engines::HARMLESS]);
    Ok(())
}

fn write(plan: &Plan<'_>) -> Draft {
    let (settings, mut draft) = (plan.settings, Draft::new(["vllm", "serve", plan.checkpoint]));
    let options = &mut draft.options;
    options.size("--tensor-parallel-size", plan.tp());
    options.size("--pipeline-parallel-size", plan.pp());
    options.size("--data-parallel-size", plan.attention_dp());
    options.switch("--enable-expert-parallel", plan.ep() > 1);
    options.set("--dtype", engines::type_name(plan));
    let cache = match settings.kv_precision {
        Some(DType::Fp8) => Some("fp8"),
        Some(DType::Nvfp4) => Some("nvfp4"),
        Some(DType::Int8) => Some("int8_per_token_head"),
        Some(DType::Int4) => Some("int4_per_token_head"),
        _ => None,
    };
    options.set("--kv-cache-dtype", cache);
    let length = settings
        .max_model_len
        .filter(|&length| Some(length) != plan.architecture.position_limit);
    options.set(
        "--max-model-len",
        if plan.fits_context {
            json!("auto")
        } else {
            json!(length)
        },
    );
    options.set("--max-num-seqs", settings.step_sequences);
    options.set("--max-num-batched-tokens", settings.step_tokens);
    options.set("--gpu-memory-utilization", engines::share(plan));
    options.switch("--enable-prefix-caching", plan.options.prefix_caching == Some(true));
    options.switch("--no-enable-prefix-caching", plan.options.prefix_caching == Some(false));
    let speculation = plan.options.speculate.map(|drafts| match &plan.options.draft {
        Some(model) => {
            json!({ "method": "draft_model", "model": checkpoint_name(model), "num_speculative_tokens": drafts })
        }
        None => json!({ "method": "mtp", "num_speculative_tokens": drafts }),
    });
    options.set("--speculative-config", speculation);
    let connector = plan
        .pool
        .map(|_| json!({ "kv_connector": "NixlConnector", "kv_role": "kv_both" }));
    options.set("--kv-transfer-config", connector);
    options.size("--nnodes", engines::nodes(plan));
    let online = [
        (DType::Fp8, true, "fp8"),
        (DType::Mxfp8, true, "mxfp8"),
        (DType::Int8, false, "int8_per_channel_weight_only"),
        (DType::Nvfp4, false, "nvfp4_weight_only"),
    ];
    engines::write_quantization(plan, &mut draft, &online);
    draft.note_nodes(
        engines::nodes(plan),
        "--node-rank and --master-addr, and --headless on all but the first",
    );
    draft
}
