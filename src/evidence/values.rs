//! Every constant that is fitted to whole runs, with its meaning, its plausible range and its sources.

use std::collections::BTreeMap;
use std::sync::LazyLock;

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::error::Result;
use crate::{files, names};

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Unit {
    #[serde(rename = "number")]
    Number,
    #[serde(rename = "us")]
    Micros,
    #[serde(rename = "%")]
    Percent,
}

impl Unit {
    /// As a profile has it.
    pub fn write(self, number: f64) -> Value {
        match self {
            Self::Number => json!(number),
            Self::Micros => json!(format!("{number}us")),
            Self::Percent => json!(format!("{number}%")),
        }
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct FittedValue {
    pub meaning: String,
    /// For a constant of a device, whose name is then `DEVICE.KEY`. Profiles name the others.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub of_device: bool,
    pub unit: Unit,
    pub value: f64,
    pub range: [f64; 2],
    /// Those whose runs it moves.
    pub sources: Vec<String>,
}

impl FittedValue {
    /// What it is taken to be where no run tells.
    pub fn prior(&self) -> f64 {
        (self.range[0] * self.range[1]).sqrt()
    }

    /// Its range and sources, as a comment.
    pub fn remark(&self) -> String {
        let [low, high] = self.range.map(|end| self.unit.write(end).to_string().replace('"', ""));
        format!("fitted between {low} and {high}, to {}", self.sources.join(", "))
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct FittedValues(pub BTreeMap<String, FittedValue>);

impl FittedValues {
    pub fn built_in() -> &'static Self {
        static VALUES: LazyLock<FittedValues> = LazyLock::new(|| {
            files::from_toml(include_str!("../../datasets/evidence/values.toml")).expect("the values are tested")
        });
        &VALUES
    }

    pub fn get(&self, name: &str) -> Result<&FittedValue> {
        let unknown = || names::unknown("fitted value", name, self.0.keys().map(String::as_str));
        self.0.get(name).ok_or_else(unknown)
    }

    /// Each with its name and the key of its constant.
    pub fn of_device<'a>(&'a self, device: &'a str) -> impl Iterator<Item = (&'a str, &'a str, &'a FittedValue)> {
        self.0.iter().filter_map(move |(name, fitted)| {
            let (owner, key) = name.rsplit_once('.')?;
            (fitted.of_device && owner == device).then_some((name.as_str(), key, fitted))
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cluster::{Constant, catalogue};
    use crate::runtime::BUILT_IN;

    #[test]
    fn every_value_is_in_use_and_within_its_range() {
        for (name, fitted) in &FittedValues::built_in().0 {
            assert!((fitted.range[0]..=fitted.range[1]).contains(&fitted.value), "{name}");
            match name.rsplit_once('.').filter(|_| fitted.of_device) {
                Some((device, key)) => {
                    let constant = Constant::ALL.iter().find(|constant| constant.key() == key).unwrap();
                    assert_eq!(
                        catalogue::entries()
                            .find(|entry| entry.name.as_deref() == Some(device))
                            .unwrap()
                            .fitted_value(*constant),
                        Some(fitted.value)
                    );
                }
                None => {
                    let mention = format!("{{ fitted = \"{name}\" }}");
                    assert!(BUILT_IN.iter().any(|(_, text)| text.contains(&mention)), "{name}");
                }
            }
        }
    }
}
