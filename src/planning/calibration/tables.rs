//! Tables of kernels, with the device and the runtime that each row ran on.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;

use super::Errors;
use super::rows::{self, Layout};
use super::sample::{Call, Sample};
use crate::cluster::{Cluster, DeviceKind, Evidence, Measured};
use crate::error::{ErrorKind, Result, ensure, error};
use crate::files::{Row, Table};
use crate::graph::Guesses;
use crate::runtime::Runtime;
use crate::scenario::Settings;
use crate::simulator::Simulator;

/// No host cost: the times are the device's alone.
const DEFAULT_RUNTIME: &str = "graph";
/// No kernel is shorter, and none that anybody times is longer.
pub const SECONDS: std::ops::RangeInclusive<f64> = 1e-9..=1e4;

pub struct KernelTable {
    pub table: Table,
    layout: &'static Layout,
}

impl KernelTable {
    pub fn parse(text: &str, source: &str) -> Result<Self> {
        let expected: Vec<&str> = rows::known_columns().chain(["device", "seconds"]).collect();
        let table = Table::parse(text, source, &expected).map_err(|error| {
            if error.kind() == ErrorKind::NoHeader {
                error.with_help("docs/calibration.md lists the columns")
            } else {
                error
            }
        })?;
        let layout = rows::layout_of(&table)?;
        // Other columns are passed through, so a slip in an optional one would go unnoticed.
        let absent = || rows::OPTIONAL_COLUMNS.into_iter().filter(|column| !table.has(column));
        for column in table.columns() {
            if let Some(meant) = absent().find(|meant| meant.len() > 4 && strsim::osa_distance(column, meant) == 1) {
                return Err(
                    error!("there is no such column as `{column}`", help("did you mean `{meant}`?")).at(source),
                );
            }
        }
        if table.rows().len() == 0 {
            return Err(error!("the table has no rows", help("add one for each kernel")).at(source));
        }
        Ok(Self { table, layout })
    }

    /// The row's call; `--network` replaces its own network.
    fn call(&self, row: Row<'_>, settings: &Settings) -> Result<Call> {
        let mut call = (self.layout.read)(row)?;
        if let (Call::Collective { network, .. }, Some(given)) = (&mut call, settings.network) {
            *network = Some(given.0);
        }
        Ok(call)
    }

    pub fn sample(&self, row: Row<'_>, cluster: &Cluster, runtimes: &mut Runtimes<'_>) -> Result<Sample> {
        let (runtime, dispatch_seconds) = runtimes.of(row, cluster)?;
        let call = self.call(row, runtimes.settings)?;
        Ok(Sample {
            call,
            runtime,
            dispatch_seconds,
            measured_seconds: measured_seconds(row)?,
            weight: 1.0,
        })
    }
}

fn measured_seconds(row: Row<'_>) -> Result<f64> {
    let seconds = row.number("seconds")?;
    row.parse("seconds", |cell| {
        ensure!(
            SECONDS.contains(&seconds),
            "no kernel takes {cell} seconds",
            help("give the time of one call, in seconds")
        );
        Ok(seconds)
    })
}

/// The runtime of each row: `--runtime`, or else the one that the row names.
pub struct Runtimes<'a> {
    settings: &'a Settings,
    loaded: BTreeMap<String, (Runtime, Arc<Runtime>)>,
}

impl<'a> Runtimes<'a> {
    pub fn new(settings: &'a Settings) -> Self {
        Self {
            settings,
            loaded: BTreeMap::new(),
        }
    }

    /// The profile that prices a row's kernels, and the time of its dispatch.
    fn of(&mut self, row: Row<'_>, cluster: &Cluster) -> Result<(Arc<Runtime>, f64)> {
        let name = row.get("runtime").unwrap_or(DEFAULT_RUNTIME);
        if !self.loaded.contains_key(name) {
            let runtime = Simulator::new().runtime(&mut self.settings.clone(), name);
            let runtime = runtime.map_err(|error| {
                if self.settings.runtime.is_none() {
                    row.blame(error)
                } else {
                    error
                }
            })?;
            // A profile's speeds are relative to kernels that are timed alone, which these are.
            let plain = Runtime {
                estimator: runtime.estimator,
                ..Runtime::default()
            };
            self.loaded.insert(name.to_owned(), (runtime, Arc::new(plain)));
        }
        let (runtime, plain) = &self.loaded[name];
        let waking = if cluster.main().device.kind == DeviceKind::Cpu {
            0.0
        } else {
            runtime.wake_time.0.seconds()
        };
        Ok((plain.clone(), runtime.launch_time.0.seconds() + waking))
    }
}

