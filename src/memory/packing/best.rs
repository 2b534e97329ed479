//! The `best` allocator: first fit in a few orders, then the exact search at lower and lower heights.

use rand_xoshiro::SplitMix64;
use rand_xoshiro::rand_core::{Rng, SeedableRng};

use super::skyline::{Outcome, Skyline};
use super::{Item, Problem, first_fit};

/// A few seconds. Half goes to the lower bound, and the rest to the heights between that and the best plan so far.
const MOST_WORK: u64 = 800_000_000;
/// Keeps a small problem quick.
const MOST_DESCENTS: u64 = 4000;
const BISECTIONS: u64 = 8;

pub fn place(problem: &Problem) -> Vec<u64> {
    let (bound, mut best) = (problem.lower_bound(), problem.greedy());
    type Key = fn(&Item) -> (u64, u64);
    let keys: [Key; 3] = [
        |item| (item.length(), item.size),
        |item| (item.area(), 0),
        |item| (u64::from(!item.first), item.length()),
    ];
    for key in keys {
        if problem.height(&best) > bound {
            let other = first_fit::place(problem, &problem.descending(key));
            best = std::cmp::min_by_key(best, other, |offsets| problem.height(offsets));
        }
    }
    let mut search = Restarts {
        problem,
        skyline: Skyline::new(problem),
        count: 0,
        noise: SplitMix64::seed_from_u64(0),
    };
    let work = search
        .skyline
        .descent_work()
        .saturating_mul(MOST_DESCENTS)
        .min(MOST_WORK);
    // Every height is a multiple of this.
    let unit = problem.items.iter().fold(0, |unit, item| gcd(unit, item.size));
    let mut lowest = bound;
    for step in 0..=BISECTIONS {
        let height = problem.height(&best);
        if lowest >= height {
            break;
        }
        let (target, share) = if step == 0 {
            (bound, 2)
        } else {
            (lowest + (height - lowest) / unit / 2 * unit, 2 * BISECTIONS)
        };
        match search.within(target, work / share) {
            Some(offsets) => best = offsets,
            None => lowest = target + unit,
        }
    }
    best
}

fn gcd(a: u64, b: u64) -> u64 {
    if b == 0 { a } else { gcd(b, a % b) }
}

/// An early wrong turn is rarely taken back in time, so many short searches beat one long one.
struct Restarts<'a> {
    problem: &'a Problem,
    skyline: Skyline<'a>,
    count: u64,
    noise: SplitMix64,
}

impl Restarts<'_> {
    fn within(&mut self, height: u64, work: u64) -> Option<Vec<u64>> {
        let (most_work, descent) = (self.skyline.work + work, self.skyline.descent_work());
        while most_work.saturating_sub(self.skyline.work) >= descent / 2 {
            self.count += 1;
            // Now and then a longer one, which can prove that there is no plan.
            let length = descent << (self.count.trailing_zeros() / 2);
            let preference = self.preference();
            match self
                .skyline
                .search(height, &preference, length.min(most_work - self.skyline.work))
            {
                Outcome::Found => return Some(self.skyline.offsets()),
                Outcome::Impossible => break,
                Outcome::OutOfWork => {}
            }
        }
        None
    }

    /// Long buffers first, or those of a large area, each scaled by up to two from a fixed sequence of numbers.
    fn preference(&mut self) -> Vec<u128> {
        let by_area = self.count.is_multiple_of(3);
        let score = |item: &Item| {
            u128::from(if by_area { item.area() } else { item.length() })
                * u128::from(256 + (self.noise.next_u64() >> 56))
        };
        self.problem.items.iter().map(score).collect()
    }
}
