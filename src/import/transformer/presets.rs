//! The built-in models.

use std::sync::LazyLock;

use serde_json::{Map, Value};

use crate::{files, names};

pub static PRESETS: LazyLock<Map<String, Value>> =
    LazyLock::new(|| files::from_toml(include_str!("../../../datasets/models.toml")).expect("the presets are tested"));

pub fn is_name(name: &str) -> bool {
    PRESETS.contains_key(&names::fold(name))
}

/// By its name, or by the id of a model on the Hub that has this config.
pub fn find(name: &str) -> Option<&'static Value> {
    let has_id = |config: &&Value| {
        let mut ids = config["hub"].as_array().into_iter().flatten().filter_map(Value::as_str);
        ids.any(|id| id.eq_ignore_ascii_case(name))
    };
    PRESETS
        .get(&names::fold(name))
        .or_else(|| PRESETS.values().find(has_id))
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
