//! A forward pass of the whole model, on one device or through the stages of a pipeline.

use std::sync::Arc;

use super::lowering::Prepared;
use super::outcome::Outcome;
use super::pass::Pass;
use super::plan;
use super::setup::Setup;
use super::simulation::{Event, PassLabel, PlacedBuffer, Replay, Traffic};
use crate::error::{Result, ensure};
use crate::graph::{CollectiveKind, DType, Graph, Group, Guesses, Node};
use crate::import::{Binding, Facts};
use crate::report::{ChainReport, MergeReport, NodeReport, Report, Tally, TimeSplit};
use crate::runtime::{Balance, Executor};
use crate::schedule::{Clocks, Summary};
use crate::transform::{Placement, Splitter, deal_layers, split_layers};
use crate::units::Picos;

pub struct Forward {
    pub stages: Vec<Pass>,
    /// The bytes and the time of the send after each stage but the last.
    sends: Vec<(u64, Picos)>,
    pub facts: Facts,
    pub guesses: Guesses,
    parameters: u64,
    /// Of one replica.
    pub matmul_flops: f64,
    dtype: Option<DType>,
}

impl Setup {
    /// The seconds of a node on the main device, with all the trips of a `Repeat`.
    fn seconds_of(&self, graph: &Graph, node: &Node, placement: &Placement) -> f64 {
        match node.repeat() {
            Some(repeat) => {
                repeat.count as f64
                    * repeat
                        .body
                        .nodes
                        .iter()
                        .map(|node| self.seconds_of(&repeat.body, node, placement))
                        .sum::<f64>()
            }
            None => self.pricer(placement).price(graph, node).total.seconds(),
        }
    }

    /// Deals layers of these costs to the chunks of the pipeline. `ends` are the costs before and after them.
    /// A cost is a time, except that a training runtime may balance by weights.
    pub fn layer_shares(&self, costs: &[f64], ends: (f64, f64), chunks: usize) -> Result<Vec<u64>> {
        // Balancing by cost may give the embedding and the output layer chunks of their own.
        let most = costs.len()
            + if self.runtime.stage_balance == Balance::Layers {
                0
            } else {
                2
            };
        ensure!(
            chunks <= most,
            "{} layers do not fill a pipeline of {chunks} chunks",
            costs.len(),
            help("pp x virtual stages can be up to {most}")
        );
        Ok(deal_layers(costs, ends, chunks, self.runtime.stage_balance))
    }

    /// Cuts a forward graph into parts of equal cost.
    pub fn split(&self, mut graph: Graph, parts: usize) -> Result<Vec<Graph>> {
        if parts == 1 {
            return Ok(vec![graph]);
        }
        let placement = Placement::on(&self.cluster.main().device);
        let costs: Vec<f64> = graph
            .nodes
            .iter()
            .map(|node| self.seconds_of(&graph, node, &placement))
            .collect();
        let edges = if self.model.architecture.is_some() {
            let (mut layers, mut ends) = (Vec::new(), (0.0, 0.0));
            for (node, &cost) in graph.nodes.iter().zip(&costs) {
                match node.repeat() {
                    Some(repeat) => {
                        layers.extend(std::iter::repeat_n(cost / repeat.count as f64, repeat.count as usize))
                    }
                    None => *if layers.is_empty() { &mut ends.0 } else { &mut ends.1 } += cost,
                }
            }
            split_layers(&mut graph, &self.layer_shares(&layers, ends, parts)?)
        } else {
            let kernels = costs.iter().filter(|&&cost| cost > 0.0).count();
            ensure!(
                parts <= kernels,
                "{kernels} kernels do not fill a pipeline of {parts} chunks",
                help("pp x virtual stages can be up to {kernels}")
            );
            Splitter::new(&graph).balanced_edges(&costs, parts)
        };
        let splitter = Splitter::new(&graph);
        Ok(edges
            .windows(2)
            .map(|edge| splitter.extract(edge[0]..edge[1]))
            .collect())
    }

