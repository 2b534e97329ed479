//! From the residuals of runs that were left out to the record that sets every interval.

use std::collections::{BTreeMap, BTreeSet};

use super::Known;
use crate::cluster::median;
use crate::evidence::{Basis, Feature, Quantity, Ratios, Record, Residuals, Setup};
use crate::planning::calibration::fit::rounded;

/// A source counts for no more than so many runs, since its runs err together.
const MOST_COUNTED: f64 = 20.0;
/// Fewer runs of a kind tell too little about its tails.
const LEAST_OF_KIND: usize = 20;
const LEAST_OF_DEVICE: usize = 5;
/// However well the runs agree, no interval is narrower to either side.
const LEAST_SPREAD: f64 = 0.05;

#[derive(Clone, Copy)]
pub(super) struct Residual<'a> {
    pub known: &'a Known,
    pub quantity: Quantity,
    pub measured: f64,
    pub predicted: f64,
    /// What errors are a share of: the prediction, or the uncertain part of memory.
    pub scale: f64,
    /// The deviation by which its interval is widened, which the record must not count again.
    pub doubt: f64,
}

impl<'a> Residual<'a> {
    /// `ratios` are those of its times. No fitted value moves memory much.
    pub fn all_of(known: &'a Known, ratios: Vec<f64>, doubt: f64) -> Vec<Self> {
        let of_time = |((quantity, measured), ratio): ((Quantity, f64), f64)| Self {
            known,
            quantity,
            measured,
            predicted: measured * ratio,
            scale: measured * ratio,
            doubt: if ratio < 1.0 {
                doubt.hypot(known.basis.slower)
            } else {
                doubt
            },
        };
        let memory = known
            .run
            .memory
            .zip(known.report.as_ref())
            .and_then(|(reading, report)| {
                let (device, predicted) = reading.in_report(report)?;
                Some(Self {
                    known,
                    quantity: Quantity::Memory,
                    measured: reading.bytes,
                    predicted: predicted as f64,
                    doubt: 0.0,
                    scale: Basis::uncertain_training_bytes(device.required_bytes, device.lasting_bytes()) as f64,
                })
            });
        known.times().zip(ratios).map(of_time).chain(memory).collect()
    }

    fn ratio(&self) -> f64 {
        1.0 + (self.measured - self.predicted) / self.scale
    }

    fn setup(&self) -> &'a Setup {
        &self.known.basis.setup
    }
}

/// The least of some weighted numbers at or below which lies `share` of the weight.
fn quantile(mut weighted: Vec<(f64, f64)>, share: f64) -> f64 {
    weighted.sort_by(|a, b| a.0.total_cmp(&b.0));
    let mut left = share * weighted.iter().map(|(_, weight)| weight).sum::<f64>();
    let found = weighted.iter().find(|(_, weight)| {
        left -= weight;
        left <= 0.0
    });
    found.or(weighted.last()).map_or(1.0, |&(number, _)| number)
}

fn summarize(group: &[&Residual<'_>], least: usize) -> Option<Residuals> {
    let first = group.first().filter(|_| group.len() >= least)?;
    let mut counts = BTreeMap::<&str, f64>::new();
    let mut series = BTreeMap::<_, Vec<f64>>::new();
    let series_of = |own: &Residual<'_>| {
        (
            own.known.run.source.clone(),
            own.setup().stack.clone(),
            own.setup().device.clone(),
        )
    };
    for residual in group {
        *counts.entry(&residual.known.run.source).or_default() += 1.0;
        series.entry(series_of(residual)).or_default().push(residual.ratio());
    }
    let weighted = |of: &dyn Fn(&Residual<'_>) -> f64| {
        let weight =
            |own: &Residual<'_>| own.known.run.weight * (MOST_COUNTED / counts[&*own.known.run.source]).min(1.0);
        group.iter().map(|residual| (of(residual), weight(residual))).collect()
    };
    let from_median = |residual: &Residual<'_>| {
        let middle = median(series[&series_of(residual)].iter().copied()).unwrap_or(1.0);
        (residual.ratio() / middle - 1.0).abs()
    };
    let ratio =
        |residual: &Residual<'_>| Ratios::end_before_widening(residual.ratio().max(f64::EPSILON), residual.doubt);
    Some(Residuals {
        workload: first.setup().workload,
        quantity: first.quantity,
        experts: None,
        device: None,
        runs: group.len(),
        low: rounded(quantile(weighted(&ratio), 0.05).clamp(0.01, 1.0 - LEAST_SPREAD)),
        high: rounded(quantile(weighted(&ratio), 0.95).max(1.0 + LEAST_SPREAD)),
        scatter: rounded(quantile(weighted(&from_median), 0.9)),
    })
}

