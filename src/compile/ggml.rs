//! The buffers that llama.cpp keeps larger than a step of generation needs.

use crate::graph::{DType, Graph, MemoryKind, Part, Tensor};
use crate::scenario::{Target, Variant};

pub fn size_buffers(graph: &mut Graph, variant: &Variant, target: &Target) {
    let runtime = &target.runtime;
    let Some(step) = variant.binding.build.step.as_ref().filter(|_| runtime.ggml) else {
        return;
    };
    graph.at_every_level(&mut widen_recurrent_state);
    // Split logits are gathered, and a collective would move all that is reserved.
    if target.mesh.tensor == 1 {
        let context = runtime
            .cells()
            .held(step.cached_length, None)
            .saturating_mul(step.cached_sequences);
        reserve_logits(graph, context.min(runtime.step_tokens));
    }
}

fn widen_recurrent_state(graph: &mut Graph) {
    for node in graph.nodes.iter().filter(|node| node.part == Part::Mixing) {
        for &output in &node.outputs {
            let value = &mut graph.values[output];
            if value.kind == MemoryKind::KvCache {
                value.dtype = DType::Fp32;
            }
        }
    }
}

/// The compute buffer is planned once, for a whole step with 32-bit logits for every token.
fn reserve_logits(graph: &mut Graph, tokens: u64) {
    let Some(&logits) = graph.outputs.first() else { return };
    let logits = &mut graph[logits];
    let (used, vocabulary) = (logits.elements(), logits.last_dim());
    logits.tensor = Tensor::new(DType::Fp32, [tokens.max(used / vocabulary), vocabulary]);
    logits.touched = Some(used);
}
