//! Ops that relabel, rearrange or create elements.

use super::{Lowered, broadcast_shapes, literal};
use crate::error::{Result, bail, ensure};
use crate::graph::{DType, Movement, Op, Shape, Tensor, product, resolve_axis, shape_from};

/// The most outputs that one node may have.
pub const MOST_OUTPUTS: u64 = 1 << 16;

pub fn identity(x: &Tensor) -> Lowered {
    Lowered::new(Op::View, x.clone())
}

/// A copy of the same size.
pub fn copy(x: &Tensor) -> Lowered {
    Lowered::new(Op::Copy(Movement::Plain), x.clone())
}

fn view(x: &Tensor, shape: Shape) -> Lowered {
    let literal = x
        .literal
        .clone()
        .filter(|numbers| numbers.len() as u64 == product(&shape));
    Lowered::new(
        Op::View,
        Tensor {
            literal,
            ..x.with_shape(shape)
        },
    )
}

/// One size may be -1, and takes what is left.
pub fn reshape(x: &Tensor, dims: &[i64]) -> Result<Lowered> {
    let open = dims.iter().position(|&dim| dim == -1);
    let given = dims
        .iter()
        .enumerate()
        .map(|(axis, &dim)| if Some(axis) == open { 1 } else { dim });
    let mut shape = shape_from(&given.collect::<Vec<_>>())?;
    if let Some(axis) = open {
        shape[axis] = x.elements().div_ceil(product(&shape).max(1));
    }
    ensure!(
        product(&shape) == x.elements() || x.dynamic,
        "a tensor of shape {x} cannot be reshaped to {dims:?}"
    );
    Ok(view(x, shape))
}

/// Drops the given axes, or else every axis of size 1.
pub fn squeeze(x: &Tensor, axes: Option<&[i64]>) -> Result<Lowered> {
    let mut dropped: Vec<bool> = x.shape.iter().map(|&dim| axes.is_none() && dim == 1).collect();
    for &axis in axes.unwrap_or_default() {
        ensure!(
            x.dim(axis)? == 1 || x.dynamic,
            "axis {axis} of shape {x} cannot be squeezed"
        );
        dropped[x.axis(axis)?] = true;
    }
    Ok(view(
        x,
        x.shape
            .iter()
            .zip(dropped)
            .filter(|(_, dropped)| !dropped)
            .map(|(&dim, _)| dim)
            .collect(),
    ))
}

/// Adds axes of size 1, at positions in the result.
pub fn unsqueeze(x: &Tensor, axes: &[i64]) -> Result<Lowered> {
    let rank = x.rank() + axes.len();
    let mut added = vec![false; rank];
    for &axis in axes {
        ensure!(
            !std::mem::replace(&mut added[resolve_axis(axis, rank)?], true),
            "axis {axis} is added twice"
        );
    }
    let mut old = x.shape.iter();
    Ok(view(
        x,
        added
            .into_iter()
            .map(|added| if added { 1 } else { old.next().copied().unwrap_or(1) })
            .collect(),
    ))
}

pub fn transpose(x: &Tensor, permutation: &[i64]) -> Result<Lowered> {
    let axes = permutation
        .iter()
        .map(|&axis| x.axis(axis))
        .collect::<Result<Vec<_>>>()?;
    ensure!(
        axes.len() == x.rank() && (0..x.rank()).all(|axis| axes.contains(&axis)),
        "{permutation:?} is not an order of the axes of shape {x}"
    );
    let shape: Shape = axes.iter().map(|&axis| x.shape[axis]).collect();
    let result = literal::rearranged(x, &shape, |index| {
        let mut source = index.clone();
        axes.iter()
            .zip(index)
            .for_each(|(&axis, position)| source[axis] = position);
        source
    });
    let innermost = axes.last().is_some_and(|&axis| axis + 1 != x.rank());
    Ok(Lowered::new(Op::Copy(Movement::Transpose { innermost }), result))
}

pub fn concat(parts: &[&Tensor], axis: i64) -> Result<Lowered> {
    // Exporters pass `[]` as an empty part of any rank.
    let is_void = |part: &Tensor| part.shape[..] == [0];
    let Some(first) = parts.iter().find(|part| !is_void(part)).or(parts.first()) else {
        bail!("there is nothing to join")
    };
    let axis = first.axis(axis)?;
    let mut shape = first.shape.clone();
    shape[axis] = 0;
    for part in parts.iter().filter(|part| !is_void(part)) {
        let agrees =
            |other: usize| other == axis || part.shape[other] == first.shape[other] || part.dynamic || first.dynamic;
        ensure!(
            part.rank() == first.rank() && (0..first.rank()).all(agrees),
            "shapes {first} and {part} cannot be joined along axis {axis}"
        );
        shape[axis] = shape[axis].saturating_add(part.shape[axis]);
    }
    let mut result = first.with_shape(&shape);
    if parts.iter().any(|part| part.literal.is_some()) {
        result = result.holding(|| {
            literal::indices(&shape).map(|mut index| {
                for part in parts.iter().filter(|part| !is_void(part)) {
                    match index[axis].checked_sub(part.shape[axis]) {
                        Some(rest) => index[axis] = rest,
                        None => return literal::element(part, &index),
                    }
                }
                f64::NAN
            })
        });
    }
    Ok(Lowered::new(Op::Copy(Movement::Concat), result))
}

