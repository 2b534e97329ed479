//! One scheduler, with one cache: it admits requests, forms a batch for each step, and preempts when the cache runs out.

use std::collections::VecDeque;

use super::prefixes::PrefixCache;
use super::request::{Block, BlockPath, Blocks, Request, Served};
use super::steps::{Batch, SequenceGroup};
use crate::simulator::CacheShape;

/// How the schedulers of a pool behave.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Rules {
    pub step_tokens: u64,
    pub step_sequences: u64,
    /// The most requests whose images or audio are encoded in one step.
    pub step_encodings: u64,
    pub page_tokens: u64,
    pub mixes_prefill: bool,
    pub preempts: bool,
    pub overlaps_scheduling: bool,
    pub caches_prefixes: bool,
    /// From a request's arrival until the scheduler sees it.
    pub admit_seconds: f64,
    /// The same for each token of its prompt.
    pub token_seconds: f64,
    /// Schedulers that step together hold their prompts for up to this many steps, until each has one.
    pub balancing_steps: u64,
    /// The tokens that a decoding sequence puts into a step, and the mean number that it gains.
    pub queries: u64,
    pub accepted: f64,
    /// A request leaves with its prompt's cache, to decode in another pool.
    pub hands_over: bool,
    pub cache: CacheShape,
    /// In bytes. Every request must fit in it alone.
    pub room: u64,
}

impl Rules {
    pub fn places(&self) -> u64 {
        self.step_sequences.min(self.step_tokens / self.queries).max(1)
    }

    /// What one step of decoding adds to a sequence's cache.
    fn step_bytes(&self) -> u64 {
        if self.preempts {
            (self.accepted * self.cache.token_bytes as f64) as u64
        } else {
            0
        }
    }
}

/// What all schedulers read and write.
pub struct Book {
    pub blocks: Blocks,
    pub served: Vec<Served>,
    pub preemptions: u64,
}

/// A request that is not decoding: new, or preempted after `generated` tokens.
#[derive(Debug, Clone, Copy, Default)]
pub struct Pending {
    id: usize,
    generated: u64,
    /// Its tokens that are already in the cache.
    done: u64,
    /// Of the cache, beside the blocks that it shares.
    bytes: u64,
    /// Another pool has computed its prompt.
    is_handed_over: bool,
    was_admitted: bool,
    /// Its images or audio, if it has any, have yet to pass through their tower.
    is_unencoded: bool,
}

impl Pending {
    pub fn new(id: usize, is_handed_over: bool) -> Self {
        Self {
            id,
            is_handed_over,
            was_admitted: is_handed_over,
            ..Self::default()
        }
    }
}

/// A request that decodes, as it was before the step `since`.
#[derive(Debug, Clone, Copy)]
struct Decoding {
    start: Pending,
    since: u64,
    last: u64,
    /// Tickets are in the order of admission.
    ticket: u64,
}

#[derive(Clone)]
pub struct Scheduler {
    rules: Rules,
    /// With the time from which it sees them, earliest first.
    incoming: VecDeque<(f64, Pending)>,
    /// No further request is seen before this time.
    gate: f64,
    waiting: VecDeque<Pending>,
    unfinished: Option<Pending>,
    /// The prompts that the planned step completes.
    completing: Vec<Pending>,
    /// The requests from another pool that get their first token in it.
    joining: Vec<usize>,
    /// By their last steps, and then by their tickets.
    decoding: VecDeque<Decoding>,
    /// The last step and the ticket of each of those, oldest first. Some may have ended.
    by_age: VecDeque<(u64, u64)>,
    tickets: u64,
    /// The number of steps so far in which sequences decoded.
    step: u64,
    /// The tokens of the decoding requests.
    contexts: f64,
    private_bytes: u64,
    prefixes: PrefixCache,
    /// The requests that it was given and has not finished.
    pub load: usize,
    /// The prompts of the planned step.
    prompts: Batch,
}

impl Scheduler {
    pub fn new(rules: Rules) -> Self {
        Self {
            rules,
            incoming: VecDeque::new(),
            gate: 0.0,
            waiting: VecDeque::new(),
            unfinished: None,
            completing: Vec::new(),
            joining: Vec::new(),
            decoding: VecDeque::new(),
            by_age: VecDeque::new(),
            tickets: 0,
            step: 0,
            contexts: 0.0,
            private_bytes: 0,
            prefixes: PrefixCache::new(rules.cache),
            load: 0,
            prompts: Batch::default(),
        }
    }

