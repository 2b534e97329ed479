//! What is asked of a server: when requests come, how long they are, and what text they share.

mod draw;
mod traces;

use self::traces::Trace;
use super::options::{Options, Pattern, Rate};
use super::request::{Blocks, Request};
use crate::error::{Result, bail, ensure};
use crate::graph::Guesses;
use crate::scenario::defaults::{DEFAULT_OUTPUT, DEFAULT_PROMPT};
use crate::scenario::{Scenario, Settings, Sources};
use crate::units::show;

pub const MOST_REQUESTS: u64 = 1 << 20;
const MOST_CLIENTS: u64 = 1 << 30;
const MOST_TOKENS: u64 = 1 << 26;
const RATES: std::ops::RangeInclusive<f64> = 1e-6..=1e9;

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Arrivals {
    Clients(u64),
    Rate(f64, Pattern),
    /// At the highest rate that meets the limits, which is still to be found.
    Highest(Pattern),
    /// This many for each replica, all at once.
    Burst(u64),
    /// At the times of the trace.
    Replay,
}

impl Arrivals {
    /// The load stands for one that never ends, so the start and the end of its simulation do not count.
    pub fn is_steady(self) -> bool {
        matches!(self, Self::Rate(..))
    }
}

/// The text that drawn requests share.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Reuse {
    /// In tokens.
    pub prefix: u64,
    pub groups: u64,
    pub distinct: Option<u64>,
    pub turns: u64,
}

#[derive(Debug, Clone)]
pub struct Load {
    pub arrivals: Arrivals,
    /// The rows of the trace in the order of arrival, or the one request that all are like.
    pub rows: Vec<Request>,
    /// Those of the trace.
    pub blocks: Blocks,
    pub reuse: Reuse,
    /// If not, a request is one sample of one pass, and its lengths mean nothing.
    pub generates: bool,
    /// The part of each row's prompt that is images and audio. It follows the shared text.
    pub media_tokens: u64,
    spread: f64,
    pub seed: u64,
    pub guesses: Guesses,
}

fn check_lengths(request: &Request) -> Result<()> {
    for (name, length) in [("prompt", request.prompt), ("output", request.output)] {
        ensure!(
            (1..=MOST_TOKENS).contains(&length),
            "the {name} has {} tokens",
            show::grouped(length),
            help("give from 1 to {}", show::grouped(MOST_TOKENS))
        );
    }
    Ok(())
}

/// The one request that the flags describe.
fn described(options: &Options, settings: &Settings) -> Result<Trace> {
    let mut guesses = Guesses::default();
    let mut length = |flag: &str, given: Option<u64>, usual: u64| {
        given.unwrap_or_else(|| {
            guesses.add(flag, format!("taken as {usual} tokens; set it with --{flag}"));
            usual
        })
    };
    let prompt = length("prompt", settings.prompt, DEFAULT_PROMPT);
    let request = Request::new(0.0, prompt, length("output", settings.output, DEFAULT_OUTPUT));
    check_lengths(&request)?;
    if options.length_spread.is_none() {
        let advice = "vary them with --length-spread or --requests";
        guesses.add(
            "lengths",
            format!("all requests are equally long, and real tails are longer; {advice}"),
        );
    }
    Ok(Trace {
        requests: vec![request],
        guesses,
        ..Trace::default()
    })
}

fn arrivals(options: &Options, has_times: bool) -> Result<Arrivals> {
    let pattern = options.arrivals.unwrap_or(Pattern::Poisson);
    Ok(match (options.concurrency, options.rate) {
        (Some(_), Some(_)) => bail!(
            "--concurrency and --rate are two different loads",
            help("drop one of them")
        ),
        (Some(clients), None) => {
            ensure!(
                (1..=MOST_CLIENTS).contains(&clients),
                "--concurrency is {clients}",
                help("give from 1 to {}", show::grouped(MOST_CLIENTS))
            );
            ensure!(
                options.arrivals.is_none(),
                "clients send when their last request ends",
                help("drop --arrivals")
            );
            Arrivals::Clients(clients)
        }
        _ if pattern == Pattern::Burst => match options.count {
            Some(count) => Arrivals::Burst(count),
            None => bail!(
                "a burst needs its size",
                help("add --count N, the requests for each replica")
            ),
        },
        (None, Some(Rate::Highest)) => Arrivals::Highest(pattern),
        (None, Some(Rate::PerSecond(rate))) => {
            ensure!(
                RATES.contains(&rate),
                "--rate is {rate}",
                help("give requests a second, from 1e-6 to 1e9, or max")
            );
            Arrivals::Rate(rate, pattern)
        }
        (None, None) if options.arrivals.is_some() => bail!("--arrivals {pattern} needs a rate", help("add --rate")),
        (None, None) if has_times => {
            ensure!(
                options.count.is_none(),
                "a replay simulates the whole table",
                help("drop --count")
            );
            Arrivals::Replay
        }
        (None, None) if options.requests.is_some() => {
            bail!(
                "the table of requests has no times",
                help("add a column `arrival_seconds`, or give --rate or --concurrency")
            )
        }
        (None, None) => bail!(
            "there is no load",
            help("give --rate PER_SECOND, --concurrency N or --requests FILE")
        ),
    })
}

