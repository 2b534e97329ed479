//! One scheduler: it admits requests, forms a batch for each step, and preempts when the cache runs out.
//!
//! Steps that only decode are taken many at a time, so the work grows with the requests and not with their tokens.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use super::cache::KvCache;
use super::log::LogEntry;
use super::steps::{Batch, SequenceGroup};
use crate::error::Result;
use crate::runtime::Runtime;

#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Request {
    /// Seconds from the start.
    pub sent: f64,
    pub prompt: u64,
    pub output: u64,
}

impl Request {
    pub fn length(&self) -> u64 {
        self.prompt + self.output
    }
}

/// A request, and when each thing first happened to it.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Served {
    pub request: Request,
    pub admitted: f64,
    pub first_token: f64,
    pub ended: f64,
}

#[derive(Debug, Clone, Default)]
pub struct History {
    /// In the order of sending.
    pub served: Vec<Served>,
    pub preemptions: u64,
    pub most_running: usize,
    pub most_bytes: u64,
    pub busy_seconds: f64,
    /// The running sequences, summed over time.
    pub sequence_seconds: f64,
    /// Every step, if they were asked for.
    pub log: Option<Vec<LogEntry>>,
}

/// Clients that each send the next request when their last one ends.
#[derive(Debug, Clone, Copy)]
pub struct ClosedLoop {
    pub clients: usize,
    /// Their first requests reach the scheduler this many seconds apart for each token of prompt.
    pub pace: f64,
}

#[derive(Clone, Copy)]
pub struct Engine<'a> {
    pub runtime: &'a Runtime,
    /// No request may be longer than it holds.
    pub cache: KvCache,
    pub step_seconds: &'a dyn Fn(&Batch) -> Result<f64>,
}

/// A request that is not decoding: new, or preempted after `generated` tokens.
#[derive(Debug, Clone, Copy)]
struct Pending {
    id: usize,
    generated: u64,
    /// Its tokens that are already in the cache.
    done: u64,
}

struct Session<'a> {
    engine: Engine<'a>,
    history: History,
    now: f64,
    /// When the last step began, unless the engine has been idle since.
    last_start: Option<f64>,
    /// The number of steps so far in which sequences decoded.
    step: u64,
    /// The next request of a closed loop.
    unsent: usize,
    /// With the time from which the scheduler sees them, earliest first.
    incoming: VecDeque<(f64, usize)>,
    waiting: VecDeque<Pending>,
    unfinished: Option<Pending>,
    /// The last step of each decoding request. Requests are admitted, and so also ordered, by id.
    decoding: BTreeMap<usize, u64>,
    endings: BTreeSet<(u64, usize)>,
    /// The tokens of the decoding requests.
    contexts: u64,
    used_bytes: u64,
}

impl Engine<'_> {
    /// Serves all the requests. In a closed loop their times of sending are ignored.
    pub fn serve(self, requests: Vec<Request>, closed: Option<ClosedLoop>, logs: bool) -> Result<History> {
        let (unsent, pace) = closed.map_or((requests.len(), 0.0), |closed| {
            (closed.clients.min(requests.len()), closed.pace)
        });
        let (mut incoming, mut delay) = (VecDeque::new(), self.runtime.admit_time.0.seconds());
        for (id, request) in requests[..unsent].iter().enumerate() {
            incoming.push_back((request.sent + delay, id));
            delay += pace * request.prompt as f64;
        }
        let served = requests.into_iter().map(|request| Served {
            request,
            admitted: 0.0,
            first_token: 0.0,
            ended: 0.0,
        });
        let mut session = Session {
            engine: self,
            history: History {
                served: served.collect(),
                log: logs.then(Vec::new),
                ..History::default()
            },
            now: 0.0,
            last_start: None,
            step: 0,
            unsent,
            incoming,
            waiting: VecDeque::new(),
            unfinished: None,
            decoding: BTreeMap::new(),
            endings: BTreeSet::new(),
            contexts: 0,
            used_bytes: 0,
        };
        while session.advance()? {}
        Ok(session.history)
    }
}

