//! Static allocation: an offset for each buffer, so that no two that are alive together overlap.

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
    Best,
}

pub fn place(buffers: &[Interval], _strategy: Strategy) -> Vec<u64> {
    let mut order: Vec<usize> = (0..buffers.len()).collect();
    order.sort_by_key(|&index| std::cmp::Reverse((buffers[index].size, index)));
    let mut offsets = vec![0; buffers.len()];
    for (position, &index) in order.iter().enumerate() {
        let buffer = buffers[index];
        let overlaps = |&&other: &&usize| buffers[other].lower < buffer.upper && buffer.lower < buffers[other].upper;
        let mut taken: Vec<(u64, u64)> =
            order[..position].iter().filter(overlaps).map(|&other| (offsets[other], buffers[other].size)).collect();
        taken.sort_unstable();
        offsets[index] =
            taken.into_iter().fold(
                0,
                |offset, (start, size)| if offset + buffer.size <= start { offset } else { offset.max(start + size) },
            );
    }
    offsets
}
