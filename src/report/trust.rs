//! How far a report can be relied on: the interval on its memory, whether its verdict is sure, and both in words.

use super::{DeviceReport, Evidence, Guess, Influence, Report};
use crate::evidence::{Basis, MemoryDoubt, Record, spread_of};
use crate::graph::Figure;
use crate::units::show;

impl DeviceReport {
    /// What is counted outright, and does not depend on how kernels come and go.
    pub(crate) fn lasting_bytes(&self) -> u64 {
        let memory = &self.memory;
        [memory.gradients_bytes, memory.optimizer_bytes, memory.kv_cache_bytes]
            .into_iter()
            .fold(memory.weights_bytes, u64::saturating_add)
    }

    fn is_close_call(&self) -> bool {
        let ends = self.required_low_bytes..self.required_high_bytes;
        self.overfull_area().is_none() && self.capacity_bytes.is_some_and(|capacity| ends.contains(&capacity))
    }
}

impl Report {
    /// Once every requirement is final.
    pub(crate) fn add_memory_intervals(&mut self, record: &Record) {
        let is_training = self.basis.memory == MemoryDoubt::Training;
        let devices = self.devices.iter_mut().map(|device| (device, true));
        for (device, is_doubted) in devices.chain(self.hosts.iter_mut().map(|host| (host, is_training))) {
            let required = device.required_bytes;
            (device.required_low_bytes, device.required_high_bytes) = match is_doubted {
                true => (self.basis).memory_ends(record, required, device.reserved_bytes, device.lasting_bytes()),
                false => (required, required),
            };
        }
        let all = || self.devices.iter().chain(&self.hosts);
        self.close_call =
            all().any(DeviceReport::is_close_call) && all().all(|device| device.fits || device.is_close_call());
    }

    /// What follows the verdict's sentence, if it could go either way.
    pub(crate) fn close_call_line(&self) -> Option<String> {
        let close = self
            .devices
            .iter()
            .chain(&self.hosts)
            .filter(|device| device.is_close_call());
        let device = close.max_by_key(|device| (!device.fits, device.required_bytes))?;
        let [low, high] = [device.required_low_bytes, device.required_high_bytes].map(show::bytes);
        self.close_call
            .then(|| format!("It is a close call: the memory needed is 90% within {low} to {high}"))
    }

    /// The slow end of the step's interval, over the step.
    pub(crate) fn step_high_ratio(&self) -> f64 {
        self.step_high_seconds / self.step_seconds
    }
}

/// How bad an extrapolated winner may really be. A measured plan that is no worse is named beside it.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Reach {
    pub most: f64,
}

impl Reach {
    /// Of a winner whose time or cost is `figure`. `None` if it is measured itself.
    pub fn of(evidence: Evidence, figure: f64, step_high_ratio: f64) -> Option<Self> {
        let most = figure * step_high_ratio;
        (evidence != Evidence::Measured).then_some(Self { most })
    }

    pub fn admits(self, evidence: Evidence, figure: f64) -> bool {
        evidence == Evidence::Measured && figure <= self.most
    }
}

/// People are told "validated" where JSON has `measured`, which they would take to be said of the figure.
impl Evidence {
    /// The title of a table's column of [`Self::cell`]s.
    pub(crate) const COLUMN: &str = "Validated";
    pub(crate) const LEGEND: &str =
        "Validated: whether dryfit was checked against real runs of this kind. All figures are predictions.";

    pub(crate) fn cell(self) -> &'static str {
        if self == Self::Measured { "yes" } else { "no" }
    }
}

impl Basis {
    pub(crate) fn evidence(&self) -> Evidence {
        match self.news(Record::built_in()) {
            Some(_) => Evidence::Extrapolated,
            None => Evidence::Measured,
        }
    }

    /// A word, and the reason for it.
    pub(crate) fn evidence_words(&self) -> (&'static str, String) {
        const CHECKED: &str = "predictions for this device, runtime and kind of plan were checked against real runs";
        match self.news(Record::built_in()) {
            Some(news) => ("extrapolated", news),
            None => ("validated", CHECKED.to_owned()),
        }
    }

