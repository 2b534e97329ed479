//! The free blocks of a caching allocator, for finding the smallest that is large enough, and of those the lowest.
//!
//! One answer makes some 200,000 changes to a few dozen blocks, for which one ordered map is slow. So blocks lie in bins
//! by pool and size, which mostly hold one. A bin is a treap, so that a million blocks of one size are not slow either.

/// Each doubling of the size has `1 << FINE_BITS` bins.
const FINE_BITS: u32 = 3;
const BINS_IN_POOL: usize = (u64::BITS as usize) << FINE_BITS;
const WORD: usize = u64::BITS as usize;
const NONE: u32 = u32::MAX;

#[derive(Debug, Clone, Copy, Default)]
struct Entry {
    /// The size and the address.
    key: (u64, u64),
    bin: u32,
    /// The subtrees of smaller and of larger keys.
    children: [u32; 2],
}

#[derive(Debug, Clone, Default)]
pub struct FreeList {
    /// By a block's id. Only those in some bin mean anything.
    entries: Vec<Entry>,
    /// Of each bin.
    roots: Vec<u32>,
    /// A bit for each bin.
    filled: Vec<u64>,
}

/// A larger size never has an earlier bin.
fn bin_of(pool: usize, size: u64) -> usize {
    let shift = (size | 1 << FINE_BITS).ilog2() - FINE_BITS;
    pool * BINS_IN_POOL + ((shift as usize) << FINE_BITS) + (size >> shift) as usize
}

/// Scrambled, so that it owes nothing to the key. No block has a higher one than its parent.
fn priority(id: u32) -> u32 {
    id.wrapping_mul(0x9e37_79b9)
}

impl FreeList {
    #[inline]
    pub fn best_fit(&self, pool: usize, size: u64) -> Option<u32> {
        let bin = bin_of(pool, size);
        let own = self.least_from(*self.roots.get(bin)?, size);
        own.or_else(|| self.least_from(self.roots[self.next_filled(bin)?], size))
    }

    fn least_from(&self, mut root: u32, size: u64) -> Option<u32> {
        let mut least = None;
        while let Some(entry) = self.entries.get(root as usize) {
            let is_too_small = entry.key.0 < size;
            least = if is_too_small { least } else { Some(root) };
            root = entry.children[usize::from(is_too_small)];
        }
        least
    }

    /// Within the same pool.
    fn next_filled(&self, bin: usize) -> Option<usize> {
        let mut word = bin / WORD;
        let mut bits = self.filled[word] & (!1 << (bin % WORD));
        while bits == 0 {
            word += 1;
            if word.is_multiple_of(BINS_IN_POOL / WORD) {
                return None;
            }
            bits = self.filled[word];
        }
        Some(word * WORD + bits.trailing_zeros() as usize)
    }

    #[inline]
    pub fn insert(&mut self, id: u32, pool: usize, size: u64, address: u64) {
        let bin = bin_of(pool, size);
        if id as usize >= self.entries.len() || bin >= self.roots.len() {
            self.make_room(id, pool);
        }
        self.entries[id as usize] = Entry {
            key: (size, address),
            bin: bin as u32,
            children: [NONE; 2],
        };
        self.roots[bin] = match self.roots[bin] {
            NONE => id,
            root => self.insert_under(root, id),
        };
        self.filled[bin / WORD] |= 1 << (bin % WORD);
    }

    #[cold]
    fn make_room(&mut self, id: u32, pool: usize) {
        let (ids, bins) = ((id as usize + 1).next_power_of_two(), (pool + 1) * BINS_IN_POOL);
        self.entries.resize(ids.max(self.entries.len()), Entry::default());
        self.roots.resize(bins.max(self.roots.len()), NONE);
        self.filled.resize(self.roots.len() / WORD, 0);
    }

    /// The block must be in the list.
    #[inline]
    pub fn remove(&mut self, id: u32) {
        let Entry { bin, children, .. } = self.entries[id as usize];
        let bin = bin as usize;
        if self.roots[bin] == id && children == [NONE; 2] {
            self.roots[bin] = NONE;
            self.filled[bin / WORD] &= !(1 << (bin % WORD));
        } else {
            self.roots[bin] = self.remove_under(self.roots[bin], id);
        }
    }

    pub fn ids(&self) -> Vec<u32> {
        let mut ids: Vec<u32> = self.roots.iter().copied().filter(|&id| id != NONE).collect();
        let mut visited = 0;
        while let Some(&id) = ids.get(visited) {
            ids.extend(self.entries[id as usize].children.into_iter().filter(|&id| id != NONE));
            visited += 1;
        }
        ids
    }

    /// The child of `root` under which `id` belongs, and its side.
    fn toward(&self, root: u32, id: u32) -> (u32, usize) {
        let entry = &self.entries[root as usize];
        let side = usize::from(self.entries[id as usize].key > entry.key);
        (entry.children[side], side)
    }

    /// This and the two below return the new root.
    fn insert_under(&mut self, root: u32, id: u32) -> u32 {
        let (child, side) = self.toward(root, id);
        let child = if child == NONE {
            id
        } else {
            self.insert_under(child, id)
        };
        if priority(child) < priority(root) {
            self.entries[root as usize].children[side] = child;
            return root;
        }
        let inner = std::mem::replace(&mut self.entries[child as usize].children[1 - side], root);
        self.entries[root as usize].children[side] = inner;
        child
    }

    fn remove_under(&mut self, root: u32, id: u32) -> u32 {
        if root == id {
            return self.join(self.entries[id as usize].children);
        }
        let (child, side) = self.toward(root, id);
        self.entries[root as usize].children[side] = self.remove_under(child, id);
        root
    }

    /// Every key of the first tree is smaller than those of the second.
    fn join(&mut self, mut trees: [u32; 2]) -> u32 {
        if trees.contains(&NONE) {
            return trees[0].min(trees[1]);
        }
        let top = usize::from(priority(trees[1]) > priority(trees[0]));
        let root = trees[top];
        trees[top] = self.entries[root as usize].children[1 - top];
        self.entries[root as usize].children[1 - top] = self.join(trees);
        root
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use rand_xoshiro::SplitMix64;
    use rand_xoshiro::rand_core::{Rng, SeedableRng};

    use super::*;

    #[test]
    fn it_agrees_with_a_b_tree_while_it_grows_and_empties() {
        let mut random = SplitMix64::seed_from_u64(0);
        let mut list = FreeList::default();
        let mut tree = BTreeSet::<(usize, u64, u64, u32)>::new();
        for id in 0..20_000 {
            let pool = random.next_u32() as usize % 3;
            // Many sizes are equal, many are near, and all magnitudes occur.
            let size = (random.next_u64() % 64) << [0, 20, random.next_u32() % 59][id as usize % 3];
            let mut larger = tree.range((pool, size, 0, 0)..(pool + 1, 0, 0, 0));
            let expected = larger.next().copied();
            assert_eq!(list.best_fit(pool, size), expected.map(|(.., id)| id));
            if id % 10_000 < 4000 {
                let address = random.next_u64();
                tree.insert((pool, size, address, id));
                list.insert(id, pool, size, address);
            } else if let Some(block @ (.., id)) = expected {
                tree.remove(&block);
                list.remove(id);
            }
            if id % 1000 == 0 {
                let listed: BTreeSet<u32> = list.ids().into_iter().collect();
                assert_eq!(listed, tree.iter().map(|&(.., id)| id).collect());
            }
        }
    }
}