impl Load {
    pub fn of(sources: &Sources, options: &Options, settings: &Settings, generates: bool) -> Result<Self> {
        let spread = options.length_spread.map_or(0.0, |share| share.0);
        ensure!(spread < 1.0, "--length-spread must stay below 100%");
        let mut trace = match &options.requests {
            Some(name) => {
                ensure!(
                    settings.prompt.or(settings.output).is_none() && spread == 0.0,
                    "--requests already gives the lengths",
                    help("drop --prompt, --output and --length-spread")
                );
                Trace::parse(&sources.text(name.as_ref())?, name)?
            }
            None if generates => described(options, settings)?,
            None => Trace {
                requests: vec![Request::new(0.0, 1, 1)],
                ..Trace::default()
            },
        };
        if !generates {
            trace
                .requests
                .iter_mut()
                .for_each(|request| *request = Request::new(request.sent, 1, 1));
        }
        let load = Self {
            arrivals: arrivals(options, trace.has_times)?,
            rows: trace.requests,
            blocks: trace.blocks,
            reuse: Reuse {
                prefix: options.shared_prefix.unwrap_or(0),
                groups: options.prefix_groups.unwrap_or(1),
                distinct: options.distinct_prompts,
                turns: options.turns.unwrap_or(1),
            },
            generates,
            media_tokens: 0,
            spread,
            seed: options.seed.unwrap_or(0),
            guesses: trace.guesses,
        };
        load.check_reuse()?;
        check_lengths(&load.longest())?;
        Ok(load)
    }

    /// Adds the tokens of images and audio to every prompt.
    pub fn with_media(mut self, media_tokens: u64) -> Result<Self> {
        self.media_tokens = media_tokens;
        for row in &mut self.rows {
            row.prompt += media_tokens.min(MOST_TOKENS);
        }
        check_lengths(&self.longest())?;
        Ok(self)
    }

    /// The scenario of one such request, whose `--prompt` counts only text.
    pub fn scenario_of(&self, scenario: &Scenario, request: Request) -> Scenario {
        let mut scenario = scenario.clone();
        scenario.settings.prompt = Some(request.prompt - self.media_tokens);
        scenario.settings.output = Some(request.output);
        scenario
    }

    fn check_reuse(&self) -> Result<()> {
        ensure!(
            !self.draws_reuse() || (self.arrivals != Arrivals::Replay && self.blocks.is_empty()),
            "a trace says by itself which text its requests share",
            help("drop --shared-prefix, --distinct-prompts and --turns, or give lengths alone with --rate")
        );
        let shortest = self.rows.iter().map(|row| row.prompt).min().unwrap_or(0);
        ensure!(
            self.reuse.prefix <= shortest,
            "a prefix of {} tokens is longer than a prompt of {}",
            show::grouped(self.reuse.prefix),
            show::grouped(shortest),
            help("--prompt counts the whole prompt, with its prefix")
        );
        Ok(())
    }

    fn draws_reuse(&self) -> bool {
        self.reuse.prefix > 0 || self.reuse.distinct.is_some() || self.reuse.turns > 1
    }

    pub fn shares_text(&self) -> bool {
        self.draws_reuse() || !self.blocks.is_empty()
    }

    /// How many texts are sent again and again.
    pub fn recurring_texts(&self) -> u64 {
        self.reuse
            .distinct
            .unwrap_or(if self.reuse.prefix > 0 { self.reuse.groups } else { 0 })
    }

    /// A row with its lengths at these quantiles of the spread.
    fn stretched(&self, row: Request, prompt: f64, output: f64) -> Request {
        let stretch =
            |length: u64, draw: f64| (length as f64 * (1.0 + self.spread * (2.0 * draw - 1.0))).round() as u64;
        let text = stretch(row.prompt - self.media_tokens, prompt);
        Request {
            prompt: text.max(self.reuse.prefix).max(1) + self.media_tokens,
            output: stretch(row.output, output).max(1),
            ..row
        }
    }

    /// A request like `row` after so many `turns` like it.
    fn after(&self, turns: f64, row: Request) -> Request {
        Request::new(
            0.0,
            row.prompt + (turns * (row.length() - self.reuse.prefix) as f64) as u64,
            row.output,
        )
    }

