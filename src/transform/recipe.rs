//! What training in fp8 or fp4 needs around its narrow products: scales, transposed operands, and narrow weights.

use rustc_hash::FxHashMap;

use crate::graph::{
    CollectiveKind, DType, Func, Graph, MemoryKind, Movement, Node, Op, Phase, Reduction, Role, Tensor, ValueId,
};
use crate::runtime::NarrowWeights;

#[derive(Debug, Clone, Copy)]
pub struct Recipe {
    /// With its scales.
    pub dtype: DType,
    pub weights: NarrowWeights,
    /// A tensor's scale comes from earlier steps.
    pub delays_scaling: bool,
    /// The matrix units take fp8 operands in either layout.
    pub reads_transposed: bool,
}

fn is_narrow_product(node: &Node) -> bool {
    matches!(node.op, Op::Contract(_)) && node.compute_type.is_some_and(|dtype| dtype.is_narrow())
}

fn narrows(graph: &Graph, node: &Node) -> bool {
    let is_narrow = |values: &[ValueId]| values.first().is_some_and(|&value| graph[value].dtype.is_narrow());
    node.op == Op::Map(Func::Cast) && is_narrow(&node.outputs) && !is_narrow(&node.inputs)
}

impl Recipe {
    /// For a graph with its backward pass.
    pub fn apply(&self, graph: &mut Graph) {
        gather_after_narrowing(graph);
        if self.needs_transposes() {
            self.transpose_operands(graph);
        }
        self.narrow_weights(graph);
        // Scales by block are found within the cast, but NVFP4 has one for the whole tensor too.
        if matches!(self.dtype, DType::Nvfp4 | DType::Fp4) || (self.scales_whole_tensors() && !self.delays_scaling) {
            measure_ranges(graph);
        }
    }

    fn scales_whole_tensors(&self) -> bool {
        self.dtype == DType::Fp8
    }

    /// Blocks run along the axis that is summed over, so each layout is quantized apart.
    fn needs_transposes(&self) -> bool {
        !(self.reads_transposed && self.scales_whole_tensors())
    }

    /// A weight's gradient sums over the rows. A cast writes that layout too, and only that one is saved.
    fn transpose_operands(&self, graph: &mut Graph) {
        let is_weight_gradient = |graph: &Graph, node: &Node| {
            is_narrow_product(node)
                && node
                    .inputs
                    .iter()
                    .all(|&input| graph[input].kind != MemoryKind::Weights)
        };
        let products = graph.nodes.iter().filter(|node| is_weight_gradient(graph, node));
        let operands = products.flat_map(|node| node.inputs.iter().copied());
        let is_wanted = graph.marking(operands.filter(|&operand| graph[operand].dtype.is_narrow()));
        let is_wanted = |value: &ValueId| is_wanted[*value];
        let mut transposed = FxHashMap::<ValueId, ValueId>::default();
        graph.rewrite(|graph, _, mut node| {
            if narrows(graph, &node) {
                for rows in node.outputs.clone().into_iter().filter(is_wanted) {
                    let columns = graph.add_value_like(rows);
                    transposed.insert(rows, columns);
                    node.outputs.push(columns);
                }
            } else if is_weight_gradient(graph, &node) {
                let product = node.clone();
                for operand in node.inputs.iter_mut().filter(|operand| is_wanted(operand)) {
                    if let Some(&columns) = transposed.get(operand) {
                        *operand = columns;
                    } else if self.scales_whole_tensors() {
                        // It was gathered from other ranks by rows.
                        let rows = std::mem::replace(operand, graph.add_value_like(*operand));
                        let op = Op::Copy(Movement::Transpose { innermost: false });
                        graph
                            .nodes
                            .push(product.derive("/transpose", "Transpose", op, &[rows], &[*operand]));
                    }
                }
            }
            graph.nodes.push(node);
        });
    }

