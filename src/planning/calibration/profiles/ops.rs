//! Ops that a name and the operands' shapes describe in full, in PyTorch's spelling or in ONNX's.

use crate::graph::{Func, Norm, NormKind, Op, Tensor, rules};
use crate::planning::calibration::sample::SampledKernel;

/// `aten::leaky_relu_` and `LeakyRelu` both become `leakyrelu`.
pub fn plain_name(name: &str) -> String {
    name.trim_start_matches("aten::").replace('_', "").to_lowercase()
}

fn func(name: &str) -> Option<Func> {
    Some(match name {
        "add" => Func::Add,
        "sub" => Func::Sub,
        "mul" => Func::Mul,
        "div" => Func::Div,
        "neg" => Func::Neg,
        "sqrt" => Func::Sqrt,
        "rsqrt" => Func::Rsqrt,
        "exp" => Func::Exp,
        "erf" => Func::Erf,
        "tanh" => Func::Tanh,
        "sigmoid" => Func::Sigmoid,
        "relu" => Func::Relu,
        "clip" | "clamp" | "hardtanh" => Func::Clip,
        "leakyrelu" | "hardswish" | "hardsigmoid" => Func::Piecewise,
        "gelu" | "biasgelu" | "fastgelu" => Func::Gelu,
        "silu" | "quickgelu" => Func::Silu,
        "thresholdbackward" | "gelubackward" | "silubackward" | "tanhbackward" | "sigmoidbackward" => Func::Gradient,
        _ => return None,
    })
}

/// An element-wise op, or a softmax or norm over the last axis.
pub fn step(name: &str, operands: &[Tensor]) -> Option<SampledKernel> {
    let first = operands.first()?;
    let columns = first.last_dim();
    let op = match name {
        "softmax" => Op::Softmax { columns },
        "layernormalization" | "skiplayernormalization" => Op::Norm(Norm {
            kind: NormKind::Layer,
            columns,
        }),
        "simplifiedlayernormalization" | "rmsnormalization" | "fusedrmsnorm" => Op::Norm(Norm {
            kind: NormKind::Rms,
            columns,
        }),
        "batchnormalization" => Op::Norm(Norm {
            kind: NormKind::StoredBatch,
            columns,
        }),
        _ => {
            let result = rules::map(func(name)?, &operands.iter().collect::<Vec<_>>())
                .ok()?
                .into_tensor();
            return Some(SampledKernel::new(Op::Map(func(name)?), operands.to_vec(), result));
        }
    };
    Some(SampledKernel::new(op, operands.to_vec(), first.clone()))
}
