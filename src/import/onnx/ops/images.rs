//! Convolutions, pools and resampling.

use super::Rule::With;
use super::arrays::axes_for;
use super::{Call, Row};
use crate::error::{Result, bail, ensure};
use crate::graph::rules::{self, Padding, Window};
use crate::graph::{Attributes, DType, Lowered, Op, Pool, Reduction, Tensor, product, shape_from};

pub const ROWS: &[Row] = &[
    (
        "Conv ms.FusedConv ms.NhwcConv ms.NhwcFusedConv",
        With(|call| conv(call, 1)),
    ),
    (
        "DeformConv",
        With(|call| {
            call.lead(&[0, 1, 3]);
            conv(call, 1)
        }),
    ),
    ("ConvTranspose", With(conv_transposed)),
    (
        "MaxPool ms.NhwcMaxPool",
        With(|call| {
            let pooled = pool(call, true)?;
            let indices = pooled.outputs[0].with_dtype(DType::Int64);
            Ok(pooled.and(indices))
        }),
    ),
    (
        "AveragePool LpPool ms.QLinearAveragePool",
        With(|call| pool(call, false)),
    ),
    (
        "GlobalAveragePool ms.QLinearGlobalAveragePool",
        With(|call| global_pool(call, Reduction::Mean)),
    ),
    ("GlobalMaxPool", With(|call| global_pool(call, Reduction::Max))),
    ("GlobalLpPool", With(|call| global_pool(call, Reduction::Other))),
    ("MaxUnpool", With(unpool)),
    (
        "LRN",
        With(|call| {
            Ok(Lowered::new(
                Op::Pool(Pool {
                    is_max: false,
                    taps: call.count("size", None)?,
                }),
                call.input(0)?.like(),
            ))
        }),
    ),
    ("Resize Upsample", With(resize)),
    ("GridSample ms.GridSample", With(grid_sample)),
    ("AffineGrid", With(affine_grid)),
    (
        "RoiAlign",
        With(|call| {
            let sizes = [
                call.count("output_height", Some(1))?,
                call.count("output_width", Some(1))?,
            ];
            // An adaptive number of samples is taken as 2 x 2.
            let samples = Some(call.int_or("sampling_ratio", 0))
                .filter(|&ratio| ratio > 0)
                .map_or(2, |ratio| ratio.min(7));
            regions(call, &sizes, (4 * samples * samples) as u8)
        }),
    ),
    (
        "MaxRoiPool",
        With(|call| {
            regions(
                call,
                &shape_from(call.attributes().need("pooled_shape", Attributes::ints)?)?,
                4,
            )
        }),
    ),
    ("Col2Im", With(columns_to_image)),
];

fn is_channels_last(call: &Call<'_>) -> bool {
    call.flag("channels_last") || call.op().starts_with("Nhwc")
}

fn window(call: &Call<'_>, size: Vec<i64>) -> Result<Window> {
    let list = |key| call.attributes().ints(key).unwrap_or_default().to_vec();
    let padding = match call.attributes().text("auto_pad") {
        Some("SAME_UPPER" | "SAME_LOWER") => Padding::Same,
        Some("VALID") => Padding::Valid,
        _ => {
            let pads = list("pads");
            ensure!(
                pads.is_empty() || pads.len() == 2 * size.len(),
                "{} pads do not suit {} axes",
                pads.len(),
                size.len()
            );
            let (before, after) = pads.split_at(pads.len() / 2);
            Padding::Explicit(before.iter().copied().zip(after.iter().copied()).collect())
        }
    };
    let (round_up, channels_last) = (call.flag("ceil_mode"), is_channels_last(call));
    Ok(Window {
        size,
        strides: list("strides"),
        dilations: list("dilations"),
        padding,
        round_up,
        channels_last,
    })
}

fn pool_window(call: &Call<'_>) -> Result<Window> {
    window(call, call.attributes().need("kernel_shape", Attributes::ints)?.to_vec())
}

/// A filter's two channel counts, and its window.
fn filter(call: &Call<'_>, index: usize) -> Result<(u64, u64, Window)> {
    let weights = call.input(index)?;
    let (first, second, size) = match &weights.shape[..] {
        [first, size @ .., second] if call.op() == "NhwcConv" || call.op() == "NhwcFusedConv" => (first, second, size),
        [first, second, size @ ..] => (first, second, size),
        _ => bail!("shape {weights} is not that of a filter"),
    };
    Ok((
        *first,
        *second,
        window(call, size.iter().map(|&size| size as i64).collect())?,
    ))
}

/// A convolution of input 0 by the filter in input `index`.
pub fn conv(call: &Call<'_>, index: usize) -> Result<Lowered> {
    let (x, (filters, channels, window)) = (call.input(0)?, filter(call, index)?);
    let wanted = channels.saturating_mul(call.count("group", Some(1))?);
    ensure!(
        x.dim(if window.channels_last { -1 } else { 1 })? == wanted,
        "shape {x} should have {wanted} channels"
    );
    check_bias(call, filters)?;
    rules::conv(x, &window, channels, filters)
}

fn check_bias(call: &Call<'_>, filters: u64) -> Result<()> {
    let bias = match call.op() {
        "ConvInteger" => None,
        "QLinearConv" => call.optional(8),
        "DeformConv" => call.optional(3),
        _ => call.optional(2),
    };
    bias.map_or(Ok(()), |bias| rules::check_per_channel(bias, filters))
}

