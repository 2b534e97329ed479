//! Pipelines tensor-parallel collectives with the products next to them, as Transformer Engine's ring exchange does.
//!
//! The rows go round in one chunk for each rank. So only the chunk that arrives last waits for a gather, and a
//! reduction waits only for the chunk that leaves first.

use rustc_hash::FxHashMap;

use super::is_collective;
use crate::graph::CollectiveKind::{AllGather, ReduceScatter};
use crate::graph::{Graph, Group, MemoryKind, Node, Op, Phase, Product, ValueId, Values};

pub fn overlap_tensor_traffic(graph: &mut Graph, ranks: u64) {
    // In the backward pass, a weight's gradient hides the reduction already.
    let is_reduction =
        |node: &&Node| is_collective(node, ReduceScatter, Group::Tensor) && node.phase != Phase::Backward;
    let is_reduced = graph.marking(graph.nodes.iter().filter(is_reduction).map(|node| node.inputs[0]));
    // What has been gathered since the last product, with the rank's own part of it.
    let mut arriving = FxHashMap::<ValueId, ValueId>::default();
    let mut rest: Option<Piece> = None;
    graph.rewrite(|graph, _, node| {
        if is_collective(&node, AllGather, Group::Tensor) {
            arriving.insert(node.outputs[0], node.inputs[0]);
        }
        let Some(product) = node.op.product() else {
            let starts_reduction = is_reduction(&&node);
            graph.nodes.push(node);
            rest.take_if(|_| starts_reduction)
                .into_iter()
                .for_each(|rest| rest.push(graph));
            return;
        };
        rest.take().into_iter().for_each(|rest| rest.push(graph));
        let own_rows = std::mem::take(&mut arriving).get(&node.inputs[0]).copied();
        let chunk = product.m / ranks;
        if let Some(own_rows) = own_rows.filter(|_| chunk > 0) {
            let [mut first, last] = Piece::split(node, product, product.m - chunk);
            first.node.inputs[0] = own_rows;
            first.push(graph);
            last.push(graph);
        } else if chunk > 0 && node.outputs.first().is_some_and(|&sums| is_reduced[sums]) {
            let [first, last] = Piece::split(node, product, chunk);
            first.push(graph);
            rest = Some(last);
        } else {
            graph.nodes.push(node);
        }
    });
}

/// Some rows of a product.
struct Piece {
    node: Node,
    share: f64,
}

impl Piece {
    /// The first piece makes the results, and the second fills in the rest of them.
    fn split(node: Node, product: Product, rows: u64) -> [Self; 2] {
        let of_rows = |m| Op::contract(Product { m, ..product });
        let operands: Values = node.inputs.iter().chain(&node.outputs).copied().collect();
        let second = Node {
            token: node.token,
            ..node.derive("", &node.op_name, of_rows(product.m - rows), &operands, &[])
        };
        let first = Node {
            op: of_rows(rows),
            token: None,
            ..node
        };
        let share = rows as f64 / product.m as f64;
        [(first, share), (second, 1.0 - share)].map(|(node, share)| Self { node, share })
    }

    fn push(self, graph: &mut Graph) {
        graph.push_with_traffic(self.node, |value| match value.kind {
            MemoryKind::Activations => self.share,
            _ => 1.0,
        });
    }
}
