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
