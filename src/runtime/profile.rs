//! The keys of a runtime profile.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::{
    Allocator, Balance, CacheCells, EstimatorKind, Executor, Fusion, Logits, LossKind, MemoryRule, NarrowWeights,
    Offload, Order, Rule, Sharder, StaticReserve, StepBudget, VelaStrategy, Views,
};
use crate::error::{Result, ensure};
use crate::evidence::Setup;
use crate::units::{ByteSize, Duration, Picos, Share};

pub const MOST_LANES: u64 = 256;

/// Where the constants of a profile that `dryfit calibrate` wrote came from.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Calibration {
    pub files: Vec<String>,
    pub runs: usize,
    /// The keys that moved.
    pub fitted: Vec<String>,
    /// `spread` holds for runs like these.
    pub setups: Vec<Setup>,
}

/// `docs/runtimes.md` explains each key.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Runtime {
    pub format: u64,
    pub base: Option<String>,
    pub description: String,
    /// It was asked for at a release, and lists none.
    #[serde(skip)]
    pub passes_over_release: bool,
    /// The built-in profile whose measured runs speak for it.
    #[serde(skip)]
    pub stack: Option<String>,
    /// The names of those that it uses, by key.
    #[serde(skip)]
    pub fitted_values: BTreeMap<String, String>,

    /// Reproduce TensorFlow's VirtualCluster, defects included.
    pub parity: bool,
    pub estimator: EstimatorKind,

    pub recover_idioms: bool,
    pub fusion: Fusion,
    pub views: Views,
    /// The graph is compiled for an Ethos-U, with this strategy.
    pub vela: Option<VelaStrategy>,
    /// On a GPU, convolutions run channels last whatever the model says.
    pub channels_last: bool,
    /// On a GPU, a convolution's bias is added by a second kernel.
    pub separate_bias: bool,
    /// Quantized weights are widened by a kernel of their own before each product of more than one row.
    pub separate_widening: bool,

    pub executor: Executor,
    pub order: Order,
    pub streams: u64,
    pub workers: u64,
    pub collective_stream: bool,
    /// A chain may be launched once its parents are, without waiting for them to finish.
    pub launch_ahead: bool,
    /// Host time to launch one kernel.
    pub launch_time: Duration,
    /// What one call shows beyond `launch_time` when it is timed alone, on a device that has to wake up for it.
    pub wake_time: Duration,
    /// Host time for an op that launches nothing.
    pub view_time: Duration,
    /// Host time before the first launch of a pass.
    pub pass_time: Duration,
    pub shape_time: Duration,
    /// Host time to compile one kernel for shapes that it has not seen.
    pub compile_time: Duration,
    pub callback_time: Duration,

    /// The speed of this stack's kernels beside those that the devices were calibrated on.
    pub product_speed: f64,
    pub attention_speed: f64,
    pub memory_speed: f64,
    /// For the products of routed experts, on top of `product_speed`.
    pub expert_speed: f64,
    /// Likewise for a training step's products of 8 bits or fewer.
    pub narrow_product_speed: f64,
    /// The host reads the router's counts, and then launches each expert's product by itself.
    pub expert_launch_time: Duration,
    /// What a kernel takes beyond its arithmetic or its traffic, as a multiple of the calibrated time. It is below 1
    /// where a kernel starts while the last one drains.
    pub kernel_overhead: f64,
    pub collective_speed: f64,
    /// The time of an empty collective, as a multiple of the calibrated one.
    pub collective_latency: f64,
    /// The same, outright, for a stack whose own all-reduce reads its peers' memory in one hop. It needs a fast link
    /// within one node, or just two ranks. 0 is a stack without one.
    pub direct_reduce_time: Duration,
    /// How far nine in ten measured steps lie from the prediction, where whole runs were measured.
    pub spread: Option<Share>,
    pub calibration: Option<Calibration>,

    pub allocator: Allocator,
    pub alignment: ByteSize,
    pub in_place: bool,
    /// The caller keeps the inputs alive for the whole pass.
    pub holds_inputs: bool,
    /// Recurrent kernels take their scratch buffers from the arena.
    pub kernel_scratch: bool,
    /// The arena also holds the structures of TensorFlow Lite Micro's interpreter.
    pub persistent_arena: bool,
    /// Library workspaces and the like, on an accelerator.
    pub reserve: ByteSize,
    /// PyTorch's `max_split_size_mb`.
    pub max_split_size: Option<ByteSize>,
    /// Communication buffers, when a plan has more than one device.
    pub network_reserve: ByteSize,

    /// Host time once in each optimizer step.
    pub step_time: Duration,
    /// One kernel updates the weights, with no temporary.
    pub fused_optimizer: bool,
    /// Under mixed precision, gradients are kept and reduced in fp32.
    pub fp32_gradients: bool,
    /// Gradient buffers exist all the time, and are not made anew in each step.
    pub preallocates_gradients: bool,
    /// A product adds its weight's gradient to that buffer by itself.
    pub fuses_accumulation: bool,
    /// Data parallelism copies the gradients into buckets of its own.
    pub copies_gradients: bool,
    /// Under mixed precision, the narrow weights are casts that exist only during the passes.
    pub casts_weights: bool,
    /// Gradients are reduced in buckets during the backward pass, not after it.
    pub overlaps_gradients: bool,
    pub bucket_size: ByteSize,
    /// The part of an overlapped collective's time that the kernels beside it lose.
    pub overlap_loss: Share,
    /// A stage goes on computing while its result is sent.
    pub overlaps_sends: bool,
    /// The collectives of tensor parallelism run beside the products that they belong to.
    pub overlaps_tensor_traffic: bool,
    pub sharder: Sharder,
    /// Sharded gradients travel in the compute type, although they are kept in fp32.
    pub narrow_reduction: bool,
    /// The default of `--offload`.
    pub offloads: Vec<Offload>,
    /// The kinds of plan that it does not start.
    pub refuses: Vec<Rule>,
    pub stage_balance: Balance,
    /// Attention's values are a view, which keeps the whole of a joint projection alive.
    pub keeps_projections: bool,
    /// The allocator reuses a gathered tensor only when the device has caught up with the host.
    pub defers_frees: bool,
    /// Where kernels are fused, so is a config's gated activation.
    pub fused_gates: bool,
    /// Cross-entropy is one kernel each way, with one wide copy of the logits.
    pub fused_loss: bool,
    /// The default of `--loss`, where `fused_loss` does not say it.
    pub loss: Option<LossKind>,
    pub logits: Logits,
    /// The default of `--lora-dropout`.
    pub lora_dropout: Share,
    /// The router's weights are applied with the experts' activation, so their answers need not be saved.
    pub weighs_activations: bool,
    /// The default of `--fused-kernels`, where `fusion` does not say it.
    pub fused_kernels: Option<bool>,
    /// Where there is `fusion`, a config's sibling projections are one product.
    pub joins_projections: bool,
    /// Adapters are the PEFT library's: in fp32, with casts around them.
    pub peft_adapters: bool,
    /// nf4 reaches the routed experts.
    pub quantizes_experts: bool,
    /// A checkpoint reruns only what the gradients read.
    pub stops_recompute_early: bool,
    pub narrow_weights: NarrowWeights,
    /// An fp8 cast takes its scale from earlier steps.
    pub delayed_scaling: bool,
    /// Context parallelism passes keys round a ring, and does not gather them.
    pub ring_context: bool,
    /// A token goes once to each node that has one of its experts.
    pub dispatches_by_node: bool,
    /// Where products are narrow, tokens travel to their experts in fp8.
    pub narrow_dispatch: bool,
    /// Under learned routing, the standard deviation of a rank's tokens over their mean.
    pub routing_spread: Share,
    /// The default of `--multi-token`.
    pub trains_prediction_layers: bool,
    /// Its only fused attention is FlashAttention, so on a GPU before Ampere it writes out the scores.
    pub needs_flash_attention: bool,

    /// Decode steps replay a captured graph, and launch nothing one by one.
    pub captures_decode: bool,
    /// A config that names float32 runs in 16 bits, unless `--precision` is given.
    pub narrows_fp32: bool,
    /// Decoding has kernels of its own, for few rows and long caches. These speeds replace the general ones.
    pub decode_product_speed: f64,
    pub decode_attention_speed: f64,
    /// Products of up to this many rows run on ordinary lanes, one row after another.
    pub vector_rows: u64,
    /// It picks the fastest library for each product of 8 bits or fewer, which so does as well as one of 16.
    pub tunes_narrow_products: bool,
    /// In generation, how much likelier a token is to choose an expert once another has: the correlation of the two.
    pub routing_affinity: Share,
    /// Attention is one kernel by default.
    pub fuses_attention: bool,
    /// Host time in each step of generation. Where scheduling overlaps the device, a much longer step hides it.
    pub schedule_time: Duration,
    /// The same for each sequence in the step: sampling, detokenizing, bookkeeping.
    pub sequence_time: Duration,
    /// From a request's arrival until the scheduler can see it.
    pub admit_time: Duration,
    /// The same for each token of its prompt: tokenizing and hashing.
    pub token_time: Duration,
    /// What a router that consults its replicas adds to a request's way.
    pub route_time: Duration,
    /// Attention replicas that all decode hold their prompts for up to this many steps, until each has one.
    pub balancing_steps: u64,
    /// The most tokens in one step; longer prompts are cut into chunks.
    pub step_tokens: u64,
    /// That is its default. Otherwise it rejects them unless it is told to.
    pub chunks_prompts: bool,
    /// The most sequences in one step of serving.
    pub step_sequences: Option<u64>,
    /// Those two by device, where they are not set. The last that applies holds.
    pub step_budgets: Vec<StepBudget>,
    /// A step with prompts replays captured graphs too, up to this many tokens.
    pub captured_tokens: u64,
    /// The cache is allocated in pages of this many tokens.
    pub page_tokens: u64,
    /// llama.cpp's ways: its types, its rounding of the cache, and room for the logits of a whole step.
    pub ggml: bool,
    /// The default of a server's own option. Absent: what its rule works out, or else 90%.
    pub memory_fraction: Option<Share>,
    pub memory_rule: MemoryRule,
    pub static_reserve: Option<StaticReserve>,
    /// It leaves this much of a device free, or this share of its largest step's activations if that is more.
    pub memory_margin: ByteSize,
    pub transient_margin: Share,
    /// On an AMD GPU: that margin, and the share of its fraction that it takes for a context beyond so many tokens.
    pub rocm_memory_margin: ByteSize,
    pub rocm_memory_share: Share,
    pub rocm_share_context: Option<u64>,
    /// What sampling holds at its peak, for each logit.
    pub sampler_bytes: u64,
    /// Layers with a sliding window get cache for this share of the other layers' tokens. Absent: for their window.
    pub window_share: Option<Share>,
    /// It does not start unless its cache holds the longest request that it accepts.
    pub needs_whole_context: bool,
    pub caches_prefixes: bool,
    /// Host time for each pass of a drafter.
    pub draft_time: Duration,
    /// Host time to pass a request from the prefill pool to the decode pool.
    pub handover_time: Duration,
    /// Several devices hold one model, split by layers, and work one after another.
    pub splits_layers: bool,
    /// The devices of these vendors were calibrated on this very stack, so its speeds do not apply to them.
    pub native_to: Vec<String>,
    /// Prompts share steps with decoding sequences. Otherwise prompts go first, and decoding waits.
    pub mixes_prefill: bool,
    /// A server admits a request once its prompt fits, and evicts one when the cache runs out. Otherwise it waits until
    /// the whole request fits.
    pub preempts: bool,
    /// A server forms the next batch while the device runs this one, so a new request waits one step more.
    pub overlaps_scheduling: bool,
    /// Vector operations to widen one quantized weight.
    pub dequantize_flops: f64,
}

