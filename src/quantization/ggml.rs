//! llama.cpp's view of a weight: what it is for, and the kind of block that it is stored in.

use std::collections::BTreeMap;

use super::{Stored, Weight};
use crate::graph::{DType, FeedForward, Part, Tower};

/// The elements of a row that share a block. A row must be a whole number of them.
pub fn block_elements(block: DType) -> u64 {
    use DType::*;
    match block {
        Q4_0 | Q4_1 | Q5_0 | Q5_1 | Q8_0 | Q8_1 | Iq4Nl | Mxfp4 => 32,
        Q2_0 | Nvfp4 => 64,
        Q1_0 => 128,
        _ if block.is_ggml() => 256,
        _ => 1,
    }
}

/// What a matrix is for, as far as that decides its type.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Kind {
    Embedding,
    Head,
    Query,
    Key,
    Value,
    /// Queries, keys and values in one matrix.
    Joint,
    /// Of attention.
    Output,
    /// The keys' half of latent attention's up-projection, which is stored transposed for each head.
    LatentKey,
    Gate(FeedForward),
    Up(FeedForward),
    Down(FeedForward),
    Router,
    Other,
}

impl Kind {
    /// `None` for what llama.cpp keeps in 32 bits whatever the recipe.
    pub fn of(weight: &Weight<'_>) -> Option<Self> {
        let module = weight.origin.filter(|_| weight.matrix.is_some())?.module.as_str();
        let is_attention = module.starts_with("self_attn.");
        Some(match (weight.part, module.rsplit('.').next()?) {
            (Part::Positions | Part::Norm, _) => return None,
            (Part::Key, "kv_b_proj") => Self::LatentKey,
            (_, "in_proj_qkv") => Self::Joint,
            (Part::Embedding, _) if weight.is_vocabulary => Self::Embedding,
            (Part::Head, _) if weight.is_vocabulary => Self::Head,
            (Part::Query, "q_proj") => Self::Query,
            (Part::Key, "k_proj") => Self::Key,
            (Part::Value, "v_proj") => Self::Value,
            (Part::Output, _) if is_attention => Self::Output,
            (Part::Gate(block), _) => Self::Gate(block),
            (Part::Up(block), _) => Self::Up(block),
            (Part::Down(block), _) => Self::Down(block),
            (Part::Router, _) => Self::Router,
            _ => Self::Other,
        })
    }

    /// Where a file has no such matrix, the one that holds it.
    fn joined_into(self) -> Self {
        match self {
            Self::Query | Self::Key | Self::Value => Self::Joint,
            Self::Gate(block) => Self::Up(block),
            _ => Self::Other,
        }
    }
}

/// Elements in each type.
#[derive(Debug, Clone, Default)]
pub struct Mix(BTreeMap<DType, f64>);

impl Mix {
    pub fn add(&mut self, dtype: DType, elements: f64) {
        *self.0.entry(dtype).or_default() += elements;
    }

    pub fn commonest(&self) -> Option<DType> {
        self.0.iter().max_by(|a, b| a.1.total_cmp(b.1)).map(|(&dtype, _)| dtype)
    }

    /// Layers stay folded although their types differ, so one weight has the mean width of those that it stands for.
    pub fn store(&self, weight: &Weight<'_>) -> Option<Stored> {
        let bytes: f64 = self.0.iter().map(|(dtype, elements)| dtype.width() * elements).sum();
        let commonest = self.commonest()?;
        Some(Stored {
            // A wide weight does not widen the arithmetic.
            dtype: if commonest.is_narrow() { commonest } else { weight.dtype },
            width: bytes / self.0.values().sum::<f64>(),
            products: None,
        })
    }
}

/// Calls `add` with each layer that a weight of the language model stands for. Other towers are in files of their own.
pub fn store_by_layer(weight: &Weight<'_>, mut add: impl FnMut(Kind, Option<u32>, &mut Mix)) -> Option<Stored> {
    let origin = weight
        .origin
        .filter(|origin| !matches!(origin.tower, Tower::Vision | Tower::Audio))?;
    let mut mix = Mix::default();
    match Kind::of(weight) {
        None => mix.add(DType::Fp32, 1.0),
        Some(kind) if origin.layers.is_empty() => add(kind, None, &mut mix),
        Some(kind) => origin.layers.iter().for_each(|&layer| add(kind, Some(layer), &mut mix)),
    }
    mix.store(weight)
}

/// The types of the matrices in a GGUF file.
#[derive(Debug, Default)]
pub struct Table(rustc_hash::FxHashMap<(Kind, Option<u32>), Mix>);

impl Table {
    pub fn add(&mut self, kind: Kind, layer: Option<u32>, dtype: DType, elements: u64) {
        self.0.entry((kind, layer)).or_default().add(dtype, elements as f64);
    }

    pub(super) fn store(&self, weight: &Weight<'_>) -> Option<Stored> {
        store_by_layer(weight, |kind, layer, mix| {
            let kinds = [kind, kind.joined_into(), Kind::Other];
            let listed = kinds.iter().find_map(|&kind| self.0.get(&(kind, layer)));
            for (&dtype, &elements) in listed.iter().flat_map(|listed| &listed.0) {
                mix.add(dtype, elements);
            }
        })
    }
}
