//! The built-in models.

use std::sync::{LazyLock, OnceLock};

use serde_json::{Map, Value};

use crate::{files, names};

const MODELS: &str = include_str!("../../../datasets/models.toml");

/// All of them, which take longer to parse than most answers do to find.
pub static PRESETS: LazyLock<Map<String, Value>> =
    LazyLock::new(|| files::from_toml(MODELS).expect("the presets are tested"));

/// A preset that is parsed when it is first asked for.
struct Listing {
    name: &'static str,
    table: &'static str,
    config: OnceLock<Value>,
}

fn listing(name: &str) -> Option<&'static Listing> {
    static LISTINGS: LazyLock<Vec<Listing>> = LazyLock::new(|| {
        let tables = files::tables_after("\n[\"", MODELS).filter_map(|table| table.split_once(']'));
        let listing = |(name, table): (&'static str, _)| Listing {
            name: name.trim_end_matches('"'),
            table,
            config: OnceLock::new(),
        };
        tables.map(listing).collect()
    });
    let name = names::fold(name);
    LISTINGS.iter().find(|listing| listing.name == name)
}

pub fn is_name(name: &str) -> bool {
    listing(name).is_some()
}

/// By its name, or by the id of a model on the Hub that has this config.
pub fn find(name: &str) -> Option<&'static Value> {
    let has_id = |config: &&Value| {
        let mut ids = config["hub"].as_array().into_iter().flatten().filter_map(Value::as_str);
        ids.any(|id| id.eq_ignore_ascii_case(name))
    };
    let parse = |table| files::from_toml(table).expect("the presets are tested");
    match listing(name) {
        Some(listing) => Some(listing.config.get_or_init(|| parse(listing.table))),
        None => PRESETS.values().find(has_id),
    }
}

/// The config that a name such as `llama:hidden_size=512,tie_word_embeddings` spells out. A bare key is `true`.
pub fn spelled_out(name: &str) -> Option<Value> {
    let is_word = |word: &str| word.len() > 1 && word.chars().all(|next| next.is_ascii_alphanumeric() || next == '_');
    let (family, pairs) = name
        .split_once(':')
        .filter(|(family, pairs)| is_word(family) && pairs.contains('='))?;
    let mut config = Map::from_iter([("model_type".to_owned(), family.into())]);
    for pair in pairs.split(',') {
        let (key, text) = Some(pair.split_once('=').unwrap_or((pair, "true"))).filter(|(key, _)| is_word(key))?;
        config.insert(
            key.to_owned(),
            serde_json::from_str(text).unwrap_or_else(|_| text.into()),
        );
    }
    Some(config.into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_preset_is_the_same_alone_as_among_all() {
        for (name, config) in PRESETS.iter() {
            assert_eq!(find(name), Some(config), "{name}");
        }
    }
}
