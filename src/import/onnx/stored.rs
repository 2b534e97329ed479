//! Which stored tensors are parameters, and how many each stands for. The file does not say; their readers do.

use compact_str::CompactString;
use rustc_hash::FxHashMap;

use super::program::{Body, NameId, OnnxNode, Program};
use crate::graph::{Arena, Attribute, Attributes, DType, Role, Tensor, product, shape_from};

/// Beside initializers, a `Constant` of up to this many floats is a setting, such as the scales of a `Resize`.
const MOST_SETTINGS: u64 = 32;

/// What the nodes of a model take a tensor for.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub enum Use {
    #[default]
    Plain,
    /// A scale, a zero point, a running statistic or a table.
    Auxiliary,
    /// Parameters of any type and size.
    Parameters {
        count: Count,
        /// Its first axis is experts, of which a token visits this many.
        visited: Option<u64>,
    },
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Count {
    Elements,
    Exactly(u64),
    /// Each takes this many bits.
    Packed(u64),
}

/// Ops, their inputs that are parameters even when quantized, and their auxiliary inputs.
const READERS: &[(&str, &[usize], &[usize])] = &[
    ("Conv ConvTranspose Gemm PRelu", &[1, 2], &[]),
    ("BatchNormalization", &[], &[3, 4]),
    (
        "Resize Upsample RotaryEmbedding ms.RotaryEmbedding QuantizeLinear ms.QuantizeLinear",
        &[],
        &[1, 2, 3],
    ),
    ("DequantizeLinear ms.DequantizeLinear DequantizePacked", &[0], &[1, 2]),
    ("MatMulInteger ConvInteger ms.MatMulInteger16", &[0, 1], &[2, 3]),
    (
        "QLinearMatMul QLinearConv ms.QLinearConv ms.QLinearAdd ms.QLinearMul",
        &[0, 3, 8],
        &[1, 2, 4, 5, 6, 7],
    ),
    ("ms.QGemm", &[0, 3, 6], &[1, 2, 4, 5, 7, 8]),
    ("ms.MatMulIntegerToFloat", &[1], &[2, 3, 4, 5]),
    ("ms.DynamicQuantizeMatMul ms.MatMulBnb4", &[1], &[2, 3]),
    ("ms.MatMulNBits", &[1], &[2, 3, 4]),
    ("ms.GatherBlockQuantized", &[0], &[2, 3]),
    ("ms.QAttention", &[1], &[3, 4, 6, 7]),
    ("ms.GroupQueryAttention", &[], &[7, 8, 12, 13]),
    ("ms.DynamicQuantizeLSTM", &[1, 2], &[8, 9, 10, 11]),
    (
        "ms.QEmbedLayerNormalization",
        &[2, 3, 4, 5, 6],
        &[8, 9, 10, 11, 12, 13, 14, 15, 16, 17],
    ),
    ("ms.MoE", &[2, 3, 4, 5, 6, 7], &[]),
    (
        "ms.QMoE",
        &[2, 4, 5, 7, 8, 10],
        &[3, 6, 9, 11, 12, 13, 15, 16, 17, 18, 19, 20],
    ),
    ("GroupedMatMul", &[1, 3], &[]),
];

/// These pass their first input on, so that it is used as their result is.
const RELAYS: [&str; 8] = [
    "Identity",
    "Cast",
    "Reshape",
    "Transpose",
    "Squeeze",
    "Unsqueeze",
    "Gather",
    "Slice",
];

pub fn uses(body: &Body) -> Arena<NameId, Use> {
    let mut uses = Arena::filled(body.names.len(), Use::Plain);
    // Dynamic quantization multiplies the scale that it finds by that of the weights.
    let quantizers = body.nodes.iter().filter(|node| node.key == "DynamicQuantizeLinear");
    let found_scales: rustc_hash::FxHashSet<NameId> = quantizers.filter_map(|node| *node.outputs.get(1)?).collect();
    for node in body.nodes.iter().rev() {
        let input = |index: usize| node.inputs.get(index).copied().flatten();
        let mut marks: Vec<(Option<NameId>, Use)> = Vec::new();
        if let (true, Some(&Some(output))) = (RELAYS.contains(&node.key.as_str()), node.outputs.first()) {
            marks.push((input(0), uses[output]));
        } else if node.key == "Mul" && node.inputs.iter().flatten().any(|name| found_scales.contains(name)) {
            marks.extend(node.inputs.iter().map(|&name| (name, Use::Auxiliary)));
        } else if let Some((_, parameters, auxiliary)) =
            READERS.iter().find(|(ops, ..)| ops.split(' ').any(|op| op == node.key))
        {
            marks.extend(
                parameters
                    .iter()
                    .map(|&index| (input(index), parameter_use(node, index))),
            );
            marks.extend(auxiliary.iter().map(|&index| (input(index), Use::Auxiliary)));
        }
        for inner in &node.subgraphs {
            marks.extend(
                inner
                    .captured
                    .iter()
                    .zip(&inner.body.captures)
                    .map(|(&name, &own)| (Some(name), inner.body.uses[own])),
            );
        }
        for (name, found) in marks {
            if let Some(name) =
                name.filter(|&name| found != Use::Plain && !matches!(uses[name], Use::Parameters { .. }))
            {
                uses[name] = found;
            }
        }
    }
    uses
}

