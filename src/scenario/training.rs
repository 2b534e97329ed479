//! The choices of a training step, with their defaults.

use super::defaults::refuse_given;
use super::{
    AttentionKernel, Extent, Job, List, MasterWeights, Method, Offload, Optimizer, Overlap, Recompute, Scenario,
    Schedule, Settings, Sources, layout,
};
use crate::error::{Result, ensure};
use crate::graph::DType;
use crate::import::Model;
use crate::runtime::Runtime;

/// TRL's `num_generations`.
const DEFAULT_ROLLOUTS: u64 = 8;
/// An engine's weights may take this part of a device, beside the training state and its own cache.
const ENGINE_WEIGHT_SHARE: f64 = 0.4;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Training {
    pub method: Method,
    /// A sample is a pair under DPO, and a prompt with its rollouts under GRPO.
    pub sequences_per_sample: u64,
    pub optimizer: Optimizer,
    /// The optimizer works on copies in fp32, where the weights are narrower.
    pub has_master_weights: bool,
    /// `None` leaves it to the runtime.
    pub gradient_type: Option<DType>,
    pub recompute: Recompute,
    /// `None` is all.
    pub recomputed_layers: Option<u64>,
    pub offload: List<Offload>,
    pub overlap: List<Overlap>,
    pub sharding: Zero,
    /// The most ranks over which one tensor is sharded.
    pub shard_group: Option<u64>,
    pub schedule: Schedule,
    /// Chunks of one copy of the model on each stage.
    pub virtual_stages: u64,
}

/// The stages of ZeRO. Each shards what the one before does, and this too.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Zero {
    Off,
    Optimizer,
    Gradients,
    Weights,
}

impl Zero {
    /// By their numbers.
    pub const STAGES: [Self; 4] = [Self::Off, Self::Optimizer, Self::Gradients, Self::Weights];
}

impl Schedule {
    pub fn splits_backward(self) -> bool {
        match self {
            Self::OneForwardOneBackward | Self::Interleaved => false,
            Self::ZeroBubble | Self::ZeroBubbleDouble | Self::DualPipe => true,
        }
    }
}

impl Training {
    /// Within the backward pass, an offloaded optimizer is paged: its state comes to the device for the update.
    pub fn updates_on_host(&self) -> bool {
        self.offload.has(Offload::Optimizer) && !self.overlap.has(Overlap::Optimizer)
    }

    /// Fills in the defaults. `runtime` is the stack's profile.
    pub(super) fn of(
        settings: &mut Settings,
        model: &Model,
        runtime: &Runtime,
        warnings: &mut Vec<String>,
    ) -> Result<Self> {
        check(settings, model)?;
        let is_config = model.architecture.is_some();
        let usual_master = if is_config || settings.precision.is_some() {
            MasterWeights::Fp32
        } else {
            MasterWeights::None
        };
        let method = *settings.method.get_or_insert(Method::Sft);
        let schedule = schedule(settings)?;
        let usual_recompute = if settings.recompute_layers.is_some() {
            Recompute::Full
        } else {
            Recompute::None
        };
        let training = Self {
            method,
            sequences_per_sample: match method {
                Method::Sft => 1,
                Method::Dpo => 2,
                Method::Grpo => *settings.rollouts.get_or_insert(DEFAULT_ROLLOUTS),
            },
            optimizer: *settings.optimizer.get_or_insert(Optimizer::AdamW),
            has_master_weights: *settings.master_weights.get_or_insert(usual_master) == MasterWeights::Fp32,
            gradient_type: settings.gradient_precision,
            recompute: *settings.recompute.get_or_insert(usual_recompute),
            recomputed_layers: settings.recompute_layers,
            offload: *settings
                .offload
                .get_or_insert(runtime.offloads.iter().copied().collect()),
            overlap: *settings.overlap.get_or_insert(usual_overlap(runtime, schedule)),
            sharding: Zero::STAGES[*settings.zero.get_or_insert(0) as usize],
            shard_group: settings.shard_group,
            schedule,
            virtual_stages: *settings.virtual_stages.get_or_insert(1),
        };
        if training.updates_on_host() {
            refuse_given(
                &[("optimizer muon", training.optimizer == Optimizer::Muon)],
                "needs the update on the device",
                "take `optimizer` out of --offload",
            )?;
        }
        if settings.sequence_parallel && settings.tp <= Some(1) {
            let advice = "to split a long sequence over devices, use --cp";
            warnings.push(format!("--sequence-parallel does nothing without --tp; {advice}"));
        }
        if settings.shard_group.is_some() && training.sharding == Zero::Off {
            warnings.push("--shard-group does nothing without --zero".to_owned());
        }
        if is_config && settings.dims.is_empty() && settings.shapes.is_empty() {
            settings.batch.get_or_insert(Extent::Exactly(1));
        }
        Ok(training)
    }
}

