//! The hardware and the software that a job runs on.

use crate::cache::Shared;
use crate::cluster::{Cluster, Mesh};
use crate::cost::{self, Estimator, KnownCosts, Pricer};
use crate::runtime::{EstimatorKind, Runtime};
use crate::schedule::ReadyOrder;
use crate::transform::Placement;
use crate::vela::PlannedTimes;

/// All that decides how long a given graph takes, and what memory it needs.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Target {
    pub cluster: Shared<Cluster>,
    pub runtime: Shared<Runtime>,
    pub mesh: Mesh,
    /// From `--costs`, with the name of their table.
    pub known: Shared<KnownCosts>,
    pub priorities: Vec<(String, i64)>,
    /// A library user's own, which replace the runtime's.
    pub estimator: Option<Shared<dyn Estimator>>,
    pub order: Option<Shared<dyn ReadyOrder>>,
}

impl Target {
    pub fn pricer<'a>(&'a self, placement: &'a Placement) -> Pricer<'a> {
        let built_in = match self.runtime.estimator {
            EstimatorKind::Calibrated if self.runtime.vela.is_some() => &PlannedTimes,
            kind => cost::built_in(kind),
        };
        Pricer {
            estimator: self.estimator.as_deref().unwrap_or(built_in),
            runtime: &self.runtime,
            cluster: &self.cluster,
            devices: &placement.devices,
            mesh: self.mesh,
            known: &self.known,
        }
    }
}
