//! `dryfit sweep`

use std::collections::BTreeMap;

use serde_json::{Value, json};

use crate::support::{Folder, json, number, refuses, run, run_args, words};

const RESNET: &str = "sweep datasets/fixtures/resnet50.onnx --estimator roofline";
const SERVER: &str = "sweep qwen3-0.6b --prompt 64 --output 4 --count 40";

fn results(line: &str) -> Vec<Value> {
    json(line)["results"].as_array().unwrap().clone()
}

/// The value at `pointer` in each result.
fn each(results: &[Value], pointer: &str) -> Value {
    results.iter().map(|result| result.pointer(pointer).cloned()).collect()
}

fn results_with(line: &str, command: &str) -> Vec<Value> {
    let ran = run_args(line.split_whitespace().chain(["--json", "--from-command", command]));
    assert_eq!(ran.code, 0, "{}", ran.stderr);
    let swept: Value = serde_json::from_str(&ran.stdout).unwrap();
    swept["results"].as_array().unwrap().clone()
}

fn csv_rows(line: &str) -> Vec<BTreeMap<String, String>> {
    let text = run(&format!("{line} --csv")).stdout;
    csv::Reader::from_reader(text.as_bytes())
        .deserialize()
        .map(Result::unwrap)
        .collect()
}

#[test]
fn each_result_is_the_run_of_its_arguments_and_the_last_flag_changes_fastest() {
    let results = results(&format!("{RESNET} --vary cluster=t4,l4 --vary batch=1,8"));
    let values: Vec<String> = results.iter().map(|result| words(&result["values"])).collect();
    assert_eq!(values, ["t4 1", "t4 8", "l4 1", "l4 8"]);
    for result in results {
        assert_eq!(json(&format!("run {}", words(&result["args"]))), result["report"]);
    }
}

#[test]
fn the_frontier_leaves_out_what_is_dearer_and_what_does_not_fit() {
    let results = results(&format!(
        "{RESNET} --cluster t4 --vary price=1,2 --vary batch=1,64,65536"
    ));
    let marks: Vec<bool> = results.iter().map(|result| result["frontier"] == true).collect();
    assert_eq!(marks, [true, true, false, false, false, false]);
}

#[test]
fn different_work_has_a_frontier_of_its_own() {
    let results = results("sweep bert-base --cluster t4 --vary seq=64,128 --vary price=1,2");
    let marks: Vec<_> = results
        .iter()
        .map(|result| (number(result, "/group"), result["frontier"] == true))
        .collect();
    assert_eq!(marks, [(0.0, true), (0.0, false), (1.0, true), (1.0, false)]);
}

#[test]
fn shards_make_the_whole() {
    let sweep = "sweep datasets/fixtures/diamond.pbtxt --cluster t4 --vary price=1..5";
    let mut parts: Vec<Value> = (1..=7)
        .flat_map(|shard| results(&format!("{sweep} --shard {shard}/7")))
        .collect();
    parts.sort_by_key(|result| result["index"].as_u64());
    let args = |results: &[Value]| results.iter().map(|result| words(&result["args"])).collect::<Vec<_>>();
    assert_eq!(args(&parts), args(&results(sweep)));
}

#[test]
fn an_impossible_combination_is_a_row() {
    let sweep = "sweep gpt2 --cluster 4xt4 --prompt 8 --output 2 --vary tp=2,3";
    let results = results(sweep);
    assert!(results[0]["error"].is_null() && results[1]["error"].as_str().unwrap().contains("does not divide"));
    let table = run(&format!("{sweep} --csv"));
    let rows: Vec<csv::StringRecord> = csv::Reader::from_reader(table.stdout.as_bytes())
        .records()
        .map(Result::unwrap)
        .collect();
    assert_eq!((table.code, &rows[0][2], &rows[1][2]), (0, "true", ""));
}

#[test]
fn mistakes_and_huge_sweeps_are_refused() {
    for (flags, naming) in [
        ("--vary cluster=t4,l5", "l5"),
        ("--vary bach=1,2", "`batch`"),
        ("--vary batch=1,x", "`x`"),
        ("--vary batch=1,0", "cannot be 0"),
        ("--vary batch=1 --vary batch=2", "twice"),
        ("--vary batch=1,2 --fetch absent", "absent"),
        ("--vary batch=1,2 --shard 0/2", "count from 1"),
        ("--vary batch=1..1000 --vary price=1..1000", "1,000,000 combinations"),
    ] {
        refuses(&format!("{RESNET} {flags}"), naming);
    }
}

#[test]
fn parallel_plans_are_compared_on_one_runtime() {
    let swept = json("sweep gpt2 --train --seq 512 --cluster 2xl4 --vary tp=1,2");
    let runtime = |index: usize| swept["results"][index]["report"]["scenario"]["runtime"].clone();
    assert_eq!([runtime(0), runtime(1)], ["eager", "eager"]);
}

#[test]
fn what_its_stack_refuses_is_never_recommended() {
    let line = "sweep gpt2 --train --seq 64 --cluster 2xl4 --runtime hf-trainer --global-batch 8 --vary pp=1,2";
    assert_eq!(each(&results(line), "/frontier"), json!([true, false]));
    let text = run(line).stdout;
    assert!(text.contains("WON'T START") && !text.contains("--pp 2"), "{text}");
    let rows = csv_rows(line);
    assert_eq!([&rows[1]["fits"], &rows[1]["launchable"]], ["true", "false"]);

    // 40,960 tokens of 112 KiB each are 4.4 GiB, which 6 GiB do not hold beside the weights and the runtime.
    let servers = results(&format!(
        "{SERVER} --cluster l4 --capacity 6GiB --rate 1 --vary max-model-len=40960,512"
    ));
    assert_eq!(each(&servers, "/report/meets_limits"), json!([true, true]));
    assert_eq!(each(&servers, "/frontier"), json!([false, true]));
}

