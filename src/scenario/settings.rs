//! Every setting of a run. `None` means that the user did not say.

use super::flag::{Extent, Spelled, settings};
use super::{List, Offload, Overlap, Recompute, Routing};
use crate::cluster::{self, Prices};
use crate::error::{Result, bail, ensure};
use crate::graph::{DType, Shape};
use crate::import::transformer::Media;
use crate::names::choice;
use crate::runtime::{Allocator, EstimatorKind, LossKind, Order};
use crate::schedule::FailWhen;
use crate::transform::LoraTarget;
use crate::units::{ByteRate, ByteSize, Duration, Lifetime, Share};

macro_rules! spelled {
    ($($type:ty),+) => { $(impl Spelled for $type {})+ };
}
spelled!(
    ByteRate,
    ByteSize,
    Duration,
    Share,
    DType,
    Allocator,
    EstimatorKind,
    Order,
    FailWhen
);
spelled!(AttentionKernel, Optimizer, MasterWeights, Method, Schedule, Lifetime);

choice! {
    pub enum AttentionKernel as "attention kernel" {
        Flash = "flash",
        Unfused = "unfused",
    }
}

choice! {
    pub enum Optimizer as "optimizer" {
        AdamW = "adamw",
        Adam = "adam",
        Adam8Bit = "adam8bit" | "adam-8bit" | "adamw8bit" | "adamw-8bit" | "8bit-adam",
        Adafactor = "adafactor",
        Sgd = "sgd",
        Momentum = "momentum" | "sgd-momentum",
        Muon = "muon",
    }
}

choice! {
    pub enum Method as "method" {
        Sft = "sft",
        Dpo = "dpo",
        Grpo = "grpo",
    }
}

choice! {
    pub enum Schedule as "schedule" {
        OneForwardOneBackward = "1f1b",
        Interleaved = "interleaved",
        ZeroBubble = "zb-1p" | "zb-h1",
        ZeroBubbleDouble = "zb-2p" | "zb-h2",
        DualPipe = "dualpipe",
    }
}

choice! {
    pub enum MasterWeights as "kind of master weights" {
        Fp32 = "fp32",
        None = "none",
    }
}

