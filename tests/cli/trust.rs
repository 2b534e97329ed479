//! Intervals, close calls and evidence.

use serde_json::Value;

use crate::support::{json, number, run};

const LORA: &str =
    "run llama-3.2-1b --train --lora 16 --seq 4096 --batch 2 --runtime hf-trainer --cluster a100-sxm-80gb";

fn width(report: &Value, low: &str, high: &str) -> f64 {
    number(report, high) / number(report, low)
}

#[test]
fn a_verdict_is_close_just_while_the_capacity_lies_in_the_interval() {
    let roomy = json(LORA);
    let [low, need, high] = ["_low", "", "_high"].map(|end| number(&roomy, &format!("/devices/0/required{end}_bytes")));
    assert!(low < need && need < high && roomy["close_call"] == false);
    for (capacity, fits, is_close) in [
        (0.7 * low, false, false),
        (1.005 * need, true, true),
        (1.05 * high, true, false),
    ] {
        let command = format!("{LORA} --capacity {}", capacity as u64);
        let report = json(&command);
        assert_eq!(
            (&report["fits"], &report["close_call"]),
            (&fits.into(), &is_close.into())
        );
        assert_eq!(run(&command).stdout.contains(". It is a"), is_close);
    }
}

#[test]
fn an_arena_that_is_planned_exactly_has_no_interval() {
    let device = &json("run datasets/fixtures/cnn.tflite --cluster cortex-m55")["devices"][0];
    assert_eq!(device["required_low_bytes"], device["required_high_bytes"]);
}

#[test]
fn what_was_not_measured_is_named_and_widens_the_interval() {
    let step = |report: &Value| width(report, "/step_low_seconds", "/step_high_seconds");
    let known = json(LORA);
    assert_eq!(known["evidence"], "measured");
    for (command, news) in [
        (LORA.replace("a100-sxm-80gb", "ascend-910b"), "on ascend-910b"),
        (format!("{LORA} --method dpo"), "with DPO or GRPO"),
    ] {
        let report = json(&command);
        assert!(report["evidence"] == "extrapolated" && step(&report) > step(&known));
        assert!(report["guesses"].to_string().contains(news), "{news}");
    }
}

#[test]
fn a_guessed_price_widens_the_cost_and_a_given_one_does_not() {
    let beyond_time = |flags: &str| {
        let report = json(&format!("{LORA} --tokens 1e9 {flags}"));
        width(&report, "/budget/low_dollars", "/budget/high_dollars")
            / width(&report, "/budget/low_days", "/budget/high_days")
    };
    assert!(beyond_time("") > 1.1 && (beyond_time("--price 2") - 1.0).abs() < 1e-9);
}

#[test]
fn a_sweep_folds_its_prices_into_one_guess() {
    let text = run("sweep gpt2 --prompt 8 --output 2 --vary cluster=t4,l4,a10g").stdout;
    assert_eq!(text.matches("--price").count(), 1, "{text}");
}
