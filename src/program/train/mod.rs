//! One optimizer step of a parallel plan.
//!
//! The model is compiled once into segments. A plan deals those to chunks, and chunks to stages, so the plans of a
//! search share the compilation.

mod bounds;
mod chunks;
mod closing;
mod passes;
mod rollouts;
mod state;

use std::sync::Arc;

pub use self::bounds::Totals;
use self::chunks::Chunks;
use self::passes::ChunkRoutines;
use self::state::SegmentState;
use super::pipeline::{self, FoldedOrder, Pipeline, Wiring};
use super::traffic::TrafficPricer;
use super::{ListedSegment, Step, StepOutput};
use crate::cluster::{Host, Mesh};
use crate::compile::{Backward, Compiled, Compiler, Cut, Key, Pass, Purpose};
use crate::error::Result;
use crate::graph::{Arena, DType, Group};
use crate::machine::{Call, Channel, ChannelId, Library, Program, Routine, Section, SegmentId, Stage, Work};
use crate::runtime::{Allocator, Runtime, Sharder};
use crate::scenario::{Job, Method, Offload, Overlap, Training, Zero, layout};
use crate::transform::Destination;

/// What every part of the builder goes by.
struct Context<'a> {
    job: &'a Job,
    training: &'a Training,
    runtime: &'a Runtime,
    mesh: &'a Mesh,
    compiled: Arc<Compiled>,
    destination: Destination,
    /// `Off` where there is nothing to shard over.
    sharding: Zero,
    wiring: Wiring,
    order: FoldedOrder,
    /// Where anything is offloaded.
    host: Option<Host>,
    /// `None` is each weight's own.
    gradient_type: Option<DType>,
    /// No gradient outlives the update of its weight, which comes at once.
    frees_gradients: bool,
    /// A frozen copy of the trained weights is kept. Beside adapters, the model itself serves.
    has_reference: bool,
}

/// A step that is laid out, but not yet a whole program. A search takes its bounds from this.
pub struct TrainingPlan<'a> {
    context: Context<'a>,
    library: Library,
    chunks: Chunks,
    /// Of each kind of chunk.
    routines: Vec<ChunkRoutines>,
    states: Arena<SegmentId, SegmentState>,
}

/// Each replica makes one pass in a step.
fn is_one_pass(job: &Job, batch: Option<u64>) -> bool {
    let in_one_pass = batch.map(|batch| batch.saturating_mul(job.target.mesh.data));
    job.global_batch.is_none() || job.global_batch == in_one_pass
}

/// Gradients are kept as they come only where one pass makes them, and the rank needs them whole.
fn destination(job: &Job, training: &Training, batch: Option<u64>) -> Destination {
    let runtime = &job.target.runtime;
    let mesh = &job.target.mesh;
    let is_one_pass = is_one_pass(job, batch);
    let is_whole = (training.sharding < Zero::Gradients || mesh.data * mesh.context == 1)
        && !training.offload.has(Offload::Gradients);
    if runtime.fuses_accumulation {
        Destination::AccumulatedByProducts
    } else if is_one_pass && is_whole && mesh.pipeline == 1 && !runtime.preallocates_gradients {
        Destination::Kept
    } else {
        Destination::Accumulated
    }
}

fn backward(job: &Job, training: &Training, batch: Option<u64>) -> Backward {
    Backward {
        recompute: training.recompute,
        destination: destination(job, training, batch),
        has_master_weights: training.has_master_weights,
        recomputed_layers: training.recomputed_layers,
        gradient_type: training.gradient_type,
        frees_gradients: training.overlap.has(Overlap::Optimizer) && is_one_pass(job, batch),
        offloads_activations: training.offload.has(Offload::Activations),
        is_split: training.schedule.splits_backward(),
        hides_tensor_traffic: training.overlap.has(Overlap::Tensor),
        hides_expert_traffic: training.overlap.has(Overlap::Expert),
    }
}

