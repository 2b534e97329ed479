//! Convolutions and pools.

use super::Lowered;
use crate::error::{Result, bail, ensure};
use crate::graph::{Conv, ConvResult, Op, Pool, Shape, Tensor, product, shape_from};

#[derive(Debug, Clone, Default)]
pub enum Padding {
    #[default]
    Valid,
    /// Whatever makes the output `ceil(input / stride)`.
    Same,
    /// `(before, after)` for each spatial axis.
    Explicit(Vec<(i64, i64)>),
}

/// A sliding window over the spatial axes. Empty strides or dilations mean 1.
#[derive(Debug, Clone, Default)]
pub struct Window {
    pub size: Vec<i64>,
    pub strides: Vec<i64>,
    pub dilations: Vec<i64>,
    pub padding: Padding,
    /// A last, partial window counts, provided that it starts inside the input or its leading padding.
    pub round_up: bool,
    pub channels_last: bool,
}

/// The window along one axis.
struct Slide {
    span: i128,
    stride: i128,
    before: i128,
    after: i128,
}

/// Batch, channels and spatial sizes of an image in either layout.
struct Image {
    batch: u64,
    channels: u64,
    sizes: Shape,
}

impl Window {
    fn slide(&self, axis: usize) -> Result<Slide> {
        let or_one = |list: &[i64]| list.get(axis).copied().unwrap_or(1);
        let (size, stride, dilation) = (or_one(&self.size), or_one(&self.strides), or_one(&self.dilations));
        ensure!(
            size > 0 && stride > 0 && dilation > 0,
            "a window's size, stride and dilation must be above 0"
        );
        let (before, after) = match &self.padding {
            Padding::Explicit(amounts) => amounts.get(axis).copied().unwrap_or_default(),
            _ => (0, 0),
        };
        let span = i128::from(size - 1) * i128::from(dilation) + 1;
        Ok(Slide {
            span,
            stride: stride.into(),
            before: before.into(),
            after: after.into(),
        })
    }

    fn image(&self, x: &Tensor) -> Result<Image> {
        ensure!(
            x.rank() == self.size.len() + 2,
            "a window of {} axes does not suit shape {x}",
            self.size.len()
        );
        let mut sizes = Shape::from_slice(&x.shape[1..]);
        let channels = sizes.remove(if self.channels_last { sizes.len() - 1 } else { 0 });
        Ok(Image {
            batch: x.shape[0],
            channels,
            sizes,
        })
    }

    fn tensor(&self, like: &Tensor, image: &Image) -> Tensor {
        let mut shape = image.sizes.clone();
        shape.insert(if self.channels_last { shape.len() } else { 0 }, image.channels);
        shape.insert(0, image.batch);
        like.with_shape(shape)
    }

    /// The number of window positions along each spatial axis.
    pub fn positions(&self, input: &[u64]) -> Result<Shape> {
        let along = |(axis, &size): (usize, &u64)| {
            let (slide, size) = (self.slide(axis)?, i128::from(size));
            if matches!(self.padding, Padding::Same) {
                return Ok(((size + slide.stride - 1) / slide.stride) as u64);
            }
            let room = size + slide.before + slide.after - slide.span;
            let mut count = (room + if self.round_up { slide.stride - 1 } else { 0 }).div_euclid(slide.stride) + 1;
            count -= i128::from(self.round_up && count > 0 && (count - 1) * slide.stride >= size + slide.before);
            ensure!(
                count > 0 || size == 0,
                "a window of {} does not fit in a size of {size}",
                slide.span
            );
            Ok(u64::try_from(count.max(0)).unwrap_or(u64::MAX))
        };
        input.iter().enumerate().map(along).collect()
    }

    /// The spatial sizes that a transposed convolution makes of `input`, with `extra` added to each.
    pub fn transposed_sizes(&self, input: &[u64], extra: &[i64]) -> Result<Shape> {
        let along = |(axis, &size): (usize, &u64)| {
            let (slide, size) = (self.slide(axis)?, i128::from(size));
            let extra = i128::from(extra.get(axis).copied().unwrap_or(0));
            let grown = match self.padding {
                Padding::Same => size * slide.stride,
                _ => ((size - 1) * slide.stride).saturating_add(slide.span) - slide.before - slide.after + extra,
            };
            Ok(i64::try_from(grown).unwrap_or(i64::MAX))
        };
        shape_from(&input.iter().enumerate().map(along).collect::<Result<Vec<_>>>()?)
    }

    fn conv(&self, input: &Image, output: &Image, groups: u64, result: ConvResult) -> Result<Op> {
        ensure!(
            groups > 0 && input.channels.is_multiple_of(groups) && output.channels.is_multiple_of(groups),
            "{} input and {} output channels do not split into {groups} groups",
            input.channels,
            output.channels
        );
        Ok(Op::Conv(Box::new(Conv {
            batch: input.batch,
            in_channels: input.channels,
            out_channels: output.channels,
            groups,
            in_pixels: product(&input.sizes),
            out_pixels: product(&output.sizes),
            taps: product(&shape_from(&self.size)?),
            stride: product(&shape_from(&self.strides)?),
            channels_last: self.channels_last,
            result,
        })))
    }
}

/// A convolution whose filters each read `filter_channels` of the input's channels; that sets the groups.
pub fn conv(x: &Tensor, window: &Window, filter_channels: u64, out_channels: u64) -> Result<Lowered> {
    let input = window.image(x)?;
    if filter_channels == 0 || !input.channels.is_multiple_of(filter_channels) {
        bail!(
            "a filter over {filter_channels} channels does not suit the {} of shape {x}",
            input.channels
        );
    }
    let output = Image {
        batch: input.batch,
        channels: out_channels,
        sizes: window.positions(&input.sizes)?,
    };
    let op = window.conv(&input, &output, input.channels / filter_channels, ConvResult::Output)?;
    Ok(Lowered::new(op, window.tensor(x, &output)))
}

/// A transposed convolution of `x` to `out_channels` and the spatial `sizes`.
pub fn conv_transposed(x: &Tensor, window: &Window, groups: u64, out_channels: u64, sizes: &[u64]) -> Result<Lowered> {
    let small = window.image(x)?;
    let large = Image {
        batch: small.batch,
        channels: out_channels,
        sizes: sizes.into(),
    };
    Ok(Lowered::new(
        window.conv(&large, &small, groups, ConvResult::Input)?,
        window.tensor(x, &large),
    ))
}

pub fn pool(x: &Tensor, window: &Window, is_max: bool) -> Result<Lowered> {
    let input = window.image(x)?;
    let output = Image {
        sizes: window.positions(&input.sizes)?,
        ..input
    };
    Ok(Lowered::new(
        Op::Pool(Pool {
            is_max,
            taps: product(&shape_from(&window.size)?),
        }),
        window.tensor(x, &output),
    ))
}
