//! `dryfit serving` with engines' rules, pools, speculation and models that generate nothing.

use crate::support::{Folder, assert_close, json, number, refuses, run};

const SMALL: &str = "llama-3-8b --prompt 1000 --output 100 --step-sequences 32";

#[test]
fn run_and_serving_agree_on_the_longest_request() {
    for runtime in ["vllm", "vllm@0.11", "sglang", "tensorrt-llm"] {
        let plan = format!("llama-3-8b --cluster l40s --runtime {runtime} --output 8");
        let served = json(&format!("serving {plan} --prompt 8 --concurrency 1 --count 1"));
        let longest = number(&served, "/memory/longest_request_tokens");
        let fits = |share: f64| json(&format!("run {plan} --prompt {}", (share * longest) as u64))["fits"].clone();
        assert_eq!([fits(0.98), fits(1.02)], [true, false], "{runtime}");
    }
}

#[test]
fn an_engine_that_would_not_start_says_why() {
    let plan = "serving llama-3.1-8b --cluster l4 --concurrency 2";
    let ran = run(plan);
    assert!(
        ran.code == 0 && ran.stderr.contains("--max-model-len"),
        "{}",
        ran.stderr
    );
    assert_eq!(json(plan)["launchable"], false);
    assert_eq!(json(&format!("{plan} --max-model-len 4096"))["launchable"], true);
    assert_eq!(
        json(&format!(
            "serving {SMALL} --concurrency 1 --cluster mi300x --runtime tensorrt-llm"
        ))["launchable"],
        false
    );
    let found = json("serving llama-3.1-8b --cluster 1xl4 --concurrency 2 --cheapest");
    assert_eq!(found["plans"][0]["report"]["launchable"], true);
}

#[test]
fn the_bounds_of_a_search_lose_no_plan() {
    let search = "serving llama-3-8b --prompt 600 --output 60 --step-sequences 64 --count 400 --rate 25 \
        --per-token-limit 45ms --cheapest --top 4 --cluster 32xl4 --cluster 8xl40s --cluster 4xh100-sxm --cluster 8xa10g";
    let (pruned, full) = (json(search), json(&format!("{search} --exhaustive")));
    assert_eq!(pruned["plans"], full["plans"]);
    assert!(number(&pruned, "/evaluated") < number(&full, "/evaluated"));
}

#[test]
fn the_bounds_of_a_closed_loop_lose_no_plan() {
    let search = "serving llama-3.2-1b --prompt 200 --output 20 --step-sequences 8 --concurrency 200 \
        --first-token-limit 150ms --cheapest --top 3 --cluster 32xl4 --cluster 16xl40s --cluster 8xh100-sxm --pp 1";
    let (pruned, full) = (json(search), json(&format!("{search} --exhaustive")));
    assert!(pruned["plans"][0].is_object());
    assert_eq!(pruned["plans"], full["plans"]);
}

#[test]
fn a_search_knows_that_gguf_types_mean_llama_cpp() {
    let search = "serving llama-3-8b --weight-precision q4_k_m --prompt 64 --output 16 --concurrency 16 --cheapest \
        --first-token-limit 200ms --per-token-limit 15ms --cluster 8xrtx-4090";
    let found = json(search);
    // Two cards are two servers here, not the one pipeline that llama.cpp would make of them.
    let best = &found["plans"][0]["report"];
    assert_eq!([&best["devices"], &best["replicas"]], [2, 2]);
    assert_eq!(found["plans"], json(&format!("{search} --exhaustive"))["plans"]);
    let named = json(&format!("{search} --runtime llama-cpp"));
    assert_eq!(found["plans"][0]["report"], named["plans"][0]["report"]);
}

#[test]
fn a_draft_model_stays_on_the_gpu() {
    let weights = |flags: &str| {
        let server = "serving llama-3-8b --runtime llama-cpp --cluster rtx-4090 --prompt 64 --output 8 --concurrency 1";
        number(&json(&format!("{server} {flags}")), "/memory/weights_bytes")
    };
    let added = |split: &str| weights(&format!("{split} --speculate 2 --draft llama-3.2-1b")) - weights(split);
    assert_eq!(added("--gpu-layers 8"), added(""));
}

