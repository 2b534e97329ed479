//! Constants for what was not measured on a device, taken from its vendor's GPUs on which it was.

use super::Constant::*;
use super::catalogue::{measured, measured_of};
use super::device::MemoryType;
use super::{Constant, Constants, DeviceEntry, DeviceKind, Measured};
use crate::graph::DType;

/// Slower links than this are taken to be PCIe, where the host's wiring decides and no other host is a guide.
const LEAST_DIRECT_LINK: f64 = 100e9;
/// What a card with power to spare sustains.
const MOST_BORROWED_FRACTION: f64 = 0.95;
const USUAL_VENDOR: &str = "nvidia";

/// Which measurements may speak for a device.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Evidence {
    All,
    /// Not its own, nor those of its family: how it would be priced had it just been released.
    Strangers,
    /// None: the values that a fit starts from.
    None,
}

impl DeviceEntry {
    pub fn fitted_value(&self, constant: Constant) -> Option<f64> {
        self.fitted.as_ref()?.get(constant.key()).copied()
    }

    /// How far nine in ten measured kernels of this kind lay from their prediction.
    pub fn spread_of(&self, kind: Measured) -> Option<f64> {
        self.spread.as_ref()?.get(&kind).map(|share| share.0)
    }

    fn peak_of(&self, dtypes: &[DType]) -> Option<f64> {
        dtypes
            .iter()
            .find_map(|dtype| self.peak.as_ref()?.get(dtype))
            .map(|rate| rate.0)
    }

    fn half_peak(&self) -> Option<f64> {
        self.peak_of(&[DType::Bf16, DType::Fp16])
    }

    /// As given, or else as many as make each core like a recent GPU's.
    pub fn gpu_cores(&self) -> f64 {
        let needs = [
            self.bandwidth.map(|rate| rate.0 / 25e9),
            self.peak_of(&[DType::Fp32]).map(|peak| peak / 0.5e12),
            self.half_peak().map(|peak| peak / 7.5e12),
        ];
        self.cores.map_or_else(
            || needs.into_iter().flatten().fold(1.0, f64::max).round(),
            |cores| cores as f64,
        )
    }

    pub fn vendor(&self) -> &str {
        self.vendor.as_deref().unwrap_or(USUAL_VENDOR)
    }

    pub fn is_amd(&self) -> bool {
        self.vendor().eq_ignore_ascii_case("amd")
    }

    pub fn is_apple(&self) -> bool {
        self.vendor().eq_ignore_ascii_case("apple")
    }

    /// Whole tables of kernels were timed on some GPU of its vendor.
    pub fn has_measured_vendor(&self) -> bool {
        measured_of(self.vendor()).any(|other| other.spread.is_some())
    }

    /// An NVIDIA GPU with matrix units but no bf16. FlashAttention does not run on these.
    pub fn is_before_ampere(&self) -> bool {
        let is_nvidia = self.kind.is_none_or(|kind| kind == DeviceKind::Gpu) && self.vendor() == USUAL_VENDOR;
        is_nvidia && self.peak_of(&[DType::Bf16]).is_none() && self.peak_of(&[DType::Fp16]).is_some()
    }

    pub(super) fn has_direct_links(&self) -> bool {
        self.link.is_some_and(|rate| rate.0 >= LEAST_DIRECT_LINK)
    }

    /// GDDR carries its check bits over the same bus as the data.
    fn pays_for_ecc(&self) -> bool {
        self.memory_type == Some(MemoryType::Gddr) && self.ecc != Some(false)
    }

    fn is_relative_of(&self, other: &Self) -> bool {
        self.family.is_some() && self.family == other.family
    }

