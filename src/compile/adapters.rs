//! LoRA, and the quantized weights under it.

use super::{Key, Purpose};
use crate::error::{Result, ensure};
use crate::graph::{Axis, DType, Graph, Op};
use crate::import::Bound;
use crate::transform::{Adapters, LoraTarget};

/// `dtype` is the one that most of the model is in.
pub fn add(bound: &mut Bound, key: &Key, dtype: Option<DType>) -> Result<()> {
    let Some(rank) = key.variant.lora_rank else {
        return Ok(());
    };
    let (targets, runtime) = (key.variant.lora_targets, &key.target.runtime);
    if !runtime.quantizes_experts {
        let mut is_any_widened = false;
        bound
            .graph
            .at_every_level(&mut |graph| is_any_widened |= keep_experts_wide(graph));
        if is_any_widened {
            bound.guesses.add(
                "quantized experts",
                "transformers holds a layer's experts in one tensor, which bitsandbytes leaves in 16 bits; for a stack \
                that quantizes them, set `quantizes_experts = true` in a runtime file",
            );
        }
    }
    let adapters = Adapters {
        rank,
        targets: targets.iter().collect(),
        labels: bound.facts.labels,
        is_peft: runtime.peft_adapters,
        has_dropout: key.variant.has_lora_dropout,
        has_master_weights: matches!(&key.purpose, Purpose::Train(backward) if backward.is_mixed(dtype)),
    };
    let found = adapters.apply(&mut bound.graph);
    ensure!(
        !found.is_empty(),
        "the model has no layer for LoRA to adapt among `{targets}`",
        help("choose other --lora-targets, or drop --lora")
    );
    let lacking: Vec<&str> = adapters
        .targets
        .difference(&found)
        .map(|target| target.name())
        .collect();
    if !lacking.is_empty() {
        let message = format!(
            "the model has no `{}`, so only the other targets are trained",
            lacking.join("`, `")
        );
        bound.guesses.add("lora", message);
    } else if found.iter().eq(&[LoraTarget::All]) {
        let message = "every linear layer gets an adapter, except for the output layer and any routed experts; \
            --lora-targets chooses others";
        bound.guesses.add("lora", message);
    }
    Ok(())
}

/// Returns whether any was in nf4.
fn keep_experts_wide(graph: &mut Graph) -> bool {
    let mut was_narrow = false;
    for node in graph.nodes.iter().filter(|node| matches!(node.op, Op::Contract(_))) {
        for &input in &node.inputs {
            if graph.values[input].dtype == DType::Nf4 && graph.values[input].axes[0] == Axis::Experts {
                graph.values[input].dtype = graph.values[node.outputs[0]].dtype;
                was_narrow = true;
            }
        }
    }
    was_narrow
}
