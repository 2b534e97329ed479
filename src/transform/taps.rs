//! Outputs from the middle of a graph, and the shape companions of dynamic tensors.

use compact_str::format_compact;

use super::prune::values_named;
use crate::error::{Located, Result};
use crate::graph::{Arena, DType, Graph, MemoryKind, Movement, Node, Op, Tensor, Value, ValueId, ValueType};

const TAP_COPY: &str = "TapCopy";
const DATA_COPY: Op = Op::Copy(Movement::Plain);
/// It reads only the companion of its input.
const SHAPE_COPY: Op = Op::Copy(Movement::Fill);

fn copied_by(graph: &Graph, op: Op) -> Arena<ValueId, bool> {
    let copies = graph
        .nodes
        .iter()
        .filter(|node| node.op_name == TAP_COPY && node.op == op);
    graph.marking(copies.map(|node| node.inputs[0]))
}

/// Makes the named tensors outputs, so that no later pass removes them. Returns them, each once.
pub fn mark_taps(graph: &mut Graph, names: &[String]) -> Result<Vec<ValueId>> {
    let mut taps = Vec::new();
    for name in names {
        taps.extend(values_named(graph, name).at(|| "--tap")?.1);
    }
    taps.sort_unstable();
    taps.dedup();
    // A twin answers to its producer's name, but its copy is the output.
    let is_twin = copied_by(graph, DATA_COPY);
    taps.retain(|&tap| !is_twin[tap]);
    let new: Vec<ValueId> = taps
        .iter()
        .copied()
        .filter(|tap| !graph.outputs.contains(tap))
        .collect();
    graph.outputs.extend(new);
    Ok(taps)
}

fn shape_vector(graph: &Graph, of: ValueId, suffix: &str, name: &str) -> Value {
    let vector = Tensor::new(DType::Int32, [graph[of].rank() as u64]);
    let own = ValueType {
        kind: MemoryKind::Other,
        ..vector.into()
    };
    own.named(format!("{name}{suffix}"))
}

/// Gives each dynamic tensor a companion: that of an input with the same shape, or else a new one.
pub fn add_companions(graph: &mut Graph) {
    if !graph.values.iter().any(|value| value.dynamic) {
        return;
    }
    for id in graph.nodes.ids() {
        for (port, output) in graph[id].outputs.clone().into_iter().enumerate() {
            let node = &graph[id];
            if !graph[output].dynamic || graph[output].companion.is_some() || node.op_name == TAP_COPY {
                continue;
            }
            let alike = node
                .inputs
                .iter()
                .filter(|&&input| graph[input].shape == graph[output].shape && node.op != Op::Sort);
            let shared = alike.filter_map(|&input| graph[input].companion).next();
            let own = shape_vector(graph, output, "@companion", &graph.output_name(node, port));
            graph[output].companion = Some(shared.unwrap_or_else(|| graph.add_value(own)));
        }
    }
}

/// On a device an output buffer has no readers. So a tap that is read gets a twin and one copy, and each dynamic output
/// one copy of its shape. Running this again changes nothing.
pub fn copy_taps(graph: &mut Graph, taps: &[ValueId]) {
    if taps.is_empty() && !graph.outputs.iter().any(|&output| graph[output].dynamic) {
        return;
    }
    let is_output = graph.marking(graph.outputs.iter().copied());
    let is_read = graph.marking(
        graph
            .nodes
            .iter()
            .filter(|node| node.op_name != TAP_COPY)
            .flat_map(|node| node.inputs.iter().copied()),
    );
    let has_shape_copy = copied_by(graph, SHAPE_COPY);
    graph.rewrite(|graph, _, node| {
        let mut copies = Vec::new();
        for (port, &value) in node.outputs.iter().enumerate().filter(|&(_, &value)| is_output[value]) {
            let name = graph.output_name(&node, port).into_owned();
            let copy = |suffix: &str, op, output| Node {
                name: format_compact!("{name}{suffix}"),
                ..node.derive("", TAP_COPY, op, &[value], &[output])
            };
            if graph[value].companion.is_some() && !has_shape_copy[value] {
                let shape = graph.add_value(shape_vector(graph, value, "@shape", &name));
                copies.push(copy("@shape", SHAPE_COPY, shape));
                graph.outputs.push(shape);
            }
            if is_read[value] && taps.contains(&value) {
                let output = graph.add_value_like(value);
                (graph[output].name, graph[value].name) = (name.as_str().into(), format!("{name}@twin").into());
                copies.push(copy("@copy", DATA_COPY, output));
                graph
                    .outputs
                    .iter_mut()
                    .filter(|listed| **listed == value)
                    .for_each(|listed| *listed = output);
            }
        }
        graph.nodes.push(node);
        copies.into_iter().for_each(|copy| _ = graph.nodes.push(copy));
    });
}
