//! Sizes that depend on data: memory at the bound, time at the expected size.
//!
//! No rule needs to know about them. The model is simply lowered again with other sizes, and the graphs are compared.

use rustc_hash::FxHashMap;

use super::{Binding, Facts};
use crate::error::{Result, ensure};
use crate::graph::{Assumptions, Builder, DataSizes, Graph, Node, Op, Shape, Value, product};
use crate::names;

/// The most nodes that are lowered in order to try each size by itself.
const MOST_PROBED_NODES: usize = 200_000;
/// More sizes than this share one guess, so that they do not bury the others.
const MOST_LISTED_SIZES: usize = 6;
/// Keeps a widened tensor far below the sizes that the builder refuses.
const MOST_WIDENED_ELEMENTS: u64 = 1 << 48;

/// The same model with other sizes than the bounds.
struct Probes {
    one: Option<Builder>,
    expected: Option<Builder>,
    /// With every size at 0, and with each at 0 by itself.
    empty: Vec<Builder>,
    has_each_alone: bool,
}

/// Lowers a model at the bounds of such sizes, and completes it. `lower` gives it under any assumptions.
pub fn lower(binding: &Binding, lower: impl Fn(Assumptions) -> Result<(Builder, Facts)>) -> Result<(Builder, Facts)> {
    let mut assumptions = Assumptions {
        open_sizes: expected_sizes(binding).to_vec(),
        ..binding.assumptions.clone()
    };
    loop {
        let lower_at = |data_sizes| {
            lower(Assumptions {
                data_sizes,
                ..assumptions.clone()
            })
        };
        let (mut builder, facts) = lower_at(if binding.parity {
            DataSizes::One
        } else {
            DataSizes::Bound
        })?;
        check_expected(&builder, binding)?;
        if binding.parity && !builder.data_sized.is_empty() {
            builder
                .graph
                .at_every_level(&mut |graph| graph.values.iter_mut().for_each(|value| value.dynamic = false));
        } else if !builder.data_sized.is_empty() {
            let probes = Probes::take(&builder, binding, |data_sizes| Ok(lower_at(data_sizes)?.0))?;
            let swayed = probes.swayed_branches(&builder);
            if !swayed.is_empty() {
                assumptions.open_branches.extend(swayed);
                continue;
            }
            probes.complete(&mut builder);
        }
        guess_sizes(&mut builder, binding);
        return Ok((builder, facts));
    }
}

fn expected_sizes(binding: &Binding) -> &[(String, u64)] {
    if let DataSizes::Expected(sizes) = &binding.assumptions.data_sizes {
        sizes
    } else {
        &[]
    }
}

fn check_expected(builder: &Builder, binding: &Binding) -> Result<()> {
    let expected = expected_sizes(binding);
    let sized = || builder.data_sized.iter().map(|(name, _)| name.as_str());
    ensure!(
        expected.is_empty() || sized().next().is_some(),
        "--expect is given, but no size in the model depends on data",
        help("drop the flag")
    );
    if let Some((name, _)) = expected
        .iter()
        .find(|(name, _)| !name.is_empty() && !sized().any(|known| known == name))
    {
        return Err(names::unknown("node with a size that depends on data named", name, sized()).at("--expect"));
    }
    Ok(())
}

fn guess_sizes(builder: &mut Builder, binding: &Binding) {
    let Builder {
        data_sized,
        open_sizes,
        guesses,
        ..
    } = builder;
    if binding.parity {
        for (name, _) in data_sized.iter() {
            guesses.add(name, "its size depends on data, and is counted as 1, as Grappler does");
        }
        return;
    }
    let is_expected = |name: &str| {
        expected_sizes(binding)
            .iter()
            .any(|(known, _)| known.is_empty() || known == name)
    };
    for open in open_sizes.iter() {
        let (name, size) = (&open.node, open.size);
        let taken = format!("depends on data and has no bound, and is taken as {size}");
        if is_expected(name) {
            guesses.add(
                name,
                format!("its size {taken}, for memory too; a larger one needs more"),
            );
        } else {
            guesses.add(name, format!("its size {taken}; set it with --expect {name}=N"));
        }
    }
    let unexpected = names::distinct(
        open_sizes
            .iter()
            .map(|open| open.node.as_str())
            .filter(|name| !is_expected(name)),
    );
    if let Some(first) = open_sizes.iter().find(|open| !is_expected(&open.node)) {
        let (name, size) = (&first.node, first.size);
        let others = if unexpected.len() > 1 {
            format!(", like {} more among the guesses", unexpected.len() - 1)
        } else {
            String::new()
        };
        guesses.warn(format!(
            "the size of `{name}` depends on data{others}; the time and memory of all that follows rest on a guess of \
             {size}, and may be many times off. Give the real size with --expect {name}=N"
        ));
    }
    let bounded: Vec<_> = data_sized
        .iter()
        .filter(|(name, _)| !is_expected(name) && !guesses.has(name))
        .collect();
    match bounded.iter().max_by_key(|(_, bound)| bound) {
        Some((name, bound)) if bounded.len() > MOST_LISTED_SIZES => guesses.add(name, format!(
            "its size depends on data, and is timed at its bound of {bound}, as are {} others with no larger bounds; \
             give the usual size with --expect {name}=N, or with --expect N for all",
            bounded.len() - 1
        )),
        _ => for (name, bound) in bounded {
            let assumed = format!("its size depends on data, and is timed at its bound of {bound}");
            guesses.add(name, format!("{assumed}; give the usual size with --expect {name}=N"));
        },
    }
}

