//! The passes, in their one order.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::cut::Piece;
use super::segment::Segment;
use super::training::{self, Trained};
use super::{Compiled, Key, Purpose, Site, adapters, npu, traffic};
use crate::cache::Shared;
use crate::cluster::DeviceKind;
use crate::error::{Located, Result};
use crate::graph::{Graph, Guesses, Node, Op, Part, ValueId};
use crate::import::{Bound, Format};
use crate::names;
use crate::runtime::{Fusion, LossKind};
use crate::scenario::{AttentionKernel, Target, Variant};
use crate::transform::{self, Placement, Precision};

pub fn run(key: &Key) -> Result<Compiled> {
    let Key {
        variant, purpose, cut, ..
    } = key;
    let target = target_for(key);
    let in_model = || &variant.model.name;

    // What is computed.
    let mut bound = bind(variant)?;
    let parameters = bound.weights().0;
    let taps = transform::mark_taps(&mut bound.graph, &variant.taps).at(in_model)?;
    recover_idioms(&mut bound, variant, &target);
    convert(&mut bound, variant).at(in_model)?;
    choose_layout(&mut bound.graph, variant, &target);
    let dtype = bound.graph.native_type();
    adapters::add(&mut bound, key, dtype).at(in_model)?;
    let whole_flops = bound.graph.matmul_flops();

    // One rank's share of it.
    traffic::shard(&mut bound, variant, &target);
    super::ggml::size_buffers(&mut bound.graph, variant, &target);
    choose_attention_kernels(&mut bound.graph, variant);
    apply_views(&mut bound, &target);
    let backward = if let Purpose::Train(backward) = purpose {
        Some(backward)
    } else {
        None
    };
    if let Some(backward) = backward {
        training::prepare(&mut bound, key, backward)?;
    }
    let Bound {
        graph,
        facts,
        mut guesses,
    } = bound;
    let main = Placement::on(&target.cluster.main().device);
    let mut pieces = cut.apply(graph, &target.pricer(&main))?;
    let on_host = super::host_layers::offload(&mut pieces, key, target.pricer(&main), &mut guesses);

    // Its backward pass.
    let is_mixed = backward.is_some_and(|backward| backward.is_mixed(dtype));
    let mut matmul_flops = whole_flops;
    let mut trained = Vec::new();
    if let Some(backward) = backward {
        let forward_flops = flops_of(&pieces);
        training::single_out_recomputed(&mut pieces, backward)?;
        trained = training::differentiate(&mut pieces, key, backward, is_mixed).at(in_model)?;
        // A rank's share has padding, so the whole model's count grows by what the backward pass adds to a share.
        matmul_flops *= flops_of(&pieces) / forward_flops.max(f64::MIN_POSITIVE);
    }

    // How the runtime runs it.
    let mut graphs: Vec<&mut Graph> = pieces.iter_mut().map(|piece| &mut piece.graph).collect();
    let mut placement = lower(&mut graphs, &taps, variant, &target, &mut guesses)?;
    if let Some((backward, labels)) = backward.zip(facts.labels) {
        graphs
            .into_iter()
            .for_each(|graph| traffic::arrange(graph, labels, variant, &target, backward));
    }
    check_node_names(&pieces, &target)?;
    if backward.is_some() {
        placement.adapt_to_training(target.runtime.narrow_product_speed);
    }
    let site = Shared::new(Site { target, placement });
    let segments = schedule(pieces, trained, key, &site, facts.inputs.is_open)?;
    if backward.is_some() {
        training::guess_frozen_weights(&segments, variant, parameters, &mut guesses);
    }
    Ok(Compiled {
        segments,
        site,
        on_host,
        facts,
        guesses,
        parameters,
        matmul_flops,
        forward_flops: whole_flops,
        dtype,
        is_mixed,
    })
}

fn target_for(key: &Key) -> Target {
    let mut target = key.target.clone();
    match key.purpose {
        Purpose::Decode => target.runtime = Shared::new(target.runtime.for_decoding()),
        Purpose::Captured => target.runtime = Shared::new(target.runtime.replaying()),
        Purpose::Forward | Purpose::Train(_) => {}
    }
    target
}

fn flops_of(pieces: &[Piece]) -> f64 {
    pieces
        .iter()
        .map(|piece| piece.graph.matmul_flops() * piece.trips as f64)
        .sum()
}

/// The model with its sizes, cut down to what is asked for.
pub fn bind(variant: &Variant) -> Result<Bound> {
    let Variant {
        model,
        binding,
        fetches,
        taps,
        ..
    } = variant;
    let mut bound = model.bind(binding)?;
    transform::prune(&mut bound.graph, fetches, &binding.feeds, taps, &bound.facts.back_edges).at(|| &model.name)?;
    if !fetches.is_empty() || !binding.feeds.is_empty() {
        bound.recount_weights();
    }
    bound.graph.guess_opaque_ops(&mut bound.guesses);
    Ok(bound)
}

/// Gives the graph the types that are asked for.
pub fn convert(bound: &mut Bound, variant: &Variant) -> Result<()> {
    let precision = Precision {
        compute: variant.types.compute,
        weights: variant.types.weights,
        cache: variant.types.cache,
        training: variant.binding.build.training,
    };
    transform::apply_precision(
        &mut bound.graph,
        precision,
        variant.model.quantization(),
        &mut bound.guesses,
    )
}

/// A node that a flag names must stay a node of its own.
fn is_pinned(node: &Node, target: &Target) -> bool {
    target.known.get(node).is_some() || target.priorities.iter().any(|(name, _)| node.name == *name)
}

