//! The search for the best parallel plan.

mod family;
mod measured;
mod searcher;
mod shortlist;
mod space;
#[cfg(test)]
mod tests;

use self::searcher::Searcher;
use self::space::Space;
use super::Watch;
use crate::error::{Result, ensure};
use crate::report::{Objective, SearchReport};
use crate::scenario::{Extent, Scenario};
use crate::simulator::Simulator;
use crate::units::show;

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
    const MOST_PLANS: usize = 2_000_000;
    /// Up to this many plans are all compiled. Beyond, rough bounds make a shortlist.
    const MOST_COMPILED: usize = 2000;
    /// The most plans in its answer.
    const MOST_LISTED: usize = 1000;

    /// Looks for the five fastest plans that leave 5% of memory free, on the scenario's own cluster.
    pub fn new(base: Scenario) -> Self {
        Self {
            base,
            clusters: Vec::new(),
            objective: Objective::Time,
            top: 5,
            margin: 0.05,
            is_exhaustive: false,
        }
    }

    /// Adds a cluster to choose from. These replace the scenario's own.
    pub fn cluster(mut self, spec: &str) -> Self {
        self.clusters
            .extend(self.clusters.iter().all(|known| known != spec).then(|| spec.to_owned()));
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
    fn bases(&self) -> Result<Vec<Scenario>> {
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
        let base = self.base.clone();
        base.settings.check()?;
        ensure!(
            ![base.settings.batch, base.settings.seq].contains(&Some(Extent::Max)),
            "a search needs sizes that are numbers, not `max`",
            help("leave --batch out to have it searched, and give --seq a length")
        );
        if self.clusters.is_empty() {
            Ok(vec![base])
        } else {
            self.clusters
                .iter()
                .map(|spec| base.clone().with("cluster", spec))
                .collect()
        }
    }
}

impl Simulator {
    /// Finds the best plans on rayon's threads. That no plan fits is an answer with no `plans`, not an error.
    pub fn search(&self, search: &Search) -> Result<SearchReport> {
        self.search_watched(search, &Watch::none())
    }

    pub(crate) fn search_watched(&self, search: &Search, watch: &Watch<'_>) -> Result<SearchReport> {
        let mut found = self.searcher(search)?.run(watch)?;
        found.best_measured = self.best_measured_plan(search, &found);
        Ok(found)
    }

    fn searcher<'a>(&'a self, search: &'a Search) -> Result<Searcher<'a>> {
        let bases = search.bases()?;
        let spaces: Vec<Space> = bases
            .iter()
            .enumerate()
            .map(|(index, base)| Space::new(self, base, index))
            .collect::<Result<_>>()?;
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
        debug_assert!(candidates.is_sorted());
        if candidates.is_empty() {
            // The given flags leave no plan, and a run says why.
            self.evaluate(&bases[0])?;
        }
        let weights = bases
            .iter()
            .map(|base| self.weight(base, search.objective))
            .collect::<Result<_>>()?;
        let is_large = count > Search::MOST_COMPILED && !search.is_exhaustive;
        Ok(Searcher {
            simulator: self,
            search,
            bases,
            weights,
            candidates,
            makes_shortlist: is_large && spaces.iter().all(|space| space.has_rough_bounds),
            simulated: Default::default(),
            reports: Default::default(),
        })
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
        Ok(main
            .device
            .price_per_hour
            .filter(|_| !by_time)
            .map_or(1.0, |price| price * main.count as f64 / 3600.0))
    }
}
