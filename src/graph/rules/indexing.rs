//! Ops that pick or place elements by index.

use super::{Lowered, literal};
use crate::error::{Result, ensure};
use crate::graph::{DType, Movement, Op, Shape, Tensor, resolve_axis};

/// Takes slices of `table` along `axis`. The first `batch_axes` of both tensors are walked together.
pub fn gather(table: &Tensor, indices: &Tensor, axis: i64, batch_axes: usize) -> Result<Lowered> {
    let axis = table.axis(axis)?;
    ensure!(
        batch_axes <= axis.min(indices.rank()),
        "{batch_axes} batch axes do not suit shapes {table} and {indices}"
    );
    let shape = [
        &table.shape[..axis],
        &indices.shape[batch_axes..],
        &table.shape[axis + 1..],
    ]
    .concat();
    let size = table.shape[axis] as i64;
    let result = match indices.numbers() {
        Some(_) if batch_axes == 0 && size > 0 => literal::rearranged(table, &shape, |index| {
            let (front, rest) = index.split_at(axis);
            let (middle, back) = rest.split_at(indices.rank());
            let picked = (literal::element(indices, middle) as i64).rem_euclid(size) as u64;
            front.iter().chain([&picked]).chain(back).copied().collect()
        }),
        _ => table.with_shape(&shape),
    };
    Ok(Lowered::new(Op::Gather, result))
}

/// The last axis of `indices` holds coordinates into `table`.
pub fn gather_nd(table: &Tensor, indices: &Tensor, batch_axes: usize) -> Result<Lowered> {
    let indexed = (indices.dim(-1)? as usize).saturating_add(batch_axes);
    ensure!(
        indexed <= table.rank(),
        "indices of shape {indices} have too many coordinates for shape {table}"
    );
    Ok(Lowered::new(
        Op::Gather,
        table.with_shape([&indices.shape[..indices.rank() - 1], &table.shape[indexed..]].concat()),
    ))
}

/// One element for each index.
pub fn gather_elements(table: &Tensor, indices: &Tensor) -> Lowered {
    Lowered::new(Op::Gather, table.with_shape(&indices.shape))
}

pub fn scatter(target: &Tensor) -> Lowered {
    Lowered::new(Op::Scatter, target.like())
}

pub fn one_hot(indices: &Tensor, depth: u64, axis: i64, dtype: DType) -> Result<Lowered> {
    let mut shape = indices.shape.clone();
    shape.insert(resolve_axis(axis, indices.rank() + 1)?, depth);
    Ok(Lowered::new(Op::Copy(Movement::Plain), Tensor::new(dtype, shape)))
}

/// The `k` extremes along an axis, and their indices.
pub fn top_k(x: &Tensor, axis: i64, k: u64, index_type: DType) -> Result<Lowered> {
    let mut shape: Shape = x.shape.clone();
    ensure!(
        k <= x.dim(axis)? || x.dynamic,
        "axis {axis} of shape {x} has no {k} largest elements"
    );
    shape[x.axis(axis)?] = k.min(x.dim(axis)?);
    Ok(Lowered::many(
        Op::Sort,
        [x.with_shape(&shape), Tensor::new(index_type, &shape)],
    ))
}

/// The number of non-zero elements, when the tensor is known.
pub fn count_non_zero(x: &Tensor) -> Option<u64> {
    Some(x.numbers()?.iter().filter(|&&number| number != 0.0).count() as u64)
}
