//! One layout of a model on one kind of device, and what any number of its replicas make of a load.

use std::cell::OnceCell;
use std::sync::Arc;

use super::cache::{KvCache, ModelMemory};
use super::engine::{ClosedLoop, Engine, History, Request, Served};
use super::load::{Arrivals, Load, MOST_REQUESTS};
use super::log::StepLog;
use super::steps::{Batch, SequenceGroup, StepTable};
use super::{Options, Service};
use crate::compile::Key;
use crate::error::{Result, bail, ensure};
use crate::graph::Guesses;
use crate::report::{Latency, Limit, ServingMemory, ServingReport};
use crate::runtime::Runtime;
use crate::scenario::{Job, Scenario};
use crate::simulator::{Simulation, Simulator};
use crate::units::show;

/// As the public benchmarks have it.
const REQUESTS_PER_CLIENT: u64 = 10;
const LEAST_POISSON_REQUESTS: usize = 2000;
/// At a rate, this part of the requests at each end meets an engine that is still filling, or already draining.
const UNSTEADY_PART: usize = 10;
/// Full batches that are timed for the capacity.
const SATURATED_WAVES: usize = 4;
/// The budget of a step under a runtime that sets none, unless a prompt is longer.
const USUAL_STEP_TOKENS: u64 = 8192;
const MOST_STEP_TOKENS: u64 = 1 << 20;

pub struct Deployment<'a> {
    job: Job,
    load: &'a Load,
    options: &'a Options,
    /// With the user's overrides.
    runtime: Runtime,
    table: Arc<StepTable>,
    /// A pipeline has a scheduler for each stage, so that all stages work; fewer where the longest request would not
    /// fit an equal part of the cache.
    schedulers_per_replica: u64,
    /// Of one scheduler.
    cache: KvCache,
    footprint: ModelMemory,
    saturation: OnceCell<Result<Saturation>>,
}

/// What one scheduler does when requests never run out.
#[derive(Debug, Clone, Copy)]
struct Saturation {
    requests_per_second: f64,
    sequences: usize,
}

/// What the schedulers of all replicas did, each with how many there are like it.
pub struct Measurement {
    histories: Vec<(f64, History)>,
    pub first_token: Option<Latency>,
    pub per_token: Option<Latency>,
    pub limits: Vec<Limit>,
    pub is_overloaded: bool,
}

impl Measurement {
    pub fn meets_limits(&self) -> bool {
        !self.is_overloaded && self.limits.iter().all(|limit| limit.is_met)
    }
}

fn with_lengths(scenario: &Scenario, request: Request) -> Scenario {
    let mut scenario = scenario.clone();
    scenario.settings.prompt = Some(request.prompt);
    scenario.settings.output = Some(request.output);
    scenario
}

/// Jobs that differ only in their lengths or their number of replicas share a table.
fn step_table(simulator: &Simulator, job: &Job) -> Result<Arc<StepTable>> {
    let mesh = &job.target.mesh;
    let mut scenario = job.scenario.clone();
    // Ranks that share experts step together.
    let devices = mesh.tensor.max(mesh.expert) * mesh.pipeline;
    if job.target.cluster.members.len() == 1 {
        scenario.settings.cluster = Some(job.resolved.cluster_of(devices)?);
    }
    let replica = simulator.job(&scenario)?;
    simulator
        .step_tables
        .get(&Key::forward(&replica), |_| Ok(StepTable::new(replica)))
}

impl<'a> Deployment<'a> {
    /// On one scheduler.
    pub const MOST_CLIENTS: u64 = MOST_REQUESTS / REQUESTS_PER_CLIENT;

