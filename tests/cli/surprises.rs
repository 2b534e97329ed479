//! Answers that must agree with each other, and mistakes that must not pass in silence.

use crate::support::{Folder, json, number, refuses, run, run_args, words};

/// Its logits take most of the card, so that some batches fail for fragmentation.
const BERT: &str = "run bert-base --cluster t4 --precision fp16";
const DIAMOND: &str = "run datasets/fixtures/diamond.pbtxt --cluster a100-sxm-80gb";
const EAGER: &str = "run gpt2 --prompt 64 --output 2 --cluster l4 --runtime eager";
const TRAINING: &str = "run gpt2 --seq 128 --cluster l4 --train";
const SERVER: &str = "serving gpt2 --prompt 64 --output 8 --cluster l4 --concurrency 4";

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
fn an_engine_s_need_allows_for_its_defaults_on_a_larger_device() {
    for runtime in ["vllm", "sglang", "tensorrt-llm"] {
        let line = format!("run llama-3-70b --output 2 --cluster l4 --runtime {runtime}");
        let need = number(&json(&line), "/devices/0/required_bytes") as u64;
        let fits_in = |capacity: u64| json(&format!("{line} --capacity {capacity}"))["fits"] == true;
        assert!(fits_in(need) && !fits_in(need / 100 * 99), "{runtime}");
    }
}

#[test]
fn a_layer_that_no_such_device_holds_still_gets_a_fix() {
    for flags in ["--cluster t4", "--cluster 16xl4 --pp 2 --runtime megatron"] {
        let report = json(&format!("run deepseek-v3 --train {flags}"));
        assert_eq!(
            json(&format!("run {}", words(&report["fixes"][0]["args"])))["fits"],
            true
        );
    }
}

#[test]
fn stages_that_get_no_layers_are_named() {
    let line = "run llama-3.2-1b --train --seq 128 --cluster 8xa100-sxm-40gb --pp 8 --runtime";
    let report = json(&format!("{line} nanotron"));
    assert_eq!(number(&report, "/devices/6/memory/weights_bytes"), 0.0);
    assert!(words(&report["warnings"]).contains("stage 6 gets no layers"));
    assert_eq!(run(&format!("{line} megatron")).stderr, "");
}

#[test]
fn limits_that_are_met_only_under_a_heavy_load_are_flagged() {
    let line = "serving gpt2 --prompt 32 --output 32 --cluster h100-sxm --runtime sglang@2025-06 --launch-time 200us \
        --per-token-limit 100ms";
    let [heavy, light] = [1000, 250].map(|rate| json(&format!("{line} --rate {rate}")));
    assert!(heavy["meets_limits"] == true && light["meets_limits"] == false);
    assert!(words(&heavy["warnings"]).contains("the limits are missed at only"));
}

#[test]
fn clients_are_said_to_wait_only_when_the_engine_is_full() {
    let line = "serving gpt2 --prompt 8 --output 2 --cluster mi355x --step-sequences 4";
    assert_eq!(run(&format!("{line} --concurrency 1")).stderr, "");
    let crowded = json(&format!("{line} --concurrency 32"));
    assert!(words(&crowded["warnings"]).contains("more clients ask"));
    assert!(number(&crowded, "/requests_per_second") <= number(&crowded, "/capacity_requests_per_second"));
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
        (DIAMOND, "--host-memory 1GiB", "--host-memory"),
        (EAGER, "--memory-fraction 50%", "--memory-fraction"),
        (EAGER, "--step-sequences 4", "--step-sequences"),
        (TRAINING, "--overlap tp", "--overlap"),
        (TRAINING, "--recompute experts", "--recompute"),
        (SERVER, "--percentile 99", "--percentile"),
        (SERVER, "--seed 3", "--seed"),
        (SERVER, "--router random", "--router"),
        (SERVER, "--network 1GB/s", "--network"),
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
    for flags in [
        "--seed 3 --length-spread 50%",
        "--percentile 99 --per-token-limit 1s",
        "--seed 0",
    ] {
        assert_eq!(run(&format!("{SERVER} {flags}")).stderr, "", "{flags}");
    }
    assert_eq!(
        run(&format!("{TRAINING} --offload optimizer --host-memory 64GiB")).stderr,
        ""
    );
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
    let other = folder.write("other.json", r#"{"a": 1}"#);
    refuses(
        &format!("calibrate {other} --runtime vllm -o /dev/null"),
        "`vllm bench serve`",
    );
}

#[test]
fn the_cluster_that_a_help_offers_can_be_pasted() {
    let folder = Folder::new();
    let file = folder.write("lab gpu.toml", "[[device]]\nname = 't4'\nbase = 't4'\nmemory = '8GiB'");
    for command in ["run", "serving --rate 1"] {
        let ran = run_args(command.split(' ').chain(["gpt2", "--tp", "2", "--cluster", &file]));
        let offered = shlex::split(ran.stderr.rsplit_once("or use").unwrap().1).unwrap();
        assert_eq!(offered.last(), Some(&format!("2x{file}")));
    }
}

#[test]
fn columns_of_requests_that_are_not_read_are_named() {
    let folder = Folder::new();
    let table = folder.write(
        "load.csv",
        "arrival_seconds,prompt,output,cached_tokens\n0,8,2,4\n1,8,2,4\n",
    );
    let report = json(&format!("serving gpt2 --cluster l4 --requests {table}"));
    assert!(report["guesses"].to_string().contains("not read: cached_tokens"));
}

#[test]
fn a_slip_in_a_recipe_is_no_other_run() {
    let folder = Folder::new();
    let factory = |stage: &str| {
        let text = format!("model_name_or_path: gpt2\ndo_train: true\ncutoff_len: 128\nstage: {stage}\n");
        format!("run {} --cluster l4", folder.write("factory.yaml", text))
    };
    assert_eq!(
        json(&factory("SFT"))["step_seconds"],
        json(&factory("sft"))["step_seconds"]
    );
    refuses(&factory("sft."), "line 4, `stage`");
    let titan = folder.write(
        "titan.toml",
        "[model]\nname = 'other'\nflavor = '8B'\n[training]\nseq_len = 128\n",
    );
    refuses(&format!("run --from {titan} --cluster l4"), "line 3, `model.flavor`");
    let zero = folder.write("zero.json", r#"{"zero_optimization": {"stage": 2.0}}"#);
    assert_eq!(
        json(&format!("run gpt2 --train --from {zero} --cluster 2xl4"))["scenario"]["zero"],
        2
    );
}

#[test]
fn the_largest_batch_counts_prompts_and_pairs_as_the_flag_does() {
    let line = "run gpt2 --train --seq 32 --cluster h100-sxm --global-batch 4";
    for method in ["grpo --rollouts 3", "dpo"] {
        let largest = &json(&format!("{line} --method {method} --batch max"))["largest"];
        assert!(
            largest["size"] == 4 && largest["limit"] == "the global batch allows no more",
            "{largest}"
        );
        refuses(
            &format!("{line} --method {method} --batch 3"),
            "of 4 does not split into passes of 3",
        );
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
