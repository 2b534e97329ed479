//! Fits a runtime's constants to whole runs.

use std::collections::BTreeMap;
use std::path::PathBuf;

use rayon::prelude::*;
use serde_json::{Value, json};

use super::fit::{Parameter, fit};
use super::run_table::{Purpose, Run, read_runs};
use super::{Comparison, Errors, Fitted, Moved};
use crate::cluster::median;
use crate::error::{Error, Located, Result, ensure, error};
use crate::evidence::{Quantity, Record, Setup};
use crate::runtime::{self, Calibration, Runtime};
use crate::scenario::Settings;
use crate::simulator::Simulator;
use crate::units::{Duration, Picos, Share, show};
use crate::{files, names};

const LEAST_TIMES: usize = 2;
/// The scatter of published runs about their own setup's median counts as so many runs, beside the user's. It is few,
/// since that scatter includes changes of plan, which widen a calibrated interval anyway.
const PUBLISHED_WEIGHT: f64 = 2.0;
/// No repeated run is steadier.
const LEAST_SPREAD: f64 = 0.03;

/// How a key is written. Times are fitted in microseconds, and shares in percent.
#[derive(Debug, Clone, Copy)]
enum Unit {
    Number,
    Micros,
    Percent,
}

/// The keys of a profile that can be fitted, with their lowest, usual and highest values. A key at zero is a mechanism
/// that the runtime lacks: it moves only if it is asked for by name, and then starts from the usual value.
const KEYS: &[(&str, Unit, [f64; 3])] = &[
    ("product_speed", Unit::Number, [0.2, 1.0, 2.0]),
    ("attention_speed", Unit::Number, [0.1, 1.0, 3.0]),
    ("memory_speed", Unit::Number, [0.1, 1.0, 4.0]),
    ("expert_speed", Unit::Number, [0.1, 1.0, 3.0]),
    ("expert_launch_time", Unit::Micros, [1.0, 30.0, 500.0]),
    ("kernel_overhead", Unit::Number, [0.1, 1.0, 10.0]),
    ("collective_speed", Unit::Number, [0.05, 1.0, 3.0]),
    ("collective_latency", Unit::Number, [0.1, 1.0, 20.0]),
    ("direct_reduce_time", Unit::Micros, [1.0, 8.0, 200.0]),
    ("launch_time", Unit::Micros, [0.5, 10.0, 500.0]),
    ("pass_time", Unit::Micros, [1.0, 200.0, 1e6]),
    ("step_time", Unit::Micros, [10.0, 1e4, 1e7]),
    ("overlap_loss", Unit::Percent, [0.5, 10.0, 100.0]),
    ("decode_product_speed", Unit::Number, [0.2, 1.0, 2.0]),
    ("decode_attention_speed", Unit::Number, [0.1, 1.0, 3.0]),
    ("dequantize_flops", Unit::Number, [0.05, 2.0, 200.0]),
    ("schedule_time", Unit::Micros, [10.0, 500.0, 1e5]),
    ("sequence_time", Unit::Micros, [0.5, 20.0, 5e3]),
    ("admit_time", Unit::Micros, [100.0, 1e4, 1e6]),
    ("draft_time", Unit::Micros, [1.0, 200.0, 1e4]),
    ("handover_time", Unit::Micros, [100.0, 5e4, 1e6]),
];

impl Unit {
    fn read(self, value: &Value) -> Result<f64> {
        Ok(match self {
            Self::Number => files::from_json(value)?,
            Self::Micros => files::from_json::<Duration>(value)?.0.seconds() * 1e6,
            Self::Percent => files::from_json::<Share>(value)?.0 * 100.0,
        })
    }

    fn write(self, number: f64) -> Value {
        match self {
            Self::Number => json!(number),
            Self::Micros => json!(Duration(Picos::from_seconds(number / 1e6))),
            Self::Percent => json!(Share(number / 100.0)),
        }
    }
}

struct Problem<'a> {
    spec: &'a str,
    /// The base profile, with every key.
    profile: Value,
    simulator: Simulator,
    runs: Vec<Run>,
}

