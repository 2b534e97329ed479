//! One layout of a model on one kind of device: its cache, the rules of its schedulers, and the times of its steps.

use super::engine::{Engines, StepSeconds};
use super::layout::{Layout, PoolPlan};
use super::load::Load;
use super::options::Options;
use super::request::Request;
use super::scheduler::Rules;
use super::steps::{StepTable, batch_key};
use super::timer::{Drafter, Timer, usual_yield};
use crate::cache::Shared;
use crate::compile::Key;
use crate::error::{Located, Result, bail, error};
use crate::graph::Guesses;
use crate::machine::Program;
use crate::report::ServingMemory;
use crate::scenario::{Extent, Footprint, Job, Scenario, layout};
use crate::simulator::{CacheShape, Simulator, context_refusal, devices_in};
use crate::units::{Duration, show};

/// The largest batch of a model that generates nothing, unless one is given.
const USUAL_SAMPLES: u64 = 32;
/// The cache of a device whose memory is unknown.
const ENDLESS: u64 = u64::MAX / 4;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Role {
    Whole,
    Prompts,
    Decoding,
    /// Whole, with all the memory that it could use.
    Unbounded,
}

pub struct Pool {
    /// On all of the pool's devices, with the longest request.
    pub job: Job,
    pub layout: Layout,
    pub replicas: u64,
    /// A pipeline has an engine for each stage, so that all stages work; fewer where the longest request would not fit
    /// an equal part of the cache.
    pub engines_per_replica: u64,
    pub rules: Rules,
    /// Of the device where the cache is tightest.
    pub memory: ServingMemory,
    pub fits: bool,
    pub timer: Timer,
    pub guesses: Guesses,
}

/// The memory of a pool's tightest device.
struct Tightest {
    cache: CacheShape,
    room: u64,
    memory: ServingMemory,
    fits: bool,
    step_sequences: u64,
}

/// The job of one replica, with the prediction layers if `job` has them.
fn replica_of(simulator: &Simulator, job: &Job) -> Result<Job> {
    let mesh = &job.target.mesh;
    let mut scenario = job.scenario.clone();
    if job.target.cluster.members.len() == 1 {
        scenario.settings.cluster = Some(job.resolved.cluster_of(mesh.tensor.max(mesh.expert) * mesh.pipeline)?);
    }
    let mut replica = simulator.job(&scenario)?;
    replica.variant.binding.build.predicts = job.variant.binding.build.predicts;
    Ok(replica)
}

/// Jobs that differ only in their lengths or their number of replicas share a table.
fn step_table(simulator: &Simulator, replica: &Job) -> Result<Shared<StepTable>> {
    simulator
        .step_tables
        .get(&Key::forward(replica), |_| StepTable::new(replica.clone()))
        .map(Shared)
}

/// A draft model keeps its own types, lies wholly on the GPUs, and takes as much tensor parallelism as its heads allow.
fn draft_job(simulator: &Simulator, name: &str, target: &Job) -> Result<Job> {
    let mut scenario = Scenario {
        model: name.to_owned(),
        ..target.scenario.clone()
    };
    let model = simulator.sources.model_of(&scenario)?;
    let Some(architecture) = model
        .architecture
        .as_ref()
        .filter(|architecture| architecture.is_decoder())
    else {
        bail!(
            "{name} is not the config of a decoder",
            help("name a small language model")
        );
    };
    let settings = &mut scenario.settings;
    let sizes = layout::tensor_sizes(&architecture.labels).into_iter();
    settings.tp = sizes.rev().find(|&size| target.target.mesh.tensor.is_multiple_of(size));
    (settings.pp, settings.ep) = (Some(1), None);
    (settings.precision, settings.weight_precision) = (None, None);
    (settings.gpu_layers, settings.cpu_experts) = (None, None);
    (settings.images, settings.image_size, settings.audio) = (None, None, None);
    settings.runtime = target.resolved.runtime.clone();
    replica_of(simulator, &simulator.job(&scenario)?)
}

