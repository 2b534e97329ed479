//! The block in which a job is worked through: as much as the NPU's own buffer holds, shaped to fetch the least.

use super::job::{BRICK, Extent, Job, Reach, Tile};
use super::npu::Npu;

const LARGEST_BLOCK: Extent = Extent::new(32, 64, 128);
/// A larger window takes several passes along that axis.
pub const LARGEST_WINDOW: u64 = 8;
/// Vela splits a job with longer strides into several.
const LONGEST_STRIDE: u64 = 3;
const BANK_BYTES: u64 = 1024;
/// Banks for results on their way out, and for a look-up table.
const OUTPUT_BANKS: u64 = 2;
const TABLE_BANKS: u64 = 2;

/// The block for working through `tile` of a job.
pub fn choose(npu: &Npu, job: &Job, tile: Tile) -> Tile {
    let micro = npu.core.micro_block;
    let largest = tile.output.min(LARGEST_BLOCK).zip(micro, u64::next_multiple_of);
    // A block that is not as deep as the result ends where a brick does.
    let depths = (1..=largest.depth / micro.depth)
        .map(|count| count * micro.depth)
        .filter(|&depth| depth >= tile.output.depth || depth.is_multiple_of(BRICK));
    let mut best = block_for(npu, job, micro);
    let (mut least, mut least_passes) = (f32::INFINITY, f32::INFINITY);
    for depth in depths {
        for height in (micro.height..=largest.height).step_by(micro.height as usize) {
            let widths = (micro.width..=largest.width).step_by(micro.width as usize);
            let blocks = widths.map(|width| block_for(npu, job, Extent::new(height, width, depth)));
            for block in blocks.take_while(|&block| fits(npu, job, tile, block)) {
                let cost = fetches(job, tile, block);
                let passes = tile.input.area() as f32 / tile.input.min(block.input).area() as f32;
                if cost < least {
                    (best, least, least_passes) = (block, cost, f32::INFINITY);
                } else if cost == least && passes <= least_passes && height.max(block.output.width) <= 4 {
                    (best, least_passes) = (block, passes);
                }
            }
        }
    }
    best
}

fn block_for(npu: &Npu, job: &Job, output: Extent) -> Tile {
    let micro = npu.core.micro_block;
    let inputs = |reach: Reach, results: u64, unit: u64| {
        let inputs = (results - 1) * reach.stride.min(LONGEST_STRIDE) + reach.span().min(LARGEST_WINDOW);
        inputs.div_ceil(job.upscale).next_multiple_of(unit)
    };
    let channels = job.input.extent.depth;
    let depth = match job.input.element_bytes {
        _ if job.kind.keeps_channels() => output.depth,
        2 => channels.min(16).next_multiple_of(4),
        _ => channels
            .min(if job.spreads_taps() { 16 } else { 32 })
            .next_multiple_of(8),
    };
    let input = Extent::new(
        inputs(job.down, output.height, micro.height),
        inputs(job.across, output.width, micro.width),
        depth,
    );
    Tile { input, output }
}

/// A result of one row needs no sums for a second.
fn summed(job: &Job, tile: Tile, block: Tile) -> Extent {
    let is_one_row = tile.output.height == 1 && job.down.size == 1;
    Extent {
        height: if is_one_row { 1 } else { block.output.height },
        ..block.output
    }
}

/// Inputs and sums are both held twice, so that one block loads while another is worked on.
fn fits(npu: &Npu, job: &Job, tile: Tile, block: Tile) -> bool {
    let core = &npu.core;
    let banks = |bytes: u64, granule: u64| (bytes.div_ceil(BANK_BYTES) * 2).next_multiple_of(granule);
    let bytes = job.input.element_bytes;
    let input = banks(
        block.input.area() * (block.input.depth * bytes).next_multiple_of(8),
        if bytes > 2 { 2 * core.granule } else { core.granule },
    );
    let sums = summed(job, tile, block).area() * block.output.depth.next_multiple_of(8);
    let beside = if job.kind.is_elementwise() {
        let reads_scalar = bytes <= 2 && job.inputs().any(|port| port.extent.elements() == 1);
        if reads_scalar { 0 } else { input }
    } else if job.has_wide_sums() {
        banks(sums * 5, core.wide_granule)
    } else {
        banks(sums * 4, 2 * core.granule)
    };
    let table = if job.has_table || core.banks > 16 {
        TABLE_BANKS
    } else {
        0
    };
    OUTPUT_BANKS + input + beside + table <= core.banks
}

/// Inputs and weights that are fetched for each result. Ties matter, so this has Vela's precision.
fn fetches(job: &Job, tile: Tile, block: Tile) -> f32 {
    let output = summed(job, tile, block);
    let cost = if job.kind.is_elementwise() {
        tile.output.elements() as f32 / block.output.elements() as f32
    } else {
        let counts = tile.output.blocks(output);
        let passes = job.down.span().div_ceil(LARGEST_WINDOW) * job.across.span().div_ceil(LARGEST_WINDOW);
        let mut inputs = (block.input.area() * tile.input.depth * passes) as f32
            * (tile.output.width as f32 / output.width as f32)
            * (tile.output.height as f32 / output.height as f32);
        let taps = if job.weights.is_some() { job.taps() } else { 0 };
        let mut weights = (taps * tile.input.depth) as f32 * counts.area() as f32;
        if !job.kind.keeps_channels() {
            inputs *= counts.depth as f32;
            weights *= tile.output.depth as f32;
        }
        (inputs + weights) / tile.output.elements() as f32
    };
    // An input that stays in the buffer is not fetched again.
    if tile.input.elements() < 2 * block.input.elements() {
        cost / 2.0
    } else {
        cost
    }
}
