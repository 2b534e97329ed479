//! Deals the segments of a model to the chunks of a pipeline.

use smallvec::{SmallVec, smallvec};

use super::Context;
use crate::compile::{EndCosts, Segment, layer_shares, spread_evenly};
use crate::error::Result;
use crate::machine::{Library, SegmentId};
use crate::runtime::Balance;

/// Some trips of one segment.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Portion {
    pub segment: SegmentId,
    pub trips: u64,
}

/// Consecutive segments.
pub type Chunk = SmallVec<[Portion; 3]>;

/// The chunks of a model. Most are alike, so each kind is kept once.
#[derive(Default)]
pub struct Chunks {
    kinds: Vec<Chunk>,
    /// In the model's order.
    kind_by_position: Vec<usize>,
}

impl Chunks {
    pub(super) fn deal(context: &Context<'_>, library: &Library) -> Result<Self> {
        let mut chunks = Self::default();
        if context.job.model().architecture.is_none() {
            // A graph file was cut for this very pipeline.
            library
                .segments
                .ids()
                .for_each(|segment| chunks.push(smallvec![Portion { segment, trips: 1 }]));
            return Ok(chunks);
        }
        let mut shares = shares(context, library)?.into_iter();
        let mut room = shares.next().unwrap_or(0);
        let mut chunk = Chunk::new();
        let last = library.segments.len() - 1;
        let mut segments = library.segments.entries().enumerate().peekable();
        while let Some((index, (segment, own))) = segments.next() {
            let twin = segments
                .next_if(|(_, (_, next))| next.is_interspersed)
                .map(|(_, (id, twin))| (id, twin.trips));
            let (twin, twin_trips) = twin.unwrap_or((segment, 0));
            let all = own.trips + twin_trips;
            let mut left = all;
            while left > 0 {
                // What lies between layers stays with those before it, and the head goes to the last chunk.
                while (index == last || (own.is_layer && room == 0))
                    && let Some(share) = shares.next()
                {
                    chunks.push(std::mem::take(&mut chunk));
                    room = share;
                }
                let trips = if own.is_layer { left.min(room) } else { left };
                let of_twin = spread_evenly(all - left..all - left + trips, twin_trips, all);
                let parts = [(twin, of_twin), (segment, trips - of_twin)]
                    .into_iter()
                    .filter(|&(_, trips)| trips > 0);
                chunk.extend(parts.map(|(segment, trips)| Portion { segment, trips }));
                left -= trips;
                room -= if own.is_layer { trips } else { 0 };
            }
        }
        chunks.push(chunk);
        Ok(chunks)
    }

    fn push(&mut self, chunk: Chunk) {
        let kind = self.kinds.iter().rposition(|known| *known == chunk).unwrap_or_else(|| {
            self.kinds.push(chunk);
            self.kinds.len() - 1
        });
        self.kind_by_position.push(kind);
    }

    pub fn kinds(&self) -> impl Iterator<Item = &Chunk> {
        self.kinds.iter()
    }

    /// A second copy of the model has the same chunks.
    pub fn kind_at(&self, position: usize) -> usize {
        self.kind_by_position[position % self.kind_by_position.len()]
    }

    pub fn at(&self, position: usize) -> &Chunk {
        &self.kinds[self.kind_at(position)]
    }

    /// The segment whose result leaves the chunk at `position`. A chunk with no layers passes on what it gets.
    pub fn last_segment_until(&self, position: usize) -> SegmentId {
        let filled = (1..=position)
            .rfind(|&position| !self.at(position).is_empty())
            .unwrap_or(0);
        self.at(filled)[self.at(filled).len() - 1].segment
    }
}

/// How many layers each chunk gets.
fn shares(context: &Context<'_>, library: &Library) -> Result<Vec<u64>> {
    let count = context.wiring.chunk_count();
    let balance = context.runtime.stage_balance;
    let cost_of = |segment: &Segment| match balance {
        Balance::Weights => segment.weight_bytes() as f64,
        _ => segment.device_time().seconds(),
    };
    let mut layers: Vec<f64> = Vec::new();
    let mut ends = EndCosts::default();
    for segment in library.segments.iter() {
        if segment.is_layer {
            layers
                .last_mut()
                .into_iter()
                .for_each(|before| *before += std::mem::take(&mut ends.back));
            layers.extend(std::iter::repeat_n(cost_of(segment), segment.trips as usize));
        } else {
            *if layers.is_empty() {
                &mut ends.front
            } else {
                &mut ends.back
            } += cost_of(segment);
        }
    }
    if count == 1 {
        Ok(vec![layers.len() as u64])
    } else {
        layer_shares(&layers, ends, count, balance)
    }
}
