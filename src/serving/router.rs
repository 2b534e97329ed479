//! Which engine gets a request.

use std::cmp::Reverse;

use super::random::Random;
use crate::names::choice;

/// The prefix router passes over an engine that has more than this many times the mean load, and a few requests more.
const MOST_IMBALANCE: f64 = 1.25;
const SPARE_REQUESTS: f64 = 4.0;

choice! {
    pub enum Routing as "router" {
        RoundRobin = "round-robin",
        Random = "random",
        Load = "load" | "least-loaded",
        Prefix = "prefix" | "cache-aware",
    }
}

impl Routing {
    /// It is a service of its own, which follows the replicas' loads or caches.
    pub fn consults_replicas(self) -> bool {
        matches!(self, Self::Load | Self::Prefix)
    }
}

pub struct Router {
    pub routing: Routing,
    turn: usize,
    random: Random,
}

impl Router {
    pub fn new(routing: Routing, seed: u64) -> Self {
        Self {
            routing,
            turn: 0,
            random: Random::new(seed),
        }
    }

    /// One of `count`, given each one's unfinished requests and the tokens of this prompt that it has cached.
    pub fn choose(&mut self, count: usize, load: impl Fn(usize) -> usize, cached: impl Fn(usize) -> u64) -> usize {
        let first = self.turn % count;
        self.turn += 1;
        // Ties go to each in turn.
        let all = (first..count).chain(0..first);
        let chosen = match self.routing {
            Routing::RoundRobin => None,
            Routing::Random => Some(self.random.below(count as u64) as usize),
            Routing::Load => all.min_by_key(|&index| load(index)),
            Routing::Prefix => {
                let mean = (0..count).map(&load).sum::<usize>() as f64 / count as f64;
                let willing = all.filter(|&index| load(index) as f64 <= MOST_IMBALANCE * mean + SPARE_REQUESTS);
                willing.min_by_key(|&index| (Reverse(cached(index)), load(index)))
            }
        };
        chosen.unwrap_or(first)
    }
}
