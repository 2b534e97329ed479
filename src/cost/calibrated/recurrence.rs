//! Linear attention and state-space layers. No constant is fitted to them: they borrow those of their nearest kin.

use super::{Job, Parts};
use crate::cluster::Constant::*;
use crate::graph::Recurrence;

/// The chunked form is a chain of kernels: decays, scores within chunks, chunk states, their scan, and the output.
const CHUNKED_KERNELS: f64 = 5.0;
/// One of them reads the operands for the states, and another for the output.
const CHUNKED_PASSES: f64 = 2.0;
/// Each state between chunks is written, read and written by the scan, and read.
const STATE_PASSES: f64 = 4.0;

impl Job<'_> {
    pub(super) fn recurrence(&self, recurrence: &Recurrence) -> Parts {
        let mut compute = self.vector_seconds(recurrence.vector_flops());
        let (mut kernels, mut memory) = (1.0, self.ideal_memory);
        if self.kernel.work.is_matrix {
            let rate = self.rate();
            let states = recurrence.chunk_states() * self.width_of(0) * STATE_PASSES * recurrence.passes();
            compute += recurrence.matrix_flops() / (rate.peak * self.get(AttentionFraction).min(rate.fraction));
            memory = memory * CHUNKED_PASSES + states / self.device.bandwidth;
            kernels = CHUNKED_KERNELS * recurrence.passes();
        }
        Parts::new(
            self.get(Floor) * kernels,
            compute * recurrence.passes(),
            memory / self.get(MemoryFraction),
        )
    }
}
