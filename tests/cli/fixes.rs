//! Fixes, `--batch max` and `--seq max`.

use crate::support::{json, number, refuses, words};

const RESNET: &str = "run datasets/fixtures/resnet50.onnx --cluster t4";

/// The arguments of each fix, once each has been run and found to be as it says.
#[track_caller]
fn fixes(line: &str) -> Vec<String> {
    let report = json(line);
    let fixes = report["fixes"].as_array().unwrap();
    assert!(report["fits"] == false && (1..=3).contains(&fixes.len()), "{line}");
    for fix in fixes {
        let again = json(&format!("run {}", words(&fix["args"])));
        assert!(
            again["fits"] == true && again["step_seconds"] == fix["step_seconds"],
            "{fix}"
        );
    }
    fixes.iter().map(|fix| words(&fix["args"])).collect()
}

#[test]
fn every_kind_of_rejection_has_a_fix_of_its_kind() {
    for (line, expected) in [
        ("run llama-3-8b --train --cluster 8xa100-sxm-80gb", "--zero"),
        ("run llama-3-8b --train --cluster l40s", "--lora"),
        ("run llama-3.1-70b --cluster h100-sxm", "--weight-precision"),
        ("run llama-3.1-70b --cluster 4xh100-sxm", "--tp 2"),
        ("run llama-3.1-405b --cluster 8xl4", "64xl4"),
        ("run llama-3.1-8b --cluster l4 --prompt 100000", "--prompt"),
        (
            "run llama-3.2-1b --train --cluster l40s --batch 64 --global-batch 64",
            "--global-batch 64",
        ),
        (
            "run datasets/fixtures/resnet50.onnx --cluster t4 --shape image=4096x3x224x224",
            "--batch",
        ),
        (
            "run datasets/fixtures/cnn.tflite --cluster ethos-u55-128 --capacity 64",
            "--capacity",
        ),
    ] {
        let fixes = fixes(line);
        assert!(fixes.iter().any(|args| args.contains(expected)), "{line}: {fixes:?}");
    }
}

#[test]
fn a_plan_that_fits_has_no_fixes() {
    assert_eq!(json(RESNET)["fixes"], serde_json::json!([]));
}

#[test]
fn the_largest_size_fits_and_the_next_does_not() {
    for (line, flag) in [
        (RESNET, "batch"),
        ("run llama-3-8b --cluster l4", "batch"),
        ("run llama-3.1-8b --cluster l4", "seq"),
        ("run llama-3.2-1b --train --cluster l40s", "seq"),
    ] {
        let largest = json(&format!("{line} --{flag} max"));
        let size = number(&largest, "/largest/size");
        assert_eq!(
            largest["step_seconds"],
            json(&format!("{line} --{flag} {size}"))["step_seconds"]
        );
        assert!(
            largest["fits"] == true && json(&format!("{line} --{flag} {}", size + 1.0))["fits"] == false,
            "{line}"
        );
    }
}

#[test]
fn the_fix_of_a_batch_is_the_largest() {
    let largest = number(&json(&format!("{RESNET} --batch max")), "/scenario/batch");
    assert!(fixes(&format!("{RESNET} --batch 4096"))[0].contains(&format!("--batch {largest} ")));
}

#[test]
fn the_largest_size_keeps_to_the_global_batch_and_to_a_sliding_window_s_positions() {
    assert_eq!(
        json("run gpt2 --train --seq 64 --cluster 2xl4 --global-batch 12 --batch max")["scenario"]["batch"],
        6
    );
    assert_eq!(
        json("run mistral-7b --cluster l40s --output 8 --seq max")["scenario"]["prompt"],
        32_768 - 8
    );
}

#[test]
fn where_no_size_fits_the_smallest_is_rejected() {
    let report = json("run llama-3-70b --cluster l4 --batch max");
    assert!(report["fits"] == false && report["scenario"]["batch"] == 1);
}

#[test]
fn a_search_without_an_answer_is_refused() {
    refuses("run gpt2 --cluster t4 --batch max --seq max", "both");
    refuses(&format!("{RESNET} --capacity 0 --batch max"), "--capacity");
    refuses(&format!("{RESNET} --seq max"), "--seq");
}
