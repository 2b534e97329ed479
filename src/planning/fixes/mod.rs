//! Small changes that make a rejected plan fit.
//!
//! They are tried in the order in which users would want them, until there are three: another plan for the same work
//! on the same devices, a smaller batch or length, narrower types, offload, and more or larger devices.

mod levers;
mod search;

use self::levers::{Lever, Levers};
use self::search::{Found, Trials};
use super::largest::Size;
use crate::report::Fix;
use crate::scenario::Scenario;
use crate::simulator::{Simulation, Simulator};
use crate::units::show;

const MOST_FIXES: usize = 3;
/// Cutting a length by more than this factor is no small change.
const MOST_SHORTENING: u64 = 8;
/// Nor is a plan that is this many times slower than the best one found.
const MOST_SLOWDOWN: f64 = 1.5;

struct Fixer<'a> {
    simulator: &'a Simulator,
    levers: Levers<'a>,
    search: Trials<'a>,
    fixes: Vec<Fix>,
}

impl Simulator {
    /// Up to three fixes for a scenario whose report is a rejection.
    pub(super) fn fixes(&self, scenario: &Scenario, rejected: &Simulation) -> Vec<Fix> {
        let mut scenario = scenario.clone();
        scenario.settings.nodes = false;
        let Simulation { report, resolved, .. } = rejected;
        // A fix keeps the samples of a step, whatever its passes and replicas.
        if scenario.settings.accumulate.take().is_some() {
            scenario.settings.global_batch = resolved.global_batch;
        }
        let (Ok(job), Some(device)) = (self.job(&scenario), report.fullest_device()) else {
            return Vec::new();
        };
        let levers = Levers {
            job: &job,
            resolved,
            report,
            device,
        };
        Fixer {
            simulator: self,
            levers,
            search: Trials::new(self, &scenario),
            fixes: Vec::new(),
        }
        .find()
    }
}

