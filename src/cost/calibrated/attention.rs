//! Fused attention: blocks of queries, each walking over its keys on one core.

use super::{Job, Parts, blend, padded};
use crate::cluster::Constant::*;
use crate::graph::{Attention, Sequences};

/// Queries in a block, and keys in one step of its loop.
const BLOCK: f64 = 128.0;
/// Up to this many queries, the heads that share keys share a block too.
const MOST_DECODE_QUERIES: u64 = 8;
/// Into how many parts the keys of a decode may be split, to give idle cores work.
const SPLITS: [f64; 4] = [1.0, 4.0, 16.0, 64.0];
/// A backward pass runs five products for the forward pass's two.
const BACKWARD_WORK: f64 = 2.5;

/// Blocks that wait for a core.
#[derive(Debug, Clone, Copy, Default)]
struct Blocks {
    count: f64,
    /// Seconds on one core, for all of them.
    work: f64,
    longest: f64,
}

impl Blocks {
    fn add(&mut self, count: f64, mean: f64, longest: f64) {
        *self = Self {
            count: self.count + count,
            work: self.work + count * mean,
            longest: self.longest.max(longest),
        };
    }

    /// On average the cores stand idle for half a block at the end.
    fn seconds(&self, cores: f64) -> f64 {
        (self.work / cores + 0.5 * self.longest * (self.count / cores).min(1.0)).max(self.longest)
    }
}

impl Job<'_> {
    pub(super) fn attention(&self, attention: &Attention) -> Parts {
        let rate = self.rate();
        let fraction = self
            .get(AttentionFraction)
            .min(if rate.is_wide { rate.fraction } else { f64::INFINITY });
        let flops = 2.0 * (attention.key_size as f64 + attention.value_size as f64);
        let cores = self.device.cores;
        // For one query against one key, on one core.
        let mut score = flops * cores / (rate.peak * fraction) + self.get(ScoreTime) / fraction.max(1.0);
        if attention.backward {
            score *= BACKWARD_WORK / self.get(AttentionGradientFactor).min(1.0);
        }
        let groups = attention
            .batch
            .iter()
            .filter(|group| group.count > 0 && group.queries > 0);
        let compute = if self.is_gpu() {
            let is_decode = |group: &&Sequences| group.queries <= MOST_DECODE_QUERIES && !attention.backward;
            self.decode(attention, groups.clone().filter(is_decode), score)
                + self.prefill(attention, groups.filter(|group| !is_decode(group)), score)
        } else {
            let pairs = |group: &Sequences| group.count as f64 * group.queries as f64 * attention.mean_keys(group);
            groups.map(pairs).sum::<f64>() * attention.heads as f64 * score / cores
        };
        let mut memory = self.ideal_memory / self.get(KeysFraction);
        if attention.batch.iter().all(|group| group.queries >= group.context) {
            // All of its keys were just written, unlike those of a decode.
            memory *= self.cached(self.kernel.work.bytes as f64, PrefillCacheSpeedup);
        }
        Parts::new(
            self.get(AttentionFloor),
            blend(compute, self.absorbed_seconds()),
            memory,
        )
    }

    fn prefill<'a>(&self, attention: &Attention, groups: impl Iterator<Item = &'a Sequences>, score: f64) -> f64 {
        let (mut blocks, fixed) = (Blocks::default(), self.get(PrefillBlockTime));
        for group in groups {
            let (queries, most_keys) = (group.queries as f64, visible_keys(attention, group));
            let per_head = (queries / BLOCK).ceil();
            let rows = queries.min(BLOCK);
            // A block on the diagonal computes its masked half too.
            let keys = (attention.mean_keys(group) + BLOCK / 2.0).min(most_keys.max(BLOCK / 2.0));
            let count = group.count as f64 * attention.heads as f64 * per_head;
            blocks.add(
                count,
                rows * keys * score + fixed,
                rows * most_keys.max(keys) * score + fixed,
            );
        }
        blocks.seconds(self.device.cores)
    }

    fn decode<'a>(
        &self,
        attention: &Attention,
        groups: impl Iterator<Item = &'a Sequences> + Clone,
        score: f64,
    ) -> f64 {
        let kv_heads = attention.kv_heads.max(1) as f64;
        let loading = (attention.key_size as f64 + attention.value_size as f64) * self.width_of(1) / self.get(KeysLoad);
        let mut best = f64::INFINITY;
        for splits in SPLITS {
            let mut blocks = Blocks::default();
            for group in groups.clone() {
                let queries = group.queries as f64 * attention.heads as f64 / kv_heads;
                let rows = queries.min(BLOCK);
                let keys = padded(visible_keys(attention, group) / splits, BLOCK);
                let fixed = self.get(DecodeBlockTime) * (1.0 + (rows / BLOCK).sqrt());
                let each = keys * loading.max(rows * score) + fixed;
                blocks.add(
                    group.count as f64 * kv_heads * (queries / BLOCK).ceil() * splits,
                    each,
                    each,
                );
            }
            best = best.min(blocks.seconds(self.device.cores) + if splits > 1.0 { self.get(MergeTime) } else { 0.0 });
            if blocks.count == 0.0 {
                break;
            }
        }
        best
    }
}

/// The most keys that one query sees.
fn visible_keys(attention: &Attention, group: &Sequences) -> f64 {
    group.context.min(attention.window.unwrap_or(u64::MAX)) as f64
}
