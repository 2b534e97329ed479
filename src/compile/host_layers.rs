//! llama.cpp's split between a GPU and its host: the first layers, or their experts, are kept in the host's memory.

use super::Key;
use super::cut::Piece;
use crate::cluster::Host;
use crate::cost::Pricer;
use crate::graph::{Axis, Graph, Guesses, MemoryKind, Node, Op};
use crate::transform::split_layers;
use crate::units::Picos;

/// From this many tokens on, it copies a weight to the GPU for each product, and computes there.
const LEAST_STREAMED_TOKENS: u64 = 32;

/// How many of a model's first layers are on the host: whole, and with their experts alone.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash)]
pub struct HostLayers {
    pub whole: u64,
    pub experts: u64,
}

/// What those come to in one pass.
#[derive(Debug, Clone, Copy, Default)]
pub struct HostShare {
    /// The device waits for all of it.
    pub time: Picos,
    pub weight_bytes: u64,
    pub cache_bytes: u64,
}

struct Offloader<'a> {
    host: &'a Host,
    /// Of the GPU.
    pricer: Pricer<'a>,
    /// In the pass.
    tokens: u64,
    /// The layers of the model, over its trips of layers.
    layers_per_trip: f64,
}

fn layer_trips(graph: &Graph) -> u64 {
    graph
        .nodes
        .iter()
        .filter_map(Node::repeat)
        .filter(|repeat| repeat.layers)
        .map(|repeat| repeat.count)
        .sum()
}

pub(super) fn offload(pieces: &mut [Piece], key: &Key, pricer: Pricer<'_>, guesses: &mut Guesses) -> HostShare {
    let mut share = HostShare::default();
    let asked = key
        .variant
        .model
        .architecture
        .as_ref()
        .zip(key.variant.binding.build.step.as_ref());
    let Some((architecture, step)) = asked.filter(|_| key.host_layers != HostLayers::default()) else {
        return share;
    };
    let host = pricer.cluster.host();
    guesses.extend(&host.guesses);
    let trips: u64 = pieces.iter().map(|piece| layer_trips(&piece.graph)).sum();
    let offloader = Offloader {
        host: &host,
        pricer,
        tokens: step.batch.iter().map(|group| group.count * group.queries).sum(),
        layers_per_trip: (architecture.layer_count() as f64 / trips as f64).max(1.0),
    };
    let stages = pieces.len() as u64;
    for (stage, piece) in (0..).zip(pieces) {
        offloader.apply(&mut piece.graph, key.host_layers.of_stage(stage, stages), &mut share);
    }
    share
}

impl HostLayers {
    /// The part that one of so many cards leaves to the host.
    fn of_stage(self, stage: u64, stages: u64) -> Self {
        let part = |layers: u64| layers * (stage + 1) / stages - layers * stage / stages;
        Self {
            whole: part(self.whole),
            experts: part(self.experts),
        }
    }
}

impl Offloader<'_> {
    /// Takes the host's nodes and tensors off the device, and adds them to `share`.
    fn apply(&self, graph: &mut Graph, layers: HostLayers, share: &mut HostShare) {
        let all = layer_trips(graph);
        let trips = |layers: u64| ((layers as f64 / self.layers_per_trip).ceil() as u64).min(all);
        let (whole, experts) = (trips(layers.whole), trips(layers.experts.max(layers.whole)));
        let runs: Vec<u64> = [whole, experts - whole, all - experts]
            .into_iter()
            .filter(|&trips| trips > 0)
            .collect();
        if runs.len() > 1 {
            split_layers(graph, &runs);
        }
        let mut passed = 0;
        for node in graph.nodes.iter_mut() {
            if let Op::Repeat(repeat) = &mut node.op
                && repeat.layers
                && passed < experts
            {
                self.take(&mut repeat.body, repeat.count, passed < whole, share);
                passed += repeat.count;
            }
        }
    }

    fn take(&self, body: &mut Graph, trips: u64, is_whole: bool, share: &mut HostShare) {
        let on_cpu = Pricer {
            devices: std::slice::from_ref(&self.host.cpu),
            ..self.pricer
        };
        let is_streamed = self.tokens >= LEAST_STREAMED_TOKENS;
        let is_expert = |node: &Node| {
            node.inputs
                .iter()
                .chain(&node.outputs)
                .any(|&value| body[value].axes[0] == Axis::Experts)
        };
        let moved: Vec<_> = body
            .nodes
            .ids()
            .filter(|&id| is_whole || is_expert(&body[id]))
            .collect();
        for &id in &moved {
            share.time += if is_streamed { self.pricer } else { on_cpu }
                .price(body, &body[id])
                .total
                * trips;
        }
        for id in moved {
            if !body[id].is_stored() {
                body[id].folded = true;
                continue;
            }
            for output in body[id].outputs.clone() {
                let value = &mut body[output];
                let held = if value.kind == MemoryKind::KvCache {
                    &mut share.cache_bytes
                } else {
                    &mut share.weight_bytes
                };
                *held = held.saturating_add(value.bytes().saturating_mul(trips));
                if is_streamed {
                    share.time += self.host.copy_time(value.touched_bytes()) * trips;
                }
                value.tensor.shape.fill(0);
                value.touched = None;
            }
        }
    }
}
