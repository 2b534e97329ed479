//! A scenario with its defaults filled in and its files read.

use std::path::Path;
use std::sync::Arc;

use super::{Extent, Scenario, Settings, Simulator, Workload, plan};
use crate::cluster::{Cluster, Mesh};
use crate::cost::{self, Estimator, KnownCosts, Pricer};
use crate::error::{Result, ensure};
use crate::graph::{Arena, Assumptions, DataSizes, Graph, NodeId};
use crate::import::transformer::Build;
use crate::import::{Binding, Format, Model, Sizes};
use crate::memory::{self, Rules};
use crate::runtime::{Executor, Fusion, Order, Runtime};
use crate::schedule::{ReadyOrder, Scheduler};
use crate::transform::Placement;

#[derive(Clone)]
pub struct Setup {
    /// As the user gave it.
    pub scenario: Scenario,
    /// With the defaults that do not depend on the graph.
    pub settings: Settings,
    pub model: Arc<Model>,
    pub cluster: Cluster,
    pub runtime: Runtime,
    pub workload: Workload,
    pub mesh: Mesh,
    pub warnings: Vec<String>,
    pub known: Arc<KnownCosts>,
    pub custom_estimator: Option<Arc<dyn Estimator>>,
    custom_order: Option<Arc<dyn ReadyOrder>>,
}

const PARALLEL_RUNTIME: &str = "megatron";

fn default_runtime(format: Format, workload: Workload, mesh: &Mesh) -> &'static str {
    match format {
        _ if workload == Workload::Generate => "vllm",
        Format::Transformer if workload == Workload::Train && mesh.tensor * mesh.pipeline > 1 => PARALLEL_RUNTIME,
        _ if workload == Workload::Train => "eager",
        Format::PyTorch | Format::Transformer => "eager",
        Format::TfLite => "tflite-micro",
        Format::TensorFlow | Format::Onnx => "graph",
    }
}

impl Setup {
    pub fn resolve(simulator: &Simulator, scenario: &Scenario) -> Result<Self> {
        let mut settings = scenario.settings.clone();
        settings.check()?;
        let model = simulator.model(&scenario.model)?;
        let cluster = simulator.cluster(&mut settings)?;
        let (workload, warnings) = plan::resolve_workload(&mut settings, &model)?;
        let mesh = plan::resolve_mesh(&mut settings, &model, &cluster)?;
        let mut runtime = simulator.runtime(&mut settings, default_runtime(model.format, workload, &mesh))?;
        if mesh.ranks() > mesh.data || (workload == Workload::Train && mesh.data > 1) {
            runtime.reserve.0 += runtime.network_reserve.0;
        }
        plan::check_runtime(&settings, workload, &model, &runtime)?;
        let costs = settings.costs.as_deref().map(Path::new);
        let known = simulator.costs.get(settings.costs.clone(), || {
            costs.map_or_else(|| Ok(KnownCosts::default()), KnownCosts::read)
        })?;
        let (custom_estimator, custom_order) = (simulator.estimator.clone(), simulator.order.clone());
        Ok(Self {
            scenario: scenario.clone(),
            settings,
            model,
            cluster,
            runtime,
            workload,
            mesh,
            warnings,
            known,
            custom_estimator,
            custom_order,
        })
    }

    pub fn pricer<'a>(&'a self, placement: &'a Placement) -> Pricer<'a> {
        let estimator = self
            .custom_estimator
            .as_deref()
            .unwrap_or_else(|| cost::built_in(self.runtime.estimator));
        Pricer {
            estimator,
            runtime: &self.runtime,
            cluster: &self.cluster,
            devices: &placement.devices,
            mesh: self.mesh,
            known: &self.known,
        }
    }

    pub fn memory_rules<'a>(&'a self, placement: &'a Placement) -> Rules<'a> {
        Rules {
            runtime: &self.runtime,
            homes: &placement.homes,
            explains: self.settings.nodes,
        }
    }

    pub fn with_scheduler<T>(&self, placement: &Placement, schedule: impl FnOnce(&Scheduler<'_>) -> T) -> T {
        let ranking = |graph: &Graph| -> Arena<NodeId, i64> {
            if self.runtime.order == Order::MinMemory {
                return memory::min_memory_ranks(graph, self.memory_rules(placement));
            }
            let given = &self.settings.priorities;
            graph
                .nodes
                .iter()
                .map(|node| {
                    given
                        .iter()
                        .find(|(name, _)| node.answers_to(name))
                        .map_or(0, |&(_, rank)| rank)
                })
                .collect()
        };
        schedule(&Scheduler {
            pricer: self.pricer(placement),
            custom_order: self.custom_order.as_deref(),
            ranking: &ranking,
        })
    }
}

impl Simulator {
    /// The default runtime follows the parallel plan, so plans that are to be compared need a fixed one.
    pub(crate) fn on_one_stack(&self, mut scenario: Scenario) -> Result<Scenario> {
        if scenario.settings.train && self.model(&scenario.model)?.architecture.is_some() {
            scenario
                .settings
                .runtime
                .get_or_insert_with(|| PARALLEL_RUNTIME.to_owned());
        }
        Ok(scenario)
    }

