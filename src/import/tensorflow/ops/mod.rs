//! TensorFlow's ops, as rows that respell their attributes for the shared shape rules.

mod arrays;
mod math;
mod neural;
mod state;

use std::cell::Cell;
use std::sync::LazyLock;

use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use super::body::TfNode;
use crate::error::{Result, error};
use crate::graph::{Attributes, Builder, DType, Func, Lowered, Reduction, Shape, Tensor, ValueId, rules, shape_from};

#[derive(Clone, Copy)]
pub enum Rule {
    /// Element-wise over all inputs, broadcast.
    Map(Func),
    /// Element-wise, shaped like input 0.
    Like(Func),
    Reduce(Reduction),
    With(fn(&mut Call<'_>) -> Result<Lowered>),
}

/// Op names, separated by spaces, and their rule.
type Row = (&'static str, Rule);

static RULES: LazyLock<FxHashMap<&str, Rule>> = LazyLock::new(|| {
    let rows = [arrays::ROWS, math::ROWS, neural::ROWS, state::ROWS]
        .into_iter()
        .flatten();
    rows.flat_map(|&(ops, rule)| ops.split_whitespace().map(move |op| (op, rule)))
        .collect()
});

pub fn rule(op: &str) -> Option<Rule> {
    let is_optimizer = || {
        op.strip_prefix("Resource")
            .unwrap_or(op)
            .trim_start_matches("Sparse")
            .starts_with("Apply")
    };
    RULES
        .get(op)
        .copied()
        .or_else(|| is_optimizer().then_some(Rule::With(state::apply_update)))
}

/// Applies an op's rule for TFLite, most of whose ops are TensorFlow's. `lacks_value` is as in [`Call`].
pub fn infer(
    builder: &mut Builder,
    op: &str,
    attributes: Attributes,
    name: &str,
    inputs: &[ValueId],
    lacks_value: &Cell<bool>,
) -> Result<Lowered> {
    let source = &TfNode::new("", op, None, attributes);
    let mut call = Call {
        builder,
        source,
        name,
        inputs,
        lacks_value: Cell::new(false),
    };
    let lowered = rule(op)
        .ok_or_else(|| error!("TensorFlow has no op `{op}`"))?
        .apply(&mut call);
    lacks_value.set(call.lacks_value.get());
    lowered
}

/// The names of the outputs of ops that have several, by which the nodes of a function refer to them.
const OUTPUT_NAMES: &[(&str, &[&str])] = &[
    (
        "FusedBatchNormGrad",
        &["x_backprop", "scale_backprop", "offset_backprop"],
    ),
    (
        "FusedBatchNorm",
        &[
            "y",
            "batch_mean",
            "batch_variance",
            "reserve_space_1",
            "reserve_space_2",
            "reserve_space_3",
        ],
    ),
    ("TopK", &["values", "indices"]),
    ("Switch", &["output_false", "output_true"]),
    ("Merge", &["output", "value_index"]),
    ("Unique", &["y", "idx", "count"]),
    ("CrossEntropyWithLogits", &["loss", "backprop"]),
    ("BroadcastGradientArgs", &["r0", "r1"]),
    ("MaxPoolWithArgmax", &["output", "argmax"]),
    ("NonMaxSuppressionV4", &["selected_indices", "valid_outputs"]),
    (
        "NonMaxSuppressionV5",
        &["selected_indices", "selected_scores", "valid_outputs"],
    ),
    (
        "CombinedNonMaxSuppression",
        &["nmsed_boxes", "nmsed_scores", "nmsed_classes", "valid_detections"],
    ),
    ("TensorListPopBack", &["output_handle", "tensor"]),
    ("TensorArrayV3", &["handle", "flow"]),
    ("TensorArrayGradV3", &["grad_handle", "flow_out"]),
    ("Quantize", &["output", "output_min", "output_max"]),
    ("GetKeyCounter", &["key", "counter"]),
    (
        "CudnnRNN",
        &["output", "output_h", "output_c", "reserve_space", "host_reserved"],
    ),
];

pub fn output_position(op: &str, name: &str) -> usize {
    let names = OUTPUT_NAMES
        .iter()
        .find(|(part, _)| !name.is_empty() && op.contains(part));
    names
        .and_then(|(_, names)| names.iter().position(|&known| known == name))
        .unwrap_or(0)
}

impl Rule {
    pub fn apply(self, call: &mut Call<'_>) -> Result<Lowered> {
        match self {
            Self::Map(func) => rules::map(func, &call.all()),
            Self::Like(func) => Ok(rules::map_like(func, call.input(0)?)),
            Self::Reduce(kind) => rules::reduce(
                kind,
                call.input(0)?,
                Some(&call.ints(1)?),
                call.attributes().flag("keep_dims"),
            ),
            Self::With(lower) => lower(call),
        }
    }
}

/// One node, as a rule sees it.
pub struct Call<'a> {
    pub builder: &'a mut Builder,
    pub source: &'a TfNode,
    pub name: &'a str,
    pub inputs: &'a [ValueId],
    /// Set when a rule fails for want of a value that only the run can tell.
    pub lacks_value: Cell<bool>,
}

impl Call<'_> {
    fn op(&self) -> &str {
        &self.source.op
    }

    fn attributes(&self) -> &Attributes {
        &self.source.attributes
    }

    fn input(&self, index: usize) -> Result<&Tensor> {
        let value = self
            .inputs
            .get(index)
            .ok_or_else(|| error!("input {index} is missing", help("export the graph again")))?;
        Ok(self.builder.tensor(*value))
    }

    fn all(&self) -> SmallVec<[&Tensor; 4]> {
        self.inputs.iter().map(|&value| self.builder.tensor(value)).collect()
    }

    fn lacking(&self, index: usize) -> crate::Error {
        self.lacks_value.set(true);
        error!("it depends on the values in its input {index}")
    }

    fn ints(&self, index: usize) -> Result<Vec<i64>> {
        self.input(index)?.ints().ok_or_else(|| self.lacking(index))
    }

    fn number(&self, index: usize) -> Result<f64> {
        self.input(index)?.number().ok_or_else(|| self.lacking(index))
    }

    fn int(&self, index: usize) -> Result<i64> {
        Ok(self.number(index)? as i64)
    }

    fn size(&self, index: usize) -> Result<u64> {
        Ok(shape_from(&[self.int(index)?])?[0])
    }

    fn shape(&self, index: usize) -> Result<Shape> {
        shape_from(&self.ints(index)?)
    }

    fn int_or(&self, key: &str, default: i64) -> i64 {
        self.attributes().int(key).unwrap_or(default)
    }

    fn dtype_or(&self, key: &str, default: DType) -> DType {
        self.attributes().dtype(key).unwrap_or(default)
    }

    fn is_channels_last(&self) -> bool {
        !self
            .attributes()
            .text("data_format")
            .is_some_and(|format| format.starts_with("NC") || format == "CHANNELS_FIRST")
    }

    /// The size of a result that depends on data.
    fn data_size(&mut self, bound: u64) -> Result<u64> {
        self.builder.data_size(self.name, bound)
    }
}
