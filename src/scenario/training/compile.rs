//! From a model to the segments of its training pass: the part of a step that the plans of a search share.

use std::sync::Arc;

use compact_str::CompactString;
use rustc_hash::FxHashSet;

use super::segment::Segment;
use crate::cluster::{Constant, Device};
use crate::error::{Located, Result, ensure};
use crate::graph::{DType, Graph, Guesses, Id, Node, NormKind, Op, Role};
use crate::import::{Facts, Format};
use crate::runtime::Fusion;
use crate::scenario::lowering::Prepared;
use crate::scenario::{MasterWeights, Recompute, Settings, Setup, Simulator, plan};
use crate::transform::{self, Destination, GradientRules, Loss, Placement, Splitter, recompute};
use crate::units::show;

/// All that a compilation depends on.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct Key {
    model: String,
    args: Vec<String>,
    asks_for_attention: bool,
    destination: Destination,
    /// The parts that a graph file is cut into.
    cuts: u64,
}

pub struct Compiled {
    /// Of a config: the embedding, each kind of layer, and the head. Of a graph file: one for each chunk.
    pub(super) segments: Vec<Segment>,
    pub(super) facts: Facts,
    pub(super) guesses: Guesses,
    pub(super) placement: Placement,
    pub(super) parameters: u64,
    /// Of one pass of one replica, forward and backward.
    pub(super) matmul_flops: f64,
    pub(super) dtype: Option<DType>,
    pub(super) destination: Destination,
    /// The weights are narrow, and the optimizer works on copies in fp32.
    pub(super) is_mixed: bool,
}

fn destination(setup: &Setup, batch: Option<u64>) -> Destination {
    let (settings, mesh, runtime) = (&setup.settings, setup.mesh, &setup.runtime);
    let is_one_pass = settings
        .global_batch
        .is_none_or(|global| Some(global) == batch.map(|batch| batch.saturating_mul(mesh.data)));
    let is_whole = settings.zero < Some(2) || mesh.data * mesh.context == 1;
    if runtime.fuses_accumulation {
        Destination::AccumulatedByProducts
    } else if is_one_pass && is_whole && mesh.pipeline == 1 && !runtime.preallocates_gradients {
        Destination::Kept
    } else {
        Destination::Accumulated
    }
}

impl Compiled {
    pub fn cached(simulator: &Simulator, setup: &Setup) -> Result<Arc<Self>> {
        let settings = &setup.settings;
        let shared = Settings {
            pp: None,
            virtual_stages: None,
            zero: None,
            global_batch: None,
            tokens: None,
            optimizer: None,
            capacity: None,
            price: None,
            nodes: false,
            ..settings.clone()
        };
        let with_batch = |batch| {
            let key = Key {
                model: setup.model.name.clone(),
                args: shared.args(),
                asks_for_attention: setup.scenario.settings.attention.is_some(),
                destination: destination(setup, batch),
                cuts: if setup.model.architecture.is_some() {
                    1
                } else {
                    setup.mesh.pipeline * settings.virtual_stages.unwrap_or(1)
                },
            };
            let (destination, cuts) = (key.destination, key.cuts as usize);
            simulator.trainings.get(key, || Self::new(setup, destination, cuts))
        };
        let compiled = with_batch(settings.batch.and_then(crate::scenario::Extent::exact))?;
        // Where the file decides the batch, it is known only now.
        let batch = compiled.facts.inputs.batch;
        if destination(setup, batch) == compiled.destination {
            Ok(compiled)
        } else {
            with_batch(batch)
        }
    }

    fn new(setup: &Setup, destination: Destination, cuts: usize) -> Result<Self> {
        let Prepared {
            bound,
            parameters,
            matmul_flops,
            dtype,
            ..
        } = setup.prepare(&setup.settings.binding(&setup.runtime))?;
        ensure!(
            !bound.facts.holds_training_step,
            "{} already holds its own training step",
            setup.model.name,
            help("drop --train to simulate it as it stands, or export the forward pass alone")
        );
        plan::check_context(bound.facts.inputs.seq, setup.mesh.context)?;
        let is_mixed = setup.settings.master_weights == Some(MasterWeights::Fp32)
            && dtype.is_some_and(|dtype| dtype.width() < 4.0);
        let mut device = Device::clone(&setup.cluster.main().device);
        // Training keeps a device at its power limit, so no kernel starts at a higher clock.
        device.constants[Constant::BurstFactor] = device.constants[Constant::BurstFactor].min(1.0);
        let placement = Placement::on(&Arc::new(device));
        let (facts, guesses, segments) = (bound.facts, bound.guesses, Vec::new());
        let mut compiled = Self {
            segments,
            facts,
            guesses,
            placement,
            parameters,
            matmul_flops,
            dtype,
            destination,
            is_mixed,
        };
        let parts = match setup.model.architecture {
            Some(_) => cut_at_layers(&bound.graph, setup.settings.recompute),
            None => compiled.cut_file(setup, bound.graph, cuts)?,
        };
        let flops = |(graph, trips): (&Graph, u64)| graph.matmul_flops() * trips as f64;
        let forward_flops: f64 = parts.iter().map(|(graph, trips)| flops((graph, *trips))).sum();
        let (last, mut earlier_weights) = (parts.len() - 1, FxHashSet::default());
        for (index, (graph, trips)) in parts.into_iter().enumerate() {
            let segment = compiled
                .differentiate(setup, graph, trips, index == last, &earlier_weights)
                .at(|| &setup.model.name)?;
            earlier_weights.extend(
                segment
                    .graph
                    .nodes
                    .iter()
                    .filter(|node| node.role() == Some(Role::Weight))
                    .map(|node| node.name.clone()),
            );
            compiled.segments.push(segment);
        }
        setup.check_node_names(compiled.segments.iter().map(|segment| &segment.graph))?;
        if setup.model.architecture.is_none() && setup.settings.lora.is_none() {
            compiled.guess_frozen_weights();
        }
        // A rank's share has padding, so the whole model's count is scaled by what the backward pass adds to a share.
        let all_flops: f64 = compiled
            .segments
            .iter()
            .map(|segment| flops((&segment.graph, segment.trips)))
            .sum();
        compiled.matmul_flops *= all_flops / forward_flops.max(f64::MIN_POSITIVE);
        Ok(compiled)
    }

