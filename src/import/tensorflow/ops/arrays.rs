//! Shapes, layouts, slices and indexing.

use super::Rule::With;
use super::{Call, Row};
use crate::error::{Result, bail, ensure};
use crate::graph::rules::{self, AxisRange};
use crate::graph::{Attributes, DType, Lowered, Movement, Op, Tensor};

pub const ROWS: &[Row] = &[
    (
        "Shape VariableShape",
        With(|call| Ok(rules::shape_of(call.input(0)?, call.dtype_or("out_type", DType::Int32)))),
    ),
    (
        "ShapeN",
        With(|call| {
            let dtype = call.dtype_or("out_type", DType::Int32);
            Ok(Lowered::many(
                Op::Control,
                call.all().iter().map(|x| rules::shape_of(x, dtype).into_tensor()),
            ))
        }),
    ),
    (
        "Size",
        With(|call| {
            Ok(rules::measure(
                call.dtype_or("out_type", DType::Int32),
                call.input(0)?.elements(),
            ))
        }),
    ),
    (
        "Rank",
        With(|call| Ok(rules::measure(DType::Int32, call.input(0)?.rank() as u64))),
    ),
    ("Reshape", With(|call| rules::reshape(call.input(0)?, &call.ints(1)?))),
    (
        "Squeeze",
        With(|call| {
            rules::squeeze(
                call.input(0)?,
                call.attributes().ints("squeeze_dims").filter(|axes| !axes.is_empty()),
            )
        }),
    ),
    (
        "ExpandDims",
        With(|call| rules::unsqueeze(call.input(0)?, &call.ints(1)?)),
    ),
    ("Bitcast", With(bitcast)),
    (
        "Transpose ConjugateTranspose",
        With(|call| rules::transpose(call.input(0)?, &call.ints(1)?)),
    ),
    (
        "ConcatV2",
        With(|call| {
            let last = call.inputs.len().saturating_sub(1);
            rules::concat(&call.all()[..last], call.int(last)?)
        }),
    ),
    (
        "Concat",
        With(|call| call.int(0).and_then(|axis| rules::concat(&call.all()[1..], axis))),
    ),
    ("Pack", With(|call| rules::stack(&call.all(), call.int_or("axis", 0)))),
    (
        "Unpack",
        With(|call| rules::unstack(call.input(0)?, call.int_or("axis", 0))),
    ),
    (
        "Split",
        With(|call| {
            rules::split_evenly(
                call.input(1)?,
                call.int(0)?,
                call.attributes().need("num_split", Attributes::int)? as u64,
            )
        }),
    ),
    (
        "SplitV",
        With(|call| rules::split(call.input(0)?, call.int(2)?, &call.ints(1)?)),
    ),
    ("Slice", With(slice)),
    ("StridedSlice", With(strided_slice)),
    (
        "StridedSliceGrad",
        With(|call| Ok(rules::copy(&call.input(4)?.with_shape(call.shape(0)?)))),
    ),
    (
        "Pad PadV2 MirrorPad",
        With(|call| rules::pad(call.input(0)?, &pairs(&call.ints(1)?, 1))),
    ),
    (
        "MirrorPadGrad",
        With(|call| rules::pad(call.input(0)?, &pairs(&call.ints(1)?, -1))),
    ),
    ("Tile", With(|call| rules::tile(call.input(0)?, &call.ints(1)?))),
    (
        "BroadcastTo",
        With(|call| rules::expand(call.input(0)?, &call.ints(1)?)),
    ),
    (
        "Fill",
        With(|call| {
            Ok(rules::fill(
                call.input(1)?.dtype,
                &call.shape(0)?,
                call.input(1)?.number(),
            ))
        }),
    ),
    (
        "Empty",
        With(|call| Ok(rules::fill(call.dtype_or("dtype", DType::Fp32), &call.shape(0)?, None))),
    ),
    ("ZerosLike", With(zeros_like)),
    (
        "OnesLike",
        With(|call| call.input(0).map(|x| rules::fill(x.dtype, &x.shape, Some(1.0)))),
    ),
    ("Range", With(range)),
    (
        "LinSpace",
        With(|call| Ok(rules::fill(call.input(0)?.dtype, &[call.size(2)?], None))),
    ),
    (
        "OneHot",
        With(|call| {
            rules::one_hot(
                call.input(0)?,
                call.size(1)?,
                call.int_or("axis", -1),
                call.input(2)?.dtype,
            )
        }),
    ),
    ("ReverseV2", With(reverse)),
    (
        "Reverse ReverseSequence Roll RandomShuffle DataFormatVecPermute DataFormatDimMap",
        With(|call| Ok(rules::copy(&call.input(0)?.like()))),
    ),
    ("Snapshot DeepCopy", With(|call| Ok(rules::copy(call.input(0)?)))),
    (
        "SpaceToDepth DepthToSpace",
        With(|call| {
            let block = call.attributes().need("block_size", Attributes::int)?;
            rules::space_to_depth(
                call.input(0)?,
                block,
                call.is_channels_last(),
                call.op() == "DepthToSpace",
            )
        }),
    ),
    (
        "SpaceToBatchND BatchToSpaceND",
        With(|call| {
            rules::space_to_batch(
                call.input(0)?,
                &call.ints(1)?,
                &call.ints(2)?,
                call.op() == "BatchToSpaceND",
            )
        }),
    ),
    (
        "Gather ResourceGather",
        With(|call| {
            let batch_axes = call.int_or("batch_dims", 0);
            rules::gather(call.input(0)?, call.input(1)?, batch_axes, batch_axes as usize)
        }),
    ),
    (
        "GatherV2",
        With(|call| {
            let (indices, batch_axes) = (call.input(1)?, call.int_or("batch_dims", 0));
            let batch_axes = if batch_axes < 0 {
                indices.axis(batch_axes)?
            } else {
                batch_axes as usize
            };
            rules::gather(call.input(0)?, indices, call.int(2)?, batch_axes)
        }),
    ),
    (
        "GatherNd ResourceGatherNd",
        With(|call| rules::gather_nd(call.input(0)?, call.input(1)?, 0)),
    ),
    (
        "ScatterNd",
        With(|call| Ok(rules::scatter(&call.input(1)?.with_shape(call.shape(2)?)))),
    ),
    (
        "SparseToDense",
        With(|call| Ok(rules::scatter(&call.input(2)?.with_shape(call.shape(1)?)))),
    ),
    (
        "TensorScatterUpdate TensorScatterAdd TensorScatterSub TensorScatterMin TensorScatterMax \
         TensorStridedSliceUpdate InplaceUpdate InplaceAdd InplaceSub",
        With(|call| Ok(rules::scatter(call.input(0)?))),
    ),
    (
        "UnsortedSegmentSum UnsortedSegmentMax UnsortedSegmentMin UnsortedSegmentProd",
        With(|call| segments(call, call.size(2)?, call.input(1)?.rank())),
    ),
    (
        "SegmentSum SegmentMean SegmentMax SegmentMin SegmentProd SparseSegmentSum SparseSegmentMean \
         SparseSegmentSqrtN",
        With(sorted_segments),
    ),
    ("TopKV2", With(top_k)),
    (
        "InTopK InTopKV2",
        With(|call| Ok(Lowered::new(Op::Sort, call.input(1)?.with_dtype(DType::Bool)))),
    ),
    ("Where", With(non_zero)),
    ("Unique UniqueWithCounts", With(unique)),
    (
        "InvertPermutation",
        With(|call| {
            let (x, order) = (call.input(0)?, call.input(0)?.ints().unwrap_or_default());
            let place = |target: i64| {
                order
                    .iter()
                    .position(|&entry| entry == target)
                    .map_or(f64::NAN, |at| at as f64)
            };
            Ok(rules::copy(&x.like().holding(|| (0..).map(place))))
        }),
    ),
    ("ConcatOffset", With(concat_offset)),
    (
        "BroadcastArgs",
        With(|call| {
            let shape = rules::broadcast_shapes(&call.shape(0)?, &call.shape(1)?)?;
            Ok(rules::shape_of(&call.input(0)?.with_shape(shape), call.input(0)?.dtype))
        }),
    ),
    ("BroadcastGradientArgs", With(broadcast_gradient_axes)),
    ("DynamicStitch ParallelDynamicStitch", With(stitch)),
    (
        "ListDiff",
        With(|call| {
            let (all, removed) = (call.ints(0)?, call.ints(1)?);
            let kept = || {
                (0..)
                    .zip(all.iter().copied())
                    .filter(|(_, entry)| !removed.contains(entry))
            };
            let entries = Tensor::vector(call.input(0)?.dtype, kept().map(|(_, entry)| entry));
            Ok(Lowered::many(
                Op::Sort,
                [entries, Tensor::vector(DType::Int32, kept().map(|(at, _)| at))],
            ))
        }),
    ),
];