impl Problem<'_> {
    /// Each measured time, with the run that it is of.
    fn times(&self) -> impl Iterator<Item = (&Run, Quantity)> {
        self.runs
            .iter()
            .flat_map(|run| run.measured.iter().map(move |&(time, _)| (run, time)))
    }

    /// Predicted over measured, in the order of [`Self::times`], with some keys changed.
    fn ratios<'k>(&self, changes: impl Iterator<Item = (&'k str, Value)>) -> Result<Vec<f64>> {
        let mut profile = self.profile.clone();
        changes.for_each(|(key, value)| profile[key] = value);
        let simulator = self
            .simulator
            .with_profile(self.spec, files::from_json::<Runtime>(&profile)?)?;
        let ratios: Vec<_> = self
            .runs
            .par_iter()
            .map(|run| run.ratios(&simulator).at(|| &run.place))
            .collect();
        Ok(ratios.into_iter().collect::<Result<Vec<_>>>()?.concat())
    }

    /// The keys that may move, each with its value in the base.
    fn parameters(&self, only: &[String]) -> Result<Vec<(Parameter, Unit, f64)>> {
        let is_named = |name: &str, key: &str| names::fold(name) == names::fold(key);
        if let Some(stray) = only
            .iter()
            .find(|name| !KEYS.iter().any(|(key, ..)| is_named(name, key)))
        {
            return Err(names::unknown("key to fit", stray, KEYS.iter().map(|(key, ..)| *key)).at("--fit"));
        }
        let mut parameters = Vec::new();
        for &(name, unit, [low, usual, high]) in KEYS {
            let value = unit.read(&self.profile[name])?;
            if only.iter().any(|asked| is_named(asked, name)) || (only.is_empty() && value > 0.0) {
                let start = if value > 0.0 { value } else { usual };
                parameters.push((
                    Parameter {
                        name,
                        start,
                        low: low.min(start),
                        high: high.max(start),
                    },
                    unit,
                    value,
                ));
            }
        }
        Ok(parameters)
    }

    fn compare(&self, before: &[f64], after: &[f64]) -> Vec<Comparison> {
        let mut kinds = BTreeMap::<(&str, Quantity), Vec<usize>>::new();
        self.times()
            .enumerate()
            .for_each(|(index, (run, time))| kinds.entry((&run.source, time)).or_default().push(index));
        let compare = |((source, time), rows): ((&str, Quantity), Vec<usize>)| {
            let of = |ratios: &[f64]| Errors::of(rows.iter().map(|&row| ratios[row]));
            Some(Comparison {
                kind: format!("{source} {}", time.name()).trim().to_owned(),
                before: of(before)?,
                after: of(after)?,
            })
        };
        kinds.into_iter().filter_map(compare).collect()
    }

    /// The share within which nine in ten steps of `setup` should lie; failing steps, the times per token.
    fn spread(&self, ratios: &[f64], moved: usize, setup: &Setup) -> Option<Share> {
        let errors_of = |wanted: Quantity| {
            let own = self.times().zip(ratios).filter(|((_, time), _)| *time == wanted);
            Some((wanted, Errors::of(own.map(|(_, ratio)| ratio.max(ratio.recip())))?))
        };
        let (quantity, errors) = [Quantity::Step, Quantity::PerToken].into_iter().find_map(errors_of)?;
        let record = Record::built_in();
        let published = record
            .of_kind(setup, quantity)
            .or(record.of_kind(setup, Quantity::Step));
        let runs = errors.rows as f64;
        // The more keys move for each row, the more a fit flatters the rows.
        let own = errors.p90_error * (1.0 + (moved.min(errors.rows) + 1) as f64 / runs);
        let usual = published.map_or(own, |group| group.scatter);
        let variance = (runs * own.powi(2) + PUBLISHED_WEIGHT * usual.powi(2)) / (runs + PUBLISHED_WEIGHT);
        // The median of a few runs is itself uncertain.
        let spread = (variance * (1.0 + runs.recip())).sqrt();
        Some(Share((spread.clamp(LEAST_SPREAD, 100.0) * 100.0).ceil() / 100.0))
    }

    fn setups(&self) -> Result<Vec<Setup>> {
        let setup_of = |run: &Run| Ok(run.basis(&self.simulator).at(|| &run.place)?.0.setup);
        let setups: Vec<Result<Setup>> = self.runs.par_iter().map(setup_of).collect();
        Ok(Setup::merged(&setups.into_iter().collect::<Result<Vec<_>>>()?))
    }
}

fn widening_warning(spread: Share, setup: &Setup) -> Option<String> {
    let usual = [Quantity::Step, Quantity::PerToken]
        .into_iter()
        .find_map(|time| Record::built_in().of_kind(setup, time))?;
    (1.0 + spread.0 > usual.high.max(usual.low.recip())).then(|| {
        let spread = show::percent(spread.0);
        format!("the runs disagree so much that their interval of {spread} is wider than the usual; check their flags")
    })
}

