//! What a prediction rests on, and from that its 90% intervals.

use super::{Novelty, Quantity, Ratios, Record, Setup, Workload};
use crate::names::choice;

/// Of the standard normal distribution.
const QUANTILE_95: f64 = 1.644_853_626_951_472;
/// Assumed, for what is neither weights nor cache, since no readings of it are published.
const WORKING_MEMORY: Ratios = Ratios { low: 0.75, high: 1.4 };
/// How much less sure memory is under a stack that was never measured. Assumed.
const NEW_STACK_MEMORY: f64 = 1.25;

choice! {
    /// What stands behind a prediction.
    #[derive(Default)]
    pub enum Evidence as "kind of evidence" {
        /// Runs on this device, under this stack and with this kind of plan were among those scored.
        Measured = "measured",
        /// Something is new, and the guess about `evidence` says what.
        #[default]
        Extrapolated = "extrapolated",
    }
}

/// Of the logarithm of a figure, where nine in ten real ones lie within the share `spread` of it.
pub fn deviation(spread: f64) -> f64 {
    spread.ln_1p() / QUANTILE_95
}

/// The inverse of [`deviation`].
pub fn spread_of(deviation: f64) -> f64 {
    (deviation * QUANTILE_95).exp_m1()
}

impl Ratios {
    pub fn of_deviations(below: f64, above: f64) -> Self {
        Self {
            low: (-QUANTILE_95 * below).exp(),
            high: (QUANTILE_95 * above).exp(),
        }
    }

    /// The end that becomes `ratio` when it is widened `by` so much. It is 1 where that alone would reach further.
    pub fn end_before_widening(ratio: f64, by: f64) -> f64 {
        let rest = (ratio.ln().powi(2) - (QUANTILE_95 * by).powi(2)).max(0.0).sqrt();
        rest.copysign(ratio.ln()).exp()
    }

    /// Of a sum, of which the part with these ratios is `share`, and the rest has the `other`.
    pub fn blended(self, share: f64, other: Self) -> Self {
        Self {
            low: share * self.low + (1.0 - share) * other.low,
            high: share * self.high + (1.0 - share) * other.high,
        }
    }

    /// With a further, independent deviation.
    pub fn widened(self, by: f64) -> Self {
        let [below, above] = [self.low, self.high].map(|end| (end.ln() / QUANTILE_95).hypot(by));
        Self::of_deviations(below, above)
    }
}

/// The `spread` of a user's profile.
#[derive(Debug, Clone, PartialEq)]
pub struct OwnSpread {
    pub spread: f64,
    /// The runs that it was found on. With none, it holds for any run.
    pub setups: Vec<Setup>,
}

#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub enum MemoryDoubt {
    /// An arena that is planned as the real tool plans it.
    #[default]
    None,
    /// The driver and the libraries take so many bytes.
    Working {
        overhead: u64,
    },
    Training,
}

#[derive(Debug, Clone, Default, PartialEq)]
pub struct Basis {
    pub setup: Setup,
    /// From the errors of single kernels and collectives, for where no whole run is a guide.
    pub by_kernels: Option<Ratios>,
    /// The scored runs were priced by this run's estimator.
    pub is_calibrated: bool,
    /// Its device's kernels were timed alone.
    pub has_timed_kernels: bool,
    /// Those of some GPU of its vendor were.
    pub has_timed_vendor: bool,
    /// The deviation that comes of kernels which were not timed on its device.
    pub borrowed: f64,
    /// That which comes of guesses about links, the host and the router.
    pub guessed: f64,
    /// That which can only make it slower.
    pub slower: f64,
    pub own: Option<OwnSpread>,
    pub memory: MemoryDoubt,
}

impl Basis {
    /// The user's own spread, where it speaks for this run.
    fn own(&self) -> Option<&OwnSpread> {
        let covers = |own: &&OwnSpread| {
            own.setups.is_empty() || own.setups.iter().any(|other| other.shares_device_with(&self.setup))
        };
        self.own.as_ref().filter(covers)
    }

