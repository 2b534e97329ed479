//! Convolutions, pools, norms and resampling.

use super::Rule::{Is, With};
use super::{Call, Row};
use crate::error::{Result, ensure};
use crate::graph::rules::{self, Padding, Window};
use crate::graph::{ConvResult, Movement, NormKind, Op, Pool, Reduction, Tensor, product, shape_from};
use crate::import::pytorch::strides;

pub const ROWS: &[Row] = &[
    (
        "conv1d conv2d conv3d convolution _convolution",
        With(|call| conv(call, call.flag("transposed"))),
    ),
    (
        "conv_transpose1d conv_transpose2d conv_transpose3d",
        With(|call| conv(call, true)),
    ),
    ("convolution_backward", With(conv_gradients)),
    ("torchvision.deform_conv2d", With(deformed_conv)),
    ("max_pool1d max_pool1d_with_indices", With(|call| pool(call, 1, true))),
    (
        "max_pool2d max_pool2d_with_indices max_pool2d_with_indices_backward",
        With(|call| pool(call, 2, true)),
    ),
    ("max_pool3d max_pool3d_with_indices", With(|call| pool(call, 3, true))),
    ("avg_pool1d", With(|call| pool(call, 1, false))),
    ("avg_pool2d avg_pool2d_backward", With(|call| pool(call, 2, false))),
    ("avg_pool3d", With(|call| pool(call, 3, false))),
    (
        "adaptive_avg_pool1d adaptive_avg_pool2d adaptive_avg_pool3d _adaptive_avg_pool2d _adaptive_avg_pool3d \
         _adaptive_avg_pool2d_backward",
        With(|call| adaptive_pool(call, false)),
    ),
    (
        "adaptive_max_pool1d adaptive_max_pool2d adaptive_max_pool3d fractional_max_pool2d fractional_max_pool3d",
        With(|call| adaptive_pool(call, true)),
    ),
    (
        "batch_norm native_batch_norm cudnn_batch_norm _batch_norm_impl_index _native_batch_norm_legit \
         _native_batch_norm_legit_functional _native_batch_norm_legit_no_training _batch_norm_no_update",
        With(|call| batch_norm(call, call.flag("training"))),
    ),
    (
        "_batch_norm_with_update _batch_norm_with_update_functional native_batch_norm_backward",
        With(|call| batch_norm(call, true)),
    ),
    (
        "layer_norm native_layer_norm native_layer_norm_backward",
        With(|call| trailing_norm(call, NormKind::Layer)),
    ),
    (
        "rms_norm _fused_rms_norm",
        With(|call| trailing_norm(call, NormKind::Rms)),
    ),
    (
        "group_norm",
        With(|call| group_norm(call, call.int_or("num_groups", 1))),
    ),
    (
        "native_group_norm native_group_norm_backward",
        With(|call| group_norm(call, call.int_or("group", 1))),
    ),
    (
        "instance_norm",
        With(|call| group_norm(call, call.input(0)?.dim(1)? as i64)),
    ),
    ("_weight_norm _weight_norm_interface", With(weight_norm)),
    (
        "upsample_nearest1d upsample_nearest2d upsample_nearest3d _upsample_nearest_exact1d _upsample_nearest_exact2d \
         _upsample_nearest_exact3d",
        resampling(1),
    ),
    ("upsample_linear1d", resampling(2)),
    (
        "upsample_bilinear2d _upsample_bilinear2d_aa grid_sampler grid_sampler_2d affine_grid_generator",
        resampling(4),
    ),
    ("upsample_trilinear3d grid_sampler_3d", resampling(8)),
    // A region's bin is the mean of four bilinear samples, as detectors usually set it.
    (
        "upsample_bicubic2d _upsample_bicubic2d_aa torchvision.roi_align torchvision.roi_pool torchvision.ps_roi_align \
         torchvision.ps_roi_pool",
        resampling(16),
    ),
];

const fn resampling(taps: u8) -> super::Rule {
    Is(Op::Copy(Movement::Resize { taps }))
}

/// One number stands for all axes.
fn per_axis(mut list: Vec<i64>, axes: usize) -> Vec<i64> {
    if let [only] = list[..] {
        list.resize(axes, only);
    }
    list
}

fn window(call: &Call<'_, '_>, filter: &Tensor) -> Result<Window> {
    ensure!(filter.rank() > 2, "a filter of shape {filter} has no window");
    let listed = |name| per_axis(call.ints(name), filter.rank() - 2);
    let padding = match call.text("padding") {
        Some("same") => Padding::Same,
        _ => Padding::Explicit(listed("padding").into_iter().map(|amount| (amount, amount)).collect()),
    };
    let size = filter.shape[2..].iter().map(|&size| size as i64).collect();
    Ok(Window {
        size,
        strides: listed("stride"),
        dilations: listed("dilation"),
        padding,
        ..Window::default()
    })
}

