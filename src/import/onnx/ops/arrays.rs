//! Constants, shapes, layouts and slices.

use super::Rule::With;
use super::{Call, Row};
use crate::error::{Result, bail, ensure};
use crate::graph::rules::{self, AxisRange};
use crate::graph::{Attributes, DType, Lowered, Movement, Op, Role, Tensor, product, shape_from};
use crate::import::onnx::stored;

pub const ROWS: &[Row] = &[
    ("Constant", With(constant)),
    ("ConstantOfShape", With(constant_of_shape)),
    (
        "EyeLike",
        With(|call| {
            let x = call.input(0)?;
            Ok(rules::fill(call.dtype_or("dtype", x.dtype)?, &x.shape, None))
        }),
    ),
    ("Range ms.Range", With(range)),
    (
        "HannWindow HammingWindow BlackmanWindow",
        With(|call| table(call, &[call.size(0)?])),
    ),
    (
        "MelWeightMatrix",
        With(|call| table(call, &[call.size(1)? / 2 + 1, call.size(0)?])),
    ),
    ("Shape", With(shape)),
    (
        "Size",
        With(|call| Ok(rules::measure(DType::Int64, call.input(0)?.elements()))),
    ),
    ("Reshape", With(reshape)),
    ("Flatten", With(flatten)),
    (
        "Squeeze",
        With(|call| {
            rules::squeeze(
                call.input(0)?,
                call.list("axes", 1)?.as_deref().filter(|a| !a.is_empty()),
            )
        }),
    ),
    (
        "Unsqueeze ms.ExpandDims",
        With(|call| rules::unsqueeze(call.input(0)?, &call.needed_list("axes", 1)?)),
    ),
    (
        "Transpose",
        With(|call| {
            let x = call.input(0)?;
            let reversed: Vec<i64> = (0..x.rank() as i64).rev().collect();
            rules::transpose(x, call.attributes().ints("perm").unwrap_or(&reversed))
        }),
    ),
    (
        "Concat",
        With(|call| rules::concat(&call.all(), call.attributes().need("axis", Attributes::int)?)),
    ),
    ("Split", With(split)),
    ("Slice DynamicSlice", With(slice)),
    ("Pad ms.Pad", With(pad)),
    ("CenterCropPad", With(center_crop)),
    (
        "Tile",
        With(|call| {
            let repeats = call.open_ints(1)?;
            rules::tile(call.input(0)?, &repeats)
        }),
    ),
    ("Expand", With(expand)),
    (
        "ReverseSequence MemcpyFromHost MemcpyToHost",
        With(|call| Ok(rules::copy(&call.input(0)?.like()))),
    ),
    (
        "SpaceToDepth DepthToSpace",
        With(|call| {
            let block = call.attributes().need("blocksize", Attributes::int)?;
            rules::space_to_depth(call.input(0)?, block, false, call.op() == "DepthToSpace")
        }),
    ),
];

fn constant(call: &mut Call<'_>) -> Result<Lowered> {
    let Some(tensor) = stored::constant(call.attributes()) else {
        bail!("it has no value", help("export the model again"))
    };
    Ok(Lowered::new(Op::Source(Role::Constant), tensor))
}

fn constant_of_shape(call: &mut Call<'_>) -> Result<Lowered> {
    let (dtype, number) = call
        .attributes()
        .tensor("value")
        .map_or((DType::Fp32, Some(0.0)), |value| (value.dtype, value.number()));
    Ok(rules::fill(dtype, &shape_from(&call.open_ints(0)?)?, number))
}

fn range(call: &mut Call<'_>) -> Result<Lowered> {
    let dtype = call.input(0)?.dtype;
    let (start, limit) = (call.input(0)?.number(), call.input(1)?.number());
    let step = call.optional(2).map_or(Some(1.0), Tensor::number);
    if let (Some(start), Some(limit), Some(step)) = (start, limit, step) {
        return rules::range(dtype, start, limit, step);
    }
    let is_limit = start == Some(0.0) && step == Some(1.0);
    Ok(rules::fill(dtype, &[call.open_size(is_limit.then_some(1))?], None))
}

fn expand(call: &mut Call<'_>) -> Result<Lowered> {
    let mut sizes = call.partial_ints(1)?;
    // Only an axis of 1 can grow, so any other keeps its size.
    for (size, &own) in sizes.iter_mut().rev().zip(call.input(0)?.shape.iter().rev()) {
        *size = size.or((own != 1).then_some(own as i64));
    }
    let sizes = call.complete(1, sizes)?;
    rules::expand(call.input(0)?, &sizes)
}

fn table(call: &Call<'_>, shape: &[u64]) -> Result<Lowered> {
    Ok(rules::fill(call.dtype_or("output_datatype", DType::Fp32)?, shape, None))
}

fn shape(call: &mut Call<'_>) -> Result<Lowered> {
    let whole = rules::shape_of(call.input(0)?, DType::Int64).into_tensor();
    let range = AxisRange {
        axis: 0,
        start: call.attributes().int("start"),
        end: call.attributes().int("end"),
        step: 1,
    };
    Ok(rules::slice(&whole, &[range])?.by(Op::Control))
}

