//! Places buffers in a given order, each at the lowest offset that is free.
//!
//! A binary tree over the sections holds the addresses that are taken, with neighbouring ranges joined. A buffer asks a
//! logarithmic number of its nodes, instead of every buffer that it is alive with.

use super::{Item, Problem};

/// A search of more leaps than this is worth remembering.
const LONG_SEARCH: usize = 16;

type Range = (u64, u64);

/// Ranges of addresses in ascending order, no two touching.
#[derive(Debug, Clone, Default)]
struct Taken(Vec<Range>);

impl Taken {
    fn insert(&mut self, (start, end): Range) {
        let from = self.0.partition_point(|range| range.1 < start);
        let to = from + self.0[from..].iter().take_while(|range| range.0 <= end).count();
        if from == to {
            return self.0.insert(from, (start, end));
        }
        self.0[from] = (self.0[from].0.min(start), self.0[to - 1].1.max(end));
        self.0.drain(from + 1..to);
    }

    /// The first range that meets `size` bytes at `offset`.
    fn obstacle(&self, offset: u64, size: u64) -> Option<Range> {
        self.0
            .get(self.0.partition_point(|range| range.1 <= offset))
            .copied()
            .filter(|range| range.0 < offset + size)
    }
}

#[derive(Debug, Clone, Default)]
struct Node {
    /// By buffers for which this is one of the largest nodes that they span.
    throughout: Taken,
    /// At some time within the node. What is taken throughout an ancestor may be missing.
    sometime: Taken,
}

/// The nodes that one buffer has to do with. Node 1 is the root, and the children of `n` are `2n` and `2n + 1`.
#[derive(Default)]
struct Cover {
    /// Those that make up its life.
    parts: Vec<usize>,
    ancestors: Vec<usize>,
}

impl Cover {
    fn set(&mut self, item: &Item, leaves: usize) {
        self.parts.clear();
        self.ancestors.clear();
        let (first, end) = (leaves + item.first as usize, leaves + item.end as usize);
        let (mut left, mut right) = (first, end);
        while left < right {
            self.parts.extend((left % 2 == 1).then_some(left));
            self.parts.extend((right % 2 == 1).then_some(right - 1));
            (left, right) = (left.div_ceil(2), right / 2);
        }
        for level in 1..=leaves.ilog2() {
            let (left, right) = (first >> level, (end - 1) >> level);
            let sticks_out = |&node: &usize| node << level < first || (node + 1) << level > end;
            self.ancestors.extend(
                [Some(left), (right != left).then_some(right)]
                    .into_iter()
                    .flatten()
                    .filter(sticks_out),
            );
        }
    }
}

pub fn place(problem: &Problem, order: &[u32]) -> Vec<u64> {
    let leaves = problem.sections.next_power_of_two();
    let (mut tree, mut offsets) = (vec![Node::default(); 2 * leaves], vec![0; problem.items.len()]);
    let (mut cover, mut leaps) = (Cover::default(), Vec::new());
    for &index in order {
        let item = &problem.items[index as usize];
        cover.set(item, leaves);
        let offset = lowest_gap(&tree, &cover, item.size, &mut leaps);
        // Long lives that interleave in memory are spread over many ancestors. Copied down, their ranges join.
        for &(ancestor, range) in leaps.iter().filter(|_| leaps.len() > LONG_SEARCH) {
            let is_below = |&&part: &&usize| part > ancestor && part >> (part.ilog2() - ancestor.ilog2()) == ancestor;
            cover
                .parts
                .iter()
                .filter(is_below)
                .for_each(|&part| tree[part].sometime.insert(range));
        }
        let range = (offset, offset + item.size);
        // A leaf is no ancestor.
        cover
            .parts
            .iter()
            .filter(|&&part| part < leaves)
            .for_each(|&part| tree[part].throughout.insert(range));
        cover
            .parts
            .iter()
            .chain(&cover.ancestors)
            .for_each(|&node| tree[node].sometime.insert(range));
        offsets[index as usize] = offset;
    }
    offsets
}

/// `leaps` gets the ranges of ancestors that were in the way.
fn lowest_gap(tree: &[Node], cover: &Cover, size: u64, leaps: &mut Vec<(usize, Range)>) -> u64 {
    leaps.clear();
    let mut offset = 0;
    loop {
        let before = offset;
        for &part in cover.parts.iter().rev() {
            while let Some((_, end)) = tree[part].sometime.obstacle(offset, size) {
                offset = end;
            }
        }
        for &ancestor in &cover.ancestors {
            if let Some(range) = tree[ancestor].throughout.obstacle(offset, size) {
                leaps.push((ancestor, range));
                offset = range.1;
            }
        }
        if offset == before {
            return offset;
        }
    }
}