    /// One rank's bytes, and the time, to hand `bytes` of activations from a stage to another.
    pub fn send(&self, bytes: u64, from: usize, to: usize, placement: &Placement) -> (u64, Picos) {
        let (pricer, mesh) = (self.pricer(placement), self.mesh);
        // Tensor-parallel ranks that hold the same activations each send a part, and gather them on arrival.
        let copies = if self.settings.sequence_parallel {
            1
        } else {
            mesh.tensor
        };
        let gather = if copies > 1 {
            pricer.collective(CollectiveKind::AllGather, bytes, mesh.span(Group::Tensor))
        } else {
            Picos::ZERO
        };
        let part = bytes.div_ceil(copies);
        (
            part,
            pricer.collective(
                CollectiveKind::SendReceive,
                part,
                mesh.span_between(from as u64, to as u64),
            ) + gather,
        )
    }
}

impl Forward {
    pub fn build(setup: &Arc<Setup>, binding: &Binding) -> Result<Self> {
        let Prepared {
            bound,
            taps,
            parameters,
            matmul_flops,
            dtype,
        } = setup.prepare(binding)?;
        let (facts, mut guesses) = (bound.facts, bound.guesses);
        let graphs = setup.split(bound.graph, setup.mesh.pipeline as usize)?;
        let stages = graphs
            .into_iter()
            .map(|graph| Pass::of(setup, graph, &taps, facts.inputs.is_open, &mut guesses))
            .collect::<Result<Vec<_>>>()?;
        ensure!(
            stages.len() == 1 || stages.iter().all(|stage| stage.placement.devices.len() == 1),
            "a graph that is spread over devices by its file cannot also be cut into stages",
            help("drop --pp")
        );
        setup.check_node_names(stages.iter().map(|stage| &stage.graph))?;
        let send = |(index, stage): (usize, &Pass)| {
            setup.send(
                stage
                    .graph
                    .outputs
                    .iter()
                    .map(|&output| stage.graph[output].bytes())
                    .sum(),
                index,
                index + 1,
                &stage.placement,
            )
        };
        let sends = stages[..stages.len() - 1].iter().enumerate().map(send).collect();
        Ok(Self {
            stages,
            sends,
            facts,
            guesses,
            parameters,
            matmul_flops,
            dtype,
        })
    }

    fn setup(&self) -> &Arc<Setup> {
        &self.stages[0].setup
    }

    /// A stage's pass, and then its send.
    fn stage_summary(&self, index: usize) -> Summary {
        let (own, send) = (
            self.stages[index].timeline.summary,
            self.sends.get(index).map_or(Picos::ZERO, |&(_, time)| time),
        );
        Summary {
            cold: own.cold + send,
            queued: own.queued + send,
            ..own
        }
    }

    fn slowest_stage(&self) -> Summary {
        (0..self.stages.len())
            .map(|index| self.stage_summary(index))
            .max_by_key(|summary| summary.cold)
            .unwrap_or_default()
    }

    /// The time from one pass to the next, when they follow each other through the stages.
    pub fn pace(&self) -> Picos {
        self.slowest_stage().cold
    }

    /// From the first stage's start to the last one's end.
    pub fn latency(&self) -> Picos {
        (0..self.stages.len()).map(|index| self.stage_summary(index).cold).sum()
    }

    /// Adds `times` passes, of which `alone` cross the pipeline with no other behind them.
    pub fn count_into(&self, times: f64, alone: f64, time: &mut TimeSplit, tally: &mut Tally) {
        let slowest = self.slowest_stage();
        let own = TimeSplit::of(&slowest);
        time.compute_seconds += times * own.compute_seconds;
        time.communication_seconds += times * own.communication_seconds;
        time.host_seconds += times * own.host_seconds;
        time.bubble_seconds += alone * (self.latency() - slowest.cold).seconds();
        for stage in &self.stages {
            tally.add(
                &stage.graph,
                &stage.timeline,
                times,
                &stage.setup.pricer(&stage.placement),
            );
        }
        tally.crosses_nodes |= self.stages.len() > 1 && self.setup().mesh.ranks() > self.setup().mesh.per_node;
    }

    fn replicas(&self) -> u64 {
        if self.stages[0].placement.is_spread {
            1
        } else {
            self.setup().mesh.data
        }
    }

