//! Whole files. `python/tools/onnx_node_tests.py` holds each op to ONNX's own tests.

use prost::Message;

use crate::import::tests::{inspect, inspect_bytes, shape, subjects};
use crate::protobuf::onnx::tensor_shape_proto::Dimension;
use crate::protobuf::onnx::*;

fn node(op: &str, inputs: &[&str], output: &str, attribute: Vec<AttributeProto>) -> bytes::Bytes {
    let (input, output) = (inputs.iter().map(|&name| name.into()).collect(), vec![output.into()]);
    NodeProto {
        op_type: op.into(),
        input,
        output,
        attribute,
        ..Default::default()
    }
    .encode_to_vec()
    .into()
}

fn ints(name: &str, ints: &[i64]) -> AttributeProto {
    AttributeProto {
        name: name.into(),
        ints: ints.into(),
        ..Default::default()
    }
}

fn constant(name: &str, numbers: &[i64]) -> bytes::Bytes {
    node("Constant", &[], name, vec![ints("value_ints", numbers)])
}

fn floats(name: &str, dims: &[i64]) -> ValueInfoProto {
    let dim = dims
        .iter()
        .map(|&size| Dimension {
            dim_value: Some(size),
            ..Default::default()
        })
        .collect();
    let tensor = type_proto::Tensor {
        elem_type: 1,
        shape: Some(TensorShapeProto { dim }),
    };
    ValueInfoProto {
        name: name.into(),
        r#type: Some(TypeProto {
            value: Some(type_proto::Value::TensorType(tensor)),
        }),
    }
}

/// A model from `x` to `y`, which is declared as 7 x 7.
fn model(x: &[i64], node: Vec<bytes::Bytes>, functions: Vec<FunctionProto>) -> Vec<u8> {
    let graph = GraphProto {
        node,
        input: vec![floats("x", x)],
        output: vec![floats("y", &[7, 7])],
        ..Default::default()
    };
    let opset_import = vec![OperatorSet {
        domain: String::new(),
        version: 20,
    }];
    // Field 1 is the version of the format.
    [
        vec![8, 10],
        ModelProto {
            graph: Some(graph),
            opset_import,
            functions,
        }
        .encode_to_vec(),
    ]
    .concat()
}

#[test]
fn resnet50_has_its_published_work_with_its_weights_absent() {
    // torchvision gives 4.089 G multiply-adds for an image.
    let model = inspect("resnet50.onnx", &[("batch", "3")]).unwrap();
    assert_eq!(
        ((model.matmul_flops / 6e6).round(), shape(&model.outputs[0])),
        (4089.0, vec![3, 1000])
    );
    assert!(subjects(&model).is_empty());
}

#[test]
fn a_declared_shape_serves_only_for_an_unknown_op() {
    for (op, expected, guesses) in [("Relu", [2, 3], &[][..]), ("Novel", [7, 7], &["Novel"])] {
        let model = inspect_bytes(&model(&[2, 3], vec![node(op, &["x"], "y", vec![])], vec![]), &[]).unwrap();
        assert_eq!(
            (&shape(&model.outputs[0])[..], &subjects(&model)[..]),
            (&expected[..], guesses)
        );
    }
}

#[test]
fn nodes_may_come_in_any_order_but_not_in_a_cycle() {
    let nodes = |first| {
        vec![
            node("Relu", &["a"], "y", vec![]),
            node("Transpose", &[first], "a", vec![]),
        ]
    };
    assert_eq!(
        shape(&inspect_bytes(&model(&[2, 3], nodes("x"), vec![]), &[]).unwrap().outputs[0]),
        [3, 2]
    );
    assert!(
        inspect_bytes(&model(&[2, 3], nodes("y"), vec![]), &[])
            .unwrap_err()
            .cause()
            .contains("its own result")
    );
}

