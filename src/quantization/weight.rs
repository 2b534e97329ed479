//! What a quantizer sees of a weight.

use super::Stored;
use crate::graph::{Arena, Axis, DType, Graph, MemoryKind, Op, Origin, Part, ValueId};

/// A matrix, or that of one expert among several.
#[derive(Debug, Clone, Copy)]
pub struct Matrix {
    pub inputs: u64,
    pub outputs: u64,
}

#[derive(Debug, Clone, Copy)]
pub struct Weight<'a> {
    pub id: ValueId,
    pub dtype: DType,
    pub part: Part,
    pub origin: Option<&'a Origin>,
    /// Set if it is multiplied or looked up in. A graph file does not say which axis is which, so it has one row.
    pub matrix: Option<Matrix>,
    /// An embedding, or the output layer.
    pub is_vocabulary: bool,
}

impl Weight<'_> {
    /// Quantizers leave the embeddings, the output layer and the routers alone, unless they are told otherwise.
    pub fn is_inner_matrix(&self) -> bool {
        self.matrix.is_some() && !self.is_vocabulary && self.part != Part::Router
    }

    pub fn as_it_is(&self) -> Stored {
        Stored {
            dtype: self.dtype,
            width: self.dtype.width(),
            products: None,
        }
    }
}

/// The floating-point weights of one level of a graph.
pub fn weights_of(graph: &Graph) -> Vec<Weight<'_>> {
    let roots = graph.storage_roots();
    let inputs_of = |is_wanted: fn(&Op) -> bool, most: usize| {
        let nodes = graph.nodes.iter().filter(|node| is_wanted(&node.op));
        graph.marking(
            nodes
                .flat_map(|node| node.inputs.iter().take(most))
                .map(|&input| roots[input]),
        )
    };
    let tables = inputs_of(|op| *op == Op::Gather, 1);
    let multiplied = inputs_of(
        |op| matches!(op, Op::Contract(_) | Op::Conv(_) | Op::Recurrent(_)),
        usize::MAX,
    );
    let read = inputs_of(|_| true, usize::MAX);
    let output_layer = untied_output_layer(graph, &roots, &tables);
    let mut weights = Vec::new();
    for node in graph.nodes.iter() {
        for &id in node.outputs.iter().filter(|&&id| roots[id] == id) {
            let value = &graph[id];
            if value.kind != MemoryKind::Weights || !value.dtype.is_float() {
                continue;
            }
            let origin = node.details.origin.as_deref();
            let is_vocabulary = tables[id] || output_layer == Some(id) || value.axes.contains(&Axis::Vocabulary);
            // A tower that has no input still has its weights.
            let is_idle = origin.is_some() && !read[id] && !matches!(node.part, Part::Norm | Part::Positions);
            let is_matrix = value.rank() >= 2
                && (tables[id] || multiplied[id] || is_idle)
                && origin.is_none_or(|origin| !origin.is_bias);
            let (inputs, outputs) = match value.shape[..] {
                [.., rows, columns] if origin.is_some() && is_vocabulary => (columns, rows),
                [.., rows, columns] if origin.is_some() => (rows, columns),
                _ => (value.elements(), 1),
            };
            weights.push(Weight {
                id,
                dtype: value.dtype,
                part: node.part,
                origin,
                matrix: (is_matrix && value.elements() > 0).then_some(Matrix { inputs, outputs }),
                is_vocabulary,
            });
        }
    }
    weights
}

/// The weights of every level.
pub fn all_weights(graph: &Graph) -> Vec<Weight<'_>> {
    let bodies = graph.nodes.iter().filter_map(|node| node.repeat());
    let inner = bodies.flat_map(|repeat| all_weights(&repeat.body));
    weights_of(graph).into_iter().chain(inner).collect()
}

/// In a file without labels, the weight of the last product, if it has the shape of the largest embedding.
fn untied_output_layer(
    graph: &Graph,
    roots: &Arena<ValueId, ValueId>,
    tables: &Arena<ValueId, bool>,
) -> Option<ValueId> {
    let is_matrix = |&id: &ValueId| graph[id].kind == MemoryKind::Weights && graph[id].rank() == 2;
    let table = roots
        .ids()
        .filter(|&id| tables[id])
        .filter(is_matrix)
        .max_by_key(|&id| graph[id].elements())?;
    let products = graph.nodes.iter().filter(|node| matches!(node.op, Op::Contract(_)));
    let last = products
        .flat_map(|node| &node.inputs)
        .map(|&input| roots[input])
        .rfind(is_matrix)?;
    let (embedding, weight) = (&graph[table].shape, &graph[last].shape);
    (weight == embedding || weight.iter().rev().eq(embedding)).then_some(last)
}