    /// Fills in the memory of each device, and with `--nodes` the lists.
    pub fn describe(&self, report: &mut Report) {
        let setup = self.setup();
        let mut entry = Picos::ZERO;
        for (index, stage) in self.stages.iter().enumerate() {
            let lifetimes = stage.lifetimes();
            let (mut devices, failure) = stage.memory(&lifetimes);
            devices[0].count = self.replicas() * setup.mesh.tensor;
            devices[0].stage = (self.stages.len() > 1).then_some(index as u64);
            report.devices.extend(devices);
            report.failure = report.failure.take().or(failure);
            if setup.settings.nodes {
                NodeReport::list(
                    &stage.graph,
                    &stage.timeline,
                    Clocks::idle_at(entry),
                    1,
                    &stage.placement.names,
                    report.nodes.get_or_insert_default(),
                );
                report
                    .merges
                    .get_or_insert_default()
                    .extend(lifetimes.merges.iter().map(MergeReport::of));
            }
            if setup.settings.nodes && setup.runtime.executor == Executor::Chains {
                report
                    .chains
                    .get_or_insert_default()
                    .extend(ChainReport::list(&stage.graph, &stage.timeline));
            }
            entry += self.stage_summary(index).cold;
        }
    }

    /// An outcome with the facts of this model, and no times yet.
    pub fn empty_outcome(&self) -> Outcome {
        let mut outcome = Outcome::new(
            &self.facts,
            self.dtype,
            self.guesses.clone(),
            self.stages[0].placement.clone(),
        );
        outcome.report.parameters = self.parameters;
        outcome
    }

    /// A step of as many passes as `--global-batch` needs.
    pub fn into_outcome(self) -> Result<Outcome> {
        let (setup, mut outcome) = (self.setup(), self.empty_outcome());
        let passes = plan::micro_batches(&setup.settings, &setup.mesh, self.facts.inputs.batch)?;
        let all_passes = passes as f64 * self.replicas() as f64;
        outcome.step = self.latency() + self.pace() * (passes - 1);
        outcome.samples = self.facts.inputs.batch.map(|batch| batch as f64 * all_passes);
        outcome.tokens = outcome
            .samples
            .zip(self.facts.inputs.seq)
            .map(|(samples, length)| samples * length as f64);
        outcome.report.matmul_flops = self.matmul_flops * all_passes;
        self.count_into(passes as f64, 1.0, &mut outcome.report.time, &mut outcome.tally);
        self.describe(&mut outcome.report);
        if self.facts.holds_training_step {
            let replicas = if self.replicas() > 1 {
                ", and its replicas exchange no gradients"
            } else {
                ""
            };
            outcome.guesses.add(
                "train",
                format!("the graph holds its own training step, which is simulated as it stands{replicas}"),
            );
        }
        outcome.replay = Some(Box::new(Passes {
            forward: self,
            count: passes,
        }));
        Ok(outcome)
    }

    pub fn event_count(&self) -> u64 {
        self.stages.iter().fold(0, |total, stage| {
            total.saturating_add(stage.timeline.unrolled_len(&stage.graph) + 1)
        })
    }

    /// Gives the events of one pass that arrives at `time`, when the stages are free at `free_at`. Returns its end.
    pub fn unroll(
        &self,
        mut time: Picos,
        free_at: &mut [Picos],
        pass: PassLabel,
        visitor: &mut dyn FnMut(Event<'_>),
    ) -> Picos {
        for (place, stage) in self.stages.iter().enumerate() {
            time = time.max(free_at[place]);
            stage.unroll_from(Clocks::idle_at(time), pass, place, visitor);
            time += stage.timeline.duration();
            if let Some(&(bytes, length)) = self.sends.get(place) {
                let (kind, group, peer) = (CollectiveKind::SendReceive, Group::Pipeline, Some(place + 1));
                visitor(Event::Traffic(Traffic {
                    place,
                    pass,
                    name: "activations",
                    kind,
                    group,
                    peer,
                    bytes,
                    start: time,
                    end: time + length,
                }));
                time += length;
            }
            free_at[place] = time;
        }
        time
    }
}

struct Passes {
    forward: Forward,
    count: u64,
}

impl Replay for Passes {
    fn event_count(&self) -> u64 {
        self.forward.event_count().saturating_mul(self.count)
    }

    fn unroll(&self, visitor: &mut dyn FnMut(Event<'_>)) -> Result<()> {
        let mut free_at = vec![Picos::ZERO; self.forward.stages.len()];
        for index in 0..self.count {
            self.forward.unroll(
                Picos::ZERO,
                &mut free_at,
                if self.count == 1 {
                    PassLabel::Only
                } else {
                    PassLabel::MicroBatch(index)
                },
                visitor,
            );
        }
        Ok(())
    }

    fn offsets(&self) -> Option<Vec<PlacedBuffer>> {
        if let [only] = &self.forward.stages[..] {
            only.offsets()
        } else {
            None
        }
    }
}
