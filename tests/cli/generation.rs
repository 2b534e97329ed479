//! Generating one batch from a config.

use crate::support::{assert_close, json, number};

#[test]
fn the_stages_of_a_pipeline_hold_each_weight_once() {
    for runtime in ["vllm", "eager"] {
        let report = json(&format!(
            "run llama-3-8b --cluster 4xl40s --pp 4 --output 16 --runtime {runtime}"
        ));
        let held = (0..4).map(|stage| number(&report, &format!("/devices/{stage}/memory/weights_bytes")));
        assert_eq!(held.sum::<f64>(), 2.0 * number(&report, "/parameters"));
    }
}

#[test]
fn the_chunks_of_prompts_follow_each_other_through_a_pipeline() {
    let first_token = |plan: &str| {
        let report = json(&format!("run llama-3-8b --batch 16 --prompt 8192 --output 1 {plan}"));
        number(&report, "/first_token_seconds")
    };
    // 16 chunks take 16 + 3 turns of a quarter of the layers, and pay a little for their sends.
    let ratio = first_token("--cluster 4xh100-sxm --pp 4") / first_token("--cluster h100-sxm");
    assert_close(ratio, 19.0 / 64.0, 0.08);
}

#[test]
fn a_pipeline_that_decodes_one_batch_is_bound_by_its_bubble() {
    let report = json("run llama-3-8b --cluster 4xh100-sxm --pp 4");
    assert_eq!(report["bound"], "bubble");
    assert!(
        report["guesses"]
            .as_array()
            .unwrap()
            .iter()
            .any(|guess| guess["subject"] == "pp")
    );
}

#[test]
fn attention_that_a_window_hides_is_not_counted_as_used() {
    let report = json("run gemma-3-27b --cluster h200-sxm --prompt 131000 --output 1");
    assert!(number(&report, "/utilization") < 1.0);
}

#[test]
fn no_runtime_reads_the_weights_faster_than_the_memory_can() {
    let folder = crate::support::Folder::new();
    let profile = "base = 'vllm'\ndecode_product_speed = 100\nmemory_speed = 100\nschedule_time = '0us'";
    let report = json(&format!(
        "run llama-3-8b --cluster h100-sxm --runtime {}",
        folder.write("fast.toml", profile)
    ));
    // Every weight but the embedding, in two bytes, at 3.35 TB/s.
    let least = 2.0 * (number(&report, "/parameters") - 128_256.0 * 4096.0) / 3.35e12;
    assert!((least..1.2 * least).contains(&number(&report, "/per_token_seconds")));
}

#[test]
fn a_batch_that_the_engine_would_queue_is_pointed_out() {
    let is_noted = |most: u64| {
        let report = json(&format!(
            "run gpt2 --runtime vllm --batch 8 --output 4 --step-sequences {most}"
        ));
        report["warnings"].to_string().contains("queue the rest")
    };
    assert_eq!([7, 8].map(is_noted), [true, false]);
}
