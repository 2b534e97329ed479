//! Engines on one clock, behind a router. Prompts may have a pool of their own, which hands their caches over.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::ops::Range;

use super::engine::{Engine, Engines, Usage};
use super::request::{Blocks, Request, Served, Stream};
use super::router::{Router, Routing};
use super::scheduler::{Book, Pending};
use crate::error::Result;

#[derive(Clone, Copy)]
pub struct Fleet<'a> {
    /// Those that decode, and read the prompts too unless others do.
    pub main: Engines<'a>,
    pub prompts: Option<PromptPool<'a>>,
    pub routing: Routing,
    pub seed: u64,
    /// The mean time between an answer and the next turn of its conversation.
    pub think_seconds: f64,
    pub logs: bool,
}

#[derive(Clone, Copy)]
pub struct PromptPool<'a> {
    pub engines: Engines<'a>,
    /// How long the cache of a prompt of so many tokens occupies its scheduler's link.
    pub transfer_seconds: &'a dyn Fn(u64) -> f64,
    /// The hosts' work to pass a request on.
    pub handover_seconds: f64,
}

/// Clients that each start the next conversation when their last one ends.
#[derive(Debug, Clone, Copy)]
pub struct ClosedLoop {
    pub clients: usize,
    /// Their first requests reach a scheduler this many seconds apart for each token that it has to compute.
    pub pace: f64,
}

#[derive(Debug, Clone, Default)]
pub struct History {
    /// In the order of the stream.
    pub served: Vec<Served>,
    pub preemptions: u64,
    /// Of the main pool.
    pub usage: Usage,
    pub prompt_usage: Usage,
}

/// At one time, requests come before engines act.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Event {
    Send(usize),
    HandOver(usize),
    Wake(usize),
}

struct Session<'a> {
    fleet: Fleet<'a>,
    book: Book,
    /// The main pool, and then the one for prompts.
    engines: Vec<Engine<'a>>,
    /// The one wake of each engine that is still meant.
    wakes: Vec<Option<f64>>,
    /// When each link of the pool for prompts is free, by its engine.
    links: Vec<Vec<f64>>,
    /// Times are not negative, so their bits have their order.
    events: BinaryHeap<Reverse<(u64, Event)>>,
    front: Router,
    /// Among the schedulers of an engine.
    within: Router,
    to_decoding: Router,
    /// In a closed loop, the first request that no client has taken.
    unsent: Option<usize>,
}

type Enough<'a> = &'a mut dyn FnMut(usize, &Served) -> bool;

impl Fleet<'_> {
    /// Serves all the requests. In a closed loop their times of sending are ignored.
    pub fn serve(self, stream: Stream, closed: Option<ClosedLoop>) -> Result<History> {
        self.serve_until(stream, closed, &mut |_, _| false)
    }

    /// Likewise, but stops once a request that has ended, given with its place in the stream, is `enough`.
    pub fn serve_until(self, stream: Stream, closed: Option<ClosedLoop>, enough: Enough<'_>) -> Result<History> {
        let mut session = Session::new(self, stream.blocks);
        session.warm(&stream.earlier, |_| {});
        let served = stream.requests.into_iter().map(|request| Served {
            request,
            ..Served::default()
        });
        session.book.served = served.collect();
        session.open(closed)?;
        session.run(enough)?;
        let mut history = History {
            served: session.book.served,
            preemptions: session.book.preemptions,
            ..History::default()
        };
        for (index, engine) in session.engines.into_iter().enumerate() {
            if index < self.main.count {
                &mut history.usage
            } else {
                &mut history.prompt_usage
            }
            .add(engine.usage);
        }
        Ok(history)
    }

    /// The part of a stream that the router gives to the first engine that reads prompts, if all are equally fast.
    pub fn first_share(self, stream: Stream) -> Stream {
        let all = [&stream.earlier[..], &stream.requests].concat();
        let (mut session, mut is_own) = (Session::new(self, stream.blocks), Vec::new());
        let first = session.entrance().start;
        session.warm(&all, |engine| is_own.push(engine == first));
        let share = |range: Range<usize>| {
            let own = range.clone().filter(|&index| is_own[index]);
            let follows = |index: usize| all[index].is_follow_up && index > range.start && is_own[index - 1];
            own.map(|index| Request {
                is_follow_up: follows(index),
                ..all[index]
            })
            .collect()
        };
        let (earlier, requests) = (share(0..stream.earlier.len()), share(stream.earlier.len()..all.len()));
        Stream {
            blocks: session.book.blocks,
            earlier,
            requests,
        }
    }
}

