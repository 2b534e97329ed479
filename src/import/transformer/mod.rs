//! Transformers from a Hugging Face `config.json`, built as the ordinary IR with labelled axes.

mod architecture;
#[cfg(test)]
mod block_tests;
mod config;
mod emit;
mod family;
mod formula;
mod plan;
pub mod presets;
#[cfg(test)]
mod tests;
mod trace;

pub use architecture::Architecture;
pub use config::parse_json;
pub use family::Families;
use smallvec::SmallVec;

use super::{Binding, DeclaredInput, Dim, Facts, Importer};
use crate::error::{Result, ensure};
use crate::graph::{Builder, Sequences};
use crate::runtime::CacheCells;

/// One step of generation.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct GenerationStep {
    pub batch: SmallVec<[Sequences; 1]>,
    /// The cache has room for this many sequences of this length.
    pub cached_sequences: u64,
    pub cached_length: u64,
}

/// What each request or sample has besides its text.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash)]
pub struct Media {
    pub images: u64,
    /// Height and width, in pixels.
    pub image_size: Option<[u64; 2]>,
    pub audio_milliseconds: u64,
}

/// How a transformer is to be built.
#[derive(Debug, Clone, Default, PartialEq, Eq, Hash)]
pub struct Build {
    /// Without one, a plain pass over whole sequences.
    pub step: Option<GenerationStep>,
    pub cells: CacheCells,
    /// Dropout is on.
    pub training: bool,
    /// Norms, gates and sibling projections are single kernels, as in a tuned stack. Otherwise they are spelled out as
    /// the transformers library runs them.
    pub fused: bool,
    /// Gates are spelled out even so.
    pub spells_gates: bool,
    /// Likewise, sibling projections are one product each.
    pub spells_projections: bool,
    /// The lengths of the sequences include the tokens that these become.
    pub media: Media,
    /// The multi-token prediction layers follow the model, and the logits of the last one join the outputs.
    pub predicts: bool,
    /// A trip of a `Repeat` is one layer, even where several kinds of layer alternate.
    pub single_layers: bool,
}

impl Importer for Architecture {
    fn lower(&self, builder: &mut Builder, binding: &Binding) -> Result<Facts> {
        let dims = ["batch", "sequence"].map(|name| Dim::Named(name.to_owned())).to_vec();
        let mut sizes = binding.sizes.clone();
        let is_given = |name: &str| !sizes.shapes.is_empty() || sizes.dims.iter().any(|(known, _)| known == name);
        let (has_batch, has_seq) = (is_given("batch"), is_given("sequence"));
        sizes.batch = sizes.batch.or((!has_batch).then_some(1));
        let media_tokens = self.media_tokens(binding.build.media)?;
        if !self.reads_tokens() {
            sizes.seq = sizes.seq.or((!has_seq).then_some(1));
        } else if sizes.seq.is_none() && !has_seq {
            let length = self.default_length(binding.build.training).saturating_add(media_tokens);
            builder
                .guesses
                .add("seq", format!("taken as {length} tokens; set it with --seq"));
            sizes.seq = Some(length);
        }
        let inputs = sizes.bind(
            &[DeclaredInput {
                name: "input_ids".to_owned(),
                dims: Some(dims),
            }],
            "",
        )?;
        let whole = Sequences {
            count: inputs.shapes[0][0],
            queries: inputs.shapes[0][1],
            context: inputs.shapes[0][1],
        };
        ensure!(
            binding.build.step.is_some() || whole.queries >= media_tokens,
            "the images and audio of a sample are {media_tokens} tokens, which do not fit in its {}",
            whole.queries,
            help("--seq counts them too, so raise it")
        );
        emit::emit(self, builder, &binding.build, whole)?;
        builder.guesses.extend(&self.guesses);
        let mut idle = 0u64;
        builder.graph.visit(&mut |graph, node, times| {
            for value in node
                .outputs
                .iter()
                .map(|&output| &graph[output])
                .filter(|value| value.axes.contains(&crate::graph::Axis::Experts))
            {
                let labels = &self.labels;
                idle = idle.saturating_add(
                    (value.elements() / labels.experts.max(1) * (labels.experts - labels.experts_per_token))
                        .saturating_mul(times.copies),
                );
            }
        });
        Ok(Facts {
            inputs,
            idle_parameters: idle,
            labels: Some(self.labels),
            is_literal: true,
            ..Facts::default()
        })
    }
}
