//! Element-wise ops and broadcasting.

use super::{Lowered, literal};
use crate::error::{Result, bail, ensure};
use crate::graph::{DType, Func, Op, Shape, Tensor};
use crate::units::show;

/// NumPy's broadcast of two shapes.
pub fn broadcast_shapes(a: &[u64], b: &[u64]) -> Result<Shape> {
    let (long, short) = if a.len() >= b.len() { (a, b) } else { (b, a) };
    let mut shape = Shape::from_slice(long);
    for (dim, &other) in shape.iter_mut().rev().zip(short.iter().rev()) {
        if *dim == 1 {
            *dim = other;
        }
        ensure!(
            other == 1 || other == *dim,
            "shapes {} and {} do not broadcast",
            show::shape(a),
            show::shape(b)
        );
    }
    Ok(shape)
}

/// Checks that a bias, a scale or the like spreads over `x` without growing it.
pub fn check_spreads(operand: &Tensor, x: &Tensor) -> Result<()> {
    let spreads = broadcast_shapes(&operand.shape, &x.shape).is_ok_and(|shape| shape == x.shape);
    ensure!(spreads, "an operand of shape {operand} does not suit shape {x}");
    Ok(())
}

/// Checks that a bias, a scale or the like has one element for each channel.
pub fn check_per_channel(operand: &Tensor, channels: u64) -> Result<()> {
    ensure!(
        operand.elements() == channels,
        "an operand of shape {operand} does not suit {channels} channels"
    );
    Ok(())
}

/// Bounds on two sizes that are equal at run time may differ; the smaller one then holds for both.
fn broadcast_bounds(a: &[u64], b: &[u64]) -> Shape {
    let (long, short) = if a.len() >= b.len() { (a, b) } else { (b, a) };
    let mut shape = Shape::from_slice(long);
    for (dim, &other) in shape.iter_mut().rev().zip(short.iter().rev()) {
        *dim = if *dim == 1 || other == 1 {
            *dim * other
        } else {
            other.min(*dim)
        };
    }
    shape
}

/// An element-wise function of broadcast operands.
pub fn map(func: Func, operands: &[&Tensor]) -> Result<Lowered> {
    let Some(typed) = operands.get(usize::from(func == Func::Select)) else {
        bail!("an input is missing")
    };
    map_to(
        func,
        operands,
        if func.gives_bool() { DType::Bool } else { typed.dtype },
    )
}

/// Like [`map`], with a given result type.
pub fn map_to(func: Func, operands: &[&Tensor], dtype: DType) -> Result<Lowered> {
    let mut shape = Shape::new();
    for operand in operands {
        shape = match broadcast_shapes(&shape, &operand.shape) {
            Err(_) if operands.iter().any(|operand| operand.dynamic) => broadcast_bounds(&shape, &operand.shape),
            result => result?,
        };
    }
    let mut result = Tensor::new(dtype, &shape);
    let any_known = operands.iter().any(|operand| operand.literal.is_some());
    let can_evaluate = operands.iter().all(|operand| operand.literal.is_some()) || (func == Func::Select && any_known);
    if can_evaluate {
        result = result.holding(|| {
            literal::indices(&shape).map_while(|index| {
                let numbers: Vec<f64> = operands
                    .iter()
                    .map(|operand| literal::element(operand, &index))
                    .collect();
                Some(stored_as(dtype, func.evaluate(&numbers)?))
            })
        });
    }
    Ok(Lowered::new(Op::Map(func), result))
}

/// An element-wise function shaped like `x`, whatever its other operands are. Its values are not followed.
pub fn map_like(func: Func, x: &Tensor) -> Lowered {
    Lowered::new(Op::Map(func), x.like())
}

pub fn cast(x: &Tensor, dtype: DType) -> Result<Lowered> {
    map_to(Func::Cast, &[x], dtype)
}

/// Rounds as the type would, since `floor(size * scale)` depends on it.
fn stored_as(dtype: DType, number: f64) -> f64 {
    match dtype {
        _ if number.is_nan() => number,
        DType::Bool => f64::from(number != 0.0),
        DType::Fp32 => f64::from(number as f32),
        _ if dtype.is_integer() && !number.is_finite() => f64::NAN,
        _ if dtype.is_integer() => number.trunc(),
        _ => number,
    }
}
