//! Ranks the candidates of a search.
//!
//! It is best-first over three depths: a lower bound for every plan on the shortlist, the simulated step for those whose
//! bound could still win, and the allocator's replay for those that lead.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use rayon::prelude::*;
use rustc_hash::FxHashMap;

use super::space::Candidate;
use super::{Search, Watch};
use crate::cache::Cache;
use crate::error::Result;
use crate::machine::Trace;
use crate::program::train::TrainingPlan;
use crate::report::{FormatVersion, NearestPlan, Objective, RankedPlan, RejectedDevice, Report, SearchReport};
use crate::scenario::Scenario;
use crate::simulator::Simulator;

/// Plans that are simulated between two looks at the bounds. It is fixed, so that threads do not change the count.
const ROUND: usize = 32;
/// Plans within this share of the best are closer than the model can tell apart.
pub(super) const NEAR_TIE: f64 = 0.03;

/// A larger micro-batch may have its layers dealt to the stages in another way, and so need a little less memory.
pub(super) const MEMORY_SLACK: f64 = 1.1;

/// What is known of a plan before its full report.
#[derive(Debug, Clone, Copy)]
pub struct Prospect {
    /// Its score, or a lower bound on it.
    pub score: f64,
    is_simulated: bool,
    /// No allocator needs less.
    pub required_bytes: u64,
    capacity_bytes: Option<u64>,
}

/// A candidate that was compiled, or why it cannot be.
pub struct Looked {
    pub index: usize,
    prospect: Result<Prospect>,
}

impl Looked {
    /// No larger micro-batch of this plan fits.
    pub fn is_far_too_large(&self) -> bool {
        let prospect = self.prospect.as_ref();
        prospect.is_ok_and(|own| own.required_bytes > far_beyond(own.capacity_bytes))
    }
}

fn far_beyond(capacity_bytes: Option<u64>) -> u64 {
    capacity_bytes.map_or(u64::MAX, |bytes| (bytes as f64 * MEMORY_SLACK) as u64)
}

fn buildable(looked: &[Looked]) -> impl Iterator<Item = (usize, Prospect)> {
    looked
        .iter()
        .filter_map(|own| Some((own.index, *own.prospect.as_ref().ok()?)))
}

pub struct Searcher<'a> {
    pub simulator: &'a Simulator,
    pub search: &'a Search,
    pub bases: Vec<Scenario>,
    /// What a second of each cluster counts for.
    pub weights: Vec<f64>,
    pub candidates: Vec<Candidate>,
    pub makes_shortlist: bool,
    /// The candidates whose step has been simulated, with what that gave where there is no report.
    pub simulated: Mutex<FxHashMap<usize, Option<Prospect>>>,
    /// Of those that have led.
    pub reports: Cache<usize, Report>,
}

