//! Between the names that other tools give models and those that dryfit has built in.

use std::path::Path;

use serde_json::Value;

use crate::graph::DType;
use crate::import::transformer::presets::{self, PRESETS};

fn hub_ids(config: &Value) -> impl Iterator<Item = &str> {
    config["hub"].as_array().into_iter().flatten().filter_map(Value::as_str)
}

fn last_part(name: &str) -> &str {
    name.trim_end_matches(['/', '\\'])
        .rsplit(['/', '\\'])
        .next()
        .unwrap_or(name)
}

/// The recipe of llama.cpp that a name ends in, as in `Qwen3-8B-Q4_K_M.gguf` or `Qwen3-8B-GGUF:Q4_K_M`, and the rest.
pub fn split_gguf_name(name: &str) -> (&str, Option<DType>) {
    let stem = name.strip_suffix(".gguf").unwrap_or(name);
    let stem = stem.split_once("-00001-of-").map_or(stem, |(first, _)| first);
    match stem
        .rsplit_once([':', '-', '.'])
        .and_then(|(rest, tag)| Some((rest, recipe_of(tag)?)))
    {
        // Unsloth marks its own mixes so.
        Some((rest, recipe)) => (trim_any(rest, &["-UD", ":UD", "-ud", ":ud"]), Some(recipe)),
        None => (
            stem.split_once(':')
                .filter(|(repo, _)| repo.to_lowercase().contains("gguf"))
                .map_or(stem, |(repo, _)| repo),
            None,
        ),
    }
}

fn trim_any<'a>(text: &'a str, endings: &[&str]) -> &'a str {
    endings
        .iter()
        .find_map(|ending| text.strip_suffix(ending))
        .unwrap_or(text)
}

/// A mix that llama.cpp has no name for, such as `Q8_K_XL`, counts as the recipe that it enlarges.
fn recipe_of(tag: &str) -> Option<DType> {
    let tag = tag.to_lowercase();
    let enlarged = || match trim_any(&tag, &["_xl", "_l"]) {
        "q8_k" => "q8_0".parse().ok(),
        base => format!("{base}_m").parse().or_else(|_| base.parse()).ok(),
    };
    tag.parse().ok().or_else(enlarged)
}

/// The preset of which `name` is by all appearances a copy: another owner's, a local folder, or a GGUF file.
pub fn namesake(name: &str) -> Option<&'static str> {
    let own = last_part(name).to_lowercase();
    let own = if own.contains("gguf") {
        split_gguf_name(&own).0
    } else {
        &own
    };
    let own = own.strip_suffix("-gguf").unwrap_or(own);
    let is_it = |(preset, config): &(&String, &Value)| {
        *preset == own || hub_ids(config).any(|id| last_part(id).eq_ignore_ascii_case(own))
    };
    PRESETS.iter().find(is_it).map(|(preset, _)| preset.as_str())
}

/// What a tool that loads checkpoints is to be given for this model.
pub fn checkpoint_name(model: &str) -> &str {
    let path = Path::new(model);
    if path.file_name().is_some_and(|name| name == "config.json") {
        let folder = path.parent().and_then(Path::to_str);
        return folder.filter(|folder| !folder.is_empty()).unwrap_or(".");
    }
    let preset = presets::find(model).filter(|_| presets::is_name(model));
    preset.and_then(|config| hub_ids(config).next()).unwrap_or(model)
}

/// A name for its files, with no folder.
pub fn short_name(model: &str) -> &str {
    last_part(checkpoint_name(model))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_copy_is_known_by_its_name_and_a_variant_is_not() {
        for (name, preset) in [
            ("NousResearch/Llama-2-7b-hf", Some("llama-2-7b")),
            ("/models/Qwen3-8B/", Some("qwen3-8b")),
            ("unsloth/Qwen3-8B-GGUF:Q4_K_M", Some("qwen3-8b")),
            ("models/Meta-Llama-3.1-8B-Instruct.Q8_0.gguf", Some("llama-3.1-8b")),
            ("Qwen/Qwen3-8B-AWQ", None),
        ] {
            assert_eq!(namesake(name), preset, "{name}");
        }
    }
}