settings! {
    pub struct Settings {
        "Model" {
            /// Download the config and tensor headers of a Hugging Face id, but not its weights
            download = "download" "": bool,
        }
        "Other tools' settings" {
            /// Read the settings from an axolotl, LLaMA-Factory, accelerate or DeepSpeed config; flags override them
            from = "from" "FILE": Vec<String>,
            /// Read the settings from a command line of vLLM, SGLang, TensorRT-LLM, llama.cpp, Megatron or torchtitan, without running it
            from_command = "from-command" "WORDS": Option<String>,
            /// Also print the command and the config files that launch the plan with the runtime
            launch = "launch" "": bool,
        }
        "Sizes" {
            /// Batch size of each replica; in training, the micro-batch size. `max` finds the largest that fits
            batch = "batch" "N": Option<Extent>,
            /// Sequence length; `max` finds the longest that fits
            seq = "seq" "N": Option<Extent> [work],
            /// Set the size of a named dynamic dimension, as in sequence=128
            dims = "dim" "NAME=N": Vec<(String, u64)> [work],
            /// Set the whole shape of an input, as in image=2x3x224x224
            shapes = "shape" "INPUT=SHAPE": Vec<(String, Shape)> [work],
            /// The number of iterations of a loop in the graph, or of all loops whose count depends on data
            trips = "trips" "[LOOP=]N": Vec<(String, u64)> [work],
            /// The typical size of a node's data-dependent output, or of all such outputs
            expect = "expect" "[NODE=]N": Vec<(String, u64)> [work],
        }
        "Configs" {
            /// A TOML file of more model architectures, in the format of the built-in ones
            families = "family" "FILE": Vec<String> [work],
            /// Images in each request or sample of a multimodal model
            images = "images" "N": Option<u64> [work],
            /// Height and width of each image in pixels, as in 1024x768
            image_size = "image-size" "HxW": Option<Shape> [work],
            /// Length of the audio in each request or sample, as in 30s
            audio = "audio" "TIME": Option<Duration> [work],
        }
        "Part of the graph" {
            /// Simulate only the part of the graph that computes this node or tensor
            fetches = "fetch" "NAME": Vec<String> [work],
            /// Treat this tensor as an input, and skip what computes it
            feeds = "feed" "NAME": Vec<String> [work],
            /// Also copy this intermediate tensor to the outputs
            taps = "tap" "NAME": Vec<String> [work],
        }
        "Cluster" {
            /// A device (h100-sxm), several (64xh100-sxm), cloud instances (4xp5.48xlarge), host, or a cluster file [default: host]
            cluster = "cluster" "SPEC": Option<String>,
            /// Devices in one node: a server, an NVLink rack or a TPU slice
            per_node = "per-node" "N": Option<u64>,
            /// Bandwidth between nodes, for each device and direction, as in 400Gbit/s
            network = "network" "RATE": Option<ByteRate>,
            /// Override the memory (VRAM) of each device, as in 40GiB
            capacity = "capacity" "SIZE": Option<ByteSize>,
            /// The RAM of each host. With unified memory, as on an Apple chip, it is also the device's
            host_memory = "host-memory" "SIZE": Option<ByteSize>,
            /// The price per hour of each device, or of one kind, as in h100-sxm=2.49
            prices = "price" "[NAME=]DOLLARS": Prices,
        }
        "Runtime" {
            /// The framework or inference engine, as in vllm or megatron-core: a name from `dryfit runtimes`, or a file
            runtime = "runtime" "NAME|FILE": Option<String>,
            /// How kernel times are predicted: calibrated, roofline or grappler
            estimator = "estimator" "NAME": Option<EstimatorKind>,
            /// The order in which ready ops run: first-ready, fifo, lifo, composite, priority, program or min-memory
            order = "order" "NAME": Option<Order>,
            /// A node's priority when the order is `priority`; smaller runs first [default: 0]
            priorities = "priority" "NODE=N": Vec<(String, i64)>,
            /// The memory allocator: ideal (no fragmentation), greedy or best (static plans), or caching (PyTorch's)
            allocator = "allocator" "NAME": Option<Allocator>,
            /// Whether element-wise ops may overwrite an input
            in_place = "in-place" "true|false": Option<bool>,
            /// Compute streams on each device; for each worker, where the runtime launches chains of ops
            streams = "streams" "N": Option<u64>,
            /// Host threads that launch kernels
            workers = "workers" "N": Option<u64>,
            /// Host time to launch one kernel, as in 5us
            launch_time = "launch-time" "TIME": Option<Duration>,
            /// A table of `name,seconds` that replaces the predicted times of those nodes
            costs = "costs" "CSV": Option<String>,
        }
        "Precision and kernels" {
            /// The compute type: fp64, fp32, tf32, fp16, bf16, fp8, mxfp8, nvfp4, mxfp4, fp4, int8 or int4 [default: the file's own]
            precision = "precision" "TYPE": Option<DType>,
            /// Quantize or convert only the weights: fp32, fp16, bf16, fp8, mxfp8, fp6, fp4, nvfp4, mxfp4, int8, uint8, int6, int5, int4, int3, int2, nf4, or a GGUF type of llama.cpp, such as q4_k_m
            weight_precision = "weight-precision" "TYPE": Option<DType>,
            /// The type of the KV cache: fp32, fp16, bf16, fp8, fp4, nvfp4, int8, int4, or a type of llama.cpp, such as q8_0
            kv_precision = "kv-precision" "TYPE": Option<DType>,
            /// flash (FlashAttention), or unfused, which stores the whole matrix of scores
            attention = "attention" "KIND": Option<AttentionKernel>,
            /// Whether norms, rotary embeddings and gated activations are fused kernels, as with Liger [default: the runtime's]
            fused_kernels = "fused-kernels" "true|false": Option<bool>,
            /// Run convolutions in the NHWC layout
            channels_last = "channels-last" "": bool,
        }
        "Generation" {
            /// Prompt tokens in each request [default: 1024]
            prompt = "prompt" "N": Option<u64> [work],
            /// Tokens generated for each request [default: 256]
            output = "output" "N": Option<u64> [work],
        }
        "Engine" {
            /// The most tokens in one step of the engine, like vLLM's max-num-batched-tokens [default: the runtime's, for the device]
            step_tokens = "step-tokens" "N": Option<u64>,
            /// The most sequences in one step of the engine, like vLLM's max-num-seqs [default: the runtime's, for the device]
            step_sequences = "step-sequences" "N": Option<u64>,
            /// The share of device memory that the engine takes, like vLLM's gpu-memory-utilization or SGLang's mem-fraction-static, as in 90% [default: the runtime's]
            memory_fraction = "memory-fraction" "SHARE": Option<Share>,
            /// The context length: the most prompt and output tokens in one request [default: the model's limit when serving]
            max_model_len = "max-model-len" "N": Option<u64>,
            /// llama.cpp's -ngl: how many layers run on the GPU, counting the output layer; `max` finds the most that fit
            gpu_layers = "gpu-layers" "N": Option<Extent>,
            /// llama.cpp's --n-cpu-moe: keep the MoE experts of the first N layers on the CPU
            cpu_experts = "cpu-experts" "N": Option<u64>,
        }
        "Training" {
            /// Simulate one training step: forward, backward and optimizer, with a cross-entropy loss on the model's first output
            train = "train" "": bool [work],
            /// The optimizer: adamw, adam, adam8bit, adafactor, muon, sgd or momentum [default: adamw]
            optimizer = "optimizer" "NAME": Option<Optimizer>,
            /// Freeze the weights, and train LoRA adapters of this rank. For QLoRA, set the weight precision to nf4
            lora = "lora" "RANK": Option<u64> [work],
            /// The modules that get adapters, a list of q, k, v, o, mlp, all, experts and head. Add `embeddings` to train the embeddings in full [default: all]
            lora_targets = "lora-targets" "LIST": Option<List<LoraTarget>> [work],
            /// LoRA's dropout, as in 5%. Above 0, each adapter saves a copy of its input [default: the runtime's]
            lora_dropout = "lora-dropout" "SHARE": Option<Share>,
            /// The cross-entropy kernel: plain, fused, chunked, or fused-linear, which never stores all logits [default: the runtime's]
            loss = "loss" "KIND": Option<LossKind>,
            /// Whether the model's multi-token prediction (MTP) layers are trained [default: the runtime's]
            multi_token = "multi-token" "true|false": Option<bool> [work],
            /// MoE load balance: even, or learned, where some ranks get more tokens than others [default: even]
            routing = "routing" "KIND": Option<Routing>,
            /// fp32 keeps master weights for mixed precision; none keeps the weights and the optimizer state in the compute type
            master_weights = "master-weights" "fp32|none": Option<MasterWeights>,
            /// Activation checkpointing: none, selective (the scores of unfused attention), ops (PyTorch's selective policy), full, or a list of attention, projection, mlp, experts, activation and norm
            recompute = "recompute" "MODE": Option<Recompute>,
            /// Apply activation checkpointing to only this many layers, spread evenly
            recompute_layers = "recompute-layers" "N": Option<u64>,
            /// The type in which gradients are kept and reduced: fp32, bf16 or fp16
            gradient_precision = "gradient-precision" "TYPE": Option<DType>,
            /// CPU offload: a list of weights, gradients, optimizer and activations, or none
            offload = "offload" "LIST": Option<List<Offload>>,
            /// The training method: sft, dpo (batch sizes count pairs) or grpo (they count prompts) [default: sft]
            method = "method" "NAME": Option<Method> [work],
            /// Completions for each prompt under GRPO [default: 8]
            rollouts = "rollouts" "N": Option<u64> [work],
            /// Samples in one optimizer step over all replicas, reached by gradient accumulation
            global_batch = "global-batch" "N": Option<u64>,
            /// Gradient accumulation steps: the micro-batches of each replica in one optimizer step
            accumulate = "accumulate" "N": Option<u64>,
            /// Tokens in the training data, as in 15e12 or 300B, to get the time and cost of the whole run
            tokens = "tokens" "N": Option<u64>,
            /// Samples in the training data, to get the time and cost of the whole run
            samples = "samples" "N": Option<u64>,
            /// Epochs over those tokens or samples [default: 1]
            epochs = "epochs" "N": Option<f64>,
            /// One device's mean time between failures, as in 50000h, to add the time lost to restarts and checkpoints
            mtbf = "mtbf" "TIME": Option<Lifetime>,
            /// The rate at which the whole cluster writes checkpoints, as in 100GB/s
            storage = "storage" "RATE": Option<ByteRate>,
        }
        "Parallel plan" {
            /// Tensor-parallel size. The remaining devices are used for data parallelism
            tp = "tp" "N": Option<u64>,
            /// Pipeline-parallel size: the number of stages
            pp = "pp" "N": Option<u64>,
            /// Context-parallel size: the ranks over which each sequence is split
            cp = "cp" "N": Option<u64>,
            /// Expert-parallel size. It uses the tensor- and data-parallel ranks, and needs no more devices
            ep = "ep" "N": Option<u64>,
            /// Tensor-parallel size within each expert [default: tp / ep, or 1]
            expert_tp = "expert-tp" "N": Option<u64>,
            /// ZeRO stage: 1 shards the optimizer state, 2 the gradients too, and 3 the weights too, which is FSDP
            zero = "zero" "0..3": Option<u64>,
            /// Hybrid sharding (HSDP): shard within groups of this many devices, and replicate across the groups
            shard_group = "shard-group" "N": Option<u64>,
            /// The communication that overlaps with compute: a list of tp, dp, pp and ep, or none. Add `optimizer` to update during the backward pass
            overlap = "overlap" "LIST": Option<List<Overlap>>,
            /// The pipeline schedule: 1f1b, interleaved, zb-1p or zb-2p (zero bubble), or dualpipe
            schedule = "schedule" "NAME": Option<Schedule>,
            /// Virtual pipeline stages (model chunks) on each stage, for the interleaved schedule
            virtual_stages = "virtual-stages" "N": Option<u64>,
            /// Sequence parallelism: split the norms and residuals over the tensor-parallel ranks
            sequence_parallel = "sequence-parallel" "": bool,
        }
        "Iterations and faults" {
            /// Also simulate this many iterations from a cold start, with any compilation
            iterations = "iterations" "N": Option<u64>,
            /// A table with one row for each iteration, which gives the sizes of its dimensions
            inputs = "inputs" "CSV": Option<String> [work],
            /// Inject a failure at this node, and report what is in memory then
            fail_at = "fail-at" "NODE": Option<String>,
            /// The iteration in which that node fails, counted from 0
            fail_iteration = "fail-iteration" "N": Option<u64>,
            /// Whether that node fails at its `launch` or at its `end`
            fail_when = "fail-when" "MOMENT": Option<FailWhen>,
        }
        "Output" {
            /// List every node of the graph, with its time and its outputs
            nodes = "nodes" "": bool,
        }
    }
}

