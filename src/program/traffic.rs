//! Prices the traffic between blocks. A plan sends the same few sizes again and again, so each is priced once.

use rustc_hash::FxHashMap;

use crate::cluster::{Peers, Span};
use crate::compile::Site;
use crate::cost::Pricer;
use crate::graph::{CollectiveKind, Group};
use crate::machine::{Channel, Transfer, Way};
use crate::scenario::{Job, Overlap};
use crate::units::Picos;

pub struct TrafficPricer<'a> {
    pricer: Pricer<'a>,
    /// The ranks of a stage that hold the same activations.
    activation_copies: u64,
    times: FxHashMap<(CollectiveKind, u64, Span), Picos>,
    spans: FxHashMap<(Group, Peers), Span>,
    blocks_on_sends: bool,
}

impl<'a> TrafficPricer<'a> {
    pub fn new(job: &'a Job, site: &'a Site) -> Self {
        Self {
            pricer: job.target.pricer(&site.placement),
            activation_copies: if job.variant.sequence_parallel {
                1
            } else {
                job.target.mesh.tensor
            },
            times: FxHashMap::default(),
            spans: FxHashMap::default(),
            blocks_on_sends: !job.training().map_or(job.target.runtime.overlaps_sends, |training| {
                training.overlap.has(Overlap::Pipeline)
            }),
        }
    }

    fn time(&mut self, kind: CollectiveKind, bytes: u64, span: Span) -> Picos {
        let known = self.times.entry((kind, bytes, span));
        *known.or_insert_with(|| self.pricer.collective(kind, bytes, span))
    }

    fn span(&mut self, group: Group, peers: Peers) -> Span {
        let known = self.spans.entry((group, peers));
        *known.or_insert_with(|| self.pricer.mesh.span_among(group, peers))
    }

    /// `None` in a group of one.
    pub fn collective(
        &mut self,
        name: &'static str,
        kind: CollectiveKind,
        (group, peers): (Group, Peers),
        bytes: u64,
    ) -> Option<Transfer> {
        let span = self.span(group, peers);
        let bytes = match peers {
            Peers::Replicas(most) => bytes.div_ceil(self.span(group, Peers::Shards(most)).ranks),
            _ => bytes,
        };
        if span.ranks == 1 {
            return None;
        }
        let time = self.time(kind, bytes, span);
        Some(Transfer {
            name,
            kind,
            group,
            peers,
            bytes,
            time,
            crosses_nodes: span.nodes > 1,
        })
    }

    /// A send from one stage to another, which takes as long as a collective of this kind between the two.
    pub fn between(
        &mut self,
        name: &'static str,
        kind: CollectiveKind,
        bytes: u64,
        from: usize,
        to: usize,
    ) -> Transfer {
        let span = self.pricer.mesh.span_between(from as u64, to as u64);
        Transfer {
            name,
            kind: CollectiveKind::SendReceive,
            group: Group::Pipeline,
            peers: Peers::All,
            bytes,
            time: self.time(kind, bytes, span),
            crosses_nodes: span.nodes > 1,
        }
    }

    /// The channel for activations of this size, or on the way back for their gradients. Tensor-parallel ranks that
    /// hold the same ones each send a part, and gather them on arrival.
    pub fn activations(&mut self, bytes: u64, from: usize, to: usize, way: Way) -> Channel {
        let name = if way == Way::Onward {
            "activations"
        } else {
            "activation gradients"
        };
        let part = bytes.div_ceil(self.activation_copies);
        let mut transfer = self.between(name, CollectiveKind::SendReceive, part, from, to);
        if self.activation_copies > 1 {
            let span = self.span(Group::Tensor, Peers::All);
            transfer.time += self.time(CollectiveKind::AllGather, bytes, span);
        }
        Channel {
            to,
            transfer: Some(transfer),
            way,
            blocks: self.blocks_on_sends,
            is_collective: false,
        }
    }
}