fn pairs(amounts: &[i64], sign: i64) -> Vec<(i64, i64)> {
    amounts
        .as_chunks()
        .0
        .iter()
        .map(|&[before, after]| (before.saturating_mul(sign), after.saturating_mul(sign)))
        .collect()
}

/// The zeros of a list are a list.
fn range(call: &mut Call<'_>) -> Result<Lowered> {
    let dtype = call.input(0)?.dtype;
    let declared = call
        .attributes()
        .shapes("_output_shapes")
        .and_then(|shapes| shapes.first()?.as_deref());
    let is_declared = matches!(declared, Some(&[length]) if length >= 0);
    if is_declared || call.builder.reads_guess(call.inputs) || call.input(1)?.number().is_some() {
        return rules::range(dtype, call.number(0)?, call.number(1)?, call.number(2)?);
    }
    let is_limit = call.input(0)?.number() == Some(0.0) && call.input(2)?.number() == Some(1.0);
    let fallback = call.builder.longest_input_axis();
    let length = call
        .builder
        .open_size(call.name, is_limit.then(|| call.inputs[1]), fallback)?;
    // Another tensor may have the real length, which is then no fault of the file's.
    let places = Tensor {
        guessed: true,
        ..Tensor::new(dtype, [length])
    };
    Ok(Lowered::new(Op::Copy(Movement::Fill), places).dynamic())
}

