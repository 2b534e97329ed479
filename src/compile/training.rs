//! The passes of the list that only training has.

use std::sync::Arc;

use compact_str::CompactString;
use rustc_hash::FxHashSet;

use super::cut::{Cut, Piece};
use super::{Backward, Key, Segment};
use crate::error::{Result, ensure};
use crate::graph::{DType, Graph, Guesses, Node, NormKind, Op, Role, ValueId};
use crate::import::{Bound, Format};
use crate::runtime::{Fusion, Runtime};
use crate::scenario::{Recompute, Variant, layout};
use crate::transform::{self, Destination, GradientRules, Recipe, Unsaved, recompute};
use crate::units::show;

/// Running statistics and unused heads account for a few percent of a model's parameters.
const LEAST_TRAINED_SHARE: f64 = 0.95;

/// What differentiating one piece found.
pub struct Trained {
    /// Each trained weight, with its finished gradient.
    pub gradients: Vec<(ValueId, ValueId)>,
    /// The weights that an earlier piece has too.
    pub tied: Vec<ValueId>,
}

impl Backward {
    pub(super) fn is_mixed(&self, dtype: Option<DType>) -> bool {
        self.has_master_weights && dtype.is_some_and(|dtype| dtype.width() < 4.0)
    }

    /// `None` is each weight's own type.
    pub fn gradient_type(&self, is_mixed: bool, runtime: &Runtime) -> Option<DType> {
        self.gradient_type
            .or((is_mixed && runtime.fp32_gradients).then_some(DType::Fp32))
    }
}

/// Readies a forward graph to be cut and differentiated.
pub fn prepare(bound: &mut Bound, key: &Key, backward: &Backward) -> Result<()> {
    let model = &key.variant.model;
    ensure!(
        !bound.facts.holds_training_step,
        "{} already holds its own training step",
        model.name,
        help("drop --train to simulate it as it stands, or export the forward pass alone")
    );
    layout::check_context(bound.facts.inputs.seq, key.target.mesh.context)?;
    if key.cut == Cut::AtLayers {
        let has_prediction = model
            .architecture
            .as_ref()
            .is_some_and(|own| own.prediction_layers() > 0);
        if has_prediction && !key.variant.binding.build.predicts {
            let message = "the config's multi-token prediction layers are not trained; --multi-token true adds them";
            bound.guesses.add("multi-token", message);
        }
        return Ok(());
    }
    let Bound { graph, guesses, facts } = bound;
    transform::unroll(graph)?;
    facts.inputs.seq = facts.inputs.seq.or_else(|| sequence_length(graph, facts.inputs.batch?));
    if graph.outputs.first().is_some_and(|&first| graph[first].elements() > 1) {
        let message = "the file computes no loss, so it is taken to be cross-entropy in fp32 over the last axis of the first output";
        guesses.add("objective", message);
    }
    if use_batch_statistics(graph) || model.format != Format::PyTorch {
        guesses.add(
            "train",
            "the file may be an export for inference: dropout that it leaves out, and batch norms that it has \
            folded, are missing from time and memory; export a .pt2 in training mode to have them",
        );
    }
    if forget_devices(graph) {
        guesses.add(
            "devices",
            "the devices that the file names are passed over: each replica trains the whole model",
        );
    }
    if matches!(backward.recompute, Recompute::Full | Recompute::Ops) && !recompute::mark_blocks(graph) {
        guesses.add(
            "recompute",
            "the file names no numbered blocks, so checkpoints are set at even distances",
        );
    }
    Ok(())
}

/// The fixed length of a model that reads rows of token ids, and relates each token to the others.
fn sequence_length(graph: &Graph, batch: u64) -> Option<u64> {
    let relates = |node: &Node| matches!(node.op, Op::Attention(_) | Op::Softmax { .. } | Op::Recurrent(_));
    let roots = graph.storage_roots();
    let lookups = graph.nodes.iter().filter(|node| node.op == Op::Gather);
    let is_looked_up = graph.marking(lookups.filter_map(|node| Some(roots[*node.inputs.get(1)?])));
    let mut ids = graph
        .nodes
        .iter()
        .filter(|node| node.role() == Some(Role::Input))
        .flat_map(|node| &node.outputs);
    let length = ids.find_map(|&input| match graph[input].shape[..] {
        [rows, length] if rows == batch && is_looked_up[input] => Some(length),
        _ => None,
    });
    length.filter(|_| graph.nodes.iter().any(relates))
}

/// Returns whether any norm had stored statistics.
fn use_batch_statistics(graph: &mut Graph) -> bool {
    let mut has_stored = false;
    for node in graph.nodes.iter_mut() {
        if let Op::Norm(norm) = &mut node.op
            && norm.kind == NormKind::StoredBatch
        {
            norm.kind = NormKind::Batch;
            has_stored = true;
        }
    }
    has_stored
}

/// Returns whether the file placed any node.
fn forget_devices(graph: &mut Graph) -> bool {
    let placed = graph.nodes.iter_mut().filter(|node| node.details.placement.is_some());
    placed.filter_map(|node| node.details.placement.take()).count() > 0
}