fn reshape(call: &mut Call<'_>) -> Result<Lowered> {
    let x = call.input(0)?;
    let mut dims = match (call.ints(1), &call.input(1)?.literal) {
        (Ok(dims), _) => dims,
        // One size that only the run can tell must be what the others leave.
        (_, Some(sizes)) if sizes.iter().filter(|size| size.is_nan() || **size < 0.0).count() == 1 => sizes
            .iter()
            .map(|&size| if size.is_nan() { -1 } else { size as i64 })
            .collect(),
        (Err(_), None) if call.input(1)?.elements() == 1 => vec![-1],
        (Err(obstacle), _) => return Err(obstacle),
    };
    if !call.flag("allowzero") {
        for (axis, dim) in dims.iter_mut().enumerate().filter(|(_, dim)| **dim == 0) {
            *dim = x.dim(axis as i64)? as i64;
        }
    }
    rules::reshape(x, &dims)
}

fn flatten(call: &mut Call<'_>) -> Result<Lowered> {
    let (x, axis) = (call.input(0)?, call.int_or("axis", 1));
    let (front, back) = x.shape.split_at(if axis == x.rank() as i64 {
        x.rank()
    } else {
        x.axis(axis)?
    });
    rules::reshape(x, &[product(front) as i64, product(back) as i64])
}

fn split(call: &mut Call<'_>) -> Result<Lowered> {
    let (axis, parts) = (call.int_or("axis", 0), call.output_count());
    let is_open = call.optional(1).is_some_and(|sizes| sizes.numbers().is_none());
    if is_open {
        let mut each = call.input(0)?.like();
        let axis = each.axis(axis)?;
        each.shape[axis] = call.data_size(each.shape[axis])?;
        return Ok(Lowered::many(Op::Copy(Movement::Slice), vec![each; parts]).dynamic());
    }
    match call.list("split", 1)?.filter(|sizes| !sizes.is_empty()) {
        Some(sizes) => {
            ensure!(
                sizes.len() == parts,
                "{} sizes are given for {parts} outputs",
                sizes.len()
            );
            rules::split(call.input(0)?, axis, &sizes)
        }
        None => rules::split_evenly(call.input(0)?, axis, parts as u64),
    }
}

fn slice(call: &mut Call<'_>) -> Result<Lowered> {
    // An edge that only the run can tell is `None`.
    let edges = |key: &str, index: usize| -> Result<Vec<Option<i64>>> {
        if let Some(ints) = call.attributes().ints(key) {
            return Ok(ints.iter().copied().map(Some).collect());
        }
        let given = call.input(index)?;
        ensure!(
            given.elements() <= call.input(0)?.rank() as u64,
            "it has more `{key}` than axes"
        );
        let edge = |at: u64| Some(given.literal.as_ref()?[at as usize]).filter(|edge| !edge.is_nan());
        Ok((0..given.elements())
            .map(|at| edge(at).map(|edge| edge as i64))
            .collect())
    };
    let (starts, ends) = (edges("starts", 1)?, edges("ends", 2)?);
    let axes = call
        .list("axes", 3)?
        .unwrap_or_else(|| (0..starts.len() as i64).collect());
    let steps = call.list("steps", 4)?.unwrap_or_else(|| vec![1; starts.len()]);
    ensure!(
        [ends.len(), axes.len(), steps.len()] == [starts.len(); 3],
        "its starts, ends, axes and steps differ in number"
    );
    let range = |at: usize| {
        // Unlike Python's, a backward slice that starts before the first element still takes that one.
        let least = -(call.input(0)?.dim(axes[at])?.max(1) as i64);
        Ok(AxisRange {
            axis: axes[at],
            start: starts[at].map(|start| start.max(least)),
            end: ends[at],
            step: steps[at],
        })
    };
    let ranges = (0..starts.len()).map(range).collect::<Result<Vec<_>>>()?;
    let mut lowered = rules::slice(call.input(0)?, &ranges)?;
    for range in ranges
        .iter()
        .filter(|range| range.start.is_none() || range.end.is_none())
    {
        let mut result = lowered.into_tensor().like();
        let axis = result.axis(range.axis)?;
        result.shape[axis] = call.data_size(result.shape[axis])?;
        lowered = Lowered::new(Op::Copy(Movement::Slice), result).dynamic();
    }
    Ok(lowered)
}

/// The given axes of `x`, or else all of them, with `per_axis` of some `count` numbers for each.
pub fn axes_for(x: &Tensor, axes: Option<&[i64]>, count: usize, per_axis: usize) -> Result<Vec<usize>> {
    let axes: Vec<usize> = match axes {
        Some(axes) => axes.iter().map(|&axis| x.axis(axis)).collect::<Result<_>>()?,
        None => (0..x.rank()).collect(),
    };
    ensure!(
        count == axes.len() * per_axis,
        "{count} sizes do not suit {} axes of shape {x}",
        axes.len()
    );
    Ok(axes)
}

fn pad(call: &mut Call<'_>) -> Result<Lowered> {
    let (x, pads) = (call.input(0)?, call.needed_list("pads", 1)?);
    let axes = axes_for(x, call.list("axes", 3)?.as_deref(), pads.len(), 2)?;
    let mut amounts = vec![(0, 0); x.rank()];
    for (at, &axis) in axes.iter().enumerate() {
        amounts[axis] = (pads[at], pads[at + axes.len()]);
    }
    rules::pad(x, &amounts)
}

fn center_crop(call: &mut Call<'_>) -> Result<Lowered> {
    let (mut result, sizes) = (call.input(0)?.like(), shape_from(&call.ints(1)?)?);
    for (axis, size) in axes_for(&result, call.attributes().ints("axes"), sizes.len(), 1)?
        .into_iter()
        .zip(sizes)
    {
        result.shape[axis] = size;
    }
    Ok(rules::copy(&result))
}
