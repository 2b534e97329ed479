//! A pass run again and again from cold: changing shapes, the end of the input, and injected faults.

use std::cell::LazyCell;
use std::path::Path;
use std::sync::Arc;

use super::forward::Forward;
use super::outcome::Outcome;
use super::pass::Pass;
use super::setup::Setup;
use crate::error::{Located, Result, ensure};
use crate::files::Table;
use crate::import::{Binding, Model};
use crate::names;
use crate::report::{Failure, FailureCause, Iteration};
use crate::schedule::{FailWhen, KernelCache, Timeline};
use crate::units::{Picos, show};

const MOST_ITERATIONS: u64 = 1_000_000;
const MOST_DISTINCT_ROWS: usize = 10_000;

/// One binding for each row of `--inputs`.
fn read_rows(path: &str, base: &Binding, model: &Model) -> Result<Vec<Binding>> {
    let table = Table::read(Path::new(path), &[])?;
    ensure!(
        table.rows().len() > 0,
        "{path} has no rows",
        help("give one row for each iteration")
    );
    // Binding builds the whole graph, and only a column of a named axis needs it.
    let named = LazyCell::new(|| {
        model
            .bind(base)
            .map(|bound| bound.facts.inputs.dims)
            .unwrap_or_default()
    });
    let spelled = |title: &String| {
        let own = named
            .keys()
            .find(|name| !named.contains_key(title) && name.eq_ignore_ascii_case(title));
        own.unwrap_or(title).clone()
    };
    // Pandas writes its index under no name.
    let columns = || {
        table
            .columns()
            .iter()
            .zip(table.titles())
            .filter(|(column, _)| !column.is_empty())
    };
    for (column, title) in columns() {
        let is_given = match column.as_str() {
            "batch" => base.sizes.batch.is_some(),
            "seq" => base.sizes.seq.is_some(),
            _ => base.sizes.dims.iter().any(|(name, _)| name.eq_ignore_ascii_case(title)),
        };
        ensure!(
            !is_given,
            "`{title}` is set both by a flag and by {path}",
            help("drop the flag, or the column")
        );
    }
    let bind = |row: crate::files::Row<'_>| {
        let mut binding = base.clone();
        for (column, title) in columns() {
            let (size, sizes) = (row.count(column)?, &mut binding.sizes);
            match column.as_str() {
                "batch" => sizes.batch = Some(size),
                "seq" => sizes.seq = Some(size),
                _ => sizes.dims.push((spelled(title), size)),
            }
        }
        Ok(binding)
    };
    table.rows().map(bind).collect()
}

fn inject(pass: &Pass, timeline: &Timeline, name: &str) -> Result<Failure> {
    let lifetimes = pass.lifetimes();
    let Some(at) = lifetimes.steps.iter().position(|step| step.node.answers_to(name)) else {
        return Err(
            names::unknown("node", name, lifetimes.steps.iter().map(|step| step.node.name.as_str())).at("--fail-at"),
        );
    };
    Ok(pass.dump(
        timeline,
        &lifetimes,
        at as u32,
        FailureCause::Injected,
        pass.setup.settings.fail_when.unwrap_or(FailWhen::Launch),
    ))
}

/// Reports the steady state of the pass; with `--inputs`, of the row that needs the most memory.
pub fn run(setup: &Arc<Setup>) -> Result<Outcome> {
    let settings = &setup.settings;
    let base = settings.binding(&setup.runtime);
    if settings.iterations.is_none() && settings.inputs.is_none() && settings.fail_iteration.is_none() {
        let pass = Forward::build(setup, &base)?;
        let injected = settings
            .fail_at
            .as_deref()
            .map(|name| inject(&pass.stages[0], &pass.stages[0].timeline, name))
            .transpose()?;
        let mut outcome = pass.into_outcome()?;
        outcome.report.failure = injected.or(outcome.report.failure);
        return Ok(outcome);
    }

    let rows = settings
        .inputs
        .as_deref()
        .map(|path| read_rows(path, &base, &setup.model))
        .transpose()?;
    let fails_in = settings.fail_at.as_ref().map(|_| settings.fail_iteration.unwrap_or(0));
    let available = rows.as_ref().map(|rows| rows.len() as u64);
    let wanted = settings
        .iterations
        .or(available)
        .or(fails_in.map(|index| index.saturating_add(1)))
        .unwrap_or(1);
    let count = wanted.min(available.unwrap_or(wanted));
    ensure!(
        count <= MOST_ITERATIONS,
        "{count} iterations are too many",
        help(
            "give at most {}; later ones take the steady time",
            show::grouped(MOST_ITERATIONS)
        )
    );
    ensure!(
        fails_in.is_none_or(|index| index < count),
        "--fail-iteration is past the last of {count} iterations",
        help("count from 0")
    );

    let mut steady = rustc_hash::FxHashMap::<&Binding, Picos>::default();
    let (mut kernels, mut largest) = (None, None::<(u64, Forward)>);
    let (mut completed, mut elapsed, mut failure) = (Vec::new(), Picos::ZERO, None);
    for index in 0..count {
        let binding = rows.as_ref().map_or(&base, |rows| &rows[index as usize]);
        let mut time = steady.get(binding).copied();
        if time.is_none() || fails_in == Some(index) {
            ensure!(
                steady.len() < MOST_DISTINCT_ROWS,
                "--inputs has more than {MOST_DISTINCT_ROWS} distinct rows",
                help("give a sample of them")
            );
            let forward = match &settings.inputs {
                Some(path) => Forward::build(setup, binding).at(|| format!("{path}, row {}", index + 1))?,
                None => Forward::build(setup, binding)?,
            };
            let pass = &forward.stages[0];
            let timeline =
                pass.schedule(kernels.get_or_insert_with(|| KernelCache::cold(forward.facts.inputs.is_open)))?;
            let (devices, exhausted) = pass.memory(&pass.lifetimes());
            let injected = settings
                .fail_at
                .as_deref()
                .filter(|_| fails_in == Some(index))
                .map(|name| inject(pass, &timeline, name));
            failure = exhausted.or(injected.transpose()?);
            steady.insert(binding, pass.timeline.duration());
            time = Some(timeline.duration());
            let required = devices.iter().map(|device| device.required_bytes).max().unwrap_or(0);
            largest = Some(
                largest
                    .filter(|&(most, _)| most >= required)
                    .unwrap_or((required, forward)),
            );
        }
        if let Some(failure) = &mut failure {
            failure.iteration = index;
            failure.failed_seconds += elapsed.seconds();
            failure.ended_seconds += elapsed.seconds();
            break;
        }
        elapsed += time.unwrap_or_default();
        completed.push(Iteration {
            seconds: time.unwrap_or_default().seconds(),
        });
    }
    let mut outcome = largest
        .map_or_else(|| Forward::build(setup, &base), |(_, pass)| Ok(pass))?
        .into_outcome()?;
    outcome.report.end_of_input = failure.is_none() && count < wanted;
    (outcome.report.iterations, outcome.report.failure) = (Some(completed), failure);
    Ok(outcome)
}
