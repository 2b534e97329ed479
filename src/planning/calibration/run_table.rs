//! Tables of whole runs: `model`, flags as columns, and measured times.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use serde_json::{Map, Value};

use super::benchmarks::{is_benchmark, read_benchmark};
use super::reading::Reading;
use crate::error::{ErrorKind, Result, bail, ensure, error};
use crate::evidence::{Basis, Quantity};
use crate::files::{Row, Table};
use crate::report::Report;
use crate::runtime::Runtime;
use crate::scenario::{Arity, Flag, FlagValue, Scenario, Settings};
use crate::serving::Service;
use crate::simulator::Simulator;
use crate::{names, runtime};

/// Columns that are neither flags nor times.
const OTHER_COLUMNS: [&str; 5] = ["model", "source", "weight", "id", "note"];
/// Under load, a first token depends as much on when the requests came as on the engine.
const QUEUED_WEIGHT: f64 = 0.25;

/// Each with its column.
const TIMES: [(Quantity, &str); 3] = [
    (Quantity::Step, "step_seconds"),
    (Quantity::FirstToken, "first_token_seconds"),
    (Quantity::PerToken, "per_token_seconds"),
];
/// Whether the run found room.
const FITS_COLUMN: &str = "fits";

/// What a table is read for.
#[derive(Debug, Clone, Copy)]
pub enum Purpose<'a> {
    /// The profile of this name, from its own rows' times.
    Calibrate(&'a str),
    /// All profiles. Readings of memory and verdicts are scored too.
    Refit,
}

#[derive(Debug, Clone)]
pub struct Run {
    pub place: String,
    /// Errors are told for each.
    pub source: String,
    /// With no load, a plain run of its scenario.
    pub service: Service,
    pub weight: f64,
    pub measured: Vec<(Quantity, f64)>,
    pub memory: Option<Reading>,
    pub did_fit: Option<bool>,
}

impl Run {
    fn is_served(&self) -> bool {
        self.service.options != Default::default()
    }

    pub fn weight_of(&self, time: Quantity) -> f64 {
        self.weight
            * if self.is_served() && time == Quantity::FirstToken {
                QUEUED_WEIGHT
            } else {
                1.0
            }
    }

    pub fn profile(&self, simulator: &Simulator) -> Result<Arc<Runtime>> {
        let spec = self.service.scenario.settings.runtime.as_deref();
        let spec =
            spec.ok_or_else(|| error!("the run names no runtime", help("add a column `runtime`")).at(&self.place))?;
        simulator.sources.profile(spec)
    }

    /// What its prediction rests on, and its report unless it is served.
    pub fn basis(&self, simulator: &Simulator) -> Result<(Basis, Option<Report>)> {
        if self.is_served() {
            let report = simulator.serve(&self.service)?;
            ensure!(
                report.fits,
                "the model leaves no room for a cache",
                help("check the cluster and the precision")
            );
            return Ok((report.basis, None));
        }
        let report = simulator.evaluate(&self.service.scenario)?.report;
        Ok((report.basis.clone(), Some(report)))
    }

    /// Predicted over measured, for each of its times.
    pub fn ratios(&self, simulator: &Simulator) -> Result<Vec<f64>> {
        let predicted = if self.measured.is_empty() {
            [None; 3]
        } else if self.is_served() {
            let [first_token, per_token] = simulator.mean_latencies(&self.service)?;
            [None, first_token, per_token]
        } else {
            let report = simulator.evaluate(&self.service.scenario)?.into_verdict().into_report();
            [
                Some(report.step_seconds),
                report.first_token_seconds,
                report.per_token_seconds,
            ]
        };
        let ratio = |&(time, measured): &(Quantity, f64)| match predicted[time as usize] {
            Some(seconds) => Ok(seconds / measured),
            None => bail!(
                "this run has no `{}`",
                TIMES[time as usize].1,
                help("leave that cell empty")
            ),
        };
        self.measured.iter().map(ratio).collect()
    }
}

fn flags() -> impl Iterator<Item = &'static Flag> {
    Scenario::FLAGS.iter().chain(Service::FLAGS)
}

/// Whether a file is a table of runs, and not of kernels or a profile.
pub fn is_run_table(path: &Path) -> bool {
    let columns = TIMES.map(|(_, column)| column);
    let is_text = !path
        .extension()
        .is_some_and(|ending| ending == "json" || ending == "gz");
    (is_text && Table::read(path, &columns).is_ok()) || is_benchmark(path)
}

/// A file takes every row, but for those of a built-in stack other than its base.
fn is_row_of(name: &str, spec: &str) -> bool {
    let bare = |spec: &str| names::fold(runtime::without_version(spec));
    if runtime::file_in(spec).is_none() {
        return names::fold(name) == names::fold(spec);
    }
    let profile = Runtime::from_spec(spec).ok();
    let base = profile.and_then(|own| own.stack.or(own.base));
    runtime::file_in(name).is_some() || base.is_none_or(|base| bare(&base) == bare(name))
}

