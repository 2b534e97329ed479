//! Every combination of some flags' values.

mod axis;
mod frontier;
mod subject;

use std::fmt::Display;

use rayon::prelude::*;
use rustc_hash::FxHashMap;

use self::axis::Axis;
use self::subject::Subject;
use super::Watch;
use super::largest::Size;
use crate::error::{Located, Result, bail, ensure};
use crate::recipes::{Aim, Start, both};
use crate::report::{FormatVersion, SweepReport, SweepResult};
use crate::scenario::Scenario;
use crate::serving::{Options, Service};
use crate::simulator::Simulator;
use crate::units::show;

/// A scenario with some flags varied, as `dryfit sweep` takes it.
///
/// ```
/// use dryfit::{Scenario, Simulator, Sweep};
///
/// let sweep = Sweep::new(Scenario::new("datasets/fixtures/resnet50.onnx"))
///     .vary("cluster", ["t4", "l4"])?
///     .vary("batch", [1, 64])?;
/// let results = Simulator::new().sweep(&sweep)?.results;
/// assert_eq!(results[1].values, ["t4", "64"]);
/// # Ok::<(), dryfit::Error>(())
/// ```
#[derive(Debug, Clone, PartialEq)]
pub struct Sweep {
    /// With no options, for a sweep of runs.
    base: Service,
    axes: Vec<Axis>,
    /// From 0.
    shard: u64,
    shards: u64,
}

impl Sweep {
    /// The most combinations in one shard, since the frontier needs the figures of all.
    const MOST_COMBINATIONS: u64 = 20_000;

    /// A sweep that varies nothing yet.
    pub fn new(base: Scenario) -> Self {
        Self {
            base: Service::new(base),
            axes: Vec::new(),
            shard: 0,
            shards: 1,
        }
    }

    /// Tries each value of a flag, of `model`, or of a named size such as `dim.sequence`. The last changes fastest.
    pub fn vary(self, flag: &str, values: impl IntoIterator<Item = impl Display>) -> Result<Self> {
        self.with_axis(Axis::new(
            flag,
            values.into_iter().map(|value| value.to_string()).collect(),
        )?)
    }

    /// Gives every combination these flags of a server.
    pub(crate) fn with_options(mut self, options: Options) -> Self {
        self.base.options = options;
        self
    }

    /// It has or varies a flag that only a server has.
    pub(crate) fn serves(&self) -> bool {
        self.base.options != Options::default() || self.axes.iter().any(Axis::is_for_servers)
    }

    pub(crate) fn warnings(&self) -> impl Iterator<Item = String> {
        self.axes.iter().filter_map(|axis| axis.warning(&self.base))
    }

    /// Like [`Self::vary`], from the text of a `--vary`.
    pub(crate) fn vary_as_typed(self, text: &str) -> Result<Self> {
        self.with_axis(Axis::parse(text)?)
    }

    fn with_axis(mut self, axis: Axis) -> Result<Self> {
        let key = axis.key();
        ensure!(
            self.axes.iter().all(|known| known.key() != key),
            "`{key}` is varied twice",
            help("list all its values once")
        );
        self.axes.push(axis);
        Ok(self)
    }

    /// Keeps every `count`th combination, starting with the `number`th, which counts from 1.
    pub fn shard(self, number: u64, count: u64) -> Result<Self> {
        ensure!(
            (1..=count).contains(&number),
            "there is no shard {number} of {count}",
            help("shards count from 1, as in 1/8 to 8/8")
        );
        Ok(Self {
            shard: number - 1,
            shards: count,
            ..self
        })
    }

