//! `llama-server`, as of llama.cpp b9222.

use super::{Tool, engines};
use crate::error::Result;
use crate::graph::DType;
use crate::import::Format;
use crate::recipes::draft::{Draft, Plan};
use crate::recipes::keys::{Keys, matches};
use crate::recipes::models::{short_name, split_gguf_name};
use crate::recipes::reading::Reading;
use crate::scenario::defaults::DEFAULT_OUTPUT;
use crate::scenario::{AttentionKernel, Extent};

pub const TOOL: Tool = Tool {
    name: "llama.cpp",
    trains: false,
    runtimes: &["llama-cpp"],
    programs: "llama-server|llama-cli|llama.cpp:server*",
    harmless: "a|alias|tags|hft|hff|hf_file|offline|s|v|lv|to|temp|temperature|top_*|min_p|typical*|*_penalty|\
        repeat_last_n|dry_*|xtc_*|dynatemp_*|mirostat*|sampler*|ignore_eos|grammar*|json_schema*|*jinja|reasoning*|rea|\
        *webui*|*ui|ui_*|*slots|props|path|*_path|api_prefix|threads_http|*mmap|mlock|*direct_io|prio*|poll*|n|predict|\
        n_predict|p|prompt|keep|cb|cont_batching|*context_shift|rope_*|yarn_*|mg|main_gpu|fit|color|\
        cache_reuse|cram|cache_ram|cnv|*perf",
    read,
    write,
    ..Tool::PLAIN
};

const MODEL: &str = "m|model|hf|hfr|hf_repo";
const BATCH: &str = "b|batch_size";
/// The defaults of `-b` and `-ub`. A pass takes the smaller of the two.
const USUAL_BATCH: u64 = 2048;
const USUAL_MICRO_BATCH: u64 = 512;
const CACHE_TYPES: [(&str, DType); 9] = [
    ("f16", DType::Fp16),
    ("bf16", DType::Bf16),
    ("f32", DType::Fp32),
    ("q8_0", DType::Q8_0),
    ("q5_1", DType::Q5_1),
    ("q5_0", DType::Q5_0),
    ("q4_1", DType::Q4_1),
    ("q4_0", DType::Q4_0),
    ("iq4_nl", DType::Iq4Nl),
];

fn read(reading: &mut Reading<'_>, keys: &Keys) -> Result<()> {
    reading.name_model(keys, MODEL)?;
    let (architecture, is_gguf) = (reading.architecture()?, reading.model()?.format == Format::Gguf);
    let layers = architecture.layer_count();
    let settings = &mut reading.stated.settings;
    settings.runtime = Some("llama-cpp".to_owned());
    let (asked, most) = (keys.count("ub|ubatch_size")?, keys.count(BATCH)?);
    let tokens = asked.unwrap_or(USUAL_MICRO_BATCH).min(most.unwrap_or(USUAL_BATCH));
    settings.step_tokens = asked.or(most).map(|_| tokens);
    let on_gpu = "ngl|gpu_layers|n_gpu_layers";
    let kept = if keys.text(on_gpu).is_some_and(|text| text == "all") {
        None
    } else {
        keys.whole(on_gpu)?
    };
    settings.gpu_layers = kept.filter(|&kept| kept <= layers).map(Extent::Exactly);
    let on_host = keys
        .is_on("cmoe|cpu_moe")?
        .then_some(layers)
        .or(keys.limit("ncmoe|n_cpu_moe")?);
    settings.cpu_experts = on_host.filter(|_| architecture.labels.experts > 0);
    settings.attention = (keys.switch("fa|flash_attn")? == Some(false)).then_some(AttentionKernel::Unfused);
    let devices = reading.cluster.main().count;
    match keys.known(
        "sm|split_mode",
        &[("layer", "layer"), ("none", "none"), ("row|tensor", "tensor")],
    ) {
        Some("none") => settings.pp = Some(1),
        Some("tensor") => settings.tp = Some(devices),
        _ => {}
    }
    let never_caches = keys.is_on("no_cache_prompt")?;
    reading.stated.options.prefix_caching = never_caches.then_some(false).or(keys.switch("cache_prompt")?);
    if !is_gguf {
        read_recipe(reading, keys)?;
    }
    read_cache(reading, keys)?;
    if let Some(model) = keys.text("md|model_draft|spec_draft_model|hfd|hfrd") {
        let drafts = keys.count("spec_draft_n_max|draft|draft_n|draft_max")?.unwrap_or(16);
        engines::speculate(reading, "draft", drafts, Some(model))?;
    }
    Ok(())
}