const MOST_COUNT: u64 = 1 << 48;
/// Of images in a request, pixels along a side, and seconds of audio.
const MOST_MEDIA: u64 = 1 << 16;
const MOST_LORA_RANK: u64 = 1 << 16;

impl Settings {
    /// The value of `--cluster` for another count of the same devices.
    pub fn cluster_of(&self, count: u64) -> Result<String> {
        cluster::resized(self.cluster.as_deref().unwrap_or_default(), count)
    }

    /// These settings, with all that decides which model and which cluster `other` names.
    pub fn on_model_and_cluster_of(self, other: &Self) -> Self {
        Self {
            download: other.download,
            families: other.families.clone(),
            cluster: other.cluster.clone(),
            per_node: other.per_node,
            network: other.network,
            capacity: other.capacity,
            host_memory: other.host_memory,
            prices: other.prices.clone(),
            ..self
        }
    }

    pub fn media(&self) -> Media {
        Media {
            images: self.images.unwrap_or(self.image_size.is_some().into()),
            image_size: self.image_size.as_ref().and_then(|sides| sides[..].try_into().ok()),
            audio_milliseconds: self.audio.map_or(0, |time| (time.0.seconds() * 1e3).ceil() as u64),
        }
    }

    fn check_media(&self) -> Result<()> {
        let is_picture = |sides: &Shape| sides.len() == 2 && sides.iter().all(|side| (1..=MOST_MEDIA).contains(side));
        ensure!(
            self.image_size.as_ref().is_none_or(is_picture),
            "--image-size needs a height and a width of 1 to {MOST_MEDIA} pixels",
            help("write it like 1024x768")
        );
        let media = self.media();
        ensure!(
            media.images <= MOST_MEDIA,
            "--images is too large",
            help("give at most {MOST_MEDIA}")
        );
        ensure!(
            media.audio_milliseconds <= MOST_MEDIA * 1000,
            "--audio is too long",
            help("give at most {MOST_MEDIA}s")
        );
        Ok(())
    }

