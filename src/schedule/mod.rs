//! The virtual scheduler: it gives ready nodes to streams, links and host workers, in integer time.

mod block;
#[cfg(test)]
pub mod checker;
mod executors;
mod failure;
mod grappler;
mod order;

#[cfg(test)]
mod tests;
mod timeline;
mod walk;

use std::ops::Range;

pub use block::{Clocks, Moment, Summary};
pub use executors::KernelCache;
pub use failure::{FailWhen, cut_at};
pub use order::{Ready, ReadyOrder, ReadyQueue};
pub use timeline::{HostPhase, Lane, NodeRun, Slot, Timeline};

use self::executors::{Direct, chains, phases};
use self::walk::Walk;
use crate::cost::{Cost, Pricer};
use crate::error::{Result, ensure};
use crate::graph::{Arena, Graph, Id, Node, NodeId};
use crate::runtime::{Executor, Order};
use crate::units::Picos;

/// Gives each node of a graph its priority, for the `priority` and `min-memory` orders. Smaller goes first.
pub type Ranking<'a> = &'a (dyn Fn(&Graph) -> Arena<NodeId, i64> + Sync);

#[derive(Clone, Copy)]
pub struct Scheduler<'a> {
    pub pricer: Pricer<'a>,
    /// Replaces the runtime's order.
    pub custom_order: Option<&'a dyn ReadyOrder>,
    pub ranking: Ranking<'a>,
}

impl Scheduler<'_> {
    /// Schedules one whole pass. `kernels` remembers what earlier passes compiled.
    pub fn pass(&self, graph: &Graph, kernels: &mut KernelCache) -> Result<Timeline> {
        let runtime = self.pricer.runtime;
        match runtime.executor {
            Executor::Direct => {
                let compiling = kernels.compile_all(graph, runtime);
                self.direct(graph, runtime.pass_time.0 + compiling)
            }
            Executor::Chains => chains::schedule(self, graph),
            Executor::Phases => phases::schedule(self, graph, &kernels.host_work(graph)),
        }
    }

    /// Schedules a run of nodes in program order, as a block whose other inputs are already there.
    pub fn block(&self, graph: &Graph, nodes: Range<usize>) -> Result<Timeline> {
        let mut executor = Direct::new(self, graph, Picos::ZERO, nodes.len());
        for id in nodes.map(NodeId::new) {
            executor.run(id)?;
        }
        Ok(executor.finish())
    }

    fn direct(&self, graph: &Graph, host_delay: Picos) -> Result<Timeline> {
        let mut executor = Direct::new(self, graph, host_delay, graph.nodes.len());
        if self.pricer.runtime.parity {
            grappler::dispatch(self, graph, &mut executor)?;
        } else if let Some(mut walk) = self.walk(graph, || Box::<order::FirstReady>::default()) {
            while let Some((id, _)) = walk.next(executor.free_at()) {
                let end = executor.run(id)?;
                walk.dispatched(id, |ready_at| end.max(ready_at));
            }
        } else {
            graph.nodes.ids().try_for_each(|id| executor.run(id).map(drop))?;
        }
        let timeline = executor.finish();
        ensure!(
            timeline.slots.len() == graph.nodes.len(),
            "the ready order gave out {} of {} nodes",
            timeline.slots.len(),
            graph.nodes.len(),
            help("a ready queue must pop each node that was pushed, once")
        );
        Ok(timeline)
    }

    /// `None` where the answer is program order, which needs no queue.
    fn walk<'g>(
        &self,
        graph: &'g Graph,
        first_ready: impl FnOnce() -> Box<dyn ReadyQueue<'g> + 'g>,
    ) -> Option<Walk<'g>> {
        let runtime = self.pricer.runtime;
        let queue: Box<dyn ReadyQueue<'g>> = match (self.custom_order, runtime.order) {
            (Some(custom), _) => custom.queue(),
            (_, Order::Program) => return None,
            (_, Order::FirstReady) => first_ready(),
            (_, Order::Fifo) => Box::<order::Fifo>::default(),
            (_, Order::Lifo) => Box::<order::Lifo>::default(),
            (_, Order::Composite) => Box::<order::Composite>::default(),
            (_, Order::Priority | Order::MinMemory) => {
                Box::new(order::Smallest::by(|node| (node.priority, node.at, node.name())))
            }
        };
        let is_ranked = self.custom_order.is_some() || matches!(runtime.order, Order::Priority | Order::MinMemory);
        let by_discovery = matches!(runtime.order, Order::Fifo | Order::Lifo | Order::Composite);
        Some(Walk::new(
            graph,
            queue,
            is_ranked.then(|| (self.ranking)(graph)),
            by_discovery,
        ))
    }

    /// One trip of a `Repeat`.
    fn body(&self, body: &Graph) -> Result<Timeline> {
        self.direct(body, Picos::ZERO)
    }

    /// The cost of a node, for an executor that treats a `Repeat` as one long kernel.
    fn whole_cost(&self, graph: &Graph, node: &Node, bodies: &mut Vec<(NodeId, Timeline)>, id: NodeId) -> Result<Cost> {
        let Some(repeat) = node.repeat() else {
            return Ok(self.pricer.price(graph, node));
        };
        let body = self.body(&repeat.body)?;
        let all = body.summary.repeated(repeat.count);
        bodies.push((id, body));
        Ok(Cost::overlapped(all.compute, Picos::ZERO).with_total(all.cold))
    }
}
