//! Fits every built-in value to all published runs at once, and scores each source on a fit that has not seen it.

mod record;
mod scores;
mod surrogate;

use std::collections::BTreeSet;
use std::path::PathBuf;

use rayon::prelude::*;
pub use scores::{Point, Score, Verdicts};
use serde::Serialize;

use self::record::{Residual, Trials};
use self::surrogate::Surrogate;
use super::Moved;
use super::run_table::{Purpose, Run, read_runs};
use crate::error::{Error, Located, Result, ensure};
use crate::evidence::{Basis, FittedValues, Quantity, Record};
use crate::report::Report;
use crate::scenario::Settings;
use crate::simulator::Simulator;

#[derive(Serialize)]
pub struct Refit {
    #[serde(skip)]
    values: FittedValues,
    #[serde(skip)]
    record: Record,
    pub moved: Vec<Moved>,
    /// Each on a fit, and with an interval, that its source had no part in.
    pub sources: Vec<Score>,
    /// Likewise for its device.
    pub devices: Vec<Score>,
    pub verdicts: Verdicts,
    /// Every measurement, with its source left out.
    pub points: Vec<Point>,
    pub warnings: Vec<String>,
}

/// A run, with what it comes to under the values of all sources.
struct Known {
    run: Run,
    basis: Basis,
    /// Unless it is served.
    report: Option<Report>,
}

impl Known {
    fn device(&self) -> &str {
        &self.basis.setup.device
    }

    /// Each time that was measured.
    fn times(&self) -> impl Iterator<Item = (Quantity, f64)> {
        self.run.measured.iter().copied()
    }
}

/// The runs that can be simulated, and the error of each of the others.
fn describe(runs: Vec<Run>, simulator: &Simulator) -> (Vec<Known>, Vec<Error>) {
    let describe = |run: Run| {
        let (basis, report) = run.basis(simulator).at(|| &run.place)?;
        Ok(Known { run, basis, report })
    };
    let results: Vec<Result<Known>> = runs.into_par_iter().map(describe).collect();
    let failures = results
        .iter()
        .filter_map(|result| result.as_ref().err().cloned())
        .collect();
    (results.into_iter().flatten().collect(), failures)
}

/// Of the runs that are `scored`, under values and a record that come of those which `count`.
fn trial<'a>(
    runs: &'a [Known],
    surrogate: &Surrogate<'_>,
    simulator: &Simulator,
    counts: impl Fn(&Known) -> bool,
    scored: impl Fn(&Known) -> bool + Sync,
) -> Result<Vec<Residual<'a>>> {
    let simulator = simulator.with_values(surrogate.fit(&counts)?);
    let measured = record::setups_alone(runs, counts);
    let of_run = |known: &'a Known| {
        let ratios = known.run.ratios(&simulator).at(|| &known.run.place)?;
        Ok(Residual::all_of(known, ratios, known.basis.doubt(&measured)))
    };
    let found: Vec<Result<_>> = runs.par_iter().filter(|known| scored(known)).map(of_run).collect();
    Ok(found.into_iter().collect::<Result<Vec<_>>>()?.concat())
}

/// The residuals of each group of runs, under values that were fitted to the other groups.
fn left_out<'a>(
    runs: &'a [Known],
    surrogate: &Surrogate<'_>,
    simulator: &Simulator,
    group_of: fn(&Known) -> &str,
) -> Result<Vec<Residual<'a>>> {
    let mut residuals = Vec::new();
    for group in runs.iter().map(group_of).collect::<BTreeSet<_>>() {
        let is_own = |known: &Known| group_of(known) == group;
        residuals.extend(trial(runs, surrogate, simulator, |known| !is_own(known), is_own)?);
    }
    Ok(residuals)
}

/// Each round finds anew how the runs depend on the values, and fits those.
pub fn refit(paths: &[PathBuf], rounds: u64) -> Result<Refit> {
    let (runs, mut warnings) = read_runs(paths, Purpose::Refit, None, &Settings::default())?;
    let simulator = Simulator::new();
    let (runs, refusals) = describe(runs, &simulator.with_values(FittedValues::built_in().clone()));
    let sources: BTreeSet<&str> = runs.iter().map(|known| known.run.source.as_str()).collect();
    if let Some(first) = refusals.first().filter(|_| sources.len() < 2) {
        return Err(first.clone());
    }
    ensure!(
        sources.len() > 1,
        "the runs that can be simulated come from fewer than two sources",
        help("name each row's in a column `source`; `dryfit calibrate` fits one profile to runs of your own")
    );
    warnings.extend(refusals.iter().map(|error| format!("left out: {error}")));
    let mut surrogate = Surrogate::around(FittedValues::built_in().clone(), &runs, &simulator)?;
    for _ in 1..rounds {
        surrogate = Surrogate::around(surrogate.fit(|_| true)?, &runs, &simulator)?;
    }
    let values = surrogate.with_sources(surrogate.fit(|_| true)?);
    let mut trials = Trials {
        runs: &runs,
        by_source: left_out(&runs, &surrogate, &simulator, |known| &known.run.source)?,
        by_device: left_out(&runs, &surrogate, &simulator, Known::device)?,
        fitted: trial(&runs, &surrogate, &simulator, |_| true, |_| true)?,
    };
    // A device's own errors take the place of all doubts but its novelty.
    trials.by_device.iter_mut().for_each(|residual| residual.doubt = 0.0);
    let mut moved = Vec::new();
    for ((name, before), after) in FittedValues::built_in().0.iter().zip(values.0.values()) {
        if after.range.iter().any(|end| (after.value / end - 1.0).abs() < 0.01) {
            warnings.push(format!(
                "`{name}` stopped at an end of its range, so a mechanism may be missing"
            ));
        }
        moved.push(Moved {
            name,
            before: before.value,
            after: after.value,
        });
    }
    let (points, verdicts) = scores::by_source(&trials);
    Ok(Refit {
        record: trials.record(|_| true),
        values,
        moved,
        sources: scores::summarize(&points, |point| &point.source),
        devices: scores::summarize(&scores::by_device(&trials), |point| &point.device),
        verdicts,
        points,
        warnings,
    })
}

impl Refit {
    /// In `datasets/evidence`.
    pub const FILES: [&str; 2] = ["values.toml", "record.json"];

    /// The values that no run moves.
    pub fn uninformed(&self) -> Vec<&str> {
        let lacking = self.values.0.iter().filter(|(_, fitted)| fitted.sources.is_empty());
        lacking.map(|(name, _)| name.as_str()).collect()
    }

    /// Of those files.
    pub fn texts(&self) -> Result<[String; 2]> {
        let values = toml::to_string(&self.values).map_err(Error::new)?;
        Ok([
            format!("# `dryfit refit` rewrites each `value` and its `sources`.\n\n{values}"),
            self.record.text().map_err(Error::new)?,
        ])
    }
}
