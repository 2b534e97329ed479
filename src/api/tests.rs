use std::io::Cursor;
use std::sync::Mutex;

use serde_json::{Value, json};

use super::*;
use crate::Export;

fn respond(request: &Request) -> Result<Response> {
    Simulator::new().respond(request, &Monitor::new())
}

fn document(response: &Response) -> Value {
    serde_json::from_str(&response.json()).unwrap()
}

fn small_run() -> Request {
    Request::new("run", ["gpt2"])
        .with("cluster", "2xt4")
        .with("tp", 2)
        .with("output", 2)
}

#[test]
fn typed_flags_mean_what_their_text_does() {
    let request = Request::new("run", ["gpt2"])
        .with("cluster", "l4")
        .with("cluster", "t4")
        .with("global_batch", 4)
        .with("train", true)
        .with("nodes", false)
        .with("seq", Value::Null);
    let scenario = [("cluster", "t4"), ("global-batch", "4"), ("train", "true")]
        .into_iter()
        .try_fold(Scenario::new("gpt2"), |scenario, (flag, text)| {
            scenario.with(flag, text)
        });
    let expected = crate::simulate(&scenario.unwrap()).unwrap().into_report();
    assert_eq!(document(&respond(&request).unwrap()), json!(expected));
}

#[test]
fn a_wrong_call_is_told_from_a_wrong_value() {
    let kind = |request: Request| respond(&request).unwrap_err().kind();
    assert_eq!(kind(Request::new("walk", ["gpt2"])), ErrorKind::Usage);
    assert_eq!(kind(Request::new("run", ["gpt2", "t4"])), ErrorKind::Usage);
    assert_eq!(kind(Request::new("sweep", ["gpt2"])), ErrorKind::Usage);
    assert_eq!(kind(small_run().with("clutser", "t4")), ErrorKind::Usage);
    assert_eq!(kind(small_run().with("batch", json!([1, 2]))), ErrorKind::Input);
}

#[test]
fn no_command_has_a_name_twice() {
    for command in Command::ALL {
        let names: Vec<&str> = command.parameters().iter().map(|parameter| parameter.name).collect();
        assert_eq!(crate::names::distinct(names.clone()), names, "{}", command.name);
    }
}

#[test]
fn an_export_to_a_writer_is_the_file() {
    let folder = tempfile::tempdir().unwrap();
    let path = |name| folder.path().join(name);
    let request = small_run()
        .with_output("html", path("page.html"))
        .with_output("trace", path("trace.json.gz"))
        .with_output("cost-graph", path("costs.pbtxt"))
        .with_output("chakra", path("set"));
    let response = respond(&request).unwrap();
    let in_memory = |export, name| {
        let mut bytes = Vec::new();
        response.export_to(export, name, &mut bytes).map(|()| bytes).unwrap()
    };
    for (export, name) in [
        (Export::Html, "page.html"),
        (Export::Trace, "trace.json.gz"),
        (Export::CostGraph, "costs.pbtxt"),
    ] {
        assert!(in_memory(export, name) == std::fs::read(path(name)).unwrap(), "{name}");
    }
    let mut archive = zip::ZipArchive::new(Cursor::new(in_memory(Export::Chakra, "set"))).unwrap();
    assert_eq!(archive.len(), 3);
    for name in ["set.0.et", "set.1.et", "set.groups.json"] {
        let mut bytes = Vec::new();
        std::io::copy(&mut archive.by_name(name).unwrap(), &mut bytes).unwrap();
        assert!(bytes == std::fs::read(path(name)).unwrap(), "{name}");
    }
}

#[test]
fn a_cancelled_run_writes_nothing() {
    let folder = tempfile::tempdir().unwrap();
    let monitor = Monitor::new();
    monitor.cancel();
    let request = small_run().with_output("trace", folder.path().join("trace.json"));
    let error = Simulator::new().respond(&request, &monitor).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Cancelled);
    assert_eq!(std::fs::read_dir(folder.path()).unwrap().count(), 0);
}

/// Runs on one thread, and cancels once `count` pieces are done. Also gives each report of progress.
fn cancelled_after(count: usize, request: &Request) -> (Response, Vec<Progress>) {
    let reports = std::sync::Arc::new(Mutex::new(Vec::new()));
    let monitor = Monitor::new();
    let heard = reports.clone();
    let monitor = monitor.clone().on_progress(move |progress| {
        heard.lock().unwrap().push(progress);
        if progress.done == count {
            monitor.cancel();
        }
    });
    let pool = rayon::ThreadPoolBuilder::new().num_threads(1).build().unwrap();
    let response = pool.install(|| Simulator::new().respond(request, &monitor)).unwrap();
    (response, reports.lock().unwrap().clone())
}

#[test]
fn a_cancelled_search_has_the_best_so_far() {
    let request = Request::new("plan", ["gpt2"])
        .with("train", true)
        .with("cluster", "2xa100-sxm-80gb")
        .with("seq", 128)
        .with("exhaustive", true)
        .with("global-batch", 2);
    let (response, progress) = cancelled_after(2, &request);
    assert!(response.is_interrupted() && response.text().contains("stopped early"));
    assert_eq!(document(&response)["plans"].as_array().unwrap().len(), 2);
    assert_eq!((progress[0].done, progress[0].unit), (1, "plans"));
}

