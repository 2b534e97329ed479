//! Single ops in text graphs. The expected shapes are TensorFlow's.

use crate::error::Result;
use crate::import::tests::{inspect_bytes, shape};

fn node(name: &str, op: &str, inputs: &[&str], attributes: &[(&str, &str)]) -> String {
    let attributes: String =
        attributes.iter().map(|(key, value)| format!("attr {{ key: '{key}' value {{ {value} }} }} ")).collect();
    format!("node {{ name: '{name}' op: '{op}' input: {inputs:?} {attributes}}}\n")
}

fn dims(sizes: &[usize]) -> String {
    sizes.iter().map(|size| format!("dim {{ size: {size} }} ")).collect()
}

fn floats(name: &str, sizes: &[usize]) -> String {
    node(name, "Placeholder", &[], &[("dtype", "type: DT_FLOAT"), ("shape", &format!("shape {{ {} }}", dims(sizes)))])
}

/// One number is a scalar.
fn ints(name: &str, numbers: &[i64]) -> String {
    let dims = if numbers.len() == 1 { String::new() } else { dims(&[numbers.len()]) };
    let value = format!("tensor {{ dtype: DT_INT32 tensor_shape {{ {dims} }} int_val: {numbers:?} }}");
    node(name, "Const", &[], &[("value", &value)])
}

fn shape_of_y(nodes: &[String]) -> Result<Vec<u64>> {
    Ok(shape(&inspect_bytes(nodes.concat().as_bytes(), &[("fetch", "y")])?.outputs[0]))
}

#[test]
fn a_list_grows_to_the_index_that_is_written_if_it_may() {
    let given = [floats("x", &[8]), ints("two", &[2]), ints("nine", &[9]), ints("unknown", &[-1])].concat();
    for (may_grow, length) in [("b: true", 10), ("b: false", 2)] {
        let list = node("list", "TensorListReserve", &["unknown", "two"], &[]);
        let set =
            node("y", "TensorListSetItem", &["list", "nine", "x"], &[("resize_if_index_out_of_bounds", may_grow)]);
        assert_eq!(shape_of_y(&[given.clone(), list, set]).unwrap(), [length, 8]);
        let array = node("array", "TensorArrayV3", &["two"], &[("dynamic_size", may_grow)]);
        let write = node("y", "TensorArrayWriteV3", &["array", "nine", "x", "array:1"], &[]);
        assert_eq!(shape_of_y(&[given.clone(), array, write]).unwrap(), [length, 8]);
    }
}

#[test]
fn a_convolution_may_spell_its_layout_out() {
    let attributes =
        [("strides", "list { i: [1, 1, 2, 2] }"), ("padding", "s: 'SAME'"), ("data_format", "s: 'CHANNELS_FIRST'")];
    let nodes =
        [floats("x", &[1, 16, 64, 64]), floats("w", &[3, 3, 16, 32]), node("y", "Conv", &["x", "w"], &attributes)];
    assert_eq!(shape_of_y(&nodes).unwrap(), [1, 32, 32, 32]);
}

#[test]
fn a_pool_may_slide_over_the_channels() {
    let across = "list { i: [1, 1, 1, 4] }";
    let pool = node("y", "MaxPool", &["x"], &[("ksize", across), ("strides", across), ("padding", "s: 'VALID'")]);
    assert_eq!(shape_of_y(&[floats("x", &[1, 8, 8, 16]), pool]).unwrap(), [1, 8, 8, 4]);
}

#[test]
fn suppression_may_pad_for_each_class() {
    let given =
        [floats("boxes", &[1, 50, 1, 4]), floats("scores", &[1, 50, 3]), ints("each", &[5]), ints("all", &[100])];
    for (flag, kept) in [("b: true", 3 * 5), ("b: false", 100)] {
        let y = node("y", "CombinedNonMaxSuppression", &["boxes", "scores", "each", "all"], &[("pad_per_class", flag)]);
        assert_eq!(shape_of_y(&[given.concat(), y]).unwrap(), [1, kept, 4]);
    }
}

#[test]
fn a_slice_past_the_end_is_refused() {
    let slice = |rows| {
        let y = node("y", "Slice", &["x", "start", "size"], &[]);
        shape_of_y(&[floats("x", &[4, 8]), ints("start", &[1, 0]), ints("size", &[rows, -1]), y])
    };
    assert_eq!(slice(3).unwrap(), [3, 8]);
    assert!(slice(4).unwrap_err().cause().contains("outside axis 0"));
}
