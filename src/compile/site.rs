//! Where a compiled graph runs.

use std::ops::Range;

use crate::cost::Pricer;
use crate::error::Result;
use crate::graph::{Arena, Graph, NodeId};
use crate::memory::{self, Area, Lifetimes, Rules};
use crate::runtime::Order;
use crate::scenario::Target;
use crate::schedule::{KernelCache, Scheduler, Timeline};
use crate::transform::Placement;

/// A target, with the devices of it that one rank's nodes were placed on.
pub struct Site {
    pub target: Target,
    pub placement: Placement,
}

impl Site {
    pub fn pricer(&self) -> Pricer<'_> {
        self.target.pricer(&self.placement)
    }

    pub fn memory_rules(&self) -> Rules<'_> {
        Rules {
            runtime: &self.target.runtime,
            homes: &self.placement.homes,
            explains: false,
        }
    }

    pub fn with_scheduler<T>(&self, schedule: impl FnOnce(&Scheduler<'_>) -> T) -> T {
        schedule(&Scheduler {
            pricer: self.pricer(),
            custom_order: self.target.order.as_deref(),
            ranking: &|graph| self.ranks(graph),
        })
    }

    fn ranks(&self, graph: &Graph) -> Arena<NodeId, i64> {
        if self.target.runtime.order == Order::MinMemory {
            return memory::min_memory_ranks(graph, self.memory_rules());
        }
        let given = &self.target.priorities;
        let ranks = graph
            .nodes
            .iter()
            .map(|node| given.iter().find(|(name, _)| node.answers_to(name)));
        ranks.map(|found| found.map_or(0, |&(_, rank)| rank)).collect()
    }

    /// Schedules a whole graph in the runtime's order. `kernels` remembers what earlier passes compiled.
    pub fn schedule(&self, graph: &Graph, kernels: &mut KernelCache) -> Result<Timeline> {
        self.with_scheduler(|scheduler| {
            if self.target.runtime.order != Order::MinMemory {
                return scheduler.pass(graph, kernels);
            }
            // The search sees one level, one stream and the sum of all devices, so the replay has the last word.
            let in_file_order = Scheduler {
                ranking: &memory::program_ranks,
                ..*scheduler
            };
            let as_written = in_file_order.pass(graph, &mut kernels.clone())?;
            let found = scheduler.pass(graph, kernels)?;
            let mut peaks = self
                .peaks(graph, &found)
                .into_iter()
                .zip(self.peaks(graph, &as_written));
            Ok(if peaks.any(|(found, written)| found > written) {
                as_written
            } else {
                found
            })
        })
    }

    /// Schedules some nodes in program order.
    pub fn schedule_block(&self, graph: &Graph, nodes: Range<usize>) -> Result<Timeline> {
        self.with_scheduler(|scheduler| scheduler.block(graph, nodes))
    }

    /// The most live bytes on each device.
    pub fn peaks(&self, graph: &Graph, timeline: &Timeline) -> Vec<u64> {
        let lifetimes = Lifetimes::of(graph, Some(timeline), self.memory_rules());
        let peak = |device| {
            lifetimes
                .live_bytes(Area::working(device))
                .into_iter()
                .max()
                .unwrap_or(0)
        };
        (0..).take(self.placement.devices.len()).map(peak).collect()
    }
}
