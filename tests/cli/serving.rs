//! `dryfit serving`

use crate::support::{Folder, assert_close, json, number, refuses, run};

const SMALL: &str = "llama-3-8b --prompt 1000 --output 100 --cluster h100-sxm";
/// Few sequences keep the simulation of a saturated engine short.
const ENGINE: &str = "--step-sequences 32 --count 200";

#[test]
fn an_idle_server_agrees_with_one_run() {
    for runtime in ["vllm", "sglang", "tensorrt-llm", "llama-cpp"] {
        let alone = json(&format!("run {SMALL} --runtime {runtime}"));
        let idle = json(&format!("serving {SMALL} --runtime {runtime} --rate 0.001 {ENGINE}"));
        assert_close(
            number(&idle, "/first_token/p50_seconds"),
            number(&alone, "/first_token_seconds"),
            0.05,
        );
        assert_close(
            number(&idle, "/per_token/p50_seconds"),
            number(&alone, "/per_token_seconds"),
            0.02,
        );
    }
}

#[test]
fn a_closed_loop_obeys_littles_law_and_replicas_share_it() {
    let one = json(&format!("serving {SMALL} --concurrency 8 {ENGINE}"));
    let rate = number(&one, "/requests_per_second");
    assert_close(rate * number(&one, "/whole_request/mean_seconds"), 8.0, 0.02);
    assert_close(
        number(&one, "/dollars_per_million_output_tokens"),
        number(&one, "/dollars_per_hour") / 3600.0 / (rate * 100.0) * 1e6,
        1e-9,
    );
    let three = json(&format!(
        "serving {} --concurrency 24 {ENGINE}",
        SMALL.replace("h100", "3xh100")
    ));
    assert_eq!(
        three["first_token"]["percentiles_seconds"],
        one["first_token"]["percentiles_seconds"]
    );
    assert_close(
        number(&three, "/first_token/mean_seconds"),
        number(&one, "/first_token/mean_seconds"),
        1e-12,
    );
    assert_close(number(&three, "/requests_per_second"), 3.0 * rate, 1e-9);
}

#[test]
fn the_cache_is_what_the_model_leaves() {
    let report = json(&format!(
        "serving {SMALL} --concurrency 1 --capacity 40GiB --memory-fraction 50% {ENGINE}"
    ));
    let cache = number(&report, "/memory/cache_bytes");
    let allowed = number(&report, "/memory/allowed_bytes");
    assert_close(cache + number(&report, "/memory/required_bytes"), allowed, 1e-9);
    // The driver's own memory lies outside the fraction.
    assert!((20.0..21.0).contains(&(allowed / 1024f64.powi(3))), "{allowed}");
    // 32 layers of keys and values, with 8 heads of 128 in two bytes.
    assert_close(
        number(&report, "/memory/longest_request_tokens"),
        cache / (32 * 2 * 8 * 128 * 2) as f64,
        0.001,
    );
    refuses(
        &format!("serving {SMALL} --concurrency 1 --capacity 24GiB --prompt 100000"),
        "the longest that fits has",
    );
}

#[test]
fn verdicts_against_the_plan_exit_1() {
    let capacity = number(
        &json(&format!("serving {SMALL} --rate 1 {ENGINE}")),
        "/capacity_requests_per_second",
    );
    let at = |share: f64| run(&format!("serving {SMALL} --rate {} {ENGINE}", share * capacity));
    assert_eq!(at(0.8).code, 0);
    for (ran, verdict) in [
        (at(1.1), "Overloaded"),
        (
            run(&format!("serving {SMALL} --rate 1 --per-token-limit 1ms {ENGINE}")),
            "Misses the limits",
        ),
        (run("serving llama-3-70b --cluster h100-sxm --rate 1"), "Does not fit"),
    ] {
        assert!(
            ran.code == 1 && ran.stdout.contains(verdict),
            "{}{}",
            ran.stdout,
            ran.stderr
        );
    }
}

