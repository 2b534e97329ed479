//! Forward passes, on one device or through the stages of a pipeline.

use std::sync::Arc;

use super::traffic::TrafficPricer;
use super::{ListedSegment, Step, StepOutput};
use crate::compile::{self, Compiled};
use crate::error::{Result, ensure};

use crate::machine::{BlockId, Call, Library, Program, Routine, Section, SegmentId, Series, Stage, Way, Work};
use crate::scenario::{Job, layout};
use crate::units::Picos;

/// One pass, ready to be put in a section.
pub struct PassCalls {
    /// One for each stage.
    pub calls: Vec<Call>,
    pub segments: Vec<SegmentId>,
}

impl Program {
    pub fn empty(stages: usize) -> Self {
        Self {
            library: Library::default(),
            is_staggered: false,
            stages: vec![Stage::default(); stages],
        }
    }

    /// One pass through all stages.
    pub fn of_pass(job: &Job, compiled: &Compiled) -> Self {
        let mut program = Self::empty(compiled.segments.len());
        let pass = program.add_pass(job, compiled, Picos::ZERO, Series::None);
        program.add_section(&pass.calls, 1);
        program
    }

    /// Adds to the library a pass of a model that is cut into the program's stages. `host_time` goes before it.
    pub fn add_pass(&mut self, job: &Job, compiled: &Compiled, host_time: Picos, series: Series) -> PassCalls {
        let library = &mut self.library;
        let mut traffic = TrafficPricer::new(job, &compiled.site);
        let mut pass = PassCalls {
            calls: Vec::new(),
            segments: Vec::new(),
        };
        let mut receives = None;
        for (stage, segment) in compiled.segments.iter().enumerate() {
            let id = library.segments.push(segment.clone());
            let mut routine = Routine::waiting_for_device();
            if stage == 0 {
                routine.push(Work::Host(host_time + compiled.on_host.time));
            }
            routine.push(Work::Run {
                block: BlockId { segment: id, index: 0 },
                trips: 0..1,
            });
            let sends = (stage + 1 < compiled.segments.len()).then(|| {
                library
                    .channels
                    .push(traffic.activations(segment.result_bytes, stage, stage + 1, Way::Onward))
            });
            pass.calls.push(Call {
                receives,
                routine: Some(library.routines.push(routine)),
                sends,
                series,
            });
            pass.segments.push(id);
            receives = sends;
        }
        pass
    }

    /// Appends a section in which each stage makes one of `calls`, or none if they run out.
    pub fn add_section(&mut self, calls: &[Call], repeats: u64) {
        for (index, stage) in self.stages.iter_mut().enumerate() {
            stage.sections.push(Section {
                calls: calls.get(index).copied().into_iter().collect(),
                repeats,
            });
        }
    }
}

impl PassCalls {
    pub fn listed(&self) -> impl Iterator<Item = ListedSegment> {
        self.segments.iter().map(|&segment| ListedSegment { segment, runs: 1 })
    }
}

/// As many passes as `--global-batch` needs.
pub fn step(job: &Job, compiled: &Arc<Compiled>) -> Result<Step> {
    let mesh = &job.target.mesh;
    let is_spread = compiled.site.placement.is_spread;
    ensure!(
        mesh.pipeline == 1 || !is_spread,
        "a graph that is spread over devices by its file cannot also be cut into stages",
        help("drop --pp")
    );
    let passes = layout::micro_batches(job.global_batch, compiled.facts.inputs.batch, mesh)?;
    let mut program = Program::empty(compiled.segments.len());
    let pass = program.add_pass(
        job,
        compiled,
        Picos::ZERO,
        Series::MicroBatches {
            chunk: 0,
            pass: compile::Pass::Forward,
        },
    );
    program.add_section(&pass.calls, passes);

    let replicas = if is_spread { 1 } else { mesh.data };
    let mut output = StepOutput::of_passes(compiled, passes as f64 * replicas as f64);
    output.listed.extend(pass.listed());
    if compiled.facts.holds_training_step {
        let exchange = if replicas > 1 {
            ", and its replicas exchange no gradients"
        } else {
            ""
        };
        let message = format!("the graph holds its own training step, which is simulated as it stands{exchange}");
        output.guesses.add("train", message);
    }
    Ok(Step { program, output })
}