#[test]
fn a_function_takes_attributes_from_its_call_and_may_not_call_itself() {
    let calling = |op| {
        let borrowed = AttributeProto {
            name: "perm".into(),
            ref_attr_name: "order".into(),
            ..Default::default()
        };
        let function = FunctionProto {
            name: "Turn".into(),
            input: vec!["a".into()],
            output: vec!["b".into()],
            node: vec![node(op, &["a"], "b", vec![borrowed])],
            ..Default::default()
        };
        let call = node("Turn", &["x"], "y", vec![ints("order", &[0, 2, 1])]);
        inspect_bytes(&model(&[2, 3, 4], vec![call], vec![function]), &[])
    };
    assert_eq!(shape(&calling("Transpose").unwrap().outputs[0]), [2, 4, 3]);
    assert!(calling("Turn").unwrap_err().cause().contains("nest"));
}

#[test]
fn a_size_that_depends_on_data_is_a_marked_bound() {
    let model = inspect_bytes(&model(&[2, 3], vec![node("NonZero", &["x"], "y", vec![])], vec![]), &[]).unwrap();
    assert_eq!(
        (
            shape(&model.outputs[0]),
            model.outputs[0].tensor.dynamic,
            model.guesses.len()
        ),
        (vec![2, 6], true, 1)
    );
}

#[test]
fn a_backward_slice_clamps_its_start_to_the_first_element() {
    let edges = [("starts", -9), ("ends", -9), ("axes", 0), ("steps", -1)].map(|(name, int)| constant(name, &[int]));
    let nodes = [
        &edges[..],
        &[node("Slice", &["x", "starts", "ends", "axes", "steps"], "y", vec![])],
    ]
    .concat();
    assert_eq!(
        shape(&inspect_bytes(&model(&[5], nodes, vec![]), &[]).unwrap().outputs[0]),
        [1]
    );
}

#[test]
fn a_declared_size_of_zero_is_a_guess() {
    let file = model(&[0, 3], vec![node("Relu", &["x"], "y", vec![])], vec![]);
    assert_eq!(subjects(&inspect_bytes(&file, &[]).unwrap()), ["x"]);
    assert_eq!(
        shape(&inspect_bytes(&file, &[("batch", "4")]).unwrap().outputs[0]),
        [4, 3]
    );
}

fn int(name: &str, i: i64) -> AttributeProto {
    AttributeProto {
        name: name.into(),
        i: Some(i),
        ..Default::default()
    }
}

fn stored(name: &str, dims: &[i64]) -> bytes::Bytes {
    TensorHeader {
        name: name.into(),
        dims: dims.into(),
        data_type: 1,
        ..Default::default()
    }
    .encode_to_vec()
    .into()
}

/// A `Constant` node of floats.
fn weights(name: &str, dims: &[i64]) -> bytes::Bytes {
    let value = AttributeProto {
        name: "value".into(),
        t: Some(stored("", dims)),
        ..Default::default()
    };
    node("Constant", &[], name, vec![value])
}

/// A graph from `inputs` to `outputs`, as an attribute.
fn subgraph(name: &str, inputs: &[&str], node: Vec<bytes::Bytes>, outputs: &[&str]) -> AttributeProto {
    let [input, output] = [inputs, outputs].map(|names| names.iter().map(|name| floats(name, &[])).collect());
    let graph = GraphProto {
        node,
        input,
        output,
        ..Default::default()
    };
    AttributeProto {
        name: name.into(),
        g: Some(graph.encode_to_vec().into()),
        ..Default::default()
    }
}

/// Gives `name` the size of an axis of `NonZero(x)`: the rank of `x` for axis 0, and the count for axis 1.
fn counting(name: &str, axis: i64) -> Vec<bytes::Bytes> {
    let found = format!("{name}_found");
    let range = vec![int("start", axis), int("end", axis + 1)];
    vec![
        node("NonZero", &["x"], &found, vec![]),
        node("Shape", &[&found], name, range),
    ]
}

