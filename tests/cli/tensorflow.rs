//! TensorFlow graphs, sound and broken.

use serde_json::Value;

use crate::support::{Folder, json, number, refuses};

fn placeholder(name: &str, [rows, columns]: [i64; 2]) -> String {
    format!(
        "node {{ name: '{name}' op: 'Placeholder' attr {{ key: 'dtype' value {{ type: DT_FLOAT }} }} \
         attr {{ key: 'shape' value {{ shape {{ dim {{ size: {rows} }} dim {{ size: {columns} }} }} }} }} }}\n"
    )
}

fn node(name: &str, op: &str, inputs: &[&str]) -> String {
    format!("node {{ name: '{name}' op: '{op}' input: {inputs:?} }}\n")
}

#[test]
fn a_broken_graph_is_refused_with_its_place_and_cause() {
    let (folder, x) = (Folder::new(), placeholder("x", [4, 8]));
    for (rest, naming) in [
        (
            node("a", "AddV2", &["x", "b"]) + &node("b", "Relu", &["a"]),
            "are on a cycle",
        ),
        (node("y", "Relu", &["xx"]), "node `y`: there is no input `xx`"),
        (node("y", "Relu", &["x:1"]), "output 1"),
        (node("x", "Relu", &[]), "two nodes are named `x`"),
        (
            placeholder("w", [7, 8]) + &node("y", "MatMul", &["x", "w"]),
            "node `y` (MatMul)",
        ),
        (
            placeholder("w", [3, 8]) + &node("y", "AddV2", &["x", "w"]),
            "node `y` (AddV2)",
        ),
        (node("y", "PartitionedCall", &["x"]), "the attribute `f`"),
        ("node { name: 'y' op: ".to_owned(), "line 2"),
    ] {
        let path = folder.write("broken.pbtxt", format!("{x}{rest}"));
        refuses(&format!("run {path} --cluster t4"), naming);
        refuses(&format!("inspect {path}"), "broken.pbtxt");
    }
}

#[test]
fn a_truncated_file_is_refused() {
    let folder = Folder::new();
    for name in ["mlp.pb", "saved_model/saved_model.pb"] {
        let whole = std::fs::read(format!("{}/datasets/fixtures/{name}", env!("CARGO_MANIFEST_DIR"))).unwrap();
        for length in [whole.len() / 2, whole.len() - 1] {
            refuses(
                &format!("run {} --cluster t4", folder.write("cut.pb", &whole[..length])),
                "truncated or damaged",
            );
        }
    }
    refuses(
        &format!("run {} --cluster t4", folder.write("empty.pb", "")),
        "empty.pb: the file is empty",
    );
}

#[test]
fn names_and_devices_that_do_not_exist_are_refused() {
    let (folder, run) = (Folder::new(), "run datasets/fixtures/diamond.pbtxt");
    refuses(&format!("{run} --cluster t4 --fetch jion"), "did you mean `join`?");
    refuses(&format!("{run} --cluster t4 --feed lefft"), "did you mean `left`?");
    refuses(&format!("{run} --cluster h100-smx"), "did you mean `h100-sxm`?");
    for (keys, naming) in [
        ("bandwidth = '0 GB/s'", "bandwidth"),
        ("bandwith = '1 GB/s'", "did you mean `bandwidth`?"),
    ] {
        let cluster = folder.write("cluster.toml", format!("[[device]]\nbase = 't4'\n{keys}\n"));
        refuses(&format!("{run} --cluster {cluster}"), naming);
    }
}

#[test]
fn an_unknown_op_is_one_guess_and_is_priced_by_its_bytes() {
    let folder = Folder::new();
    let graph = placeholder("x", [4, 8]) + &node("a", "Mystery", &["x"]) + &node("b", "Mystery", &["a"]);
    let report = json(&format!(
        "run {} --cluster t4 --nodes",
        folder.write("custom.pbtxt", graph)
    ));
    let guesses = report["guesses"].as_array().unwrap();
    assert_eq!(guesses.iter().filter(|guess| guess["subject"] == "Mystery").count(), 1);
    assert_eq!(number(&report, "/nodes/2/bytes"), 2.0 * 4.0 * 8.0 * 4.0);
}