/// Joins along a new axis.
pub fn stack(parts: &[&Tensor], axis: i64) -> Result<Lowered> {
    let raised = parts.iter().map(|part| {
        Ok(Tensor {
            dynamic: part.dynamic,
            ..unsqueeze(part, &[axis])?.into_tensor()
        })
    });
    concat(&raised.collect::<Result<Vec<_>>>()?.iter().collect::<Vec<_>>(), axis)
}

/// Cuts an axis into parts of these sizes. One may be -1, and takes what is left.
pub fn split(x: &Tensor, axis: i64, sizes: &[i64]) -> Result<Lowered> {
    let whole = x.dim(axis)? as i64;
    let given = sizes
        .iter()
        .filter(|&&size| size != -1)
        .fold(0i64, |total, &size| total.saturating_add(size));
    let sizes = shape_from(
        &sizes
            .iter()
            .map(|&size| if size == -1 { whole.saturating_sub(given) } else { size })
            .collect::<Vec<_>>(),
    )?;
    let total = sizes.iter().fold(0u64, |total, &size| total.saturating_add(size));
    ensure!(
        total == whole as u64 || x.dynamic,
        "parts of sizes {sizes:?} do not make up axis {axis} of shape {x}"
    );
    let mut start = 0i64;
    let parts = sizes.iter().map(|&size| {
        let end = start.saturating_add(size as i64);
        let range = AxisRange {
            axis,
            start: Some(std::mem::replace(&mut start, end)),
            end: Some(end),
            step: 1,
        };
        Ok(slice(x, &[range])?.into_tensor())
    });
    Ok(Lowered::many(
        Op::Copy(Movement::Slice),
        parts.collect::<Result<Vec<_>>>()?,
    ))
}

/// Cuts an axis into `parts` of one size, the last of which may be smaller.
pub fn split_evenly(x: &Tensor, axis: i64, parts: u64) -> Result<Lowered> {
    ensure!(
        (1..=MOST_OUTPUTS).contains(&parts),
        "a tensor cannot be split into {parts} parts"
    );
    let whole = x.dim(axis)?;
    let size = whole.div_ceil(parts);
    split(
        x,
        axis,
        &(0..parts)
            .map(|part| whole.saturating_sub(part * size).min(size) as i64)
            .collect::<Vec<_>>(),
    )
}

/// One output for each position along an axis, without that axis.
pub fn unstack(x: &Tensor, axis: i64) -> Result<Lowered> {
    let mut lowered = split_evenly(x, axis, x.dim(axis)?)?;
    for part in &mut lowered.outputs {
        *part = squeeze(part, Some(&[axis]))?.into_tensor();
    }
    Ok(lowered)
}

/// `start:end:step` on one axis, as in Python.
#[derive(Debug, Clone, Copy)]
pub struct AxisRange {
    pub axis: i64,
    pub start: Option<i64>,
    pub end: Option<i64>,
    pub step: i64,
}

pub fn slice(x: &Tensor, ranges: &[AxisRange]) -> Result<Lowered> {
    let mut shape = x.shape.clone();
    let mut walks = vec![(0i128, 1i128); x.rank()];
    for range in ranges {
        let axis = x.axis(range.axis)?;
        let (size, step) = (i128::from(x.shape[axis]), i128::from(range.step));
        ensure!(step != 0, "a slice has a step of 0");
        let (low, high) = if step > 0 { (0, size) } else { (-1, size - 1) };
        let clamp = |at: i64| (i128::from(at) + if at < 0 { size } else { 0 }).clamp(low, high);
        let start = range.start.map_or(if step > 0 { low } else { high }, clamp);
        let end = range.end.map_or(if step > 0 { high } else { low }, clamp);
        shape[axis] = ((end - start + step - step.signum()) / step).max(0) as u64;
        walks[axis] = (start, step);
    }
    let result = literal::rearranged(x, &shape, |index| {
        index
            .iter()
            .zip(&walks)
            .map(|(&position, (start, step))| (start + i128::from(position) * step) as u64)
            .collect()
    });
    Ok(Lowered::new(Op::Copy(Movement::Slice), result))
}