/// `--attention` looks for attention even where the runtime recovers nothing, or the nodes are literal.
fn recover_idioms(bound: &mut Bound, variant: &Variant, target: &Target) {
    let asked = variant.attention.filter(|_| variant.model.architecture.is_none());
    let wants_all = target.runtime.recover_idioms && !bound.facts.is_literal;
    if wants_all || asked.is_some_and(|kernel| kernel == AttentionKernel::Flash || !bound.facts.is_literal) {
        let is_pinned = |node: &Node| is_pinned(node, target);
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
        let lacking = match kernel {
            AttentionKernel::Flash => "attention that dryfit can fuse",
            AttentionKernel::Unfused => "fused attention",
        };
        bound.guesses.add(
            "attention",
            format!("the graph has no {lacking}, so --attention {kernel} changes nothing"),
        );
    }
}

fn choose_layout(graph: &mut Graph, variant: &Variant, target: &Target) {
    let is_gpu = target.cluster.main().device.kind == DeviceKind::Gpu;
    if variant.channels_last || (target.runtime.channels_last && is_gpu) {
        graph.at_every_level(&mut transform::use_channels_last);
    }
}

fn choose_attention_kernels(graph: &mut Graph, variant: &Variant) {
    let fused_softmax = variant.fusion != Fusion::None;
    match variant.attention {
        Some(AttentionKernel::Unfused) => {
            graph.at_every_level(&mut |graph| transform::unfuse_attention(graph, fused_softmax, |_| true));
        }
        None if variant.binding.build.training && variant.model.format == Format::PyTorch => {
            // PyTorch's fused kernels give no gradient for a mask.
            let needs = graph.needing_gradients();
            transform::unfuse_attention(graph, fused_softmax, |node| {
                node.inputs[3..].iter().any(|&mask| needs[mask])
            });
        }
        _ => {}
    }
}

fn apply_views(bound: &mut Bound, target: &Target) {
    if !bound.facts.is_literal && !target.runtime.parity {
        bound
            .graph
            .at_every_level(&mut |graph| transform::apply_views(graph, target.runtime.views));
    }
}

/// Fuses, compiles for an NPU, copies taps, and places.
fn lower(
    graphs: &mut [&mut Graph],
    taps: &[ValueId],
    variant: &Variant,
    target: &Target,
    guesses: &mut Guesses,
) -> Result<Placement> {
    if target.runtime.parity {
        graphs.iter_mut().for_each(|graph| transform::copy_taps(graph, taps));
        return transform::place_as_grappler(graphs, &target.cluster, guesses);
    }
    for graph in graphs.iter_mut() {
        graph.at_every_level(&mut |graph| {
            let is_plain_loss = |node: &Node| node.part == Part::Loss && variant.loss == LossKind::Plain;
            transform::fuse(graph, variant.fusion, &|node| {
                is_pinned(node, target) || is_plain_loss(node)
            });
            transform::add_companions(graph);
        });
        npu::compile(graph, target, guesses);
        transform::copy_taps(graph, taps);
    }
    let placement = transform::place(graphs, &target.cluster, guesses)?;
    for graph in graphs {
        graph.at_every_level(&mut |graph| add_side_kernels(graph, &placement, target));
        // Last, because tap copies and transfers are readers too.
        graph.at_every_level(&mut transform::order_overwrites);
        debug_assert_eq!(graph.verify(), Ok(()));
    }
    Ok(placement)
}

/// A time from `--costs` covers all that is done for its node.
fn add_side_kernels(graph: &mut Graph, placement: &Placement, target: &Target) {
    let is_estimated = |node: &Node| target.known.get(node).is_none();
    if target.runtime.separate_widening {
        transform::widen_apart(graph, &is_estimated);
    }
    if target.runtime.separate_bias {
        let is_on_gpu = |node: &Node| placement.devices[usize::from(node.device)].kind == DeviceKind::Gpu;
        transform::add_biases_apart(graph, &|node| is_on_gpu(node) && is_estimated(node));
    }
}

/// Refuses a flag that names a node which no piece has.
fn check_node_names(pieces: &[Piece], target: &Target) -> Result<()> {
    let timed = target
        .known
        .names()
        .into_iter()
        .map(|name| (target.known.source(), name));
    let ranked = target.priorities.iter().map(|(name, _)| ("--priority", name.as_str()));
    let mut wanted = timed.chain(ranked).peekable();
    if wanted.peek().is_none() {
        return Ok(());
    }
    let mut known = BTreeSet::new();
    for piece in pieces {
        piece
            .graph
            .visit(&mut |_, node, _| _ = known.insert(node.name.as_str()));
    }
    match wanted.find(|(_, name)| !known.contains(name)) {
        Some((place, name)) => Err(names::unknown("node", name, known)
            .or_help("--nodes lists them")
            .at(place)),
        None => Ok(()),
    }
}

/// `trained` has an entry for each piece that has a backward pass. `is_open` says that the model leaves a size open.
fn schedule(
    pieces: Vec<Piece>,
    trained: Vec<Trained>,
    key: &Key,
    site: &Shared<Site>,
    is_open: bool,
) -> Result<Vec<Arc<Segment>>> {
    let mut trained = trained.into_iter();
    let segments = pieces.into_iter().map(|piece| match trained.next() {
        Some(trained) => Segment::with_backward(piece, &trained, key, site),
        None => Segment::forward(piece, site, is_open),
    });
    segments.map(|segment| segment.map(Arc::new)).collect()
}