impl Default for Runtime {
    fn default() -> Self {
        Self {
            format: 1,
            base: None,
            description: String::new(),
            passes_over_release: false,
            stack: None,
            fitted_values: BTreeMap::new(),
            parity: false,
            estimator: EstimatorKind::Calibrated,
            recover_idioms: false,
            fusion: Fusion::None,
            views: Views::Contiguous,
            vela: None,
            channels_last: false,
            separate_bias: false,
            separate_widening: false,
            executor: Executor::Direct,
            order: Order::FirstReady,
            streams: 1,
            workers: 1,
            collective_stream: true,
            launch_ahead: true,
            launch_time: Duration::default(),
            wake_time: Duration::default(),
            view_time: Duration::default(),
            pass_time: Duration::default(),
            shape_time: Duration::default(),
            compile_time: Duration::default(),
            callback_time: Duration::default(),
            product_speed: 1.0,
            attention_speed: 1.0,
            memory_speed: 1.0,
            expert_speed: 1.0,
            narrow_product_speed: 1.0,
            expert_launch_time: Duration::default(),
            kernel_overhead: 1.0,
            collective_speed: 1.0,
            collective_latency: 1.0,
            direct_reduce_time: Duration::default(),
            spread: None,
            calibration: None,
            allocator: Allocator::Ideal,
            alignment: ByteSize(1),
            in_place: false,
            holds_inputs: false,
            kernel_scratch: false,
            persistent_arena: false,
            reserve: ByteSize(0),
            max_split_size: None,
            network_reserve: ByteSize(0),
            step_time: Duration::default(),
            fused_optimizer: false,
            fp32_gradients: true,
            preallocates_gradients: false,
            fuses_accumulation: false,
            copies_gradients: false,
            casts_weights: false,
            overlaps_gradients: true,
            bucket_size: ByteSize(25 << 20),
            overlap_loss: Share(0.0),
            overlaps_sends: false,
            overlaps_tensor_traffic: false,
            sharder: Sharder::Megatron,
            narrow_reduction: false,
            offloads: Vec::new(),
            refuses: Vec::new(),
            stage_balance: Balance::Time,
            keeps_projections: false,
            defers_frees: false,
            fused_gates: true,
            fused_loss: false,
            loss: None,
            logits: Logits::Wide,
            lora_dropout: Share(0.0),
            weighs_activations: false,
            fused_kernels: None,
            joins_projections: true,
            peft_adapters: false,
            quantizes_experts: true,
            stops_recompute_early: false,
            narrow_weights: NarrowWeights::Cast,
            delayed_scaling: false,
            ring_context: false,
            dispatches_by_node: false,
            narrow_dispatch: false,
            routing_spread: Share(0.2),
            trains_prediction_layers: false,
            needs_flash_attention: false,
            captures_decode: false,
            narrows_fp32: false,
            decode_product_speed: 1.0,
            decode_attention_speed: 1.0,
            vector_rows: 0,
            tunes_narrow_products: false,
            routing_affinity: Share(0.0),
            fuses_attention: true,
            token_time: Duration::default(),
            route_time: Duration::default(),
            balancing_steps: 0,
            schedule_time: Duration::default(),
            sequence_time: Duration::default(),
            admit_time: Duration::default(),
            step_tokens: 1 << 30,
            chunks_prompts: true,
            step_sequences: None,
            step_budgets: Vec::new(),
            captured_tokens: 0,
            page_tokens: 1,
            ggml: false,
            memory_fraction: None,
            memory_rule: MemoryRule::Total,
            static_reserve: None,
            memory_margin: ByteSize(0),
            transient_margin: Share(0.0),
            rocm_memory_margin: ByteSize(0),
            rocm_memory_share: Share(1.0),
            rocm_share_context: None,
            sampler_bytes: 0,
            window_share: None,
            needs_whole_context: false,
            caches_prefixes: false,
            draft_time: Duration::default(),
            handover_time: Duration::default(),
            splits_layers: false,
            native_to: Vec::new(),
            mixes_prefill: true,
            preempts: true,
            overlaps_scheduling: false,
            dequantize_flops: 0.0,
        }
    }
}