    /// The count of all combinations, and the indices of this shard's.
    fn indices(&self) -> Result<(u64, Vec<u64>)> {
        let sizes = || self.axes.iter().map(|axis| axis.values.len() as u64);
        let total = sizes().try_fold(1u64, u64::checked_mul);
        let most = Self::MOST_COMBINATIONS;
        let Some(total) = total.filter(|total| total.div_ceil(self.shards) <= most) else {
            let count = total.map_or_else(
                || format!("{:.1e}", sizes().map(|size| size as f64).product::<f64>()),
                show::grouped,
            );
            let spread = total
                .map(|total| format!(", or spread it with --shard I/{}", total.div_ceil(most)))
                .unwrap_or_default();
            bail!(
                "the sweep has {count} combinations, and one run takes at most {}",
                show::grouped(most),
                help("vary fewer values{spread}")
            );
        };
        Ok((
            total,
            (self.shard..total)
                .step_by(usize::try_from(self.shards).unwrap_or(usize::MAX))
                .collect(),
        ))
    }

    /// The position of a combination along each axis.
    fn positions_at(&self, mut index: u64) -> impl Iterator<Item = (&Axis, usize)> {
        let mut positions = vec![0; self.axes.len()];
        for (position, axis) in positions.iter_mut().zip(&self.axes).rev() {
            *position = (index % axis.values.len() as u64) as usize;
            index /= axis.values.len() as u64;
        }
        self.axes.iter().zip(positions)
    }

    fn values_at(&self, index: u64) -> Vec<&str> {
        self.positions_at(index)
            .map(|(axis, position)| axis.values[position].as_str())
            .collect()
    }

    /// `kinds` has, for each axis, the kind of work of each value, and the count of kinds.
    fn group_at(&self, index: u64, kinds: &[(Vec<u64>, u64)]) -> u64 {
        let digits = self.positions_at(index).zip(kinds);
        digits.fold(0, |group, ((_, position), (kinds, count))| {
            group * count + kinds[position]
        })
    }

    fn varied(&self) -> Vec<String> {
        let mut keys: Vec<String> = self.axes.iter().map(Axis::key).collect();
        let open = Size::left_open(&self.base.scenario).map(|size| size.flag().to_owned());
        keys.extend(open.filter(|flag| !keys.contains(flag)).collect::<Vec<_>>());
        keys
    }
}

/// The model and the settings that decide what is computed.
fn work_of(start: &Start) -> String {
    let settings = both((&start.scenario.settings, &start.options));
    let flags = axis::all_flags().filter(|flag| flag.changes_work);
    let values: Vec<_> = flags.map(|flag| &settings[flag.name]).collect();
    serde_json::json!([start.scenario.model, values]).to_string()
}

impl Simulator {
    /// Simulates every combination on rayon's threads. An impossible combination is a result with an `error`; a value
    /// that is wrong in any combination, such as an unknown device, is an error of the whole sweep.
    pub fn sweep(&self, sweep: &Sweep) -> Result<SweepReport> {
        self.sweep_watched(sweep, &Watch::none(), &|_, _| {})
    }

    /// Once stopped, it gives the combinations that are done. `on_report` gets each report as it comes, with its index.
    pub(crate) fn sweep_watched<R: Subject>(
        &self,
        sweep: &Sweep,
        watch: &Watch<'_>,
        on_report: &(dyn Fn(u64, &mut R) + Sync),
    ) -> Result<SweepReport<R>> {
        let ((combinations, indices), varied) = (sweep.indices()?, sweep.varied());
        ensure!(
            R::SERVES || !sweep.serves(),
            "this sweep varies a flag of a server",
            help("call `serve` for each value")
        );
        self.check_values(sweep)?;
        let kinds = (0..sweep.axes.len()).map(|position| self.kinds_of_work(sweep, position));
        let kinds = kinds.collect::<Result<Vec<_>>>()?;
        let simulate = |&index: &u64| {
            let mut result = self.combination(sweep, index, &varied, sweep.group_at(index, &kinds))?;
            result.report.iter_mut().for_each(|report| on_report(index, report));
            (watch.advance)(indices.len());
            Ok(result)
        };
        let done: Vec<_> = indices
            .par_iter()
            .filter(|_| !watch.is_stopped())
            .map(simulate)
            .collect();
        let mut results: Vec<SweepResult<R>> = done.into_iter().collect::<Result<_>>()?;
        // One complaint about every combination is not about the varied flags.
        if let [first, rest @ ..] = &results[..]
            && (first.error.is_some() && results.len() as u64 == combinations && !rest.is_empty())
            && rest.iter().all(|result| result.error == first.error)
        {
            R::evaluate(self, &self.start_with(sweep, &sweep.values_at(0))?)?;
        }
        frontier::mark(&mut results);
        Ok(SweepReport {
            format: FormatVersion::default(),
            varied,
            combinations,
            interrupted: watch.is_stopped(),
            results,
        })
    }

