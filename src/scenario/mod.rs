//! What is asked: a [`Scenario`] as the user gives it, and the [`Job`] that it resolves to.

pub mod abilities;
mod choices;
pub mod defaults;
mod engine;
mod file;
mod flag;
mod job;
mod kernels;
pub mod layout;
mod refusals;
mod settings;
mod sources;
mod target;
mod training;

use std::fmt::Display;
use std::path::{Path, PathBuf};

pub use crate::runtime::Offload;
pub use choices::{List, Overlap};
pub use engine::{Footprint, MOST_STEP_TOKENS, split_by_layers, splits_layers};
pub use file::flag_texts;
pub(crate) use flag::settings;
pub use flag::{Arity, Extent, Field, Flag, FlagValue, Spelled};
pub use job::{Fault, Generation, Iterations, Job, Variant, Workload};
pub use kernels::{Recompute, Routing};
pub use settings::{AttentionKernel, MasterWeights, Method, Optimizer, Schedule, Settings};
pub use sources::{Given, Sources};
pub use target::Target;
pub use training::{Training, Zero};

use crate::cluster::Cluster;
use crate::error::Result;

/// A model, and how it is to be run.
///
/// Settings have the names and the values of the flags of `dryfit run`; whatever is not set has its default.
///
/// ```
/// let scenario = dryfit::Scenario::new("model.onnx").with("cluster", "l4")?.with("batch", 32)?;
/// assert_eq!(scenario.args(), ["model.onnx", "--batch", "32", "--cluster", "l4"]);
/// # Ok::<(), dryfit::Error>(())
/// ```
#[derive(Debug, Clone, PartialEq)]
pub struct Scenario {
    pub(crate) model: String,
    pub(crate) settings: Settings,
    /// What the tool of its recipe will not start, in place of what the runtime's profile says.
    pub(crate) refuses: Option<&'static [crate::runtime::Rule]>,
}

impl Scenario {
    /// The settings that [`Self::with`] takes.
    pub(crate) const FLAGS: &[Flag] = Settings::FLAGS;

    /// A model file or folder, a preset, or a Hugging Face id in the local cache.
    pub fn new(model: impl AsRef<Path>) -> Self {
        Self {
            model: model.as_ref().to_string_lossy().into_owned(),
            settings: Settings::default(),
            refuses: None,
        }
    }

    /// Sets one flag. A switch takes `true` or `false`; a flag that may be repeated is set once for each value.
    pub fn with(mut self, flag: &str, value: impl Display) -> Result<Self> {
        self.settings.set(flag, &value.to_string())?;
        Ok(self)
    }

    /// The arguments for which `dryfit run` gives the same figures.
    pub fn args(&self) -> Vec<String> {
        let model = if self.model.starts_with('-') {
            format!("./{}", self.model)
        } else {
            self.model.clone()
        };
        std::iter::once(model).chain(self.settings.args()).collect()
    }

    /// The files that a run reads, which no export may overwrite.
    pub(crate) fn files(&self) -> Vec<PathBuf> {
        let Settings {
            cluster,
            runtime,
            costs,
            inputs,
            ..
        } = &self.settings;
        let named = [
            cluster.as_deref().and_then(Cluster::file_in),
            runtime.as_deref().and_then(crate::runtime::file_in),
        ];
        let tables = [costs, inputs].into_iter().flatten().map(Path::new);
        let model = crate::import::model_file(Path::new(&self.model)).ok();
        named
            .into_iter()
            .flatten()
            .chain(tables)
            .map(Path::to_owned)
            .chain(model)
            .collect()
    }
}
