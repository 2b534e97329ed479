use serde_json::{Value, json};

use crate::import::transformer::presets::PRESETS;
use crate::{Report, Result, Scenario, Simulator};

/// In each of Llama 3 8B's 32 layers.
const ATTENTION: u64 = 2 * 4096 * 4096 + 2 * 4096 * 1024;
const MLP: u64 = 3 * 4096 * 14336;
/// The inputs of a layer's seven matrices, and their outputs.
const INPUTS: u64 = 6 * 4096 + 14336;
const OUTPUTS: u64 = 3 * 4096 + 2 * 1024 + 2 * 14336;
const LAYER: u64 = ATTENTION + MLP;
const TABLE: u64 = 128_256 * 4096;
const NORMS: u64 = 65 * 4096;

fn with_file<T>(config: &Value, flags: &[(&str, &str)], ask: impl Fn(&Scenario) -> Result<T>) -> Result<T> {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, config.to_string()).unwrap();
    ask(&flags.iter().try_fold(Scenario::new(&file), |scenario, (flag, value)| {
        scenario.with(flag, value)
    })?)
}

fn quantized(preset: &str, quantization: Value) -> Value {
    let mut config = PRESETS[preset].clone();
    config["quantization_config"] = quantization;
    config
}

fn bytes(config: &Value, flags: &[(&str, &str)]) -> u64 {
    with_file(config, flags, |scenario| Simulator::new().inspect(scenario))
        .unwrap()
        .weight_bytes
}

fn run(config: &Value, flags: &[(&str, &str)]) -> Result<Report> {
    let flags = [&[("cluster", "b200-sxm"), ("prompt", "4096"), ("output", "1")], flags].concat();
    with_file(config, &flags, |scenario| {
        Ok(Simulator::new().evaluate(scenario)?.into_verdict().into_report())
    })
}

fn int4_in_groups_of_32(ignore: Value) -> Value {
    let weights = json!({ "type": "int", "num_bits": 4, "group_size": 32, "strategy": "group", "symmetric": true });
    let groups = json!({ "group_0": { "targets": ["Linear"], "weights": weights } });
    json!({ "quant_method": "compressed-tensors", "config_groups": groups, "ignore": ignore })
}

#[test]
fn each_method_has_its_own_scales() {
    let mxfp4 = json!({ "dtype": "fp4", "qscheme": "per_group", "group_size": 32 });
    let cases = [
        (
            json!({ "quant_method": "awq", "bits": 4, "group_size": 64 }),
            LAYER / 2 + LAYER / 64 * 5 / 2,
        ),
        (
            json!({ "quant_method": "gptq", "bits": 3 }),
            LAYER * 3 / 8 + LAYER / 128 * 19 / 8 + 4 * INPUTS,
        ),
        (
            json!({ "quant_method": "gptq", "bits": 8, "group_size": -1 }),
            LAYER + 3 * OUTPUTS + 4 * INPUTS,
        ),
        (
            json!({ "quant_method": "fp8", "weight_block_size": [128, 128] }),
            LAYER + LAYER / 128 / 128 * 4,
        ),
        (
            json!({ "quant_method": "bitsandbytes", "load_in_4bit": true }),
            LAYER * 9 / 16 + 7 * 64,
        ),
        (
            json!({ "load_in_4bit": true, "bnb_4bit_use_double_quant": true }),
            LAYER / 2 + LAYER / 64 + LAYER / 64 / 64 + 7 * 1088,
        ),
        (json!({ "load_in_8bit": true }), LAYER + 4 * OUTPUTS),
        (json!({ "quant_algo": "NVFP4" }), LAYER * 9 / 16 + 7 * 8),
        (json!({ "quant_method": "mxfp8" }), LAYER * 33 / 32),
        (
            json!({ "quant_method": "quark", "global_quant_config": { "weight": mxfp4 } }),
            LAYER * 17 / 32,
        ),
        (int4_in_groups_of_32(json!(["lm_head"])), LAYER * 9 / 16 + 7 * 16),
    ];
    for (quantization, layer) in cases {
        let config = quantized("llama-3-8b", quantization.clone());
        assert_eq!(
            bytes(&config, &[]),
            32 * layer + 2 * (2 * TABLE + NORMS),
            "{quantization}"
        );
    }
}

