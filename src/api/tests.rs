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
