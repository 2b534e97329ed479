use proptest::prelude::*;

use super::{Interval, Strategy as Packing, lower_bound, place};
use crate::testing::random::seeded;

fn meet(a: &Interval, b: &Interval) -> bool {
    a.lower.max(b.lower) < a.upper.min(b.upper)
}

/// First fit by its definition.
fn first_fit(buffers: &[Interval], order: &[usize]) -> Vec<u64> {
    let mut offsets = vec![0; buffers.len()];
    for (done, &index) in order.iter().enumerate().filter(|&(_, &index)| buffers[index].size > 0) {
        let others = order[..done]
            .iter()
            .filter(|&&other| meet(&buffers[index], &buffers[other]));
        let mut taken: Vec<_> = others
            .map(|&other| (offsets[other], offsets[other] + buffers[other].size))
            .collect();
        taken.sort_unstable();
        let pass = |offset, (start, end): (u64, u64)| {
            if offset + buffers[index].size <= start {
                offset
            } else {
                end.max(offset)
            }
        };
        offsets[index] = taken.into_iter().fold(0, pass);
    }
    offsets
}

/// Checks the plan, and returns its height.
fn height(buffers: &[Interval], offsets: &[u64]) -> u64 {
    let ends = || buffers.iter().zip(offsets).map(|(buffer, offset)| offset + buffer.size);
    for (one, end) in ends().enumerate() {
        for (other, other_end) in ends().enumerate().take(one) {
            let share_bytes = offsets[one].max(offsets[other]) < end.min(other_end);
            assert!(
                !(share_bytes && meet(&buffers[one], &buffers[other])),
                "{one} overlaps {other}"
            );
        }
    }
    ends().max().unwrap_or(0)
}

/// Some order of first fit gives the lowest plan: that of its offsets.
fn lowest_height(buffers: &[Interval], order: &mut [usize], fixed: usize) -> u64 {
    if fixed == order.len() {
        return height(buffers, &first_fit(buffers, order));
    }
    let heights = (fixed..order.len()).map(|next| {
        order.swap(fixed, next);
        let lowest = lowest_height(buffers, order, fixed + 1);
        order.swap(fixed, next);
        lowest
    });
    heights.min().unwrap()
}

fn intervals(rows: impl IntoIterator<Item = (u64, u64, u64)>) -> Vec<Interval> {
    rows.into_iter()
        .map(|(lower, upper, size)| Interval { lower, upper, size })
        .collect()
}

fn buffers(most: usize, span: u64, largest: u64) -> impl Strategy<Value = Vec<Interval>> {
    let rows = prop::collection::vec((0..span, prop_oneof![1..4u64, 1..span], 0..=largest), 0..=most);
    rows.prop_map(|rows| {
        intervals(
            rows.into_iter()
                .map(|(lower, length, size)| (lower, lower + length, size)),
        )
    })
}

/// A rectangle, filled from the bottom up without a gap.
fn perfect_packing(picks: &[(u8, u8)], width: usize, top: u64) -> Vec<Interval> {
    let (mut floors, mut rows) = (vec![0; width], Vec::new());
    for &(length, size) in picks.iter().cycle() {
        let Some((first, &floor)) = floors
            .iter()
            .enumerate()
            .min_by_key(|&(_, floor)| floor)
            .filter(|(_, floor)| **floor < top)
        else {
            break;
        };
        let length = floors[first..]
            .iter()
            .take(length.into())
            .take_while(|&&other| other == floor)
            .count();
        let size = u64::from(size).min(top - floor);
        floors[first..first + length].fill(floor + size);
        rows.push((first as u64, (first + length) as u64, size));
    }
    intervals(rows)
}

#[test]
fn the_search_closes_a_gap_that_greedy_leaves() {
    // Greedy puts both 3s on the ground, and the 2s, which meet them and each other, at 3 and 5.
    let chain = intervals([(0, 2, 3), (1, 3, 2), (2, 4, 2), (3, 5, 3)]);
    assert_eq!(place(&chain, Packing::Greedy), [0, 5, 3, 0]);
    assert_eq!(
        (height(&chain, &place(&chain, Packing::Best)), lower_bound(&chain)),
        (5, 5)
    );
}

proptest! {
    #![proptest_config(seeded(50))]

    #[test]
    fn greedy_is_first_fit_by_size(buffers in prop_oneof![buffers(30, 12, 4), buffers(250, 200, 1000)]) {
        let mut order: Vec<usize> = (0..buffers.len()).collect();
        order.sort_by_key(|&index| std::cmp::Reverse((buffers[index].size, index)));
        prop_assert_eq!(place(&buffers, Packing::Greedy), first_fit(&buffers, &order));
    }

    #[test]
    fn the_search_is_exact_on_small_tables(buffers in buffers(6, 6, 9)) {
        let lowest = lowest_height(&buffers, &mut (0..buffers.len()).collect::<Vec<_>>(), 0);
        prop_assert_eq!(height(&buffers, &place(&buffers, Packing::Best)), lowest);
        prop_assert!(lower_bound(&buffers) <= lowest);
    }

    #[test]
    fn the_search_fills_a_rectangle_again(picks in prop::collection::vec((1..8u8, 1..5u8), 20)) {
        let pieces = perfect_packing(&picks, 12, 16);
        prop_assert_eq!(height(&pieces, &place(&pieces, Packing::Best)), 16);
    }
}
