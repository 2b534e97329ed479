//! Drawing the requests of a load, and their times.

use rustc_hash::FxHashMap;
use statrs::distribution::{ContinuousCDF, Normal};

use super::{Load, Pattern};
use crate::serving::random::Random;
use crate::serving::request::{BlockId, Blocks, Request, Stream};

struct Drawer<'a> {
    load: &'a Load,
    random: Random,
    pauses: Random,
    /// Every row is drawn once before any is drawn again.
    rows: Vec<Request>,
    drawn: usize,
    blocks: Blocks,
    prefixes: FxHashMap<u64, Option<BlockId>>,
    /// The length and the last block of each distinct prompt so far.
    prompts: FxHashMap<u64, (u64, Option<BlockId>)>,
}

impl Drawer<'_> {
    /// Lengths alone, or a row of a trace with its blocks.
    fn row(&mut self) -> Request {
        let size = self.rows.len();
        let (lap, at) = (self.drawn / size, self.drawn % size);
        self.drawn += 1;
        let other = at + self.random.below((size - at) as u64) as usize;
        // What a trace shares depends on its order.
        if self.load.blocks.is_empty() {
            self.rows.swap(at, other);
        }
        let row = self.rows[at];
        let [prompt, output] = [self.random.uniform(), self.random.uniform()];
        Request {
            sent: 0.0,
            // A short trace stands for more traffic like it, not for the same text again.
            shared: row.shared.map(|id| self.load.blocks.in_copy(id, lap)),
            ..self.load.stretched(row, prompt, output)
        }
    }

    fn prefix(&mut self, group: u64) -> Option<BlockId> {
        let tokens = self.load.reuse.prefix;
        *self
            .prefixes
            .entry(group)
            .or_insert_with(|| self.blocks.extend(None, tokens))
    }

    fn opener(&mut self) -> Request {
        let (mut request, reuse) = (self.row(), self.load.reuse);
        if let Some(distinct) = reuse.distinct {
            let number = self.random.below(distinct);
            let prefix = self.prefix(number % reuse.groups);
            let new = || (request.prompt, self.blocks.extend(prefix, request.prompt));
            (request.prompt, request.shared) = *self.prompts.entry(number).or_insert_with(new);
        } else if reuse.prefix > 0 {
            let group = self.random.below(reuse.groups);
            request.shared = self.prefix(group);
        }
        request
    }

    fn requests(&mut self, count: usize) -> Vec<Request> {
        let (mut requests, reuse) = (Vec::<Request>::with_capacity(count), self.load.reuse);
        for index in 0..count {
            let Some(last) = requests
                .last_mut()
                .filter(|_| !(index as u64).is_multiple_of(reuse.turns))
            else {
                requests.push(self.opener());
                continue;
            };
            last.answer = self.blocks.extend(last.shared, last.length());
            let (row, shared) = (self.row(), last.answer);
            let prompt = last.length() + row.prompt - reuse.prefix;
            requests.push(Request {
                prompt,
                shared,
                is_follow_up: true,
                pause_excess: (2.0 * self.pauses.uniform() - 1.0) * Request::MOST_PAUSE_EXCESS,
                ..row
            });
        }
        requests
    }
}

/// The gap between every `engines`-th arrival of a Poisson process, at a quantile and with a mean of 1. Beyond one
/// engine this is Wilson and Hilferty's approximation of the gamma distribution.
fn gap(quantile: f64, engines: u64) -> f64 {
    if engines == 1 {
        return -(1.0 - quantile).ln();
    }
    let ninth = 1.0 / (9.0 * engines as f64);
    (1.0 - ninth + Normal::standard().inverse_cdf(quantile) * ninth.sqrt())
        .max(0.0)
        .powi(3)
}

impl Load {
    /// `count` requests that are all sent at time 0, after `earlier` ones.
    pub fn draw(&self, earlier: usize, count: usize) -> Stream {
        if let [only] = self.rows[..]
            && self.spread == 0.0
            && !self.shares_text()
        {
            return Stream {
                requests: vec![only; count],
                ..Stream::default()
            };
        }
        let mut drawer = Drawer {
            load: self,
            random: Random::new(self.seed),
            pauses: Random::new(self.seed.rotate_left(32) ^ 2),
            rows: self.rows.clone(),
            drawn: 0,
            blocks: self.blocks.clone(),
            prefixes: FxHashMap::default(),
            prompts: FxHashMap::default(),
        };
        let (earlier, requests) = (drawer.requests(earlier), drawer.requests(count));
        Stream {
            blocks: drawer.blocks,
            earlier,
            requests,
        }
    }

    /// Spreads requests over time, at exactly this mean rate. They are every `dealt_to`-th of a larger stream.
    pub fn spread(&self, requests: &mut [Request], pattern: Pattern, rate: f64, dealt_to: u64) {
        let (mut random, mut time) = (Random::new(!self.seed), 0.0);
        for request in requests.iter_mut().filter(|request| !request.is_follow_up) {
            request.sent = time;
            time += if pattern == Pattern::Even {
                1.0
            } else {
                gap(random.uniform(), dealt_to)
            };
        }
        let scale = (requests.len() as f64 / rate / time.max(f64::MIN_POSITIVE)).min(f64::MAX);
        requests.iter_mut().for_each(|request| request.sent *= scale);
    }
}
