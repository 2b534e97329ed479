//! The time of any step of a server. Steps are compiled and run on a grid of batches, as needed, and interpolated.
//!
//! A step that mixes prompts with decoding is a ragged batch in one graph. Its lengths would make the grid too large,
//! and only attention depends on them, so the attention of each group of sequences is read from a grid of its own.

use std::sync::{Mutex, PoisonError};

use rustc_hash::FxHashMap;
use smallvec::{SmallVec, smallvec};

use crate::compile::{Key, Purpose, passes};
use crate::error::Result;
use crate::graph::{Axis, Op, Sequences};
use crate::import::transformer::GenerationStep;
use crate::machine::{Program, Trace};
use crate::program::generate::pass_key;
use crate::scenario::Job;

/// The first point after 0 on the axis of tokens already cached. Each later one is twice the last.
const LEAST_PAST: u64 = 128;
/// Likewise for the sequences that decode beside prompts, whose rows of logits matter little. Each later point is four
/// times the last.
const LEAST_BESIDE: u64 = 64;
/// The text beside which a tower is timed. It is long enough for the kernels of prompts.
const TOWER_QUERIES: u64 = 16;

/// Sequences that each add `queries` tokens to `past` cached ones. Means need not be whole.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub struct SequenceGroup {
    pub count: f64,
    pub queries: f64,
    pub past: f64,
}

impl SequenceGroup {
    pub fn tokens(&self) -> f64 {
        self.count * self.queries
    }
}

/// What one step works on.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub struct Batch {
    pub decoding: SequenceGroup,
    /// Prompts that start in this step.
    pub starting: SequenceGroup,
    /// Prompts whose start is cached, by an earlier step or another request.
    pub continuing: SequenceGroup,
    /// The prompts whose images or audio, if they have any, pass through their tower.
    pub encoded: f64,
    /// Where attention replicas share the experts: the mean of all their tokens.
    pub mean_tokens: Option<f64>,
}

impl Batch {
    pub fn has_prompts(&self) -> bool {
        self.starting.count + self.continuing.count > 0.0
    }

    pub fn sequences(&self) -> f64 {
        self.decoding.count + self.starting.count + self.continuing.count
    }

    pub fn tokens(&self) -> f64 {
        self.decoding.tokens() + self.starting.tokens() + self.continuing.tokens()
    }
}

/// Seconds of one step, over all stages.
#[derive(Debug, Clone, Copy, Default)]
struct StepTimes {
    latency: f64,
    launches: f64,
    /// On the device, when it never waits for a launch.
    device: f64,
    /// Parts of that.
    attention: f64,
    experts: f64,
}

impl StepTimes {
    fn of(trace: &Trace) -> Self {
        let mut times = Self {
            latency: trace.duration.seconds(),
            ..Self::default()
        };
        for segment in trace.program.library.segments.iter() {
            let timeline = &segment.blocks[0].timeline;
            times.launches += timeline.summary.host.seconds();
            times.device += timeline.summary.queued.seconds();
            timeline.visit(&segment.graph, 1, &mut |graph, slot, runs| {
                let (node, seconds) = (&graph[slot.node], slot.cost.total.seconds() * runs as f64);
                let is_routed = node.outputs.iter().any(|&output| graph[output].axes[0] == Axis::Routed);
                match node.op {
                    Op::Attention(_) | Op::Recurrence(_) => times.attention += seconds,
                    // Unfused attention is a region.
                    _ if node.region > 0 => times.attention += seconds,
                    Op::Route | Op::Collective(_) => {}
                    _ if is_routed => times.experts += seconds,
                    _ => {}
                }
            });
        }
        times
    }

    fn add(&mut self, other: &Self, weight: f64) {
        self.latency += weight * other.latency;
        self.launches += weight * other.launches;
        self.device += weight * other.device;
        self.attention += weight * other.attention;
        self.experts += weight * other.experts;
    }
}

/// Two neighbouring points of an axis, each with its weight.
type Neighbours = [(u64, f64); 2];

fn between(at: f64, below: u64, above: u64) -> Neighbours {
    let way = (at - below as f64) / (above - below) as f64;
    [(below, 1.0 - way), (above, way)]
}

/// On the axis 1, 2, 3, 4, 6, 8, 12, 16, …
fn around_count(at: f64) -> Neighbours {
    let whole = (at as u64).max(1);
    let spacing = 1 << whole.ilog2().saturating_sub(1);
    let below = whole / spacing * spacing;
    between(at.max(1.0), below, below + spacing)
}

/// Attention is close to linear in the cached tokens, so this axis is coarser.
fn around_past(at: f64) -> Neighbours {
    match at as u64 {
        ..LEAST_PAST => between(at, 0, LEAST_PAST),
        whole => between(at, 1 << whole.ilog2(), 2 << whole.ilog2()),
    }
}

