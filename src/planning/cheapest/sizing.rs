//! The fewest replicas with which one layout meets the limits.

use crate::error::Result;
use crate::report::{LatencyKind, Limit};
use crate::serving::{Arrivals, Deployment, Findings, Load, MOST_UTILIZATION, Size};

/// Where one engine cannot stand for all, no fleet is tried beyond this many times the least that keeps up.
const MOST_GROWTH: u64 = 8;

/// Why a layout fails. Those that get further come later.
#[derive(Debug, Clone, PartialEq, PartialOrd)]
pub enum Shortfall {
    Devices,
    Refused(String),
    Memory,
    Length,
    Capacity,
    /// With the ratio of the limit to the latency.
    Limits(f64, String),
}

impl Shortfall {
    pub fn of(missed: &Limit) -> Self {
        Self::Limits(missed.limit_seconds / missed.seconds, missed.describe())
    }
}

pub struct Sizer<'a> {
    pub deployment: &'a Deployment<'a>,
    pub load: &'a Load,
    /// The deployments that were simulated.
    pub evaluated: u64,
    /// The last of them missed the limit on the first token.
    is_late: bool,
    /// With more cache, the last size that failed might not have.
    pub is_cramped: bool,
    /// Of the last size that met the limits.
    pub findings: Option<Findings>,
}

impl<'a> Sizer<'a> {
    /// Fails for a layout that no number of replicas helps.
    pub fn new(deployment: &'a Deployment<'a>, load: &'a Load) -> Result<Self, Shortfall> {
        match deployment.refusal() {
            Some(refusal) => Err(Shortfall::Refused(refusal)),
            None if !deployment.fits() => Err(Shortfall::Memory),
            None if deployment.check_lengths().is_err() => Err(Shortfall::Length),
            None => Ok(Self::of(deployment, load)),
        }
    }

    /// For a layout that [`Self::new`] has passed.
    pub fn of(deployment: &'a Deployment<'a>, load: &'a Load) -> Self {
        Self {
            deployment,
            load,
            evaluated: 0,
            is_late: false,
            is_cramped: false,
            findings: None,
        }
    }

    /// Unless it `explains` a failure, it stops as soon as one is certain.
    fn shortfall(&mut self, size: Size, explains: bool) -> Result<Option<Shortfall>> {
        let (deployment, arrivals) = (self.deployment, self.load.arrivals);
        if let Arrivals::Rate(rate, _) = arrivals
            && rate > MOST_UTILIZATION * deployment.capacity(size)?
        {
            self.is_cramped = deployment.is_saturated_by_cache()?;
            return Ok(Some(Shortfall::Capacity));
        }
        self.evaluated += 1;
        let outcome = match explains {
            true => Ok(deployment.simulate(size, arrivals)?),
            false => deployment.attempt(size, arrivals)?,
        };
        let measured = match outcome {
            Ok(measured) => measured,
            Err(miss) => {
                self.is_late = miss.latency == LatencyKind::FirstToken;
                self.is_cramped = deployment.is_cramped(miss.most_bytes);
                return Ok(Some(Shortfall::Limits(0.0, "it misses a limit".to_owned())));
            }
        };
        let room = |limit: &Limit| limit.limit_seconds / limit.seconds;
        let worst = measured
            .limits
            .iter()
            .filter(|limit| !limit.is_met)
            .min_by(|a, b| room(a).total_cmp(&room(b)));
        self.is_late = worst.is_some_and(|limit| limit.kind == LatencyKind::FirstToken);
        let shortfall = match worst {
            _ if measured.is_overloaded => Some(Shortfall::Capacity),
            Some(limit) => Some(Shortfall::of(limit)),
            None => deployment
                .slower_at(size, arrivals)?
                .map(|_| Shortfall::Limits(1.0, "it misses a limit at a lower rate".to_owned())),
        };
        if shortfall.is_some() {
            self.is_cramped = deployment.is_cramped(measured.most_bytes);
        } else {
            self.findings = Some(deployment.findings(size, measured));
        }
        Ok(shortfall)
    }

