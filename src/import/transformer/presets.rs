//! Models by name: the built-in ones, and those in the local Hugging Face cache.

use std::env::var_os;
use std::path::PathBuf;
use std::sync::LazyLock;

use serde_json::{Map, Value};

use crate::{files, names};

pub static PRESETS: LazyLock<Map<String, Value>> =
    LazyLock::new(|| files::from_toml(include_str!("../../../datasets/models.toml")).expect("the presets are tested"));

pub fn find(name: &str) -> Option<&'static Value> {
    PRESETS.get(&names::fold(name))
}

/// The `config.json` of an id such as `openai-community/gpt2`, if it was downloaded earlier.
pub fn cached_config(id: &str) -> Option<PathBuf> {
    let below = |variable: &str, rest: &str| var_os(variable).map(|folder| PathBuf::from(folder).join(rest));
    let hub = below("HF_HUB_CACHE", "")
        .or_else(|| below("HF_HOME", "hub"))
        .or_else(|| below("XDG_CACHE_HOME", "huggingface/hub"))
        .or_else(|| Some(std::env::home_dir()?.join(".cache/huggingface/hub")))?;
    let folder = hub.join(format!("models--{}", id.replace('/', "--")));
    let named = std::fs::read_to_string(folder.join("refs/main"))
        .ok()
        .map(|revision| folder.join("snapshots").join(revision.trim()));
    let mut snapshots: Vec<PathBuf> = std::fs::read_dir(folder.join("snapshots"))
        .ok()?
        .flatten()
        .map(|entry| entry.path())
        .collect();
    snapshots.sort();
    named
        .into_iter()
        .chain(snapshots)
        .map(|snapshot| snapshot.join("config.json"))
        .find(|config| config.is_file())
}
