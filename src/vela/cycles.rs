//! The cycles and the traffic of a job, by Vela's model of the hardware.

use super::blocks::LARGEST_WINDOW;
use super::job::{BRICK, Extent, Job, Kind, Layout, Port, Tile};
use super::npu::{Memory, Npu};

/// A job with its block.
#[derive(Clone, Copy)]
pub struct Execution<'a> {
    pub npu: &'a Npu,
    pub job: &'a Job,
    pub block: Tile,
    /// The weights are read from a buffer in SRAM.
    pub is_buffered: bool,
}

/// Which ends of a job a tile holds: only there does the pipeline fill and drain.
#[derive(Clone, Copy)]
pub struct Ends {
    pub first: bool,
    pub last: bool,
}

impl Ends {
    pub const BOTH: Self = Self {
        first: true,
        last: true,
    };
}

impl Execution<'_> {
    pub fn weight_memory(&self) -> &Memory {
        if self.is_buffered {
            &self.npu.sram
        } else {
            &self.npu.store
        }
    }

    pub fn memory_of(&self, port: &Port) -> &Memory {
        if port.layout == Layout::Constant {
            &self.npu.store
        } else {
            &self.npu.sram
        }
    }

    /// The cycles that the NPU is busy with a tile, if memory keeps up.
    pub fn cycles(&self, tile: Tile, ends: Ends) -> f64 {
        let (job, sram) = (self.job, &self.npu.sram);
        let block = self.clipped(tile);
        let load = |port: &Port| {
            let elements = port.extent.min(block.input).elements() as f64;
            self.memory_of(port).read_cycles(self.read_bytes(port, elements))
        };
        let load = job.inputs().map(load).fold(0.0, f64::max).floor();
        let store = sram
            .write_cycles(self.written_bytes(block.output.elements() as f64))
            .floor();
        if job.kind == Kind::Transpose {
            let elements = tile.output.elements() as f64;
            return sram
                .read_cycles(self.read_bytes(&job.input, elements))
                .max(sram.write_cycles(self.written_bytes(elements)));
        }
        let each = self.output_cycles();
        if job.kind.is_elementwise() {
            let issue = (load.max(store) / self.block.output.elements() as f64 + each) / 4.0;
            return (issue.max(each) * stored(&job.output, tile.output).elements() as f64).ceil();
        }

        let micro = self.micro_block(tile);
        let blocks = tile.output.blocks(micro).elements() as f64 / block.output.blocks(micro).elements() as f64;
        let scales = job.weights.map_or(0.0, |_| {
            10.0 * block.output.depth as f64 * self.weight_memory().read_latency / 256.0
        });
        let finish = (each * block.output.elements() as f64).ceil().max(scales);
        let multiply = self.multiply_cycles(tile);
        let issue = (if blocks > 1.0 { (store - load).abs() } else { 0.0 } + multiply + finish) / 4.0;
        let (multiply, finish) = (multiply.max(issue), finish.max(issue));
        let steady = if multiply > finish {
            multiply * blocks + if ends.last { finish } else { 0.0 }
        } else {
            finish * blocks + multiply
        };
        steady.floor() + if ends.first { load } else { 0.0 } + if ends.last { store } else { 0.0 }
    }

    fn clipped(&self, tile: Tile) -> Tile {
        Tile {
            input: tile.input.min(self.block.input),
            output: tile.output.min(self.block.output),
        }
    }

    /// A convolution over a single row lays a square of multipliers out along it.
    fn micro_block(&self, tile: Tile) -> Extent {
        let micro = self.npu.core.micro_block;
        let is_row = tile.output.height == 1 && tile.output.width.is_multiple_of(2) && self.job.down.size == 1;
        if micro.height == 2 && is_row && matches!(self.job.kind, Kind::Conv | Kind::Dense) {
            Extent::new(1, 4, micro.depth)
        } else {
            micro
        }
    }

    /// What the multipliers take for one block.
    fn multiply_cycles(&self, tile: Tile) -> f64 {
        let (job, core, block) = (self.job, &self.npu.core, self.clipped(tile));
        let counts = block.output.blocks(self.micro_block(tile));
        let (bytes, spreads_taps) = (job.input.element_bytes, job.spreads_taps());
        // Weights stream in no faster than this for each step.
        let least = 4 * core.micro_block.depth;
        let stall = match (core.macs, job.has_wide_sums()) {
            (32, true) => 7,
            (32, false) | (64 | 128, true) => 3,
            _ => 2,
        };
        let pass = |taps: u64| {
            let (steps, step) = match job.kind {
                kind if kind.is_pool() => (
                    1,
                    taps.max(4) * counts.area() * if core.macs == 32 { 1 } else { 4 * bytes },
                ),
                Kind::Depthwise => (taps.div_ceil(4), least.max(4 * counts.area() * bytes)),
                _ if spreads_taps => (taps.div_ceil(4 / bytes.min(2)), least.max(4 * counts.area())),
                _ => (taps, least.max(4 * counts.area())),
            };
            let stalls = match (counts.area(), counts.depth) {
                (1, 1) => steps,
                (1, depth) => (steps - 1) * depth,
                _ => 0,
            };
            (steps * step * counts.depth + stall * stalls)
                * if spreads_taps { block.input.depth.div_ceil(8) } else { 1 }
        };
        let parts = |size: u64| {
            [(LARGEST_WINDOW, size / LARGEST_WINDOW), (size % LARGEST_WINDOW, 1)]
                .into_iter()
                .filter(|&(part, _)| part > 0)
        };
        let mut cycles = 0.0;
        for (height, down) in parts(job.down.size) {
            for (width, across) in parts(job.across.size) {
                cycles += pass(height * width) as f64 * (down * across) as f64;
            }
        }
        let depths = if job.kind.keeps_channels() {
            1
        } else {
            tile.input.depth.div_ceil(block.input.depth)
        };
        (cycles * depths as f64 / self.npu.cores as f64).floor()
    }

    /// What the output stage takes for one element.
    fn output_cycles(&self) -> f64 {
        let (job, stage) = (self.job, &self.npu.core.output);
        let cycles = match job.kind {
            kind if kind.is_elementwise() && job.input.element_bytes == 4 => {
                if job.second_input.is_some() {
                    stage.binary_32
                } else {
                    stage.unary_32
                }
            }
            Kind::Multiply if job.output.element_bytes == 4 => stage.multiply_to_32,
            Kind::Multiply => stage.multiply,
            Kind::Add => stage.add,
            kind if !kind.is_elementwise() && job.has_wide_sums() => stage.multiply,
            Kind::MaxPool => stage.max_pool,
            _ => stage.other,
        };
        cycles.max(if job.has_table { 1.0 } else { 0.0 }) / self.npu.cores as f64
    }

    /// How often the weights are read for a tile: once for each block of pixels.
    pub fn weight_reads(&self, tile: Tile) -> u64 {
        tile.output.blocks(self.block.output).area()
    }

    /// The elements of an input that are read for a tile.
    pub fn elements_read(&self, port: &Port, tile: Tile) -> f64 {
        let job = self.job;
        if job.kind == Kind::Transpose {
            return tile.input.elements() as f64;
        }
        if job.kind.is_elementwise() {
            let is_scalar = port.extent.elements() == 1;
            return if is_scalar {
                0.0
            } else {
                stored(port, tile.output).elements() as f64
            };
        }
        let counts = tile.output.blocks(self.block.output);
        let blocks = if job.kind.keeps_channels() {
            counts.area()
        } else {
            counts.elements()
        };
        let passes = job.down.size.div_ceil(LARGEST_WINDOW) * job.across.size.div_ceil(LARGEST_WINDOW);
        (self.clipped(tile).input.area() * stored(port, tile.input).depth * passes) as f64 * blocks as f64
    }

    /// The bytes that reading some elements is worth, with the unused part of each burst.
    pub fn read_bytes(&self, port: &Port, elements: f64) -> f64 {
        let block = self.block.input;
        let run = match port.layout {
            Layout::Bricks => BRICK * block.width,
            _ if port.extent.depth * port.element_bytes == block.depth => block.width * block.depth,
            _ => block.depth,
        };
        self.with_waste(port, elements, run * port.element_bytes)
    }

    pub fn written_bytes(&self, elements: f64) -> f64 {
        let (port, block) = (&self.job.output, self.block.output);
        let brick = BRICK * self.npu.cores;
        let run = match port.layout {
            Layout::Bricks => brick * block.width,
            _ if block.depth <= BRICK && port.extent.depth * port.element_bytes == block.depth => {
                block.width * block.depth
            }
            _ => block.depth.min(brick),
        };
        self.with_waste(port, elements, run * port.element_bytes)
    }

    fn with_waste(&self, port: &Port, elements: f64, run_bytes: u64) -> f64 {
        let burst = self.memory_of(port).burst;
        elements * (port.element_bytes * burst) as f64 / run_bytes.min(burst) as f64
    }
}

/// An extent with the padding of a port's layout.
pub fn stored(port: &Port, extent: Extent) -> Extent {
    if port.layout == Layout::Bricks {
        extent.in_bricks()
    } else {
        extent
    }
}
