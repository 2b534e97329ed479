//! From a model file to a graph. A file is parsed once, and bound to sizes many times.

mod axes;
pub mod checkpoint;
mod detect;
mod dynamic;
pub mod gguf;
pub mod hub;
mod onnx;
mod pytorch;
mod sizes;
mod tensorflow;
#[cfg(test)]
mod tests;
mod tflite;
pub mod transformer;
#[cfg(any(test, target_family = "wasm"))]
mod weightless;

use std::path::{Path, PathBuf};

use bytes::Bytes;

pub use axes::{is_batch_name, is_sequence_name};
pub use detect::model_file;
#[cfg(test)]
pub use pytorch::zipped;
pub use sizes::{DeclaredInput, Dim, Inputs, Sizes};
#[cfg(any(test, target_family = "wasm"))]
pub use weightless::without_weights;

use self::checkpoint::Checkpoint;
use self::transformer::{Families, presets};
use crate::error::{Error, Located, Result, ensure};
use crate::graph::{Assumptions, Builder, Graph, Guesses, MemoryKind, Role};
use crate::names::{self, choice};
use crate::quantization::Quantization;

choice! {
    /// The kinds of model that dryfit reads.
    pub enum Format as "format" {
        TensorFlow = "tensorflow",
        Onnx = "onnx",
        PyTorch = "pytorch",
        TfLite = "tflite",
        Transformer = "transformer",
        Gguf = "gguf",
    }
}

/// Everything that decides which graph a model file gives.
#[derive(Debug, Clone, Default, PartialEq, Eq, Hash)]
pub struct Binding {
    pub sizes: Sizes,
    pub assumptions: Assumptions,
    /// An importer may skip what these do not need. The pruning pass has the last word.
    pub fetches: Vec<String>,
    pub feeds: Vec<String>,
    /// See the file as Grappler does: calls and loops are single nodes, and every branch runs.
    pub parity: bool,
    pub build: transformer::Build,
}

/// What an importer knows about a model besides its graph.
#[derive(Debug, Clone, Default)]
pub struct Facts {
    pub inputs: Inputs,
    /// The bytes of all stored tensors as the file counts them, where that is not the sum over the graph's sources.
    pub stored_bytes: Option<u64>,
    /// Likewise for parameters, such as packed ones.
    pub parameters: Option<u64>,
    /// The parameters of the experts that one token does not visit.
    pub idle_parameters: u64,
    /// By name, the stored tensors that do not stand for one parameter an element: their parameters, and idle ones.
    pub unusual_weights: rustc_hash::FxHashMap<compact_str::CompactString, (u64, u64)>,
    /// Set when the graph's axes are labelled, so that it can be sharded.
    pub labels: Option<crate::graph::Labels>,
    /// The graph computes gradients and updates its own weights.
    pub holds_training_step: bool,
    /// The nodes are the kernels that really run, so that no idiom is to be recovered.
    pub is_literal: bool,
    /// Values that pruning must keep although no fetch reads them: the back edges of loops, as Grappler sees them.
    pub back_edges: Vec<crate::graph::ValueId>,
}

/// A parsed file of one format.
pub trait Importer: Send + Sync {
    /// Builds the graph, and sets its outputs.
    fn lower(&self, builder: &mut Builder, binding: &Binding) -> Result<Facts>;
}

/// A model with concrete sizes.
#[derive(Debug, Clone)]
pub struct Bound {
    pub graph: Graph,
    pub facts: Facts,
    pub guesses: Guesses,
}

pub struct Model {
    /// What the user called it.
    pub name: String,
    /// The file that was read, unless it is built in.
    pub path: Option<PathBuf>,
    pub format: Format,
    /// Set for a config.
    pub architecture: Option<transformer::Architecture>,
    importer: Box<dyn Importer>,
}

impl Model {
    /// Opens a file, a folder, a preset or a Hugging Face id. A file's content decides its format.
    pub fn open(spec: &str) -> Result<Self> {
        Self::open_with(spec, &Families::default())
    }

