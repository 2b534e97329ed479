//! What TensorFlow Lite Micro keeps at the tail of its arena, beside the planned buffers.
//!
//! The sizes are those that its recording allocator reports on x86-64. Pointers are half as wide on a board.

use rustc_hash::FxHashSet;

use crate::graph::{Graph, Op};
use crate::runtime::Runtime;
use crate::vela;

/// The allocator, the planner, and the descriptors of an input and an output.
const FIXED_BYTES: u64 = 704;
/// A `TfLiteEvalTensor`.
const TENSOR_BYTES: u64 = 24;
/// A `NodeAndRegistration`, and the options and data of a usual kernel.
const OP_BYTES: u64 = 64 + 104;
/// A convolution keeps a multiplier and a shift for each channel, even in floats.
const CHANNEL_BYTES: u64 = 8;
/// An LSTM keeps the scales of all its products.
const RECURRENT_BYTES: u64 = 720;
/// The commands, the weights and two scratch areas, which a run of NPU jobs takes as tensors.
const NPU_TENSORS: u64 = 4;

/// Without the variables, which the tracker counts. Jobs that follow each other on an NPU are one op.
pub fn interpreter_bytes(graph: &Graph, runtime: &Runtime) -> u64 {
    if !runtime.persistent_arena {
        return 0;
    }
    let mut tensors: FxHashSet<_> = graph
        .inputs
        .iter()
        .chain(&graph.outputs)
        .map(|&value| std::ptr::from_ref(&graph[value]))
        .collect();
    let (mut bytes, mut is_on_npu) = (FIXED_BYTES, false);
    graph.visit(&mut |graph, node, _| {
        if node.is_free() {
            return;
        }
        let was_on_npu = std::mem::replace(&mut is_on_npu, vela::is_on_npu(node));
        let own = match &node.op {
            _ if is_on_npu && was_on_npu => 0,
            _ if is_on_npu => OP_BYTES + NPU_TENSORS * TENSOR_BYTES,
            Op::Conv(conv) => OP_BYTES.saturating_add(conv.out_channels.saturating_mul(CHANNEL_BYTES)),
            Op::Recurrent(_) => OP_BYTES + RECURRENT_BYTES,
            _ => OP_BYTES,
        };
        bytes = bytes.saturating_add(own);
        if !is_on_npu {
            tensors.extend(
                node.inputs
                    .iter()
                    .chain(&node.outputs)
                    .map(|&value| std::ptr::from_ref(&graph[value])),
            );
        }
    });
    bytes.saturating_add(tensors.len() as u64 * TENSOR_BYTES)
}