impl Runtime {
    /// The factors were fitted beside the calibrated estimator, and say nothing about any other.
    pub fn without_kernel_factors(self) -> Self {
        Self {
            product_speed: 1.0,
            attention_speed: 1.0,
            memory_speed: 1.0,
            expert_speed: 1.0,
            narrow_product_speed: 1.0,
            decode_product_speed: 1.0,
            decode_attention_speed: 1.0,
            kernel_overhead: 1.0,
            dequantize_flops: 0.0,
            vector_rows: 0,
            tunes_narrow_products: false,
            separate_bias: false,
            separate_widening: false,
            ..self
        }
    }

    /// On a device that was calibrated on this very stack. Its kernels keep their ways, and lose their speeds.
    pub fn on_native_device(self) -> Self {
        Self {
            dequantize_flops: self.dequantize_flops,
            vector_rows: self.vector_rows,
            ..self.without_kernel_factors()
        }
    }

    /// How the cache of a whole batch is sized ahead.
    pub fn cells(&self) -> CacheCells {
        const GGML_CELL_MULTIPLE: u64 = 256;
        match self.ggml {
            true => CacheCells {
                multiple: GGML_CELL_MULTIPLE,
                beyond_window: self.step_tokens,
            },
            false => CacheCells::default(),
        }
    }

