//! From the events of a replay to spans. It keeps only their labels and passes, so a step of any length can stream.

use compact_str::{CompactString, ToCompactString, format_compact};
use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use super::{Activity, Label, Part, Span, Track};
use crate::cluster::Device;
use crate::cluster::Peers;
use crate::cost::{Kernel, KernelClass};
use crate::graph::{Node, Op, Phase, Transfer};
use crate::machine::{Event, PassLabel, Resource, ServedSteps, Traffic};
use crate::memory::ByKind;
use crate::report::Bound;
use crate::schedule::{Lane, NodeRun};
use crate::simulator::Simulation;
use crate::units::Picos;

pub struct Reader<'a> {
    device: &'a Device,
    pub labels: Vec<Label>,
    label_ids: FxHashMap<(CompactString, CompactString, Part, u64, u64), u32>,
    /// By place.
    passes: Vec<Vec<Pass>>,
}

/// One place's kernels of one micro-batch and direction, or of one token.
#[derive(Debug, Clone, Copy)]
pub struct Pass {
    pub place: usize,
    label: PassLabel,
    pub part: Part,
    pub start: Picos,
    pub end: Picos,
}

impl Pass {
    /// As in `forward` and 3.
    pub fn name_and_number(&self) -> (&'static str, Option<u64>) {
        match (self.label, self.part) {
            (PassLabel::Token(token), Part::Decode) => ("token", Some(token)),
            (PassLabel::MicroBatch(index), Part::Phase(Phase::Forward | Phase::Backward)) => {
                (self.part.name(), Some(index))
            }
            _ => (self.part.name(), None),
        }
    }
}

/// The place, the time and the live bytes, if an event tells them.
pub fn memory_at(event: &Event<'_>) -> Option<(usize, Picos, ByKind)> {
    match *event {
        Event::Node { place, run, live, .. } => Some((place, run.start, live)),
        Event::Served(served) => Some((0, served.start, served.live)),
        _ => None,
    }
}

