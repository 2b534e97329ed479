//! The search for the best parallel plan.
//!
//! It is best-first over three depths: a lower bound for every plan, the simulated step for those whose bound could
//! still win, and the allocator's replay for those that lead. So pruning changes the work, and never the answer.

mod space;

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::sync::atomic::{AtomicBool, Ordering};

use rayon::prelude::*;

use self::space::{Candidate, Space};
use crate::error::{Result, ensure};
use crate::report::{FormatVersion, NearestPlan, Objective, RankedPlan, Report, SearchReport};
use crate::scenario::{Extent, Scenario, Simulator};
use crate::units::show;

/// Plans that are simulated between two looks at the bounds. It is fixed, so that threads do not change the count.
const ROUND: usize = 32;
/// Plans within this share of the best are closer than the model can tell apart.
const NEAR_TIE: f64 = 0.03;

/// A scenario whose parallel plan is left open, as `dryfit plan` takes it. Flags that are given stay fixed.
///
/// ```
/// use dryfit::{Scenario, Search, Simulator};
///
/// let scenario = Scenario::new("gpt2").with("train", true)?.with("seq", 1024)?.with("global-batch", 8)?;
/// let found = Simulator::new().search(&Search::new(scenario).cluster("2xl4").top(2))?;
/// assert!(found.plans[0].report.step_seconds <= found.plans[1].report.step_seconds);
/// # Ok::<(), dryfit::Error>(())
/// ```
#[derive(Debug, Clone, PartialEq)]
pub struct Search {
    base: Scenario,
    clusters: Vec<String>,
    objective: Objective,
    top: usize,
    margin: f64,
    is_exhaustive: bool,
}

impl Search {
    /// The most plans in one search.
    pub const MOST_PLANS: usize = 2_000_000;
    /// The most plans in its answer.
    pub const MOST_LISTED: usize = 1000;

    /// Looks for the five fastest plans that leave 5% of memory free, on the scenario's own cluster.
    pub fn new(base: Scenario) -> Self {
        Self { base, clusters: Vec::new(), objective: Objective::Time, top: 5, margin: 0.05, is_exhaustive: false }
    }

    /// Adds a cluster to choose from. These replace the scenario's own.
    pub fn cluster(mut self, spec: &str) -> Self {
        self.clusters.extend(self.clusters.iter().all(|known| known != spec).then(|| spec.to_owned()));
        self
    }

    /// Ranks by time or by dollars.
    pub fn objective(self, objective: Objective) -> Self {
        Self { objective, ..self }
    }

    /// Lists this many plans.
    pub fn top(self, top: usize) -> Self {
        Self { top, ..self }
    }

    /// Keeps this share of each device's memory free: 0.05 is 5%.
    pub fn margin(self, margin: f64) -> Self {
        Self { margin, ..self }
    }

    /// Simulates every plan, to show that pruning loses nothing.
    pub fn exhaustive(self, is_exhaustive: bool) -> Self {
        Self { is_exhaustive, ..self }
    }

    /// The scenario on each cluster.
    fn bases(&self, simulator: &Simulator) -> Result<Vec<Scenario>> {
        ensure!(
            (1..=Self::MOST_LISTED).contains(&self.top),
            "--top is {}",
            self.top,
            help("give a number from 1 to {}", Self::MOST_LISTED)
        );
        ensure!(
            (0.0..1.0).contains(&self.margin),
            "the memory margin must lie from 0% to under 100%",
            help("write it as in --margin 5%")
        );
        let mut base = self.base.clone();
        base.settings.check()?;
        ensure!(
            ![base.settings.batch, base.settings.seq].contains(&Some(Extent::Max)),
            "a search needs sizes that are numbers, not `max`",
            help("leave --batch out to have it searched, and give --seq a length")
        );
        if base.settings.train && simulator.model(&base.model)?.architecture.is_some() {
            // The default would follow the plan, and plans are to be compared on one stack.
            base.settings.runtime.get_or_insert_with(|| "megatron".to_owned());
        }
        if self.clusters.is_empty() {
            Ok(vec![base])
        } else {
            self.clusters.iter().map(|spec| base.clone().with("cluster", spec)).collect()
        }
    }
}

/// What is known of a plan before its full report.
#[derive(Debug, Clone, Copy)]
struct Prospect {
    /// Its score, or a lower bound on it.
    score: f64,
    is_simulated: bool,
    /// No allocator needs less.
    required_bytes: u64,
    capacity_bytes: Option<u64>,
}

