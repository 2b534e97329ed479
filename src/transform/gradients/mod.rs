//! Appends the backward pass to a forward graph. A tensor is saved simply by being read there.

mod loss;
mod rules;

use arcstr::ArcStr;
pub use loss::add_loss;
use rustc_hash::{FxHashMap, FxHashSet};

use crate::graph::{
    Arena, CollectiveKind, DType, Func, Graph, MemoryKind, Movement, Node, NodeId, Op, Phase, Role, ValueId, Values,
};

/// What becomes of a parameter's gradient.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Destination {
    /// It is a new tensor, which stays until the optimizer has run.
    Kept,
    /// It is added to a buffer that is always there.
    Accumulated,
    /// Likewise, and a product adds its own result, with no temporary.
    AccumulatedByProducts,
}

pub struct GradientRules<'a> {
    /// The destination for each weight, by its source node.
    pub destination: &'a dyn Fn(&Node) -> Destination,
    /// The type of finished gradients, where it is not their weights'.
    pub dtype: Option<DType>,
    /// Saving one result of a joint projection keeps them all.
    pub keeps_projections: bool,
    /// No compiler rewrites autograd's formulas: each holds what it saved, and its temporaries, until it ends.
    pub follows_autograd: bool,
    /// The router's gradient comes from the experts' activation, not from their answers.
    pub weighs_activations: bool,
}

impl Graph {
    /// The values that a gradient flows back to: trainable weights, floating-point arguments, and what is made of them.
    pub fn needing_gradients(&self) -> Arena<ValueId, bool> {
        let mut needs = self.marking([]);
        for node in self.nodes.iter().filter(|node| !node.no_gradient) {
            let flows = match node.op {
                Op::Source(role) => matches!(role, Role::Weight | Role::Argument),
                Op::Control | Op::Copy(Movement::Fill) => false,
                _ => node.inputs.iter().any(|&input| needs[input]),
            };
            node.outputs
                .iter()
                .for_each(|&output| needs[output] = flows && self[output].dtype.is_float());
        }
        needs
    }

    /// Whether a gradient has only some of its table's rows.
    fn is_sparse(&self, gradient: ValueId, table: ValueId) -> bool {
        matches!((&self[gradient].shape[..], &self[table].shape[..]), ([some, width], [all, own]) if some < all && width == own)
    }
}

struct Backward<'g> {
    graph: &'g mut Graph,
    needs: Arena<ValueId, bool>,
    producers: Arena<ValueId, Option<NodeId>>,
    gradients: FxHashMap<ValueId, ValueId>,
    /// Gradients that a sum passed on unchanged, and that several values may therefore have.
    shared: FxHashSet<ValueId>,
    /// The forward node being differentiated.
    origin: Node,
    /// Of the nodes that differentiate it.
    op_name: ArcStr,
    keeps_projections: bool,
    follows_autograd: bool,
    weighs_activations: bool,
}

