//! One rank's share of a transformer: labelled axes are split over the mesh, and collectives go where splitting starts
//! and ends.

use rustc_hash::FxHashMap;

use crate::cluster::Mesh;
use crate::graph::CollectiveKind::{AllGather, AllReduce, AllToAll, ReduceScatter};
use crate::graph::{
    Axis, Collective, CollectiveKind, DType, Graph, Group, Labels, MemoryKind, Node, Op, Value, ValueId,
};

/// Each rank's part of the vocabulary is padded to a multiple of this.
const VOCABULARY_MULTIPLE: u64 = 128;

#[derive(Debug, Clone, Copy)]
pub struct Sharding {
    pub labels: Labels,
    pub mesh: Mesh,
    /// Between the split blocks, each tensor-parallel rank holds a part of the sequence.
    pub sequence_parallel: bool,
    /// Attention's keys will go round a ring, so they are not gathered.
    pub has_ring: bool,
    /// The routed tokens of the busiest rank over the mean. All the others wait for it.
    pub busiest: f64,
}

impl Sharding {
    /// Whether tensor-parallel ranks hold different parts of this value's features.
    fn is_split(&self, value: &Value) -> bool {
        let splits = |axis: &Axis| match axis {
            Axis::Heads(_) | Axis::Width | Axis::Vocabulary => true,
            Axis::Routed => !self.routes_own_rows(),
            _ => false,
        };
        self.mesh.tensor > 1 && value.axes.iter().any(splits)
    }

    /// Each rank deals out its own part of the sequence, and does not first gather the other parts.
    fn routes_own_rows(&self) -> bool {
        self.sequence_parallel && (self.mesh.expert > 1 || self.mesh.expert_tensor() < self.mesh.tensor)
    }

    fn resize(&self, value: &mut Value, splits_sequence: bool) {
        let (
            Mesh {
                tensor,
                context,
                expert,
                ..
            },
            before,
        ) = (self.mesh, value.elements());
        let axes = value.axes;
        for (size, axis) in value.shape.iter_mut().zip(axes) {
            *size = match axis {
                Axis::Whole => *size,
                Axis::Sequence => size.div_ceil(context * if splits_sequence { tensor } else { 1 }),
                Axis::Width => size.div_ceil(tensor),
                Axis::Heads(heads) => (*size / u64::from(heads)).max(1) * u64::from(heads).div_ceil(tensor),
                Axis::Vocabulary if tensor > 1 => size.div_ceil(tensor).next_multiple_of(VOCABULARY_MULTIPLE),
                Axis::Vocabulary => *size,
                Axis::Experts => size.div_ceil(expert),
                Axis::ExpertWidth => size.div_ceil(self.mesh.expert_tensor()),
                Axis::Routed => {
                    let mean = size.div_ceil(context * tensor / self.mesh.expert_tensor());
                    // Each of the rank's experts gets as many more, so that none is left without rows.
                    let own_experts = self.labels.experts.div_ceil(expert).max(1);
                    let more = (mean as f64 * (self.busiest - 1.0)) as u64;
                    mean.saturating_add(more - more % own_experts)
                }
            };
        }
        value.touched = value
            .touched
            .map(|touched| (touched as f64 * value.elements() as f64 / before as f64) as u64);
    }

    /// A new value like `model`, with one labelled axis `factor` times as long.
    fn gathered(graph: &mut Graph, model: ValueId, along: Axis, factor: u64) -> ValueId {
        let whole = graph.add_value_like(model);
        let axes = graph[whole].axes;
        graph[whole]
            .shape
            .iter_mut()
            .zip(axes)
            .filter(|(_, axis)| *axis == along)
            .for_each(|(size, _)| *size *= factor);
        whole
    }

    fn sequence_factor(&self) -> u64 {
        if self.sequence_parallel { self.mesh.tensor } else { 1 }
    }

