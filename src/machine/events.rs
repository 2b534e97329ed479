//! A trace unrolled to its nodes, for exports.

use rustc_hash::FxHashMap;

use super::lanes::TaskRun;
use super::ledger::Ledger;
use super::scheduler::{Machine, Watcher};
use super::{BlockId, Call, CallPosition, Channel, Lot, Numbering, Resource, SegmentId, Series, Trace, Transfer, Work};
use crate::cluster::Peers;
use crate::error::Result;
use crate::graph::{CollectiveKind, Group, Node};
use crate::memory::packing::Strategy;
use crate::memory::{Area, ByKind};
use crate::schedule::{Clocks, HostPhase, NodeRun};
use crate::units::Picos;

/// Which of the passes of a step an event belongs to.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum PassLabel {
    #[default]
    Only,
    MicroBatch(u64),
    /// Token 0 is the prefill.
    Token(u64),
}

/// One thing that happens in a step. `place` indexes the report's devices.
#[derive(Debug, Clone, Copy)]
pub enum Event<'a> {
    /// A node runs, while `live` bytes are alive on its device.
    Node {
        place: usize,
        pass: PassLabel,
        run: NodeRun<'a>,
        live: ByKind,
    },
    /// The host works on a node, besides launching it.
    Host {
        place: usize,
        node: &'a Node,
        phase: HostPhase,
        thread: u16,
        start: Picos,
        end: Picos,
    },
    Traffic(Traffic),
    /// A copy to or from the host, or on the device's own resource, kernels that another program has timed.
    Span {
        place: usize,
        pass: PassLabel,
        name: &'static str,
        on: Resource,
        bytes: u64,
        start: Picos,
        end: Picos,
    },

    Served(ServedSteps),
}

/// A server's step on the first device, or several in a row that only decode.
#[derive(Debug, Clone, Copy)]
pub struct ServedSteps {
    pub start: Picos,
    pub end: Picos,
    pub steps: u64,
    /// Sequences.
    pub decoding: u64,
    pub prompt_tokens: u64,
    pub live: ByKind,
}

/// Communication between blocks: gradient buckets, parameter gathers, and sends from one stage to another.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Traffic {
    pub place: usize,
    pub pass: PassLabel,
    pub name: &'static str,
    pub kind: CollectiveKind,
    pub group: Group,
    pub peers: Peers,
    /// The place that receives a send.
    pub peer: Option<usize>,
    /// The larger of a rank's input and output.
    pub bytes: u64,
    pub start: Picos,
    pub end: Picos,
}

/// One buffer of a static plan.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct PlacedBuffer {
    pub name: String,
    pub device: String,
    /// Points, with `upper` the first at which it is free again.
    pub lower: u64,
    pub upper: u64,
    pub size: u64,
    pub offset: u64,
}

/// What exports read.
pub trait Replay: Send + Sync {
    /// About how many events [`Self::unroll`] gives.
    fn event_count(&self) -> u64;

