//! Seeded mutation fuzzers for every parser, and for each importer behind its decoder.
//!
//! Each is a test that tries a fixed number of cases. These variables make a long run of one:
//!
//! - `DRYFIT_FUZZ_SECONDS`: how long it runs. A case that hangs or takes too much memory then ends the process.
//! - `DRYFIT_FUZZ_SEED`: other cases.
//! - `DRYFIT_FUZZ_SAMPLES`: a folder of more files to start from.

mod bytes;
mod importers;
mod parsers;
mod tree;
mod watchdog;
mod weights;

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::Path;
use std::time::Instant;
use std::{env, fs};

pub use self::bytes::{change_number, mutated_bytes, mutated_text};
pub use importers::{simulate, words_in};
pub use tree::{Mutator, Tree};

use rand_xoshiro::SplitMix64;
use rand_xoshiro::rand_core::{Rng, SeedableRng};

use crate::error::Result;

const MOST_FAILURES: usize = 300;

/// Sizes at which arithmetic overflows, or a loop over them never ends.
const EDGES: [i64; 12] = [
    0,
    -1,
    255,
    1025,
    65_537,
    i32::MAX as i64,
    i32::MIN as i64,
    1 << 32,
    1 << 45,
    1 << 62,
    i64::MAX,
    i64::MIN,
];

/// A seed gives the same cases everywhere.
pub struct Dice(SplitMix64);

impl Dice {
    pub fn below(&mut self, count: usize) -> usize {
        (self.0.next_u64() % count.max(1) as u64) as usize
    }

    pub fn pick<'a, T>(&mut self, items: &'a [T]) -> &'a T {
        &items[self.below(items.len())]
    }

    /// How many changes one case gets. With few, more cases stay valid and go deep.
    pub fn changes(&mut self) -> usize {
        *self.pick(&[1, 1, 1, 2, 2, 3, 5])
    }

    pub fn instead_of(&mut self, number: i64) -> i64 {
        match self.below(6) {
            0 | 1 => self.below(12) as i64 - 3,
            2 => number.wrapping_add(*self.pick(&[-1, 1])),
            3 => number.wrapping_mul(*self.pick(&[-1, 2, 1 << 20])),
            _ => *self.pick(&EDGES),
        }
    }
}

fn variable(name: &str) -> Option<u64> {
    env::var(name)
        .ok()
        .map(|text| text.parse().unwrap_or_else(|_| panic!("{name} must be a whole number")))
}

/// The small files with this ending, from `folder` and from `DRYFIT_FUZZ_SAMPLES`.
pub fn samples(folder: &str, ending: &str) -> Vec<Vec<u8>> {
    let folders = [Some(folder.into()), env::var_os("DRYFIT_FUZZ_SAMPLES")]
        .into_iter()
        .flatten();
    let mut paths: Vec<_> = folders
        .flat_map(|folder| fs::read_dir(folder).unwrap())
        .flatten()
        .map(|entry| entry.path())
        .collect();
    paths.retain(|path| path.extension().is_some_and(|own| own == ending));
    paths.sort();
    paths
        .iter()
        .map(|path| fs::read(path).unwrap())
        .filter(|bytes| bytes.len() < 28_000)
        .collect()
}

/// Gives `read` one input after another from `make`, each also as a file. It may refuse them, but must not panic, and
/// must accept some. An input that fails is kept.
pub fn run(
    name: &str,
    quick_cases: u64,
    mut make: impl FnMut(&mut Dice) -> Vec<u8>,
    read: impl Fn(&[u8], &Path) -> Result<()>,
) {
    let (seconds, mut dice) = (
        variable("DRYFIT_FUZZ_SECONDS"),
        Dice(SplitMix64::seed_from_u64(variable("DRYFIT_FUZZ_SEED").unwrap_or(0))),
    );
    let folder = tempfile::Builder::new()
        .prefix(&format!("dryfit-fuzz-{name}-"))
        .tempdir()
        .unwrap();
    let path = folder.path().join("case");
    let watchdog = seconds.map(|_| watchdog::Watchdog::start(path.clone()));
    let (start, mut cases, mut accepted, mut failures) = (Instant::now(), 0, 0, 0);
    while seconds.map_or(cases < quick_cases, |seconds| start.elapsed().as_secs() < seconds) && failures < MOST_FAILURES
    {
        let input = make(&mut dice);
        // Some file systems flush a file that is truncated and written again.
        let _ = fs::remove_file(&path);
        fs::write(&path, &input).unwrap();
        match catch_unwind(AssertUnwindSafe(|| read(&input, &path))) {
            Ok(outcome) => accepted += u64::from(outcome.is_ok()),
            Err(_) => {
                failures += 1;
                let kept = folder.path().join(cases.to_string());
                fs::rename(&path, &kept).unwrap();
                println!("failed: {}", kept.display());
            }
        }
        cases += 1;
        watchdog.iter().for_each(watchdog::Watchdog::feed);
    }
    println!(
        "{name}: {cases} cases in {:.0?}, {accepted} accepted, {failures} failed",
        start.elapsed()
    );
    assert!(
        failures == 0,
        "the inputs that failed are in {}",
        folder.keep().display()
    );
    assert!(
        accepted * 100 >= cases,
        "under 1% of the cases get past the first checks"
    );
}
