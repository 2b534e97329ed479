//! Recomputation: a region's forward nodes run again just before its backward ones, so that nothing inside is saved.

use rustc_hash::{FxHashMap, FxHashSet};

use crate::graph::{Graph, Node, Phase, ValueId, Values};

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

impl Node {
    /// For a node in a numbered block, the name that it shares with its like in the other blocks, as in
    /// `model.layers.*.mlp.up_proj/linear`.
    pub fn name_in_any_block(&self) -> Option<String> {
        let module = self.module();
        let block = numbered_block(module)?;
        let front = block.trim_end_matches(|letter: char| letter.is_ascii_digit());
        if let Some(rest) = self.name.strip_prefix(block) {
            return Some(format!("{front}*{rest}"));
        }
        // PyTorch numbers the calls of each op through the whole model.
        let (call, derived) = self.name.split_at(self.name.find('/').unwrap_or(self.name.len()));
        let op = call
            .trim_end_matches(|letter: char| letter.is_ascii_digit())
            .strip_suffix('_')
            .unwrap_or(call);
        Some(format!("{front}*{}/{op}{derived}", &module[block.len()..]))
    }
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

/// Appends a second run of a forward node. `copies` has what stands in for the results that were made again so far.
pub(super) fn again(graph: &mut Graph, original: &Node, copies: &mut FxHashMap<ValueId, ValueId>) {
    let inputs: Values = original
        .inputs
        .iter()
        .map(|input| *copies.get(input).unwrap_or(input))
        .collect();
    let outputs: Values = original
        .outputs
        .iter()
        .map(|&output| graph.add_value_like(output))
        .collect();
    for (&output, &copy) in original.outputs.iter().zip(&outputs) {
        graph[copy].kind = graph[output].kind;
        copies.insert(output, copy);
    }
    graph.nodes.push(Node {
        phase: Phase::Recompute,
        // It must not overwrite the checkpoint that it starts from.
        in_place: original.in_place && inputs.first() != original.inputs.first(),
        folded: original.folded,
        ..original.derive("/again", &original.op_name, original.op.clone(), &inputs, &outputs)
    });
}

/// With `stops_early`, a rerun ends with the last result that its gradients read, and so before its last product.
pub fn recompute(graph: &mut Graph, stops_early: bool) {
    let mut regions = FxHashMap::<u32, Vec<Node>>::default();
    let mut needed = FxHashSet::<(u32, ValueId)>::default();
    for node in graph
        .nodes
        .iter()
        .rev()
        .filter(|node| node.region > 0 && node.role().is_none())
    {
        if node.phase == Phase::Forward {
            if stops_early
                && !regions.contains_key(&node.region)
                && !node
                    .outputs
                    .iter()
                    .any(|&output| needed.contains(&(node.region, output)))
            {
                continue;
            }
            regions.entry(node.region).or_default().push(node.clone());
        }
        needed.extend(
            node.inputs
                .iter()
                .map(|&input| (node.region, input))
                .filter(|_| stops_early),
        );
    }
    if regions.is_empty() {
        return;
    }
    let mut copies = FxHashMap::<u32, FxHashMap<ValueId, ValueId>>::default();
    graph.rewrite(|graph, _, mut node| {
        if node.phase == Phase::Backward && node.region > 0 {
            let copies = copies.entry(node.region).or_default();
            for original in regions.remove(&node.region).unwrap_or_default().iter().rev() {
                again(graph, original, copies);
            }
            for input in &mut node.inputs {
                *input = copies.get(input).copied().unwrap_or(*input);
            }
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

    #[test]
    fn like_nodes_of_all_blocks_share_a_name() {
        let shared = |name: &str, module: Option<&str>| {
            let module = module.map(Into::into);
            Node {
                module,
                ..Node::named(name, "")
            }
            .name_in_any_block()
        };
        let exported = shared("linear_499/weight_gradient", Some("model.layers.12.mlp.up_proj"));
        assert_eq!(exported.unwrap(), "model.layers.*.mlp.up_proj/linear/weight_gradient");
        assert_eq!(
            shared("/layer1/layer1.0/conv1/Conv", None).unwrap(),
            "/layer1/layer1.*/conv1/Conv"
        );
        assert_eq!(shared("linear_3", Some("head")), None);
    }
}
