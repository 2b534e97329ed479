//! One stage's forward graph: placed, scheduled, and replayed for memory.

use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::setup::Setup;
use super::simulation::{Event, PassLabel, PlacedBuffer};
use crate::error::Result;
use crate::graph::{Graph, Guesses, Node, ValueId};
use crate::memory::packing::Strategy;
use crate::memory::{Area, ByKind, Lifetimes, overhead, program_ranks};
use crate::report::{AreaReport, DeviceReport, Failure, FailureCause, LiveTensor, live_tensors, memory_report};
use crate::runtime::Order;
use crate::schedule::{Clocks, FailWhen, KernelCache, Scheduler, Timeline, cut_at};
use crate::transform::Placement;

pub struct Pass {
    pub setup: Arc<Setup>,
    pub graph: Graph,
    pub placement: Placement,
    /// In the steady state.
    pub timeline: Timeline,
}

impl Pass {
    /// `open_inputs` says that the model leaves some input size open.
    pub fn of(
        setup: &Arc<Setup>,
        mut graph: Graph,
        taps: &[ValueId],
        open_inputs: bool,
        guesses: &mut Guesses,
    ) -> Result<Self> {
        let placement = setup.rewrite_for_runtime(&mut graph, taps, guesses)?;
        let mut pass = Self {
            setup: setup.clone(),
            graph,
            placement,
            timeline: Timeline::default(),
        };
        pass.timeline = pass.schedule(&mut KernelCache::warm(open_inputs))?;
        Ok(pass)
    }

    pub fn schedule(&self, kernels: &mut KernelCache) -> Result<Timeline> {
        self.setup.with_scheduler(&self.placement, |scheduler| {
            if self.setup.runtime.order != Order::MinMemory {
                return scheduler.pass(&self.graph, kernels);
            }
            // The search sees one level, one stream and the sum of all devices, so the replay has the last word.
            let as_written = Scheduler {
                ranking: &program_ranks,
                ..*scheduler
            }
            .pass(&self.graph, &mut kernels.clone())?;
            let found = scheduler.pass(&self.graph, kernels)?;
            let is_worse = self
                .peaks(&found)
                .iter()
                .zip(self.peaks(&as_written))
                .any(|(&found, file)| found > file);
            Ok(if is_worse { as_written } else { found })
        })
    }

    /// The most live bytes on each device.
    pub fn peaks(&self, timeline: &Timeline) -> Vec<u64> {
        let lifetimes = Lifetimes::of(&self.graph, Some(timeline), self.setup.memory_rules(&self.placement));
        let peak = |device| {
            lifetimes
                .live_bytes(Area::working(device))
                .into_iter()
                .max()
                .unwrap_or(0)
        };
        (0..).take(self.placement.devices.len()).map(peak).collect()
    }

