//! What a search hands to the report of a plan that it has simulated.

use super::capacity::Saturations;
use super::deployment::{Deployment, Size};
use super::layout::Layout;
use super::measurement::Measurement;
use super::pool::Pool;
use super::scheduler::Rules;
use super::timer::Timer;
use crate::cluster::Route;

/// All that a simulation depends on, beside the load and its options.
#[derive(PartialEq)]
struct Conditions {
    size: Size,
    /// With the engines of each replica.
    pools: Vec<(Layout, u64, Rules, Timer)>,
    route: Option<Route>,
}

/// What a search has simulated of a size that meets the limits, so that its report need not do so again.
pub struct Findings {
    conditions: Conditions,
    saturations: Saturations,
    measured: Measurement,
}

impl Deployment<'_> {
    fn conditions(&self, size: Size) -> Conditions {
        let of_pool = |pool: &Pool| (pool.layout, pool.engines_per_replica, pool.rules, pool.timer.clone());
        Conditions {
            size,
            pools: self.pools().map(of_pool).collect(),
            route: self.route(size),
        }
    }

    /// Of a size that meets the limits, at lower rates too.
    pub fn findings(&self, size: Size, measured: Measurement) -> Findings {
        Findings {
            conditions: self.conditions(size),
            saturations: self.saturations.borrow().clone(),
            measured,
        }
    }

    /// Takes over the findings of another deployment, if its own simulations would give the same.
    pub(super) fn adopt(&self, findings: &Findings) -> Option<Measurement> {
        (findings.conditions == self.conditions(self.size())).then(|| {
            self.saturations.borrow_mut().extend(&findings.saturations);
            findings.measured.clone()
        })
    }
}
