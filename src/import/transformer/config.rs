//! Reading a config's keys, which each family spells its own way.

use serde_json::{Map, Value};

use crate::error::{Result, bail, error};
use crate::files::JSON_HELP;

/// No size in a real config comes near this, and products of a few stay far from overflow.
const MOST_SIZE: u64 = 1 << 28;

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

pub struct Config<'a> {
    pub given: &'a Map<String, Value>,
    pub defaults: &'a Map<String, Value>,
}

impl Config<'_> {
    /// The first of several spellings that is there. An explicit `null` hides the family's default.
    pub fn get<'k>(&self, keys: &[&'k str]) -> Option<(&'k str, &Value)> {
        let first_in = |map| {
            keys.iter()
                .find_map(|&key| Some((key, Map::get(map, key).filter(|value| !value.is_null())?)))
        };
        let is_null = keys.iter().any(|&key| self.given.contains_key(key));
        first_in(self.given).or_else(|| first_in(self.defaults).filter(|_| !is_null))
    }

    pub fn count(&self, keys: &[&str]) -> Result<Option<u64>> {
        let Some((key, value)) = self.get(keys) else {
            return Ok(None);
        };
        match value
            .as_f64()
            .filter(|number| number.fract() == 0.0 && (0.0..=MOST_SIZE as f64).contains(number))
        {
            Some(number) => Ok(Some(number as u64)),
            None => bail!(
                "`{key}` is {value}",
                help("give a whole number from 0 to {MOST_SIZE}, without quotes")
            ),
        }
    }

    /// A count where 0 means "none".
    pub fn positive(&self, keys: &[&str]) -> Result<Option<u64>> {
        Ok(self.count(keys)?.filter(|&count| count > 0))
    }

    pub fn size(&self, keys: &[&str]) -> Result<u64> {
        self.positive(keys)?.ok_or_else(|| {
            error!(
                "`{}` is missing or 0",
                keys[0],
                help("pass the model's own, whole config.json")
            )
        })
    }

    pub fn flag(&self, key: &str, default: bool) -> Result<bool> {
        match self.get(&[key]) {
            Some((_, Value::Bool(flag))) => Ok(*flag),
            Some((_, other)) => bail!("`{key}` is {other}", help("give true or false, without quotes")),
            None => Ok(default),
        }
    }

    pub fn text(&self, keys: &[&str]) -> Option<&str> {
        self.get(keys)?.1.as_str()
    }

    pub fn list(&self, key: &str) -> &[Value] {
        self.get(&[key])
            .and_then(|(_, value)| value.as_array())
            .map_or(&[], Vec::as_slice)
    }

    pub fn is_above_zero(&self, keys: &[&str]) -> bool {
        self.get(keys)
            .and_then(|(_, value)| value.as_f64())
            .is_some_and(|number| number > 0.0)
    }
}
