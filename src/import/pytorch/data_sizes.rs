//! Sizes that depend on data, which the file spells as symbols that no input defines.

use super::lower::Scope;
use super::schema::{Argument, FxNode};
use crate::error::Result;
use crate::graph::{Builder, DType, Tensor, ValueId, product};

/// What the file writes for a size that may be anything.
const NO_LIMIT: f64 = (1u64 << 53) as f64;

/// The most that an op can make of `axis` of its result, where the op itself tells.
fn natural_bound(op: &str, inputs: &[&Tensor], axis: usize) -> Option<u64> {
    let first = inputs.first()?;
    match op {
        "nonzero" | "nonzero_numpy" | "argwhere" | "where" | "_unique" | "_unique2" => Some(first.elements()),
        "masked_select" | "unique_consecutive" => inputs.iter().map(|input| input.elements()).max(),
        "index" => {
            let masks = inputs[1..]
                .iter()
                .filter(|index| matches!(index.dtype, DType::Bool | DType::Uint8));
            masks.map(|mask| mask.elements()).min()
        }
        "unique_dim" | "torchvision.nms" | "slice" | "narrow" | "split" | "split_with_sizes" | "tensor_split"
        | "topk" => first.shape.get(axis).copied(),
        "view" | "reshape" | "_unsafe_view" => Some(product(&first.shape)),
        _ => None,
    }
}

impl<'a> Scope<'a, '_> {
    /// Notes the numbers that a node such as `item` reads out of a tensor. They are bound only if they become sizes.
    pub fn note_numbers(&mut self, builder: &Builder, source: &'a FxNode, inputs: &[ValueId]) {
        for output in source.outputs.iter().flat_map(Argument::items) {
            let Argument::Scalar(name) = output else { continue };
            let Some(symbol) = self
                .graph
                .scalar(name)
                .and_then(|size| self.state.symbols.unbound(&size.expr))
            else {
                continue;
            };
            match inputs {
                &[input] if let Some(number) = builder.tensor(input).number() => {
                    self.state.symbols.set(symbol, number, false)
                }
                _ => _ = self.state.origins.insert(symbol, self.name_of(source)),
            }
        }
    }

    /// Binds the symbols that first appear in the shapes of a node's results.
    pub fn bind_data_sizes(
        &mut self,
        builder: &mut Builder,
        source: &FxNode,
        op: &str,
        inputs: &[ValueId],
    ) -> Result<()> {
        for result in source.results() {
            for (axis, size) in self.graph.tensor(result)?.sizes.iter().enumerate() {
                while let Some(symbol) = self.state.symbols.unbound(&size.expr) {
                    let name = self
                        .state
                        .origins
                        .get(symbol)
                        .cloned()
                        .unwrap_or_else(|| self.name_of(source));
                    let tensors: Vec<&Tensor> = inputs.iter().map(|&input| builder.tensor(input)).collect();
                    let range = self.state.exported.range_constraints.get(symbol);
                    let declared = range.and_then(|range| range.max_val).filter(|&most| most < NO_LIMIT);
                    let known = declared
                        .map(|most| most as u64)
                        .into_iter()
                        .chain(natural_bound(op, &tensors, axis))
                        .min();
                    let longest = tensors.iter().flat_map(|tensor| tensor.shape.iter().copied()).max();
                    let size = match known {
                        Some(bound) => builder.data_size(&name, bound)?,
                        None => builder.open_size(&name, None, longest.unwrap_or(1))?,
                    };
                    self.state.symbols.set(symbol, size as f64, true);
                }
            }
        }
        Ok(())
    }
}
