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

#[test]
fn a_trace_does_not_hit_the_cache_with_its_own_repeats() {
    let folder = Folder::new();
    let line =
        |number: u64| format!(r#"{{"input_length": 1024, "output_length": 4, "hash_ids": [{number}, {number}]}}"#);
    let hashed = folder.write("own.jsonl", [1, 2, 3].map(line).join("\n"));
    let server = format!("serving llama-3-8b --cluster h100-sxm --rate 1 {ENGINE}");
    let report = json(&format!("{server} --requests {hashed}"));
    assert_eq!(number(&report, "/cache_hit_rate"), 0.0);
    let plain = json(&format!("{server} --prompt 1024 --output 4"));
    let capacity = |report| number(report, "/capacity_requests_per_second");
    assert_close(capacity(&report), capacity(&plain), 0.05);
}

#[test]
fn a_long_pause_hides_no_overload() {
    let server = format!("serving {SMALL} --turns 4 --capacity 40GiB --max-model-len 8192 --step-sequences 32");
    let capacity = |flags: &str| {
        number(
            &json(&format!("{server} --rate 1 {flags}")),
            "/capacity_requests_per_second",
        )
    };
    // No history outlasts ten minutes, so every turn computes its whole prompt.
    let uncached = capacity("--prefix-caching false");
    assert!(capacity("") > 1.3 * uncached);
    let at = |share: f64| json(&format!("{server} --think-time 10min --rate {}", share * uncached));
    let (calm, busy) = (at(0.5), at(1.2));
    assert_eq!([&calm["overloaded"], &busy["overloaded"]], [false, true]);
    assert_eq!(number(&calm, "/cache_hit_rate"), 0.0);
}

#[test]
fn the_latency_of_conversations_does_not_grow_with_the_simulation() {
    let server = format!("serving {SMALL} --turns 4 --capacity 40GiB --max-model-len 8192 --step-sequences 32");
    let uncached = json(&format!("{server} --rate 1 --prefix-caching false"));
    let rate = 0.7 * number(&uncached, "/capacity_requests_per_second");
    let [short, long] = [2000, 20_000].map(|count| {
        let report = json(&format!("{server} --think-time 5min --rate {rate} --count {count}"));
        number(&report, "/first_token/mean_seconds")
    });
    assert_close(long, short, 0.25);
}

#[test]
fn prices_count_fractions_of_tokens() {
    let folder = Folder::new();
    let table = folder.write("short.csv", "prompt,output\n10,1\n11,2\n");
    let report = json(&format!(
        "serving gpt2 --cluster l4 --price 3.6 --rate 10 --requests {table} {ENGINE}"
    ));
    // A request costs $3.60 / 3,600 / 10, and has 10.5 + 1.5 tokens.
    assert_close(number(&report, "/output_tokens_per_second"), 15.0, 1e-9);
    assert_close(number(&report, "/dollars_per_million_output_tokens"), 100.0 / 1.5, 1e-9);
    assert_close(number(&report, "/dollars_per_million_tokens"), 100.0 / 12.0, 1e-9);
}

#[test]
fn the_longest_prompt_need_not_be_in_the_longest_request() {
    let folder = Folder::new();
    let needs = |name: &str, rows: &str| {
        let table = folder.write(name, format!("arrival_seconds,prompt,output\n{rows}"));
        let server = "serving llama-3.2-1b --cluster l4 --runtime eager --step-sequences 2";
        number(&json(&format!("{server} --requests {table}")), "/memory/required_bytes")
    };
    // This runtime reads a prompt in one step.
    assert_eq!(
        needs("both.csv", "0,20000,1\n1,100,20000\n"),
        needs("one.csv", "0,20000,1\n")
    );
}

#[test]
fn a_limit_on_later_tokens_is_idle_where_there_are_none() {
    let warns = |output: u64| {
        let ran = run(&format!(
            "serving gpt2 --cluster l4 --prompt 8 --concurrency 1 --per-token-limit 1s --output {output}"
        ));
        ran.stderr.contains("--per-token-limit has no effect")
    };
    assert_eq!([1, 2].map(warns), [true, false]);
}

#[test]
fn run_and_serving_give_the_driver_the_same_bytes() {
    let driver = |line: String| {
        let text = run(&line).stdout;
        let (_, rest) = text
            .split_once("driver and runtime ")
            .unwrap_or_else(|| panic!("{text}"));
        rest.split_whitespace().take(2).collect::<Vec<_>>().join(" ")
    };
    let served = driver(format!("serving {SMALL} --concurrency 1 {ENGINE}"));
    assert_eq!(driver(format!("run {SMALL}")), served);
    assert_eq!(driver(format!("run {SMALL} --runtime vllm --capacity 8GiB")), served);
    assert_eq!(
        driver("run whisper-large-v3 --cluster h100-sxm --prompt 4 --output 8".to_owned()),
        served
    );
}

#[test]
fn the_page_has_the_figures_of_the_terminal() {
    let folder = Folder::new();
    let path = folder.path("page.html");
    let text = run(&format!(
        "serving bert-base --seq 128 --cluster l4 --price 3.6 --rate 10 --html {}",
        path.display()
    ))
    .stdout;
    // $3.60 / 3,600 / 10 for each.
    for shown in [text, std::fs::read_to_string(path).unwrap()] {
        assert!(
            shown.contains("$100") && shown.contains("a million requests"),
            "{shown}"
        );
        assert!(!shown.contains("output tokens/s"));
    }
}
