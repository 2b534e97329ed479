//! The whole time of a step: the model, the engine's own work, and the drafts of speculative decoding.

use super::steps::{Batch, SequenceGroup, StepTable};
use crate::cache::Shared;
use crate::error::Result;
use crate::runtime::Runtime;
use crate::units::Picos;

/// The chance that a first draft is accepted, and then each further one. On DeepSeek-R1 with random prompts, published
/// runs yield 1.8 tokens a step with one draft, and 2.55 with three.
const FIRST_ACCEPTANCE: f64 = 0.8;
const FURTHER_ACCEPTANCE: f64 = 0.6;

pub fn usual_yield(drafts: u64) -> f64 {
    let tokens = 1.0
        + (0..drafts as i32)
            .map(|draft| FIRST_ACCEPTANCE * FURTHER_ACCEPTANCE.powi(draft))
            .sum::<f64>();
    (tokens * 100.0).round() / 100.0
}

#[derive(Clone, PartialEq)]
pub enum Drafter {
    /// Drafts are looked up in the text, or there are none.
    Free,
    /// The model's table has one pass through its prediction layers. This one lacks them.
    Layers {
        without: Shared<StepTable>,
    },
    Model(Shared<StepTable>),
}

#[derive(Clone, PartialEq)]
pub struct Timer {
    pub runtime: Shared<Runtime>,
    pub model: Shared<StepTable>,
    pub drafter: Drafter,
    pub drafts: u64,
}

impl Timer {
    pub fn seconds(&self, batch: &Batch) -> Result<f64> {
        let step = self.model.seconds(batch)? + self.drafting_seconds(batch)?;
        let sequences = batch.sequences().round() as u64;
        Ok(step
            + self
                .runtime
                .scheduling_time(sequences, Picos::from_seconds(step))
                .seconds())
    }

    /// A drafter's first pass reads all that the model has. Each further draft takes a pass of one token a sequence.
    fn drafting_seconds(&self, batch: &Batch) -> Result<f64> {
        let further = if batch.decoding.count > 0.0 {
            self.drafts.saturating_sub(1) as f64
        } else {
            0.0
        };
        let single = Batch {
            decoding: SequenceGroup {
                queries: 1.0,
                ..batch.decoding
            },
            ..Batch::default()
        };
        let (first, each) = match &self.drafter {
            Drafter::Free => return Ok(0.0),
            Drafter::Layers { without } => (0.0, (self.model.seconds(&single)? - without.seconds(&single)?).max(0.0)),
            Drafter::Model(draft) => (draft.seconds(batch)?, draft.seconds(&single)?),
        };
        Ok(first + further * each + (1.0 + further) * self.runtime.draft_time.0.seconds())
    }
}
