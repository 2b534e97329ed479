//! The order in which layouts are tried. Each has a least rent, which ever closer looks raise; the least goes first, and
//! the search ends when no layout that is left could be listed.

use rayon::prelude::*;

use super::searcher::{Offer, SPLIT_LAYOUTS, ServiceSearcher, Trial};
use super::sizing::{Shortfall, Sizer};
use super::{SPLIT_OFFERS, Tried};
use crate::error::Result;
use crate::serving::{Deployment, Layout, MOST_UTILIZATION};

/// Layouts that are looked at side by side. It is fixed, so that the answer is the same on any machine.
const ROUND: usize = 4;

/// A bound is worked on for as long as it rises by more than this factor.
const LEAST_GAIN: f64 = 1.1;

enum Stage<'a> {
    Unseen,
    /// With the most requests a second for each device, so far. That holds for every deeper pipeline too.
    Bounding(Box<Deployment<'a>>, f64),
    Unplaced,
    /// All that is left is to simulate it. The flag says that its deeper pipeline is a candidate already.
    Placed(Box<Deployment<'a>>, bool),
}

pub struct Candidate<'a> {
    pub offer: usize,
    layout: Layout,
    /// It takes at least so many devices.
    least: u64,
    stage: Stage<'a>,
}

/// What one look at a candidate leaves.
#[derive(Default)]
struct Look<'a> {
    /// Itself, and its next deeper pipeline.
    open: Vec<Candidate<'a>>,
    trial: Option<Trial>,
    evaluated: u64,
}

/// What a search looks for.
#[derive(Clone, Copy, PartialEq)]
pub enum Goal {
    /// The cheapest devices, and on each the layouts that split pools are made of.
    Parts,
    Listing,
    /// Every plan up to this rent on a device that was measured.
    Measured(f64),
}

/// The `count`-th least, or else infinity.
fn nth_least(mut rents: Vec<f64>, count: usize) -> f64 {
    rents.sort_by(f64::total_cmp);
    rents.get(count - 1).copied().unwrap_or(f64::INFINITY)
}

/// The rents up to which a layout is still of interest.
struct Ceilings {
    any: f64,
    /// By offer: for a layout without a pipeline to be a part of those pools.
    shallow: Vec<f64>,
}

impl Ceilings {
    fn of(tried: &[Tried<'_>], goal: Goal, top: usize) -> Self {
        let rents = |tried: &Tried<'_>, deepest: u64| -> Vec<f64> {
            let own = tried.listed().filter(|(layout, _)| layout.pipeline <= deepest);
            own.map(|(_, found)| tried.offer.price * found.devices as f64).collect()
        };
        let any = match goal {
            Goal::Measured(rent) => rent,
            Goal::Parts => nth_least(tried.iter().map(Tried::least_rent).collect(), SPLIT_OFFERS),
            Goal::Listing => nth_least(tried.iter().flat_map(|tried| rents(tried, u64::MAX)).collect(), top),
        };
        let shallow = |tried: &Tried<'_>| match goal == Goal::Parts && tried.least_rent() <= any {
            true => nth_least(rents(tried, 1), SPLIT_LAYOUTS),
            false => 0.0,
        };
        Self {
            any,
            shallow: tried.iter().map(shallow).collect(),
        }
    }

    /// The most devices.
    fn allows(&self, candidate: &Candidate<'_>, offer: &Offer<'_>) -> u64 {
        let shallow = if candidate.layout.pipeline == 1 {
            self.shallow[candidate.offer]
        } else {
            0.0
        };
        match self.any.max(shallow) {
            _ if offer.price == 0.0 => u64::MAX,
            rent => (rent / offer.price * (1.0 + 1e-9)) as u64,
        }
    }
}