    /// A request with the longest prompt and the greatest length, which may be those of two different ones.
    pub fn longest(&self) -> Request {
        let most = |of: fn(&Request) -> u64| self.rows.iter().map(of).max().unwrap_or(1);
        let prompt = most(|row| row.prompt);
        let row = Request::new(0.0, prompt, most(Request::length) - prompt);
        self.after((self.reuse.turns - 1) as f64, self.stretched(row, 1.0, 1.0))
    }

    /// Some request has a second token.
    pub fn decodes(&self) -> bool {
        self.rows.iter().any(|&row| self.stretched(row, 1.0, 1.0).output > 1)
    }

    /// No prompt is shorter.
    pub fn least_prompt(&self) -> u64 {
        let prompts = self.rows.iter().map(|&row| self.stretched(row, 0.0, 0.0).prompt);
        prompts.min().unwrap_or(1)
    }

    /// What a mean prompt has to compute when all its shared text is cached.
    pub fn least_new_tokens(&self) -> u64 {
        match self.reuse.distinct.is_some() || !self.blocks.is_empty() {
            true => 1,
            false => (self.mean_row().prompt - self.reuse.prefix).max(1),
        }
    }

    /// The mean prompt and output of a first turn.
    fn mean_opener(&self) -> [f64; 2] {
        let mean = |of: fn(&Request) -> u64| self.rows.iter().map(of).sum::<u64>() as f64 / self.rows.len() as f64;
        [mean(|row| row.prompt), mean(|row| row.output)]
    }

    /// The mean prompt and output, over all turns.
    pub fn mean_lengths(&self) -> [f64; 2] {
        let [prompt, output] = self.mean_opener();
        let history = (self.reuse.turns - 1) as f64 / 2.0 * (prompt + output - self.reuse.prefix as f64);
        [prompt + history, output]
    }

    fn mean_row(&self) -> Request {
        let [prompt, output] = self.mean_opener().map(|mean| mean.round() as u64);
        Request::new(0.0, prompt, output)
    }

    /// In whole tokens, to size a step or a cache. Rates and prices take [`Self::mean_lengths`].
    pub fn mean_request(&self) -> Request {
        self.after((self.reuse.turns - 1) as f64 / 2.0, self.mean_row())
    }

    /// The mean rate of a trace, unless all of it comes at once.
    pub fn replayed_rate(&self) -> Option<f64> {
        let last = self.rows.last().filter(|last| last.sent > 0.0)?;
        Some((self.rows.len() - 1) as f64 / last.sent)
    }

    pub fn describe(&self, arrivals: Arrivals) -> String {
        let counted =
            |count: u64, noun: &str| format!("{} {noun}{}", show::grouped(count), if count == 1 { "" } else { "s" });
        let manner = |pattern| {
            if pattern == Pattern::Even {
                "evenly"
            } else {
                "at random"
            }
        };
        let mut parts = vec![match arrivals {
            Arrivals::Clients(clients) => format!("{} in a closed loop", counted(clients, "client")),
            Arrivals::Rate(rate, pattern) => {
                format!(
                    "{rate} request{} a second, {}",
                    if rate == 1.0 { "" } else { "s" },
                    manner(pattern)
                )
            }
            Arrivals::Highest(pattern) => format!("as many requests as the limits allow, {}", manner(pattern)),
            Arrivals::Burst(count) => format!("{} at once on each replica", counted(count, "request")),
            Arrivals::Replay => {
                let span = self.rows.last().map(|last| last.sent).filter(|&span| span > 0.0);
                let when = span.map_or("at once".to_owned(), |span| {
                    format!("replayed over {}", show::seconds(span))
                });
                format!("{} {when}", counted(self.rows.len() as u64, "request"))
            }
        }];
        if self.generates {
            let varying = match self.spread {
                _ if self.rows.len() > 1 => " on average".to_owned(),
                0.0 => String::new(),
                spread => format!(", give or take {}", show::percent(spread)),
            };
            let [prompt, output] = self.mean_opener().map(|mean| match mean < 10.0 && mean.fract() > 0.0 {
                true => format!("{mean:.1}"),
                false => show::grouped(mean.round() as u64),
            });
            parts.push(format!("{prompt} prompt and {output} output tokens{varying}"));
            let media = show::grouped(self.media_tokens);
            parts.extend((self.media_tokens > 0).then(|| format!("images and audio are {media} of a prompt's tokens")));
        }
        let Reuse {
            prefix,
            groups,
            distinct,
            turns,
        } = self.reuse;
        let among = if groups > 1 {
            format!(", one of {}", show::grouped(groups))
        } else {
            String::new()
        };
        parts.extend((prefix > 0).then(|| format!("a shared prefix of {}{among}", counted(prefix, "token"))));
        parts.extend(distinct.map(|count| counted(count, "distinct prompt")));
        let longest = show::grouped(self.longest().length());
        parts.extend((turns > 1).then(|| format!("conversations of {turns} turns, which reach {longest} tokens")));
        parts.join("; ")
    }
}
