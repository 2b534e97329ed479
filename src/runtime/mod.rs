//! Runtime profiles: the switches and constants of a software stack. Code asks for a switch, never for a name.

mod choices;
mod listing;
mod profile;
mod rules;
mod serving;
mod training;
mod versions;

use std::collections::BTreeMap;
use std::path::Path;

pub use choices::*;
pub use listing::listing;
pub use profile::{Calibration, Runtime};
pub use rules::{Rule, Sharder};
use serde_json::Value;
pub use serving::{CacheCells, MemoryRule, StaticReserve, StepBudget};
pub use training::{Logits, LossKind, NarrowWeights, Offload};

use self::versions::Month;
use crate::error::{Located, Result};
use crate::evidence::FittedValues;
use crate::{files, names};

macro_rules! built_in {
    ($($name:literal),+) => { &[$(($name, include_str!(concat!("../../datasets/runtimes/", $name, ".toml")))),+] };
}

pub const BUILT_IN: &[(&str, &str)] = built_in!(
    "graph",
    "eager",
    "compiled",
    "megatron",
    "deepspeed",
    "nanotron",
    "hf-trainer",
    "hf-deepspeed",
    "unsloth",
    "torchtitan",
    "megatron-core",
    "maxtext",
    "vllm",
    "sglang",
    "tensorrt-llm",
    "llama-cpp",
    "tflite-micro",
    "vela",
    "vela-size",
    "caffe2",
    "graphengine",
    "grappler"
);

/// The commented file of a built-in profile.
pub fn built_in(name: &str) -> Result<&'static str> {
    let found = BUILT_IN.iter().find(|(known, _)| *known == names::fold(name));
    found
        .map(|(_, text)| *text)
        .ok_or_else(|| names::unknown("runtime", name, BUILT_IN.iter().map(|(known, _)| *known)))
}

/// The file that `--runtime` names, if it is not a built-in profile.
pub fn file_in(spec: &str) -> Option<&Path> {
    let name = without_version(spec);
    let path = Path::new(name);
    (built_in(name).is_err() && (path.is_file() || name.contains(['/', '\\', '.']))).then_some(path)
}

/// The `NAME` of `NAME@VERSION`.
pub fn without_version(spec: &str) -> &str {
    versions::split(spec).0
}

/// A profile as it was at `version`, or else in the month of the profile that has it as its base, with the keys of its
/// own `base` beneath. That must be built in.
fn resolve(mut document: Value, version: Option<&str>, month: Option<Month>) -> Result<Value> {
    files::check_format(&document)?;
    let Some(keys) = document.as_object_mut() else {
        return Ok(document);
    };
    let month = versions::take_month(keys, version)?.or(month);
    versions::rewind(keys, month)?;
    if let Some((name, version)) = keys.get("base").and_then(Value::as_str).map(versions::split)
        && let Value::Object(inherited) = resolve(files::from_toml(built_in(name).at(|| "`base`")?)?, version, month)?
    {
        for (key, value) in inherited {
            keys.entry(key).or_insert(value);
        }
    }
    Ok(document)
}

/// Puts a number in the place of each `{ fitted = "NAME" }`, and returns the names by their keys.
fn fill_in(document: &mut Value, values: &FittedValues) -> Result<BTreeMap<String, String>> {
    let mut used = BTreeMap::new();
    for (key, value) in document.as_object_mut().into_iter().flatten() {
        if let Some(name) = value.get("fitted").and_then(Value::as_str).map(str::to_owned) {
            let fitted = values.get(&name).at(|| format!("`{key}`"))?;
            *value = fitted.unit.write(fitted.value);
            used.insert(key.clone(), name);
        }
    }
    Ok(used)
}

impl Runtime {
    /// Loads a built-in profile or a file, either with a version.
    pub fn from_spec(spec: &str) -> Result<Self> {
        Self::with_values(spec, FittedValues::built_in())
    }

    /// Likewise, for a refit that tries other values.
    pub fn with_values(spec: &str, values: &FittedValues) -> Result<Self> {
        let document = match file_in(spec) {
            Some(path) => files::read_document(path)?,
            None => files::from_toml(built_in(without_version(spec)).at(|| "--runtime")?)?,
        };
        Self::from_document(document, spec, values)
    }

    /// Reads the content of the file that `spec` names.
    pub fn from_bytes(spec: &str, bytes: &[u8]) -> Result<Self> {
        Self::from_document(
            files::decode(bytes)
                .and_then(|text| files::parse_document(&text))
                .at(|| spec)?,
            spec,
            FittedValues::built_in(),
        )
    }

    /// For a `spec` with a release that the profile cannot date.
    pub fn version_warning(&self, spec: &str) -> Option<String> {
        let name = without_version(spec);
        self.passes_over_release
            .then(|| format!("{name} lists no releases, so this is today's; give a month, as in {name}@2025-10"))
    }

    fn from_document(document: Value, spec: &str, values: &FittedValues) -> Result<Self> {
        let version = versions::split(spec).1;
        let passes_over_release =
            version.is_some_and(|version| !versions::is_month(version)) && document["releases"].is_null();
        let read = |mut document| {
            let fitted_values = fill_in(&mut document, values)?;
            Self {
                passes_over_release,
                fitted_values,
                ..files::from_json(&document)?
            }
            .with_implied_keys()?
            .checked()
        };
        let mut runtime = resolve(document, version, None).and_then(read).at(|| spec)?;
        runtime.stack = runtime.find_stack(spec, values);
        Ok(runtime)
    }

    /// A file is a built-in stack while it changes none of its keys, or if it was calibrated from it.
    fn find_stack(&self, spec: &str, values: &FittedValues) -> Option<String> {
        let name = without_version(spec);
        if built_in(name).is_ok() {
            return Some(names::fold(name));
        }
        if let Some(setup) = self.calibration.as_ref().and_then(|own| own.setups.first()) {
            return Some(setup.stack.clone());
        }
        let keys = |runtime: &Self| {
            serde_json::to_value(Self {
                base: None,
                ..runtime.clone()
            })
            .ok()
        };
        let is_same = |name: &&str| Self::with_values(name, values).is_ok_and(|other| keys(&other) == keys(self));
        let described = BUILT_IN
            .iter()
            .filter(|(_, text)| text.contains(&format!("\"{}\"", self.description)));
        described.map(|&(name, _)| name).find(is_same).map(str::to_owned)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_manual_explains_every_key() {
        let Ok(Value::Object(keys)) = serde_json::to_value(Runtime::default()) else {
            panic!("a profile is a table")
        };
        for key in keys.keys() {
            assert!(
                include_str!("../../docs/runtimes.md").contains(&format!("`{key}`")),
                "{key}"
            );
        }
    }

    #[test]
    fn every_profile_loads_and_describes_itself() {
        for (name, text) in BUILT_IN {
            assert!(text.contains(&Runtime::from_spec(name).unwrap().description), "{name}");
            Runtime::from_spec(&format!("{name}@2000-01")).unwrap();
        }
    }
}
