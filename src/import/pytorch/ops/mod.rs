//! ATen's ops, as rows that name the kind of kernel and put its operands in the IR's order.

mod elementwise;
mod layout;
mod neural;
mod products;
mod reductions;

use std::sync::LazyLock;

use rustc_hash::FxHashMap;

use super::lower::{Scope, Slot};
use super::schema::{Argument, FxNode};
use crate::error::{Result, ensure, error};
use crate::graph::{Builder, DType, Func, Lowered, Movement, Node, Op, Shape, Tensor, rules};

pub enum Rule {
    /// Element-wise over all tensor arguments, broadcast.
    Map(Func),
    /// This op, over all tensor arguments in their order.
    Is(Op),
    /// It needs no tensor argument, and reads at most the shape of one.
    Creates(Op),
    With(fn(&mut Call<'_, '_>) -> Result<Op>),
}

/// Op names without their overloads, separated by spaces, and their rule.
type Row = (&'static str, Rule);

static RULES: LazyLock<FxHashMap<&str, &Rule>> = LazyLock::new(|| {
    let rows = [
        elementwise::ROWS,
        layout::ROWS,
        neural::ROWS,
        products::ROWS,
        reductions::ROWS,
    ]
    .into_iter()
    .flatten();
    rows.flat_map(|(ops, rule)| ops.split_whitespace().map(move |op| (op, rule)))
        .collect()
});

/// The parts of a name such as `aten.add_.Tensor`.
#[derive(Debug, Clone, Copy)]
pub struct Target<'a> {
    /// With its namespace, unless that is `aten` or `prims`.
    pub name: &'a str,
    pub overload: &'a str,
    pub in_place: bool,
}

impl<'a> Target<'a> {
    pub fn of(op: &'a str) -> Self {
        let (name, overload) = op
            .rsplit_once('.')
            .filter(|(front, _)| front.contains('.'))
            .unwrap_or((op, ""));
        let name = name
            .strip_prefix("aten.")
            .or(name.strip_prefix("prims."))
            .unwrap_or(name);
        match name.strip_suffix('_').filter(|name| !name.ends_with('_')) {
            Some(name) => Self {
                name,
                overload,
                in_place: true,
            },
            None => Self {
                name,
                overload,
                in_place: name.starts_with("__i") && name != "__invert__",
            },
        }
    }

    /// Arithmetic on sizes, and assertions. Tracing adds these, and the model itself runs none of them.
    pub fn is_bookkeeping(self) -> bool {
        [
            "_assert",
            "sym_",
            "_operator.",
            "torch.sym_",
            "torch._sym_",
            "math.",
            "builtins.",
            "profiler.",
        ]
        .iter()
        .any(|start| self.name.starts_with(start))
    }
}

/// One node, as a rule sees it. A rule may edit `node` and `outputs`.
pub struct Call<'a, 'c> {
    pub builder: &'c Builder,
    pub scope: &'c Scope<'a, 'c>,
    pub source: &'a FxNode,
    pub target: Target<'a>,
    /// The tensor arguments, in the file's order.
    pub operands: Vec<Slot<'a>>,
    pub node: Node,
    /// As the file declares them.
    pub outputs: Vec<Tensor>,
    /// Those of output 0, where a real device lays it out otherwise than tracing did.
    pub real_strides: Option<Shape>,
    /// Inputs that PyTorch first copies to another shape, inside the op.
    pub copies: Vec<(usize, Shape, Movement)>,
}

impl<'a, 'c> Call<'a, 'c> {
    pub fn apply_rule(&mut self) -> Result<Op> {
        let name = self.target.name;
        let op = match RULES.get(name) {
            Some(&&Rule::Map(func)) => elementwise::broadcast(self, func)?,
            Some(Rule::Is(op)) => op.clone(),
            Some(Rule::Creates(op)) => return self.create(op.clone()),
            Some(Rule::With(rule)) => rule(self)?,
            // Each view op has a twin that copies.
            None if name.strip_suffix("_copy").is_some_and(|view| RULES.contains_key(view)) => {
                Op::Copy(Movement::Slice)
            }
            None => Op::Opaque,
        };
        if !matches!(op, Op::Opaque | Op::Control | Op::Map(Func::Random)) {
            self.input(0)?;
            self.output()?;
        }
        if op == Op::View {
            // A second tensor, as in `expand_as`, lends only its shape.
            self.node.inputs.truncate(1);
        }
        self.node.in_place &= op != Op::View && !self.operands.is_empty() && !self.outputs.is_empty();
        // Where the operands were reordered, the one that is overwritten is no longer input 0.
        self.node.in_place &= self.node.inputs.first() == self.operands.first().map(|slot| &slot.value);
        Ok(op)
    }

