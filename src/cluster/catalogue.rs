//! The built-in devices. An entry is parsed when it is first asked for, so an answer's time does not grow with them.

use std::sync::{LazyLock, OnceLock};

use super::{ClusterFile, DeviceEntry};
use crate::error::Result;
use crate::evidence::FittedValues;
use crate::{files, names};

const DATA_SHEETS: [&str; 6] = [
    include_str!("../../datasets/devices/nvidia-servers.toml"),
    include_str!("../../datasets/devices/nvidia-cards.toml"),
    include_str!("../../datasets/devices/amd.toml"),
    include_str!("../../datasets/devices/unified.toml"),
    include_str!("../../datasets/devices/accelerators.toml"),
    include_str!("../../datasets/devices/edge.toml"),
];
const CONSTANTS: [&str; 2] = [
    include_str!("../../datasets/fitted.toml"),
    include_str!("../../datasets/published.toml"),
];

struct Listing {
    name: &'static str,
    data_sheet: &'static str,
    constants: Option<&'static str>,
    parsed: OnceLock<DeviceEntry>,
}

impl Listing {
    fn entry(&self) -> &DeviceEntry {
        let parse = |table: &str| {
            let file: Result<ClusterFile> = files::from_toml(&format!("[[device]]{table}"));
            file.expect("the catalogue is tested").device.remove(0)
        };
        self.parsed.get_or_init(|| {
            let mut entry = parse(self.data_sheet).or(self.constants.map(parse).unwrap_or_default());
            for (_, key, fitted) in FittedValues::built_in().of_device(self.name) {
                entry
                    .fitted
                    .get_or_insert_default()
                    .insert(key.to_owned(), fitted.value);
            }
            entry
        })
    }
}

/// The name and the text of each `[[device]]`.
fn tables(file: &'static str) -> impl Iterator<Item = (&'static str, &'static str)> {
    files::tables_after("[[device]]", file).map(|table| (text_of("name = ", table), table))
}

fn text_of(key: &str, table: &'static str) -> &'static str {
    let value = table.lines().find_map(|line| line.strip_prefix(key));
    value.expect("the catalogue is tested").trim_matches('"')
}

static LISTINGS: LazyLock<Vec<Listing>> = LazyLock::new(|| {
    let constants: Vec<_> = CONSTANTS.into_iter().flat_map(tables).collect();
    let listing = |(name, data_sheet)| Listing {
        name,
        data_sheet,
        constants: constants.iter().find(|(of, _)| *of == name).map(|&(_, table)| table),
        parsed: OnceLock::new(),
    };
    DATA_SHEETS.into_iter().flat_map(tables).map(listing).collect()
});

pub fn names() -> impl Iterator<Item = &'static str> + Clone {
    LISTINGS.iter().map(|listing| listing.name)
}

/// Every device. This parses them all.
pub fn entries() -> impl Iterator<Item = &'static DeviceEntry> {
    LISTINGS.iter().map(Listing::entry)
}

/// The devices that have a price.
pub fn priced() -> impl Iterator<Item = &'static DeviceEntry> {
    let listings = LISTINGS
        .iter()
        .filter(|listing| listing.data_sheet.contains("\nprice_per_hour = "));
    listings.map(Listing::entry)
}

/// The devices that have constants of their own.
pub(super) fn measured() -> impl Iterator<Item = &'static DeviceEntry> {
    let listings = LISTINGS.iter().filter(|listing| listing.constants.is_some());
    listings.map(Listing::entry)
}

/// Those of one vendor.
pub(super) fn measured_of(vendor: &str) -> impl Iterator<Item = &'static DeviceEntry> {
    let listings = LISTINGS.iter().filter(|listing| listing.constants.is_some());
    let own = listings.filter(move |listing| text_of("vendor = ", listing.data_sheet).eq_ignore_ascii_case(vendor));
    own.map(Listing::entry)
}

/// The device whose driver calls it so.
pub(super) fn reporting_as(reported: &str) -> Option<&'static DeviceEntry> {
    // Only entries that hold the name's last word are worth parsing.
    let last_word = reported.rsplit([' ', '-']).next()?;
    let candidates = LISTINGS.iter().filter(|listing| listing.data_sheet.contains(last_word));
    let matches = |entry: &&DeviceEntry| {
        entry
            .reports_as
            .iter()
            .flatten()
            .any(|ending| reported.ends_with(ending))
    };
    candidates.map(Listing::entry).find(matches)
}

pub(super) fn find(name: &str) -> Option<&'static DeviceEntry> {
    let wanted = names::fold(name).replace(' ', "-");
    LISTINGS
        .iter()
        .find(|listing| listing.name == wanted)
        .map(Listing::entry)
}

pub fn entry(name: &str) -> Result<DeviceEntry> {
    find(name).cloned().ok_or_else(|| {
        let start = format!("{}-", names::fold(name).replace(' ', "-"));
        let variants: Vec<&str> = names().filter(|known| known.starts_with(&start)).collect();
        let error = names::unknown("device", name, names()).or_help("`dryfit devices` lists them");
        match variants.len() {
            0 | 1 => error,
            _ => error.with_help(format!("choose from {}", variants.join(", "))),
        }
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_device_loads_with_a_source_and_a_dated_price() {
        assert_eq!(names::distinct(names()).len(), entries().count());
        assert!(priced().eq(entries().filter(|entry| entry.price_per_hour.is_some())));
        for entry in entries() {
            assert!(entry.source.is_some() && entry.vendor.is_some(), "{entry:?}");
            assert_eq!(entry.price_per_hour.is_some(), entry.price_date.is_some(), "{entry:?}");
            let printed = ClusterFile::of(entry.clone()).to_toml().unwrap();
            let again: ClusterFile = files::from_toml(&printed).unwrap();
            let device = entry.clone().into_device().unwrap();
            assert_eq!(again.device[0].clone().into_device(), Ok(device));
        }
    }

    #[test]
    fn all_constants_belong_to_one_device_each() {
        assert_eq!(measured().count(), CONSTANTS.into_iter().flat_map(tables).count());
    }

    #[test]
    fn capacity_is_what_the_device_reports() {
        let device = entry("H100-SXM").unwrap().into_device().unwrap();
        assert_eq!(device.memory, Some(81_079 << 20));
    }
}