#[test]
fn a_step_encodes_only_so_many_recordings() {
    let needs = |flags: &str| {
        let server = "serving whisper-large-v3 --cluster h100-sxm --prompt 4 --output 8 --concurrency 1 --count 2";
        number(
            &json(&format!("{server} --step-tokens 8192 {flags}")),
            "/memory/required_bytes",
        )
    };
    // A budget of 8,192 tokens holds five recordings of 1,500 frames, however short their prompts are.
    assert_close(needs("--step-sequences 256"), needs("--step-sequences 5"), 0.1);
}

#[test]
fn an_unmeasured_winner_of_a_close_race_names_the_measured_plan() {
    let rival = |dollars: f64| {
        let found = json(&format!(
            "serving {SMALL} --concurrency 2 --cheapest --top 1 --cluster 1xh100-pcie --cluster 1xh100-sxm \
            --price h100-pcie=2 --price h100-sxm={dollars}"
        ));
        assert_eq!(found["plans"][0]["report"]["evidence"], "extrapolated");
        found["best_measured"]["report"]["scenario"]["cluster"].clone()
    };
    assert_eq!(rival(2.1), "1xh100-sxm");
    assert!(rival(9.0).is_null());
}

#[test]
fn pools_must_add_up() {
    let plan = format!("serving {SMALL} --concurrency 8 --cluster 8xh100-sxm --tp 2 --prefill-tp 1 --prefill-replicas");
    refuses(&format!("{plan} 3"), "can be 2, 4, 6");
    let report = json(&format!("{plan} 2"));
    assert_eq!(
        [number(&report, "/replicas"), number(&report, "/prefill/replicas")],
        [3.0, 2.0]
    );
    let apart = json(&format!(
        "serving {SMALL} --concurrency 8 --cluster l40s --prefill-cluster 2xh100-sxm --price 1"
    ));
    assert_eq!(number(&apart, "/dollars_per_hour"), 3.0);
}

#[test]
fn speculation_pays_only_if_drafts_are_accepted() {
    let per_token = |flags: &str| {
        number(
            &json(&format!("serving {SMALL} --cluster h100-sxm --concurrency 1 {flags}")),
            "/per_token/mean_seconds",
        )
    };
    let [wasted, useful] =
        [1, 3].map(|tokens| per_token(&format!("--speculate 2 --draft llama-3.2-1b --accepted {tokens}")));
    assert!(useful < per_token("") && per_token("") < wasted);
    assert_close(wasted / useful, 3.0, 0.02);
    refuses(
        &format!("serving {SMALL} --rate 1 --speculate 2 --accepted 0.8"),
        "from 1 to 3",
    );
}

#[test]
fn the_highest_rate_is_the_edge_of_the_limits() {
    let plan = format!("serving {SMALL} --cluster l40s --per-token-limit 35ms --count 300 --rate");
    let rate = number(&json(&format!("{plan} max")), "/requests_per_second");
    assert_eq!(
        [1.0, 1.1].map(|share| run(&format!("{plan} {}", share * rate)).code),
        [0, 1]
    );
}

#[test]
fn a_sweep_over_the_load_is_a_curve() {
    let swept = json(&format!("sweep {SMALL} --cluster l40s --vary concurrency=1,16"));
    for figure in ["output_tokens_per_second", "per_token/mean_seconds"] {
        assert!(
            number(&swept, &format!("/results/0/report/{figure}"))
                < number(&swept, &format!("/results/1/report/{figure}"))
        );
    }
}

#[test]
fn an_encoder_is_batched_as_its_requests_queue() {
    let model = "bert-base --seq 128 --cluster l4";
    let (calm, burst) = (
        json(&format!("serving {model} --rate 0.1")),
        json(&format!("serving {model} --arrivals burst --count 64")),
    );
    assert_close(
        number(&calm, "/whole_request/p50_seconds"),
        number(&json(&format!("run {model}")), "/step_seconds"),
        1e-6,
    );
    assert_close(number(&burst, "/mean_batch"), 32.0, 1e-9);
}

