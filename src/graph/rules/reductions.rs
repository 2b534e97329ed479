//! Ops that combine elements along axes.

use super::{Lowered, literal};
use crate::error::Result;
use crate::graph::{DType, Norm, NormKind, Op, Reduction, Shape, Tensor, product};

/// Reduces the given axes, or else all of them.
pub fn reduce(kind: Reduction, x: &Tensor, axes: Option<&[i64]>, keep_axes: bool) -> Result<Lowered> {
    let mut reduced = vec![axes.is_none(); x.rank()];
    for &axis in axes.unwrap_or_default() {
        // A scalar may be reduced along its one notional axis.
        if x.rank() > 0 || !matches!(axis, 0 | -1) {
            reduced[x.axis(axis)?] = true;
        }
    }
    let kept: Shape = x
        .shape
        .iter()
        .zip(&reduced)
        .map(|(&dim, &reduced)| if reduced { 1 } else { dim })
        .collect();
    let shape: Shape = kept
        .iter()
        .zip(&reduced)
        .filter(|&(_, &reduced)| keep_axes || !reduced)
        .map(|(&dim, _)| dim)
        .collect();
    let mut result = x.with_shape(shape);
    if let (Some(numbers), false) = (x.numbers(), kind == Reduction::Other) {
        let combine = |target: Shape| {
            let belongs = |index: &Shape| (0..x.rank()).all(|axis| reduced[axis] || index[axis] == target[axis]);
            let members = literal::indices(&x.shape)
                .zip(numbers)
                .filter(|(index, _)| belongs(index))
                .map(|(_, &n)| n);
            match kind {
                Reduction::Product => members.product(),
                Reduction::Max => members.fold(f64::NEG_INFINITY, f64::max),
                Reduction::Min => members.fold(f64::INFINITY, f64::min),
                Reduction::Mean => members.sum::<f64>() * product(&kept) as f64 / x.elements() as f64,
                _ => members.sum(),
            }
        };
        // Each result scans the whole input, so only short results are worked out.
        if product(&kept) <= 16 {
            result = result.holding(|| literal::indices(&kept).map(combine));
        }
    }
    Ok(Lowered::new(Op::Reduce(kind), result))
}

/// The index of the largest or smallest element along an axis.
pub fn arg_reduce(x: &Tensor, axis: i64, keep_axis: bool, index_type: DType) -> Result<Lowered> {
    Ok(reduce(Reduction::Other, x, Some(&[axis]), keep_axis)?.typed(index_type))
}

pub fn scan(x: &Tensor) -> Lowered {
    Lowered::new(Op::Scan, x.like())
}

pub fn softmax(x: &Tensor, axis: i64) -> Result<Lowered> {
    let columns = if x.rank() == 0 { 1 } else { x.dim(axis)? };
    Ok(Lowered::new(Op::Softmax { columns }, x.like()))
}

/// A norm in which runs of `columns` elements share their statistics.
pub fn norm(kind: NormKind, x: &Tensor, columns: u64) -> Lowered {
    Lowered::new(Op::Norm(Norm { kind, columns }), x.like())
}

/// A layer or RMS norm over `first_axis` and all that follow it.
pub fn norm_from(kind: NormKind, x: &Tensor, first_axis: i64) -> Result<Lowered> {
    Ok(norm(kind, x, product(&x.shape[x.axis(first_axis)?..])))
}

pub fn batch_norm(x: &Tensor, channel_axis: i64, training: bool) -> Result<Lowered> {
    let kind = if training {
        NormKind::Batch
    } else {
        NormKind::StoredBatch
    };
    let channels = if x.rank() < 2 { 1 } else { x.dim(channel_axis)? };
    Ok(norm(kind, x, x.elements() / channels.max(1)))
}
