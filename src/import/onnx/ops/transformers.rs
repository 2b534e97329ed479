//! The other fused ops of transformers: embeddings, rotations, gates and mixtures of experts.

use super::Rule::With;
use super::{Call, Row};
use crate::error::{Result, ensure};
use crate::graph::rules::{self, Padding, Window};
use crate::graph::{DType, Func, Lowered, NormKind, Op, Tensor, ValueId, Values, product};
use crate::import::onnx::stored::{Count, expert_bits};

pub const ROWS: &[Row] = &[
    ("RotaryEmbedding", With(|call| rotate(call, [1, 2], 3))),
    ("ms.RotaryEmbedding", With(|call| rotate(call, [2, 3], 1))),
    ("ms.EmbedLayerNormalization", With(|call| embed(call, 2))),
    ("ms.QEmbedLayerNormalization", With(|call| embed(call, 8))),
    (
        "ms.BiasSplitGelu",
        With(|call| {
            Ok(rules::map_like(
                Func::Gate,
                &rules::split_evenly(call.input(0)?, -1, 2)?.into_tensor(),
            ))
        }),
    ),
    (
        "ms.RelativePositionBias",
        With(|call| {
            let table = call.input(0)?;
            Ok(Lowered::new(
                Op::Gather,
                table.with_shape([1, table.dim(1)?, call.size(1)?, call.size(2)?]),
            ))
        }),
    ),
    ("ms.MoE", With(|call| experts(call, 2))),
    ("ms.QMoE", With(|call| experts(call, 3))),
    ("GroupedMatMul", With(grouped_matmul)),
    ("CausalConvWithState ms.CausalConvWithState", With(causal_conv)),
];

/// The rows that some tokens read of the cosine and sine tables in these inputs, which cover the longest context.
pub fn rotary_tables(call: &mut Call<'_>, tables: [usize; 2], tokens: u64) -> Result<Values> {
    let rows = |(index, suffix)| {
        let elements = product(&[tokens, call.input(index)?.last_dim()]);
        call.glimpse(suffix, call.value(index)?, elements)
    };
    tables.into_iter().zip(["/cosines", "/sines"]).map(rows).collect()
}

fn rotate(call: &mut Call<'_>, tables: [usize; 2], positions: usize) -> Result<Lowered> {
    if call.optional(positions).is_some() {
        let x = call.input(0)?;
        let tokens = product(&[x.dim(0)?, x.dim(-2)?]);
        let tables = rotary_tables(call, tables, tokens)?;
        call.read(
            [call.value(0)?]
                .into_iter()
                .chain(tables)
                .chain(call.values([positions])),
        );
    }
    Ok(rules::map_like(Func::Rotary, call.input(0)?))
}

/// Word, position and segment embeddings, summed and normalized, in the type of input `typed`.
fn embed(call: &mut Call<'_>, typed: usize) -> Result<Lowered> {
    let ids = call.input(0)?.like();
    let embedded = rules::gather(call.input(2)?, &ids, 0, 0)?.typed(call.input(typed)?.dtype);
    let mut parts = Values::new();
    for (table, indices, suffix) in [(2, 0, "/words"), (3, 0, "/positions"), (4, 1, "/segments")] {
        if call.optional(table).is_some() {
            parts.extend(call.step(suffix, &call.values([table, indices]), embedded.clone())?);
        }
    }
    call.read([&parts[..1], &call.values([5, 6]), &parts[1..], &call.values(7..18)].concat());
    let sum = embedded.into_tensor();
    Ok(rules::norm_from(NormKind::Layer, &sum, -1)?
        .and(Tensor::new(DType::Int32, [ids.dim(0)?]))
        .and(sum))
}

/// The part of a stack of experts' tensors that `tokens` visit, when each picks `picks` of them at random.
fn visited(call: &mut Call<'_>, index: usize, tokens: u64, picks: u64) -> Result<ValueId> {
    let stack = call.input(index)?;
    let missed = (1.0 - picks as f64 / stack.dim(0)? as f64).max(0.0).powf(tokens as f64);
    let elements = (stack.elements() as f64 * (1.0 - missed)).round() as u64;
    call.glimpse(&format!("/visited_{index}"), call.value(index)?, elements)
}