#[test]
fn a_lone_request_with_images_takes_what_run_says() {
    let plan = "qwen3-vl-8b --cluster h100-sxm --prompt 64 --output 8 --images 4 --image-size 1024x1024";
    let first_token = |flags: &str| {
        let served = json(&format!("serving {plan} --concurrency 1 --count 4 {flags}"));
        number(&served, "/first_token/p50_seconds")
    };
    let alone = number(&json(&format!("run {plan}")), "/first_token_seconds");
    assert_close(first_token(""), alone, 0.05);
    // A prompt that is cached whole needs no tower either.
    assert!(first_token("--distinct-prompts 1") < alone / 3.0);
    refuses("serving gpt2 --cluster l4 --rate 1 --images 1", "no vision tower");
}

#[test]
fn routed_and_shared_experts_are_summed_over_the_ranks_once() {
    let report = json("run deepseek-v3 --cluster 8xh200-sxm --tp 8 --prompt 64 --output 1 --nodes");
    let nodes = report["nodes"].as_array().unwrap().iter();
    let is_sum = |node: &&serde_json::Value| node["name"].as_str().unwrap().ends_with("/sum");
    let timed = nodes.filter(is_sum).filter(|node| number(node, "/seconds") > 0.0);
    // One for the embedding, and two in each of 61 layers.
    assert_eq!(timed.map(|node| number(node, "/runs")).sum::<f64>(), 123.0);
}

/// On an M2 Ultra, XiongjieDai/GPU-Benchmarks-on-LLM-Inference measured 8.70 s in q4_k_m and 7.02 s in fp16.
#[test]
fn unpacking_slows_a_quantized_prompt_on_ordinary_lanes() {
    let plan =
        "run llama-3-70b --cluster m2-ultra --runtime llama-cpp@2024-05 --precision fp16 --prompt 1024 --output 1";
    let seconds = |flags: &str| number(&json(&format!("{plan} {flags}")), "/first_token_seconds");
    assert_close(seconds("--weight-precision q4_k_m") / seconds(""), 8.70 / 7.02, 0.05);
}

#[test]
fn layers_on_the_host_leave_the_device() {
    let plan = "run llama-3-8b --runtime llama-cpp --cluster rtx-3090 --prompt 64 --output 8";
    let (whole, split) = (json(plan), json(&format!("{plan} --gpu-layers 17")));
    let bytes = |report, place: &str, kind: &str| number(report, &format!("/{place}/0/memory/{kind}_bytes"));
    for kind in ["weights", "kv_cache"] {
        assert_close(
            bytes(&split, "devices", kind) + bytes(&split, "hosts", kind),
            bytes(&whole, "devices", kind),
            1e-3,
        );
    }
    assert_close(
        bytes(&split, "hosts", "kv_cache"),
        bytes(&whole, "devices", "kv_cache") / 2.0,
        1e-3,
    );
    assert!(number(&split, "/per_token_seconds") > 3.0 * number(&whole, "/per_token_seconds"));
    assert_eq!(run(&format!("{plan} --gpu-layers 17 --host-memory 4GiB")).code, 1);
}

#[test]
fn the_results_of_vllm_bench_serve_are_fitted() {
    let folder = Folder::new();
    let result = |clients: u64| {
        let served = json(&format!(
            "serving gpt2 --cluster l4 --prompt 64 --output 16 --concurrency {clients}"
        ));
        let [first, further] =
            ["first", "per"].map(|name| 1300.0 * number(&served, &format!("/{name}_token/mean_seconds")));
        let count = 10 * clients;
        let result = serde_json::json!({
            "model_id": "gpt2", "completed": count, "total_input_tokens": 64 * count, "total_output_tokens": 16 * count,
            "request_rate": "inf", "max_concurrency": clients, "mean_ttft_ms": first, "mean_tpot_ms": further,
        });
        folder.write(&format!("{clients}.json"), result.to_string())
    };
    let (files, output) = ([1, 4].map(result).join(" "), folder.path("mine.toml"));
    let fitted = json(&format!(
        "calibrate {files} --runtime vllm --cluster l4 --fit schedule_time -o {}",
        output.display()
    ));
    assert!(number(&fitted, "/moved/0/after") > number(&fitted, "/moved/0/before"));
}
