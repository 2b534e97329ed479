//! One engine: a scheduler for each attention replica, all of which step together.
//!
//! Steps that only decode are taken many at a time, so the work grows with the requests and not with their tokens.

use super::log::LogEntry;
use super::request::Block;
use super::scheduler::{Book, Rules, Scheduler};
use super::steps::Batch;
use crate::error::Result;

pub type StepSeconds<'a> = &'a dyn Fn(&Batch) -> Result<f64>;

/// The engines of one pool, which are all alike.
#[derive(Clone, Copy)]
pub struct Engines<'a> {
    pub count: usize,
    /// Of each engine.
    pub schedulers: usize,
    pub rules: Rules,
    pub step_seconds: StepSeconds<'a>,
}

/// What engines did with their time and memory.
#[derive(Debug, Clone, Default)]
pub struct Usage {
    /// On one scheduler.
    pub most_running: usize,
    pub most_bytes: u64,
    pub busy_seconds: f64,
    /// The running sequences, summed over time.
    pub sequence_seconds: f64,
    /// Every step of the first engine, if they were asked for.
    pub log: Option<Vec<LogEntry>>,
}

impl Usage {
    pub fn add(&mut self, other: Self) {
        self.most_running = self.most_running.max(other.most_running);
        self.most_bytes = self.most_bytes.max(other.most_bytes);
        self.busy_seconds += other.busy_seconds;
        self.sequence_seconds += other.sequence_seconds;
        self.log = self.log.take().or(other.log);
    }
}

/// Equal steps that are under way.
#[derive(Debug, Clone, Copy)]
struct EqualSteps {
    start: f64,
    steps: u64,
    each: f64,
    batch: Batch,
}

impl EqualSteps {
    fn end(&self) -> f64 {
        self.start + self.each * self.steps as f64
    }
}

pub struct Engine<'a> {
    pool: Engines<'a>,
    pub schedulers: Vec<Scheduler>,
    run: Option<EqualSteps>,
    /// When the last step began, unless the engine has been idle since.
    last_start: Option<f64>,
    /// The steps for which prompts have been held, if they are being held.
    held_steps: Option<u64>,
    pub usage: Usage,
}

impl<'a> Engine<'a> {
    pub fn new(pool: Engines<'a>) -> Self {
        let schedulers = vec![Scheduler::new(pool.rules); pool.schedulers];
        Self {
            pool,
            schedulers,
            run: None,
            last_start: None,
            held_steps: None,
            usage: Usage::default(),
        }
    }

    pub fn load(&self) -> usize {
        self.schedulers.iter().map(|scheduler| scheduler.load).sum()
    }

    pub fn cached_tokens(&self, path: &[Block]) -> u64 {
        self.schedulers
            .iter()
            .map(|scheduler| scheduler.cached_tokens(path))
            .max()
            .unwrap_or(0)
    }

    fn next_arrival(&self) -> Option<f64> {
        self.schedulers
            .iter()
            .filter_map(Scheduler::next_arrival)
            .reduce(f64::min)
    }

    /// When it has to act next. Steps that are under way stop after the one in which a request is seen.
    pub fn wake_time(&mut self) -> Result<Option<f64>> {
        let Some(run) = self.run else {
            return Ok(self.next_arrival());
        };
        if let Some(seen) = self.next_arrival().filter(|_| run.steps > 1) {
            let steps = (((seen - run.start) / run.each).ceil() as u64).max(1);
            if steps < run.steps {
                self.run = Some(self.priced(run.start, steps)?);
            }
        }
        Ok(self.run.map(|run| run.end()))
    }

    /// Every layer waits for the scheduler with the most work, and the tokens of all meet at the experts.
    fn priced(&self, start: f64, steps: u64) -> Result<EqualSteps> {
        let (mut batch, mut tokens) = (Batch::default(), 0.0);
        let work = |batch: &Batch| (batch.tokens(), batch.decoding.past);
        for own in self.schedulers.iter().map(|scheduler| scheduler.batch(steps)) {
            tokens += own.tokens();
            if work(&own) > work(&batch) {
                batch = own;
            }
        }
        batch.mean_tokens = (self.schedulers.len() > 1).then(|| tokens / self.schedulers.len() as f64);
        Ok(EqualSteps {
            start,
            steps,
            each: (self.pool.step_seconds)(&batch)?,
            batch,
        })
    }

    /// All schedulers decode, and would have to wait for the prompts of only some.
    fn is_unbalanced(&self) -> bool {
        let with_prompts = self
            .schedulers
            .iter()
            .filter(|scheduler| scheduler.has_prompt())
            .count();
        (1..self.schedulers.len()).contains(&with_prompts) && self.schedulers.iter().all(Scheduler::can_hold_prompts)
    }

    /// Plans the next steps, if there is anything to do.
    pub fn start(&mut self, now: f64, book: &mut Book) -> Result<()> {
        let planned_at = self
            .last_start
            .take()
            .filter(|_| self.pool.rules.overlaps_scheduling)
            .unwrap_or(now);
        self.schedulers
            .iter_mut()
            .for_each(|scheduler| scheduler.see(planned_at));
        let patience = self
            .pool
            .rules
            .balancing_steps
            .saturating_sub(self.held_steps.unwrap_or(0));
        let holds = patience > 0 && self.is_unbalanced();
        self.held_steps = holds.then(|| self.held_steps.unwrap_or(0));
        for scheduler in &mut self.schedulers {
            scheduler.plan(now, holds, book);
        }
        if self.schedulers.iter().any(|scheduler| scheduler.running() > 0) {
            let repeats = self.schedulers.iter().map(Scheduler::repeats);
            self.run = Some(self.priced(now, repeats.chain(holds.then_some(patience)).min().unwrap_or(1))?);
        }
        Ok(())
    }

    /// Ends the steps that are under way, and lists the requests that leave.
    pub fn finish(&mut self, now: f64, book: &mut Book, leaving: &mut Vec<usize>) {
        let Some(EqualSteps {
            start,
            steps,
            each,
            batch,
        }) = self.run.take()
        else {
            return;
        };
        let (usage, mut cache_bytes) = (&mut self.usage, 0);
        self.last_start = Some(now - each);
        self.held_steps = self.held_steps.map(|held| held + steps);
        usage.busy_seconds += now - start;
        for scheduler in &mut self.schedulers {
            scheduler.advance(steps);
            usage.sequence_seconds += (now - start) * scheduler.running() as f64;
            usage.most_running = usage.most_running.max(scheduler.running());
            cache_bytes = cache_bytes.max(scheduler.used_bytes());
            scheduler.settle(now, book, leaving);
        }
        usage.most_bytes = usage.most_bytes.max(cache_bytes);
        if let Some(log) = &mut usage.log {
            log.push(LogEntry {
                start,
                end: now,
                steps,
                batch,
                cache_bytes,
            });
        }
    }
}
