//! Expected shapes and values are NumPy's and PyTorch's.

use super::*;
use crate::graph::{Func, Product, Reduction};

fn floats(shape: &[u64]) -> Tensor {
    Tensor::new(DType::Fp32, shape)
}

fn ints(numbers: &[i64]) -> Tensor {
    Tensor::vector(DType::Int64, numbers.iter().copied())
}

fn shape(lowered: crate::error::Result<Lowered>) -> Vec<u64> {
    lowered.unwrap().into_tensor().shape.to_vec()
}

#[test]
fn a_shape_computation_resolves() {
    let x = floats(&[2, 3, 4]);
    let sizes = shape_of(&x, DType::Int64).into_tensor();
    let batch = gather(&sizes, &Tensor::scalar(DType::Int64, -3.0), 0, 0)
        .unwrap()
        .into_tensor();
    let doubled = map(Func::Mul, &[&batch, &ints(&[2])]).unwrap().into_tensor();
    let target = concat(&[&doubled, &ints(&[-1])], 0).unwrap().into_tensor();
    assert_eq!(shape(reshape(&x, &target.ints().unwrap())), [4, 6]);
    assert_eq!(
        reduce(Reduction::Product, &sizes, None, false)
            .unwrap()
            .into_tensor()
            .number(),
        Some(24.0)
    );
}

#[test]
fn unknown_elements_spoil_only_themselves() {
    let joined = concat(&[&ints(&[7]), &Tensor::new(DType::Int64, [1])], 0)
        .unwrap()
        .into_tensor();
    assert_eq!(joined.ints(), None);
    assert_eq!(unstack(&joined, 0).unwrap().into_tensor().number(), Some(7.0));
}

#[test]
fn slices_follow_python() {
    let take = |start, end, step| {
        slice(
            &ints(&[0, 1, 2, 3, 4]),
            &[AxisRange {
                axis: 0,
                start,
                end,
                step,
            }],
        )
        .unwrap()
        .into_tensor()
        .ints()
        .unwrap()
    };
    assert_eq!(take(Some(1), Some(i64::MAX), 2), [1, 3]);
    assert_eq!(take(None, None, -2), [4, 2, 0]);
    assert_eq!(take(Some(-1), Some(i64::MIN), -1), [4, 3, 2, 1, 0]);
    assert!(take(Some(3), Some(1), 1).is_empty());
}

#[test]
fn products_broadcast_and_count() {
    let lowered = matmul(&floats(&[8, 1, 5, 7]), &floats(&[3, 9, 7]), false, true).unwrap();
    assert_eq!(
        lowered.op,
        Op::contract(Product {
            batch: 24,
            m: 5,
            n: 9,
            k: 7
        })
    );
    assert_eq!(shape(Ok(lowered)), [8, 3, 5, 9]);
    assert_eq!(shape(matmul(&floats(&[7]), &floats(&[2, 7, 3]), false, false)), [2, 3]);
    assert!(matmul(&floats(&[4, 5]), &floats(&[4, 5]), false, false).is_err());

    let lowered = einsum(
        "...qd,...kd->...qk",
        &[&floats(&[2, 4, 10, 8]), &floats(&[2, 4, 12, 8])],
    )
    .unwrap();
    assert_eq!(
        lowered.op,
        Op::contract(Product {
            batch: 8,
            m: 10,
            n: 12,
            k: 8
        })
    );
    assert_eq!(shape(einsum("ji,jk", &[&floats(&[3, 2]), &floats(&[3, 5])])), [2, 5]);
}

#[test]
fn windows_in_both_layouts() {
    let stem = Window {
        size: vec![7, 7],
        strides: vec![2, 2],
        padding: Padding::Explicit(vec![(3, 3); 2]),
        ..Window::default()
    };
    assert_eq!(shape(conv(&floats(&[1, 3, 224, 224]), &stem, 3, 64)), [1, 64, 112, 112]);
    assert_eq!(stem.transposed_sizes(&[112, 112], &[1, 1]).unwrap()[..], [224, 224]);
    let dilated = Window {
        size: vec![3, 3],
        dilations: vec![8, 8],
        channels_last: true,
        ..Window::default()
    };
    assert_eq!(shape(conv(&floats(&[1, 32, 32, 8]), &dilated, 8, 4)), [1, 16, 16, 4]);
    let ceiling = Window {
        size: vec![3],
        strides: vec![2],
        round_up: true,
        ..Window::default()
    };
    assert_eq!(shape(pool(&floats(&[1, 1, 6]), &ceiling, true)), [1, 1, 3]);
}

#[test]
fn a_window_must_fit_at_least_once() {
    let window = Window {
        size: vec![3],
        strides: vec![2],
        ..Window::default()
    };
    assert_eq!(shape(conv(&floats(&[1, 4, 3]), &window, 4, 4)), [1, 4, 1]);
    assert!(conv(&floats(&[1, 4, 2]), &window, 4, 4).is_err() && pool(&floats(&[1, 4, 2]), &window, true).is_err());
    assert_eq!(
        shape(pool(
            &floats(&[1, 4, 2]),
            &Window {
                round_up: true,
                ..window
            },
            true
        )),
        [1, 4, 1]
    );
}
