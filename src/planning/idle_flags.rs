//! Flags that were accepted, and changed nothing. Whether one matters hangs on the graph, the plan and the runtime
//! together, so the run is simply made again without it.

use crate::graph::DType;
use crate::report::Report;
use crate::scenario::{Scenario, Settings};
use crate::simulator::{Simulation, Simulator};

/// Takes a flag away, and says whether it was there.
type Unset = fn(&mut Settings) -> bool;

/// Those that matter only in some runs. Each that is given costs one more simulation.
const SOMETIMES_IDLE: [(&str, Unset); 8] = [
    ("channels-last", |own| std::mem::take(&mut own.channels_last)),
    ("network", |own| own.network.take().is_some()),
    ("order", |own| own.order.take().is_some()),
    ("per-node", |own| own.per_node.take().is_some()),
    ("precision", |own| {
        own.precision.take_if(|dtype| *dtype == DType::Tf32).is_some()
    }),
    ("routing", |own| own.routing.take().is_some()),
    ("streams", |own| own.streams.take().is_some()),
    ("workers", |own| own.workers.take().is_some()),
];

fn has_same_figures(a: &Report, b: &Report) -> bool {
    let needs = |report: &Report| -> Vec<u64> {
        let places = report.devices.iter().chain(&report.hosts);
        places.map(|place| place.required_bytes).collect()
    };
    a.step_seconds == b.step_seconds && a.iterations == b.iterations && needs(a) == needs(b)
}

impl Simulator {
    /// One warning for each flag of `scenario` that does nothing for its `run`. One that restates a default is fine.
    pub(super) fn idle_flags(&self, scenario: &Scenario, run: &Simulation) -> Vec<String> {
        let is_idle = |(_, unset): &(&str, Unset)| {
            let mut without = scenario.clone();
            let is_same =
                |other: Simulation| other.resolved != run.resolved && has_same_figures(&other.report, &run.report);
            unset(&mut without.settings) && self.evaluate(&without).is_ok_and(is_same)
        };
        let idle = SOMETIMES_IDLE.into_iter().filter(is_idle);
        idle.map(|(flag, _)| format!("--{flag} changes neither the time nor the memory of this run"))
            .collect()
    }
}
