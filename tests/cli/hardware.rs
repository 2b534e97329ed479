//! Devices, networks and prices, as users meet them.

use serde_json::Value;

use crate::support::{Folder, assert_close, json, number, refuses};

const TRAIN: &str = "run llama-3.2-1b --train --seq 512 --runtime megatron --zero 1";

fn step(line: &str) -> f64 {
    number(&json(line), "/step_seconds")
}

fn warns(report: &Value, about: &str) -> bool {
    report["warnings"].to_string().contains(about)
}

#[test]
fn a_faster_link_never_slows_a_run() {
    let folder = Folder::new();
    let plan = "--tp 2 --pp 2 --global-batch 32";
    let steps = |gigabytes: [u64; 3]| {
        let level = |(size, rate)| format!("[[network.level]]\nsize = {size}\nbandwidth = '{rate} GB/s'\n");
        let levels: String = [4, 8, 32].into_iter().zip(gigabytes).map(level).collect();
        let file = folder.write(
            "levels.toml",
            format!("[[device]]\nbase = 'h100-sxm'\ncount = 32\n{levels}"),
        );
        step(&format!("{TRAIN} {plan} --cluster {file}"))
    };
    // Each is faster on one level, across the rates at which a link's kind changes.
    let times = [
        [32, 5, 1],
        [32, 5, 4],
        [32, 50, 4],
        [450, 50, 4],
        [451, 50, 4],
        [451, 300, 4],
    ]
    .map(steps);
    assert!(
        times.is_sorted_by(|slow, fast| slow >= fast) && times[0] > 2.0 * times[5],
        "{times:?}"
    );
}

#[test]
fn racks_of_72_are_no_slower_than_racks_of_64() {
    let line = "run qwen3-30b-a3b --train --seq 512 --cluster 256xgb200 --ep 64 --zero 1 --runtime megatron";
    let racks = json(line);
    assert_close(
        number(&racks, "/step_seconds"),
        step(&format!("{line} --per-node 64")),
        1e-9,
    );
    assert!(racks["guesses"].to_string().contains("64 of the 72"));
}

#[test]
fn eight_l40s_beat_eight_l4() {
    let on = |device| {
        step(&format!(
            "run llama-3.2-1b --train --seq 2048 --lora 16 --zero 3 --cluster 8x{device}"
        ))
    };
    assert!(on("l40s") < on("l4"));
}

#[test]
fn mi300x_multiplies_no_faster_than_it_was_measured_to() {
    let folder = Folder::new();
    let table = folder.write("best.csv", "device,dtype,batch,m,n,k\nmi300x,bf16,1,10240,15360,8192\n");
    let printed = crate::support::run(&format!("kernels {table}")).stdout;
    let seconds: f64 = printed.trim().rsplit(',').next().unwrap().parse().unwrap();
    // Bekman, Machine Learning Engineering.
    assert_close(2.0 * 10240.0 * 15360.0 * 8192.0 / seconds, 668e12, 0.05);
}

#[test]
fn each_device_has_its_own_price() {
    let prices = "--price h100-sxm=2 --price a100-sxm-80gb=1.1";
    let swept = json(&format!(
        "sweep gpt2 --output 1 --vary cluster=h100-sxm,a100-sxm-80gb {prices}"
    ));
    let rents = [0, 1].map(|index| number(&swept, &format!("/results/{index}/report/dollars_per_hour")));
    assert_eq!(rents, [2.0, 1.1]);
    refuses("run gpt2 --cluster t4 --price 2 --price 1.1", "NAME=DOLLARS");
}

#[test]
fn a_flag_replaces_the_price_of_a_scenario_file() {
    let folder = Folder::new();
    let file = folder.write("priced.toml", "model = 'gpt2'\ncluster = 't4'\noutput = 1\nprice = 2");
    assert_eq!(number(&json(&format!("run {file} --price 3")), "/scenario/price"), 3.0);
}

#[test]
fn only_whole_instances_are_rented() {
    let found = json("serving gpt2 --prompt 64 --output 8 --rate 1 --cheapest --cluster g6.12xlarge --top 1");
    assert_eq!(found["plans"][0]["report"]["scenario"]["cluster"], "1xg6.12xlarge");
    assert_close(number(&found, "/plans/0/report/dollars_per_hour"), 4.602, 1e-9);
    refuses("run gpt2 --cluster p9.96xlarge", "instance type");
}

#[test]
fn an_old_gpu_gets_defaults_that_it_can_run() {
    let usual = json("run llama-3.2-1b --output 1 --cluster t4");
    assert!(usual["scenario"]["precision"] == "fp16" && warns(&usual, "bf16"));
    assert!(warns(
        &json("run llama-3.2-1b --output 1 --cluster t4 --precision bf16"),
        "bf16"
    ));
    let trained = json(&format!("{TRAIN} --precision fp16 --cluster v100-sxm-32gb"));
    assert!(trained["scenario"]["attention"] == "unfused" && warns(&trained, "FlashAttention"));
    assert_eq!(
        json(&format!("{TRAIN} --cluster 2xa10g"))["warnings"],
        serde_json::json!([])
    );
}