/// Watches a search, and may end it early.
pub(crate) struct Watch<'a> {
    /// Gets the number of plans, after each of them.
    pub advance: &'a (dyn Fn(usize) + Sync),
    pub stop: &'a AtomicBool,
}

struct Searcher<'a> {
    simulator: &'a Simulator,
    search: &'a Search,
    bases: Vec<Scenario>,
    /// What a second of each cluster counts for.
    weights: Vec<f64>,
    candidates: Vec<Candidate>,
}

impl Simulator {
    /// Finds the best plans on rayon's threads. That no plan fits is an answer with no `plans`, not an error.
    pub fn search(&self, search: &Search) -> Result<SearchReport> {
        self.search_watched(search, &Watch { advance: &|_| {}, stop: &AtomicBool::new(false) })
    }

    pub(crate) fn search_watched(&self, search: &Search, watch: &Watch<'_>) -> Result<SearchReport> {
        let bases = search.bases(self)?;
        let spaces: Vec<Space> =
            bases.iter().enumerate().map(|(index, base)| Space::new(self, base, index)).collect::<Result<_>>()?;
        let count: usize = spaces.iter().map(Space::count).sum();
        ensure!(
            count <= Search::MOST_PLANS,
            "the search has {} plans, and takes at most {}",
            show::grouped(count as u64),
            show::grouped(Search::MOST_PLANS as u64),
            help("fix some choices, such as --batch or --cp, or give fewer clusters")
        );
        let mut candidates = Vec::with_capacity(count);
        spaces.iter().for_each(|space| space.add_to(&mut candidates));
        candidates.sort_unstable();
        if candidates.is_empty() {
            // The given flags leave no plan, and a run says why.
            self.evaluate(&bases[0])?;
        }
        let weights = bases.iter().map(|base| self.weight(base, search.objective)).collect::<Result<_>>()?;
        Searcher { simulator: self, search, bases, weights, candidates }.run(watch)
    }

    fn weight(&self, base: &Scenario, objective: Objective) -> Result<f64> {
        let cluster = self.cluster(&mut base.settings.clone())?;
        let (main, by_time) = (cluster.main(), objective == Objective::Time);
        ensure!(
            by_time || main.device.price_per_hour.is_some(),
            "{} has no price to rank by",
            main.device.name,
            help("add --price, or use --objective time")
        );
        Ok(main.device.price_per_hour.filter(|_| !by_time).map_or(1.0, |price| price * main.count as f64 / 3600.0))
    }
}