/// A config stands in for the file, whose name then tells its types.
fn read_recipe(reading: &mut Reading<'_>, keys: &Keys) -> Result<()> {
    let entry = keys.get("hff|hf_file").or(keys.get(MODEL));
    let name = entry.map(|entry| entry.text().to_lowercase()).unwrap_or_default();
    let named = split_gguf_name(&name).1;
    let is_from_hub = keys.has("hf|hfr|hf_repo");
    let is_open = named.is_none() && reading.given.settings.weight_precision.is_none();
    if let Some(entry) = entry.filter(|_| is_open && is_from_hub && name.contains(':')) {
        return Err(entry.unfit("a tag that dryfit knows, or the nearest one in --weight-precision"));
    }
    let stored = reading.architecture()?.quantization.weights;
    let usual = if stored == Some(DType::Mxfp4) {
        DType::Mxfp4
    } else {
        DType::Q4KM
    };
    reading.stated.settings.weight_precision = named.or(is_from_hub.then_some(usual));
    let taken = match reading.stated.settings.weight_precision {
        Some(recipe) if named.is_some() && name.trim_end_matches(".gguf").ends_with(recipe.name()) => return Ok(()),
        Some(DType::Fp16 | DType::Fp32) => return Ok(()),
        Some(recipe) => recipe.name(),
        None => "the config's",
    };
    let message = format!("the name has no recipe of llama.cpp's own, so the types are taken to be {taken}");
    reading.guess(
        "weight-precision",
        format!("{message}; the .gguf file has the real ones"),
    );
    Ok(())
}

fn read_cache(reading: &mut Reading<'_>, keys: &Keys) -> Result<()> {
    let cache_type = |names| keys.choice(names, &CACHE_TYPES);
    let [of_keys, of_values] = [cache_type("ctk|cache_type_k")?, cache_type("ctv|cache_type_v")?];
    let [key_type, value_type] = [of_keys, of_values].map(|dtype| dtype.unwrap_or(DType::Fp16));
    let wider = if key_type.width() >= value_type.width() {
        key_type
    } else {
        value_type
    };
    reading.stated.settings.kv_precision = of_keys.or(of_values).map(|_| wider);
    if key_type != value_type {
        reading.guess(
            "kv-precision",
            format!("keys and values differ in type, and both are taken as {wider}"),
        );
    }
    let slots = keys.count("np|parallel")?;
    // Slots that are not counted share one cache, and others each have their part.
    let is_shared = keys.is_on("kvu|kv_unified")? || slots.is_none();
    let parts = slots.filter(|_| !is_shared).unwrap_or(1);
    let limit = reading.architecture()?.position_limit;
    let context = keys
        .whole("c|ctx_size")?
        .and_then(|tokens| if tokens == 0 { limit } else { Some(tokens) });
    let length = context.map(|tokens| (tokens / parts).max(1));
    let settings = &mut reading.stated.settings;
    (settings.step_sequences, settings.max_model_len) = (slots, length);
    match length {
        // The whole cache is taken at the start, so a run fills it.
        Some(length) if !reading.serves => {
            let output = DEFAULT_OUTPUT.min(length / 2).max(1);
            (settings.prompt, settings.output) = (Some((length - output).max(1)), Some(output));
            settings.batch = Some(Extent::Exactly(parts));
        }
        Some(_) => {
            let message =
                "it limits each request, and the cache takes the memory that is free; `dryfit run` sizes it as given";
            reading.guess("ctx-size", message);
        }
        None => {
            let message = "it is not given, so llama.cpp takes as much of the model's context as fits; only the \
                requests that are simulated are counted";
            reading.guess("ctx-size", message);
        }
    }
    Ok(())
}

