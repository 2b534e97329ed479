//! Norms, softmax, dropout, recurrent layers, losses and optimizers.

use super::Rule::{Like, With};
use super::{Call, Row};
use crate::error::{Result, ensure};
use crate::graph::{DType, Func, Lowered, NormKind, Op, Recurrent, Reduction, Tensor, product, rules};

pub const ROWS: &[Row] = &[
    ("Softmax LogSoftmax Hardmax", With(|call| softmax(call, call.opset()))),
    (
        "ms.QLinearSoftmax",
        With(|call| softmax(call, call.int_or("opset", 13))),
    ),
    ("ms.BiasSoftmax", With(|call| softmax(call, 1))),
    ("BatchNormalization", With(batch_norm)),
    ("LayerNormalization", With(|call| layer_norm(call, NormKind::Layer))),
    (
        "RMSNormalization SimplifiedLayerNormalization",
        With(|call| layer_norm(call, NormKind::Rms)),
    ),
    (
        "ms.SkipLayerNormalization",
        With(|call| skip_norm(call, NormKind::Layer, &[0, 2, 3])),
    ),
    (
        "ms.SkipSimplifiedLayerNormalization",
        With(|call| skip_norm(call, NormKind::Rms, &[0, 2])),
    ),
    (
        "InstanceNormalization",
        With(|call| scaled_group_norm(call, call.input(0)?.dim(1)?)),
    ),
    (
        "GroupNormalization",
        With(|call| scaled_group_norm(call, call.count("num_groups", None)?)),
    ),
    (
        "ms.GroupNorm ms.SkipGroupNorm",
        With(|call| Ok(group_norm(call, call.count("groups", None)?)?.and(call.input(0)?.like()))),
    ),
    (
        "LpNormalization",
        With(|call| {
            Ok(rules::norm(
                NormKind::Rms,
                call.input(0)?,
                call.input(0)?.dim(call.int_or("axis", -1))?,
            ))
        }),
    ),
    (
        "MeanVarianceNormalization",
        With(|call| {
            let (x, axes) = (call.input(0)?, call.attributes().ints("axes").unwrap_or(&[0, 2, 3]));
            let sizes = axes.iter().map(|&axis| x.dim(axis)).collect::<Result<Vec<_>>>()?;
            Ok(rules::norm(NormKind::Layer, x, product(&sizes)))
        }),
    ),
    ("Dropout", With(dropout)),
    (
        "ms.BiasDropout",
        With(|call| {
            let (func, x) = (
                if drops(call, 3, 4) { Func::Dropout } else { Func::Add },
                call.input(0)?,
            );
            Ok(rules::map_like(func, x).and(x.with_dtype(DType::Bool)))
        }),
    ),
    ("LSTM GRU RNN ms.DynamicQuantizeLSTM", With(recurrent)),
    (
        "NegativeLogLikelihoodLoss",
        With(|call| Ok(Lowered::new(Op::Gather, loss(call)?))),
    ),
    (
        "SoftmaxCrossEntropyLoss ms.SoftmaxCrossEntropyLossInternal",
        With(|call| {
            let scores = call.input(0)?;
            Ok(Lowered::many(
                Op::Softmax {
                    columns: scores.dim(1)?,
                },
                [loss(call)?, scores.like()],
            ))
        }),
    ),
    (
        "ms.ReluGrad ms.SigmoidGrad ms.TanhGrad ms.GeluGrad ms.FastGeluGrad ms.BiasGeluGrad_dX ms.QuickGeluGrad \
         ms.DropoutGrad ms.SoftmaxGrad ms.SoftmaxGrad_13 ms.LogSoftmaxGrad ms.LogSoftmaxGrad_13",
        Like(Func::Gradient),
    ),
    ("training.Adam training.Adagrad training.Momentum", With(update)),
    // One node stands for a whole backward pass, whose work the file does not spell out.
    (
        "training.Gradient",
        With(|call| Ok(Lowered::many(Op::Opaque, call.all().iter().map(|x| x.like())))),
    ),
];

/// Before opset 13, a row is `axis` and all that follow it.
fn softmax(call: &Call<'_>, opset: i64) -> Result<Lowered> {
    let x = call.input(0)?;
    if opset >= 13 {
        return rules::softmax(x, call.int_or("axis", -1));
    }
    Ok(Lowered::new(
        Op::Softmax {
            columns: product(&x.shape[x.axis(call.int_or("axis", 1))?..]),
        },
        x.like(),
    ))
}

fn batch_norm(call: &mut Call<'_>) -> Result<Lowered> {
    let is_training = call.flag("training_mode") || (call.opset() < 14 && call.wants(1));
    let x = call.input(0)?;
    // Before opset 9, each position may have statistics of its own.
    if call.int_or("spatial", 1) != 0 {
        let channels = x.dim(1).unwrap_or(1);
        (1..=4).try_for_each(|index| rules::check_per_channel(call.input(index)?, channels))?;
    }
    let mut lowered = rules::batch_norm(x, 1, is_training)?;
    lowered.outputs.extend(vec![call.input(3)?.like(); 4]);
    Ok(lowered)
}

/// The mean and the inverse deviation, which a norm may also return.
fn statistics(call: &Call<'_>, first_axis: i64) -> Result<[Tensor; 2]> {
    let x = call.input(0)?;
    let axes: Vec<i64> = (x.axis(first_axis)? as i64..x.rank() as i64).collect();
    let reduced = rules::reduce(Reduction::Other, x, Some(&axes), true)?;
    let each = reduced.typed(call.dtype_or("stash_type", DType::Fp32)?).into_tensor();
    Ok([each.clone(), each])
}

