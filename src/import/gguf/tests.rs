//! The fixtures are headers of real sizes, and the expected figures are from llama.cpp's logs.

use std::fs;

use crate::error::Result;
use crate::import::Model;
use crate::{Report, Scenario, Simulator};

pub const FOLDER: &str = "datasets/fixtures/gguf";
const QWEN: &str = "qwen2.5-0.5b-Q5_K_M.gguf";
const FIRST_SHARD: &str = "llama-3.1-70b-Q6_K-00001-of-00003.gguf";

fn fixture(name: &str) -> Vec<u8> {
    fs::read(format!("{FOLDER}/{name}")).unwrap()
}

fn run(model: &str, flags: &[(&str, &str)]) -> Result<Report> {
    let scenario = Scenario::new(model).with("cluster", "h200-sxm")?;
    let scenario = flags
        .iter()
        .try_fold(scenario, |scenario, (flag, value)| scenario.with(flag, value))?;
    Ok(Simulator::new().evaluate(&scenario)?.into_verdict().into_report())
}

#[test]
fn weights_caches_and_buffers_are_those_of_llama_cpp() {
    for bytes in crate::fuzz::samples(FOLDER, "json") {
        let expected: serde_json::Value = serde_json::from_slice(&bytes).unwrap();
        let path = format!("{FOLDER}/{}", expected["model"].as_str().unwrap());
        let model = Simulator::new().inspect(&Scenario::new(&path)).unwrap();
        assert_eq!(
            [&expected["parameters"], &expected["weight_bytes"]],
            [model.parameters, model.weight_bytes]
        );
        assert_eq!((model.model_format.as_str(), model.warnings.len()), ("gguf", 0));
        for case in expected["cases"].as_array().unwrap() {
            let prompt = (case["context"].as_u64().unwrap() - 256).to_string();
            let flags = [
                ("prompt", prompt.as_str()),
                ("kv-precision", case["kv_precision"].as_str().unwrap()),
            ];
            let report = run(&path, &flags).unwrap();
            let [cache, compute] = ["kv_cache_bytes", "compute_bytes"].map(|key| case[key].as_u64().unwrap());
            let device = &report.devices[0];
            // As in the transformers library, each of 30 convolutions keeps one more column than llama.cpp's does.
            let extra = if path.contains("qwen3.5") { 30 * 8192 * 4 } else { 0 };
            assert_eq!(report.scenario["runtime"], "llama-cpp");
            assert!(device.memory.weights_bytes.abs_diff(model.weight_bytes) < model.weight_bytes / 10_000);
            assert!(
                device.memory.kv_cache_bytes.abs_diff(cache + extra) < 11_000,
                "{path}: {:?}",
                device.memory
            );
            let total = model.weight_bytes + cache + compute;
            assert!(
                device.reserved_bytes.abs_diff(total) < total / 20,
                "{path}: {}",
                device.reserved_bytes
            );
        }
    }
}

#[test]
fn a_file_can_be_quantized_anew() {
    let weights = |name: &str| {
        let report = run(&format!("{FOLDER}/{QWEN}"), &[("weight-precision", name)]).unwrap();
        report.devices[0].memory.weights_bytes
    };
    // `q5_k` is the recipe that made the file, under its other name.
    assert!(weights("q5_k").abs_diff(weights("q5_k_m")) < 4096);
    assert!(weights("q8_0") > weights("q5_k_m") * 5 / 4);
}

#[test]
fn a_tokenizer_is_skipped() {
    let mut bytes = fixture(QWEN);
    let text = |text: &str| [&(text.len() as u64).to_le_bytes(), text.as_bytes()].concat();
    let list = |name, kind: u32, item: &[u8]| {
        [
            text(name),
            [9, kind].map(u32::to_le_bytes).concat(),
            5000u64.to_le_bytes().into(),
            item.repeat(5000),
        ]
        .concat()
    };
    bytes[16] += 2;
    bytes.splice(
        24..24,
        [list("tokens", 8, &text("Ġthe")), list("scores", 6, &[0; 4])].concat(),
    );
    let weights = |bytes: Vec<u8>| {
        let model = Model::from_bytes("upload", bytes.into(), &Default::default()).unwrap();
        model.bind(&Default::default()).unwrap().weights()
    };
    assert_eq!(weights(bytes), weights(fixture(QWEN)));
}

#[test]
fn a_bad_header_is_refused_with_its_cause() {
    let whole = fixture(QWEN);
    let with = |at: usize, new: &[u8]| [&whole[..at], new, &whole[at + new.len()..]].concat();
    let name = whole.windows(5).position(|word| word == b"qwen2").unwrap();
    for (bytes, cause) in [
        (whole[..whole.len() / 2].to_vec(), "ends inside its header"),
        (with(4, &[1]), "version 1"),
        (with(4, &[0, 0, 0, 3]), "big-endian"),
        (with(8, &[0xFF; 8]), "tensors"),
        (with(24, &[0xFF; 8]), "ends inside its header"),
        (with(name, b"rwkv7"), "`rwkv7`"),
        (fixture(FIRST_SHARD), "one of 3 shards"),
    ] {
        let error = Model::from_bytes("upload", bytes.into(), &Default::default())
            .err()
            .unwrap();
        assert!(error.cause().contains(cause) && error.help().is_some(), "{error}");
    }
}

#[test]
fn any_shard_opens_the_model_and_a_missing_one_is_named() {
    let parameters = |path: &str| {
        Simulator::new()
            .inspect(&Scenario::new(path))
            .map(|model| model.parameters)
    };
    let second = FIRST_SHARD.replace("00001", "00002");
    assert_eq!(parameters(&format!("{FOLDER}/{second}")), Ok(70_553_706_560));
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join(FIRST_SHARD), fixture(FIRST_SHARD)).unwrap();
    assert!(
        parameters(folder.path().to_str().unwrap())
            .unwrap_err()
            .place()
            .contains(&second)
    );
}
