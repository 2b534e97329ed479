//! Low-rank adapters: every weight is frozen, and the chosen linear layers gain two thin trainable matrices.

use std::collections::BTreeSet;

use super::side_kernels::scratch_like;
use crate::graph::{
    Axis, DType, FeedForward, Func, Graph, Labels, MemoryKind, Node, Op, Part, Product, Role, Tensor, Value, ValueId,
    ValueType,
};
use crate::names::choice;

choice! {
    /// What is trained under LoRA.
    pub enum LoraTarget as "LoRA target" {
        Query = "q" | "q_proj",
        Key = "k" | "k_proj",
        Value = "v" | "v_proj",
        Output = "o" | "o_proj",
        Mlp = "mlp",
        /// Every linear layer but the head and the routed experts.
        All = "all" | "all-linear",
        Experts = "experts",
        Head = "head" | "lm_head",
        /// The token table and the output layer, in full.
        Embeddings = "embeddings",
    }
}

impl LoraTarget {
    fn of(part: Part) -> Self {
        match part {
            Part::Query => Self::Query,
            Part::Key => Self::Key,
            Part::Value => Self::Value,
            Part::Output => Self::Output,
            Part::Gate(FeedForward::Routed) | Part::Up(FeedForward::Routed) | Part::Down(FeedForward::Routed) => {
                Self::Experts
            }
            Part::Gate(_) | Part::Up(_) | Part::Down(_) => Self::Mlp,
            _ => Self::All,
        }
    }
}

pub struct Adapters {
    pub rank: u64,
    pub targets: BTreeSet<LoraTarget>,
    /// Of a config.
    pub labels: Option<Labels>,
    /// As the PEFT library runs them under autocast.
    pub is_peft: bool,
    /// Each adapter drops part of its input, and so saves a copy and a mask.
    pub has_dropout: bool,
    /// The optimizer has fp32 copies of whatever is trained.
    pub has_master_weights: bool,
}

fn is_linear(graph: &Graph, node: &Node) -> bool {
    let [x, weight, ..] = node.inputs[..] else { return false };
    let is_matrix = graph[weight].rank() == 2 || graph[weight].axes[0] == Axis::Experts;
    matches!(node.op, Op::Contract(_))
        && is_matrix
        && graph[weight].kind == MemoryKind::Weights
        && graph[x].kind != MemoryKind::Weights
        && graph[x].rank() > 0
}

impl Adapters {
    /// Returns the targets that the model has.
    pub fn apply(&self, graph: &mut Graph) -> BTreeSet<LoraTarget> {
        let mut found = BTreeSet::new();
        for node in graph.nodes.iter_mut() {
            if let Op::Repeat(repeat) = &mut node.op {
                repeat
                    .body
                    .at_every_level(&mut |body| self.adapt_level(body, false, &mut found));
            }
        }
        self.adapt_level(graph, true, &mut found);
        found
    }

    fn adapt_level(&self, graph: &mut Graph, is_top_level: bool, found: &mut BTreeSet<LoraTarget>) {
        let linear = graph
            .nodes
            .entries()
            .filter(|(_, node)| is_top_level && is_linear(graph, node));
        let last = linear.map(|(id, _)| id).next_back();
        let is_head = |graph: &Graph, id, node: &Node| {
            Some(id) == last || (is_linear(graph, node) && graph[node.outputs[0]].axes.contains(&Axis::Vocabulary))
        };
        let roots = graph.storage_roots();
        let tables = graph.nodes.entries().filter_map(|(id, node)| match node.op {
            Op::Gather if self.labels.is_none() || node.part == Part::Embedding => node.inputs.first(),
            _ => node.inputs.get(1).filter(|_| is_head(graph, id, node)),
        });
        let trains_tables = self.targets.contains(&LoraTarget::Embeddings);
        let is_trained = graph.marking(tables.map(|&table| roots[table]).filter(|_| trains_tables));
        let mut parts = crate::graph::Arena::filled(graph.values.len(), Part::Other);
        graph.rewrite(|graph, id, mut node| {
            if node.role() == Some(Role::Weight) {
                node.outputs.iter().for_each(|&weight| parts[weight] = node.part);
                let table = node.outputs.first().copied().filter(|&weight| is_trained[weight]);
                node.no_gradient |= table.is_none();
                found.extend(table.map(|_| LoraTarget::Embeddings));
                table
                    .filter(|_| self.is_peft)
                    .into_iter()
                    .for_each(|table| keep_original(graph, &node, table));
            }
            let mut adapted = Vec::new();
            for port in (0..node.outputs.len()).filter(|_| is_linear(graph, &node)) {
                let weight = node.inputs[(1 + port).min(node.inputs.len() - 1)];
                let own = if is_head(graph, id, &node) {
                    LoraTarget::Head
                } else {
                    LoraTarget::of(parts[weight])
                };
                let is_inner = !matches!(own, LoraTarget::Head | LoraTarget::Experts);
                let asked = [Some(own), is_inner.then_some(LoraTarget::All)].into_iter().flatten();
                let asked: Vec<LoraTarget> = asked.filter(|target| self.targets.contains(target)).collect();
                adapted.extend((!asked.is_empty()).then_some(port));
                found.extend(asked);
            }
            self.adapt(graph, node, &adapted);
        });
    }

