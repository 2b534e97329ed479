//! One optimizer step of a parallel plan.
//!
//! The model is compiled once into segments. A plan deals those to chunks, and chunks to stages, so the plans of a
//! search share the compilation.

mod bounds;
mod chunks;
mod closing;
mod passes;
mod state;

use std::sync::Arc;

use self::chunks::Chunks;
use self::passes::ChunkRoutines;
use self::state::SegmentState;
use super::pipeline::{self, FoldedOrder, Pipeline, Wiring};
use super::traffic::TrafficPricer;
use super::{ListedSegment, Step, StepOutput};
use crate::cluster::Mesh;
use crate::compile::{Backward, Compiled, Compiler, Cut, Key, Purpose};
use crate::error::Result;
use crate::graph::{Arena, Group, Phase};
use crate::machine::{Call, Channel, ChannelId, Library, Program, Routine, Section, SegmentId, Stage, Work};
use crate::runtime::{Allocator, Runtime};
use crate::scenario::{Job, Training, Zero, layout};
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

/// Gradients are kept as they come only where one pass makes them, and the rank needs them whole.
fn destination(job: &Job, training: &Training, batch: Option<u64>) -> Destination {
    let runtime = &job.target.runtime;
    let mesh = &job.target.mesh;
    let in_one_pass = batch.map(|batch| batch.saturating_mul(mesh.data));
    let is_one_pass = job.global_batch.is_none() || job.global_batch == in_one_pass;
    let is_whole = training.sharding < Zero::Gradients || mesh.data * mesh.context == 1;
    if runtime.fuses_accumulation {
        Destination::AccumulatedByProducts
    } else if is_one_pass && is_whole && mesh.pipeline == 1 && !runtime.preallocates_gradients {
        Destination::Kept
    } else {
        Destination::Accumulated
    }
}

fn key(job: &Job, training: &Training, destination: Destination) -> Key {
    let mut key = Key::forward(job);
    let mesh = job.target.mesh;
    key.purpose = Purpose::Train(Backward {
        recompute: training.recompute,
        destination,
        has_master_weights: training.has_master_weights,
    });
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

impl<'a> Context<'a> {
    fn new(compiler: &Compiler, job: &'a Job, training: &'a Training) -> Result<Self> {
        let mesh = &job.target.mesh;
        let assumed = destination(job, training, job.variant.binding.sizes.batch);
        let mut compiled = compiler.compile(&key(job, training, assumed))?;
        // Where the file decides the batch, it is known only now.
        let batch = compiled.facts.inputs.batch;
        let destination = destination(job, training, batch);
        if destination != assumed {
            compiled = compiler.compile(&key(job, training, destination))?;
        }
        let micro_batches = layout::micro_batches(job.global_batch, batch, mesh)?;
        layout::check_interleaving(micro_batches, mesh.pipeline, training.virtual_stages)?;
        let pipeline = Pipeline {
            stages: mesh.pipeline as usize,
            chunks: training.virtual_stages as usize,
            micro_batches,
        };
        Ok(Self {
            job,
            training,
            runtime: &job.target.runtime,
            mesh,
            compiled,
            destination,
            sharding: if mesh.size_and_stride(Group::Data).0 > 1 {
                training.sharding
            } else {
                Zero::Off
            },
            wiring: Wiring {
                schedule: pipeline::default_schedule(),
                pipeline,
            },
        })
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
        let mut traffic = context.traffic();
        let routines = chunks
            .kinds()
            .map(|chunk| ChunkRoutines::add(&context, chunk, &mut traffic, &mut library))
            .collect();
        let states = library
            .segments
            .ids()
            .map(|id| SegmentState::add(&context, id, &mut library))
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
            .map(|batch| batch as f64 * self.context.passes())
    }

    fn routines_at(&self, position: usize) -> &ChunkRoutines {
        &self.routines[self.chunks.kind_at(position)]
    }

    /// Between neighbouring chunks.
    fn channels(&self) -> Arena<ChannelId, Channel> {
        let mut traffic = self.context.traffic();
        self.context.wiring.channels(|hop| {
            let bytes = self.library.segments[self.chunks.last_segment_until(hop.position)].result_bytes;
            traffic.activations(bytes, hop.from, hop.to, hop.way)
        })
    }

    /// A stage up to the end of its passes.
    fn stage_of_passes(&self, stage: usize, buffers: &state::StageBuffers) -> Stage {
        let wiring = &self.context.wiring;
        let passes = FoldedOrder::of(wiring.schedule, wiring.pipeline, stage).sections(|turn| {
            let position = wiring.position_of(stage, turn.action);
            let routines = self.routines_at(position);
            let routine = match turn.action.phase {
                Phase::Forward => routines.forward,
                _ if turn.is_last => routines.last_backward,
                _ => routines.backward,
            };
            wiring.call(position, turn.action, routine)
        });
        let opening = Section::once(vec![Call::of(buffers.before_passes)]);
        Stage {
            resident: buffers.resident.clone(),
            sections: std::iter::once(opening).chain(passes).collect(),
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
        stage > 0 && kinds(stage).eq(kinds(stage - 1))
    }

    pub fn into_step(mut self, compiler: &Compiler) -> Result<Step> {
        self.library.channels = self.channels();
        let mut output = StepOutput::of_passes(&self.context.compiled, self.context.passes());
        let micro_batches = self.context.wiring.pipeline.micro_batches;
        output
            .listed
            .extend(self.library.segments.entries().map(|(segment, own)| ListedSegment {
                segment,
                runs: own.trips.saturating_mul(micro_batches),
            }));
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
        self.add_guesses(&mut output);
        Ok(Step {
            program: Program {
                library: self.library,
                stages,
            },
            output,
        })
    }

    fn add_guesses(&self, output: &mut StepOutput) {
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
