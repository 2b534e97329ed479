//! The built-in families against worked arithmetic and PyTorch, and the families that users add.

use serde_json::{Value, json};

use super::presets::PRESETS;
use super::{Architecture, Build, Families, Media};
use crate::graph::{Builder, Part, Tower};
use crate::import::{Binding, Importer};
use crate::{Report, Result, Scenario, Simulator};

/// A preset, given by name, or a config. The file must outlive the scenario.
fn scenario(model: &Value, flags: &[(&str, &str)]) -> (Scenario, tempfile::NamedTempFile) {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, model.to_string()).unwrap();
    let scenario = model.as_str().map_or_else(|| Scenario::new(&file), Scenario::new);
    let with = |scenario: Scenario, &(flag, value): &(&str, &str)| scenario.with(flag, value).unwrap();
    (flags.iter().fold(scenario, with), file)
}

fn run(model: impl Into<Value>, flags: &[(&str, &str)]) -> Result<Report> {
    let (scenario, _file) = scenario(&model.into(), &[&[("cluster", "h100-sxm")], flags].concat());
    Ok(Simulator::new().evaluate(&scenario)?.into_verdict().into_report())
}

fn changed(preset: &str, keys: Value) -> Value {
    let mut config = PRESETS[preset].clone();
    config
        .as_object_mut()
        .unwrap()
        .extend(keys.as_object().unwrap().clone());
    config
}

fn flop_counts() -> impl Iterator<Item = (f64, Value, std::collections::BTreeMap<String, String>)> {
    let lines = include_str!("../../../datasets/fixtures/flop_counts.jsonl").lines();
    lines.map(|line| serde_json::from_str(line).unwrap())
}

fn parameters_with(rows: &str, config: &Value) -> Result<u64> {
    let mut families = Families::default();
    families.add(rows)?;
    let (mut builder, mut total) = (Builder::default(), 0);
    Architecture::read_with(config, &families)?.lower(&mut builder, &Binding::default())?;
    builder.graph.visit(&mut |graph, node, times| {
        total += node
            .details
            .origin
            .as_ref()
            .map_or(0, |_| graph[node.outputs[0]].elements() * times.copies);
    });
    Ok(total)
}

#[test]
fn every_built_in_formula_parses() {
    let families = Families::default();
    for name in families.names() {
        for definition in families.find(name).unwrap().definitions() {
            definition.parsed().unwrap();
        }
    }
}

/// `python/tools/count_flops.py` writes these counts.
#[test]
fn products_are_those_that_pytorch_counts() {
    for (expected, config, flags) in flop_counts() {
        let flags: Vec<_> = flags
            .iter()
            .map(|(flag, value)| (flag.as_str(), value.as_str()))
            .collect();
        let (scenario, _file) = scenario(&config, &flags);
        let counted = Simulator::new().inspect(&scenario).unwrap().matmul_flops;
        assert!((counted / expected - 1.0).abs() < 0.02, "{counted} for {config}");
    }
}

#[test]
fn every_block_trains_and_shards() {
    for (_, config, _) in flop_counts() {
        let usual = [("train", "true"), ("seq", "64"), ("runtime", "megatron")];
        let train = |more: &[(&str, &str)]| run(config.clone(), &[&usual, more].concat());
        let weights = |report: &Report| {
            report
                .devices
                .iter()
                .map(|device| device.memory.weights_bytes)
                .max()
                .unwrap()
        };
        let whole = train(&[]).unwrap();
        let split = train(&[("cluster", "4xh100-sxm"), ("tp", "2"), ("pp", "2")]).unwrap();
        assert_eq!(split.parameters, whole.parameters);
        assert!(
            weights(&split) * 4 >= weights(&whole) && weights(&split) * 4 < weights(&whole) * 3,
            "{config}"
        );
    }
}