/// Where only some layers are recomputed, gives each run of layers a second piece for its part of them.
pub fn single_out_recomputed(pieces: &mut Vec<Piece>, backward: &Backward) -> Result<()> {
    let Some(wanted) = backward.recomputed_layers else {
        return Ok(());
    };
    let layers: u64 = pieces
        .iter()
        .filter(|piece| piece.is_layer)
        .map(|piece| piece.trips)
        .sum();
    ensure!(
        wanted <= layers,
        "--recompute-layers is {wanted}, and the model has {layers} layers",
        help("give at most {layers}")
    );
    let mut passed = 0;
    for piece in std::mem::take(pieces) {
        if !piece.is_layer {
            pieces.push(piece);
            continue;
        }
        let trips = spread_evenly(passed..passed + piece.trips, wanted, layers);
        passed += piece.trips;
        let recomputed = Piece {
            trips,
            is_interspersed: true,
            ..piece.clone()
        };
        pieces.extend([
            Piece {
                trips: piece.trips - trips,
                ..piece
            },
            recomputed,
        ]);
    }
    Ok(())
}

/// How many of `chosen` items, which are spread evenly over `all`, lie in a range.
pub fn spread_evenly(range: std::ops::Range<u64>, chosen: u64, all: u64) -> u64 {
    (range.end * chosen).div_ceil(all) - (range.start * chosen).div_ceil(all)
}

/// Adds the loss to the last piece, and to each piece its gradients and its recomputation.
pub fn differentiate(pieces: &mut [Piece], key: &Key, backward: &Backward, is_mixed: bool) -> Result<Vec<Trained>> {
    let runtime = &key.target.runtime;
    let last = pieces.len() - 1;
    let mut earlier_weights = FxHashSet::<CompactString>::default();
    let mut all = Vec::new();
    for (
        index,
        Piece {
            graph,
            is_layer,
            is_interspersed,
            ..
        },
    ) in pieces.iter_mut().enumerate()
    {
        transform::unroll(graph)?;
        let is_chosen = backward.recomputed_layers.is_none() || *is_interspersed;
        let mode = if is_chosen { backward.recompute } else { Recompute::None };
        let unsaved = choose_recomputation(graph, mode, *is_layer);
        let chunking = if index == last {
            transform::add_loss(graph, key.variant.loss, runtime.logits)?
        } else {
            None
        };
        let is_tied = |source: &Node| !*is_interspersed && earlier_weights.contains(&source.name);
        let rules = GradientRules {
            destination: &|source| match backward.destination {
                Destination::Kept if is_tied(source) => Destination::Accumulated,
                destination => destination,
            },
            dtype: backward.gradient_type(is_mixed, runtime),
            keeps_projections: runtime.keeps_projections,
            follows_autograd: key.variant.fusion == Fusion::None,
            weighs_activations: runtime.weighs_activations,
        };
        let gradients = transform::add_gradients(graph, &rules);
        chunking.into_iter().for_each(|chunking| chunking.apply(graph));
        recompute::recompute(graph, runtime.stops_recompute_early);
        unsaved.rematerialize(graph);
        recipe(key).into_iter().for_each(|recipe| recipe.apply(graph));
        if backward.frees_gradients {
            let is_finished = graph.marking(gradients.iter().map(|&(_, gradient)| gradient));
            graph.outputs.retain(|&output| !is_finished[output]);
        }
        let weights = || graph.nodes.iter().filter(|node| node.role() == Some(Role::Weight));
        let tied = weights()
            .filter(|node| is_tied(node))
            .flat_map(|node| node.outputs.iter().copied())
            .collect();
        earlier_weights.extend(weights().map(|node| node.name.clone()));
        all.push(Trained { gradients, tied });
    }
    Ok(all)
}

/// Marks the regions that are rerun, and returns the single results that are. A graph file has its blocks by now.
fn choose_recomputation(graph: &mut Graph, mode: Recompute, is_layer: bool) -> Unsaved {
    if matches!(mode, Recompute::Full | Recompute::Ops) && is_layer && !recompute::mark_blocks(graph) {
        recompute::mark_whole(graph, true);
    }
    match mode {
        Recompute::None => recompute::mark_whole(graph, false),
        Recompute::Modules(modules) => return Unsaved::of_modules(graph, |module| modules.has(module)),
        Recompute::Ops => return Unsaved::of_ops(graph),
        Recompute::Selective | Recompute::Full => {}
    }
    Unsaved::default()
}

fn recipe(key: &Key) -> Option<Recipe> {
    let runtime = &key.target.runtime;
    Some(Recipe {
        dtype: key.variant.types.compute.filter(|dtype| dtype.is_narrow())?,
        weights: runtime.narrow_weights,
        delays_scaling: runtime.delayed_scaling,
        // Both came with Blackwell.
        reads_transposed: key.target.cluster.main().device.peaks.contains_key(&DType::Fp4),
    })
}

/// A graph file may have weights that get no gradient.
pub fn guess_frozen_weights(segments: &[Arc<Segment>], variant: &Variant, parameters: u64, guesses: &mut Guesses) {
    if variant.model.architecture.is_some() || variant.lora_rank.is_some() {
        return;
    }
    let trained_in = |segment: &Arc<Segment>| -> u64 {
        let trained = segment.stored.iter().filter(|stored| stored.gradient.is_some());
        trained.map(|stored| segment.graph[stored.value].elements()).sum()
    };
    let trained: u64 = segments.iter().map(trained_in).sum();
    if (trained as f64) < LEAST_TRAINED_SHARE * parameters as f64 {
        let counts = format!(
            "only {} of {} parameters",
            show::grouped(trained),
            show::grouped(parameters)
        );
        guesses.add(
            "frozen",
            format!("{counts} are trained; the rest are quantized or get no gradient"),
        );
    }
}
