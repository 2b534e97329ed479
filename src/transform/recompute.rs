//! Recomputation: a region's forward nodes run again just before its backward ones, so that nothing inside is saved.

use rustc_hash::FxHashMap;

use crate::graph::{Graph, Node, Phase, ValueId};

/// Makes the whole graph one region, or with `false` none.
pub fn mark_whole(graph: &mut Graph, is_recomputed: bool) {
    graph
        .nodes
        .iter_mut()
        .for_each(|node| node.region = is_recomputed.into());
}

/// The front of a module path up to its first number, as in `encoder.layers.3`.
fn numbered_block(module: &str) -> Option<&str> {
    let mut end = 0;
    module.split_inclusive(['.', '/']).find_map(|piece| {
        end += piece.len();
        let name = piece.trim_end_matches(['.', '/']);
        let number = name.rsplit(['_', '.']).next().unwrap_or(name);
        (!number.is_empty() && number.bytes().all(|byte| byte.is_ascii_digit()))
            .then(|| &module[..end - (piece.len() - name.len())])
    })
}

/// Makes a region of each numbered block of modules. A graph without any is cut into about the square root of its
/// length, and then this returns `false`.
pub fn mark_blocks(graph: &mut Graph) -> bool {
    let working = graph.nodes.iter().filter(|node| !node.is_free()).count();
    let in_blocks = graph
        .nodes
        .iter()
        .filter(|node| !node.is_free() && numbered_block(node.module()).is_some())
        .count();
    let has_blocks = 2 * in_blocks > working;
    let (mut region, mut current, mut seen) = (0, String::new(), 0);
    for node in graph.nodes.iter_mut() {
        match numbered_block(node.module()) {
            _ if !has_blocks => region = (seen / working.isqrt().max(1)) as u32 + 1,
            Some(block) if block != current && node.role().is_none() => {
                (region, current) = (region + 1, block.to_owned())
            }
            None if !node.is_free() => current.clear(),
            _ => {}
        }
        seen += usize::from(!node.is_free());
        node.region = if has_blocks && current.is_empty() { 0 } else { region };
    }
    has_blocks
}

pub fn recompute(graph: &mut Graph) {
    let mut regions = FxHashMap::<u32, Vec<Node>>::default();
    for node in graph
        .nodes
        .iter()
        .filter(|node| node.region > 0 && node.phase == Phase::Forward && node.role().is_none())
    {
        regions.entry(node.region).or_default().push(node.clone());
    }
    if regions.is_empty() {
        return;
    }
    let mut copies = FxHashMap::<(u32, ValueId), ValueId>::default();
    graph.rewrite(|graph, _, mut node| {
        let region = node.region;
        for original in (node.phase == Phase::Backward)
            .then(|| regions.remove(&region))
            .flatten()
            .into_iter()
            .flatten()
        {
            let inputs: Vec<ValueId> = original
                .inputs
                .iter()
                .map(|&input| copies.get(&(region, input)).copied().unwrap_or(input))
                .collect();
            let outputs: Vec<ValueId> = original
                .outputs
                .iter()
                .map(|&output| graph.add_value_like(output))
                .collect();
            copies.extend(
                original
                    .outputs
                    .iter()
                    .map(|&output| (region, output))
                    .zip(outputs.iter().copied()),
            );
            // It must not overwrite the checkpoint that it starts from.
            let in_place = original.in_place && inputs.first() != original.inputs.first();
            let again = original.derive("/again", &original.op_name, original.op.clone(), &inputs, &outputs);
            graph.nodes.push(Node {
                phase: Phase::Recompute,
                in_place,
                folded: original.folded,
                ..again
            });
        }
        for input in node.inputs.iter_mut().filter(|_| region > 0) {
            *input = copies.get(&(region, *input)).copied().unwrap_or(*input);
        }
        graph.nodes.push(node);
    });
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn blocks_end_at_their_number() {
        assert_eq!(numbered_block("model.layers.12.mlp"), Some("model.layers.12"));
        assert_eq!(numbered_block("/layer1/layer1.0/conv1"), Some("/layer1/layer1.0"));
        assert_eq!(
            numbered_block("encoder.layers.encoder_layer_3.ln_1"),
            Some("encoder.layers.encoder_layer_3")
        );
        assert_eq!(numbered_block("conv1"), None);
    }
}