    pub fn used_bytes(&self) -> u64 {
        self.private_bytes + self.prefixes.held_bytes()
    }

    pub fn running(&self) -> usize {
        self.decoding.len() + self.completing.len() + usize::from(self.unfinished.is_some())
    }

    pub fn cached_tokens(&self, path: &[Block]) -> u64 {
        self.prefixes.cached_tokens(path)
    }

    /// When it sees the next request that it could admit at once.
    pub fn next_arrival(&self) -> Option<f64> {
        self.incoming
            .front()
            .filter(|_| self.waiting.is_empty())
            .map(|&(seen, _)| seen)
    }

    /// Takes a request of so many tokens. The next one is seen `gap` seconds after it, or later.
    pub fn receive(&mut self, now: f64, pending: Pending, prompt: u64, gap: f64) {
        let seen = (now + self.rules.admit_seconds + self.rules.token_seconds * prompt as f64).max(self.gate);
        self.gate = seen + gap;
        self.incoming.push_back((seen, pending));
        self.load += 1;
    }

    /// Leaves in the cache what a request would, and takes no time.
    pub fn remember(&mut self, blocks: &Blocks, request: &Request) {
        self.prefixes.hold(&self.path(blocks, request));
        self.release(
            blocks,
            request,
            if self.rules.hands_over {
                request.prompt
            } else {
                request.length()
            },
        );
    }

    fn path(&self, blocks: &Blocks, request: &Request) -> BlockPath {
        blocks.path(request.shared.filter(|_| self.rules.caches_prefixes))
    }

    fn release(&mut self, blocks: &Blocks, request: &Request, computed: u64) {
        if self.rules.caches_prefixes && !blocks.is_empty() {
            self.prefixes.release(
                &blocks.path(request.shared),
                request.answer.map(|id| blocks.get(id)),
                computed,
            );
            self.evict();
        }
    }

    fn evict(&mut self) {
        self.prefixes.trim(self.rules.room.saturating_sub(self.used_bytes()));
    }

    fn growth(&self) -> u64 {
        self.rules.step_bytes() * self.decoding.len() as u64
    }

    /// Queues the requests that were seen by `planned_at`.
    pub fn see(&mut self, planned_at: f64) {
        while let Some((_, pending)) = self.incoming.pop_front_if(|(seen, _)| *seen <= planned_at) {
            self.waiting.push_back(pending);
        }
    }

    /// It has a new prompt to read.
    pub fn has_prompt(&self) -> bool {
        self.waiting.front().is_some_and(|next| !next.is_handed_over)
    }

    /// It has work without that, and has begun no prompt.
    pub fn can_hold_prompts(&self) -> bool {
        !self.decoding.is_empty() && self.unfinished.is_none()
    }

    /// Plans the next step, which only decodes if it `holds_prompts`.
    pub fn plan(&mut self, now: f64, holds_prompts: bool, book: &mut Book) {
        while self.running() > 1 && self.used_bytes() + self.growth() > self.rules.room {
            self.preempt(book);
        }
        self.prompts = if holds_prompts {
            Batch::default()
        } else {
            self.plan_prompts(now, book)
        };
    }

    fn decodes(&self) -> bool {
        !self.decoding.is_empty() && (self.rules.mixes_prefill || !self.prompts.has_prompts())
    }

    /// The planned step, or the middle one if it is taken `steps` times.
    pub fn batch(&self, steps: u64) -> Batch {
        let count = self.decoding.len() as f64;
        let decoding = self.decodes().then(|| SequenceGroup {
            count,
            queries: self.rules.queries as f64,
            past: (self.contexts / count - 1.0).max(0.0) + (steps - 1) as f64 * self.rules.accepted / 2.0,
        });
        Batch {
            decoding: decoding.unwrap_or_default(),
            ..self.prompts
        }
    }

