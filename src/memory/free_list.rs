//! The free blocks of a caching allocator, in the order of their keys.
//!
//! One answer makes some 100,000 changes to a list of a few dozen, for which a sorted vector is several times as fast as
//! a B-tree. It is kept in pages, so that a list of a million is not slow either.

const MOST_IN_PAGE: usize = 128;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct FreeBlock {
    pub key: u128,
    pub id: u32,
}

#[derive(Debug, Clone, Default)]
pub struct FreeList {
    /// Only a sole page may be empty.
    pages: Vec<Vec<FreeBlock>>,
}

impl FreeList {
    /// The page and the place in it of the first block whose key is at least `key`, or else the end of the last page.
    fn position(&self, key: u128) -> Option<(usize, usize)> {
        let (_, earlier) = self.pages.split_last()?;
        let page = earlier.partition_point(|page| page[page.len() - 1].key < key);
        Some((page, self.pages[page].partition_point(|block| block.key < key)))
    }

    pub fn first_from(&self, key: u128) -> Option<FreeBlock> {
        let (page, place) = self.position(key)?;
        self.pages[page].get(place).copied()
    }

    pub fn insert(&mut self, block: FreeBlock) {
        let Some((page, place)) = self.position(block.key) else {
            return self.pages.push(vec![block]);
        };
        self.pages[page].insert(place, block);
        if self.pages[page].len() > MOST_IN_PAGE {
            let upper = self.pages[page].split_off(MOST_IN_PAGE / 2);
            self.pages.insert(page + 1, upper);
        }
    }

    /// Takes out the first block whose key is at least `key`, if it `suits`.
    pub fn take_first_from(&mut self, key: u128, suits: impl FnOnce(u32) -> bool) -> Option<u32> {
        let (page, place) = self.position(key)?;
        let id = self.pages[page]
            .get(place)
            .map(|block| block.id)
            .filter(|&id| suits(id))?;
        self.pages[page].remove(place);
        if self.pages[page].is_empty() && self.pages.len() > 1 {
            self.pages.remove(page);
        }
        Some(id)
    }

    pub fn retain(&mut self, mut keep: impl FnMut(u32) -> bool) {
        self.pages
            .iter_mut()
            .for_each(|page| page.retain(|block| keep(block.id)));
        self.pages.retain(|page| !page.is_empty());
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
        let mut tree = BTreeSet::new();
        for turn in 0..20_000 {
            let id = random.next_u32() % 4096;
            let expected = tree.range(id..).next().copied();
            assert_eq!(list.first_from(id.into()).map(|block| block.id), expected);
            if turn % 10_000 < 2000 && tree.insert(id) {
                list.insert(FreeBlock { key: id.into(), id });
            } else if turn == 2500 {
                list.retain(|id| id > 3000);
                tree.retain(|&id| id > 3000);
            } else {
                assert_eq!(list.take_first_from(id.into(), |_| true), expected);
                expected.inspect(|id| _ = tree.remove(id));
            }
        }
    }
}
