//! Cuts a graph into consecutive parts: at its repeated layers, or into stages of equal cost.

use std::ops::Range;

use rustc_hash::FxHashMap;

use crate::graph::{Arena, Graph, Id, MemoryKind, Node, NodeId, Op, Role, ValueId, Values};
use crate::runtime::Balance;

/// How far a cut may move from the even point to find a narrower place, as a share of one part's cost.
const CUT_SLACK: f64 = 0.1;

pub struct Splitter<'a> {
    graph: &'a Graph,
    producers: Arena<ValueId, Option<NodeId>>,
    /// For each value that one part can hand to the next: the nodes after its producer, up to its last reader.
    spans: Vec<(ValueId, Range<usize>)>,
    /// The weights of a tower that does not run. The first part holds them.
    resting: Vec<&'a Node>,
}

impl<'a> Splitter<'a> {
    pub fn new(graph: &'a Graph) -> Self {
        let mut last_readers = Arena::<ValueId, usize>::filled(graph.values.len(), 0);
        for (id, node) in graph.nodes.entries() {
            node.inputs.iter().for_each(|&input| last_readers[input] = id.index());
        }
        graph
            .outputs
            .iter()
            .for_each(|&output| last_readers[output] = graph.nodes.len());
        let is_resting = |node: &&Node| node.details.origin.is_some() && last_readers[node.outputs[0]] == 0;
        let mut splitter = Self {
            graph,
            resting: graph.nodes.iter().filter(is_resting).collect(),
            producers: graph.producers(),
            spans: Vec::new(),
        };
        for (id, node) in graph.nodes.entries().filter(|(_, node)| !is_anywhere(graph, node)) {
            splitter.spans.extend(
                node.outputs
                    .iter()
                    .map(|&output| (output, id.index() + 1..last_readers[output] + 1)),
            );
        }
        splitter
    }

    /// The values that cross a cut made before node `position`.
    fn crossing(&self, position: usize) -> impl Iterator<Item = ValueId> + '_ {
        self.spans
            .iter()
            .filter(move |(_, span)| span.contains(&position))
            .map(|&(value, _)| value)
    }

    /// Some nodes as a graph of their own. What crosses its edges becomes its arguments and outputs, and it gets its
    /// own copy of each source that it reads.
    pub fn extract(&self, nodes: Range<usize>) -> Graph {
        let (graph, mut part, mut ids) = (self.graph, Graph::default(), FxHashMap::<ValueId, ValueId>::default());
        for value in self.crossing(nodes.start) {
            let own = part.add_value(graph[value].clone());
            let origin = self.producers[value].map_or("", |producer| &graph[producer].name);
            let argument = Node {
                op: Op::Source(Role::Argument),
                outputs: Values::from_slice(&[own]),
                ..Node::named(format!("{origin}/received"), "Argument")
            };
            part.nodes.push(argument);
            part.inputs.push(own);
            ids.insert(value, own);
        }
        for node in self.resting.iter().filter(|_| nodes.start == 0 && nodes.end > 0) {
            self.copy(node, &mut part, &mut ids);
        }
        for node in nodes
            .clone()
            .map(|index| &graph[NodeId::new(index)])
            .filter(|node| !is_anywhere(graph, node))
        {
            self.copy(node, &mut part, &mut ids);
        }
        let outputs = if nodes.end == graph.nodes.len() {
            graph.outputs.clone()
        } else {
            self.crossing(nodes.end).collect()
        };
        part.outputs = outputs.iter().filter_map(|output| ids.get(output).copied()).collect();
        part
    }

    fn copy(&self, node: &Node, part: &mut Graph, ids: &mut FxHashMap<ValueId, ValueId>) {
        let mut pending = vec![node];
        while let Some(&node) = pending.last() {
            if let Some(producer) = node
                .inputs
                .iter()
                .find(|input| !ids.contains_key(input))
                .and_then(|&input| self.producers[input])
            {
                pending.push(&self.graph[producer]);
                continue;
            }
            pending.pop();
            for value in node.produced() {
                ids.insert(value, part.add_value(self.graph[value].clone()));
            }
            let own = |values: &[ValueId]| -> crate::graph::Values {
                values.iter().filter_map(|value| ids.get(value).copied()).collect()
            };
            let token = node.token.and_then(|token| ids.get(&token).copied());
            part.nodes.push(Node {
                inputs: own(&node.inputs),
                outputs: own(&node.outputs),
                after: own(&node.after)[..].into(),
                token,
                ..node.clone()
            });
        }
    }

    /// The edges of `parts` runs of nodes with about equal `costs`, each moved to where little data crosses.
    pub fn balanced_edges(&self, costs: &[f64], parts: usize) -> Vec<usize> {
        let mut crossing = vec![0i64; costs.len() + 2];
        for (value, span) in self.spans.iter().filter(|(_, span)| !span.is_empty()) {
            crossing[span.start] += self.graph[*value].bytes() as i64;
            crossing[span.end] -= self.graph[*value].bytes() as i64;
        }
        (1..crossing.len()).for_each(|position| crossing[position] += crossing[position - 1]);
        let mut reached = vec![0.0];
        costs
            .iter()
            .enumerate()
            .for_each(|(index, cost)| reached.push(reached[index] + cost));
        let share = reached[costs.len()] / parts as f64;
        let mut edges = vec![0];
        for part in 1..parts {
            let miss = |position: usize| (reached[position] - share * part as f64).abs();
            let key = |position: usize| {
                (
                    miss(position).max(CUT_SLACK * share),
                    crossing[position],
                    miss(position),
                )
            };
            let candidates = edges[part - 1] + 1..=costs.len() - (parts - part);
            edges.extend(candidates.min_by(|&a, &b| key(a).partial_cmp(&key(b)).unwrap_or(std::cmp::Ordering::Equal)));
        }
        edges.push(costs.len());
        edges
    }
}