    pub fn new(simulator: &Simulator, service: &'a Service, load: &'a Load) -> Result<Self> {
        let (options, longest) = (&service.options, load.longest());
        let model = simulator.sources.model(&service.scenario.model)?;
        let Some(architecture) = model
            .architecture
            .as_ref()
            .filter(|architecture| architecture.is_decoder())
        else {
            bail!(
                "{} is not the config of a decoder, so it generates nothing to serve",
                model.name,
                help(
                    "pass a language model's config.json, or a name from `dryfit models`; \
                    `dryfit sweep` compares batch sizes of any model"
                )
            );
        };
        let job = simulator.job(&with_lengths(&service.scenario, longest))?;
        let mut runtime = Runtime::clone(&job.target.runtime);
        if runtime.step_tokens > MOST_STEP_TOKENS {
            runtime.step_tokens = longest.prompt.clamp(USUAL_STEP_TOKENS, MOST_STEP_TOKENS);
        }
        ensure!(
            options.step_tokens.is_none_or(|tokens| tokens <= MOST_STEP_TOKENS),
            "--step-tokens is too large",
            help("give at most {}", show::grouped(MOST_STEP_TOKENS))
        );
        runtime.step_tokens = options.step_tokens.unwrap_or(runtime.step_tokens);
        runtime.step_sequences = options.step_sequences.unwrap_or(runtime.step_sequences);
        runtime.memory_fraction = options.memory_fraction.unwrap_or(runtime.memory_fraction);
        let runtime = runtime.checked()?;
        let table = step_table(simulator, &job)?;
        let window = architecture.window().filter(|&window| window < longest.length());
        let (mut cache, footprint) = KvCache::measure(&table, &runtime, window, longest.length())?;
        let longest_bytes = cache.bytes(longest.length(), longest.length()).max(1);
        let schedulers_per_replica = (cache.room / longest_bytes).clamp(1, job.target.mesh.pipeline);
        cache.room /= schedulers_per_replica;
        Ok(Self {
            job,
            load,
            options,
            runtime,
            table,
            schedulers_per_replica,
            cache,
            footprint,
            saturation: OnceCell::new(),
        })
    }

    pub fn replicas(&self) -> u64 {
        self.job.target.mesh.data
    }

    pub fn fits(&self) -> bool {
        self.cache.room > 0
    }

    /// Refuses a load whose longest request is longer than the whole cache.
    pub fn check_lengths(&self) -> Result<()> {
        let length = self.load.longest().length();
        match self.cache.longest().filter(|&most| most < length) {
            Some(most) => {
                bail!(
                    "a request of {} tokens does not fit the cache; the longest that fits has {}",
                    show::grouped(length),
                    show::grouped(most),
                    help(
                        "shorten the prompt and the output, or make room with --tp, \
                        --kv-precision fp8 or --memory-fraction"
                    )
                )
            }
            None => Ok(()),
        }
    }

    fn serve(&self, requests: Vec<Request>, closed: Option<ClosedLoop>, logs: bool) -> Result<History> {
        Engine {
            runtime: &self.runtime,
            cache: self.cache,
            step_seconds: &|batch| self.table.seconds(batch),
        }
        .serve(requests, closed, logs)
    }

    pub fn schedulers(&self, replicas: u64) -> u64 {
        replicas * self.schedulers_per_replica
    }

    fn saturation(&self) -> Result<Saturation> {
        self.saturation.get_or_init(|| self.saturate()).clone()
    }

    /// The most requests a second that these replicas can serve.
    pub fn capacity(&self, replicas: u64) -> Result<f64> {
        Ok(self.schedulers(replicas) as f64 * self.saturation()?.requests_per_second)
    }

    /// Times whole waves of requests, once the engine has filled and before it drains.
    fn saturate(&self) -> Result<Saturation> {
        let mean = self.load.mean_request();
        let held = self.cache.room / self.cache.bytes(mean.prompt + 1, mean.length()).max(1);
        let places = held
            .min(self.runtime.step_sequences)
            .min(self.runtime.step_tokens)
            .clamp(1, MOST_REQUESTS / 16) as usize;
        let wave = places
            .max(self.load.rows.len().min(LEAST_POISSON_REQUESTS) / SATURATED_WAVES)
            .max(16);
        let history = self.serve(self.load.draw((SATURATED_WAVES + 2) * wave + 1), None, false)?;
        let sequences = history.most_running.min(wave);
        let (first, timed) = (2 * wave, SATURATED_WAVES * wave / sequences * sequences);
        let seconds = history.served[first + timed].admitted - history.served[first].admitted;
        Ok(Saturation {
            requests_per_second: timed as f64 / seconds.max(1e-12),
            sequences,
        })
    }