    /// How often the planned step can be taken, before a request ends or the cache runs out.
    pub fn repeats(&self) -> u64 {
        if self.prompts.has_prompts() || !self.joining.is_empty() {
            return 1;
        }
        let Some(Decoding { last, .. }) = self.decoding.front() else {
            return u64::MAX;
        };
        let until_full = self
            .rules
            .room
            .saturating_sub(self.used_bytes())
            .checked_div(self.growth());
        // Over a stretch in which the contexts grow by half, the middle step is still the mean one.
        let until_longer = self.contexts / self.decoding.len() as f64 / 2.0 / self.rules.accepted;
        (last - self.step)
            .min(until_full.unwrap_or(u64::MAX))
            .min(until_longer as u64)
            .max(1)
    }

    /// Fills the step's budget of tokens with prompts, first come first served.
    fn plan_prompts(&mut self, now: f64, book: &mut Book) -> Batch {
        let decoding = if self.rules.mixes_prefill {
            self.decoding.len() as u64 * self.rules.queries
        } else {
            0
        };
        let mut budget = self.rules.step_tokens.saturating_sub(decoding);
        let (mut starting, mut continuing) = (Chunks::default(), Chunks::default());
        let mut encoded = 0.0;
        while budget > 0 {
            let is_joining = self.unfinished.is_none() && self.waiting.front().is_some_and(|next| next.is_handed_over);
            if is_joining && budget < self.rules.queries && self.running() > 0 {
                break;
            }
            if self.unfinished.is_none() && self.has_prompt() && encoded >= self.rules.step_encodings as f64 {
                break;
            }
            let Some(mut pending) = self.unfinished.take().or_else(|| self.admit(now, book)) else {
                break;
            };
            if pending.is_handed_over {
                self.joining.push(pending.id);
                self.start_decoding(pending, book);
                budget = budget.saturating_sub(self.rules.queries);
                continue;
            }
            let left = book.served[pending.id].request.prompt + pending.generated - pending.done;
            let chunk = left.min(budget);
            encoded += f64::from(std::mem::take(&mut pending.is_unencoded));
            if pending.done > 0 {
                &mut continuing
            } else {
                &mut starting
            }
            .add(chunk, pending.done);
            budget -= chunk;
            pending.done += chunk;
            if chunk == left {
                self.completing.push(pending)
            } else {
                self.unfinished = Some(pending)
            }
        }
        Batch {
            starting: starting.group(),
            continuing: continuing.group(),
            encoded,
            ..Batch::default()
        }
    }

    /// The first waiting request, if there is a place for it and cache for its whole prompt.
    fn admit(&mut self, now: f64, book: &mut Book) -> Option<Pending> {
        let (next, rules) = (*self.waiting.front()?, self.rules);
        if self.running() as u64 >= rules.places() {
            return None;
        }
        let served = &mut book.served[next.id];
        let request = served.request;
        let length = if rules.hands_over {
            request.prompt + 1
        } else {
            request.length()
        };
        let context = if rules.preempts {
            request.prompt + next.generated + 1
        } else {
            length
        };
        let path = self.path(&book.blocks, &request);
        let bytes = rules
            .cache
            .bytes(context - path.last().map_or(0, |block| block.end), length);
        self.evict();
        let hit = self.prefixes.look_up(&path);
        // A request from another pool decodes in this very step.
        let growth = self.growth() + if next.is_handed_over { rules.step_bytes() } else { 0 };
        if self.running() > 0 && self.used_bytes() + growth + bytes + hit.new_bytes > rules.room {
            return None;
        }
        self.prefixes.hold(&path);
        self.private_bytes += bytes;
        // The last token is always computed, for its logits.
        let done = hit.tokens.min(request.prompt - 1) / rules.page_tokens * rules.page_tokens;
        if !next.was_admitted {
            (served.admitted, served.cached) = (now, done);
        }
        self.waiting.pop_front();
        Some(Pending {
            done,
            bytes,
            was_admitted: true,
            is_unencoded: !next.is_handed_over && hit.tokens < request.prompt,
            ..next
        })
    }

    /// Takes the planned step `steps` times.
    pub fn advance(&mut self, steps: u64) {
        if self.decodes() {
            self.step += steps;
            self.contexts += steps as f64 * self.rules.accepted * self.decoding.len() as f64;
            self.private_bytes += steps * self.growth();
        }
        self.evict();
    }

