//! The time of each job of a finished plan.

use super::cycles::{Ends, stored};
use super::job::Layout;
use super::plan::Plan;
use crate::cost::Cost;
use crate::units::Picos;

impl Plan<'_> {
    /// `None` on the CPU.
    pub fn cost(&self, step: usize) -> Option<Cost> {
        let (run, choice, npu) = (self.run(step)?, self.choice(step)?, self.npu);
        let (job, tile) = (run.job, run.job.whole());
        let mut busy = run.cycles(tile, Ends::BOTH);
        let mut sram_bytes = run.written_bytes(stored(&job.output, tile.output).elements() as f64);
        let mut store_bytes = 0.0;
        for port in job.inputs() {
            let traffic = if port.layout == Layout::Constant {
                &mut store_bytes
            } else {
                &mut sram_bytes
            };
            *traffic += run.read_bytes(port, run.elements_read(port, tile));
        }
        let reads = run.weight_reads(tile) as f64;
        match (job.weights, &choice.buffers) {
            (None, _) => {}
            (Some(weights), None) => store_bytes += reads * weights.bytes() as f64,
            (Some(weights), Some(buffers)) => {
                let first = weights.slice_bytes(buffers.slices[0]);
                let head_start = self.slack_before(step).map_or(0.0, |slack| slack.cycles);
                let until_last_slice = npu.fetch_cycles(weights.bytes()) - head_start;
                busy += (npu.fetch_cycles(first) - head_start).max(0.0);
                busy = busy.max(until_last_slice + choice.slack.cycles);
                let encoded = weights.encoded_bytes();
                let fetched = encoded.saturating_sub(if buffers.is_prefetched { first } else { 0 }) as f64;
                sram_bytes += fetched + reads * encoded as f64;
                // Vela counts the scales as read from where they are stored.
                store_bytes += fetched + reads * (weights.bytes() - encoded) as f64;
            }
        }
        let memory = (sram_bytes / npu.sram.bytes_per_cycle).max(store_bytes / npu.store.bytes_per_cycle);
        let time = |cycles: f64| Picos::from_seconds(cycles * job.repeats as f64 / npu.cycles_per_second);
        Some(Cost::overlapped(time(busy), time(memory)))
    }
}
