//! `dryfit check` and `dryfit diff`

use std::fs;

use serde_json::Value;

use crate::support::{Folder, assert_close, json, number, refuses, run};

/// One product of a 1024 x `width` input with itself transposed, in a node of this name.
fn product(name: &str, width: u64) -> String {
    let float = r#"attr { key: "T" value { type: DT_FLOAT } }"#;
    format!(
        r#"node {{ name: "x" op: "Placeholder" attr {{ key: "dtype" value {{ type: DT_FLOAT }} }}
             attr {{ key: "shape" value {{ shape {{ dim {{ size: 1024 }} dim {{ size: {width} }} }} }} }} }}
           node {{ name: "{name}" op: "MatMul" input: "x" input: "x" {float}
                  attr {{ key: "transpose_b" value {{ b: true }} }} }}"#
    )
}

/// A scenario of that product, 1000 wide, with its baseline.
fn recorded(rules: &str) -> (Folder, String) {
    let folder = Folder::new();
    folder.write("net.pbtxt", product("gram", 1000));
    let keys = "model = 'net.pbtxt'\ncluster = 't4'\nestimator = 'roofline'\nlaunch-time = '0us'";
    let scenario = folder.write("net.toml", format!("{keys}\n[check]\n{rules}"));
    assert!(run(&format!("check {scenario} --update")).code < 2);
    (folder, scenario)
}

fn change<'a>(comparison: &'a Value, kind: &str, name: &str) -> &'a Value {
    let mut changes = comparison["changes"].as_array().unwrap().iter();
    changes
        .find(|change| change["kind"] == kind && change["name"] == name)
        .unwrap_or_else(|| panic!("{comparison}"))
}

fn edit_baseline(folder: &Folder, edit: impl FnOnce(&mut Value)) {
    let mut baseline = serde_json::from_slice(&fs::read(folder.path("net.baseline.json")).unwrap()).unwrap();
    edit(&mut baseline);
    folder.write("net.baseline.json", baseline.to_string());
}

#[test]
fn our_own_scenarios_pass() {
    let paths = fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/datasets/scenarios")).unwrap();
    let names = paths
        .map(|entry| entry.unwrap().file_name().into_string().unwrap())
        .filter(|name| name.ends_with(".toml"));
    let ran = run(&names.fold("check".to_owned(), |line, name| {
        format!("{line} datasets/scenarios/{name}")
    }));
    assert_eq!(
        ran.code, 0,
        "{}{}\nTo accept: cargo run -- check datasets/scenarios/*.toml --update",
        ran.stdout, ran.stderr
    );
}

#[test]
fn growth_beyond_the_tolerance_fails_and_names_what_grew() {
    let (folder, scenario) = recorded("tolerance = '10%'");
    let baseline = fs::read(folder.path("net.baseline.json")).unwrap();
    assert_eq!(
        json(&format!("check {scenario}"))["scenarios"][0]["changes"],
        serde_json::json!([])
    );
    for (width, flags, code) in [(1080, "", 0), (1080, "--tolerance 5%", 1), (500, "", 0), (1200, "", 1)] {
        folder.write("net.pbtxt", product("gram", width));
        assert_eq!(run(&format!("check {scenario} {flags}")).code, code, "{width} {flags}");
    }
    let checked = &json(&format!("check {scenario}"))["scenarios"][0];
    assert_close(number(change(checked, "node", "gram"), "/relative"), 0.2, 1e-6);
    assert_eq!(
        number(change(checked, "tensor", "x"), "/after/bytes"),
        1024.0 * 1200.0 * 4.0
    );
    assert_eq!(
        checked["causes"],
        serde_json::json!([{ "is_dryfit": false, "message": "the model file changed" }])
    );
    assert_eq!(fs::read(folder.path("net.baseline.json")).unwrap(), baseline);
}

#[test]
fn time_and_memory_have_tolerances_of_their_own() {
    for (rules, code) in [
        ("time_tolerance = '30%'", 1),
        ("memory_tolerance = '30%'", 1),
        ("time_tolerance = '30%'\nmemory_tolerance = 0.3", 0),
    ] {
        let (folder, scenario) = recorded(rules);
        folder.write("net.pbtxt", product("gram", 1200));
        assert_eq!(run(&format!("check {scenario}")).code, code, "{rules}");
    }
}

#[test]
fn limits_hold_whatever_the_baseline() {
    // 2 x 1024 x 1024 x 1000 FLOPs at 8.1 TFLOP/s take 0.259 ms; the input and the result are 7.9 MiB.
    for (rules, code) in [
        ("max_step = '0.27ms'", 0),
        ("max_step = '0.25ms'", 1),
        ("max_peak = '8MiB'", 0),
        ("max_peak = '7MiB'", 1),
        ("min_samples_per_second = 1e9", 1),
    ] {
        let (_folder, scenario) = recorded(rules);
        assert_eq!(run(&format!("check {scenario}")).code, code, "{rules}");
    }
}

#[test]
fn a_scenario_must_fit_unless_it_says_otherwise() {
    for (rules, code) in [("", 1), ("must_fit = false", 0)] {
        let (_folder, scenario) = recorded(rules);
        assert_eq!(run(&format!("check {scenario} --capacity 1MiB")).code, code);
    }
}

#[test]
fn a_change_in_dryfit_is_not_blamed_on_the_model() {
    let (folder, scenario) = recorded("");
    edit_baseline(&folder, |baseline| {
        baseline["dryfit"] = "0.0.1".into();
        baseline["inputs"]["device"]["values"]["t4.peak.fp32"] = "81TFLOP/s".into();
        baseline["report"]["step_seconds"] = 1e-5.into();
    });
    let ran = run(&format!("check {scenario} --markdown"));
    assert_eq!(ran.code, 1);
    for said in [
        "model and the scenario are unchanged",
        "catalogue changed this device: t4.peak.fp32",
        "from 0.0.1",
    ] {
        assert!(ran.stdout.contains(said), "{}", ran.stdout);
    }
}

