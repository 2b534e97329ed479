//! What a sweep reads of a report, be it of a run or of a server.

use super::{Evidence, Guess, Report, ServingReport};

/// The verdict on one row.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Outcome {
    Works,
    /// It works, and a close call on memory says that it might not.
    Barely,
    /// It does not fit, and a close call says that it might.
    Nearly,
    NoRoom,
    /// Its stack refuses it.
    WontStart,
    /// By `--fail-at`.
    Fails,
    Overloaded,
    TooSlow,
}

impl Outcome {
    pub fn works(self) -> bool {
        matches!(self, Self::Works | Self::Barely)
    }

    /// For a terminal, where capitals make a verdict against the plan stand out.
    pub fn word(self) -> &'static str {
        match self {
            Self::Works => "yes",
            Self::Barely => "close",
            Self::Nearly => "NO, close",
            Self::NoRoom => "NO",
            Self::WontStart => "WON'T START",
            Self::Fails => "FAILS",
            Self::Overloaded => "OVERLOADED",
            Self::TooSlow => "TOO SLOW",
        }
    }
}

/// Where a result lies in time and cost. The costs are for equal work.
#[derive(Debug, Clone, Copy)]
pub struct Point {
    pub seconds: f64,
    pub dollars: Option<f64>,
    pub device_seconds: f64,
}

pub trait Swept {
    /// The command that takes a result's arguments.
    const COMMAND: &str;

    fn outcome(&self) -> Outcome;
    fn point(&self) -> Option<Point>;
    fn is_launchable(&self) -> bool;
    fn evidence(&self) -> Evidence;
    fn guesses(&self) -> &[Guess];
    fn warnings(&self) -> &[String];
}

impl Swept for Report {
    const COMMAND: &str = "run";

    fn outcome(&self) -> Outcome {
        match (self.fits, self.close_call) {
            (false, true) => Outcome::Nearly,
            (false, false) => Outcome::NoRoom,
            (_, true) if self.works() => Outcome::Barely,
            _ if self.works() => Outcome::Works,
            _ if self.launchable => Outcome::Fails,
            _ => Outcome::WontStart,
        }
    }

    fn point(&self) -> Option<Point> {
        let devices: u64 = self.devices.iter().map(|device| device.count).sum();
        Some(Point {
            seconds: self.waiting_seconds(),
            dollars: self.dollars_per_million(),
            device_seconds: devices as f64 / self.rate().0,
        })
    }

    fn is_launchable(&self) -> bool {
        self.launchable
    }

    fn evidence(&self) -> Evidence {
        self.evidence
    }

    fn guesses(&self) -> &[Guess] {
        &self.guesses
    }

    fn warnings(&self) -> &[String] {
        &self.warnings
    }
}

impl Swept for ServingReport {
    const COMMAND: &str = "serving";

    fn outcome(&self) -> Outcome {
        match () {
            () if !self.fits => Outcome::NoRoom,
            () if self.overloaded => Outcome::Overloaded,
            () if !self.meets_limits => Outcome::TooSlow,
            () if !self.launchable => Outcome::WontStart,
            () => Outcome::Works,
        }
    }

    fn point(&self) -> Option<Point> {
        let [first_token, per_token] = self.limited_latencies();
        Some(Point {
            seconds: per_token.or(first_token)?,
            dollars: self.dollars_per_million_requests,
            device_seconds: self.devices as f64 / self.requests_per_second,
        })
    }

    fn is_launchable(&self) -> bool {
        self.launchable
    }

    fn evidence(&self) -> Evidence {
        self.evidence
    }

    fn guesses(&self) -> &[Guess] {
        &self.guesses
    }

    fn warnings(&self) -> &[String] {
        &self.warnings
    }
}

impl Report {
    /// Itself, unless it surely does not fit, so that its speed and cost are of no use in a comparison.
    pub(crate) fn if_it_may_run(&self) -> Option<&Self> {
        (self.outcome() != Outcome::NoRoom).then_some(self)
    }

    /// Likewise, unless its step takes no time, and so has no rate.
    pub(crate) fn if_it_takes_time(&self) -> Option<&Self> {
        self.if_it_may_run().filter(|report| report.step_seconds > 0.0)
    }
}

impl ServingReport {
    /// Itself, unless nothing is served.
    pub(crate) fn if_it_fits(&self) -> Option<&Self> {
        self.fits.then_some(self)
    }

    /// Itself, unless its waiting times only tell how long the simulation ran.
    pub(crate) fn if_it_keeps_up(&self) -> Option<&Self> {
        self.if_it_fits().filter(|report| !report.overloaded)
    }
}
