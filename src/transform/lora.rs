//! Low-rank adapters: every weight is frozen, and each linear layer gains two thin trainable matrices.

use crate::graph::{Axis, Func, Graph, MemoryKind, Node, Op, Product, Role, Tensor, Value, ValueId};

/// Adapts every product with a weight matrix, except for the output layer. Returns how many it adapted.
pub fn add_adapters(graph: &mut Graph, rank: u64, is_top_level: bool) -> usize {
    let is_linear = |graph: &Graph, node: &Node| {
        let [x, weight, ..] = node.inputs[..] else { return false };
        let is_matrix = graph[weight].kind == MemoryKind::Weights
            && graph[weight].rank() == 2
            && graph[x].kind != MemoryKind::Weights;
        matches!(node.op, Op::Contract(_)) && is_matrix && graph[x].rank() > 0
    };
    let last = graph
        .nodes
        .entries()
        .rfind(|(_, node)| is_linear(graph, node))
        .map(|(id, _)| id)
        .filter(|_| is_top_level);
    let mut adapted = 0;
    graph.rewrite(|graph, id, mut node| {
        node.no_gradient |= node.role() == Some(Role::Weight);
        if !is_linear(graph, &node) || Some(id) == last {
            graph.nodes.push(node);
            return;
        }
        let sums = node.outputs.clone();
        node.outputs = sums.iter().map(|&sum| graph.add_value_like(sum)).collect();
        graph.nodes.push(node.clone());
        for (port, &sum) in sums.iter().enumerate() {
            add_adapter(graph, &node, port, sum, rank);
            adapted += 1;
        }
    });
    adapted
}

fn last_label(value: &Value) -> Axis {
    value
        .axes
        .get(value.rank().saturating_sub(1))
        .copied()
        .unwrap_or_default()
}

fn add_adapter(graph: &mut Graph, base: &Node, port: usize, sum: ValueId, rank: u64) {
    let (x, dtype) = (base.inputs[0], graph[sum].dtype);
    let (k, n) = (graph[x].last_dim(), graph[sum].last_dim());
    let m = graph[x].elements() / k.max(1);
    let push = |graph: &mut Graph, suffix: &str, op_name: &str, op: Op, inputs: &[ValueId], output: ValueId| {
        let node = base.derive(&format!("/lora_{port}_{suffix}"), op_name, op, inputs, &[output]);
        graph.nodes.push(Node {
            compute_type: None,
            ..node
        });
        output
    };
    let matrix = |graph: &mut Graph, suffix: &str, shape: [u64; 2], [rows, columns]: [Axis; 2]| {
        let axes = [rows, columns, Axis::Whole, Axis::Whole];
        let value = graph.add_value(Value {
            kind: MemoryKind::Weights,
            axes,
            ..Tensor::new(dtype, shape).into()
        });
        push(graph, suffix, "Weight", Op::Source(Role::Weight), &[], value)
    };
    let down = matrix(graph, "a.weight", [k, rank], [last_label(&graph[x]), Axis::Whole]);
    let up = matrix(graph, "b.weight", [rank, n], [Axis::Whole, last_label(&graph[sum])]);
    let (thin, change, last) = (graph.add_value_like(x), graph.add_value_like(sum), graph[x].rank() - 1);
    (graph[thin].dtype, graph[thin].shape[last], graph[thin].touched) = (dtype, rank, None);
    graph[thin]
        .axes
        .iter_mut()
        .skip(last)
        .for_each(|label| *label = Axis::Whole);
    push(
        graph,
        "a",
        "Adapter",
        Op::Contract(Product {
            batch: 1,
            m,
            n: rank,
            k,
        }),
        &[x, down],
        thin,
    );
    push(
        graph,
        "b",
        "Adapter",
        Op::Contract(Product {
            batch: 1,
            m,
            n,
            k: rank,
        }),
        &[thin, up],
        change,
    );
    push(
        graph,
        "add",
        "Add",
        Op::Map(Func::Add),
        &[base.outputs[port], change],
        sum,
    );
}