fn check(settings: &Settings, model: &Model) -> Result<()> {
    ensure!(
        settings.weight_precision.is_none() || settings.lora.is_some(),
        "--weight-precision is for frozen weights",
        help("add --lora RANK to train adapters beside them, or drop --weight-precision")
    );
    ensure!(
        settings.precision.is_none_or(|dtype| dtype.is_float()),
        "training needs a floating-point --precision",
        help("choose bf16, fp16, fp8, tf32 or fp32")
    );
    ensure!(
        settings.recompute_layers.is_none() || settings.recompute != Some(Recompute::None),
        "--recompute-layers needs something to recompute",
        help("use --recompute full")
    );
    if !model
        .architecture
        .as_ref()
        .is_some_and(|architecture| architecture.is_decoder())
    {
        let flags = [("method", settings.method.is_some_and(|method| method != Method::Sft))];
        refuse_given(&flags, "is for a decoder's config", "pass the model's config.json")?;
    }
    if model.architecture.is_none() {
        let flags = [("recompute-layers", settings.recompute_layers.is_some())];
        refuse_given(&flags, "needs to know a model's layers", "pass its config.json")?;
    }
    if settings.method.is_some_and(|method| method != Method::Sft) {
        let flags = [
            ("dim", !settings.dims.is_empty()),
            ("shape", !settings.shapes.is_empty()),
        ];
        refuse_given(&flags, "cannot count pairs or prompts", "give --batch and --seq")?;
    }
    if settings.method != Some(Method::Grpo) {
        refuse_given(
            &[("rollouts", settings.rollouts.is_some())],
            "is for GRPO",
            "add --method grpo",
        )?;
    }
    ensure!(
        settings.tokens.is_none() || settings.samples.is_none(),
        "--tokens and --samples both give the size of the data",
        help("drop one of them")
    );
    if settings.tokens.or(settings.samples).is_none() {
        let flags = [
            ("epochs", settings.epochs.is_some()),
            ("mtbf", settings.mtbf.is_some()),
            ("storage", settings.storage.is_some()),
        ];
        refuse_given(&flags, "needs the size of the data", "add --samples or --tokens")?;
    }
    Ok(())
}

fn schedule(settings: &mut Settings) -> Result<Schedule> {
    let is_pipeline = settings.pp > Some(1);
    if settings.schedule == Some(Schedule::Interleaved) && is_pipeline {
        settings.virtual_stages.get_or_insert(2);
    }
    let has_chunks = settings.virtual_stages > Some(1);
    let usual = if has_chunks {
        Schedule::Interleaved
    } else {
        Schedule::OneForwardOneBackward
    };
    let schedule = *settings.schedule.get_or_insert(usual);
    ensure!(
        is_pipeline || schedule == usual,
        "--schedule {schedule} needs a pipeline",
        help("add --pp 2 or more")
    );
    ensure!(
        !has_chunks || schedule == Schedule::Interleaved,
        "--schedule {schedule} has no virtual stages",
        help("drop --virtual-stages, or use --schedule interleaved")
    );
    ensure!(
        schedule != Schedule::DualPipe || settings.pp.is_some_and(|stages| stages.is_multiple_of(2)),
        "DualPipe needs an even number of stages",
        help("--pp can be 2, 4, 6, and so on")
    );
    Ok(schedule)
}

/// DualPipe is there to hide the experts' traffic and the sends.
fn usual_overlap(runtime: &Runtime, schedule: Schedule) -> List<Overlap> {
    let is_dual = schedule == Schedule::DualPipe;
    let all = [
        (Overlap::Tensor, runtime.overlaps_tensor_traffic),
        (Overlap::Data, runtime.overlaps_gradients),
        (Overlap::Pipeline, runtime.overlaps_sends || is_dual),
        (Overlap::Expert, is_dual),
    ];
    all.into_iter()
        .filter(|&(_, is_hidden)| is_hidden)
        .map(|(kind, _)| kind)
        .collect()
}

/// The job of the engine that generates GRPO's samples, split over as few devices as hold its weights.
pub(super) fn rollouts(sources: &Sources, job: &Job) -> Result<Job> {
    let trained = &job.resolved;
    let bound = job.model().bind(&job.variant.binding)?;
    let length = bound.facts.inputs.seq.unwrap_or(2);
    let prompt = trained.prompt.unwrap_or(length / 2);
    ensure!(
        (1..length).contains(&prompt),
        "a prompt of {prompt} tokens leaves nothing of {length} to generate",
        help("--seq is a prompt and its completion together")
    );
    let labels = job
        .model()
        .architecture
        .as_ref()
        .map(|architecture| architecture.labels)
        .unwrap_or_default();
    let mesh = &job.target.mesh;
    let bytes = trained.weight_precision.unwrap_or(DType::Bf16).bytes(bound.weights().0);
    let room = job
        .device()
        .memory
        .map_or(f64::INFINITY, |bytes| bytes as f64 * ENGINE_WEIGHT_SHARE);
    let mut sizes = layout::tensor_sizes(&labels);
    sizes.retain(|&size| size >= mesh.tensor && mesh.ranks().is_multiple_of(size));
    let roomy = sizes.iter().find(|&&size| bytes as f64 / size as f64 <= room);
    let given = &job.scenario.settings;
    let settings = Settings {
        precision: given.precision,
        weight_precision: given.weight_precision,
        attention: Some(AttentionKernel::Flash),
        tp: roomy.or(sizes.last()).copied(),
        prompt: Some(prompt),
        output: Some(length - prompt),
        ..Settings::default().on_model_and_cluster_of(given)
    };
    Job::resolve(
        sources,
        &Scenario {
            settings,
            ..job.scenario.clone()
        },
    )
}