    /// Refuses values that mean nothing, whatever the model.
    pub fn check(&self) -> Result<()> {
        self.check_media()?;
        ensure!(
            self.from.is_empty() && self.from_command.is_none() && !self.launch,
            "--from, --from-command and --launch cannot be used here",
            help("give them to `Simulator::run`, or in a request of `dryfit::api`")
        );
        let counts = [
            ("batch", self.batch.and_then(Extent::exact)),
            ("seq", self.seq.and_then(Extent::exact)),
            ("per-node", self.per_node),
            ("iterations", self.iterations),
            ("prompt", self.prompt),
            ("output", self.output),
            ("lora", self.lora),
            ("global-batch", self.global_batch),
            ("accumulate", self.accumulate),
            ("tp", self.tp),
            ("pp", self.pp),
            ("cp", self.cp),
            ("ep", self.ep),
            ("expert-tp", self.expert_tp),
            ("virtual-stages", self.virtual_stages),
            ("shard-group", self.shard_group),
            ("recompute-layers", self.recompute_layers),
            ("rollouts", self.rollouts),
            ("samples", self.samples),
        ];
        for (flag, count) in counts {
            ensure!(count != Some(0), "--{flag} cannot be 0", help("give 1 or more"));
            ensure!(
                count.is_none_or(|count| count <= MOST_COUNT),
                "--{flag} is too large",
                help("give at most 2^48")
            );
        }
        ensure!(
            self.lora.is_none_or(|rank| rank <= MOST_LORA_RANK),
            "--lora is too large",
            help("give a rank of at most {MOST_LORA_RANK}")
        );
        ensure!(
            self.zero.is_none_or(|stage| stage <= 3),
            "there is no such ZeRO stage",
            help("give --zero 0, 1, 2 or 3")
        );
        ensure!(
            self.epochs.is_none_or(|epochs| epochs > 0.0 && epochs < 1e9),
            "--epochs is out of range",
            help("give a number above 0")
        );
        ensure!(
            self.mtbf.is_none_or(|time| time.0 >= 1.0),
            "--mtbf is too short",
            help("give one device's time, as in 50000h")
        );
        for (flag, dtype, allowed) in [
            ("gradient-precision", self.gradient_precision, "fp32 fp16 bf16"),
            (
                "precision",
                self.precision,
                "fp64 fp32 tf32 fp16 bf16 fp8 mxfp8 fp4 nvfp4 mxfp4 int8 int4",
            ),
            (
                "weight-precision",
                self.weight_precision,
                "fp32 fp16 bf16 fp8 mxfp8 fp6 fp4 nvfp4 mxfp4 int8 uint8 int6 int5 int4 int3 int2 nf4 q8_0 q6_k q5_k q5_k_m \
                 q5_k_s q5_1 q5_0 q4_k q4_k_m q4_k_s q4_1 q4_0 q3_k q3_k_l q3_k_m q3_k_s q2_k q2_k_s q2_0 q1_0 iq4_nl \
                 iq4_xs iq3_m iq3_s iq3_xs iq3_xxs iq2_m iq2_s iq2_xs iq2_xxs iq1_m iq1_s tq2_0 tq1_0 mxfp4_moe",
            ),
            (
                "kv-precision",
                self.kv_precision,
                "fp32 fp16 bf16 fp8 fp4 nvfp4 int8 int4 q8_0 q5_1 q5_0 q4_1 q4_0 iq4_nl",
            ),
        ] {
            if let Some(dtype) = dtype.filter(|dtype| !allowed.split(' ').any(|name| name == dtype.name())) {
                bail!(
                    "--{flag} cannot be {dtype}",
                    help("choose from {}", allowed.replace(' ', ", "))
                );
            }
        }
        let has_bare = [
            ("dim", self.dims.iter().any(|(name, _)| name.is_empty())),
            ("shape", self.shapes.iter().any(|(name, _)| name.is_empty())),
        ];
        for (flag, is_bare) in has_bare {
            ensure!(
                !is_bare,
                "--{flag} needs a name",
                help("write --{flag} NAME=SIZE; `dryfit inspect MODEL` lists the inputs")
            );
        }
        ensure!(
            self.fail_at.is_some() || (self.fail_iteration.is_none() && self.fail_when.is_none()),
            "--fail-iteration and --fail-when need a node",
            help("add --fail-at NODE")
        );
        Ok(())
    }
}