    /// Each combination reads the recipe anew, since its global batch and its types may follow the cluster.
    fn start_with(&self, sweep: &Sweep, values: &[&str]) -> Result<Start> {
        let (mut given, mut varied) = (sweep.base.clone(), Vec::new());
        for (axis, value) in sweep.axes.iter().zip(values) {
            axis.apply(value, &mut given)?;
            varied.extend((!Axis::is_default(value)).then(|| axis.key()));
        }
        let serves = sweep.serves();
        Start::new(self, &given.scenario, &given.options, Aim::Sweep { varied, serves })
    }

    /// Reads every value once, and every file that one names.
    fn check_values(&self, sweep: &Sweep) -> Result<()> {
        let check = |values: &[&str]| {
            let scenario = self.start_with(sweep, values)?.scenario;
            scenario.settings.check()?;
            self.sources.model_of(&scenario)?;
            let mut settings = scenario.settings;
            self.sources.cluster(&mut settings)?;
            settings
                .runtime
                .as_deref()
                .map(|spec| self.sources.profile(spec))
                .transpose()
                .map(drop)
        };
        let first = sweep.values_at(0);
        check(&first)?;
        for (position, axis) in sweep.axes.iter().enumerate() {
            let mut values = first.clone();
            for value in axis.values.iter().skip(1).take(Sweep::MOST_COMBINATIONS as usize) {
                values[position] = value;
                check(&values).at(|| format!("--vary {}", axis.key()))?;
            }
        }
        Ok(())
    }

    /// For each value of one axis, a number that those which do the same work share; and the count of those numbers.
    fn kinds_of_work(&self, sweep: &Sweep, position: usize) -> Result<(Vec<u64>, u64)> {
        let axis = &sweep.axes[position];
        if axis.changes_work() {
            let count = axis.values.len() as u64;
            return Ok(((0..count).collect(), count));
        }
        if !axis.names_recipes() {
            return Ok((vec![0; axis.values.len()], 1));
        }
        let (mut values, mut kinds, mut known) = (sweep.values_at(0), Vec::new(), FxHashMap::default());
        for value in &axis.values {
            values[position] = value;
            let next = known.len() as u64;
            kinds.push(*known.entry(work_of(&self.start_with(sweep, &values)?)).or_insert(next));
        }
        Ok((kinds, known.len() as u64))
    }

    fn combination<R: Subject>(
        &self,
        sweep: &Sweep,
        index: u64,
        varied: &[String],
        group: u64,
    ) -> Result<SweepResult<R>> {
        let given = sweep.values_at(index);
        let start = self.start_with(sweep, &given)?;
        let mut values: Vec<String> = given.into_iter().map(str::to_owned).collect();
        values.resize(varied.len(), "max".to_owned());
        let (args, report, error) = match R::evaluate(self, &start) {
            Ok((args, report)) => (args, Some(report), None),
            Err(error) => (start.service().args(), None, Some(error.one_line())),
        };
        if let Some(largest) = report.as_ref().and_then(R::found_size)
            && let Some(position) = varied.iter().position(|key| *key == largest.flag)
        {
            values[position] = largest.size.to_string();
        }
        Ok(SweepResult {
            index,
            values,
            args,
            group,
            frontier: false,
            report,
            error,
        })
    }
}
