//! llama.cpp's recipes: the kind of block that `llama-quantize` gives each matrix, with no importance matrix.

use super::ggml::{Kind, block_elements, store_by_layer};
use super::weight::all_weights;
use super::{Stored, Weight};
use crate::graph::DType::{self, *};
use crate::graph::{FeedForward, Graph, Labels, Tower};

/// Families whose queries, keys and values are one matrix in a GGUF file.
const JOINT_FAMILIES: [&str; 9] = [
    "phi3",
    "falcon",
    "RefinedWeb",
    "RefinedWebModel",
    "gpt2",
    "gpt_neox",
    "gpt_bigcode",
    "bloom",
    "mpt",
];
/// Gemma's small matrices, which no recipe quantizes.
const SPARED: [&str; 3] = ["per_layer_model_proj", "altup", "laurel"];
/// Families that llama.cpp calls 70B when they have 80 layers.
const LARGE_FAMILIES: [&str; 4] = ["llama", "mistral", "qwen2", "olmo"];

#[derive(Debug)]
pub struct Recipe {
    name: DType,
    layer_count: u32,
    /// The layers that have a matrix of values, in order.
    value_layers: Vec<u32>,
    experts: u64,
    /// Query heads for each key/value head.
    sharing: u64,
    heads: u64,
    is_tied: bool,
    is_joint: bool,
    is_falcon: bool,
    is_70b: bool,
}

/// The first and the last eighth of the layers, and every third between them.
fn gets_more_bits(index: u32, count: u32) -> bool {
    index < count / 8 || index >= 7 * count / 8 || (index - count / 8) % 3 == 2
}

impl Recipe {
    pub fn new(name: DType, graph: &Graph, model_type: &str, labels: &Labels) -> Self {
        let mut recipe = Self {
            name: match name {
                Q3K => Q3KM,
                Q4K => Q4KM,
                Q5K => Q5KM,
                other => other,
            },
            layer_count: 0,
            value_layers: Vec::new(),
            experts: labels.experts,
            sharing: labels.heads / labels.kv_heads.max(1),
            heads: labels.heads.max(1),
            is_tied: true,
            is_joint: JOINT_FAMILIES.contains(&model_type),
            is_falcon: model_type == "falcon" || model_type.starts_with("RefinedWeb"),
            is_70b: false,
        };
        for weight in all_weights(graph) {
            let Some(origin) = weight.origin.filter(|origin| origin.tower == Tower::Text) else {
                continue;
            };
            recipe.layer_count = origin
                .layers
                .iter()
                .fold(recipe.layer_count, |count, &layer| count.max(layer + 1));
            match Kind::of(&weight) {
                Some(Kind::Head) => recipe.is_tied = false,
                Some(Kind::Value | Kind::Joint) => recipe.value_layers.extend(&origin.layers),
                _ => {}
            }
        }
        recipe.value_layers.sort_unstable();
        recipe.value_layers.dedup();
        let is_65b = model_type == "llama" && recipe.sharing == 1;
        recipe.is_70b = recipe.layer_count == 80 && LARGE_FAMILIES.contains(&model_type) && !is_65b;
        recipe
    }

    pub fn store(&self, weight: &Weight<'_>) -> Option<Stored> {
        let is_spared = weight
            .origin
            .is_some_and(|origin| SPARED.iter().any(|name| origin.module.contains(name)));
        store_by_layer(weight, |kind, layer, mix| {
            if is_spared {
                return mix.add(Fp16, 1.0);
            }
            let row = weight.matrix.map_or(0, |matrix| match kind {
                Kind::LatentKey => matrix.outputs / self.heads,
                _ => matrix.inputs,
            });
            mix.add(fitted(self.block(kind, layer.unwrap_or(0), row), row), 1.0);
        })
    }

    fn usual_block(&self) -> DType {
        match self.name {
            Q2KS => Q2K,
            Q3KS | Q3KM | Q3KL => Q3K,
            Q4KS | Q4KM => Q4K,
            Q5KS | Q5KM => Q5K,
            Iq2S => Iq2Xs,
            Iq2M => Iq2S,
            Iq3Xs | Iq3M => Iq3S,
            Mxfp4Moe => Q8_0,
            block => block,
        }
    }

    fn is_under_three_bits(&self) -> bool {
        matches!(self.name, Iq1S | Iq1M | Iq2Xxs | Iq2Xs | Iq2S | Iq2M)
    }

