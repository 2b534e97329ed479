//! The optimizer's kernels, as a small graph over all of a rank's parameters at once.

use super::cut::Piece;
use super::{Block, Pass, Segment, Site, Tracking};
use crate::cache::Shared;
use crate::error::Result;
use crate::graph::{DType, Func, Graph, Movement, Node, Op, Phase, Product, Reduction, Role, Tensor, ValueId};
use crate::scenario::Optimizer;

/// Muon's iterations of Newton and Schulz.
const ORTHOGONALIZING_STEPS: u64 = 5;

/// Weights of one shape.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Matrices {
    pub count: u64,
    pub short_side: u64,
    pub long_side: u64,
}

/// All that an update depends on.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct UpdateKey {
    pub site: Shared<Site>,
    pub optimizer: Optimizer,
    /// The parameters that this rank updates.
    pub elements: u64,
    /// Those among them that Muon orthogonalizes.
    pub matrices: Vec<Matrices>,
    /// `None` is that of the weights.
    pub gradient_type: Option<DType>,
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

    /// Each iteration makes the Gram matrix, squares it, and multiplies the update by a blend of the two.
    fn orthogonalize(
        &mut self,
        Matrices {
            count,
            short_side,
            long_side,
        }: Matrices,
    ) {
        let batch = count * ORTHOGONALIZING_STEPS;
        let name = |what: &str| format!("{what}_{short_side}x{long_side}");
        let [update, gram, square, next] = [long_side, short_side, short_side, long_side].map(|columns| {
            self.graph
                .add_value(Tensor::new(DType::Bf16, [batch, short_side, columns]))
        });
        self.push(&name("update"), Op::Source(Role::State), &[], &[update]);
        let product = |n, k| {
            Op::contract(Product {
                batch,
                m: short_side,
                n,
                k,
            })
        };
        self.push(
            &name("gram"),
            product(short_side, long_side),
            &[update, update],
            &[gram],
        );
        self.push(
            &name("square"),
            product(short_side, short_side),
            &[gram, gram],
            &[square],
        );
        self.push(
            &name("orthogonalize"),
            product(long_side, short_side),
            &[square, update],
            &[next],
        );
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
    let gradient_type = key.gradient_type.unwrap_or(narrow);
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
    key.matrices
        .iter()
        .for_each(|&matrices| kernels.orthogonalize(matrices));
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
    let block = Block::new(key.site.schedule_block(&graph, nodes.clone())?, Pass::Update, nodes);
    Ok(Segment::new(Piece::once(graph), vec![block], Tracking::None, &key.site))
}

impl Optimizer {
    /// Tensors of the weights' size that an update reads and writes beside them.
    pub(crate) fn moments(self) -> u64 {
        match self {
            Self::AdamW | Self::Adam | Self::Adam8Bit => 2,
            Self::Momentum | Self::Muon => 1,
            Self::Adafactor | Self::Sgd => 0,
        }
    }

    /// An update that is not one kernel needs room for its denominators.
    pub(crate) fn needs_temporary(self, is_fused: bool) -> bool {
        !is_fused && matches!(self, Self::AdamW | Self::Adam | Self::Adafactor)
    }
}
