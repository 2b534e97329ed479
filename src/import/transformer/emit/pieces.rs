//! Steps that a tuned stack runs as one kernel, and the transformers library as several.

use compact_str::CompactString;
use smallvec::smallvec;

use super::{Emitter, Flow, present};
use crate::error::{Result, ensure};
use crate::graph::{Axis, DType, Func, Movement, Norm, NormKind, Op, Product, Reduction, ValueId, Values};
use crate::import::transformer::plan::{Dims, Width};

impl Emitter<'_> {
    /// Sibling projections of one input: one kernel where the stack or the checkpoint joins them, else one each.
    pub(super) fn project(
        &mut self,
        inputs: &[Option<Flow>],
        targets: &[(CompactString, Width)],
        is_joined: bool,
    ) -> Result<Values> {
        if is_joined || (self.build.fused && !self.build.spells_projections) {
            return self.contract(&present(inputs), targets);
        }
        let mut results = Values::new();
        for index in 0..targets.len() {
            let own = [0, 1 + index, 1 + targets.len() + index].map(|place| inputs[place].clone());
            let own = present(&own);
            let weight = self
                .builder
                .graph
                .nodes
                .iter()
                .rfind(|node| node.outputs.first() == own.get(1));
            self.part = weight.map_or(self.part, |weight| weight.part);
            results.extend(self.contract(&own, &targets[index..=index])?);
        }
        Ok(results)
    }

    /// The product of `inputs[0]` with the weights that follow it.
    fn contract(&mut self, inputs: &[ValueId], targets: &[(CompactString, Width)]) -> Result<Values> {
        let result = |&(_, width): &(_, Width)| (self.architecture.dtype, self.widened(inputs[0], width));
        let outputs: Vec<_> = targets.iter().map(result).collect();
        let name = targets
            .iter()
            .map(|(name, _)| name.as_str())
            .collect::<Vec<_>>()
            .join("_");
        let unsized_product = Product {
            batch: 1,
            m: 1,
            n: 1,
            k: 1,
        };
        let results = self.add(&name, "Linear", Op::contract(unsized_product), inputs, &outputs)?;
        if let Some(id) = self.builder.last() {
            self.builder.graph.fit_product(id, &self.architecture.labels);
        }
        Ok(results)
    }

    /// A norm over runs of `columns` elements. The inputs are the rows, then any scales and offsets.
    pub(super) fn norm(&mut self, name: &str, inputs: &[ValueId], kind: NormKind, columns: u64) -> Result<ValueId> {
        let (x, dims) = (inputs[0], self.dims(inputs[0]));
        if kind == NormKind::Layer || self.build.fused {
            let op_name = if kind == NormKind::Layer {
                "LayerNorm"
            } else {
                "RMSNorm"
            };
            return self.op(name, op_name, Op::Norm(Norm { kind, columns }), inputs, dims);
        }
        // The transformers library spells an RMS norm in fp32, and autograd saves the wide copy.
        let width = self.width(x);
        let axis = if width.size == columns { Axis::Whole } else { width.axis };
        let rows = self.widened(x, Width::new(width.size / columns, axis));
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
        let narrow = self.map(&format!("{name}/narrow"), "RMSNorm", Func::Cast, &[normed])?;
        match inputs.len() {
            1 => Ok(narrow),
            _ => self.map(
                &format!("{name}/scale"),
                "RMSNorm",
                Func::Mul,
                &[&[narrow], &inputs[1..]].concat(),
            ),
        }
    }

    pub(super) fn element_wise(&mut self, name: &str, func: Func, inputs: &[ValueId], width: Width) -> Result<ValueId> {
        let op_name = match func {
            Func::Add => "Add",
            Func::Mul => "Mul",
            Func::Rotary => "Rotary",
            Func::Convolve => "CausalConv",
            Func::Mix => "Mix",
            _ => "Activation",
        };
        self.op(name, op_name, Op::Map(func), inputs, self.widened(inputs[0], width))
    }

    pub(super) fn gate(&mut self, name: &str, product: &str, func: Func, inputs: &[ValueId]) -> Result<ValueId> {
        ensure!(inputs.len() == 2, "`{name}` has nothing to gate");
        let dims = self.dims(inputs[1]);
        if self.build.fused && !self.build.spells_gates {
            return self.op(name, "GatedActivation", Op::Map(Func::Gate), inputs, dims);
        }
        let activated = self.map(name, "Activation", func, &inputs[..1])?;
        self.op(product, "Mul", Op::Map(Func::Mul), &[activated, inputs[1]], dims)
    }

    /// Turns queries and keys.
    pub(super) fn rotary(&mut self, name: &str, inputs: &[ValueId]) -> Result<Values> {
        if self.build.fused {
            let outputs: Vec<_> = inputs
                .iter()
                .map(|&input| (self.architecture.dtype, self.dims(input)))
                .collect();
            return self.add(name, "Rotary", Op::Map(Func::Rotary), inputs, &outputs);
        }
        let spell = |(&input, side)| self.spelled_rotary(&format!("{side}_{name}"), input);
        inputs.iter().zip(["q", "k"]).map(spell).collect()
    }

    /// `x * cos + rotate_half(x) * sin`
    fn spelled_rotary(&mut self, name: &str, x: ValueId) -> Result<ValueId> {
        let straight = self.map(&format!("{name}/cos"), "Rotary", Func::Mul, &[x])?;
        let turned = self.op(
            &format!("{name}/turn"),
            "Rotary",
            Op::Copy(Movement::Plain),
            &[x],
            self.dims(x),
        )?;
        let crossed = self.map(&format!("{name}/sin"), "Rotary", Func::Mul, &[turned])?;
        self.map(&format!("{name}/add"), "Rotary", Func::Add, &[straight, crossed])
    }

    /// The inputs are the rows and their scores.
    pub(super) fn dispatch(&mut self, name: &str, inputs: &[ValueId], top: u64) -> Result<Values> {
        let (x, width) = (inputs[0], self.width(inputs[0]));
        let chosen = self.widened(x, Width::whole(top));
        let outputs = [(self.architecture.dtype, chosen.clone()), (DType::Int32, chosen)];
        let choice = self.add(
            &name.replace("dispatch", "top_k"),
            "TopK",
            Op::Sort,
            &inputs[1..],
            &outputs,
        )?;
        let rows = (self.builder.tensor(x).elements() / width.size).saturating_mul(top);
        let dims = smallvec![Width::new(rows, Axis::Routed), width];
        let routed = self.op(name, "Dispatch", Op::Route, &[x, choice[1]], dims)?;
        Ok(smallvec![routed, choice[0], choice[1]])
    }
}
