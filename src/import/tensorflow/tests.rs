//! Single ops and small loops in text graphs. The expected shapes are TensorFlow's.

use crate::error::Result;
use crate::import::tests::{inspect_bytes, shape};

fn node(name: &str, op: &str, inputs: &[&str], attributes: &[(&str, &str)]) -> String {
    let attributes: String = attributes
        .iter()
        .map(|(key, value)| format!("attr {{ key: '{key}' value {{ {value} }} }} "))
        .collect();
    format!("node {{ name: '{name}' op: '{op}' input: {inputs:?} {attributes}}}\n")
}

fn dims(sizes: &[usize]) -> String {
    sizes.iter().map(|size| format!("dim {{ size: {size} }} ")).collect()
}

fn floats(name: &str, sizes: &[usize]) -> String {
    node(
        name,
        "Placeholder",
        &[],
        &[
            ("dtype", "type: DT_FLOAT"),
            ("shape", &format!("shape {{ {} }}", dims(sizes))),
        ],
    )
}

/// One number is a scalar.
fn ints(name: &str, numbers: &[i64]) -> String {
    let dims = if numbers.len() == 1 {
        String::new()
    } else {
        dims(&[numbers.len()])
    };
    let value = format!("tensor {{ dtype: DT_INT32 tensor_shape {{ {dims} }} int_val: {numbers:?} }}");
    node(name, "Const", &[], &[("value", &value)])
}

fn shape_of_y(nodes: &[String]) -> Result<Vec<u64>> {
    Ok(shape(
        &inspect_bytes(nodes.concat().as_bytes(), &[("fetch", "y")])?.outputs[0],
    ))
}

#[test]
fn a_list_grows_to_the_index_that_is_written_if_it_may() {
    let given = [
        floats("x", &[8]),
        ints("two", &[2]),
        ints("nine", &[9]),
        ints("unknown", &[-1]),
    ]
    .concat();
    for (may_grow, length) in [("b: true", 10), ("b: false", 2)] {
        let list = node("list", "TensorListReserve", &["unknown", "two"], &[]);
        let set = node(
            "y",
            "TensorListSetItem",
            &["list", "nine", "x"],
            &[("resize_if_index_out_of_bounds", may_grow)],
        );
        assert_eq!(shape_of_y(&[given.clone(), list, set]).unwrap(), [length, 8]);
        let array = node("array", "TensorArrayV3", &["two"], &[("dynamic_size", may_grow)]);
        let write = node("y", "TensorArrayWriteV3", &["array", "nine", "x", "array:1"], &[]);
        assert_eq!(shape_of_y(&[given.clone(), array, write]).unwrap(), [length, 8]);
    }
}

#[test]
fn a_convolution_may_spell_its_layout_out() {
    let attributes = [
        ("strides", "list { i: [1, 1, 2, 2] }"),
        ("padding", "s: 'SAME'"),
        ("data_format", "s: 'CHANNELS_FIRST'"),
    ];
    let nodes = [
        floats("x", &[1, 16, 64, 64]),
        floats("w", &[3, 3, 16, 32]),
        node("y", "Conv", &["x", "w"], &attributes),
    ];
    assert_eq!(shape_of_y(&nodes).unwrap(), [1, 32, 32, 32]);
}

#[test]
fn a_pool_may_slide_over_the_channels() {
    let across = "list { i: [1, 1, 1, 4] }";
    let pool = node(
        "y",
        "MaxPool",
        &["x"],
        &[("ksize", across), ("strides", across), ("padding", "s: 'VALID'")],
    );
    assert_eq!(shape_of_y(&[floats("x", &[1, 8, 8, 16]), pool]).unwrap(), [1, 8, 8, 4]);
}

#[test]
fn suppression_may_pad_for_each_class() {
    let given = [
        floats("boxes", &[1, 50, 1, 4]),
        floats("scores", &[1, 50, 3]),
        ints("each", &[5]),
        ints("all", &[100]),
    ];
    for (flag, kept) in [("b: true", 3 * 5), ("b: false", 100)] {
        let y = node(
            "y",
            "CombinedNonMaxSuppression",
            &["boxes", "scores", "each", "all"],
            &[("pad_per_class", flag)],
        );
        assert_eq!(shape_of_y(&[given.concat(), y]).unwrap(), [1, kept, 4]);
    }
}

#[test]
fn a_slice_past_the_end_is_refused() {
    let slice = |rows| {
        let y = node("y", "Slice", &["x", "start", "size"], &[]);
        shape_of_y(&[
            floats("x", &[4, 8]),
            ints("start", &[1, 0]),
            ints("size", &[rows, -1]),
            y,
        ])
    };
    assert_eq!(slice(3).unwrap(), [3, 8]);
    assert!(slice(4).unwrap_err().cause().contains("outside axis 0"));
}

