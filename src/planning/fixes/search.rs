//! Finds the mildest setting of some levers that fits, by simulating them.

use super::levers::{Change, Lever};
use crate::error::Result;
use crate::program::train::TrainingPlan;
use crate::report::{Fix, Report};
use crate::scenario::{Scenario, Settings};
use crate::simulator::{Simulation, Simulator};

pub struct Trials<'a> {
    simulator: &'a Simulator,
    base: &'a Scenario,
    tried: Vec<(Scenario, Trial)>,
}

/// The run of a plan that fits, nothing for one that does not, or why it cannot be built.
type Trial = Result<Option<Simulation>>;

fn try_out(simulator: &Simulator, scenario: &Scenario) -> Trial {
    // A bound spares most rejected training plans their timeline and the allocator's replay.
    let job = simulator.job(scenario)?.launchable()?;
    if let Some((training, room)) = job.training().zip(job.device().memory)
        && TrainingPlan::new(&simulator.compiler, &job, training)?.least_required_bytes(room) > room
    {
        return Ok(None);
    }
    Ok(Some(simulator.evaluate(scenario)?).filter(|simulation| simulation.report.fits))
}

/// A scenario that was simulated, and fits.
pub struct Found {
    pub fix: Fix,
    /// Work in a second.
    pub rate: f64,
}

impl Found {
    pub fn new(words: &str, scenario: &Scenario, report: &Report) -> Self {
        let fix = Fix {
            change: words.to_owned(),
            args: scenario.args(),
            launch: None,
            close_call: report.close_call,
            step_seconds: report.step_seconds,
            samples_per_second: report.samples_per_second,
            tokens_per_second: report.tokens_per_second,
            dollars_per_hour: report.dollars_per_hour,
            required_bytes: report.fullest_device().map_or(0, |device| device.required_bytes),
            capacity_bytes: report.fullest_device().and_then(|device| device.capacity_bytes),
        };
        Self {
            fix,
            rate: report.rate().0,
        }
    }
}

impl<'a> Trials<'a> {
    pub fn new(simulator: &'a Simulator, base: &'a Scenario) -> Self {
        Self {
            simulator,
            base,
            tried: Vec::new(),
        }
    }

    fn run(&mut self, changes: &[&Change]) -> (Scenario, &Trial) {
        let mut scenario = self.base.clone();
        changes.iter().for_each(|change| (change.edit)(&mut scenario.settings));
        let index = self
            .tried
            .iter()
            .position(|(known, _)| *known == scenario)
            .unwrap_or_else(|| {
                self.tried.push((scenario.clone(), try_out(self.simulator, &scenario)));
                self.tried.len() - 1
            });
        (scenario, &self.tried[index].1)
    }

    /// Whether these changes fit, if they can be built at all.
    fn fits(&mut self, changes: &[&Change]) -> Option<bool> {
        if changes.is_empty() {
            Some(false)
        } else {
            self.run(changes).1.as_ref().ok().map(Option::is_some)
        }
    }

    /// Pulls every lever all the way, and if that fits, eases each in turn as far as it can. Earlier levers are eased
    /// first, so they should be those that users mind most.
    pub fn mildest(&mut self, levers: &[Lever], rejected: &Settings) -> Option<Found> {
        let chosen = |depths: &[usize]| -> Vec<&Change> {
            levers
                .iter()
                .zip(depths)
                .filter_map(|(lever, depth)| lever.get(depth.checked_sub(1)?))
                .collect()
        };
        let mut depths: Vec<usize> = levers.iter().map(Vec::len).collect();
        // The first lever may reach beyond what the model allows, such as more stages than it has layers.
        loop {
            match self.fits(&chosen(&depths)) {
                Some(true) => break,
                None if depths[0] > 0 => depths[0] -= 1,
                _ => return None,
            }
        }
        for lever in 0..levers.len() {
            let mut too_mild = 0;
            while too_mild < depths[lever] {
                let mut milder = depths.clone();
                milder[lever] = (too_mild + depths[lever] - 1) / 2;
                match self.fits(&chosen(&milder)) {
                    Some(true) => depths = milder,
                    _ => too_mild = milder[lever] + 1,
                }
            }
        }
        let changes = chosen(&depths);
        let words = changes
            .iter()
            .map(|change| change.words.as_str())
            .collect::<Vec<_>>()
            .join(", ");
        let (scenario, trial) = self.run(&changes);
        let fitting = trial.as_ref().ok()?.as_ref()?;
        Some(Found::new(
            &(words + &side_effects(rejected, &fitting.resolved)),
            &scenario,
            &fitting.report,
        ))
    }
}

/// Names the default that moved along with the flags.
fn side_effects(before: &Settings, after: &Settings) -> String {
    let global_batch = after.global_batch.filter(|_| after.global_batch != before.global_batch);
    global_batch.map_or(String::new(), |size| format!(", which makes the global batch {size}"))
}