#[test]
fn the_cache_follows_each_kind_of_layer() {
    let cache = |preset: &str, more: &[(&str, &str)]| {
        let flags = [&[("prompt", "8190"), ("output", "2"), ("runtime", "compiled")], more].concat();
        run(preset, &flags).unwrap().devices[0].memory.kv_cache_bytes
    };
    // A latent and the indexer's key.
    assert_eq!(cache("deepseek-v3.2", &[]), 61 * 8192 * (576 + 128) * 2);
    // One layer in four attends. The others keep a state in fp32 and four taps, whatever the length.
    let state = 30 * (32 * 128 * 128 * 4 + 8192 * 4 * 2);
    assert_eq!(cache("qwen3.5-35b-a3b", &[]), 10 * 8192 * 2 * 2 * 256 * 2 + state);
    let two = [("cluster", "2xh100-sxm"), ("tp", "2")];
    assert_eq!(cache("qwen3.5-35b-a3b", &two), cache("qwen3.5-35b-a3b", &[]) / 2);
    // The decoder's own keys, and those of 1,500 frames.
    assert_eq!(cache("whisper-tiny", &[]), 4 * (8192 + 1500) * 2 * 384 * 2);
}

#[test]
fn a_tower_holds_its_weights_always_and_works_only_on_images() {
    let answer = |more: &[(&str, &str)]| run("qwen3-vl-2b", &[&[("output", "2")], more].concat()).unwrap();
    // 512 x 512 pixels are 256 tokens.
    let text = answer(&[("prompt", "576")]);
    let pictures = answer(&[("prompt", "64"), ("images", "2"), ("image-size", "512x512")]);
    let memory = |report: &Report| {
        (
            report.devices[0].memory.weights_bytes,
            report.devices[0].memory.kv_cache_bytes,
        )
    };
    assert_eq!(memory(&text), memory(&pictures));
    assert_eq!(memory(&text).0, 2 * text.parameters);
    let layers = 2.0 * 2048.0 * 24.0 * (12.0 * 1024.0 * 1024.0 + 2.0 * 1024.0 * 1024.0);
    assert!((1.0..1.25).contains(&((pictures.matmul_flops - text.matmul_flops) / layers)));
    let stages = answer(&[("cluster", "2xh100-sxm"), ("pp", "2")]);
    assert!(
        stages
            .devices
            .iter()
            .map(|device| device.memory.weights_bytes)
            .sum::<u64>()
            >= memory(&text).0
    );
    assert!(
        run("llama-3-8b", &[("images", "1")])
            .unwrap_err()
            .cause()
            .contains("vision tower")
    );
}

#[test]
fn prediction_layers_are_built_on_request() {
    let architecture = Architecture::read(&PRESETS["deepseek-r1"]).unwrap();
    let build = Build {
        predicts: true,
        media: Media::default(),
        ..Build::default()
    };
    let (mut builder, mut own) = (Builder::default(), 0);
    architecture
        .lower(
            &mut builder,
            &Binding {
                build,
                ..Binding::default()
            },
        )
        .unwrap();
    builder.graph.visit(&mut |graph, node, _| {
        if node.part != Part::Norm
            && node
                .details
                .origin
                .as_ref()
                .is_some_and(|origin| origin.tower == Tower::Prediction)
        {
            own += graph[node.outputs[0]].elements();
        }
    });
    let attention = 7168 * (1536 + 576) + 1536 * 128 * 192 + 512 * 128 * 256 + 128 * 128 * 7168;
    assert_eq!(own, 2 * 7168 * 7168 + attention + 7168 * 256 + 257 * 3 * 7168 * 2048);
    assert_eq!(builder.graph.outputs.len(), 2);
}

#[test]
fn a_reranker_does_not_generate() {
    let keys = json!({ "architectures": ["Qwen3ForSequenceClassification"], "num_labels": 1 });
    let report = run(changed("qwen3-8b", keys), &[("seq", "256")]).unwrap();
    assert_eq!(report.per_token_seconds, None);
    assert_eq!(report.parameters, 8_190_735_360 - 151_936 * 4096 + 4096);
}

#[test]
fn engines_serve_a_float32_config_in_16_bits() {
    let config = changed("llama-3-8b", json!({ "torch_dtype": "float32" }));
    for (runtime, width) in [("vllm", 2), ("sglang", 2), ("eager", 4)] {
        let report = run(config.clone(), &[("runtime", runtime), ("output", "1")]).unwrap();
        assert_eq!(report.devices[0].memory.weights_bytes, width * report.parameters);
    }
}

