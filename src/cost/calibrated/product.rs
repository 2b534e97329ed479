//! Matrix products, and the layers that are made of them.

use super::{Job, Parts, blend, padded};
use crate::cluster::Constant::{self, *};
use crate::cluster::DeviceKind;
use crate::graph::{Product, Recurrent};

/// The result tiles that a GPU library chooses from, as the shorter and the longer side.
const TILES: [(f64, f64); 5] = [
    (128.0, 256.0),
    (128.0, 128.0),
    (64.0, 64.0),
    (16.0, 128.0),
    (16.0, 32.0),
];
/// Into how many parts it may split the sum, to give idle cores work.
const SPLITS: [f64; 5] = [1.0, 4.0, 16.0, 64.0, 256.0];
/// A tile's loop takes this many terms of the sum at a time.
const STEP: f64 = 32.0;
/// A kernel this long runs halfway between the first clock and the sustained one.
const BURST_SECONDS: f64 = 500e-6;
/// An accelerator above this peak is taken to have arrays of 128 by 128.
const LARGE_ARRAY_PEAK: f64 = 50e12;

/// One side of a product: its length, and the bytes of one element.
pub type Side = (f64, f64);

/// `batch` products of two operands over `depth` terms.
#[derive(Debug, Clone, Copy)]
pub struct Shape {
    pub batch: f64,
    pub rows: Side,
    pub columns: Side,
    pub depth: f64,
    pub may_split: bool,
}

/// What a device's matrix arithmetic sustains in one type.
#[derive(Debug, Clone, Copy)]
pub struct Rate {
    pub peak: f64,
    pub fraction: f64,
    /// The type runs on ordinary lanes, not on matrix units.
    pub is_wide: bool,
}

impl Rate {
    /// Faster or slower by `factor`, though no factor takes it past the peak.
    pub fn times(self, factor: f64) -> Self {
        Self {
            fraction: (self.fraction * factor).min(self.fraction.max(1.0)),
            ..self
        }
    }
}

