//! The passes, in their one order.

use super::setup::Setup;
use super::{AttentionKernel, Settings};
use crate::cluster::DeviceKind;
use crate::error::{Located, Result, ensure};
use crate::graph::{DType, Graph, Guesses, Node, Op, ValueId};
use crate::import::{Binding, Bound, Format, Model};
use crate::names;
use crate::runtime::Fusion;
use crate::transform::{self, Placement, Precision, Sharding};

/// The model with its sizes, cut down to what is asked for.
pub fn bind(model: &Model, settings: &Settings, binding: &Binding) -> Result<Bound> {
    let mut bound = model.bind(binding)?;
    transform::prune(
        &mut bound.graph,
        &settings.fetches,
        &settings.feeds,
        &settings.taps,
        &bound.facts.back_edges,
    )
    .at(|| &model.name)?;
    if !settings.fetches.is_empty() || !settings.feeds.is_empty() {
        bound.recount_weights();
    }
    bound.graph.guess_opaque_ops(&mut bound.guesses);
    Ok(bound)
}

/// Gives the graph the types that the settings ask for.
pub fn convert(bound: &mut Bound, settings: &Settings) -> Result<()> {
    let precision = Precision {
        compute: settings.precision,
        weights: settings.weight_precision,
        cache: settings.kv_precision,
        training: settings.train,
    };
    transform::apply_precision(&mut bound.graph, precision, &mut bound.guesses)
}

/// One rank's forward graph, before any runtime has its say in how it runs.
#[derive(Debug, Clone)]
pub struct Prepared {
    pub bound: Bound,
    pub taps: Vec<ValueId>,
    /// Of the whole model, as its file has them.
    pub parameters: u64,
    /// Of one pass of the whole model.
    pub matmul_flops: f64,
    /// The type that most of it is in.
    pub dtype: Option<DType>,
}

impl Setup {
    /// The passes that decide what is computed: prune, mark taps, recover idioms, precision, adapters, shard.
    pub fn prepare(&self, binding: &Binding) -> Result<Prepared> {
        let bound = bind(&self.model, &self.settings, binding)?;
        self.rewrite_model(bound).at(|| &self.model.name)
    }

    fn rewrite_model(&self, mut bound: Bound) -> Result<Prepared> {
        let (settings, runtime, parameters) = (&self.settings, &self.runtime, bound.weights().0);
        let taps = transform::mark_taps(&mut bound.graph, &settings.taps)?;
        self.recover_idioms(&mut bound);
        convert(&mut bound, settings)?;
        let graph = &mut bound.graph;
        if settings.channels_last || (runtime.channels_last && self.cluster.main().device.kind == DeviceKind::Gpu) {
            graph.at_every_level(&mut transform::use_channels_last);
        }
        if let Some(rank) = settings.lora {
            let mut adapted = 0;
            for node in graph.nodes.iter_mut() {
                if let Op::Repeat(repeat) = &mut node.op {
                    adapted += transform::add_adapters(&mut repeat.body, rank, false);
                }
            }
            adapted += transform::add_adapters(graph, rank, true);
            ensure!(
                adapted > 0,
                "the model has no inner linear layer for LoRA to adapt",
                help("drop --lora")
            );
            bound.guesses.add(
                "lora",
                "every linear layer gets an adapter, except for the output layer and any routed experts",
            );
        }
        let (matmul_flops, dtype) = (graph.matmul_flops(), graph.native_type());
        if let Some(labels) = bound.facts.labels {
            let sharding = Sharding {
                labels,
                mesh: self.mesh,
                sequence_parallel: settings.sequence_parallel,
            };
            graph.at_every_level(&mut |graph| sharding.apply(graph));
            if !settings.train && self.mesh.tensor > 1 {
                sharding.gather_outputs(graph);
            }
        }
        self.choose_attention_kernels(&mut bound);
        if !bound.facts.is_literal && !runtime.parity {
            bound
                .graph
                .at_every_level(&mut |graph| transform::apply_views(graph, runtime.views));
        }
        Ok(Prepared {
            bound,
            taps,
            parameters,
            matmul_flops,
            dtype,
        })
    }