    fn create(&mut self, op: Op) -> Result<Op> {
        self.output()?;
        self.node.in_place &= !self.operands.is_empty();
        if !self.node.in_place {
            self.node.after = self.node.inputs.drain(..).collect();
        }
        let number = match self.target.name.trim_start_matches("new_").trim_end_matches("_like") {
            "zeros" | "zero" => Some(0.0),
            "ones" => Some(1.0),
            "full" => self.number("fill_value"),
            "scalar_tensor" => self.number("s"),
            _ => None,
        };
        self.hold(number);
        Ok(op)
    }

    /// Records the value of a result that is one number, which is all that counters and conditions need.
    fn hold(&mut self, number: Option<f64>) {
        if let ([output], Some(number)) = (&mut self.outputs[..], number)
            && output.elements() == 1
            && !output.dynamic
        {
            output.literal = rules::cast(&Tensor::scalar(DType::Fp64, number), output.dtype)
                .ok()
                .and_then(|cast| cast.into_tensor().literal);
        }
    }

    /// An input of the node, in the order that the rule has given them so far.
    fn input(&self, index: usize) -> Result<&'c Tensor> {
        let value = self
            .node
            .inputs
            .get(index)
            .ok_or_else(|| error!("tensor argument {index} is missing"))?;
        Ok(self.builder.tensor(*value))
    }

    fn inputs(&self) -> Vec<&'c Tensor> {
        self.node
            .inputs
            .iter()
            .map(|&value| self.builder.tensor(value))
            .collect()
    }

    fn output(&self) -> Result<&Tensor> {
        self.outputs.first().ok_or_else(|| error!("it has no result"))
    }

    /// The strides of the first tensor argument.
    fn input_strides(&self) -> Option<Shape> {
        self.strides_of(0)
    }

    fn strides_of(&self, operand: usize) -> Option<Shape> {
        let slot = self.operands.get(operand)?;
        slot.real_strides
            .clone()
            .or_else(|| self.scope.state.symbols.strides(slot.meta))
    }

    fn output_strides(&self) -> Option<Shape> {
        self.scope
            .state
            .symbols
            .strides(self.scope.graph.tensor(self.source.results().next()?).ok()?)
    }

    /// Moves the first input behind the `count` that follow it.
    fn put_first_after(&mut self, count: usize) -> Result<()> {
        self.input(count)?;
        self.node.inputs[..=count].rotate_left(1);
        Ok(())
    }

    fn number(&self, name: &str) -> Option<f64> {
        self.scope.number(self.source.argument(name)?)
    }

    /// A boolean that is false when absent.
    fn flag(&self, name: &str) -> bool {
        self.number(name).is_some_and(|number| number != 0.0)
    }

    fn int_or(&self, name: &str, default: i64) -> i64 {
        self.number(name).map_or(default, |number| number as i64)
    }

    /// A list of integers, which is empty when absent.
    fn ints(&self, name: &str) -> Vec<i64> {
        let items = self.source.argument(name).map_or(&[][..], Argument::items);
        items
            .iter()
            .filter_map(|item| Some(self.scope.number(item)? as i64))
            .collect()
    }

    fn text(&self, name: &str) -> Option<&'a str> {
        if let Argument::Text(text) = self.source.argument(name)? {
            Some(text)
        } else {
            None
        }
    }

    /// Sizes that depend on data are bounds, which need not agree with each other.
    fn is_dynamic(&self) -> bool {
        self.inputs()
            .into_iter()
            .chain(&self.outputs)
            .any(|tensor| tensor.dynamic)
    }

    /// The op that a shared shape rule found, provided that its result is the one that the file declares.
    fn agreed(&self, lowered: Lowered) -> Result<Op> {
        let (found, declared) = (&lowered.outputs[0], self.output()?);
        ensure!(
            found.shape == declared.shape || self.is_dynamic(),
            "its operands give a result of shape {found}, but the file has {declared}"
        );
        Ok(lowered.op)
    }
}
