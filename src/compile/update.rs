//! The optimizer's kernels, as a small graph over all of a rank's parameters at once.

use super::cut::Piece;
use super::{Block, Segment, Site, Tracking};
use crate::cache::Shared;
use crate::error::Result;
use crate::graph::{DType, Func, Graph, Movement, Node, Op, Phase, Reduction, Role, Tensor, ValueId};
use crate::scenario::Optimizer;

/// All that an update depends on.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct UpdateKey {
    pub site: Shared<Site>,
    pub optimizer: Optimizer,
    /// The parameters that this rank updates.
    pub elements: u64,
    /// Of the weights in the passes.
    pub dtype: DType,
    /// The optimizer works on copies in fp32.
    pub is_mixed: bool,
    /// Gradients are added to buffers, which must be zeroed.
    pub accumulates: bool,
}

struct Kernels {
    graph: Graph,
    elements: u64,
}

impl Kernels {
    fn push(&mut self, name: &str, op: Op, inputs: &[ValueId], outputs: &[ValueId]) {
        let origin = Node {
            phase: Phase::Optimizer,
            ..Node::named("optimizer/", "")
        };
        let in_place = outputs.is_empty();
        self.graph.nodes.push(Node {
            in_place,
            ..origin.derive(name, "Optimizer", op, inputs, outputs)
        });
    }

    fn make(&mut self, name: &str, op: Op, inputs: &[ValueId], dtype: DType) -> ValueId {
        let value = self.graph.add_value(Tensor::new(dtype, [self.elements]));
        self.push(name, op, inputs, &[value]);
        value
    }

    fn state(&mut self, name: &str, dtype: DType) -> ValueId {
        self.make(name, Op::Source(Role::State), &[], dtype)
    }

    /// An element-wise kernel that overwrites its first input.
    fn sweep(&mut self, name: &str, inputs: &[ValueId]) {
        self.push(name, Op::Map(Func::Mul), inputs, &[]);
    }

    /// The sweeps of PyTorch's `foreach` optimizers.
    fn unfused(&mut self, optimizer: Optimizer, gradient: ValueId, weights: ValueId, moments: &[ValueId]) {
        if optimizer == Optimizer::AdamW {
            self.sweep("decay", &[weights]);
        }
        let direction = moments.first().copied().unwrap_or(gradient);
        if direction != gradient {
            self.sweep("average", &[direction, gradient]);
        }
        if !optimizer.needs_temporary(false) {
            return self.sweep("step", &[weights, direction]);
        }
        let squares = moments.get(1).copied().unwrap_or(gradient);
        if squares != gradient {
            self.sweep("fade_squares", &[squares]);
            self.sweep("add_squares", &[squares, gradient]);
        }
        let denominator = self.make("root", Op::Map(Func::Sqrt), &[squares], self.graph[weights].dtype);
        self.sweep("correct", &[denominator]);
        self.sweep("add_epsilon", &[denominator]);
        self.sweep("step", &[weights, direction, denominator]);
    }
}

pub fn compile(key: &UpdateKey) -> Result<Segment> {
    let &UpdateKey {
        optimizer,
        elements,
        dtype: narrow,
        is_mixed,
        ..
    } = key;
    let runtime = &key.site.target.runtime;
    let wide = if is_mixed { DType::Fp32 } else { narrow };
    let gradient_type = if runtime.fp32_gradients { wide } else { narrow };
    let mut kernels = Kernels {
        graph: Graph::default(),
        elements,
    };
    let gradient = kernels.state("gradients", gradient_type);
    let weights = kernels.state("weights", wide);
    let moment_type = if optimizer == Optimizer::Adam8Bit {
        DType::Int8
    } else {
        wide
    };
    let moment_names = &["moment", "second_moment"][..optimizer.moments() as usize];
    let moments: Vec<ValueId> = moment_names
        .iter()
        .map(|name| kernels.state(name, moment_type))
        .collect();
    if is_mixed {
        let norm = kernels.graph.add_value(Tensor::new(wide, []));
        kernels.push("gradient_norm", Op::Reduce(Reduction::Other), &[gradient], &[norm]);
        kernels.sweep("clip", &[gradient]);
    }
    if runtime.fused_optimizer || optimizer == Optimizer::Adam8Bit {
        kernels.push(
            "step",
            Op::Map(Func::Update),
            &[&[gradient, weights], &moments[..]].concat(),
            &[],
        );
    } else {
        kernels.unfused(optimizer, gradient, weights, &moments);
    }
    if is_mixed {
        kernels.make("narrow", Op::Map(Func::Cast), &[weights], narrow);
    }
    if key.accumulates {
        kernels.make("zero_gradients", Op::Copy(Movement::Fill), &[], gradient_type);
    }
    let graph = kernels.graph;
    let nodes = 0..if elements == 0 { 0 } else { graph.nodes.len() };
    let block = Block::new(key.site.schedule_block(&graph, nodes.clone())?, Phase::Optimizer, nodes);
    Ok(Segment::new(Piece::once(graph), vec![block], Tracking::None, &key.site))
}

impl Optimizer {
    /// Tensors of the weights' size that an update reads and writes beside them.
    pub(crate) fn moments(self) -> u64 {
        match self {
            Self::AdamW | Self::Adam | Self::Adam8Bit => 2,
            Self::Momentum => 1,
            Self::Adafactor | Self::Sgd => 0,
        }
    }

    /// An update that is not one kernel needs room for its denominators.
    pub(crate) fn needs_temporary(self, is_fused: bool) -> bool {
        !is_fused && matches!(self, Self::AdamW | Self::Adam | Self::Adafactor)
    }
}
