//! How each measured time depends on the values, near given ones. It stands in for the simulator, so that the many
//! fits that leave something out cost nothing.

use std::collections::{BTreeMap, BTreeSet};

use rayon::prelude::*;

use super::Known;
use crate::error::{Located, Result};
use crate::evidence::{FittedValues, Quantity};
use crate::planning::calibration::fit::{Parameter, fit_all, rounded};
use crate::simulator::Simulator;

/// A wide step sees over the point at which the host begins to hold the device up.
const PROBE: f64 = 1.2;
/// The times of one source, stack and quantity count as so many together, since they err together.
const COUNTED: f64 = 25.0;
/// But none counts more often than this.
const MOST_WEIGHT: f64 = 3.0;
/// A value moves a source's runs if it decides this share of one of them.
const NOTABLE_SHARE: f64 = 0.02;

struct Term<'a> {
    known: &'a Known,
    /// Predicted over measured.
    ratio: f64,
    weight: f64,
    /// By value: the share of the time that grows in proportion to it, or if negative, to its inverse.
    shares: Vec<(usize, f64)>,
}

impl Term<'_> {
    /// Each factor is a value over that at which the shares were found.
    fn ratio_at(&self, factors: &[f64]) -> f64 {
        let change = |&(index, share): &(usize, f64)| match share > 0.0 {
            true => share * (factors[index] - 1.0),
            false => -share * (factors[index].recip() - 1.0),
        };
        self.ratio * (1.0 + self.shares.iter().map(change).sum::<f64>()).max(0.1)
    }
}

pub(super) struct Surrogate<'a> {
    values: FittedValues,
    terms: Vec<Term<'a>>,
}

/// Of each run. One that is not `wanted` has none.
fn ratios(runs: &[Known], simulator: &Simulator, wanted: impl Fn(usize) -> bool + Sync) -> Result<Vec<Vec<f64>>> {
    let of_run = |(index, Known { run, .. }): (usize, &Known)| match wanted(index) {
        true => run.ratios(simulator).at(|| &run.place),
        false => Ok(Vec::new()),
    };
    runs.par_iter()
        .enumerate()
        .map(of_run)
        .collect::<Vec<_>>()
        .into_iter()
        .collect()
}

fn unshared_terms(runs: &[Known], ratios: Vec<Vec<f64>>) -> Vec<Vec<Term<'_>>> {
    fn group(known: &Known, quantity: Quantity) -> (&str, &str, Quantity) {
        (&known.run.source, &known.basis.setup.stack, quantity)
    }
    let mut counts = BTreeMap::<_, f64>::new();
    for known in runs {
        known
            .times()
            .for_each(|(quantity, _)| *counts.entry(group(known, quantity)).or_default() += 1.0);
    }
    let of_run = |(known, ratios)| {
        let term = |((quantity, _), ratio)| Term {
            known,
            ratio,
            weight: known.run.weight_of(quantity) * (COUNTED / counts[&group(known, quantity)]).min(MOST_WEIGHT),
            shares: Vec::new(),
        };
        Known::times(known).zip::<Vec<f64>>(ratios).map(term).collect()
    };
    runs.iter().zip(ratios).map(of_run).collect()
}

impl<'a> Surrogate<'a> {
    pub fn around(values: FittedValues, runs: &'a [Known], simulator: &Simulator) -> Result<Self> {
        let mut terms = unshared_terms(runs, ratios(runs, &simulator.with_values(values.clone()), |_| true)?);
        let uses = |known: &Known| -> Result<Vec<String>> {
            let mut names: Vec<String> = known.run.profile(simulator)?.fitted_values.values().cloned().collect();
            names.extend(values.of_device(known.device()).map(|(name, ..)| name.to_owned()));
            Ok(names)
        };
        let uses = runs.iter().map(uses).collect::<Result<Vec<_>>>()?;
        for (index, name) in values.0.keys().enumerate() {
            let mut probed = values.clone();
            probed.0.entry(name.clone()).and_modify(|fitted| fitted.value *= PROBE);
            let moved = ratios(runs, &simulator.with_values(probed), |run| uses[run].contains(name))?;
            for (term, ratio) in terms
                .iter_mut()
                .zip(moved)
                .flat_map(|(terms, ratios)| terms.iter_mut().zip(ratios))
            {
                let change = ratio / term.ratio - 1.0;
                let share = change / if change > 0.0 { PROBE - 1.0 } else { 1.0 - PROBE.recip() };
                term.shares
                    .extend((share != 0.0).then_some((index, share.clamp(-1.0, 1.0))));
            }
        }
        Ok(Self {
            values,
            terms: terms.into_iter().flatten().collect(),
        })
    }

    /// The best values for the runs that `count`. One that those say nothing about lies in the middle of its range.
    pub fn fit(&self, counts: impl Fn(&Known) -> bool) -> Result<FittedValues> {
        let parameters = FittedValues::built_in().0.iter().map(|(name, fitted)| Parameter {
            name,
            start: fitted.prior(),
            low: fitted.range[0],
            high: fitted.range[1],
        });
        let terms: Vec<&Term<'_>> = self.terms.iter().filter(|term| counts(term.known)).collect();
        let found = fit_all(&parameters.collect::<Vec<_>>(), |tried| {
            let factors: Vec<f64> = tried
                .iter()
                .zip(self.values.0.values())
                .map(|(new, old)| new / old.value)
                .collect();
            Ok(terms
                .iter()
                .map(|term| term.weight * term.ratio_at(&factors).ln())
                .collect())
        })?;
        let mut values = self.values.clone();
        for (fitted, value) in values.0.values_mut().zip(found.values) {
            fitted.value = rounded(value);
        }
        Ok(values)
    }

    /// Lists with each value the sources whose runs it moves.
    pub fn with_sources(&self, mut values: FittedValues) -> FittedValues {
        for (index, fitted) in values.0.values_mut().enumerate() {
            let is_moved = |term: &&Term<'_>| {
                let mut shares = term.shares.iter();
                shares.any(|&(own, share)| own == index && share.abs() >= NOTABLE_SHARE)
            };
            let sources: BTreeSet<_> = self
                .terms
                .iter()
                .filter(is_moved)
                .map(|term| &term.known.run.source)
                .collect();
            fitted.sources = sources.into_iter().cloned().collect();
        }
        values
    }
}
