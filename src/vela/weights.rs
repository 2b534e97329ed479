//! The size of a layer's weights once Vela has padded and compressed them.

use super::job::{BRICK, Job, Kind};
use super::npu::{Generation, Npu};
use crate::graph::ValueId;

/// A bias, a multiplier and a shift for each channel.
const SCALE_BYTES: u64 = 10;
/// The commonest values get the shortest codes.
const PALETTE: usize = 32;
/// Zeros are coded as runs where they are this many times as common as the next value.
const RUN_THRESHOLD: f64 = 4.0;
/// Trained 8-bit weights without their values: what the coder makes of a bell curve that fills the range.
const USUAL_BITS: f64 = 7.5;

#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Weights {
    /// The constant that they replace.
    pub value: Option<ValueId>,
    channels: u64,
    encoded_bytes: u64,
}

impl Weights {
    /// `histogram` counts each byte among the stored weights, or a sample of them.
    pub fn encode(job: &Job, npu: &Npu, value: Option<ValueId>, histogram: Option<&[i64]>) -> Self {
        let (depth, channels) = (job.input.extent.depth, job.output.extent.depth);
        let bytes = job.input.element_bytes.min(2);
        let (real, padded) = match job.kind {
            Kind::Depthwise => (job.taps(), job.taps().next_multiple_of(4)),
            _ if job.spreads_taps() => (
                job.taps() * depth,
                job.taps().next_multiple_of(4 / bytes) * depth.next_multiple_of(8),
            ),
            _ => (job.taps() * depth, job.taps() * depth.next_multiple_of(32 / bytes)),
        };
        let real = real as f64 * channels as f64;
        // Each core of a U65 has a stream of its own.
        let streams = if npu.generation == Generation::U65 {
            npu.cores
        } else {
            1
        };
        let padding = padded as f64 * channels.next_multiple_of(npu.core.micro_block.depth * streams) as f64 - real;
        let bits = histogram.map_or(real * USUAL_BITS + padding, |histogram| {
            coded_bits(histogram, real, padding)
        });
        Self {
            value,
            channels,
            encoded_bytes: ((bits / 8.0) as u64).max(1).next_multiple_of(16),
        }
    }

    /// Of the weights alone.
    pub fn encoded_bytes(&self) -> u64 {
        self.encoded_bytes
    }

    /// With the scales.
    pub fn bytes(&self) -> u64 {
        self.slice_bytes(self.channels)
    }

    pub fn slice_bytes(&self, channels: u64) -> u64 {
        let share = (self.encoded_bytes as f64 * channels as f64 / self.channels as f64) as u64;
        share.next_multiple_of(BRICK) + (SCALE_BYTES * channels).next_multiple_of(BRICK)
    }
}

/// How often a number occurs, and what stands for it in the stream.
#[derive(Clone, Copy)]
struct Symbol {
    count: f64,
    index: u64,
}

/// The bits for `real` weights with this distribution, among `padding` zeros.
fn coded_bits(histogram: &[i64], real: f64, padding: f64) -> f64 {
    let scale = real / histogram.iter().sum::<i64>().max(1) as f64;
    let symbol = |(byte, &count): (usize, &i64)| {
        let number = byte as u8 as i8;
        Symbol {
            count: count as f64 * scale + if number == 0 { padding } else { 0.0 },
            index: 2 * u64::from(number.unsigned_abs()) + u64::from(number < 0),
        }
    };
    let mut symbols: Vec<Symbol> = histogram
        .iter()
        .enumerate()
        .map(symbol)
        .filter(|symbol| symbol.count > 0.0)
        .collect();
    symbols.sort_by(|a, b| b.count.total_cmp(&a.count));
    match &symbols[..] {
        [zero, rest @ ..]
            if zero.index == 0 && rest.first().is_none_or(|next| zero.count > RUN_THRESHOLD * next.count) =>
        {
            let runs = rest.iter().map(|symbol| symbol.count).sum::<f64>().max(1.0);
            let run_bits = (0..4).map(|shift| runs * f64::from(1 + shift) + zero.count / f64::from(1 << shift));
            value_bits(rest) + run_bits.fold(f64::INFINITY, f64::min)
        }
        all => value_bits(all),
    }
}

/// The best Golomb-Rice code for symbols that are sorted by count, with a palette or without, or else plain numbers.
fn value_bits(symbols: &[Symbol]) -> f64 {
    let rice = |palette: usize, shift: u64| {
        let bits = |(rank, symbol): (usize, &Symbol)| {
            let index = if rank < palette {
                rank as u64
            } else {
                palette as u64 + symbol.index
            };
            symbol.count * (1 + shift + (index >> shift)) as f64
        };
        symbols.iter().enumerate().map(bits).sum::<f64>() + 8.0 * palette.min(symbols.len()) as f64
    };
    let largest = if symbols.len() <= PALETTE {
        symbols.len() as u64
    } else {
        symbols.iter().map(|symbol| symbol.index + 1).max().unwrap_or(1)
    };
    let plain = symbols.iter().map(|symbol| symbol.count).sum::<f64>() * f64::from(largest.next_power_of_two().ilog2());
    (0..6)
        .flat_map(|shift| [rice(0, shift), rice(PALETTE, shift)])
        .fold(plain, f64::min)
}