fn write(plan: &Plan<'_>) -> Draft {
    let (settings, mut draft) = (plan.settings, Draft::new(["llama-server"]));
    write_model(plan, &mut draft);
    let options = &mut draft.options;
    let batch = settings.batch.and_then(Extent::exact);
    let slots = settings.step_sequences.or(batch.filter(|&batch| batch > 1));
    let request = settings.prompt.zip(settings.output).filter(|_| batch.is_some());
    let length = settings
        .max_model_len
        .or(request.map(|(prompt, output)| prompt + output));
    options.set(
        "--ctx-size",
        length.map(|length| length.saturating_mul(slots.unwrap_or(1))),
    );
    options.set("--parallel", slots);
    let all = plan.architecture.layer_count() + 1;
    options.set(
        "--n-gpu-layers",
        settings.gpu_layers.and_then(Extent::exact).unwrap_or(all),
    );
    options.set("--n-cpu-moe", settings.cpu_experts);
    options.set("--ubatch-size", settings.step_tokens);
    // A recipe's own `-b` would cap the other too.
    let has_cap = (plan.parts.iter().flat_map(|part| &part.keys)).any(|key| matches(BATCH, key));
    options.set(
        "--batch-size",
        settings.step_tokens.filter(|&tokens| has_cap || tokens > USUAL_BATCH),
    );
    let cache = CACHE_TYPES
        .iter()
        .find(|(_, dtype)| Some(*dtype) == settings.kv_precision);
    for option in ["--cache-type-k", "--cache-type-v"] {
        options.set(option, cache.map(|&(name, _)| name));
    }
    options.set(
        "--flash-attn",
        (settings.attention == Some(AttentionKernel::Unfused)).then_some("off"),
    );
    let is_single = plan.devices > 1 && settings.tp.or(settings.pp).is_some() && plan.replica_devices() == 1;
    options.set(
        "--split-mode",
        (plan.tp() > 1).then_some("tensor").or(is_single.then_some("none")),
    );
    options.switch("--no-cache-prompt", plan.options.prefix_caching == Some(false));
    options.set("--model-draft", plan.options.draft.as_deref());
    options.set("--spec-draft-n-max", plan.options.speculate);
    draft
}

fn write_model(plan: &Plan<'_>, draft: &mut Draft) {
    let (name, wanted) = (plan.checkpoint, plan.settings.weight_precision);
    let spelled = |recipe: DType| match recipe {
        DType::Fp16 => "F16".to_owned(),
        DType::Fp32 => "F32".to_owned(),
        other => other.name().to_uppercase(),
    };
    let is_file = name.ends_with(".gguf") || plan.model.path.as_deref() == Some(name.as_ref());
    let is_gguf = plan.model.format == Format::Gguf || name.to_lowercase().contains("gguf");
    let (stem, own) = if is_gguf { split_gguf_name(name) } else { (name, None) };
    match wanted.filter(|&recipe| Some(recipe) != own) {
        None if is_gguf => draft.options.set(if is_file { "--model" } else { "--hf-repo" }, name),
        Some(recipe) if is_gguf && !is_file => draft.options.set("--hf-repo", format!("{stem}:{}", spelled(recipe))),
        recipe => {
            let recipe = spelled(recipe.unwrap_or(plan.architecture.dtype));
            let file = format!("{}-{recipe}.gguf", short_name(stem));
            draft.note(format!("{file} is the model as `llama-quantize` makes it for {recipe}"));
            draft.options.set("--model", file);
        }
    }
}