impl Pool {
    pub fn new(simulator: &Simulator, plan: PoolPlan, role: Role, options: &Options, load: &Load) -> Result<Self> {
        let (layout, longest, mut guesses) = (plan.layout, load.longest(), Guesses::default());
        let mut scenario = plan.scenario;
        let most_samples = if load.generates {
            None
        } else {
            scenario.settings.step_sequences.take()
        };
        let model = simulator.sources.model_of(&scenario)?;
        let experts = model
            .architecture
            .as_ref()
            .map_or(0, |architecture| architecture.labels.experts);
        let whole_experts = if layout.attention > 1 && experts > 0 {
            layout.ranks()
        } else {
            layout.expert
        };
        if whole_experts != layout.expert {
            let message = "experts that are split over attention replicas are priced as whole ones on the same devices";
            guesses.add("ep", message);
        }
        let settings = &mut scenario.settings;
        (settings.tp, settings.pp, settings.ep) = (Some(layout.tensor), Some(layout.pipeline), Some(whole_experts));
        let mut job = match load.generates {
            true => simulator.job(&load.scenario_of(&scenario, longest))?,
            false => batched_job(simulator, scenario)?,
        };

        let plain = replica_of(simulator, &job)?;
        let draft = options
            .draft
            .as_ref()
            .map(|name| draft_job(simulator, name, &job).at(|| "--draft"))
            .transpose()?;
        let has_layers = model
            .architecture
            .as_ref()
            .is_some_and(|architecture| architecture.prediction_layers() > 0);
        let drafts = options.speculate.unwrap_or(0);
        let drafter = match &draft {
            Some(draft) => Drafter::Model(step_table(simulator, draft)?),
            None if drafts > 0 && has_layers => {
                job.variant.binding.build.predicts = true;
                Drafter::Layers {
                    without: step_table(simulator, &plain)?,
                }
            }
            None => Drafter::Free,
        };
        if drafts > 0 && matches!(drafter, Drafter::Free) {
            let advice = "name a model that drafts with --draft";
            guesses.add(
                "speculate",
                format!("the model has no prediction layers, so drafts are free, as n-grams are; {advice}"),
            );
        }

        let replica = replica_of(simulator, &job)?;
        let runtime = &job.target.runtime;
        let held = if role == Role::Prompts {
            longest.prompt + 1
        } else {
            longest.length() + drafts
        };
        let tightest = match load.generates {
            true if role == Role::Unbounded => Tightest {
                cache: CacheShape::default(),
                room: ENDLESS,
                memory: ServingMemory::default(),
                fits: true,
                step_sequences: job.engine.step_sequences,
            },
            true => measure_cache(simulator, &replica, draft.as_ref(), held)?,
            false => measure_batch(simulator, &replica, most_samples, &mut guesses)?,
        };
        let stages = if runtime.splits_layers { 1 } else { layout.pipeline };
        let engines_per_replica = (tightest.room / tightest.cache.bytes(held, held).max(1)).clamp(1, stages);
        let is_whole = matches!(role, Role::Whole | Role::Unbounded);
        let at_entrance = |time: Duration| if role == Role::Decoding { 0.0 } else { time.0.seconds() };
        let is_routed = load.generates && options.routing().consults_replicas();
        let route_seconds = if is_routed {
            at_entrance(runtime.route_time)
        } else {
            0.0
        };
        if route_seconds > 0.0 {
            let (delay, advice) = (
                show::seconds(route_seconds),
                "a profile's `route_time` sets that of yours",
            );
            guesses.add(
                "router",
                format!("it is taken to delay each request by {delay}, as one measured gateway did; {advice}"),
            );
        }
        if is_whole && layout.attention > 1 && runtime.balancing_steps > 0 {
            let steps = runtime.balancing_steps;
            guesses.add(
                "attention-dp",
                format!(
                    "the engine is taken to be set to balance its replicas, holding a prompt for up to {steps} steps"
                ),
            );
        }
        let rules = Rules {
            step_tokens: if load.generates {
                job.served_step_tokens()
            } else {
                tightest.step_sequences
            },
            step_sequences: tightest.step_sequences,
            step_encodings: if load.generates {
                job.step_encodings()?
            } else {
                u64::MAX
            },
            page_tokens: runtime.page_tokens,
            mixes_prefill: runtime.mixes_prefill,
            preempts: runtime.preempts,
            overlaps_scheduling: runtime.overlaps_scheduling,
            caches_prefixes: options.prefix_caching.unwrap_or(runtime.caches_prefixes),
            admit_seconds: at_entrance(runtime.admit_time) + route_seconds,
            token_seconds: at_entrance(runtime.token_time),
            balancing_steps: if is_whole { runtime.balancing_steps } else { 0 },
            queries: drafts + 1,
            accepted: options.accepted.unwrap_or_else(|| usual_yield(drafts)),
            hands_over: role == Role::Prompts,
            cache: tightest.cache,
            room: tightest.room / engines_per_replica,
        };
        let timer = Timer {
            runtime: replica.target.runtime.clone(),
            model: step_table(simulator, &replica)?,
            drafter,
            drafts,
        };
        let (memory, fits) = (tightest.memory, tightest.fits);
        Ok(Self {
            job,
            layout,
            replicas: plan.replicas,
            engines_per_replica,
            rules,
            memory,
            fits,
            timer,
            guesses,
        })
    }