fn zeros_like(call: &mut Call<'_>) -> Result<Lowered> {
    let x = call.input(0)?;
    let mut zeros = rules::fill(x.dtype, &x.shape, x.handle.is_none().then_some(0.0));
    zeros.outputs[0].handle = x.handle;
    Ok(zeros)
}

fn bitcast(call: &mut Call<'_>) -> Result<Lowered> {
    let (x, dtype) = (call.input(0)?, call.attributes().need("type", Attributes::dtype)?);
    let mut shape = x.shape.clone();
    if dtype.width() > x.dtype.width() {
        shape.pop();
    } else if dtype.width() < x.dtype.width() {
        shape.push((x.dtype.width() / dtype.width()) as u64);
    }
    Ok(Lowered::new(Op::View, Tensor::new(dtype, shape)))
}

fn reverse(call: &mut Call<'_>) -> Result<Lowered> {
    let backwards = |&axis: &i64| AxisRange {
        axis,
        start: None,
        end: None,
        step: -1,
    };
    let ranges: Vec<_> = call.ints(1)?.iter().map(backwards).collect();
    Ok(rules::slice(call.input(0)?, &ranges)?.by(Op::Copy(Movement::Plain)))
}

fn slice(call: &mut Call<'_>) -> Result<Lowered> {
    let (x, sizes) = (call.input(0)?, call.ints(2)?);
    let starts = call.input(1)?.ints();
    // Unlike a strided slice, it is not clamped. A bound says nothing of the real size.
    if !call.all().iter().any(|input| input.dynamic) {
        for (axis, (&size, &dim)) in sizes.iter().zip(&x.shape).enumerate() {
            let start = starts
                .as_ref()
                .and_then(|starts| starts.get(axis).copied())
                .unwrap_or(0);
            let end = start.saturating_add(size.max(0));
            ensure!(
                start >= 0 && end as u64 <= dim,
                "a slice from {start} to {end} is outside axis {axis} of shape {x}"
            );
        }
    }
    if starts.is_none() && !sizes.contains(&-1) {
        return Ok(Lowered::new(Op::Copy(Movement::Slice), x.with_shape(call.shape(2)?)));
    }
    let range = |(axis, (start, size)): (i64, (i64, i64))| AxisRange {
        axis,
        start: Some(start),
        end: (size >= 0).then(|| start.saturating_add(size)),
        step: 1,
    };
    rules::slice(
        x,
        &(0..)
            .zip(call.ints(1)?.into_iter().zip(sizes))
            .map(range)
            .collect::<Vec<_>>(),
    )
}

