//! Decides which layout ops are free, as the runtime would.

use crate::graph::{Graph, MemoryKind, Movement, Op};
use crate::runtime::Views;

pub fn apply_views(graph: &mut Graph, views: Views) {
    match views {
        Views::Contiguous => {}
        Views::None => copy_every_view(graph),
        Views::Strided => use_strides(graph),
    }
}

fn copy_every_view(graph: &mut Graph) {
    for node in graph.nodes.iter_mut() {
        let moves_data = node
            .inputs
            .first()
            .is_some_and(|&input| graph.values[input].kind == MemoryKind::Activations);
        if matches!(node.op, Op::View) && moves_data && node.outputs.len() == 1 {
            node.op = Op::Copy(Movement::Plain);
        }
    }
}

/// Transposes, slices and broadcasts only change strides. The copy happens where such a view is reshaped.
fn use_strides(graph: &mut Graph) {
    let mut pending: crate::graph::Arena<_, Option<Movement>> = crate::graph::Arena::filled(graph.values.len(), None);
    let attention = graph.nodes.iter().filter(|node| matches!(node.op, Op::Attention(_)));
    let is_attended = graph.marking(attention.flat_map(|node| node.outputs.first().copied()));
    for node in graph.nodes.iter_mut().filter(|node| !node.folded) {
        let (Some(&input), Some(&output)) = (node.inputs.first(), node.outputs.first()) else {
            continue;
        };
        let values = &mut graph.values;
        match (&node.op, pending[input]) {
            // Fused attention writes each token's heads side by side, which is the order that follows it.
            (Op::Copy(Movement::Transpose { innermost: false }), None) if is_attended[input] => node.op = Op::View,
            (&Op::Copy(movement @ (Movement::Transpose { .. } | Movement::Slice | Movement::Broadcast)), earlier) => {
                if movement == Movement::Broadcast {
                    values[output].touched = Some(values[input].touched_elements());
                }
                for &output in &node.outputs {
                    pending[output] = earlier.filter(|_| movement == Movement::Slice).or(Some(movement));
                    values[output].kind = values[input].kind;
                }
                node.op = Op::View;
            }
            (Op::View, Some(movement)) if merges_axes(&values[input].shape, &values[output].shape) => {
                node.op = Op::Copy(movement);
                values[output].kind = MemoryKind::Activations;
            }
            (Op::View, Some(movement)) => pending[output] = Some(movement),
            _ => {}
        }
    }
}

/// Splitting axes keeps any strides valid; joining them does not.
fn merges_axes(from: &[u64], to: &[u64]) -> bool {
    let edges = |shape: &[u64]| {
        shape
            .iter()
            .scan(1u64, |size, &dim| {
                Some(std::mem::replace(size, size.saturating_mul(dim)))
            })
            .collect::<Vec<_>>()
    };
    let (total, kept) = (crate::graph::product(from), edges(to));
    edges(from).iter().any(|edge| *edge != total && !kept.contains(edge))
}