    pub fn engines<'a>(&self, count: u64, step_seconds: StepSeconds<'a>) -> Engines<'a> {
        Engines {
            count: count as usize,
            schedulers: self.layout.attention as usize,
            rules: self.rules,
            step_seconds,
        }
    }

    /// Refuses a request that is longer than the whole cache.
    pub fn check_length(&self, request: Request) -> Result<()> {
        let length = if self.rules.hands_over {
            request.prompt + 1
        } else {
            request.length()
        };
        if let Some(most) = self.rules.cache.longest(self.rules.room).filter(|&most| most < length) {
            bail!(
                "a request of {} tokens does not fit the KV cache; the longest that fits has {}",
                show::grouped(length),
                show::grouped(most),
                help(
                    "shorten the prompt and the output, or make room with --tp, --kv-precision fp8 or --memory-fraction"
                )
            );
        }
        Ok(())
    }

    /// Why the engine would not start with the longest context that it is set to accept.
    pub fn context_refusal(&self) -> Option<String> {
        let own = self
            .job
            .model()
            .architecture
            .as_ref()
            .and_then(|architecture| architecture.position_limit);
        let context = self.job.resolved.max_model_len.or(own);
        let is_checked = self.fits && self.job.target.runtime.needs_whole_context;
        context_refusal(context.filter(|_| is_checked), self.memory.longest_request_tokens)
    }
}

/// A job of one sample, if the model has a batch to set.
fn batched_job(simulator: &Simulator, mut scenario: Scenario) -> Result<Job> {
    let fixed = simulator.job(&scenario)?;
    scenario.settings.batch = Some(Extent::Exactly(1));
    let job = simulator.job(&scenario)?;
    Ok(if simulator.compiler.compile(&batch_key(&job, 2)).is_ok() {
        job
    } else {
        fixed
    })
}

fn measure_cache(simulator: &Simulator, job: &Job, draft: Option<&Job>, length: u64) -> Result<Tightest> {
    let mut stages: Vec<(Footprint, CacheShape)> = simulator
        .footprints(job)?
        .into_iter()
        .zip(simulator.cache_shapes(job)?)
        .collect();
    if let Some((draft, (model, cache))) = draft.zip(stages.last_mut()) {
        let own = simulator.cache_shapes(draft)?[0];
        model.weights += simulator.footprints(draft)?[0].weights;
        cache.token_bytes += own.token_bytes;
        cache.state_bytes += own.state_bytes + own.window_bytes * own.window;
    }
    let capacity = job.device().memory;
    let room_of = |model: &Footprint| capacity.map(|capacity| job.engine.room(model, capacity));
    let requests = |(model, cache): &(Footprint, CacheShape)| match room_of(model).unwrap_or(f64::MAX) {
        lacking @ ..=0.0 => lacking,
        room => room / cache.bytes(length, length) as f64,
    };
    let tightest = stages.iter().min_by(|a, b| requests(a).total_cmp(&requests(b)));
    let &(model, cache) = tightest.ok_or_else(|| error!("the model runs on no device"))?;
    let room = room_of(&model).map(|room| room as u64);
    Ok(Tightest {
        cache,
        room: room.unwrap_or(ENDLESS),
        memory: ServingMemory {
            allowed_bytes: room_of(&model).map(|room| (model.bytes() as f64 + room) as u64),
            required_bytes: model.bytes(),
            weights_bytes: model.weights,
            overhead_bytes: model.driver + model.libraries,
            cache_bytes: room,
            peak_cache_bytes: 0,
            longest_request_tokens: room.and_then(|room| cache.longest(room)),
        },
        fits: room != Some(0),
        step_sequences: job.engine.step_sequences,
    })
}

/// The largest batch is the one that is given, or else the usual one, halved until it fits.
fn measure_batch(simulator: &Simulator, job: &Job, given: Option<u64>, guesses: &mut Guesses) -> Result<Tightest> {
    let has_batch = job.variant.binding.sizes.batch.is_some();
    let mut samples = if has_batch { given.unwrap_or(USUAL_SAMPLES) } else { 1 };
    let device = loop {
        let compiled = simulator.compiler.compile(&batch_key(job, samples))?;
        let devices = devices_in(job, Program::of_pass(job, &compiled))?.into_iter();
        let fullest = devices.max_by_key(|device| (!device.fits, device.required_bytes));
        let fullest = fullest.ok_or_else(|| error!("the model runs on no device"))?;
        if fullest.fits || samples == 1 || given.is_some() {
            break fullest;
        }
        samples /= 2;
    };
    let message = match has_batch {
        true => format!("a free device takes all requests that wait, up to {samples}; set that with --step-sequences"),
        false => "the model's batch cannot be set, so each request is one pass".to_owned(),
    };
    if given.is_none() || !has_batch {
        guesses.add("batching", message);
    }
    Ok(Tightest {
        cache: CacheShape::default(),
        room: ENDLESS,
        memory: ServingMemory {
            allowed_bytes: device.capacity_bytes,
            required_bytes: device.required_bytes,
            weights_bytes: device.memory.weights_bytes,
            overhead_bytes: device.required_bytes - device.reserved_bytes,
            ..ServingMemory::default()
        },
        fits: device.fits,
        step_sequences: samples,
    })
}
