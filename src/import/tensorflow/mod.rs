//! TensorFlow: GraphDef, MetaGraphDef and SavedModel, binary or text, with our own shape inference.

mod attributes;
mod body;
mod calls;
mod frames;
mod lower;
mod ops;
mod program;
#[cfg(test)]
mod tests;

use std::borrow::Cow;

pub use ops::infer;
pub use program::{Container, Program};
use rustc_hash::{FxHashMap, FxHashSet};

use self::body::{Body, Edge};
use self::lower::{Context, Scope};
use super::{Binding, DeclaredInput, Dim, Facts, Importer};
use crate::error::{Located, Result};
use crate::graph::{Builder, DType, Graph, MemoryKind, Tensor, ValueId};

const EXPORT_HELP: &str = "export it with dynamic sizes, as in tf.TensorSpec([None, 224, 224, 3])";

impl Importer for Program {
    fn lower(&self, builder: &mut Builder, binding: &Binding) -> Result<Facts> {
        let (body, loops) = if binding.parity {
            (Cow::Borrowed(&self.main), Vec::new())
        } else {
            frames::functionalize(&self.main)?
        };
        let fetches = self.fetches(&body, binding, builder)?;
        let roots: Vec<usize> = fetches.iter().map(|&(node, _)| node).collect();

        // A feed that is given a shape needs nothing upstream, which may not be inferable.
        let mut sizes = binding.sizes.clone();
        for (name, _) in &mut sizes.shapes {
            *name = self
                .input_aliases
                .get(name)
                .map_or(name.trim_end_matches(":0"), String::as_str)
                .to_owned();
        }
        let is_fed = |name: &str| {
            binding.feeds.iter().any(|feed| feed.trim_end_matches(":0") == name)
                && sizes.shapes.iter().any(|(given, _)| given == name)
        };
        let mut visits = vec![body::Visit::New; body.nodes.len()];
        let order = body.order(&roots, |node| is_fed(&node.name), &mut visits)?;
        if binding.fetches.is_empty() && self.outputs.is_empty() && order.len() < body.nodes.len() {
            // Nodes on a cycle are no sinks, and must not be passed over in silence.
            body.order(&(0..body.nodes.len()).collect::<Vec<_>>(), |_| false, &mut visits)?;
        }
        let is_input = |&index: &usize| body.nodes[index].is_input() || is_fed(&body.nodes[index].name);
        let placeholders: Vec<usize> = order.iter().copied().filter(is_input).collect();
        let declared: Vec<DeclaredInput> = placeholders.iter().map(|&index| declare(&body.nodes[index])).collect();
        let inputs = sizes.bind(&declared, EXPORT_HELP)?;

        let fed: FxHashMap<usize, Tensor> = (placeholders.iter().zip(&inputs.shapes))
            .map(|(&index, shape)| {
                (
                    index,
                    Tensor::new(body.nodes[index].dtype().unwrap_or(DType::Fp32), shape),
                )
            })
            .collect();
        let context = Context {
            program: self,
            loops: &loops,
            parity: binding.parity,
        };
        let mut scope = Scope::top(context, &body, fed);
        builder.graph.nodes.reserve(order.len());
        builder.graph.values.reserve(order.len());
        scope
            .lower_in_order(builder, &order)
            .map_err(|error| inputs.explain(error, EXPORT_HELP))?;
        for (node, port) in fetches {
            let values = scope.fetch(builder, node, port)?;
            builder.graph.outputs.extend(values);
        }

        // A graph has few kinds of op, and searching each node's for parts of names is slow.
        let ops: FxHashSet<&str> = builder.graph.nodes.iter().map(|node| node.op_name.as_str()).collect();
        let has_updates = ops.iter().any(|op| is_update(op));
        let holds_training_step = has_updates || ops.iter().any(|op| op.ends_with("Grad") || op.contains("Backprop"));
        let back_edges = if ops.iter().any(|op| closes_loop(op)) {
            back_edges(&builder.graph)
        } else {
            Vec::new()
        };
        if has_updates {
            mark_optimizer_state(&mut builder.graph);
        }
        if binding.parity {
            for value in builder.graph.values.iter_mut() {
                if let Some(dtype) = value.handle {
                    value.tensor = Tensor::new(dtype, []);
                }
            }
        }
        Ok(Facts {
            inputs,
            holds_training_step,
            back_edges,
            ..Facts::default()
        })
    }
}

impl Program {
    /// The user's fetches, else the model's own outputs, else every sink; each as a node and perhaps one port.
    fn fetches(&self, body: &Body, binding: &Binding, builder: &mut Builder) -> Result<Vec<(usize, Option<usize>)>> {
        let names = if binding.fetches.is_empty() {
            &self.outputs
        } else {
            &binding.fetches
        };
        if !names.is_empty() {
            if let Some(note) = self.choice_of_outputs.as_ref().filter(|_| binding.fetches.is_empty()) {
                builder.guesses.add("fetch", note);
            }
            return names
                .iter()
                .map(|name| body.find(name))
                .collect::<Result<_>>()
                .at(|| "--fetch");
        }
        let mut is_sink: Vec<bool> = body.nodes.iter().map(|node| !node.is_removed()).collect();
        body.nodes
            .iter()
            .flat_map(|node| &node.inputs)
            .for_each(|&Edge { node, .. }| is_sink[node as usize] = false);
        let sinks: Vec<usize> = (0..is_sink.len()).filter(|&index| is_sink[index]).collect();
        let is_set_up = |op: &str| ["Assign", "AssignVariableOp", "SaveV2", "RestoreV2"].contains(&op);
        if sinks.len() > 1 && body.nodes.iter().any(|node| is_set_up(&node.op)) {
            builder.guesses.add(
                "fetch",
                format!(
                    "the file names no outputs, so all {} sinks run, which may include initializers and savers; choose \
                 with --fetch",
                    sinks.len()
                ),
            );
        }
        Ok(sinks.into_iter().map(|index| (index, None)).collect())
    }
}

fn declare(node: &body::TfNode) -> DeclaredInput {
    let shape = node.attributes.shape("shape").flatten().filter(|_| node.is_input());
    let dim = |&size: &i64| u64::try_from(size).map_or(Dim::Open, Dim::Fixed);
    DeclaredInput {
        name: node.name.to_string(),
        dims: shape.map(|sizes| sizes.iter().map(dim).collect()),
    }
}

fn closes_loop(op: &str) -> bool {
    op.ends_with("NextIteration")
}

fn back_edges(graph: &Graph) -> Vec<ValueId> {
    graph
        .nodes
        .iter()
        .filter(|node| closes_loop(&node.op_name))
        .flat_map(|node| node.outputs.clone())
        .collect()
}

fn is_update(op: &str) -> bool {
    op.contains("Apply")
}

/// Files the slots of `Apply` ops under the optimizer.
fn mark_optimizer_state(graph: &mut Graph) {
    let updates: Vec<_> = graph
        .nodes
        .entries()
        .filter(|(_, node)| is_update(&node.op_name))
        .map(|(id, _)| id)
        .collect();
    let roots = graph.storage_roots();
    for id in updates {
        let inputs = graph[id].inputs.clone();
        for &slot in inputs.iter().skip(1) {
            if graph[slot].kind == MemoryKind::Weights
                && graph[slot].rank() > 0
                && graph[slot].shape == graph[inputs[0]].shape
            {
                graph[roots[slot]].kind = MemoryKind::Optimizer;
            }
        }
    }
}
