//! Fits a device's constants to timed kernels.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::sync::Arc;

use super::fit::{Parameter, fit};
use super::profiles::{self, Profiles};
use super::sample::Sample;
use super::tables::{KernelTable, Runtimes, cluster_with};
use super::{Comparison, Errors, Fitted, Moved};
use crate::cluster::{Cluster, ClusterFile, Constant, Device, DeviceKind, Evidence, Measured, Unit, median};
use crate::error::{Located, Result, ensure, error};
use crate::scenario::Settings;
use crate::units::{Share, show};
use crate::{files, names};

/// Fewer different kernels than this tell neither a floor from a rate, nor anything about the errors.
const LEAST_KERNELS: usize = 8;
/// When more than this share of the kernels beat the data sheet, the data sheet is wrong.
const MOST_FASTER: f64 = 0.05;
/// Twice the widest spread in the catalogue: beyond it, suspect the timings.
const MOST_USUAL_SPREAD: f64 = 1.1;
/// No repeated timing is steadier.
const LEAST_SPREAD: f64 = 0.05;

/// Fits the main device of `--cluster` to kernel tables and profiles. `models` are those of the onnxruntime profiles.
pub fn calibrate_device(
    paths: &[PathBuf],
    models: &[String],
    settings: &Settings,
    evidence: Evidence,
) -> Result<Fitted> {
    let mut base = cluster_with(settings, evidence)?;
    // The file keeps a network only if the user described one.
    base.network = Cluster::from_spec(settings.cluster.as_deref().unwrap_or("host"))?.network;
    let (mut tables, mut profiles) = (Vec::new(), Profiles::new(&base, settings, models));
    for path in paths {
        let (bytes, source) = (files::map(path)?, path.display().to_string());
        match profiles::is_profile(&bytes) {
            true => profiles.read(&bytes).at(|| &source)?,
            false => tables.push(KernelTable::parse(&files::decode(&bytes).at(|| &source)?, &source)?),
        }
    }
    let (mut samples, mut warnings) = profiles.finish()?;
    let name = add_rows(&tables, &base, settings, &mut samples, &mut warnings)?;
    let is_built_in = settings.cluster.as_deref().and_then(Cluster::file_in).is_none();
    if let Some(name) = name.filter(|_| is_built_in && base.members.len() == 1) {
        let entry = &mut main_device(&mut base).entry;
        if let Some(old) = entry.name.replace(name.clone()).filter(|old| names::fold(old) != name) {
            // Timings say nothing about these.
            (entry.price_per_hour, entry.price_date, entry.reports_as) = Default::default();
            entry.unconfirmed.get_or_insert_default().push("memory".to_owned());
            warnings.push(format!(
                "{name} gets the memory and links of {old}, and no price; edit them in the file"
            ));
        }
    }
    fit_samples(base, &samples, warnings)
}

/// Takes the rows of the one device that the tables name, or else those of the base. Returns that name.
fn add_rows(
    tables: &[KernelTable],
    base: &Cluster,
    settings: &Settings,
    samples: &mut Vec<Sample>,
    warnings: &mut Vec<String>,
) -> Result<Option<String>> {
    let rows = || {
        tables
            .iter()
            .flat_map(|kernels| kernels.table.rows().map(move |row| (kernels, row)))
    };
    let named: BTreeSet<String> = rows()
        .filter_map(|(_, row)| row.get("device"))
        .map(names::fold)
        .collect();
    let own = names::fold(&base.main().device.name);
    let wanted = if named.len() > 1 { Some(&own) } else { named.first() };
    if named.len() > 1 {
        let listed = named.iter().take(12).cloned().collect::<Vec<_>>().join(", ");
        ensure!(
            named.contains(&own),
            "the rows are of several devices ({listed}), and none is `{own}`",
            help("keep the rows of one device")
        );
        warnings.push(format!("the rows are of several devices; only those of {own} are used"));
    }
    tables
        .iter()
        .try_for_each(|kernels| kernels.table.require(&["seconds"]))?;
    let mut runtimes = Runtimes::new(settings);
    for (kernels, row) in
        rows().filter(|(_, row)| row.get("device").is_none_or(|name| Some(&names::fold(name)) == wanted))
    {
        samples.push(kernels.sample(row, base, &mut runtimes)?);
    }
    Ok(wanted.cloned())
}