fn strided_slice(call: &mut Call<'_>) -> Result<Lowered> {
    let steps = call.ints(3)?;
    let masked = |mask: &str, entry: usize| entry < 63 && call.int_or(mask, 0) >> entry & 1 == 1;
    let bound = |input: usize, entry: usize| -> Result<i64> {
        let number = call
            .input(input)?
            .literal
            .as_ref()
            .and_then(|numbers| numbers.get(entry).copied());
        number
            .filter(|number| !number.is_nan())
            .map(|number| number as i64)
            .ok_or_else(|| call.lacking(input))
    };
    let mut x = call.input(0)?.clone();
    let consumed = (0..steps.len())
        .filter(|&entry| !masked("ellipsis_mask", entry) && !masked("new_axis_mask", entry))
        .count();
    ensure!(
        consumed <= x.rank(),
        "a slice of {consumed} axes does not suit shape {x}"
    );
    let (skipped, mut axis, mut ranges, mut dropped) = (x.rank() - consumed, 0, Vec::new(), Vec::new());
    for (entry, &step) in steps.iter().enumerate() {
        if masked("ellipsis_mask", entry) {
            axis += skipped as i64;
            continue;
        } else if masked("new_axis_mask", entry) {
            x = rules::unsqueeze(&x, &[axis])?.into_tensor();
        } else if masked("shrink_axis_mask", entry) {
            // Which element is taken matters only to the value, not to the shape.
            let known = bound(1, entry).ok();
            x.literal = known.and(x.literal);
            let start = known.unwrap_or(0).rem_euclid(x.dim(axis)?.max(1) as i64);
            ranges.push(AxisRange {
                axis,
                start: Some(start),
                end: Some(start + 1),
                step: 1,
            });
            dropped.push(axis);
        } else {
            let edge = |mask, input| (!masked(mask, entry)).then(|| bound(input, entry)).transpose();
            ranges.push(AxisRange {
                axis,
                start: edge("begin_mask", 1)?,
                end: edge("end_mask", 2)?,
                step,
            });
        }
        axis += 1;
    }
    let sliced = rules::slice(&x, &ranges)?.into_tensor();
    Ok(rules::squeeze(&sliced, Some(&dropped))?.by(Op::Copy(Movement::Slice)))
}

/// `count` rows, each shaped like the data after its first `indexed` axes.
fn segments(call: &Call<'_>, count: u64, indexed: usize) -> Result<Lowered> {
    let data = call.input(0)?;
    Ok(rules::scatter(&data.with_shape(
        [&[count], data.shape.get(indexed..).unwrap_or_default()].concat(),
    )))
}

fn sorted_segments(call: &mut Call<'_>) -> Result<Lowered> {
    let ids = call.input(call.inputs.len().saturating_sub(1))?;
    match ids.ints().and_then(|ids| ids.into_iter().max()) {
        Some(last) => segments(call, last.max(0) as u64 + 1, 1),
        None => {
            let count = call.data_size(ids.elements())?;
            Ok(segments(call, count, 1)?.dynamic())
        }
    }
}