    pub(crate) fn evidence_line(&self) -> String {
        let (word, reason) = self.evidence_words();
        format!("{word}: {reason}")
    }

    /// Says what is new, if anything is.
    pub(crate) fn guess(&self) -> Option<Guess> {
        let record = Record::built_in();
        let news = self.news(record)?;
        let deviation = self.novelty(record).deviation();
        Some(Guess {
            subject: Guess::ABOUT_EVIDENCE.to_owned(),
            message: format!("{news}; `dryfit calibrate` narrows the interval from a few runs of your own"),
            moves: (self.follows_runs(record) && deviation > 0.0)
                .then(|| Influence::on(Figure::Time, spread_of(deviation))),
        })
    }
}

/// Guesses that move an answer by less are folded.
const NOTABLE_PERCENT: u32 = 3;

/// Each line's subject and text: what matters most first, with the small guesses and the prices folded.
pub(crate) fn guess_lines<'a>(guesses: impl IntoIterator<Item = &'a Guess>) -> Vec<(String, String)> {
    let mut distinct: Vec<&Guess> = Vec::new();
    for guess in guesses {
        let is_same = |other: &&mut &Guess| other.subject == guess.subject && other.message == guess.message;
        match distinct.iter_mut().find(is_same) {
            Some(same) if guess.rank() < same.rank() => *same = guess,
            Some(_) => {}
            None => distinct.push(guess),
        }
    }
    distinct.sort_by_key(|guess| guess.rank());
    let is_price = |guess: &&Guess| guess.moves.is_some_and(|moves| moves.figure == Figure::Cost);
    let is_small = |guess: &&Guess| guess.moves.is_some_and(|moves| moves.percent < NOTABLE_PERCENT);
    let prices: Vec<&Guess> = distinct.iter().copied().filter(is_price).collect();
    let folds_prices = prices.len() > 1;
    let small = crate::names::distinct(distinct.iter().copied().filter(is_small).map(|guess| &*guess.subject));
    let told = distinct
        .iter()
        .filter(|guess| !(is_small(guess) || (folds_prices && is_price(guess))));
    let mut lines: Vec<_> = told.map(|guess| guess.line(&guess.subject, &guess.message)).collect();
    if folds_prices {
        lines.push(prices[0].line(
            "prices",
            "they are dated rates from the catalogue; set yours with --price",
        ));
    }
    if !small.is_empty() {
        let subjects = small.join(", ");
        lines.push((
            format!("also {subjects}"),
            format!("each moves the answer by under {NOTABLE_PERCENT}%; --json has them"),
        ));
    }
    lines
}

impl Guess {
    fn line(&self, subject: &str, message: &str) -> (String, String) {
        let subject = match self.moves {
            Some(Influence { figure, percent }) => format!("{subject} ({figure} ±{percent}%)"),
            None => subject.to_owned(),
        };
        (subject, message.to_owned())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::graph::Guesses;

    #[test]
    fn what_matters_comes_first_and_the_rest_is_folded() {
        let mut guesses = Guesses::default();
        for (subject, moves) in [
            ("link", Some((Figure::Time, 0.01))),
            ("a price", Some((Figure::Cost, 0.4))),
            ("network", Some((Figure::Time, 0.05))),
            ("batch", None),
            ("b price", Some((Figure::Cost, 0.4))),
            ("kernels", Some((Figure::Time, 0.3))),
        ] {
            guesses.add_moving(subject, "…", moves.map(|(figure, share)| Influence::on(figure, share)));
        }
        let lines = guess_lines(&guesses.into_vec());
        let starts: Vec<&str> = lines.iter().map(|(subject, _)| subject.as_str()).collect();
        assert_eq!(
            starts,
            [
                "kernels (time ±30%)",
                "network (time ±5%)",
                "batch",
                "prices (cost ±40%)",
                "also link"
            ]
        );
    }
}
