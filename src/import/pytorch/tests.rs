//! The fixtures are the programs of `python/tools/pt2_fixtures.py`: an 8 x 8 linear layer, on rows of 8.

use super::zipped;
use crate::graph::{DType, Node, Op};
use crate::import::tests::{inspect, inspect_bytes, shape, subjects};
use crate::import::{Binding, Model};

/// The FLOPs of the layer on one row.
const ROW: f64 = 2.0 * 8.0 * 8.0;

fn nodes(fixture: &str, op_name: &str) -> Vec<Node> {
    let graph = Model::open(&format!("datasets/fixtures/{fixture}"))
        .unwrap()
        .bind(&Binding::default())
        .unwrap()
        .graph;
    graph
        .nodes
        .iter()
        .filter(|node| node.op_name.starts_with(op_name))
        .cloned()
        .collect()
}

#[test]
fn an_open_size_is_the_exported_one_until_it_is_given() {
    let exported = inspect("wrappers.pt2", &[]).unwrap();
    assert_eq!(
        (exported.matmul_flops, subjects(&exported)),
        (2.0 * 4.0 * ROW, vec!["batch"])
    );
    for flag in [("batch", "6"), ("dim", "batch=6"), ("shape", "x=6x8")] {
        let given = inspect("wrappers.pt2", &[flag]).unwrap();
        assert_eq!(
            (given.matmul_flops, subjects(&given)),
            (2.0 * 6.0 * ROW, vec![]),
            "{flag:?}"
        );
    }
}

#[test]
fn a_size_outside_the_export_is_refused() {
    assert!(
        inspect("wrappers.pt2", &[("shape", "x=4x9")])
            .unwrap_err()
            .help()
            .unwrap()
            .contains("dynamic")
    );
    // The batch of this one is `2 * half`, with `half` at most 32.
    assert_eq!(
        inspect("core.pt2", &[("batch", "64")]).unwrap().matmul_flops,
        64.0 * ROW
    );
    assert!(
        inspect("core.pt2", &[("batch", "66")])
            .unwrap_err()
            .cause()
            .contains("at most 64")
    );
    assert!(
        inspect("core.pt2", &[("batch", "7")])
            .unwrap_err()
            .cause()
            .contains("cannot be 7")
    );
}

#[test]
fn a_tied_weight_counts_once() {
    assert_eq!(inspect("wrappers.pt2", &[]).unwrap().parameters, 8 * 8 + 8);
}

#[test]
fn what_the_model_returns_comes_before_its_updated_buffers() {
    let model = inspect("core.pt2", &[("batch", "6")]).unwrap();
    assert!(model.outputs.len() > 1);
    assert_eq!(shape(&model.outputs[0]), [6, 8]);
}

#[test]
fn only_ops_that_copy_in_pytorch_are_copies() {
    let are_views = |op| {
        nodes("views.pt2", op)
            .iter()
            .map(|node| node.op == Op::View)
            .collect::<Vec<_>>()
    };
    for (op, expected) in [
        ("aten.to.", &[true][..]),
        ("aten.expand", &[true]),
        // Fused attention lays its result out like its queries, which were transposed.
        ("aten.reshape", &[true]),
        ("aten.flatten", &[false]),
        ("aten.contiguous", &[false]),
        ("aten.dropout", &[true, false]),
    ] {
        assert_eq!(are_views(op), expected, "{op}");
    }
    assert!(nodes("views.pt2", "aten.relu_")[0].in_place && nodes("views.pt2", "aten.detach")[0].no_gradient);
}

#[test]
fn wrappers_are_inlined_with_their_modes() {
    let layers = nodes("wrappers.pt2", "aten.linear");
    assert_eq!(
        layers.iter().map(|node| node.no_gradient).collect::<Vec<_>>(),
        [true, false]
    );
    // Autocast converts the data, the weight and the bias.
    assert_eq!(nodes("wrappers.pt2", "aten._to_copy").len(), 3);
    assert_eq!(
        inspect("wrappers.pt2", &[]).unwrap().outputs[0].tensor.dtype,
        DType::Bf16
    );
}

#[test]
fn a_branch_on_a_size_is_followed_and_one_on_data_is_a_guess() {
    for (batch, layers) in [(5, 1.0), (6, 2.0)] {
        let model = inspect("branches.pt2", &[("batch", &batch.to_string())]).unwrap();
        assert_eq!(
            (model.matmul_flops, model.guesses.len()),
            (layers * f64::from(batch) * ROW, 1)
        );
    }
}