/// The sequences that decode in a step of `tokens`, of which one at least is a prompt's.
fn around_beside(at: f64, tokens: u64) -> Neighbours {
    let most = tokens - 1;
    let at = at.min(most as f64);
    let below = match at as u64 / LEAST_BESIDE {
        0 => 0,
        times => LEAST_BESIDE * 4u64.pow(times.ilog(4)),
    };
    between(at, below, (4 * below).max(LEAST_BESIDE).min(most).max(below + 1))
}

/// One batch of the grid.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
struct GridPoint {
    sequences: Sequences,
    /// Sequences that decode beside those.
    beside: u64,
    purpose: Purpose,
}

/// The steps of one replica.
pub struct StepTable {
    replica: Job,
    /// A graph runs its towers for the sequences that have no past. Where it has any, the grid's sequences have at least
    /// this much, and the towers are timed apart.
    least_past: u64,
    grid: Mutex<FxHashMap<GridPoint, StepTimes>>,
}

struct Lookup<'a> {
    table: &'a StepTable,
    grid: &'a mut FxHashMap<GridPoint, StepTimes>,
}

impl StepTable {
    pub fn new(replica: Job) -> Result<Self> {
        Ok(Self {
            least_past: (replica.generation().is_some() && replica.reads_signal()?).into(),
            replica,
            grid: Mutex::default(),
        })
    }

    /// The seconds of a step, without the engine's own work. A model that generates nothing has one sample for each
    /// prompt that starts.
    pub fn seconds(&self, batch: &Batch) -> Result<f64> {
        let mut grid = self.grid.lock().unwrap_or_else(PoisonError::into_inner);
        let mut lookup = Lookup {
            table: self,
            grid: &mut grid,
        };
        let Batch {
            decoding,
            starting,
            continuing,
            ..
        } = batch;
        if self.replica.generation().is_none() {
            return Ok(lookup.group(starting, Purpose::Forward)?.latency);
        }
        let mean_share = batch.mean_tokens.map(|tokens| tokens / batch.tokens());
        let decoded = lookup.group(decoding, Purpose::Decode)?;
        if !batch.has_prompts() {
            let mean = mean_share.map(|share| {
                lookup.group(
                    &SequenceGroup {
                        count: decoding.count * share,
                        ..*decoding
                    },
                    Purpose::Decode,
                )
            });
            return Ok(decoded.latency - decoded.experts + mean.transpose()?.unwrap_or(decoded).experts);
        }
        let mixed = lookup.mixed(batch.tokens(), decoding.count)?;
        let mean = batch
            .mean_tokens
            .map(|tokens| lookup.mixed(tokens, 0.0))
            .transpose()?
            .unwrap_or(mixed);
        let attention = lookup.group(starting, Purpose::Forward)?.attention
            + lookup.group(continuing, Purpose::Forward)?.attention
            + decoded.attention;
        let device = mixed.device - mixed.attention - mixed.experts + attention + mean.experts;
        let towers = lookup.towers(batch.encoded)?;
        if self.replica.target.runtime.captures(batch.tokens().round() as u64) {
            return Ok(towers + device);
        }
        let lead_in = (mixed.latency - mixed.device.max(mixed.launches)).max(0.0);
        Ok(towers + lead_in + device.max(mixed.launches))
    }

    /// Runs one step through the stages, with a cache that holds just its sequences. The grid keeps its figures, so the
    /// compiler's cache is spared it.
    fn run_batch(&self, batch: SmallVec<[Sequences; 1]>, purpose: Purpose) -> Result<Trace> {
        let cached_sequences = batch.iter().map(|group| group.count).sum();
        let cached_length = batch.iter().map(|group| group.context).max().unwrap_or(1);
        let key = match self.replica.generation() {
            Some(_) => pass_key(
                &self.replica,
                GenerationStep {
                    batch,
                    cached_sequences,
                    cached_length,
                },
                purpose,
            ),
            None => batch_key(&self.replica, cached_sequences),
        };
        Trace::of(Program::of_pass(&self.replica, &passes::run(&key)?))
    }
}

/// The key of a pass over so many samples, of a model that generates nothing.
pub fn batch_key(job: &Job, samples: u64) -> Key {
    let mut key = Key::forward(job);
    key.variant.binding.sizes.batch = key.variant.binding.sizes.batch.map(|_| samples);
    key
}