    /// With the kernels and the launches of a step that only decodes.
    pub fn for_decoding(&self) -> Self {
        let unless_captured = |time| {
            if self.captures_decode {
                Duration::default()
            } else {
                time
            }
        };
        Self {
            product_speed: self.decode_product_speed,
            attention_speed: self.decode_attention_speed,
            launch_time: unless_captured(self.launch_time),
            view_time: unless_captured(self.view_time),
            ..self.clone()
        }
    }

    /// With the launches of a step that replays captured graphs.
    pub fn replaying(&self) -> Self {
        Self {
            launch_time: Duration::default(),
            view_time: Duration::default(),
            ..self.clone()
        }
    }

    /// Whether a step of so many tokens, with prompts among them, does.
    pub fn captures(&self, tokens: u64) -> bool {
        self.captures_decode && tokens <= self.captured_tokens
    }

    /// A server that takes its cache at the start, and hands it out in pages.
    pub fn is_paged(&self) -> bool {
        self.page_tokens > 1
    }

    /// What the device waits for of an engine's own work around a step of so many sequences, which itself takes `step`.
    pub fn scheduling_time(&self, sequences: u64, step: Picos) -> Picos {
        let work = self.schedule_time.0 + self.sequence_time.0 * sequences;
        if !self.overlaps_scheduling {
            return work;
        }
        // Both vary from step to step, so the shorter one is hidden only in part.
        Picos::from_seconds((work.seconds().powi(3) + step.seconds().powi(3)).cbrt()) - step
    }

