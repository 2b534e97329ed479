//! How a stack computes within a block of a training step.

use super::{Fusion, Runtime};
use crate::names::choice;

choice! {
    /// What lives in the host's memory.
    pub enum Offload as "thing to offload" {
        Weights = "weights" | "parameters" | "params",
        Gradients = "gradients",
        Optimizer = "optimizer",
        Activations = "activations",
    }
}

choice! {
    /// How cross-entropy is computed.
    pub enum LossKind as "loss" {
        /// Op by op, on a copy of all the logits in fp32.
        Plain = "plain",
        /// One kernel each way over all the logits.
        Fused = "fused",
        /// The logits are widened some rows at a time.
        Chunked = "chunked",
        /// With the output layer, so that the logits never exist whole.
        FusedLinear = "fused-linear",
    }
}

choice! {
    /// What a loss over all the logits works on.
    pub enum Logits as "form of the logits" {
        /// A copy in fp32.
        Wide = "wide",
        /// That, and a second copy without the last position.
        Shifted = "shifted",
        /// The logits as they are, since a compiler fuses the casts into the kernels.
        Narrow = "narrow",
    }
}

choice! {
    /// Where the weights of fp8 and fp4 products come from in training.
    pub enum NarrowWeights as "source of narrow weights" {
        /// A kernel casts them before each product.
        Cast = "cast",
        /// They are cast once in a step, and kept beside the wide ones.
        Cached = "cached",
        /// They are kept instead of the wide ones.
        Primary = "primary",
    }
}

impl Runtime {
    /// The default of `--loss`.
    pub fn usual_loss(&self) -> LossKind {
        self.loss.unwrap_or(if self.fused_loss {
            LossKind::Fused
        } else {
            LossKind::Plain
        })
    }

    /// The default of `--fused-kernels`.
    pub fn fuses_kernels(&self) -> bool {
        self.fused_kernels.unwrap_or(self.fusion != Fusion::None)
    }
}