    fn block(&self, kind: Kind, layer: u32, row: u64) -> DType {
        let kind = match kind {
            Kind::Embedding if self.is_tied => Kind::Head,
            Kind::Query | Kind::Key | Kind::Joint if self.is_joint || kind == Kind::Joint => Kind::Value,
            other => other,
        };
        let is_inner = (self.layer_count / 8..7 * self.layer_count / 8).contains(&layer);
        let wider = match (kind, self.name) {
            (Kind::Router, _) => Some(Fp32),
            (Kind::Head, _) => Some(self.head_block(row)),
            (Kind::Gate(block) | Kind::Up(block) | Kind::Down(block), Mxfp4Moe) => {
                (block == FeedForward::Routed).then_some(Mxfp4)
            }
            (_, Mxfp4Moe) => None,
            (Kind::Embedding, Iq1S | Iq1M | Iq2Xxs | Iq2Xs) => Some(Q2K),
            (Kind::Embedding, Iq2S | Iq2M | Iq3Xxs) => Some(Iq3S),
            (Kind::Embedding, Tq1_0 | Tq2_0 | Q2_0) => Some(Q4K),
            _ if self.is_under_three_bits() => self.narrowest_block(kind, layer),
            (Kind::Value | Kind::Key, _) if self.experts == 8 => Some(Q8_0),
            (Kind::Value, _) => Some(self.value_block(layer)),
            (Kind::Query | Kind::Key, Iq3Xs) => Some(Iq3Xxs),
            (Kind::Query | Kind::Key, Iq3Xxs) => Some(Iq2S),
            (Kind::Down(_), _) => self.down_block(layer),
            (Kind::Output, _) => self.output_block(),
            (Kind::Gate(_) | Kind::Up(_), Iq3Xs) if is_inner => Some(Iq3Xxs),
            _ => None,
        };
        wider.unwrap_or(self.usual_block())
    }

    fn head_block(&self, row: u64) -> DType {
        let usual = self.usual_block();
        if usual == Q8_0 || self.is_falcon || !row.is_multiple_of(block_elements(usual)) {
            Q8_0
        } else if self.is_under_three_bits() || self.name == Iq3Xxs {
            Q5K
        } else {
            Q6K
        }
    }

    fn narrowest_block(&self, kind: Kind, layer: u32) -> Option<DType> {
        let is_larger = matches!(self.name, Iq2S | Iq2M);
        let wider = if is_larger { Iq3S } else { Q2K };
        match kind {
            Kind::Value if self.sharing >= 4 || self.experts >= 4 => Some(Q4K),
            Kind::Value => Some(wider),
            Kind::Key if self.experts == 8 => Some(Q4K),
            Kind::Down(_) if layer < self.layer_count / 8 => Some(wider),
            Kind::Output if self.experts == 8 => Some(Q5K),
            Kind::Output if is_larger => Some(Iq3S),
            Kind::Output if matches!(self.name, Iq1S | Iq1M) => Some(Iq2Xxs),
            _ => None,
        }
    }

    fn value_block(&self, layer: u32) -> DType {
        let index = self.value_layers.partition_point(|&earlier| earlier < layer) as u32;
        let block = match self.name {
            Q2K | Q2KS | Iq3Xxs | Iq3Xs | Iq3S if self.sharing >= 4 => Q4K,
            Iq4Nl | Iq4Xs if self.sharing >= 4 => Q5K,
            Q2K => Q3K,
            Iq3Xxs => Iq3S,
            Q3KM if index < 2 => Q5K,
            Q3KM | Iq3M => Q4K,
            Q3KL => Q5K,
            Q4KM | Q5KM if gets_more_bits(index, self.value_layers.len() as u32) => Q6K,
            Q4KS if index < 4 => Q5K,
            _ => self.usual_block(),
        };
        if self.is_70b && matches!(block, Q3K | Q4K) {
            Q5K
        } else {
            block
        }
    }

    fn down_block(&self, layer: u32) -> Option<DType> {
        let is_early = layer < self.layer_count / 8;
        let is_earliest = layer < self.layer_count / 16;
        let gets_more = gets_more_bits(layer, self.layer_count);
        Some(match self.name {
            Q2KS | Iq3Xxs | Iq3M if is_early => Q4K,
            Q2K | Iq3Xxs => Q3K,
            Iq3M if self.experts == 8 && gets_more => Q4K,
            Q3KM if is_earliest => Q5K,
            Q3KM if !self.is_falcon || gets_more => Q4K,
            Q3KL if self.is_falcon => Q4K,
            Q3KL => Q5K,
            Q4KM if self.is_falcon && gets_more && !is_earliest => Q5K,
            Q4KM | Q5KM if gets_more => Q6K,
            Iq4Nl | Iq4Xs if is_early => Q5K,
            Q4KS if is_early && !self.is_falcon => Q5K,
            _ => return None,
        })
    }

    fn output_block(&self) -> Option<DType> {
        match self.name {
            name if self.is_falcon => (name == Q3KL).then_some(Q4K),
            Q2K | Q3KS | Q3KM | Q4KS | Q4KM | Iq3Xxs | Iq3Xs | Iq3S | Iq3M | Iq4Nl | Iq4Xs if self.experts == 8 => {
                Some(Q5K)
            }
            _ if self.experts == 8 => None,
            Q2K => Some(Q3K),
            Iq3Xxs => Some(Iq3S),
            Q3KM | Iq3M => Some(Q4K),
            Q3KL => Some(Q5K),
            _ => None,
        }
    }
}

/// A row that is no whole number of blocks gets blocks of 32, or else stays wide.
fn fitted(block: DType, row: u64) -> DType {
    let smaller = match block {
        Q2_0 | Q2K | Q3K | Tq1_0 | Tq2_0 => Q4_0,
        Q4K => Q5_0,
        Q5K => Q5_1,
        Q6K => Q8_0,
        _ => Iq4Nl,
    };
    let fits = |block: &DType| row.is_multiple_of(block_elements(*block));
    [block, smaller].into_iter().find(fits).unwrap_or(Fp16)
}