    /// The cluster with the user's overrides. Fills in the settings that it decides.
    pub(crate) fn cluster(&self, settings: &mut Settings) -> Result<Cluster> {
        let spec = settings.cluster.get_or_insert_with(|| "host".to_owned());
        let mut cluster = Cluster::clone(&*self.clusters.get(spec.clone(), || Cluster::from_spec(spec))?);
        cluster.network.per_node = settings.per_node.or(cluster.network.per_node);
        cluster.network.inter_node = settings.network.map(|rate| rate.0).or(cluster.network.inter_node);
        let main = cluster.main_index();
        for (index, member) in cluster.members.iter_mut().enumerate() {
            if let Some(capacity) = settings.capacity {
                let device = Arc::make_mut(&mut member.device);
                device.memory = Some(capacity.0).filter(|&bytes| bytes > 0);
                device
                    .entry
                    .unconfirmed
                    .iter_mut()
                    .for_each(|keys| keys.retain(|key| key != "memory"));
            }
            // An accelerator's rent includes its host.
            if let Some(price) = settings
                .price
                .filter(|_| index == main || member.device.kind != crate::DeviceKind::Cpu)
            {
                let device = Arc::make_mut(&mut member.device);
                (device.price_per_hour, device.entry.price_date) = (Some(price), None);
            }
        }
        settings.per_node = Some(cluster.per_node());
        settings.network = Some(crate::units::ByteRate(cluster.inter_node()));
        settings.capacity = cluster.main().device.memory.map(crate::units::ByteSize);
        settings.price = cluster.main().device.price_per_hour;
        Ok(cluster)
    }

    /// The runtime with the user's overrides. Fills in the settings that it decides.
    pub(crate) fn runtime(&self, settings: &mut Settings, default: &str) -> Result<Runtime> {
        let spec = settings.runtime.get_or_insert_with(|| default.to_owned());
        let mut runtime = Runtime::clone(&*self.runtimes.get(spec.clone(), || Runtime::from_spec(spec))?);
        ensure!(
            runtime.executor == Executor::Direct || settings.order.is_none_or(|order| order == runtime.order),
            "the runtime `{spec}` launches nodes in an order of its own",
            help("drop --order, or use --runtime graph")
        );
        macro_rules! overridable {
            ($($key:ident),+) => { $(runtime.$key = *settings.$key.get_or_insert(runtime.$key);)+ };
        }
        overridable!(estimator, order, allocator, in_place, streams, workers, launch_time);
        ensure!(
            settings.priorities.is_empty() || runtime.order == Order::Priority || self.order.is_some(),
            "--priority has no effect under the order `{}`",
            runtime.order,
            help("add --order priority")
        );
        ensure!(
            !(runtime.parity && runtime.in_place),
            "Grappler never works in place",
            help("drop --in-place, or use --runtime graph")
        );
        runtime.checked()
    }
}

impl Settings {
    pub fn binding(&self, runtime: &Runtime) -> Binding {
        let size = |extent: Option<Extent>| extent.and_then(Extent::exact);
        let data_sizes = if self.expect.is_empty() {
            DataSizes::Bound
        } else {
            DataSizes::Expected(self.expect.clone())
        };
        // A tap may lie outside what the fetches need.
        let taps = self.taps.iter().filter(|_| !self.fetches.is_empty());
        Binding {
            sizes: Sizes {
                batch: size(self.batch),
                seq: size(self.seq),
                dims: self.dims.clone(),
                shapes: self.shapes.clone(),
            },
            assumptions: Assumptions {
                data_sizes,
                trips: self.trips.clone(),
                ..Assumptions::default()
            },
            fetches: self.fetches.iter().chain(taps).cloned().collect(),
            feeds: self.feeds.clone(),
            parity: runtime.parity,
            build: Build {
                step: None,
                training: self.train,
                fused: runtime.fusion != Fusion::None,
                spells_gates: !runtime.fused_gates,
            },
        }
    }
}
