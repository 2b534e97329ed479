//! The cheapest deployment that meets the limits: over devices, layouts and numbers of replicas.

use rayon::prelude::*;

use super::Watch;
use crate::cluster::{DeviceKind, catalogue, least_common_multiple, resized, split_count};
use crate::error::{Located, Result, ensure};
use crate::names::distinct;
use crate::report::{Limit, RejectedDevice, ServingPlan, ServingPlans};
use crate::scenario::{Settings, layout};
use crate::serving::{Arrivals, Deployment, Load, Measurement, Service};
use crate::simulator::Simulator;
use crate::units::show;

/// For a cluster that is given without a count.
const MOST_DEVICES: u64 = 1 << 16;
/// Nearer to the capacity, a queue takes longer to settle than the simulation runs.
const MOST_UTILIZATION: f64 = 0.95;
const PIPELINES: [u64; 4] = [2, 4, 8, 16];

/// One kind of device on offer.
struct Offer<'a> {
    spec: &'a str,
    /// Devices that are only rented together.
    per_instance: u64,
    most_devices: u64,
    per_node: u64,
    price: f64,
}

#[derive(Debug, Clone, Copy)]
struct ReplicaLayout {
    tensor: u64,
    pipeline: u64,
    expert: u64,
}

impl Offer<'_> {
    /// The devices that cannot be added or taken away one by one.
    fn unit(&self, layout: ReplicaLayout) -> u64 {
        let replica = layout.tensor.max(layout.expert).saturating_mul(layout.pipeline);
        least_common_multiple(replica, self.per_instance)
    }
}

/// Why a layout fails. Those that get further come later.
#[derive(Debug, Clone, PartialEq, PartialOrd)]
enum Shortfall {
    Devices,
    Memory,
    Length,
    Capacity,
    /// With the ratio of the limit to the latency.
    Limits(f64, String),
}

struct Trial {
    /// The fewest devices that meet the limits.
    found: Result<u64, Shortfall>,
    evaluated: u64,
}

struct ServiceSearcher<'a> {
    simulator: &'a Simulator,
    service: &'a Service,
    load: Load,
    watch: &'a Watch<'a>,
}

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
}

