//! The constants that `dryfit calibrate` fits: what a device's kernels and links reach, beside its data sheet.

use std::collections::BTreeMap;
use std::ops::{Index, IndexMut};

use super::DeviceKind;
use crate::error::{Result, ensure};
use crate::graph::DType;
use crate::names::{self, choice};

/// What a constant measures, which sets its unit and its range.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Unit {
    /// Of a data sheet's figure.
    Fraction,
    /// Of another constant.
    Factor,
    Micros,
    Nanos,
    GigabytesPerSecond,
}

impl Unit {
    /// The least and the greatest value that a file may hold.
    pub fn range(self) -> (f64, f64) {
        match self {
            Self::Fraction => (1e-4, 16.0),
            Self::Factor => (0.02, 16.0),
            Self::Micros => (1e-3, 1e5),
            Self::Nanos => (1e-4, 1e5),
            Self::GigabytesPerSecond => (1e-2, 1e5),
        }
    }

    fn in_base_units(self) -> f64 {
        match self {
            Self::Fraction | Self::Factor => 1.0,
            Self::Micros => 1e-6,
            Self::Nanos => 1e-9,
            Self::GigabytesPerSecond => 1e9,
        }
    }
}

macro_rules! constants {
    ($($(#[$doc:meta])* $variant:ident = $key:literal, $unit:ident, $starts:expr;)+) => {
        #[derive(Debug, Clone, Copy, PartialEq, Eq)]
        pub enum Constant { $($(#[$doc])* $variant),+ }

        impl Constant {
            pub const ALL: &[Self] = &[$(Self::$variant),+];

            /// Its key under `[device.fitted]`.
            pub fn key(self) -> &'static str {
                [$($key),+][self as usize]
            }

            pub fn unit(self) -> Unit {
                [$(Unit::$unit),+][self as usize]
            }

            fn starts(self) -> [f64; 4] {
                const STARTS: &[[f64; 4]] = &[$($starts),+];
                STARTS[self as usize]
            }
        }
    };
}

// `docs/calibration.md` explains each key. The numbers are where a fit starts, for a GPU, a CPU, an accelerator and a
// microcontroller; 0 means that this kind of device has no such cost.
constants! {
    Floor = "floor_us", Micros, [1.9, 1.0, 1.0, 0.0];
    MemoryFraction = "memory_fraction", Fraction, [0.88, 0.8, 0.8, 1.0];
    CacheSpeedup = "cache_speedup", Factor, [1.8, 2.0, 0.0, 0.0];
    VectorFraction = "vector_fraction", Fraction, [0.5, 0.2, 0.05, 0.15];

    WideFraction = "fraction_32_bit", Fraction, [0.8, 0.75, 0.7, 0.6];
    HalfFraction = "fraction_16_bit", Fraction, [0.75, 0.45, 0.75, 0.6];
    ByteFraction = "fraction_8_bit", Fraction, [0.55, 0.45, 0.65, 0.6];
    BurstFactor = "burst_factor", Factor, [1.1, 0.0, 0.0, 0.0];
    WideOperandFraction = "operand_fraction_32_bit", Fraction, [0.85, 0.8, 0.8, 1.0];
    OperandFraction = "operand_fraction_16_bit", Fraction, [0.82, 0.8, 0.8, 1.0];
    ProductFloor = "product_floor_us", Micros, [2.2, 2.0, 1.0, 0.0];
    ByteFloor = "product_floor_8_bit_us", Micros, [3.0, 2.0, 1.0, 0.0];
    ByteOperandFraction = "operand_fraction_8_bit", Fraction, [0.75, 0.8, 0.8, 1.0];
    TileTime = "tile_us", Micros, [0.45, 0.0, 0.0, 0.0];
    SplitTime = "split_us", Micros, [3.0, 0.0, 0.0, 0.0];
    WideSplitTime = "split_32_bit_us", Micros, [5.0, 0.0, 0.0, 0.0];
    TileLoad = "tile_load_gb_s", GigabytesPerSecond, [55.0, 0.0, 0.0, 0.0];
    WideTileLoad = "tile_load_32_bit_gb_s", GigabytesPerSecond, [20.0, 0.0, 0.0, 0.0];
    TileStore = "tile_store_gb_s", GigabytesPerSecond, [50.0, 0.0, 0.0, 0.0];

    ConvFloor = "conv_floor_us", Micros, [6.0, 3.0, 1.0, 0.0];
    ConvFactor = "conv_factor", Factor, [0.9, 0.9, 0.9, 1.0];
    WinogradFactor = "winograd_factor", Factor, [1.3, 0.0, 0.0, 0.0];
    ConvGradientFactor = "conv_gradient_factor", Factor, [0.85, 0.8, 0.85, 0.85];
    UnfoldTime = "unfold_ns", Nanos, [0.0, 0.3, 0.0, 0.0];
    DepthwiseFraction = "depthwise_fraction", Fraction, [0.12, 0.15, 0.02, 0.12];
    PlanarDepthwiseFraction = "planar_depthwise_fraction", Fraction, [0.07, 0.08, 0.02, 0.12];
    LayoutFraction = "layout_fraction", Fraction, [0.85, 0.0, 0.0, 0.0];

    AttentionFloor = "attention_floor_us", Micros, [6.0, 5.0, 2.0, 0.0];
    AttentionFraction = "attention_fraction", Fraction, [0.75, 0.5, 0.5, 0.4];
    AttentionGradientFactor = "attention_gradient_factor", Factor, [0.85, 0.8, 0.8, 0.8];
    KeysFraction = "keys_fraction", Fraction, [0.88, 0.7, 0.75, 1.0];
    PrefillCacheSpeedup = "prefill_cache_speedup", Factor, [1.3, 0.0, 0.0, 0.0];
    ScoreTime = "score_ns", Nanos, [0.03, 1.0, 0.0, 0.0];
    PrefillBlockTime = "prefill_block_us", Micros, [3.0, 0.0, 0.0, 0.0];
    DecodeBlockTime = "decode_block_us", Micros, [2.5, 0.0, 0.0, 0.0];
    MergeTime = "merge_us", Micros, [4.0, 0.0, 0.0, 0.0];
    KeysLoad = "keys_load_gb_s", GigabytesPerSecond, [50.0, 0.0, 0.0, 0.0];

    RowLoad = "row_load_gb_s", GigabytesPerSecond, [50.0, 0.0, 0.0, 0.0];
    RereadFactor = "reread_factor", Factor, [0.4, 0.0, 0.0, 0.0];
    SoftmaxTime = "softmax_ns", Nanos, [0.05, 1.2, 0.0, 0.0];
    LayerNormTime = "layer_norm_ns", Nanos, [0.12, 1.2, 0.0, 0.0];
    RmsNormTime = "rms_norm_ns", Nanos, [0.25, 1.0, 0.0, 0.0];
    GateTime = "gate_ns", Nanos, [0.2, 1.2, 0.0, 0.0];
    RescaleTime = "rescale_ns", Nanos, [0.02, 0.3, 0.0, 0.0];
    ReduceTime = "reduce_ns", Nanos, [0.03, 0.3, 0.0, 0.0];
    PoolTime = "pool_ns", Nanos, [0.06, 0.4, 0.0, 0.0];
    TransposeTime = "transpose_ns", Nanos, [0.3, 1.0, 0.0, 0.0];
    ScatterFraction = "scatter_fraction", Fraction, [0.6, 0.5, 0.5, 1.0];

    LinkLatency = "link_latency_us", Micros, [7.0, 7.0, 7.0, 7.0];
    LinkStep = "link_step_us", Micros, [0.8, 0.8, 0.8, 0.8];
    LinkRamp = "link_ramp_us", Micros, [15.0, 15.0, 15.0, 15.0];
    SendFraction = "send_fraction", Fraction, [0.78, 0.78, 0.78, 0.78];
    PairFraction = "link_fraction_2", Fraction, [0.67, 0.67, 0.67, 0.67];
    QuadFraction = "link_fraction_4", Fraction, [0.77, 0.77, 0.77, 0.77];
    OctetFraction = "link_fraction_8", Fraction, [0.8, 0.8, 0.8, 0.8];
    SwitchFactor = "switch_reduce_factor", Factor, [1.0, 1.0, 1.0, 1.0];
    NetworkLatency = "network_latency_us", Micros, [30.0, 30.0, 30.0, 30.0];
    NetworkRamp = "network_ramp_us", Micros, [60.0, 60.0, 60.0, 60.0];
    NetworkFraction = "network_fraction", Fraction, [0.92, 0.92, 0.92, 0.92];
}

impl Constant {
    /// Those that differ between direct links and PCIe.
    pub const OF_WIRING: [Self; 3] = [Self::QuadFraction, Self::OctetFraction, Self::SwitchFactor];

    /// Its value before any measurement, in its own unit.
    pub fn start(self, kind: DeviceKind) -> f64 {
        self.starts()[kind as usize]
    }

    /// The sustained fraction of the peak for a type that the device has.
    pub fn fraction_for(rated: DType) -> Self {
        match rated.width() {
            _ if rated == DType::Tf32 => Self::HalfFraction,
            4.0.. => Self::WideFraction,
            2.0.. => Self::HalfFraction,
            _ => Self::ByteFraction,
        }
    }
}

/// Refuses a key that is no constant, and a value out of its range.
pub fn check(fitted: &BTreeMap<String, f64>) -> Result<()> {
    for (key, value) in fitted {
        let Some(constant) = Constant::ALL.iter().find(|constant| constant.key() == key) else {
            return Err(names::unknown(
                "fitted constant",
                key,
                Constant::ALL.iter().map(|constant| constant.key()),
            )
            .or_help("docs/calibration.md lists them"));
        };
        let (low, high) = constant.unit().range();
        ensure!(
            (low..=high).contains(value),
            "`{key}` is {value}",
            help("give a number from {low} to {high}")
        );
    }
    Ok(())
}

/// A value for every constant, each in its own unit.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Constants([f64; Constant::ALL.len()]);

impl Constants {
    pub fn from_fn(mut value: impl FnMut(Constant) -> f64) -> Self {
        Self(std::array::from_fn(|index| value(Constant::ALL[index])))
    }

    /// In seconds, bytes per second, or as a plain ratio.
    #[inline]
    pub fn get(&self, constant: Constant) -> f64 {
        self[constant] * constant.unit().in_base_units()
    }
}

impl Index<Constant> for Constants {
    type Output = f64;
    fn index(&self, constant: Constant) -> &f64 {
        &self.0[constant as usize]
    }
}

impl IndexMut<Constant> for Constants {
    fn index_mut(&mut self, constant: Constant) -> &mut f64 {
        &mut self.0[constant as usize]
    }
}

choice! {
    /// What a device's errors are kept apart by.
    pub enum Measured as "kind of kernel" {
        Product = "product",
        Conv = "conv",
        Attention = "attention",
        MemoryBound = "memory_bound",
        Collective = "collective",
    }
}