    /// Shards one level of a graph.
    pub fn apply(&self, graph: &mut Graph) {
        if (self.mesh.tensor, self.mesh.context, self.mesh.expert) == (1, 1, 1) {
            return;
        }
        for value in graph.values.iter_mut() {
            self.resize(
                value,
                self.sequence_parallel && !self.is_split(value) && !is_index(value),
            );
        }
        let mut entered = FxHashMap::<ValueId, ValueId>::default();
        graph.rewrite(|graph, _, mut node| {
            let any_split =
                |graph: &Graph, values: &[ValueId]| values.iter().any(|&value| self.is_split(&graph[value]));
            let (reads_split, writes_split) = (any_split(graph, &node.inputs), any_split(graph, &node.outputs));
            for index in (0..node.inputs.len()).filter(|_| writes_split) {
                let (input, value) = (node.inputs[index], &graph[node.inputs[index]]);
                if value.kind == MemoryKind::Activations && !is_index(value) && !self.is_split(value) {
                    node.inputs[index] = *entered.entry(input).or_insert_with(|| self.enter(graph, &node, input));
                }
            }
            self.gather_context(graph, &mut node);
            let mut after = self.exchange_tokens(graph, &mut node);
            if reads_split && !writes_split && node.repeat().is_none() {
                after.push(self.leave(graph, &mut node));
            }
            let id = graph.nodes.push(node);
            self.refit(graph, id);
            after.into_iter().for_each(|node| _ = graph.nodes.push(node));
        });
    }

    /// Every rank needs all of `input`, and each adds to its gradient.
    fn enter(&self, graph: &mut Graph, reader: &Node, input: ValueId) -> ValueId {
        let whole = Self::gathered(graph, input, Axis::Sequence, self.sequence_factor());
        let kinds = if graph[whole].shape == graph[input].shape {
            (None, Some(AllReduce))
        } else {
            (Some(AllGather), Some(ReduceScatter))
        };
        graph
            .nodes
            .push(collective(reader, "/enter", kinds, Group::Tensor, input, whole));
        whole
    }

    /// Each rank has only a partial sum of the node's result.
    fn leave(&self, graph: &mut Graph, node: &mut Node) -> Node {
        let sum = node.outputs[0];
        node.outputs[0] = Self::gathered(graph, sum, Axis::Sequence, self.sequence_factor());
        let is_whole = graph[node.outputs[0]].shape == graph[sum].shape;
        let kinds = if is_whole {
            (Some(AllReduce), None)
        } else {
            (Some(ReduceScatter), Some(AllGather))
        };
        Node {
            in_place: is_whole,
            ..collective(node, "/sum", kinds, Group::Tensor, node.outputs[0], sum)
        }
    }

    /// Under context parallelism, attention needs the keys and values of the whole sequence.
    fn gather_context(&self, graph: &mut Graph, node: &mut Node) {
        if self.mesh.context == 1 || self.has_ring || !matches!(node.op, Op::Attention(_)) {
            return;
        }
        for (index, suffix) in [(1, "/keys"), (2, "/values")] {
            let whole = Self::gathered(graph, node.inputs[index], Axis::Sequence, self.mesh.context);
            graph.nodes.push(collective(
                node,
                suffix,
                (Some(AllGather), Some(ReduceScatter)),
                Group::Context,
                node.inputs[index],
                whole,
            ));
            node.inputs[index] = whole;
        }
    }