/// The residuals of all runs, under three kinds of fit.
pub(super) struct Trials<'a> {
    pub runs: &'a [Known],
    pub by_source: Vec<Residual<'a>>,
    pub by_device: Vec<Residual<'a>>,
    /// With nothing left out.
    pub fitted: Vec<Residual<'a>>,
}

impl Trials<'_> {
    /// A left-out run is doubted more than a measured one will be, so its errors alone could leave too little.
    fn of_kind(&self, least: usize, is_wanted: impl Fn(&Residual<'_>) -> bool) -> Option<Residuals> {
        let [left_out, fitted] = [&self.by_source, &self.fitted].map(|all| {
            let wanted = all
                .iter()
                .filter(|own| own.known.basis.has_timed_vendor && is_wanted(own));
            summarize(&wanted.collect::<Vec<_>>(), least)
        });
        let (left_out, fitted) = left_out.zip(fitted)?;
        let Ratios { low, high } = left_out.ratios().or(fitted.ratios());
        Some(Residuals {
            low,
            high,
            scatter: fitted.scatter,
            ..left_out
        })
    }

    /// From the runs that `count`. Those on other vendors' devices speak only for their own device.
    pub fn record(&self, counts: impl Fn(&Known) -> bool) -> Record {
        let mut residuals = Vec::new();
        let kinds: BTreeSet<_> = self
            .by_source
            .iter()
            .map(|own| (own.setup().workload, own.quantity))
            .collect();
        for kind in kinds {
            let is_wanted = |own: &Residual<'_>| (own.setup().workload, own.quantity) == kind && counts(own.known);
            residuals.extend(self.of_kind(LEAST_OF_DEVICE, is_wanted));
            let apart = [true, false].map(|experts| {
                let is_alike = |own: &Residual<'_>| own.setup().features.contains(&Feature::Experts) == experts;
                let group = self.of_kind(LEAST_OF_KIND, |own| is_wanted(own) && is_alike(own))?;
                Some(Residuals {
                    experts: Some(experts),
                    ..group
                })
            });
            if let [Some(with), Some(without)] = apart {
                residuals.extend([with, without]);
            }
            let mut devices = BTreeMap::<&str, Vec<_>>::new();
            for residual in self.by_device.iter().filter(|own| is_wanted(own)) {
                if !residual.known.basis.has_timed_kernels && residual.quantity != Quantity::Memory {
                    devices.entry(residual.known.device()).or_default().push(residual);
                }
            }
            for (device, group) in devices {
                let device = Some(device.to_owned());
                residuals.extend(summarize(&group, LEAST_OF_DEVICE).map(|group| Residuals { device, ..group }));
            }
        }
        Record {
            residuals,
            ..setups_alone(self.runs, counts)
        }
    }
}

pub(super) fn setups_alone(runs: &[Known], counts: impl Fn(&Known) -> bool) -> Record {
    let timed = runs
        .iter()
        .filter(|known| counts(known) && !known.run.measured.is_empty());
    Record {
        residuals: Vec::new(),
        setups: Setup::merged(timed.map(|known| &known.basis.setup)),
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_quantile_follows_the_weights() {
        let weighted = vec![(3.0, 1.0), (1.0, 1.0), (2.0, 8.0)];
        let found = [0.05, 0.1, 0.5, 0.9, 0.95].map(|share| super::quantile(weighted.clone(), share));
        assert_eq!(found, [1.0, 1.0, 2.0, 2.0, 3.0]);
    }
}
