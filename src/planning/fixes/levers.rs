//! The ways to need less memory or to have more. Nothing here simulates.

use crate::cluster::{Device, DeviceKind, catalogue};
use crate::graph::{DType, Labels};
use crate::memory::least_capacity;
use crate::planning::largest::Size;
use crate::report::{DeviceReport, Report};
use crate::runtime::{Allocator, Executor, LossKind, Order};
use crate::scenario::layout::{divisors, expert_sizes, tensor_sizes};
use crate::scenario::{AttentionKernel, Extent, Job, Offload, Optimizer, Recompute, Settings, Workload, abilities};
use crate::units::{ByteSize, show};

/// A fix multiplies the count of devices by at most two to this power.
const MOST_DOUBLINGS: u32 = 7;
/// Splitting a model leaves some memory whole, so it may take this many times the factor by which it is too large.
const MOST_OVERSHOOT: u64 = 4;
const LORA_RANK: u64 = 16;
/// Reordering a larger graph would hold up the answer.
const MOST_REORDERED_KERNELS: u64 = 20_000;
/// A larger device may be a little slower.
const LEAST_SPEED: f64 = 0.75;
/// Memories that round to one multiple of this are of one class, in which the price decides.
const MEMORY_CLASS: f64 = (8u64 << 30) as f64;

/// The usual recipes of llama.cpp, widest first.
const GGUF_TYPES: [&str; 6] = ["q8_0", "q6_k", "q5_k_m", "q4_k_m", "q3_k_m", "q2_k"];

/// One edit of a scenario.
pub struct Change {
    pub words: String,
    pub edit: Box<dyn Fn(&mut Settings)>,
}

/// Changes of one kind, mildest first. Empty where that kind does not apply.
pub type Lever = Vec<Change>;

fn change(words: impl Into<String>, edit: impl Fn(&mut Settings) + 'static) -> Change {
    Change {
        words: words.into(),
        edit: Box::new(edit),
    }
}

fn only_if(applies: bool, words: &str, edit: impl Fn(&mut Settings) + 'static) -> Lever {
    applies.then(|| change(words, edit)).into_iter().collect()
}

/// A rejected plan.
#[derive(Clone, Copy)]
pub struct Levers<'a> {
    pub job: &'a Job,
    /// Every setting as the run resolved it.
    pub resolved: &'a Settings,
    pub report: &'a Report,
    /// The one that is shortest of room.
    pub device: &'a DeviceReport,
}

