//! Matching modules against a config's patterns: plain names, globs and regular expressions.

use regex::bytes::{RegexBuilder, RegexSet, RegexSetBuilder};
use rustc_hash::FxHashMap;

use crate::error::{Result, ensure, error};

/// Real configs have a few hundred. Plain names are not counted.
const MOST_EXPRESSIONS: usize = 4096;
/// What stands before `layers.N`, and differs between a checkpoint and the code that loads it.
const WRAPPERS: [&str; 4] = ["model.", "language_model.", "backbone.", "transformer."];

#[derive(Debug)]
pub struct Patterns {
    /// For each plain name, its place in the list.
    names: FxHashMap<String, usize>,
    expressions: RegexSet,
    expression_places: Vec<usize>,
    /// The places of the expressions that cannot be compiled, such as those that look ahead.
    pub unreadable: Vec<usize>,
}

enum Pattern {
    Name(String),
    Expression(String),
}

impl Patterns {
    pub fn new<'a>(patterns: impl Iterator<Item = &'a str>) -> Result<Self> {
        let (mut names, mut expressions) = (FxHashMap::default(), Vec::new());
        for (place, pattern) in patterns.enumerate() {
            match classify(pattern) {
                Pattern::Name(name) => _ = names.entry(name).or_insert(place),
                Pattern::Expression(expression) => expressions.push((place, expression)),
            }
        }
        let help = "shorten the list, or remove the quantization and pass --weight-precision";
        ensure!(
            expressions.len() <= MOST_EXPRESSIONS,
            "the quantization has {} patterns; the limit is {MOST_EXPRESSIONS}",
            expressions.len(),
            help("{help}")
        );
        let compile = |expressions: &[(usize, String)]| {
            RegexSetBuilder::new(expressions.iter().map(|(_, expression)| expression))
                .unicode(false)
                .build()
        };
        let mut unreadable = Vec::new();
        let compiled = compile(&expressions).or_else(|_| {
            let is_faulty = |(_, text): &mut (usize, String)| RegexBuilder::new(text).unicode(false).build().is_err();
            unreadable.extend(expressions.extract_if(.., is_faulty).map(|(place, _)| place));
            compile(&expressions)
        });
        Ok(Self {
            names,
            expressions: compiled.map_err(|_| error!("the quantization's patterns are too large", help("{help}")))?,
            expression_places: expressions.iter().map(|&(place, _)| place).collect(),
            unreadable,
        })
    }

    /// The places of the patterns that name this module, or one that holds it.
    pub fn matching(&self, module: &str, found: &mut Vec<usize>) {
        if !self.names.is_empty() {
            let dots = || module.match_indices('.').map(|(at, _)| at);
            for start in std::iter::once(0).chain(dots().map(|at| at + 1)) {
                let ends = dots().filter(|&end| end > start).chain([module.len()]);
                found.extend(ends.filter_map(|end| self.names.get(&module[start..end])));
            }
        }
        if !self.expressions.is_empty() {
            let matches = self.expressions.matches(module.as_bytes());
            found.extend(matches.iter().map(|index| self.expression_places[index]));
        }
    }

    /// The places of all patterns but those that repeat an earlier one.
    pub fn places(&self) -> impl Iterator<Item = usize> {
        self.names.values().chain(&self.expression_places).copied()
    }
}

fn classify(pattern: &str) -> Pattern {
    if let Some(expression) = pattern.strip_prefix("re:") {
        return Pattern::Expression(format!("^(?:{expression})"));
    }
    if pattern.contains(['\\', '(', '[', '|', '^', '$', '+']) {
        return Pattern::Expression(format!(r"(?:^|\.)(?:{pattern})(?:\.|$)"));
    }
    let mut name = pattern;
    while let Some(rest) = WRAPPERS.iter().find_map(|wrapper| name.strip_prefix(wrapper)) {
        name = rest;
    }
    let name = [".weight", ".*", "."]
        .iter()
        .fold(name, |name, ending| name.strip_suffix(ending).unwrap_or(name));
    if !name.contains('*') {
        return Pattern::Name(as_first_expert(name));
    }
    let name = name.strip_prefix('.').unwrap_or(name);
    let parts: Vec<String> = name.split('*').map(regex::escape).collect();
    Pattern::Expression(format!(r"(?:^|\.){}(?:\.|$)", parts.join(".*")))
}

/// The experts of a layer are one tensor here, so the name of any stands for all.
fn as_first_expert(name: &str) -> String {
    match name.split_once("experts.") {
        Some((front, back)) if back.starts_with(|next: char| next.is_ascii_digit()) => {
            let rest = back.trim_start_matches(|next: char| next.is_ascii_digit());
            format!("{front}experts.0{rest}")
        }
        _ => name.to_owned(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pattern_ends_at_a_module() {
        for (pattern, module, is_match) in [
            ("gate", "model.layers.3.mlp.gate", true),
            ("gate", "model.layers.3.mlp.gate_proj", false),
            ("model.layers.1", "model.layers.1.mlp.up_proj", true),
            ("model.layers.1.*", "model.layers.11.mlp.up_proj", false),
            ("model.layers.1*", "model.layers.11.mlp.up_proj", true),
            ("model.language_model.layers.2.mlp", "model.layers.2.mlp.up_proj", true),
            ("model.layers.*.self_attn", "model.layers.7.self_attn.q_proj", true),
            ("*.attn.*", "model.layers.7.self_attn.q_proj", false),
            (".*q_proj", "model.layers.7.self_attn.q_proj", true),
            ("layers.4.mlp.experts.17.w1", "model.layers.4.mlp.experts.0.w1", true),
            (
                r"re:.*mlp\.(gate|up)_proj",
                "model.layers.0.mlp.experts.0.up_proj",
                false,
            ),
            (r"re:model\.layers\.[0-2]\.", "model.layers.2.mlp.up_proj", true),
        ] {
            let mut found = Vec::new();
            Patterns::new([pattern].into_iter())
                .unwrap()
                .matching(module, &mut found);
            assert_eq!(!found.is_empty(), is_match, "{pattern} on {module}");
        }
    }
}