impl Job<'_> {
    pub(super) fn rate(&self) -> Rate {
        let rated = self.device.nearest_type(self.kernel.work.dtype);
        let fraction = Constant::fraction_for(rated);
        Rate {
            peak: self.device.peaks[&rated],
            fraction: self.get(fraction),
            is_wide: fraction == WideFraction,
        }
    }

    pub(super) fn product(&self, sizes: &Product) -> Parts {
        let shape = Shape {
            batch: sizes.batch as f64,
            rows: (sizes.m as f64, self.width_of(0)),
            columns: (sizes.n as f64, self.width_of(1)),
            depth: sizes.k as f64,
            may_split: true,
        };
        let floor = self.get(if self.is_narrow() { ByteFloor } else { ProductFloor });
        self.matrix_parts(floor, self.multiply(&shape, self.rate()))
    }

    /// The parts of a kernel whose products take `compute` seconds.
    pub(super) fn matrix_parts(&self, floor: f64, compute: f64) -> Parts {
        let fraction = self.operand_fraction();
        Parts::new(
            floor,
            blend(compute, self.absorbed_seconds()),
            self.ideal_memory / fraction,
        )
    }

    fn operand_fraction(&self) -> f64 {
        self.get(match Constant::fraction_for(self.kernel.work.dtype) {
            WideFraction => WideOperandFraction,
            HalfFraction => OperandFraction,
            _ => ByteOperandFraction,
        })
    }

    /// Kernels of 8 bits or fewer also apply scales, and are less tuned.
    fn is_narrow(&self) -> bool {
        self.kernel.work.dtype.is_narrow()
    }

    /// One product and one element-wise kernel for each step, with the weights read again unless the cache holds them.
    pub(super) fn recurrent(&self, layer: &Recurrent) -> Parts {
        let (steps, weights, width) = (layer.steps as f64, layer.weights as f64, self.kernel.work.dtype.width());
        // Four gates over an input and a state of one size.
        let depth = (weights / 2.0).sqrt().max(1.0);
        let rows = (layer.batch as f64, width);
        let shape = Shape {
            batch: 1.0,
            rows,
            columns: (weights / depth, width),
            depth,
            may_split: true,
        };
        let reread = self.cached(weights * width, CacheSpeedup) * weights * width / self.device.bandwidth;
        let memory = (self.ideal_memory + (steps - 1.0) * reread) / self.operand_fraction();
        Parts::new(
            steps * (self.get(ProductFloor) + self.get(Floor)),
            steps * self.multiply(&shape, self.rate()),
            memory,
        )
    }

    /// Seconds for the arithmetic of a product, with what its shape wastes.
    pub(super) fn multiply(&self, shape: &Shape, rate: Rate) -> f64 {
        let at_rate = |results: f64, depth: f64| 2.0 * shape.batch * results * depth / (rate.peak * rate.fraction);
        let (rows, columns) = (shape.rows.0, shape.columns.0);
        let (short, long) = (rows.min(columns), rows.max(columns));
        match self.device.kind {
            DeviceKind::Gpu => {
                // Matrix units start at a higher clock than the power limit lets them keep.
                let burst = if rate.is_wide {
                    rate
                } else {
                    rate.times(self.get(BurstFactor))
                };
                let sustained = at_rate(rows * columns, shape.depth);
                let early = BURST_SECONDS / (BURST_SECONDS + sustained);
                let whole_chip = sustained * (1.0 - early + early * rate.fraction / burst.fraction);
                self.tiled(shape, if burst.fraction > rate.fraction { burst } else { rate })
                    .max(whole_chip)
            }
            // One operand stays in the array, and the other streams through it.
            DeviceKind::Accelerator if rate.peak > LARGE_ARRAY_PEAK => {
                at_rate(padded(short, 8.0) * padded(long, 128.0), padded(shape.depth, 128.0))
            }
            // Each result costs a few terms' worth of loading and storing.
            DeviceKind::Cpu => at_rate(short * padded(long, 16.0), shape.depth + 8.0),
            _ => at_rate(short * padded(long, 8.0), padded(shape.depth, 8.0)),
        }
    }

    /// The best way to deal tiles out to a GPU's cores, in whole waves.
    fn tiled(&self, shape: &Shape, rate: Rate) -> f64 {
        let (short, long) = if shape.rows.0 <= shape.columns.0 {
            (shape.rows, shape.columns)
        } else {
            (shape.columns, shape.rows)
        };
        let cores = self.device.cores;
        // Half of the shortfall from the peak, in ratio, is the power limit, which only a full chip runs into.
        let per_flop = cores / (rate.peak * rate.fraction.sqrt().max(rate.fraction));
        let per_loaded = 1.0 / self.get(if rate.is_wide { WideTileLoad } else { TileLoad });
        // Matrix units run while the next operands load; ordinary lanes also issue the loads.
        let per_term = |results: f64, bytes: f64| match (2.0 * results * per_flop, bytes * per_loaded) {
            (arithmetic, loading) if rate.is_wide => blend(arithmetic, loading),
            (arithmetic, loading) => arithmetic.max(loading),
        };
        // The largest tile reaches the sustained rate, by that rate's definition.
        let (results, edges) = (TILES[0].0 * TILES[0].1, TILES[0].0 + TILES[0].1);
        let sustained = 2.0 * results * cores / (rate.peak * rate.fraction);
        let scale = (sustained / per_term(results, edges * self.kernel.work.dtype.width())).min(1.0);
        let per_result = self.kernel.work.dtype.width().max(2.0) / self.get(TileStore);
        let (tile_time, split_time) = (
            self.get(TileTime),
            self.get(if rate.is_wide { WideSplitTime } else { SplitTime }),
        );
        let mut best = f64::INFINITY;
        for (tile_short, tile_long) in TILES {
            let tiles = shape.batch * (short.0 / tile_short).ceil() * (long.0 / tile_long).ceil();
            let (used_short, used_long) = (tile_short.min(short.0), tile_long.min(long.0));
            let per_term = scale * per_term(tile_short * tile_long, used_short * short.1 + used_long * long.1);
            let fixed = tile_time + used_short * used_long * per_result;
            for splits in SPLITS {
                let waves = (tiles * splits / cores).ceil();
                let merging = if splits > 1.0 { split_time } else { 0.0 };
                best = best.min(waves * (padded(shape.depth / splits, STEP) * per_term + fixed) + merging);
                if !shape.may_split || waves > 2.0 || shape.depth <= splits * STEP {
                    break;
                }
            }
        }
        best
    }
}
