//! Builds a graph node by node, within limits, from what the shape rules work out.

mod control;
mod data_sizes;

use std::cell::Cell;
use std::rc::Rc;

pub use control::{Loop, Trip};
use data_sizes::OpenSize;

use super::{
    DType, Graph, Guesses, Lowered, MOST_AXES, MemoryKind, Node, NodeId, Op, Role, Tensor, TypeTable, ValueId,
    ValueType, Values,
};
use crate::error::{Error, Result, ensure};
use crate::units::show;

/// The most nodes that one binding may lower, counting every inlined call and every probe of a loop.
pub const MOST_NODES: usize = 4_000_000;
const MOST_NESTING: usize = 64;
/// With all tensors together under this, no later sum of sizes can overflow.
const MOST_BYTES: u64 = 1 << 58;

/// How to size a result whose size depends on data.
#[derive(Debug, Clone, Default, PartialEq, Eq, Hash)]
pub enum DataSizes {
    #[default]
    Bound,
    One,
    /// By node name; an empty name covers every other node. Without an entry, the bound.
    Expected(Vec<(String, u64)>),
}

/// What is taken for things that the graph leaves open.
#[derive(Debug, Clone, Default, PartialEq, Eq, Hash)]
pub struct Assumptions {
    pub data_sizes: DataSizes,
    /// The expected sizes again, which stand in for the bound where there is none.
    pub open_sizes: Vec<(String, u64)>,
    /// Trip counts by loop name; an empty name covers every loop whose count cannot be derived.
    pub trips: Vec<(String, u64)>,
    /// Branches that a size which depends on data decides, although their condition has a value at its bound.
    pub open_branches: Vec<String>,
}

fn entry_for(entries: &[(String, u64)], name: &str) -> Option<u64> {
    entries
        .iter()
        .rev()
        .find(|(known, _)| known == name)
        .map(|&(_, number)| number)
}

#[derive(Debug, Default)]
pub struct Builder {
    pub graph: Graph,
    pub guesses: Guesses,
    /// The nodes that asked for a size that depends on data, with its bound.
    pub data_sized: Vec<(String, u64)>,
    /// Those of them that nothing bounds.
    pub open_sizes: Vec<OpenSize>,
    /// The loops met so far, and whether `--trips` without a name applied to each.
    pub loops: Vec<(String, bool)>,
    /// The branches whose condition descends from a size that depends on data, and its value.
    pub sized_branches: Vec<(String, f64)>,
    /// A known condition chose an arm, and might choose another on another trip of a loop.
    has_decided: bool,
    assumptions: Rc<Assumptions>,
    lowered: Rc<Cell<usize>>,
    types: TypeTable,
    depth: usize,
    bytes: u64,
}

impl Builder {
    pub fn new(assumptions: Assumptions) -> Self {
        Self {
            assumptions: Rc::new(assumptions),
            ..Self::default()
        }
    }

    /// An empty builder for a body or a trial, which shares this one's limits.
    pub fn child(&self) -> Result<Self> {
        let mut child = Self {
            assumptions: self.assumptions.clone(),
            lowered: self.lowered.clone(),
            depth: self.depth,
            ..Self::default()
        };
        child.descend()?;
        Ok(child)
    }

    fn descend(&mut self) -> Result<()> {
        self.depth += 1;
        ensure!(
            self.depth <= MOST_NESTING,
            "calls and loops nest more than {MOST_NESTING} deep",
            help("a function that calls itself cannot be simulated")
        );
        self.count_one()
    }

    fn count_one(&self) -> Result<()> {
        self.lowered.set(self.lowered.get() + 1);
        ensure!(
            self.lowered.get() <= MOST_NODES,
            "the model has more than {} nodes once its calls are inlined",
            show::grouped(MOST_NODES as u64),
            help("simulate a part of it with --fetch")
        );
        Ok(())
    }

    /// The nodes that this binding has lowered so far, trials included.
    pub fn lowered_nodes(&self) -> usize {
        self.lowered.get()
    }

    /// Inlines a call into this graph, guarding against endless recursion.
    pub fn nested<T>(&mut self, inline: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        self.descend()?;
        let result = inline(self);
        self.depth -= 1;
        result
    }

    pub fn tensor(&self, value: ValueId) -> &Tensor {
        &self.graph[value]
    }

    /// The node that was added last.
    pub fn last(&self) -> Option<NodeId> {
        self.graph.nodes.ids().next_back()
    }