fn top_k(call: &mut Call<'_>) -> Result<Lowered> {
    let index_type = call.dtype_or("index_type", DType::Int32);
    if call.input(1)?.number().is_some() {
        return rules::top_k(call.input(0)?, -1, call.size(1)?, index_type);
    }
    let k = call.data_size(call.input(0)?.last_dim())?;
    Ok(rules::top_k(call.input(0)?, -1, k, index_type)?.dynamic())
}

fn non_zero(call: &mut Call<'_>) -> Result<Lowered> {
    let x = call.input(0)?.clone();
    let found = |count| Lowered::new(Op::Sort, Tensor::new(DType::Int64, [count, x.rank() as u64]));
    Ok(match rules::count_non_zero(&x) {
        Some(count) => found(count),
        None => found(call.data_size(x.elements())?).dynamic(),
    })
}

fn unique(call: &mut Call<'_>) -> Result<Lowered> {
    let (x, index_type) = (call.input(0)?.like(), call.dtype_or("out_idx", DType::Int32));
    let distinct = Tensor {
        dynamic: true,
        ..x.with_shape([call.data_size(x.elements())?])
    };
    let counts = (call.op() == "UniqueWithCounts").then(|| Tensor {
        dtype: index_type,
        ..distinct.clone()
    });
    Ok(Lowered::many(
        Op::Sort,
        [distinct, x.with_dtype(index_type)].into_iter().chain(counts),
    ))
}

fn concat_offset(call: &mut Call<'_>) -> Result<Lowered> {
    let (mut reached, mut offsets) = (0i64, Vec::new());
    for input in 1..call.inputs.len() {
        let shape = call.ints(input)?;
        let axis = crate::graph::resolve_axis(call.int(0)?, shape.len())?;
        offsets.push(Tensor::vector(
            call.input(input)?.dtype,
            (0..shape.len()).map(|at| if at == axis { reached } else { 0 }),
        ));
        reached = reached.saturating_add(shape[axis]);
    }
    Ok(Lowered::many(Op::Control, offsets))
}

/// For each of two shapes, the axes along which it is broadcast.
fn broadcast_gradient_axes(call: &mut Call<'_>) -> Result<Lowered> {
    let (a, b, dtype) = (call.ints(0)?, call.ints(1)?, call.input(0)?.dtype);
    let rank = a.len().max(b.len());
    let axes = |shape: &[i64]| {
        let is_broadcast =
            |axis: &usize| a != b && (axis + shape.len()).checked_sub(rank).is_none_or(|own| shape[own] == 1);
        Tensor::vector(dtype, (0..rank).filter(is_broadcast).map(|axis| axis as i64))
    };
    Ok(Lowered::many(Op::Control, [axes(&a), axes(&b)]))
}

/// Gradients of reductions build their shapes with this.
fn stitch(call: &mut Call<'_>) -> Result<Lowered> {
    let parts = call.inputs.len() / 2;
    let indices = (0..parts).map(|part| call.ints(part)).collect::<Result<Vec<_>>>()?;
    let Some(last) = indices
        .iter()
        .flatten()
        .max()
        .and_then(|&last| u64::try_from(last).ok())
    else {
        bail!("it has no indices")
    };
    let data = call.input(parts)?;
    let row = data.shape.get(call.input(0)?.rank()..).unwrap_or_default();
    let entry = |target: i64| {
        let found = (0..parts)
            .rev()
            .find_map(|part| Some((part, indices[part].iter().rposition(|&index| index == target)?)));
        found
            .and_then(|(part, at)| call.input(parts + part).ok()?.literal.as_ref()?.get(at).copied())
            .unwrap_or(f64::NAN)
    };
    let result = data.with_shape([&[last + 1], row].concat());
    Ok(Lowered::new(
        Op::Scatter,
        if row.is_empty() {
            result.holding(|| (0..).map(entry))
        } else {
            result
        },
    ))
}
