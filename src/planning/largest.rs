//! The largest batch or length that fits.

use rayon::prelude::*;

use crate::error::{Error, Result, bail, ensure};
use crate::import::{is_batch_name, is_sequence_name};
use crate::report::{Largest, Report};
use crate::runtime::Allocator;
use crate::scenario::layout::divisors;
use crate::scenario::{Extent, Job, Scenario, Settings};
use crate::simulator::{Simulation, Simulator};

const MOST_SIZE: u64 = 1 << 32;
/// Until a size fails, the next try is at most this many times the last.
const MOST_GROWTH: f64 = 256.0;
/// Of the sizes below the largest, at most this many are tried for fragmentation, and at least that many.
const MOST_CHECKED: u64 = 1024;
const LEAST_CHECKED: u64 = 16;
/// In between, as many as have this many kernels together.
const CHECKED_KERNELS: u64 = 500_000;

/// A size that can be searched for.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Size {
    Batch,
    Seq,
    Prompt,
}

impl Size {
    /// The sizes that a scenario gives as `max`.
    pub fn left_open(scenario: &Scenario) -> impl Iterator<Item = Self> + use<> {
        let given = [
            (Self::Batch, scenario.settings.batch),
            (Self::Seq, scenario.settings.seq),
        ];
        given
            .into_iter()
            .filter(|&(_, extent)| extent == Some(Extent::Max))
            .map(|(size, _)| size)
    }

    pub fn flag(self) -> &'static str {
        match self {
            Self::Batch => "batch",
            Self::Seq => "seq",
            Self::Prompt => "prompt",
        }
    }

    /// Also overrides a `--dim` or `--shape` that gives the same size, which would otherwise contradict the flag.
    pub fn set(self, scenario: &Scenario, size: Option<u64>) -> Scenario {
        let mut scenario = scenario.clone();
        if let Some(size) = size {
            let Settings {
                dims,
                shapes,
                batch,
                seq,
                ..
            } = &mut scenario.settings;
            let given = if self == Self::Batch { *batch } else { *seq };
            let is_this = if self == Self::Batch {
                is_batch_name
            } else {
                is_sequence_name
            };
            // A dimension that differs from the given flag is another one, such as an encoder's length.
            dims.retain(|(name, own)| !is_this(name) || given.is_some_and(|given| given != Extent::Exactly(*own)));
            let batched = shapes
                .iter_mut()
                .filter(|(_, shape)| self == Self::Batch && shape.len() > 1);
            batched.for_each(|(_, shape)| shape[0] = size);
        }
        match self {
            Self::Batch => scenario.settings.batch = size.map(Extent::Exactly),
            Self::Seq => scenario.settings.seq = size.map(Extent::Exactly),
            Self::Prompt => scenario.settings.prompt = size,
        }
        scenario
    }

    /// The size that a run had.
    pub fn of(self, resolved: &Settings) -> Option<u64> {
        match self {
            Self::Batch => resolved.batch.and_then(Extent::exact),
            Self::Seq => resolved.seq.and_then(Extent::exact).or(resolved.prompt),
            Self::Prompt => resolved.prompt,
        }
    }

    /// The sizes that the rest of a plan allows.
    pub fn ladder(self, job: &Job) -> Ladder {
        let mesh = &job.target.mesh;
        // In the flags' units: under DPO and GRPO, the job's own count is of sequences.
        match (self, job.resolved.global_batch) {
            (Self::Batch, Some(global)) if job.scenario.settings.global_batch.is_some() => {
                Ladder::Listed(divisors((global / mesh.data).max(1)))
            }
            (Self::Seq, _) if job.training().is_some() => {
                Ladder::Multiples(mesh.context * if job.variant.sequence_parallel { mesh.tensor } else { 1 })
            }
            _ => Ladder::Multiples(1),
        }
    }
}