    /// From the arrival of a request until the scheduler can see it.
    pub fn admission_time(&self, prompt: u64) -> Picos {
        self.admit_time.0 + self.token_time.0 * prompt
    }

    pub fn checked(self) -> Result<Self> {
        ensure!(
            !(self.parity && self.in_place),
            "Grappler never works in place",
            help("drop --in-place, or use --runtime graph")
        );
        for (key, count) in [("streams", self.streams), ("workers", self.workers)] {
            ensure!(
                (1..=MOST_LANES).contains(&count),
                "`{key}` is {count}",
                help("give a number from 1 to {MOST_LANES}")
            );
        }
        let alignment = self.alignment.0;
        ensure!(
            alignment.is_power_of_two() && alignment <= 1 << 30,
            "`alignment` is {alignment}",
            help("give a power of two, up to 1 GiB")
        );
        ensure!(
            self.reserve.0.max(self.network_reserve.0) < 1 << 50,
            "a reserve is larger than any device"
        );
        for (key, count) in [
            ("step_tokens", self.step_tokens),
            ("step_sequences", self.step_sequences.unwrap_or(1)),
            ("page_tokens", self.page_tokens),
        ]
        .into_iter()
        .chain(
            self.step_budgets
                .iter()
                .flat_map(|budget| [("tokens", budget.tokens), ("sequences", budget.sequences)]),
        ) {
            ensure!(
                (1..=1 << 30).contains(&count),
                "`{key}` is {count}",
                help("give a number from 1 to 2^30")
            );
        }
        for (key, share) in [
            ("memory_fraction", self.memory_fraction),
            ("rocm_memory_share", Some(self.rocm_memory_share)),
            ("window_share", self.window_share),
        ] {
            ensure!(
                share.is_none_or(|share| share.0 > 0.0 && share.0 <= 1.0),
                "`{key}` must lie above 0% and up to 100%"
            );
        }
        ensure!(
            (0.0..1.0).contains(&self.routing_affinity.0),
            "`routing_affinity` must stay below 100%"
        );
        ensure!(
            (0.0..1e4).contains(&self.dequantize_flops),
            "`dequantize_flops` is out of range",
            help("give a number from 0 up")
        );
        for (key, factor) in [
            ("kernel_overhead", self.kernel_overhead),
            ("collective_latency", self.collective_latency),
        ] {
            ensure!(
                (0.0..=1000.0).contains(&factor),
                "`{key}` is out of range",
                help("1 is the calibrated time")
            );
        }
        let decoding = [self.decode_product_speed, self.decode_attention_speed];
        for speed in [
            self.product_speed,
            self.attention_speed,
            self.memory_speed,
            self.expert_speed,
            self.narrow_product_speed,
            self.collective_speed,
        ]
        .into_iter()
        .chain(decoding)
        {
            ensure!(
                (0.001..=1000.0).contains(&speed),
                "a speed of {speed} is out of range",
                help("1 is the calibrated speed")
            );
        }
        Ok(self)
    }
}
