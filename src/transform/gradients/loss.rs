//! Cross-entropy on a model's logits, in the four ways that stacks compute it.

use crate::error::{Result, error};
use crate::graph::{
    Axis, DType, Func, Graph, MemoryKind, Movement, Node, NodeId, Op, Part, Phase, Role, Tensor, ValueId, ValueType,
};
use crate::runtime::{Logits, LossKind};

/// Of a chunked loss, in torchtune and torchtitan.
const CHUNKS: u64 = 8;
/// A chunked loss widens each chunk again for its gradient.
const CHUNKED_REGION: u32 = u32::MAX;

/// How a loss takes its rows a few at a time. The graph is differentiated whole, and [`Self::apply`] then shrinks it.
#[derive(Debug, Clone, Copy)]
pub struct Chunking {
    rows: u64,
    columns: u64,
    rows_at_once: u64,
    /// The narrow logits are there whole.
    keeps_logits: bool,
}

/// Makes the losses the graph's only outputs: one for the first output that is trained, and one for any further logits.
pub fn add_loss(graph: &mut Graph, kind: LossKind, form: Logits) -> Result<Option<Chunking>> {
    let needs = graph.needing_gradients();
    let mut trained = std::mem::take(&mut graph.outputs)
        .into_iter()
        .filter(|&output| needs[output]);
    let first = trained.next().ok_or_else(|| {
        error!(
            "no output depends on a trainable floating-point weight",
            help("export the model with its parameters, unquantized and outside no_grad")
        )
    })?;
    if graph[first].elements() == 1 {
        // The model computes its own loss.
        graph.outputs = vec![first];
        return Ok(None);
    }
    let all: Vec<ValueId> = std::iter::once(first)
        .chain(trained.filter(|&output| is_by_word(&graph[output])))
        .collect();
    let columns = graph[first].last_dim().max(1);
    let rows = graph[first].elements() / columns;
    let mut rows_at_once = None;
    for (index, logits) in all.into_iter().enumerate() {
        if matches!(kind, LossKind::Chunked | LossKind::FusedLinear) {
            let features = mark_output_layer(graph, logits).ok_or_else(|| {
                error!(
                    "--loss {kind} needs logits that come from a linear layer",
                    help("choose --loss plain or fused")
                )
            })?;
            rows_at_once = Some(match kind {
                LossKind::Chunked => rows.div_ceil(CHUNKS),
                // Liger makes a chunk's logits about as large as the layer's input.
                _ => rows
                    .div_ceil(columns.div_ceil(features.max(1)))
                    .next_power_of_two()
                    .min(rows),
            });
        }
        let name = if index == 0 {
            "loss".to_owned()
        } else {
            format!("loss_{index}")
        };
        let loss = cross_entropy(graph, &name, logits, kind, form);
        graph.outputs.push(loss);
    }
    Ok(rows_at_once.map(|rows_at_once| Chunking {
        rows,
        columns,
        rows_at_once: rows_at_once.max(1),
        keeps_logits: kind == LossKind::Chunked,
    }))
}

fn is_by_word(value: &ValueType) -> bool {
    value.axes.contains(&Axis::Vocabulary)
}

/// Labels what lies between the last products and `logits`. Returns the features that the widest of those reads.
fn mark_output_layer(graph: &mut Graph, logits: ValueId) -> Option<u64> {
    let producers = graph.producers();
    let elements = graph[logits].elements();
    let mut is_seen = graph.marking([]);
    let (mut pending, mut features) = (vec![logits], None);
    while let Some(value) = pending.pop() {
        if std::mem::replace(&mut is_seen[value], true) {
            continue;
        }
        let last_axis = graph[value].rank().clamp(1, 4) - 1;
        graph[value].axes[last_axis] = Axis::Vocabulary;
        let id: NodeId = producers[value]?;
        graph[id].part = Part::Head;
        match graph[id].op {
            Op::Contract(ref product) => features = features.max(Some(product.k)),
            Op::View | Op::Map(_) | Op::Copy(_) => {
                pending.extend(
                    graph[id]
                        .inputs
                        .iter()
                        .filter(|&&input| graph[input].elements() == elements),
                );
            }
            _ => return None,
        }
    }
    features
}

