//! Which ops an Ethos-U runs, after Vela's report of supported operators.

use super::job::Reach;
use super::npu::Generation;
use crate::graph::{DType, Graph, MemoryKind, Node, Op};

const OPS: &str = "ABS ADD ARG_MAX AVERAGE_POOL_2D BATCH_MATMUL CONCATENATION CONV_2D DEPTHWISE_CONV_2D ELU EXP \
    EXPAND_DIMS FULLY_CONNECTED GELU HARD_SWISH LEAKY_RELU LOG LOGISTIC MAXIMUM MAX_POOL_2D MEAN MINIMUM MIRROR_PAD \
    MUL NEG PACK PAD PADV2 PRELU QUANTIZE REDUCE_MAX REDUCE_MIN RELU RELU6 RELU_0_TO_1 RELU_N1_TO_1 RESHAPE \
    RESIZE_BILINEAR RESIZE_NEAREST_NEIGHBOR REVERSE_V2 RSQRT SLICE SOFTMAX SPLIT SPLIT_V SQUARED_DIFFERENCE SQUEEZE \
    STRIDED_SLICE SUB SUM TANH TILE TRANSPOSE TRANSPOSE_CONV UNIDIRECTIONAL_SEQUENCE_LSTM UNPACK";
const U85_OPS: &str = "CAST DIV EQUAL GATHER GREATER GREATER_EQUAL LESS LESS_EQUAL LOGICAL_AND LOGICAL_NOT LOGICAL_OR \
    NOT_EQUAL READ_VARIABLE REDUCE_ALL REDUCE_ANY SCATTER_ND SELECT SELECT_V2";
/// Vela counts elements in 32 bits.
const MOST_ELEMENTS: u64 = 1 << 31;
const LONGEST_AXIS: u64 = 1 << 20;
/// Four weight matrices on the input, four on the state, four biases, the input and two states.
const PLAIN_LSTM_INPUTS: usize = 15;

/// Why an op stays on the CPU.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Refusal {
    Float,
    UnknownOp,
    Types,
    Sizes,
}

impl Refusal {
    pub fn reason(self) -> &'static str {
        match self {
            Self::Float => "they work on floats",
            Self::UnknownOp => "the NPU has no such op",
            Self::Types => "the NPU takes 8- and 16-bit inputs, and constant 8-bit weights",
            Self::Sizes => "their sizes, strides or options are beyond the NPU",
        }
    }
}

/// The window of a convolution or a pool, down and across, as the importer recorded it.
pub fn window(node: &Node) -> [Reach; 2] {
    let number = |key: &str, axis: usize| {
        node.attributes()
            .ints(key)
            .and_then(|ints| ints.get(axis))
            .map_or(1, |&number| number.max(1) as u64)
    };
    [0, 1].map(|axis| Reach {
        size: number("window", axis),
        stride: number("strides", axis),
        dilation: number("dilations", axis),
    })
}

pub fn check(graph: &Graph, node: &Node, generation: Generation) -> Result<(), Refusal> {
    let require = |holds: bool, refusal| if holds { Ok(()) } else { Err(refusal) };
    let is_u85 = generation == Generation::U85;
    let tensors = || node.inputs.iter().chain(&node.outputs).map(|&value| &graph[value]);
    require(!tensors().any(|tensor| tensor.dtype.is_float()), Refusal::Float)?;
    let listed = |ops: &str| ops.split_whitespace().any(|op| op == node.op_name);
    let is_known = !matches!(node.op, Op::Opaque) && !node.inputs.is_empty() && !node.outputs.is_empty();
    require(
        is_known && (listed(OPS) || (is_u85 && listed(U85_OPS))),
        Refusal::UnknownOp,
    )?;

    let allows_32_bits = is_u85 || matches!(node.op, Op::View) || listed("ADD SUB MUL ARG_MAX TRANSPOSE");
    let has_type = |dtype| match dtype {
        DType::Int8 | DType::Uint8 | DType::Int16 => true,
        DType::Int32 => allows_32_bits,
        DType::Int64 => node.op_name == "ARG_MAX",
        DType::Bool => is_u85,
        _ => false,
    };
    require(
        tensors().all(|tensor| tensor.kind == MemoryKind::Weights || has_type(tensor.dtype)),
        Refusal::Types,
    )?;
    let is_small = |shape: &[u64]| shape.iter().all(|size| (1..=LONGEST_AXIS).contains(size));
    require(
        tensors().all(|tensor| !tensor.dynamic && is_small(&tensor.shape) && tensor.elements() < MOST_ELEMENTS),
        Refusal::Sizes,
    )?;

    let (input, output) = (&graph[node.inputs[0]], &graph[node.outputs[0]]);
    let weights = node.inputs.get(1).map(|&value| &graph[value]);
    let [down, across] = window(node);
    require(
        [down, across]
            .iter()
            .all(|reach| reach.span().max(reach.stride) <= LONGEST_AXIS),
        Refusal::Sizes,
    )?;
    let is_unpadded = node.attributes().flag("valid");
    let has_short_strides = down.stride.max(across.stride) <= 3;
    let can_stride = is_u85 || has_short_strides || (is_unpadded && down.dilation.max(across.dilation) == 1);
    let pool_fits = down.size <= 256 && down.size * across.size <= 1 << 16;
    if matches!(node.op, Op::Conv(_)) {
        let is_stored =
            weights.is_some_and(|weights| weights.kind == MemoryKind::Weights && weights.dtype.width() == 1.0);
        require(is_stored, Refusal::Types)?;
    }
    let is_image = input.rank() == 4 && output.rank() == 4;
    let fits = match node.op_name.as_str() {
        "CONV_2D" => is_image && can_stride,
        "DEPTHWISE_CONV_2D" => is_image && (is_u85 || has_short_strides),
        "TRANSPOSE_CONV" => is_image && down.stride.max(across.stride) <= 2,
        "MAX_POOL_2D" => is_image && can_stride && pool_fits,
        "AVERAGE_POOL_2D" => {
            is_image
                && can_stride
                && if is_unpadded {
                    pool_fits
                } else {
                    down.size.max(across.size) <= 8
                }
        }
        "FULLY_CONNECTED" => {
            return require(
                weights.is_some_and(|weights| weights.dtype.width() == 1.0),
                Refusal::Types,
            );
        }
        "RESIZE_BILINEAR" | "RESIZE_NEAREST_NEIGHBOR" => {
            is_image && (is_u85 || can_resize(&input.shape, &output.shape))
        }
        "ARG_MAX" => is_u85 || input.last_dim() <= 127,
        "MEAN" => input.rank() < 4 || (input.rank() == 4 && input.shape[0] == 1),
        "UNIDIRECTIONAL_SEQUENCE_LSTM" => node.inputs.len() == PLAIN_LSTM_INPUTS,
        _ => true,
    };
    require(fits, Refusal::Sizes)
}

/// The older NPUs only double an image, up to three times, or spread a single pixel.
fn can_resize(from: &[u64], to: &[u64]) -> bool {
    let scales_by = |factor: u64| {
        let scales = |axis: usize| to[axis] == from[axis] * factor || to[axis] - 1 == (from[axis] - 1) * factor;
        scales(1) && scales(2)
    };
    from[1..3] == [1, 1] || [1, 2, 4, 8].into_iter().any(scales_by)
}