#[test]
fn mlx_quantizes_the_vocabulary_and_names_exceptions() {
    let mut config = PRESETS["llama-3-8b"].clone();
    config["quantization"] = json!({ "bits": 4, "group_size": 64, "lm_head": { "bits": 6, "group_size": 64 } });
    assert_eq!(
        bytes(&config, &[]),
        (32 * LAYER + TABLE) * 9 / 16 + TABLE * 13 / 16 + 2 * NORMS
    );
}

#[test]
fn spared_modules_and_layers_stay_wide() {
    let size = |ignore| bytes(&quantized("llama-3-8b", int4_in_groups_of_32(ignore)), &[]);
    let widened = |elements: u64, matrices: u64| elements * 23 / 16 - 16 * matrices;
    let usual = size(json!(["lm_head"]));
    assert_eq!(
        size(json!(["lm_head", "re:.*self_attn.*"])),
        usual + 32 * widened(ATTENTION, 4)
    );
    assert_eq!(size(json!(["lm_head", "model.layers.3.mlp"])), usual + widened(MLP, 3));
    assert_eq!(
        size(json!(["lm_head", "model.layers.3*"])),
        usual + 3 * widened(LAYER, 7)
    );
    assert_eq!(size(json!([])), usual - widened(TABLE, 1));
}

#[test]
fn a_checkpoint_may_spell_its_modules_otherwise() {
    let name = |layer, matrix| format!("model.layers.{layer}.block_sparse_moe.experts.5.{matrix}");
    let names = (0..32).flat_map(|layer| ["w1", "w3"].map(|matrix| name(layer, matrix)));
    let layers: Value = names.map(|name| (name, json!({ "quant_algo": "MXFP8" }))).collect();
    let config = quantized(
        "mixtral-8x7b",
        json!({ "quant_algo": "MIXED_PRECISION", "quantized_layers": layers }),
    );
    let narrowed = 32 * 8 * 2 * 4096 * 14336;
    assert_eq!(
        bytes(&config, &[]),
        bytes(&PRESETS["mixtral-8x7b"], &[]) - narrowed * 31 / 32
    );
}

#[test]
fn a_pattern_that_names_nothing_is_a_guess() {
    for (pattern, is_guess) in [
        ("mlp.down_proj", false),
        ("model.layers.0.input_layernorm", false),
        ("model.layers.32*", false),
        ("model.visual*", false),
        ("model.layers.0.mystery", true),
        ("re:(?!.*mlp).*", true),
    ] {
        let report = run(&quantized("llama-3-8b", int4_in_groups_of_32(json!([pattern]))), &[]).unwrap();
        assert_eq!(
            report.guesses.iter().any(|guess| guess.message.contains(pattern)),
            is_guess,
            "{pattern}"
        );
    }
}

#[test]
fn a_quantization_sets_the_flags_wherever_it_stands() {
    let scheme = |bits: u64, kind: &str| json!({ "num_bits": bits, "type": kind });
    let groups = json!({ "all": { "weights": scheme(4, "int"), "input_activations": scheme(8, "int") } });
    for cache in [scheme(8, "float"), json!("FP8")] {
        let quantization = json!({ "config_groups": groups, "kv_cache_scheme": cache });
        let mut older = PRESETS["llama-3-8b"].clone();
        older["compression_config"] = quantization.clone();
        for config in [older, json!({ "text_config": quantized("llama-3-8b", quantization) })] {
            let scenario = run(&config, &[]).unwrap().scenario;
            let types = ["precision", "weight-precision", "kv-precision"].map(|flag| scenario[flag].clone());
            assert_eq!(types, ["int8", "int4", "fp8"]);
        }
    }
}

#[test]
fn only_quantized_modules_get_narrow_products() {
    let seconds = |spared: Value| {
        let config = quantized(
            "llama-3-8b",
            json!({ "quant_algo": "NVFP4", "exclude_modules": spared }),
        );
        run(&config, &[]).unwrap().step_seconds
    };
    assert!(seconds(json!([])) < 0.8 * seconds(json!(["mlp"])));
}