/// The cluster that `settings` name, with only `evidence` behind its main device's constants.
pub fn cluster_with(settings: &Settings, evidence: Evidence) -> Result<Cluster> {
    let mut cluster = Simulator::new().cluster(&mut settings.clone())?;
    if evidence != Evidence::All {
        let main = cluster.main_index();
        let device = Arc::make_mut(&mut cluster.members[main].device);
        device.constants = device.entry.constants(device.kind, evidence);
        (device.entry.fitted, device.entry.spread) = (None, None);
    }
    Ok(cluster)
}

pub struct PricedTable {
    pub table: Table,
    /// One for each row.
    pub predicted_seconds: Vec<f64>,
    /// Over the rows that have `seconds`.
    pub errors: Option<Errors>,
    pub guesses: Guesses,
}

impl PricedTable {
    /// A row's cells, with the numbers that were read in their plain spelling.
    pub fn cells(&self, row: Row<'_>) -> Vec<String> {
        let plain = |(cell, column): (&str, &String)| {
            let is_size = column == "groups" || rows::known_columns().any(|known| known == column);
            let number = match column.as_str() {
                "seconds" if cell.contains(',') => row.number(column).map(|seconds| seconds.to_string()).ok(),
                _ => is_size
                    .then(|| row.count(column).ok())
                    .flatten()
                    .map(|size| size.to_string()),
            };
            number.unwrap_or_else(|| cell.to_owned())
        };
        row.cells().zip(self.table.columns()).map(plain).collect()
    }
}

/// Prices each row, on `--cluster` or else on the row's own device.
pub fn price_table(path: &Path, settings: &Settings, evidence: Evidence) -> Result<PricedTable> {
    let kernels = KernelTable::parse(&crate::files::read_text(path)?, &path.display().to_string())?;
    let (mut clusters, mut runtimes, mut guesses) = (BTreeMap::new(), Runtimes::new(settings), Guesses::default());
    if let Some(spec) = &settings.cluster {
        clusters.insert(spec.as_str(), cluster_with(settings, evidence)?);
    }
    let (mut predicted_seconds, mut ratios) = (Vec::new(), Vec::new());
    for row in kernels.table.rows() {
        let Some(spec) = settings.cluster.as_deref().or(row.get("device")) else {
            return Err(row.blame(error!(
                "the row names no device",
                help("fill in a column `device`, or give --cluster")
            )));
        };
        if !clusters.contains_key(spec) {
            let cluster = cluster_with(
                &Settings {
                    cluster: Some(spec.to_owned()),
                    ..settings.clone()
                },
                evidence,
            );
            clusters.insert(spec, cluster.map_err(|error| row.blame(error))?);
        }
        let (cluster, call) = (&clusters[spec], kernels.call(row, settings)?);
        let (runtime, dispatch) = runtimes.of(row, cluster)?;
        let seconds = dispatch + call.seconds(cluster, &runtime, runtime.estimator);
        if row.get("seconds").is_some() {
            ratios.push(seconds / measured_seconds(row)?);
        }
        predicted_seconds.push(seconds);
        guess_about(&call, cluster, settings, &mut guesses);
    }
    Ok(PricedTable {
        predicted_seconds,
        errors: Errors::of(ratios),
        guesses,
        table: kernels.table,
    })
}

fn guess_about(call: &Call, cluster: &Cluster, settings: &Settings, guesses: &mut Guesses) {
    let (device, kind) = (&cluster.main().device, call.kind());
    guesses.extend(&cluster.guesses);
    if device.entry.spread_of(kind).is_none() {
        guesses.add(
            &device.name,
            format!("its {kind} constants are borrowed, not measured; `dryfit calibrate` fits them"),
        );
    }
    if matches!(call, Call::Collective { span, .. } if span.ranks > span.nodes.saturating_mul(cluster.per_node())) {
        let usual = cluster.per_node();
        guesses.add(
            "nodes",
            format!("a node has {usual} devices, but rows with more are priced as if it had them"),
        );
    }
    match call {
        Call::Kernels(graph) if kind != Measured::MemoryBound => {
            graph
                .nodes
                .iter()
                .last()
                .into_iter()
                .for_each(|node| device.guess_type(graph.work(node).dtype, guesses));
        }
        Call::Collective {
            span, network: None, ..
        } if span.nodes > 1 && settings.network.is_none() => {
            let rate = crate::units::show::byte_rate(cluster.inter_node());
            guesses.add(
                "network",
                format!("nodes are taken to be linked at {rate} for each device; set --network"),
            );
        }
        _ => {}
    }
}