impl Lookup<'_> {
    fn add(&mut self, sum: &mut StepTimes, point: GridPoint, weight: f64) -> Result<()> {
        if weight == 0.0 {
            return Ok(());
        }
        if let Some(times) = self.grid.get(&point) {
            sum.add(times, weight);
            return Ok(());
        }
        let mut batch = smallvec![point.sequences];
        if point.beside > 0 {
            SmallVec::push(
                &mut batch,
                Sequences {
                    count: point.beside,
                    queries: 1,
                    context: 2,
                },
            );
        }
        let times = StepTimes::of(&self.table.run_batch(batch, point.purpose)?);
        sum.add(self.grid.entry(point).or_insert(times), weight);
        Ok(())
    }

    /// A step of equal sequences.
    fn group(&mut self, group: &SequenceGroup, purpose: Purpose) -> Result<StepTimes> {
        let mut sum = StepTimes::default();
        if group.count == 0.0 {
            return Ok(sum);
        }
        for (count, by_count) in around_count(group.count) {
            for (queries, by_queries) in around_count(group.queries) {
                for (past, by_past) in around_past(group.past) {
                    let sequences = Sequences {
                        count,
                        queries,
                        context: past.max(self.table.least_past) + queries,
                    };
                    self.add(
                        &mut sum,
                        GridPoint {
                            sequences,
                            beside: 0,
                            purpose,
                        },
                        by_count * by_queries * by_past,
                    )?;
                }
            }
        }
        Ok(sum)
    }

    /// The seconds that the images or audio of so many requests add to a step. No engine captures a tower.
    fn towers(&mut self, requests: f64) -> Result<f64> {
        let mut sum = StepTimes::default();
        if requests == 0.0 || self.table.least_past == 0 {
            return Ok(0.0);
        }
        for (count, weight) in around_count(requests) {
            for (past, sign) in [(0, 1.0), (1, -1.0)] {
                let point = GridPoint {
                    sequences: Sequences {
                        count,
                        queries: TOWER_QUERIES,
                        context: TOWER_QUERIES + past,
                    },
                    beside: 0,
                    purpose: Purpose::Forward,
                };
                self.add(&mut sum, point, sign * weight)?;
            }
        }
        Ok(sum.device.max(sum.launches))
    }

    /// A step of `tokens`: one for each of the sequences that are `decoding`, and the others of a prompt.
    fn mixed(&mut self, tokens: f64, decoding: f64) -> Result<StepTimes> {
        let mut sum = StepTimes::default();
        for (tokens, by_tokens) in around_count(tokens) {
            for (beside, by_beside) in around_beside(decoding, tokens) {
                let queries = tokens - beside;
                let sequences = Sequences {
                    count: 1,
                    queries,
                    context: queries + self.table.least_past,
                };
                self.add(
                    &mut sum,
                    GridPoint {
                        sequences,
                        beside,
                        purpose: Purpose::Forward,
                    },
                    by_tokens * by_beside,
                )?;
            }
        }
        Ok(sum)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Scenario, Simulator};

    #[test]
    fn the_neighbours_average_to_the_point() {
        assert_eq!(around_count(1.0), [(1, 1.0), (2, 0.0)]);
        assert_eq!(around_count(7.5), [(6, 0.25), (8, 0.75)]);
        assert_eq!(around_past(96.0), [(0, 0.25), (128, 0.75)]);
        assert_eq!(around_past(1280.0), [(1024, 0.75), (2048, 0.25)]);
        assert_eq!(around_beside(448.0, 8192), [(256, 0.75), (1024, 0.25)]);
        assert_eq!(around_beside(6.0, 9), [(0, 0.25), (8, 0.75)]);
        assert_eq!(around_beside(3.0, 1), [(0, 1.0), (1, 0.0)]);
    }

    /// Each batch is a list of `(count, queries, past)`.
    #[test]
    fn the_table_is_close_to_the_graph_between_its_points() {
        let scenario = Scenario::new("llama-3-8b")
            .with("cluster", "h100-sxm")
            .unwrap()
            .with("runtime", "vllm@2024-08")
            .unwrap();
        let table = StepTable::new(Simulator::new().job(&scenario).unwrap()).unwrap();
        let batches: [&[(u64, u64, u64)]; 9] = [
            &[(1, 1, 700)],
            &[(45, 1, 3000)],
            &[(1, 1800, 0)],
            &[(5, 700, 0)],
            &[(1, 3500, 5000)],
            &[(50, 20, 0)],
            &[(1, 900, 0), (30, 1, 1100)],
            &[(2, 100, 0), (300, 1, 200)],
            &[(3, 1000, 0), (1, 2500, 6000), (90, 1, 1500)],
        ];
        for groups in batches {
            let mut batch = Batch::default();
            for &(count, queries, past) in groups {
                *match (queries, past) {
                    (1, _) => &mut batch.decoding,
                    (_, 0) => &mut batch.starting,
                    _ => &mut batch.continuing,
                } = SequenceGroup {
                    count: count as f64,
                    queries: queries as f64,
                    past: past as f64,
                };
            }
            let ragged = groups.iter().map(|&(count, queries, past)| Sequences {
                count,
                queries,
                context: past + queries,
            });
            let purpose = if matches!(groups, [(_, 1, _)]) {
                Purpose::Decode
            } else {
                Purpose::Forward
            };
            let runtime = &table.replica.target.runtime;
            let host = runtime.scheduling_time(batch.sequences() as u64, crate::units::Picos::ZERO);
            let exact = table.run_batch(ragged.collect(), purpose).unwrap().duration + host;
            let ratio = (table.seconds(&batch).unwrap() + host.seconds()) / exact.seconds();
            assert!((ratio - 1.0).abs() < 0.05, "{groups:?}: {ratio}");
        }
    }
}