impl Searcher<'_> {
    fn scenario(&self, index: usize) -> Scenario {
        let candidate = self.candidates[index];
        candidate.scenario(&self.bases[candidate.cluster])
    }

    /// Without a global batch, plans do different amounts of work in a step. Only latency is still comparable.
    fn is_per_sample(&self) -> bool {
        let settings = &self.search.base.settings;
        settings.global_batch.is_none() && (settings.train || self.search.objective == Objective::Cost)
    }

    fn score(&self, index: usize, seconds: f64, samples: Option<f64>) -> f64 {
        seconds * self.weights[self.candidates[index].cluster]
            / samples.filter(|_| self.is_per_sample()).unwrap_or(1.0).max(1.0)
    }

    fn score_of(&self, index: usize, report: &Report) -> f64 {
        self.score(
            index,
            report.step_seconds,
            report.samples_per_second.map(|rate| (rate * report.step_seconds).round()),
        )
    }

    fn leaves_margin(&self, required_bytes: u64, capacity_bytes: Option<u64>) -> bool {
        capacity_bytes.is_none_or(|capacity| required_bytes as f64 <= capacity as f64 * (1.0 - self.search.margin))
    }

    fn prospect(&self, index: usize, simulates: bool) -> Result<Prospect> {
        let scenario = self.scenario(index);
        if !scenario.settings.train {
            let report = self.simulator.evaluate(&scenario)?.report;
            let (required_bytes, capacity_bytes) =
                report.fullest_device().map_or((0, None), |device| device.need_and_room());
            return Ok(Prospect {
                score: self.score_of(index, &report),
                is_simulated: true,
                required_bytes,
                capacity_bytes,
            });
        }
        let step = self.simulator.training_step(&scenario)?;
        let capacity_bytes = step.setup.cluster.main().device.memory;
        let required_bytes = step.least_required_bytes(capacity_bytes.unwrap_or(u64::MAX));
        let time = match simulates {
            true => step.time()?.seconds(),
            false if self.leaves_margin(required_bytes, capacity_bytes) => step.least_time().seconds(),
            false => f64::INFINITY,
        };
        Ok(Prospect {
            score: self.score(index, time, step.samples()),
            is_simulated: simulates,
            required_bytes,
            capacity_bytes,
        })
    }

    fn run(&self, watch: &Watch<'_>) -> Result<SearchReport> {
        let (search, count) = (self.search, self.candidates.len());
        let look = |index: usize| {
            let prospect = (!watch.stop.load(Ordering::Relaxed)).then(|| self.prospect(index, search.is_exhaustive));
            (watch.advance)(count);
            prospect
        };
        let looked: Vec<Option<Result<Prospect>>> = (0..count).into_par_iter().map(look).collect();
        let buildable = || {
            looked.iter().enumerate().filter_map(|(index, prospect)| Some((index, *prospect.as_ref()?.as_ref().ok()?)))
        };
        if let (None, Some(Err(error))) = (buildable().next(), looked.iter().flatten().next()) {
            return Err(error.clone());
        }
        let mut evaluated = buildable().filter(|(_, prospect)| prospect.is_simulated).count();
        let roomy =
            buildable().filter(|(_, prospect)| self.leaves_margin(prospect.required_bytes, prospect.capacity_bytes));
        // The bits of a number that is not negative sort as the number does. At one score, a bound comes first.
        let entry =
            |(index, prospect): (usize, Prospect)| Reverse((prospect.score.to_bits(), prospect.is_simulated, index));
        let (mut queue, mut found): (BinaryHeap<_>, Vec<(usize, Report)>) = (roomy.map(entry).collect(), Vec::new());
        while let Some(&Reverse((_, is_simulated, _))) = queue.peek().filter(|_| found.len() < search.top) {
            let is_stopped = watch.stop.load(Ordering::Relaxed);
            let (mut round, size) =
                (Vec::new(), if is_simulated || is_stopped { search.top - found.len() } else { ROUND });
            while let Some(&Reverse((_, depth, index))) = queue.peek().filter(|_| round.len() < size)
                && (depth == is_simulated || is_stopped)
            {
                round.push(index);
                evaluated += usize::from(!depth);
                queue.pop();
            }
            if is_simulated || is_stopped {
                // A step too long to report is no plan.
                let reports: Vec<_> = round
                    .into_par_iter()
                    .filter_map(|index| Some((index, self.simulator.evaluate(&self.scenario(index)).ok()?.report)))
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
                let prospects: Vec<Result<_>> =
                    round.into_par_iter().map(|index| Ok((index, self.prospect(index, true)?))).collect();
                queue.extend(prospects.into_iter().collect::<Result<Vec<_>>>()?.into_iter().map(entry));
            }
        }

        let fullness =
            |prospect: &Prospect| prospect.required_bytes as f64 / prospect.capacity_bytes.unwrap_or(1) as f64;
        let nearest = buildable().filter(|_| found.is_empty()).min_by(|a, b| fullness(&a.1).total_cmp(&fullness(&b.1)));
        Ok(SearchReport {
            format: FormatVersion::default(),
            objective: search.objective,
            per_sample: self.is_per_sample(),
            memory_margin: search.margin,
            candidates: buildable().count() as u64,
            evaluated: evaluated as u64,
            interrupted: watch.stop.load(Ordering::Relaxed),
            nearest: nearest.map(|(index, Prospect { required_bytes, capacity_bytes, .. })| NearestPlan {
                args: self.scenario(index).args(),
                required_bytes,
                capacity_bytes,
            }),
            plans: self.rank(found),
        })
    }

    fn rank(&self, mut found: Vec<(usize, Report)>) -> Vec<RankedPlan> {
        found.sort_by(|a, b| self.score_of(a.0, &a.1).total_cmp(&self.score_of(b.0, &b.1)));
        let best = found.first().map_or(0.0, |(index, report)| self.score_of(*index, report));
        let ranked = found.into_iter().enumerate().map(|(place, (index, report))| {
            let behind = if best > 0.0 { self.score_of(index, &report) / best - 1.0 } else { 0.0 };
            RankedPlan { args: self.scenario(index).args(), behind, near_tie: place > 0 && behind <= NEAR_TIE, report }
        });
        ranked.collect()
    }
}
