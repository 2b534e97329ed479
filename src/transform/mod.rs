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
mod portions;
mod precision;
mod prune;
mod recipe;
pub mod recompute;
mod rematerialize;
mod shard;
mod side_kernels;
mod split;
mod sums;
mod taps;
#[cfg(test)]
mod tests;
mod traffic;
mod unroll;
mod views;

pub use attention::unfuse_attention;
pub use defer::defer_weight_gradients;
pub use fuse::fuse;
pub use gradients::{Destination, GradientRules, add_gradients, add_loss};
pub use idioms::recover_idioms;
pub use lora::{Adapters, LoraTarget};
pub use offload::offload_activations;
pub use overwrites::order_overwrites;
pub use place::{Placement, place, place_as_grappler};
pub use precision::{Precision, apply_precision, use_channels_last};
pub use prune::prune;
pub use recipe::Recipe;
pub use rematerialize::{Module, Unsaved};
pub use shard::Sharding;
pub use side_kernels::{add_biases_apart, widen_apart};
pub use split::{Splitter, deal_layers, split_layers};
pub use sums::join_sums;
pub use taps::{add_companions, copy_taps, mark_taps};
pub use traffic::{Exchange, busiest_share, overlap_tensor_traffic, pass_keys_round};
pub use unroll::unroll;
pub use views::apply_views;
