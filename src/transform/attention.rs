//! Spells fused attention as separate kernels, which write the whole matrix of scores.

use crate::graph::{Attention, Func, Graph, MemoryKind, Movement, Node, Op, Product, Sequences, ValueId};

/// Unfuses each attention node that `applies` picks. Each becomes a region of its own, for selective recomputation.
/// With `fused_softmax`, scaling and masking are part of the softmax kernel.
pub fn unfuse_attention(graph: &mut Graph, fused_softmax: bool, applies: impl Fn(&Node) -> bool) {
    let mut region = 0;
    graph.rewrite(|graph, _, node| match &node.op {
        Op::Attention(attention)
            if attention.batch.len() == 1 && node.inputs.len() >= 3 && !node.outputs.is_empty() && applies(&node) =>
        {
            region += 1;
            spell(graph, &Node { region, ..node.clone() }, attention, fused_softmax);
        }
        _ => _ = graph.nodes.push(node),
    });
}

fn spell(graph: &mut Graph, node: &Node, attention: &Attention, fused_softmax: bool) {
    let Sequences {
        count,
        queries,
        context,
    } = attention.batch[0];
    let (query, key, value) = (node.inputs[0], node.inputs[1], node.inputs[2]);
    let (caches, masks): (Vec<ValueId>, Vec<ValueId>) = node.inputs[3..]
        .iter()
        .partition(|&&input| graph[input].kind == MemoryKind::KvCache);
    let product = |n, k| {
        Op::contract(Product {
            batch: count.saturating_mul(attention.heads),
            m: queries,
            n,
            k,
        })
    };
    let scores = graph[query].with_shape([count, attention.heads, queries, context]);
    let mut step = |suffix: &str, op_name: &str, op: Op, inputs: &[ValueId]| {
        let output = graph.add_value(scores.clone());
        graph.nodes.push(Node {
            after: node.after.clone(),
            ..node.derive(suffix, op_name, op, inputs, &[output])
        });
        output
    };
    let mut x = step(
        "/query_key",
        "MatMul",
        product(context, attention.key_size),
        &[&[query, key], &caches[..]].concat(),
    );
    if !fused_softmax {
        x = step("/scale", "Mul", Op::Map(Func::Mul), &[x]);
    }
    if !masks.is_empty() || (attention.causal && !fused_softmax) {
        x = step("/mask", "Add", Op::Map(Func::Add), &[&[x], &masks[..]].concat());
    }
    x = step("/softmax", "Softmax", Op::Softmax { columns: context }, &[x]);
    if attention.dropout {
        x = step("/dropout", "Dropout", Op::Map(Func::Dropout), &[x]);
    }
    let by_head = graph.add_value_like(node.outputs[0]);
    graph.nodes.push(node.derive(
        "/mix",
        "MatMul",
        product(attention.value_size, context),
        &[x, value],
        &[by_head],
    ));
    // The last piece keeps the name, so that flags which name the node still find it.
    let merge = node.derive(
        "",
        "Transpose",
        Op::Copy(Movement::Transpose { innermost: false }),
        &[by_head],
        &node.outputs,
    );
    graph.nodes.push(Node {
        token: node.token,
        region: 0,
        ..merge
    });
}
