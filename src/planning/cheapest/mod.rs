//! The cheapest deployment that meets the limits: over devices, layouts, pools and numbers of replicas.

mod frontier;
mod searcher;
mod sizing;

use rayon::prelude::*;

use self::frontier::{Candidate, Goal};
use self::searcher::{Found, Offer, ServiceSearcher, Trial};
use self::sizing::Shortfall;
use super::Watch;
use crate::cluster::{DeviceKind, catalogue};
use crate::error::{Result, ensure};
use crate::names::distinct;
use crate::report::{Evidence, Reach, RejectedDevice, ServingPlan, ServingPlans};
use crate::serving::{Arrivals, Deployment, Layout, Service};
use crate::simulator::Simulator;

/// Split pools are tried on this many of the cheapest devices.
const SPLIT_OFFERS: usize = 3;

/// A service whose devices, layout and replicas are left open, as `dryfit serving --cheapest` takes it. `tp`, `pp` and
/// `ep` stay fixed where they are given.
///
/// ```
/// use dryfit::{Scenario, Service, ServiceSearch, Simulator};
///
/// let service = Service::new(Scenario::new("gpt2")).with("prompt", 64)?.with("output", 8)?.with("concurrency", 4)?;
/// let found = Simulator::new().cheapest_service(&ServiceSearch::new(service).cluster("2xt4").top(1))?;
/// assert!(found.plans[0].args.contains(&"1xt4".to_owned()));
/// # Ok::<(), dryfit::Error>(())
/// ```
#[derive(Debug, Clone, PartialEq)]
pub struct ServiceSearch {
    service: Service,
    clusters: Vec<String>,
    top: usize,
    is_exhaustive: bool,
}

impl ServiceSearch {
    /// Looks for the ten cheapest plans, on the scenario's cluster or else on every GPU that has a price.
    pub fn new(service: Service) -> Self {
        Self {
            service,
            clusters: Vec::new(),
            top: 10,
            is_exhaustive: false,
        }
    }

    /// Adds a device to choose from. A count, as in `16xh100-sxm`, is the most that can be had.
    pub fn cluster(mut self, spec: &str) -> Self {
        self.clusters.push(spec.to_owned());
        self
    }

    /// Lists this many plans.
    pub fn top(self, top: usize) -> Self {
        Self { top, ..self }
    }

    /// Simulates every layout, even one whose least rent rules it out.
    pub fn exhaustive(self, is_exhaustive: bool) -> Self {
        Self { is_exhaustive, ..self }
    }
}

/// What was tried on one kind of device.
struct Tried<'a> {
    offer: Offer<'a>,
    trials: Vec<Trial>,
    evaluated: u64,
    /// No layout was left untried.
    is_complete: bool,
}

impl<'a> Tried<'a> {
    /// A deeper pipeline is of interest only if it takes fewer devices than any shallower plan.
    fn rivalled(&self, layout: Layout) -> Offer<'a> {
        self.offer.below(
            self.trials
                .iter()
                .filter(|trial| trial.layout.pipeline < layout.pipeline),
        )
    }

    fn listed(&self) -> impl Iterator<Item = (Layout, &Found)> {
        let found = self
            .trials
            .iter()
            .filter_map(|trial| Some((trial.layout, trial.found.as_ref().ok()?)));
        found.filter(|(layout, found)| found.devices <= self.rivalled(*layout).most_devices)
    }

    fn least_rent(&self) -> f64 {
        let least = self.trials.iter().filter_map(Trial::devices).min();
        least.map_or(f64::INFINITY, |devices| self.offer.price * devices as f64)
    }

    fn rejection(&self) -> Option<RejectedDevice> {
        let shortfalls = self.trials.iter().filter_map(|trial| trial.found.as_ref().err());
        let nearest = shortfalls.fold(&Shortfall::Devices, |a, b| if b > a { b } else { a });
        (self.is_complete && self.trials.iter().all(|trial| trial.found.is_err())).then(|| RejectedDevice {
            cluster: self.offer.spec.to_owned(),
            reason: self.offer.explain(nearest.clone()),
        })
    }
}

