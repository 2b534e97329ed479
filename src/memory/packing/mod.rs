//! Static allocation: an offset for each buffer, so that no two that are alive together overlap.

mod best;
mod first_fit;
mod skyline;
#[cfg(test)]
mod tests;

use std::cmp::Reverse;
use std::ops::Range;

use crate::runtime::Allocator;

/// A buffer that is alive during `lower..upper`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Interval {
    pub lower: u64,
    pub upper: u64,
    pub size: u64,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Strategy {
    /// TensorFlow Lite Micro's: the largest first, the later first among equals, each at the lowest free offset.
    Greedy,
    /// The lowest plan that a search finds in a fixed amount of work. Never higher than the greedy one.
    Best,
}

impl Strategy {
    /// `None` for an allocator that plans no offsets.
    pub fn of(allocator: Allocator) -> Option<Self> {
        match allocator {
            Allocator::Greedy => Some(Self::Greedy),
            Allocator::Best => Some(Self::Best),
            Allocator::Ideal | Allocator::Caching => None,
        }
    }
}

/// The offset of each buffer. The sizes must add up to less than 2^62.
pub fn place(buffers: &[Interval], strategy: Strategy) -> Vec<u64> {
    let problem = Problem::of(buffers);
    let placed = match strategy {
        Strategy::Greedy => problem.greedy(),
        Strategy::Best => best::place(&problem),
    };
    let mut placed = placed.into_iter();
    buffers
        .iter()
        .map(|buffer| takes_room(buffer).then(|| placed.next()).flatten().unwrap_or(0))
        .collect()
}

/// The most bytes that are alive at once, which no plan can beat.
pub fn lower_bound(buffers: &[Interval]) -> u64 {
    Problem::of(buffers).lower_bound()
}

fn takes_room(buffer: &Interval) -> bool {
    buffer.size > 0 && buffer.lower < buffer.upper
}

/// A buffer that is alive in the sections `first..end`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
struct Item {
    first: u32,
    end: u32,
    size: u64,
}

impl Item {
    fn sections(&self) -> Range<usize> {
        self.first as usize..self.end as usize
    }

    fn length(&self) -> u64 {
        (self.end - self.first).into()
    }

    fn area(&self) -> u64 {
        self.length().saturating_mul(self.size)
    }
}

/// Buffers on the coarsest clock that keeps every overlap: one section for each largest set that is alive together.
struct Problem {
    items: Vec<Item>,
    sections: usize,
}

impl Problem {
    fn of(buffers: &[Interval]) -> Self {
        let (mut items, mut events) = (Vec::new(), Vec::new());
        for (index, buffer) in (0u32..).zip(buffers.iter().filter(|buffer| takes_room(buffer))) {
            items.push(Item {
                first: 0,
                end: 0,
                size: buffer.size,
            });
            events.extend([(buffer.lower, true, index), (buffer.upper, false, index)]);
        }
        events.sort_unstable();
        let (mut sections, mut was_start) = (0, false);
        for (_, is_start, index) in events {
            sections += u32::from(was_start && !is_start);
            let item = &mut items[index as usize];
            *(if is_start { &mut item.first } else { &mut item.end }) = sections;
            was_start = is_start;
        }
        Self {
            items,
            sections: sections as usize,
        }
    }

    /// The bytes that are alive in each section.
    fn loads(&self) -> Vec<u64> {
        let mut changes = vec![0i64; self.sections + 1];
        for item in &self.items {
            changes[item.first as usize] += item.size as i64;
            changes[item.end as usize] -= item.size as i64;
        }
        let sums = changes[..self.sections].iter().scan(0, |load, change| {
            *load += change;
            Some(*load as u64)
        });
        sums.collect()
    }

    fn lower_bound(&self) -> u64 {
        self.loads().into_iter().max().unwrap_or(0)
    }

    fn height(&self, offsets: &[u64]) -> u64 {
        self.items
            .iter()
            .zip(offsets)
            .map(|(item, offset)| offset + item.size)
            .max()
            .unwrap_or(0)
    }

    /// The items from the largest key to the smallest, the later first among equals.
    fn descending<K: Ord>(&self, mut key: impl FnMut(&Item) -> K) -> Vec<u32> {
        let mut keyed: Vec<_> = self
            .items
            .iter()
            .zip(0..)
            .map(|(item, index)| Reverse((key(item), index)))
            .collect();
        keyed.sort_unstable();
        keyed.into_iter().map(|Reverse((_, index))| index).collect()
    }

    fn greedy(&self) -> Vec<u64> {
        first_fit::place(self, &self.descending(|item| item.size))
    }
}