    /// `--attention` looks for attention even where the runtime recovers nothing, or the nodes are literal.
    fn recover_idioms(&self, bound: &mut Bound) {
        let asked = self
            .scenario
            .settings
            .attention
            .filter(|_| self.model.architecture.is_none());
        let wants_all = self.runtime.recover_idioms && !bound.facts.is_literal;
        if wants_all || asked.is_some_and(|kernel| kernel == AttentionKernel::Flash || !bound.facts.is_literal) {
            let is_pinned = |node: &Node| self.is_pinned(node);
            bound
                .graph
                .at_every_level(&mut |graph| transform::recover_idioms(graph, !wants_all, &is_pinned));
        }
        let Some(kernel) = asked else { return };
        let mut has_attention = false;
        bound
            .graph
            .visit(&mut |_, node, _| has_attention |= matches!(node.op, Op::Attention(_)));
        if !has_attention {
            let lacking = if kernel == AttentionKernel::Flash {
                "attention that dryfit can fuse"
            } else {
                "fused attention"
            };
            bound.guesses.add(
                "attention",
                format!("the graph has no {lacking}, so --attention {kernel} changes nothing"),
            );
        }
    }

    fn choose_attention_kernels(&self, bound: &mut Bound) {
        let fused_softmax = self.runtime.fusion != Fusion::None;
        if self.settings.attention == Some(AttentionKernel::Unfused) {
            bound
                .graph
                .at_every_level(&mut |graph| transform::unfuse_attention(graph, fused_softmax, |_| true));
        } else if self.settings.train
            && self.scenario.settings.attention.is_none()
            && self.model.format == Format::PyTorch
        {
            // PyTorch's fused kernels give no gradient for a mask.
            let needs = bound.graph.needing_gradients();
            transform::unfuse_attention(&mut bound.graph, fused_softmax, |node| {
                node.inputs[3..].iter().any(|&mask| needs[mask])
            });
        }
    }

    /// A node that a flag names must stay a node of its own.
    pub fn is_pinned(&self, node: &Node) -> bool {
        self.known.get(node).is_some() || self.settings.priorities.iter().any(|(name, _)| node.name == *name)
    }

    /// The passes that decide how this runtime runs a forward graph: fuse, tap copies, place.
    pub fn rewrite_for_runtime(&self, graph: &mut Graph, taps: &[ValueId], guesses: &mut Guesses) -> Result<Placement> {
        if !self.runtime.parity {
            graph.at_every_level(&mut |graph| {
                transform::fuse(graph, self.runtime.fusion, &|node| self.is_pinned(node));
                transform::add_companions(graph);
            });
        }
        transform::copy_taps(graph, taps);
        let placement = transform::place(graph, &self.cluster, self.runtime.parity, guesses)?;
        if !self.runtime.parity {
            // Last, because tap copies and transfers are readers too.
            graph.at_every_level(&mut transform::order_overwrites);
        }
        debug_assert_eq!(graph.verify(), Ok(()));
        Ok(placement)
    }

    /// Refuses a flag that names a node which none of the run's graphs has.
    pub fn check_node_names<'a>(&self, graphs: impl Iterator<Item = &'a Graph>) -> Result<()> {
        let timed = self
            .known
            .names()
            .into_iter()
            .map(|name| (self.settings.costs.as_deref().unwrap_or_default(), name));
        let ranked = self
            .settings
            .priorities
            .iter()
            .map(|(name, _)| ("--priority", name.as_str()));
        let mut wanted = timed.chain(ranked).peekable();
        if wanted.peek().is_none() {
            return Ok(());
        }
        let mut known = std::collections::BTreeSet::new();
        graphs.for_each(|graph| graph.visit(&mut |_, node, _| _ = known.insert(node.name.as_str())));
        match wanted.find(|(_, name)| !known.contains(name)) {
            Some((place, name)) => Err(names::unknown("node", name, known)
                .or_help("--nodes lists them")
                .at(place)),
            None => Ok(()),
        }
    }
}
