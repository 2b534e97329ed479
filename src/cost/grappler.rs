//! The cost model of TensorFlow's Grappler, quirks included. It goes by TensorFlow's op names and attributes.

use super::{Cost, Estimator, Kernel};
use crate::cluster::Device;
use crate::graph::{DType, Op, Tensor};
use crate::units::Picos;

/// Ops that cost one nanosecond on any device.
const FLAT: &str = "Placeholder Identity IdentityN RefIdentity StopGradient PreventGradient Reshape Shape ShapeN \
    Size Rank Switch Merge Enter Exit NextIteration _Send _Recv Const VariableV2 VarHandleOp ReadVariableOp Variable \
    AutoReloadVariable _VarHandlesOp _ReadVariablesOp";

/// Operations per element, as the Eigen library of TensorFlow 2.22's x86-64 wheel rates them.
const WEIGHTS: [(f64, &str); 12] = [
    (
        1.0,
        "Add AddV2 Sub Mul Neg Square BiasAdd Maximum Minimum Relu Relu6 ReluGrad Cast Ceil Floor Round Rint Erf \
        Erfc Lgamma InvGrad Equal NotEqual ApproximateEqual Less LessEqual Greater GreaterEqual LogicalAnd LogicalOr \
        LogicalNot Select SelectV2 Where Sum Prod Max Min All ArgMax TopKV2 Dequantize QuantizedAdd QuantizedBiasAdd \
        QuantizedMul",
    ),
    (2.0, "SquaredDifference"),
    (3.0, "Sign"),
    (4.0, "Inv Reciprocal QuantizeV2"),
    (
        5.0,
        "Rsqrt Sin Cos Tan Asin Acos Atan QuantizeAndDequantizeV2 QuantizeAndDequantizeV4",
    ),
    (8.0, "Sqrt Mod FloorMod TruncateMod"),
    (14.0, "Div RealDiv FloorDiv TruncateDiv"),
    (19.0, "Atan2"),
    (34.0, "Exp Expm1"),
    (36.0, "Tanh"),
    (40.0, "Sigmoid QuantizedSigmoid"),
    (50.0, "Log Log1p"),
];

#[derive(Debug, Clone, Copy)]
enum Class {
    Flat,
    ElementWise(f64),
}

static CLASSES: std::sync::LazyLock<rustc_hash::FxHashMap<&str, Class>> = std::sync::LazyLock::new(|| {
    let weighted = WEIGHTS
        .iter()
        .flat_map(|&(weight, ops)| ops.split_whitespace().map(move |op| (op, Class::ElementWise(weight))));
    FLAT.split_whitespace()
        .map(|op| (op, Class::Flat))
        .chain(weighted)
        .collect()
});

#[derive(Debug, Clone, Copy)]
pub struct Grappler;

impl Estimator for Grappler {
    fn estimate(&self, kernel: &Kernel<'_>, device: &Device) -> Cost {
        let node = View(kernel);
        let cost = match (CLASSES.get(kernel.op()), kernel.op()) {
            (Some(Class::Flat), _) => Cost::sequential(Picos::from_nanos(1), Picos::ZERO),
            (_, "NoOp" | "GuaranteeConst") => Cost::default(),
            (class, _) => {
                let (operations, bytes) = match class {
                    Some(Class::ElementWise(weight)) => (weight * node.broadcast_elements(), node.io()),
                    _ => node.formula().unwrap_or_else(|| (0.0, node.io())),
                };
                let ratings = device
                    .entry
                    .tensorflow
                    .as_ref()
                    .and_then(|properties| properties.ratings().ok());
                let sheet = || (device.flops_per_second(DType::Fp32) / 1e9, device.bandwidth / 1e9);
                let (gigaops, gigabytes) = ratings.map_or_else(sheet, |ratings| (ratings.gigaops, ratings.gigabytes));
                let nanos = |amount: f64, rate: f64| Picos::from_nanos((amount / rate).ceil() as u64);
                Cost::sequential(nanos(operations, gigaops), nanos(bytes, gigabytes))
            }
        };
        let runs = kernel.node.attributes().int("_execution_count").unwrap_or(1);
        cost.with_total(cost.total * runs.max(1) as u64)
    }
}

/// Grappler gives a whole byte to each element of a narrower type.
pub fn grappler_bytes(tensor: &Tensor) -> u64 {
    tensor.elements().saturating_mul(tensor.dtype.bytes(1))
}

fn bytes(tensor: &Tensor) -> f64 {
    grappler_bytes(tensor) as f64
}

fn elements(tensor: &Tensor) -> f64 {
    tensor.elements() as f64
}

/// An image under a window, with the output size recomputed as Grappler does: dilation plays no part.
struct Windowed {
    batch: f64,
    channels: f64,
    pixels: f64,
    width: f64,
    out_height: f64,
    out_pixels: f64,
    window: [f64; 2],
    strides: [f64; 2],
}

impl Windowed {
    fn taps(&self) -> f64 {
        self.window[0] * self.window[1]
    }