impl Fixer<'_> {
    fn find(mut self) -> Vec<Fix> {
        if self.levers.report.hosts.contains(self.levers.device) {
            self.offer(|fixer| fixer.mildest(&[fixer.levers.more_host_memory()]));
            return self.fixes;
        }
        let has_loss = self.offer(|fixer| fixer.mildest(&[fixer.levers.loss()]));
        let mut plans = self.other_plans().into_iter();
        let has_plan = self.offer(|_| plans.next()) || has_loss;
        let has_batch = self.offer(|fixer| fixer.smaller_batch(has_plan));
        self.offer(|_| plans.next());
        self.offer(|_| plans.next());
        let has_size = has_batch || self.offer(Self::longest_context);
        self.offer(|fixer| fixer.narrower_types(has_plan || has_size));
        self.offer(|fixer| if has_plan { None } else { fixer.offloaded() });
        self.offer(Self::larger_device);
        self.offer(|fixer| if has_plan { None } else { fixer.more_devices() });
        self.offer(|fixer| fixer.mildest(&[fixer.levers.more_capacity()]));
        if self.fixes.is_empty() {
            self.offer(Self::more_devices_for_less);
        }
        if self.fixes.is_empty() {
            self.offer(Self::another_cluster);
        }
        self.fixes
    }

    /// Looks for a fix only if there is room for one. Returns whether it was taken.
    fn offer(&mut self, find: impl FnOnce(&mut Self) -> Option<Found>) -> bool {
        let found = if self.fixes.len() < MOST_FIXES {
            find(self)
        } else {
            None
        };
        let new = found
            .map(|found| found.fix)
            .filter(|new| self.fixes.iter().all(|fix| fix.args != new.args));
        new.map(|fix| self.fixes.push(fix)).is_some()
    }

    fn mildest(&mut self, levers: &[Lever]) -> Option<Found> {
        self.search.mildest(levers, self.levers.resolved)
    }

    /// Plans that compute the same thing on the same devices: single changes and then pairs, each fastest first.
    fn other_plans(&mut self) -> Vec<Found> {
        let (levers, mesh) = (self.levers, self.levers.job.target.mesh);
        let zero = || levers.zero(mesh.data * mesh.context > 1);
        let singles = [
            levers.flash_attention(),
            levers.tighter_packing(),
            levers.leaner_order(),
            zero(),
            levers.sequence_parallel(),
            levers.recompute(),
            levers.expert_parallel(),
            levers.model_parallel(),
            levers.host_experts(),
            levers.host_layers(),
            levers.context_parallel(),
            levers.pipeline(),
        ];
        let mut plans = self.ranked(singles.map(|lever| vec![lever]), &[]);
        if let Some(passes) = levers.job.global_batch.and_then(|_| self.largest_batch()) {
            plans.insert(plans.partition_point(|plan| plan.rate > passes.rate), passes);
        }
        if levers.trains() && plans.len() < MOST_FIXES {
            let recipes = [
                vec![zero(), levers.recompute(), levers.loss()],
                vec![levers.model_parallel(), levers.recompute(), zero()],
                vec![levers.expert_parallel(), levers.recompute(), zero()],
            ];
            plans.extend(self.ranked(recipes, &plans));
        }
        let best = plans.iter().map(|plan| plan.rate).fold(0.0, f64::max);
        plans.retain(|plan| plan.rate * MOST_SLOWDOWN >= best);
        plans
    }

    /// What each recipe finds beyond the `known` plans, fastest first.
    fn ranked(&mut self, recipes: impl IntoIterator<Item = Vec<Lever>>, known: &[Found]) -> Vec<Found> {
        let mut plans: Vec<Found> = Vec::new();
        for found in recipes.into_iter().filter_map(|levers| self.mildest(&levers)) {
            if plans.iter().chain(known).all(|plan| plan.fix.args != found.fix.args) {
                plans.push(found);
            }
        }
        plans.sort_by(|a, b| b.rate.total_cmp(&a.rate));
        plans
    }

    /// The largest size that fits, where that is at least `least(size now)`.
    fn largest(&self, size: Size, least: fn(u64) -> u64, words: impl Fn(u64) -> String) -> Option<Found> {
        let Levers {
            job, resolved, device, ..
        } = self.levers;
        let now = size.of(resolved).filter(|&now| now > 1)?;
        // No size changes what the weights and the optimizer take.
        let lasting = device
            .memory
            .weights_bytes
            .saturating_add(device.memory.optimizer_bytes);
        if device.overfull_area().is_some() || Some(lasting) > device.capacity_bytes {
            return None;
        }
        let (scenario, simulation) = self.simulator.largest(&job.scenario, size, Some(now)).ok()?;
        let found = size
            .of(&simulation.resolved)
            .filter(|found| simulation.report.works() && (least(now)..now).contains(found))?;
        Some(Found::new(&words(found), &scenario, &simulation.report))
    }

    fn largest_batch(&mut self) -> Option<Found> {
        self.largest(Size::Batch, |_| 1, |batch| self.levers.batch_words(batch))
    }

    /// With a global batch, a smaller pass is one of the other plans. Where no batch fits as it is, others help.
    fn smaller_batch(&mut self, has_plan: bool) -> Option<Found> {
        let levers = self.levers;
        let alone = if levers.job.global_batch.is_none() {
            self.largest_batch()
        } else {
            None
        };
        if alone.is_some() || has_plan {
            return alone;
        }
        let zero = levers.zero(levers.job.target.mesh.data > 1);
        let help = if levers.trains() {
            levers.recompute()
        } else {
            levers.model_parallel()
        };
        self.mildest(&[levers.smaller_batch(), help, zero, levers.flash_attention()])
    }

    fn longest_context(&mut self) -> Option<Found> {
        let job = self.levers.job;
        let generates = job.generation().is_some();
        let size = if generates && job.scenario.settings.seq.is_none() {
            Size::Prompt
        } else {
            Size::Seq
        };
        let what = if generates { "prompt" } else { "sequence" };
        self.largest(
            size,
            |now| now / MOST_SHORTENING,
            |length| format!("shorten the {what} to {}", show::grouped(length)),
        )
    }

    /// A smaller batch may be part of this fix only while nothing else is on offer.
    fn narrower_types(&mut self, has_other: bool) -> Option<Found> {
        let levers = self.levers;
        let recipe = |with_batch: bool| {
            let batch = if with_batch {
                levers.smaller_batch()
            } else {
                Lever::new()
            };
            match levers.trains() {
                true => vec![
                    levers.quantized_weights(),
                    levers.adapters(),
                    batch,
                    levers.lean_optimizer(),
                    levers.recompute(),
                    levers.zero(levers.job.target.mesh.data > 1),
                    levers.half_precision(),
                ],
                false => vec![
                    levers.quantized_weights(),
                    batch,
                    levers.narrow_cache(),
                    levers.model_parallel(),
                    levers.half_precision(),
                ],
            }
        };
        self.mildest(&recipe(false))
            .or_else(|| if has_other { None } else { self.mildest(&recipe(true)) })
    }

    fn offloaded(&mut self) -> Option<Found> {
        let levers = self.levers;
        let zero = levers.zero(levers.job.target.mesh.data > 1);
        self.mildest(&[
            levers.offload_state(),
            levers.offload_activations(),
            levers.recompute(),
            zero,
        ])
    }

    fn larger_device(&mut self) -> Option<Found> {
        self.levers
            .larger_devices()
            .into_iter()
            .find_map(|change| self.mildest(&[vec![change]]))
    }

    fn more_devices(&mut self) -> Option<Found> {
        let levers = self.levers;
        let sharded = [levers.more_replicas(), levers.recompute(), levers.zero(true)];
        let split = [
            levers.more_devices(),
            levers.recompute(),
            levers.zero(levers.job.target.mesh.data > 1),
        ];
        self.mildest(&sharded).or_else(|| self.mildest(&split))
    }

    /// The last resort, for a model of which one layer is too much for such a device.
    fn another_cluster(&mut self) -> Option<Found> {
        let levers = self.levers;
        self.mildest(&[
            levers.clusters_of_the_largest(),
            levers.smaller_batch(),
            levers.recompute(),
            levers.zero(true),
        ])
    }

    /// Some tensors, such as the logits, stay too large however many devices there are.
    fn more_devices_for_less(&mut self) -> Option<Found> {
        let levers = self.levers;
        self.mildest(&[
            levers.more_devices(),
            levers.smaller_batch(),
            levers.recompute(),
            levers.zero(levers.job.target.mesh.data > 1),
            levers.flash_attention(),
        ])
    }
}