#[test]
fn yarn_stretches_the_limit_of_positions() {
    let yarn =
        json!({ "rope_scaling": { "rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32768 } });
    assert_eq!(
        Architecture::read(&changed("qwen3-8b", yarn)).unwrap().position_limit,
        Some(131_072)
    );
}

#[test]
fn capped_logits_are_saved_once_more() {
    let peak = |cap: Value| {
        let config = changed(
            "gemma-2-9b",
            json!({ "final_logit_softcapping": cap, "num_hidden_layers": 2 }),
        );
        run(config, &[("train", "true"), ("seq", "8192"), ("optimizer", "sgd")])
            .unwrap()
            .devices[0]
            .peak_bytes
    };
    assert_eq!(peak(30.into()) - peak(Value::Null), 8192 * 256_000 * 2);
}

#[test]
fn configs_are_completed_as_the_library_completes_them() {
    let parameters = |config: Value| run(config, &[("output", "1")]).unwrap().parameters;
    let nested = json!({ "model_type": "llava", "text_config": { "model_type": "mistral" } });
    assert_eq!(parameters(nested), 7_241_732_096);
    let falcon = |keys| parameters(changed("falcon-7b", keys));
    let all_heads = json!({ "multi_query": false });
    assert_eq!(
        falcon(json!({ "multi_query": false, "num_kv_heads": 1 })),
        falcon(all_heads)
    );
    let alternating = json!({
        "model_type": "qwen2_moe", "hidden_size": 64, "num_attention_heads": 16, "num_hidden_layers": 8,
        "use_sliding_window": true, "sliding_window": 16, "max_window_layers": 4,
    });
    let report = run(
        alternating,
        &[("prompt", "63"), ("output", "1"), ("runtime", "compiled")],
    )
    .unwrap();
    assert_eq!(report.devices[0].memory.kv_cache_bytes, (2 * 16 + 6 * 64) * 2 * 64 * 2);
}

#[test]
fn a_key_that_is_not_understood_is_a_guess() {
    let guessed = |keys| {
        let guesses = run(changed("llama-3-8b", keys), &[("output", "1")]).unwrap().guesses;
        guesses
            .into_iter()
            .find(|guess| guess.subject == "config")
            .map(|guess| guess.message)
    };
    assert!(guessed(json!({ "num_experts": 8 })).unwrap().contains("`num_experts`"));
    assert_eq!(guessed(json!({ "num_experts": 0, "rope_theta": 1e6 })), None);
}

#[test]
fn the_advice_for_an_unknown_family_works() {
    let config = changed("qwen3-8b", json!({ "model_type": "qwen3x" }));
    let error = Architecture::read(&config).unwrap_err();
    assert!(
        error.help().unwrap().contains("[qwen3x] and inherits = \"qwen3\""),
        "{error}"
    );
    let rows = "[qwen3x]\ninherits = \"qwen3\"\n";
    assert_eq!(parameters_with(rows, &config), Ok(8_190_735_360));
    assert_eq!(
        parameters_with(&format!("{rows}sinks = 'layer % 2 == 0'"), &config),
        Ok(8_190_735_360 + 18 * 32)
    );
}

#[test]
fn a_faulty_family_is_refused_with_its_fault() {
    let config = changed("llama-3-8b", json!({ "model_type": "mine" }));
    for (definition, naming) in [
        ("qk_nrom = true", "did you mean `qk_norm`"),
        ("inner = '4 * * hidden'", "`inner` of [mine]"),
        ("inner = '4 * hiden'", "did you mean `hidden`"),
        ("inner = 'inner + 1'", "defined by itself"),
        ("inner = 'hidden / 3'", "whole number"),
        ("'mixer(x)' = 'hyena(x)'", "no block `hyena`"),
        ("'mlp(x)' = \"linear(x, 'up', 8, bais = true)\"", "no argument `bais`"),
        ("'one_layer(x)' = 'view(x, 8)'", "as wide as"),
        (
            "'stack(x, ids)' = 'loop(inner_loop, 4096, x)'\n'inner_loop(x)' = 'loop(one_layer, 4096, x)'",
            "more than",
        ),
    ] {
        let error = parameters_with(&format!("[mine]\ninherits = 'llama'\n{definition}"), &config).unwrap_err();
        assert!(error.to_string().contains(naming), "{definition}: {error}");
    }
}
