//! Branch and bound over orders. The live bytes depend only on the set of nodes that have run, so a set from which no
//! order beats the best so far is never entered twice.

use rand_xoshiro::SplitMix64;
use rand_xoshiro::rand_core::{Rng, SeedableRng};
use rustc_hash::FxHashSet;

use super::demands::Demands;
use super::places;
use crate::graph::{Arena, Id, NodeId};

/// Ready nodes looked at, for each starting order: this much, and some more for each node of the graph.
const BASE_WORK: u64 = 5_000_000;
const WORK_PER_NODE: u64 = 100;

/// A node that has run, and how things stood before.
struct Move {
    node: NodeId,
    /// Its position among the ready nodes.
    position: usize,
    /// No other choice could have been better.
    is_forced: bool,
    live: u64,
    /// While it ran.
    needed: u64,
}

pub struct Search<'a> {
    demands: &'a Demands,
    best: Vec<NodeId>,
    best_peak: u64,
    /// The fingerprints of the sets that lead nowhere. A lower `best_peak` cannot revive them.
    dead_ends: FxHashSet<u64>,
    is_proven: bool,
}

/// A partial order, which can be extended and taken back.
struct State<'a> {
    demands: &'a Demands,
    places: Arena<NodeId, i64>,
    /// From the last place to the first, so that the usual choice is at the end.
    ready: Vec<NodeId>,
    waiting_for: Arena<NodeId, u32>,
    users_left: Vec<u32>,
    live: u64,
    fingerprint: u64,
    moves: Vec<Move>,
}

/// Two sets that share a fingerprint could only make the search miss an order.
fn fingerprint(node: NodeId) -> u64 {
    SplitMix64::seed_from_u64(node.index() as u64).next_u64()
}

impl<'a> State<'a> {
    /// Prefers nodes that come early in `order`.
    fn new(demands: &'a Demands, order: &[NodeId]) -> Self {
        Self {
            demands,
            places: places(order),
            ready: order
                .iter()
                .rev()
                .copied()
                .filter(|&node| demands.before[node].is_empty())
                .collect(),
            waiting_for: demands
                .made
                .ids()
                .map(|node| demands.before[node].len() as u32)
                .collect(),
            users_left: demands.shared.iter().map(|buffer| buffer.users).collect(),
            live: demands.initial,
            fingerprint: 0,
            moves: Vec::new(),
        }
    }

    fn needed_by(&self, node: NodeId) -> u64 {
        self.live + self.demands.made[node] + self.demands.passing[node]
    }

    fn freed_by(&self, node: NodeId) -> u64 {
        let last_uses = self.demands.uses[node]
            .iter()
            .filter(|&&buffer| self.users_left[buffer as usize] == 1);
        last_uses.map(|&buffer| self.demands.shared[buffer as usize].size).sum()
    }

    fn position_of(&self, node: NodeId) -> usize {
        self.ready
            .partition_point(|&other| self.places[other] > self.places[node])
    }

    fn run(&mut self, position: usize, is_forced: bool) {
        let (demands, node) = (self.demands, self.ready.remove(position));
        self.moves.push(Move {
            node,
            position,
            is_forced,
            live: self.live,
            needed: self.needed_by(node),
        });
        self.live = self.live + demands.made[node] - self.freed_by(node);
        self.fingerprint ^= fingerprint(node);
        demands.uses[node]
            .iter()
            .for_each(|&buffer| self.users_left[buffer as usize] -= 1);
        for &next in &demands.after[node] {
            self.waiting_for[next] -= 1;
            if self.waiting_for[next] == 0 {
                self.ready.insert(self.position_of(next), next);
            }
        }
    }

    fn take_back(&mut self) -> Option<Move> {
        let (demands, last) = (self.demands, self.moves.pop()?);
        for &next in &demands.after[last.node] {
            if self.waiting_for[next] == 0 {
                self.ready.remove(self.position_of(next));
            }
            self.waiting_for[next] += 1;
        }
        demands.uses[last.node]
            .iter()
            .for_each(|&buffer| self.users_left[buffer as usize] += 1);
        self.ready.insert(last.position, last.node);
        (self.live, self.fingerprint) = (last.live, self.fingerprint ^ fingerprint(last.node));
        Some(last)
    }
}

impl<'a> Search<'a> {
    pub fn new(demands: &'a Demands) -> Self {
        Self {
            demands,
            best: Vec::new(),
            best_peak: u64::MAX,
            dead_ends: FxHashSet::default(),
            is_proven: false,
        }
    }

    pub fn best(&self) -> &[NodeId] {
        &self.best
    }

    /// Takes `start` if it beats the best so far, and then looks for better orders, nearest to it first.
    pub fn improve(&mut self, start: &[NodeId]) {
        if self.is_proven {
            return;
        }
        let (mut state, bound) = (State::new(self.demands, start), self.demands.lower_bound());
        while let Some(first) = state.ready.len().checked_sub(1) {
            state.run(first, false);
        }
        self.record(&state);
        while state.take_back().is_some() {}

        let mut work = BASE_WORK + WORK_PER_NODE * start.len() as u64;
        // After a step back: the position of the choice that failed.
        let mut tried = None;
        while work > 0 && self.best_peak > bound {
            if state.ready.is_empty() {
                self.record(&state);
                work = work.saturating_sub(start.len() as u64);
                let too_high = state
                    .moves
                    .iter()
                    .position(|done| done.needed >= self.best_peak)
                    .unwrap_or(0);
                while state.moves.len() > too_high {
                    state.take_back();
                }
            }
            if let Some((position, is_forced)) = self.choose(&state, tried.take(), &mut work) {
                state.run(position, is_forced);
                continue;
            }
            self.dead_ends.insert(state.fingerprint);
            let Some(last) = state.take_back() else { break };
            tried = Some(if last.is_forced { 0 } else { last.position });
        }
        self.is_proven = work > 0;
    }

    fn record(&mut self, state: &State<'_>) {
        let peak = state.moves.iter().map(|done| done.needed).max().unwrap_or(0);
        if peak < self.best_peak {
            (self.best_peak, self.best) = (peak, state.moves.iter().map(|done| done.node).collect());
        }
    }

    /// The position of the ready node to run next, and whether it is forced.
    fn choose(&self, state: &State<'_>, tried: Option<usize>, work: &mut u64) -> Option<(usize, bool)> {
        let mut choice = None;
        for (position, &node) in state.ready[..tried.unwrap_or(state.ready.len())]
            .iter()
            .enumerate()
            .rev()
        {
            *work = work.saturating_sub(1);
            if state.needed_by(node) >= self.best_peak {
                continue;
            }
            let is_open = || !self.dead_ends.contains(&(state.fingerprint ^ fingerprint(node)));
            // A node that fits, and leaves no more than it found, can be moved to the front of any order.
            if state.freed_by(node) >= self.demands.made[node] {
                return is_open().then_some((position, true));
            }
            choice = choice.or_else(|| is_open().then_some((position, false)));
        }
        choice
    }
}