/// From input 2 on, each of the three matrices has `stride` inputs: its weights, any scales, and its bias.
fn experts(call: &mut Call<'_>, stride: usize) -> Result<Lowered> {
    let (x, picks) = (call.input(0)?.like(), call.count("k", Some(1))?);
    let (hidden, count) = (x.last_dim(), call.input(2)?.dim(0)?);
    ensure!(
        hidden > 0 && picks <= count,
        "tokens of shape {x} cannot each visit {picks} of {count} experts"
    );
    let tokens = x.elements() / hidden;
    // The layout of the weights has changed over time, but each matrix has the hidden size as one of its sides.
    let other_side = |call: &Call<'_>, matrix: usize| -> Result<u64> {
        let weights = call.input(2 + (matrix - 1) * stride)?;
        Ok(Count::Packed(expert_bits(call.attributes(), matrix)).of(weights) / count / hidden)
    };
    let multiply = |call: &mut Call<'_>, matrix: usize, rows: ValueId, features: u64| -> Result<ValueId> {
        let (first, mut reads) = (2 + (matrix - 1) * stride, vec![rows]);
        for index in first..first + stride {
            if call.optional(index).is_some() {
                reads.push(visited(call, index, tokens, picks)?);
            }
        }
        Ok(call.step(
            &format!("/fc{matrix}"),
            &reads,
            rules::linear(call.tensor(rows), features)?,
        )?[0])
    };

    let dealt = Lowered::new(Op::Route, x.with_shape([product(&[tokens, picks]), hidden]));
    let rows = call.step("/route", &call.values([0, 1]), dealt)?[0];
    let (widened, inner) = (other_side(call, 1)?, other_side(call, 2)?);
    let mut halves = vec![multiply(call, 1, rows, widened)?];
    if call.optional(2 + 2 * stride).is_some() {
        halves.push(multiply(call, 3, rows, inner)?);
    }
    let func = match call.attributes().text("activation_type") {
        _ if halves.len() == 2 || widened > inner => Func::Gate,
        Some("gelu") => Func::Gelu,
        Some("silu") => Func::Silu,
        _ => Func::Relu,
    };
    let activation = rules::map_like(func, &x.with_shape([product(&[tokens, picks]), inner]));
    let activated = call.step("/activation", &halves, activation)?[0];
    let answers = multiply(call, 2, activated, hidden)?;
    call.read([answers, call.value(1)?]);
    Ok(Lowered::new(Op::Route, x))
}

fn grouped_matmul(call: &mut Call<'_>) -> Result<Lowered> {
    let [tokens, picks] = call.input(2)?.dims()?;
    let rows = call.input(0)?.with_shape([tokens, picks, call.input(0)?.last_dim()]);
    let lowered = rules::linear(&rows, call.input(1)?.dim(if call.flag("transB") { 1 } else { 2 })?)?;
    let weights = visited(call, 1, tokens, picks)?;
    call.read([call.value(0)?, weights].into_iter().chain(call.values([3, 2])));
    Ok(lowered)
}

/// A depthwise convolution over time, which also returns the samples that the next call needs.
fn causal_conv(call: &mut Call<'_>) -> Result<Lowered> {
    call.refuse(&[
        "channels_last",
        "state_channels_last",
        "state_window",
        "state_length",
        "input_channels",
    ])?;
    let (x, [channels, _, taps]) = (call.input(0)?, call.input(1)?.dims()?);
    let window = Window {
        size: vec![taps as i64],
        padding: Padding::Same,
        ..Window::default()
    };
    let history = product(&[taps.saturating_sub(1), call.count("dilation", Some(1))?]);
    Ok(rules::conv(x, &window, 1, channels)?.and(x.with_shape([x.dim(0)?, channels, history])))
}