/// Memory is replayed in the order of dispatch, so a node that starts early is counted when its turn comes. Of several
/// samples at one time the fullest stands, which keeps the peak.
pub fn sample(curve: &mut Vec<(Picos, ByKind)>, time: Picos, live: ByKind) {
    match curve.last_mut() {
        Some((last, held)) if time <= *last => *held = if live.total() > held.total() { live } else { *held },
        Some((_, held)) if *held == live => {}
        _ => curve.push((time, live)),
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
        (None, Op::Collective(collective)) => collective.forward.map_or(Activity::Other, |kind| {
            Activity::Collective(kind, collective.group, Peers::All)
        }),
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

impl<'a> Reader<'a> {
    pub fn new(simulation: &'a Simulation) -> Self {
        Self {
            device: &simulation.device,
            labels: Vec::new(),
            label_ids: FxHashMap::default(),
            passes: vec![Vec::new(); simulation.report.devices.len()],
        }
    }

    /// The spans of an event that take time, without their parents. A node's kernel comes before its launch.
    pub fn spans(&mut self, event: &Event<'_>) -> impl Iterator<Item = Span> + use<> {
        let (first, launch) = match *event {
            Event::Node { place, pass, run, .. } => self.kernel_and_launch(place, pass, &run),
            Event::Traffic(traffic) => (Some(self.traffic(&traffic)), None),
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
                let label = self.label(name, op, part, (0.0, bytes), || Activity::Other);
                (Some(span(place, track, (start, end), label, pass)), None)
            }
            Event::Served(steps) => (Some(self.served(&steps)), None),
            Event::Host {
                place,
                node,
                phase,
                thread,
                start,
                end,
            } => {
                let label = self.plain_label(&node.name, &node.op_name, Part::Phase(node.phase));
                let track = Track::Host(phase, thread);
                (Some(span(place, track, (start, end), label, PassLabel::Only)), None)
            }
        };
        let first = first.filter(|span| span.start < span.end);
        first.iter().for_each(|span| self.extend_pass(span));
        first.into_iter().chain(launch)
    }

    /// The passes so far, place by place. There are none unless some place has several.
    pub fn take_passes(&mut self) -> impl Iterator<Item = Pass> + use<> {
        let passes = std::mem::take(&mut self.passes);
        let has_several = passes.iter().any(|own| own.len() > 1);
        let kept = if has_several { passes } else { Vec::new() };
        kept.into_iter().flatten().filter(|pass| pass.start < pass.end)
    }

    /// The bracket around a pass.
    pub fn bracket(&mut self, pass: &Pass) -> Span {
        let name = match pass.name_and_number() {
            (name, Some(number)) => format_compact!("{name} {number}"),
            (name, None) => name.to_compact_string(),
        };
        let label = self.plain_label(&name, "", pass.part);
        span(pass.place, Track::Passes, (pass.start, pass.end), label, pass.label)
    }

    fn label(
        &mut self,
        name: &str,
        op: &str,
        part: Part,
        work: (f64, u64),
        activity: impl FnOnce() -> Activity,
    ) -> u32 {
        let (labels, (flops, bytes)) = (&mut self.labels, work);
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

    pub fn plain_label(&mut self, name: &str, op: &str, part: Part) -> u32 {
        // No kernel has a negative count, so this never meets a kernel's label.
        self.label(name, op, part, (-0.0, 0), || Activity::Other)
    }

    fn kernel_and_launch(&mut self, place: usize, pass: PassLabel, run: &NodeRun<'_>) -> (Option<Span>, Option<Span>) {
        let NodeRun { graph, node, slot, .. } = *run;
        let (part, trip) = (part_of(pass, node.phase), run.trip.map(|trip| trip as u32));
        let kernel = (run.start < run.end).then(|| {
            let (work, device) = (graph.work(node), self.device);
            let label = self.label(&node.name, &node.op_name, part, (work.flops, work.bytes), || {
                activity_of(run, device)
            });
            Span {
                trip,
                ..span(place, track_of(node, slot.lane), (run.start, run.end), label, pass)
            }
        });
        let launch = (run.launch.0 < run.launch.1).then(|| {
            let label = kernel.as_ref().map(|kernel| kernel.label);
            let label = label.unwrap_or_else(|| self.plain_label(&node.name, &node.op_name, part));
            Span {
                trip,
                ..span(place, Track::Worker(slot.worker), run.launch, label, pass)
            }
        });
        (kernel, launch)
    }

    fn traffic(&mut self, traffic: &Traffic) -> Span {
        let (track, activity) = match traffic.peer {
            Some(to) => (Track::Send { to }, Activity::Transfer),
            None => (
                Track::Network(traffic.group),
                Activity::Collective(traffic.kind, traffic.group, traffic.peers),
            ),
        };
        let op = format_compact!("{} ({})", traffic.kind, super::group_name(traffic.group));
        let label = self.label(traffic.name, &op, Part::Between, (0.0, traffic.bytes), || activity);
        span(traffic.place, track, (traffic.start, traffic.end), label, traffic.pass)
    }

    fn served(&mut self, served: &ServedSteps) -> Span {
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
        span(0, Track::Compute(0), (served.start, served.end), label, PassLabel::Only)
    }

    fn extend_pass(&mut self, span: &Span) {
        if !matches!(span.track, Track::Compute(_) | Track::Collectives) {
            return;
        }
        let part = match self.labels[span.label as usize].part {
            Part::Phase(Phase::Recompute) => Part::Phase(Phase::Backward),
            part => part,
        };
        let passes = &mut self.passes[span.place];
        match passes.last_mut() {
            Some(last) if (last.label, last.part) == (span.pass, part) => last.end = last.end.max(span.end),
            last => {
                let start = last.map_or(span.start, |last| span.start.max(last.end));
                passes.push(Pass {
                    place: span.place,
                    label: span.pass,
                    part,
                    start,
                    end: span.end.max(start),
                });
            }
        }
    }
}