impl Probes {
    /// A model need not be valid at sizes that nobody asked for.
    fn take(at_bounds: &Builder, binding: &Binding, lower: impl Fn(DataSizes) -> Result<Builder>) -> Result<Self> {
        let mut alone = names::distinct(at_bounds.data_sized.iter().map(|(name, _)| name.as_str()));
        let has_each_alone = alone.len() == 1 || alone.len() * at_bounds.lowered_nodes() <= MOST_PROBED_NODES;
        if alone.len() == 1 || !has_each_alone {
            alone.clear();
        }
        let emptied = |name: &str| lower(DataSizes::Expected(vec![(name.to_owned(), 0)])).ok();
        let expected = (!expected_sizes(binding).is_empty()).then(|| lower(binding.assumptions.data_sizes.clone()));
        Ok(Self {
            expected: expected.transpose()?,
            one: lower(DataSizes::One).ok(),
            empty: [""].into_iter().chain(alone).filter_map(emptied).collect(),
            has_each_alone,
        })
    }

    fn all(&self) -> impl Iterator<Item = &Builder> {
        self.one.iter().chain(&self.expected).chain(&self.empty)
    }

    /// The branches that go another way than at the bounds. The others only read fixed axes of a dynamic tensor.
    fn swayed_branches(&self, at_bounds: &Builder) -> Vec<String> {
        let usual: FxHashMap<&str, f64> = at_bounds
            .sized_branches
            .iter()
            .map(|(name, way)| (&name[..], *way))
            .collect();
        let branches = self.all().flat_map(|probe| &probe.sized_branches);
        let swayed = branches.filter(|(name, way)| usual.get(&name[..]).is_some_and(|usual| usual != way));
        names::distinct(swayed.map(|(name, _)| name))
            .into_iter()
            .cloned()
            .collect()
    }

    fn complete(&self, builder: &mut Builder) {
        // The builder marks all that descends from such a size. What is the same at size 1 does not depend on it.
        if let Some(smallest) = self
            .one
            .as_ref()
            .filter(|_| builder.data_sized.iter().all(|&(_, bound)| bound > 1))
        {
            merge(&mut builder.graph, &smallest.graph, &|graph, other| {
                let pairs = graph.values.iter_mut().zip(other.values.iter());
                pairs.for_each(|(value, other)| value.dynamic &= value.shape != other.shape);
            });
        }
        self.all().for_each(|probe| widen(&mut builder.graph, &probe.graph));
        if !self.has_each_alone {
            builder.guesses.add(
                "bounds",
                "too many sizes depend on data to try each alone, so the difference of two may pass its bound",
            );
        }
        if self
            .expected
            .as_ref()
            .is_some_and(|usual| !merge(&mut builder.graph, &usual.graph, &take_expected))
        {
            builder.guesses.add(
                "expect",
                "the expected sizes lead to another branch of the model, which is timed at its bounds instead",
            );
        }
    }
}

/// A size such as that of `x[n:]` is largest where the count is smallest. Raises `graph` to cover `other` too.
fn widen(graph: &mut Graph, other: &Graph) {
    let twins: FxHashMap<&str, &Node> = other.nodes.iter().map(|node| (node.name.as_str(), node)).collect();
    for id in graph.nodes.ids() {
        let Some(&twin) = twins
            .get(graph[id].name.as_str())
            .filter(|twin| twin.op_name == graph[id].op_name)
        else {
            continue;
        };
        for (output, &theirs) in graph[id].outputs.clone().into_iter().zip(&twin.outputs) {
            if let Some(shape) = covering(&graph[output], &other[theirs]) {
                let value = &mut graph[output].tensor;
                (value.shape, value.literal, value.dynamic) = (shape, None, true);
                graph[id].folded = false;
            }
        }
        let is_lighter = graph.work(&graph[id]).flops < other.work(twin).flops;
        match (&mut graph[id].op, &twin.op) {
            (Op::Repeat(repeat), Op::Repeat(theirs)) => {
                repeat.count = repeat.count.max(theirs.count);
                widen(&mut repeat.body, &theirs.body);
            }
            (op, theirs) if is_lighter && std::mem::discriminant(op) == std::mem::discriminant(theirs) => {
                *op = theirs.clone();
            }
            _ => {}
        }
    }
}

/// The larger size along each axis, unless `value` has those already. Empty and guessed shapes prove nothing.
fn covering(value: &Value, other: &Value) -> Option<Shape> {
    let is_comparable = other.dynamic && !other.guessed && other.elements() > 0 && other.rank() == value.rank();
    let shape: Shape = value
        .shape
        .iter()
        .zip(&other.shape)
        .map(|(&own, &theirs)| own.max(theirs))
        .collect();
    (is_comparable && shape != value.shape && product(&shape) <= MOST_WIDENED_ELEMENTS).then_some(shape)
}

fn take_expected(graph: &mut Graph, expected: &Graph) {
    for (value, usual) in graph
        .values
        .iter_mut()
        .zip(expected.values.iter())
        .filter(|(value, _)| value.dynamic)
    {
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
