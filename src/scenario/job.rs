//! A scenario with its files read and its defaults filled in. Everything downstream reads this, and no flag.

use super::engine::{Engine, split_by_layers};
use super::{
    AttentionKernel, Extent, List, Method, Recompute, Routing, Scenario, Settings, Sources, Target, Training,
    abilities, defaults, kernels, layout, training,
};
use crate::cache::Shared;
use crate::cluster::Device;
use crate::error::Result;
use crate::graph::{Assumptions, DType, DataSizes};
use crate::import::transformer::Build;
use crate::import::{Binding, Model, Sizes};
use crate::runtime::{Fusion, LossKind, Runtime};
use crate::schedule::FailWhen;
use crate::transform::LoraTarget;

#[derive(Clone)]
pub struct Job {
    /// As the user gave it.
    pub scenario: Scenario,
    /// With every default that does not depend on the graph, for the report to echo.
    pub resolved: Settings,
    pub variant: Variant,
    pub target: Target,
    pub workload: Workload,
    pub engine: Engine,
    /// Sequences in one step over all replicas. Without it, each replica makes one pass.
    pub global_batch: Option<u64>,
    /// Under GRPO: the engine that generates the samples.
    pub rollouts: Option<Box<Job>>,
    pub lists_nodes: bool,
    pub warnings: Vec<String>,
}

/// A model at its sizes and types, with the changes that the user asks for.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Variant {
    pub model: Shared<Model>,
    pub binding: Binding,
    pub fetches: Vec<String>,
    pub taps: Vec<String>,
    pub types: Types,
    /// `None` leaves a graph file's attention as it is.
    pub attention: Option<AttentionKernel>,
    pub channels_last: bool,
    pub lora_rank: Option<u64>,
    pub lora_targets: List<LoraTarget>,
    pub has_lora_dropout: bool,
    pub loss: LossKind,
    pub fusion: Fusion,
    pub routing: Routing,
    pub sequence_parallel: bool,
}

/// `None` keeps the file's own.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Types {
    pub compute: Option<DType>,
    pub weights: Option<DType>,
    pub cache: Option<DType>,
}

#[derive(Debug, Clone, PartialEq)]
pub enum Workload {
    Forward(Iterations),
    Generate(Generation),
    Train(Training),
}

/// How a forward pass is repeated from cold, if at all.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Iterations {
    pub count: Option<u64>,
    /// The table whose rows bind each iteration's sizes.
    pub inputs: Option<String>,
    pub fault: Option<Fault>,
}

