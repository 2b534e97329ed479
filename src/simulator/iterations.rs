//! A pass run again and again from cold: changing shapes, the end of the input, and injected faults.

use std::cell::LazyCell;

use rustc_hash::FxHashMap;

use super::{Simulation, Simulator};
use crate::analysis::{MemoryVerdict, injected_failure};
use crate::compile::Key;
use crate::error::{Located, Result, ensure};
use crate::files::Table;
use crate::import::{Binding, Model};
use crate::machine::Trace;
use crate::machine::ledger::Ledger;
use crate::program::{Step, StepOutput, forward};
use crate::report::Iteration;
use crate::scenario::{Iterations, Job};
use crate::schedule::KernelCache;
use crate::units::{Picos, show};

const MOST_ITERATIONS: u64 = 1_000_000;
const MOST_DISTINCT_ROWS: usize = 10_000;

/// One binding for each row of `--inputs`.
fn read_rows(table: &Table, base: &Binding, model: &Model) -> Result<Vec<Binding>> {
    let path = table.source();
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

/// The steady state at one binding.
struct SteadyPass {
    output: StepOutput,
    trace: Trace,
}

impl Simulator {
    fn steady_pass(&self, job: &Job, binding: &Binding) -> Result<SteadyPass> {
        let mut key = Key::forward(job);
        key.variant.binding = binding.clone();
        let Step { program, output } = forward::step(job, &self.compiler.compile(&key)?)?;
        Ok(SteadyPass {
            output,
            trace: Trace::of(program)?,
        })
    }

    /// Reports the steady state of a forward pass; with `--inputs`, of the row that needs the most memory.
    pub(super) fn iterate(&self, job: &Job, iterations: &Iterations) -> Result<Simulation> {
        let fault = iterations.fault.as_ref();
        if iterations.count.is_some()
            || iterations.inputs.is_some()
            || fault.is_some_and(|fault| fault.iteration.is_some())
        {
            return self.iterate_from_cold(job, iterations);
        }
        let Step { program, output } = Step::of(&self.compiler, job)?;
        let trace = Trace::of(program)?;
        let timeline = &output.compiled.segments[0].blocks[0].timeline;
        let injected = fault.map_or(Ok(None), |fault| injected_failure(&trace, timeline, fault))?;
        let mut simulation = Simulation::of(job, &output, trace)?;
        simulation.report.failure = injected.or(simulation.report.failure);
        Ok(simulation)
    }

    fn iterate_from_cold(&self, job: &Job, iterations: &Iterations) -> Result<Simulation> {
        let base = &job.variant.binding;
        let read = |name: &String| read_rows(&self.sources.table(name, &[])?, base, job.model());
        let rows = iterations.inputs.as_ref().map(read).transpose()?;
        let fails_in = iterations.fault.as_ref().map(|fault| fault.iteration.unwrap_or(0));
        let available = rows.as_ref().map(|rows| rows.len() as u64);
        let wanted = iterations
            .count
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

        let mut steady_times = FxHashMap::<&Binding, Picos>::default();
        let mut kernels = None;
        let mut fullest: Option<(u64, SteadyPass)> = None;
        let mut completed = Vec::new();
        let mut elapsed = Picos::ZERO;
        let mut failure = None;
        for index in 0..count {
            let binding = rows.as_ref().map_or(base, |rows| &rows[index as usize]);
            let fault = iterations.fault.as_ref().filter(|_| fails_in == Some(index));
            let time = match steady_times.get(binding) {
                Some(&time) if fault.is_none() => time,
                _ => {
                    ensure!(
                        steady_times.len() < MOST_DISTINCT_ROWS,
                        "--inputs has more than {MOST_DISTINCT_ROWS} distinct rows",
                        help("give a sample of them")
                    );
                    let pass = match &iterations.inputs {
                        Some(path) => self
                            .steady_pass(job, binding)
                            .at(|| format!("{path}, row {}", index + 1))?,
                        None => self.steady_pass(job, binding)?,
                    };
                    let compiled = &pass.output.compiled;
                    let kernels = kernels.get_or_insert_with(|| KernelCache::cold(compiled.facts.inputs.is_open));
                    let cold = compiled.site.schedule(&compiled.segments[0].graph, kernels)?;
                    let memory = MemoryVerdict::of(job, &pass.trace, &Ledger::new(&pass.trace.program, false))?;
                    let injected = fault.map_or(Ok(None), |fault| injected_failure(&pass.trace, &cold, fault))?;
                    failure = memory.failure.or(injected);
                    steady_times.insert(binding, pass.trace.duration);
                    let required = memory
                        .devices
                        .iter()
                        .map(|device| device.required_bytes)
                        .max()
                        .unwrap_or(0);
                    fullest = fullest.filter(|&(most, _)| most >= required).or(Some((required, pass)));
                    cold.duration()
                }
            };
            if let Some(failure) = &mut failure {
                failure.iteration = index;
                failure.failed_seconds += elapsed.seconds();
                failure.ended_seconds += elapsed.seconds();
                break;
            }
            elapsed += time;
            completed.push(Iteration {
                seconds: time.seconds(),
            });
        }
        let pass = fullest.map_or_else(|| self.steady_pass(job, base), |(_, pass)| Ok(pass))?;
        let mut simulation = Simulation::of(job, &pass.output, pass.trace)?;
        simulation.report.end_of_input = failure.is_none() && count < wanted;
        simulation.report.iterations = Some(completed);
        simulation.report.failure = failure;
        Ok(simulation)
    }
}
