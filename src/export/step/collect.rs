//! From the events of a replay to a [`Chart`].

use compact_str::{CompactString, ToCompactString, format_compact};
use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use super::{Activity, Chart, Label, Part, Span, Track, waits};
use crate::cluster::Device;
use crate::cost::{Kernel, KernelClass};
use crate::error::Result;
use crate::graph::{Graph, Node, Op, Phase, Role, Transfer, ValueId};
use crate::machine::{Event, PassLabel, Resource, ServedSteps, Traffic};
use crate::memory::ByKind;
use crate::report::Bound;
use crate::schedule::{Lane, NodeRun};
use crate::simulator::Simulation;
use crate::units::Picos;

#[derive(Default)]
struct Collector {
    step: Chart,
    label_ids: FxHashMap<(CompactString, CompactString, Part, u64, u64), u32>,
    /// The span after which each value of each graph was last there, and in which pass.
    producers: FxHashMap<(*const Graph, ValueId), (PassLabel, Option<u32>)>,
    /// The latest node of each place.
    latest: Vec<Option<u32>>,
}

impl Chart {
    pub fn of(simulation: &Simulation) -> Result<Self> {
        let places = simulation.report.devices.len();
        let step = Self {
            memory: vec![Vec::new(); places],
            ..Self::default()
        };
        let mut collector = Collector {
            step,
            latest: vec![None; places],
            ..Collector::default()
        };
        simulation.unroll(&mut |event| match event {
            Event::Node { place, pass, run, live } => {
                collector.add_run(place, pass, &run, &simulation.device);
                sample(&mut collector.step.memory[place], run.start, live);
            }
            Event::Traffic(traffic) => collector.add_traffic(&traffic),
            Event::Span {
                place,
                pass,
                name,
                on,
                bytes,
                start,
                end,
            } => {
                let (track, part, op) = match on {
                    Resource::ToHost => (Track::ToHost, Part::Between, "copy"),
                    Resource::FromHost => (Track::FromHost, Part::Between, "copy"),
                    Resource::Compute | Resource::Network => (Track::Compute(0), Part::Decode, "generation"),
                };
                let label = collector.label(name, op, part, (0.0, bytes), || Activity::Other);
                collector.push(span(place, track, (start, end), label, pass));
            }
            Event::Served(steps) => collector.add_served(&steps),
            Event::Host {
                place,
                node,
                phase,
                thread,
                start,
                end,
            } => {
                let label = collector.plain_label(&node.name, &node.op_name, Part::Phase(node.phase));
                collector.push(span(
                    place,
                    Track::Host(phase, thread),
                    (start, end),
                    label,
                    PassLabel::Only,
                ));
            }
        })?;
        collector.add_passes();
        let mut step = collector.step;
        step.sort();
        waits::link_traffic(&mut step);
        Ok(step)
    }

    fn sort(&mut self) {
        let mut order: Vec<u32> = (0..self.spans.len() as u32).collect();
        order.sort_by_key(|&index| self.spans[index as usize].start);
        let mut moved_to = vec![0; order.len()];
        (0..).zip(order).for_each(|(new, old)| moved_to[old as usize] = new);
        for (span, &own) in self.spans.iter_mut().zip(&moved_to) {
            span.parents
                .iter_mut()
                .for_each(|parent| *parent = moved_to[*parent as usize]);
            // Grappler's scheduler may start a node before one of its inputs.
            span.parents.retain(|parent| *parent < own);
        }
        self.spans.sort_by_key(|span| span.start);
    }
}

fn span(place: usize, track: Track, (start, end): (Picos, Picos), label: u32, pass: PassLabel) -> Span {
    Span {
        place,
        track,
        start,
        end,
        label,
        pass,
        trip: None,
        parents: SmallVec::new(),
    }
}

/// Memory is replayed in the order of dispatch, so a node that starts early is counted when its turn comes. Of several
/// samples at one time the fullest stands, which keeps the peak.
fn sample(curve: &mut Vec<(Picos, ByKind)>, time: Picos, live: ByKind) {
    match curve.last_mut() {
        Some((last, held)) if time <= *last => *held = if live.total() > held.total() { live } else { *held },
        Some((_, held)) if *held == live => {}
        _ => curve.push((time, live)),
    }
}

fn part_of(pass: PassLabel, phase: Phase) -> Part {
    match pass {
        PassLabel::Token(0) => Part::Prefill,
        PassLabel::Token(_) => Part::Decode,
        _ => Part::Phase(phase),
    }
}

fn activity_of(run: &NodeRun<'_>, device: &Device) -> Activity {
    let NodeRun { graph, node, slot, .. } = *run;
    match (KernelClass::of(&node.op), &node.op) {
        (Some(class), _) => {
            let work = graph.work(node);
            let output = node.outputs.first().map(|&output| &graph[output].tensor);
            Activity::Kernel {
                class,
                bound: Bound::of(&Kernel::new(graph, node), slot.cost, device),
                matrix_type: work.is_matrix.then_some(work.dtype),
                output: output
                    .map(|tensor| format!("{} {tensor}", tensor.dtype))
                    .unwrap_or_default(),
            }
        }
        (None, Op::Collective(collective)) => collective
            .forward
            .map_or(Activity::Other, |kind| Activity::Collective(kind, collective.group)),
        (None, _) => Activity::Transfer,
    }
}

fn track_of(node: &Node, lane: Lane) -> Track {
    match (&node.op, lane) {
        (&Op::Transfer(Transfer::Send { from }), _) | (_, Lane::Link { from }) => Track::Link { from: from.into() },
        (_, Lane::Compute(stream)) => Track::Compute(stream),
        (_, Lane::Collective) => Track::Collectives,
    }
}