#[test]
fn a_user_s_file_is_blamed_only_for_its_own_keys() {
    let (folder, scenario) = recorded("");
    let stated = std::fs::read_to_string(&scenario).unwrap();
    let model = stated.lines().find(|line| line.starts_with("model")).unwrap();
    folder.write(
        "net.toml",
        format!("{model}\ncluster = 'gpu.toml'\nruntime = 'stack.toml'"),
    );
    let check = |flags: &str| json(&format!("check {scenario} {flags}"))["scenarios"][0]["causes"].to_string();
    folder.write("gpu.toml", "[[device]]\nbase = 't4'");
    folder.write("stack.toml", "base = 'graph'\nreserve = '1GiB'");
    check("--update");
    edit_baseline(&folder, |baseline| {
        baseline["inputs"]["profile"]["values"]["pass_time"] = "7us".into();
        baseline["report"]["step_seconds"] = 1e-5.into();
    });
    assert!(check("").contains("catalogue changed this runtime: pass_time") && !check("").contains("false"));
    folder.write("gpu.toml", "[[device]]\nbase = 'l4'");
    folder.write("stack.toml", "base = 'graph'\nreserve = '2GiB'");
    let causes = check("");
    assert!(
        causes.contains("device[0].base from t4 to l4") && causes.contains("reserve from 1GiB to 2GiB"),
        "{causes}"
    );
    assert!(!causes.contains("true"), "{causes}");
}

#[test]
fn a_run_that_fails_does_not_pass_and_flags_write_no_baseline() {
    let folder = Folder::new();
    folder.write("net.pbtxt", std::fs::read("datasets/fixtures/diamond.pbtxt").unwrap());
    let scenario = folder.write("net.toml", "model = 'net.pbtxt'\ncluster = 't4'\nfail-at = 'join'");
    refuses(&format!("check {scenario} --update --batch 64"), "scenario file");
    assert_eq!(run(&format!("check {scenario} --update")).code, 1);
}

#[test]
fn a_baseline_does_not_depend_on_its_folder() {
    let written = || fs::read(recorded("").0.path("net.baseline.json")).unwrap();
    assert_eq!(written(), written());
}

#[test]
fn names_stay_text_in_markdown() {
    let (folder, scenario) = recorded("");
    folder.write("net.pbtxt", product("<img>|[a](b)", 2000));
    assert!(
        run(&format!("check {scenario} --markdown"))
            .stdout
            .contains(r"| &lt;img&gt;\|\[a\](b) |")
    );
}

#[test]
fn bad_files_are_refused_and_no_baseline_is_written() {
    let (folder, scenario) = recorded("");
    let with = |keys: &str| folder.write("other.toml", format!("model = 'net.pbtxt'\ncluster = 't4'\n{keys}"));
    refuses(&format!("check {}", with("")), "--update");
    let fresh = folder.write("fresh.toml", fs::read(&scenario).unwrap());
    for (keys, naming) in [
        ("bacth = 2", "`batch`"),
        ("format = 2", "format"),
        ("[check]\nmax_stp = '1s'", "`max_step`"),
        ("[check]\nmax_per_token = '1s'", "no time per token"),
    ] {
        refuses(&format!("check {fresh} {} --update", with(keys)), naming);
    }
    assert!(!folder.path("fresh.baseline.json").exists());
    edit_baseline(&folder, |baseline| baseline["format"] = 2.into());
    refuses(&format!("check {scenario}"), "upgrade");
    folder.write("net.baseline.json", "{ \"format\": 1");
    refuses(&format!("check {scenario}"), "net.baseline.json");
}

#[test]
fn diff_compares_reports_and_baselines() {
    let (folder, scenario) = recorded("");
    let save = |name: &str, flags: &str| folder.write(name, run(&format!("run {scenario} {flags} --json")).stdout);
    let (wide, narrow) = (save("wide.json", ""), save("narrow.json", "--precision fp16"));
    let comparison = json(&format!("diff {wide} {narrow}"));
    assert_eq!(change(&comparison, "setting", "precision")["after"]["text"], "fp16");
    assert_close(
        number(change(&comparison, "figure", "peak of tensors"), "/relative"),
        -0.5,
        1e-9,
    );
    assert_eq!(json(&format!("diff {wide} {wide}"))["changes"], serde_json::json!([]));
    let baseline = folder.path("net.baseline.json").display().to_string();
    for (files, code) in [
        (format!("{narrow} {wide}"), 0),
        (format!("{narrow} {baseline} --tolerance 5%"), 1),
        (format!("{wide} {narrow} --tolerance 5%"), 0),
    ] {
        assert_eq!(run(&format!("diff {files}")).code, code, "{files}");
    }
    refuses(&format!("diff {wide} {scenario}"), "neither a report nor a baseline");
}

#[test]
fn a_scenario_that_its_stack_refuses_fails() {
    let folder = Folder::new();
    let keys = "model = 'gpt2'\ntrain = true\nseq = 64\ncluster = '2xl4'\nruntime = 'hf-trainer'\n";
    for (rest, code) in [("pp = 1", 0), ("pp = 2", 1), ("pp = 2\n[check]\nmust_fit = false", 0)] {
        let scenario = folder.write("gate.toml", format!("{keys}{rest}"));
        assert_eq!(run(&format!("check {scenario} --update")).code, code, "{rest}");
    }
}
