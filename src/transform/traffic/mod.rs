//! How the traffic within a block travels, and what hides it. These passes see a training step's finished kernels.

mod experts;
mod ring;
mod tensor;

pub use experts::{Exchange, busiest_share};
pub use ring::pass_keys_round;
pub use tensor::overlap_tensor_traffic;

use crate::graph::{CollectiveKind, Group, Node, Op};

fn is_collective(node: &Node, kind: CollectiveKind, group: Group) -> bool {
    matches!(node.op, Op::Collective(own) if own.forward == Some(kind) && own.group == group)
}