fn main_device(cluster: &mut Cluster) -> &mut Device {
    let main = cluster.main_index();
    Arc::make_mut(&mut cluster.members[main].device)
}

fn fit_samples(base: Cluster, samples: &[Sample], mut warnings: Vec<String>) -> Result<Fitted> {
    let device = base.main().device.clone();
    let ratios = |cluster: &Cluster| samples.iter().map(|sample| sample.ratio(cluster)).collect::<Vec<_>>();
    let before = ratios(&base);
    let faster = screen(samples, &before, &base)?;
    // A CPU's data sheet leaves out its caches, and is often itself a guess.
    let may_exceed = faster > MOST_FASTER || device.kind == DeviceKind::Cpu;
    if faster > MOST_FASTER && device.kind != DeviceKind::Cpu {
        warnings.push(format!(
            "{} of the kernels beat the data sheet of {}; check its `peak` and `bandwidth`, \
            and that the timing waited for the device",
            show::percent(faster),
            device.name
        ));
    }

    let constants: Vec<Constant> = Constant::ALL
        .iter()
        .copied()
        .filter(|&constant| device.constants[constant] > 0.0)
        .collect();
    let parameter = |&constant: &Constant| {
        let (start, (low, high)) = (device.constants[constant], constant.unit().range());
        let high = if constant.unit() == Unit::Fraction && !may_exceed {
            start.max(1.0)
        } else {
            high
        };
        Parameter {
            name: constant.key(),
            start,
            low,
            high,
        }
    };
    let parameters: Vec<Parameter> = constants.iter().map(parameter).collect();
    let found = fit(&parameters, |values| {
        let mut cluster = base.clone();
        let trial = &mut main_device(&mut cluster).constants;
        constants
            .iter()
            .zip(values)
            .for_each(|(&constant, &value)| trial[constant] = value);
        Ok(samples
            .iter()
            .map(|sample| sample.weight * sample.ratio(&cluster).ln())
            .collect())
    })?;

    let (mut cluster, mut moved) = (base, Vec::new());
    for index in (0..constants.len()).filter(|&index| found.informed[index]) {
        let (change, device) = (
            Moved::new(&parameters[index], found.values[index]),
            main_device(&mut cluster),
        );
        device.constants[constants[index]] = change.after;
        device
            .entry
            .fitted
            .get_or_insert_default()
            .insert(change.name.to_owned(), change.after);
        moved.push(change);
    }
    let after = ratios(&cluster);
    let left = weighted_error(samples.iter().zip(&after), 0.5);
    ensure!(
        left < 0.6,
        "even after fitting, half of the times are missed by {} or more",
        show::percent(left),
        help("check that the rows come from one device and one way of timing, and that each size is in its column")
    );

    let mut kinds = BTreeMap::<Measured, Vec<usize>>::new();
    samples
        .iter()
        .enumerate()
        .for_each(|(index, sample)| kinds.entry(sample.call.kind()).or_default().push(index));
    let mut errors = Vec::new();
    for (kind, rows) in kinds {
        let of = |ratios: &[f64]| Errors::of(rows.iter().map(|&row| ratios[row]));
        errors.extend(of(&before).zip(of(&after)).map(|(before, after)| Comparison {
            kind: kind.to_string(),
            before,
            after,
        }));
        if rows.len() < LEAST_KERNELS {
            warnings.push(format!(
                "{} {kind} kernels are too few to tell their errors; that kind does not count as measured",
                rows.len()
            ));
            continue;
        }
        // The fewer the rows, the more a fit flatters them.
        let seen = weighted_error(rows.iter().map(|&row| (&samples[row], &after[row])), 0.9);
        if seen > MOST_USUAL_SPREAD {
            warnings.push(format!(
                "one in ten {kind} kernels is still missed by {} or more; if other programs \
                shared the device, time them again",
                show::percent(seen)
            ));
        }
        let spread = (seen * (1.0 + LEAST_KERNELS as f64 / rows.len() as f64)).clamp(LEAST_SPREAD, 100.0);
        main_device(&mut cluster)
            .entry
            .spread
            .get_or_insert_default()
            .insert(kind, Share((spread * 100.0).round() / 100.0));
    }
    let text = format!(
        "# Written by `dryfit calibrate`. Use it with --cluster.\n{}",
        ClusterFile::describing(&cluster).to_toml()?
    );
    Ok(Fitted {
        name: device.entry.name.clone().unwrap_or_default(),
        text,
        moved,
        errors,
        warnings,
    })
}

