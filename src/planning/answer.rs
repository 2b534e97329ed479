//! The full answer to one scenario.

use crate::error::Result;
use crate::recipes::{Aim, Start};
use crate::report::Verdict;
use crate::scenario::Scenario;
use crate::serving::Options;
use crate::simulator::{Simulation, Simulator};

impl Simulator {
    /// Answers a scenario, as `dryfit run` does. Bad input is an error; a plan that does not fit is a [`Verdict`],
    /// whose report has up to three fixes. A `batch` or `seq` of `max` becomes the largest that fits.
    pub fn simulate(&self, scenario: &Scenario) -> Result<Verdict> {
        self.run(scenario).map(Simulation::into_verdict)
    }

    /// One run's scenario, with the recipe that it names read in.
    pub(crate) fn start(&self, scenario: &Scenario) -> Result<Start> {
        Start::new(self, scenario, &Options::default(), Aim::Run)
    }

    /// Like [`Self::simulate`], and keeps the timeline for an [`Export`](crate::Export).
    pub fn run(&self, scenario: &Scenario) -> Result<Simulation> {
        let (typed, start) = (scenario.settings.given(), self.start(scenario)?);
        let (scenario, mut simulation) = self.evaluate_sized(&start.scenario)?;
        let idle = self.idle_flags(&typed, &scenario, &simulation);
        simulation.report.warnings.extend(idle);
        if !simulation.report.fits && !self.skips_fixes {
            simulation.report.fixes = self.fixes(&scenario, &simulation);
        }
        start.finish(self, &scenario.args(), &mut simulation.report);
        Ok(simulation)
    }
}
