//! TFLite's builtin ops. Most are TensorFlow's under another name, and use its rules.

mod borrowed;
mod own;

use std::cell::Cell;
use std::sync::LazyLock;

use rustc_hash::FxHashMap;

use super::model::{Operator, Options};
use crate::error::{Result, error};
use crate::graph::{Attribute, Attributes, Builder, Lowered, Tensor, ValueId, Values};
use crate::import::tensorflow;

/// Where an attribute of a TensorFlow op comes from.
#[derive(Clone, Copy)]
pub enum Source {
    /// The option in this slot.
    Int(usize),
    Flag(usize),
    Ints(usize),
    True,
    ResultType,
}

#[derive(Clone, Copy)]
pub enum Rule {
    /// This TensorFlow op, with the same inputs and these attributes.
    As(&'static str, &'static [(&'static str, Source)]),
    With(fn(&mut Call<'_>) -> Result<Lowered>),
}

/// Op names, separated by spaces, and their rule.
type Row = (&'static str, Rule);

static RULES: LazyLock<FxHashMap<&str, Rule>> = LazyLock::new(|| {
    let rows = borrowed::ROWS.iter().chain(own::ROWS);
    rows.flat_map(|&(ops, rule)| ops.split_whitespace().map(move |op| (op, rule)))
        .collect()
});

pub fn rule(operator: &Operator) -> Option<Rule> {
    RULES.get(operator.op.as_str()).copied().filter(|_| !operator.is_custom)
}

impl Rule {
    pub fn apply(self, call: &mut Call<'_>) -> Result<Lowered> {
        match self {
            Self::As(op, sources) => {
                let attribute = |&(name, source): &(&str, Source)| Ok((name.into(), call.attribute(source)?));
                let attributes = Attributes(sources.iter().map(attribute).collect::<Result<_>>()?);
                tensorflow::infer(call.builder, op, attributes, call.name, &call.inputs, &call.lacks_value)
            }
            Self::With(lower) => lower(call),
        }
    }
}

/// One operator, as a rule sees it.
pub struct Call<'a> {
    pub builder: &'a mut Builder,
    pub name: &'a str,
    pub options: Options<'a>,
    /// In the file's places, with gaps for those that are left out.
    pub operands: Vec<Option<ValueId>>,
    /// The node's inputs, which a rule may reorder.
    pub inputs: Values,
    /// The outputs as the file has them.
    pub declared: Vec<&'a Tensor>,
    /// Set when a rule fails for want of a value that only the run can tell.
    pub lacks_value: Cell<bool>,
    /// The window of a convolution or a pool, which the node keeps for a compiler that cuts it into stripes.
    pub window: Cell<Option<Attributes>>,
}

impl Call<'_> {
    fn attribute(&self, source: Source) -> Result<Attribute> {
        Ok(match source {
            Source::Int(slot) => Attribute::Int(self.options.int(slot)?),
            Source::Flag(slot) => Attribute::Int(self.options.flag(slot)?.into()),
            Source::Ints(slot) => Attribute::Ints(self.options.ints(slot)?),
            Source::True => Attribute::Int(1),
            Source::ResultType => Attribute::Type(self.declared()?.dtype),
        })
    }

    fn optional(&self, place: usize) -> Option<&Tensor> {
        Some(self.builder.tensor((*self.operands.get(place)?)?))
    }

    fn input(&self, place: usize) -> Result<&Tensor> {
        self.optional(place).ok_or_else(|| error!("input {place} is missing"))
    }

    fn declared(&self) -> Result<&Tensor> {
        self.declared.first().copied().ok_or_else(|| error!("it has no output"))
    }

    /// The values in an input that sets a shape.
    fn sizes(&self, place: usize) -> Result<Vec<i64>> {
        let sizes = self.input(place)?.ints();
        self.lacks_value.set(sizes.is_none());
        sizes.ok_or_else(|| error!("it depends on the values in its input {place}"))
    }

    /// Makes these the node's inputs.
    fn reorder(&mut self, places: &[usize]) {
        self.inputs = places.iter().filter_map(|&place| *self.operands.get(place)?).collect();
    }
}