/// A TensorFlow 1 loop of as many trips as the node `trips` says. `body` takes `NAME/x` to `NAME/y`, and the result is
/// `NAME/exit`. As in a gradient's loop, an `Identity` leads to the `Exit`.
fn frame(name: &str, trips: &str, first: &str, invariants: &[&str], body: &str) -> String {
    let own = |part: &str, op: &str, inputs: &[&str]| {
        let inputs: Vec<_> = inputs.iter().map(|input| format!("{name}/{input}")).collect();
        node(
            &format!("{name}/{part}"),
            op,
            &inputs.iter().map(String::as_str).collect::<Vec<_>>(),
            &[],
        )
    };
    let enter = |part: &str, outer: &str| {
        node(
            &format!("{name}/{part}"),
            "Enter",
            &[outer],
            &[("frame_name", &format!("s: '{name}'"))],
        )
    };
    let nodes = [
        ints(&format!("{name}/0"), &[0]) + &ints(&format!("{name}/1"), &[1]),
        enter("zero", &format!("{name}/0")) + &enter("one", &format!("{name}/1")),
        enter("trips", trips) + &enter("first", first),
        invariants
            .iter()
            .map(|outer| enter(outer.rsplit('/').next().unwrap(), outer))
            .collect(),
        own("i", "Merge", &["zero", "next_i"]) + &own("state", "Merge", &["first", "next_state"]),
        own("less", "Less", &["i", "trips"]) + &own("runs", "LoopCond", &["less"]),
        own("pass_i", "Switch", &["i", "runs"]) + &own("pass", "Switch", &["state", "runs"]),
        own("add", "AddV2", &["pass_i:1", "one"]) + &own("x", "Identity", &["pass:1"]),
        own("next_i", "NextIteration", &["add"]) + &own("next_state", "NextIteration", &["y"]),
        own("last", "Identity", &["pass"]) + &own("exit", "Exit", &["last"]),
    ];
    nodes.concat() + body
}

#[test]
fn frames_may_nest() {
    let product = node("inner/y", "MatMul", &["inner/x", "inner/w"], &[]);
    let inner = frame("inner", "outer/three", "outer/x", &["outer/w"], &product);
    // Inside a frame, a constant follows the loop's counter.
    let inner = inner.replace("op: 'Const' input: []", "op: 'Const' input: ['^outer/x']");
    let outer = frame(
        "outer",
        "five",
        "x",
        &["w", "three"],
        &node("outer/y", "Relu", &["inner/exit"], &[]),
    );
    let graph = [
        floats("x", &[4, 8]),
        floats("w", &[8, 8]),
        ints("three", &[3]),
        ints("five", &[5]),
        outer,
        inner,
    ];
    let model = inspect_bytes(graph.concat().as_bytes(), &[("fetch", "outer/exit")]).unwrap();
    assert_eq!(model.matmul_flops, f64::from(5 * 3 * 2 * 4 * 8 * 8));
}

#[test]
fn a_stack_holds_what_each_trip_pushes() {
    let push = node("fill/push", "StackPushV2", &["fill/stack", "fill/x"], &[]);
    let fill = frame(
        "fill",
        "five",
        "x",
        &["stack"],
        &(push + &node("fill/y", "Relu", &["fill/x", "^fill/push"], &[])),
    );
    let pop = node("drain/pop", "StackPopV2", &["drain/stack"], &[]);
    let drain = frame(
        "drain",
        "five",
        "w",
        &["stack"],
        &(pop + &node("drain/y", "MatMul", &["drain/x", "drain/pop"], &[])),
    );
    let stack = node("stack", "StackV2", &["five"], &[]) + &node("y", "Identity", &["stack"], &[]);
    let graph = [
        floats("x", &[8, 8]),
        floats("w", &[2, 8]),
        ints("five", &[5]),
        stack,
        fill,
        drain,
    ];
    assert_eq!(shape_of_y(&graph).unwrap(), [5, 8, 8]);
    let model = inspect_bytes(graph.concat().as_bytes(), &[("fetch", "drain/exit")]).unwrap();
    assert_eq!(
        (model.matmul_flops, model.guesses.len()),
        (f64::from(5 * 2 * 2 * 8 * 8), 0)
    );
}

#[test]
fn a_shape_that_every_push_agrees_on_can_be_popped() {
    for (second, is_known) in [([3, 4], true), ([5, 4], false)] {
        let graph = [
            ints("two", &[2]) + &ints("first", &[3, 4]) + &ints("second", &second) + &floats("x", &[]),
            node("empty", "EmptyTensorList", &["two", "two"], &[]),
            node("once", "TensorListPushBack", &["empty", "first"], &[]),
            node("twice", "TensorListPushBack", &["once", "second"], &[]),
            node("pop", "TensorListPopBack", &["twice", "two"], &[]),
            node("y", "Fill", &["pop:1", "x"], &[]),
        ];
        let model = inspect_bytes(graph.concat().as_bytes(), &[("fetch", "y")]).unwrap();
        assert_eq!(
            (shape(&model.outputs[0]) == [3, 4], model.guesses.is_empty()),
            (is_known, is_known)
        );
    }
}

#[test]
fn an_optional_gives_its_value_back() {
    let get = node("y", "OptionalGetValue", &["optional"], &[]);
    let full = [
        floats("x", &[4, 8]),
        node("optional", "OptionalFromValue", &["x"], &[]),
        get.clone(),
    ];
    assert_eq!(shape_of_y(&full).unwrap(), [4, 8]);
    assert!(
        shape_of_y(&[node("optional", "OptionalNone", &[], &[]), get])
            .unwrap_err()
            .cause()
            .contains("empty")
    );
}

#[test]
fn the_gradient_of_an_array_may_start_from_a_plain_zero() {
    let element = format!("shape {{ {} }}", dims(&[8]));
    let given = [
        ints("five", &[5]) + &ints("rows", &[0, 1, 2]) + &floats("zero", &[]),
        node("array", "TensorArrayV3", &["five"], &[("element_shape", &element)]),
        node("zeros", "ZerosLike", &["array:1"], &[]) + &node("sum", "AddV2", &["zero", "zeros"], &[]),
    ];
    for flow in ["zero", "sum"] {
        let y = node("y", "TensorArrayGatherV3", &["array", "rows", flow], &[]);
        assert_eq!(shape_of_y(&[given.concat(), y]).unwrap(), [3, 8]);
    }
}
