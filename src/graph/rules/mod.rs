//! Shape rules, shared by every importer. Each is a pure function from input tensors to an op and its outputs.
//!
//! Rules also evaluate small tensors, so that chains of Shape, Gather, Concat and Reshape resolve.

mod elementwise;
mod indexing;
mod layout;
mod literal;
mod products;
mod reductions;
mod windows;

pub use elementwise::*;
pub use indexing::*;
pub use layout::*;
pub use products::*;
pub use reductions::*;
use smallvec::{SmallVec, smallvec};
pub use windows::*;

use super::{DType, Op, Tensor};

/// What a node does and gives.
#[derive(Debug, Clone, PartialEq)]
pub struct Lowered {
    pub op: Op,
    pub outputs: SmallVec<[Tensor; 1]>,
    pub in_place: bool,
}

impl Lowered {
    pub fn new(op: Op, output: Tensor) -> Self {
        Self {
            op,
            outputs: smallvec![output],
            in_place: false,
        }
    }

    pub fn many(op: Op, outputs: impl IntoIterator<Item = Tensor>) -> Self {
        Self {
            op,
            outputs: outputs.into_iter().collect(),
            in_place: false,
        }
    }

    /// The first output of a rule, to feed to another.
    pub fn into_tensor(mut self) -> Tensor {
        self.outputs.swap_remove(0)
    }

    pub fn and(mut self, output: Tensor) -> Self {
        self.outputs.push(output);
        self
    }

    /// The same outputs from another kind of kernel.
    pub fn by(self, op: Op) -> Self {
        Self { op, ..self }
    }

    /// Changes the type of the first output.
    pub fn typed(mut self, dtype: DType) -> Self {
        self.outputs.iter_mut().take(1).for_each(|output| output.dtype = dtype);
        self
    }

    /// Output 0 overwrites input 0.
    pub fn overwriting(self) -> Self {
        Self { in_place: true, ..self }
    }

    /// The outputs' sizes depend on data.
    pub fn dynamic(mut self) -> Self {
        self.outputs.iter_mut().for_each(|output| output.dynamic = true);
        self
    }
}

#[cfg(test)]
mod tests;