/// Sizes in rising order.
pub enum Ladder {
    Multiples(u64),
    Listed(Vec<u64>),
}

impl Ladder {
    fn above(&self, size: u64) -> Option<u64> {
        match self {
            Self::Multiples(step) => Some((size / step + 1) * step).filter(|&next| next <= MOST_SIZE),
            Self::Listed(sizes) => sizes.iter().copied().find(|&next| next > size),
        }
    }

    /// The largest that is at most `size`, or 0.
    pub fn floor(&self, size: u64) -> u64 {
        match self {
            Self::Multiples(step) => size.min(MOST_SIZE) / step * step,
            Self::Listed(sizes) => sizes.iter().copied().rfind(|&known| known <= size).unwrap_or(0),
        }
    }

    /// The sizes from half of `top` to below it. Of more than `most`, the roundest, which are what people choose.
    fn upper_half(&self, top: u64, most: u64) -> Vec<u64> {
        let stride = (top / 2).div_ceil(most).next_power_of_two();
        let sizes = (top / 2 / stride..top.div_ceil(stride)).map(|step| self.floor(step * stride));
        crate::names::distinct(sizes.filter(|&size| size > 0))
    }
}

/// What trying a size showed.
#[derive(Debug, Clone, Copy)]
struct Probe {
    size: u64,
    fits: bool,
    /// Need over room on the fullest device; unknown when the size cannot be built.
    fullness: Option<f64>,
}

fn fullness(report: &Report) -> Option<f64> {
    let shares = report
        .devices
        .iter()
        .filter_map(|device| Some(device.required_bytes as f64 / device.capacity_bytes? as f64));
    shares.reduce(f64::max)
}

/// From a size that fits to one that fits while the next does not.
///
/// Memory is nearly linear in a size, so this follows the line through the last two tries, and halves the bracket
/// whenever that stalls, as it does on an allocator's steps. `high` is a size that is known not to fit.
fn climb(ladder: &Ladder, start: Probe, mut high: Option<u64>, mut probe: impl FnMut(u64) -> Probe) -> u64 {
    let mut low = start.size;
    let mut last_two = [start; 2];
    let mut widths = [u64::MAX; 3];
    while let Some(next) = ladder.above(low).filter(|&next| high.is_none_or(|high| next < high)) {
        let [a, b] = last_two;
        let crossing = a.fullness.zip(b.fullness).and_then(|(from, to)| {
            let slope = (to - from) / (b.size as f64 - a.size as f64);
            (slope > 0.0).then(|| b.size as f64 + (1.0 - to) / slope)
        });
        let aim = match high {
            None => {
                // After a few timid steps, double.
                let least = if widths[0] == u64::MAX { 1.0 } else { 2.0 };
                widths = [widths[1], widths[2], 0];
                crossing
                    .map_or(f64::MAX, f64::ceil)
                    .clamp(low as f64 * least, low as f64 * MOST_GROWTH)
            }
            Some(high) => {
                let is_stalled = widths[0] > 0 && high - low > widths[0] / 2;
                widths = [widths[1], widths[2], high - low];
                let is_inside = |&size: &f64| !is_stalled && (low as f64..=high as f64).contains(&size);
                crossing
                    .filter(is_inside)
                    .unwrap_or((low as f64 * high as f64).sqrt())
                    .min((high - 1) as f64)
            }
        };
        let tried = probe(ladder.floor(aim as u64).max(next));
        last_two = [b, tried];
        if tried.fits {
            low = tried.size
        } else {
            high = Some(tried.size)
        }
    }
    low
}

impl Simulator {
    /// Like [`Self::evaluate`], and searches for a size that is given as `max`. Returns the scenario with that size.
    pub(crate) fn evaluate_sized(&self, scenario: &Scenario) -> Result<(Scenario, Simulation)> {
        let (sized, mut simulation) = match Size::left_open(scenario).collect::<Vec<_>>()[..] {
            [] => (scenario.clone(), self.evaluate(scenario)?),
            [size] => self.largest_without_gaps(scenario, size)?,
            _ => bail!(
                "--batch and --seq cannot both be max",
                help("give one of them a number, or sweep over it")
            ),
        };
        self.settle_engine_need(&sized, &mut simulation);
        Ok((sized, simulation))
    }

