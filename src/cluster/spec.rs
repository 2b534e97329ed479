//! What `--cluster` names: `h100-sxm`, `64xh100-sxm`, `4xp5.48xlarge`, `host`, a file, or `8xFILE`.

use std::path::Path;

use serde_json::Value;

use super::instances::{self, Instance};
use super::{Cluster, catalogue, check_count, local};
use crate::error::{Error, Located, Result, ensure};
use crate::names;
use crate::units::parse_count;

/// Splits `64xh100-sxm` into its count and the rest.
pub fn split_count(spec: &str) -> Result<(Option<u64>, &str)> {
    let digits = spec.bytes().take_while(u8::is_ascii_digit).count();
    match spec[digits..].trim_start().strip_prefix(['x', 'X', '×']) {
        Some(rest) if digits > 0 && !Path::new(spec).is_file() => {
            Ok((Some(parse_count(&spec[..digits])?), rest.trim_start()))
        }
        _ => Ok((None, spec)),
    }
}

/// The instance type in `p5.48xlarge` or `p5.48xlarge:4`, and what follows its colon.
fn instance_in(name: &str) -> Option<(&'static Instance, Option<&str>)> {
    match name.split_once(':') {
        Some((name, devices)) => Some((instances::find(name)?, Some(devices))),
        None => Some((instances::find(name)?, None)),
    }
}

/// The spec for so many devices of the same hardware.
pub fn resized(spec: &str, devices: u64) -> Result<String> {
    let (_, name) = split_count(spec.trim())?;
    Ok(match instance_in(name) {
        Some((Instance { name, count, .. }, _)) if devices.is_multiple_of(*count) => {
            format!("{}x{name}", devices / count)
        }
        Some((Instance { name, .. }, _)) => format!("{name}:{devices}"),
        None => format!("{devices}x{name}"),
    })
}

/// For a name that is neither a device nor an instance type.
pub fn unknown_hardware(name: &str, as_device: Error) -> Error {
    let types = || instances::all().map(|instance| instance.name.as_str());
    let near = names::nearest(name, catalogue::names().chain(types()));
    let has_their_shape = ["xlarge", "gpu-", "standard-"]
        .iter()
        .any(|part| names::fold(name).contains(part));
    match has_their_shape || near.is_some_and(|near| instances::find(near).is_some()) {
        true => names::unknown("instance type", name, types())
            .or_help("`dryfit devices` lists them; or name the devices, as in 8xh100-sxm"),
        false => as_device,
    }
}

impl Cluster {
    pub(crate) fn from_spec(spec: &str) -> Result<Self> {
        Self::from_spec_with(spec, crate::files::read_document)
    }

    /// `read` supplies the file that the spec names.
    pub(crate) fn from_spec_with(spec: &str, read: impl FnOnce(&Path) -> Result<Value>) -> Result<Self> {
        let place = || format!("--cluster {spec}");
        let (_, name) = split_count(spec.trim()).at(place)?;
        let cluster = match Self::file_in(spec) {
            Some(path) => Self::from_document(&read(path)?).at(|| name)?,
            None => Self::built_in(name).at(place)?,
        };
        cluster.with_count_of(spec)
    }

    /// With as many devices, or instances, as the count in front of a spec says, if it has one.
    pub(crate) fn with_count_of(mut self, spec: &str) -> Result<Self> {
        let place = || format!("--cluster {spec}");
        let (Some(count), name) = split_count(spec.trim()).at(place)? else {
            return Ok(self);
        };
        ensure!(
            self.members.len() == 1,
            "`{name}` has several kinds of device, so a count is ambiguous",
            help("set `count` for each device in a cluster file")
        );
        let each = if self.instance.is_some() {
            self.members[0].count
        } else {
            1
        };
        self.members[0].count = check_count(count.saturating_mul(each)).at(place)?;
        Ok(self)
    }

    fn built_in(name: &str) -> Result<Self> {
        if name.eq_ignore_ascii_case("host") {
            ensure!(
                !cfg!(target_family = "wasm"),
                "a page cannot tell what machine it runs on",
                help("give --cluster a device, as in rtx-4090")
            );
            return Ok(local::detect());
        }
        let Some((instance, devices)) = instance_in(name) else {
            let entry = catalogue::entry(name).map_err(|error| unknown_hardware(name, error))?;
            return entry.into_device().map(Self::of);
        };
        let mut cluster = instance.cluster()?;
        if let Some(devices) = devices {
            cluster.members[0].count = check_count(parse_count(devices)?)?;
        }
        Ok(cluster)
    }

    /// The file that a spec names, if it is not a built-in name.
    pub(crate) fn file_in(spec: &str) -> Option<&Path> {
        let (_, name) = split_count(spec.trim()).ok()?;
        let path = Path::new(name);
        let has_ending = path
            .extension()
            .is_some_and(|ending| ending.eq_ignore_ascii_case("toml") || ending.eq_ignore_ascii_case("json"));
        let is_built_in = || catalogue::find(name).is_some() || instance_in(name).is_some();
        (has_ending || name.contains(['/', '\\']) || (path.is_file() && !is_built_in())).then_some(path)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_resized_spec_has_that_many_devices() {
        for spec in ["t4", "64xh100-sxm", "4xp5.48xlarge", "g6.12xlarge:3"] {
            for devices in [1, 4, 12, 16] {
                let cluster = Cluster::from_spec(&resized(spec, devices).unwrap()).unwrap();
                assert_eq!(cluster.main().count, devices, "{spec}");
            }
        }
    }

    #[test]
    fn a_slip_is_matched_with_its_own_kind() {
        let help = |spec| Cluster::from_spec(spec).unwrap_err().help().map(str::to_owned).unwrap();
        assert_eq!(help("2xp5.48xlrage"), "did you mean `p5.48xlarge`?");
        assert_eq!(help("h100-smx"), "did you mean `h100-sxm`?");
    }
}
