//! What an inference engine makes of its options on one device: the limits of a step, and its share of the memory.

use super::defaults::refuse_given;
use super::{Extent, Settings, Sources, Workload, defaults};
use crate::cluster::{Cluster, Mesh};
use crate::error::{Result, ensure};
use crate::import::Model;
use crate::runtime::{MemoryRule, Runtime};
use crate::units::{Share, show};

pub const MOST_STEP_TOKENS: u64 = 1 << 20;
const USUAL_STEP_SEQUENCES: u64 = 256;
const USUAL_FRACTION: f64 = 0.9;

#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Engine {
    pub step_tokens: u64,
    pub step_sequences: u64,
    /// As its own option has it.
    pub memory_fraction: f64,
    /// The first layers that the host keeps whole, and those whose experts it keeps.
    pub host_layers: u64,
    pub host_experts: u64,
    /// The share of its fraction that it really takes on this device.
    kept_share: f64,
    rule: MemoryRule,
    margin: u64,
    transient_margin: f64,
}

/// What one device holds before any cache.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Footprint {
    pub weights: u64,
    /// At the peak of the largest step.
    pub transient: u64,
    /// Workspaces, captured graphs and communication buffers.
    pub libraries: u64,
    /// It is taken before an engine looks at the memory.
    pub driver: u64,
}

impl Footprint {
    pub fn bytes(&self) -> u64 {
        [self.transient, self.libraries, self.driver]
            .into_iter()
            .fold(self.weights, u64::saturating_add)
    }
}

impl Engine {
    /// Fills in the settings that a server decides.
    pub(super) fn resolve(
        settings: &mut Settings,
        workload: &Workload,
        model: &Model,
        cluster: &Cluster,
        runtime: &Runtime,
        mesh: &Mesh,
    ) -> Result<Self> {
        check(settings, workload)?;
        let device = &cluster.main().device;
        let [host_layers, host_experts] = host_split(settings, model, cluster, runtime)?;
        let budget = runtime
            .step_budgets
            .iter()
            .rfind(|budget| budget.applies_to(&device.name, device.memory));
        let own_tokens = Some(runtime.step_tokens).filter(|&tokens| tokens <= MOST_STEP_TOKENS);
        let step_tokens = settings
            .step_tokens
            .or(own_tokens)
            .or(budget.map(|budget| budget.tokens));
        let step_tokens = step_tokens.unwrap_or(runtime.step_tokens);
        let step_sequences = settings
            .step_sequences
            .or(runtime.step_sequences)
            .or(budget.map(|budget| budget.sequences));
        let usual_fraction = match (runtime.memory_rule, &runtime.static_reserve, device.memory) {
            (MemoryRule::Static, Some(reserve), Some(memory)) => {
                let ranks = mesh.tensor.max(mesh.expert) * mesh.pipeline;
                reserve.fraction(memory, step_tokens.min(MOST_STEP_TOKENS), ranks)
            }
            _ => USUAL_FRACTION,
        };
        let is_rocm = device.entry.is_amd();
        let context = settings
            .max_model_len
            .or(model.architecture.as_ref().and_then(|own| own.position_limit));
        let has_workspace = is_rocm && context > runtime.rocm_share_context;
        let engine = Self {
            step_tokens,
            step_sequences: step_sequences.unwrap_or(USUAL_STEP_SEQUENCES),
            memory_fraction: settings
                .memory_fraction
                .or(runtime.memory_fraction)
                .map_or(usual_fraction, |share| share.0),
            host_layers,
            host_experts,
            kept_share: if has_workspace {
                runtime.rocm_memory_share.0
            } else {
                1.0
            },
            rule: runtime.memory_rule,
            margin: if is_rocm {
                runtime.rocm_memory_margin
            } else {
                runtime.memory_margin
            }
            .0,
            transient_margin: runtime.transient_margin.0,
        };
        if matches!(workload, Workload::Generate(_)) && runtime.is_paged() {
            settings.step_tokens = Some(step_tokens).filter(|&tokens| tokens <= MOST_STEP_TOKENS);
            settings.step_sequences = Some(engine.step_sequences);
            settings.memory_fraction = Some(Share(engine.memory_fraction));
        }
        Ok(engine)
    }

    /// All that must physically be there beside the cache.
    fn physical(&self, model: &Footprint) -> f64 {
        model.bytes() as f64 + (self.transient_margin * model.transient as f64).max(self.margin as f64)
    }

    /// The bytes that become cache. Below 0, the model is too large by as much.
    pub fn room(&self, model: &Footprint, capacity: u64) -> f64 {
        let (capacity, fraction) = (capacity as f64, self.memory_fraction * self.kept_share);
        let free = capacity - self.physical(model);
        free.min(match self.rule {
            MemoryRule::Total => fraction * capacity - (model.bytes() - model.driver) as f64,
            MemoryRule::Free => fraction * free,
            MemoryRule::Static => {
                fraction * (capacity - (model.driver + model.libraries) as f64) - model.weights as f64
            }
        })
    }

    /// The smallest device on which these options leave so much cache.
    pub fn least_capacity(&self, model: &Footprint, cache: u64) -> u64 {
        let (cache, fraction) = (cache as f64, self.memory_fraction * self.kept_share);
        let by_rule = match self.rule {
            MemoryRule::Total => ((model.bytes() - model.driver) as f64 + cache) / fraction,
            MemoryRule::Free => self.physical(model) + cache / fraction,
            MemoryRule::Static => (model.weights as f64 + cache) / fraction + (model.driver + model.libraries) as f64,
        };
        by_rule.max(self.physical(model) + cache).ceil() as u64
    }
}

