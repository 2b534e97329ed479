//! Cuts a forward graph into segments.

use crate::cost::Pricer;
use crate::error::{Result, ensure};
use crate::graph::{Graph, Id, Node, Repeat, Tower};
use crate::names::distinct;
use crate::runtime::Balance;
use crate::transform::{Splitter, deal_layers, split_layers};

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Cut {
    /// One segment for each chunk of a pipeline. Layers are dealt by `balance`, and other graphs by time.
    Into { parts: u64, balance: Balance },
    /// The body of each run of layers, and what lies before, between and after the runs. Any pipeline can be dealt
    /// from these.
    AtLayers,
}

/// A part of a graph.
#[derive(Clone)]

pub struct Piece {
    pub graph: Graph,
    /// How many of it the model has.
    pub trips: u64,
    pub is_layer: bool,
    /// See [`super::Segment`].
    pub is_interspersed: bool,
}

impl Piece {
    pub fn once(graph: Graph) -> Self {
        Self {
            graph,
            trips: 1,
            is_layer: false,
            is_interspersed: false,
        }
    }

    pub fn layers_per_trip(&self) -> u64 {
        if !self.is_layer {
            return 0;
        }
        let origins = self.graph.nodes.iter().filter_map(|node| node.details.origin.as_ref());
        distinct(origins.filter_map(|origin| origin.layers.first()))
            .len()
            .max(1) as u64
    }
}

/// What the model costs before its first layer, and after its last.
#[derive(Debug, Clone, Copy, Default)]
pub struct EndCosts {
    pub front: f64,
    pub back: f64,
}

impl Cut {
    pub(super) fn apply(self, graph: Graph, pricer: &Pricer<'_>) -> Result<Vec<Piece>> {
        match self {
            Self::AtLayers => Ok(at_layers(&graph)),
            Self::Into { parts: 1, .. } => Ok(vec![Piece::once(graph)]),
            Self::Into { parts, balance } => by_cost(graph, parts as usize, balance, pricer),
        }
    }
}

fn is_layers(node: &Node) -> bool {
    node.repeat().is_some_and(|repeat| repeat.layers)
}

/// Multi-token prediction layers stay with the head, whose weights and loss they share.
fn predicts(repeat: &Repeat) -> bool {
    let mut origins = repeat
        .body
        .nodes
        .iter()
        .filter_map(|node| node.details.origin.as_deref());
    origins.any(|origin| origin.tower == Tower::Prediction)
}

fn at_layers(graph: &Graph) -> Vec<Piece> {
    let splitter = Splitter::new(graph);
    let mut pieces = Vec::new();
    let mut start = 0;
    for (id, node) in graph.nodes.entries() {
        let Some(repeat) = node.repeat().filter(|repeat| repeat.layers && !predicts(repeat)) else {
            continue;
        };
        if start < id.index() {
            pieces.push(Piece::once(splitter.extract(start..id.index())));
        }
        pieces.push(Piece {
            trips: repeat.count,
            is_layer: true,
            ..Piece::once(repeat.body.clone())
        });
        start = id.index() + 1;
    }
    pieces.push(Piece::once(splitter.extract(start..graph.nodes.len())));
    pieces
}

fn by_cost(mut graph: Graph, parts: usize, balance: Balance, pricer: &Pricer<'_>) -> Result<Vec<Piece>> {
    let costs: Vec<f64> = graph
        .nodes
        .iter()
        .map(|node| seconds_of(&graph, node, pricer))
        .collect();
    let edges = if graph.nodes.iter().any(is_layers) {
        let mut layers = Vec::new();
        let mut ends = EndCosts::default();
        for (node, &cost) in graph.nodes.iter().zip(&costs) {
            match node.repeat() {
                Some(repeat) => layers.extend(std::iter::repeat_n(cost / repeat.count as f64, repeat.count as usize)),
                None if layers.is_empty() => ends.front += cost,
                None => ends.back += cost,
            }
        }
        split_layers(&mut graph, &layer_shares(&layers, ends, parts, balance)?)
    } else {
        let kernels = costs.iter().filter(|&&cost| cost > 0.0).count();
        ensure!(
            parts <= kernels,
            "{kernels} kernels do not fill a pipeline of {parts} chunks",
            help("pp x virtual stages can be up to {kernels}")
        );
        Splitter::new(&graph).balanced_edges(&costs, parts)
    };
    let splitter = Splitter::new(&graph);
    Ok(edges
        .windows(2)
        .map(|edge| Piece::once(splitter.extract(edge[0]..edge[1])))
        .collect())
}

/// With all the trips of a `Repeat`.
fn seconds_of(graph: &Graph, node: &Node, pricer: &Pricer<'_>) -> f64 {
    let Some(repeat) = node.repeat() else {
        return pricer.price(graph, node).total.seconds();
    };
    let trip: f64 = repeat
        .body
        .nodes
        .iter()
        .map(|node| seconds_of(&repeat.body, node, pricer))
        .sum();
    repeat.count as f64 * trip
}

/// How many of the layers, which have these `costs`, each chunk of a pipeline gets.
pub fn layer_shares(costs: &[f64], ends: EndCosts, chunks: usize, balance: Balance) -> Result<Vec<u64>> {
    // The embedding and the output layer may have chunks of their own.
    let most = costs.len() + 2;
    ensure!(
        chunks <= most,
        "{} layers do not fill a pipeline of {chunks} chunks",
        costs.len(),
        help("pp x virtual stages can be up to {most}")
    );
    let layers = costs.len();
    if balance == Balance::Layers && !layers.is_multiple_of(chunks) {
        // Stacks count the loss as a layer, and then the embedding, where that evens out the chunks.
        if let Some(ends) = (1..=2).find(|ends| (layers + ends).is_multiple_of(chunks)) {
            let mut shares = vec![((layers + ends) / chunks) as u64; chunks];
            [chunks - 1, 0]
                .into_iter()
                .take(ends)
                .for_each(|chunk| shares[chunk] -= 1);
            return Ok(shares);
        }
    }
    Ok(deal_layers(costs, (ends.front, ends.back), chunks, balance))
}