    pub fn novelty<'a>(&'a self, record: &Record) -> Novelty<'a> {
        match self.own().filter(|own| !own.setups.is_empty()) {
            Some(own) => Novelty::of(&self.setup, &own.setups),
            None => Novelty::of(&self.setup, &record.setups),
        }
    }

    /// What is new about the run, in words.
    pub fn news(&self, record: &Record) -> Option<String> {
        match self.is_calibrated {
            true => self
                .novelty(record)
                .describe(self.own().is_some_and(|own| !own.setups.is_empty())),
            false => Some("only the calibrated estimator was scored on measured runs".to_owned()),
        }
    }

    /// Whether whole runs set the interval, and not single kernels.
    pub fn follows_runs(&self, record: &Record) -> bool {
        let is_bare_graph = self.setup.workload == Workload::Forward && self.novelty(record).has_new_stack;
        self.is_calibrated && (self.own().is_some() || !is_bare_graph)
    }

    /// Of a time.
    pub fn ratios(&self, record: &Record, quantity: Quantity) -> Ratios {
        let by_kernels = self.by_kernels.unwrap_or(Ratios::EXACT);
        if !self.follows_runs(record) {
            return by_kernels;
        }
        if let Some(own) = self.own().filter(|_| quantity != Quantity::FirstToken) {
            let distance = if own.setups.is_empty() {
                self.borrowed
            } else {
                self.novelty(record).deviation()
            };
            return Ratios::EXACT.widened(deviation(own.spread).hypot(distance));
        }
        // The sources give a generated batch's time whole, and that of a served encoder not at all.
        let quantity = record
            .of_kind(&self.setup, quantity)
            .map_or(Quantity::Step, |_| quantity);
        let usual = record
            .of_kind(&self.setup, quantity)
            .map_or(by_kernels, |group| group.ratios());
        let ratios = usual.widened(self.doubt(record));
        let ratios = Ratios {
            high: ratios.widened(self.slower).high,
            ..ratios
        };
        match record.of_device(&self.setup, quantity) {
            Some(group) => ratios.or(group.ratios().widened(self.novelty(record).deviation())),
            None => ratios,
        }
    }

    /// The deviation, to either side, that this run has beyond what all runs of its kind have.
    pub fn doubt(&self, record: &Record) -> f64 {
        let novelty = self.novelty(record);
        let has_own_errors = self.has_timed_kernels || record.has_device(&self.setup);
        let borrowed = if has_own_errors && !novelty.has_new_device {
            0.0
        } else {
            self.borrowed
        };
        novelty.deviation().hypot(self.guessed).hypot(borrowed)
    }

    /// Training's errors grow with this: all that comes and goes, and half of the weights, gradients and optimizer.
    pub fn uncertain_training_bytes(required: u64, lasting: u64) -> u64 {
        required - lasting.min(required) / 2
    }

    /// Of those bytes.
    pub fn training_memory_ratios(&self, record: &Record) -> Ratios {
        let group = record.of_kind(&self.setup, Quantity::Memory);
        let Ratios { low, high } = group.map_or(WORKING_MEMORY, |group| group.ratios());
        let power = if self.novelty(record).has_new_stack {
            NEW_STACK_MEMORY
        } else {
            1.0
        };
        Ratios {
            low: low.powf(power),
            high: high.powf(power),
        }
    }

    /// Of a device that needs `required` bytes. Its allocator takes `reserved`, of which `lasting` are counted outright.
    pub fn memory_ends(&self, record: &Record, required: u64, reserved: u64, lasting: u64) -> (u64, u64) {
        let (uncertain, ratios) = match self.memory {
            MemoryDoubt::None => return (required, required),
            MemoryDoubt::Working { overhead } => {
                let working = reserved.saturating_sub(lasting).saturating_add(overhead);
                (working.min(required) as f64, WORKING_MEMORY)
            }
            MemoryDoubt::Training => (
                Self::uncertain_training_bytes(required, lasting) as f64,
                self.training_memory_ratios(record),
            ),
        };
        (
            required.saturating_sub((uncertain * (1.0 - ratios.low)) as u64),
            required.saturating_add((uncertain * (ratios.high - 1.0)) as u64),
        )
    }
}

#[cfg(test)]
mod tests {
    use statrs::distribution::{ContinuousCDF, Normal};

    use super::*;

    #[test]
    fn independent_spreads_add_as_squares_of_their_logarithms() {
        assert!((Normal::standard().inverse_cdf(0.95) - QUANTILE_95).abs() < 1e-9);
        let ratios = Ratios {
            low: (-0.3_f64).exp(),
            high: 1.0,
        };
        let widened = ratios.widened(deviation(0.4_f64.exp_m1()));
        assert!((widened.low.ln() + 0.5).abs() < 1e-12 && (widened.high.ln() - 0.4).abs() < 1e-12);
        assert!((Ratios::end_before_widening(widened.low, deviation(0.4_f64.exp_m1())) - ratios.low).abs() < 1e-12);
        assert!((spread_of(deviation(0.2)) - 0.2).abs() < 1e-12);
    }
}