#[test]
fn a_cancelled_sweep_has_the_combinations_that_are_done() {
    let request = Request::new("sweep", ["gpt2"])
        .with("cluster", "t4")
        .with("output", 2)
        .with("vary", json!({ "batch": [1, 2, 3, 4] }));
    let (response, progress) = cancelled_after(2, &request);
    assert!(response.is_interrupted());
    assert!(
        response
            .text()
            .starts_with("Sweep of 2 of 4 combinations, of which 2 fit; stopped early")
    );
    assert_eq!(
        progress.iter().map(|at| (at.done, at.total)).collect::<Vec<_>>(),
        [(1, 4), (2, 4)]
    );
}

#[test]
fn a_cancelled_sweep_of_servers_says_so() {
    let request = Request::new("sweep", ["gpt2"])
        .with("cluster", "l4")
        .with("prompt", 8)
        .with("output", 2)
        .with("vary", json!({ "concurrency": [1, 2, 3, 4] }));
    let (response, _) = cancelled_after(2, &request);
    assert!(response.is_interrupted());
    let text = response.text();
    assert!(
        text.starts_with("Sweep of 2 of 4 servers") && text.lines().next().unwrap().ends_with("; stopped early"),
        "{text}"
    );
}

#[test]
fn a_cancelled_service_search_rules_out_no_device_that_it_has_not_tried() {
    // More devices than one round of the search tries.
    let clusters = [
        "l4",
        "t4",
        "a10g",
        "a40",
        "l40s",
        "a100-sxm-40gb",
        "a100-sxm-80gb",
        "h100-pcie",
        "h100-sxm",
        "h200-sxm",
    ];
    let request = Request::new("serving", ["gpt2"])
        .with("cheapest", true)
        .with("top", clusters.len())
        .with("cluster", json!(clusters.map(|name| format!("1x{name}"))))
        .with("concurrency", 1)
        .with("prompt", 8)
        .with("output", 2);
    let (response, _) = cancelled_after(1, &request);
    let found = document(&response);
    assert_eq!((&found["interrupted"], &found["rejected"]), (&json!(true), &json!([])));
    assert!((1..clusters.len()).contains(&found["plans"].as_array().unwrap().len()));
    assert!(response.text().contains("stopped early"));
}

#[test]
fn files_in_memory_give_what_files_on_disk_do() {
    let files = [
        (
            "scenario.toml",
            "model = 'net.pbtxt'\ncluster = '1xcard.toml'\nruntime = 'stack.toml'\ncosts = 'costs.csv'",
        ),
        ("net.pbtxt", include_str!("../../datasets/fixtures/diamond.pbtxt")),
        ("card.toml", "[[device]]\nbase = 't4'\nmemory = '3GiB'"),
        ("stack.toml", "base = 'graph'\nlaunch_time = '1ms'"),
        ("costs.csv", "name,seconds\njoin,2\n"),
    ];
    let folder = tempfile::tempdir().unwrap();
    let mut in_memory = Request::new("run", ["scenario.toml"]);
    for (name, text) in files {
        std::fs::write(folder.path().join(name), text).unwrap();
        in_memory = in_memory.with_file(name, text);
    }
    let on_disk = Request::new("run", [folder.path().join("scenario.toml")]);
    let [in_memory, on_disk] = [in_memory, on_disk].map(|request| document(&respond(&request).unwrap()));
    assert!(in_memory["step_seconds"].as_f64().unwrap() > 2.0);
    assert_eq!(in_memory["step_seconds"], on_disk["step_seconds"]);
    assert_eq!(in_memory["devices"][0]["capacity_bytes"], 3u64 << 30);
}

#[test]
fn a_simulator_does_not_remember_the_files_of_a_request() {
    let simulator = Simulator::new();
    for bytes in [4, 8] {
        let table = format!("id,lower,upper,size\na,0,1,{bytes}\n");
        let request = Request::new("pack", ["table"]).with_file("table", table);
        assert_eq!(
            document(&simulator.respond(&request, &Monitor::new()).unwrap())["height_bytes"],
            bytes
        );
    }
    let missing = simulator.respond(&Request::new("pack", ["table"]), &Monitor::new());
    assert_eq!(missing.unwrap_err().kind(), ErrorKind::NotFound);
}

#[test]
fn a_built_cluster_takes_a_count() {
    let device = crate::DeviceSpec::catalogue("t4").capacity_bytes(3 << 30);
    let simulator = Simulator::new().with_cluster("lab", crate::Cluster::builder().device(device).build().unwrap());
    let response = simulator.respond(&small_run().with("cluster", "2xlab"), &Monitor::new());
    let device = &document(&response.unwrap())["devices"][0];
    assert_eq!(
        (&device["count"], &device["capacity_bytes"]),
        (&json!(2), &json!(3u64 << 30))
    );
}

#[test]
fn a_servers_steps_can_be_traced() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("trace.json");
    let request = Request::new("serving", ["gpt2"])
        .with("cluster", "t4")
        .with("concurrency", 2)
        .with("prompt", 8)
        .with("output", 2);
    let traced = request.clone().with_output("trace", &path);
    assert_eq!(respond(&traced).unwrap().json(), respond(&request).unwrap().json());
    let trace: Value = serde_json::from_slice(&std::fs::read(path).unwrap()).unwrap();
    assert!(
        trace["traceEvents"]
            .as_array()
            .unwrap()
            .iter()
            .any(|event| event["ph"] == "X")
    );
    assert!(respond(&traced.with("cheapest", true)).is_err());
}
