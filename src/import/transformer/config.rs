//! A config's keys, which each family spells its own way, and the configs that it nests.

use serde_json::{Map, Value};

use super::family::{Families, Family};
use crate::error::{Located, Result, bail, ensure, error};
use crate::files::JSON_HELP;
use crate::graph::Guesses;

/// How deep `text_config` and its like may nest.
const MOST_NESTING: usize = 4;
const MOST_LISTED: usize = 8;

/// Parses JSON as Python writes it, where a bare `Infinity` or `NaN` may appear.
pub fn parse_json(text: &str) -> Result<Value> {
    let (mut clean, mut rest) = (String::with_capacity(text.len()), text);
    let (mut in_string, mut escaped) = (false, false);
    while let Some(next) = rest.chars().next() {
        if let Some(word) = ["-Infinity", "Infinity", "NaN"]
            .iter()
            .find(|word| !in_string && rest.starts_with(**word))
        {
            clean.push_str("null");
            rest = &rest[word.len()..];
            continue;
        }
        in_string ^= next == '"' && !escaped;
        escaped = in_string && next == '\\' && !escaped;
        clean.push(next);
        rest = &rest[next.len_utf8()..];
    }
    serde_json::from_str(&clean).map_err(|cause| error!("this is not valid JSON: {cause}", help("{JSON_HELP}")))
}

/// One config with its family: the file itself, or the config of a tower within it.
#[derive(Debug)]
pub struct Config {
    pub family: Family,
    keys: Map<String, Value>,
    /// The library drops every default from a config that it nests, so a missing size is no cause for doubt.
    pub is_nested: bool,
    /// The configs around and within it, by their names in formulas and their places in the list of all.
    pub relatives: Vec<(String, usize)>,
}

impl Config {
    /// The file's own config first, then those that it nests.
    pub fn read_all(keys: &Map<String, Value>, family: Family, families: &Families) -> Result<Vec<Self>> {
        let mut all = vec![Self {
            family,
            keys: keys.clone(),
            is_nested: false,
            relatives: Vec::new(),
        }];
        Self::read_nested(&mut all, families, 0)?;
        Ok(all)
    }

    fn read_nested(all: &mut Vec<Self>, families: &Families, depth: usize) -> Result<()> {
        let outer = all.len() - 1;
        for (key, usual) in all[outer].family.nested().to_vec() {
            ensure!(
                depth < MOST_NESTING && all.len() < MOST_NESTING * MOST_NESTING,
                "configs nest more than {MOST_NESTING} deep, or are too many",
                help("check `nested` in the family")
            );
            let nested = all[outer].nested(&key, &usual, families).at(|| format!("`{key}`"))?;
            let place = all.len();
            all[outer].relatives.push((key, place));
            all.push(Self {
                relatives: vec![("outer".to_owned(), outer)],
                ..nested
            });
            Self::read_nested(all, families, depth + 1)?;
        }
        Ok(())
    }

    fn nested(&self, key: &str, usual: &str, families: &Families) -> Result<Self> {
        let own_type = self.keys.get("model_type");
        let (keys, is_nested) = match self.keys.get(key) {
            Some(Value::Object(keys)) => (keys.clone(), true),
            // Older multimodal configs have the language model's keys at the top.
            None if key == "text_config" && self.keys.contains_key("num_hidden_layers") => (self.keys.clone(), false),
            None | Some(Value::Null) => (Map::new(), true),
            Some(other) => bail!("it is {other}", help("give the keys of that tower, as an object")),
        };
        let named = keys.get("model_type").filter(|&name| Some(name) != own_type);
        let family = match usual.strip_prefix('!') {
            Some(fixed) => families.find(fixed)?,
            None => families.find(named.and_then(Value::as_str).unwrap_or(usual))?,
        };
        Ok(Self {
            family,
            keys,
            is_nested,
            relatives: Vec::new(),
        })
    }

    /// An explicit `null` hides the family's default.
    pub fn get(&self, key: &str) -> Option<&Value> {
        self.given(key).or_else(|| self.family.default(key))
    }

    pub fn given(&self, key: &str) -> Option<&Value> {
        let values = || {
            self.family
                .spellings(key)
                .filter_map(|spelling| self.keys.get(spelling))
        };
        values().find(|value| !value.is_null()).or_else(|| values().next())
    }

    /// The layers that have a value of their own for `key`, each with that value.
    pub fn by_layer<'a>(&'a self, key: &str) -> impl Iterator<Item = (u64, &'a Value)> {
        let layers = self.keys.get("per_layer_config").and_then(Value::as_object);
        layers
            .into_iter()
            .flatten()
            .filter_map(move |(layer, keys)| Some((layer.parse().ok()?, keys.get(key)?)))
    }

    /// Lists the keys that switch something on which no formula reads.
    pub fn guess_unknown_keys(all: &[Self], guesses: &mut Guesses) {
        let mut unknown = Vec::new();
        for config in all {
            let flat = all.iter().filter(|other| !other.is_nested && !config.is_nested);
            let knows = |key: &str| flat.clone().chain([config]).any(|reader| reader.family.knows(key));
            let is_unknown = |&(key, value): &(&String, &Value)| {
                !is_off(value) && config.family.default(key) != Some(value) && !knows(key)
            };
            unknown.extend(
                config
                    .keys
                    .iter()
                    .filter(is_unknown)
                    .map(|(key, _)| format!("`{key:.60}`")),
            );
        }
        let unknown = crate::names::distinct(unknown);
        if !unknown.is_empty() {
            let more = if unknown.len() > MOST_LISTED { " and more" } else { "" };
            let listed = unknown[..unknown.len().min(MOST_LISTED)].join(", ");
            guesses.add(
                "config",
                format!(
                    "the family does not read {listed}{more}, and the model is built without them; if they change \
                     its layers, describe it with --family"
                ),
            );
        }
    }
}

fn is_off(value: &Value) -> bool {
    match value {
        Value::Null | Value::Bool(false) => true,
        Value::Number(number) => number.as_f64() == Some(0.0),
        Value::Array(items) => items.iter().all(is_off),
        Value::Object(keys) => keys.is_empty(),
        _ => false,
    }
}
