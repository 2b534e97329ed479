//! The plans that a search looks at.

use crate::error::Result;
use crate::runtime::Runtime;
use crate::scenario::layout::{divisors, interleaves, spreads_experts, tensor_sizes};
use crate::scenario::{AttentionKernel, Extent, Recompute, Scenario, Schedule, Settings};
use crate::simulator::Simulator;

/// Tensor parallelism spans at most this many nodes.
const MOST_TENSOR_NODES: u64 = 2;
/// Context parallelism leaves each rank at least this many tokens of a sequence.
const LEAST_CONTEXT_TOKENS: u64 = 512;
/// The largest micro-batches, for a config and for a graph file.
const MOST_SEQUENCES: u64 = 64;
const MOST_SAMPLES: u64 = 4096;
/// Up to this many chunks on a stage are tried even where the layers do not divide evenly.
const MOST_UNEVEN_CHUNKS: u64 = 4;
const MOST_CHUNKS: u64 = 16;
/// A graph file is compiled anew for each depth of pipeline.
const MOST_FILE_STAGES: u64 = 16;

/// The choices that make one plan. Those that share a compiled model sort next to each other.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Candidate {
    /// Into the search's clusters.
    pub cluster: usize,
    tensor: u64,
    context: u64,
    expert: u64,
    sequence_parallel: bool,
    pub recompute: Option<Recompute>,
    pub splits_backward: bool,
    pub batch: Option<u64>,
    pub pipeline: u64,
    pub chunks: u64,
    sharding: Sharding,
    /// The devices that the other choices leave for data parallelism.
    pub replicas: u64,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Sharding {
    stage: u64,
    group: Option<u64>,
}

impl Candidate {
    /// They split each layer alike, on one cluster.
    pub fn is_related(&self, other: &Self) -> bool {
        let split = |own: &Self| (own.cluster, own.tensor, own.context, own.expert, own.sequence_parallel);
        split(self) == split(other)
    }

    pub fn without_batch(&self) -> Self {
        Self { batch: None, ..*self }
    }

    /// Among related plans, what decides how much of the weights and the optimizer's state a rank holds.
    pub fn state(&self) -> (u64, Sharding) {
        (self.pipeline, self.sharding)
    }

    /// Only what differs from a default is added to `base`.
    pub fn scenario(&self, base: &Scenario) -> Scenario {
        let (given, above) = (&base.settings, |value: u64, usual: u64| {
            (value > usual).then_some(value)
        });
        let settings = Settings {
            batch: self.batch.map(Extent::Exactly),
            tp: given.tp.or(above(self.tensor, 1)),
            pp: given.pp.or(above(self.pipeline, 1)),
            cp: given.cp.or(above(self.context, 1)),
            ep: given.ep.or(above(self.expert, 1)),
            zero: given.zero.or(above(self.sharding.stage, 0)),
            shard_group: given.shard_group.or(self.sharding.group),
            schedule: given.schedule.or(self.splits_backward.then_some(Schedule::ZeroBubble)),
            virtual_stages: given.virtual_stages.or(above(self.chunks, 1)),
            recompute: given.recompute.or(self.recompute),
            sequence_parallel: self.sequence_parallel,
            ..given.clone()
        };
        Scenario {
            model: base.model.clone(),
            settings,
            refuses: base.refuses,
        }
    }
}

/// The given value alone, or else the open ones.
fn unless_given<T>(given: Option<T>, open: impl IntoIterator<Item = T>) -> Vec<T> {
    given.map_or_else(|| open.into_iter().collect(), |value| vec![value])
}

/// The plans for one cluster, as products of smaller lists, so that they can be counted before they are made.
pub struct Space {
    /// Each with its sizes of parallelism, its batch and its chunks, and the kinds of sharding that go with it.
    layouts: Vec<(Candidate, Vec<Sharding>)>,
    recomputations: Vec<Option<Recompute>>,
    may_split_sequence: bool,
    /// It is a search for training a config, at a known batch, which rough bounds need.
    pub has_rough_bounds: bool,
}

