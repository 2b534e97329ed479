//! FLOPs and bytes: facts about a node, whatever it runs on.

use super::{DType, Func, Graph, Movement, Node, NormKind, Op, Phase, ValueId};

/// The work of one run of one node.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Work {
    /// Operations that the kernel executes.
    pub flops: f64,
    /// Twice the multiply-adds of products, convolutions and attention, with no saving for masks and no recomputation.
    pub matmul_flops: f64,
    /// The least traffic to memory.
    pub bytes: u64,
    /// The type that the arithmetic is done in.
    pub dtype: DType,
    /// The arithmetic can run on matrix units.
    pub is_matrix: bool,
}

impl Graph {
    /// The work of a node. A `Repeat` has none of its own.
    pub fn work(&self, node: &Node) -> Work {
        let is_matrix = node.op.is_matrix();
        let dtype = node
            .compute_type
            .filter(|_| is_matrix)
            .unwrap_or_else(|| self.arithmetic_type(node));
        if node.is_free() || node.repeat().is_some() {
            return Work {
                flops: 0.0,
                matmul_flops: 0.0,
                bytes: 0,
                dtype,
                is_matrix: false,
            };
        }
        let matrix_flops = match &node.op {
            Op::Contract(product) => Some((product.flops(), product.flops())),
            Op::Conv(conv) => Some((conv.as_product().flops(), conv.as_product().flops())),
            Op::Attention(attention) => Some((attention.executed_flops(), attention.nominal_flops())),
            Op::Recurrent(layer) => {
                let flops = 2.0 * layer.steps as f64 * layer.batch as f64 * layer.weights as f64;
                Some((flops, flops))
            }
            Op::Recurrence(layer) => Some((
                (layer.matrix_flops() + layer.vector_flops()) * layer.passes(),
                layer.matrix_flops() * if layer.backward { 2.0 } else { 1.0 },
            )),
            _ => None,
        };
        let (flops, nominal) = matrix_flops.unwrap_or_else(|| (self.vector_flops(node), 0.0));
        Work {
            flops: flops + node.details.absorbed.as_ref().map_or(0.0, |absorbed| absorbed.flops),
            matmul_flops: if node.phase == Phase::Recompute { 0.0 } else { nominal },
            bytes: self.traffic(node),
            dtype,
            is_matrix,
        }
    }

    /// The `matmul_flops` of one pass.
    pub fn matmul_flops(&self) -> f64 {
        let mut total = 0.0;
        self.visit(&mut |graph, node, times| {
            if node.op.is_matrix() {
                total += graph.work(node).matmul_flops * times.runs as f64;
            }
        });
        total
    }

    /// FLOPs and bytes of one pass together: a device-free way to tell which of two graphs is heavier.
    pub fn weight_of_work(&self) -> f64 {
        let mut total = 0.0;
        self.visit(&mut |graph, node, times| {
            let work = graph.work(node);
            total += (work.flops + work.bytes as f64) * times.runs as f64;
        });
        total
    }

    fn arithmetic_type(&self, node: &Node) -> DType {
        let dtype = |value: &ValueId| self[*value].dtype;
        match (&node.op, &node.inputs[..]) {
            // Quantized weights are widened to the type of the activations. TensorFlow passes a convolution's
            // gradient a shape vector as an operand.
            (Op::Contract(_) | Op::Conv(_), [a, b, ..]) => match (dtype(a), dtype(b)) {
                (a, b) if a.is_float() != b.is_float() => {
                    if a.is_float() {
                        a
                    } else {
                        b
                    }
                }
                (a, b) => {
                    if b.width() > a.width() {
                        b
                    } else {
                        a
                    }
                }
            },
            (Op::Map(Func::Select), _) | (_, []) => node.outputs.first().map_or(DType::Fp32, dtype),
            (_, [first, ..]) => dtype(first),
        }
    }

    fn vector_flops(&self, node: &Node) -> f64 {
        let largest = |values: &[ValueId]| values.iter().map(|&v| self[v].touched_elements()).max().unwrap_or(0) as f64;
        let (read, written) = (largest(&node.inputs), largest(&node.outputs));
        match &node.op {
            Op::Map(Func::Add) => written * node.inputs.len().saturating_sub(1).max(1) as f64,
            Op::Map(func) => written.max(read) * func.flops(),
            Op::Reduce(_) | Op::Scan => read,
            Op::Pool(pool) => written.min(read) * pool.taps as f64,
            Op::Softmax { .. } => read * (Func::Exp.flops() + 4.0),
            Op::Norm(norm) if norm.kind == NormKind::StoredBatch => read * 2.0,
            Op::Norm(_) => read * 6.0,
            Op::Sort => read * read.clamp(2.0, 65_536.0).log2(),
            Op::Copy(Movement::Resize { taps }) => written * 2.0 * f64::from(taps.saturating_sub(1)),
            _ => 0.0,
        }
    }

    fn traffic(&self, node: &Node) -> u64 {
        let bytes = |values: &[ValueId]| {
            // A tensor that is passed twice in a row, as in `x * x`, is read once.
            let distinct = values
                .iter()
                .enumerate()
                .filter(|&(at, value)| at == 0 || values[at - 1] != *value);
            distinct.fold(0u64, |total, (_, &value)| {
                total.saturating_add(self[value].touched_bytes())
            })
        };
        let (first, rest) = node.inputs.split_at(node.inputs.len().min(1));
        let written = bytes(&node.outputs);
        match &node.op {
            Op::Copy(Movement::Fill) => written,
            Op::Gather | Op::Copy(Movement::Slice) => {
                let taken: u64 = node.outputs.iter().map(|&output| self[output].touched_elements()).sum();
                first.iter().map(|&table| self[table].dtype.bytes(taken)).sum::<u64>() + bytes(rest) + written
            }
            Op::Scatter if node.in_place => 2 * bytes(rest),
            // An optimizer writes back nearly all that it reads: everything but the gradient.
            Op::Map(Func::Update) => 2 * bytes(&node.inputs) - bytes(first).min(bytes(rest)),
            Op::Map(_) if node.in_place && node.outputs.is_empty() => bytes(&node.inputs) + bytes(first),
            Op::Collective(_) => bytes(first).max(written),
            Op::Transfer(_) => bytes(first),
            _ => bytes(&node.inputs).saturating_add(written),
        }
    }
}
