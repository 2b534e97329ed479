//! The small pieces that layers are made of. Every tensor is given with the labels of its axes.

use compact_str::format_compact;
use smallvec::SmallVec;

use super::family::Bias;
use super::{Architecture, Build};
use crate::error::Result;
use crate::graph::{
    Axis, Builder, DType, Func, Lowered, Node, Norm, NormKind, Op, Product, Reduction, Role, Tensor, ValueId, Values,
};

/// Sizes with their labels.
pub type Dims = SmallVec<[(u64, Axis); 4]>;

/// A projection's name, and the size and label of its result.
pub type Target<'a> = (&'a str, u64, Axis);

pub struct Emitter<'a> {
    pub builder: &'a mut Builder,
    pub architecture: &'a Architecture,
    pub build: &'a Build,
    /// The module that nodes are added to.
    pub scope: String,
}

impl Emitter<'_> {
    pub fn dims(&self, value: ValueId) -> Dims {
        let value = &self.builder.graph[value];
        value.shape.iter().copied().zip(value.axes).collect()
    }

    /// The dimensions of `value`, with another last axis.
    pub fn widened(&self, value: ValueId, size: u64, axis: Axis) -> Dims {
        let mut dims = self.dims(value);
        dims.pop();
        dims.push((size, axis));
        dims
    }

    pub fn add(
        &mut self,
        name: &str,
        op_name: &str,
        op: Op,
        inputs: &[ValueId],
        outputs: &[(DType, Dims)],
    ) -> Result<Values> {
        let tensors = outputs.iter().map(|(dtype, dims)| {
            Tensor::new(
                *dtype,
                dims.iter().map(|&(size, _)| size).collect::<crate::graph::Shape>(),
            )
        });
        let node = Node::named(
            if self.scope.is_empty() {
                name.into()
            } else {
                format_compact!("{}/{name}", self.scope)
            },
            op_name,
        );
        let values = self.builder.add(node, inputs, Lowered::many(op, tensors))?;
        for (&value, (_, dims)) in values.iter().zip(outputs) {
            self.builder.graph[value]
                .axes
                .iter_mut()
                .zip(dims)
                .for_each(|(label, &(_, axis))| *label = axis);
        }
        Ok(values)
    }

    /// A node with one result, in the model's type.
    pub fn op(&mut self, name: &str, op_name: &str, op: Op, inputs: &[ValueId], dims: Dims) -> Result<ValueId> {
        Ok(self.add(name, op_name, op, inputs, &[(self.architecture.dtype, dims)])?[0])
    }

    /// An element-wise node shaped like its first input.
    pub fn map(&mut self, name: &str, op_name: &str, func: Func, inputs: &[ValueId]) -> Result<ValueId> {
        self.op(name, op_name, Op::Map(func), inputs, self.dims(inputs[0]))
    }

    pub fn weight(&mut self, name: &str, dims: &[(u64, Axis)]) -> Result<ValueId> {
        self.op(name, "Weight", Op::Source(Role::Weight), &[], dims.into())
    }

    pub fn has_bias(&self, bias: Bias) -> bool {
        self.architecture.biases.contains(&bias)
    }

    /// Sibling projections of one input: one kernel where the stack or the checkpoint joins them, else one each.
    pub fn project(&mut self, x: ValueId, targets: &[Target<'_>], has_bias: bool) -> Result<Values> {
        if targets.len() > 1 && !self.build.fused && !self.architecture.family.joined {
            return targets.iter().map(|&target| self.linear(x, target, has_bias)).collect();
        }
        let dims = self.dims(x);
        let mut inputs = Values::from_slice(&[x]);
        for &(name, size, axis) in targets {
            inputs.push(self.weight(&format!("{name}.weight"), &[dims[dims.len() - 1], (size, axis)])?);
        }
        for &(name, size, axis) in targets.iter().filter(|_| has_bias) {
            inputs.push(self.weight(&format!("{name}.bias"), &[(size, axis)])?);
        }
        self.contract(&inputs, targets)
    }

    pub fn linear(&mut self, x: ValueId, target: Target<'_>, has_bias: bool) -> Result<ValueId> {
        Ok(self.project(x, &[target], has_bias)?[0])
    }

    /// The product of `inputs[0]` with the weights that follow it.
    pub fn contract(&mut self, inputs: &[ValueId], targets: &[Target<'_>]) -> Result<Values> {
        let x = self.builder.tensor(inputs[0]);
        let product = Product {
            batch: 1,
            m: x.elements() / x.last_dim(),
            n: targets.iter().map(|target| target.1).sum(),
            k: x.last_dim(),
        };
        let outputs: Vec<_> = targets
            .iter()
            .map(|&(_, size, axis)| (self.architecture.dtype, self.widened(inputs[0], size, axis)))
            .collect();
        let name = targets.iter().map(|target| target.0).collect::<Vec<_>>().join("_");
        self.add(&name, "Linear", Op::Contract(product), inputs, &outputs)
    }

    /// A norm over the last axis.
    pub fn norm(&mut self, name: &str, x: ValueId) -> Result<ValueId> {
        let dims = self.dims(x);
        self.norm_over(name, x, dims[dims.len() - 1])
    }

    /// A norm over runs of `columns` elements.
    pub fn norm_over(&mut self, name: &str, x: ValueId, columns: (u64, Axis)) -> Result<ValueId> {
        let is_layer_norm = self.architecture.family.layer_norm;
        let mut inputs = Values::from_slice(&[x]);
        for part in ["weight", "bias"]
            .iter()
            .take(1 + usize::from(is_layer_norm))
            .filter(|_| self.architecture.has_norm_weights)
        {
            inputs.push(self.weight(&format!("{name}.{part}"), &[columns])?);
        }
        if is_layer_norm || self.build.fused {
            let (op_name, kind) = if is_layer_norm {
                ("LayerNorm", NormKind::Layer)
            } else {
                ("RMSNorm", NormKind::Rms)
            };
            return self.op(
                name,
                op_name,
                Op::Norm(Norm {
                    kind,
                    columns: columns.0,
                }),
                &inputs,
                self.dims(x),
            );
        }
        // The transformers library spells an RMS norm in fp32, and autograd saves the wide copy.
        let (dims, width) = (self.dims(x), self.builder.tensor(x).last_dim());
        let rows = self.widened(
            x,
            width / columns.0,
            if width == columns.0 {
                Axis::Whole
            } else {
                dims[dims.len() - 1].1
            },
        );
        let mut wide = |part: &str, op: Op, inputs: &[ValueId], dims: &Dims| -> Result<ValueId> {
            Ok(self.add(
                &format!("{name}/{part}"),
                "RMSNorm",
                op,
                inputs,
                &[(DType::Fp32, dims.clone())],
            )?[0])
        };
        let widened = wide("to_fp32", Op::Map(Func::Cast), &[x], &dims)?;
        let squares = wide("square", Op::Map(Func::Square), &[widened], &dims)?;
        let mean = wide("mean", Op::Reduce(Reduction::Mean), &[squares], &rows)?;
        let scale = wide("rsqrt", Op::Map(Func::Rsqrt), &[mean], &rows)?;
        let normed = wide("normalize", Op::Map(Func::Mul), &[widened, scale], &dims)?;
        inputs[0] = self.map(&format!("{name}/narrow"), "RMSNorm", Func::Cast, &[normed])?;
        self.map(&format!("{name}/scale"), "RMSNorm", Func::Mul, &inputs)
    }

    pub fn dropout(&mut self, name: &str, x: ValueId) -> Result<ValueId> {
        if self.build.training && self.architecture.residual_dropout {
            self.map(name, "Dropout", Func::Dropout, &[x])
        } else {
            Ok(x)
        }
    }
}
