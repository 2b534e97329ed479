//! A finished run: its report, and the trace that exports unroll.

use std::path::PathBuf;
use std::sync::Arc;

use crate::analysis;
use crate::cluster::{Device, Mesh};
use crate::error::Result;
use crate::machine::{Replay, Trace};
use crate::program::StepOutput;
use crate::report::{Report, Verdict};
use crate::scenario::{Job, Settings};

/// A report, with what [`Export`](crate::Export) needs to draw the run.
pub struct Simulation {
    pub(crate) report: Report,
    /// Every setting as it was resolved.
    pub(crate) resolved: Settings,
    pub(crate) mesh: Mesh,
    /// The main one.
    pub(crate) device: Arc<Device>,
    /// Sizes and channels are to be exported as Grappler would.
    pub(crate) parity: bool,
    /// The files that it was made from.
    pub(crate) files: Vec<PathBuf>,
    pub(crate) replay: Box<dyn Replay>,
}

impl std::fmt::Debug for Simulation {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Simulation")
            .field("report", &self.report)
            .finish_non_exhaustive()
    }
}

impl Simulation {
    pub(super) fn of(job: &Job, output: &StepOutput, trace: Trace) -> Result<Self> {
        let (report, resolved) = analysis::report(job, output, &trace)?;
        Ok(Self {
            report,
            resolved,
            mesh: job.target.mesh,
            device: output.compiled.site.placement.devices[0].clone(),
            parity: job.target.runtime.parity,
            files: job
                .scenario
                .files()
                .into_iter()
                .chain(job.model().path.clone())
                .collect(),
            replay: Box::new(trace),
        })
    }

    /// The figures.
    pub fn report(&self) -> &Report {
        &self.report
    }

    /// The figures, as a verdict.
    pub fn into_verdict(self) -> Verdict {
        self.report.into()
    }
}