    /// Gives every event. Those of one place and lane come in order, and a node comes after all that it waits for.
    fn unroll(&self, visitor: &mut dyn FnMut(Event<'_>)) -> Result<()>;

    /// The offsets of a static allocator, where there is one.
    fn offsets(&self) -> Option<Vec<PlacedBuffer>>;
}

impl Replay for Trace {
    fn event_count(&self) -> u64 {
        let library = &self.program.library;
        self.program.block_counts().into_iter().fold(0, |total, (block, runs)| {
            let nodes = library
                .block(block)
                .timeline
                .unrolled_len(&library.segments[block.segment].graph);
            total.saturating_add(runs.saturating_mul(nodes.saturating_add(1)))
        })
    }

    fn unroll(&self, visitor: &mut dyn FnMut(Event<'_>)) -> Result<()> {
        let ledger = Ledger::new(&self.program, false);
        let mut unroller = Unroller::new(&ledger, visitor);
        for (index, stage) in self.program.stages.iter().enumerate() {
            stage.resident.iter().for_each(|&lot| unroller.change(index, lot, 1));
        }
        Machine::new(&self.program, unroller).finish()
    }

    fn offsets(&self) -> Option<Vec<PlacedBuffer>> {
        let segments = &self.program.library.segments;
        let segment = segments
            .iter()
            .next()
            .filter(|only| segments.len() == 1 && only.blocks.len() == 1)?;
        let strategy = Strategy::of(segment.site.target.runtime.allocator)?;
        let lifetimes = segment.footprint(false).lifetimes;
        let mut placed = Vec::new();
        for (index, device) in (0..).zip(&segment.site.placement.names) {
            let plan = lifetimes.plan(Area::working(index), strategy);
            placed.extend(plan.into_iter().map(|(buffer, offset)| PlacedBuffer {
                name: lifetimes.name_of(buffer),
                device: device.clone(),
                lower: buffer.first.into(),
                upper: u64::from(buffer.last) + 1,
                size: buffer.size,
                offset,
            }));
        }
        Some(placed)
    }
}

#[derive(Clone, Default)]
struct StageView {
    numbering: Numbering,
    pass: PassLabel,
    /// By device: all but the running trip.
    live: Vec<ByKind>,
}

/// What a trip of a segment has alive.
struct Curves {
    /// On each node's own device, while it runs.
    at_node: FxHashMap<*const Node, ByKind>,
    /// By block, then by device.
    held_after: Vec<Vec<ByKind>>,
}

struct Unroller<'a, 'v> {
    ledger: &'a Ledger<'a>,
    visitor: &'v mut dyn FnMut(Event<'_>),
    stages: Vec<StageView>,
    curves: FxHashMap<SegmentId, Curves>,
    /// In each stage.
    devices: usize,
    has_micro_batches: bool,
}

impl<'a, 'v> Unroller<'a, 'v> {
    fn new(ledger: &'a Ledger<'a>, visitor: &'v mut dyn FnMut(Event<'_>)) -> Self {
        let devices = ledger.site().placement.devices.len();
        let stages = &ledger.program.stages;
        let mut numbering = Numbering::default();
        let has_micro_batches = stages[0].sections.iter().any(|section| {
            let mut passes = section.calls.iter().filter(|call| call.series != Series::None);
            passes.any(|call| section.repeats > 1 || numbering.next(call.series) > 0)
        });
        let view = StageView {
            live: vec![ByKind::default(); devices],
            ..StageView::default()
        };
        Self {
            ledger,
            visitor,
            stages: vec![view; stages.len()],
            curves: FxHashMap::default(),
            devices,
            has_micro_batches,
        }
    }

    fn change(&mut self, stage: usize, lot: Lot, sign: i64) {
        for (device, live) in (0..).zip(&mut self.stages[stage].live) {
            *live = *live + self.ledger.lot_bytes(lot, Area::working(device)).times(sign);
        }
    }

    fn traffic(&mut self, stage: usize, transfer: &Transfer, peer: Option<usize>, start: Picos, end: Picos) {
        (self.visitor)(Event::Traffic(Traffic {
            place: stage * self.devices,
            pass: self.stages[stage].pass,
            name: transfer.name,
            kind: transfer.kind,
            group: transfer.group,
            peers: transfer.peers,
            peer: peer.map(|stage| stage * self.devices),
            bytes: transfer.bytes,
            start,
            end,
        }));
    }

    fn span(&mut self, stage: usize, name: &'static str, bytes: u64, run: &TaskRun<'_>) {
        (self.visitor)(Event::Span {
            place: stage * self.devices,
            pass: self.stages[stage].pass,
            name,
            on: run.task.on,
            bytes,
            start: run.entry.device,
            end: run.end,
        });
    }

    fn run_trip(&mut self, stage: usize, id: BlockId, trip: u64, entry: Clocks) {
        let ledger = self.ledger;
        let segment = &ledger.program.library.segments[id.segment];
        let timeline = &segment.blocks[id.index].timeline;
        let curves = self
            .curves
            .entry(id.segment)
            .or_insert_with(|| Curves::of(ledger, id.segment));
        let StageView { live, pass, .. } = &mut self.stages[stage];
        let add = |live: &mut [ByKind], held: &[ByKind], sign: i64| {
            live.iter_mut()
                .zip(held)
                .for_each(|(live, held)| *live = *live + held.times(sign));
        };
        if let Some(before) = id.index.checked_sub(1) {
            add(live, &curves.held_after[before], -1);
        }
        let place_of = |node: &Node| stage * self.devices + usize::from(node.device);
        timeline.unroll(&segment.graph, entry, (segment.trips > 1).then_some(trip), &mut |run| {
            let home = segment.site.placement.homes[usize::from(run.node.device)].0;
            let own = curves
                .at_node
                .get(&std::ptr::from_ref(run.node))
                .copied()
                .unwrap_or_default();
            let live = live[usize::from(home)] + own;
            (self.visitor)(Event::Node {
                place: place_of(run.node),
                pass: *pass,
                run,
                live,
            });
        });
        for span in &timeline.host_spans {
            let node = &segment.graph[span.node];
            (self.visitor)(Event::Host {
                place: place_of(node),
                node,
                phase: span.phase,
                thread: span.thread,
                start: entry.host + span.start,
                end: entry.host + span.end,
            });
        }
        add(live, &curves.held_after[id.index], 1);
    }
}

impl Curves {
    fn of(ledger: &Ledger<'_>, segment: SegmentId) -> Self {
        let footprint = ledger.footprint(segment);
        let homes = &ledger.site().placement.homes;
        let areas = || (0..).take(homes.len()).map(Area::working);
        let mut at_node = FxHashMap::default();
        for area in areas() {
            let points = footprint.lifetimes.points.iter().zip(footprint.lifetimes.curve(area));
            let own = points.filter(|(point, _)| homes[usize::from(point.node().device)].0 == area.device);
            at_node.extend(own.map(|(point, bytes)| (std::ptr::from_ref(point.node()), bytes)));
        }
        let held = |block| {
            areas()
                .map(|area| ByKind::of_buffers(footprint.held_after(area, block)))
                .collect()
        };
        Self {
            at_node,
            held_after: (0..footprint.blocks.len()).map(held).collect(),
        }
    }
}

impl<'a> Watcher<'a> for Unroller<'a, '_> {
    fn watches(&mut self, position: CallPosition, call: &Call) -> bool {
        let view = &mut self.stages[position.stage];
        let number = view.numbering.next(call.series);
        view.pass = match call.series {
            Series::MicroBatches { .. } if self.has_micro_batches => PassLabel::MicroBatch(number),
            Series::MicroBatches { .. } | Series::None => PassLabel::Only,
            Series::Prefill => PassLabel::Token(0),
            Series::Decode => PassLabel::Token(number + 1),
        };
        true
    }

    fn task(&mut self, position: CallPosition, run: &TaskRun<'a>) {
        let stage = position.stage;
        match &run.task.work {
            Work::Run { block, trips } => {
                let summary = self.ledger.program.library.block(*block).timeline.summary;
                for trip in trips.clone() {
                    self.run_trip(stage, *block, trip, summary.advance(run.entry, trip - trips.start));
                }
            }
            Work::Transfer(transfer) => self.traffic(stage, transfer, None, run.entry.device, run.end),
            Work::Copy(copy) => self.span(stage, copy.name, copy.bytes, run),
            Work::Nested { name, .. } => self.span(stage, name, 0, run),
            Work::HostUpdate(_) => self.span(stage, "update on the host", 0, run),
            Work::Take(lot) => self.change(stage, *lot, 1),
            Work::Free(lot) => self.change(stage, *lot, -1),
            Work::Host(_) | Work::Contention(_) | Work::Join => {}
        }
    }

    fn send(&mut self, position: CallPosition, channel: &Channel, start: Picos, end: Picos) {
        if let Some(transfer) = &channel.transfer {
            self.traffic(position.stage, transfer, Some(channel.to), start, end);
        }
    }
}