impl ServiceSearcher<'_> {
    pub fn candidates(&self, tried: &[Tried<'_>]) -> Result<Vec<Candidate<'_>>> {
        let mut open = Vec::new();
        for (index, Tried { offer, .. }) in tried.iter().enumerate() {
            open.extend(self.shallowest_layouts(offer)?.into_iter().map(|layout| Candidate {
                offer: index,
                layout,
                least: offer.unit(layout),
                stage: if self.is_exhaustive {
                    Stage::Unplaced
                } else {
                    Stage::Unseen
                },
            }));
        }
        Ok(open)
    }

    /// Tries those of the `open` layouts that could serve the goal.
    pub fn pursue<'s>(&'s self, goal: Goal, open: &mut Vec<Candidate<'s>>, tried: &mut [Tried<'_>]) -> Result<()> {
        let all = open.len() + tried.iter().map(|tried| tried.trials.len()).sum::<usize>();
        while !self.watch.is_stopped() {
            let rivalled = |next: &Candidate<'_>| tried[next.offer].rivalled(next.layout);
            open.retain(|next| {
                tried[next.offer].least_rent().is_infinite() || next.least <= rivalled(next).most_devices
            });
            let rent = |next: &Candidate<'_>| tried[next.offer].offer.price * next.least as f64;
            open.sort_by(|a, b| rent(a).total_cmp(&rent(b)));
            let ceilings = Ceilings::of(tried, goal, self.top);
            let allowed = |next: &Candidate<'_>| match self.is_exhaustive {
                true => u64::MAX,
                false if matches!(goal, Goal::Measured(_)) && !tried[next.offer].offer.is_measured => 0,
                false => ceilings.allows(next, &tried[next.offer].offer),
            };
            let round: Vec<_> = open
                .extract_if(.., |next| next.least <= allowed(next))
                .take(ROUND)
                .collect();
            if round.is_empty() {
                break;
            }
            let look = |next: Candidate<'s>| {
                let (index, offer, allowed) = (next.offer, rivalled(&next), allowed(&next));
                Ok((index, self.look(next, &offer, allowed)?))
            };
            let looks: Vec<_> = round.into_par_iter().map(look).collect();
            for (index, look) in looks.into_iter().collect::<Result<Vec<_>>>()? {
                if look.open.is_empty() {
                    (self.watch.advance)(all);
                }
                tried[index].trials.extend(look.trial);
                tried[index].evaluated += look.evaluated;
                open.extend(look.open);
            }
        }
        Ok(())
    }

    /// The rate of the load, if bounds on the rate apply to it.
    fn bounded_rate(&self) -> Option<f64> {
        self.split_rate().filter(|_| !self.is_exhaustive)
    }

    /// Takes a candidate one stage further, with up to the `allowed` devices.
    fn look<'s>(&'s self, candidate: Candidate<'s>, offer: &Offer<'_>, allowed: u64) -> Result<Look<'s>> {
        let (index, layout, least) = (candidate.offer, candidate.layout, candidate.least);
        let (unit, mut look) = (offer.unit(layout), Look::default());
        let next = |layout, needed: u64, stage| Candidate {
            offer: index,
            layout,
            least: needed
                .clamp(least, least.max(offer.most_devices + 1))
                .next_multiple_of(offer.unit(layout)),
            stage,
        };
        let deeper = self.deeper(offer, layout)?;
        let deeper_at = |stage| deeper.map(|layout| next(layout, 0, stage));
        let needed = |each: f64| self.bounded_rate().map_or(0, |rate| (rate / each).ceil() as u64);
        let failed = |shortfall| {
            Some(Trial {
                layout,
                found: Err(shortfall),
            })
        };
        match candidate.stage {
            Stage::Unseen if !self.may_hold(offer, layout) => {
                look.open.extend(deeper_at(Stage::Unseen));
                look.trial = failed(Shortfall::Memory);
            }
            Stage::Unseen => {
                let unbounded = self.unbounded(offer, layout)?;
                if let Some(refusal) = unbounded.refusal() {
                    look.trial = failed(Shortfall::Refused(refusal));
                } else if let Some(limit) = unbounded.missed_when_idle()? {
                    look.trial = failed(Shortfall::of(&limit));
                } else if self.bounded_rate().is_some() {
                    let each = MOST_UTILIZATION * unbounded.most_rate_by_arithmetic()?;
                    look.open
                        .push(next(layout, needed(each), Stage::Bounding(Box::new(unbounded), each)));
                } else {
                    look.open.push(next(layout, 0, Stage::Unplaced));
                }
            }
            Stage::Bounding(unbounded, before) => {
                let each = unbounded.lowered_rate(before)?;
                let stage = match before > LEAST_GAIN * each && needed(each) <= offer.most_devices {
                    true => Stage::Bounding(unbounded, each),
                    false => Stage::Unplaced,
                };
                look.open.push(next(layout, needed(each), stage));
            }
            Stage::Unplaced => match self.place(offer, layout)? {
                Err(shortfall) => {
                    look.open.extend(deeper_at(Stage::Unplaced));
                    look.trial = failed(shortfall);
                }
                Ok(deployment) => {
                    let (mut devices, mut deepens) = (0, self.is_exhaustive || !self.load.generates);
                    if self.bounded_rate().is_some() {
                        devices = needed(MOST_UTILIZATION * deployment.most_rate_by_cache()?);
                        deepens |= devices > least;
                    } else if let Some(crowd) = deployment.crowd().filter(|_| !self.is_exhaustive) {
                        look.evaluated = 1;
                        if let Some(miss) = deployment.missed_by(crowd.each)? {
                            devices = (crowd.units + 1) * unit;
                            deepens |= deployment.is_cramped(miss.most_bytes);
                        }
                    }
                    look.open.extend(deeper_at(Stage::Unplaced).filter(|_| deepens));
                    look.open
                        .push(next(layout, devices, Stage::Placed(Box::new(deployment), deepens)));
                }
            },
            Stage::Placed(deployment, has_deepened) => {
                let mut sizer = Sizer::of(&deployment, &self.load);
                let is_last = allowed >= offer.most_devices;
                let units = sizer.fewest_units(least / unit, offer.most_devices.min(allowed) / unit, is_last)?;
                // A pipeline's steps are no shorter, and its devices hold no more batches. All that it adds is cache.
                let deepens = sizer.is_cramped && !has_deepened;
                look.open.extend(deeper_at(Stage::Unplaced).filter(|_| deepens));
                look.evaluated = sizer.evaluated;
                match units {
                    Ok(units) => {
                        let found = Ok(self.found(offer, layout, sizer, units * unit)?);
                        look.trial = Some(Trial { layout, found });
                    }
                    Err(_) if !is_last => {
                        look.open.push(next(
                            layout,
                            allowed + 1,
                            Stage::Placed(deployment, has_deepened || deepens),
                        ));
                    }
                    Err(shortfall) => look.trial = failed(shortfall),
                }
            }
        }
        Ok(look)
    }
}
