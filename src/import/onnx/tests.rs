//! Whole files. `python/tools/onnx_node_tests.py` holds each op to ONNX's own tests.

use prost::Message;

use crate::import::tests::{inspect, inspect_bytes, shape, subjects};
use crate::protobuf::onnx::tensor_shape_proto::Dimension;
use crate::protobuf::onnx::*;

fn node(op: &str, inputs: &[&str], output: &str, attribute: Vec<AttributeProto>) -> bytes::Bytes {
    let (input, output) = (inputs.iter().map(|&name| name.into()).collect(), vec![output.into()]);
    NodeProto { op_type: op.into(), input, output, attribute, ..Default::default() }.encode_to_vec().into()
}

fn ints(name: &str, ints: &[i64]) -> AttributeProto {
    AttributeProto { name: name.into(), ints: ints.into(), ..Default::default() }
}

fn constant(name: &str, numbers: &[i64]) -> bytes::Bytes {
    node("Constant", &[], name, vec![ints("value_ints", numbers)])
}

fn floats(name: &str, dims: &[i64]) -> ValueInfoProto {
    let dim = dims.iter().map(|&size| Dimension { dim_value: Some(size), ..Default::default() }).collect();
    let tensor = type_proto::Tensor { elem_type: 1, shape: Some(TensorShapeProto { dim }) };
    ValueInfoProto { name: name.into(), r#type: Some(TypeProto { value: Some(type_proto::Value::TensorType(tensor)) }) }
}

/// A model from `x` to `y`, which is declared as 7 x 7.
fn model(x: &[i64], node: Vec<bytes::Bytes>, functions: Vec<FunctionProto>) -> Vec<u8> {
    let graph =
        GraphProto { node, input: vec![floats("x", x)], output: vec![floats("y", &[7, 7])], ..Default::default() };
    let opset_import = vec![OperatorSet { domain: String::new(), version: 20 }];
    // Field 1 is the version of the format.
    [vec![8, 10], ModelProto { graph: Some(graph), opset_import, functions }.encode_to_vec()].concat()
}

#[test]
fn resnet50_has_its_published_work_with_its_weights_absent() {
    // torchvision gives 4.089 G multiply-adds for an image.
    let model = inspect("resnet50.onnx", &[("batch", "3")]).unwrap();
    assert_eq!(((model.matmul_flops / 6e6).round(), shape(&model.outputs[0])), (4089.0, vec![3, 1000]));
    assert!(subjects(&model).is_empty());
}

#[test]
fn a_declared_shape_serves_only_for_an_unknown_op() {
    for (op, expected, guesses) in [("Relu", [2, 3], &[][..]), ("Novel", [7, 7], &["Novel"])] {
        let model = inspect_bytes(&model(&[2, 3], vec![node(op, &["x"], "y", vec![])], vec![]), &[]).unwrap();
        assert_eq!((&shape(&model.outputs[0])[..], &subjects(&model)[..]), (&expected[..], guesses));
    }
}

#[test]
fn nodes_may_come_in_any_order_but_not_in_a_cycle() {
    let nodes = |first| vec![node("Relu", &["a"], "y", vec![]), node("Transpose", &[first], "a", vec![])];
    assert_eq!(shape(&inspect_bytes(&model(&[2, 3], nodes("x"), vec![]), &[]).unwrap().outputs[0]), [3, 2]);
    assert!(inspect_bytes(&model(&[2, 3], nodes("y"), vec![]), &[]).unwrap_err().cause().contains("its own result"));
}

#[test]
fn a_function_takes_attributes_from_its_call_and_may_not_call_itself() {
    let calling = |op| {
        let borrowed = AttributeProto { name: "perm".into(), ref_attr_name: "order".into(), ..Default::default() };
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
    assert_eq!((shape(&model.outputs[0]), model.outputs[0].tensor.dynamic, model.guesses.len()), (vec![2, 6], true, 1));
}

#[test]
fn a_backward_slice_clamps_its_start_to_the_first_element() {
    let edges = [("starts", -9), ("ends", -9), ("axes", 0), ("steps", -1)].map(|(name, int)| constant(name, &[int]));
    let nodes = [&edges[..], &[node("Slice", &["x", "starts", "ends", "axes", "steps"], "y", vec![])]].concat();
    assert_eq!(shape(&inspect_bytes(&model(&[5], nodes, vec![]), &[]).unwrap().outputs[0]), [1]);
}

#[test]
fn a_declared_size_of_zero_is_a_guess() {
    let file = model(&[0, 3], vec![node("Relu", &["x"], "y", vec![])], vec![]);
    assert_eq!(subjects(&inspect_bytes(&file, &[]).unwrap()), ["x"]);
    assert_eq!(shape(&inspect_bytes(&file, &[("batch", "4")]).unwrap().outputs[0]), [4, 3]);
}