/// A norm's scale and offset spread over its data. onnxruntime also takes them as one flat row.
fn check_row_operands(call: &Call<'_>, indices: &[usize], first_axis: i64) -> Result<()> {
    let x = call.input(0)?;
    let row = product(&x.shape[x.axis(first_axis)?..]);
    let mut operands = indices.iter().filter_map(|&index| call.optional(index));
    operands.try_for_each(|operand| {
        if operand.elements() == row {
            Ok(())
        } else {
            rules::check_spreads(operand, x)
        }
    })
}

fn layer_norm(call: &Call<'_>, kind: NormKind) -> Result<Lowered> {
    let axis = call.int_or("axis", -1);
    let mut lowered = rules::norm_from(kind, call.input(0)?, axis)?;
    check_row_operands(call, &[1, 2], axis)?;
    if kind == NormKind::Rms {
        lowered = lowered.typed(call.input(1)?.dtype);
    }
    lowered.outputs.extend(statistics(call, axis)?);
    Ok(lowered)
}

/// A residual sum and its norm, in one kernel. `first` are the data, the scale and any offset.
fn skip_norm(call: &mut Call<'_>, kind: NormKind, first: &[usize]) -> Result<Lowered> {
    call.lead(first);
    check_row_operands(call, &first[1..], -1)?;
    let mut lowered = rules::norm_from(kind, call.input(0)?, -1)?;
    lowered.outputs.extend(statistics(call, -1)?);
    Ok(lowered.and(call.input(0)?.like()))
}

/// The scale and offset are for each channel or, before opset 21, for each group.
fn scaled_group_norm(call: &Call<'_>, groups: u64) -> Result<Lowered> {
    for operand in [call.input(1)?, call.input(2)?]
        .into_iter()
        .filter(|operand| operand.elements() != groups)
    {
        rules::check_per_channel(operand, call.input(0)?.dim(1)?)?;
    }
    group_norm(call, groups)
}

fn group_norm(call: &Call<'_>, groups: u64) -> Result<Lowered> {
    let x = call.input(0)?;
    Ok(rules::norm(
        NormKind::Layer,
        x,
        x.elements() / product(&[x.dim(0)?, groups]).max(1),
    ))
}

fn drops(call: &mut Call<'_>, ratio: usize, mode: usize) -> bool {
    if call.optional(mode).is_some_and(|mode| mode.number().is_none()) {
        call.guess("whether it is in training mode is only known at run time; it is priced as if it were");
    }
    let is_zero = |tensor: &Tensor| tensor.number() == Some(0.0);
    call.optional(mode).is_some_and(|mode| !is_zero(mode)) && !call.optional(ratio).is_some_and(is_zero)
}

fn dropout(call: &mut Call<'_>) -> Result<Lowered> {
    let (drops, x) = (drops(call, 1, 2), call.input(0)?);
    let mask = x.with_dtype(if call.opset() < 10 { x.dtype } else { DType::Bool });
    Ok(if drops {
        rules::map_like(Func::Dropout, x)
    } else {
        rules::identity(x)
    }
    .and(mask))
}

fn recurrent(call: &mut Call<'_>) -> Result<Lowered> {
    let (x, input_weights, state_weights) = (call.input(0)?, call.input(1)?, call.input(2)?);
    let ([first, second, features], is_batch_first) = (x.dims()?, call.flag("layout"));
    let (steps, batch) = if is_batch_first {
        (second, first)
    } else {
        (first, second)
    };
    // The quantized layer stores its matrices transposed.
    let read_axis = if call.op() == "DynamicQuantizeLSTM" { 1 } else { 2 };
    let (directions, hidden) = (state_weights.dim(0)?, state_weights.dim(read_axis)?);
    ensure!(
        input_weights.dim(read_axis)? == features,
        "weights of shape {input_weights} do not suit shape {x}"
    );
    let (all, last) = match is_batch_first {
        true => (
            x.with_shape([batch, steps, directions, hidden]),
            x.with_shape([batch, directions, hidden]),
        ),
        false => (
            x.with_shape([steps, directions, batch, hidden]),
            x.with_shape([directions, batch, hidden]),
        ),
    };
    let weights = input_weights.elements().saturating_add(state_weights.elements());
    Ok(Lowered::many(
        Op::recurrent(Recurrent { steps, batch, weights }),
        [all, last.clone(), last],
    ))
}

fn loss(call: &Call<'_>) -> Result<Tensor> {
    let is_reduced = call.attributes().text("reduction") != Some("none");
    Ok(call
        .input(0)?
        .with_shape(if is_reduced { &[] } else { &call.input(1)?.shape[..] }))
}

/// After the rate and the step come the weights, their gradients and the state. All but the gradients are returned.
fn update(call: &mut Call<'_>) -> Result<Lowered> {
    let all = call.all();
    let tensors = all.get(2..).unwrap_or_default();
    let weights = tensors.len() / if call.op() == "Adam" { 4 } else { 3 };
    let updated = tensors[..weights].iter().chain(&tensors[2 * weights..]);
    Ok(Lowered::many(
        Op::Map(Func::Update),
        updated.map(|tensor| tensor.like()),
    ))
}