impl ServiceSearch {
    /// Looks for the ten cheapest plans, on the scenario's cluster or else on every GPU that has a price.
    pub fn new(service: Service) -> Self {
        Self {
            service,
            clusters: Vec::new(),
            top: 10,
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
}

impl Simulator {
    /// Searches for the cheapest ways to serve a load within its limits.
    pub fn cheapest_service(&self, search: &ServiceSearch) -> Result<ServingPlans> {
        self.cheapest_service_watched(search, &Watch::none())
    }

    /// Once stopped, it ranks the layouts that it has tried.
    pub(crate) fn cheapest_service_watched(&self, search: &ServiceSearch, watch: &Watch<'_>) -> Result<ServingPlans> {
        let (service, clusters, top) = (&search.service, &search.clusters, search.top);
        ensure!(top > 0, "--top cannot be 0", help("give 1 or more"));

        let search = ServiceSearcher {
            simulator: self,
            service,
            load: self.load(service)?,
            watch,
        };
        let own = service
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
        let offers = specs
            .into_iter()
            .map(|spec| search.offer(spec))
            .collect::<Result<Vec<_>>>()?;
        let trials = offers
            .par_iter()
            .map(|offer| {
                let trials = search.try_offer(offer);
                let is_complete = !watch.is_stopped();
                (watch.advance)(offers.len());
                (trials, is_complete)
            })
            .collect::<Vec<_>>();

        let (model, load) = (
            self.sources.model_of(&service.scenario)?.name.clone(),
            search.load.describe(),
        );
        let (mut answer, mut found) = (
            ServingPlans {
                model,
                load,
                interrupted: watch.is_stopped(),
                ..ServingPlans::default()
            },
            Vec::new(),
        );
        for (offer, (trials, is_complete)) in offers.iter().zip(trials) {
            let trials = trials?;
            answer.evaluated += trials.iter().map(|(_, trial)| trial.evaluated).sum::<u64>();
            found.extend(
                trials
                    .iter()
                    .filter_map(|(layout, trial)| Some((offer, *layout, *trial.found.as_ref().ok()?))),
            );
            if is_complete && trials.iter().all(|(_, trial)| trial.found.is_err()) {
                let nearest = trials
                    .into_iter()
                    .filter_map(|(_, trial)| trial.found.err())
                    .fold(Shortfall::Devices, |a, b| if b > a { b } else { a });
                answer.rejected.push(RejectedDevice {
                    cluster: offer.spec.to_owned(),
                    reason: offer.explain(nearest),
                });
            }
        }
        let rent = |(offer, _, devices): &(&Offer<'_>, ReplicaLayout, u64)| offer.price * *devices as f64;
        found.sort_by(|a, b| rent(a).total_cmp(&rent(b)));
        let plan = |&(offer, layout, devices): &(&Offer<'_>, ReplicaLayout, u64)| {
            let service = search.service_on(offer, layout, devices)?;
            Ok(ServingPlan {
                report: Deployment::new(self, &service, &search.load)?.report(self, &service)?,
                args: service.args(),
            })
        };
        answer.plans = found[..top.min(found.len())]
            .par_iter()
            .map(plan)
            .collect::<Vec<_>>()
            .into_iter()
            .collect::<Result<_>>()?;
        // Of plans at one price, the one with the most room to spare comes first.
        let key = |plan: &ServingPlan| {
            (
                plan.report.dollars_per_hour.unwrap_or(0.0),
                -plan.report.capacity_requests_per_second,
            )
        };
        answer
            .plans
            .sort_by(|a, b| key(a).0.total_cmp(&key(b).0).then(key(a).1.total_cmp(&key(b).1)));
        Ok(answer)
    }
}

impl Offer<'_> {
    fn explain(&self, failure: Shortfall) -> String {
        match failure {
            Shortfall::Devices => format!(
                "the layout needs more than {} devices",
                show::grouped(self.most_devices)
            ),
            Shortfall::Memory => "no layout holds the model".to_owned(),
            Shortfall::Length => "no layout has cache for the longest request".to_owned(),
            Shortfall::Capacity => format!("{} devices cannot keep up", show::grouped(self.most_devices)),
            Shortfall::Limits(_, missed) => format!("at best, {missed}"),
        }
    }
}

impl ServiceSearcher<'_> {
    fn offer<'a>(&self, spec: &'a str) -> Result<Offer<'a>> {
        let mut settings = Settings {
            cluster: Some(spec.to_owned()),
            ..self.service.scenario.settings.clone()
        };
        let cluster = self.simulator.cluster(&mut settings)?;
        ensure!(
            cluster.members.len() == 1,
            "`{spec}` has several kinds of device",
            help("give --cluster once for each kind")
        );
        let price = cluster.main().device.price_per_hour.ok_or_else(|| {
            crate::error::error!(
                "this device has no price to compare",
                help("give --price, or `price_per_hour` in a cluster file")
            )
        });
        let (devices, per_instance) = (
            cluster.main().count,
            cluster.instance.map_or(1, |instance| instance.count),
        );
        let is_limited = split_count(spec.trim())?.0.is_some() || devices != per_instance;
        Ok(Offer {
            spec,
            per_instance,
            most_devices: if is_limited { devices } else { MOST_DEVICES },
            per_node: cluster.per_node(),
            price: price.at(|| format!("--cluster {spec}"))?,
        })
    }

    fn service_on(&self, offer: &Offer<'_>, layout: ReplicaLayout, devices: u64) -> Result<Service> {
        let mut service = self.service.clone();
        let (settings, above_one) = (&mut service.scenario.settings, |size: u64| {
            Some(size).filter(|&size| size != 1)
        });
        settings.cluster = Some(resized(offer.spec, devices)?);
        (settings.tp, settings.pp, settings.ep) = (
            above_one(layout.tensor),
            above_one(layout.pipeline),
            above_one(layout.expert),
        );
        Ok(service)
    }

    fn layouts(&self, offer: &Offer<'_>, pipeline: u64) -> Result<Vec<ReplicaLayout>> {
        let (model, given) = (
            self.simulator.sources.model_of(&self.service.scenario)?,
            &self.service.scenario.settings,
        );
        let Some(architecture) = &model.architecture else {
            return Ok(vec![ReplicaLayout {
                tensor: 1,
                pipeline,
                expert: 1,
            }]);
        };
        let labels = &architecture.labels;
        let tiles = |tensor: &u64| offer.per_node.is_multiple_of(*tensor);
        let mut layouts = Vec::new();
        for tensor in given.tp.map_or_else(
            || layout::tensor_sizes(labels).into_iter().filter(tiles).collect(),
            |size| vec![size],
        ) {
            // Whole experts lie on the tensor-parallel ranks, or on as much of a node as they fill.
            let spreads = |&size: &u64| size >= tensor && layout::spreads_experts(labels, size, tensor, size);
            let most = (1..=offer.per_node.min(labels.experts)).rev().find(spreads);
            let open = [1].into_iter().chain(Some(tensor).filter(spreads)).chain(most);
            let experts = given.ep.map_or_else(|| distinct(open), |size| vec![size]);
            layouts.extend(experts.into_iter().map(|expert| ReplicaLayout {
                tensor,
                pipeline,
                expert,
            }));
        }
        let is_possible = |layout: &ReplicaLayout| offer.unit(*layout) <= offer.most_devices;
        layouts.retain(|layout| is_possible(layout) && (given.pp.is_some() || pipeline <= architecture.layer_count()));
        Ok(layouts)
    }

    fn try_offer(&self, offer: &Offer<'_>) -> Result<Vec<(ReplicaLayout, Trial)>> {
        let pipelines = self
            .service
            .scenario
            .settings
            .pp
            .map_or_else(|| [1].into_iter().chain(PIPELINES).collect(), |size| vec![size]);
        let mut trials: Vec<(ReplicaLayout, Trial)> = Vec::new();
        for pipeline in pipelines {
            // A deeper pipeline is of interest only if it takes fewer devices than any plan so far.
            let fewest = trials.iter().filter_map(|(_, trial)| trial.found.clone().ok()).min();
            let offer = &Offer {
                most_devices: fewest.map_or(offer.most_devices, |devices| devices - 1),
                ..*offer
            };
            let layouts = self.layouts(offer, pipeline)?;
            for trial in layouts
                .par_iter()
                .filter(|_| !self.watch.is_stopped())
                .map(|&layout| Ok((layout, self.try_layout(offer, layout)?)))
                .collect::<Vec<Result<_>>>()
            {
                trials.push(trial?);
            }
        }
        Ok(trials)
    }

    fn try_layout(&self, offer: &Offer<'_>, layout: ReplicaLayout) -> Result<Trial> {
        let service = self.service_on(offer, layout, offer.unit(layout))?;
        let deployment = Deployment::new(self.simulator, &service, &self.load)?;
        let failed = |failure| {
            Ok(Trial {
                found: Err(failure),
                evaluated: 1,
            })
        };
        if !deployment.fits() {
            return failed(Shortfall::Memory);
        }
        if deployment.check_lengths().is_err() {
            return failed(Shortfall::Length);
        }
        let replicas = deployment.replicas();
        let (least, most) = self.bounds(
            deployment.schedulers(replicas),
            deployment.capacity(replicas)?,
            offer.most_devices / offer.unit(layout),
        );
        if least > most {
            return failed(Shortfall::Capacity);
        }
        let mut evaluated = 0;
        let found = fewest(least, most, |units| {
            evaluated += 1;
            deployment.simulate(units * replicas).map(|measured| failure(&measured))
        })?;
        Ok(Trial {
            found: found.map(|units| units * offer.unit(layout)),
            evaluated,
        })
    }

    /// Fewer units than the first are overloaded, and more than the second would stand idle.
    fn bounds(&self, schedulers: u64, capacity: f64, available: u64) -> (u64, u64) {
        let (least, useful) = match self.load.arrivals {
            Arrivals::Rate(rate) => ((rate / (capacity * MOST_UTILIZATION)).ceil() as u64, u64::MAX),
            Arrivals::Clients(clients) => (
                clients.div_ceil(schedulers * Deployment::MOST_CLIENTS),
                clients.div_ceil(schedulers),
            ),
            Arrivals::Replay => (1, (self.load.rows.len() as u64).div_ceil(schedulers)),
        };
        (least.max(1), available.min(useful))
    }
}

