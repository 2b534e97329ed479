//! Caffe2's polling executor: ops are grouped into chains, which workers take from a pool for each device.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use smallvec::SmallVec;

use super::{Streams, earliest, finish, special_lane};
use crate::cluster::DeviceKind;
use crate::cost::Cost;
use crate::error::Result;
use crate::graph::{Arena, Graph, Id, NodeId, Op, Transfer};
use crate::schedule::timeline::Chain;
use crate::schedule::{Lane, Moment, Scheduler, Slot, Timeline};
use crate::units::Picos;

/// How many ancestors are searched for a longer path that implies an edge. An edge that is kept only splits a chain.
const MOST_SEARCHED: usize = 2048;

type Parents = Arena<NodeId, SmallVec<[NodeId; 2]>>;

/// For each node, the nearest ancestors that do work.
fn working_parents(graph: &Graph, works: impl Fn(NodeId) -> bool) -> Parents {
    let producers = graph.producers();
    let mut parents = Parents::default();
    for node in graph.nodes.iter() {
        let mut own: SmallVec<[NodeId; 2]> = SmallVec::new();
        for parent in node.awaited().filter_map(|value| producers[value]) {
            if works(parent) {
                own.push(parent)
            } else {
                own.extend_from_slice(&parents[parent])
            }
        }
        own.sort_unstable();
        own.dedup();
        parents.push(own);
    }
    parents
}

/// Drops each edge that a longer path implies.
fn drop_implied_edges(parents: &mut Parents) {
    let mut reached_from = Arena::<NodeId, Option<NodeId>>::filled(parents.len(), None);
    for id in parents.ids() {
        let &[oldest, _, ..] = &parents[id][..] else { continue };
        let mut stack = parents[id].to_vec();
        for _ in 0..MOST_SEARCHED {
            let Some(ancestor) = stack.pop() else { break };
            for &older in parents[ancestor].iter().filter(|&&older| older >= oldest) {
                if reached_from[older].replace(id) != Some(id) {
                    stack.push(older);
                }
            }
        }
        parents[id].retain(|parent| reached_from[*parent] != Some(id));
    }
}

struct Executor<'a> {
    scheduler: &'a Scheduler<'a>,
    graph: &'a Graph,
    costs: Arena<NodeId, Cost>,
    parents: Parents,
    /// For each device's workers: when it is free, and how many chains it has dealt to its streams.
    pools: Vec<Vec<(Picos, u64)>>,
    streams: Streams,
    slots: Arena<NodeId, Option<Slot>>,
}

impl Executor<'_> {
    /// The device whose pool launches a node: for a transfer, the end that is not a CPU.
    fn launcher(&self, id: NodeId) -> u16 {
        match self.graph[id].op {
            Op::Transfer(Transfer::Send { from }) if self.kind(self.graph[id].device) == DeviceKind::Cpu => from,
            _ => self.graph[id].device,
        }
    }

    fn kind(&self, device: u16) -> DeviceKind {
        self.scheduler.pricer.devices[usize::from(device)].kind
    }

    fn is_asynchronous(&self, id: NodeId) -> bool {
        self.kind(self.launcher(id)) != DeviceKind::Cpu
    }

    fn form_chains(&self, working: &[NodeId]) -> (Vec<Vec<NodeId>>, Arena<NodeId, usize>) {
        let mut children = Arena::<NodeId, u32>::filled(self.parents.len(), 0);
        working
            .iter()
            .flat_map(|&id| &self.parents[id])
            .for_each(|&parent| children[parent] += 1);
        let (mut chains, mut chain_of) = (Vec::<Vec<NodeId>>::new(), Arena::filled(self.parents.len(), 0));
        for &id in working {
            let joins = |parent: NodeId| {
                let can_follow = !self.is_asynchronous(parent) || self.launcher(parent) == self.launcher(id);
                children[parent] == 1 && children[id] <= 1 && can_follow
            };
            chain_of[id] = match self.parents[id][..] {
                [parent] if joins(parent) => chain_of[parent],
                _ => {
                    chains.push(Vec::new());
                    chains.len() - 1
                }
            };
            chains[chain_of[id]].push(id);
        }
        (chains, chain_of)
    }

    fn inputs_end(&self, id: NodeId) -> Picos {
        self.parents[id]
            .iter()
            .filter_map(|&parent| self.slots[parent])
            .map(|slot| slot.end.cold)
            .max()
            .unwrap_or_default()
    }

    fn run_chain(&mut self, nodes: &[NodeId], submitted: Picos) -> Chain {
        let runtime = self.scheduler.pricer.runtime;
        let last = nodes[nodes.len() - 1];
        let pool = usize::from(self.launcher(last));
        let worker = earliest(self.pools[pool].iter().map(|&(free, _)| free.max(submitted)));
        let (free, dealt) = self.pools[pool][worker];
        // A CPU has no streams: its worker computes.
        let streams = if self.is_asynchronous(last) { runtime.streams } else { 1 };
        let stream = Lane::Compute((worker as u64 * streams + dealt % streams) as u16);
        let (taken, mut succeeded) = (free.max(submitted), submitted);
        let mut host = taken;
        for &id in nodes {
            let (node, cost, began) = (&self.graph[id], self.costs[id], host);
            let lane = special_lane(node, runtime).unwrap_or(stream);
            let is_asynchronous = self.is_asynchronous(id);
            host += if is_asynchronous {
                runtime.launch_time.0
            } else {
                Picos::ZERO
            };
            let (start, end) = self
                .streams
                .run(node.device, lane, host.max(self.inputs_end(id)), cost.total);
            let (launch, worker) = ((began, host), worker as u16);
            self.slots[id] = Some(Slot {
                node: id,
                lane,
                worker,
                launch,
                start: Moment::fixed(start),
                end: Moment::fixed(end),
                cost,
            });
            host = if is_asynchronous { host } else { end };
            succeeded = succeeded.max(end);
        }
        self.pools[pool][worker] = (host, dealt + 1);
        Chain {
            nodes: nodes.to_vec(),
            submitted,
            taken,
            released: host,
            is_asynchronous: self.is_asynchronous(last),
            succeeded,
        }
    }

    /// When `parent` stops holding back the chain that starts with `first`.
    fn releases_at(&self, parent: &Chain, first: NodeId) -> Picos {
        let parent_kind = self.kind(self.launcher(parent.nodes[parent.nodes.len() - 1]));
        let stream_can_wait = self.is_asynchronous(first) && parent_kind == self.kind(self.launcher(first));
        if stream_can_wait && self.scheduler.pricer.runtime.launch_ahead {
            parent.released
        } else {
            parent.succeeded
        }
    }
}

