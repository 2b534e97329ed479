//! The layouts that are tried on one kind of device.

use rayon::prelude::*;

use super::Tried;
use super::sizing::{Shortfall, Sizer};
use crate::cluster::{least_common_multiple, resized, split_count};
use crate::error::{Located, Result, ensure, error};
use crate::evidence::Record;
use crate::names::distinct;
use crate::planning::Watch;
use crate::scenario::{Settings, layout, splits_layers};
use crate::serving::{Arrivals, Deployment, Findings, Layout, Load, Service, Size};
use crate::simulator::Simulator;
use crate::units::show;

/// For a cluster that is given without a count.
const MOST_DEVICES: u64 = 1 << 16;
const MOST_STAGES: u64 = 16;
/// Split pools are made of this many of a device's best layouts.
pub const SPLIT_LAYOUTS: usize = 2;
/// A context that has to be given is rounded to a multiple of this, where the cache allows.
const ROUND_CONTEXT: u64 = 1024;

/// One kind of device on offer.
#[derive(Clone, Copy)]
pub struct Offer<'a> {
    pub spec: &'a str,
    /// Devices that are only rented together.
    per_instance: u64,
    pub most_devices: u64,
    per_node: u64,
    memory: Option<u64>,
    /// The runtime that serves on it makes one pipeline of all devices, unless it is told otherwise.
    splits_layers: bool,
    pub price: f64,
    /// Whole runs of some kind were measured on it.
    pub is_measured: bool,
}

pub struct Found {
    pub service: Service,
    pub devices: u64,
    pub findings: Option<Findings>,
}

pub struct Trial {
    pub layout: Layout,
    /// The fewest devices that meet the limits.
    pub found: Result<Found, Shortfall>,
}

impl Trial {
    pub fn devices(&self) -> Option<u64> {
        self.found.as_ref().ok().map(|found| found.devices)
    }

    /// More devices, or another division of them, might meet the limits.
    pub fn is_promising(&self) -> bool {
        matches!(self.found, Ok(_) | Err(Shortfall::Limits(..)))
    }
}

pub struct ServiceSearcher<'a> {
    pub simulator: &'a Simulator,
    pub service: &'a Service,
    pub load: Load,
    /// The bytes that the devices of any replica hold together, at least.
    pub weights: u64,
    pub top: usize,
    /// It skips no layout by a bound.
    pub is_exhaustive: bool,
    pub watch: &'a Watch<'a>,
}

impl Offer<'_> {
    /// The devices that cannot be added or taken away one by one.
    pub fn unit(&self, layout: Layout) -> u64 {
        least_common_multiple(layout.devices(), self.per_instance)
    }

    /// With fewer devices than any of these trials takes.
    pub fn below<'t>(&self, trials: impl Iterator<Item = &'t Trial>) -> Self {
        let fewest = trials.filter_map(Trial::devices).min();
        Self {
            most_devices: fewest.map_or(self.most_devices, |devices| devices - 1),
            ..*self
        }
    }

    pub fn explain(&self, failure: Shortfall) -> String {
        match failure {
            Shortfall::Devices => format!(
                "the layout needs more than {} devices",
                show::grouped(self.most_devices)
            ),
            Shortfall::Refused(refusal) => refusal,
            Shortfall::Memory => "no layout holds the model".to_owned(),
            Shortfall::Length => "no layout has KV cache for the longest request".to_owned(),
            Shortfall::Capacity => format!("{} devices cannot keep up", show::grouped(self.most_devices)),
            Shortfall::Limits(_, missed) => format!("at best, {missed}"),
        }
    }
}

fn above_one(size: u64) -> Option<u64> {
    Some(size).filter(|&size| size != 1)
}