/// The runs, and any warnings. `common` is for the rows that lack a setting.
pub fn read_runs(
    paths: &[PathBuf],
    purpose: Purpose<'_>,
    model: Option<&str>,
    common: &Settings,
) -> Result<(Vec<Run>, Vec<String>)> {
    let flag_columns: Vec<String> = flags().map(|flag| flag.name.replace('-', "_")).collect();
    let (spec, scored) = match purpose {
        Purpose::Calibrate(spec) => (Some(spec), Vec::new()),
        Purpose::Refit => (None, [&Reading::COLUMNS[..], &[FITS_COLUMN]].concat()),
    };
    let measures: Vec<&str> = TIMES.into_iter().map(|(_, column)| column).chain(scored).collect();
    let known: Vec<&str> = OTHER_COLUMNS
        .into_iter()
        .chain(measures.iter().copied())
        .chain(flag_columns.iter().map(String::as_str))
        .collect();
    let (mut runs, mut others, mut untimed) = (Vec::new(), 0, 0);
    for path in paths {
        if is_benchmark(path) {
            runs.push(read_benchmark(path, model, common)?);
            continue;
        }
        ensure!(
            model.is_none(),
            "a table of runs names its own models",
            help("drop --model")
        );
        let table = Table::read(path, &known).map_err(|error| match error.kind() {
            ErrorKind::NoHeader => error.with_help(
                "give a table with the columns `model` and `step_seconds`, or a result of `vllm bench serve`; to fit a \
                device to kernels or a profile, name it with --cluster",
            ),
            _ => error,
        })?;
        table.require(&["model"])?;
        if let Some(stray) = table
            .columns()
            .iter()
            .find(|column| !column.is_empty() && !known.contains(&column.as_str()))
        {
            let help = "each column is a flag of `dryfit run`; remove the others, or name one of them `note`";
            return Err(names::unknown("column", stray, known.iter().copied())
                .or_help(help)
                .at(table.source()));
        }
        let mut stacks = names::distinct(table.rows().filter_map(|row| row.get("runtime")));
        stacks.retain(|name| spec.is_none_or(|spec| is_row_of(name, spec)));
        let is_own = |name: &str| stacks.contains(&name);
        for row in table.rows() {
            if !row.get("runtime").is_none_or(is_own) {
                others += 1;
            } else if measures.iter().all(|column| row.get(column).is_none()) {
                untimed += 1;
            } else {
                runs.push(read_run(row, path.parent().unwrap_or(Path::new("")), common)?);
            }
        }
    }
    ensure!(
        !runs.is_empty(),
        "there is no timed run{}",
        spec.map(|spec| format!(" under the runtime `{spec}`"))
            .unwrap_or_default(),
        help("give a row for each run, with `model`, its flags and `step_seconds`")
    );
    let skipped = [(others, "are of other runtimes"), (untimed, "have no time")]
        .into_iter()
        .filter(|(count, _)| *count > 0);
    Ok((
        runs,
        skipped
            .map(|(count, why)| format!("{count} of the rows {why}, and are left out"))
            .collect(),
    ))
}

fn read_run(row: Row<'_>, folder: &Path, common: &Settings) -> Result<Run> {
    let given = |flags: &'static [Flag]| -> Result<Map<String, Value>> {
        let cell = |flag: &Flag| {
            let column = flag.name.replace('-', "_");
            let value = match row.get(&column)? {
                text if flag.arity == Arity::Many => Ok(text.split_whitespace().collect()),
                _ if flag.value_name == "N" && row.count(&column).is_ok() => row.count(&column).map(Value::from),
                text if text.contains(',') && row.number(&column).is_ok() => row.number(&column).map(Value::from),
                text => Ok(text.into()),
            };
            Some(value.map(|value| (flag.name.to_owned(), value)))
        };
        flags.iter().filter_map(cell).collect()
    };
    let mut document = given(Scenario::FLAGS)?;
    document.insert("model".to_owned(), row.text("model")?.into());
    let mut scenario = Scenario::from_document(&document.clone().into(), folder).map_err(|error| row.blame(error))?;
    for (flag, value) in common
        .json()
        .iter()
        .filter(|(flag, value)| !document.contains_key(*flag) || (*flag == "runtime" && !value.is_null()))
    {
        scenario.set_json(flag, value)?;
    }
    if scenario.settings.cluster.is_none() {
        return Err(row.blame(error!(
            "the run has no cluster",
            help("add a column `cluster`, or give --cluster for all rows")
        )));
    }
    let mut service = Service::new(scenario);
    for (flag, value) in given(Service::FLAGS)? {
        let text = value.as_str().map_or_else(|| value.to_string(), str::to_owned);
        service.options.set(&flag, &text).map_err(|error| row.blame(error))?;
    }
    service
        .options
        .requests
        .iter_mut()
        .for_each(|name| *name = folder.join(&*name).to_string_lossy().into_owned());
    let positive = |column: &str| match row.number(column)? {
        0.0 => Err(row.blame(error!(
            "`{column}` is 0",
            help("give a number above 0, or leave the cell empty")
        ))),
        number => Ok(number),
    };
    let times = TIMES.into_iter().filter(|(_, column)| row.get(column).is_some());
    Ok(Run {
        place: row.blame(error!("")).place().to_owned(),
        source: row.get("source").unwrap_or_default().to_owned(),
        service,
        weight: row.get("weight").map_or(Ok(1.0), |_| positive("weight"))?,
        measured: times
            .map(|(time, column)| Ok((time, positive(column)?)))
            .collect::<Result<_>>()?,
        memory: Reading::of(row)?,
        did_fit: row
            .get(FITS_COLUMN)
            .map(|_| row.parse(FITS_COLUMN, bool::parse))
            .transpose()?,
    })
}
