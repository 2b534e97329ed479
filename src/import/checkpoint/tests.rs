use std::fs;

use serde_json::{Map, Value, json};
use tempfile::TempDir;

use crate::error::Result;
use crate::report::Inspection;
use crate::{Scenario, Simulator};

/// Seven matrices of 64 by 64.
const MATRIX_ELEMENTS: u64 = 7 * 64 * 64;
/// Two tables of 100 rows, and three norms.
const OTHER_ELEMENTS: u64 = 2 * 100 * 64 + 3 * 64;

pub fn tiny_config() -> Value {
    json!({
        "model_type": "llama", "hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2,
        "num_hidden_layers": 1, "vocab_size": 100, "tie_word_embeddings": false, "torch_dtype": "bfloat16",
    })
}

fn header(tensors: &[(&str, &str, u64)]) -> Vec<u8> {
    let mut entries = Map::from_iter([("__metadata__".to_owned(), json!({ "format": "pt" }))]);
    let mut start = 0;
    for &(name, dtype, elements) in tensors {
        let width = [("F32", 4), ("BF16", 2)]
            .iter()
            .find(|(own, _)| *own == dtype)
            .map_or(1, |&(_, width)| width);
        let end = start + elements * width;
        entries.insert(
            name.into(),
            json!({ "dtype": dtype, "shape": [elements], "data_offsets": [start, end] }),
        );
        start = end;
    }
    let text = Value::from(entries).to_string();
    [&(text.len() as u64).to_le_bytes(), text.as_bytes()].concat()
}

/// The header of [`tiny_config`], with its matrices in this type.
pub fn tiny_header(dtype: &str) -> Vec<u8> {
    header(&[
        ("model.layers.0.weight", dtype, MATRIX_ELEMENTS),
        (
            "model.embed_tokens.weight",
            if dtype == "F32" { dtype } else { "BF16" },
            OTHER_ELEMENTS,
        ),
    ])
}

fn folder_with(files: &[(&str, &[u8])]) -> TempDir {
    let folder = TempDir::new().unwrap();
    fs::write(folder.path().join("config.json"), tiny_config().to_string()).unwrap();
    for (name, bytes) in files {
        fs::write(folder.path().join(name), bytes).unwrap();
    }
    folder
}

fn inspect(files: &[(&str, &[u8])]) -> Result<Inspection> {
    Simulator::new().inspect(&Scenario::new(folder_with(files).path()))
}

#[test]
fn headers_that_agree_with_the_config_give_no_warning() {
    let model = inspect(&[("model.safetensors", &tiny_header("BF16"))]).unwrap();
    assert_eq!(model.weight_bytes, 2 * (MATRIX_ELEMENTS + OTHER_ELEMENTS));
    assert_eq!(model.warnings, [""; 0]);
}

#[test]
fn headers_that_differ_are_the_truth_and_a_warning() {
    for (dtype, bytes) in [
        ("F8_E4M3", MATRIX_ELEMENTS + 2 * OTHER_ELEMENTS),
        ("F32", 4 * (MATRIX_ELEMENTS + OTHER_ELEMENTS)),
    ] {
        let folder = folder_with(&[("model.safetensors", &tiny_header(dtype))]);
        let scenario = Scenario::new(folder.path());
        assert_eq!(Simulator::new().inspect(&scenario).unwrap().weight_bytes, bytes);
        let scenario = scenario
            .with("cluster", "l4")
            .unwrap()
            .with("runtime", "eager")
            .unwrap();
        let report = Simulator::new()
            .evaluate(&scenario)
            .unwrap()
            .into_verdict()
            .into_report();
        assert!(report.devices[0].memory.weights_bytes.abs_diff(bytes) < 4096, "{dtype}");
        assert!(report.warnings.iter().any(|warning| warning.contains("safetensors")));
    }
}

#[test]
fn shards_count_only_when_all_are_there() {
    let first = header(&[("a.weight", "I8", MATRIX_ELEMENTS), ("mtp.fc.weight", "I8", 999)]);
    let second = header(&[("b.weight", "BF16", OTHER_ELEMENTS)]);
    let files: [(&str, &[u8]); 3] = [
        ("model-00001-of-00002.safetensors", &first),
        ("consolidated.safetensors", &first),
        ("model-00002-of-00002.safetensors", &second),
    ];
    let whole = inspect(&files).unwrap();
    assert_eq!(whole.weight_bytes, MATRIX_ELEMENTS + 2 * OTHER_ELEMENTS);
    assert!(
        whole
            .guesses
            .iter()
            .any(|guess| guess.message.contains("mtp.fc.weight"))
    );
    let partial = inspect(&files[..2]).unwrap();
    assert_eq!(partial.weight_bytes, 2 * (MATRIX_ELEMENTS + OTHER_ELEMENTS));
    assert!(partial.warnings[0].contains("model-00002-of-00002.safetensors"));
    let pointer = inspect(&[("model.safetensors", b"version https://git-lfs.github.com/spec/v1\n")]);
    assert_eq!(pointer.unwrap().weight_bytes, partial.weight_bytes);
}

#[test]
fn a_damaged_header_or_index_is_refused_by_name() {
    let whole = tiny_header("BF16");
    let mismatched = String::from_utf8_lossy(&whole[8..]).replace("BF16", "BOOL");
    let cases: [(&str, &[u8]); 6] = [
        ("model.safetensors", b""),
        ("model.safetensors", &whole[..40]),
        ("model.safetensors", &[0xFF; 64]),
        ("model.safetensors", &[&whole[..8], mismatched.as_bytes()].concat()),
        (
            "model.safetensors.index.json",
            br#"{"weight_map": {"a": "../elsewhere"}}"#,
        ),
        ("hf_quant_config.json", b"[1, 2"),
    ];
    for (name, bytes) in cases {
        let error = inspect(&[(name, bytes)]).unwrap_err();
        assert!(error.place().contains(name) && error.help().is_some(), "{error}");
    }
}

#[test]
fn a_quantization_may_stand_in_a_second_file() {
    let scheme = json!({ "quantization": { "quant_algo": "FP8", "kv_cache_quant_algo": "FP8" } }).to_string();
    let folder = folder_with(&[("hf_quant_config.json", scheme.as_bytes())]);
    let scenario = Scenario::new(folder.path());
    // Each matrix has a scale for itself, and one for its input.
    let bytes = MATRIX_ELEMENTS + 7 * 8 + 2 * OTHER_ELEMENTS;
    assert_eq!(Simulator::new().inspect(&scenario).unwrap().weight_bytes, bytes);
    let outcome = Simulator::new().evaluate(&scenario.with("cluster", "l4").unwrap());
    let settings = outcome.unwrap().into_verdict().into_report().scenario;
    assert_eq!([&settings["precision"], &settings["kv-precision"]], ["fp8", "fp8"]);
}

#[test]
fn a_folder_stands_for_its_only_graph_file() {
    let graphs = crate::fuzz::samples("datasets/fixtures", "onnx");
    let folder = folder_with(&[("model.onnx", &graphs[0])]);
    let inspect = || Simulator::new().inspect(&Scenario::new(folder.path()));
    assert!(
        inspect()
            .unwrap()
            .guesses
            .iter()
            .any(|guess| guess.message.contains("model.onnx"))
    );
    fs::remove_file(folder.path().join("config.json")).unwrap();
    assert_eq!(inspect().unwrap().model_format, "onnx");
    fs::write(folder.path().join("other.onnx"), &graphs[0]).unwrap();
    assert!(inspect().unwrap_err().to_string().contains("other.onnx"));
}
