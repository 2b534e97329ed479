//! The messages that were sent and not yet received, as a queue of arrivals for each channel.
//!
//! A deep pipeline has hundreds of channels, and few messages in each. So all queues are linked lists in one vector.

use super::ChannelId;
use crate::graph::Arena;
use crate::units::Picos;

/// Past the end of any vector of letters.
const NONE: u32 = u32::MAX;

#[derive(Debug, Clone, Copy)]
struct Letter {
    arrival: Picos,
    next: u32,
}

#[derive(Debug, Clone, Copy)]
struct Queue {
    first: u32,
    /// Meaningless while there is no first.
    last: u32,
}

#[derive(Debug, Clone)]
pub struct Mail {
    queues: Arena<ChannelId, Queue>,
    letters: Vec<Letter>,
    /// The first of the letters that were received, and can be used again.
    spare: u32,
}

impl Mail {
    pub fn new(channels: usize) -> Self {
        Self {
            queues: Arena::filled(
                channels,
                Queue {
                    first: NONE,
                    last: NONE,
                },
            ),
            letters: Vec::with_capacity(channels),
            spare: NONE,
        }
    }

    #[inline]
    pub fn send(&mut self, channel: ChannelId, arrival: Picos) {
        let letter = Letter { arrival, next: NONE };
        let mut place = self.spare;
        match self.letters.get_mut(place as usize) {
            Some(spare) => self.spare = std::mem::replace(spare, letter).next,
            None => {
                place = self.letters.len() as u32;
                self.letters.push(letter);
            }
        }
        let queue = &mut self.queues[channel];
        match queue.first {
            NONE => queue.first = place,
            _ => self.letters[queue.last as usize].next = place,
        }
        queue.last = place;
    }

    #[inline]
    pub fn receive(&mut self, channel: ChannelId) -> Option<Picos> {
        let queue = &mut self.queues[channel];
        let place = queue.first;
        let letter = self.letters.get_mut(place as usize)?;
        queue.first = std::mem::replace(&mut letter.next, self.spare);
        self.spare = place;
        Some(letter.arrival)
    }

    /// Each message's channel and place, channel by channel, in the order of sending.
    fn places(&self) -> impl Iterator<Item = (ChannelId, usize)> {
        let known = |place: u32| (place != NONE).then_some(place as usize);
        self.queues.entries().flat_map(move |(channel, queue)| {
            let places = std::iter::successors(known(queue.first), move |&place| known(self.letters[place].next));
            places.map(move |place| (channel, place))
        })
    }

    pub fn channels(&self) -> impl Iterator<Item = ChannelId> {
        self.places().map(|(channel, _)| channel)
    }

    pub fn arrivals(&self) -> impl Iterator<Item = Picos> {
        self.places().map(|(_, place)| self.letters[place].arrival)
    }

    /// Changes each arrival, given its counterpart in `other`.
    pub fn update(&mut self, other: &Self, change: impl Fn(&mut Picos, Picos)) {
        let places: Vec<_> = self.places().collect();
        for ((_, place), theirs) in places.into_iter().zip(other.arrivals()) {
            change(&mut self.letters[place].arrival, theirs);
        }
    }
}