    fn closed_loop(&self, clients: u64, logs: bool) -> Result<History> {
        let count = self
            .options
            .count
            .unwrap_or((clients * REQUESTS_PER_CLIENT).max(self.load.rows.len().min(LEAST_POISSON_REQUESTS) as u64));
        ensure!(
            count <= MOST_REQUESTS,
            "{} clients on one replica are too many to simulate",
            show::grouped(clients),
            help("add replicas, or lower --concurrency")
        );
        ensure!(
            count >= clients,
            "--count {count} leaves some of a replica's {clients} clients without a request",
            help("give at least {clients}, and better {}", clients * REQUESTS_PER_CLIENT)
        );
        let queries = self.load.mean_request().prompt.min(self.runtime.step_tokens) as f64;
        let full = SequenceGroup {
            count: (self.runtime.step_tokens as f64 / queries).floor(),
            queries,
            past: 0.0,
        };
        // Where prompts go first, no client gets ahead of another in any case.
        let pace = f64::from(self.runtime.mixes_prefill)
            * self.table.seconds(&Batch {
                starting: full,
                ..Batch::default()
            })?
            / (full.count * queries);
        self.serve(
            self.load.draw(count as usize),
            Some(ClosedLoop {
                clients: clients as usize,
                pace,
            }),
            logs,
        )
    }

    /// The requests after which a queue has settled, at a rate.
    fn steady_count(&self) -> Result<u64> {
        Ok(LEAST_POISSON_REQUESTS.max(UNSTEADY_PART * self.saturation()?.sequences) as u64)
    }

    /// Requests are dealt to the schedulers in turn. With `logs`, each keeps its steps.
    fn histories(&self, schedulers: u64, logs: bool) -> Result<Vec<(f64, History)>> {
        match self.load.arrivals {
            Arrivals::Clients(clients) => {
                let (each, more) = (clients / schedulers, clients % schedulers);
                let kinds = [(schedulers - more, each), (more, each + 1)]
                    .into_iter()
                    .filter(|&(copies, clients)| copies > 0 && clients > 0);
                kinds
                    .map(|(copies, clients)| Ok((copies as f64, self.closed_loop(clients, logs)?)))
                    .collect()
            }
            Arrivals::Rate(rate) => {
                let count = self.options.count.unwrap_or(self.steady_count()?) as usize;
                Ok(vec![(
                    schedulers as f64,
                    self.serve(self.load.poisson(count, rate, schedulers), None, logs)?,
                )])
            }
            Arrivals::Replay => {
                let (rows, stride) = (&self.load.rows, schedulers as usize);
                let dealt = |first: usize| rows.iter().skip(first).step_by(stride).copied().collect();
                (0..stride.min(rows.len()))
                    .map(|first| Ok((1.0, self.serve(dealt(first), None, logs)?)))
                    .collect()
            }
        }
    }

    /// One figure of each request that counts, with its weight.
    fn samples(&self, histories: &[(f64, History)], of: impl Fn(&Served) -> Option<f64>) -> Vec<(f64, f64)> {
        let mut samples = Vec::new();
        for (copies, history) in histories {
            let all = history.served.len();
            let unsteady = if matches!(self.load.arrivals, Arrivals::Rate(_)) {
                all / UNSTEADY_PART
            } else {
                0
            };
            samples.extend(
                history.served[unsteady..all - unsteady]
                    .iter()
                    .filter_map(|served| Some((of(served)?, *copies))),
            );
        }
        samples
    }