    /// Appends `node`, reading `inputs` and doing what a shape rule worked out. Returns its outputs.
    pub fn add(&mut self, mut node: Node, inputs: &[ValueId], lowered: Lowered) -> Result<Values> {
        self.count_one()?;
        let reads_dynamic = inputs.iter().any(|&input| self.graph[input].dynamic);
        let reads_guess = self.reads_guess(inputs);
        let is_source = matches!(lowered.op, Op::Source(_));
        let is_known = |tensor: &Tensor| tensor.literal.is_some() && tensor.numbers().is_some();
        node.folded = !is_source && !lowered.outputs.is_empty() && lowered.outputs.iter().all(is_known);
        node.folded &= !matches!(lowered.op, Op::Repeat(_));
        node.in_place |= lowered.in_place;
        node.inputs = Values::from_slice(inputs);
        let kind = match lowered.op {
            Op::Source(Role::Weight | Role::Constant) => MemoryKind::Weights,
            Op::Source(Role::State) => MemoryKind::Other,
            _ => MemoryKind::Activations,
        };
        node.op = lowered.op;
        for (port, mut tensor) in lowered.outputs.into_iter().enumerate() {
            ensure!(
                tensor.rank() <= MOST_AXES,
                "a tensor has {} axes; at most {MOST_AXES} are supported",
                tensor.rank()
            );
            let extent = tensor
                .shape
                .iter()
                .fold(1u64, |total, &dim| total.saturating_mul(dim.max(1)));
            self.bytes = self.bytes.saturating_add(tensor.bytes());
            ensure!(
                self.bytes.max(extent) < MOST_BYTES,
                "a tensor of shape {tensor} takes the model past 256 PiB",
                help("check the sizes that it is given")
            );
            tensor.dynamic |= reads_dynamic;
            tensor.guessed |= reads_guess;
            let kind = node.shared_input(port).map_or(kind, |input| self.graph[input].kind);
            let value = self.types.value_of(ValueType { kind, ..tensor.into() });
            node.outputs.push(self.graph.add_value(value));
        }
        let outputs = node.outputs.clone();
        self.graph.nodes.push(node);
        Ok(outputs)
    }

    /// Whether a rule's failure on these inputs may be the fault of an earlier guess, and not of the file.
    pub fn reads_guess(&self, inputs: &[ValueId]) -> bool {
        inputs.iter().any(|&input| self.graph[input].guessed)
    }

    /// Appends an op that has no rule. Each output is as `declared`, or else like the first input.
    pub fn add_opaque(&mut self, node: Node, inputs: &[ValueId], declared: Vec<Option<Tensor>>) -> Result<Values> {
        let like = inputs
            .first()
            .map_or_else(|| Tensor::new(DType::Fp32, []), |&input| self.graph[input].like());
        let outputs = declared.into_iter().map(|tensor| {
            tensor.unwrap_or_else(|| Tensor {
                guessed: true,
                ..like.clone()
            })
        });
        self.add(node, inputs, Lowered::many(Op::Opaque, outputs))
    }

    /// Appends a known op whose rule could not be applied, because of `obstacle`, as an opaque one.
    pub fn add_unresolved(
        &mut self,
        node: Node,
        inputs: &[ValueId],
        declared: Vec<Option<Tensor>>,
        obstacle: &Error,
    ) -> Result<Values> {
        self.guesses.add(node.op_name.as_str(), format!(
            "the shape of `{}` could not be worked out ({}); such nodes are priced by bytes alone, and shaped as the \
             file declares or else like the first input",
            node.name, obstacle.cause()
        ));
        let is_guessed = |tensor: &Option<Tensor>| tensor.as_ref().is_none_or(|tensor| tensor.guessed);
        if declared.iter().any(is_guessed) && !self.reads_guess(inputs) && self.guesses.warnings().is_empty() {
            self.guesses.warn(format!(
                "the shape of `{}` could not be worked out, so the time and memory of all that follows it may be far off",
                node.name
            ));
        }
        self.add_opaque(node, inputs, declared)
    }

    /// Appends a source. Inputs and arguments become inputs of the graph.
    pub fn source(&mut self, node: Node, role: Role, tensor: Tensor) -> Result<ValueId> {
        let value = self.add(node, &[], Lowered::new(Op::Source(role), tensor))?[0];
        if matches!(role, Role::Input | Role::Argument) {
            self.graph.inputs.push(value);
        }
        Ok(value)
    }

    /// Takes over what a child builder found out, and returns its graph.
    pub fn adopt(&mut self, child: Self) -> Graph {
        self.guesses.extend(&child.guesses);
        self.data_sized.extend(child.data_sized);
        self.adopt_open_sizes(child.open_sizes);
        self.loops.extend(child.loops);
        self.sized_branches.extend(child.sized_branches);
        self.has_decided |= child.has_decided;
        child.graph
    }
}