impl ServiceSearcher<'_> {
    pub fn offer<'a>(&self, spec: &'a str) -> Result<Offer<'a>> {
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
            error!(
                "this device has no price to compare",
                help("give --price, or `price_per_hour` in a cluster file")
            )
        });
        let (devices, per_instance) = (
            cluster.main().count,
            cluster.instance.map_or(1, |instance| instance.count),
        );
        let sources = &self.simulator.sources;
        let model = sources.model_of(&self.service.scenario)?;
        let is_limited = split_count(spec.trim())?.0.is_some() || devices != per_instance;
        Ok(Offer {
            spec,
            per_instance,
            most_devices: if is_limited { devices } else { MOST_DEVICES },
            per_node: cluster.per_node(),
            is_measured: Record::built_in()
                .setups
                .iter()
                .any(|setup| setup.device == cluster.main().device.name),
            memory: cluster.main().device.memory,
            splits_layers: self.load.generates && splits_layers(sources, &model, &cluster, &settings)?,
            price: price.at(|| format!("--cluster {spec}"))?,
        })
    }

    fn service_on(&self, offer: &Offer<'_>, layout: Layout, devices: u64) -> Result<Service> {
        let mut service = self.service.clone();
        let settings = &mut service.scenario.settings;
        settings.cluster = Some(resized(offer.spec, devices)?);
        [settings.tp, settings.pp, settings.ep] = [layout.tensor, layout.pipeline, layout.expert].map(above_one);
        if offer.splits_layers {
            settings.pp = Some(layout.pipeline);
        }
        Ok(service)
    }

    /// Gives the service a context with which the engine starts, if it would not with its own.
    fn launchable(&self, mut service: Service, sizer: Sizer<'_>, devices: u64) -> Found {
        if let Some(held) = sizer.deployment.launchable_context() {
            let length = self.load.longest().length();
            service.scenario.settings.max_model_len =
                Some(length.next_multiple_of(ROUND_CONTEXT).min(held).max(length));
        }
        Found {
            service,
            devices,
            findings: sizer.findings,
        }
    }

    fn sizer<'a>(&'a self, deployment: &'a Deployment<'a>) -> Result<Sizer<'a>, Shortfall> {
        let is_fixed = self.service.scenario.settings.max_model_len.is_some();
        let longest = if is_fixed {
            u64::MAX
        } else {
            self.load.longest().length()
        };
        let sizer = Sizer::new(deployment, &self.load)?;
        if deployment.launchable_context().is_some_and(|held| held < longest) {
            Err(Shortfall::Length)
        } else {
            Ok(sizer)
        }
    }

    fn layouts(&self, offer: &Offer<'_>, pipeline: u64) -> Result<Vec<Layout>> {
        let (model, given) = (
            self.simulator.sources.model_of(&self.service.scenario)?,
            &self.service.scenario.settings,
        );
        let Some(architecture) = model.architecture.as_ref().filter(|_| self.load.generates) else {
            let single = Layout::new(given.tp.unwrap_or(1), None, None, pipeline);
            return Ok(Vec::from_iter((pipeline == given.pp.unwrap_or(1)).then_some(single)));
        };
        let (labels, attention) = (&architecture.labels, self.service.options.attention_dp);
        let tiling = layout::tensor_sizes(labels)
            .into_iter()
            .filter(|tensor| offer.per_node.is_multiple_of(*tensor));
        let mut layouts = Vec::new();
        for tensor in given.tp.map_or_else(|| tiling.collect(), |size| vec![size]) {
            // Whole experts lie on the tensor-parallel ranks, or on as much of a node as they fill.
            let spreads = |&size: &u64| size >= tensor && layout::spreads_experts(labels, size, tensor, size);
            let widest = match attention {
                Some(attention) => Some(tensor * attention).filter(spreads),
                None => (1..=offer.per_node.min(labels.experts)).rev().find(spreads),
            };
            let open = [1].into_iter().chain(Some(tensor).filter(spreads)).chain(widest);
            let experts = given.ep.map_or_else(|| distinct(open), |size| vec![size]);
            layouts.extend(
                experts
                    .into_iter()
                    .map(|expert| Layout::new(tensor, attention, Some(expert), pipeline)),
            );
        }
        layouts.retain(|layout| {
            let nests = given.tp.is_some() || layout.ranks().is_multiple_of(layout.expert);
            nests
                && offer.unit(*layout) <= offer.most_devices
                && (given.pp.is_some() || pipeline <= architecture.layer_count())
        });
        Ok(layouts)
    }

    pub fn shallowest_layouts(&self, offer: &Offer<'_>) -> Result<Vec<Layout>> {
        self.layouts(offer, self.service.scenario.settings.pp.unwrap_or(1))
    }

    /// The same layout in a pipeline of twice as many stages.
    pub fn deeper(&self, offer: &Offer<'_>, layout: Layout) -> Result<Option<Layout>> {
        let pipeline = 2 * layout.pipeline;
        if self.service.scenario.settings.pp.is_some() || pipeline > MOST_STAGES {
            return Ok(None);
        }
        let deeper = Layout { pipeline, ..layout };
        Ok(self.layouts(offer, pipeline)?.contains(&deeper).then_some(deeper))
    }

    /// On one device, where they bound the search.
    pub fn whole_weights(&self, offer: Option<&Offer<'_>>) -> Result<u64> {
        let Some(offer) = offer.filter(|_| self.load.generates && !self.is_exhaustive) else {
            return Ok(0);
        };
        let single = Layout::new(1, None, None, 1);
        let mut service = self.service_on(offer, single, offer.unit(single))?;
        service.options.attention_dp = None;
        Ok(Deployment::new(self.simulator, &service, &self.load)?.weights_bytes())
    }

    /// The same layout without a pipeline, on devices with endless memory.
    pub fn unbounded(&self, offer: &Offer<'_>, layout: Layout) -> Result<Deployment<'_>> {
        let layout = Layout { pipeline: 1, ..layout };
        Deployment::unbounded(
            self.simulator,
            &self.service_on(offer, layout, offer.unit(layout))?,
            &self.load,
        )
    }

    /// One unit of a layout, or why no number of them serves the load.
    pub fn place(&self, offer: &Offer<'_>, layout: Layout) -> Result<Result<Deployment<'_>, Shortfall>> {
        if !self.may_hold(offer, layout) {
            return Ok(Err(Shortfall::Memory));
        }
        let deployment = Deployment::new(
            self.simulator,
            &self.service_on(offer, layout, offer.unit(layout))?,
            &self.load,
        )?;
        Ok(self.sizer(&deployment).err().map_or(Ok(deployment), Err))
    }

    pub fn may_hold(&self, offer: &Offer<'_>, layout: Layout) -> bool {
        offer
            .memory
            .is_none_or(|memory| self.weights / layout.devices() <= memory)
    }

    pub fn found(&self, offer: &Offer<'_>, layout: Layout, sizer: Sizer<'_>, devices: u64) -> Result<Found> {
        Ok(self.launchable(self.service_on(offer, layout, devices)?, sizer, devices))
    }

    /// The rate, if split pools are tried for this load.
    pub fn split_rate(&self) -> Option<f64> {
        match self.load.arrivals {
            Arrivals::Rate(rate, _) if self.load.generates => Some(rate),
            _ => None,
        }
    }

    /// Pools for prompts and for decoding, of the best layouts that were tried, where they take fewer devices. Each comes
    /// with the number of its simulations.
    pub fn try_splits(&self, tried: &Tried<'_>, rate: f64) -> Result<Vec<(Trial, u64)>> {
        let mut best: Vec<&Trial> = tried
            .trials
            .iter()
            .filter(|trial| trial.is_promising() && trial.layout.pipeline == 1)
            .collect();
        best.sort_by_key(|trial| {
            (
                trial.devices().unwrap_or(u64::MAX),
                trial.layout.devices(),
                trial.layout,
            )
        });
        let mut layouts = self.shallowest_layouts(&tried.offer)?;
        layouts.sort_by_key(|&layout| (layout.devices(), layout));
        let mut smallest = None;
        for layout in layouts.into_iter().filter(|layout| layout.pipeline == 1) {
            if self.place(&tried.offer, layout)?.is_ok() {
                smallest = Some(layout);
                break;
            }
        }
        let decoding: Vec<Layout> = best.iter().take(SPLIT_LAYOUTS).map(|trial| trial.layout).collect();
        let reading = distinct(decoding.first().copied().into_iter().chain(smallest));
        let offer = &tried.offer.below(tried.trials.iter());
        let pairs: Vec<_> = decoding
            .iter()
            .flat_map(|&main| reading.iter().map(move |&prompts| (main, prompts)))
            .collect();
        let running = pairs.par_iter().filter(|_| !self.watch.is_stopped());
        running
            .map(|&(main, prompts)| self.try_split(offer, main, prompts, rate))
            .collect::<Vec<_>>()
            .into_iter()
            .collect()
    }

    fn try_split(&self, offer: &Offer<'_>, layout: Layout, prompts: Layout, rate: f64) -> Result<(Trial, u64)> {
        let devices = |size: Size| size.main * layout.devices() + size.prompts * prompts.devices();
        let service_of = |size: Size| -> Result<Service> {
            let mut service = self.service_on(offer, layout, devices(size))?;
            let options = &mut service.options;
            (options.prefill_replicas, options.prefill_tp) = (Some(size.prompts), Some(prompts.tensor));
            (options.prefill_attention_dp, options.prefill_ep) =
                (above_one(prompts.attention), above_one(prompts.expert));
            Ok(service)
        };
        let mut trial = Trial {
            layout,
            found: Err(Shortfall::Devices),
        };
        let service = service_of(Size { main: 1, prompts: 1 })?;
        let deployment = Deployment::new(self.simulator, &service, &self.load)?;
        let Ok(mut sizer) = self.sizer(&deployment) else {
            return Ok((trial, 0));
        };
        let rented = |size| devices(size).next_multiple_of(offer.per_instance);
        let size = sizer.fewest_split(rate, |size| rented(size) <= offer.most_devices)?;
        let evaluated = sizer.evaluated;
        if let Some(size) = size {
            trial.found = Ok(self.launchable(service_of(size)?, sizer, rented(size)));
        }
        Ok((trial, evaluated))
    }
}