impl Searcher<'_> {
    pub fn scenario(&self, index: usize) -> Scenario {
        let candidate = self.candidates[index];
        candidate.scenario(&self.bases[candidate.cluster])
    }

    /// Without a global batch, plans do different amounts of work in a step. Only latency is still comparable.
    fn is_per_sample(&self) -> bool {
        let settings = &self.search.base.settings;
        settings.global_batch.is_none() && (settings.train || self.search.objective == Objective::Cost)
    }

    pub fn score(&self, index: usize, seconds: f64, samples: Option<f64>) -> f64 {
        seconds * self.weights[self.candidates[index].cluster]
            / samples.filter(|_| self.is_per_sample()).unwrap_or(1.0).max(1.0)
    }

    pub fn score_of(&self, index: usize, report: &Report) -> f64 {
        self.score(
            index,
            report.step_seconds,
            report
                .samples_per_second
                .map(|rate| (rate * report.step_seconds).round()),
        )
    }

    pub fn leaves_margin(&self, required_bytes: u64, capacity_bytes: Option<u64>) -> bool {
        capacity_bytes.is_none_or(|capacity| required_bytes as f64 <= capacity as f64 * (1.0 - self.search.margin))
    }

    fn simulated(&self) -> MutexGuard<'_, FxHashMap<usize, Option<Prospect>>> {
        self.simulated.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn report(&self, index: usize) -> Result<Arc<Report>> {
        self.reports.get(&index, |&index| {
            let simulation = self.simulator.evaluate(&self.scenario(index))?;
            self.simulated().entry(index).or_default();
            Ok(simulation.report)
        })
    }

    pub fn prospect(&self, index: usize, simulates: bool) -> Result<Prospect> {
        if let Some(&Some(known)) = self.simulated().get(&index) {
            return Ok(known);
        }
        let scenario = self.scenario(index);
        let job = self.simulator.job(&scenario)?.launchable()?;
        let Some(training) = job.training() else {
            let report = self.report(index)?;
            let (required_bytes, capacity_bytes) = report
                .fullest_device()
                .map_or((0, None), |device| device.need_and_room());
            return Ok(Prospect {
                score: self.score_of(index, &report),
                is_simulated: true,
                required_bytes,
                capacity_bytes,
            });
        };
        let compiler = &self.simulator.compiler;
        let mut plan = TrainingPlan::new(compiler, &job, training)?;
        let samples = plan.samples();
        let capacity_bytes = job.device().memory;
        let required_bytes = plan.least_required_bytes(far_beyond(capacity_bytes));
        let time = match simulates {
            true => Trace::of(plan.into_step(compiler)?.program)?.duration.seconds(),
            false if self.leaves_margin(required_bytes, capacity_bytes) => plan.least_time().seconds(),
            false => f64::INFINITY,
        };
        let prospect = Prospect {
            score: self.score(index, time, samples),
            is_simulated: simulates,
            required_bytes,
            capacity_bytes,
        };
        if simulates {
            self.simulated().insert(index, Some(prospect));
        }
        Ok(prospect)
    }

    /// `None` once the search is stopped.
    pub fn look(&self, index: usize, watch: &Watch<'_>) -> Option<Looked> {
        let prospect = (!watch.is_stopped()).then(|| self.prospect(index, self.search.is_exhaustive))?;
        (watch.advance)(self.candidates.len());
        Some(Looked { index, prospect })
    }

    pub fn with_room(&self, looked: &[Looked]) -> impl Iterator<Item = (usize, Prospect)> {
        buildable(looked).filter(|(_, prospect)| self.leaves_margin(prospect.required_bytes, prospect.capacity_bytes))
    }

    pub fn run(&self, watch: &Watch<'_>) -> Result<SearchReport> {
        let search = self.search;
        let families = if self.makes_shortlist {
            self.families(watch)
        } else {
            Vec::new()
        };
        let mut count = families.iter().map(|family| family.members.len()).sum();
        let mut looked = self.look_at_shortlist(families, watch)?;
        if looked.is_empty() {
            count = self.candidates.len();
            looked.par_extend((0..count).into_par_iter().filter_map(|index| self.look(index, watch)));
        }
        let buildable = || buildable(&looked);
        if let (None, Some(first)) = (buildable().next(), looked.first()) {
            first.prospect.clone()?;
        }
        let found = self.best(self.with_room(&looked), search.top, watch)?;

        // Each other cluster gets its best plan, or the reason why it has none.
        let (mut others, mut rejected) = (Vec::new(), Vec::new());
        for (cluster, base) in self.bases.iter().enumerate().filter(|_| self.bases.len() > 1) {
            let is_on_it = |index: usize| self.candidates[index].cluster == cluster;
            if found.iter().any(|&(index, _)| is_on_it(index)) || watch.is_stopped() {
                continue;
            }
            let own = self.best(self.with_room(&looked).filter(|&(index, _)| is_on_it(index)), 1, watch)?;
            if own.is_empty() {
                let is_buildable = buildable().any(|(index, _)| is_on_it(index));
                let reason = if is_buildable {
                    "no plan has room"
                } else {
                    "no plan divides its devices and the batch"
                };
                let cluster = base.settings.cluster.clone().unwrap_or_default();
                rejected.push(RejectedDevice {
                    cluster,
                    reason: reason.to_owned(),
                });
            }
            others.extend(own);
        }

        let fullness =
            |prospect: &Prospect| prospect.required_bytes as f64 / prospect.capacity_bytes.unwrap_or(1) as f64;
        let nearest = buildable()
            .filter(|_| found.is_empty())
            .min_by(|a, b| fullness(&a.1).total_cmp(&fullness(&b.1)));
        let listed = found.len();
        let mut plans = self.rank(found.into_iter().chain(others).collect());
        let other_clusters = plans.split_off(listed);
        Ok(SearchReport {
            format: FormatVersion::default(),
            best_measured: None,
            objective: search.objective,
            per_sample: self.is_per_sample(),
            memory_margin: search.margin,
            candidates: (count - looked.len() + buildable().count()) as u64,
            evaluated: self.simulated().len() as u64,
            interrupted: watch.is_stopped(),
            nearest: nearest.map(
                |(
                    index,
                    Prospect {
                        required_bytes,
                        capacity_bytes,
                        ..
                    },
                )| NearestPlan {
                    args: self.scenario(index).args(),
                    required_bytes,
                    capacity_bytes,
                },
            ),
            plans,
            other_clusters,
            rejected,
        })
    }

    /// The `count` best plans that have room.
    pub fn best(
        &self,
        prospects: impl Iterator<Item = (usize, Prospect)>,
        count: usize,
        watch: &Watch<'_>,
    ) -> Result<Vec<(usize, Report)>> {
        // The bits of a number that is not negative sort as the number does. At one score, a bound comes first.
        let entry =
            |(index, prospect): (usize, Prospect)| Reverse((prospect.score.to_bits(), prospect.is_simulated, index));
        let (mut queue, mut found): (BinaryHeap<_>, Vec<(usize, Report)>) =
            (prospects.map(entry).collect(), Vec::new());
        while let Some(&Reverse((_, is_simulated, _))) = queue.peek().filter(|_| found.len() < count) {
            let is_stopped = watch.is_stopped();
            let (mut round, size) = (
                Vec::new(),
                if is_simulated || is_stopped {
                    count - found.len()
                } else {
                    ROUND
                },
            );
            while let Some(&Reverse((_, depth, index))) = queue.peek().filter(|_| round.len() < size)
                && (depth == is_simulated || is_stopped)
            {
                round.push(index);
                queue.pop();
            }
            if is_simulated || is_stopped {
                // A step too long to report is no plan.
                let reports: Vec<_> = round
                    .into_par_iter()
                    .filter_map(|index| Some((index, Arc::unwrap_or_clone(self.report(index).ok()?))))
                    .collect();
                let has_room = |report: &Report| {
                    report.fits
                        && report
                            .devices
                            .iter()
                            .all(|device| self.leaves_margin(device.required_bytes, device.capacity_bytes))
                };
                found.extend(reports.into_iter().filter(|(_, report)| has_room(report)));
            } else {
                let prospects: Vec<Result<_>> = round
                    .into_par_iter()
                    .map(|index| Ok((index, self.prospect(index, true)?)))
                    .collect();
                queue.extend(
                    prospects
                        .into_iter()
                        .collect::<Result<Vec<_>>>()?
                        .into_iter()
                        .map(entry),
                );
            }
        }
        Ok(found)
    }

    fn rank(&self, mut found: Vec<(usize, Report)>) -> Vec<RankedPlan> {
        found.sort_by(|a, b| self.score_of(a.0, &a.1).total_cmp(&self.score_of(b.0, &b.1)));
        let best = found
            .first()
            .map_or(0.0, |(index, report)| self.score_of(*index, report));
        let ranked = found.into_iter().enumerate().map(|(place, (index, report))| {
            let behind = if best > 0.0 {
                self.score_of(index, &report) / best - 1.0
            } else {
                0.0
            };
            RankedPlan {
                args: self.scenario(index).args(),
                behind,
                near_tie: place > 0 && behind <= NEAR_TIE,
                report,
            }
        });
        ranked.collect()
    }
}
