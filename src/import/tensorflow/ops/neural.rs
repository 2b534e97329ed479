//! Convolutions, pools, norms, losses and image ops.

use super::Rule::{Like, With};
use super::{Call, Row};
use crate::error::{Result, bail, ensure};
use crate::graph::rules::{self, Padding, Window};
use crate::graph::{ConvResult, DType, Func, Lowered, NormKind, Op, Pool, Recurrent, Reduction, Tensor};

pub const ROWS: &[Row] = &[
    ("BiasAdd BiasAddV1", With(bias_add)),
    (
        "BiasAddGrad",
        With(|call| {
            let x = call.input(0)?;
            Ok(Lowered::new(
                Op::Reduce(Reduction::Sum),
                x.with_shape([x.dim(channel_axis(call))?]),
            ))
        }),
    ),
    (
        "Conv Conv2D Conv3D DepthwiseConv2dNative _FusedConv2D _FusedDepthwiseConv2dNative",
        With(|call| conv(call, call.input(0)?, call.input(1)?)),
    ),
    (
        "_FusedMatMul",
        With(|call| {
            rules::matmul(
                call.input(0)?,
                call.input(1)?,
                call.attributes().flag("transpose_a"),
                call.attributes().flag("transpose_b"),
            )
        }),
    ),
    (
        "Conv2DBackpropInput Conv3DBackpropInputV2 DepthwiseConv2dNativeBackpropInput",
        With(|call| {
            let image = call.input(2)?.with_shape(call.shape(0)?);
            Ok(reversed(conv(call, &image, call.input(1)?)?, ConvResult::Input, image))
        }),
    ),
    (
        "Conv2DBackpropFilter Conv3DBackpropFilterV2 DepthwiseConv2dNativeBackpropFilter",
        With(|call| {
            let filter = call.input(2)?.with_shape(call.shape(1)?);
            Ok(reversed(
                conv(call, call.input(0)?, &filter)?,
                ConvResult::Filter,
                filter,
            ))
        }),
    ),
    (
        "MaxPool MaxPoolV2 MaxPool3D AvgPool AvgPool3D",
        With(|call| pool(call, call.input(0)?)),
    ),
    (
        "MaxPoolWithArgmax",
        With(|call| {
            let pooled = pool(call, call.input(0)?)?;
            let indices = pooled.outputs[0].with_dtype(call.dtype_or("Targmax", DType::Int64));
            Ok(pooled.and(indices))
        }),
    ),
    (
        "MaxPoolGrad MaxPoolGradV2 MaxPool3DGrad MaxPoolGradWithArgmax",
        With(|call| pool_gradient(call, call.input(0)?.like())),
    ),
    (
        "AvgPoolGrad AvgPool3DGrad",
        With(|call| pool_gradient(call, call.input(1)?.with_shape(call.shape(0)?))),
    ),
    ("FusedBatchNorm FusedBatchNormV2 FusedBatchNormV3", With(batch_norm)),
    (
        "FusedBatchNormGrad FusedBatchNormGradV2 FusedBatchNormGradV3",
        With(|call| {
            let (scale, unused) = (call.input(2)?.like(), call.input(2)?.with_shape([0]));
            Ok(rules::batch_norm(call.input(1)?, channel_axis(call), true)?
                .and(scale.clone())
                .and(scale)
                .and(unused.clone())
                .and(unused))
        }),
    ),
    (
        "LRN LRNGrad",
        With(|call| rules::norm_from(NormKind::Rms, call.input(0)?, -1)),
    ),
    ("BatchNormWithGlobalNormalization", Like(Func::Rescale)),
    ("Softmax LogSoftmax", With(|call| rules::softmax(call.input(0)?, -1))),
    (
        "SoftmaxCrossEntropyWithLogits SparseSoftmaxCrossEntropyWithLogits",
        With(|call| {
            let logits = call.input(0)?;
            Ok(Lowered::many(
                Op::Softmax {
                    columns: logits.last_dim(),
                },
                [logits.with_shape([logits.dim(0)?]), logits.like()],
            ))
        }),
    ),
    (
        "ResizeNearestNeighbor ResizeNearestNeighborGrad",
        With(|call| resize(call, 1)),
    ),
    (
        "ResizeBilinear ResizeArea",
        With(|call| Ok(resize(call, 4)?.typed(DType::Fp32))),
    ),
    (
        "ResizeBicubic ScaleAndTranslate",
        With(|call| Ok(resize(call, 16)?.typed(DType::Fp32))),
    ),
    (
        "ResizeBilinearGrad ResizeBicubicGrad",
        With(|call| call.input(1).map(|image| rules::resize(image, &image.shape, 4))),
    ),
    (
        "CropAndResize",
        With(|call| {
            let (image, boxes) = (call.input(0)?, call.input(1)?.dim(0)?);
            Ok(
                rules::resize(image, &[&[boxes], &call.shape(3)?[..], &[image.last_dim()]].concat(), 4)
                    .typed(DType::Fp32),
            )
        }),
    ),
    (
        "ExtractImagePatches",
        With(|call| {
            let (x, size) = (call.input(0)?, spatial(call, call.attributes().ints("ksizes")));
            let window = Window {
                dilations: spatial(call, call.attributes().ints("rates")),
                ..window(call, size)?
            };
            let depth = window
                .size
                .iter()
                .fold(x.last_dim(), |depth, &size| depth.saturating_mul(size as u64));
            Ok(rules::copy(
                &rules::conv(x, &window, x.last_dim(), depth)?.into_tensor(),
            ))
        }),
    ),
    (
        "NonMaxSuppression NonMaxSuppressionV2 NonMaxSuppressionV3 NonMaxSuppressionV4 NonMaxSuppressionV5",
        With(suppress),
    ),
    (
        "CombinedNonMaxSuppression",
        With(|call| {
            let (batch, mut kept) = (call.input(0)?.dim(0)?, call.size(3)?);
            if call.attributes().flag("pad_per_class") {
                kept = kept.min(call.size(2)?.saturating_mul(call.input(1)?.last_dim()));
            }
            let floats =
                [&[batch, kept, 4][..], &[batch, kept], &[batch, kept]].map(|shape| Tensor::new(DType::Fp32, shape));
            Ok(Lowered::many(Op::Sort, floats).and(Tensor::new(DType::Int32, [batch])))
        }),
    ),
    ("CudnnRNN CudnnRNNV2 CudnnRNNV3", With(recurrent)),
];