#[test]
fn a_size_that_shrinks_as_a_count_grows_is_bounded_too() {
    // y = x[n:] @ w, where `x` has 10 rows and 20 elements.
    let rest = [
        node("Slice", &["x", "n", "end"], "rest", vec![]),
        node("MatMul", &["rest", "w"], "y", vec![]),
    ];
    let nodes = [
        counting("n", 1),
        vec![constant("end", &[10]), weights("w", &[2, 3])],
        rest.to_vec(),
    ]
    .concat();
    let file = model(&[10, 2], nodes, vec![]);
    for (flags, rows) in [(&[][..], 10.0), (&[("expect", "4")], 6.0)] {
        let model = inspect_bytes(&file, flags).unwrap();
        assert_eq!(
            (shape(&model.outputs[0]), model.matmul_flops),
            (vec![10, 3], 2.0 * rows * 2.0 * 3.0)
        );
    }
    let difference = [
        node("Sub", &["n", "m"], "size", vec![]),
        node("ConstantOfShape", &["size"], "y", vec![]),
    ];
    let nodes = [counting("n", 1), counting("m", 1), difference.to_vec()].concat();
    assert_eq!(
        shape(&inspect_bytes(&model(&[10, 2], nodes, vec![]), &[]).unwrap().outputs[0]),
        [20]
    );
}

#[test]
fn a_branch_on_a_count_is_a_guess_and_one_on_a_fixed_axis_is_not() {
    for (axis, flops, guesses) in [(1, 2.0 * 4.0 * 4.0 * 4.0, 1), (0, 0.0, 0)] {
        let arms = vec![
            subgraph(
                "then_branch",
                &[],
                vec![node("MatMul", &["x", "x"], "p", vec![])],
                &["p"],
            ),
            subgraph("else_branch", &[], vec![node("Relu", &["x"], "q", vec![])], &["q"]),
        ];
        let test = vec![constant("zero", &[0]), node("Equal", &["n", "zero"], "none", vec![])];
        let nodes = [counting("n", axis), test, vec![node("If", &["none"], "y", arms)]].concat();
        let model = inspect_bytes(&model(&[4, 4], nodes, vec![]), &[("expect", "5")]).unwrap();
        assert_eq!((model.matmul_flops, model.guesses.len()), (flops, guesses));
    }
}

#[test]
fn weights_count_wherever_they_are_stored_and_only_if_fetched() {
    let nodes = [("MatMul", ["x", "w"], "a"), ("Add", ["a", "b"], "y")].map(|(op, i, o)| node(op, &i, o, vec![]));
    let file = model(&[4, 8], [&[weights("w", &[8, 16])], &nodes[..]].concat(), vec![]);
    let mut proto = ModelProto::decode(&file[..]).unwrap();
    proto.graph.as_mut().unwrap().initializer.push(stored("b", &[16]));
    let file = [vec![8, 10], proto.encode_to_vec()].concat();
    for (flags, parameters) in [(&[][..], 8 * 16 + 16), (&[("fetch", "a")], 8 * 16)] {
        let model = inspect_bytes(&file, flags).unwrap();
        assert_eq!((model.parameters, model.weight_bytes), (parameters, 4 * parameters));
    }
}