    fn narrow_weights(&self, graph: &mut Graph) {
        let is_wide_matrix = |graph: &Graph, value: ValueId| {
            graph[value].kind == MemoryKind::Weights && graph[value].rank() > 1 && !graph[value].dtype.is_narrow()
        };
        let products = graph.nodes.iter().filter(|node| is_narrow_product(node));
        let operands = products.flat_map(|node| node.inputs.iter().copied());
        let is_narrowed = graph.marking(operands.filter(|&operand| is_wide_matrix(graph, operand)));
        let narrow_like = |graph: &mut Graph, weight: ValueId, kind: MemoryKind| {
            let narrow = graph.add_value_like(weight);
            (graph[narrow].dtype, graph[narrow].kind) = (self.dtype, kind);
            narrow
        };
        // By weight, and by whether the backward pass reads it.
        let mut cached = FxHashMap::<(ValueId, bool), ValueId>::default();
        graph.rewrite(|graph, _, mut node| {
            let origin = node.clone();
            let operands = node.inputs.iter_mut().filter(|_| is_narrow_product(&origin));
            for operand in operands.filter(|operand| is_narrowed[**operand]) {
                let weight = *operand;
                let (op, kind) = match self.weights {
                    NarrowWeights::Cached => {
                        *operand = cached[&(weight, origin.phase == Phase::Backward && self.needs_transposes())];
                        continue;
                    }
                    NarrowWeights::Cast => (Op::Map(Func::Cast), MemoryKind::Other),
                    // Its two layouts take the room of the wide weight.
                    NarrowWeights::Primary => (Op::View, MemoryKind::Weights),
                };
                *operand = narrow_like(graph, weight, kind);
                graph.nodes.push(Node {
                    folded: op == Op::View,
                    ..origin.derive("/narrow_weight", "Quantize", op, &[weight], &[*operand])
                });
            }
            graph.nodes.push(node);
            let made = origin.outputs.iter().filter(|_| self.weights == NarrowWeights::Cached);
            for &weight in made.filter(|&&output| is_narrowed[output]) {
                let layouts = [(false, ".narrow"), (true, ".narrow_transposed")];
                for (is_backward, suffix) in layouts.into_iter().take(1 + usize::from(self.needs_transposes())) {
                    let copy = narrow_like(graph, weight, MemoryKind::Weights);
                    graph
                        .nodes
                        .push(origin.derive(suffix, "Weight", Op::Source(Role::State), &[], &[copy]));
                    cached.insert((weight, is_backward), copy);
                }
            }
        });
    }
}

/// A gradient that is gathered only to be narrowed is narrowed first, which halves the traffic.
fn gather_after_narrowing(graph: &mut Graph) {
    let casts = graph
        .nodes
        .iter()
        .filter(|node| narrows(graph, node) && node.inputs.len() == 1);
    let casts: FxHashMap<ValueId, Node> = casts.map(|node| (node.inputs[0], node.clone())).collect();
    let mut moved = FxHashMap::<ValueId, ValueId>::default();
    graph.rewrite(|graph, _, mut node| {
        let gathers = matches!(node.op, Op::Collective(own) if own.forward == Some(CollectiveKind::AllGather));
        let is_gradient = gathers && node.phase == Phase::Backward;
        if let Some(cast) = node
            .outputs
            .first()
            .filter(|_| is_gradient)
            .and_then(|whole| casts.get(whole))
        {
            let own_rows = graph.add_value_like(node.inputs[0]);
            graph[own_rows].dtype = graph[cast.outputs[0]].dtype;
            graph
                .nodes
                .push(cast.derive("", &cast.op_name, cast.op.clone(), &node.inputs, &[own_rows]));
            moved.insert(node.outputs[0], cast.outputs[0]);
            (node.inputs[0], node.outputs[0]) = (own_rows, cast.outputs[0]);
        } else if node
            .inputs
            .first()
            .and_then(|first| moved.get(first))
            .is_some_and(|narrow| node.outputs.contains(narrow))
        {
            return;
        }
        for input in &mut node.inputs {
            *input = moved.get(input).copied().unwrap_or(*input);
        }
        graph.nodes.push(node);
    });
}

/// Each cast waits for a pass that finds the largest magnitude.
fn measure_ranges(graph: &mut Graph) {
    graph.rewrite(|graph, _, mut node| {
        if narrows(graph, &node) {
            let range = graph.add_value(Tensor::new(DType::Fp32, []));
            graph
                .nodes
                .push(node.derive("/range", "Quantize", Op::Reduce(Reduction::Max), &node.inputs, &[range]));
            node.inputs.push(range);
        }
        graph.nodes.push(node);
    });
}
