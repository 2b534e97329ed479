//! Gathers, scatters, and searches whose results have sizes that depend on data.

use super::Rule::With;
use super::{Call, Row};
use crate::error::Result;
use crate::graph::{DType, Lowered, Op, Tensor, product, rules, shape_from};

pub const ROWS: &[Row] = &[
    (
        "Gather",
        With(|call| rules::gather(call.input(0)?, call.input(1)?, call.int_or("axis", 0), 0)),
    ),
    ("GatherElements", With(gather_elements)),
    (
        "GatherND ms.GatherND",
        With(|call| rules::gather_nd(call.input(0)?, call.input(1)?, call.int_or("batch_dims", 0) as usize)),
    ),
    ("Scatter ScatterElements ScatterND", With(scatter)),
    (
        "TensorScatter",
        With(|call| Ok(rules::scatter(call.input(0)?).overwriting())),
    ),
    (
        "OneHot",
        With(|call| {
            let depth = shape_from(&call.open_ints(1)?)?;
            rules::one_hot(
                call.input(0)?,
                product(&depth),
                call.int_or("axis", -1),
                call.input(2)?.dtype,
            )
        }),
    ),
    ("TopK", With(top_k)),
    ("NonZero", With(non_zero)),
    ("Compress", With(compress)),
    ("Unique", With(unique)),
    ("NonMaxSuppression", With(suppress)),
];

fn gather_elements(call: &mut Call<'_>) -> Result<Lowered> {
    let (table, indices) = (call.input(0)?, call.input(1)?);
    // On a vector it is a plain gather, whose values are followed.
    if table.rank() == 1 {
        rules::gather(table, indices, 0, 0)
    } else {
        Ok(rules::gather_elements(table, indices))
    }
}

/// Exporters change one size of a shape with this, so the values of a vector are followed.
fn scatter(call: &mut Call<'_>) -> Result<Lowered> {
    let target = call.input(0)?;
    let is_plain = target.rank() == 1 && call.attributes().text("reduction").is_none_or(|kind| kind == "none");
    let (Some(old), Some(indices), Some(updates), true) = (
        &target.literal,
        call.input(1)?.ints(),
        &call.input(2)?.literal,
        is_plain,
    ) else {
        return Ok(rules::scatter(target));
    };
    let mut numbers = old.to_vec();
    for (index, &update) in indices.into_iter().zip(updates.iter()).filter(|_| !old.is_empty()) {
        numbers[index.rem_euclid(old.len() as i64) as usize] = update;
    }
    Ok(Lowered::new(Op::Scatter, target.like().holding(|| numbers)))
}

fn top_k(call: &mut Call<'_>) -> Result<Lowered> {
    let axis = call.int_or("axis", -1);
    let k = match call.optional(1).map(Tensor::number) {
        None => call.count("k", None)?,
        Some(Some(_)) => call.size(1)?,
        Some(None) => {
            let k = call.data_size(call.input(0)?.dim(axis)?)?;
            return Ok(rules::top_k(call.input(0)?, axis, k, DType::Int64)?.dynamic());
        }
    };
    rules::top_k(call.input(0)?, axis, k, DType::Int64)
}

/// What `result` makes of a count that is `known`, or else at most `bound`.
fn counted(call: &mut Call<'_>, known: Option<u64>, bound: u64, result: impl Fn(u64) -> Lowered) -> Result<Lowered> {
    Ok(match known {
        Some(count) => result(count),
        None => result(call.data_size(bound)?).dynamic(),
    })
}

fn non_zero(call: &mut Call<'_>) -> Result<Lowered> {
    let x = call.input(0)?.clone();
    counted(call, rules::count_non_zero(&x), x.elements(), |count| {
        let places = Tensor::new(DType::Int64, [x.rank() as u64, count]);
        let found = (0..)
            .zip(x.numbers().unwrap_or_default())
            .filter(|&(_, &number)| x.rank() == 1 && number != 0.0);
        Lowered::new(Op::Sort, places.holding(|| found.map(|(place, _)| f64::from(place))))
    })
}

/// Input 0 and the axis to work along. With no axis it is flattened.
fn along_axis(call: &Call<'_>) -> Result<(Tensor, usize)> {
    let x = call.input(0)?;
    Ok(match call.attributes().int("axis") {
        Some(axis) => (x.like(), x.axis(axis)?),
        None => (x.with_shape([x.elements()]), 0),
    })
}

fn shortened(x: &Tensor, axis: usize, count: u64) -> Tensor {
    x.with_shape([&x.shape[..axis], &[count], &x.shape[axis + 1..]].concat())
}

fn compress(call: &mut Call<'_>) -> Result<Lowered> {
    let ((x, axis), mask) = (along_axis(call)?, call.input(1)?);
    let (known, bound) = (rules::count_non_zero(mask), mask.elements().min(x.shape[axis]));
    counted(call, known, bound, |count| {
        Lowered::new(Op::Gather, shortened(&x, axis, count))
    })
}

fn unique(call: &mut Call<'_>) -> Result<Lowered> {
    let (x, axis) = along_axis(call)?;
    let count = call.data_size(x.shape[axis])?;
    let for_each_distinct = Tensor::new(DType::Int64, [count]);
    let mut lowered = Lowered::many(
        Op::Sort,
        [shortened(&x, axis, count), for_each_distinct.clone(), for_each_distinct],
    )
    .dynamic();
    lowered.outputs.insert(2, Tensor::new(DType::Int64, [x.shape[axis]]));
    Ok(lowered)
}

fn suppress(call: &mut Call<'_>) -> Result<Lowered> {
    let [batch, classes, boxes] = call.input(1)?.dims()?;
    let most = call
        .optional(2)
        .map_or(Some(0.0), Tensor::number)
        .map_or(boxes, |most| boxes.min(most as u64));
    counted(call, None, product(&[batch, classes, most]), |count| {
        Lowered::new(Op::Sort, Tensor::new(DType::Int64, [count, 3]))
    })
}
