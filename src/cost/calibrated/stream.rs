//! Kernels that stream their tensors through the cores: maps, reductions, softmax, norms, copies and pools.

use super::{Job, Parts, blend};
use crate::cluster::Constant::{self, *};
use crate::cluster::DeviceKind;
use crate::graph::{Func, Movement, NormKind, Op, ValueId};

/// A row longer than this no longer stays in a core's registers between its passes.
const RESIDENT_ROW_BYTES: f64 = 12e3;
/// A row longer than this is shared between cores.
const MOST_COLUMNS: f64 = 65_536.0;
/// For a CPU whose description gives none.
const USUAL_CPU_CACHE: f64 = 16e6;

/// How a kernel differs from a plain copy.
#[derive(Debug, Clone, Copy)]
struct Pattern {
    /// What each element costs a core, and how many there are.
    elements: Option<(Constant, f64)>,
    /// One core takes each row of this length.
    columns: Option<f64>,
    /// Its traffic over the least possible.
    passes: f64,
    /// It goes over each row more than once.
    rereads: bool,
    /// Its operands were just written, and may still be in the cache.
    is_warm: bool,
}

impl Job<'_> {
    pub(super) fn stream(&self) -> Parts {
        let (pattern, bytes) = (self.pattern(), self.kernel.work.bytes as f64);
        let fraction = self.get(MemoryFraction);
        let mut memory = self.ideal_memory * pattern.passes / fraction;
        if pattern.is_warm {
            memory *= self.cached(bytes, CacheSpeedup);
        }
        let timed = pattern
            .elements
            .map(|(constant, count)| (self.get(constant), count))
            .filter(|(time, _)| *time > 0.0);
        let (mut on_cores, arithmetic) = match timed {
            Some((time, count)) => (count * time / self.device.cores, self.absorbed_seconds()),
            None => (0.0, self.vector_seconds(self.kernel.work.flops)),
        };
        if let (Some(columns), Some((time, count)), true) = (pattern.columns, timed, self.is_gpu()) {
            let columns = columns.clamp(1.0, MOST_COLUMNS);
            // However few rows there are, one of them must pass through one core.
            on_cores = on_cores.max(columns * time) + bytes * (columns / count).min(1.0) / self.get(RowLoad);
            if pattern.rereads {
                let fits = RESIDENT_ROW_BYTES / (columns * self.width_of(0));
                memory *= 1.0 + self.get(RereadFactor) / (1.0 + fits * fits);
            }
        }
        let mut total = self.get(Floor) + blend(on_cores, memory.max(arithmetic));
        if self.device.kind != DeviceKind::Cpu {
            // The cache only hides the floor: within a model, other kernels compete for it.
            total = total.max(self.ideal_memory / fraction.max(1.0));
        }
        Parts {
            compute: on_cores.max(arithmetic),
            memory,
            total,
        }
    }

    /// The share of its time that traffic of this size still takes, given the cache.
    pub(super) fn cached(&self, bytes: f64, speedup: Constant) -> f64 {
        let usual = (self.device.kind == DeviceKind::Cpu).then_some(USUAL_CPU_CACHE);
        let cache = self
            .device
            .entry
            .cache
            .map(|size| size.0 as f64)
            .or(usual)
            .filter(|&size| size > 0.0);
        match (cache, self.get(speedup)) {
            (None, _) | (_, 0.0) => 1.0,
            (Some(cache), speedup) => 1.0 - (1.0 - 1.0 / speedup) / (1.0 + (2.0 * bytes / cache).powi(2)),
        }
    }

    fn pattern(&self) -> Pattern {
        let (graph, node) = (self.kernel.graph, self.kernel.node);
        let count = |values: &[ValueId]| {
            values
                .iter()
                .map(|&value| graph[value].touched_elements())
                .max()
                .unwrap_or(0) as f64
        };
        let (read, written) = (|| count(&node.inputs), || count(&node.outputs));
        let plain = Pattern {
            elements: None,
            columns: None,
            passes: 1.0,
            rereads: false,
            is_warm: true,
        };
        let each = |constant, count| Pattern {
            elements: Some((constant, count)),
            ..plain
        };
        let rows = |constant, count, columns: u64| Pattern {
            columns: Some(columns as f64),
            ..each(constant, count)
        };
        let normalised = |constant, columns| Pattern {
            rereads: true,
            ..rows(constant, read(), columns)
        };
        let last_dim = || node.outputs.first().map_or(1, |&value| graph[value].last_dim());
        match &node.op {
            Op::Softmax { columns } => normalised(SoftmaxTime, *columns),
            Op::Norm(norm) => match norm.kind {
                NormKind::Layer => normalised(LayerNormTime, norm.columns),
                NormKind::Rms => normalised(RmsNormTime, norm.columns),
                // One pass for the statistics, and one to apply them.
                NormKind::Batch => Pattern {
                    passes: 1.5,
                    ..each(ReduceTime, read())
                },
                NormKind::StoredBatch => plain,
            },
            Op::Map(Func::Gate) => rows(GateTime, written(), last_dim()),
            Op::Map(Func::Rescale) => rows(RescaleTime, written(), last_dim()),
            Op::Map(Func::Update) | Op::Gather => Pattern {
                is_warm: false,
                ..plain
            },
            Op::Reduce(_) | Op::Scan => each(ReduceTime, read()),
            Op::Pool(pool) => each(PoolTime, read().min(written()) * pool.taps as f64),
            Op::Copy(Movement::Resize { taps }) => each(PoolTime, written() * f64::from(*taps)),
            Op::Copy(Movement::Transpose { innermost: true }) => each(TransposeTime, written()),
            Op::Scatter | Op::Route => {
                let passes = (self.get(MemoryFraction) / self.get(ScatterFraction)).max(1.0);
                Pattern { passes, ..plain }
            }
            // A radix sort moves its keys once for each byte.
            Op::Sort => Pattern { passes: 4.0, ..plain },
            _ => plain,
        }
    }
}