    pub fn open_with(spec: &str, families: &Families) -> Result<Self> {
        let exists = Path::new(spec).exists();
        let cached = (!exists && !presets::is_name(spec))
            .then(|| hub::cached(spec))
            .flatten();
        let named = || presets::find(spec).cloned().or_else(|| presets::spelled_out(spec));
        let path = match (cached, (!exists).then(named).flatten()) {
            (Some(cached), _) => cached,
            (None, Some(config)) => {
                return Self::from_checkpoint(spec, None, Format::Transformer, Checkpoint::of(config), families);
            }
            (None, None) => detect::model_file(Path::new(spec))?,
        };
        let bytes = crate::files::map(&path).map_err(|error| {
            if exists {
                error
            } else {
                detect::explain_absence(spec, error)
            }
        })?;
        Self::parse(spec, Some(&path), bytes, families).at(|| path.display())
    }

    /// Reads a file of any format from its bytes, and never touches the file system.
    pub fn from_bytes(name: &str, bytes: Bytes, families: &Families) -> Result<Self> {
        Self::parse(name, None, bytes, families).at(|| name)
    }

    /// Likewise for a file among others in memory, where its shards and its quantization are looked for.
    pub fn among(files: &rustc_hash::FxHashMap<String, Bytes>, name: &str, families: &Families) -> Result<Self> {
        let find = |path: &Path| files.get(&*path.to_string_lossy()).cloned().map(Ok);
        let open =
            |path: &Path| find(path).unwrap_or_else(|| Err(Error::new("this file was not given").at(path.display())));
        let (path, bytes) = (Path::new(name), open(Path::new(name))?);
        let (format, checkpoint) = match detect::config(&bytes).at(|| name)? {
            Some(config) => (Format::Transformer, Checkpoint::among(config, path, &find)),
            None if bytes.starts_with(gguf::MAGIC) => (Format::Gguf, gguf::read(&bytes, Some(path), &open)),
            None => return Self::from_bytes(name, bytes, families),
        };
        Self::from_checkpoint(name, None, format, checkpoint.at(|| name)?, families).at(|| name)
    }

    /// `path` is where the bytes came from, if from a file.
    fn parse(name: &str, path: Option<&Path>, bytes: Bytes, families: &Families) -> Result<Self> {
        if let Some(config) = detect::config(&bytes)? {
            let checkpoint = match path {
                Some(path) => Checkpoint::beside(config, path)?,
                None => Checkpoint::of(config),
            };
            return Self::from_checkpoint(name, path, Format::Transformer, checkpoint, families);
        }
        if bytes.starts_with(gguf::MAGIC) {
            let checkpoint = gguf::read(&bytes, path, &crate::files::map)?;
            return Self::from_checkpoint(name, path, Format::Gguf, checkpoint, families);
        }
        let (format, importer) = detect::parse(bytes, name, path)?;
        Ok(Self {
            name: name.to_owned(),
            path: path.map(Path::to_owned),
            format,
            architecture: None,
            importer,
        })
    }

    fn from_checkpoint(
        name: &str,
        path: Option<&Path>,
        format: Format,
        checkpoint: Checkpoint,
        families: &Families,
    ) -> Result<Self> {
        let loaded = checkpoint.load(families)?;
        Ok(Self {
            name: name.to_owned(),
            path: path.map(Path::to_owned),
            format,
            architecture: Some(loaded.architecture.clone()),
            importer: Box::new(loaded),
        })
    }

    /// What the model's own files say about its weights.
    pub fn quantization(&self) -> Option<&Quantization> {
        self.architecture
            .as_ref()
            .map(|architecture| &architecture.quantization)
    }

    #[cfg(test)]
    pub fn built_by(name: &str, importer: impl Importer + 'static) -> Self {
        Self {
            name: name.to_owned(),
            path: None,
            format: Format::Onnx,
            architecture: None,
            importer: Box::new(importer),
        }
    }

