//! The readers of GGUF files, safetensors headers and quantization configs.

use serde_json::json;

use super::{Mutator, Tree, mutated_bytes, mutated_text, run, words_in};
use crate::import::Model;
use crate::import::checkpoint::safetensors::read_header;
use crate::import::checkpoint::tests::{tiny_config, tiny_header};
use crate::import::gguf::tests::FOLDER;
use crate::{Scenario, Simulator};

#[test]
fn gguf() {
    let samples = super::samples(FOLDER, "gguf");
    let make = |dice: &mut super::Dice| {
        // Half of the cases change the metadata, which is a small part of the header.
        let sample = dice.pick(&samples);
        let (front, back) = sample.split_at(*dice.pick(&[1000, sample.len()]));
        [&mutated_bytes(dice, front), back].concat()
    };
    run("gguf", 300, make, |bytes, _| {
        let model = Model::from_bytes("case", bytes.to_vec().into(), &Default::default())?;
        model.bind(&Default::default()).map(drop)
    });
}

#[test]
fn safetensors() {
    let header = tiny_header("F8_E4M3");
    let text = [str::from_utf8(&header[8..]).unwrap()];
    let make = |dice: &mut super::Dice| {
        let json = mutated_text(dice, &text);
        let whole = [&(json.len() as u64).to_le_bytes(), json.as_bytes()].concat();
        if dice.below(4) == 0 {
            mutated_bytes(dice, &header)
        } else {
            whole
        }
    };
    run("safetensors", 1000, make, |bytes, _| read_header(bytes).map(drop));
}

#[test]
fn quantizations() {
    let weights = json!({ "type": "int", "num_bits": 4, "group_size": 32, "strategy": "group", "symmetric": false });
    let sections = [
        json!({ "quant_method": "fp8", "weight_block_size": [128, 128], "modules_to_not_convert": ["layers.0*"] }),
        json!({ "quant_method": "gptq", "bits": 4, "group_size": 32, "dynamic": { "+:.*mlp": { "bits": 8 } } }),
        json!({ "config_groups": { "a": { "targets": ["re:.*q_proj"], "weights": weights } }, "ignore": ["mlp"] }),
        json!({ "quant_algo": "MIXED_PRECISION", "quantized_layers": { "mlp": { "quant_algo": "NVFP4" } } }),
        json!({ "bits": 4, "group_size": 64, "mode": "affine", "lm_head": false }),
    ];
    let words = words_in("src/quantization/methods");
    let mutator = Mutator::new(sections.iter().map(Tree::from_json), words, "quant_method");
    let make = |dice: &mut _| {
        let mut config = tiny_config();
        config["quantization_config"] = mutator.mutated(dice).into_json();
        config.to_string().into()
    };
    run("quantizations", 300, make, |_, path| {
        Simulator::new().inspect(&Scenario::new(path)).map(drop)
    });
}
