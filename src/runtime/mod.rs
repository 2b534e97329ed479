//! Runtime profiles: the switches and constants of a software stack. Code asks for a switch, never for a name.

mod choices;
mod profile;

use std::path::Path;

pub use choices::*;
pub use profile::Runtime;
use serde_json::Value;

use crate::error::{Located, Result};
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
    let path = Path::new(spec);
    (built_in(spec).is_err() && (path.is_file() || spec.contains(['/', '\\', '.']))).then_some(path)
}

/// Lays a profile's keys over those of its `base`, which must be built in.
fn with_base(mut document: Value) -> Result<Value> {
    files::check_format(&document)?;
    if let (Some(base), Some(own)) = (document["base"].as_str().map(built_in), document.as_object_mut())
        && let Value::Object(inherited) = with_base(files::from_toml(base.at(|| "`base`")?)?)?
    {
        for (key, value) in inherited {
            own.entry(key).or_insert(value);
        }
    }
    Ok(document)
}

impl Runtime {
    /// Loads a built-in profile or a file.
    pub fn from_spec(spec: &str) -> Result<Self> {
        let document = match file_in(spec) {
            Some(path) => files::read_document(path)?,
            None => files::from_toml(built_in(spec).at(|| "--runtime")?)?,
        };
        Self::from_document(document).at(|| spec)
    }

    /// Reads the content of a file of this name.
    pub fn from_bytes(name: &str, bytes: &[u8]) -> Result<Self> {
        files::decode(bytes)
            .and_then(|text| files::parse_document(&text))
            .and_then(Self::from_document)
            .at(|| name)
    }

    fn from_document(document: Value) -> Result<Self> {
        files::from_json::<Self>(&with_base(document)?)?.checked()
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
        }
    }
}
