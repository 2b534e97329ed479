//! The full answer to one scenario.

use crate::error::Result;
use crate::report::Verdict;
use crate::scenario::Scenario;
use crate::simulator::{Simulation, Simulator};

impl Simulator {
    /// Answers a scenario, as `dryfit run` does. Bad input is an error; a plan that does not fit is a [`Verdict`],
    /// whose report has up to three fixes. A `batch` or `seq` of `max` becomes the largest that fits.
    pub fn simulate(&self, scenario: &Scenario) -> Result<Verdict> {
        self.run(scenario).map(Simulation::into_verdict)
    }

    /// Like [`Self::simulate`], and keeps the timeline for an [`Export`](crate::Export).
    pub fn run(&self, scenario: &Scenario) -> Result<Simulation> {
        let (scenario, mut simulation) = self.evaluate_sized(scenario)?;
        let idle = self.idle_flags(&scenario, &simulation);
        simulation.report.warnings.extend(idle);
        if !simulation.report.fits && !self.skips_fixes {
            simulation.report.fixes = self.fixes(&scenario, &simulation);
        }
        Ok(simulation)
    }
}
