//! Builders of programs, one for each workload. They only emit tasks: the machine times, counts, draws and audits them.

pub mod forward;
pub mod generate;
mod pipeline;
mod traffic;
pub mod train;

use std::sync::Arc;

use crate::compile::{Compiled, Compiler, Key};
use crate::error::Result;
use crate::graph::Guesses;
use crate::machine::{Program, SegmentId};
use crate::scenario::{Job, Workload};

/// One step of a job: a forward pass, a generated batch, or an optimizer step.
pub struct Step {
    pub program: Program,
    pub output: StepOutput,
}

/// What a step gets done.
pub struct StepOutput {
    /// For the facts of the model.
    pub compiled: Arc<Compiled>,
    /// Over the whole cluster.
    pub samples: Option<f64>,
    pub tokens: Option<f64>,
    pub matmul_flops: f64,
    /// In training: the trained weights and the optimizer's state.
    pub checkpoint_bytes: u64,
    pub layers_by_chunk: Option<Vec<u64>>,

    /// In generation: the section at whose end each request has its first token.
    pub first_token_section: Option<usize>,
    /// The segments that stand for the step in a list of its nodes.
    pub listed: Vec<ListedSegment>,
    pub guesses: Guesses,
}

#[derive(Debug, Clone, Copy)]
pub struct ListedSegment {
    pub segment: SegmentId,
    pub runs: u64,
}

impl StepOutput {
    /// Of `passes` of the compiled model, over all replicas.
    fn of_passes(compiled: &Arc<Compiled>, passes: f64) -> Self {
        let inputs = &compiled.facts.inputs;
        let samples = inputs.batch.map(|batch| batch as f64 * passes);
        Self {
            compiled: compiled.clone(),
            samples,
            tokens: samples.zip(inputs.seq).map(|(samples, length)| samples * length as f64),
            matmul_flops: compiled.matmul_flops * passes,
            checkpoint_bytes: 0,
            layers_by_chunk: None,
            first_token_section: None,
            listed: Vec::new(),
            guesses: compiled.guesses.clone(),
        }
    }
}

impl Step {
    pub fn of(compiler: &Compiler, job: &Job) -> Result<Self> {
        match &job.workload {
            Workload::Forward(_) => forward::step(job, &compiler.compile(&Key::forward(job))?),
            Workload::Generate(generation) => generate::step(compiler, job, generation),
            Workload::Train(training) => train::TrainingPlan::new(compiler, job, training)?.into_step(compiler),
        }
    }
}
