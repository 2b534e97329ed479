//! Traces, pages and schemas. `python/tests` puts the same files to their real readers.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::Path;

use serde_json::Value;

use crate::support::{Folder, assert_close, json, number, refuses, run};

const PARALLEL: &str = "run llama-3-8b --train --seq 512 --global-batch 8 --cluster 8xh100-sxm --tp 2 --pp 2 --zero 1";
const DIAMOND: &str = "run datasets/fixtures/diamond.pbtxt --cluster t4";

fn traced(line: &str) -> (Value, Vec<Value>) {
    let folder = Folder::new();
    let report = json(&format!("{line} --trace {}", folder.path("trace.json").display()));
    let mut trace: Value = serde_json::from_slice(&fs::read(folder.path("trace.json")).unwrap()).unwrap();
    (report, serde_json::from_value(trace["traceEvents"].take()).unwrap())
}

fn nanos(event: &Value, key: &str) -> u64 {
    (number(event, key) * 1e3).round() as u64
}

#[test]
fn a_trace_holds_the_step_and_the_peaks_of_its_report() {
    for line in [
        PARALLEL,
        "run datasets/fixtures/resnet50.onnx --cluster t4 --runtime caffe2 --streams 2",
    ] {
        let (report, events) = traced(line);
        let mut ends = BTreeMap::new();
        for slice in events.iter().filter(|event| event["ph"] == "X") {
            let start = nanos(slice, "/ts");
            let before = ends.insert(slice["tid"].as_u64(), start + nanos(slice, "/dur"));
            assert!(before.is_none_or(|end| end <= start), "{slice} overlaps its neighbour");
        }
        assert_close(
            *ends.values().max().unwrap() as f64 * 1e-9,
            number(&report, "/step_seconds"),
            0.01,
        );
        for (pid, device) in (1..).zip(report["devices"].as_array().unwrap()) {
            let samples = events.iter().filter(|event| event["ph"] == "C" && event["pid"] == pid);
            let most = samples.map(|sample| number(sample, "/args/total")).fold(0.0, f64::max);
            assert_close(most, number(device, "/peak_bytes"), 0.01);
        }
    }
}

#[test]
fn each_send_has_an_arrow_in_and_an_arrow_out() {
    let (_, events) = traced(PARALLEL);
    // Four micro-batches cross one boundary, once each way.
    let sends = events
        .iter()
        .filter(|event| event["args"]["op"] == "send_recv (pipeline)")
        .count();
    assert_eq!(
        (sends, events.iter().filter(|event| event["ph"] == "s").count()),
        (8, 16)
    );
}

#[test]
fn chakra_has_a_file_for_each_rank_and_their_groups() {
    let folder = Folder::new();
    json(&format!("{PARALLEL} --chakra {}", folder.path("run").display()));
    assert!((0..9).all(|rank| folder.path(&format!("run.{rank}.et")).exists() == (rank < 8)));
    let groups: BTreeMap<u64, [u64; 2]> =
        serde_json::from_slice(&fs::read(folder.path("run.groups.json")).unwrap()).unwrap();
    let (tensor, data) = ([[0, 1], [2, 3], [4, 5], [6, 7]], [[0, 2], [1, 3], [4, 6], [5, 7]]);
    assert!(!groups.contains_key(&0));
    assert_eq!(
        groups.into_values().collect::<BTreeSet<_>>(),
        tensor.into_iter().chain(data).collect()
    );
}

#[test]
fn chakra_gathers_hybrid_shards_among_neighbours_and_reduces_them_across() {
    let folder = Folder::new();
    let plan = "run gpt2 --train --seq 64 --cluster 4xh100-sxm --zero 3 --shard-group 2";
    json(&format!("{plan} --chakra {}", folder.path("run").display()));
    let groups: BTreeMap<u64, Vec<u64>> =
        serde_json::from_slice(&fs::read(folder.path("run.groups.json")).unwrap()).unwrap();
    for pair in [[0, 1], [2, 3], [0, 2], [1, 3]] {
        assert!(groups.values().any(|group| *group == pair), "{pair:?} in {groups:?}");
    }
}

#[test]
fn chakra_warns_of_the_ranks_that_an_earlier_trace_left() {
    let folder = Folder::new();
    let warnings = |line: &str| run(&format!("{line} --chakra {}", folder.path("run").display())).stderr;
    assert_eq!(warnings(PARALLEL), "");
    let stale = warnings(DIAMOND);
    assert!(
        stale.contains("run.1.et to ") && stale.contains("run.7.et are left"),
        "{stale}"
    );
    assert!(folder.path("run.7.et").exists());
    assert_eq!(warnings(PARALLEL), "");
}