    pub fn lifetimes(&self) -> Lifetimes<'_> {
        Lifetimes::of(
            &self.graph,
            Some(&self.timeline),
            self.setup.memory_rules(&self.placement),
        )
    }

    /// The memory of each device, and the dump if one runs out.
    pub fn memory(&self, lifetimes: &Lifetimes<'_>) -> (Vec<DeviceReport>, Option<Failure>) {
        let (runtime, mut failure) = (&self.setup.runtime, None);
        let mut reports = Vec::new();
        for (index, (device, name)) in (0..).zip(self.placement.devices.iter().zip(&self.placement.names)) {
            let (area, limit) = (
                Area::working(index),
                device
                    .memory
                    .map(|bytes| bytes.saturating_sub(overhead(device, runtime))),
            );
            let usage = lifetimes.usage(area, runtime, limit);
            let mut report = DeviceReport {
                name: name.clone(),
                peak_node: lifetimes
                    .steps
                    .get(usage.peak_step as usize)
                    .map(|step| step.node.name.to_string()),
                peak_tensors: live_tensors(
                    lifetimes,
                    lifetimes
                        .in_area(area)
                        .filter(|buffer| buffer.is_alive_at(usage.peak_step)),
                ),
                ..memory_report(device, runtime, &usage)
            };
            if !report.fits && failure.is_none() && !lifetimes.steps.is_empty() {
                let is_fragmented =
                    usage.reserved > usage.allocated && limit.is_some_and(|limit| usage.allocated <= limit);
                let cause = if is_fragmented {
                    FailureCause::Fragmentation
                } else {
                    FailureCause::OutOfMemory
                };
                failure = Some(self.dump(
                    &self.timeline,
                    lifetimes,
                    usage.exhausted_at.unwrap_or(usage.peak_step),
                    cause,
                    FailWhen::Launch,
                ));
            }
            if let Some(beside) = &device.weight_area {
                let stored = lifetimes.in_area(Area {
                    holds_weights: true,
                    ..area
                });
                let required_bytes = stored.clone().map(|buffer| buffer.bytes()).sum();
                let tensors = live_tensors(lifetimes, stored);
                report.areas.push(AreaReport {
                    name: beside.name.clone(),
                    capacity_bytes: beside.capacity(),
                    required_bytes,
                    tensors,
                });
                report.fits &= report.overfull_area().is_none();
            }
            reports.push(report);
        }
        (reports, failure)
    }

    /// The post-mortem for a failure at one step of `lifetimes`, with the times of `timeline`.
    pub fn dump(
        &self,
        timeline: &Timeline,
        lifetimes: &Lifetimes<'_>,
        at: u32,
        cause: FailureCause,
        when: FailWhen,
    ) -> Failure {
        let (graph, step) = (&self.graph, lifetimes.steps[at as usize]);
        // A node within a loop fails the loop, whose step is the nearest one before it at the top level.
        let top = lifetimes.steps[..=at as usize]
            .iter()
            .rfind(|step| std::ptr::eq(step.graph, graph))
            .unwrap_or(&step);
        let index = timeline
            .slots
            .iter()
            .position(|slot| std::ptr::eq(&graph[slot.node], top.node))
            .unwrap_or(0);
        let (failed, ended) = cut_at(graph, timeline, index, when);
        let area = Area::working(self.placement.homes[usize::from(step.node.device)].0);
        Failure {
            cause,
            node: step.node.name.to_string(),
            device: self.placement.names[usize::from(step.node.device)].clone(),
            stream: step.lane.to_string(),
            phase: step.node.phase,
            iteration: 0,
            failed_seconds: failed.seconds(),
            ended_seconds: ended.seconds(),
            live_tensors: live_tensors(
                lifetimes,
                lifetimes.in_area(area).filter(|buffer| buffer.is_alive_at(at)),
            ),
        }
    }

    /// Gives the events of this pass, entered at `entry`, on the report's devices from `first_place` on.
    pub fn unroll_from(&self, entry: Clocks, pass: PassLabel, first_place: usize, visitor: &mut dyn FnMut(Event<'_>)) {
        let lifetimes = self.lifetimes();
        let mut live = FxHashMap::<*const Node, ByKind>::default();
        for home in (0..).take(self.placement.devices.len()) {
            let on_device = |(step, _): &(&crate::memory::Step<'_>, _)| {
                self.placement.homes[usize::from(step.node.device)].0 == home
            };
            let steps = lifetimes
                .steps
                .iter()
                .zip(lifetimes.curve(Area::working(home)))
                .filter(on_device);
            live.extend(steps.map(|(step, bytes)| (std::ptr::from_ref(step.node), bytes)));
        }
        let place_of = |node: &Node| first_place + usize::from(node.device);
        self.timeline.unroll(&self.graph, entry, None, &mut |run| {
            let live = live.get(&std::ptr::from_ref(run.node)).copied().unwrap_or_default();
            visitor(Event::Node {
                place: place_of(run.node),
                pass,
                run,
                live,
            });
        });
        for span in &self.timeline.host_spans {
            let (node, start, end) = (&self.graph[span.node], entry.host + span.start, entry.host + span.end);
            visitor(Event::Host {
                place: place_of(node),
                node,
                phase: span.phase,
                thread: span.thread,
                start,
                end,
            });
        }
    }

    /// The offsets of a static allocator, where there is one.
    pub fn offsets(&self) -> Option<Vec<PlacedBuffer>> {
        let strategy = Strategy::of(self.setup.runtime.allocator)?;
        let (lifetimes, mut placed) = (self.lifetimes(), Vec::new());
        for (index, device) in (0..).zip(&self.placement.names) {
            placed.extend(
                lifetimes
                    .plan(Area::working(index), strategy)
                    .into_iter()
                    .map(|(buffer, offset)| PlacedBuffer {
                        name: LiveTensor::of(&lifetimes, buffer).name,
                        device: device.clone(),
                        lower: buffer.first.into(),
                        upper: u64::from(buffer.last) + 1,
                        size: buffer.size,
                        offset,
                    }),
            );
        }
        Some(placed)
    }
}