#[test]
fn a_table_is_replayed_as_it_came() {
    let folder = Folder::new();
    let table = folder.write("trace.csv", "Prompt;Output;Arrival seconds\n4000;1;500\n100;50;100\n");
    let report = json(&format!(
        "serving llama-3-8b --cluster h100-sxm --requests {table} --step-sequences 8"
    ));
    let alone = json("run llama-3-8b --cluster h100-sxm --prompt 4000 --output 1");
    assert_close(
        number(&report, "/first_token/p99_seconds"),
        number(&alone, "/first_token_seconds"),
        0.05,
    );
    assert_close(number(&report, "/requests_per_second"), 2.0 / 400.0, 0.01);
    let empty = folder.write("empty.csv", "prompt,output,arrival_seconds\n5,0,0\n");
    refuses(&format!("serving gpt2 --cluster t4 --requests {empty}"), "line 2");
}

#[test]
fn the_cheapest_plan_reproduces_and_one_replica_less_fails() {
    let limits = format!("--rate 40 --first-token-limit 200ms {ENGINE}");
    let answer = json(&format!("serving {SMALL} --cluster 1xt4 --tp 1 --cheapest {limits}"));
    let (plan, rejected) = (&answer["plans"][0], &answer["rejected"][0]);
    let args: Vec<&str> = plan["args"]
        .as_array()
        .unwrap()
        .iter()
        .map(|arg| arg.as_str().unwrap())
        .collect();
    assert_eq!(
        (&json(&format!("serving {}", args.join(" "))), &rejected["cluster"]),
        (&plan["report"], &"1xt4".into())
    );
    let fewer = format!("{}xh100", number(plan, "/report/replicas") - 1.0);
    let fewer = json(&format!("serving {} {limits}", SMALL.replace("h100", &fewer)));
    // A search also keeps 5% of the capacity spare.
    assert!(fewer["meets_limits"] == false || 40.0 > 0.95 * number(&fewer, "/capacity_requests_per_second"));
}

#[test]
fn mistakes_are_named() {
    refuses(&format!("serving {SMALL}"), "--rate");
    refuses(&format!("serving {SMALL} --rate 1 --concurrency 2"), "drop one");
    refuses(&format!("serving {SMALL} --rate 0"), "--rate");
    refuses(&format!("serving {SMALL} --rate 1 --percentile 0.9"), "--percentile");
    refuses(&format!("serving {SMALL} --rate 1 --cluster l4"), "--cheapest");
    refuses("serving bert-base --cluster l4 --rate 1 --turns 2", "decoder");
    refuses("serving gpt2 --cluster gaudi2 --rate 1 --cheapest", "--price");
}

#[test]
fn a_pipeline_takes_a_request_as_long_as_its_whole_cache() {
    let server = "serving llama-3-8b --cluster 2xl4 --pp 2 --concurrency 1 --count 1 --output 8";
    let tokens = number(&json(&format!("{server} --prompt 64")), "/memory/cache_bytes") / (16 * 2 * 8 * 128 * 2) as f64;
    assert_eq!(run(&format!("{server} --prompt {}", (0.9 * tokens) as u64)).code, 0);
}

#[test]
fn too_few_requests_are_refused_or_flagged() {
    refuses(
        &format!("serving {SMALL} --concurrency 64 --count 4"),
        "without a request",
    );
    assert!(
        run(&format!("serving {SMALL} --rate 1 --count 20"))
            .stderr
            .contains("may never fill")
    );
}

#[test]
fn the_search_deepens_the_pipeline_until_the_model_fits() {
    // 131 GiB of weights need four cards of 45 GiB.
    let search = "serving llama-3.1-70b --cheapest --rate 1 --prompt 256 --output 32 --cluster 16xl40s --tp 1";
    let cheapest = json(search)["plans"][0]["report"].clone();
    assert_eq!(
        (&cheapest["scenario"]["cluster"], &cheapest["scenario"]["pp"]),
        (&"4xl40s".into(), &4.into())
    );
    let impossible = json(&format!("serving {SMALL} --cheapest --rate 1 --tp 2").replace("h100-sxm", "1xh100-sxm"));
    assert!(
        impossible["rejected"][0]["reason"]
            .as_str()
            .unwrap()
            .contains("needs more than")
    );
}
