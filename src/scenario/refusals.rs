//! Plans that can be simulated, but that their stack would not start.

use super::{Job, Method, Offload, Overlap, Schedule, Zero};
use crate::error::{Result, bail};
use crate::runtime::Rule;

impl Job {
    /// One warning for each of its stack's rules that the job breaks.
    pub fn refusals(&self) -> Vec<String> {
        let stack = self.resolved.runtime.as_deref().unwrap_or("the stack");
        let broken = self.rules().iter().filter(|&&rule| self.breaks(rule));
        broken
            .map(|rule| format!("{stack} would not start this: {}", rule.reason()))
            .collect()
    }

    /// For searches, which propose only what can be started.
    pub fn launchable(self) -> Result<Self> {
        match self.refusals().first() {
            Some(refusal) => bail!("{refusal}", help("change the plan, or choose another --runtime")),
            None => Ok(self),
        }
    }

    pub fn is_launchable(&self) -> bool {
        !self.rules().iter().any(|&rule| self.breaks(rule))
    }

    fn rules(&self) -> &[Rule] {
        self.scenario.refuses.unwrap_or(&self.target.runtime.refuses)
    }

    fn breaks(&self, rule: Rule) -> bool {
        let mesh = &self.target.mesh;
        let Some(training) = self.training() else {
            return rule == Rule::OtherVendors && self.device().entry.vendor() != "nvidia";
        };
        let architecture = self.model().architecture.as_ref();
        let labels = architecture.map(|architecture| architecture.labels).unwrap_or_default();
        let has_passes = self.global_batch.is_some_and(|global| {
            Some(global)
                != self
                    .variant
                    .binding
                    .sizes
                    .batch
                    .map(|batch| batch.saturating_mul(mesh.data))
        });
        let offloaded =
            [Offload::Optimizer, Offload::Gradients, Offload::Weights].map(|item| training.offload.has(item));
        match rule {
            Rule::OtherVendors => self.device().entry.vendor() != "nvidia",
            Rule::TensorParallelism => mesh.tensor > 1,
            Rule::Pipeline => mesh.pipeline > 1,
            Rule::ContextParallelism => mesh.context > 1,
            Rule::ExpertParallelism => mesh.expert > 1,
            Rule::Sharding => training.sharding > Zero::Off && mesh.ranks() > 1,
            Rule::ShardedPipeline => mesh.pipeline > 1 && training.sharding >= Zero::Gradients,
            Rule::Interleaving => training.virtual_stages > 1,
            Rule::SplitBackward => training.schedule.splits_backward(),
            Rule::DualPipe => training.schedule == Schedule::DualPipe,
            Rule::UnevenChunks => {
                let chunks = mesh.pipeline * training.virtual_stages;
                architecture.is_some_and(|own| !(0..=2).any(|ends| (own.layer_count() + ends).is_multiple_of(chunks)))
            }
            Rule::ExpertsWithoutSequenceParallelism => {
                labels.experts > 0 && mesh.tensor > 1 && !self.variant.sequence_parallel
            }
            Rule::QuantizedWeights => self.variant.types.weights.is_some_and(|dtype| dtype.is_narrow()),
            Rule::SplitQuantizedWeights => {
                self.breaks(Rule::QuantizedWeights) && mesh.tensor * mesh.pipeline * mesh.expert > 1
            }
            Rule::SplitFusedKernels => mesh.tensor > 1 && self.resolved.fused_kernels == Some(true),
            Rule::TensorWithExperts => mesh.tensor > 1 && mesh.expert > 1,
            Rule::ShardedQuantizedPairs => {
                training.method == Method::Dpo && self.breaks(Rule::QuantizedWeights) && self.breaks(Rule::Sharding)
            }
            Rule::OptimizerSharding => training.sharding == Zero::Optimizer && mesh.ranks() > 1,
            Rule::PartialOffload => {
                offloaded != [false; 3] && (offloaded != [true; 3] || training.sharding < Zero::Gradients)
            }
            Rule::OffloadBeyondStage => {
                let [optimizer, gradients, weights] = offloaded;
                (optimizer && training.sharding == Zero::Off)
                    || gradients != (optimizer && training.sharding >= Zero::Gradients)
                    || (weights && training.sharding < Zero::Weights)
            }
            Rule::OffloadedWeights => training.offload.has(Offload::Weights),
            Rule::EarlyUpdateOfPasses => training.overlap.has(Overlap::Optimizer) && has_passes,
        }
    }
}

#[cfg(test)]
mod tests {
    use crate::{Scenario, Simulator};

    #[test]
    fn a_plan_that_its_stack_refuses_is_answered_with_the_rule() {
        for (model, flags, refusal) in [
            ("llama-3-8b", "runtime=deepspeed pp=4 zero=3", Some("ZeRO")),
            ("llama-3-8b", "runtime=deepspeed pp=4 zero=1", None),
            ("llama-3-8b", "runtime=hf-trainer pp=2", Some("pipeline")),
            (
                "llama-3-70b",
                "runtime=megatron pp=4 virtual-stages=3 global-batch=8",
                Some("layers"),
            ),
            (
                "mixtral-8x7b",
                "runtime=megatron-core tp=2",
                Some("--sequence-parallel"),
            ),
            (
                "mixtral-8x7b",
                "runtime=megatron-core tp=2 sequence-parallel=true",
                None,
            ),
        ] {
            let flags = flags.split(' ').chain(["train=true", "cluster=8xh100-sxm", "seq=512"]);
            let with = |scenario: Scenario, (flag, value)| scenario.with(flag, value).unwrap();
            let scenario = flags
                .filter_map(|flag| flag.split_once('='))
                .fold(Scenario::new(model), with);
            let refusals = Simulator::new().job(&scenario).unwrap().refusals();
            assert_eq!(refusals.len(), usize::from(refusal.is_some()), "{scenario:?}");
            assert!(refusal.is_none_or(|word| refusals[0].contains(word)), "{refusals:?}");
        }
    }
}
