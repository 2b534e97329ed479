//! A checkpoint's scheme for each of its modules.

use std::collections::BTreeMap;

use super::methods::{Method, Reach};
use super::patterns::Patterns;
use super::scheme::Scheme;
use super::spellings::Spellings;
use super::weight::all_weights;
use super::{Stored, Weight};
use crate::error::Result;
use crate::graph::{Graph, Guesses, Origin, Part, Tower};

/// Families name the modules of these towers too freely to match. A pattern that spares any part spares the whole.
const TOWER_WORDS: [(Tower, &[&str]); 2] = [
    (Tower::Vision, &["vision", "visual", "projector", "merge"]),
    (Tower::Audio, &["audio"]),
];
/// Patterns with these words name what is small, is never quantized, or is not loaded.
const HARMLESS_WORDS: [&str; 10] = [
    "index",
    "norm",
    "bias",
    "embed",
    "head",
    "router",
    "conv",
    "mtp",
    "nextn",
    "expert_gate",
];

#[derive(Debug)]
pub struct Rules {
    method: Method,
    patterns: Patterns,
    spellings: Spellings,
    spared_towers: Vec<Tower>,
}

fn mentions(pattern: &str, words: &[&str]) -> bool {
    words.iter().any(|word| pattern.contains(word))
}

impl Rules {
    pub fn new(method: Method, model_type: &str, guesses: &mut Guesses) -> Result<Self> {
        let texts = || method.named.iter().map(|(pattern, _)| pattern.as_str());
        let patterns = Patterns::new(texts())?;
        if let Some(&place) = patterns.unreadable.first() {
            let pattern = &method.named[place].0;
            guesses.add(
                "quantized modules",
                format!("the pattern `{pattern:.80}` cannot be read and is left out, so the weights' size may be off"),
            );
        }
        let is_spared = |words| (method.named.iter()).any(|(text, scheme)| scheme.is_none() && mentions(text, words));
        let spared = TOWER_WORDS.iter().filter(|(_, words)| is_spared(words));
        Ok(Self {
            spared_towers: spared.map(|&(tower, _)| tower).collect(),
            spellings: Spellings::new(texts(), model_type),
            patterns,
            method,
        })
    }

    pub fn names_modules(&self) -> bool {
        !self.method.named.is_empty()
    }

    pub fn store(&self, weight: &Weight<'_>) -> Option<Stored> {
        let origin = weight.origin.filter(|_| weight.matrix.is_some())?;
        let names = self.spellings.of_module(&origin.module);
        let matches = self.matching(origin, origin.layers.first().copied(), &names);
        self.scheme(weight, origin.tower, &matches)?.store(weight)
    }

    fn matching(&self, origin: &Origin, layer: Option<u32>, names: &[String]) -> Vec<usize> {
        let mut found = Vec::new();
        for prefix in self.spellings.prefixes(origin, layer) {
            for name in names {
                self.patterns.matching(&format!("{prefix}{name}"), &mut found);
            }
        }
        found
    }

    fn scheme(&self, weight: &Weight<'_>, tower: Tower, matches: &[usize]) -> Option<Scheme> {
        let (matrix, reach) = (weight.matrix?, self.method.reach);
        let is_text = !matches!(tower, Tower::Vision | Tower::Audio);
        if self.spared_towers.contains(&tower) || weight.part == Part::Positions {
            return None;
        }
        if let Some(&first) = matches.iter().min() {
            return self.method.named[first]
                .1
                .filter(|_| weight.part != Part::Router || reach == Reach::Text);
        }
        let usual = self.method.usual?;
        let is_head = weight.part == Part::Head;
        let is_reached = match reach {
            Reach::TextLayers => is_text && weight.is_inner_matrix(),
            Reach::Layers => weight.is_inner_matrix(),
            Reach::TextLayersAndHead => is_text && (weight.is_inner_matrix() || is_head),
            Reach::Linear => weight.is_inner_matrix() || is_head,
            Reach::Text => {
                is_text
                    && usual
                        .group
                        .is_none_or(|group| matrix.inputs.is_multiple_of(group.inputs))
            }
        };
        is_reached.then_some(usual)
    }

    /// Numbers the layers so that two with different schemes for one module differ.
    pub fn layer_classes(&self, graph: &Graph, guesses: &mut Guesses) -> BTreeMap<(Tower, u64), u64> {
        let mut is_used = vec![false; self.method.named.len()];
        let mut layers = BTreeMap::<(Tower, u64), Vec<Option<Scheme>>>::new();
        for weight in all_weights(graph) {
            let Some(origin) = weight.origin.filter(|_| weight.matrix.is_some()) else {
                continue;
            };
            let names = self.spellings.of_module(&origin.module);
            let outside = origin.layers.is_empty().then_some(None);
            for layer in origin.layers.iter().copied().map(Some).chain(outside) {
                let matches = self.matching(origin, layer, &names);
                matches.iter().for_each(|&place| is_used[place] = true);
                if let Some(layer) = layer {
                    let schemes = layers.entry((origin.tower, layer.into())).or_default();
                    schemes.push(self.scheme(&weight, origin.tower, &matches));
                }
            }
        }
        let text_layers = layers.keys().filter(|(tower, _)| *tower == Tower::Text);
        self.guess_unused(&is_used, text_layers.count(), guesses);
        let class = |own| layers.values().position(|other| other == own).unwrap_or_default() as u64;
        layers.iter().map(|(&layer, own)| (layer, class(own))).collect()
    }

    fn guess_unused(&self, is_used: &[bool], layer_count: usize, guesses: &mut Guesses) {
        let is_beyond_layers = |pattern: &str| {
            let after = pattern.split_once("layers.").map_or("", |(_, after)| after);
            let digits = after.split(|next: char| !next.is_ascii_digit()).next();
            digits
                .and_then(|digits| digits.parse::<usize>().ok())
                .is_some_and(|layer| layer >= layer_count)
        };
        let matters = |&place: &usize| {
            let pattern = self.method.named[place].0.as_str();
            !is_used[place]
                && !mentions(pattern, &HARMLESS_WORDS)
                && !pattern.trim_end_matches(['$', '*']).ends_with("gate")
                && !TOWER_WORDS.iter().any(|(_, words)| mentions(pattern, words))
                && !is_beyond_layers(pattern)
        };
        if let Some(place) = self.patterns.places().filter(matters).min() {
            let pattern = &self.method.named[place].0;
            guesses.add(
                "quantized modules",
                format!(
                    "`{pattern:.80}` names no module that dryfit builds, so the weights' size may be off; \
                     safetensors headers beside the config would settle it"
                ),
            );
        }
    }
}