fn channel_axis(call: &Call<'_>) -> i64 {
    if call.is_channels_last() { -1 } else { 1 }
}

fn bias_add(call: &mut Call<'_>) -> Result<Lowered> {
    let (x, bias) = (call.input(0)?, call.input(1)?);
    ensure!(
        x.dim(channel_axis(call))? == bias.elements(),
        "a bias of shape {bias} does not suit shape {x}"
    );
    Ok(rules::map_like(Func::Add, x))
}

/// The spatial entries of a list that has one for every axis.
fn spatial<T: Copy>(call: &Call<'_>, list: Option<&[T]>) -> Vec<T> {
    let list = list.unwrap_or_default();
    list.iter()
        .copied()
        .skip(if call.is_channels_last() { 1 } else { 2 })
        .take(list.len().saturating_sub(2))
        .collect()
}

fn window(call: &Call<'_>, size: Vec<i64>) -> Result<Window> {
    let attributes = call.attributes();
    let padding = match attributes.text("padding") {
        Some("SAME") => Padding::Same,
        Some("VALID") => Padding::Valid,
        Some("EXPLICIT") => {
            let pairs = attributes
                .ints("explicit_paddings")
                .unwrap_or_default()
                .as_chunks::<2>()
                .0;
            Padding::Explicit(spatial(call, Some(pairs)).into_iter().map(Into::into).collect())
        }
        _ => bail!("the attribute `padding` is missing or unknown"),
    };
    let (strides, dilations) = (
        spatial(call, attributes.ints("strides")),
        spatial(call, attributes.ints("dilations")),
    );
    Ok(Window {
        size,
        strides,
        dilations,
        padding,
        round_up: false,
        channels_last: call.is_channels_last(),
    })
}

fn conv(call: &Call<'_>, image: &Tensor, filter: &Tensor) -> Result<Lowered> {
    let [size @ .., depth, count] = &filter.shape[..] else {
        bail!("shape {filter} is not a filter's")
    };
    let window = window(call, size.iter().map(|&size| size as i64).collect())?;
    match call.op().contains("Depthwise") {
        true => rules::conv(image, &window, 1, depth.saturating_mul(*count)),
        false => rules::conv(image, &window, *depth, *count),
    }
}

/// A gradient does the work of the forward convolution, for another result.
fn reversed(mut forward: Lowered, result: ConvResult, output: Tensor) -> Lowered {
    if let Op::Conv(conv) = &mut forward.op {
        conv.result = result;
    }
    Lowered::new(forward.op, output)
}