    pub fn bind(&self, binding: &Binding) -> Result<Bound> {
        self.bind_checked(binding).at(|| &self.name)
    }

    fn lower(&self, binding: &Binding, assumptions: Assumptions) -> Result<(Builder, Facts)> {
        let mut builder = Builder::new(assumptions);
        let facts = self
            .importer
            .lower(&mut builder, binding)
            .map_err(|error| self.explain_feed(error, binding))?;
        Ok((builder, facts))
    }

    /// Only TensorFlow's importer starts at a feed; the others lower the whole model, which is then cut.
    fn explain_feed(&self, error: Error, binding: &Binding) -> Error {
        let mut without = binding.clone();
        without.sizes.shapes.retain(|(name, _)| !binding.feeds.contains(name));
        if self.format == Format::TensorFlow || without == *binding {
            return error;
        }
        let mut builder = Builder::new(binding.assumptions.clone());
        if self.importer.lower(&mut builder, &without).is_err() {
            return error;
        }
        error.with_help("--shape sizes a feed only in a TensorFlow graph; here, size the model's own inputs instead")
    }

    fn bind_checked(&self, binding: &Binding) -> Result<Bound> {
        let (builder, facts) = dynamic::lower(binding, |assumptions| self.lower(binding, assumptions))?;
        for (name, _) in binding.assumptions.trips.iter().filter(|(name, _)| !name.is_empty()) {
            let loops = builder.loops.iter().map(|(known, _)| known.as_str());
            if !loops.clone().any(|known| known == name) {
                return Err(names::unknown("loop", name, loops).at("--trips"));
            }
        }
        let is_for_all = binding.assumptions.trips.iter().any(|(name, _)| name.is_empty());
        ensure!(
            !is_for_all || builder.loops.iter().any(|&(_, applied)| applied),
            "--trips is given, but no loop has an unknown count",
            help("drop it, or name a loop to override: --trips NAME=N")
        );
        let mut guesses = facts.inputs.guesses.clone();
        guesses.extend(&facts.inputs.doubts);
        guesses.extend(&builder.guesses);
        debug_assert_eq!(builder.graph.verify(), Ok(()));
        Ok(Bound {
            graph: builder.graph,
            facts,
            guesses,
        })
    }
}

impl Bound {
    /// Makes the counts those of the graph as it is now, and no longer those of the whole file.
    pub fn recount_weights(&mut self) {
        let (mut parameters, mut idle) = (0u64, 0u64);
        self.graph.visit(&mut |graph, node, _| {
            let weights = node.outputs.iter().map(|&output| &graph[output]);
            for value in weights.filter(|value| node.role() == Some(Role::Weight) && value.kind == MemoryKind::Weights)
            {
                let own = self
                    .facts
                    .unusual_weights
                    .get(value.name.as_str())
                    .copied()
                    .unwrap_or((value.elements(), 0));
                (parameters, idle) = (parameters.saturating_add(own.0), idle.saturating_add(own.1));
            }
        });
        (
            self.facts.parameters,
            self.facts.idle_parameters,
            self.facts.stored_bytes,
        ) = (Some(parameters), idle, None);
    }

    /// The parameters, and the bytes of all stored tensors.
    pub fn weights(&self) -> (u64, u64) {
        let (mut parameters, mut bytes) = (0u64, 0u64);
        self.graph.visit(&mut |graph, node, times| {
            let stored = node.outputs.iter().map(|&output| &graph[output]);
            for value in stored.filter(|value| node.is_stored() && value.kind == MemoryKind::Weights) {
                let counted = if node.role() == Some(Role::Weight) {
                    value.elements()
                } else {
                    0
                };
                parameters = parameters.saturating_add(counted.saturating_mul(times.copies));
                bytes = bytes.saturating_add(value.bytes().saturating_mul(times.copies));
            }
        });
        (
            self.facts.parameters.unwrap_or(parameters),
            self.facts.stored_bytes.unwrap_or(bytes),
        )
    }
}
