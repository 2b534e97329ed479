//! `dryfit sweep`

use serde_json::Value;

use crate::support::{json, number, refuses, run, words};

const RESNET: &str = "sweep datasets/fixtures/resnet50.onnx --estimator roofline";

fn results(line: &str) -> Vec<Value> {
    json(line)["results"].as_array().unwrap().clone()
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