#[test]
fn a_bad_path_fails_before_the_model_is_read() {
    for flag in ["html", "trace", "chakra"] {
        refuses(
            &format!("run absent.onnx --{flag} no/such/folder/out"),
            "cannot write here",
        );
    }
    refuses("run absent.onnx --trace -", "/dev/stdout");
    refuses("run absent.onnx --chakra -", "several files");
    refuses("run absent.onnx --chakra src/", "is a folder");
    refuses(
        &format!("{DIAMOND} --html datasets/fixtures/diamond.pbtxt"),
        "would overwrite",
    );
    let path = Folder::new();
    refuses(
        &format!("{DIAMOND} --html {0} --trace {0}", path.path("same").display()),
        "would overwrite",
    );
}

#[test]
fn a_step_too_long_to_unroll_names_the_flag_and_still_has_a_page() {
    let (folder, long) = (Folder::new(), format!("{PARALLEL} --global-batch 1048576"));
    for flag in ["trace", "chakra"] {
        refuses(
            &format!("{long} --{flag} {}", folder.path("out").display()),
            "--global-batch",
        );
    }
    assert_eq!(fs::read_dir(folder.path("")).unwrap().count(), 0);
    json(&format!("{long} --html {}", folder.path("page.html").display()));
    assert!(
        fs::read_to_string(folder.path("page.html"))
            .unwrap()
            .contains("narrow it with a smaller --global-batch")
    );
}

#[test]
fn the_other_commands_write_pages_and_check_the_path_first() {
    let folder = Folder::new();
    let (page, requests) = (
        folder.path("page.html"),
        folder.write("requests.csv", "prompt,output\n8,2\n"),
    );
    for (line, title) in [
        (
            "sweep datasets/fixtures/mlp.pb --vary cluster=t4,l4",
            "Sweep of 2 combinations",
        ),
        (
            "plan llama-3-8b --train --seq 64 --global-batch 2 --cluster 2xh200-sxm --tp 2",
            "Training llama-3-8b",
        ),
        (
            "serving llama-3-8b --cluster l40s --prompt 8 --output 2 --concurrency 1",
            "Serving llama-3-8b",
        ),
    ] {
        refuses(&format!("{line} --html no/such/folder/out"), "cannot write here");
        json(&format!("{line} --html {}", page.display()));
        assert!(
            fs::read_to_string(&page).unwrap().contains(&format!("<h1>{title}")),
            "{line}"
        );
    }
    refuses(
        &format!("serving llama-3-8b --requests {requests} --html {requests}"),
        "would overwrite",
    );
}

#[test]
fn a_rejected_plan_is_exported_too() {
    let folder = Folder::new();
    assert_eq!(
        run(&format!(
            "{DIAMOND} --capacity 1KiB --html {}",
            folder.path("page.html").display()
        ))
        .code,
        1
    );
    assert!(
        fs::read_to_string(folder.path("page.html"))
            .unwrap()
            .contains("Does not fit")
    );
}

#[test]
fn the_terminal_and_the_page_say_what_their_times_are_of() {
    let folder = Folder::new();
    let text = run(&format!("{PARALLEL} --html {}", folder.path("page.html").display())).stdout;
    assert!(
        text.contains("█ kernels ") && text.contains("add up all 2 stages"),
        "{text}"
    );
    assert!(!run(DIAMOND).stdout.contains("stages"));
    let page = fs::read_to_string(folder.path("page.html")).unwrap();
    assert!(page.contains("var(--kernels)\"></i>kernels <b>") && page.contains("--kernels:"));
}

/// Set `UPDATE_SCHEMAS=1` to write them anew.
#[test]
fn the_stored_schemas_are_current() {
    for name in [
        "report",
        "inspect",
        "sweep",
        "plan",
        "serving",
        "serving-plans",
        "cluster",
        "scenario",
    ] {
        let path = Path::new(env!("CARGO_MANIFEST_DIR")).join(format!("docs/schemas/{name}.json"));
        let current = run(&format!("schema {name}")).stdout;
        if std::env::var_os("UPDATE_SCHEMAS").is_some() {
            fs::write(&path, &current).unwrap();
        }
        let stored = fs::read_to_string(&path).unwrap();
        assert!(
            stored.lines().eq(current.lines()),
            "{name} has changed: run UPDATE_SCHEMAS=1 cargo test schemas"
        );
    }
}