#[test]
fn a_device_without_the_products_type_widens_the_weights() {
    let config = quantized("llama-3-8b", json!({ "quant_algo": "NVFP4" }));
    let [new, old] = ["b200-sxm", "h100-sxm"].map(|device| run(&config, &[("cluster", device)]).unwrap());
    assert_eq!(
        [&new.scenario["precision"], &old.scenario["precision"]],
        ["nvfp4", "bf16"]
    );
    assert_eq!(old.devices[0].memory.weights_bytes, new.devices[0].memory.weights_bytes);
}

#[test]
fn mxfp4_is_a_recipe_under_llama_cpp() {
    let flags = [("runtime", "llama-cpp"), ("weight-precision", "mxfp4")];
    assert_eq!(
        run(&PRESETS["mixtral-8x7b"], &flags).unwrap().scenario["weight-precision"],
        "mxfp4_moe"
    );
}

#[test]
fn an_unknown_quantization_is_refused_by_name_until_a_type_is_given() {
    for (quantization, naming) in [
        (json!({ "quant_method": "aqlm" }), "aqlm"),
        (json!({ "quant_algo": "W2A2" }), "W2A2"),
        (json!({ "quant_method": "gptq", "bits": 7 }), "7 bits"),
        (json!({ "quant_method": "awq", "bits": 4, "group_size": 0 }), "group"),
        (json!({ "bits": 4 }), "quant_method"),
    ] {
        let config = quantized("llama-3-8b", quantization);
        let error = run(&config, &[]).unwrap_err();
        assert!(
            error.cause().contains(naming) && error.help().unwrap().contains("--weight-precision"),
            "{error}"
        );
        assert!(run(&config, &[("weight-precision", "int2")]).is_ok());
    }
}

#[test]
fn flags_count_scales_and_replace_the_checkpoints_types() {
    let config = quantized("llama-3-8b", int4_in_groups_of_32(json!(["mlp"])));
    for (flag, name, layer) in [
        ("weight-precision", "fp4", LAYER * 9 / 16),
        ("weight-precision", "mxfp4", LAYER * 17 / 32),
        ("weight-precision", "bf16", 2 * LAYER),
    ] {
        assert_eq!(
            bytes(&config, &[(flag, name)]),
            32 * layer + 2 * (2 * TABLE + NORMS),
            "{name}"
        );
    }
    let wide = &PRESETS["llama-3-8b"];
    assert_eq!(
        bytes(wide, &[("precision", "nvfp4")]),
        bytes(&config, &[("weight-precision", "fp4")])
    );
}

#[test]
fn scales_are_sharded_with_their_weights() {
    let config = quantized(
        "llama-3-8b",
        json!({ "quant_method": "awq", "bits": 4, "group_size": 32 }),
    );
    let report = run(&config, &[("cluster", "2xb200-sxm"), ("tp", "2")]).unwrap();
    let whole = bytes(&config, &[]);
    assert!((2 * report.devices[0].memory.weights_bytes).abs_diff(whole) < whole / 1000);
}

/// The sizes are those of `llama-quantize --dry-run`, which also counts a few rotary frequencies.
#[test]
fn recipes_give_llama_cpps_sizes() {
    for (preset, recipe, expected) in [
        ("llama-3.1-8b", "q4_k_m", 4_912_898_304u64),
        ("llama-3.1-8b", "iq4_xs", 4_476_526_848),
        ("llama-3.1-70b", "q3_k_m", 34_259_632_384),
        ("mixtral-8x7b", "q2_k", 17_310_490_624),
        ("gemma-2-9b", "q4_k_s", 5_472_868_352),
        ("qwen3-30b-a3b", "q5_k_m", 21_719_611_392),
        ("deepseek-v3", "q4_k_m", 404_488_847_360),
    ] {
        let size = bytes(&PRESETS[preset], &[("weight-precision", recipe)]);
        assert!(
            size.abs_diff(expected) < expected / 1_000_000,
            "{preset} in {recipe}: {size}"
        );
    }
}