impl Levers<'_> {
    pub fn trains(self) -> bool {
        self.job.training().is_some()
    }

    fn labels(self) -> Option<Labels> {
        self.job
            .model()
            .architecture
            .as_ref()
            .map(|architecture| architecture.labels)
    }

    pub fn flash_attention(self) -> Lever {
        let is_unfused = self.job.resolved.attention == Some(AttentionKernel::Unfused);
        let can_fuse = !abilities::lacks_fused_attention(self.job.device(), &self.job.target.runtime);
        only_if(is_unfused && can_fuse, "use flash attention", |settings| {
            settings.attention = Some(AttentionKernel::Flash)
        })
    }

    /// It computes the same thing, about as fast. The kernels take the whole vocabulary on one rank.
    pub fn loss(self) -> Lever {
        let has_logits = self
            .job
            .model()
            .architecture
            .as_ref()
            .is_some_and(|own| own.is_decoder());
        let holds_logits = self.job.resolved.loss.is_some_and(|kind| kind != LossKind::FusedLinear);
        let applies = has_logits && holds_logits && self.job.target.mesh.tensor == 1;
        only_if(applies, "fuse the loss with the output layer", |settings| {
            settings.loss = Some(LossKind::FusedLinear)
        })
    }

    /// `replicas` says whether there will be any to shard over.
    pub fn zero(self, replicas: bool) -> Lever {
        const SHARDED: [&str; 3] = [
            "the optimizer",
            "the optimizer and gradients",
            "the optimizer, gradients and weights",
        ];
        let stages = (self.job.resolved.zero.unwrap_or(0) + 1..=3).filter(|_| self.trains() && replicas);
        let shard = |stage: u64| {
            change(
                format!("shard {} (ZeRO {stage})", SHARDED[stage as usize - 1]),
                move |settings| settings.zero = Some(stage),
            )
        };
        stages.map(shard).collect()
    }

    pub fn recompute(self) -> Lever {
        let settings = &self.job.resolved;
        let has_scores = settings.attention == Some(AttentionKernel::Unfused);
        let modes = [
            (Recompute::Selective, has_scores, "recompute the attention scores"),
            (Recompute::Full, true, "recompute activations"),
        ];
        let stronger = modes
            .into_iter()
            .filter(|&(mode, helps, _)| self.trains() && helps && Some(mode) > settings.recompute);
        stronger
            .map(|(mode, _, words)| change(words, move |settings| settings.recompute = Some(mode)))
            .collect()
    }

    /// Each step adds to what the host holds.
    fn offload(self, steps: &[(&'static [Offload], &str)]) -> Lever {
        let lacks = |kinds: &[Offload]| {
            self.job
                .training()
                .is_some_and(|own| !kinds.iter().all(|&kind| own.offload.has(kind)))
        };
        let usual = self.job.resolved.offload.unwrap_or_default();
        let add = |&(kinds, what): &(&'static [Offload], &str)| {
            change(format!("keep {what} on the host"), move |settings| {
                settings.offload = Some(
                    settings
                        .offload
                        .unwrap_or(usual)
                        .iter()
                        .chain(kinds.iter().copied())
                        .collect(),
                );
            })
        };
        steps.iter().filter(|(kinds, _)| lacks(kinds)).map(add).collect()
    }

    pub fn offload_activations(self) -> Lever {
        self.offload(&[(&[Offload::Activations], "saved activations")])
    }

    pub fn offload_state(self) -> Lever {
        self.offload(&[
            (&[Offload::Optimizer], "the optimizer"),
            (&[Offload::Optimizer, Offload::Gradients], "the optimizer and gradients"),
            (
                &[Offload::Optimizer, Offload::Gradients, Offload::Weights],
                "the optimizer, gradients and weights",
            ),
        ])
    }

    fn splits_with_host(self) -> bool {
        self.job.target.runtime.splits_layers
            && self.job.generation().is_some()
            && !self.job.target.cluster.host().is_unified
    }

    pub fn host_layers(self) -> Lever {
        only_if(
            self.splits_with_host(),
            "keep the layers that do not fit on the host",
            |settings| settings.gpu_layers = Some(Extent::Max),
        )
    }

    pub fn host_experts(self) -> Lever {
        let sparse = self
            .job
            .model()
            .architecture
            .as_ref()
            .filter(|own| own.labels.experts > 0 && self.splits_with_host());
        let counts = 1..=sparse.map_or(0, |architecture| architecture.layer_count());
        let keep = |layers| {
            change(
                format!("keep the experts of {layers} layers on the host"),
                move |settings| settings.cpu_experts = Some(layers),
            )
        };
        counts.map(keep).collect()
    }

    pub fn more_host_memory(self) -> Lever {
        let bytes = self.device.required_bytes.next_multiple_of(1 << 30);
        only_if(
            true,
            &format!("find a host with {}", show::bytes(bytes)),
            move |settings| settings.host_memory = Some(ByteSize(bytes)),
        )
    }

    pub fn sequence_parallel(self) -> Lever {
        let applies = self.trains() && self.job.target.mesh.tensor > 1 && !self.job.resolved.sequence_parallel;
        only_if(applies, "use sequence parallelism", |settings| {
            settings.sequence_parallel = true
        })
    }

    /// The factors by which data parallelism can give way to another kind, up to well beyond what is lacking.
    fn spare_factors(self) -> impl Iterator<Item = u64> + use<> {
        let (need, room) = self.device.need_and_room();
        let most = need.div_ceil(room.unwrap_or(1).max(1)).saturating_mul(MOST_OVERSHOOT);
        divisors(self.job.target.mesh.data)
            .into_iter()
            .skip(1)
            .filter(move |&factor| factor <= most)
    }

    /// Splits each replica `factor` times further: by tensors as far as a node and the heads allow, then by stages.
    fn split(self, factor: u64) -> Change {
        let mesh = self.job.target.mesh;
        let sizes = self.labels().map(|labels| tensor_sizes(&labels)).unwrap_or_default();
        let is_allowed = |&part: &u64| mesh.tensor * part <= mesh.per_node && sizes.contains(&(mesh.tensor * part));
        let part = divisors(factor).into_iter().rfind(is_allowed).unwrap_or(1);
        let tensor = (part > 1).then_some(mesh.tensor * part);
        let stages = (factor > part).then_some(mesh.pipeline * (factor / part));
        let words = [
            tensor.map(|size| format!("split each layer over {size} devices")),
            stages.map(stage_words),
        ];
        change(
            words.into_iter().flatten().collect::<Vec<_>>().join(", "),
            move |settings| {
                (settings.tp, settings.pp) = (tensor.or(settings.tp), stages.or(settings.pp));
            },
        )
    }

    pub fn model_parallel(self) -> Lever {
        self.spare_factors().map(|factor| self.split(factor)).collect()
    }

    pub fn pipeline(self) -> Lever {
        let counts = self
            .spare_factors()
            .map(|factor| factor * self.job.target.mesh.pipeline);
        counts
            .map(|stages| change(stage_words(stages), move |settings| settings.pp = Some(stages)))
            .collect()
    }

    pub fn context_parallel(self) -> Lever {
        let factors = self
            .spare_factors()
            .filter(|_| self.trains() && self.labels().is_some());
        let spread = |size: u64| {
            change(format!("split each sequence over {size} devices"), move |settings| {
                settings.cp = Some(size)
            })
        };
        factors
            .map(|factor| spread(factor * self.job.target.mesh.context))
            .collect()
    }

    pub fn expert_parallel(self) -> Lever {
        let mesh = &self.job.target.mesh;
        let sizes = expert_sizes(&self.labels().unwrap_or_default(), mesh)
            .into_iter()
            .filter(|&size| size > mesh.expert);
        sizes
            .map(|size| {
                change(format!("spread the experts over {size} devices"), move |settings| {
                    settings.ep = Some(size)
                })
            })
            .collect()
    }

    /// Whether a change in how the same tensors are laid out could be enough.
    fn is_near(self, bytes: u64) -> bool {
        let kernels = self.report.ops.iter().fold(0u64, |sum, op| sum.saturating_add(op.runs));
        let is_plain = matches!(self.job.workload, Workload::Forward(_)) && !self.job.target.runtime.parity;
        is_plain && kernels <= MOST_REORDERED_KERNELS && (1..=bytes).contains(&self.device.excess_bytes)
    }

    pub fn tighter_packing(self) -> Lever {
        let slack = self.device.reserved_bytes.saturating_sub(self.device.peak_bytes);
        let applies = self.job.target.runtime.allocator == Allocator::Greedy && self.is_near(slack);
        only_if(applies, "pack the arena more tightly", |settings| {
            settings.allocator = Some(Allocator::Best)
        })
    }

    pub fn leaner_order(self) -> Lever {
        let runtime = &self.job.target.runtime;
        let is_free = runtime.executor == Executor::Direct
            && runtime.order != Order::MinMemory
            && self.job.resolved.priorities.is_empty();
        let applies = is_free && self.is_near(self.device.memory.activations_bytes);
        only_if(applies, "run the ops in an order that needs less memory", |settings| {
            settings.order = Some(Order::MinMemory)
        })
    }

    pub fn batch_words(self, batch: u64) -> String {
        match self.job.resolved.global_batch {
            Some(_) => format!("take more passes of {}", show::grouped(batch)),
            None => format!("lower the batch to {}", show::grouped(batch)),
        }
    }

    /// Halves the batch again and again, for use beside other changes.
    pub fn smaller_batch(self) -> Lever {
        let ladder = Size::Batch.ladder(self.job);
        let halves = std::iter::successors(Size::Batch.of(self.resolved), |&batch| {
            Some(ladder.floor(batch / 2)).filter(|&half| half > 0)
        });
        let lower = |batch| {
            change(self.batch_words(batch), move |settings| {
                settings.batch = Some(Extent::Exactly(batch))
            })
        };
        halves.skip(1).map(lower).collect()
    }

    pub fn half_precision(self) -> Lever {
        let has_bf16 = self.job.target.cluster.main().device.nearest_type(DType::Bf16) == DType::Bf16;
        let half = if has_bf16 && (self.trains() || self.labels().is_some()) {
            DType::Bf16
        } else {
            DType::Fp16
        };
        let is_wide = matches!(self.resolved.precision, Some(DType::Fp64 | DType::Fp32 | DType::Tf32));
        only_if(is_wide, &format!("compute in {half}"), move |settings| {
            settings.precision = Some(half)
        })
    }

    pub fn narrow_cache(self) -> Lever {
        let is_wide = self.resolved.kv_precision.is_some_and(|dtype| dtype.width() > 1.0);
        only_if(is_wide, "keep the KV cache in fp8", |settings| {
            settings.kv_precision = Some(DType::Fp8)
        })
    }

    /// In training, this works only beside [`Self::adapters`].
    pub fn quantized_weights(self) -> Lever {
        let now = self
            .resolved
            .weight_precision
            .or(self.resolved.precision)
            .map_or(0.0, DType::width);
        let types = [DType::Int8, if self.trains() { DType::Nf4 } else { DType::Int4 }];
        let narrower: Vec<DType> = match self.job.target.runtime.ggml {
            true => GGUF_TYPES
                .iter()
                .filter_map(|name| name.parse().ok())
                .filter(|dtype: &DType| dtype.width() * 1.1 < now)
                .collect(),
            false => types.into_iter().filter(|dtype| dtype.width() * 1.5 < now).collect(),
        };
        narrower
            .into_iter()
            .map(|dtype| {
                change(format!("quantize the weights to {dtype}"), move |settings| {
                    settings.weight_precision = Some(dtype)
                })
            })
            .collect()
    }

    pub fn lean_optimizer(self) -> Lever {
        let is_adam = matches!(self.job.resolved.optimizer, Some(Optimizer::Adam | Optimizer::AdamW));
        only_if(is_adam, "use 8-bit Adam", |settings| {
            settings.optimizer = Some(Optimizer::Adam8Bit)
        })
    }

    pub fn adapters(self) -> Lever {
        // For a graph file, only where the training state is what is too large, as it is for a language model.
        let memory = self.device.memory;
        let state = memory
            .weights_bytes
            .saturating_add(memory.gradients_bytes)
            .saturating_add(memory.optimizer_bytes);
        let helps = self.labels().is_some() || Some(state) > self.device.capacity_bytes;
        let applies = self.trains() && self.job.resolved.lora.is_none() && helps;
        only_if(applies, "train only LoRA adapters", |settings| {
            settings.lora = Some(LORA_RANK)
        })
    }

    /// Each doubling of the cluster with its factor, where the cluster is of one kind of rented device.
    fn doublings(self) -> Vec<(u64, Change)> {
        let cluster = &self.job.target.cluster;
        let main = cluster.main();
        let is_rented =
            cluster.members.len() == 1 && matches!(main.device.kind, DeviceKind::Gpu | DeviceKind::Accelerator);
        let grow = |factor: u64| {
            let spec = self.resolved.cluster_of(main.count * factor).ok()?;
            let words = format!("use {} devices", show::grouped(main.count * factor));
            Some((
                factor,
                change(words, move |settings| settings.cluster = Some(spec.clone())),
            ))
        };
        (1..=MOST_DOUBLINGS)
            .filter(|_| is_rented)
            .filter_map(|power| grow(1 << power))
            .collect()
    }

    /// This helps only beside [`Self::zero`].
    pub fn more_replicas(self) -> Lever {
        self.doublings()
            .into_iter()
            .filter(|_| self.trains())
            .map(|(_, grow)| grow)
            .collect()
    }

    pub fn more_devices(self) -> Lever {
        let with_split = |(factor, grow): (u64, Change)| {
            // Replicas share nothing in inference, so they become parts of one.
            let split = self.split(if self.trains() {
                factor
            } else {
                factor * self.job.target.mesh.data
            });
            change(format!("{}, {}", grow.words, split.words), move |settings| {
                (grow.edit)(settings);
                (split.edit)(settings);
            })
        };
        self.doublings().into_iter().map(with_split).collect()
    }

    /// The next devices of the catalogue that could hold the plan. Those of the same name come first, then those that
    /// go in the same kind of node, and then the smallest.
    pub fn larger_devices(self) -> Vec<Change> {
        let main = self.job.target.cluster.main();
        if self.job.target.cluster.members.len() > 1 || self.job.scenario.settings.capacity.is_some() {
            return Vec::new();
        }
        let (own, dtype) = (&*main.device, self.resolved.precision.unwrap_or(DType::Fp32));
        let is_kin = |other: &Device| other.name.split('-').next() == own.name.split('-').next();
        let is_candidate = |other: &Device| {
            other.kind == own.kind
                && (own.kind == DeviceKind::Gpu || is_kin(other))
                && (other.nearest_type(dtype) == dtype || own.nearest_type(dtype) != dtype)
                && other.memory >= Some(self.device.required_bytes)
                && other.flops_per_second(dtype) >= LEAST_SPEED * own.flops_per_second(dtype)
                && (main.count == 1 || other.link.unwrap_or(0.0) >= LEAST_SPEED * own.link.unwrap_or(0.0))
        };
        let mut devices: Vec<Device> = catalogue::priced()
            .filter_map(|entry| entry.clone().into_device().ok())
            .filter(is_candidate)
            .collect();
        let class = |device: &Device| (device.memory.unwrap_or(0) as f64 / MEMORY_CLASS).round() as u64;
        devices.sort_by_key(|device| {
            (
                !is_kin(device),
                device.per_node != own.per_node,
                class(device),
                device.price_per_hour.map(f64::to_bits),
            )
        });
        let swap = |device: &Device| {
            let spec = if main.count > 1 {
                format!("{}x{}", main.count, device.name)
            } else {
                device.name.clone()
            };
            change(format!("move to {spec}"), move |settings| {
                settings.cluster = Some(spec.clone());
                settings.prices = settings.prices.named();
            })
        };
        devices.iter().take(2).map(swap).collect()
    }

    /// More and more of the catalogue's largest GPU, of the same vendor if that has any. This helps only beside
    /// [`Self::zero`].
    pub fn clusters_of_the_largest(self) -> Lever {
        let main = self.job.target.cluster.main();
        let gpus = catalogue::priced()
            .filter_map(|entry| entry.clone().into_device().ok())
            .filter(|device| device.kind == DeviceKind::Gpu && self.trains());
        let largest = gpus.max_by_key(|device| (device.entry.vendor() == main.device.entry.vendor(), device.memory));
        let unpiped = if self.job.target.mesh.pipeline > 1 {
            " with no pipeline"
        } else {
            ""
        };
        let cluster = |device: &Device, power: u32| {
            let spec = format!("{}x{}", main.count << power, device.name);
            change(format!("move to {spec}{unpiped}"), move |settings| {
                // Stacks do not shard the weights of a pipeline.
                (settings.pp, settings.virtual_stages, settings.schedule) = (None, None, None);
                settings.cluster = Some(spec.clone());
                settings.prices = settings.prices.named();
            })
        };
        let powers = |device| (0..=MOST_DOUBLINGS).map(move |power| cluster(device, power));
        largest.iter().flat_map(powers).collect()
    }

    /// For a device that is not the catalogue's, all that can be said is how large it must be.
    pub fn more_capacity(self) -> Lever {
        let is_own = self.job.scenario.settings.capacity.is_some()
            || self.job.target.cluster.main().device.entry.price_date.is_none();
        let needed = least_capacity(self.device.required_bytes, &self.job.target.runtime);
        // Rounded up to a whole number of a unit that is at most a hundredth of it.
        let bytes = needed
            .checked_next_multiple_of(1024u64.pow((needed / 100).max(1).ilog(1024)))
            .unwrap_or(needed);
        only_if(
            is_own,
            &format!("find a device with {}", show::bytes(bytes)),
            move |settings| settings.capacity = Some(ByteSize(bytes)),
        )
    }
}

fn stage_words(stages: u64) -> String {
    format!("use {stages} pipeline stages")
}