/// Adds the backward pass from the gradients of the graph's outputs, which arrive as arguments. The new outputs are the
/// gradients of its own arguments, and the kept ones of its weights. Returns each trained weight's source, with the
/// value or the buffer that holds its finished gradient.
pub fn add_gradients(graph: &mut Graph, rules: &GradientRules<'_>) -> Vec<(ValueId, ValueId)> {
    let (needs, producers, forward) = (graph.needing_gradients(), graph.producers(), graph.nodes.ids());
    let outputs = std::mem::take(&mut graph.outputs);
    let origin = Node {
        inputs: outputs.iter().copied().collect(),
        ..Node::named("results", "HandOver")
    };
    graph.nodes.push(origin.clone());
    // Most nodes have one or two gradients.
    graph.nodes.reserve(2 * forward.len());
    graph.values.reserve(2 * forward.len());
    let (gradients, shared) = Default::default();
    let mut backward = Backward {
        graph,
        needs,
        producers,
        gradients,
        shared,
        op_name: backward_name(&origin),
        origin,
        keeps_projections: rules.keeps_projections,
        follows_autograd: rules.follows_autograd,
        weighs_activations: rules.weighs_activations,
    };
    for output in outputs {
        if backward.needs[output] {
            let incoming = backward.emit("/gradient", Op::Source(Role::Argument), &[], &[output])[0];
            backward.give(output, incoming);
        }
    }
    for id in forward.clone().rev() {
        let node = &backward.graph[id];
        let incoming: Values = node
            .outputs
            .iter()
            .filter_map(|output| backward.gradients.get(output).copied())
            .collect();
        if !incoming.is_empty() && node.role().is_none() {
            let node = node.clone();
            backward.turn_to(node);
            backward.differentiate(id, &incoming);
        }
    }

    let mut trained = Vec::new();
    for id in forward {
        let source = &backward.graph[id];
        let Some((value, &gradient)) = source
            .outputs
            .first()
            .and_then(|value| Some((*value, backward.gradients.get(value)?)))
        else {
            continue;
        };
        match source.role() {
            Some(Role::Argument) => backward.graph.outputs.push(gradient),
            Some(Role::Weight) => trained.push((source.clone(), value, gradient)),
            _ => {}
        }
    }
    let Backward { graph, shared, .. } = backward;
    deliver(graph, trained, &shared, rules)
}

fn backward_name(node: &Node) -> ArcStr {
    [&node.op_name, "Backward"].concat().into()
}

impl Backward<'_> {
    /// Makes `node` the origin, and returns the one before.
    fn turn_to(&mut self, node: Node) -> Node {
        self.op_name = backward_name(&node);
        std::mem::replace(&mut self.origin, node)
    }

    /// Appends a node with one result shaped like each of `models`.
    fn emit(&mut self, suffix: &str, op: Op, inputs: &[ValueId], models: &[ValueId]) -> Values {
        let wide = inputs.first().map(|&gradient| self.graph[gradient].dtype);
        let gradient_of = |&model: &ValueId| {
            let id = self.graph.add_value_like(model);
            let value = &mut self.graph[id];
            // A broadcast view is small, but its gradient is not; and no gradient is as narrow as a quantized input.
            value.touched = value.touched.filter(|_| value.dynamic);
            value.dynamic = false;
            value.dtype = wide.filter(|_| value.dtype.is_narrow()).unwrap_or(value.dtype);
            id
        };
        let outputs: Values = models.iter().map(gradient_of).collect();
        let op_name: ArcStr = match &op {
            Op::Collective(collective) => collective.forward.map_or("Identity", CollectiveKind::name).into(),
            _ => self.op_name.clone(),
        };
        self.graph.nodes.push(Node {
            phase: Phase::Backward,
            ..self.origin.derive(suffix, op_name, op, inputs, &outputs)
        });
        outputs
    }

    /// Adds to the gradient of `value`.
    fn give(&mut self, value: ValueId, gradient: ValueId) {
        let sum = match self.gradients.get(&value) {
            Some(&earlier) => {
                let sum = self.emit("/gradient_sum", Op::Map(Func::Add), &[earlier, gradient], &[value])[0];
                if self.graph.is_sparse(earlier, value) && self.graph.is_sparse(gradient, value) {
                    let rows = self.graph[earlier].shape[0] + self.graph[gradient].shape[0];
                    self.graph[sum].shape[0] = rows.min(self.graph[value].shape[0]);
                }
                sum
            }
            None => gradient,
        };
        self.gradients.insert(value, sum);
    }

    /// One kernel that gives the gradients of those of `targets` which need one.
    fn kernel(&mut self, suffix: &str, op: Op, inputs: &[ValueId], targets: &[ValueId]) {
        let targets: Values = targets.iter().copied().filter(|&target| self.needs[target]).collect();
        if !targets.is_empty() {
            for (gradient, target) in self.emit(suffix, op, inputs, &targets).into_iter().zip(targets) {
                self.give(target, gradient);
            }
        }
    }

    /// Gives a forward node one more result, which exists only to be saved.
    fn save_extra(&mut self, id: NodeId, tensor: crate::graph::Tensor) -> ValueId {
        let extra = self.graph.add_value(tensor);
        self.graph[id].outputs.push(extra);
        extra
    }

    /// A forward value, for the backward pass to read. What was gathered from other ranks is gathered again.
    fn saved(&mut self, value: ValueId) -> ValueId {
        let Some(producer) = self.producers[value].map(|id| &self.graph[id]) else {
            return value;
        };

        if !matches!(producer.op, Op::Collective(collective) if collective.forward == Some(CollectiveKind::AllGather)) {
            return value;
        }
        let (op, inputs) = (producer.op.clone(), producer.inputs.clone());
        self.emit("/gather_again", op, &inputs, &[value])[0]
    }
}