    pub fn simulate(&self, replicas: u64) -> Result<Measurement> {
        let (schedulers, percentile) = (self.schedulers(replicas), self.options.percentile());
        let histories = self.histories(schedulers, false)?;
        let mut limits = Vec::new();
        let mut latency =
            |name: &'static str, limit: Option<crate::units::Duration>, of: fn(&Served) -> Option<f64>| {
                let (latency, seconds) = Latency::of(self.samples(&histories, of), percentile)?;
                limits.extend(limit.map(|limit| Limit::new(name, percentile, limit.0.seconds(), seconds)));
                Some(latency)
            };
        let first_token = latency("first_token", self.options.first_token_limit, |served| {
            Some(served.first_token - served.request.sent)
        });
        let per_token = latency("per_token", self.options.per_token_limit, |served| {
            (served.request.output > 1)
                .then(|| (served.ended - served.first_token) / (served.request.output - 1) as f64)
        });
        let is_overloaded = match self.load.offered_rate() {
            None => false,
            // A table that ends before the engine has filled is a burst, and no sustained load.
            Some(_)
                if self.load.arrivals == Arrivals::Replay
                    && self.load.rows.len() <= 2 * schedulers as usize * self.saturation()?.sequences =>
            {
                false
            }
            Some(rate) => rate > self.capacity(replicas)?,
        };
        Ok(Measurement {
            histories,
            first_token,
            per_token,
            limits,
            is_overloaded,
        })
    }

    fn throughput(&self, measured: &Measurement, capacity: f64) -> f64 {
        let end = |history: &History| {
            history
                .served
                .iter()
                .map(|served| served.ended)
                .fold(f64::MIN_POSITIVE, f64::max)
        };
        let histories = measured.histories.iter();
        match self.load.arrivals {
            Arrivals::Rate(rate) => rate.min(capacity),
            Arrivals::Clients(_) => histories
                .map(|(copies, history)| copies * history.served.len() as f64 / end(history))
                .sum(),
            Arrivals::Replay => {
                self.load.rows.len() as f64 / histories.map(|(_, history)| end(history)).fold(0.0, f64::max)
            }
        }
    }

    fn guesses(&self) -> Guesses {
        let (mut guesses, mesh) = (self.load.guesses.clone(), self.job.target.mesh);
        guesses.add(
            "caching",
            "no prompt shares a prefix with another, and there is no speculative decoding",
        );
        if mesh.data > 1 {
            guesses.add(
                "replicas",
                "requests are dealt to the replicas in turn, and replicas do not wait for each other",
            );
        }
        if mesh.pipeline > 1 {
            let (batches, rule) = (
                self.schedulers_per_replica,
                "have equal parts of the cache, and never wait for each other",
            );
            guesses.add("pp", format!("the batches in a pipeline, {batches} at a time, {rule}"));
        }
        if self.runtime.page_tokens == 1 {
            guesses.add(
                "runtime",
                "this profile is not of a paged server, and is run as if it batched continuously",
            );
        }
        guesses
    }

    /// One request alone, which tells what the steps rest on, and how sure their times are.
    fn alone(&self, simulator: &Simulator, service: &Service) -> Result<Simulation> {
        simulator.evaluate(&with_lengths(&service.scenario, self.load.mean_request()))
    }

    /// The steps of the first scheduler.
    pub fn trace(&self, simulator: &Simulator, service: &Service) -> Result<Simulation> {
        let histories = if self.fits() {
            self.histories(self.schedulers(self.replicas()), true)?
        } else {
            Vec::new()
        };
        let entries = histories
            .into_iter()
            .next()
            .and_then(|(_, history)| history.log)
            .unwrap_or_default();
        let mut simulation = self.alone(simulator, service)?;
        simulation.report.devices.truncate(1);
        simulation.replay = Box::new(StepLog {
            entries,
            weight_bytes: self.footprint.weights,
        });
        Ok(simulation)
    }

    /// The report of `service`, which has this layout.
    pub fn report(&self, simulator: &Simulator, service: &Service) -> Result<ServingReport> {
        let replicas = self.replicas();
        let alone = self.alone(simulator, service)?.report;
        let mut guesses = self.guesses();
        alone
            .guesses
            .iter()
            .for_each(|guess| guesses.add(&guess.subject, &guess.message));
        let options = Options {
            step_tokens: Some(self.runtime.step_tokens),
            step_sequences: Some(self.runtime.step_sequences),
            memory_fraction: Some(self.runtime.memory_fraction),
            percentile: Some(self.options.percentile()),
            seed: self.options.seed.or(Some(0)),
            ..self.options.clone()
        };
        let settings = alone
            .scenario
            .into_iter()
            .filter(|(flag, _)| flag == "model" || Service::SCENARIO_FLAGS.contains(&flag.as_str()));
        let is_known = self.footprint.allowed.is_some();
        let cache_bytes = self.cache.room.saturating_mul(self.schedulers_per_replica);
        let mut report = ServingReport {
            scenario: settings.chain(options.json()).collect(),
            load: self.load.describe(),
            fits: self.fits(),
            replicas,
            memory: ServingMemory {
                allowed_bytes: self.footprint.allowed,
                required_bytes: self.footprint.needed,
                weights_bytes: self.footprint.weights,
                cache_bytes: is_known.then_some(cache_bytes),
                longest_request_tokens: self.cache.longest().filter(|_| is_known),
                peak_cache_bytes: 0,
            },
            step_low_ratio: alone.step_low_seconds / alone.step_seconds,
            step_high_ratio: alone.step_high_seconds / alone.step_seconds,
            dollars_per_hour: alone.dollars_per_hour,
            guesses: guesses.into_vec(),
            warnings: self.job.warnings.clone(),
            ..ServingReport::default()
        };
        if self.fits() {
            self.check_lengths()?;
            self.fill_in(&mut report, self.simulate(replicas)?, self.capacity(replicas)?);
            let steady = self.steady_count()?;
            if matches!(self.load.arrivals, Arrivals::Rate(_)) && self.options.count.is_some_and(|count| count < steady)
            {
                report.warnings.push(format!(
                    "with under {} requests the engine may never fill, so the latencies may be far too low",
                    show::grouped(steady)
                ));
            }
        }
        Ok(report)
    }

    fn fill_in(&self, report: &mut ServingReport, measured: Measurement, capacity: f64) {
        let (rate, mean) = (self.throughput(&measured, capacity), self.load.mean_request());
        let total = |of: &dyn Fn(&History) -> f64| {
            measured
                .histories
                .iter()
                .map(|(copies, history)| copies * of(history))
                .sum::<f64>()
        };
        let per_million = |tokens: u64| {
            report
                .dollars_per_hour
                .map(|dollars| dollars / 3600.0 / (rate * tokens as f64) * 1e6)
        };
        (
            report.dollars_per_million_output_tokens,
            report.dollars_per_million_tokens,
        ) = (per_million(mean.output), per_million(mean.length()));
        (report.requests_per_second, report.output_tokens_per_second) = (rate, rate * mean.output as f64);
        report.capacity_requests_per_second = capacity;
        let is_close = matches!(self.load.arrivals, Arrivals::Rate(_)) && rate * report.step_high_ratio > capacity;
        if is_close && !measured.is_overloaded {
            report.warnings.push(format!(
                "the load is {} of the capacity; an engine within the error of this prediction would be overloaded",
                show::percent(rate / capacity)
            ));
        }
        report.mean_batch = total(&|history| history.sequence_seconds) / total(&|history| history.busy_seconds);
        report.preemptions_per_request =
            total(&|history| history.preemptions as f64) / total(&|history| history.served.len() as f64);
        report.simulated_requests = measured
            .histories
            .iter()
            .map(|(_, history)| history.served.len() as u64)
            .sum();
        let most_bytes = measured
            .histories
            .iter()
            .map(|(_, history)| history.most_bytes)
            .max()
            .unwrap_or(0);
        report.memory.peak_cache_bytes = most_bytes.saturating_mul(self.schedulers_per_replica);
        let whole = self.samples(&measured.histories, |served| Some(served.ended - served.request.sent));
        report.whole_request = Latency::of(whole, 100.0).map(|(latency, _)| latency);
        (report.meets_limits, report.overloaded) = (measured.meets_limits(), measured.is_overloaded);
        (report.first_token, report.per_token, report.limits) =
            (measured.first_token, measured.per_token, measured.limits);
    }
}