    /// Gives out the tokens of the steps that ended `now`, and lists the requests that leave.
    pub fn settle(&mut self, now: f64, book: &mut Book, leaving: &mut Vec<usize>) {
        let before = leaving.len();
        self.joining.drain(..).for_each(|id| book.served[id].first_token = now);
        for index in 0..self.completing.len() {
            let pending = self.completing[index];
            // A prompt's last chunk gives a token.
            if pending.generated == 0 {
                book.served[pending.id].first_token = now;
            }
            if self.rules.hands_over {
                self.give_up(pending, book);
                leaving.push(pending.id);
            } else {
                self.start_decoding(
                    Pending {
                        generated: pending.generated + 1,
                        ..pending
                    },
                    book,
                );
            }
        }
        self.completing.clear();
        while let Some(ended) = self.decoding.pop_front_if(|next| next.last == self.step) {
            leaving.push(self.stop_decoding(ended, book).id);
        }
        self.load -= leaving.len() - before;
        debug_assert!(self.load > 0 || self.used_bytes() == 0, "cache is held by no request");
    }

    fn start_decoding(&mut self, start: Pending, book: &Book) {
        let request = &book.served[start.id].request;
        let further = (request.output - start.generated.max(1)) as f64 / self.rules.accepted;
        let last = self.step + further.ceil() as u64 + u64::from(start.generated == 0);
        self.tickets += 1;
        while self.by_age.pop_front_if(|(last, _)| *last < self.step).is_some() {}
        self.by_age.push_back((last, self.tickets));
        let decoding = Decoding {
            start,
            since: self.step,
            last,
            ticket: self.tickets,
        };
        if self.decoding.back().is_none_or(|other| other.last <= last) {
            self.decoding.push_back(decoding);
        } else {
            let place = self.decoding.partition_point(|other| other.last <= last);
            self.decoding.insert(place, decoding);
        }
        self.contexts += (request.prompt + start.generated) as f64;
    }

    fn stop_decoding(&mut self, Decoding { start, since, last, .. }: Decoding, book: &Book) -> Pending {
        let (request, steps) = (&book.served[start.id].request, self.step - since);
        let gained = steps as f64 * self.rules.accepted;
        self.contexts -= (request.prompt + start.generated) as f64 + gained;
        let generated = (start.generated + gained as u64).min(request.output - u64::from(last > self.step));
        let bytes = start.bytes + steps * self.rules.step_bytes();
        self.give_up(
            Pending {
                generated,
                bytes,
                done: request.prompt + generated,
                ..start
            },
            book,
        )
    }

    /// Frees a request's cache.
    fn give_up(&mut self, pending: Pending, book: &Book) -> Pending {
        self.private_bytes -= pending.bytes;
        self.release(&book.blocks, &book.served[pending.id].request, pending.done);
        Pending {
            done: 0,
            bytes: 0,
            is_handed_over: false,
            ..pending
        }
    }

    /// The youngest request gives up its cache, and will compute it again.
    fn preempt(&mut self, book: &mut Book) {
        let victim = if let Some(pending) = self.unfinished.take() {
            self.give_up(pending, book)
        } else {
            let place_of = |key| {
                self.decoding
                    .binary_search_by_key(&key, |own| (own.last, own.ticket))
                    .ok()
            };
            let youngest = std::iter::from_fn(|| self.by_age.pop_back()).find_map(place_of);
            let Some(decoding) = youngest.and_then(|place| self.decoding.remove(place)) else {
                return;
            };
            self.stop_decoding(decoding, book)
        };
        self.waiting.push_front(victim);
        book.preemptions += 1;
    }
}

/// Sums over some chunks of prompts.
#[derive(Default)]
struct Chunks {
    tokens: f64,
    squares: f64,
    /// Of each chunk's tokens times those before it.
    cached_scores: f64,
}

impl Chunks {
    fn add(&mut self, tokens: u64, past: u64) {
        self.tokens += tokens as f64;
        self.squares += (tokens as f64).powi(2);
        self.cached_scores += tokens as f64 * past as f64;
    }

    /// Equal chunks with as many tokens, and as many attention scores.
    fn group(&self) -> SequenceGroup {
        if self.tokens == 0.0 {
            return SequenceGroup::default();
        }
        SequenceGroup {
            count: self.tokens * self.tokens / self.squares,
            queries: self.squares / self.tokens,
            past: self.cached_scores / self.tokens,
        }
    }
}