#[test]
fn loops_are_counted() {
    // From 2 up to 5 on the whole batch, then a scan with one trip for each row.
    let model = inspect("loops.pt2", &[("batch", "10")]).unwrap();
    assert_eq!(
        (model.matmul_flops, subjects(&model)),
        ((3.0 * 10.0 + 10.0) * ROW, vec![])
    );
}

#[test]
fn a_size_that_depends_on_data_is_bounded_for_memory_and_expected_for_time() {
    let model = inspect("data_sizes.pt2", &[("batch", "10"), ("expect", "3")]).unwrap();
    let outputs: Vec<_> = model
        .outputs
        .iter()
        .map(|output| (shape(output), output.tensor.dynamic))
        .collect();
    assert_eq!(outputs, [(vec![10, 8], true), (vec![8], false), (vec![3], true)]);
    assert_eq!(model.matmul_flops, 3.0 * ROW);
}

#[test]
fn another_schema_is_named_before_its_layout_is_blamed() {
    let archive = zipped(
        &[(
            "m/models/model.json",
            br#"{"schema_version": {"major": 9}, "graphs": []}"#,
        )],
        false,
    );
    let error = inspect_bytes(&archive, &[]).unwrap_err();
    assert!(
        error.cause().contains("version 9") && error.help() == Some("upgrade dryfit"),
        "{error}"
    );
}

#[test]
fn batches_of_matrices_are_copied_where_pytorch_cannot_view_them() {
    // `run_decompositions` writes the same two clones: of a partly broadcast operand, and of a transposed one.
    let tensors = inspect("products.pt2", &[("batch", "6")]).unwrap().tensors.unwrap();
    let copies = tensors.iter().filter(|(name, _)| name.contains("/copy_"));
    let copies: Vec<_> = copies
        .map(|(name, tensor)| (name.as_str(), tensor.shape.to_vec()))
        .collect();
    assert_eq!(
        copies,
        [
            ("matmul/copy_1", vec![6, 2, 2, 4]),
            ("matmul_2/copy_0", vec![6, 2, 2, 2])
        ]
    );
}

#[test]
fn the_layout_of_fused_attention_outlasts_a_reshape() {
    assert_eq!(nodes("layouts.pt2", "aten.contiguous")[0].op, Op::View);
}

#[test]
fn a_linear_layer_copies_rows_that_it_cannot_fold() {
    let copies = nodes("layouts.pt2", "aten.clone");
    assert_eq!(
        copies.iter().map(|node| node.name.as_str()).collect::<Vec<_>>(),
        ["linear_1/copy_0"]
    );
}

#[test]
fn what_an_op_copies_or_takes_a_shape_from_is_held_until_the_op_returns() {
    let scenario = crate::Scenario::new("datasets/fixtures/held.pt2")
        .with("cluster", "t4")
        .unwrap();
    let report = crate::Simulator::new()
        .evaluate(&scenario.with("batch", 1024).unwrap())
        .unwrap()
        .report;
    // The layer, the input and its double; then the stack of those two, its copy and the result.
    assert_eq!(
        report.devices[0].peak_bytes,
        72 * 4 + (1 + 1 + 2 + 2 + 2) * 1024 * 8 * 4
    );
}

#[test]
fn flash_attention_is_recovered_on_request_or_else_said_to_be_absent() {
    let run = |fixture: &str, flags: &[(&str, &str)]| {
        let flags = [&[("cluster", "t4"), ("batch", "4096")], flags].concat();
        let scenario = crate::Scenario::new(format!("datasets/fixtures/{fixture}"));
        let scenario = flags
            .iter()
            .fold(scenario, |scenario, (flag, value)| scenario.with(flag, value).unwrap());
        let report = crate::Simulator::new().evaluate(&scenario).unwrap().report;
        let is_absent = report.guesses.iter().any(|guess| guess.subject == "attention");
        // The scores of two heads, in fp32.
        (report.devices[0].peak_bytes > 2 * 4096 * 4096 * 4, is_absent)
    };
    assert_eq!(run("core_attention.pt2", &[]), (true, false));
    assert_eq!(run("core_attention.pt2", &[("attention", "flash")]), (false, false));
    assert_eq!(run("wrappers.pt2", &[("attention", "flash")]), (false, true));
}
