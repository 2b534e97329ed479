//! The IR: a graph of kernels over tensors of concrete sizes.

mod arena;
mod attributes;
mod builder;
mod dtype;
mod func;
mod guess;
mod labels;
mod lookup;
mod node;
mod op;
mod part;
mod recurrence;
pub mod rules;
mod value;
mod verify;
mod work;

pub(crate) use arena::id;
pub use arena::{Arena, Id, Lists, NodeId, ValueId};
pub use attributes::{Attribute, Attributes};
pub use builder::{Assumptions, Builder, DataSizes, Loop, MOST_NODES, Trip};
pub use dtype::DType;
pub use func::Func;
pub use guess::{Figure, Guess, Guesses, Influence};
pub use labels::{GroupLimit, Labels};
pub use node::{Absorbed, Node, Phase, SharedDetails, Values};
pub use op::*;
pub use part::{FeedForward, Origin, Part, Tower};
pub use recurrence::{Recurrence, StateRule};
pub use rules::Lowered;
pub use value::{
    Axis, MOST_AXES, MOST_LITERAL_ELEMENTS, MemoryKind, Shape, Tensor, TypeTable, Value, ValueType, product,
    resolve_axis, shape_from,
};
pub use work::Work;

use std::ops::{Index, IndexMut};

/// Nodes in program order: every value is produced before it is read.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Graph {
    pub nodes: Arena<NodeId, Node>,
    /// May hold values that a pass has left behind; walk the nodes to find those in use.
    pub values: Arena<ValueId, Value>,
    pub inputs: Vec<ValueId>,
    /// What the caller gets. A node that is run for its effect is here by its token.
    pub outputs: Vec<ValueId>,
}

impl Graph {
    pub fn add_value(&mut self, value: impl Into<Value>) -> ValueId {
        self.values.push(value.into())
    }

    /// An unnamed value with the type, sizes and axis labels of another.
    pub fn add_value_like(&mut self, model: ValueId) -> ValueId {
        let model = &self[model];
        let tensor = Tensor {
            literal: None,
            ..model.tensor.clone()
        };
        self.add_value(ValueType {
            touched: model.touched,
            axes: model.axes,
            ..tensor.into()
        })
    }

    /// The value that stands for "this node has finished".
    pub fn token_of(&mut self, node: NodeId) -> ValueId {
        let values = &mut self.values;
        *self.nodes[node]
            .token
            .get_or_insert_with(|| values.push(Tensor::new(DType::Resource, []).into()))
    }

    pub fn producers(&self) -> Arena<ValueId, Option<NodeId>> {
        let mut producers = Arena::filled(self.values.len(), None);
        for (id, node) in self.nodes.entries() {
            node.produced().for_each(|value| producers[value] = Some(id));
        }
        producers
    }

    /// The nodes that wait for each value, in program order, once for each edge.
    pub fn readers(&self) -> Lists<ValueId, NodeId> {
        let edges = self
            .nodes
            .entries()
            .flat_map(|(id, node)| node.awaited().map(move |value| (value, id)));
        Lists::group(self.values.len(), &edges.collect::<Vec<_>>())
    }

    /// For each value, the first of the values that share its storage.
    pub fn storage_roots(&self) -> Arena<ValueId, ValueId> {
        let mut roots: Arena<ValueId, ValueId> = self.values.ids().collect();
        for node in self.nodes.iter() {
            for (port, &output) in node.outputs.iter().enumerate() {
                if let Some(input) = node.shared_input(port) {
                    roots[output] = roots[input];
                }
            }
        }
        roots
    }

    /// A table that is true for these values.
    pub fn marking(&self, values: impl IntoIterator<Item = ValueId>) -> Arena<ValueId, bool> {
        let mut marks = Arena::filled(self.values.len(), false);
        values.into_iter().for_each(|value| marks[value] = true);
        marks
    }

    /// Rebuilds the node list. `step` gets each old node, and pushes whatever replaces it onto `graph.nodes`.
    pub fn rewrite(&mut self, step: impl FnMut(&mut Self, NodeId, Node)) {
        // Most passes add a few nodes.
        self.rewrite_adding(self.nodes.len() / 4, step);
    }

    /// Likewise, with room for so many more nodes.
    pub fn rewrite_adding(&mut self, more: usize, mut step: impl FnMut(&mut Self, NodeId, Node)) {
        let old = std::mem::take(&mut self.nodes);
        self.nodes.reserve(old.len() + more);
        for (id, node) in old.ids().zip(old) {
            step(self, id, node);
        }
    }

    /// Runs a pass on each `Repeat` body, innermost first, and then on this graph.
    pub fn at_every_level(&mut self, pass: &mut impl FnMut(&mut Self)) {
        for node in self.nodes.iter_mut() {
            if let Op::Repeat(repeat) = &mut node.op {
                repeat.body.at_every_level(pass);
            }
        }
        pass(self);
    }

    /// Visits every node that is not itself a `Repeat`, at every level.
    pub fn visit<'a>(&'a self, visitor: &mut impl FnMut(&'a Self, &'a Node, Multiplicity)) {
        self.visit_within(Multiplicity { runs: 1, copies: 1 }, visitor);
    }

    fn visit_within<'a>(&'a self, times: Multiplicity, visitor: &mut impl FnMut(&'a Self, &'a Node, Multiplicity)) {
        for node in self.nodes.iter() {
            match node.repeat() {
                Some(repeat) => {
                    let runs = times.runs.saturating_mul(repeat.count);
                    let copies = times.copies.saturating_mul(repeat.copies());
                    repeat.body.visit_within(Multiplicity { runs, copies }, visitor);
                }
                None => visitor(self, node, times),
            }
        }
    }

    /// Lists each unknown op type as one guess.
    pub fn guess_opaque_ops(&self, guesses: &mut Guesses) {
        let mut counts = std::collections::BTreeMap::<&str, u64>::new();
        self.visit(&mut |_, node, _| {
            if matches!(node.op, Op::Opaque) {
                *counts.entry(&node.op_name).or_default() += 1;
            }
        });
        for (op, count) in counts {
            let nodes = if count == 1 {
                "1 node is".to_owned()
            } else {
                format!("{count} nodes are")
            };
            guesses.add(
                op,
                format!(
                    "unknown op: {nodes} priced by bytes alone, and shaped as the file declares or else like the first \
                 input; --costs gives known times"
                ),
            );
        }
    }
}

/// What the enclosing `Repeat`s make of a node.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Multiplicity {
    /// How often it runs.
    pub runs: u64,
    /// How many of it there are, if it is a stored tensor.
    pub copies: u64,
}

macro_rules! index_by {
    ($id:ty => $field:ident: $item:ty) => {
        impl Index<$id> for Graph {
            type Output = $item;
            fn index(&self, id: $id) -> &$item {
                &self.$field[id]
            }
        }

        impl IndexMut<$id> for Graph {
            fn index_mut(&mut self, id: $id) -> &mut $item {
                &mut self.$field[id]
            }
        }
    };
}
index_by!(NodeId => nodes: Node);
index_by!(ValueId => values: Value);
