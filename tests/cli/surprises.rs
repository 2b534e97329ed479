//! Answers that must agree with each other, and mistakes that must not pass in silence.

use crate::support::{Folder, json, number, refuses, run, words};

/// Its logits take most of the card, so that some batches fail for fragmentation.
const BERT: &str = "run bert-base --cluster t4 --precision fp16";
const DIAMOND: &str = "run datasets/fixtures/diamond.pbtxt --cluster a100-sxm-80gb";

#[test]
fn every_batch_below_the_largest_fits() {
    let line = format!("{BERT} --capacity 4GiB");
    let largest = number(&json(&format!("{line} --batch max")), "/largest/size") as u64;
    let swept = json(&format!(
        "{} --vary batch=1..{}",
        line.replace("run", "sweep"),
        largest + 1
    ));
    let results = swept["results"].as_array().unwrap();
    let first_failure = results.iter().position(|result| result["report"]["fits"] == false);
    assert!(largest > 32 && first_failure == Some(largest as usize), "{largest}");
}

#[test]
fn the_stated_need_is_enough_and_not_much_more() {
    for line in [
        &format!("{BERT} --batch 600"),
        "run gpt2-xl --train --seq 1024 --batch 8 --cluster 2xt4 --pp 2",
        "run llama-3-8b --train --seq 1024 --cluster t4",
    ] {
        let report = json(line);
        let needs = report["devices"].as_array().unwrap().iter();
        let need = needs
            .map(|device| number(device, "/required_bytes") as u64)
            .max()
            .unwrap();
        let fits_in = |capacity: u64| json(&format!("{line} --capacity {capacity}"))["fits"] == true;
        assert!(
            report["fits"] == false && fits_in(need) && !fits_in(need / 100 * 95),
            "{line}"
        );
    }
}

#[test]
fn a_batch_that_fails_for_fragmentation_is_lowered_a_little() {
    let report = json(&format!("{BERT} --batch 416"));
    assert_eq!(report["failure"]["cause"], "fragmentation");
    let args = words(&report["fixes"][0]["args"]);
    assert!(args.contains("--batch 41") || args.contains("--batch 40"), "{args}");
}

#[test]
fn logits_that_no_device_holds_still_get_a_fix() {
    let flags = "--batch 64 --prompt 4096 --output 2 --runtime eager --weight-precision fp8";
    let report = json(&format!("run llama-3.1-70b {flags} --cluster 2xtpu-v5e"));
    assert_eq!(
        json(&format!("run {}", words(&report["fixes"][0]["args"])))["fits"],
        true
    );
}

#[test]
fn a_flag_that_has_no_effect_says_so() {
    for (line, flags, naming) in [
        (DIAMOND, "--channels-last", "--channels-last"),
        (DIAMOND, "--per-node 4", "--per-node"),
        (DIAMOND, "--network 1GB/s", "--network"),
        (DIAMOND, "--workers 3", "--workers"),
        (DIAMOND, "--runtime grappler --precision tf32", "--precision"),
        ("run gpt2 --seq 128 --cluster l4", "--order lifo", "--order"),
        ("run gpt2 --seq 128 --cluster l4 --train", "--zero 2", "--zero"),
        (
            "run gpt2 --seq 128 --cluster l4 --train",
            "--runtime vllm",
            "does not train",
        ),
    ] {
        assert!(run(&format!("{line} {flags}")).stderr.contains(naming), "{flags}");
    }
    let effective = "run gpt2 --seq 128 --cluster 4xl4 --train --zero 2 --per-node 2 --network 1Gbit/s --streams 1";
    assert_eq!(run(effective).stderr, "");
}

#[test]
fn slips_are_named() {
    refuses("run gpt2 --prompt 128.000", "128 or 128000");
    refuses("run gpt2 --prompt max", "--seq");
    refuses("run gpt2 --tensor-parallel 2", "--tp");
    refuses("serving gpt2 --qps=2", "--rate");
    let folder = Folder::new();
    refuses(
        &format!("run {}", folder.write("titan.toml", "[model]\nname = 'llama3'")),
        "--from",
    );
    let runs = folder.write(
        "runs.csv",
        "model,cluster,step_seconds\ngpt2,t4,1\ngpt2,l4,2\nTotal,,3\n",
    );
    refuses(&format!("calibrate {runs} --runtime vllm -o /dev/null"), "total");
}

#[test]
fn the_largest_batch_counts_prompts_and_pairs_as_the_flag_does() {
    let line = "run gpt2 --train --seq 32 --cluster h100-sxm --global-batch 4";
    for method in ["grpo --rollouts 3", "dpo"] {
        let largest = &json(&format!("{line} --method {method} --batch max"))["largest"];
        assert!(largest["size"] == 4 && largest["limit"] == "the global batch allows no more", "{largest}");
        refuses(&format!("{line} --method {method} --batch 3"), "of 4 does not split into passes of 3");
    }
}

#[test]
fn the_rollouts_of_grpo_have_the_models_family() {
    let folder = Folder::new();
    let config = run("models qwen3-0.6b").stdout.replace("\"qwen3\"", "\"next_model\"");
    assert!(config.contains("next_model"));
    let model = folder.write("config.json", config);
    let family = folder.write("family.toml", "[next_model]\ninherits = 'qwen3'\n");
    let step = |model: &str| {
        let line = format!("run {model} --train --seq 32 --cluster h100-sxm --method grpo");
        number(&json(&line), "/step_seconds")
    };
    assert_eq!(step(&format!("{model} --family {family}")), step("qwen3-0.6b"));
}
