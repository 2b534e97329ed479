//! The errors and the coverage of runs that had no part in their own values or intervals.

use std::collections::{BTreeMap, BTreeSet};

use serde::Serialize;

use super::Known;
use super::record::{Residual, Trials};
use crate::cluster::median;
use crate::evidence::{Quantity, Record, Workload};
use crate::planning::calibration::Errors;

/// One measurement, in seconds or bytes.
#[derive(Debug, Clone, Serialize)]
pub struct Point {
    pub source: String,
    pub device: String,
    pub workload: Workload,
    pub quantity: Quantity,
    pub measured: f64,
    pub predicted: f64,
    pub low: f64,
    pub high: f64,
}

#[derive(Debug, Clone, Serialize)]
pub struct Score {
    /// A source, or a device.
    pub name: String,
    pub workload: Workload,
    pub quantity: Quantity,
    pub errors: Errors,
    /// The share of the runs within their intervals.
    pub inside: f64,
    /// The median of the root of an interval's high end over its low end, less 1.
    pub half_width: f64,
}

/// Of the runs that are known to have fitted, or not to have.
#[derive(Debug, Clone, Copy, Default, Serialize)]
pub struct Verdicts {
    pub runs: usize,
    pub wrong: usize,
    /// Those that were no close call.
    pub sure: usize,
    pub sure_and_wrong: usize,
}

fn point(residual: &Residual<'_>, record: &Record) -> Point {
    let Residual {
        known,
        quantity,
        measured,
        predicted,
        scale,
        ..
    } = *residual;
    let ratios = match quantity {
        Quantity::Memory => known.basis.training_memory_ratios(record),
        _ => known.basis.ratios(record, quantity),
    };
    Point {
        source: known.run.source.clone(),
        device: known.device().to_owned(),
        workload: known.basis.setup.workload,
        quantity,
        measured,
        predicted,
        low: predicted + scale * (ratios.low - 1.0),
        high: predicted + scale * (ratios.high - 1.0),
    }
}

pub(super) fn by_source(trials: &Trials<'_>) -> (Vec<Point>, Verdicts) {
    let Trials { runs, by_source, .. } = trials;
    let (mut points, mut verdicts) = (Vec::new(), Verdicts::default());
    for source in runs.iter().map(|known| &known.run.source).collect::<BTreeSet<_>>() {
        let record = trials.record(|known| known.run.source != *source);
        let own = by_source.iter().filter(|residual| residual.known.run.source == *source);
        points.extend(own.map(|residual| point(residual, &record)));
        for known in runs.iter().filter(|known| known.run.source == *source) {
            let Some((did_fit, mut report)) = known.run.did_fit.zip(known.report.clone()) else {
                continue;
            };
            report.add_memory_intervals(&record);
            let (is_wrong, is_sure) = (report.fits != did_fit, !report.close_call);
            verdicts.runs += 1;
            verdicts.wrong += usize::from(is_wrong);
            verdicts.sure += usize::from(is_sure);
            verdicts.sure_and_wrong += usize::from(is_sure && is_wrong);
        }
    }
    (points, verdicts)
}

pub(super) fn by_device(trials: &Trials<'_>) -> Vec<Point> {
    let Trials { runs, by_device, .. } = trials;
    let mut points = Vec::new();
    for device in runs.iter().map(Known::device).collect::<BTreeSet<_>>() {
        let record = trials.record(|known| known.device() != device);
        let own = by_device.iter().filter(|residual| residual.known.device() == device);
        points.extend(own.map(|residual| point(residual, &record)));
    }
    points
}

pub(super) fn summarize(points: &[Point], name_of: fn(&Point) -> &String) -> Vec<Score> {
    let mut groups = BTreeMap::<_, Vec<&Point>>::new();
    for point in points {
        groups
            .entry((point.workload, point.quantity, name_of(point)))
            .or_default()
            .push(point);
    }
    let score = |((workload, quantity, name), group): ((_, _, &String), Vec<&Point>)| {
        let inside = group
            .iter()
            .filter(|point| (point.low..=point.high).contains(&point.measured));
        Some(Score {
            name: name.clone(),
            workload,
            quantity,
            errors: Errors::of(group.iter().map(|point| point.predicted / point.measured))?,
            inside: inside.count() as f64 / group.len() as f64,
            half_width: median(group.iter().map(|point| (point.high / point.low).sqrt() - 1.0))?,
        })
    };
    groups.into_iter().filter_map(score).collect()
}