fn failure(measured: &Measurement) -> Option<Shortfall> {
    let room = |limit: &Limit| limit.limit_seconds / limit.seconds;
    match measured
        .limits
        .iter()
        .filter(|limit| !limit.is_met)
        .min_by(|a, b| room(a).total_cmp(&room(b)))
    {
        _ if measured.is_overloaded => Some(Shortfall::Capacity),
        worst => worst.map(|limit| Shortfall::Limits(room(limit), limit.describe())),
    }
}

/// The least count that does not fail, taking it that more never do worse. The answer is usually near `least`.
fn fewest<F>(least: u64, most: u64, mut failure: impl FnMut(u64) -> Result<Option<F>>) -> Result<Result<u64, F>> {
    if let Some(failure) = failure(most)? {
        return Ok(Err(failure));
    }
    let (mut low, mut high, mut stride) = (least, most, least.div_ceil(4));
    while low < high {
        let count = (low + stride - 1).min(low.midpoint(high));
        match failure(count)? {
            Some(_) => (low, stride) = (count + 1, stride * 2),
            None => high = count,
        }
    }
    Ok(Ok(high))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn finds_the_first_count_that_passes() {
        for (least, needed) in [(1, 1), (1, 2), (3, 77), (40, 41), (40, 1000), (1000, 1000)] {
            assert_eq!(
                fewest(least, 1000, |count| Ok((count < needed).then_some(()))),
                Ok(Ok(needed))
            );
        }
        assert_eq!(fewest(1, 1000, |count| Ok(Some(count))), Ok(Err(1000)));
    }
}
