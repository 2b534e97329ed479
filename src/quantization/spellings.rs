//! The names that checkpoints give to a module, which the graph knows only in Llama's spelling.

use rustc_hash::FxHashSet;

use crate::graph::{Origin, Tower};

/// Other words for a part of a module's name.
const SYNONYMS: &[(&str, &[&str])] = &[
    ("self_attn", &["attn", "attention", "self_attention", "mixer"]),
    ("linear_attn", &["self_attn"]),
    ("mixer", &["mamba"]),
    ("mlp", &["block_sparse_moe", "feed_forward", "ffn", "moe", "mixer"]),
    ("shared_experts", &["shared_expert", "share_expert", "shared_mlp"]),
    ("experts", &["switch_mlp"]),
    ("gate", &["router"]),
    ("gate_proj", &["w1", "gate_up_proj"]),
    ("up_proj", &["w3", "gate_up_proj", "fc1", "c_fc", "dense_h_to_4h"]),
    ("down_proj", &["w2", "fc2", "c_proj", "dense_4h_to_h"]),
    ("q_proj", &["wq", "qkv_proj", "query_key_value", "c_attn"]),
    ("k_proj", &["wk", "qkv_proj", "query_key_value", "c_attn"]),
    ("v_proj", &["wv", "qkv_proj", "query_key_value", "c_attn"]),
    ("o_proj", &["wo", "out_proj", "dense", "c_proj"]),
    ("in_proj_qkv", &["in_proj_qkvz"]),
    ("in_proj_z", &["in_proj_qkvz"]),
    ("in_proj_b", &["in_proj_ba"]),
    ("in_proj_a", &["in_proj_ba"]),
    ("embed_tokens", &["embeddings"]),
    ("lm_head", &["head"]),
];

/// Families whose modules nest otherwise: the start of a `model_type`, and how the start of a name changes.
const MOVED: &[(&str, &str, &str)] = &[
    ("gemma4", "mlp.experts", "experts"),
    ("gemma4", "mlp.shared_experts", "mlp"),
];

/// Spells modules in the ways that one config's patterns could mean.
#[derive(Debug)]
pub struct Spellings {
    words: FxHashSet<String>,
    moved: Vec<(&'static str, &'static str)>,
}

impl Spellings {
    pub fn new<'a>(patterns: impl Iterator<Item = &'a str>, model_type: &str) -> Self {
        let words: FxHashSet<&str> = patterns
            .flat_map(|pattern| pattern.split(|next: char| !next.is_ascii_alphanumeric() && next != '_'))
            .collect();
        let moved = MOVED.iter().filter(|(family, ..)| model_type.starts_with(family));
        Self {
            words: words.into_iter().map(str::to_owned).collect(),
            moved: moved.map(|&(_, from, to)| (from, to)).collect(),
        }
    }

    /// Only a synonym that some pattern uses is tried, which keeps the list short.
    pub fn of_module(&self, module: &str) -> Vec<String> {
        let moved = self
            .moved
            .iter()
            .find_map(|(from, to)| Some(format!("{to}{}", module.strip_prefix(from)?)));
        let mut names = vec![String::new()];
        for part in moved.as_deref().unwrap_or(module).split('.') {
            let synonyms = SYNONYMS
                .iter()
                .filter(|(own, _)| *own == part)
                .flat_map(|(_, others)| others.iter());
            let mut choices = vec![part];
            choices.extend(synonyms.filter(|word| self.words.contains(**word)));
            choices.extend((part == "experts").then_some("experts.0"));
            let longer = |name: &String| {
                let dot = if name.is_empty() { "" } else { "." };
                choices
                    .iter()
                    .map(|choice| format!("{name}{dot}{choice}"))
                    .collect::<Vec<_>>()
            };
            names = names.iter().flat_map(longer).collect();
        }
        names
    }

    /// What may stand before the module's name in one layer.
    pub fn prefixes(&self, origin: &Origin, layer: Option<u32>) -> Vec<String> {
        let wrappers: &[&str] = match origin.tower {
            Tower::Vision => &["vision_tower.", "model.visual."],
            Tower::Audio => &["audio_tower."],
            Tower::Prediction => &["mtp."],
            Tower::Encoder => &["model.encoder."],
            Tower::Text if self.words.contains("backbone") => &["backbone."],
            Tower::Text if self.words.contains("language_model") => &["model.language_model.", "language_model.model."],
            Tower::Text => &["model."],
        };
        match layer {
            Some(layer) => wrappers
                .iter()
                .map(|wrapper| format!("{wrapper}layers.{layer}."))
                .collect(),
            None if origin.tower == Tower::Text => wrappers
                .iter()
                .map(|&wrapper| wrapper.into())
                .chain([String::new()])
                .collect(),
            None => wrappers.iter().map(|&wrapper| wrapper.into()).collect(),
        }
    }
}