impl Collector {
    fn label(
        &mut self,
        name: &str,
        op: &str,
        part: Part,
        work: (f64, u64),
        activity: impl FnOnce() -> Activity,
    ) -> u32 {
        let (labels, (flops, bytes)) = (&mut self.step.labels, work);
        *self
            .label_ids
            .entry((name.into(), op.into(), part, flops.to_bits(), bytes))
            .or_insert_with(|| {
                labels.push(Label {
                    name: name.into(),
                    op: op.into(),
                    part,
                    flops,
                    bytes,
                    activity: activity(),
                });
                labels.len() as u32 - 1
            })
    }

    fn plain_label(&mut self, name: &str, op: &str, part: Part) -> u32 {
        // No kernel has a negative count, so this never meets a kernel's label.
        self.label(name, op, part, (-0.0, 0), || Activity::Other)
    }

    fn push(&mut self, span: Span) -> Option<u32> {
        (span.start < span.end).then(|| {
            self.step.spans.push(span);
            self.step.spans.len() as u32 - 1
        })
    }

    fn add_run(&mut self, place: usize, pass: PassLabel, run: &NodeRun<'_>, device: &Device) {
        let NodeRun { graph, node, slot, .. } = *run;
        let level = std::ptr::from_ref(graph);
        // What a body or a block is handed, or hands back, comes from whatever ran before.
        let producer = |value| match self.producers.get(&(level, value)) {
            Some(&(made_in, span)) if made_in == pass => span,
            _ => self.latest[place],
        };
        let handed = self.latest[place].filter(|_| node.role() == Some(Role::Argument));
        let mut parents: SmallVec<[u32; 4]> = node.awaited().filter_map(producer).chain(handed).collect();
        parents.sort_unstable();
        parents.dedup();
        let mut done = parents
            .iter()
            .copied()
            .max_by_key(|&parent| self.step.spans[parent as usize].end);

        let (part, trip) = (part_of(pass, node.phase), run.trip.map(|trip| trip as u32));
        let mut label = None;
        if run.start < run.end {
            let work = graph.work(node);
            let own = self.label(&node.name, &node.op_name, part, (work.flops, work.bytes), || {
                activity_of(run, device)
            });
            let track = track_of(node, slot.lane);
            done = self.push(Span {
                trip,
                parents,
                ..span(place, track, (run.start, run.end), own, pass)
            });
            (self.latest[place], label) = (done, Some(own));
        }
        if run.launch.0 < run.launch.1 {
            let label = label.unwrap_or_else(|| self.plain_label(&node.name, &node.op_name, part));
            self.push(Span {
                trip,
                ..span(place, Track::Worker(slot.worker), run.launch, label, pass)
            });
        }
        self.producers
            .extend(node.produced().map(|value| ((level, value), (pass, done))));
    }

    fn add_traffic(&mut self, traffic: &Traffic) {
        let (track, activity) = match traffic.peer {
            Some(to) => (Track::Send { to }, Activity::Transfer),
            None => (
                Track::Network(traffic.group),
                Activity::Collective(traffic.kind, traffic.group),
            ),
        };
        let op = format_compact!("{} ({})", traffic.kind, super::group_name(traffic.group));
        let label = self.label(traffic.name, &op, Part::Between, (0.0, traffic.bytes), || activity);
        self.push(span(
            traffic.place,
            track,
            (traffic.start, traffic.end),
            label,
            traffic.pass,
        ));
    }

    fn add_served(&mut self, served: &ServedSteps) {
        let (name, part) = match (served.prompt_tokens, served.decoding) {
            (0, _) => ("decode", Part::Decode),
            (_, 0) => ("prefill", Part::Prefill),
            _ => ("prefill and decode", Part::Prefill),
        };
        let batch = format_compact!(
            "steps: {}, decoding sequences: {}, prompt tokens: {}",
            served.steps,
            served.decoding,
            served.prompt_tokens
        );
        let label = self.plain_label(name, &batch, part);
        self.push(span(
            0,
            Track::Compute(0),
            (served.start, served.end),
            label,
            PassLabel::Only,
        ));
        sample(&mut self.step.memory[0], served.start, served.live);
    }

    /// Brackets each place's kernels of one micro-batch and direction, or of one token.
    fn add_passes(&mut self) {
        let mut passes = vec![Vec::<(PassLabel, Part, Picos, Picos)>::new(); self.latest.len()];
        for span in self
            .step
            .spans
            .iter()
            .filter(|span| matches!(span.track, Track::Compute(_) | Track::Collectives))
        {
            let part = match self.step.label(span).part {
                Part::Phase(Phase::Recompute) => Part::Phase(Phase::Backward),
                part => part,
            };
            match passes[span.place].last_mut() {
                Some(last) if (last.0, last.1) == (span.pass, part) => last.3 = last.3.max(span.end),
                last => {
                    let start = last.map_or(span.start, |last| span.start.max(last.3));
                    passes[span.place].push((span.pass, part, start, span.end.max(start)));
                }
            }
        }
        if passes.iter().all(|own| own.len() <= 1) {
            return;
        }
        for (place, own) in passes.into_iter().enumerate() {
            for (pass, part, start, end) in own {
                let name = match (pass, part) {
                    (PassLabel::Token(token), Part::Decode) => format_compact!("token {token}"),
                    (PassLabel::MicroBatch(index), Part::Phase(Phase::Forward | Phase::Backward)) => {
                        format_compact!("{} {index}", part.name())
                    }
                    _ => part.name().to_compact_string(),
                };
                let label = self.plain_label(&name, "", part);
                self.push(span(place, Track::Passes, (start, end), label, pass));
            }
        }
    }
}