/// Whether the runtime that would generate with this model splits it by layers.
pub fn splits_layers(sources: &Sources, model: &Model, cluster: &Cluster, settings: &Settings) -> Result<bool> {
    let usual = defaults::generating_runtime(settings, model, &cluster.main().device);
    Ok(sources
        .profile(settings.runtime.as_deref().unwrap_or(usual))?
        .splits_layers)
}

/// Under a runtime that splits a model by layers, all devices are one pipeline unless a plan is given.
pub fn split_by_layers(sources: &Sources, model: &Model, cluster: &Cluster, settings: &mut Settings) -> Result<()> {
    let Some(architecture) = model
        .architecture
        .as_ref()
        .filter(|own| own.is_decoder() && !settings.train)
    else {
        return Ok(());
    };
    let devices = cluster.main().count;
    let is_open =
        settings.tp.or(settings.pp).or(settings.ep).is_none() && (2..=architecture.layer_count()).contains(&devices);
    if is_open && splits_layers(sources, model, cluster, settings)? {
        settings.pp = Some(devices);
    }
    Ok(())
}

/// The layers that the host keeps whole, and those whose experts it keeps.
fn host_split(settings: &Settings, model: &Model, cluster: &Cluster, runtime: &Runtime) -> Result<[u64; 2]> {
    let flags = [
        ("gpu-layers", settings.gpu_layers.is_some()),
        ("cpu-experts", settings.cpu_experts.is_some()),
    ];
    let splits = runtime.splits_layers && !settings.train;
    let Some(architecture) = model.architecture.as_ref().filter(|own| own.is_decoder() && splits) else {
        refuse_given(
            &flags,
            "is for generating with llama.cpp",
            "add --runtime llama-cpp, or drop it",
        )?;
        return Ok([0, 0]);
    };
    ensure!(
        settings.cpu_experts.unwrap_or(0) == 0 || architecture.labels.experts > 0,
        "the model has no experts to keep on the host",
        help("drop --cpu-experts, and use --gpu-layers")
    );
    // The output counts as a layer, and is the first to go to the GPU.
    let layers = architecture.layer_count();
    let whole = settings
        .gpu_layers
        .and_then(Extent::exact)
        .map_or(0, |kept| (layers + 1).saturating_sub(kept));
    let split = [whole, settings.cpu_experts.unwrap_or(0)].map(|count| count.min(layers));
    ensure!(
        split == [0, 0] || !cluster.host().is_unified,
        "{} works in its host's memory, so moving layers there frees nothing",
        cluster.main().device.name,
        help("drop --gpu-layers and --cpu-experts")
    );
    Ok(split)
}

fn check(settings: &Settings, workload: &Workload) -> Result<()> {
    let counts = [
        ("step-tokens", settings.step_tokens, MOST_STEP_TOKENS),
        ("step-sequences", settings.step_sequences, 1 << 30),
        ("max-model-len", settings.max_model_len, 1 << 30),
    ];
    let Workload::Generate(generation) = workload else {
        let [tokens, sequences, length] = counts.map(|(flag, count, _)| (flag, count.is_some()));
        let flags = [
            tokens,
            sequences,
            length,
            ("memory-fraction", settings.memory_fraction.is_some()),
        ];
        return refuse_given(&flags, "is for generating with a decoder's config", "drop it");
    };
    for (flag, count, most) in counts {
        ensure!(
            count.is_none_or(|count| (1..=most).contains(&count)),
            "--{flag} is out of range",
            help("give from 1 to {}", show::grouped(most))
        );
    }
    ensure!(
        settings
            .memory_fraction
            .is_none_or(|share| share.0 > 0.0 && share.0 <= 1.0),
        "--memory-fraction must lie above 0% and up to 100%"
    );
    let length = generation.prompt + generation.output;
    ensure!(
        settings.max_model_len.is_none_or(|most| length <= most),
        "a request of {} tokens is beyond --max-model-len",
        show::grouped(length),
        help("raise it, or shorten the prompt and the output")
    );
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    const MODEL: Footprint = Footprint {
        weights: 500,
        transient: 100,
        libraries: 30,
        driver: 20,
    };

    #[test]
    fn each_rule_takes_its_own_fraction() {
        for (rule, memory_fraction, room) in [
            (MemoryRule::Total, 0.75, 750.0 - 630.0),
            // The margin is half of the transient bytes.
            (MemoryRule::Total, 1.0, 1000.0 - 650.0 - 50.0),
            (MemoryRule::Free, 0.75, 0.75 * 300.0),
            (MemoryRule::Static, 0.75, 0.75 * 950.0 - 500.0),
        ] {
            let engine = Engine {
                step_tokens: 1,
                step_sequences: 1,
                memory_fraction,
                host_layers: 0,
                host_experts: 0,
                kept_share: 1.0,
                rule,
                margin: 10,
                transient_margin: 0.5,
            };
            assert_eq!(engine.room(&MODEL, 1000), room);
            assert!(engine.least_capacity(&MODEL, room as u64).abs_diff(1000) <= 1, "{rule}");
        }
    }
}
