//! The report of a deployment, and its trace.

use super::Service;
use super::deployment::Deployment;
use super::findings::Findings;
use super::load::Arrivals;
use super::log::StepLog;
use super::measurement::Measurement;
use super::options::{Options, Rate};
use super::pool::Pool;
use super::runs::MOST_ENGINES;
use crate::analysis::{price_deviation, rent_per_hour};
use crate::error::Result;
use crate::evidence::{Basis, Feature, Quantity, Ratios, Record, Workload};
use crate::graph::{Guess, Guesses};
use crate::names::distinct;
use crate::report::{PromptPool, Report, ServingReport};
use crate::simulator::{Simulation, Simulator};
use crate::units::{Share, show};

impl Deployment<'_> {
    /// One request alone, which tells what the steps rest on, and how sure their times are.
    fn alone(&self, simulator: &Simulator, pool: &Pool) -> Result<Simulation> {
        let (scenario, mean) = (&pool.job.scenario, self.load.mean_request());
        simulator.evaluate(&if self.load.generates {
            self.load.scenario_of(scenario, mean)
        } else {
            scenario.clone()
        })
    }

    /// The steps of the first engine.
    pub fn trace(&self, simulator: &Simulator) -> Result<Simulation> {
        let histories = if self.fits() {
            self.histories(self.size(), self.load.arrivals, true)?
        } else {
            Vec::new()
        };
        let entries = histories.into_iter().next().and_then(|(_, history)| history.usage.log);
        let mut simulation = self.alone(simulator, &self.main)?;
        simulation.report.devices.truncate(1);
        let weight_bytes = self.main.memory.weights_bytes;
        simulation.replay = Box::new(StepLog {
            entries: entries.unwrap_or_default(),
            weight_bytes,
        });
        Ok(simulation)
    }

    fn guesses(&self) -> Guesses {
        let (mut guesses, main, options) = (self.load.guesses.clone(), &self.main, &self.options);
        self.pools().for_each(|pool| guesses.extend(&pool.guesses));
        if self.load.generates && !self.load.shares_text() {
            guesses.add(
                "caching",
                "no prompt shares text with another; say otherwise with --shared-prefix or --turns",
            );
        }
        if self.load.recurring_texts() > 0 {
            guesses.add(
                "caching",
                "the caches have seen this load before, and all shared texts are equally common",
            );
        }
        if !self.load.blocks.is_empty() {
            guesses.add(
                "caching",
                "where more requests are simulated than the trace has, as for the capacity, each pass through it is new text",
            );
        }
        let shape = main.rules.cache;
        if self.load.shares_text() && shape.window_bytes + shape.state_bytes > 0 {
            guesses.add(
                "cached state",
                "the engine keeps the window and the recurrent state at the end of each shared text",
            );
        }
        if options.router.is_none() && self.entrance().replicas > 1 {
            guesses.add(
                "replicas",
                "requests are dealt to the replicas in turn, which flatters the tails; try --router random",
            );
        }
        if self.engines(self.size()) > MOST_ENGINES && !self.is_symmetric() {
            guesses.add(
                "fleet",
                format!("{MOST_ENGINES} of its engines are simulated, with their share of the load"),
            );
        }
        if options.speculate.is_some() && options.accepted.is_none() {
            let advice = "it depends on the text, so measure it and give --accepted";
            guesses.add(
                "accepted",
                format!("a step is taken to yield {} tokens; {advice}", main.rules.accepted),
            );
        }
        if self.prompts.is_some() {
            guesses.add(
                "pools",
                "a prompt's whole KV cache is sent once it is computed, and the decode pool gives the first token",
            );
        }
        if main.engines_per_replica > 1 {
            let rule = "have equal parts of the KV cache, and never wait for each other";
            guesses.add(
                "pp",
                format!(
                    "the batches in a pipeline, {} at a time, {rule}",
                    main.engines_per_replica
                ),
            );
        }
        if self.load.generates && !main.job.target.runtime.is_paged() {
            guesses.add(
                "runtime",
                "this profile is not of a paged server, and is run as if it batched continuously",
            );
        }
        guesses
    }

    /// Every setting as it was resolved.
    fn echo(
        &self,
        simulator: &Simulator,
        service: &Service,
        alone: &Report,
    ) -> Result<serde_json::Map<String, serde_json::Value>> {
        let (main, prompts, given) = (&self.main, self.prompts.as_ref(), &self.options);
        let generates = self.load.generates;
        let options = Options {
            percentile: Some(given.percentile()),
            seed: Some(self.load.seed),
            arrivals: match self.load.arrivals {
                Arrivals::Rate(_, pattern) | Arrivals::Highest(pattern) => Some(pattern),
                _ => given.arrivals,
            },
            router: Some(given.routing()),
            prefix_caching: generates.then_some(main.rules.caches_prefixes),
            attention_dp: generates.then_some(main.layout.attention),
            prefill_replicas: prompts.map(|pool| pool.replicas),
            prefill_tp: prompts.map(|pool| pool.layout.tensor),
            prefill_attention_dp: prompts.map(|pool| pool.layout.attention),
            prefill_ep: prompts.map(|pool| pool.layout.expert),
            accepted: given.speculate.map(|_| main.rules.accepted),
            ..given.clone()
        };
        let mut own = service.scenario.settings.clone();
        simulator.sources.cluster(&mut own)?;
        own.ep = Some(main.layout.expert);
        own.step_tokens = generates.then_some(main.rules.step_tokens);
        own.step_sequences = Some(main.rules.step_sequences);
        own.memory_fraction = generates.then_some(Share(main.job.engine.memory_fraction));
        let mut settings = alone.scenario.clone();
        settings.retain(|flag, _| flag == "model" || Service::SCENARIO_FLAGS.contains(&flag.as_str()));
        let decided = [
            "cluster",
            "ep",
            "prompt",
            "step-tokens",
            "step-sequences",
            "memory-fraction",
        ];
        settings.extend(
            own.json()
                .into_iter()
                .filter(|(flag, value)| decided.contains(&flag.as_str()) && !value.is_null()),
        );
        settings.extend(options.json());
        Ok(settings)
    }

    fn rent(&self, simulator: &Simulator, service: &Service, guesses: &mut Guesses) -> Result<Option<f64>> {
        let cluster = simulator.sources.cluster(&mut service.scenario.settings.clone())?;
        let apart = self.prompts.as_ref().filter(|_| self.options.prefill_cluster.is_some());
        let clusters = [&cluster].into_iter().chain(apart.map(|pool| &pool.job.target.cluster));
        Ok(clusters.map(|cluster| rent_per_hour(cluster, guesses)).sum())
    }

    /// That of one request `alone`, with what only a server has.
    fn basis(&self, alone: &Report) -> Basis {
        let mut basis = alone.basis.clone();
        if self.load.generates {
            basis.setup.workload = Workload::Serving;
        }
        let features = [
            (Feature::Speculation, self.options.speculate > Some(0)),
            (Feature::SplitPools, self.prompts.is_some()),
            (Feature::AttentionReplicas, self.options.attention_dp > Some(1)),
        ];
        let used = features.into_iter().filter(|&(_, is_used)| is_used);
        basis.setup.features.extend(used.map(|(feature, _)| feature));
        basis
    }

    /// The report of `service`, which has this layout. A search may have `findings` about it already.
    pub fn report(
        &self,
        simulator: &Simulator,
        service: &Service,
        findings: Option<&Findings>,
    ) -> Result<ServingReport> {
        let (size, mut guesses) = (self.size(), self.guesses());
        let alone = self
            .pools()
            .map(|pool| Ok(self.alone(simulator, pool)?.report))
            .collect::<Result<Vec<_>>>()?;
        // That a lone batch leaves a pipeline's stages idle says nothing about a server.
        for guess in alone
            .iter()
            .flat_map(|report| &report.guesses)
            .filter(|guess| guess.subject != "pp" && guess.subject != Guess::ABOUT_EVIDENCE)
        {
            guesses.push(guess.clone());
        }
        let basis = self.basis(&alone[0]);
        basis.guess().into_iter().for_each(|guess| guesses.push(guess));
        let [step, first] =
            [Quantity::PerToken, Quantity::FirstToken].map(|time| basis.ratios(Record::built_in(), time));
        let refusals: Vec<String> = self
            .pools()
            .flat_map(|pool| pool.job.refusals().into_iter().chain(pool.context_refusal()))
            .collect();
        let warnings = self
            .pools()
            .flat_map(|pool| pool.job.warnings.iter().cloned())
            .chain(self.options.warnings(self.load.decodes()));
        let lacking = self.pools().find(|pool| !pool.fits).unwrap_or(&self.main);
        let pace = if matches!(self.options.rate, Some(Rate::PerSecond(_))) {
            Ratios::EXACT
        } else {
            step
        };
        let cost = pace.widened(price_deviation(&self.main.job.target.cluster));
        let mut report = ServingReport {
            scenario: self.echo(simulator, service, &alone[0])?,
            load: self.load.describe(self.load.arrivals),
            fits: self.fits() && alone.iter().flat_map(|report| &report.hosts).all(|host| host.fits),
            launchable: refusals.is_empty(),
            devices: self.pools().map(|pool| pool.replicas * pool.layout.devices()).sum(),
            replicas: size.main,
            memory: lacking.memory,
            step_low_ratio: step.low,
            step_high_ratio: step.high,
            cost_low_ratio: cost.low,
            cost_high_ratio: cost.high,
            first_token_low_ratio: first.low,
            first_token_high_ratio: first.high,
            close_call: alone.iter().any(|report| report.close_call),
            evidence: basis.evidence(),
            basis,
            dollars_per_hour: self.rent(simulator, service, &mut guesses)?,
            guesses: guesses.into_vec(),
            warnings: distinct(warnings.chain(refusals)),
            ..ServingReport::default()
        };
        if report.fits {
            self.check_lengths()?;
            let known = findings.and_then(|findings| self.adopt(findings));
            let is_known = known.is_some();
            let measured = known.map_or_else(|| self.simulate(size, self.load.arrivals), Ok)?;
            let slower_at = match measured.meets_limits() && !is_known {
                true => self.slower_at(size, measured.arrivals)?,
                false => None,
            };
            self.fill_in(&mut report, &measured)?;
            self.warn(&mut report, &measured, slower_at)?;
            (report.first_token, report.per_token) = (measured.first_token, measured.per_token);
            report.whole_request = measured.whole_request;
            report.limits = measured.limits;
        }
        Ok(report)
    }

    fn fill_in(&self, report: &mut ServingReport, measured: &Measurement) -> Result<()> {
        let (capacity, [prompt, output]) = (self.capacity_in(self.size(), measured)?, self.load.mean_lengths());
        let rate = match measured.arrivals {
            Arrivals::Rate(rate, _) => rate.min(capacity),
            _ => measured.throughput,
        };
        report.load = self.load.describe(measured.arrivals);
        report.requests_per_second = rate;
        // Clients that never fill the cache are spared the preemptions of a long queue, and may be served faster.
        report.capacity_requests_per_second = capacity.max(rate);
        let dollars_per_request = report.dollars_per_hour.map(|dollars| dollars / 3600.0 / rate);
        report.dollars_per_million_requests = dollars_per_request.map(|dollars| dollars * 1e6);
        if self.load.generates {
            let per_million = |tokens: f64| dollars_per_request.map(|dollars| dollars / tokens * 1e6);
            report.dollars_per_million_output_tokens = per_million(output);
            report.dollars_per_million_tokens = per_million(prompt + output);
            report.output_tokens_per_second = rate * output;
        }
        report.cache_hit_rate = self.load.shares_text().then_some(measured.hit_rate);
        report.mean_batch = measured.mean_batch;
        report.preemptions_per_request = measured.preemptions_per_request;
        report.simulated_requests = measured.simulated_requests;
        report.memory.peak_cache_bytes = measured.most_bytes.saturating_mul(self.main.engines_per_replica);
        if let Some(pool) = &self.prompts {
            let mut memory = pool.memory;
            memory.peak_cache_bytes = measured.most_prompt_bytes.saturating_mul(pool.engines_per_replica);
            let [decoding, prompts] = self.pool_capacities(self.size())?;
            report.prefill = Some(PromptPool {
                replicas: pool.replicas,
                capacity_requests_per_second: prompts,
                decoding_capacity_requests_per_second: decoding,
                transfer_seconds: self.transfer_seconds(self.route(self.size()), self.load.mean_request().prompt),
                memory,
            });
        }
        (report.meets_limits, report.overloaded) = (measured.meets_limits(), measured.is_overloaded);
        Ok(())
    }

    /// `slower_at` is a lower rate at which the limits are missed.
    fn warn(&self, report: &mut ServingReport, measured: &Measurement, slower_at: Option<f64>) -> Result<()> {
        let utilization = report.requests_per_second / report.capacity_requests_per_second;
        if let Arrivals::Rate(rate, _) = measured.arrivals {
            if utilization * report.step_high_ratio > 1.0 && !measured.is_overloaded {
                report.warnings.push(format!(
                    "the load is {} of the capacity; an engine within the error of this prediction would be overloaded",
                    show::percent(utilization)
                ));
            }
            if let Some(pause) = self.shortened_pause(self.size(), rate) {
                report.warnings.push(format!(
                    "too many conversations are open to simulate, so each pauses for only {}, and more may be cached",
                    show::seconds(pause)
                ));
            }
            let steady = self.steady_count(self.size(), 1, rate)?;
            if self.options.count.is_some_and(|count| count < steady) {
                report.warnings.push(format!(
                    "with under {} requests the engine may never fill, so the latencies may be far too low",
                    show::grouped(steady)
                ));
            }
        }
        if let Some(rate) = slower_at {
            let cause = "since prompts go first, and many small steps of them stall decoding";
            report.warnings.push(format!(
                "the limits are missed at only {} requests a second, {cause}",
                show::rounded(rate)
            ));
        }
        let whole = measured
            .whole_request
            .as_ref()
            .map_or(0.0, |latency| latency.mean_seconds);
        let queued = measured.queued_seconds;
        // A lone client waits too, for the step that is being formed, which is much of a very short request.
        if let Arrivals::Clients(clients) = measured.arrivals
            && queued > whole / 3.0
            && self.load.generates
            && (self.prompts.is_some() || clients > self.engines(self.size()) * self.saturation(self.size())?.sequences)
        {
            let message = format!(
                "more clients ask than the engines hold, so each request first waits {}",
                show::seconds(queued)
            );
            report.warnings.push(message);
        }
        let entrance = self.entrance();
        if !entrance.job.target.runtime.chunks_prompts && self.load.longest().prompt > entrance.rules.step_tokens {
            report.warnings.push(format!(
                "by default this engine rejects prompts of over {} tokens; start it with chunked prefill, as is simulated \
                here, or raise --step-tokens",
                show::grouped(entrance.rules.step_tokens)
            ));
        }
        if self.load.shares_text() && !entrance.rules.caches_prefixes && self.options.prefix_caching.is_none() {
            report
                .warnings
                .push("this runtime reuses no shared text by default; add --prefix-caching true".to_owned());
        }
        Ok(())
    }
}
