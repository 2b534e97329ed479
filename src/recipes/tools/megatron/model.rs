//! The options by which Megatron describes a model. They become the keys of the family `megatron`.

use serde_json::Value;

use crate::error::{Result, bail, error};
use crate::import::transformer::{Architecture, presets};
use crate::import::{Binding, Model};
use crate::recipes::draft::{Draft, Pairs, Plan};
use crate::recipes::keys::{Keys, Origin, matches};
use crate::recipes::reading::Reading;
use crate::recipes::{models, words};
use crate::units::show;

/// Each size: its option, its key in the family, and the definition that every family has for it.
type Size = (&'static str, &'static str, &'static str);
const SIZES: [Size; 3] = [
    ("num_layers", "layers", "depth"),
    ("hidden_size", "hidden", "hidden"),
    ("num_attention_heads", "heads", "heads"),
];
const EXPERT_SIZES: [Size; 2] = [
    ("moe_ffn_hidden_size", "expert_ffn", "expert_inner"),
    ("moe_shared_expert_intermediate_size", "shared_ffn", "shared_inner"),
];
/// With Megatron's defaults.
const LATENT_SIZES: [(Size, Option<u64>); 5] = [
    (("q_lora_rank", "q_lora_rank", "query_rank"), None),
    (("kv_lora_rank", "kv_lora_rank", "kv_rank"), Some(32)),
    (("qk_head_dim", "qk_nope_head_dim", "plain_size"), Some(128)),
    (("qk_pos_emb_head_dim", "qk_rope_head_dim", "turned_size"), Some(64)),
    (("v_head_dim", "v_head_dim", "value_size"), Some(128)),
];
const VOCABULARIES: &[(&str, u64)] = &[("gpt2bpetokenizer", 50_257), ("llama2tokenizer", 32_000)];
/// Between the parameters of a model and of Megatron's description of it. Padding the vocabulary takes less.
const TOLERANCE: f64 = 0.005;

pub fn read(reading: &mut Reading<'_>, keys: &Keys) -> Result<()> {
    match describe(keys) {
        Ok((spec, guess)) if !reading.has_own_model() => {
            reading.stated.model = Some(spec);
            guess
                .into_iter()
                .for_each(|message| reading.guess("vocab-size", message));
        }
        Err(error) if !reading.has_own_model() => return Err(error.at(words::PLACE)),
        // The user's own model replaces them.
        _ => keys.allow_all(&["hybrid_*|spec"]),
    }
    Ok(())
}

/// The name of the model that the options describe, and a guess about its vocabulary.
fn describe(keys: &Keys) -> Result<(String, Option<&'static str>)> {
    const HELP: &str = "give it, or name the model before --from-command";
    if keys.has("hybrid_*pattern") {
        bail!(
            "a hybrid of layers cannot be read from options",
            help("name the model before --from-command")
        );
    }
    let mut family = Pairs::default();
    let sizes = SIZES.map(|(option, ..)| keys.count(option));
    for ((option, key, _), size) in SIZES.into_iter().zip(sizes) {
        let missing = || error!("--{} is missing", option.replace('_', "-"), help("{HELP}"));
        family.set(key, size?.ok_or_else(missing)?);
    }
    let hidden = keys.count("hidden_size")?.unwrap_or(1);
    let is_gated = keys.is_on("swiglu|quick_geglu")?;
    let usual_inner = if is_gated { 8 * hidden / 3 / 64 * 64 } else { 4 * hidden };
    family.set("ffn", keys.count("ffn_hidden_size")?.unwrap_or(usual_inner));
    let (groups, is_grouped) = (keys.count("num_query_groups")?, keys.is_on("group_query_attention")?);
    family.set(
        "kv_heads",
        is_grouped
            .then_some(groups.unwrap_or(1))
            .or(keys.count("num_key_value_heads")?),
    );
    family.set("head_dim", keys.count("kv_channels")?);
    let (vocabulary, guess) = vocabulary(keys)?;
    family.set("vocab", vocabulary);
    let positions = keys.count("max_position_embeddings")?;
    let is_learned = keys
        .text("position_embedding_type")
        .is_none_or(|kind| kind == "learned_absolute");
    let is_learned =
        is_learned & !keys.is_on("use_rotary_position_embeddings")? & !keys.is_on("no_position_embedding")?;
    family.set("positions", positions.filter(|_| is_learned));
    family.switch("gated", is_gated);
    family.switch(
        "layernorm",
        keys.choice("normalization", &[("layernorm", true), ("rmsnorm", false)])? != Some(false),
    );
    family.switch("bias", !keys.is_on("disable_bias_linear")?);
    family.switch("qkv_bias", keys.is_on("add_qkv_bias")?);
    family.switch("qk_norm", keys.is_on("qk_layernorm")?);
    family.switch("tied", !keys.is_on("untie_embeddings_and_output_weights")?);
    family.switch("drops", keys.number("hidden_dropout")? != Some(0.0));
    family.switch("drops_scores", keys.number("attention_dropout")? != Some(0.0));
    family.set("num_mtp_layers", keys.limit("mtp_num_layers")?);
    keys.get("squared_relu|openai_gelu");
    if let Some(experts) = keys.limit("num_experts")?.filter(|&experts| experts > 1) {
        describe_experts(keys, experts, &mut family)?;
    }
    let is_latent = keys.is_on("multi_latent_attention")?;
    for ((option, key, _), usual) in LATENT_SIZES.into_iter().filter(|_| is_latent) {
        family.set(key, keys.count(option)?.or(usual));
    }
    let pairs = family.0.iter().map(|(key, value)| {
        if *value == true {
            key.clone()
        } else {
            format!("{key}={value}")
        }
    });
    let name = if is_latent { "megatron_latent" } else { "megatron" };
    Ok((format!("{name}:{}", pairs.collect::<Vec<_>>().join(",")), guess))
}

/// Padded, so that it splits evenly over the tensor-parallel ranks.
fn vocabulary(keys: &Keys) -> Result<(u64, Option<&'static str>)> {
    let tokenizer = keys.text("tokenizer_model");
    let preset = tokenizer.and_then(|name| presets::find(models::namesake(&name)?));
    let of_tokenizer = preset.and_then(|config| config["vocab_size"].as_u64());
    let of_type = keys.known("tokenizer_type", VOCABULARIES);
    let known = keys.count("padded_vocab_size|vocab_size")?.or(of_tokenizer).or(of_type);
    let multiple = keys.count("make_vocab_size_divisible_by")?.unwrap_or(128);
    let multiple = multiple.saturating_mul(keys.count("tensor_model_parallel_size")?.unwrap_or(1));
    let size = known.unwrap_or(VOCABULARIES[0].1);
    let guess = "it is the tokenizer's, and is taken to be GPT-2's 50,257; add --vocab-size to the line";
    Ok((
        size.checked_next_multiple_of(multiple).unwrap_or(size),
        known.is_none().then_some(guess),
    ))
}

fn describe_experts(keys: &Keys, experts: u64, family: &mut Pairs) -> Result<()> {
    family.set("experts", experts);
    family.set("top", keys.count("moe_router_topk|topk")?.unwrap_or(2));
    for (option, key, _) in EXPERT_SIZES {
        family.set(key, keys.count(option)?);
    }
    family.switch("shared_gate", keys.is_on("moe_shared_expert_gate")?);
    family.set("n_group", keys.count("moe_router_num_groups")?);
    family.set("topk_group", keys.count("moe_router_group_topk")?);
    let Some(entry) = keys.get("moe_layer_freq") else {
        return Ok(());
    };
    let pattern = entry.text().replace(' ', "");
    if let Ok(period) = pattern.parse() {
        family.size("moe_layer_freq", period);
        return Ok(());
    }
    // A sum of repeated lists. Where its dense layers lie makes no difference to the cost.
    let dense = pattern.trim_matches(['(', ')']).split('+').map(|term| {
        let (list, times) = term.split_once('*').unwrap_or((term, "1"));
        let is_list = list.starts_with('[') && list.ends_with(']');
        times
            .parse::<u64>()
            .ok()
            .filter(|_| is_list)?
            .checked_mul(list.matches('0').count() as u64)
    });
    let dense = dense.into_iter().try_fold(0u64, |sum, count| sum.checked_add(count?));
    family.set(
        "dense",
        dense.ok_or_else(|| entry.unfit("a number, or a sum such as `[0]*3+[1]*58`"))?,
    );
    Ok(())
}

pub fn write(plan: &Plan<'_>, draft: &mut Draft) {
    let mut options = Pairs::default();
    write_options(plan.architecture, &mut options);
    let limit = plan.architecture.position_limit;
    options.set("--max-position-embeddings", limit.max(plan.seq()));
    draft
        .notes
        .extend(mismatch(plan.model, &options).or_else(|| omission(plan.architecture)));
    let predicts = plan.settings.multi_token == Some(true);
    options.set(
        "--mtp-num-layers",
        predicts.then(|| plan.architecture.prediction_layers()),
    );
    draft.options.0.extend(options.0);
}

fn write_options(architecture: &Architecture, options: &mut Pairs) {
    let value = |name: &str| architecture.definition(name);
    let size = |name: &str| value(name).as_u64().filter(|&size| size > 0);
    let holds = |name: &str| !matches!(value(name), Value::Null | Value::Bool(false)) && value(name) != 0;
    let set_size = |options: &mut Pairs, (option, _, name): Size| {
        options.set(&format!("--{}", option.replace('_', "-")), size(name))
    };
    let labels = architecture.labels;
    SIZES.into_iter().for_each(|own| set_size(options, own));
    options.set("--ffn-hidden-size", size("inner"));
    if holds("kv_rank") {
        options.switch("--multi-latent-attention", true);
        LATENT_SIZES.into_iter().for_each(|(own, _)| set_size(options, own));
    } else {
        options.switch("--group-query-attention", labels.kv_heads < labels.heads);
        options.set(
            "--num-query-groups",
            (labels.kv_heads < labels.heads).then_some(labels.kv_heads),
        );
        options.set(
            "--kv-channels",
            size("head_size").filter(|&each| Some(each * labels.heads) != size("hidden")),
        );
    }
    options.set("--vocab-size", size("vocabulary"));
    options.set("--position-embedding-type", (!holds("positions")).then_some("rope"));
    options.switch("--swiglu", holds("gated"));
    options.set("--normalization", (value("norm_kind") != "layer").then_some("RMSNorm"));
    options.switch("--disable-bias-linear", !holds("mlp_bias"));
    options.switch("--add-qkv-bias", holds("qkv_bias") && !holds("mlp_bias"));
    options.switch("--qk-layernorm", holds("qk_norm") || holds("kv_rank"));
    options.switch("--untie-embeddings-and-output-weights", !holds("tied"));
    options.set("--hidden-dropout", (!holds("drops")).then_some(0));
    options.set("--attention-dropout", (!holds("drops_scores")).then_some(0));
    if labels.experts > 0 {
        options.set("--num-experts", labels.experts);
        options.set("--moe-router-topk", labels.experts_per_token);
        EXPERT_SIZES.into_iter().for_each(|own| set_size(options, own));
        options.switch("--moe-shared-expert-gate", holds("shared_switch"));
        options.set("--moe-router-num-groups", labels.group_limit.map(|limit| limit.groups));
        options.set(
            "--moe-router-group-topk",
            labels.group_limit.map(|limit| limit.per_token),
        );
        let sparse = |dense: u64| architecture.layer_count().saturating_sub(dense);
        options.set(
            "--moe-layer-freq",
            size("dense_layers").map(|dense| format!("[0]*{dense}+[1]*{}", sparse(dense))),
        );
    }
}

/// A note, unless the options build a model with the same parameters.
fn mismatch(model: &Model, options: &Pairs) -> Option<String> {
    let origin = std::rc::Rc::new(Origin {
        name: words::PLACE.to_owned(),
        text: None,
    });
    let mut keys = Keys::default();
    options
        .0
        .iter()
        .for_each(|(option, value)| keys.add(&origin, option, value.clone()));
    let count = |model: &Model| Ok(model.bind(&Binding::default())?.weights().0 as f64);
    let counts = describe(&keys).and_then(|(spec, _)| Ok((count(model)?, count(&Model::open(&spec)?)?)));
    match counts {
        Ok((own, built)) if (built - own).abs() <= TOLERANCE * own => None,
        Ok((own, built)) => Some(format!(
            "these options build a model of {} parameters, and not {}: it has parts that they do not describe",
            show::count(built),
            show::count(own)
        )),
        Err(_) => Some("Megatron's options do not describe this model; give them yourself".to_owned()),
    }
}

/// A note on what has too few parameters to show in their count.
fn omission(architecture: &Architecture) -> Option<String> {
    let value = |name: &str| architecture.definition(name);
    let usual = if value("gated") == true { "silu|swish" } else { "gelu*" };
    let parts = [
        (architecture.window().is_some(), "sliding window"),
        (value("norms_after") == true, "norms after each block"),
        (value("parallel") == true, "parallel blocks"),
        (
            value("activation").as_str().is_some_and(|name| !matches(usual, name)),
            "activation",
        ),
    ];
    let missing: Vec<&str> = parts
        .into_iter()
        .filter_map(|(is_missing, part)| is_missing.then_some(part))
        .collect();
    (!missing.is_empty()).then(|| format!("these options leave out the model's {}", missing.join(", ")))
}