    /// Like [`Self::largest`], and stops short of any size that fails below it, as some do in a caching allocator.
    fn largest_without_gaps(&self, scenario: &Scenario, size: Size) -> Result<(Scenario, Simulation)> {
        let (sized, top) = self.largest(scenario, size, None)?;
        let job = self.job(&sized)?;
        let runtime = &job.target.runtime;
        let can_fragment =
            runtime.allocator == Allocator::Caching && !(runtime.is_paged() && job.generation().is_some());
        let Some(edge) = top.report.largest.as_ref().filter(|_| can_fragment && top.report.fits) else {
            return Ok((sized, top));
        };
        let most = (CHECKED_KERNELS / top.replay.event_count().max(1)).clamp(LEAST_CHECKED, MOST_CHECKED);
        let fails = |&value: &u64| {
            self.evaluate(&size.set(scenario, Some(value)))
                .is_ok_and(|run| !run.report.fits)
        };
        let smaller = size.ladder(&job).upper_half(edge.size, most);
        let Some(gap) = smaller.into_par_iter().find_first(fails) else {
            return Ok((sized, top));
        };
        let (sized, mut below) = self.largest(scenario, size, Some(gap))?;
        if let Some(largest) = &mut below.report.largest {
            largest.limit += &format!(", for fragmentation, though some sizes up to {} do", edge.size);
        }
        Ok((sized, below))
    }

    /// The run at a size that fits while the next does not, or else at the smallest, which does not. `too_large` is
    /// known not to fit.
    pub(super) fn largest(
        &self,
        scenario: &Scenario,
        size: Size,
        too_large: Option<u64>,
    ) -> Result<(Scenario, Simulation)> {
        let (flag, unsized_scenario) = (size.flag(), size.set(scenario, None));
        let job = self.job(&unsized_scenario)?;
        let ladder = size.ladder(&job);
        let run = |value: u64| {
            self.evaluate(&size.set(scenario, Some(value)))
                .map(|simulation| (value, simulation))
        };
        // A file may refuse the smallest size, and still take its own.
        let (first, mut best) = run(ladder.above(0).unwrap_or(1)).or_else(|error| {
            let own = self
                .evaluate(&unsized_scenario)
                .ok()
                .and_then(|simulation| size.of(&simulation.resolved));
            own.and_then(|own| run(own).ok()).ok_or(error)
        })?;
        let start = Probe {
            size: first,
            fits: best.report.fits,
            fullness: fullness(&best.report),
        };
        ensure!(
            start.fullness.is_some(),
            "--{flag} max needs a device whose memory is known",
            help("add --capacity SIZE")
        );
        // The smallest size that has failed, with its error unless it was for lack of memory.
        let mut obstacle: Option<(u64, Option<Error>)> = too_large.map(|size| (size, None));
        let mut probe = |value: u64| {
            let result = run(value).map(|(_, simulation)| simulation);
            let report = result.as_ref().ok().map(Simulation::report);
            let tried = Probe {
                size: value,
                fits: report.is_some_and(|report| report.fits),
                fullness: report.and_then(fullness),
            };
            match result {
                Ok(simulation) if tried.fits => best = simulation,
                result => obstacle = Some((value, result.err())),
            }
            tried
        };
        let mut found = if start.fits {
            climb(&ladder, start, too_large, &mut probe)
        } else {
            first
        };
        let limit = match (
            obstacle,
            longest_in_positions(&job, &ladder).filter(|&most| size != Size::Batch && most < found),
        ) {
            _ if !start.fits => "even this does not fit".to_owned(),
            (Some((next, None)), _) => format!("{next} does not fit"),
            // A sliding window keeps the cache from growing.
            (_, Some(most)) => {
                (found, best) = run(most)?;
                "memory sets no limit, so this is the model's limit on positions".to_owned()
            }
            (Some((next, Some(error))), _) => format!("{next} cannot be run: {}", error.cause()),
            (None, _) if matches!(ladder, Ladder::Listed(_)) => "the global batch allows no more".to_owned(),
            (None, _) => "memory sets no limit, and the search ends here".to_owned(),
        };
        best.report.largest = Some(Largest {
            flag: flag.to_owned(),
            size: found,
            limit,
        });
        Ok((size.set(scenario, Some(found)), best))
    }
}