impl Simulator {
    /// Searches for the cheapest ways to serve a load within its limits.
    pub fn cheapest_service(&self, search: &ServiceSearch) -> Result<ServingPlans> {
        self.cheapest_service_watched(search, &Watch::none())
    }

    /// Once stopped, it ranks the layouts that it has tried.
    pub(crate) fn cheapest_service_watched(&self, search: &ServiceSearch, watch: &Watch<'_>) -> Result<ServingPlans> {
        let service = &search.service;
        ensure!(search.top > 0, "--top cannot be 0", help("give 1 or more"));
        ensure!(
            !service.options.splits_pools(),
            "the search chooses the pools",
            help("drop the --prefill flags, or --cheapest")
        );
        let mut searcher = ServiceSearcher {
            simulator: self,
            service,
            load: self.load(service)?,
            weights: 0,
            top: search.top,
            is_exhaustive: search.is_exhaustive,
            watch,
        };
        ensure!(
            !matches!(searcher.load.arrivals, Arrivals::Highest(_) | Arrivals::Burst(_)),
            "this load grows with the cluster, so no cluster is the cheapest for it",
            help("give --rate a number, or --concurrency, or --requests")
        );
        let mut tried = searcher.offers(&search.clusters)?;
        searcher.weights = searcher.whole_weights(tried.first().map(|tried| &tried.offer))?;
        let mut open = searcher.candidates(&tried)?;
        searcher.try_all(&mut open, &mut tried)?;
        let plans = searcher.cheapest_plans(&tried)?;
        let best_measured = searcher.best_measured(&plans, &mut open, &mut tried)?;
        open.iter().for_each(|left| tried[left.offer].is_complete = false);
        Ok(ServingPlans {
            model: self.sources.model_of(&service.scenario)?.name.clone(),
            load: searcher.load.describe(searcher.load.arrivals),
            evaluated: tried.iter().map(|tried| tried.evaluated).sum(),
            interrupted: watch.is_stopped(),
            plans,
            best_measured,
            rejected: tried.iter().filter_map(Tried::rejection).collect(),
            ..ServingPlans::default()
        })
    }
}