#[test]
fn grappler_takes_the_largest_size_of_each_axis_and_gives_a_list_no_bytes() {
    let axes = "node { name: 'axes' op: 'Const' attr { key: 'value' value { tensor { dtype: DT_INT32 \
        tensor_shape { dim { size: 2 } } int_val: [0, 1] } } } }";
    let lists = node("list", "TensorListFromTensor", &["x", "axes"]) + &node("zeros", "ZerosLike", &["list"]);
    let rows = "node { name: 'rows' op: 'Placeholder' attr { key: 'shape' value { shape { dim { size: 8 } } } } }";
    let graph = placeholder("x", [8, 3]) + axes + rows + &node("y", "Select", &["rows", "x", "x"]);
    let folder = Folder::new();
    let graph = folder.write("graph.pbtxt", graph + &lists + &node("sum", "AddN", &["zeros", "list"]));
    let device = "[[device]]\nname = 'cpu'\ntensorflow = { type = 'CPU', num_cores = 1, frequency = 1000 }";
    let cluster = folder.write("cluster.toml", device);
    let report = json(&format!("run {graph} --cluster {cluster} --runtime grappler --nodes"));
    let named = |name: &str| {
        report["nodes"]
            .as_array()
            .unwrap()
            .iter()
            .find(|node| node["name"] == name)
            .unwrap()
    };
    // [8] and [8, 3] count as [8, 8], at one operation a nanosecond.
    assert_eq!((number(named("y"), "/compute_seconds") * 1e9).round(), 64.0);
    assert_eq!(
        ["zeros", "sum"].map(|name| number(named(name), "/outputs/0/bytes")),
        [0.0; 2]
    );
}

/// Whole reports, under estimators that have no fitted constants.
#[test]
fn reports_of_the_fixtures_stay_as_they_are() {
    let folder = Folder::new();
    let devices = "device = [\
        { name = '/device:GPU:0', memory = '1 GiB', bandwidth = '500 GB/s', peak = { fp32 = '10 TFLOP/s' }, \
        host_link = '16 GB/s' },\
        { name = '/device:CPU:0', memory = '4 GiB', bandwidth = '50 GB/s', peak = { fp32 = '0.5 TFLOP/s' } }]";
    let cluster = folder.write("cluster.toml", devices);
    for (name, model, flags) in [
        ("diamond", "diamond.pbtxt", "--estimator roofline --nodes"),
        ("diamond_grappler", "diamond.pbtxt", "--runtime grappler --nodes"),
        ("mlp", "mlp.pb", "--estimator roofline --fetch probabilities"),
        ("resnet50", "resnet50.pb", "--estimator roofline"),
        ("resnet50_grappler", "resnet50.pb", "--runtime grappler"),
        ("saved_model", "saved_model", "--estimator roofline"),
        ("two_devices", "two_devices.pb", "--estimator roofline"),
        ("while_cond_v1", "while_cond_v1.pb", "--estimator roofline"),
    ] {
        let line = format!("run datasets/fixtures/{model} --cluster {cluster} {flags}");
        let mut report = json(&line);
        // The settings hold a temporary path, and the interval moves with each fit of the links.
        report
            .as_object_mut()
            .unwrap()
            .retain(|key, _| !["scenario", "step_low_seconds", "step_high_seconds"].contains(&key.as_str()));
        insta::assert_snapshot!(
            name,
            serde_json::to_string_pretty(&rounded(report)).unwrap(),
            &line.replace(&cluster, "CLUSTER")
        );
    }
}

/// To nine digits, because the last ones of a logarithm differ between platforms.
fn rounded(document: Value) -> Value {
    match document {
        Value::Array(items) => items.into_iter().map(rounded).collect(),
        Value::Object(fields) => fields.into_iter().map(|(key, value)| (key, rounded(value))).collect(),
        Value::Number(number) if number.is_f64() => format!("{:.8e}", number.as_f64().unwrap())
            .parse::<f64>()
            .unwrap()
            .into(),
        other => other,
    }
}
