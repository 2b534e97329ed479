//! One device: its arithmetic, its memory and its links.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Constants, DeviceEntry, Measured, Wiring};
use crate::graph::{DType, Guesses};
use crate::names::choice;
use crate::units::{ByteRate, ByteSize};

choice! {
    /// What sort of chip a device is.
    pub enum DeviceKind as "kind of device" {
        /// Runs kernels that the host launches, on many cores.
        Gpu = "gpu",
        /// Runs kernels on the host's own threads.
        Cpu = "cpu",
        /// A TPU or another chip built around a few large matrix units.
        Accelerator = "accelerator",
        /// A microcontroller or its NPU, working out of SRAM.
        Microcontroller = "microcontroller",
    }
}

choice! {
    /// The technology of a device's memory, which sets how much of its bandwidth kernels sustain.
    pub enum MemoryType as "memory type" {
        Hbm = "hbm",
        Gddr = "gddr",
        Lpddr = "lpddr",
    }
}

choice! {
    /// What a memory area is for.
    pub enum Holds as "content of an area" {
        Weights = "weights",
    }
}

/// Memory beside the working memory, such as flash.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Area {
    pub name: String,
    pub holds: Holds,
    /// Absent or 0: unknown.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub size: Option<ByteSize>,
    /// Absent: as fast as the working memory.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub bandwidth: Option<ByteRate>,
}

impl Area {
    pub fn capacity(&self) -> Option<u64> {
        self.size.map(|size| size.0).filter(|&size| size > 0)
    }
}

/// A device, as an [`Estimator`](crate::Estimator) sees it.
#[derive(Debug, Clone, PartialEq)]
pub struct Device {
    pub(crate) name: String,
    pub(crate) kind: DeviceKind,
    pub(crate) memory: Option<u64>,
    pub(crate) bandwidth: f64,
    /// Never empty.
    pub(crate) peaks: BTreeMap<DType, f64>,
    /// As given, or estimated.
    pub(crate) cores: f64,
    /// Fitted on it, or else borrowed.
    pub(crate) constants: Constants,
    pub(crate) link: Option<f64>,
    pub(crate) host_link: Option<f64>,
    pub(crate) network: Option<f64>,
    pub(crate) per_node: Option<u64>,
    /// How `link` is wired, where its description says so.
    pub(crate) wiring: Option<Wiring>,
    pub(crate) price_per_hour: Option<f64>,
    /// Where weights live, if not in the working memory.
    pub(crate) weight_area: Option<Area>,
    /// The description that it was made from, with its base merged in, for the facts that few runs need.
    pub(crate) entry: DeviceEntry,
}

/// The types to try, in order, when a device has no peak for one.
fn substitutes(dtype: DType) -> [DType; 4] {
    use DType::*;
    match dtype {
        Fp16 | Int16 | Uint16 => [Fp16, Bf16, Tf32, Fp32],
        Bf16 => [Fp16, Tf32, Fp32, Fp8],
        Fp8 => [Bf16, Fp16, Int8, Fp32],
        Fp6 | Fp4 => [Fp8, Bf16, Fp16, Fp32],
        Int8 | Uint8 | Int4 | Uint4 | Int2 | Uint2 | Bool => [Int8, Fp8, Fp16, Fp32],
        _ => [Fp32, Tf32, Bf16, Fp16],
    }
}

impl Device {
    /// Its name in the catalogue or the cluster file.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// What sort of chip it is.
    pub fn kind(&self) -> DeviceKind {
        self.kind
    }

    /// The size of its working memory, where that is known.
    pub fn capacity_bytes(&self) -> Option<u64> {
        self.memory
    }

    /// The data sheet's bandwidth to its working memory.
    pub fn bytes_per_second(&self) -> f64 {
        self.bandwidth
    }

    /// The data sheet's peak for matrix arithmetic in this type, or in the nearest that the device has.
    pub fn flops_per_second(&self, dtype: DType) -> f64 {
        self.peaks[&self.nearest_type(dtype)]
    }

    pub(crate) fn nearest_type(&self, dtype: DType) -> DType {
        let has = |dtype: &DType| self.peaks.contains_key(dtype);
        std::iter::once(dtype)
            .chain(substitutes(dtype))
            .find(has)
            .or(self.peaks.keys().next().copied())
            .unwrap_or(dtype)
    }

    /// The peak for element-wise arithmetic, which matrix units do not help with.
    pub(crate) fn vector_flops_per_second(&self) -> f64 {
        self.peaks
            .get(&DType::Fp32)
            .copied()
            .unwrap_or_else(|| self.peaks.values().copied().fold(f64::INFINITY, f64::min))
    }

    /// Memory that the driver takes before the first tensor.
    pub(crate) fn driver_memory(&self) -> u64 {
        self.entry.driver_memory.map_or(0, |size| size.0)
    }

    /// The host works in its memory.
    pub(crate) fn shares_memory(&self) -> bool {
        self.entry.shared_memory == Some(true)
    }

    /// Its peers are reached over PCIe, in a server on which nobody timed a collective.
    pub(crate) fn has_unmeasured_pcie(&self) -> bool {
        let entry = &self.entry;
        self.kind == DeviceKind::Gpu && !entry.has_direct_links() && entry.spread_of(Measured::Collective).is_none()
    }

    pub(crate) fn supports(&self, op_name: &str) -> bool {
        self.entry
            .supported_ops
            .as_ref()
            .is_none_or(|ops| ops.iter().any(|op| op.eq_ignore_ascii_case(op_name)))
    }

    /// It has the name of a device of the catalogue, and another speed.
    pub(crate) fn is_edited(&self) -> bool {
        let own = &self.entry;
        super::catalogue::find(&self.name)
            .is_some_and(|listed| (&listed.peak, listed.bandwidth, listed.link) != (&own.peak, own.bandwidth, own.link))
    }

    pub(crate) fn is_unconfirmed(&self, key: &str) -> bool {
        self.entry
            .unconfirmed
            .iter()
            .flatten()
            .any(|unconfirmed| unconfirmed == key)
    }

    pub(crate) fn guess_if_unconfirmed(&self, key: &str, guesses: &mut Guesses) {
        if self.is_unconfirmed(key) {
            let name = &self.name;
            guesses.add(
                format!("{name} {key}"),
                format!("`{key}` of {name} is unconfirmed; `dryfit devices {name}` prints a file to correct"),
            );
        }
    }

    /// Lists what is assumed about matrix arithmetic in `dtype`.
    pub(crate) fn guess_type(&self, dtype: DType, guesses: &mut Guesses) {
        let nearest = self.nearest_type(dtype);
        if nearest != dtype && (dtype, nearest) != (DType::Uint8, DType::Int8) {
            guesses.add(
                dtype.name(),
                format!(
                    "{} has no {dtype} rating, so {dtype} products are priced at its {nearest} peak",
                    self.name
                ),
            );
        }
        self.guess_if_unconfirmed(&format!("peak.{nearest}"), guesses);
    }
}