/// The longest sequence or prompt that a config's positions allow.
fn longest_in_positions(job: &Job, ladder: &Ladder) -> Option<u64> {
    let limit = job.model().architecture.as_ref()?.position_limit?;
    Some(ladder.floor(limit.saturating_sub(job.generation().map_or(0, |generation| generation.output))))
        .filter(|&length| length > 0)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The size found and the number of tries, for a need of `need(size)` in a room of `room`.
    fn search(ladder: &Ladder, room: f64, need: fn(f64) -> f64) -> (u64, u32) {
        let probe = |size: u64| Probe {
            size,
            fits: need(size as f64) <= room,
            fullness: Some(need(size as f64) / room),
        };
        let mut tries = 0;
        let found = climb(ladder, probe(ladder.above(0).unwrap()), None, |size| {
            tries += 1;
            probe(size)
        });
        (found, tries)
    }

    #[test]
    fn it_finds_the_edge_of_any_rising_need_in_few_tries() {
        type Need = fn(f64) -> f64;
        let needs: [(Need, Option<u32>); 5] = [
            (|size| 900.0 + 3.0 * size, Some(6)),
            (|size| 900.0 + size + size * size / 50.0, Some(16)),
            (|size| (size * 7.0).max(1000.0), Some(32)),
            (|size| 900.0 + (size / 100.0).floor() * 170.0, None),
            (|size| 900.0 + size.sqrt() * 40.0, Some(32)),
        ];
        for (index, (need, most)) in needs.into_iter().enumerate() {
            for room in (0..200).map(|step| 1000.5 * 1.04f64.powi(step)) {
                let (found, tries) = search(&Ladder::Multiples(1), room, need);
                assert!(
                    need(found as f64) <= room && need(found as f64 + 1.0) > room,
                    "need {index} in {room}: {found}"
                );
                // Where a line is no guide, the bracket still halves at least every third try.
                let most = most.unwrap_or(u32::MAX).min(3 * (found.ilog2() + 2));
                assert!(tries <= most, "need {index} in {room}: {tries} tries");
            }
        }
    }

    #[test]
    fn a_long_ladder_is_sampled_at_round_sizes() {
        assert_eq!(Ladder::Multiples(1).upper_half(9, 16), [4, 5, 6, 7, 8]);
        assert_eq!(Ladder::Multiples(1).upper_half(1000, 4), [384, 512, 640, 768, 896]);
        assert_eq!(Ladder::Listed(divisors(96)).upper_half(48, 64), [24, 32]);
        assert!(Ladder::Multiples(1).upper_half(1, 16).is_empty());
    }

    #[test]
    fn it_keeps_to_the_ladder_and_ends_at_its_top() {
        assert_eq!(search(&Ladder::Multiples(8), 100.0, |size| size).0, 96);
        assert_eq!(search(&Ladder::Listed(divisors(96)), 47.0, |size| size).0, 32);
        assert_eq!(search(&Ladder::Listed(divisors(96)), 1e6, |size| size).0, 96);
        assert_eq!(search(&Ladder::Multiples(1), 2.0, |_| 1.0).0, MOST_SIZE);
    }
}