impl<'a> ServiceSearcher<'a> {
    /// Each of the `clusters`; with none, the service's own, or else every GPU that has a price.
    fn offers(&self, clusters: &'a [String]) -> Result<Vec<Tried<'a>>> {
        let own = self
            .service
            .scenario
            .settings
            .cluster
            .as_deref()
            .filter(|_| clusters.is_empty());
        let mut specs = distinct(clusters.iter().map(String::as_str).chain(own));
        if specs.is_empty() {
            let gpus = catalogue::priced().filter(|entry| entry.kind == Some(DeviceKind::Gpu));
            specs.extend(gpus.filter_map(|entry| entry.name.as_deref()));
        }
        let untried = |spec| {
            Ok(Tried {
                offer: self.offer(spec)?,
                trials: Vec::new(),
                evaluated: 0,
                is_complete: true,
            })
        };
        specs.into_iter().map(untried).collect()
    }

    /// Split pools come early, since they are often the cheapest, and so rule out the most.
    fn try_all<'s>(&'s self, open: &mut Vec<Candidate<'s>>, tried: &mut [Tried<'_>]) -> Result<()> {
        if let Some(rate) = self.split_rate() {
            self.pursue(Goal::Parts, open, tried)?;
            let mut promising: Vec<&mut Tried<'_>> = tried
                .iter_mut()
                .filter(|tried| tried.trials.iter().any(Trial::is_promising))
                .collect();
            promising.sort_by(|a, b| a.least_rent().total_cmp(&b.least_rent()));
            for tried in promising.into_iter().take(SPLIT_OFFERS) {
                for (trial, evaluated) in self.try_splits(tried, rate)? {
                    tried.trials.push(trial);
                    tried.evaluated += evaluated;
                }
            }
        }
        self.pursue(Goal::Listing, open, tried)
    }

    /// `None` if it misses a limit after all: it was sized from one unit, and the whole may differ in its links or its
    /// settings.
    fn plan_of(&self, Found { service, findings, .. }: &Found) -> Result<Option<ServingPlan>> {
        let deployment = Deployment::new(self.simulator, service, &self.load)?;
        let report = deployment.report(self.simulator, service, findings.as_ref())?;
        Ok(report.meets_limits.then(|| ServingPlan {
            report,
            args: service.args(),
        }))
    }

    fn cheapest_plans(&self, tried: &[Tried<'_>]) -> Result<Vec<ServingPlan>> {
        let mut plans = first_some(&by_rent(tried.iter()), self.top, |(_, found)| self.plan_of(found))?;
        // Of plans at one price, the one with the most room to spare comes first.
        let room = |plan: &ServingPlan| plan.report.capacity_requests_per_second;
        plans.sort_by(|a, b| rent_of(a).total_cmp(&rent_of(b)).then(room(b).total_cmp(&room(a))));
        Ok(plans)
    }

    /// Steps that are some times as long take about as many times the devices.
    fn best_measured<'s>(
        &'s self,
        plans: &[ServingPlan],
        open: &mut Vec<Candidate<'s>>,
        tried: &mut [Tried<'_>],
    ) -> Result<Option<ServingPlan>> {
        let is_measured = |plan: &ServingPlan| plan.report.evidence == Evidence::Measured;
        let reach = |best: &ServingPlan| Reach::of(best.report.evidence, rent_of(best), best.report.step_high_ratio);
        let Some(reach @ Reach { most }) = plans.first().and_then(reach) else {
            return Ok(None);
        };
        if let Some(listed) = plans.iter().find(|plan| is_measured(plan)) {
            return Ok(reach
                .admits(listed.report.evidence, rent_of(listed))
                .then(|| listed.clone()));
        }
        self.pursue(Goal::Measured(most), open, tried)?;
        for (rent, found) in by_rent(tried.iter().filter(|tried| tried.offer.is_measured)) {
            if rent > most || self.watch.is_stopped() {
                break;
            }
            if let Some(plan) = self.plan_of(found)?.filter(is_measured) {
                return Ok(Some(plan));
            }
        }
        Ok(None)
    }
}

/// The first `count` values that `make` gives. It is asked for no more items than that takes.
fn first_some<T: Sync, V: Send>(
    mut items: &[T],
    count: usize,
    make: impl Fn(&T) -> Result<Option<V>> + Sync,
) -> Result<Vec<V>> {
    let mut values = Vec::new();
    while values.len() < count && !items.is_empty() {
        let (next, rest) = items.split_at(items.len().min(count - values.len()));
        for made in next.par_iter().map(&make).collect::<Vec<_>>() {
            values.extend(made?);
        }
        items = rest;
    }
    Ok(values)
}

fn rent_of(plan: &ServingPlan) -> f64 {
    plan.report.dollars_per_hour.unwrap_or(0.0)
}

/// In an order that does not depend on when each was found.
fn by_rent<'t>(tried: impl Iterator<Item = &'t Tried<'t>>) -> Vec<(f64, &'t Found)> {
    let mut all = Vec::new();
    for tried in tried {
        let mut own: Vec<_> = tried.listed().collect();
        own.sort_by_key(|&(layout, _)| (layout.pipeline, layout));
        all.extend(
            own.into_iter()
                .map(|(_, found)| (tried.offer.price * found.devices as f64, found)),
        );
    }
    all.sort_by(|a, b| a.0.total_cmp(&b.0));
    all
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_plan_that_is_dropped_gives_its_place_to_the_next() {
        let even = |number: &u64| {
            assert!(*number <= 4, "no more are needed");
            Ok(number.is_multiple_of(2).then_some(*number))
        };
        assert_eq!(first_some(&[1, 2, 3, 4, 5, 6], 2, even), Ok(vec![2, 4]));
        assert_eq!(first_some(&[1, 2, 3], 2, even), Ok(vec![2]));
    }
}