/// By how much the longer of the two times exceeds the shorter, at this quantile of the samples' weight.
fn weighted_error<'a>(ratios: impl Iterator<Item = (&'a Sample, &'a f64)>, quantile: f64) -> f64 {
    let mut errors: Vec<(f64, f64)> = ratios
        .map(|(sample, ratio)| (ratio.max(ratio.recip()) - 1.0, sample.weight))
        .collect();
    errors.sort_by(|a, b| a.0.total_cmp(&b.0));
    let mut left = quantile * errors.iter().map(|(_, weight)| weight).sum::<f64>();
    let is_reached = |(_, weight): &&(f64, f64)| {
        left -= weight;
        left <= 0.0
    };
    errors.iter().find(is_reached).map_or(0.0, |(error, _)| *error)
}

/// Refuses timings that no constants could explain. Returns the share of them that beat the data sheet.
fn screen(samples: &[Sample], ratios: &[f64], base: &Cluster) -> Result<f64> {
    let name = &base.main().device.name;
    let ideals: Vec<f64> = samples.iter().map(|sample| sample.ideal_seconds(base)).collect();
    let different = ideals
        .iter()
        .map(|ideal| ideal.to_bits())
        .collect::<BTreeSet<_>>()
        .len();
    ensure!(
        different >= LEAST_KERNELS,
        "{different} different kernels are too few to fit a device",
        help(
            "time at least {LEAST_KERNELS}, and better 20 of each kind, from small to large; \
                python/tools/time_kernels.py does"
        )
    );

    let speeds: Vec<f64> = samples
        .iter()
        .zip(&ideals)
        .map(|(sample, ideal)| ideal / sample.measured_seconds)
        .collect();
    let typical = |numbers: &[f64]| median(numbers.iter().copied()).ok_or_else(|| error!("there are no kernels"));
    let (speed, ratio) = (typical(&speeds)?, typical(ratios)?);
    ensure!(
        speed < 8.0 && ratio < 30.0,
        "the times are {} times shorter than {name} could manage",
        show::rounded(ratio),
        help("give seconds, wait for the device before stopping the clock, or start from a faster --cluster")
    );
    ensure!(
        ratio > 0.01,
        "the times are {} times longer than expected of {name}",
        show::rounded(ratio.recip()),
        help("give seconds for one call, not milliseconds or a sum, or start from a slower --cluster")
    );

    // Where the expected times differ widely, the measured ones must rise with them.
    let logs: Vec<(f64, f64)> = samples
        .iter()
        .zip(ratios)
        .map(|(sample, ratio)| ((ratio * sample.measured_seconds).ln(), sample.measured_seconds.ln()))
        .collect();
    let mean = |of: &dyn Fn(&(f64, f64)) -> f64| logs.iter().map(of).sum::<f64>() / logs.len() as f64;
    let (expected, measured) = (mean(&|pair| pair.0), mean(&|pair| pair.1));
    let variance = mean(&|pair| (pair.0 - expected).powi(2));
    ensure!(
        variance < 1.0 || mean(&|pair| (pair.0 - expected) * (pair.1 - measured)) > 0.25 * variance,
        "the times do not grow with the sizes of the kernels",
        help("wait for the device before stopping the clock, and check that each time is in its own row")
    );
    Ok(speeds.iter().filter(|&&speed| speed > 1.0).count() as f64 / speeds.len() as f64)
}