impl<'a> Session<'a> {
    fn new(fleet: Fleet<'a>, blocks: Blocks) -> Self {
        let pools = [Some(fleet.main), fleet.prompts.map(|prompts| prompts.engines)]
            .into_iter()
            .flatten();
        let mut engines: Vec<_> = pools
            .flat_map(|pool| (0..pool.count).map(move |_| Engine::new(pool)))
            .collect();
        engines[0].usage.log = fleet.logs.then(Vec::new);
        let within = if fleet.routing == Routing::Prefix {
            Routing::Prefix
        } else {
            Routing::Load
        };
        Self {
            fleet,
            book: Book {
                blocks,
                served: Vec::new(),
                preemptions: 0,
            },
            wakes: vec![None; engines.len()],
            links: engines
                .iter()
                .map(|engine| vec![0.0; engine.schedulers.len()])
                .collect(),
            engines,
            events: BinaryHeap::new(),
            front: Router::new(fleet.routing, fleet.seed.rotate_left(32) ^ 1),
            within: Router::new(within, 0),
            to_decoding: Router::new(Routing::Load, 0),
            unsent: None,
        }
    }

    /// The engines that requests go to first.
    fn entrance(&self) -> Range<usize> {
        self.fleet.prompts.map_or(0, |_| self.fleet.main.count)..self.engines.len()
    }

    /// An engine and one of its schedulers.
    fn route(&mut self, request: &Request, is_handed_over: bool) -> (usize, usize) {
        let (pool, router) = match is_handed_over {
            true => (0..self.fleet.main.count, &mut self.to_decoding),
            false => (self.entrance(), &mut self.front),
        };
        let path = self
            .book
            .blocks
            .path(request.shared.filter(|_| router.routing == Routing::Prefix));
        let engines = &self.engines[pool.clone()];
        let engine = router.choose(
            pool.len(),
            |index| engines[index].load(),
            |index| engines[index].cached_tokens(&path),
        );
        let own = &engines[engine].schedulers;
        let scheduler = self.within.choose(
            own.len(),
            |index| own[index].load,
            |index| own[index].cached_tokens(&path),
        );
        (pool.start + engine, scheduler)
    }

    /// Fills the caches as these requests would. Meanwhile a scheduler's load is all that it has been given.
    fn warm(&mut self, requests: &[Request], mut routed_to: impl FnMut(usize)) {
        for request in requests {
            let (engine, scheduler) = self.route(request, false);
            let scheduler = &mut self.engines[engine].schedulers[scheduler];
            scheduler.remember(&self.book.blocks, request);
            scheduler.load += 1;
            routed_to(engine);
        }
        let schedulers = self.engines.iter_mut().flat_map(|engine| &mut engine.schedulers);
        schedulers.for_each(|scheduler| scheduler.load = 0);
    }

    fn schedule(&mut self, time: f64, event: Event) {
        self.events.push(Reverse((time.to_bits(), event)));
    }

    /// The first request from `from` on that opens a conversation.
    fn opener(&self, from: usize) -> Option<usize> {
        (from..self.book.served.len()).find(|&id| !self.book.served[id].request.is_follow_up)
    }

