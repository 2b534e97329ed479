//! The usual executor: the host launches one kernel after another, and runs ahead of the device.

use rustc_hash::FxHashMap;

use super::{covered, earliest, is_communication, special_lane};
use crate::cluster::DeviceKind;
use crate::cost::Cost;
use crate::error::Result;
use crate::graph::{Arena, Graph, NodeId, Op, Repeat, ValueId};
use crate::schedule::{Clocks, Lane, Moment, Scheduler, Slot, Summary, Timeline};
use crate::units::Picos;

pub struct Direct<'a> {
    scheduler: &'a Scheduler<'a>,
    graph: &'a Graph,
    produced_at: Arena<ValueId, Moment>,
    workers: Vec<Picos>,
    /// The compute streams of each device, side by side.
    streams: Vec<Moment>,
    other_lanes: FxHashMap<(u16, Lane), Moment>,
    free_at: Vec<Picos>,
    /// The end of the last `Repeat`, which no later kernel overtakes.
    barrier: Moment,
    end: Moment,
    compute: Picos,
    /// Kept only where kernels can overlap, so that their time is not counted twice.
    compute_spans: Option<Vec<(Picos, Picos)>>,
    timeline: Timeline,
}

impl<'a> Direct<'a> {
    pub fn new(scheduler: &'a Scheduler<'a>, graph: &'a Graph, host_delay: Picos, nodes: usize) -> Self {
        let (runtime, devices) = (scheduler.pricer.runtime, scheduler.pricer.devices.len());
        let streams = devices * runtime.streams as usize;
        Self {
            scheduler,
            graph,
            produced_at: Arena::filled(graph.values.len(), Moment::default()),
            workers: vec![host_delay; runtime.workers as usize],
            streams: vec![Moment::default(); streams],
            other_lanes: FxHashMap::default(),
            free_at: vec![Picos::ZERO; devices],
            barrier: Moment::default(),
            end: Moment::default(),
            compute: Picos::ZERO,
            compute_spans: (streams > 1).then(Vec::new),
            timeline: Timeline {
                slots: Vec::with_capacity(nodes),
                ..Timeline::default()
            },
        }
    }

    pub fn free_at(&self) -> &[Picos] {
        &self.free_at
    }

    pub fn inputs_ready(&self, id: NodeId) -> Moment {
        self.graph[id]
            .awaited()
            .fold(self.barrier, |latest, value| latest.later(self.produced_at[value]))
    }

    /// Dispatches a node, and returns when it ends. One that costs nothing takes no turn on the device.
    pub fn run(&mut self, id: NodeId) -> Result<Picos> {
        let node = &self.graph[id];
        let cost = if node.repeat().is_some() {
            Cost::default()
        } else {
            self.scheduler.pricer.price(self.graph, node)
        };
        self.dispatch(id, self.inputs_ready(id), cost, cost.total > Picos::ZERO)
    }

    /// Dispatches a node as a kernel of this cost, and returns when it ends.
    pub fn occupy(&mut self, id: NodeId, ready: Moment, cost: Cost) -> Result<Picos> {
        self.dispatch(id, ready, cost, true)
    }

    fn dispatch(&mut self, id: NodeId, ready: Moment, cost: Cost, is_kernel: bool) -> Result<Picos> {
        let node = &self.graph[id];
        let slot = match node.repeat() {
            Some(repeat) => self.run_repeat(id, repeat)?,
            None => self.run_kernel(id, ready, cost, is_kernel),
        };
        node.produced().for_each(|value| self.produced_at[value] = slot.end);
        self.end = self.end.later(slot.end);
        self.timeline.slots.push(slot);
        Ok(slot.end.cold)
    }

    fn run_kernel(&mut self, id: NodeId, ready: Moment, mut cost: Cost, is_kernel: bool) -> Slot {
        let node = &self.graph[id];
        let pricer = &self.scheduler.pricer;
        let runtime = pricer.runtime;
        let mut host_time = match node.op {
            _ if is_kernel => runtime.launch_time.0,
            Op::View if !node.folded => runtime.view_time.0,
            _ => Picos::ZERO,
        };
        if pricer.device_of(node).kind == DeviceKind::Cpu {
            // The thread that launches a kernel also computes it.
            cost.total += std::mem::take(&mut host_time);
        }
        let worker = earliest(self.workers.iter());
        let launch = (self.workers[worker], self.workers[worker] + host_time);
        self.workers[worker] = launch.1;
        let mut slot = Slot {
            node: id,
            lane: Lane::Compute(0),
            worker: worker as u16,
            launch,
            start: ready,
            end: ready,
            cost,
        };
        if cost.total == Picos::ZERO && !is_kernel {
            return slot;
        }

        let (device, count) = (usize::from(node.device), runtime.streams as usize);
        let streams = &mut self.streams[device * count..][..count];
        let stream = earliest(streams.iter().map(|free| free.cold.max(ready.cold)));
        slot.lane = special_lane(node, runtime).unwrap_or(Lane::Compute(stream as u16));
        let clock = match slot.lane {
            Lane::Compute(_) => &mut streams[stream],
            lane => self.other_lanes.entry((node.device, lane)).or_default(),
        };
        slot.start = ready.later(*clock).after_launch(launch.1);
        slot.end = slot.start + cost.total;
        *clock = slot.end;
        self.free_at[device] = streams.iter().map(|free| free.cold).min().unwrap_or_default();
        match &mut self.compute_spans {
            _ if is_communication(node) => {}
            Some(spans) => spans.push((slot.start.queued, slot.end.queued)),
            None => self.compute += cost.total,
        }
        slot
    }

    /// A `Repeat` starts when all earlier work has ended, and is the only work until it ends.
    fn run_repeat(&mut self, id: NodeId, repeat: &Repeat) -> Result<Slot> {
        let body = self.scheduler.body(&repeat.body)?;
        let all = body.summary.repeated(repeat.count);
        let host = self.host();
        let start = self.end.after_launch(host);
        let after = all.advance(
            Clocks {
                host,
                device: start.cold,
            },
            1,
        );
        let end = Moment {
            cold: after.device,
            queued: start.queued + all.queued,
        };
        self.workers.fill(after.host);
        self.free_at.fill(end.cold);
        self.barrier = end;
        self.compute += all.compute;
        self.timeline.bodies.push(body);
        let cost = Cost::overlapped(all.compute, Picos::ZERO).with_total(all.queued);
        Ok(Slot {
            node: id,
            lane: Lane::Compute(0),
            worker: 0,
            launch: (host, after.host),
            start,
            end,
            cost,
        })
    }

    fn host(&self) -> Picos {
        self.workers.iter().copied().max().unwrap_or_default()
    }

    pub fn finish(mut self) -> Timeline {
        let host = self.host();
        let compute = self.compute + self.compute_spans.map_or(Picos::ZERO, covered);
        self.timeline.summary = Summary {
            host,
            cold: self.end.cold.max(host),
            queued: self.end.queued,
            compute,
        };
        self.timeline
    }
}