    fn guess_frozen_weights(&mut self) {
        let trained_in = |segment: &Segment| -> u64 {
            let trained = segment.stored.iter().filter(|stored| stored.gradient.is_some());
            trained.map(|stored| segment.graph[stored.value].elements()).sum()
        };
        let trained: u64 = self.segments.iter().map(trained_in).sum();
        // Running statistics and unused heads account for a few percent.
        if (trained as f64) < 0.95 * self.parameters as f64 {
            let [trained, all] = [trained, self.parameters].map(show::grouped);
            self.guesses.add(
                "frozen",
                format!("only {trained} of {all} parameters are trained; the rest are quantized or get no gradient"),
            );
        }
    }

    fn cut_file(&mut self, setup: &Setup, mut graph: Graph, cuts: usize) -> Result<Vec<(Graph, u64)>> {
        transform::unroll(&mut graph)?;
        let mut has_stored_statistics = false;
        for node in graph.nodes.iter_mut() {
            if let Op::Norm(norm) = &mut node.op
                && norm.kind == NormKind::StoredBatch
            {
                (norm.kind, has_stored_statistics) = (NormKind::Batch, true);
            }
        }
        if has_stored_statistics || setup.model.format != Format::PyTorch {
            self.guesses.add(
                "train",
                "the file may be an export for inference: dropout that it leaves out, and batch norms that it has \
                folded, are missing from time and memory; export a .pt2 in training mode to have them",
            );
        }
        if setup.settings.recompute == Some(Recompute::Full) && !recompute::mark_blocks(&mut graph) {
            self.guesses.add(
                "recompute",
                "the file names no numbered blocks, so checkpoints are set at even distances",
            );
        }
        Ok(setup.split(graph, cuts)?.into_iter().map(|part| (part, 1)).collect())
    }

    /// The passes after sharding: loss, gradients, recompute, fuse. A weight among `earlier_weights` is a tied one.
    fn differentiate(
        &self,
        setup: &Setup,
        mut graph: Graph,
        trips: u64,
        is_last: bool,
        earlier_weights: &FxHashSet<CompactString>,
    ) -> Result<Segment> {
        let runtime = &setup.runtime;
        if matches!(setup.settings.recompute, None | Some(Recompute::None)) {
            recompute::mark_whole(&mut graph, false);
        }
        if is_last {
            let in_fp32 = self.is_mixed || setup.model.architecture.is_some();
            transform::add_loss(
                &mut graph,
                Loss {
                    in_fp32,
                    fused: runtime.fused_loss,
                },
            )?;
        }
        let is_tied = |source: &Node| earlier_weights.contains(&source.name);
        let destination = |source: &Node| {
            if is_tied(source) && self.destination == Destination::Kept {
                Destination::Accumulated
            } else {
                self.destination
            }
        };
        let dtype = (self.is_mixed && runtime.fp32_gradients).then_some(DType::Fp32);
        let trained = transform::add_gradients(
            &mut graph,
            &GradientRules {
                destination: &destination,
                dtype,
                keeps_projections: runtime.keeps_projections,
                follows_autograd: runtime.fusion == Fusion::None,
            },
        );
        recompute::recompute(&mut graph);
        transform::fuse(&mut graph, runtime.fusion, &|node| setup.is_pinned(node));
        debug_assert_eq!(graph.verify(), Ok(()));
        Segment::new(setup, self, graph, trips, &trained, &is_tied)
    }
}

/// The nodes before the layers, the body of each run of layers, and the nodes after them; each with its trips.
fn cut_at_layers(graph: &Graph, recomputation: Option<Recompute>) -> Vec<(Graph, u64)> {
    let repeats: Vec<_> = graph
        .nodes
        .entries()
        .filter_map(|(id, node)| Some((id.index(), node.repeat()?)))
        .collect();
    let (first, after) = repeats
        .first()
        .zip(repeats.last())
        .map_or((0, 0), |(first, last)| (first.0, last.0 + 1));
    let splitter = Splitter::new(graph);
    let mut parts = vec![(splitter.extract(0..first), 1)];
    for (_, repeat) in repeats {
        let mut body = repeat.body.clone();
        if recomputation == Some(Recompute::Full) && !recompute::mark_blocks(&mut body) {
            recompute::mark_whole(&mut body, true);
        }
        parts.push((body, repeat.count));
    }
    parts.push((splitter.extract(after..graph.nodes.len()), 1));
    parts
}