    fn open(&mut self, closed: Option<ClosedLoop>) -> Result<()> {
        let Some(ClosedLoop { clients, pace }) = closed else {
            if let Some(first) = self.opener(0) {
                self.schedule(self.book.served[first].request.sent, Event::Send(first));
            }
            return Ok(());
        };
        self.unsent = Some(0);
        (0..clients).try_for_each(|_| self.start_conversation(0.0, pace))
    }

    fn start_conversation(&mut self, now: f64, pace: f64) -> Result<()> {
        let Some(id) = self.unsent.and_then(|unsent| self.opener(unsent)) else {
            return Ok(());
        };
        self.unsent = Some(id + 1);
        self.book.served[id].request.sent = now;
        self.deliver(now, id, false, pace)
    }

    fn deliver(&mut self, now: f64, id: usize, is_handed_over: bool, pace: f64) -> Result<()> {
        let request = self.book.served[id].request;
        let (engine, scheduler) = self.route(&request, is_handed_over);
        let scheduler = &mut self.engines[engine].schedulers[scheduler];
        let cached = if pace > 0.0 {
            scheduler.cached_tokens(&self.book.blocks.path(request.shared))
        } else {
            0
        };
        scheduler.receive(
            now,
            Pending::new(id, is_handed_over),
            request.prompt,
            pace * (request.prompt - cached) as f64,
        );
        self.set_wake(now, engine)
    }

    fn set_wake(&mut self, now: f64, engine: usize) -> Result<()> {
        let wake = self.engines[engine].wake_time()?.map(|time| time.max(now));
        if wake != std::mem::replace(&mut self.wakes[engine], wake)
            && let Some(time) = wake
        {
            self.schedule(time, Event::Wake(engine));
        }
        Ok(())
    }

    fn run(&mut self, enough: Enough<'_>) -> Result<()> {
        let mut leaving = Vec::new();
        while let Some(Reverse((time, event))) = self.events.pop() {
            let now = f64::from_bits(time);
            match event {
                Event::Send(id) => {
                    let opens = !self.book.served[id].request.is_follow_up;
                    if let Some(next) = opens.then(|| self.opener(id + 1)).flatten() {
                        self.schedule(self.book.served[next].request.sent.max(now), Event::Send(next));
                    }
                    self.deliver(now, id, false, 0.0)?;
                }
                Event::HandOver(id) => self.deliver(now, id, true, 0.0)?,
                Event::Wake(engine) if self.wakes[engine] == Some(now) => {
                    self.engines[engine].finish(now, &mut self.book, &mut leaving);
                    for id in leaving.drain(..) {
                        if self.pass_on(now, engine, id)? && enough(id, &self.book.served[id]) {
                            return Ok(());
                        }
                    }
                    self.engines[engine].start(now, &mut self.book)?;
                    self.wakes[engine] = None;
                    self.set_wake(now, engine)?;
                }
                Event::Wake(_) => {}
            }
        }
        Ok(())
    }

    /// A request leaves an engine: for the pool that decodes, or for good. Returns whether it has ended.
    fn pass_on(&mut self, now: f64, engine: usize, id: usize) -> Result<bool> {
        let request = self.book.served[id].request;
        if let Some(prompts) = self
            .fleet
            .prompts
            .filter(|_| engine >= self.fleet.main.count && request.output > 1)
        {
            let link = self.links[engine]
                .iter_mut()
                .min_by(|a, b| a.total_cmp(b))
                .expect("an engine has a scheduler");
            *link = link.max(now) + (prompts.transfer_seconds)(request.prompt);
            let arrival = *link + prompts.handover_seconds;
            self.schedule(arrival, Event::HandOver(id));
            return Ok(false);
        }
        self.book.served[id].ended = now;
        match self
            .book
            .served
            .get_mut(id + 1)
            .filter(|next| next.request.is_follow_up)
        {
            Some(next) => {
                let sent = now + next.request.pause(self.fleet.think_seconds);
                next.request.sent = sent;
                self.schedule(sent, Event::Send(id + 1));
            }
            None => self.start_conversation(now, 0.0)?,
        }
        Ok(true)
    }
}
