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
            /// Fetch the config and tensor headers of a Hugging Face id, never its weights
            download = "download" "": bool,
        }
        "Other tools' settings" {
            /// An axolotl, LLaMA-Factory, accelerate or DeepSpeed config; flags override it
            from = "from" "FILE": Vec<String>,
            /// A command line of vLLM, SGLang, TensorRT-LLM, llama.cpp, Megatron or torchtitan; it is never run
            from_command = "from-command" "WORDS": Option<String>,
            /// Add the command and the files that start the plan, for the stack that --runtime names
            launch = "launch" "": bool,
        }
        "Sizes" {
            /// Samples for each replica and pass; `max` finds the largest that fits
            batch = "batch" "N": Option<Extent>,
            /// Sequence length; `max` finds the longest that fits
            seq = "seq" "N": Option<Extent> [work],
            /// Bind a named dimension
            dims = "dim" "NAME=N": Vec<(String, u64)> [work],
            /// Bind a whole input, as in image=2x3x224x224
            shapes = "shape" "INPUT=SHAPE": Vec<(String, Shape)> [work],
            /// The trip count of one loop, or of all whose count depends on data
            trips = "trips" "[LOOP=]N": Vec<(String, u64)> [work],
            /// The usual size of one result, or of all, whose size depends on data
            expect = "expect" "[NODE=]N": Vec<(String, u64)> [work],
        }
        "Configs" {
            /// More families, in the format of the built-in ones
            families = "family" "FILE": Vec<String> [work],
            /// Images in each request or sample of a multimodal model
            images = "images" "N": Option<u64> [work],
            /// Their pixels, as in 1024x768
            image_size = "image-size" "HxW": Option<Shape> [work],
            /// Audio in each request or sample, as in 30s
            audio = "audio" "TIME": Option<Duration> [work],
        }
        "Part of the graph" {
            /// Simulate only what this node or tensor needs
            fetches = "fetch" "NAME": Vec<String> [work],
            /// Start from this tensor, as if it were an input
            feeds = "feed" "NAME": Vec<String> [work],
            /// Also return this inner tensor, through a copy
            taps = "tap" "NAME": Vec<String> [work],
        }
        "Cluster" {
            /// A device (h100-sxm), several (64xh100-sxm), cloud instances (4xp5.48xlarge), host, or a cluster file [default: host]
            cluster = "cluster" "SPEC": Option<String>,
            /// Devices in one node: a server, an NVLink rack or a TPU slice
            per_node = "per-node" "N": Option<u64>,
            /// Bandwidth between nodes, for each device and direction, as in 400Gbit/s
            network = "network" "RATE": Option<ByteRate>,
            /// Override each device's working memory, as in 40GiB
            capacity = "capacity" "SIZE": Option<ByteSize>,
            /// The memory of each host; it sets that of a device which shares it, such as an Apple chip
            host_memory = "host-memory" "SIZE": Option<ByteSize>,
            /// The price per hour of each device, or of one kind, as in h100-sxm=2.49
            prices = "price" "[NAME=]DOLLARS": Prices,
        }
        "Runtime" {
            /// The software stack: a name from `dryfit runtimes`, or a file
            runtime = "runtime" "NAME|FILE": Option<String>,
            /// calibrated, roofline or grappler
            estimator = "estimator" "NAME": Option<EstimatorKind>,
            /// first-ready, fifo, lifo, composite, priority, program or min-memory
            order = "order" "NAME": Option<Order>,
            /// A node's rank under `--order priority`; smaller goes first [default: 0]
            priorities = "priority" "NODE=N": Vec<(String, i64)>,
            /// ideal, greedy, best or caching
            allocator = "allocator" "NAME": Option<Allocator>,
            /// Whether element-wise ops may overwrite an input
            in_place = "in-place" "true|false": Option<bool>,
            /// Compute streams for each device (for each worker, with chains)
            streams = "streams" "N": Option<u64>,
            /// Host workers that launch kernels
            workers = "workers" "N": Option<u64>,
            /// Host time to launch one kernel, as in 5us
            launch_time = "launch-time" "TIME": Option<Duration>,
            /// A table of `name,seconds`: these nodes take exactly this long
            costs = "costs" "CSV": Option<String>,
        }
        "Precision and kernels" {
            /// The compute type: fp64, fp32, tf32, fp16, bf16, fp8, mxfp8, nvfp4, mxfp4, fp4, int8 or int4 [default: the file's own]
            precision = "precision" "TYPE": Option<DType>,
            /// The type of the weights alone: fp32, fp16, bf16, fp8, mxfp8, fp6, fp4, nvfp4, mxfp4, int8, uint8, int6, int5, int4, int3, int2, nf4, or a recipe of llama.cpp, such as q4_k_m
            weight_precision = "weight-precision" "TYPE": Option<DType>,
            /// The type of the key/value cache: fp32, fp16, bf16, fp8, fp4, nvfp4, int8, int4, or a type of llama.cpp, such as q8_0
            kv_precision = "kv-precision" "TYPE": Option<DType>,
            /// flash, or unfused to write out the scores
            attention = "attention" "KIND": Option<AttentionKernel>,
            /// Whether norms, rotary embeddings and gates are single kernels [default: the runtime's]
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
            /// The most tokens in one step [default: the runtime's, for the device]
            step_tokens = "step-tokens" "N": Option<u64>,
            /// The most sequences in one step [default: the runtime's, for the device]
            step_sequences = "step-sequences" "N": Option<u64>,
            /// The engine's own option for its share of the memory, as in 90% [default: the runtime's]
            memory_fraction = "memory-fraction" "SHARE": Option<Share>,
            /// The longest request that the engine accepts [default: the model's limit when serving]
            max_model_len = "max-model-len" "N": Option<u64>,
            /// llama.cpp's -ngl: the layers on the GPU, the output among them; `max` finds the most that fit
            gpu_layers = "gpu-layers" "N": Option<Extent>,
            /// llama.cpp's --n-cpu-moe: the first layers, whose experts stay on the host
            cpu_experts = "cpu-experts" "N": Option<u64>,
        }
        "Training" {
            /// Simulate one optimizer step, with cross-entropy on the first output
            train = "train" "": bool [work],
            /// adamw, adam, adam8bit, adafactor, muon, sgd or momentum [default: adamw]
            optimizer = "optimizer" "NAME": Option<Optimizer>,
            /// Freeze the weights, and train adapters of this rank
            lora = "lora" "RANK": Option<u64> [work],
            /// Of q, k, v, o, mlp, all, experts and head; embeddings trains those in full [default: all]
            lora_targets = "lora-targets" "LIST": Option<List<LoraTarget>> [work],
            /// Any share above 0 makes each adapter save a copy of its input [default: the runtime's]
            lora_dropout = "lora-dropout" "SHARE": Option<Share>,
            /// plain, fused, chunked or fused-linear [default: the runtime's]
            loss = "loss" "KIND": Option<LossKind>,
            /// Whether a config's multi-token prediction layers are trained [default: the runtime's]
            multi_token = "multi-token" "true|false": Option<bool> [work],
            /// even, or learned: some ranks get more tokens for their experts [default: even]
            routing = "routing" "KIND": Option<Routing>,
            /// fp32 for mixed precision; none keeps weights and moments in the compute type
            master_weights = "master-weights" "fp32|none": Option<MasterWeights>,
            /// none, selective (the scores of unfused attention), ops, full, or a list of attention, projection, mlp, experts, activation and norm
            recompute = "recompute" "MODE": Option<Recompute>,
            /// Recompute only this many of the layers, spread evenly
            recompute_layers = "recompute-layers" "N": Option<u64>,
            /// The type in which gradients are kept and reduced: fp32, bf16 or fp16
            gradient_precision = "gradient-precision" "TYPE": Option<DType>,
            /// What the host holds, of weights, gradients, optimizer and activations; or none
            offload = "offload" "LIST": Option<List<Offload>>,
            /// sft, dpo (--batch counts pairs) or grpo (it counts prompts) [default: sft]
            method = "method" "NAME": Option<Method> [work],
            /// Completions for each prompt under GRPO [default: 8]
            rollouts = "rollouts" "N": Option<u64> [work],
            /// Samples in one step over all replicas, accumulated over passes
            global_batch = "global-batch" "N": Option<u64>,
            /// The same as passes of each replica
            accumulate = "accumulate" "N": Option<u64>,
            /// A token budget, as in 15e12 or 300B, for days and dollars
            tokens = "tokens" "N": Option<u64>,
            /// The same as a count of samples
            samples = "samples" "N": Option<u64>,
            /// Passes over those tokens or samples [default: 1]
            epochs = "epochs" "N": Option<f64>,
            /// One device's mean time between failures, as in 50000h, to count failures and checkpoints
            mtbf = "mtbf" "TIME": Option<Lifetime>,
            /// The rate at which the whole cluster writes checkpoints, as in 100GB/s
            storage = "storage" "RATE": Option<ByteRate>,
        }
        "Parallel plan" {
            /// Tensor parallelism. Data parallelism takes the devices that are left
            tp = "tp" "N": Option<u64>,
            /// Pipeline stages
            pp = "pp" "N": Option<u64>,
            /// Context parallelism
            cp = "cp" "N": Option<u64>,
            /// Expert parallelism, over the tensor- and data-parallel ranks
            ep = "ep" "N": Option<u64>,
            /// Ranks that share the width of one expert [default: tp / ep, or 1]
            expert_tp = "expert-tp" "N": Option<u64>,
            /// Shard the optimizer (1), the gradients too (2), and the weights too (3)
            zero = "zero" "0..3": Option<u64>,
                        /// Shard over this many devices, and replicate beyond them
            shard_group = "shard-group" "N": Option<u64>,
            /// All that is hidden behind compute, of tp, dp, pp, ep and optimizer; or none
            overlap = "overlap" "LIST": Option<List<Overlap>>,
            /// 1f1b, interleaved, zb-1p, zb-2p or dualpipe
            schedule = "schedule" "NAME": Option<Schedule>,
            /// Chunks of the model on each stage, for an interleaved schedule
            virtual_stages = "virtual-stages" "N": Option<u64>,
            /// Split the sequence over the tensor-parallel ranks between blocks
            sequence_parallel = "sequence-parallel" "": bool,
        }
        "Iterations and faults" {
            /// Also simulate this many iterations from cold
            iterations = "iterations" "N": Option<u64>,
            /// A table whose rows bind each iteration's dimensions
            inputs = "inputs" "CSV": Option<String> [work],
            /// Fail this node: the run drains and stops
            fail_at = "fail-at" "NODE": Option<String>,
            /// The iteration in which it fails, from 0
            fail_iteration = "fail-iteration" "N": Option<u64>,
            /// Whether it fails at its `launch` or at its `end`
            fail_when = "fail-when" "MOMENT": Option<FailWhen>,
        }
        "Output" {
            /// List every node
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