#[test]
fn a_server_with_no_price_is_not_taken_for_the_cheapest() {
    let servers = results(&format!("{SERVER} --rate 2 --vary cluster=l4,mi355x"));
    assert!(servers[1]["report"]["dollars_per_hour"].is_null());
    assert_eq!(servers[0]["frontier"], true);
}

#[test]
fn methods_and_recipes_that_differ_in_their_work_are_not_compared() {
    let line = "sweep gpt2 --train --seq 32 --cluster l4 --vary method=sft,dpo";
    assert_eq!(each(&results(line), "/group"), json!([0, 1]));
    let folder = Folder::new();
    let recipe = |name: &str, length: u64, batch: u64| {
        folder.write(
            name,
            format!("base_model: gpt2\nsequence_len: {length}\nmicro_batch_size: {batch}\n"),
        )
    };
    let recipes = [
        recipe("a.yaml", 32, 1),
        recipe("b.yaml", 64, 1),
        recipe("c.yaml", 32, 2),
    ]
    .join(",");
    assert_eq!(
        each(&results(&format!("sweep --cluster l4 --vary from={recipes}")), "/group"),
        json!([0, 1, 0])
    );
}

#[test]
fn none_keeps_a_typed_flag_with_a_warning_and_overrides_a_recipe() {
    let line = "sweep gpt2 --cluster l4 --output 2 --weight-precision int4 --vary weight-precision=none,default";
    assert_eq!(
        each(&results(line), "/report/scenario/weight-precision"),
        json!(["int4", "int4"])
    );
    assert!(run(line).stderr.contains("keeps --weight-precision int4"));
    let seeds = format!("{SERVER} --cluster l4 --rate 1 --seed 7 --vary seed=none,8");
    assert!(run(&seeds).stderr.contains("keeps --seed 7"));
    for load in ["", "--rate 1 --count 20"] {
        let line = format!("sweep --cluster 4xl4 --output 2 {load} --vary tp=default,none,4");
        let results = results_with(&line, "vllm serve Qwen/Qwen3-0.6B -tp 2");
        assert_eq!(each(&results, "/report/scenario/tp"), json!([2, 1, 4]));
    }
}

#[test]
fn each_server_reads_its_own_model_and_recipe() {
    let load = "--prompt 64 --output 4 --count 20 --rate 1";
    for result in results(&format!("sweep --cluster l4 {load} --vary model=gpt2,qwen3-0.6b")) {
        assert_eq!(json(&format!("serving {}", words(&result["args"]))), result["report"]);
    }
    let line = format!("sweep {load} --vary cluster=l4,l40s");
    let results = results_with(&line, "vllm serve Qwen/Qwen3-0.6B -tp 2 --max-model-len auto");
    assert_eq!(each(&results, "/report/devices"), json!([2, 2]));
    assert_eq!(
        each(&results, "/report/scenario/max-model-len"),
        json!([64 + 4, 64 + 4])
    );
}

#[test]
fn the_csv_of_servers_has_no_figure_that_means_nothing() {
    let rows = csv_rows(&format!(
        "{SERVER} --cluster l4 --vary capacity=1GiB,20GiB --vary rate=1,1e5"
    ));
    let cells = |title: &str| rows.iter().map(|row| row[title].as_str()).collect::<Vec<_>>();
    let filled = |title: &str| cells(title).iter().map(|cell| !cell.is_empty()).collect::<Vec<_>>();
    assert_eq!(cells("fits"), ["false", "false", "true", "true"]);
    assert_eq!(cells("overloaded")[2..], ["false", "true"]);
    assert_eq!(filled("capacity_requests_per_second"), [false, false, true, true]);
    assert_eq!(filled("first_token_p90_seconds"), [false, false, true, false]);
    assert!(rows[2]["guesses"].contains("price"));
}

#[test]
fn a_table_has_whole_names_and_no_speed_for_what_does_not_fit() {
    let line = "sweep gpt2 --output 2 --cluster t4 --vary cluster=a100-sxm-80gb --vary weight-precision=int8 \
        --vary capacity=1MiB,40GiB";
    let text = run(line).stdout;
    let row = |capacity: &str| {
        let row = text
            .lines()
            .find(|line| line.starts_with("a100-sxm-80gb") && line.contains(capacity));
        row.unwrap().split_whitespace().filter(|cell| *cell == "-").count()
    };
    assert!(
        text.contains("weight-precision  capacity") && !text.contains('…'),
        "{text}"
    );
    // The step, TTFT, TPOT, the rate and the price.
    assert_eq!([row("1MiB"), row("40GiB")], [5, 0]);
}

#[test]
fn a_sweep_of_nothing_but_errors_says_so() {
    for flags in ["--vary seq=64", "--vary seq=64,128,256 --shard 1/2 --csv"] {
        let ran = run(&format!("{RESNET} --cluster t4 {flags}"));
        assert!(
            ran.code == 0 && ran.stderr.contains("--seq could set"),
            "{}",
            ran.stderr
        );
    }
}
