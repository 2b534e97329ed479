use serde_json::{Value, json};

use super::presets::PRESETS;
use super::{Architecture, parse_json};
use crate::{Report, Result, Scenario, Simulator};

/// Runs a preset, given by name, or a config.
fn run(model: &Value, flags: &[(&str, &str)]) -> Result<Report> {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, model.to_string()).unwrap();
    let scenario = model.as_str().map_or_else(|| Scenario::new(&file), Scenario::new);
    let usual = [("cluster", "h100-sxm"), ("prompt", "1"), ("output", "1")];
    let flags = usual[..if generates(model) { 3 } else { 1 }].iter().chain(flags);
    let scenario = flags
        .into_iter()
        .try_fold(scenario, |scenario, (flag, value)| scenario.with(flag, value))?;
    Ok(Simulator::new().evaluate(&scenario)?.into_verdict().into_report())
}

fn generates(model: &Value) -> bool {
    Architecture::read(model.as_str().map_or(model, |name| &PRESETS[name])).is_ok_and(|model| model.is_decoder())
}

fn preset_with(name: &str, keys: Value) -> Value {
    let mut config = PRESETS[name].clone();
    config
        .as_object_mut()
        .unwrap()
        .extend(keys.as_object().unwrap().clone());
    config
}

/// `python/tools/count_parameters.py` writes these counts.
#[test]
fn parameter_counts_are_those_of_the_transformers_library() {
    let lines = include_str!("../../../datasets/fixtures/parameter_counts.jsonl").lines();
    let cases: Vec<(u64, Value)> = lines.map(|line| serde_json::from_str(line).unwrap()).collect();
    for (expected, model) in &cases {
        assert_eq!(run(model, &[]).unwrap().parameters, *expected, "{model}");
    }
    for name in PRESETS.keys() {
        assert!(cases.iter().any(|(_, model)| model == name), "{name} has no count");
    }
}

#[test]
fn the_cache_follows_the_kind_of_attention() {
    let cache = |name: &str, more: &[(&str, &str)]| {
        let flags = [&[("prompt", "8190"), ("output", "2"), ("batch", "3")], more].concat();
        run(&name.into(), &flags).unwrap().devices[0].memory.kv_cache_bytes / 3
    };
    // Layers x tokens x (keys and values) x heads x head size x bytes.
    assert_eq!(cache("llama-3-8b", &[]), 32 * 8192 * 2 * 8 * 128 * 2);
    assert_eq!(cache("llama-3-8b", &[("kv-precision", "fp8")]), 32 * 8192 * 2 * 8 * 128);
    assert_eq!(cache("falcon-7b", &[]), 32 * 8192 * 2 * 64 * 2);
    assert_eq!(cache("mistral-7b", &[]), 32 * 4096 * 2 * 8 * 128 * 2);
    assert_eq!(cache("gemma-3-27b", &[]), (10 * 8192 + 52 * 1024) * 2 * 16 * 128 * 2);
    // Four key/value heads over eight ranks are each held twice, and a latent cache is held by every rank.
    let eight = [("cluster", "8xh100-sxm"), ("tp", "8")];
    assert_eq!(cache("qwen3-30b-a3b", &eight), 48 * 8192 * 2 * 128 * 2);
    assert_eq!(cache("deepseek-v3", &eight), 61 * 8192 * (512 + 64) * 2);
}

#[test]
fn generation_does_each_product_once_for_each_token() {
    let report = run(&"gpt2".into(), &[("prompt", "100"), ("output", "21")]).unwrap();
    let (layer, pairs) = (12 * 768 * 768, 100 * 100 + (101..=120).sum::<u64>());
    let expected = 2 * (120 * 12 * layer + 21 * 768 * 50_257 + 12 * pairs * 2 * 768);
    assert!(
        (report.matmul_flops / expected as f64 - 1.0).abs() < 1e-9,
        "{}",
        report.matmul_flops
    );
}

#[test]
fn a_nested_config_is_its_language_model() {
    let nested = run(
        &json!({ "model_type": "gemma3", "text_config": PRESETS["gemma-3-27b"] }),
        &[],
    )
    .unwrap();
    assert_eq!(nested.parameters, run(&"gemma-3-27b".into(), &[]).unwrap().parameters);
    assert!(nested.guesses.iter().any(|guess| guess.subject == "text_config"));
}

#[test]
fn a_bad_key_is_named() {
    for (keys, naming) in [
        (json!({ "model_type": "mamba9" }), "mamba9"),
        (json!({ "hidden_size": "4096" }), "hidden_size"),
        (json!({ "vocab_size": null }), "vocab_size"),
        (json!({ "num_key_value_heads": 5 }), "num_key_value_heads"),
        (json!({ "num_hidden_layers": 1_000_000 }), "num_hidden_layers"),
    ] {
        let error = run(&preset_with("llama-3-8b", keys), &[]).unwrap_err().to_string();
        assert!(error.contains(naming), "{error}");
    }
}

#[test]
fn python_writes_infinity_bare() {
    assert_eq!(
        parse_json(r#"{"a": [-Infinity, NaN], "b\"": "NaN"}"#),
        Ok(json!({ "a": [null, null], "b\"": "NaN" }))
    );
}

/// The counts are those of the transformers library.
#[test]
fn older_and_shortened_configs_have_their_real_sizes() {
    let falcon_40b = json!({
        "model_type": "RefinedWeb", "hidden_size": 8192, "n_head": 128, "n_head_kv": 8, "n_layer": 60, "bias": false,
    });
    assert_eq!(run(&falcon_40b, &[]).unwrap().parameters, 41_303_293_952);
    let llava = json!({ "model_type": "llava", "text_config": { "model_type": "llama", "vocab_size": 32064 } });
    assert_eq!(run(&llava, &[]).unwrap().parameters, 6_738_939_904);
    let multi_query = preset_with("gpt2", json!({ "attention_head_type": "multiquery" }));
    assert!(
        run(&multi_query, &[])
            .unwrap_err()
            .cause()
            .contains("attention_head_type")
    );
}
