//! ONNX's ops, as rows that respell their attributes for the shared shape rules.

mod arrays;
mod attention;
mod call;
mod images;
mod indexing;
mod math;
mod neural;
mod quantized;
mod transformers;

use std::sync::LazyLock;

pub use call::Call;
use rustc_hash::FxHashMap;

use super::lower::{Site, Slot};
use super::{control, sequences};
use crate::error::{Result, bail};
use crate::graph::{Builder, Func, Lowered, Reduction, rules};

pub const OLDEST_OPSET: i64 = 7;
pub const NEWEST_OPSET: i64 = 29;

#[derive(Clone, Copy)]
pub enum Rule {
    /// Element-wise over all inputs, broadcast.
    Map(Func),
    /// Element-wise, shaped like input 0.
    Like(Func),
    Reduce(Reduction),
    With(fn(&mut Call<'_>) -> Result<Lowered>),
    /// Adds its own nodes, because it holds graphs or handles sequences.
    Whole(fn(&Site<'_>, &mut Builder) -> Result<Vec<Slot>>),
}

/// Op names, separated by spaces and each with its [`prefix`], and their rule.
pub type Row = (&'static str, Rule);

const TABLES: &[&[Row]] = &[
    arrays::ROWS,
    attention::ROWS,
    control::ROWS,
    images::ROWS,
    indexing::ROWS,
    math::ROWS,
    neural::ROWS,
    quantized::ROWS,
    sequences::ROWS,
    transformers::ROWS,
];

fn rows() -> impl Iterator<Item = Row> {
    TABLES
        .iter()
        .copied()
        .flatten()
        .flat_map(|&(ops, rule)| ops.split_whitespace().map(move |op| (op, rule)))
}

pub fn rule(key: &str) -> Option<Rule> {
    static RULES: LazyLock<FxHashMap<&str, Rule>> = LazyLock::new(|| rows().collect());
    RULES.get(key).copied()
}

pub fn is_standard(domain: &str) -> bool {
    matches!(domain, "" | "ai.onnx")
}

/// What the tables put before the name of an op in this domain.
pub fn prefix(domain: &str) -> &'static str {
    match domain {
        _ if is_standard(domain) => "",
        "com.microsoft" => "ms.",
        "ai.onnx.ml" => "ml.",
        "ai.onnx.preview" => "preview.",
        "ai.onnx.preview.training" => "training.",
        _ => "other.",
    }
}

/// Whether the op computes gradients or applies them.
pub fn is_training(key: &str) -> bool {
    let is_runtime_op = key.starts_with("ms.")
        && ["Grad", "Optimizer", "Accumulator"]
            .iter()
            .any(|part| key.contains(part));
    is_runtime_op || key.starts_with("training.")
}

impl Rule {
    pub fn apply(self, call: &mut Call<'_>) -> Result<Lowered> {
        match self {
            Self::Map(func) => rules::map(func, &call.all()),
            Self::Like(func) => Ok(rules::map_like(func, call.input(0)?)),
            Self::Reduce(kind) => math::reduce(call, kind),
            Self::With(lower) => lower(call),
            Self::Whole(_) => bail!("it cannot be lowered as one node"),
        }
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn no_op_has_two_rules() {
        let mut seen = std::collections::BTreeSet::new();
        assert_eq!(super::rows().map(|(op, _)| op).find(|op| !seen.insert(*op)), None);
    }
}
