//! Sizes that depend on data: memory at the bound, time at the expected size.
//!
//! No rule needs to know about them. The model is simply lowered again with other sizes, and the graphs are compared.

use super::Binding;
use crate::error::{Result, ensure};
use crate::graph::{Builder, DataSizes, Graph, Op};
use crate::names;

/// Completes a graph that was lowered at the bounds. `lower` gives the same model with other sizes.
pub fn settle(builder: &mut Builder, binding: &Binding, lower: impl Fn(DataSizes) -> Result<Graph>) -> Result<()> {
    let expected = match &binding.assumptions.data_sizes {
        DataSizes::Expected(sizes) => &sizes[..],
        _ => &[],
    };
    let sized = || builder.data_sized.iter().map(|(name, _)| name.as_str());
    ensure!(
        expected.is_empty() || sized().next().is_some(),
        "--expect is given, but no size in the model depends on data",
        help("drop the flag")
    );
    if let Some((name, _)) = expected.iter().find(|(name, _)| !name.is_empty() && !sized().any(|known| known == name)) {
        return Err(names::unknown("node with a size that depends on data named", name, sized()).at("--expect"));
    }
    for (name, bound) in &builder.data_sized {
        if binding.parity {
            builder.guesses.add(name, "its size depends on data, and is counted as 1, as Grappler does");
        } else if !expected.iter().any(|(known, _)| known.is_empty() || known == name) {
            builder.guesses.add(name, format!(
                "its size depends on data, and is timed at its bound of {bound}; give the usual size with --expect {name}=N"
            ));
        }
    }
    if builder.data_sized.is_empty() {
        return Ok(());
    }
    if binding.parity {
        builder.graph.at_every_level(&mut |graph| graph.values.iter_mut().for_each(|value| value.dynamic = false));
        return Ok(());
    }
    // The builder marks all that descends from such a size. What is the same at size 1 does not depend on it.
    if builder.data_sized.iter().all(|&(_, bound)| bound > 1)
        && let Ok(smallest) = lower(DataSizes::One)
    {
        merge(&mut builder.graph, &smallest, &|graph, other| {
            graph
                .values
                .iter_mut()
                .zip(other.values.iter())
                .for_each(|(value, other)| value.dynamic &= value.shape != other.shape);
        });
    }
    if !expected.is_empty()
        && !merge(&mut builder.graph, &lower(binding.assumptions.data_sizes.clone())?, &take_expected)
    {
        builder.guesses.add(
            "expect",
            "the expected sizes lead to another branch of the model, which is timed at its bounds instead",
        );
    }
    Ok(())
}

fn take_expected(graph: &mut Graph, expected: &Graph) {
    for (value, usual) in graph.values.iter_mut().zip(expected.values.iter()).filter(|(value, _)| value.dynamic) {
        value.touched = Some(usual.touched_elements());
    }
    for (node, usual) in graph.nodes.iter_mut().zip(expected.nodes.iter()) {
        match (&mut node.op, &usual.op) {
            (Op::Repeat(repeat), Op::Repeat(usual)) => repeat.count = usual.count,
            (op, usual) => *op = usual.clone(),
        }
    }
}

/// Applies `take` at each level where the two graphs have the same nodes. Returns whether they all do.
fn merge(graph: &mut Graph, other: &Graph, take: &impl Fn(&mut Graph, &Graph)) -> bool {
    let same_nodes = graph
        .nodes
        .iter()
        .map(|node| (&node.name, &node.outputs))
        .eq(other.nodes.iter().map(|node| (&node.name, &node.outputs)));
    if !same_nodes {
        return false;
    }
    take(graph, other);
    let mut all_match = true;
    for (node, other) in graph.nodes.iter_mut().zip(other.nodes.iter()) {
        if let (Op::Repeat(repeat), Some(other)) = (&mut node.op, other.repeat()) {
            all_match &= merge(&mut repeat.body, &other.body, take);
        }
    }
    all_match
}
