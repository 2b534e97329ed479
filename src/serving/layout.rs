//! How a cluster is divided into replicas, and those into a prefill and a decode pool.

use super::{Options, Service};
use crate::error::{Located, Result, bail, ensure};
use crate::files::shell_line;
use crate::scenario::layout::{divisors, listed};
use crate::scenario::{Scenario, Settings, split_by_layers};
use crate::simulator::Simulator;
use crate::units::show;

/// The replicas of one pool.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Layout {
    pub tensor: u64,
    pub attention: u64,
    pub pipeline: u64,
    pub expert: u64,
}

impl Layout {
    /// Of the pool that decodes.
    pub fn of(settings: &Settings, options: &Options) -> Self {
        let [tensor, pipeline] = [settings.tp, settings.pp].map(|size| size.unwrap_or(1));
        Self::new(tensor, options.attention_dp, settings.ep, pipeline)
    }

    /// By default there are as many attention groups as the experts' ranks hold.
    pub fn new(tensor: u64, attention: Option<u64>, expert: Option<u64>, pipeline: u64) -> Self {
        let expert = expert.unwrap_or(1);
        Self {
            tensor,
            attention: attention.unwrap_or((expert / tensor).max(1)),
            pipeline,
            expert,
        }
    }

    /// Those of one stage, which step together.
    pub fn ranks(&self) -> u64 {
        self.tensor.saturating_mul(self.attention)
    }

    pub fn devices(&self) -> u64 {
        self.ranks().saturating_mul(self.pipeline)
    }

    /// `prefix` goes before the name of each flag.
    fn check(&self, prefix: &str) -> Result<()> {
        ensure!(
            self.ranks().is_multiple_of(self.expert),
            "{prefix}ep={} does not divide a replica's {} devices",
            self.expert,
            self.ranks(),
            help("--{prefix}ep can be {}", listed(divisors(self.ranks())))
        );
        Ok(())
    }
}

/// One pool, with a scenario whose cluster is just its devices.
pub struct PoolPlan {
    pub scenario: Scenario,
    pub layout: Layout,
    pub replicas: u64,
}

impl PoolPlan {
    fn new(scenario: &Scenario, cluster: Option<String>, layout: Layout, devices: u64) -> Self {
        let mut scenario = scenario.clone();
        scenario.settings.cluster = cluster;
        Self {
            scenario,
            layout,
            replicas: devices / layout.devices(),
        }
    }
}

/// The pool that decodes, and the one for prompts if there is one.
pub fn pools(simulator: &Simulator, service: &Service) -> Result<(PoolPlan, Option<PoolPlan>)> {
    let (scenario, options) = (&service.scenario, &service.options);
    let mut settings = scenario.settings.clone();
    let cluster = simulator.sources.cluster(&mut settings)?;
    let devices = cluster.main().count;
    split_by_layers(
        &simulator.sources,
        &*simulator.sources.model_of(scenario)?,
        &cluster,
        &mut settings,
    )?;
    let layout = Layout::of(&settings, options);
    layout.check("")?;
    let whole = || {
        check_fills(&settings, layout, devices)?;
        Ok(PoolPlan::new(
            scenario,
            scenario.settings.cluster.clone(),
            layout,
            devices,
        ))
    };
    if !options.splits_pools() {
        return Ok((whole()?, None));
    }
    let prompts = Layout::new(
        options.prefill_tp.unwrap_or(layout.tensor),
        options.prefill_attention_dp,
        options.prefill_ep,
        layout.pipeline,
    );
    prompts.check("prefill-")?;
    let taken = options
        .prefill_replicas
        .map(|replicas| replicas.saturating_mul(prompts.devices()));
    if let Some(spec) = &options.prefill_cluster {
        let mut own = Settings {
            cluster: Some(spec.clone()),
            ..scenario.settings.clone()
        };
        let listed = simulator
            .sources
            .cluster(&mut own)
            .at(|| "--prefill-cluster")?
            .main()
            .count;
        // A bare device is as many as the replicas take.
        let count = taken.filter(|_| listed == 1).unwrap_or(listed);
        check_fills(&own, prompts, count).at(|| "--prefill-cluster")?;
        ensure!(
            taken.is_none_or(|taken| taken == count),
            "--prefill-replicas does not match the {count} devices of --prefill-cluster",
            help(
                "they hold {} replicas; give that, or drop it",
                count / prompts.devices()
            )
        );
        return Ok((
            whole()?,
            Some(PoolPlan::new(scenario, Some(own.cluster_of(count)?), prompts, count)),
        ));
    }
    let leaves_replicas = |taken: u64| taken < devices && (devices - taken).is_multiple_of(layout.devices());
    let Some(taken) = taken.filter(|&taken| leaves_replicas(taken)) else {
        let fitting =
            (1..=devices / prompts.devices()).filter(|replicas| leaves_replicas(replicas * prompts.devices()));
        let choices = Some(listed(fitting)).filter(|choices| !choices.is_empty());
        let taken = taken.unwrap_or(0);
        let enough = taken.saturating_add(layout.devices() * (devices.saturating_sub(taken) / layout.devices()).max(1));
        bail!(
            "prefill takes {} of {} devices, which leaves no whole replicas of {} to decode",
            show::grouped(taken),
            show::grouped(devices),
            layout.devices(),
            help(
                "{}use --cluster {}",
                choices
                    .map(|choices| format!("--prefill-replicas can be {choices}; or "))
                    .unwrap_or_default(),
                shell_line(&[settings.cluster_of(enough)?])
            )
        );
    };
    let pool = |layout, devices| {
        Ok(PoolPlan::new(
            scenario,
            Some(settings.cluster_of(devices)?),
            layout,
            devices,
        ))
    };
    Ok((pool(layout, devices - taken)?, Some(pool(prompts, taken)?)))
}

fn check_fills(settings: &Settings, layout: Layout, devices: u64) -> Result<()> {
    ensure!(
        devices.is_multiple_of(layout.devices()),
        "tp x attention-dp x pp is {}, which does not divide the cluster's {devices} devices",
        layout.devices(),
        help(
            "their product can be {}; or use {}",
            listed(divisors(devices)),
            shell_line(&[settings.cluster_of(layout.devices())?])
        )
    );
    Ok(())
}