/// Sends each weight's gradient to its destination, as soon as it is there.
fn deliver(
    graph: &mut Graph,
    trained: Vec<(Node, ValueId, ValueId)>,
    shared: &FxHashSet<ValueId>,
    rules: &GradientRules<'_>,
) -> Vec<(ValueId, ValueId)> {
    let (roots, mut delivered) = (graph.storage_roots(), Vec::new());
    let mut waiting = FxHashMap::<ValueId, Vec<(Node, ValueId)>>::default();
    let is_read = graph.marking(graph.nodes.iter().flat_map(|node| node.inputs.iter().copied()));
    trained
        .into_iter()
        .for_each(|(source, weight, gradient)| waiting.entry(gradient).or_default().push((source, weight)));
    // A weight adds a buffer and a sum, at the most.
    graph.rewrite_adding(2 * waiting.len(), |graph, _, mut node| {
        let mut after = Vec::new();
        for gradient in node.outputs.clone() {
            for (source, weight) in waiting.remove(&gradient).into_iter().flatten() {
                let finished = graph.add_value_like(if graph.is_sparse(gradient, weight) {
                    gradient
                } else {
                    weight
                });
                let value = &mut graph[finished];
                value.name = format!("{}.grad", source.name).into();
                (value.kind, value.touched) = (MemoryKind::Gradients, None);
                value.dtype = rules.dtype.unwrap_or(value.dtype);
                let is_own =
                    !shared.contains(&roots[gradient]) && graph[roots[gradient]].bytes() == graph[gradient].bytes();
                let follow = |suffix: &str, op_name: &str, op: Op, inputs: &[ValueId], outputs: &[ValueId]| Node {
                    phase: Phase::Backward,
                    region: node.region,
                    ..source.derive(suffix, op_name, op, inputs, outputs)
                };
                let destination = (rules.destination)(&source);
                if is_own {
                    (graph[roots[gradient]].kind, graph[roots[gradient]].name) =
                        (MemoryKind::Gradients, graph[finished].name.clone());
                }
                if destination == Destination::Kept {
                    let is_ready = is_own && graph[finished].dtype == graph[gradient].dtype;
                    after.extend((!is_ready).then(|| {
                        follow(
                            "/keep",
                            "AccumulateGradient",
                            Op::Map(Func::Cast),
                            &[gradient],
                            &[finished],
                        )
                    }));
                    graph.outputs.push(if is_ready { gradient } else { finished });
                    delivered.push((weight, if is_ready { gradient } else { finished }));
                    continue;
                }
                graph.nodes.push(follow(
                    "/buffer",
                    "GradientBuffer",
                    Op::Source(Role::State),
                    &[],
                    &[finished],
                ));
                delivered.push((weight, finished));
                if destination == Destination::AccumulatedByProducts
                    && matches!(node.op, Op::Contract(_))
                    && !is_read[gradient]
                {
                    // The product reads the buffer and writes it back.
                    graph[finished].touched = Some(2 * graph[finished].elements());
                    node.outputs.retain(|output| *output != gradient);
                    node.inputs.push(finished);
                } else {
                    after.push(Node {
                        in_place: true,
                        ..follow(
                            "/accumulate",
                            "AccumulateGradient",
                            Op::Map(Func::Add),
                            &[finished, gradient],
                            &[],
                        )
                    });
                }
            }
        }
        graph.nodes.push(node);
        after.into_iter().for_each(|node| _ = graph.nodes.push(node));
    });
    delivered
}