fn pool(call: &Call<'_>, image: &Tensor) -> Result<Lowered> {
    let is_max = call.op().starts_with("Max");
    let list = |key: &str, from_end: usize| match call.op().ends_with("V2") {
        true => call.ints(call.inputs.len().saturating_sub(from_end)),
        false => Ok(call.attributes().ints(key).unwrap_or_default().to_vec()),
    };
    let (sizes, strides) = (list("ksize", 2)?, list("strides", 1)?);
    let window = Window {
        strides: spatial(call, Some(&strides)),
        ..window(call, spatial(call, Some(&sizes)))?
    };
    let mut lowered = rules::pool(image, &window, is_max)?;
    // The lists cover the batch and the channels too, and a pool may slide over those.
    for axis in [0, image.axis(channel_axis(call))?] {
        let [size, stride] = [&sizes, &strides].map(|list| list.get(axis).copied().unwrap_or(1));
        let padding = if matches!(window.padding, Padding::Same) {
            Padding::Same
        } else {
            Padding::Valid
        };
        let across = Window {
            size: vec![size],
            strides: vec![stride],
            padding,
            ..Window::default()
        };
        lowered.outputs[0].shape[axis] = across.positions(&[image.shape[axis]])?[0];
        if let Op::Pool(pool) = &mut lowered.op {
            pool.taps = pool.taps.saturating_mul(size as u64);
        }
    }
    Ok(lowered)
}

fn pool_gradient(call: &Call<'_>, image: Tensor) -> Result<Lowered> {
    let op = pool(call, &image).map_or(Op::Pool(Pool { is_max: false, taps: 1 }), |forward| forward.op);
    Ok(Lowered::new(op, image))
}

fn batch_norm(call: &mut Call<'_>) -> Result<Lowered> {
    let mut lowered = rules::batch_norm(call.input(0)?, channel_axis(call), call.int_or("is_training", 1) != 0)?;
    let scale = call.input(1)?;
    let channels = call.input(0)?.dim(channel_axis(call))?;
    [scale, call.input(2)?]
        .into_iter()
        .try_for_each(|operand| rules::check_per_channel(operand, channels))?;
    lowered.outputs.extend(std::iter::repeat_n(scale.like(), 4));
    // cuDNN's private space, whose size the graph does not say.
    Ok(if call.op().ends_with("V3") {
        lowered.and(scale.with_shape([]))
    } else {
        lowered
    })
}

fn resize(call: &Call<'_>, taps: u8) -> Result<Lowered> {
    let image = call.input(0)?;
    let [batch, _, _, channels] = image.dims()?;
    Ok(rules::resize(
        image,
        &[&[batch], &call.shape(1)?[..], &[channels]].concat(),
        taps,
    ))
}

fn suppress(call: &mut Call<'_>) -> Result<Lowered> {
    let boxes = call.input(0)?.dim(0)?;
    let limit = call.input(2)?.number().map(|limit| limit as u64);
    let kept = match limit {
        Some(limit) if call.attributes().flag("pad_to_max_output_size") => Tensor::new(DType::Int32, [limit]),
        _ => Tensor {
            dynamic: true,
            ..Tensor::new(DType::Int32, [call.data_size(limit.unwrap_or(boxes).min(boxes))?])
        },
    };
    let scores = call.op().ends_with("V5").then(|| Tensor {
        dtype: DType::Fp32,
        ..kept.clone()
    });
    let count = call.op().ends_with(['4', '5']).then(|| Tensor::new(DType::Int32, []));
    Ok(Lowered::many(Op::Sort, [kept].into_iter().chain(scores).chain(count)))
}

fn recurrent(call: &mut Call<'_>) -> Result<Lowered> {
    let (x, state) = (call.input(0)?, call.input(1)?);
    let [first, second, _] = x.dims()?;
    let (steps, batch) = if call.int_or("time_major", 1) != 0 {
        (first, second)
    } else {
        (second, first)
    };
    let directions = if call.attributes().text("direction") == Some("bidirectional") {
        2
    } else {
        1
    };
    let op = Op::recurrent(Recurrent {
        steps,
        batch,
        weights: call.input(3)?.elements(),
    });
    Ok(Lowered::many(
        op,
        [
            x.with_shape([first, second, directions * state.last_dim()]),
            state.like(),
            call.input(2)?.like(),
        ],
    ))
}
