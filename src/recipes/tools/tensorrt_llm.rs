//! `trtllm-serve`, with the YAML file of its further options.

use super::{Tool, engines};
use crate::error::Result;
use crate::graph::DType;
use crate::recipes::draft::{Draft, Pairs, Plan};
use crate::recipes::keys::Keys;
use crate::recipes::models::checkpoint_name;
use crate::recipes::reading::Reading;

pub const TOOL: Tool = Tool {
    name: "TensorRT-LLM",
    trains: false,
    runtimes: &["tensorrt-llm"],
    programs: "trtllm-serve serve|trtllm-serve",
    operand: Some("model"),
    file_option: "config|extra_llm_api_options",
    telling: "kv_cache_config.*|enable_attention_dp|cuda_graph_config*",
    harmless: "enable_chunked_prefill|num_*_workers|num_serve_frontends|print_iter_log|cuda_graph_config|server_role|\
        metadata_server_config_file|fail_fast_*",
    read,
    write,
    ..Tool::PLAIN
};

fn read(reading: &mut Reading<'_>, keys: &Keys) -> Result<()> {
    reading.name_model(keys, "model")?;
    engines::read_types(reading, keys, "kv_cache_dtype|kv_cache_config.dtype")?;
    keys.allow("backend", "pytorch");
    keys.allow("max_beam_width", "1");
    let settings = &mut reading.stated.settings;
    settings.runtime = Some("tensorrt-llm".to_owned());
    settings.max_model_len = keys.count("max_seq_len")?;
    settings.step_tokens = keys.count("max_num_tokens")?;
    settings.step_sequences = keys.count("max_batch_size")?;
    settings.memory_fraction = engines::fraction(keys, "*free_gpu_memory_fraction")?;
    reading.stated.options.prefix_caching = keys.switch("kv_cache_config.enable_block_reuse")?;
    let size = |names| keys.count(names).map(|size| size.unwrap_or(1));
    let (ranks, pp) = (
        size("tensor_parallel_size|tp_size")?,
        size("pipeline_parallel_size|pp_size")?,
    );
    let layout = if keys.is_on("enable_attention_dp")? {
        [1, ranks, pp]
    } else {
        [ranks, 1, pp]
    };
    engines::lay_out(reading, layout, size("moe_expert_parallel_size|ep_size")?, 1)?;
    if let Some(method) = keys.text("speculative_config.decoding_type") {
        let drafts = size("speculative_config.max_draft_len|speculative_config.num_nextn_predict_layers")?;
        engines::speculate(
            reading,
            &method,
            drafts,
            keys.text("speculative_config.speculative_model*"),
        )?;
    }
    if keys.section("cache_transceiver_config").is_some() {
        engines::guess_pools(reading);
    }
    keys.allow_all(&[engines::HARMLESS]);
    Ok(())
}

fn write(plan: &Plan<'_>) -> Draft {
    let (settings, mut draft) = (plan.settings, Draft::new(["trtllm-serve", plan.checkpoint]));
    let options = &mut draft.options;
    options.size("--tp_size", plan.tp() * plan.attention_dp());
    options.size("--pp_size", plan.pp());
    options.size("--ep_size", plan.ep());
    options.switch("--enable_attention_dp", plan.attention_dp() > 1);
    let cache = settings
        .kv_precision
        .filter(|dtype| [DType::Fp8, DType::Nvfp4].contains(dtype));
    options.set("--kv_cache_dtype", cache.map(DType::name));
    options.set("--max_seq_len", settings.max_model_len);
    options.set("--max_batch_size", settings.step_sequences);
    options.set("--max_num_tokens", settings.step_tokens);
    options.set("--kv_cache_free_gpu_memory_fraction", engines::share(plan));
    // Without it, a prompt that is longer than a step is refused.
    options.switch("--enable_chunked_prefill", true);
    let mut keys = Pairs::default();
    keys.set("dtype", engines::type_name(plan));
    keys.set("kv_cache_config.enable_block_reuse", plan.options.prefix_caching);
    if let Some(drafts) = plan.options.speculate {
        let model = plan.options.draft.as_deref().map(checkpoint_name);
        keys.set(
            "speculative_config.decoding_type",
            if model.is_some() { "DraftTarget" } else { "MTP" },
        );
        keys.set("speculative_config.speculative_model", model);
        keys.set("speculative_config.max_draft_len", drafts);
    }
    keys.set("cache_transceiver_config.backend", plan.pool.map(|_| "DEFAULT"));
    if !keys.0.is_empty() || plan.user_file(&TOOL).is_some() {
        let file = draft.add_file(plan, &TOOL, "trtllm.yaml", keys);
        draft.options.set("--extra_llm_api_options", file);
    }
    if let Some((dtype, _)) = engines::narrowing(plan) {
        engines::note_checkpoint(plan, &mut draft, dtype);
    }
    draft.note_nodes(engines::nodes(plan), "`trtllm-llmapi-launch` under MPI or Slurm");
    draft
}