fn cross_entropy(graph: &mut Graph, name: &str, mut logits: ValueId, kind: LossKind, form: Logits) -> ValueId {
    let is_one_kernel = matches!(kind, LossKind::Fused | LossKind::FusedLinear);
    let caps =
        |node: &&mut Node| node.part == Part::Head && node.op == Op::Map(Func::Tanh) && node.outputs[0] == logits;
    if let Some(cap) = graph.nodes.iter_mut().find(caps).filter(|_| is_one_kernel) {
        // The kernel caps the logits as it reads them.
        cap.op = Op::View;
    }
    let narrow = graph[logits].dtype;
    let stays_narrow = kind == LossKind::FusedLinear || (kind == LossKind::Fused && form == Logits::Narrow);
    let is_shifted = form == Logits::Shifted && matches!(kind, LossKind::Plain | LossKind::Fused);
    let wide = if narrow.width() < 4.0 && !stays_narrow {
        DType::Fp32
    } else {
        narrow
    };
    let origin = Node {
        part: Part::Loss,
        region: if kind == LossKind::Chunked { CHUNKED_REGION } else { 0 },
        ..Node::named(name, "")
    };
    let like_logits = ValueType {
        axes: graph[logits].axes,
        ..graph[logits].with_dtype(wide).into()
    };
    let columns = like_logits.last_dim();
    let mut add = |name: &str, op: Op, inputs: &[ValueId], output: ValueType| {
        let output = graph.add_value(output);
        graph
            .nodes
            .push(origin.derive(name, "CrossEntropy", op, inputs, &[output]));
        output
    };
    let labels = Tensor::new(DType::Int64, [like_logits.elements() / columns.max(1)]);
    let labels = add("/labels", Op::Source(Role::Input), &[], labels.into());
    let mut copies = vec![logits];
    if wide != narrow && (is_shifted || !is_one_kernel) {
        logits = add("/to_fp32", Op::Map(Func::Cast), &[logits], like_logits.clone());
        copies.push(logits);
    }
    // A fused kernel works in the shifted copy, which is then its result.
    if is_shifted && !is_one_kernel {
        logits = add("/shift", Op::Copy(Movement::Plain), &[logits], like_logits.clone());
    }
    let probabilities = add("/log_softmax", Op::Softmax { columns }, &[logits], like_logits);
    // Unfused, the gradient of picking the labels is a whole tensor of zeros; fused, the softmax's kernel does it.
    let pick = if is_one_kernel { Op::Forward } else { Op::Gather };
    let loss = add("/pick", pick, &[probabilities, labels], Tensor::new(wide, []).into());
    if is_shifted && !is_one_kernel {
        // The model's frame holds them until the loss returns.
        graph
            .nodes
            .push(origin.derive("/release", "Release", Op::Control, &copies, &[]));
    }
    loss
}

impl Chunking {
    /// Each tensor like the logits holds one chunk, though all rows pass through it. The output layer reads its weights,
    /// and adds to their gradient, once for each chunk.
    pub fn apply(&self, graph: &mut Graph) {
        let elements = self.rows * self.columns;
        let chunks = self.rows.div_ceil(self.rows_at_once) as f64;
        let mut whole = Vec::new();
        let is_like_logits = |value: &ValueType| {
            value.kind == MemoryKind::Activations && is_by_word(value) && value.touched_elements() == elements
        };
        let is_product = |graph: &Graph, node: &Node| {
            let mut tensors = node.inputs.iter().chain(&node.outputs);
            matches!(node.op, Op::Contract(_)) && tensors.any(|&value| is_like_logits(&graph[value]))
        };
        let last_product = graph
            .nodes
            .entries()
            .rfind(|(_, node)| is_product(graph, node))
            .map(|(id, _)| id);
        graph.rewrite(|graph, id, node| {
            let is_kept = self.keeps_logits && node.phase == Phase::Forward && node.part != Part::Loss;
            for &output in &node.outputs {
                match &mut graph[output] {
                    value if !is_like_logits(value) => {}
                    _ if is_kept => whole = vec![output],
                    value => {
                        value.shape = [self.rows_at_once, self.columns].into_iter().collect();
                        value.touched = Some(elements);
                    }
                }
            }
            if !is_product(graph, &node) {
                graph.nodes.push(node);
                return;
            }
            let release = node.derive("/release", "Release", Op::Control, &whole, &[]);
            graph.push_with_traffic(node, |value| match value.kind {
                MemoryKind::Weights => chunks,
                MemoryKind::Gradients => (2.0 * chunks * value.elements() as f64) / value.touched_elements() as f64,
                _ => 1.0,
            });
            if Some(id) == last_product && self.keeps_logits {
                graph.nodes.push(release);
            }
        });
    }
}
