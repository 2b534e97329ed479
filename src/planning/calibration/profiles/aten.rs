//! The kernels that a PyTorch op runs, from the operands that the profiler records.

use serde::Deserialize;
use serde_json::Value;

use super::ops;
use crate::graph::rules::{self, Lowered, Padding, Window};
use crate::graph::{Conv, ConvResult, DType, MOST_AXES, NormKind, Op, Tensor};
use crate::planning::calibration::rows::conv_step;
use crate::planning::calibration::sample::SampledKernel;

/// Parallel lists, with one entry for each argument of the op.
pub struct Operands<'a> {
    pub dims: &'a [Value],
    pub types: &'a [String],
    pub strides: &'a [Value],
    pub scalars: &'a [String],
    pub uses_tf32: bool,
}

impl Operands<'_> {
    fn tensor(&self, index: usize) -> Option<Tensor> {
        let dtype = match self.types.get(index)?.trim_start_matches("c10::") {
            "float" if self.uses_tf32 => DType::Tf32,
            name => name.parse().ok().filter(|dtype: &DType| dtype.is_float())?,
        };
        let shape = Vec::<u64>::deserialize(self.dims.get(index)?).ok()?;
        (shape.len() <= MOST_AXES).then(|| Tensor::new(dtype, shape))
    }

    fn tensors(&self) -> Vec<Tensor> {
        (0..self.types.len()).filter_map(|index| self.tensor(index)).collect()
    }

    /// A scalar or a list, with `True` as 1.
    fn numbers(&self, index: usize) -> Option<Vec<i64>> {
        let number = |text: &str| match text.trim() {
            "True" => Some(1),
            "False" => Some(0),
            digits => digits.parse::<i32>().ok().map(i64::from),
        };
        self.scalars
            .get(index)?
            .trim_matches(['[', ']'])
            .split(',')
            .map(number)
            .collect()
    }

    fn number(&self, index: usize) -> Option<i64> {
        self.numbers(index)?.first().copied()
    }

    /// A window whose strides, padding and dilations are the arguments from `first` on.
    fn window(&self, size: Vec<i64>, first: usize) -> Option<Window> {
        let each_axis = |index| {
            Some(
                self.numbers(index)?
                    .into_iter()
                    .cycle()
                    .take(size.len())
                    .collect::<Vec<_>>(),
            )
        };
        let padding = Padding::Explicit(
            each_axis(first + 1)?
                .into_iter()
                .map(|amount| (amount, amount))
                .collect(),
        );
        Some(Window {
            strides: each_axis(first)?,
            dilations: each_axis(first + 2)?,
            padding,
            size,
            ..Window::default()
        })
    }

    /// The forward convolution of arguments `data` and `data + 1`, unless it is transposed.
    fn conv(&self, data: usize, strides: usize) -> Option<(Conv, DType)> {
        let (x, filter) = (self.tensor(data)?, self.tensor(data + 1)?);
        let ([out_channels, per_group, size @ ..], 0) = (&filter.shape[..], self.number(strides + 3)?) else {
            return None;
        };
        let window = self.window(
            size.iter()
                .map(|&size| i64::from(i32::try_from(size).unwrap_or(0)))
                .collect(),
            strides,
        )?;
        let Op::Conv(conv) = rules::conv(&x, &window, *per_group, *out_channels).ok()?.op else {
            return None;
        };
        let channels_last = self.strides.get(data).is_some_and(|strides| strides[1] == 1);
        Some((Conv { channels_last, ..*conv }, x.dtype))
    }
}

/// `None` for an op that is not known, or whose operands were not recorded.
pub fn steps(name: &str, operands: &Operands<'_>) -> Option<Vec<SampledKernel>> {
    let name = ops::plain_name(name.strip_prefix("aten::")?);
    let one = |lowered: crate::Result<Lowered>, inputs: Vec<Tensor>| {
        let lowered = lowered.ok()?;
        Some(vec![SampledKernel::new(
            lowered.op.clone(),
            inputs,
            lowered.into_tensor(),
        )])
    };
    let product = |first| {
        one(
            rules::matmul(&operands.tensor(first)?, &operands.tensor(first + 1)?, false, false),
            vec![operands.tensor(first)?, operands.tensor(first + 1)?],
        )
    };
    let attention = |causal| {
        let [query, key, value] = [operands.tensor(0)?, operands.tensor(1)?, operands.tensor(2)?];
        one(
            rules::attention(&query, &key, &value, operands.number(causal)? == 1),
            vec![query, key, value],
        )
    };
    match name.as_str() {
        "mm" | "bmm" => product(0),
        "addmm" | "addmmactivation" | "baddbmm" => product(1),
        "convolution" => operands.conv(0, 3).map(|(conv, dtype)| vec![conv_step(conv, dtype)]),
        "convolutionbackward" => {
            let ((conv, dtype), wanted) = (operands.conv(1, 4)?, operands.numbers(10)?);
            let results = [ConvResult::Input, ConvResult::Filter]
                .into_iter()
                .zip(wanted)
                .filter(|&(_, wanted)| wanted == 1);
            Some(
                results
                    .map(|(result, _)| conv_step(Conv { result, ..conv }, dtype))
                    .collect(),
            )
        }
        "scaleddotproductflashattention" | "scaleddotproductflashattentionforcpu" => attention(4),
        "scaleddotproductefficientattention" | "scaleddotproductcudnnattention" => attention(6),
        "batchnorm" => {
            let x = operands.tensor(0)?;
            one(rules::batch_norm(&x, 1, operands.number(5)? == 1), vec![x])
        }
        "maxpool2d" | "maxpool2dwithindices" => {
            let x = operands.tensor(0)?;
            one(
                rules::pool(&x, &operands.window(operands.numbers(1)?, 2)?, true),
                vec![x],
            )
        }
        "softmax" | "logsoftmax" => {
            let x = operands.tensor(0)?;
            one(rules::softmax(&x, operands.number(1).unwrap_or(-1)), vec![x])
        }
        "nativelayernorm" => {
            let (x, axes) = (
                operands.tensor(0)?,
                operands.numbers(1).map_or(1, |shape| shape.len() as i64),
            );
            one(rules::norm_from(NormKind::Layer, &x, -axes), vec![x])
        }
        _ => ops::step(&name, &operands.tensors()).map(|step| vec![step]),
    }
}
