//! Rough bounds for a search whose plans are too many to compile.
//!
//! The plans of a family split each layer alike, and differ in their batch, pipeline, sharding and recomputation. A few
//! of them are compiled, and bound the others: no micro-batch takes less time for each sample than the largest one, and
//! no stage of a pipeline has less than the mean work and memory unless another has more.

use std::ops::Range;

use rustc_hash::FxHashMap;

use super::searcher::Searcher;
use super::space::Candidate;
use crate::program::train::{Totals, TrainingPlan};
use crate::scenario::Recompute;

/// A smaller batch may fill a device's cores or its cache a little better than the largest.
const TIME_SLACK: f64 = 0.95;

pub struct Family {
    /// Into the candidates.
    pub members: Vec<usize>,
    /// No member has a lower one.
    pub least_score: f64,
    /// Of its least recomputation.
    passes: Scout,
}

/// No less than this is scored and needed by the candidate at `index`.
#[derive(Debug, Clone, Copy)]
pub struct RoughBound {
    pub index: usize,
    pub score: f64,
    pub required_bytes: u64,
    pub capacity_bytes: Option<u64>,
}

/// A plan that was compiled in order to bound others.
#[derive(Clone, Copy)]
struct Scout {
    batch: u64,
    recompute: Option<Recompute>,
    totals: Totals,
    capacity_bytes: Option<u64>,
}

impl Scout {
    /// The share of its micro-batch that a candidate's is.
    fn share_in(&self, candidate: &Candidate) -> f64 {
        candidate.batch.unwrap_or(1) as f64 / self.batch as f64
    }
}

impl Searcher<'_> {
    /// The first of these that can be built.
    fn scout(&self, mut indices: impl Iterator<Item = usize>) -> Option<Scout> {
        indices.find_map(|index| {
            let job = self.simulator.job(&self.scenario(index)).ok()?;
            let plan = TrainingPlan::new(&self.simulator.compiler, &job, job.training()?).ok()?;
            Some(Scout {
                batch: self.candidates[index].batch?,
                recompute: self.candidates[index].recompute,
                totals: plan.totals(),
                capacity_bytes: job.device().memory,
            })
        })
    }

    /// Of those with the largest batch that can be built, the one that computes least.
    fn scout_passes(&self, indices: impl Iterator<Item = usize>) -> Option<Scout> {
        let mut indices: Vec<usize> = indices.collect();
        indices.sort_by_key(|&index| {
            let candidate = &self.candidates[index];
            (candidate.recompute, std::cmp::Reverse(candidate.batch))
        });
        self.scout(indices.into_iter())
    }

    fn micro_batches(&self, candidate: &Candidate) -> u64 {
        let in_one_pass = candidate.batch.unwrap_or(1) * candidate.replicas;
        let settings = &self.search.base.settings;
        let in_global_batch = settings.global_batch.map(|global| (global / in_one_pass).max(1));
        in_global_batch.or(settings.accumulate).unwrap_or(1)
    }

    /// Plans of one kind differ only in their micro-batch. A step of one pass is a kind of its own, since stacks have
    /// other rules for it, and keep its gradients in another way.
    pub fn kind_of(&self, index: usize) -> (Candidate, bool) {
        let candidate = &self.candidates[index];
        (candidate.without_batch(), self.micro_batches(candidate) == 1)
    }

    fn least_score(&self, index: usize, passes: &Scout) -> f64 {
        let candidate = &self.candidates[index];
        let on_device = passes.totals.device_time.seconds() * passes.share_in(candidate);
        let one_pass = on_device.max(passes.totals.host_time.seconds());
        let micro_batches = self.micro_batches(candidate);
        let bubble = match candidate.splits_backward || passes.totals.splits_backward {
            true => 0.0,
            false => (candidate.pipeline - 1) as f64 / candidate.chunks as f64,
        };
        let seconds = TIME_SLACK * one_pass * (micro_batches as f64 + bubble) / candidate.pipeline as f64;
        let samples = micro_batches * candidate.batch.unwrap_or(1) * candidate.replicas;
        self.score(index, seconds, Some(samples as f64))
    }

    /// Of the mean stage. Each has at least one micro-batch in flight for itself and for every later stage.
    fn least_bytes(&self, candidate: &Candidate, passes: &Scout, state: &Scout) -> u64 {
        let stages = candidate.pipeline as f64;
        let most_in_flight = stages.min(self.micro_batches(candidate) as f64);
        let in_flight = most_in_flight - most_in_flight * (most_in_flight - 1.0) / (2.0 * stages);
        let saved = passes.totals.saved_bytes as f64 * passes.share_in(candidate) * in_flight;
        let mean = (state.totals.lasting_bytes as f64 + saved) / stages;
        state.totals.overhead_bytes.saturating_add(mean as u64)
    }

    /// Those of some related candidates that their stack would start. `None` if none can be built.
    pub fn family(&self, related: Range<usize>) -> Option<Family> {
        let mut verdicts = FxHashMap::default();
        let is_launchable = |&index: &usize| {
            let ask = || {
                self.simulator
                    .job(&self.scenario(index))
                    .is_ok_and(|job| job.is_launchable())
            };
            *verdicts.entry(self.kind_of(index)).or_insert_with(ask)
        };
        let members: Vec<usize> = related.filter(is_launchable).collect();
        let passes = self.scout_passes(members.iter().copied())?;
        let scores = members.iter().map(|&index| self.least_score(index, &passes));
        Some(Family {
            least_score: scores.fold(f64::INFINITY, f64::min),
            members,
            passes,
        })
    }

    /// Leaves out some of the members that cannot be built, or cannot score `to_beat`.
    pub fn rough_bounds(&self, family: &Family, to_beat: f64) -> Vec<RoughBound> {
        let members = || family.members.iter().map(|&index| (index, &self.candidates[index]));
        let mut by_recomputation = FxHashMap::from_iter([(family.passes.recompute, Some(family.passes))]);
        let mut by_state = FxHashMap::default();
        let bound = |(index, candidate): (usize, &Candidate)| {
            let passes = by_recomputation.entry(candidate.recompute).or_insert_with(|| {
                let alike = members().filter(|(_, other)| other.recompute == candidate.recompute);
                self.scout_passes(alike.map(|(index, _)| index))
            });
            let score = passes.as_ref().map(|passes| self.least_score(index, passes));
            let score = score.filter(|&score| score <= to_beat)?;
            // The lasting state is the same for every batch, so the leanest plan stands for all.
            let state = by_state.entry(candidate.state()).or_insert_with(|| {
                let alike = members().filter(|(_, other)| other.state() == candidate.state());
                let mut alike: Vec<_> = alike.collect();
                alike.sort_by_key(|(_, other)| std::cmp::Reverse(other.recompute));
                self.scout(alike.into_iter().map(|(index, _)| index))
            });
            let (passes, state) = passes.as_ref().zip(state.as_ref())?;
            Some(RoughBound {
                index,
                score,
                required_bytes: self.least_bytes(candidate, passes, state),
                capacity_bytes: state.capacity_bytes,
            })
        };
        members().filter_map(bound).collect()
    }
}