    /// Experts on other ranks get their tokens by all-to-all, and the ranks that share one gather theirs. Their answers
    /// go back the same way. Returns the collectives that follow the node.
    fn exchange_tokens(&self, graph: &mut Graph, node: &mut Node) -> Vec<Node> {
        if node.op != Op::Route {
            return Vec::new();
        }
        let (Mesh { tensor, expert, .. }, sharing) = (self.mesh, self.mesh.expert_tensor());
        let exchanges = expert > 1 && (self.routes_own_rows() || expert * sharing > tensor);
        let gathers = sharing > 1 && self.routes_own_rows();
        let is_outward = graph[node.outputs[0]].axes[0] == Axis::Routed;
        let origin = node.clone();
        // From the experts' side toward the node.
        let rows = if is_outward {
            &mut node.outputs[0]
        } else {
            &mut node.inputs[0]
        };
        let mut legs = Vec::new();
        for (group, is_taken) in [(Group::ExpertTensor, gathers), (Group::Expert, exchanges)] {
            if !is_taken {
                continue;
            }
            let far = std::mem::replace(rows, graph.add_value_like(*rows));
            let (suffix, out, back) = if group == Group::Expert {
                ("/exchange", Some(AllToAll), Some(AllToAll))
            } else {
                graph[*rows].shape[0] = graph[far].shape[0].div_ceil(sharing);
                ("/share", Some(AllGather), Some(ReduceScatter))
            };
            legs.push(match is_outward {
                true => collective(&origin, suffix, (out, back), group, *rows, far),
                false => collective(&origin, suffix, (back, out), group, far, *rows),
            });
        }
        if is_outward {
            legs.reverse();
            return legs;
        }
        legs.into_iter().for_each(|leg| _ = graph.nodes.push(leg));
        Vec::new()
    }

    /// Brings the sizes in a node's op in line with its tensors.
    fn refit(&self, graph: &mut Graph, id: crate::graph::NodeId) {
        let width = graph[id].outputs.first().map_or(1, |&output| graph[output].last_dim());
        // What is not split by its heads, such as an indexer, runs on every rank.
        let is_split = graph[id]
            .inputs
            .first()
            .is_some_and(|&input| self.is_split(&graph[input]));
        let ranks = if is_split { self.mesh.tensor } else { 1 };
        match &mut graph[id].op {
            Op::Recurrence(layer) => {
                layer.heads = layer.heads.div_ceil(ranks);
                layer.batch[0].queries = layer.batch[0].queries.div_ceil(self.mesh.context);
            }
            Op::Contract(_) => graph.fit_product(id, &self.labels),
            Op::Norm(norm) => norm.columns = norm.columns.min(width),
            Op::Attention(attention) => {
                attention.heads = attention.heads.div_ceil(ranks);
                attention.kv_heads = attention.kv_heads.div_ceil(ranks);
                if self.mesh.context > 1 {
                    // Ranks take the sequence in stripes, so that each sees the average number of keys.
                    attention.window = Some(attention.mean_keys(&attention.batch[0]).ceil() as u64);
                    attention.causal = false;
                    attention.batch[0].queries = attention.batch[0].queries.div_ceil(self.mesh.context);
                }
            }
            _ => {}
        }
    }

    /// Gives the caller whole logits.
    pub fn gather_outputs(&self, graph: &mut Graph) {
        let producers = graph.producers();
        for index in 0..graph.outputs.len() {
            let part = graph.outputs[index];
            if let Some(producer) = producers[part].filter(|_| self.is_split(&graph[part])) {
                graph.outputs[index] = Self::gathered(graph, part, Axis::Vocabulary, self.mesh.tensor);
                let node = collective(
                    &graph[producer],
                    "/gather",
                    (Some(AllGather), None),
                    Group::Tensor,
                    part,
                    graph.outputs[index],
                );
                graph.nodes.push(node);
            }
        }
    }
}

/// Token ids and expert choices are small, and every rank has them all.
fn is_index(value: &Value) -> bool {
    matches!(value.dtype, DType::Int64 | DType::Int32)
}

type Kinds = (Option<CollectiveKind>, Option<CollectiveKind>);

fn collective(
    origin: &Node,
    suffix: &str,
    (forward, backward): Kinds,
    group: Group,
    input: ValueId,
    output: ValueId,
) -> Node {
    let op = Op::Collective(Collective {
        forward,
        backward,
        group,
    });
    origin.derive(
        suffix,
        forward.map_or("Identity", CollectiveKind::name),
        op,
        &[input],
        &[output],
    )
}
