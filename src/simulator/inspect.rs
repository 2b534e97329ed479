//! What is in a model, with no cluster and no runtime.

use std::collections::BTreeMap;

use rustc_hash::FxHashMap;

use super::Simulator;
use crate::compile::passes;
use crate::error::{Result, ensure};
use crate::graph::{Graph, Node, Role, ValueId};
use crate::report::{Inspection, NamedTensor, TensorReport, WorkShare};
use crate::runtime::{Fusion, Runtime};
use crate::scenario::{Extent, Scenario, Variant, defaults};

/// Modules are merged into their parents until there are no more than this many.
const MOST_MODULES: usize = 40;

impl Simulator {
    /// Describes a scenario's model at its sizes.
    pub fn inspect(&self, scenario: &Scenario) -> Result<Inspection> {
        self.describe(scenario, false)
    }

    /// Like [`Self::inspect`], and lists every tensor.
    pub fn inspect_tensors(&self, scenario: &Scenario) -> Result<Inspection> {
        self.describe(scenario, true)
    }

    pub(crate) fn describe(&self, scenario: &Scenario, list_tensors: bool) -> Result<Inspection> {
        let model = self.sources.model_of(scenario)?;
        let mut settings = scenario.settings.clone();
        settings.check()?;
        ensure!(
            ![settings.batch, settings.seq].contains(&Some(Extent::Max)),
            "`max` needs a device",
            help("use `dryfit run`")
        );
        let runtime = Runtime {
            fusion: Fusion::Pairs,
            ..Runtime::default()
        };
        defaults::fill_types(&mut settings, &model);
        let variant = Variant::of(model.clone(), &settings, &runtime);
        let mut bound = passes::bind(&variant)?;
        let (parameters, stored_bytes) = bound.weights();
        let is_converted = scenario
            .settings
            .precision
            .or(scenario.settings.weight_precision)
            .is_some()
            || (bound.facts.stored_bytes.is_none() && model.quantization().is_some());
        passes::convert(&mut bound, &variant)?;
        bound.facts.stored_bytes = None;
        let (graph, weight_bytes) = (
            &bound.graph,
            if is_converted { bound.weights().1 } else { stored_bytes },
        );
        let mut node_count = 0;
        graph.visit(&mut |_, _, _| node_count += 1);
        let mut ops = work_by(graph, |node| &node.op_name);
        ops.sort_by(|a, b| b.flops.total_cmp(&a.flops).then(b.bytes.total_cmp(&a.bytes)));
        Ok(Inspection {
            format: Default::default(),
            model: model.name.clone(),
            model_format: model.format.to_string(),
            node_count,
            parameters,
            active_parameters: parameters.saturating_sub(bound.facts.idle_parameters),
            weight_bytes,
            matmul_flops: graph.matmul_flops(),
            dims: bound.facts.inputs.dims.clone(),
            inputs: named(graph, &graph.inputs),
            outputs: named(graph, &graph.outputs),
            ops,
            modules: work_by_module(graph),
            tensors: list_tensors.then(|| tensors(graph)),
            warnings: bound.guesses.warnings().to_vec(),
            guesses: bound.guesses.into_vec(),
        })
    }
}

fn named(graph: &Graph, values: &[ValueId]) -> Vec<NamedTensor> {
    let producers = graph.producers();
    let describe = |&value: &ValueId| {
        let node = &graph[producers[value]?];
        let port = node.outputs.iter().position(|&output| output == value)?;
        Some(NamedTensor {
            name: graph.output_name(node, port).into_owned(),
            tensor: TensorReport::of(&graph[value]),
        })
    };
    values.iter().filter_map(describe).collect()
}

fn tensors(graph: &Graph) -> BTreeMap<String, TensorReport> {
    let mut tensors = BTreeMap::new();
    let mut levels = vec![graph];
    while let Some(graph) = levels.pop() {
        for node in graph.nodes.iter() {
            levels.extend(node.repeat().map(|repeat| &repeat.body));
            for (port, &output) in node.outputs.iter().enumerate() {
                tensors
                    .entry(graph.output_name(node, port).into_owned())
                    .or_insert_with(|| TensorReport::of(&graph[output]));
            }
        }
    }
    tensors
}

/// Sums the work of the nodes that do any, in order of first appearance.
fn work_by<'a>(graph: &'a Graph, key: impl Fn(&'a Node) -> &'a str) -> Vec<WorkShare> {
    let (mut shares, mut places) = (Vec::<WorkShare>::new(), FxHashMap::<&str, usize>::default());
    // Parameters are credited to the first node that reads them, through any views.
    let mut unread = FxHashMap::<(*const Graph, ValueId), u64>::default();
    graph.visit(&mut |graph, node, times| {
        let level = std::ptr::from_ref(graph);
        let mut parameters: u64 = node
            .inputs
            .iter()
            .filter_map(|&input| unread.remove(&(level, input)))
            .sum();
        if node.role() == Some(Role::Weight) {
            parameters = graph[node.outputs[0]].elements().saturating_mul(times.copies);
        }
        if node.is_free() {
            unread.extend(
                node.outputs
                    .first()
                    .filter(|_| parameters > 0)
                    .map(|&output| ((level, output), parameters)),
            );
            return;
        }
        let place = *places.entry(key(node)).or_insert_with(|| {
            shares.push(WorkShare {
                name: key(node).to_owned(),
                ..WorkShare::default()
            });
            shares.len() - 1
        });
        let (share, work) = (&mut shares[place], graph.work(node));
        share.runs = share.runs.saturating_add(times.runs);
        share.flops += work.flops * times.runs as f64;
        share.bytes += work.bytes as f64 * times.runs as f64;
        share.parameters = share.parameters.saturating_add(parameters);
    });
    shares
}

fn work_by_module(graph: &Graph) -> Vec<WorkShare> {
    fn front(module: &str, depth: usize) -> &str {
        let module = module.trim_start_matches('/');
        module
            .match_indices(['/', '.'])
            .nth(depth)
            .map_or(module, |(at, _)| &module[..at])
    }
    let mut best = work_by(graph, |node| front(node.module(), 0));
    for depth in 1..8 {
        let finer = work_by(graph, |node| front(node.module(), depth));
        if finer.len() > MOST_MODULES && best.len() > 3 {
            break;
        }
        best = finer;
    }
    best
}