    /// Appends a node, with an adapter for each of these results.
    fn adapt(&self, graph: &mut Graph, mut base: Node, ports: &[usize]) {
        let folds = self.is_peft && !ports.is_empty() && graph[base.inputs[1]].axes[0] == Axis::Experts;
        let original = base.clone();
        let adapter = |port| Adapter {
            style: self,
            base: &original,
            port,
        };
        let mut inputs = Vec::new();
        for &port in ports {
            if folds {
                base.inputs[1 + port] = adapter(port).fold(graph);
            } else {
                base.outputs[port] = graph.add_value_like(original.outputs[port]);
                inputs.push((port, adapter(port).input(graph)));
            }
        }
        let results = base.outputs.clone();
        graph.nodes.push(base);
        for (port, x) in inputs {
            adapter(port).add_to(graph, x, results[port]);
        }
    }
}

/// PEFT trains a copy of a module, and keeps the frozen one too.
fn keep_original(graph: &mut Graph, source: &Node, table: ValueId) {
    let original = graph.add_value(graph[table].clone());
    graph.nodes.push(Node {
        no_gradient: true,
        ..source.derive(".original", "Weight", Op::Source(Role::Weight), &[], &[original])
    });
    // A weight goes to the pipeline stage that reads it.
    let held = graph.add_value(scratch_like(&graph[table], graph[table].dtype));
    graph
        .nodes
        .push(source.derive(".original/hold", "View", Op::View, &[original], &[held]));
}

fn last_label(value: &Value) -> Axis {
    value
        .axes
        .get(value.rank().saturating_sub(1))
        .copied()
        .unwrap_or_default()
}

/// The adapter of one result of a linear layer.
struct Adapter<'a> {
    style: &'a Adapters,
    base: &'a Node,
    port: usize,
}

