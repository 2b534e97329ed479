//! The built-in devices.

use std::sync::LazyLock;

use super::{ClusterFile, DeviceEntry};
use crate::error::Result;
use crate::{files, names};

static ENTRIES: LazyLock<Vec<DeviceEntry>> = LazyLock::new(|| {
    let read = |text| {
        files::from_toml::<ClusterFile>(text)
            .expect("the catalogue is tested")
            .device
    };
    let mut fits = read(include_str!("../../datasets/fitted.toml"));
    let with_fit = |entry: DeviceEntry| match fits.iter().position(|fit| fit.name == entry.name) {
        Some(index) => entry.or(fits.swap_remove(index)),
        None => entry,
    };
    read(include_str!("../../datasets/devices.toml"))
        .into_iter()
        .map(with_fit)
        .collect()
});

pub fn entries() -> &'static [DeviceEntry] {
    &ENTRIES
}

pub fn entry(name: &str) -> Result<DeviceEntry> {
    let wanted = names::fold(name).replace(' ', "-");
    entries()
        .iter()
        .find(|entry| entry.name.as_deref() == Some(&wanted))
        .cloned()
        .ok_or_else(|| {
            let known = entries().iter().filter_map(|entry| entry.name.as_deref());
            let family: Vec<&str> = known
                .clone()
                .filter(|known| known.starts_with(&format!("{wanted}-")))
                .collect();
            let error = names::unknown("device", name, known).or_help("`dryfit devices` lists them");
            if family.len() > 1 {
                error.with_help(format!("choose from {}", family.join(", ")))
            } else {
                error
            }
        })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_device_loads_with_a_source_and_a_dated_price() {
        for entry in entries() {
            assert!(
                entry.source.is_some() && entry.price_per_hour.is_some() == entry.price_date.is_some(),
                "{entry:?}"
            );
            let printed = ClusterFile::of(entry.clone()).to_toml().unwrap();
            let again: ClusterFile = files::from_toml(&printed).unwrap();
            assert_eq!(again.device[0].clone().into_device(), entry.clone().into_device());
        }
    }

    #[test]
    fn capacity_is_what_the_device_reports() {
        assert_eq!(
            entry("H100-SXM").unwrap().into_device().unwrap().memory,
            Some(81_079 << 20)
        );
    }
}