    fn overlaps(&self) -> bool {
        self.window[0] > self.strides[0] || self.window[1] > self.strides[1]
    }
}

struct View<'a>(&'a Kernel<'a>);

impl View<'_> {
    fn inputs(&self) -> impl Iterator<Item = &Tensor> {
        self.0.node.inputs.iter().map(|&value| &self.0.graph[value].tensor)
    }

    fn input(&self, index: usize) -> Option<&Tensor> {
        self.inputs().nth(index)
    }

    fn output(&self) -> Option<&Tensor> {
        self.0.node.outputs.first().map(|&value| &self.0.graph[value].tensor)
    }

    fn io(&self) -> f64 {
        self.0
            .node
            .inputs
            .iter()
            .chain(&self.0.node.outputs)
            .map(|&value| bytes(&self.0.graph[value]))
            .sum()
    }

    /// Grappler takes the largest size along each axis, even of inputs that do not broadcast, such as a list of axes.
    fn broadcast_elements(&self) -> f64 {
        let mut shape = crate::graph::Shape::new();
        for input in self.inputs() {
            shape.resize(shape.len().max(input.rank()), 1);
            for (size, &own) in shape.iter_mut().zip(input.shape.iter().rev()) {
                *size = if *size == 1 || own == 1 {
                    *size * own
                } else {
                    own.max(*size)
                };
            }
        }
        self.inputs()
            .chain(self.output())
            .map(elements)
            .fold(crate::graph::product(&shape) as f64, f64::max)
    }

    /// Operations and bytes, for an op that has a formula.
    fn formula(&self) -> Option<(f64, f64)> {
        let (io, attributes) = (self.io(), self.0.node.attributes());
        Some(match self.0.op() {
            "AddN" => ((self.inputs().count() - 1) as f64 * self.broadcast_elements(), io),
            "MatMul" | "SparseMatMul" | "QuantizedMatMul" | "QuantizedMatMulV2" | "BatchMatMul" | "BatchMatMulV2" => {
                (self.product()?, io)
            }
            "Einsum" | "XlaEinsum" if self.is_plain_einsum()? => (self.product()?, io),
            "SparseTensorDenseMatMul" => {
                let dense = self.input(3)?;
                let products = elements(self.input(1)?) * *dense.shape.get(1)? as f64;
                (2.0 * products, io - bytes(dense) + products * dense.dtype.width())
            }
            "Conv2D" | "DepthwiseConv2dNative" => self.convolution(self.input(0)?, self.input(1)?)?,
            "Conv2DBackpropInput" | "DepthwiseConv2dNativeBackpropInput" => {
                self.convolution(self.output()?, self.input(1)?)?
            }
            "Conv2DBackpropFilter" | "DepthwiseConv2dNativeBackpropFilter" => {
                self.convolution(self.input(0)?, self.output()?)?
            }
            "MaxPool" | "AvgPool" | "MaxPoolGrad" | "AvgPoolGrad" => self.pool()?,
            "FusedBatchNorm" => {
                let (x, scale) = (self.input(0)?, self.input(1)?);
                match attributes.int("is_training") {
                    Some(0) => (2.0 * elements(x), 2.0 * bytes(x) + 4.0 * bytes(scale)),
                    _ => (
                        4.0 * elements(x) + 11.0 * elements(scale),
                        3.0 * bytes(x) + 6.0 * bytes(scale),
                    ),
                }
            }
            "FusedBatchNormGrad" => {
                let (x, scale) = (self.input(1)?, self.input(2)?);
                (
                    11.0 * elements(x) + 10.0 * elements(scale),
                    4.0 * bytes(x) + 4.0 * bytes(scale),
                )
            }
            "Softmax" => (
                36.0 * elements(self.input(0)?) + 4.0 * *self.input(0)?.shape.first()? as f64,
                io,
            ),
            "Gather" | "GatherV2" | "GatherNd" => (
                elements(self.output()?),
                2.0 * bytes(self.output()?) + elements(self.input(1)?),
            ),
            "Slice" | "StridedSlice" => (
                elements(self.output()?),
                2.0 * bytes(self.output()?) + self.inputs().skip(1).map(elements).sum::<f64>(),
            ),
            "ScatterAdd" | "ScatterSub" | "ScatterMul" | "ScatterDiv" | "ScatterMin" | "ScatterMax"
            | "ScatterUpdate" => {
                let (target, indices, updates) = (self.input(0)?, self.input(1)?, self.input(2)?);
                let touched = elements(indices) * crate::graph::product(target.shape.get(1..)?) as f64;
                (
                    touched,
                    2.0 * touched * target.dtype.width() + bytes(indices) + bytes(updates),
                )
            }
            "AssignVariableOp" => (0.0, io),
            "AssignAddVariableOp" | "AssignSubVariableOp" => (elements(self.input(1)?), io),
            "ResizeBilinear" => {
                let [_, height, width, _] = self.output()?.dims().ok()?;
                let per_line = if attributes.flag("half_pixel_centers") {
                    12.0
                } else {
                    10.0
                };
                (9.0 * elements(self.output()?) + per_line * (height + width) as f64, io)
            }
            "CropAndResize" => {
                let [boxes, height, width, _] = self.output()?.dims().ok()?.map(|dim| dim as f64);
                let [row, pixel, element] = if attributes.text("method") == Some("nearest") {
                    [4.0, 6.0, 1.0]
                } else {
                    [7.0, 7.0, 13.0]
                };
                (
                    boxes * (28.0 + row * height + pixel * height * width) + element * elements(self.output()?),
                    io,
                )
            }
            _ => return None,
        })
    }

    fn product(&self) -> Option<f64> {
        if let Op::Contract(product) = &self.0.node.op {
            Some(product.flops())
        } else {
            None
        }
    }

    /// Whether the equation is one that Grappler can turn into a batched product.
    fn is_plain_einsum(&self) -> Option<bool> {
        let (left, result) = self.0.node.attributes().text("equation")?.split_once("->")?;
        let [a, b] = <[&str; 2]>::try_from(left.split(',').collect::<Vec<_>>()).ok()?;
        let is_plain = |term: &str, other: &str| {
            let is_shared = |letter: char| other.contains(letter) || result.contains(letter);
            term.len() >= 2
                && term
                    .chars()
                    .all(|letter| letter != '.' && term.matches(letter).count() == 1 && is_shared(letter))
        };
        Some(is_plain(a, b) && is_plain(b, a))
    }

    fn is_channels_first(&self) -> bool {
        self.0.node.attributes().text("data_format") == Some("NCHW")
    }

    /// The two spatial entries of a list in the image's own layout.
    fn spatial(&self, list: &[f64]) -> Option<[f64; 2]> {
        let first = if self.is_channels_first() { 2 } else { 1 };
        list.get(first..first + 2)?.try_into().ok()
    }

    fn spatial_attribute(&self, key: &str) -> Option<[f64; 2]> {
        self.spatial(
            &self
                .0
                .node
                .attributes()
                .ints(key)?
                .iter()
                .map(|&size| size as f64)
                .collect::<Vec<_>>(),
        )
    }

    fn windowed(&self, image: &Tensor, window: [f64; 2]) -> Option<Windowed> {
        let dims = image.dims::<4>().ok()?.map(|dim| dim as f64);
        let (sizes, strides) = (self.spatial(&dims)?, self.spatial_attribute("strides")?);
        let out = |axis: usize| match self.0.node.attributes().text("padding") {
            Some("VALID") => ((sizes[axis] - window[axis] + strides[axis]) / strides[axis]).trunc(),
            _ => (sizes[axis] / strides[axis]).ceil(),
        };
        let pixels = sizes[0] * sizes[1];
        let channels = dims[if self.is_channels_first() { 1 } else { 3 }];
        Some(Windowed {
            batch: dims[0],
            channels,
            pixels,
            width: sizes[1],
            out_height: out(0),
            out_pixels: out(0) * out(1),
            window,
            strides,
        })
    }

    fn convolution(&self, image: &Tensor, filter: &Tensor) -> Option<(f64, f64)> {
        if self.inputs().any(|input| input.elements() == 0) {
            return Some((0.0, 0.0));
        }
        let [height, width, depth, count] = filter.dims().ok()?.map(|dim| dim as f64);
        let image = self.windowed(image, [height, width])?;
        let reads_all = self.0.op().starts_with("Depthwise") || depth == 1.0;
        let depth = if reads_all { image.channels.max(depth) } else { depth };
        Some((
            2.0 * image.batch * image.out_pixels * image.taps() * depth * count,
            self.io(),
        ))
    }

    fn pool(&self) -> Option<(f64, f64)> {
        let op = self.0.op();
        let x = if op == "AvgPoolGrad" {
            self.output()?
        } else {
            self.input(0)?
        };
        let image = self.windowed(x, self.spatial_attribute("ksize")?)?;
        let (planes, taps) = (image.batch * image.channels, image.taps());
        Some(match op {
            "MaxPoolGrad" => {
                let scattered = image.pixels * if image.overlaps() { 2.0 } else { 1.0 };
                (
                    planes * (image.out_pixels * (taps - 1.0) + scattered),
                    2.0 * bytes(x) + bytes(self.input(2)?),
                )
            }
            "AvgPoolGrad" => (
                planes * (image.pixels + image.out_pixels * if image.overlaps() { taps + 1.0 } else { 1.0 }),
                self.io(),
            ),
            _ => {
                let skips_rows = image.window[0] < image.strides[0];
                let read = if skips_rows {
                    planes * image.width * image.window[0] * image.out_height * x.dtype.width()
                } else {
                    bytes(x)
                };
                let per_window = if op == "MaxPool" { (taps - 1.0).max(1.0) } else { taps };
                (planes * image.out_pixels * per_window, read + bytes(self.output()?))
            }
        })
    }
}
