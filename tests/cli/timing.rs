//! Runtimes, kernel choices, the interval, and streams.

use crate::support::{Folder, assert_close, json, number, refuses};

const RESNET: &str = "run datasets/fixtures/resnet50.onnx --precision fp16";
const WHISPER: &str = "run datasets/fixtures/whisper_tiny_encoder.onnx --cluster a100-sxm-80gb --precision fp16";

fn step(line: &str) -> f64 {
    number(&json(line), "/step_seconds")
}

#[test]
fn a_small_eager_batch_waits_for_the_host_and_a_large_one_does_not() {
    let host_share = |flags: &str| {
        let report = json(&format!("{RESNET} --cluster h100-sxm {flags}"));
        let parts = report["time"]
            .as_object()
            .unwrap()
            .values()
            .filter_map(|part| part.as_f64());
        assert_close(parts.sum(), number(&report, "/step_seconds"), 1e-9);
        number(&report, "/time/host_seconds") / number(&report, "/step_seconds")
    };
    assert!(host_share("--runtime eager --batch 1") > 0.3);
    assert!(host_share("--runtime eager --batch 256") < 0.01);
    assert!(host_share("--runtime compiled --batch 1") < 0.1);
}

#[test]
fn each_better_kernel_choice_is_faster() {
    let times = [
        "--runtime eager",
        "--runtime eager --channels-last",
        "--runtime compiled",
        "--runtime compiled --estimator roofline",
    ]
    .map(|flags| step(&format!("{RESNET} --cluster l4 --batch 64 {flags}")));
    assert!(times.is_sorted_by(|slower, faster| slower > faster), "{times:?}");
}

#[test]
fn an_exported_transformer_gets_its_fused_kernels_back() {
    let [graph, eager] = ["graph", "eager"].map(|runtime| json(&format!("{WHISPER} --runtime {runtime} --nodes")));
    let count = |op: &str| {
        eager["nodes"]
            .as_array()
            .unwrap()
            .iter()
            .filter(|node| node["op"] == op)
            .count()
    };
    // Four layers, after two convolutions that each have a GELU.
    assert_eq!([count("Attention"), count("Gelu"), count("Softmax")], [4, 6, 0]);
    assert_eq!(graph["matmul_flops"], eager["matmul_flops"]);
}

#[test]
fn a_device_with_only_a_data_sheet_is_labelled_and_has_a_wider_interval() {
    let [measured, unmeasured] = ["t4", "a10g"].map(|device| json(&format!("{RESNET} --batch 32 --cluster {device}")));
    let width = |report| number(report, "/step_high_seconds") / number(report, "/step_low_seconds");
    assert!(1.0 < width(&measured) && width(&measured) < width(&unmeasured));
    let is_labelled =
        |report: &serde_json::Value| report["guesses"].to_string().contains("single kernels were not timed");
    assert_eq!([is_labelled(&measured), is_labelled(&unmeasured)], [false, true]);
}

#[test]
fn known_costs_overlap_on_a_second_stream() {
    let folder = Folder::new();
    let costs = folder.write("costs.csv", "name,seconds\nleft,30e-6\nright,20e-6\njoin,5e-6\n");
    let line = format!("run datasets/fixtures/diamond.pbtxt --cluster t4 --costs {costs}");
    assert_close(step(&line), 55e-6, 1e-9);
    assert_close(step(&format!("{line} --streams 2")), 35e-6, 1e-9);
    assert_close(step(&format!("{line} --runtime caffe2 --launch-time 2us")), 57e-6, 1e-9);
    let typo = folder.write("typo.csv", "name,seconds\nlefft,1\n");
    refuses(&format!("{line} --costs {typo}"), "`left`");
}

#[test]
fn precision_needs_something_to_convert() {
    refuses(
        "run datasets/fixtures/diamond.pbtxt --cluster t4 --precision bool",
        "fp16",
    );
    let [wide, narrow] = ["fp32", "fp16"].map(|dtype| json(&format!("{RESNET} --cluster t4 --precision {dtype}")));
    let weights = |report| number(report, "/devices/0/memory/weights_bytes");
    assert_close(weights(&narrow), weights(&wide) / 2.0, 1e-4);
}

#[test]
fn a_table_of_inputs_may_be_untidy_but_not_contradict_a_flag() {
    let folder = Folder::new();
    let line = |table: &str| {
        format!(
            "run datasets/fixtures/lstm_tagger.onnx --cluster t4 --inputs {}",
            folder.write("inputs.csv", table)
        )
    };
    let clean = json(&line("batch,sequence\n2,8\n"))["iterations"].clone();
    assert_eq!(json(&line(",Batch,Sequence\n0,2,8\n"))["iterations"], clean);
    refuses(&format!("{} --batch 4", line("batch\n2\n")), "both by a flag");
}