fn key(job: &Job, training: &Training, backward: Backward) -> Key {
    let mut key = Key::forward(job);
    let mesh = job.target.mesh;
    key.purpose = Purpose::Train(backward);
    key.cut = match job.model().architecture {
        Some(_) => Cut::AtLayers,
        None => Cut::Into {
            parts: mesh.pipeline * training.virtual_stages,
            balance: job.target.runtime.stage_balance,
        },
    };
    // No collective within a block depends on how the other ranks divide into replicas and stages.
    key.target.mesh = Mesh {
        data: mesh.data * mesh.pipeline,
        pipeline: 1,
        ..mesh
    };
    key
}

/// Alternating layers stay folded as a pattern, unless they are counted one by one or a chunk would get none.
fn compile(compiler: &Compiler, job: &Job, training: &Training, backward: Backward) -> Result<Arc<Compiled>> {
    let mut key = key(job, training, backward);
    key.variant.binding.build.single_layers = backward.recomputed_layers.is_some();
    let compiled = compiler.compile(&key)?;
    let layers = || compiled.segments.iter().filter(|segment| segment.is_layer);
    let chunks = job.target.mesh.pipeline * training.virtual_stages;
    if layers().all(|segment| segment.layers_per_trip == 1)
        || layers().map(|segment| segment.trips).sum::<u64>() >= chunks
    {
        return Ok(compiled);
    }
    key.variant.binding.build.single_layers = true;
    compiler.compile(&key)
}

impl<'a> Context<'a> {
    fn new(compiler: &Compiler, job: &'a Job, training: &'a Training) -> Result<Self> {
        let mesh = &job.target.mesh;
        let assumed = backward(job, training, job.variant.binding.sizes.batch);
        let mut compiled = compile(compiler, job, training, assumed)?;
        // Where the file decides the batch, it is known only now.
        let batch = compiled.facts.inputs.batch;
        let backward = backward(job, training, batch);
        if backward != assumed {
            compiled = compile(compiler, job, training, backward)?;
        }
        let samples = batch.map(|sequences| sequences / training.sequences_per_sample);
        let micro_batches = layout::micro_batches(job.resolved.global_batch, samples, mesh)?;
        layout::check_schedule(training, micro_batches, mesh.pipeline)?;
        let schedule = pipeline::order_of(training.schedule);
        let pipeline = Pipeline {
            stages: mesh.pipeline as usize,
            chunks: training.virtual_stages as usize * schedule.copies(),
            micro_batches,
        };
        Ok(Self {
            job,
            training,
            runtime: &job.target.runtime,
            mesh,
            host: (!training.offload.is_empty()).then(|| job.target.cluster.host()),
            gradient_type: backward.gradient_type(compiled.is_mixed, &job.target.runtime),
            frees_gradients: backward.frees_gradients,
            has_reference: training.method == Method::Dpo && job.variant.lora_rank.is_none(),
            compiled,
            destination: backward.destination,
            sharding: if mesh.size_and_stride(Group::Data).0 > 1 {
                training.sharding
            } else {
                Zero::Off
            },
            wiring: Wiring::new(schedule, pipeline),
            order: FoldedOrder::of(training.schedule, pipeline)?,
        })
    }

    fn offloads(&self, what: Offload) -> bool {
        self.training.offload.has(what)
    }

    /// At stage 2, FSDP too keeps only shards between passes, but holds the whole from the forward to the backward one.
    fn gathers_in(&self, pass: Pass) -> bool {
        let is_fsdp = self.runtime.sharder.is_fully_sharded();
        self.sharding == Zero::Weights || (self.sharding == Zero::Gradients && is_fsdp && pass == Pass::Forward)
    }

    /// FSDP1 reshards frozen weights from a hook on each layer's inputs, and the hook keeps their gradients.
    fn holds_input_gradients(&self) -> bool {
        self.runtime.sharder == Sharder::Fsdp1
            && self.sharding >= Zero::Gradients
            && self.job.variant.lora_rank.is_some()
    }

