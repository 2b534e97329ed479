//! Training steps and parallel plans.

use serde_json::{Value, json as object};

use crate::support::{Folder, assert_close, json, number, refuses, words};

const LLAMA: &str = "run llama-3-8b --train --seq 4096";
const PARAMETERS: f64 = 8_030_261_248.0;

fn held(report: &Value, kind: &str) -> f64 {
    number(report, &format!("/devices/0/memory/{kind}_bytes"))
}

#[test]
fn mixed_precision_adam_takes_eighteen_bytes_a_parameter() {
    let report = json(&format!("{LLAMA} --cluster 8xh100-sxm --runtime megatron"));
    assert_eq!(held(&report, "weights"), 2.0 * PARAMETERS);
    assert_eq!(held(&report, "gradients"), 4.0 * PARAMETERS);
    assert_eq!(held(&report, "optimizer"), 12.0 * PARAMETERS);
    let sharded = json(&format!("{LLAMA} --cluster 8xh100-sxm --runtime megatron --zero 1"));
    assert_eq!(held(&sharded, "optimizer"), 12.0 * PARAMETERS / 8.0);
}

#[test]
fn each_optimizer_has_its_own_state() {
    let state = |name: &str| {
        held(
            &json(&format!(
                "{LLAMA} --cluster h100-sxm --runtime megatron --optimizer {name}"
            )),
            "optimizer",
        ) / PARAMETERS
            - 4.0
    };
    assert_eq!([state("sgd"), state("momentum"), state("adam")], [0.0, 4.0, 8.0]);
    assert_close(state("adam8bit"), 2.0 * (1.0 + 4.0 / 256.0), 1e-4);
    assert!((0.0..0.01).contains(&state("adafactor")));
}

#[test]
fn a_step_is_three_forward_passes_of_flops() {
    let (tokens, embedding, norms) = (4096.0, 128_256.0 * 4096.0, 65.0 * 4096.0);
    let forward = 2.0 * tokens * (PARAMETERS - embedding - norms) + 32.0 * 4.0 * tokens * tokens * 4096.0;
    for plan in [
        "",
        "--tp 8 --sequence-parallel",
        "--pp 4 --recompute full",
        "--cp 2 --zero 3",
    ] {
        let report = json(&format!("{LLAMA} --cluster 8xh100-sxm --global-batch 16 {plan}"));
        assert_close(number(&report, "/matmul_flops"), 16.0 * 3.0 * forward, 1e-9);
    }
}

/// Table 2 of Korthikanti et al., "Reducing Activation Recomputation in Large Transformer Models".
#[test]
fn a_layer_saves_what_the_megatron_paper_counts() {
    let (folder, (s, h, a, t)) = (Folder::new(), (2048.0, 4096.0, 32.0, 8.0));
    let saved = |layers: u64, plan: &str| {
        let config = object!({
            "model_type": "gpt2", "n_embd": 4096, "n_head": 32, "n_layer": layers, "n_positions": 2048,
            "vocab_size": 51200
        });
        let path = folder.write("config.json", config.to_string());
        held(
            &json(&format!(
                "run {path} --train --seq 2048 --attention unfused --runtime megatron --cluster 8xh100-sxm {plan}"
            )),
            "activations",
        )
    };
    for (plan, expected) in [
        ("", 34.0 + 5.0 * a * s / h),
        ("--tp 8", 10.0 + 24.0 / t + 5.0 * a * s / (h * t)),
        ("--tp 8 --sequence-parallel", (34.0 + 5.0 * a * s / h) / t),
        ("--tp 8 --sequence-parallel --recompute selective", 34.0 / t),
        ("--recompute full", 2.0),
    ] {
        assert_close(saved(9, plan) - saved(8, plan), s * h * expected, 0.005);
    }
}

#[test]
fn lora_trains_only_its_adapters() {
    let report = json(&format!("{LLAMA} --cluster h100-sxm --runtime megatron --lora 16"));
    // What the peft library counts for rank 16 on all linear layers.
    assert_eq!(held(&report, "optimizer"), 12.0 * 41_943_040.0);
}

