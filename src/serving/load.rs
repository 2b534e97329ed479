//! What is asked of a server: when requests come, and how long they are.

use statrs::distribution::{ContinuousCDF, Normal};

use super::Service;
use super::engine::Request;
use crate::error::{ErrorKind, Result, bail, ensure, error};

use crate::graph::Guesses;
use crate::scenario::Sources;
use crate::scenario::defaults::{DEFAULT_OUTPUT, DEFAULT_PROMPT};
use crate::units::show;

pub const MOST_REQUESTS: u64 = 1 << 20;
const MOST_CLIENTS: u64 = 1 << 30;
const MOST_TOKENS: u64 = 1 << 26;
const RATES: std::ops::RangeInclusive<f64> = 1e-6..=1e9;
/// The columns of a table of requests, each under the names that published traces use.
const PROMPT: &[&str] = &[
    "prompt",
    "prompt_tokens",
    "prompt_len",
    "input_tokens",
    "input_length",
    "contexttokens",
];
const OUTPUT: &[&str] = &[
    "output",
    "output_tokens",
    "output_len",
    "completion_tokens",
    "output_length",
    "generatedtokens",
];
const ARRIVAL: &[&str] = &["arrival_seconds", "arrival", "arrived_at"];

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Arrivals {
    Clients(u64),
    Rate(f64),
    /// At the times of the table.
    Replay,
}

#[derive(Debug, Clone)]
pub struct Load {
    pub arrivals: Arrivals,
    /// The rows of the table in the order of arrival, or the one request that all are like.
    pub rows: Vec<Request>,
    spread: f64,
    seed: u64,
    pub guesses: Guesses,
}

/// SplitMix64.
struct Random(u64);