impl Session<'_> {
    fn request(&self, id: usize) -> Request {
        self.history.served[id].request
    }

    /// The cache that a request holds once it has `generated` tokens.
    fn bytes(&self, id: usize, generated: u64) -> u64 {
        let request = self.request(id);
        let context = if self.engine.runtime.preempts {
            request.prompt + generated
        } else {
            request.length()
        };
        self.engine.cache.bytes(context, request.length())
    }

    /// What the cache grows by in one step of decoding.
    fn growth(&self) -> u64 {
        if self.engine.runtime.preempts {
            self.engine.cache.token_bytes * self.decoding.len() as u64
        } else {
            0
        }
    }

    /// Takes the next step, or run of steps. Returns whether there was anything left to do.
    fn advance(&mut self) -> Result<bool> {
        let runtime = self.engine.runtime;
        let planned_at = self
            .last_start
            .filter(|_| runtime.overlaps_scheduling)
            .unwrap_or(self.now);
        while let Some((_, id)) = self.incoming.pop_front_if(|(seen, _)| *seen <= planned_at) {
            self.waiting.push_back(Pending {
                id,
                generated: 0,
                done: 0,
            });
        }
        if self.decoding.is_empty() && self.unfinished.is_none() && self.waiting.is_empty() {
            let Some(&(seen, _)) = self.incoming.front() else {
                return Ok(false);
            };
            (self.now, self.last_start) = (self.now.max(seen), None);
            return Ok(true);
        }
        while self.used_bytes + self.growth() > self.engine.cache.room {
            self.preempt();
        }
        let (mut batch, prefilled) = self.plan_prompts();
        let has_prompts = batch != Batch::default();
        let running = self.decoding.len() + prefilled.len() + usize::from(self.unfinished.is_some());
        let decodes = !self.decoding.is_empty() && (runtime.mixes_prefill || !has_prompts);
        let steps = if has_prompts { 1 } else { self.quiet_steps()? };
        if decodes {
            batch.decoding = self.decoding_group(steps);
        }
        let each = (self.engine.step_seconds)(&batch)?;
        let start = self.now;
        self.now += each * steps as f64;
        self.last_start = Some(self.now - each);
        if decodes {
            self.step += steps;
            self.contexts += steps * self.decoding.len() as u64;
            self.used_bytes += steps * self.growth();
        }
        let history = &mut self.history;
        if let Some(log) = &mut history.log {
            log.push(LogEntry {
                start,
                end: self.now,
                steps,
                batch,
                cache_bytes: self.used_bytes,
            });
        }
        history.busy_seconds += each * steps as f64;
        history.sequence_seconds += each * steps as f64 * running as f64;
        history.most_running = history.most_running.max(running);
        history.most_bytes = history.most_bytes.max(self.used_bytes);
        prefilled.into_iter().for_each(|pending| self.start_decoding(pending));
        while let Some(&(_, id)) = self.endings.first().filter(|(last, _)| *last == self.step) {
            self.stop_decoding(id);
            self.end(id);
        }
        Ok(true)
    }

    /// The decoding sequences, at the middle of the next `steps`.
    fn decoding_group(&self, steps: u64) -> SequenceGroup {
        let count = self.decoding.len() as f64;
        SequenceGroup {
            count,
            queries: 1.0,
            past: self.contexts as f64 / count - 1.0 + (steps - 1) as f64 / 2.0,
        }
    }

    /// How many steps only decode, before a request ends or arrives or the cache runs out.
    fn quiet_steps(&self) -> Result<u64> {
        let until_end = self.endings.first().map_or(1, |(last, _)| last - self.step);
        let until_full = (self.engine.cache.room - self.used_bytes)
            .checked_div(self.growth())
            .unwrap_or(u64::MAX);
        // Over a stretch in which the contexts grow by half, the middle step is still the mean one.
        let steps = until_end
            .min(until_full)
            .min(self.contexts / self.decoding.len() as u64 / 2)
            .max(1);
        let Some((seen, _)) = self.incoming.front().filter(|_| steps > 1 && self.waiting.is_empty()) else {
            return Ok(steps);
        };
        let each = (self.engine.step_seconds)(&Batch {
            decoding: self.decoding_group(steps),
            ..Batch::default()
        })?;
        Ok((((seen - self.now) / each).ceil() as u64).clamp(1, steps))
    }

    /// Fills the step's budget of tokens with prompts, first come first served. Returns those that it completes.
    fn plan_prompts(&mut self) -> (Batch, Vec<Pending>) {
        let runtime = self.engine.runtime;
        let mut budget = runtime.step_tokens.saturating_sub(if runtime.mixes_prefill {
            self.decoding.len() as u64
        } else {
            0
        });
        let (mut batch, mut prefilled, mut tokens, mut squares) = (Batch::default(), Vec::new(), 0.0, 0.0);
        while budget > 0 {
            let Some(mut pending) = self.unfinished.take().or_else(|| self.admit(prefilled.len())) else {
                break;
            };
            let left = self.request(pending.id).prompt + pending.generated - pending.done;
            let chunk = left.min(budget);
            if pending.done > 0 {
                batch.continuing = SequenceGroup {
                    count: 1.0,
                    queries: chunk as f64,
                    past: pending.done as f64,
                };
            } else {
                (tokens, squares) = (tokens + chunk as f64, squares + (chunk as f64).powi(2));
            }
            (budget, pending.done) = (budget - chunk, pending.done + chunk);
            if chunk == left {
                prefilled.push(pending)
            } else {
                self.unfinished = Some(pending)
            }
        }
        if tokens > 0.0 {
            // Equal prompts with as many tokens, and as many attention scores.
            batch.starting = SequenceGroup {
                count: tokens * tokens / squares,
                queries: squares / tokens,
                past: 0.0,
            };
        }
        (batch, prefilled)
    }

    /// The first waiting request, if there is a place for it and cache for its whole prompt.
    fn admit(&mut self, others: usize) -> Option<Pending> {
        let next = *self.waiting.front()?;
        let (runtime, bytes) = (self.engine.runtime, self.bytes(next.id, next.generated + 1));
        let has_place = ((self.decoding.len() + others) as u64) < runtime.step_sequences.min(runtime.step_tokens);
        if !has_place || self.used_bytes + self.growth() + bytes > self.engine.cache.room {
            return None;
        }
        self.used_bytes += bytes;
        if next.generated == 0 {
            self.history.served[next.id].admitted = self.now;
        }
        self.waiting.pop_front()
    }

    /// A prompt's last chunk gives a token.
    fn start_decoding(&mut self, pending: Pending) {
        let (id, generated, request) = (pending.id, pending.generated + 1, self.request(pending.id));
        if generated == 1 {
            self.history.served[id].first_token = self.now;
        }
        let last = self.step + request.output - generated;
        self.decoding.insert(id, last);
        self.endings.insert((last, id));
        self.contexts += request.prompt + generated;
    }

    /// Frees a request's cache, and returns how many tokens it has generated.
    fn stop_decoding(&mut self, id: usize) -> u64 {
        let (last, request) = (self.decoding.remove(&id).unwrap_or(self.step), self.request(id));
        let generated = request.output - (last - self.step);
        self.endings.remove(&(last, id));
        self.contexts -= request.prompt + generated;
        self.used_bytes -= self.bytes(id, generated);
        generated
    }

    /// The youngest request gives up its cache, and will compute it again.
    fn preempt(&mut self) {
        let victim = match (self.unfinished.take(), self.decoding.last_key_value()) {
            (Some(pending), _) => {
                self.used_bytes -= self.bytes(pending.id, pending.generated + 1);
                Pending { done: 0, ..pending }
            }
            (None, Some((&id, _))) => Pending {
                id,
                generated: self.stop_decoding(id),
                done: 0,
            },
            (None, None) => return,
        };
        self.waiting.push_front(victim);
        self.history.preemptions += 1;
    }

    fn end(&mut self, id: usize) {
        self.history.served[id].ended = self.now;
        if let Some(next) = self.history.served.get_mut(self.unsent) {
            next.request.sent = self.now;
            let seen = self.now + self.engine.runtime.admit_time.0.seconds();
            let after_all = self.incoming.back().map_or(seen, |&(latest, _)| latest.max(seen));
            self.incoming.push_back((after_all, self.unsent));
            self.unsent += 1;
        }
    }
}