fn conv_transposed(call: &mut Call<'_>) -> Result<Lowered> {
    let (x, (channels, per_group, window)) = (call.input(0)?, filter(call, 1)?);
    ensure!(x.dim(1)? == channels, "shape {x} should have {channels} channels");
    let sizes = match call
        .attributes()
        .ints("output_shape")
        .filter(|sizes| sizes.len() >= window.size.len())
    {
        Some(sizes) => shape_from(&sizes[sizes.len() - window.size.len()..])?,
        None => window.transposed_sizes(
            &x.shape[2..],
            call.attributes().ints("output_padding").unwrap_or_default(),
        )?,
    };
    let groups = call.count("group", Some(1))?;
    check_bias(call, per_group.saturating_mul(groups))?;
    rules::conv_transposed(x, &window, groups, per_group.saturating_mul(groups), &sizes)
}

fn pool(call: &Call<'_>, is_max: bool) -> Result<Lowered> {
    rules::pool(call.input(0)?, &pool_window(call)?, is_max)
}

fn global_pool(call: &Call<'_>, kind: Reduction) -> Result<Lowered> {
    let (x, shift) = (call.input(0)?, i64::from(is_channels_last(call)));
    rules::reduce(
        kind,
        x,
        Some(&(2 - shift..x.rank() as i64 - shift).collect::<Vec<_>>()),
        true,
    )
}

/// The batch and channels of `x`, with other spatial sizes.
fn with_sizes(x: &Tensor, sizes: &[u64]) -> Result<Tensor> {
    Ok(x.with_shape([&[x.dim(0)?, x.dim(1)?], sizes].concat()))
}

fn unpool(call: &mut Call<'_>) -> Result<Lowered> {
    let x = call.input(0)?;
    Ok(rules::scatter(&match call.optional(2) {
        Some(_) => x.with_shape(call.shape(2)?),
        None => with_sizes(
            x,
            &pool_window(call)?.transposed_sizes(x.shape.get(2..).unwrap_or_default(), &[])?,
        )?,
    }))
}

/// The source elements that are blended into each result, when this many axes are resampled.
fn taps(mode: &str, axes: usize) -> u8 {
    let per_axis: u8 = if mode.contains("cubic") {
        4
    } else {
        1 + u8::from(mode.contains("linear"))
    };
    per_axis.saturating_pow(axes as u32)
}

fn resize(call: &mut Call<'_>) -> Result<Lowered> {
    let has_sizes = call.optional(3).is_some_and(|sizes| sizes.elements() > 0);
    let sizes = has_sizes.then(|| call.open_ints(3)).transpose()?;
    let (x, axes) = (call.input(0)?, call.attributes().ints("axes"));
    let mut shape = x.shape.clone();
    if let Some(sizes) = sizes {
        let sizes = crate::graph::shape_from(&sizes)?;
        let axes = axes_for(x, axes, sizes.len(), 1)?;
        let ratios = axes
            .iter()
            .zip(&sizes)
            .map(|(&axis, &size)| size as f64 / x.shape[axis] as f64);
        let common = match call.attributes().text("keep_aspect_ratio_policy") {
            Some("not_larger") => ratios.reduce(f64::min),
            Some("not_smaller") => ratios.reduce(f64::max),
            _ => None,
        };
        for (&axis, &size) in axes.iter().zip(&sizes) {
            shape[axis] = common.map_or(size, |ratio| (ratio * x.shape[axis] as f64).round() as u64);
        }
    } else {
        let scales = match call.attributes().floats("scales") {
            Some(scales) => scales,
            None => call.numbers(if call.opset() < 11 || call.op() == "Upsample" {
                1
            } else {
                2
            })?,
        };
        for (axis, &scale) in axes_for(x, axes, scales.len(), 1)?.into_iter().zip(scales) {
            ensure!(scale > 0.0, "a scale of {scale} is not above 0");
            // Runtimes multiply in single precision, which decides where the product is cut.
            shape[axis] = if scale == 1.0 {
                x.shape[axis]
            } else {
                (x.shape[axis] as f32 * scale as f32) as u64
            };
        }
    }
    let changed = shape.iter().zip(&x.shape).filter(|(new, old)| new != old).count();
    Ok(rules::resize(
        x,
        &shape,
        taps(call.attributes().text("mode").unwrap_or("nearest"), changed),
    ))
}

fn grid_sample(call: &mut Call<'_>) -> Result<Lowered> {
    let (x, grid) = (call.input(0)?, call.input(1)?);
    let [_, sizes @ .., _] = &grid.shape[..] else {
        bail!("shape {grid} is not that of a grid")
    };
    let taps = taps(call.attributes().text("mode").unwrap_or("linear"), sizes.len());
    Ok(rules::resize(x, &with_sizes(x, sizes)?.shape, taps))
}

fn affine_grid(call: &mut Call<'_>) -> Result<Lowered> {
    let size = call.shape(1)?;
    let [batch, _, sizes @ ..] = &size[..] else {
        bail!("{size:?} is not the size of an image")
    };
    Ok(rules::fill(
        call.input(0)?.dtype,
        &[&[*batch], sizes, &[sizes.len() as u64]].concat(),
        None,
    ))
}

/// One small image for each region in input 1.
fn regions(call: &Call<'_>, sizes: &[u64], taps: u8) -> Result<Lowered> {
    let x = call.input(0)?;
    Ok(rules::resize(
        x,
        &[&[call.input(1)?.dim(0)?, x.dim(1)?], sizes].concat(),
        taps,
    ))
}

fn columns_to_image(call: &mut Call<'_>) -> Result<Lowered> {
    let mut image = with_sizes(call.input(0)?, &call.shape(1)?)?;
    image.shape[1] /= product(&call.shape(2)?).max(1);
    Ok(rules::scatter(&image))
}