    /// Under mixed precision, PEFT prepares a model of bitsandbytes by widening all else to fp32, and so its residuals.
    fn widens_frozen_rest(&self) -> bool {
        self.runtime.peft_adapters && self.compiled.is_mixed && self.job.variant.types.weights == Some(DType::Nf4)
    }

    fn shard_group(&self) -> u64 {
        self.training.shard_group.unwrap_or(u64::MAX)
    }

    fn traffic(&self) -> TrafficPricer<'_> {
        TrafficPricer::new(self.job, &self.compiled.site)
    }

    /// Over all replicas.
    fn passes(&self) -> f64 {
        self.wiring.pipeline.micro_batches as f64 * self.mesh.data as f64
    }
}

impl<'a> TrainingPlan<'a> {
    pub fn new(compiler: &Compiler, job: &'a Job, training: &'a Training) -> Result<Self> {
        let context = Context::new(compiler, job, training)?;
        let mut library = Library {
            segments: context.compiled.segments.iter().cloned().collect(),
            ..Library::default()
        };
        let chunks = Chunks::deal(&context, &library)?;
        let states: Arena<_, _> = library
            .segments
            .ids()
            .map(|id| SegmentState::add(&context, id, &mut library))
            .collect();
        if training.method == Method::Dpo {
            context
                .compiled
                .segments
                .iter()
                .for_each(|segment| _ = library.segments.push(Arc::new(segment.frozen())));
        }
        let mut traffic = context.traffic();
        let routines = chunks
            .kinds()
            .map(|chunk| ChunkRoutines::add(&context, chunk, &states, &mut traffic, &mut library))
            .collect();
        Ok(Self {
            context,
            library,
            chunks,
            routines,
            states,
        })
    }

    /// The samples of one step, over all replicas.
    pub fn samples(&self) -> Option<f64> {
        self.context
            .compiled
            .facts
            .inputs
            .batch
            .map(|batch| batch as f64 * self.context.passes() / self.context.training.sequences_per_sample as f64)
    }

    fn routines_at(&self, position: usize) -> &ChunkRoutines {
        &self.routines[self.chunks.kind_at(position)]
    }

    /// Between neighbouring chunks.
    fn channels(&self) -> Arena<ChannelId, Channel> {
        let mut traffic = self.context.traffic();
        // The chunks of an interleaved stage mostly send the same to the same neighbour.
        let mut latest: Vec<[Option<(u64, Channel)>; 2]> = vec![[None; 2]; self.context.wiring.pipeline.stages];
        self.context.wiring.channels(|hop| {
            let bytes = self.library.segments[self.chunks.last_segment_until(hop.position)].result_bytes;
            let latest = &mut latest[hop.from][hop.way as usize];
            latest.take_if(|(sent, channel)| (*sent, channel.to) != (bytes, hop.to));
            let priced = || (bytes, traffic.activations(bytes, hop.from, hop.to, hop.way));
            latest.get_or_insert_with(priced).1
        })
    }

    /// A stage up to the end of its passes.
    fn stage_of_passes(&self, stage: usize, buffers: &state::StageBuffers) -> Stage {
        let wiring = &self.context.wiring;
        let passes = self.context.order.sections(stage, |turn| {
            let position = wiring.position_of(stage, turn.action);
            let routines = self.routines_at(position);
            let routine = match (turn.action.pass, routines.weight_gradients) {
                (Pass::Forward, _) => routines.forward,
                (Pass::WeightGradients, Some(own)) => own.routine(turn.is_last),
                _ => routines.backward.routine(turn.is_last),
            };
            wiring.call(position, turn.action, routine)
        });
        let opening = Section::once(vec![Call::of(buffers.before_passes)]);
        // The closing follows.
        let mut sections = Vec::with_capacity(passes.len() + 2);
        sections.extend(std::iter::once(opening).chain(passes));
        Stage {
            resident: buffers.resident.clone(),
            sections,
            deferred_bytes: buffers.deferred_bytes,
        }
    }