    /// In units of the deployment's own size, of which so many are `available`. Fewer than `bound` are known to fail.
    /// If it `explains`, a shortfall says how far off the largest size is.
    pub fn fewest_units(&mut self, bound: u64, available: u64, explains: bool) -> Result<Result<u64, Shortfall>> {
        let deployment = self.deployment;
        let size = |units: u64| Size {
            main: units * deployment.size().main,
            prompts: 0,
        };
        let engines = deployment.engines(size(1));
        let needed = |rate: f64, units: u64| -> Result<u64> {
            Ok((rate * units as f64 / (deployment.capacity(size(units))? * MOST_UTILIZATION)).ceil() as u64)
        };
        // Fewer units than the first are overloaded, and more than the second would stand idle.
        let (least, useful) = match self.load.arrivals {
            Arrivals::Rate(rate, _) => {
                let alone = needed(rate, 1)?.clamp(1, available + 1);
                // More caches may hold more of the shared text.
                (alone.min(needed(rate, alone)?), u64::MAX)
            }
            Arrivals::Clients(clients) => (
                clients.div_ceil(engines * Deployment::MOST_CLIENTS),
                clients.div_ceil(engines),
            ),
            _ => (1, (self.load.rows.len() as u64).div_ceil(engines)),
        };
        self.is_cramped = least > bound && deployment.is_saturated_by_cache()?;
        let (least, mut most) = (least.max(1), available.min(useful));
        if least > most {
            return Ok(Err(Shortfall::Capacity));
        }
        if matches!(self.load.arrivals, Arrivals::Rate(..)) {
            if !deployment.is_symmetric() {
                most = most.min(MOST_GROWTH * (least + 1));
            } else if most > MOST_GROWTH * MOST_GROWTH * least.max(bound)
                && let Some(shortfall) = self.shortfall(size(most), explains)?
            {
                // Nothing is faster than a fleet that is all but idle.
                return Ok(Err(shortfall));
            }
        }
        fewest(least.max(bound).min(most), most, |units| {
            self.shortfall(size(units), explains && units == most)
        })
    }

    /// Grows the pool that is behind, from the least that keeps up with `rate`, for as long as the size `is_allowed`.
    pub fn fewest_split(&mut self, rate: f64, is_allowed: impl Fn(Size) -> bool) -> Result<Option<Size>> {
        let capacities = self.deployment.pool_capacities(Size { main: 1, prompts: 1 })?;
        let [main, prompts] =
            capacities.map(|each| ((rate / (each * MOST_UTILIZATION)).ceil() as u64).clamp(1, 1 << 24));
        let mut size = Size { main, prompts };
        while is_allowed(size) && size.main + size.prompts <= MOST_GROWTH * (main + prompts) {
            let [decoding, reading] = self.deployment.pool_capacities(size)?;
            let grows_prompts = match self.shortfall(size, false)? {
                None => return Ok(Some(size)),
                Some(Shortfall::Capacity) => reading < decoding,
                Some(_) => self.is_late,
            };
            let pool = if grows_prompts {
                &mut size.prompts
            } else {
                &mut size.main
            };
            *pool += pool.div_ceil(8);
        }
        Ok(None)
    }
}

/// A count that does not fail while the one below it does. It climbs from `least` in growing strides, so a larger count
/// that does worse hides no smaller one that it has tried.
fn fewest<F>(least: u64, most: u64, mut failure: impl FnMut(u64) -> Result<Option<F>>) -> Result<Result<u64, F>> {
    let (mut low, mut high, mut stride) = (least, least, least.div_ceil(8));
    while let Some(failure) = failure(high)? {
        if high == most {
            return Ok(Err(failure));
        }
        (low, high, stride) = (high + 1, most.min(high + stride), stride + stride.div_ceil(2));
    }
    while low < high {
        let count = low.midpoint(high);
        if failure(count)?.is_some() {
            low = count + 1
        } else {
            high = count
        }
    }
    Ok(Ok(high))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn finds_the_first_count_that_passes() {
        for (least, needed) in [(1, 1), (1, 2), (3, 77), (40, 41), (40, 1000), (1000, 1000)] {
            assert_eq!(
                fewest(least, 1000, |count| Ok((count < needed).then_some(()))),
                Ok(Ok(needed))
            );
        }
        assert_eq!(fewest(1, 1000, |count| Ok(Some(count))), Ok(Err(1000)));
    }

    #[test]
    fn more_replicas_may_do_worse() {
        assert_eq!(fewest(1, 6, |count| Ok((count != 2).then_some(()))), Ok(Ok(2)));
    }
}
