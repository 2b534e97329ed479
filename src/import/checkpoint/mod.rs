//! A config with what lies beside it, and the comparison of its listed tensors with those that dryfit builds.

pub mod folder;
pub mod safetensors;
#[cfg(test)]
pub mod tests;

use serde_json::Value;

use super::transformer::{Architecture, Families};
use super::{Binding, Bound, Facts, Importer};
use crate::error::Result;
use crate::graph::{Builder, DType, Guesses};
use crate::quantization::ggml::Table;
use crate::transform::{Precision, apply_precision};
use crate::units::show;

/// A smaller difference is a few scales or buffers, and is not worth a warning.
const NOTABLE_DIFFERENCE: f64 = 0.002;
/// A smaller one is rounding.
const LEAST_CORRECTION: f64 = 1e-5;

/// The totals of a checkpoint's headers.
#[derive(Debug, Clone, Copy, Default)]
pub struct Listed {
    pub bytes: u64,
    /// Unknown where elements may be packed into wider ones.
    pub parameters: Option<u64>,
}

#[derive(Debug, Default)]
pub struct Checkpoint {
    pub config: Value,
    /// A GGUF file's types, and the name of its recipe.
    pub table: Option<(Table, DType)>,
    pub listed: Option<Listed>,
    pub guesses: Guesses,
}

/// An architecture, with what its checkpoint says beyond the config.
pub struct Loaded {
    pub architecture: Architecture,
    listed: Option<Listed>,
    guesses: Guesses,
}

impl Checkpoint {
    pub fn of(config: Value) -> Self {
        Self {
            config,
            ..Self::default()
        }
    }

    pub fn load(self, families: &Families) -> Result<Loaded> {
        let mut loaded = Loaded {
            architecture: Architecture::read_with(&self.config, families)?,
            listed: None,
            guesses: self.guesses,
        };
        let quantization = &mut loaded.architecture.quantization;
        quantization.labels = loaded.architecture.labels;
        if let Some((table, name)) = self.table {
            quantization.use_table(table, name);
        }
        if quantization.names_modules() {
            let graph = loaded.plain_pass()?.graph;
            let classes = loaded
                .architecture
                .quantization
                .layer_classes(&graph, &mut loaded.guesses);
            loaded.architecture.distinguish_layers(classes);
        }
        if let Some(listed) = self.listed.filter(|_| loaded.architecture.quantization.is_known()) {
            loaded.follow(listed)?;
        }
        Ok(loaded)
    }
}

impl Loaded {
    fn plain_pass(&self) -> Result<Bound> {
        let binding = Binding::default();
        let mut builder = Builder::new(binding.assumptions.clone());
        let facts = self.architecture.lower(&mut builder, &binding)?;
        Ok(Bound {
            graph: builder.graph,
            facts,
            guesses: builder.guesses,
        })
    }

    /// Makes the weights as large as the headers say.
    fn follow(&mut self, listed: Listed) -> Result<()> {
        let mut bound = self.plain_pass()?;
        let quantization = &mut self.architecture.quantization;
        let precision = Precision {
            weights: quantization.name(),
            ..Precision::default()
        };
        apply_precision(&mut bound.graph, precision, Some(quantization), &mut bound.guesses)?;
        let (parameters, bytes) = bound.weights();
        let correction = listed.bytes as f64 / bytes.max(1) as f64;
        quantization.correction = Some(correction).filter(|_| (correction - 1.0).abs() > LEAST_CORRECTION);
        let is_off = |ratio: f64| (ratio - 1.0).abs() > NOTABLE_DIFFERENCE;
        match listed.parameters {
            Some(own) if is_off(own as f64 / parameters.max(1) as f64) => self.guesses.warn(format!(
                "the file lists {own} parameters, but dryfit builds {parameters} from its metadata: the weights' \
                 bytes are the file's, and times may be off"
            )),
            None if is_off(correction) => self.guesses.warn(format!(
                "the safetensors headers list {} of weights, but the config amounts to {}: the headers' figure is used",
                show::bytes(listed.bytes),
                show::bytes(bytes)
            )),
            _ => {}
        }
        self.listed = Some(listed);
        Ok(())
    }
}

impl Importer for Loaded {
    fn lower(&self, builder: &mut Builder, binding: &Binding) -> Result<Facts> {
        let facts = self.architecture.lower(builder, binding)?;
        builder.guesses.extend(&self.guesses);
        Ok(Facts {
            stored_bytes: self.listed.map(|listed| listed.bytes).or(facts.stored_bytes),
            parameters: self.listed.and_then(|listed| listed.parameters).or(facts.parameters),
            ..facts
        })
    }
}
