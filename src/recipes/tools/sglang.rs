//! SGLang's server, as of 1.0, and the options of 0.5 that it has dropped.

use super::{Tool, engines};
use crate::error::{Result, error};
use crate::graph::DType;
use crate::recipes::draft::{Draft, Plan, Pool};
use crate::recipes::keys::Keys;
use crate::recipes::models::checkpoint_name;
use crate::recipes::reading::Reading;

pub const TOOL: Tool = Tool {
    name: "SGLang",
    trains: false,
    runtimes: &["sglang"],
    programs: "sglang serve|sglang.launch_server|sglang_router.launch_server",
    operand: Some("model_path"),
    file_option: "config",
    telling: "model_path|mem_fraction_static",
    harmless: "disaggregation_*|load_balance_method|max_queued_requests|model_impl|*_template|device",
    read,
    write,
    ..Tool::PLAIN
};

/// The options that send tokens to the ranks of their experts, which then are all of them.
const ALL_TO_ALL: &str = "enable_ep_moe|enable_deepep_moe";

fn read(reading: &mut Reading<'_>, keys: &Keys) -> Result<()> {
    reading.name_model(keys, "model_path|model")?;
    engines::read_types(reading, keys, "kv_cache_dtype")?;
    let size = |names| keys.count(names).map(|size| size.unwrap_or(1));
    // Its tensor parallelism counts all the ranks that step together.
    let tensor_names = "tp_size|tensor_parallel_size|tp";
    let (ranks, data) = (size(tensor_names)?, size("dp_size|data_parallel_size|dp")?);
    let (attention, replicas) = match keys.is_on("enable_dp_attention")? {
        true => (data, 1),
        false => (size("attn_dp_size|attention_data_parallel_size")?, data),
    };
    if !ranks.is_multiple_of(attention) {
        let error = error!(
            "{ranks} ranks do not split into {attention} groups for attention",
            help("make --tp-size a multiple of that")
        );
        return Err(error.at(keys
            .get(tensor_names)
            .map_or_else(|| TOOL.name.to_owned(), |entry| entry.place())));
    }
    let spreads = keys.is_on(ALL_TO_ALL)? | keys.text("moe_a2a_backend").is_some_and(|name| name != "none");
    let ep = size("ep_size|expert_parallel_size|ep")?.max(if spreads { ranks } else { 1 });
    let layout = [ranks / attention, attention, size("pp_size|pipeline_parallel_size|pp")?];
    engines::lay_out(reading, layout, ep, replicas)?;

    let settings = &mut reading.stated.settings;
    let of_one_group = |count: Option<u64>| count.map(|count| (count / attention).max(1));
    settings.runtime = Some("sglang".to_owned());
    settings.max_model_len = keys.count("context_length|context_len")?;
    settings.step_tokens = of_one_group(keys.limit("chunked_prefill_size")?);
    settings.step_sequences = of_one_group(keys.count("max_running_requests")?);
    settings.memory_fraction = engines::fraction(keys, "mem_fraction_static|mem_fraction|mem_frac")?;
    reading.stated.options.prefix_caching = keys.is_on("disable_radix_cache")?.then_some(false);
    if keys.number("chunked_prefill_size")? == Some(-1.0) {
        reading.guess(
            "chunked-prefill-size",
            "prompts are taken to be read in chunks of the usual size",
        );
    }
    if let Some(method) = keys.text("speculative_algorithm|speculative_algo") {
        let model = keys.text("speculative_draft_model_path|speculative_draft_model|speculative_draft");
        keys.allow("speculative_eagle_topk", "1");
        let checked = keys
            .count("speculative_num_draft_tokens")?
            .map(|tokens| (tokens - 1).max(1));
        let drafts = keys.count("speculative_num_steps")?.or(checked).unwrap_or(3);
        engines::speculate(reading, &method, drafts, model)?;
    }
    if keys.text("disaggregation_mode").is_some_and(|mode| mode != "null") {
        engines::guess_pools(reading);
    }
    keys.allow_all(&[engines::HARMLESS]);
    Ok(())
}

fn write(plan: &Plan<'_>) -> Draft {
    let (settings, attention) = (plan.settings, plan.attention_dp());
    let mut draft = Draft::new(["python", "-m", "sglang.launch_server"]);
    let options = &mut draft.options;
    options.set("--model-path", plan.checkpoint);
    options.size("--tp-size", plan.tp() * attention);
    options.size("--pp-size", plan.pp());
    let version = settings.runtime.as_deref().and_then(|spec| spec.split_once('@'));
    let is_before_1_0 =
        version.is_some_and(|(_, when)| when.starts_with("0.") || (when.contains('-') && when < "2026-12"));
    options.size(if is_before_1_0 { "--dp-size" } else { "--attn-dp-size" }, attention);
    options.switch("--enable-dp-attention", is_before_1_0 && attention > 1);
    options.size("--ep-size", plan.ep());
    options.set("--dtype", engines::type_name(plan));
    let cache = match settings.kv_precision {
        Some(DType::Fp8) => Some("fp8_e4m3"),
        Some(DType::Nvfp4) => Some("nvfp4"),
        Some(DType::Int8) => Some("int8"),
        _ => None,
    };
    options.set("--kv-cache-dtype", cache);
    let of_all_groups = |count: Option<u64>| count.map(|count| count.saturating_mul(attention));
    options.set("--context-length", settings.max_model_len);
    options.set("--max-running-requests", of_all_groups(settings.step_sequences));
    options.set("--chunked-prefill-size", of_all_groups(settings.step_tokens));
    options.set("--mem-fraction-static", engines::share(plan));
    options.switch("--disable-radix-cache", plan.options.prefix_caching == Some(false));
    if let Some(drafts) = plan.options.speculate {
        let model = plan.options.draft.as_deref().map(checkpoint_name);
        options.set(
            "--speculative-algorithm",
            if model.is_some() { "STANDALONE" } else { "EAGLE" },
        );
        options.set("--speculative-draft-model-path", model);
        options.set("--speculative-num-steps", drafts);
        options.set("--speculative-eagle-topk", 1);
        options.set("--speculative-num-draft-tokens", drafts + 1);
    }
    let mode = plan
        .pool
        .map(|pool| if pool == Pool::Prefill { "prefill" } else { "decode" });
    options.set("--disaggregation-mode", mode);
    options.size("--nnodes", engines::nodes(plan));
    let online = [
        (DType::Fp8, true, "fp8"),
        (DType::Mxfp8, true, "mxfp8"),
        (DType::Nf4, false, "bitsandbytes"),
    ];
    engines::write_quantization(plan, &mut draft, &online);
    draft.note_nodes(engines::nodes(plan), "--node-rank and --dist-init-addr");
    draft
}
