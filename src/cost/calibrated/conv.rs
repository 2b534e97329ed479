//! Convolutions: as implicit products, or directly where the groups are too narrow for that.

use super::product::Shape;
use super::{Job, Parts, padded};
use crate::cluster::Constant::*;
use crate::graph::{Conv, ConvResult};

/// Matrix units take channels in runs of 32; libraries have kernels with shorter runs for a network's first layers.
fn padded_channels(channels: u64) -> f64 {
    padded(channels as f64, channels.clamp(8, 32).next_power_of_two() as f64)
}

impl Job<'_> {
    pub(super) fn conv(&self, conv: &Conv) -> Parts {
        let factor = if conv.result == ConvResult::Output {
            1.0
        } else {
            self.get(ConvGradientFactor)
        };
        if conv.groups == 1 {
            return self.implicit_product(conv, factor);
        }
        let fraction = self.get(if conv.channels_last {
            DepthwiseFraction
        } else {
            PlanarDepthwiseFraction
        });
        let compute = conv.as_product().flops() / (self.device.vector_flops_per_second() * fraction * factor);
        let direct = self.matrix_parts(
            self.get(ConvFloor),
            compute.max(self.kernel.ideal_compute_seconds(self.device)),
        );
        if conv.in_channels == conv.groups {
            return direct;
        }
        let implicit = self.implicit_product(conv, factor);
        if implicit.total < direct.total {
            implicit
        } else {
            direct
        }
    }

    fn implicit_product(&self, conv: &Conv, factor: f64) -> Parts {
        let mut rate = self.rate().times(self.get(ConvFactor) * factor);
        let on_matrix_units = self.is_gpu() && !rate.is_wide;
        if self.is_gpu() && rate.is_wide && (conv.taps, conv.stride) == (9, 1) {
            rate = rate.times(self.get(WinogradFactor));
        }
        let shape = self.shape_of(conv, on_matrix_units);
        let mut compute = self.multiply(&shape, rate);
        if conv.taps > 1 {
            // A CPU first copies each window into a row.
            let windows = conv.batch as f64 * conv.out_pixels as f64;
            compute += windows * conv.in_channels as f64 * conv.taps as f64 * self.get(UnfoldTime) / self.device.cores;
        }
        let mut parts = self.matrix_parts(self.get(ConvFloor), compute);
        let is_plain_product = (conv.taps, conv.stride, conv.result) == (1, 1, ConvResult::Output);
        if on_matrix_units && !conv.channels_last && !is_plain_product {
            // Matrix units want channels last, so three more kernels read and write each tensor once more.
            let converting = 2.0 * self.ideal_memory / self.get(LayoutFraction);
            parts.memory += converting;
            parts.total += converting + 3.0 * self.get(Floor);
        }
        parts
    }

    fn shape_of(&self, conv: &Conv, on_matrix_units: bool) -> Shape {
        let (groups, taps) = (conv.groups as f64, conv.taps as f64);
        let (inputs, outputs) = (conv.in_channels as f64 / groups, conv.out_channels as f64 / groups);
        let summed = |channels: u64| {
            let own = channels / conv.groups;
            if on_matrix_units {
                padded_channels(own)
            } else {
                own as f64
            }
        };
        let windows = conv.batch as f64 * conv.out_pixels as f64;
        let (rows, columns, depth) = match conv.result {
            ConvResult::Output => (windows, outputs, summed(conv.in_channels) * taps),
            // Each input pixel lies under only some of the taps of a strided window.
            ConvResult::Input => {
                let phases = (conv.stride as f64).clamp(1.0, taps.max(1.0));
                (windows * phases, inputs, summed(conv.out_channels) * taps / phases)
            }
            ConvResult::Filter => (outputs, inputs * taps, windows),
        };
        let width = self.kernel.work.dtype.width();
        let may_split = conv.result == ConvResult::Filter;
        Shape {
            batch: groups,
            rows: (rows, width),
            columns: (columns, width),
            depth,
            may_split,
        }
    }
}
