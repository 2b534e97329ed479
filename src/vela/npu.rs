//! An Ethos-U and its memories, with the figures of `ethos-u-vela` 5.2.0.

use super::job::Extent;
use crate::cluster::Device;
use crate::graph::DType;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Generation {
    U55,
    U65,
    U85,
}

/// One memory, as the NPU sees it. Times are in its cycles.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Memory {
    pub bytes_per_cycle: f64,
    pub read_latency: f64,
    pub write_latency: f64,
    /// A shorter access takes as long as one of this many bytes.
    pub burst: u64,
}

impl Memory {
    pub fn read_cycles(&self, bytes: f64) -> f64 {
        bytes / self.bytes_per_cycle + self.read_latency
    }

    pub fn write_cycles(&self, bytes: f64) -> f64 {
        bytes / self.bytes_per_cycle + self.write_latency
    }
}

/// The cycles that the output stage takes for one element.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct OutputStage {
    pub unary_32: f64,
    pub binary_32: f64,
    pub multiply_to_32: f64,
    pub multiply: f64,
    pub add: f64,
    pub max_pool: f64,
    pub other: f64,
}

/// One array of multipliers, with the buffer that holds a block's inputs and sums.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Core {
    pub macs: u64,
    /// The results that it works on in one step.
    pub micro_block: Extent,
    /// Of 1 KiB each.
    pub banks: u64,
    /// Inputs take banks in multiples of this, and 32-bit numbers in twice as many.
    pub granule: u64,
    /// The same for the 40-bit sums of 16-bit inputs.
    pub wide_granule: u64,
    pub output: OutputStage,
}

const fn output_stage(cycles: [f64; 7]) -> OutputStage {
    let [unary_32, binary_32, multiply_to_32, multiply, add, max_pool, other] = cycles;
    OutputStage {
        unary_32,
        binary_32,
        multiply_to_32,
        multiply,
        add,
        max_pool,
        other,
    }
}

const CORES: [Core; 4] = [
    Core {
        macs: 32,
        micro_block: Extent::new(1, 1, 4),
        banks: 16,
        granule: 2,
        wide_granule: 4,
        output: output_stage([2.0, 3.0, 3.0, 3.0, 6.0, 1.0, 2.0]),
    },
    Core {
        macs: 64,
        micro_block: Extent::new(1, 1, 8),
        banks: 16,
        granule: 2,
        wide_granule: 8,
        output: output_stage([1.0, 1.5, 1.5, 1.5, 3.0, 0.5, 1.0]),
    },
    Core {
        macs: 128,
        micro_block: Extent::new(1, 2, 8),
        banks: 24,
        granule: 4,
        wide_granule: 12,
        output: output_stage([0.75, 1.25, 0.75, 0.75, 1.5, 0.25, 0.5]),
    },
    Core {
        macs: 256,
        micro_block: Extent::new(2, 2, 8),
        banks: 48,
        granule: 8,
        wide_granule: 20,
        output: output_stage([0.625, 1.125, 0.5, 0.375, 0.75, 0.125, 0.25]),
    },
];

#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Npu {
    pub generation: Generation,
    pub core: Core,
    /// An Ethos-U85 is taken as several of the older cores.
    pub cores: u64,
    pub cycles_per_second: f64,
    pub sram: Memory,
    /// Where the weights are: flash or DRAM, or else the SRAM.
    pub store: Memory,
}

impl Npu {
    /// `None` for a device that is no Ethos-U.
    pub fn of(device: &Device) -> Option<Self> {
        let generation = match device.entry.family.as_deref()? {
            "ethos-u55" => Generation::U55,
            "ethos-u65" => Generation::U65,
            "ethos-u85" => Generation::U85,
            _ => return None,
        };
        let macs = device.entry.macs_per_cycle.filter(|&macs| macs > 0)?;
        let core = CORES.into_iter().rfind(|core| core.macs <= macs).unwrap_or(CORES[0]);
        let cycles_per_second = device.flops_per_second(DType::Int8) / 2.0 / macs as f64;
        // Latencies and bursts are those of Vela's example systems: flash beside a U55, and DRAM beside the others.
        let sram = Memory {
            bytes_per_cycle: device.bandwidth / cycles_per_second,
            read_latency: 32.0,
            write_latency: 32.0,
            burst: if generation == Generation::U85 { 64 } else { 32 },
        };
        let store = device
            .weight_area
            .as_ref()
            .and_then(|area| area.bandwidth)
            .map_or(sram, |rate| Memory {
                bytes_per_cycle: rate.0 / cycles_per_second,
                read_latency: if generation == Generation::U55 { 64.0 } else { 500.0 },
                burst: 128,
                ..sram
            });
        Some(Self {
            generation,
            core,
            cores: (macs / core.macs).clamp(1, 64),
            cycles_per_second,
            sram,
            store,
        })
    }

    /// The cycles that the DMA takes to bring weights into SRAM.
    pub fn fetch_cycles(&self, bytes: u64) -> f64 {
        self.store
            .read_cycles(bytes as f64)
            .max(self.sram.write_cycles(bytes as f64))
    }
}