/// Grows each axis by `(before, after)`; negative amounts crop.
pub fn pad(x: &Tensor, amounts: &[(i64, i64)]) -> Result<Lowered> {
    ensure!(
        amounts.len() == x.rank(),
        "{} paddings are given for shape {x}",
        amounts.len()
    );
    let padded =
        |(&dim, &(before, after)): (&u64, &(i64, i64))| (dim as i64).saturating_add(before).saturating_add(after);
    let shape = shape_from(&x.shape.iter().zip(amounts).map(padded).collect::<Vec<_>>())?;
    Ok(Lowered::new(Op::Copy(Movement::Plain), x.with_shape(shape)))
}

pub fn tile(x: &Tensor, repeats: &[i64]) -> Result<Lowered> {
    ensure!(
        repeats.len() == x.rank(),
        "{} repeats are given for shape {x}",
        repeats.len()
    );
    let shape: Shape = x
        .shape
        .iter()
        .zip(shape_from(repeats)?)
        .map(|(&dim, times)| dim.saturating_mul(times))
        .collect();
    Ok(Lowered::new(
        Op::Copy(Movement::Plain),
        literal::rearranged(x, &shape, |index| index),
    ))
}

/// Broadcasts `x` and a shape against each other.
pub fn expand(x: &Tensor, dims: &[i64]) -> Result<Lowered> {
    let shape = broadcast_shapes(&x.shape, &shape_from(dims)?)?;
    Ok(Lowered::new(
        Op::Copy(Movement::Broadcast),
        literal::rearranged(x, &shape, |index| index),
    ))
}

pub fn fill(dtype: DType, shape: &[u64], number: Option<f64>) -> Lowered {
    let tensor = Tensor::new(dtype, shape);
    let tensor = match number {
        Some(number) => tensor.holding(|| std::iter::repeat(number)),
        None => tensor,
    };
    Lowered::new(Op::Copy(Movement::Fill), tensor)
}

pub fn range(dtype: DType, start: f64, limit: f64, step: f64) -> Result<Lowered> {
    let count = ((limit - start) / step).ceil();
    ensure!(
        count.is_finite(),
        "a range from {start} to {limit} in steps of {step} never ends"
    );
    let tensor = Tensor::new(dtype, [count as u64]).holding(|| (0..).map(|index| start + f64::from(index) * step));
    Ok(Lowered::new(Op::Copy(Movement::Fill), tensor))
}

pub fn shape_of(x: &Tensor, dtype: DType) -> Lowered {
    Lowered::new(
        Op::Control,
        Tensor::vector(dtype, x.shape.iter().map(|&dim| dim as i64)),
    )
}

/// A number that follows from shapes, such as a rank or an element count.
pub fn measure(dtype: DType, number: u64) -> Lowered {
    Lowered::new(Op::Control, Tensor::scalar(dtype, number as f64))
}

/// Resamples to a shape, blending `taps` source elements into each result.
pub fn resize(x: &Tensor, shape: &[u64], taps: u8) -> Lowered {
    Lowered::new(Op::Copy(Movement::Resize { taps }), x.with_shape(shape))
}

/// Moves `block x block` squares of an image into its channels, or back out of them.
pub fn space_to_depth(x: &Tensor, block: i64, channels_last: bool, reverse: bool) -> Result<Lowered> {
    let mut shape = x.dims::<4>()?;
    ensure!((1..1 << 16).contains(&block), "{block} is not a block size");
    let (block, channel_axis) = (block as u64, if channels_last { 3 } else { 1 });
    for (axis, dim) in shape.iter_mut().enumerate().skip(1) {
        let factor = if axis == channel_axis { block * block } else { block };
        if (axis == channel_axis) == reverse {
            ensure!(
                dim.is_multiple_of(factor),
                "shape {x} does not divide into blocks of {block}"
            );
            *dim /= factor;
        } else {
            *dim = dim.saturating_mul(factor);
        }
    }
    Ok(Lowered::new(
        Op::Copy(Movement::Transpose {
            innermost: !channels_last,
        }),
        x.with_shape(shape),
    ))
}

/// Moves blocks of the axes after the first into the batch, after padding; or the reverse, and then crops.
pub fn space_to_batch(x: &Tensor, blocks: &[i64], margins: &[i64], reverse: bool) -> Result<Lowered> {
    let (blocks, margins) = (shape_from(blocks)?, shape_from(margins)?);
    ensure!(
        blocks.len() < x.rank() && margins.len() == 2 * blocks.len() && !blocks.contains(&0),
        "blocks {blocks:?} do not suit shape {x}"
    );
    let mut shape = x.shape.clone();
    shape[0] = if reverse {
        shape[0] / product(&blocks)
    } else {
        shape[0].saturating_mul(product(&blocks))
    };
    for ((dim, &block), margin) in shape[1..].iter_mut().zip(&blocks).zip(margins.chunks(2)) {
        let margin = margin[0].saturating_add(margin[1]);
        *dim = if reverse {
            dim.saturating_mul(block).saturating_sub(margin)
        } else {
            dim.saturating_add(margin) / block
        };
    }
    Ok(Lowered::new(Op::Copy(Movement::Plain), x.with_shape(shape)))
}