/// A source, or a view of a weight, which any part can hold for itself.
fn is_anywhere(graph: &Graph, node: &Node) -> bool {
    let is_weight = |value: &ValueId| graph[*value].kind == MemoryKind::Weights;
    node.role().is_some()
        || (node.is_free() && node.outputs.first().is_some_and(is_weight) && node.inputs.iter().all(is_weight))
}

/// Splits the `Repeat`s of layers so that each stage has `shares[stage]` trips. Returns the edges of the stages.
pub fn split_layers(graph: &mut Graph, shares: &[u64]) -> Vec<usize> {
    let (mut edges, mut room) = (vec![0], shares[0]);
    graph.rewrite(|graph, _, mut node| {
        while let Op::Repeat(repeat) = &mut node.op {
            while room == 0 && edges.len() < shares.len() {
                room = shares[edges.len()];
                edges.push(graph.nodes.len());
            }
            if repeat.count <= room {
                room -= repeat.count;
                break;
            }
            repeat.count -= room;
            let front = Op::Repeat(Box::new(crate::graph::Repeat {
                count: std::mem::take(&mut room),
                ..(**repeat).clone()
            }));
            let between = graph.add_value_like(node.outputs[0]);
            graph
                .nodes
                .push(node.derive("", &node.op_name, front, &node.inputs, &[between]));
            node.inputs[0] = between;
        }
        let is_last_layers =
            node.repeat().is_some() && room == 0 && shares[edges.len()..].iter().all(|&share| share == 0);
        graph.nodes.push(node);
        if is_last_layers {
            edges.resize(shares.len(), graph.nodes.len());
        }
    });
    edges.push(graph.nodes.len());
    edges
}

/// Deals `costs.len()` layers to `stages`. `ends` are the costs of what comes before the first and after the last.
pub fn deal_layers(costs: &[f64], ends: (f64, f64), stages: usize, balance: Balance) -> Vec<u64> {
    match balance {
        Balance::Layers => deal_evenly(costs.len(), stages),
        Balance::Time => deal_for_least_maximum(costs, ends, stages),
        Balance::Weights => deal_in_turn(costs, ends.1, stages),
    }
}

/// The extra layers go to the middle, where there is most room.
fn deal_evenly(layers: usize, stages: usize) -> Vec<u64> {
    let (each, extra) = (layers / stages, layers % stages);
    let first = (stages - extra).div_ceil(2);
    (0..stages)
        .map(|stage| (each + usize::from((first..first + extra).contains(&stage))) as u64)
        .collect()
}

fn deal_in_turn(costs: &[f64], back: f64, stages: usize) -> Vec<u64> {
    let share = (costs.iter().sum::<f64>() + back) / stages as f64;
    let (mut shares, mut stage, mut reached) = (vec![0; stages], 0, 0.0);
    for cost in costs {
        shares[stage] += 1;
        reached += cost;
        stage += usize::from(reached > share * (stage + 1) as f64 && stage + 1 < stages);
    }
    shares
}

fn deal_for_least_maximum(costs: &[f64], (front, back): (f64, f64), stages: usize) -> Vec<u64> {
    let fill = |limit: f64| {
        let (mut shares, mut load) = (vec![0u64], front);
        for (index, &cost) in costs.iter().chain([&back]).enumerate() {
            // No stage stays empty while layers are left for it.
            let must_move = stages - shares.len().min(stages) > costs.len() - index;
            if (load + cost > limit || must_move) && load > 0.0 {
                shares.push(0);
                load = 0.0;
            }
            load += cost;
            shares
                .last_mut()
                .into_iter()
                .for_each(|share| *share += u64::from(index < costs.len()));
        }
        shares
    };
    let largest = costs.iter().copied().fold(front.max(back), f64::max);
    let (mut low, mut high) = (largest, (costs.iter().sum::<f64>() + front + back) * 1.001);
    for _ in 0..24 {
        let middle = (low + high) / 2.0;
        *if fill(middle).len() <= stages {
            &mut high
        } else {
            &mut low
        } = middle;
    }
    let mut shares = fill(high);
    shares.resize(stages, 0);
    shares
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn layers_need_not_divide_evenly() {
        assert_eq!(deal_layers(&[1.0; 14], (0.0, 3.0), 4, Balance::Layers), [3, 4, 4, 3]);
        // The head costs three layers, so the last stage gets one.
        assert_eq!(deal_layers(&[1.0; 13], (0.0, 3.0), 4, Balance::Time), [4, 4, 4, 1]);
        assert_eq!(deal_layers(&[1.0; 13], (0.0, 3.0), 4, Balance::Weights), [5, 4, 4, 0]);
        assert_eq!(deal_layers(&[1.0; 3], (0.0, 9.0), 4, Balance::Time), [1, 1, 1, 0]);
    }
}
