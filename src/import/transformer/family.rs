//! The rows of `datasets/families.toml`.

use std::collections::BTreeMap;
use std::sync::LazyLock;

use serde::Deserialize;
use serde_json::{Map, Value};

use crate::error::{Result, error};
use crate::{files, names};

/// Where a layer's norms are.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Layout {
    /// Before attention, and before the feed-forward block.
    #[default]
    Pre,
    /// After each residual sum.
    Post,
    /// Before and after each.
    Sandwich,
    /// One, whose result both blocks read.
    Parallel,
}

/// Which layers have a sliding window.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Windowed {
    #[default]
    None,
    All,
    /// Those from `max_window_layers` on, if `use_sliding_window` is set.
    Upper,
    /// All but every `sliding_window_pattern`-th.
    Pattern,
}

/// What the norm on queries and keys spans.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum QkNorm {
    Head,
    Whole,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Positions {
    #[default]
    Rotary,
    Learned,
}

/// A group of projections that has biases, or none.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Bias {
    Qkv,
    Out,
    Mlp,
    Head,
}

#[derive(Debug, Clone, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Family {
    aliases: Vec<String>,
    pub defaults: Map<String, Value>,
    /// More of them, for a `text_config`, from which the library drops every value that is a default.
    pub nested_defaults: Map<String, Value>,
    /// Otherwise RMS norms.
    pub layer_norm: bool,
    pub layout: Layout,
    pub gated: bool,
    /// The checkpoint has one matrix for queries, keys and values, and one for gate and up.
    pub joined: bool,
    pub biases: Vec<Bias>,
    /// Biases that a key of the config turns on.
    pub bias_keys: BTreeMap<Bias, String>,
    pub positions: Positions,
    /// Rows of the position table beyond the position limit.
    pub spare_positions: u64,
    pub window: Windowed,
    pub qk_norm: Option<QkNorm>,
    pub latent: bool,
    pub experts: bool,
    pub shared_expert_gate: bool,
    pub encoder: bool,
}

static FAMILIES: LazyLock<BTreeMap<String, Family>> = LazyLock::new(|| {
    files::from_toml(include_str!("../../../datasets/families.toml")).expect("the families are tested")
});

pub fn find(model_type: &str) -> Result<&'static Family> {
    let is_it = |name: &String| names::fold(name) == names::fold(model_type);
    FAMILIES
        .iter()
        .find(|(name, family)| is_it(name) || family.aliases.iter().any(is_it))
        .map(|(_, family)| family)
        .ok_or_else(|| {
            error!(
                "dryfit does not know the family `{model_type}`, and will not approximate it",
                help(
                    "export the model with torch.export.save and pass the .pt2 file; configs are read for {}",
                    FAMILIES.keys().cloned().collect::<Vec<_>>().join(", ")
                )
            )
        })
}