impl Space {
    pub fn new(simulator: &Simulator, base: &Scenario, cluster: usize) -> Result<Self> {
        let (mut given, model) = (base.settings.clone(), simulator.sources.model_of(base)?);
        let hardware = simulator.cluster(&mut given)?;
        let (devices, architecture, trains) = (hardware.main().count, model.architecture.as_ref(), given.train);
        let layers = architecture.map_or(MOST_FILE_STAGES, |architecture| architecture.layer_count());
        let up_to = |sizes: Vec<u64>, most: u64| sizes.into_iter().filter(move |&size| size <= most.max(1));
        let tensors = architecture.map_or(vec![1], |architecture| tensor_sizes(&architecture.labels));
        let tensors = up_to(tensors, hardware.per_node().saturating_mul(MOST_TENSOR_NODES));
        let tensors = unless_given(given.tp, tensors.filter(|&size| size > 1 || !given.sequence_parallel));
        let length = architecture.filter(|_| trains).map_or(1, |architecture| {
            given
                .seq
                .and_then(Extent::exact)
                .unwrap_or(architecture.default_length(true))
        });
        let contexts = unless_given(given.cp, up_to(divisors(length), length / LEAST_CONTEXT_TOKENS));
        let experts = unless_given(
            given.ep,
            divisors(architecture.map_or(1, |architecture| architecture.labels.experts.max(1))),
        );
        let pipelines = unless_given(given.pp, up_to(divisors(devices), layers));
        let batch_is_open = trains && given.batch.is_none() && given.shapes.is_empty() && {
            let inputs = model.bind(&given.binding(&Runtime::default()))?.facts.inputs;
            inputs.is_open && inputs.batch.is_some() && given.dims.iter().all(|(name, _)| !name.starts_with("batch"))
        };
        let most_batch = if architecture.is_some() {
            MOST_SEQUENCES
        } else {
            MOST_SAMPLES
        };

        let labels = architecture.map(|architecture| architecture.labels).unwrap_or_default();
        let mut layouts = Vec::new();
        for (&tensor, &context) in tensors
            .iter()
            .flat_map(|tensor| contexts.iter().map(move |context| (tensor, context)))
        {
            for &pipeline in &pipelines {
                let together = tensor.saturating_mul(context).saturating_mul(pipeline);
                let data = devices / together;
                if !devices.is_multiple_of(together)
                    || given.global_batch.is_some_and(|global| !global.is_multiple_of(data))
                {
                    continue;
                }
                let own = given.global_batch.map(|global| global / data);
                let batches: Vec<Option<u64>> = match batch_is_open {
                    true => (1..=most_batch)
                        .filter(|&batch| own.map_or(batch.is_power_of_two(), |own| own.is_multiple_of(batch)))
                        .map(Some)
                        .collect(),
                    false => vec![given.batch.and_then(Extent::exact)],
                };
                // Few stacks shard gradients or weights within a pipeline.
                let most_zero = if !trains || data * context == 1 {
                    0
                } else if pipeline > 1 {
                    1
                } else {
                    3
                };
                let stages = unless_given(given.zero, 0..=most_zero);
                let mut zeros: Vec<Sharding> = stages.iter().map(|&stage| Sharding { stage, group: None }).collect();
                // Weights may also be gathered within each node alone.
                let in_node = hardware.per_node() / tensor;
                if stages.contains(&3) && given.shard_group.is_none() && (2..data * context).contains(&in_node) {
                    zeros.push(Sharding {
                        stage: 3,
                        group: Some(in_node),
                    });
                }
                for batch in batches {
                    let is_interleaved = trains
                        && architecture.is_some()
                        && own
                            .zip(batch)
                            .is_some_and(|(own, batch)| interleaves(own / batch, pipeline));
                    let counts = 1..=if is_interleaved {
                        (layers / pipeline).clamp(1, MOST_CHUNKS)
                    } else {
                        1
                    };
                    let counts = counts
                        .filter(|&chunks| chunks <= MOST_UNEVEN_CHUNKS || layers.is_multiple_of(pipeline * chunks));
                    for chunks in unless_given(given.virtual_stages, counts) {
                        for &expert in experts
                            .iter()
                            .filter(|&&expert| spreads_experts(&labels, expert, tensor, devices / pipeline))
                        {
                            layouts.push((
                                Candidate {
                                    cluster,
                                    tensor,
                                    context,
                                    expert,
                                    batch,
                                    pipeline,
                                    chunks,
                                    replicas: data,
                                    ..Candidate::default()
                                },
                                zeros.clone(),
                            ));
                        }
                    }
                }
            }
        }
        let is_open = trains && given.recompute.is_none();
        let savers = [
            (given.attention == Some(AttentionKernel::Unfused)).then_some(Recompute::Selective),
            Some(Recompute::Full),
        ];
        let recomputations = std::iter::once(None)
            .chain(savers.into_iter().filter(|saver| is_open && saver.is_some()))
            .collect();
        if trains && given.schedule.is_none() && architecture.is_some() {
            let plain = layouts
                .iter()
                .filter(|(layout, _)| layout.pipeline > 1 && layout.chunks == 1);
            let split = plain.map(|(layout, zeros)| {
                (
                    Candidate {
                        splits_backward: true,
                        ..*layout
                    },
                    zeros.clone(),
                )
            });
            layouts.extend(split.collect::<Vec<_>>());
        }
        layouts
            .iter_mut()
            .for_each(|(layout, _)| layout.sequence_parallel = given.sequence_parallel);
        layouts.sort_unstable_by_key(|&(layout, _)| layout);
        Ok(Self {
            layouts,
            recomputations,
            has_rough_bounds: trains && architecture.is_some() && (batch_is_open || given.batch.is_some()),
            may_split_sequence: trains && !given.sequence_parallel,
        })
    }

    fn sequence_choices(&self, layout: &Candidate) -> &'static [bool] {
        if self.may_split_sequence && layout.tensor > 1 {
            &[false, true]
        } else {
            &[false]
        }
    }

    pub fn count(&self) -> usize {
        self.layouts
            .iter()
            .map(|(layout, zeros)| zeros.len() * self.sequence_choices(layout).len())
            .sum::<usize>()
            * self.recomputations.len()
    }

    /// In their order.
    pub fn add_to(&self, candidates: &mut Vec<Candidate>) {
        for related in self.layouts.chunk_by(|a, b| a.0.is_related(&b.0)) {
            for &splits in self.sequence_choices(&related[0].0) {
                for &recompute in &self.recomputations {
                    for (layout, zeros) in related {
                        candidates.extend(zeros.iter().map(|&sharding| Candidate {
                            sharding,
                            recompute,
                            sequence_parallel: layout.sequence_parallel || splits,
                            ..*layout
                        }));
                    }
                }
            }
        }
    }
}