fn parameter_use(node: &OnnxNode, index: usize) -> Use {
    let size = |key: &str| node.attributes.int(key).and_then(|size| u64::try_from(size).ok());
    let count = match (node.key.as_str(), index) {
        ("ms.MatMulNBits" | "ms.MatMulBnb4", _) => {
            size("K").zip(size("N")).map(|(k, n)| Count::Exactly(product(&[k, n])))
        }
        ("DequantizePacked", _) => node
            .attributes
            .ints("shape")
            .and_then(|dims| Some(Count::Exactly(product(&shape_from(dims).ok()?)))),
        ("ms.GatherBlockQuantized", _) => Some(Count::Packed(size("bits").unwrap_or(4))),
        ("ms.QMoE", 2 | 5 | 8) => Some(Count::Packed(expert_bits(&node.attributes, index / 3 + 1))),
        _ => None,
    };
    let visited = node.key.ends_with("MoE").then(|| size("k").unwrap_or(1));
    Use::Parameters {
        count: count.unwrap_or(Count::Elements),
        visited,
    }
}

/// The bits of each weight in the first, second or third matrix of a quantized expert.
pub fn expert_bits(attributes: &Attributes, matrix: usize) -> u64 {
    let bits = attributes
        .int(&format!("fc{matrix}_expert_weight_bits"))
        .or(attributes.int("expert_weight_bits"));
    bits.unwrap_or(4).unsigned_abs()
}

impl Count {
    pub fn of(self, tensor: &Tensor) -> u64 {
        match self {
            Self::Exactly(count) => count,
            Self::Packed(bits) if tensor.dtype == DType::Uint8 => tensor.bytes().saturating_mul(8) / bits.max(1),
            _ => tensor.elements(),
        }
    }
}

impl Use {
    /// The parameters that a stored tensor stands for.
    fn parameters(self, tensor: &Tensor) -> u64 {
        match self {
            Self::Parameters { count, .. } if tensor.rank() > 0 => count.of(tensor),
            Self::Plain if tensor.dtype.is_float() && tensor.elements() > 1 => tensor.elements(),
            _ => 0,
        }
    }

    /// Whether a `Constant` node's tensor counts as an initializer does. `in_constants` is as in [`Totals`].
    pub fn is_stored(self, tensor: &Tensor, in_constants: bool) -> bool {
        in_constants || self.parameters(tensor) > if self == Self::Plain { MOST_SETTINGS } else { 0 }
    }

    pub fn role(self, tensor: &Tensor) -> Role {
        if self.parameters(tensor) > 0 {
            Role::Weight
        } else {
            Role::Constant
        }
    }
}

/// The tensor of a `Constant` node.
pub fn constant(attributes: &Attributes) -> Option<Tensor> {
    Some(match &attributes.0.first()?.1 {
        Attribute::Tensor(tensor) => tensor.clone(),
        &Attribute::Int(int) => Tensor::scalar(DType::Int64, int as f64),
        &Attribute::Float(float) => Tensor::scalar(DType::Fp32, float),
        Attribute::Ints(ints) => Tensor::vector(DType::Int64, ints.iter().copied()),
        Attribute::Floats(floats) => Tensor::new(DType::Fp32, [floats.len() as u64]).holding(|| floats.iter().copied()),
        Attribute::Text(_) => Tensor::new(DType::String, []),
        Attribute::Texts(texts) => Tensor::new(DType::String, [texts.len() as u64]),
        _ => return None,
    })
}

/// The stored tensors of a whole file, whichever branches run.
#[derive(Debug, Default)]
pub struct Totals {
    pub bytes: u64,
    pub parameters: u64,
    pub active_parameters: u64,
    /// As `Facts::unusual_weights`.
    pub unusual: FxHashMap<CompactString, (u64, u64)>,
    /// The file has no initializers: its exporter keeps all that is stored in `Constant` nodes.
    pub in_constants: bool,
}

pub fn totals(program: &Program) -> Totals {
    let in_constants = program.bodies().all(|body| body.initializers.is_empty());
    let mut totals = Totals {
        in_constants,
        ..Totals::default()
    };
    for body in program.bodies() {
        let constants: Vec<(NameId, Tensor)> = (body.nodes.iter().filter(|node| node.key == "Constant"))
            .filter_map(|node| Some(((*node.outputs.first()?)?, constant(&node.attributes)?)))
            .filter(|(name, tensor)| body.uses[*name].is_stored(tensor, in_constants))
            .collect();
        for &(name, ref tensor) in body.initializers.iter().chain(&constants) {
            let parameters = body.uses[name].parameters(tensor);
            let active = match (body.uses[name], tensor.shape.first()) {
                (
                    Use::Parameters {
                        visited: Some(visited), ..
                    },
                    Some(&experts),
                ) if visited < experts => parameters / experts * visited,
                _ => parameters,
            };
            if parameters > 0 && (parameters, active) != (tensor.elements(), parameters) {
                totals
                    .unusual
                    .insert(body.names[name].clone(), (parameters, parameters - active));
            }
            totals.bytes = totals.bytes.saturating_add(tensor.bytes());
            totals.parameters = totals.parameters.saturating_add(parameters);
            totals.active_parameters = totals.active_parameters.saturating_add(active);
        }
    }
    totals
}