    /// Whether a stage has the same chunks as the one before it.
    fn is_like_previous(&self, stage: usize) -> bool {
        let kinds = |stage| {
            self.context
                .wiring
                .positions(stage)
                .map(|position| self.chunks.kind_at(position))
        };
        stage > 0 && self.context.wiring.schedule.copies() == 1 && kinds(stage).eq(kinds(stage - 1))
    }

    pub fn into_step(mut self, compiler: &Compiler) -> Result<Step> {
        self.library.channels = self.channels();
        let mut output = StepOutput::of_passes(&self.context.compiled, self.context.passes());
        let micro_batches = self.context.wiring.pipeline.micro_batches;
        output.samples = self.samples();
        output.layers_by_chunk = self.layers_by_chunk();
        output.checkpoint_bytes = self.checkpoint_bytes();
        if self.context.training.method == Method::Dpo {
            output.matmul_flops += self.context.compiled.forward_flops * self.context.passes();
        }
        let trained = self.library.segments.entries().take(self.states.len());
        output.listed.extend(
            trained
                .filter(|(_, own)| own.trips > 0)
                .map(|(segment, own)| ListedSegment {
                    segment,
                    runs: own.trips.saturating_mul(micro_batches),
                }),
        );
        let mut stages = Vec::new();
        let mut closings = Vec::new();
        let mut buffers = self.add_stage_buffers(0);
        let mut closing = self.add_closing(compiler, 0)?;
        output.listed.push(ListedSegment {
            segment: closing.update_segment,
            runs: 1,
        });
        for stage in 0..self.context.wiring.pipeline.stages {
            if stage > 0 && !self.is_like_previous(stage) {
                buffers = self.add_stage_buffers(stage);
                closing = self.add_closing(compiler, stage)?;
            }
            stages.push(self.stage_of_passes(stage, &buffers));
            closings.push(closing.around(&buffers));
        }
        self.close(&mut stages, closings);
        if let Some(rollouts) = &self.context.job.rollouts {
            self.add_rollouts(compiler, rollouts, &mut stages, &mut output)?;
        }
        self.add_guesses(&mut output);
        Ok(Step {
            program: Program {
                is_staggered: self.context.wiring.schedule.is_staggered(),
                library: self.library,
                stages,
            },
            output,
        })
    }

    fn layers_by_chunk(&self) -> Option<Vec<u64>> {
        let layers_at = |position| {
            let portions = self.chunks.at(position).iter();
            portions
                .map(|portion| portion.trips * self.library.segments[portion.segment].layers_per_trip)
                .sum()
        };
        let has_layers = self.context.mesh.pipeline > 1 && self.context.job.model().architecture.is_some();
        has_layers.then(|| (0..self.context.wiring.chunk_count()).map(layers_at).collect())
    }

    fn checkpoint_bytes(&self) -> u64 {
        let segments = self.states.iter().zip(self.library.segments.iter());
        segments
            .map(|(state, segment)| state.checkpoint_bytes * segment.trips as f64)
            .sum::<f64>() as u64
    }

    fn add_guesses(&self, output: &mut StepOutput) {
        if let Some(host) = &self.context.host {
            output.guesses.extend(&host.guesses);
        }
        if self.context.holds_input_gradients() {
            output.guesses.add("fsdp", "beside frozen weights, FSDP1 is taken to hold one more hidden state for each layer, as measured runs do");
        }
        if matches!(self.context.runtime.allocator, Allocator::Greedy | Allocator::Best) {
            let message = "no static plan is made for a training step: the arena is taken to be as high as the peak";
            output.guesses.add("allocator", message);
        }
        if self.context.keeps_wide_weights() && self.context.mesh.data > 1 {
            output.guesses.add(
                "zero",
                "stage 1 is PyTorch's sharded optimizer, which leaves the fp32 weights whole; \
                --runtime deepspeed or megatron shards them too",
            );
        }
    }
}

/// A routine of tasks for the device alone.
fn routine_of(works: impl IntoIterator<Item = Work>) -> Routine {
    let mut routine = Routine::default();
    works.into_iter().for_each(|work| _ = routine.push(work));
    routine
}
