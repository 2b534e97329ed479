//! Reinforcement learning generates its own samples. An engine does so on the same devices, before each step.

use std::sync::Arc;

use super::{TrainingPlan, routine_of};
use crate::compile::{Compiler, Segment};
use crate::error::Result;
use crate::graph::MemoryKind;
use crate::machine::ledger::Ledger;
use crate::machine::{BlockId, Call, Lot, Stage, StateBuffer, Trace, Work};
use crate::memory::{Area, overhead};
use crate::program::{Step, StepOutput, generate};
use crate::scenario::{Generation, Job};
use crate::units::{Picos, show};

/// One batch of an engine.
struct Wave {
    sequences: u64,
    time: Picos,
    bytes: u64,
    matmul_flops: f64,
}

impl Wave {
    fn of(compiler: &Compiler, job: &Job, generation: Generation) -> Result<Self> {
        let Step { program, output } = generate::step(compiler, job, &generation)?;
        let bytes = Ledger::new(&program, false).account(0, Area::working(0)).peak;
        Ok(Self {
            sequences: generation.batch,
            bytes,
            matmul_flops: output.matmul_flops,
            time: Trace::of(program)?.duration,
        })
    }
}

impl TrainingPlan<'_> {
    /// `engine` is a job that generates. It takes the room that the training state leaves, and gives it back.
    pub(super) fn add_rollouts(
        &mut self,
        compiler: &Compiler,
        engine: &Job,
        stages: &mut [Stage],
        output: &mut StepOutput,
    ) -> Result<()> {
        let Some(&generation) = engine.generation() else {
            return Ok(());
        };
        let context = &self.context;
        let sequences = context.compiled.facts.inputs.batch.unwrap_or(1) as f64 * context.passes();
        let each = (sequences / engine.target.mesh.data as f64).ceil() as u64;
        let lot_bytes = |&lot: &Lot| {
            self.library
                .buffers_in(lot, Area::working(0))
                .map(|buffer| buffer.bytes)
                .sum::<u64>()
                .saturating_mul(lot.copies)
        };
        let resident = stages
            .iter()
            .map(|stage| stage.resident.iter().map(lot_bytes).fold(0, u64::saturating_add))
            .max();
        let taken = resident
            .unwrap_or(0)
            .saturating_add(overhead(engine.device(), context.runtime));
        let room = engine
            .device()
            .memory
            .map_or(u64::MAX, |bytes| bytes.saturating_sub(taken));

        let mut waves = each.div_ceil(engine.engine.step_sequences);
        let wave = loop {
            let wave = Wave::of(
                compiler,
                engine,
                Generation {
                    batch: each.div_ceil(waves),
                    ..generation
                },
            )?;
            if wave.bytes <= room || wave.sequences == 1 {
                break wave;
            }
            waves = (2 * waves).min(each);
        };
        output.matmul_flops += wave.matmul_flops * waves as f64;
        output.guesses.add(
            "rollouts",
            format!(
                "vLLM generates {} tokens after a prompt of {} (set it with --prompt), in batches of {} with tp={}, \
                and frees its memory for the step; rewards, and a reference model, are not counted",
                show::grouped(generation.output),
                show::grouped(generation.prompt),
                wave.sequences,
                engine.target.mesh.tensor
            ),
        );
        let buffer = StateBuffer::of_stage("the engine's weights and cache", MemoryKind::KvCache, wave.bytes);
        let lot = Lot {
            set: self.library.buffer_sets.push(vec![buffer]),
            copies: 1,
        };
        let rollouts = Work::Nested {
            name: "rollouts",
            time: wave.time * waves,
        };
        // A peak is reported at a block, so one with no kernels runs while the engine's memory is held.
        let segment = self
            .library
            .segments
            .push(Arc::new(Segment::idle(&self.context.compiled.site)?));
        let marker = Work::Run {
            block: BlockId { segment, index: 0 },
            trips: 0..1,
        };
        let routine = self
            .library
            .routines
            .push(routine_of([Work::Take(lot), marker, rollouts, Work::Free(lot)]));
        for opening in stages.iter_mut().map(|stage| &mut stage.sections[0].calls) {
            *opening = [Call::of(routine)].iter().chain(opening.iter()).copied().collect();
        }
        Ok(())
    }
}