    /// The measured devices of its family.
    pub fn measured_relatives(&self) -> impl Iterator<Item = &'static str> {
        let relatives = measured().filter(|other| self.is_relative_of(other));
        relatives.filter_map(|other| other.name.as_deref())
    }

    pub fn constants(&self, kind: DeviceKind, evidence: Evidence) -> Constants {
        let of_vendor = || measured_of(self.vendor());
        let donors: Vec<&Self> = match (kind, evidence) {
            (DeviceKind::Gpu, Evidence::All) => of_vendor().collect(),
            (DeviceKind::Gpu, Evidence::Strangers) => of_vendor().filter(|other| !self.is_relative_of(other)).collect(),
            _ => Vec::new(),
        };
        Constants::from_fn(|constant| {
            let own = self.fitted_value(constant).filter(|_| evidence == Evidence::All);
            own.or_else(|| self.by_rule(constant))
                .or_else(|| self.borrowed(constant, &donors))
                .unwrap_or_else(|| constant.start(kind))
        })
    }

    /// Typical values for hardware that none of the measured devices resembles.
    fn by_rule(&self, constant: Constant) -> Option<f64> {
        match constant {
            // Ranks share the host's bridges.
            QuadFraction if !self.has_direct_links() => Some(0.45),
            OctetFraction if !self.has_direct_links() => Some(0.3),
            // Their fused attention is an older kernel.
            AttentionFraction if self.is_before_ampere() => Some(0.35),
            _ => None,
        }
    }

    /// The median over its family, or else over every GPU of its vendor that has the constant.
    fn borrowed(&self, constant: Constant, donors: &[&Self]) -> Option<f64> {
        let is_alike = |donor: &Self| match constant {
            _ if Constant::OF_WIRING.contains(&constant) => self.has_direct_links() && donor.has_direct_links(),
            MemoryFraction | OperandFraction | WideOperandFraction | ByteOperandFraction | KeysFraction => {
                self.memory_type.is_none() || self.pays_for_ecc() == donor.pays_for_ecc()
            }
            _ => true,
        };
        let among = |relatives_only: bool| {
            let donors = donors
                .iter()
                .filter(|donor| is_alike(donor) && (!relatives_only || self.is_relative_of(donor)));
            median(donors.filter_map(|donor| Some(self.carried_over(constant, donor, donor.fitted_value(constant)?))))
        };
        among(true).or_else(|| among(false))
    }

    /// What a donor's value becomes on this device.
    fn carried_over(&self, constant: Constant, donor: &Self, value: f64) -> f64 {
        let ratio = |of: &dyn Fn(&Self) -> Option<f64>| of(self).zip(of(donor)).map_or(1.0, |(own, its)| own / its);
        // Under a power limit the clock goes about with the root of the watts for each FLOP/s. Matrix units differ
        // too much between generations for this to hold beyond a family.
        let powered = |peak: &dyn Fn(&Self) -> Option<f64>| {
            let watts = ratio(&|entry| Some(entry.watts.filter(|&watts| watts > 0.0)? / peak(entry)?));
            (value * watts.sqrt()).clamp(0.2_f64.min(value), MOST_BORROWED_FRACTION.max(value))
        };
        // A faster core comes with a path that can feed it.
        let fed = |rate: &dyn Fn(&Self) -> Option<f64>| {
            value * ratio(&|entry| Some(rate(entry)? / entry.gpu_cores())).max(1.0)
        };
        let wide_peak = |entry: &Self| entry.peak_of(&[DType::Fp32]);
        match constant {
            WideFraction => powered(&wide_peak),
            HalfFraction | ByteFraction | AttentionFraction if self.is_relative_of(donor) => powered(&Self::half_peak),
            TileLoad | TileStore => fed(&Self::half_peak),
            WideTileLoad => fed(&wide_peak),
            KeysLoad | RowLoad => fed(&|entry| entry.bandwidth.map(|rate| rate.0)),
            _ => value,
        }
    }
}

/// The median spread of the catalogue's devices.
pub fn usual_spread(kind: Measured) -> Option<f64> {
    median(measured().filter_map(|entry| entry.spread_of(kind)))
}

pub fn median(numbers: impl IntoIterator<Item = f64>) -> Option<f64> {
    let mut sorted: Vec<f64> = numbers.into_iter().collect();
    sorted.sort_by(f64::total_cmp);
    let upper = *sorted.get(sorted.len() / 2)?;
    Some(f64::midpoint(sorted[(sorted.len() - 1) / 2], upper))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cluster::Device;

    fn device(text: &str) -> crate::Result<Device> {
        crate::files::from_toml::<DeviceEntry>(text)?.into_device()
    }

    #[test]
    fn a_relative_lends_its_constants_by_the_root_of_the_watts() {
        let (sxm, pcie) = (
            device("base = 'h100-sxm'").unwrap(),
            device("base = 'h100-pcie'").unwrap(),
        );
        let expected = sxm.constants[Constant::HalfFraction] * ((350.0 / 756.0) / (700.0_f64 / 989.0)).sqrt();
        assert!((pcie.constants[Constant::HalfFraction] - expected).abs() < 1e-9);
        assert_eq!(pcie.constants[Constant::Floor], sxm.constants[Constant::Floor]);
    }

    #[test]
    fn pcie_gets_an_ordinary_server_on_any_card() {
        for card in ["base = 'l40s'", "base = 'l4'", "base = 'h100-sxm'\nlink = '30 GB/s'"] {
            let card = device(card).unwrap();
            assert!(card.has_unmeasured_pcie());
            assert_eq!(card.constants[Constant::OctetFraction], 0.3);
        }
    }

    #[test]
    fn no_other_vendor_borrows_from_nvidia() {
        for name in ["mi355x", "rx-7900-xtx", "m4-max", "gaudi3"] {
            let device = device(&format!("base = '{name}'")).unwrap();
            // Every measured NVIDIA GPU has its own value for this one.
            assert_eq!(
                device.constants[Constant::TileTime],
                Constant::TileTime.start(device.kind)
            );
        }
        assert_eq!(
            device("base = 'm4-max'").unwrap().constants[Constant::VectorFraction],
            0.25
        );
    }

    #[test]
    fn another_data_sheet_is_no_longer_the_measured_device() {
        assert!(
            device("base = 'h100-sxm'\nmemory = '1 GiB'")
                .unwrap()
                .entry
                .spread
                .is_some()
        );
        assert!(
            device("base = 'h100-sxm'\nbandwidth = '2 TB/s'")
                .unwrap()
                .entry
                .spread
                .is_none()
        );
    }

    #[test]
    fn own_constants_join_those_of_the_base_and_are_checked() {
        let own = device("base = 't4'\nfitted = { floor_us = 9 }").unwrap();
        assert_eq!(own.constants[Constant::Floor], 9.0);
        assert!(own.entry.fitted_value(Constant::HalfFraction).is_some());
        let help = device("base = 't4'\nfitted = { flor_us = 9 }")
            .unwrap_err()
            .help()
            .map(str::to_owned);
        assert_eq!(help.as_deref(), Some("did you mean `floor_us`?"));
        assert!(device("base = 't4'\nfitted = { memory_fraction = 0 }").is_err());
    }
}