#[test]
fn a_bias_or_scale_of_another_size_is_refused() {
    type Case = (&'static str, &'static [i64], &'static [i64], &'static [&'static str]);
    let cases: [Case; 6] = [
        ("Gemm", &[4, 8], &[8, 8], &["x", "w", "b"]),
        ("Conv", &[1, 8, 5], &[8, 8, 3], &["x", "w", "b"]),
        ("ConvTranspose", &[1, 8, 5], &[8, 8, 3], &["x", "w", "b"]),
        ("BatchNormalization", &[4, 8, 5], &[8], &["x", "w", "w", "w", "b"]),
        ("InstanceNormalization", &[4, 8, 5], &[8], &["x", "w", "b"]),
        ("LayerNormalization", &[4, 8], &[8], &["x", "b"]),
    ];
    for (op, x, w, inputs) in cases {
        let with = |size| {
            model(
                x,
                vec![weights("w", w), weights("b", &[size]), node(op, inputs, "y", vec![])],
                vec![],
            )
        };
        assert!(inspect_bytes(&with(8), &[]).is_ok(), "{op}");
        assert!(
            inspect_bytes(&with(7), &[])
                .unwrap_err()
                .cause()
                .contains("does not suit"),
            "{op}"
        );
    }
}

#[test]
fn a_name_that_a_flag_cannot_reach_is_explained() {
    let body = subgraph(
        "body",
        &["i", "go", "a"],
        vec![node("Relu", &["a"], "inner", vec![])],
        &["go", "inner"],
    );
    let nodes = vec![
        constant("n", &[3]),
        node("Relu", &["x"], "r", vec![]),
        node("Loop", &["n", "", "r"], "y", vec![body]),
    ];
    let file = model(&[4], nodes, vec![]);
    assert!(
        inspect_bytes(&file, &[("fetch", "inner")])
            .unwrap_err()
            .cause()
            .contains("inside the loop")
    );
    let error = inspect_bytes(&file, &[("feed", "r"), ("shape", "r=8")]).unwrap_err();
    assert!(error.help().unwrap().contains("only in a TensorFlow graph"));
}

/// `reader` makes `open` from a number that depends on data: as a scalar `n`, or in the shape `[2, n]`.
fn sized_by_data(reader: Vec<bytes::Bytes>) -> Vec<u8> {
    let int = |name: &str, int| AttributeProto {
        name: name.into(),
        i: Some(int),
        ..Default::default()
    };
    let mut nodes = vec![
        node("ReduceSum", &["x"], "sum", vec![int("keepdims", 0)]),
        node("Cast", &["sum"], "n", vec![int("to", 7)]),
        node("Constant", &[], "zero", vec![int("value_int", 0)]),
        node("Constant", &[], "one", vec![int("value_int", 1)]),
        constant("front", &[0]),
        constant("two", &[2]),
        node("Unsqueeze", &["n", "front"], "length", vec![]),
        node("Concat", &["two", "length"], "shape", vec![int("axis", 0)]),
        node("Relu", &["open"], "y", vec![]),
    ];
    nodes.extend(reader);
    model(&[9, 1, 1], nodes, vec![])
}

#[test]
fn a_size_with_no_bound_is_the_expected_one_or_else_a_guess() {
    let cases: [(&str, &[&str], &[u64]); 4] = [
        ("Range", &["zero", "n", "one"], &[]),
        ("ConstantOfShape", &["shape"], &[2]),
        ("Expand", &["x", "shape"], &[9, 2]),
        ("Tile", &["front", "length"], &[]),
    ];
    for (op, inputs, front) in cases {
        let file = sized_by_data(vec![node(op, inputs, "open", vec![])]);
        let guessed = inspect_bytes(&file, &[]).unwrap();
        assert_eq!(shape(&guessed.outputs[0]), [front, &[9]].concat(), "{op}");
        let [subject] = subjects(&guessed)[..] else {
            panic!("{:?}", guessed.guesses)
        };
        let told = inspect_bytes(&file, &[("expect", &format!("{subject}=5000"))]).unwrap();
        assert_eq!(shape(&told.outputs[0]), [front, &[5000]].concat(), "{op}");
    }
}

#[test]
fn sizes_from_one_number_are_one_guess_and_a_warning() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let nodes = vec![
        node("Range", &["zero", "n", "one"], "places", vec![]),
        node("ConstantOfShape", &["shape"], "zeros", vec![]),
        node("Add", &["zeros", "places"], "open", vec![]),
    ];
    std::fs::write(&file, sized_by_data(nodes)).unwrap();
    let name = inspect(&file, &[]).unwrap().guesses.remove(0).subject;
    let expectation = format!("{name}=300");
    assert_eq!(
        shape(&inspect(&file, &[("expect", &expectation)]).unwrap().outputs[0]),
        [2, 300]
    );

    let scenario = crate::Scenario::new(file.path()).with("cluster", "t4").unwrap();
    let warnings = |scenario| {
        crate::Simulator::new()
            .evaluate(&scenario)
            .unwrap()
            .into_verdict()
            .into_report()
            .warnings
    };
    assert!(matches!(&warnings(scenario.clone())[..], [warning] if warning.contains(&format!("--expect {name}=N"))));
    assert!(warnings(scenario.with("expect", &expectation).unwrap()).is_empty());
}