/// The convolution from `x` to `y`, either of which may lack the batch axis.
fn conv_between(call: &Call<'_, '_>, [x, filter, y]: [&Tensor; 3], transposed: bool) -> Result<Op> {
    let window = window(call, filter)?;
    let batched = |x: &Tensor| {
        if x.rank() < filter.rank() {
            x.with_shape([&[1], &x.shape[..]].concat())
        } else {
            x.like()
        }
    };
    let (x, y) = (batched(x), batched(y));
    let lowered = if transposed {
        let sizes = window.transposed_sizes(
            x.shape.get(2..).unwrap_or_default(),
            &per_axis(call.ints("output_padding"), window.size.len()),
        )?;
        let groups = shape_from(&[call.int_or("groups", 1)])?[0];
        rules::conv_transposed(&x, &window, groups, filter.shape[1].saturating_mul(groups), &sizes)?
    } else {
        rules::conv(&x, &window, filter.shape[1], filter.shape[0])?
    };
    let found = &lowered.outputs[0];
    ensure!(
        found.shape == y.shape || call.is_dynamic(),
        "the convolution gives shape {found}, but the file has {y}"
    );
    Ok(lowered.op)
}

fn conv(call: &Call<'_, '_>, transposed: bool) -> Result<Op> {
    let y = call.output()?;
    let mut op = conv_between(call, [call.input(0)?, call.input(1)?, y], transposed)?;
    if let (Op::Conv(conv), Some(strides)) = (&mut op, call.output_strides()) {
        conv.channels_last =
            y.rank() > 3 && conv.out_pixels > 1 && strides::innermost_axis(&y.shape, &strides) == Some(1);
    }
    Ok(op)
}

/// One node gives the gradients of both the input and the filter, which is the work of twice the batch.
fn conv_gradients(call: &mut Call<'_, '_>) -> Result<Op> {
    let mut op = conv_between(
        call,
        [call.input(1)?, call.input(2)?, call.input(0)?],
        call.flag("transposed"),
    )?;
    if let (Op::Conv(conv), &[input, filter, _]) = (&mut op, &call.ints("output_mask")[..]) {
        conv.batch = conv
            .batch
            .saturating_mul(u64::from(input != 0) + u64::from(filter != 0));
        conv.result = if filter != 0 {
            ConvResult::Filter
        } else {
            ConvResult::Input
        };
    }
    Ok(op)
}

fn deformed_conv(call: &mut Call<'_, '_>) -> Result<Op> {
    let filter = call.input(1)?;
    let pair = |name: &str, default| ["h", "w"].map(|axis| call.int_or(&format!("{name}_{axis}"), default));
    let window = Window {
        strides: pair("stride", 1).into(),
        dilations: pair("dilation", 1).into(),
        padding: Padding::Explicit(pair("pad", 0).map(|amount| (amount, amount)).into()),
        ..window(call, filter)?
    };
    call.agreed(rules::conv(call.input(0)?, &window, filter.shape[1], filter.shape[0])?)
}

fn pool(call: &Call<'_, '_>, axes: usize, is_max: bool) -> Result<Op> {
    Ok(Op::Pool(Pool {
        is_max,
        taps: product(&shape_from(&per_axis(call.ints("kernel_size"), axes))?),
    }))
}

fn adaptive_pool(call: &Call<'_, '_>, is_max: bool) -> Result<Op> {
    let sizes = call.ints("output_size");
    if !is_max && !sizes.is_empty() && sizes.iter().all(|&size| size == 1) {
        return Ok(Op::Reduce(Reduction::Mean));
    }
    let (read, written) = (call.input(0)?.elements(), call.output()?.elements());
    Ok(Op::Pool(Pool {
        is_max,
        taps: read.max(written).div_ceil(read.min(written).max(1)),
    }))
}

fn batch_norm(call: &Call<'_, '_>, training: bool) -> Result<Op> {
    call.agreed(rules::batch_norm(call.input(0)?, 1, training)?)
}

fn trailing_norm(call: &Call<'_, '_>, kind: NormKind) -> Result<Op> {
    let axes = call
        .source
        .argument("normalized_shape")
        .map_or(1, |shape| shape.items().len());
    call.agreed(rules::norm_from(kind, call.input(0)?, -(axes as i64))?)
}

fn group_norm(call: &Call<'_, '_>, groups: i64) -> Result<Op> {
    let x = call.input(0)?;
    ensure!(groups > 0, "it has {groups} groups");
    call.agreed(rules::norm(
        NormKind::Layer,
        x,
        x.elements() / x.dim(0)?.max(1) / groups as u64,
    ))
}

fn weight_norm(call: &mut Call<'_, '_>) -> Result<Op> {
    let direction = call.input(0)?;
    call.agreed(rules::norm(
        NormKind::Rms,
        direction,
        direction.elements() / call.input(1)?.elements().max(1),
    ))
}
