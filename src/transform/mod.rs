//! Graph to graph, one pass a file. `compile::passes` runs them in their one order.

mod attention;
mod defer;
mod fuse;
mod gradients;
mod idioms;
mod lora;
mod offload;
mod overwrites;
mod place;
mod precision;
mod prune;
pub mod recompute;
mod shard;
mod split;
mod taps;
#[cfg(test)]
mod tests;
mod unroll;
mod views;

pub use attention::unfuse_attention;
pub use defer::defer_weight_gradients;
pub use fuse::fuse;
pub use gradients::{Destination, GradientRules, Loss, add_gradients, add_loss};
pub use idioms::recover_idioms;
pub use lora::add_adapters;
pub use offload::offload_activations;
pub use overwrites::order_overwrites;
pub use place::{Placement, place, place_as_grappler};
pub use precision::{Precision, apply_precision, use_channels_last};
pub use prune::prune;
pub use shard::Sharding;
pub use split::{Splitter, deal_layers, split_layers};
pub use taps::{add_companions, copy_taps, mark_taps};
pub use unroll::unroll;
pub use views::apply_views;