impl Adapter<'_> {
    fn push(
        &self,
        graph: &mut Graph,
        suffix: &str,
        op_name: &str,
        op: Op,
        inputs: &[ValueId],
        output: ValueId,
    ) -> ValueId {
        let node = self
            .base
            .derive(&format!("/lora_{}_{suffix}", self.port), op_name, op, inputs, &[output]);
        graph.nodes.push(Node {
            compute_type: None,
            ..node
        });
        output
    }

    fn cast(&self, graph: &mut Graph, suffix: &str, x: ValueId, dtype: DType) -> ValueId {
        let result = graph.add_value_like(x);
        graph[result].dtype = dtype;
        self.push(graph, suffix, "Cast", Op::Map(Func::Cast), &[x], result)
    }

    /// A trainable matrix in the type of the layer's result, one for each expert if the layer has several.
    fn matrix(&self, graph: &mut Graph, name: &str, sides: [(u64, Axis); 2]) -> ValueId {
        let (weight, dtype) = (&graph[self.base.inputs[1]], graph[self.base.outputs[self.port]].dtype);
        let experts = (weight.axes[0] == Axis::Experts).then(|| (weight.shape[0], Axis::Experts));
        let sides: Vec<(u64, Axis)> = experts.into_iter().chain(sides).collect();
        let is_wide = self.style.is_peft && !self.style.has_master_weights && dtype.width() < 4.0;
        let shape: Vec<u64> = sides.iter().map(|side| side.0).collect();
        let stored = graph.add_value(ValueType {
            kind: MemoryKind::Weights,
            axes: std::array::from_fn(|axis| sides.get(axis).map_or(Axis::Whole, |side| side.1)),
            ..Tensor::new(if is_wide { DType::Fp32 } else { dtype }, shape).into()
        });
        self.push(
            graph,
            &format!("{name}.weight"),
            "Weight",
            Op::Source(Role::Weight),
            &[],
            stored,
        );
        if !is_wide {
            return stored;
        }
        let narrow = graph.add_value(scratch_like(&graph[stored], dtype));
        self.push(
            graph,
            &format!("{name}.narrow"),
            "Cast",
            Op::Map(Func::Cast),
            &[stored],
            narrow,
        )
    }

    fn multiply(&self, graph: &mut Graph, suffix: &str, operands: &[ValueId], result: ValueId) -> ValueId {
        let (x, k) = (&graph[operands[0]], graph[operands[0]].last_dim());
        let product = Product {
            batch: 1,
            m: x.elements() / k.max(1),
            n: graph[result].last_dim(),
            k,
        };
        self.push(graph, suffix, "Adapter", Op::contract(product), operands, result);
        let by_expert = self
            .style
            .labels
            .filter(|_| graph[operands[1]].axes[0] == Axis::Experts);
        if let Some((id, labels)) = graph.nodes.ids().next_back().zip(by_expert) {
            graph.fit_product(id, &labels);
        }
        result
    }

    /// PEFT widens the input for its fp32 matrices, and autocast narrows it again into a copy that is saved. The caller
    /// holds the input meanwhile, so the casts come before the base layer.
    fn input(&self, graph: &mut Graph) -> ValueId {
        let x = self.base.inputs[0];
        let dtype = graph[x].dtype;
        if !self.style.is_peft || dtype.width() != 2.0 || graph[self.base.inputs[1]].dtype != dtype {
            return self.dropped(graph, x);
        }
        let wide = self.cast(graph, "widen", x, DType::Fp32);
        let wide = self.dropped(graph, wide);
        self.cast(graph, "narrow", wide, dtype)
    }

    fn dropped(&self, graph: &mut Graph, x: ValueId) -> ValueId {
        if !self.style.has_dropout {
            return x;
        }
        let result = graph.add_value_like(x);
        self.push(graph, "dropout", "Dropout", Op::Map(Func::Dropout), &[x], result)
    }

    /// Adds the adapter's change to the base layer's `result`.
    fn add_to(&self, graph: &mut Graph, x: ValueId, result: ValueId) {
        let (sum, rank) = (self.base.outputs[self.port], self.style.rank);
        let dtype = graph[sum].dtype;
        let down = self.matrix(
            graph,
            "a",
            [(graph[x].last_dim(), last_label(&graph[x])), (rank, Axis::Whole)],
        );
        let up = self.matrix(
            graph,
            "b",
            [(rank, Axis::Whole), (graph[sum].last_dim(), last_label(&graph[sum]))],
        );
        let (thin, last) = (graph.add_value_like(x), graph[x].rank() - 1);
        (graph[thin].dtype, graph[thin].shape[last], graph[thin].touched) = (dtype, rank, None);
        graph[thin]
            .axes
            .iter_mut()
            .skip(last)
            .for_each(|label| *label = Axis::Whole);
        self.multiply(graph, "a", &[x, down], thin);
        let mut change = graph.add_value_like(sum);
        self.multiply(graph, "b", &[thin, up], change);
        if self.style.is_peft {
            let scaled = graph.add_value_like(sum);
            change = self.push(graph, "scale", "Mul", Op::Map(Func::Mul), &[change], scaled);
        }
        self.push(graph, "add", "Add", Op::Map(Func::Add), &[result, change], sum);
    }

    /// PEFT adds the product of the two matrices to a copy of all the experts' weights. Returns that copy.
    fn fold(&self, graph: &mut Graph) -> ValueId {
        let weight = self.base.inputs[1 + self.port];
        let side = |axis: usize| (graph[weight].shape[axis], graph[weight].axes[axis]);
        let (rows, columns, rank) = (side(1), side(2), (self.style.rank, Axis::Whole));
        let left = self.matrix(graph, "b", [rows, rank]);
        let right = self.matrix(graph, "a", [rank, columns]);
        let merged = graph.add_value(scratch_like(&graph[weight], graph[self.base.outputs[self.port]].dtype));
        self.multiply(graph, "merge", &[left, right, weight], merged)
    }
}
