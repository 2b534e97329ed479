//! One optimizer step.

use std::sync::Arc;

use super::outcome::Outcome;
use super::{Setup, Simulator};
use crate::error::{Result, bail};

pub type Key = ();
pub type Compiled = ();
pub struct Step;

impl Step {
    pub fn plan(_: &Simulator, _: &Arc<Setup>) -> Result<Self> {
        bail!("training is not built yet")
    }

    pub fn into_outcome(self) -> Result<Outcome> {
        bail!("training is not built yet")
    }
}
