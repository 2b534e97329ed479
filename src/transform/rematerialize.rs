//! Recomputation of single tensors: a result that is not saved is made again when the backward pass first reads it.

use rustc_hash::{FxHashMap, FxHashSet};

use super::recompute::again;
use crate::graph::{CollectiveKind, FeedForward, Func, Graph, Node, Op, Part, Phase, ValueId};
use crate::names::choice;

choice! {
    /// A part of a layer that can be recomputed by itself.
    pub enum Module as "module to recompute" {
        Attention = "attention",
        Projection = "projection",
        Mlp = "mlp",
        Experts = "experts",
        Activation = "activation",
        Norm = "norm",
    }
}

/// The first result of each forward node whose results are not saved.
#[derive(Debug, Default)]
pub struct Unsaved(FxHashSet<ValueId>);

/// The module that a node is rerun with as a whole, from that module's inputs.
fn checkpointed_in(node: &Node) -> Option<Module> {
    match node.part {
        // Unfused attention is a region already.
        _ if node.region > 0 || matches!(node.op, Op::Attention(_)) => Some(Module::Attention),
        Part::Router => Some(Module::Experts),
        Part::Gate(block) | Part::Up(block) | Part::Down(block) | Part::Activation(block) => Some(match block {
            FeedForward::Dense => Module::Mlp,
            FeedForward::Shared | FeedForward::Routed => Module::Experts,
        }),
        _ => None,
    }
}

impl Unsaved {
    /// As Megatron's `recompute_modules`: attention, MLPs and experts become regions, and the others drop their results.
    pub fn of_modules(graph: &mut Graph, is_listed: impl Fn(Module) -> bool) -> Self {
        let mut unsaved = Self::default();
        let mut is_dropped = graph.marking([]);
        let (mut region, mut current) = (0, None);
        for node in graph.nodes.iter_mut().filter(|node| node.role().is_none()) {
            let module = checkpointed_in(node).filter(|&module| is_listed(module));
            region += u32::from(module != current);
            current = module;
            node.region = if module.is_some() { region } else { 0 };
            let follows_dropped = node.inputs.first().is_some_and(|&input| is_dropped[input]);
            let drops = match (node.part, &node.op) {
                _ if module.is_some() => false,
                (Part::Norm, _) if is_listed(Module::Norm) => true,
                (Part::Activation(_), _) if is_listed(Module::Activation) => true,
                (Part::Query | Part::Key | Part::Value, _) if is_listed(Module::Projection) => true,
                // Rotary embeddings.
                (Part::Attention, Op::Map(_) | Op::Copy(_)) => follows_dropped && is_listed(Module::Projection),
                // Saving a narrow copy, or a view, would save the tensor after all.
                (_, Op::Map(Func::Cast)) => follows_dropped,
                _ => follows_dropped && node.is_free(),
            };
            node.outputs.iter().for_each(|&output| is_dropped[output] = drops);
            unsaved.0.extend(node.outputs.first().filter(|_| drops));
        }
        unsaved
    }

    /// PyTorch's selective policy, as torchtitan sets it: each region saves the results of attention, of reductions
    /// across ranks, and of every other product. The regions are dissolved.
    pub fn of_ops(graph: &mut Graph) -> Self {
        let producers = graph.producers();
        let mut is_checkpoint = graph.marking(graph.outputs.iter().copied());
        for node in graph.nodes.iter() {
            for &input in &node.inputs {
                is_checkpoint[input] |= producers[input].is_some_and(|id| graph[id].region != node.region);
            }
        }
        let mut unsaved = Self::default();
        let mut products = FxHashMap::<u32, u64>::default();
        for node in graph.nodes.iter_mut() {
            let region = std::mem::take(&mut node.region);
            let is_saved = match node.op {
                Op::Source(_) | Op::Attention(_) => true,
                Op::Collective(own) => !matches!(own.forward, None | Some(CollectiveKind::AllGather)),
                Op::Contract(_) => *products.entry(region).and_modify(|count| *count += 1).or_default() % 2 == 0,
                _ => false,
            };
            let drops = region > 0 && !is_saved && !node.outputs.iter().any(|&output| is_checkpoint[output]);
            unsaved.0.extend(node.outputs.first().filter(|_| drops));
        }
        unsaved
    }

    /// For a graph with its backward pass.
    pub fn rematerialize(&self, graph: &mut Graph) {
        if self.0.is_empty() {
            return;
        }
        let mut makers = FxHashMap::<ValueId, Node>::default();
        let mut copies = FxHashMap::<ValueId, ValueId>::default();
        graph.rewrite(|graph, _, mut node| {
            if node.phase == Phase::Forward {
                if node.outputs.first().is_some_and(|first| self.0.contains(first)) {
                    makers.extend(node.outputs.iter().map(|&output| (output, node.clone())));
                }
                graph.nodes.push(node);
                return;
            }
            let mut pending: Vec<ValueId> = node.inputs.to_vec();
            while let Some(&value) = pending.last() {
                let is_missing = |value: &ValueId| makers.contains_key(value) && !copies.contains_key(value);
                if !is_missing(&value) {
                    pending.pop();
                } else if let Some(&input) = makers[&value].inputs.iter().find(|input| is_missing(input)) {
                    pending.push(input);
                } else {
                    again(graph, &makers[&value], &mut copies);
                }
            }
            for input in &mut node.inputs {
                *input = copies.get(input).copied().unwrap_or(*input);
            }
            graph.nodes.push(node);
        });
    }
}