#[test]
fn a_token_budget_becomes_days_and_dollars() {
    let report = json(&format!(
        "{LLAMA} --cluster 64xh100-sxm --zero 3 --global-batch 1024 --tokens 4194304000 --price 2"
    ));
    let hours = 1000.0 * number(&report, "/step_seconds") / 3600.0;
    assert_close(number(&report, "/budget/days"), hours / 24.0, 1e-9);
    assert_close(number(&report, "/budget/dollars"), hours * 128.0, 1e-9);
}

#[test]
fn a_plan_that_cannot_be_built_lists_values_that_can() {
    refuses(
        &format!("{LLAMA} --cluster 6xh100-sxm --tp 3"),
        "--tp can be 1, 2, 4, 8, 16, 32",
    );
    refuses(
        &format!("{LLAMA} --cluster 8xh100-sxm --global-batch 12"),
        "can be 8, 16",
    );
    refuses(
        &format!("{LLAMA} --cluster 4xh100-sxm --pp 4 --virtual-stages 2 --global-batch 6"),
        "multiple of 4",
    );
    refuses(&format!("{LLAMA} --cluster 64xh100-sxm --pp 64"), "up to 34");
    refuses(
        "run datasets/fixtures/resnet50.pb --train --cluster 2xt4 --tp 2",
        "config.json",
    );
}

#[test]
fn fsdp_keeps_only_its_narrow_weights_whole_at_stage_2() {
    let report = json(&format!("{LLAMA} --cluster 8xh100-sxm --runtime eager --zero 2"));
    assert_eq!(held(&report, "weights"), (2.0 + 4.0 / 8.0) * PARAMETERS);
}

#[test]
fn quantized_weights_save_memory_and_cost_time() {
    let [plain, quantized] = ["", "--weight-precision nf4"].map(|flag| {
        json(&format!(
            "run llama-2-7b --train --cluster a100-sxm-80gb --seq 2048 --lora 16 {flag}"
        ))
    });
    assert!(held(&quantized, "weights") < held(&plain, "weights") / 3.0);
    assert!(number(&quantized, "/step_seconds") > number(&plain, "/step_seconds"));
}

#[test]
fn a_length_is_checked_however_it_is_given() {
    refuses(
        "run llama-3-8b --train --cluster 3xa100-sxm-80gb --cp 3",
        "do not split",
    );
    refuses(
        "run gpt2 --train --cluster 2xl4 --dim sequence=1001 --cp 2",
        "do not split",
    );
    assert!(words(&json("run gpt2 --train --cluster l4 --dim sequence=1030")["warnings"]).contains("1,024 positions"));
}

#[test]
fn sends_that_overlap_shorten_a_pipeline() {
    let folder = Folder::new();
    let step = |overlaps: bool| {
        let runtime = folder.write("stack.toml", format!("base = 'megatron'\noverlaps_sends = {overlaps}"));
        let plan = "--cluster 4xh100-sxm --per-node 1 --network 5Gbit/s --pp 4 --global-batch 16";
        number(&json(&format!("{LLAMA} {plan} --runtime {runtime}")), "/step_seconds")
    };
    assert!(step(true) < 0.95 * step(false));
}

#[test]
fn slow_attention_kernels_are_a_guess_where_they_matter() {
    let is_listed = |seq: u64| {
        let report = json(&format!(
            "run llama-3-8b --train --cluster 8xh100-sxm --runtime eager@2.0 --zero 3 --seq {seq}"
        ));
        report["guesses"]
            .as_array()
            .unwrap()
            .iter()
            .any(|guess| guess["subject"] == "attention speed")
    };
    assert_eq!([is_listed(256), is_listed(16384)], [false, true]);
}

/// Gemma 2 has 42 layers, whose two kinds alternate.
#[test]
fn alternating_layers_count_one_by_one() {
    let plan = "run gemma-2-9b --train --seq 256";
    for flags in ["--pp 4", "--pp 32 --runtime nanotron"] {
        let report = json(&format!("{plan} --cluster 32xh100-sxm {flags}"));
        let layers = report["layers_by_chunk"].as_array().unwrap().iter();
        assert_eq!(layers.map(|count| count.as_u64().unwrap()).sum::<u64>(), 42, "{flags}");
    }
    let seconds = |flags: &str| number(&json(&format!("{plan} --cluster h100-sxm {flags}")), "/step_seconds");
    assert_close(seconds("--recompute-layers 42"), seconds("--recompute full"), 1e-9);
}
