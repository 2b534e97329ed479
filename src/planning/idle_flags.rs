//! Flags that were accepted, and changed nothing. Whether one matters hangs on the graph, the plan and the runtime
//! together, so the run is simply made again without it.

use crate::graph::DType;
use crate::report::{Report, ServingReport};
use crate::scenario::{AttentionKernel, Recompute, Scenario, Settings};
use crate::serving::Service;
use crate::simulator::{Simulation, Simulator};

/// Takes a flag away, and says whether it was there.
type Unset<T> = fn(&mut T) -> bool;

/// Those that matter only in some runs. Each that is given costs one more simulation.
const SOMETIMES_IDLE: &[(&str, Unset<Settings>)] = &[
    ("attention", |own| {
        own.attention
            .take_if(|kernel| *kernel == AttentionKernel::Flash)
            .is_some()
    }),
    ("channels-last", |own| std::mem::take(&mut own.channels_last)),
    ("fused-kernels", |own| own.fused_kernels.take().is_some()),
    ("host-memory", |own| own.host_memory.take().is_some()),
    ("in-place", |own| own.in_place.take().is_some()),
    ("memory-fraction", |own| own.memory_fraction.take().is_some()),
    ("network", |own| own.network.take().is_some()),
    ("order", |own| own.order.take().is_some()),
    ("overlap", |own| own.overlap.take().is_some()),
    ("per-node", |own| own.per_node.take().is_some()),
    ("precision", |own| {
        own.precision.take_if(|dtype| *dtype == DType::Tf32).is_some()
    }),
    ("recompute", |own| {
        own.recompute
            .take_if(|mode| matches!(mode, Recompute::Modules(_)))
            .is_some()
    }),
    ("routing", |own| own.routing.take().is_some()),
    ("step-sequences", |own| own.step_sequences.take().is_some()),
    ("step-tokens", |own| own.step_tokens.take().is_some()),
    ("streams", |own| own.streams.take().is_some()),
    ("workers", |own| own.workers.take().is_some()),
];

/// Likewise for a server.
const SOMETIMES_IDLE_IN_SERVERS: &[(&str, Unset<Service>)] = &[
    ("host-memory", |own| own.scenario.settings.host_memory.take().is_some()),
    ("network", |own| own.scenario.settings.network.take().is_some()),
    ("per-node", |own| own.scenario.settings.per_node.take().is_some()),
    ("percentile", |own| {
        !own.options.has_limits() && own.options.percentile.take().is_some()
    }),
    ("prefix-caching", |own| own.options.prefix_caching.take().is_some()),
    ("router", |own| own.options.router.take().is_some()),
    ("seed", |own| {
        !own.options.is_surely_random() && own.options.seed.take().is_some()
    }),
];

fn has_same_figures(a: &Report, b: &Report) -> bool {
    let memories = |report: &Report| -> Vec<(u64, Option<u64>)> {
        let places = report.devices.iter().chain(&report.hosts);
        places
            .map(|place| (place.required_bytes, place.capacity_bytes))
            .collect()
    };
    a.step_seconds == b.step_seconds && a.iterations == b.iterations && memories(a) == memories(b)
}

fn serves_alike(a: &ServingReport, b: &ServingReport) -> bool {
    let rates = |report: &ServingReport| [report.requests_per_second, report.capacity_requests_per_second];
    (a.fits, rates(a), a.memory, &a.first_token, &a.whole_request)
        == (b.fits, rates(b), b.memory, &b.first_token, &b.whole_request)
}

/// One warning for each flag that the user `typed`, and without which `asked` gives the same. A recipe's keys are left
/// alone, as they have other names there.
fn warnings<T: Clone>(
    flags: &[(&str, Unset<T>)],
    typed: &[&str],
    asked: &T,
    is_same: impl Fn(&T) -> bool,
) -> Vec<String> {
    let is_idle = |(flag, unset): &&(&str, Unset<T>)| {
        typed.contains(flag) && {
            let mut without = asked.clone();
            unset(&mut without) && is_same(&without)
        }
    };
    let idle = flags.iter().filter(is_idle);
    idle.map(|(flag, _)| format!("--{flag} changes neither the time nor the memory of this run"))
        .collect()
}

impl Simulator {
    /// About the `typed` flags of `scenario` that do nothing for its `run`. One that restates a default is fine.
    pub(super) fn idle_flags(&self, typed: &[&str], scenario: &Scenario, run: &Simulation) -> Vec<String> {
        warnings(SOMETIMES_IDLE, typed, &scenario.settings, |settings| {
            let without = Scenario {
                settings: settings.clone(),
                ..scenario.clone()
            };
            let is_same =
                |other: Simulation| other.resolved != run.resolved && has_same_figures(&other.report, &run.report);
            self.evaluate(&without).is_ok_and(is_same)
        })
    }

    /// Likewise for a server. One that has no room serves nothing, whatever its flags.
    pub(crate) fn idle_server_flags(&self, typed: &[&str], service: &Service, report: &ServingReport) -> Vec<String> {
        warnings(SOMETIMES_IDLE_IN_SERVERS, typed, service, |without| {
            let is_same = |other: ServingReport| other.scenario != report.scenario && serves_alike(&other, report);
            report.fits && self.serve(without).is_ok_and(is_same)
        })
    }
}