/// Fits the profile of `--runtime` to tables of runs. Other settings are for the rows that lack them. With `only`, no
/// other keys move.
pub fn calibrate_runtime(
    paths: &[PathBuf],
    model: Option<&str>,
    settings: &Settings,
    only: &[String],
) -> Result<Fitted> {
    let spec = settings.runtime.as_deref().ok_or_else(|| {
        error!(
            "there is no runtime to start from",
            help("name the nearest one with --runtime; `dryfit runtimes` lists them")
        )
    })?;
    let base = Runtime::from_spec(spec)?;
    let profile = serde_json::to_value(&base).map_err(Error::new)?;
    let (runs, mut warnings) = read_runs(paths, Purpose::Calibrate(spec), model, settings)?;
    let problem = Problem {
        spec,
        profile,
        simulator: Simulator::new(),
        runs,
    };
    let (keys, before) = (problem.parameters(only)?, problem.ratios(std::iter::empty())?);
    ensure!(
        before.len() >= LEAST_TIMES,
        "{} measured times are too few to fit a runtime",
        before.len(),
        help("give at least {LEAST_TIMES}, and better 20, of different sizes and plans")
    );
    let typical = median(before.iter().copied()).unwrap_or(1.0);
    ensure!(
        (1.0 / 30.0..30.0).contains(&typical),
        "the times are {} times {} than predicted",
        show::rounded(typical.max(typical.recip())),
        if typical < 1.0 { "longer" } else { "shorter" },
        help("give seconds for one step, and check the cluster and the sizes")
    );

    let parameters: Vec<Parameter> = keys.iter().map(|(parameter, ..)| parameter.clone()).collect();
    let weights: Vec<f64> = problem.times().map(|(run, time)| run.weight_of(time)).collect();
    let found = fit(&parameters, |values| {
        let ratios = problem.ratios(
            keys.iter()
                .zip(values)
                .map(|((parameter, unit, _), &value)| (parameter.name, unit.write(value))),
        )?;
        Ok(ratios
            .iter()
            .zip(&weights)
            .map(|(ratio, weight)| weight * ratio.ln())
            .collect())
    })?;

    let (mut moved, mut changes) = (Vec::new(), Vec::new());
    for (index, (parameter, unit, before)) in keys.iter().enumerate() {
        let (name, change) = (
            parameter.name,
            Moved {
                before: *before,
                ..Moved::new(parameter, found.values[index])
            },
        );
        if !found.informed[index] {
            warnings.extend(
                (!only.is_empty()).then(|| format!("the runs say too little about `{name}`, which is unchanged")),
            );
            continue;
        }
        if [parameter.low, parameter.high]
            .iter()
            .any(|bound| (change.after / bound - 1.0).abs() < 0.01)
        {
            warnings.push(format!(
                "`{name}` stopped at its bound, so the runs may hold something that the simulation lacks"
            ));
        }
        changes.push((name, unit.write(change.after)));
        moved.push(change);
    }
    let after = problem.ratios(changes.iter().cloned())?;
    let left = median(after.iter().map(|ratio| ratio.max(ratio.recip()) - 1.0)).unwrap_or(0.0);
    ensure!(
        left < 0.6,
        "even after fitting, half of the times are missed by {} or more",
        show::percent(left),
        help("check that the rows come from one software stack, and that their flags are those of the real runs")
    );
    let setups = problem.setups()?;
    match problem.spread(&after, moved.len(), &setups[0]) {
        Some(spread) => {
            warnings.extend(widening_warning(spread, &setups[0]));
            changes.push(("spread", json!(spread)));
        }
        None => warnings.push("first tokens alone tell too little about the errors, so `spread` is unchanged".into()),
    }
    let earlier = base.calibration.unwrap_or_default();
    if earlier
        .setups
        .iter()
        .any(|old| !setups.iter().any(|new| new.shares_device_with(old)))
    {
        warnings
            .push("`spread` now holds only for these runs; give the earlier tables too, to keep their setups".into());
    }
    let files = paths
        .iter()
        .filter_map(|path| Some(path.file_name()?.to_string_lossy().into_owned()));
    let calibration = Calibration {
        files: names::distinct(earlier.files.into_iter().chain(files)),
        runs: problem.runs.len(),
        fitted: names::distinct(
            earlier
                .fitted
                .into_iter()
                .chain(moved.iter().map(|key| key.name.to_owned())),
        ),
        setups,
    };
    changes.push(("calibration", json!(calibration)));

    let mut document = match runtime::file_in(spec) {
        Some(path) => files::read_document(path)?,
        None => json!({ "format": files::FORMAT, "base": names::fold(spec) }),
    };
    changes.into_iter().for_each(|(key, value)| document[key] = value);
    if let Some(keys) = document.as_object_mut() {
        keys.retain(|_, value| !value.is_null());
    }
    let text = format!(
        "# Written by `dryfit calibrate`. Use it with --runtime.\n{}",
        toml::to_string(&document).map_err(Error::new)?
    );
    Ok(Fitted {
        name: spec.to_owned(),
        text,
        moved,
        errors: problem.compare(&before, &after),
        warnings,
    })
}