impl Random {
    /// Between 0 and 1, and never either.
    fn uniform(&mut self) -> f64 {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mixed = (self.0 ^ (self.0 >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let mixed = (mixed ^ (mixed >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
        (((mixed ^ (mixed >> 31)) >> 12) as f64 + 0.5) / (1u64 << 52) as f64
    }
}

/// The gap between every `replicas`-th arrival of a Poisson process, at a quantile and with a mean of 1. Beyond one
/// replica this is Wilson and Hilferty's approximation of the gamma distribution.
fn gap(quantile: f64, replicas: u64) -> f64 {
    if replicas == 1 {
        return -(1.0 - quantile).ln();
    }
    let ninth = 1.0 / (9.0 * replicas as f64);
    (1.0 - ninth + Normal::standard().inverse_cdf(quantile) * ninth.sqrt())
        .max(0.0)
        .powi(3)
}

/// The requests of a table, and whether it has their times.
fn read_requests(sources: &Sources, name: &str) -> Result<(Vec<Request>, bool)> {
    let table = sources
        .table(name, &[PROMPT, OUTPUT, ARRIVAL].concat())
        .map_err(|error| match error.kind() {
            ErrorKind::NoHeader => {
                error.with_help("start the table with its column names: arrival_seconds,prompt,output")
            }
            _ => error,
        })?;
    let column = |names: &[&'static str]| names.iter().copied().find(|name| table.has(name)).unwrap_or(names[0]);
    let (prompt, output, arrival) = (column(PROMPT), column(OUTPUT), column(ARRIVAL));
    table.require(&[prompt, output])?;
    let mut requests = Vec::new();
    for row in table.rows() {
        let sent = if table.has(arrival) { row.number(arrival)? } else { 0.0 };
        let request = Request {
            sent,
            prompt: row.count(prompt)?,
            output: row.count(output)?,
        };
        check_lengths(&request).map_err(|error| row.blame(error))?;
        requests.push(request);
    }
    let refuse = |error: crate::Error| Err(error.at(name));
    if requests.is_empty() || requests.len() as u64 > MOST_REQUESTS {
        return refuse(error!(
            "the table has {} requests",
            show::grouped(requests.len() as u64),
            help("give from 1 to {}", show::grouped(MOST_REQUESTS))
        ));
    }
    requests.sort_by(|a, b| a.sent.total_cmp(&b.sent));
    let start = requests[0].sent;
    requests.iter_mut().for_each(|request| request.sent -= start);
    if requests[requests.len() - 1].sent > 1e9 {
        return refuse(error!(
            "the arrivals span more than 30 years",
            help("give `{arrival}` in seconds")
        ));
    }
    Ok((requests, table.has(arrival)))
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

impl Load {
    pub fn of(sources: &Sources, service: &Service) -> Result<Self> {
        let (options, settings, mut guesses) = (&service.options, &service.scenario.settings, Guesses::default());
        let spread = options.length_spread.map_or(0.0, |share| share.0);
        ensure!(spread < 1.0, "--length-spread must stay below 100%");
        let (rows, has_times) = match &options.requests {
            Some(path) => {
                ensure!(
                    settings.prompt.or(settings.output).is_none() && spread == 0.0,
                    "--requests already gives the lengths",
                    help("drop --prompt, --output and --length-spread")
                );
                read_requests(sources, path)?
            }
            None => {
                let mut length = |flag: &str, given: Option<u64>, usual: u64| {
                    given.unwrap_or_else(|| {
                        guesses.add(flag, format!("taken as {usual} tokens; set it with --{flag}"));
                        usual
                    })
                };
                let (prompt, output) = (
                    length("prompt", settings.prompt, DEFAULT_PROMPT),
                    length("output", settings.output, DEFAULT_OUTPUT),
                );
                if options.length_spread.is_none() {
                    guesses.add(
                        "lengths",
                        "all requests are equally long, and real tails are longer; vary them \
                        with --length-spread or --requests",
                    );
                }
                let request = Request {
                    sent: 0.0,
                    prompt,
                    output,
                };
                check_lengths(&request)?;
                (vec![request], false)
            }
        };
        let arrivals = match (options.concurrency, options.rate) {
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
                Arrivals::Clients(clients)
            }
            (None, Some(rate)) => {
                ensure!(
                    RATES.contains(&rate),
                    "--rate is {rate}",
                    help("give requests a second, from 1e-6 to 1e9")
                );
                Arrivals::Rate(rate)
            }
            (None, None) if has_times => Arrivals::Replay,
            (None, None) if options.requests.is_some() => {
                bail!(
                    "the table of requests has no times",
                    help("add a column `arrival_seconds`, with seconds and not dates; or give --rate or --concurrency")
                )
            }
            (None, None) => {
                bail!(
                    "there is no load",
                    help("give --rate PER_SECOND, --concurrency N or --requests CSV")
                )
            }
        };
        ensure!(
            options.count.is_none() || arrivals != Arrivals::Replay,
            "a replay simulates the whole table",
            help("drop --count")
        );
        ensure!(
            options.count.is_none_or(|count| (1..=MOST_REQUESTS).contains(&count)),
            "--count is out of range",
            help("give from 1 to {}", show::grouped(MOST_REQUESTS))
        );
        Ok(Self {
            arrivals,
            rows,
            spread,
            seed: options.seed.unwrap_or(0),
            guesses,
        })
    }

    fn stretched(&self, length: u64, draw: f64) -> u64 {
        ((length as f64 * (1.0 + self.spread * (2.0 * draw - 1.0))).round() as u64).max(1)
    }

    /// The request that needs the most cache.
    pub fn longest(&self) -> Request {
        let row = self.rows.iter().fold(
            self.rows[0],
            |most, row| if row.length() > most.length() { *row } else { most },
        );
        Request {
            prompt: self.stretched(row.prompt, 1.0),
            output: self.stretched(row.output, 1.0),
            ..row
        }
    }

    pub fn mean_request(&self) -> Request {
        let mean = |of: fn(&Request) -> u64| {
            (self.rows.iter().map(of).sum::<u64>() as f64 / self.rows.len() as f64).round() as u64
        };
        Request {
            sent: 0.0,
            prompt: mean(|row| row.prompt),
            output: mean(|row| row.output),
        }
    }

    /// The requests a second that come whether or not the server keeps up.
    pub fn offered_rate(&self) -> Option<f64> {
        match self.arrivals {
            Arrivals::Clients(_) => None,
            Arrivals::Rate(rate) => Some(rate),
            Arrivals::Replay => self
                .rows
                .last()
                .filter(|last| last.sent > 0.0)
                .map(|last| (self.rows.len() - 1) as f64 / last.sent),
        }
    }

    /// Requests that are all sent at time 0. Every row of a table is drawn once before any is drawn again.
    pub fn draw(&self, count: usize) -> Vec<Request> {
        let (mut random, mut rows) = (Random(self.seed), self.rows.clone());
        let next = |index: usize| {
            let (at, size) = (index % rows.len(), rows.len());
            rows.swap(at, at + (random.uniform() * (size - at) as f64) as usize);
            let [prompt, output] =
                [rows[at].prompt, rows[at].output].map(|length| self.stretched(length, random.uniform()));
            Request {
                sent: 0.0,
                prompt,
                output,
            }
        };
        (0..count).map(next).collect()
    }

    /// What one of `replicas` gets of a Poisson stream that is dealt to them in turn. The mean rate is exact.
    pub fn poisson(&self, count: usize, rate: f64, replicas: u64) -> Vec<Request> {
        let (mut random, mut requests, mut time) = (Random(!self.seed), self.draw(count), 0.0);
        for request in &mut requests {
            request.sent = time;
            time += gap(random.uniform(), replicas);
        }
        let scale = count as f64 * replicas as f64 / rate / time.max(f64::MIN_POSITIVE);
        requests
            .iter_mut()
            .for_each(|request| request.sent *= scale.min(f64::MAX));
        requests
    }

    pub fn describe(&self) -> String {
        let (mean, plural) = (self.mean_request(), |count: u64| if count == 1 { "" } else { "s" });
        let arrivals = match self.arrivals {
            Arrivals::Clients(clients) => {
                format!("{} client{} in a closed loop", show::grouped(clients), plural(clients))
            }
            Arrivals::Rate(rate) => format!(
                "{rate} request{} a second, at random",
                if rate == 1.0 { "" } else { "s" }
            ),
            Arrivals::Replay => {
                let (count, span) = (self.rows.len() as u64, self.rows.last().map_or(0.0, |last| last.sent));
                let when = if span > 0.0 {
                    format!("replayed over {}", show::seconds(span))
                } else {
                    "at once".to_owned()
                };
                format!("{} request{} {when}", show::grouped(count), plural(count))
            }
        };
        let varying = match self.spread {
            _ if self.rows.len() > 1 => " on average".to_owned(),
            0.0 => String::new(),
            spread => format!(", give or take {}", show::percent(spread)),
        };
        format!(
            "{arrivals}; {} prompt and {} output tokens{varying}",
            show::grouped(mean.prompt),
            show::grouped(mean.output)
        )
    }
}
