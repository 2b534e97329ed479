//! Recovers the kernels that an exporter spelled as several ops: attention, activations, norms and biased products.

use crate::graph::{
    Absorbed, Arena, Attention, Func, Graph, Lists, MemoryKind, Movement, Node, NodeId, Norm, NormKind, Op, Reduction,
    Sequences, ValueId, Values,
};

/// No idiom is spelled with more nodes than this.
const LONGEST: usize = 16;

/// Nodes that are one kernel. The last one gives the result, and the place in program order.
struct Idiom {
    nodes: Vec<NodeId>,
    op: Op,
    op_name: &'static str,
    /// The inputs that must come first; any others follow.
    operands: Values,
}

struct Finder<'a> {
    graph: &'a Graph,
    producers: Arena<ValueId, Option<NodeId>>,
    readers: Lists<ValueId, NodeId>,
    is_output: Arena<ValueId, bool>,
    /// It does not depend on the model's inputs, or follows from shapes.
    is_constant: Arena<ValueId, bool>,
    is_taken: Arena<NodeId, bool>,
}

/// `only_attention` leaves the other idioms alone. Nodes that `is_pinned` picks keep their identity.
pub fn recover_idioms(graph: &mut Graph, only_attention: bool, is_pinned: &dyn Fn(&Node) -> bool) {
    // What follows from shapes needs no data, and must not count as a second reader.
    graph
        .nodes
        .iter_mut()
        .filter(|node| node.folded && node.op == Op::Control)
        .for_each(|node| node.inputs.clear());
    let mut is_constant = graph.marking([]);
    for node in graph.nodes.iter() {
        let holds = node.is_stored()
            || node.folded
            || (!node.inputs.is_empty() && node.inputs.iter().all(|&input| is_constant[input]));
        node.outputs.iter().for_each(|&output| is_constant[output] = holds);
    }
    let is_fixed = |node: &Node| {
        is_pinned(node) || node.token.is_some() || !node.after.is_empty() || node.in_place || node.outputs.len() != 1
    };
    let mut finder = Finder {
        graph,
        producers: graph.producers(),
        readers: graph.readers(),
        is_output: graph.marking(graph.outputs.iter().copied()),
        is_constant,
        is_taken: graph.nodes.iter().map(is_fixed).collect(),
    };
    let mut found = Vec::new();
    let searches: [fn(&Finder<'_>, NodeId) -> Option<Idiom>; 3] = [
        |f, id| f.attention(id),
        |f, id| f.function_of(id),
        |f, id| f.biased_product(id),
    ];
    for search in searches.into_iter().take(if only_attention { 1 } else { usize::MAX }) {
        for id in graph.nodes.ids() {
            if let Some(mut idiom) = search(&finder, id) {
                idiom.nodes.sort_unstable();
                idiom.nodes.iter().for_each(|&member| finder.is_taken[member] = true);
                found.push(idiom);
            }
        }
    }
    let fillers: Vec<NodeId> = graph
        .nodes
        .ids()
        .filter(|&id| !only_attention && finder.has_filler_bias(id))
        .collect();
    fillers.into_iter().for_each(|id| graph[id].inputs.truncate(2));
    replace(graph, found);
}

fn replace(graph: &mut Graph, idioms: Vec<Idiom>) {
    let mut is_dropped = Arena::<NodeId, bool>::filled(graph.nodes.len(), false);
    for Idiom {
        nodes,
        op,
        op_name,
        operands: mut inputs,
    } in idioms
    {
        let is_inside = |value: &ValueId| nodes.iter().any(|&member| graph[member].outputs.contains(value));
        for &input in nodes.iter().flat_map(|&member| &graph[member].inputs) {
            let is_setting =
                graph[input].elements() <= 1 || (graph[input].dtype.is_integer() && graph[input].literal.is_some());
            if !is_inside(&input) && !inputs.contains(&input) && !is_setting {
                inputs.push(input);
            }
        }
        let (first, last) = (nodes[0], nodes[nodes.len() - 1]);
        let named = if matches!(op, Op::Contract(_)) { first } else { last };
        let absorbed = Absorbed {
            names: nodes.iter().map(|&member| graph[member].name.clone()).collect(),
            flops: 0.0,
        };
        let op_name = if op_name.is_empty() {
            graph[named].op_name.clone()
        } else {
            op_name.into()
        };
        nodes.iter().for_each(|&member| is_dropped[member] = member != last);
        let mut details = graph[named].details.clone();
        details.absorbed = Some(Box::new(absorbed));
        graph[last] = Node {
            op,
            op_name,
            inputs,
            outputs: graph[last].outputs.clone(),
            details,
            ..graph[named].clone()
        };
    }
    graph.nodes.retain(|id, _| !is_dropped[id]);
}

impl Finder<'_> {
    fn users(&self, value: ValueId) -> impl Iterator<Item = NodeId> + '_ {
        self.readers[value].iter().copied()
    }

    fn only_user(&self, value: ValueId) -> Option<NodeId> {
        let first = self.users(value).next()?;
        (self.users(value).all(|user| user == first) && !self.is_output[value] && !self.is_taken[first])
            .then_some(first)
    }

    /// The producer of a value that nothing but one node reads.
    fn private_producer(&self, value: ValueId) -> Option<NodeId> {
        self.producers[value].filter(|&id| !self.is_taken[id] && self.only_user(value).is_some())
    }

    /// A product, any scaling and masking, a softmax, and a second product.
    fn attention(&self, softmax: NodeId) -> Option<Idiom> {
        let graph = self.graph;
        let (Op::Softmax { columns }, false) = (&graph[softmax].op, self.is_taken[softmax]) else {
            return None;
        };
        let elements = graph[graph[softmax].outputs[0]].elements();
        let (mut nodes, mut scores) = (vec![softmax], *graph[softmax].inputs.first()?);
        let (mut weights, mut guarded) = (graph[softmax].outputs[0], None);
        if let Some(guard) = self.empty_row_guard(softmax) {
            (weights, guarded) = (
                graph[guard[0]].outputs[0],
                self.producers[scores].filter(|&id| !self.is_taken[id]),
            );
            nodes.extend(guard);
        }
        let (first, sizes) = loop {
            let id = guarded
                .take()
                .or_else(|| self.private_producer(scores))
                .filter(|_| nodes.len() < LONGEST)?;
            nodes.push(id);
            match graph[id].op {
                Op::Contract(ref sizes) => break (id, **sizes),
                Op::View | Op::Map(Func::Add | Func::Sub | Func::Mul | Func::Div | Func::Select | Func::Cast) => {
                    scores = *graph[id].inputs.iter().find(|&&input| {
                        graph[input].elements() == elements && graph[input].dtype.is_float() && !self.is_constant[input]
                    })?;
                }
                _ => return None,
            }
        };
        let (second, mixing) = loop {
            // Exporters guard against rows that are masked entirely with `where(isnan(p), 0, p)`.
            let mut users: Vec<NodeId> = self.users(weights).collect();
            if let [test, select] = users[..]
                && graph[test].op == Op::Map(Func::Test)
                && self.only_user(*graph[test].outputs.first()?) == Some(select)
            {
                nodes.push(users.remove(0));
            }
            let ([id], false) = (&users[..], self.is_output[weights]) else {
                return None;
            };
            nodes.push(Some(*id).filter(|&id| !self.is_taken[id] && nodes.len() < 2 * LONGEST)?);
            match graph[*id].op {
                Op::Contract(ref sizes) if graph[*id].inputs[0] == weights => break (*id, **sizes),
                Op::View | Op::Map(Func::Cast | Func::Select) => weights = graph[*id].outputs[0],
                _ => return None,
            }
        };
        let (query, key, value) = (graph[first].inputs[0], graph[first].inputs[1], graph[second].inputs[1]);
        if sizes.n != *columns
            || (mixing.batch, mixing.m, mixing.k) != (sizes.batch, sizes.m, sizes.n)
            || self.is_constant[key]
            || self.is_constant[value]
        {
            return None;
        }
        let operands = Values::from_slice(&[self.unscaled(query, &mut nodes), self.unscaled(key, &mut nodes), value]);
        let heads = graph[scores]
            .dim(-3)
            .ok()
            .filter(|&heads| heads > 0 && graph[scores].rank() > 3 && sizes.batch.is_multiple_of(heads))
            .unwrap_or(1);
        let plain = Attention::new(
            Sequences {
                count: sizes.batch / heads,
                queries: sizes.m,
                context: sizes.n,
            },
            heads,
            heads,
            sizes.k,
        );
        Some(Idiom {
            nodes,
            op: Op::Attention(Box::new(Attention {
                value_size: mixing.n,
                ..plain
            })),
            op_name: "Attention",
            operands,
        })
    }

    /// Core ATen's `where(all(scores == -inf), zeros_like(p), p)` around a softmax. The `where` comes first.
    fn empty_row_guard(&self, softmax: NodeId) -> Option<Vec<NodeId>> {
        let graph = self.graph;
        let other_user = |value: ValueId, known: NodeId| {
            let others: Vec<NodeId> = self.users(value).filter(|&user| user != known).collect();
            <[NodeId; 1]>::try_from(others)
                .ok()
                .filter(|_| !self.is_output[value])
                .map(|[other]| other)
        };
        let test = other_user(graph[softmax].inputs[0], softmax);
        let mut guard = vec![test.filter(|&id| graph[id].op == Op::Map(Func::Equal) && !self.is_taken[id])?];
        while graph[guard[0]].op != Op::Map(Func::Select) {
            let next = self.only_user(graph[guard[0]].outputs[0]).filter(|_| guard.len() < 5)?;
            matches!(graph[next].op, Op::Map(Func::Not | Func::Select) | Op::Reduce(_))
                .then(|| guard.insert(0, next))?;
        }
        let (weights, select) = (graph[softmax].outputs[0], guard[0]);
        let zeros = other_user(weights, select).filter(|&id| graph[id].op == Op::Copy(Movement::Fill))?;
        guard.push(zeros);
        (graph[select].inputs.contains(&weights) && self.only_user(*graph[zeros].outputs.first()?) == Some(select))
            .then_some(guard)
    }

    /// Takes in the scaling and the transposes that the fused kernel does by itself.
    fn unscaled(&self, mut value: ValueId, nodes: &mut Vec<NodeId>) -> ValueId {
        let graph = self.graph;
        for _ in 0..4 {
            let Some(id) = self.private_producer(value).filter(|id| !nodes.contains(id)) else {
                break;
            };
            let is_scaling = matches!(graph[id].op, Op::Map(Func::Mul | Func::Div))
                && graph[id]
                    .inputs
                    .iter()
                    .skip(1)
                    .all(|&input| graph[input].elements() == 1);
            if !is_scaling && !matches!(graph[id].op, Op::View | Op::Copy(Movement::Transpose { .. })) {
                break;
            }
            nodes.push(id);
            value = graph[id].inputs[0];
        }
        value
    }

    /// An activation or a norm: a knot of small ops that reads one tensor twice, and gives one of the same shape.
    fn function_of(&self, producer: NodeId) -> Option<Idiom> {
        let graph = self.graph;
        let x = *graph[producer]
            .outputs
            .first()
            .filter(|&&x| !self.is_constant[x] && self.readers[x].len() >= 2)?;
        let (mut nodes, mut values) = (Vec::new(), vec![x]);
        while nodes.len() < LONGEST {
            let can_join = |&id: &NodeId| {
                let is_small =
                    matches!(graph[id].op, Op::Map(_) | Op::Reduce(Reduction::Mean) | Op::View) && !graph[id].folded;
                is_small
                    && !self.is_taken[id]
                    && !nodes.contains(&id)
                    && graph[id]
                        .inputs
                        .iter()
                        .all(|input| values.contains(input) || self.is_constant[*input])
            };
            let id = values
                .iter()
                .flat_map(|&value| self.users(value).take(LONGEST))
                .filter(can_join)
                .min()?;
            nodes.push(id);
            values.push(graph[id].outputs[0]);
            let inner = &values[1..values.len() - 1];
            let is_closed = inner
                .iter()
                .all(|&value| !self.is_output[value] && self.users(value).all(|user| nodes.contains(&user)));
            if let Some((op, op_name)) = self.recognise(x, &nodes).filter(|_| is_closed) {
                self.take_trailing_factors(&mut nodes, matches!(op, Op::Norm(_)));
                return Some(Idiom {
                    nodes,
                    op,
                    op_name,
                    operands: Values::from_slice(&[x]),
                });
            }
        }
        None
    }

    fn recognise(&self, x: ValueId, nodes: &[NodeId]) -> Option<(Op, &'static str)> {
        let graph = self.graph;
        let last = &graph[*nodes.last()?];
        let has = |func: Func| nodes.iter().any(|&id| graph[id].op == Op::Map(func));
        let joins = last.inputs.iter().filter(|&&input| !self.is_constant[input]).count() == 2;
        if !joins
            || !matches!(last.op, Op::Map(Func::Mul | Func::Div))
            || graph[last.outputs[0]].shape != graph[x].shape
        {
            return None;
        }
        match nodes.iter().find(|&&id| matches!(graph[id].op, Op::Reduce(_))) {
            Some(&mean) if has(Func::Sqrt) || has(Func::Rsqrt) => {
                let columns = graph[x].elements() / graph[graph[mean].outputs[0]].elements().max(1);
                let (kind, name) = if has(Func::Sub) || has(Func::Piecewise) {
                    (NormKind::Layer, "LayerNorm")
                } else {
                    (NormKind::Rms, "RMSNorm")
                };
                Some((Op::Norm(Norm { kind, columns }), name))
            }
            Some(_) => None,
            None if has(Func::Erf) || has(Func::Tanh) => Some((Op::Map(Func::Gelu), "Gelu")),
            None if has(Func::Sigmoid) => Some((Op::Map(Func::Silu), "Silu")),
            None => (has(Func::Piecewise) || has(Func::Clip)).then_some((Op::Map(Func::Piecewise), "HardSwish")),
        }
    }

    /// The constant factors that finish an activation, or the scale and offset that finish a norm.
    fn take_trailing_factors(&self, nodes: &mut Vec<NodeId>, is_norm: bool) {
        let graph = self.graph;
        for _ in 0..3 {
            let value = graph[nodes[nodes.len() - 1]].outputs[0];
            let Some(id) = self.only_user(value) else { return };
            let is_factor = |&input: &ValueId| {
                input == value || (self.is_constant[input] && (is_norm || graph[input].elements() == 1))
            };
            if !matches!(graph[id].op, Op::Map(Func::Mul | Func::Div | Func::Add | Func::Cast))
                || !graph[id].inputs.iter().all(is_factor)
            {
                return;
            }
            nodes.push(id);
        }
    }

    /// A batch norm cancels any bias before it, so models have none there; some exporters write zeros all the same.
    fn has_filler_bias(&self, id: NodeId) -> bool {
        let (graph, node) = (self.graph, &self.graph[id]);
        let (Op::Conv(_), &[_, _, _], &[result]) = (&node.op, &node.inputs[..], &node.outputs[..]) else {
            return false;
        };
        let is_batch_norm = |user: NodeId| {
            matches!(
                graph[user].op,
                Op::Norm(Norm {
                    kind: NormKind::Batch | NormKind::StoredBatch,
                    ..
                })
            )
        };
        self.only_user(result).is_some_and(is_batch_norm)
    }

    fn biased_product(&self, id: NodeId) -> Option<Idiom> {
        let (graph, node) = (self.graph, &self.graph[id]);
        let (Op::Contract(_), false, &[_, _]) = (&node.op, self.is_taken[id], &node.inputs[..]) else {
            return None;
        };
        let (result, sum) = (node.outputs[0], self.only_user(node.outputs[0])?);
        let is_bias = |&input: &ValueId| {
            input == result || (graph[input].kind == MemoryKind::Weights && graph[input].rank() == 1)
        };
        (graph[sum].op == Op::Map(Func::Add) && graph[sum].inputs.iter().all(is_bias)).then(|| Idiom {
            nodes: vec![id, sum],
            op: node.op.clone(),
            op_name: "",
            operands: node.inputs.clone(),
        })
    }
}
