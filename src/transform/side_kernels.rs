//! Work that some stacks do in a kernel of its own, beside a product or a convolution.

use crate::graph::{DType, Func, Graph, MemoryKind, Node, Op, Value, ValueType};

/// Quantized weights are widened into a buffer before each product of more than one row, as in bitsandbytes.
pub fn widen_apart(graph: &mut Graph, applies: &dyn Fn(&Node) -> bool) {
    let is_narrow = |value: &Value| value.kind == MemoryKind::Weights && value.dtype.is_narrow();
    if !graph.values.iter().any(is_narrow) {
        return;
    }
    graph.rewrite(|graph, _, mut node| {
        let has_rows = matches!(&node.op, Op::Contract(product) if product.m > 1);
        let wide = (has_rows && !node.folded && applies(&node)).then(|| graph.work(&node).dtype);
        for index in 0..node.inputs.len() {
            let weight = node.inputs[index];
            if let Some(wide) = wide.filter(|wide| is_narrow(&graph[weight]) && !wide.is_narrow()) {
                node.inputs[index] = graph.add_value(scratch_like(&graph[weight], wide));
                let widened = &node.inputs[index..=index];
                graph
                    .nodes
                    .push(node.derive("/dequantize", "Dequantize", Op::Map(Func::Cast), &[weight], widened));
            }
        }
        graph.nodes.push(node);
    });
}

/// A passing copy of a weight, in another type.
pub(super) fn scratch_like(weight: &Value, dtype: DType) -> ValueType {
    ValueType {
        kind: MemoryKind::Other,
        touched: weight.touched,
        axes: weight.axes,
        ..weight.with_dtype(dtype).into()
    }
}

/// A convolution's bias is added by a second kernel, as PyTorch does after cuDNN.
pub fn add_biases_apart(graph: &mut Graph, applies: &dyn Fn(&Node) -> bool) {
    if !graph.nodes.iter().any(|node| matches!(node.op, Op::Conv(_))) {
        return;
    }
    graph.rewrite(
        |graph, _, mut node| match (&node.op, &node.inputs[..], &node.outputs[..]) {
            (Op::Conv(_), &[_, _, bias], &[result]) if graph[bias].rank() == 1 && !node.folded && applies(&node) => {
                let unbiased = graph.add_value(graph[result].clone());
                let adding = Node {
                    in_place: true,
                    token: node.token.take(),
                    ..node.derive("/bias", "BiasAdd", Op::Map(Func::Add), &[unbiased, bias], &[result])
                };
                node.inputs.pop();
                node.outputs[0] = unbiased;
                graph.nodes.push(node);
                graph.nodes.push(adding);
            }
            _ => _ = graph.nodes.push(node),
        },
    );
}
