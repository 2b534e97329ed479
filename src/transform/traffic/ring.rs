//! Ring attention: each rank attends to the keys that it holds while the next ones arrive.

use crate::graph::{Attention, Collective, CollectiveKind, Func, Graph, Group, Node, Op, Tensor, ValueType};

/// Merging a partial result reads it and the sum so far, and writes the sum.
const MERGE_PASSES: u64 = 3;

/// Of the `ranks` steps of each attention kernel, all but the last run beside a send.
pub fn pass_keys_round(graph: &mut Graph, ranks: u64) {
    graph.rewrite(|graph, _, node| match &node.op {
        Op::Attention(attention) => ring(graph, &node, attention, ranks),
        _ => _ = graph.nodes.push(node),
    });
}

fn ring(graph: &mut Graph, node: &Node, attention: &Attention, ranks: u64) {
    let sends = ranks - 1;
    let rows: u64 = attention.batch.iter().map(|group| group.count * group.queries).sum();
    // On the way back, their gradients travel with them.
    let width =
        attention.kv_heads * (attention.key_size + attention.value_size) * if attention.backward { 2 } else { 1 };
    let block = Tensor::new(graph[node.inputs[0]].dtype, [rows, width]);
    let arrived = graph.add_value(ValueType {
        touched: Some(block.elements().saturating_mul(sends)),
        ..block.into()
    });
    let kind = CollectiveKind::SendReceive;
    let op = Op::Collective(Collective {
        forward: Some(kind),
        backward: None,
        group: Group::Context,
    });
    graph.nodes.push(Node {
        after: node.inputs[..].into(),
        ..node.derive("/ring", kind.name(), op, &[], &[arrived])
    });

    let share = |keys: u64, steps: u64| match steps {
        1 => keys.div_ceil(ranks),
        _ => keys - keys.div_ceil(ranks),
    };
    let of_steps = |steps: u64| {
        let mut part = attention.clone();
        part.window = part.window.map(|keys| share(keys, steps));
        for group in &mut part.batch {
            group.context = share(group.context, steps);
        }
        Op::Attention(Box::new(part))
    };
    graph.nodes.push(Node {
        op: of_steps(sends),
        ..node.clone()
    });
    graph.nodes.push(Node {
        after: [arrived][..].into(),
        ..node.derive("", &node.op_name, of_steps(1), &node.inputs, &[])
    });
    graph
        .nodes
        .push(node.derive("/release", "Release", Op::Control, &[arrived], &[]));
    let merge = node.derive("/merge", "Add", Op::Map(Func::Add), &node.outputs, &[]);
    graph.push_with_traffic(merge, |_| (MERGE_PASSES * sends) as f64);
}