pub fn schedule(scheduler: &Scheduler<'_>, graph: &Graph) -> Result<Timeline> {
    let (runtime, mut bodies) = (scheduler.pricer.runtime, Vec::new());
    let costs = graph
        .nodes
        .entries()
        .map(|(id, node)| scheduler.whole_cost(graph, node, &mut bodies, id));
    let costs: Arena<NodeId, Cost> = costs.collect::<Result<_>>()?;
    let works = |id: NodeId| costs[id].total > Picos::ZERO;
    let (working, idle): (Vec<NodeId>, Vec<NodeId>) = graph.nodes.ids().partition(|&id| works(id));
    let mut parents = working_parents(graph, works);
    drop_implied_edges(&mut parents);
    let pools = vec![vec![(runtime.pass_time.0, 0); runtime.workers as usize]; scheduler.pricer.devices.len()];
    let slots = Arena::filled(graph.nodes.len(), None);
    let mut executor = Executor {
        scheduler,
        graph,
        costs,
        parents,
        pools,
        streams: Streams::default(),
        slots,
    };

    let (chains, chain_of) = executor.form_chains(&working);
    let mut children = vec![Vec::new(); chains.len()];
    let mut waiting: Vec<(usize, Picos)> = chains
        .iter()
        .map(|nodes| (executor.parents[nodes[0]].len(), Picos::ZERO))
        .collect();
    for (index, nodes) in chains.iter().enumerate() {
        executor.parents[nodes[0]]
            .iter()
            .for_each(|&parent| children[chain_of[parent]].push(index));
    }
    let mut submitted: BinaryHeap<_> = (0..chains.len())
        .filter(|&index| waiting[index].0 == 0)
        .map(|index| Reverse((Picos::ZERO, index)))
        .collect();
    let mut timeline = Timeline::default();
    while let Some(Reverse((time, index))) = submitted.pop() {
        let chain = executor.run_chain(&chains[index], time);
        for &child in &children[index] {
            let (missing, time) = &mut waiting[child];
            (*missing, *time) = (*missing - 1, executor.releases_at(&chain, chains[child][0]).max(*time));
            if *missing == 0 {
                submitted.push(Reverse((*time, child)));
            }
        }
        timeline.chains.push(chain);
    }

    for id in idle {
        let time = executor.inputs_end(id);
        let (at, cost) = (Moment::fixed(time), Cost::default());
        executor.slots[id] = Some(Slot {
            node: id,
            lane: Lane::Compute(0),
            worker: 0,
            launch: (time, time),
            start: at,
            end: at,
            cost,
        });
    }
    timeline.slots = executor.slots.into_iter().flatten().collect();
    timeline.slots.sort_by_key(|slot| (slot.start.cold, slot.node.index()));
    let end = timeline
        .chains
        .iter()
        .map(|chain| chain.succeeded)
        .max()
        .unwrap_or_default();
    Ok(finish(graph, timeline, bodies, end))
}
