//! What a sweep simulates for each combination: a run, or a server under load.

use crate::error::Result;
use crate::recipes::Start;
use crate::report::{Largest, Report, ServingReport, Swept};
use crate::simulator::Simulator;

pub trait Subject: Swept + Send + Sized {
    const SERVES: bool;

    /// The report, and the arguments that give it.
    fn evaluate(simulator: &Simulator, start: &Start) -> Result<(Vec<String>, Self)>;

    /// A size that was given as `max`.
    fn found_size(&self) -> Option<&Largest> {
        None
    }
}

impl Subject for Report {
    const SERVES: bool = false;

    fn evaluate(simulator: &Simulator, start: &Start) -> Result<(Vec<String>, Self)> {
        let (sized, simulation) = simulator.evaluate_sized(&start.scenario)?;
        let (args, mut report) = (sized.args(), simulation.report);
        start.finish(simulator, &args, &mut report);
        Ok((args, report))
    }

    fn found_size(&self) -> Option<&Largest> {
        self.largest.as_ref()
    }
}

impl Subject for ServingReport {
    const SERVES: bool = true;

    fn evaluate(simulator: &Simulator, start: &Start) -> Result<(Vec<String>, Self)> {
        let service = start.service();
        let (args, mut report) = (service.args(), simulator.serve(&service)?);
        start.finish_serving(simulator, &args, &mut report);
        Ok((args, report))
    }
}