#[derive(Debug, Clone, PartialEq)]
pub struct Fault {
    pub node: String,
    /// `None` is the steady state.
    pub iteration: Option<u64>,
    pub when: FailWhen,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Generation {
    pub batch: u64,
    /// With the tokens that images and audio become.
    pub prompt: u64,
    pub output: u64,
}

impl Job {
    pub fn resolve(sources: &Sources, scenario: &Scenario) -> Result<Self> {
        let mut settings = scenario.settings.clone();
        settings.check()?;
        let model = sources.model_of(scenario)?;
        let cluster = sources.cluster(&mut settings)?;
        let device = &cluster.main().device;
        let mut warnings = cluster.warnings.clone();
        let workload = defaults::workload(sources, &mut settings, &model, &mut warnings)?;
        split_by_layers(sources, &model, &cluster, &mut settings)?;
        let mesh = layout::mesh(&mut settings, &model, &cluster)?;
        warnings.extend(layout::accumulate(&mut settings, &mesh));
        let communicates = mesh.ranks() > mesh.data || (settings.train && mesh.data > 1);
        let usual = defaults::runtime(&settings, &model, &workload, device);
        let runtime = sources.runtime(&mut settings, usual, communicates)?;
        warnings.extend(layout::check_npu(&settings, &model, device, &runtime)?);
        defaults::adapt_types(&mut settings, &scenario.settings, device, &runtime);
        kernels::resolve(&mut settings, &model, &runtime)?;
        warnings.extend(runtime.version_warning(settings.runtime.as_deref().unwrap_or_default()));
        layout::check_runtime(&settings, &workload, &model, &runtime)?;
        defaults::narrow_fp32(&mut settings, &model, device, &runtime);
        warnings.extend(abilities::choose_precision(&mut settings, &model, device));
        warnings.extend(abilities::choose_attention(
            &mut settings,
            scenario.settings.attention,
            device,
            &runtime,
        ));
        warnings.extend(defaults::recompute_warning(&settings));
        warnings.extend(defaults::training_warnings(&settings, &runtime, &mesh));
        let engine = Engine::resolve(&mut settings, &workload, &model, &cluster, &runtime, &mesh)?;
        let mut job = Self {
            engine,
            scenario: scenario.clone(),
            rollouts: None,
            variant: Variant::of(model, &settings, &runtime),
            target: Target {
                cluster,
                runtime,
                mesh,
                known: sources.known_costs(&settings.costs)?,
                priorities: settings.priorities.clone(),
                estimator: sources.given.estimator.clone(),
                order: sources.given.order.clone(),
            },
            workload,
            global_batch: settings.global_batch,
            lists_nodes: settings.nodes,
            warnings,
            resolved: settings,
        };
        if let Some(&Training {
            method,
            sequences_per_sample,
            ..
        }) = job.training()
        {
            for count in [&mut job.global_batch, &mut job.variant.binding.sizes.batch]
                .into_iter()
                .flatten()
            {
                *count = count.saturating_mul(sequences_per_sample);
            }
            if method == Method::Grpo {
                job.rollouts = Some(Box::new(training::rollouts(sources, &job)?));
            }
        }
        Ok(job)
    }

    pub fn model(&self) -> &Model {
        &self.variant.model
    }

    /// The kind of device that the plan is spread over.
    pub fn device(&self) -> &Device {
        &self.target.cluster.main().device
    }

    pub fn training(&self) -> Option<&Training> {
        if let Workload::Train(training) = &self.workload {
            Some(training)
        } else {
            None
        }
    }

    pub fn generation(&self) -> Option<&Generation> {
        if let Workload::Generate(generation) = &self.workload {
            Some(generation)
        } else {
            None
        }
    }
}

impl Variant {
    pub fn of(model: Shared<Model>, settings: &Settings, runtime: &Runtime) -> Self {
        Self {
            fusion: settings.fusion(runtime, &model),
            model,
            binding: settings.binding(runtime),
            fetches: settings.fetches.clone(),
            taps: settings.taps.clone(),
            types: Types {
                compute: settings.precision,
                weights: settings.weight_precision,
                cache: settings.kv_precision,
            },
            attention: settings.attention,
            channels_last: settings.channels_last,
            lora_rank: settings.lora,
            lora_targets: settings.lora_targets.unwrap_or_default(),
            has_lora_dropout: settings.lora_dropout.is_some_and(|share| share.0 > 0.0),
            loss: settings.loss.unwrap_or(runtime.usual_loss()),
            routing: settings.routing.unwrap_or(Routing::Even),
            sequence_parallel: settings.sequence_parallel,
        }
    }
}

impl Settings {
    pub fn binding(&self, runtime: &Runtime) -> Binding {
        let data_sizes = match self.expect.is_empty() {
            true => DataSizes::Bound,
            false => DataSizes::Expected(self.expect.clone()),
        };
        // A tap may lie outside what the fetches need.
        let taps = self.taps.iter().filter(|_| !self.fetches.is_empty());
        Binding {
            sizes: Sizes {
                batch: self.batch.and_then(Extent::exact),
                seq: self.seq.and_then(Extent::exact),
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
                media: self.media(),
                predicts: self.multi_token == Some(true),
                fused: self.fuses_kernels(runtime),
                spells_gates: !runtime.fused_gates,
                // The policy of `ops` counts the products one by one.
                spells_projections: runtime.fusion == Fusion::None
                    || !runtime.joins_projections
                    || self.recompute == Some(Recompute::Ops),
                ..Build::default()
            },
        }
    }
}
