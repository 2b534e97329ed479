//! An exact search for a plan within a given height.
//!
//! Any plan can be dropped until each buffer rests on another or on the ground, so only such plans are built, from the
//! bottom up. The search backs out when the buffers that are left cannot fit above the floor of some section, and
//! solves stretches of time that no buffer joins one by one. Those ideas are from Moffitt, "MiniMalloc", ASPLOS 2023.
//!
//! Each step picks a section of the lowest open level, and either puts a buffer down there or bars it from that level.
//! It picks the one with the fewest choices for the dead ends that it has caused, so restarts learn where to begin.

use std::ops::Range;

use super::{Item, Problem};

/// The work of visiting a buffer, beside one for each of its sections.
const VISIT: u64 = 4;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Outcome {
    Found,
    Impossible,
    OutOfWork,
}

/// Where a buffer that has no place yet would go.
#[derive(Debug, Clone, Copy, Default)]
struct Rest {
    /// The top of the highest placed buffer that it is alive with.
    offset: u64,
    /// That offset has been tried, so another buffer must go under it first.
    is_barred: bool,
}

/// Buffers that can be placed without regard to the others.
#[derive(Debug, Clone)]
struct Part {
    /// Within [`Skyline::open`].
    members: Range<usize>,
    /// The decision that left it, which is wrong if the part cannot be placed.
    cause: Option<usize>,
}

struct Decision {
    part: Part,
    /// Of the buffer that was put down, within the part.
    position: usize,
    trail_len: usize,
    agenda_len: usize,
}

/// What the open buffers of one part make of a section.
#[derive(Debug, Clone, Copy)]
struct Section {
    load: u64,
    /// The lowest that any of them can start, and can end.
    floor: u64,
    top: u64,
    /// How many can start at the lowest open level.
    choices: u64,
}

pub struct Skyline<'a> {
    items: &'a [Item],
    /// Each part is in the order of first sections.
    open: Vec<u32>,
    rests: Vec<Rest>,
    /// Earlier values of `rests`.
    trail: Vec<(u32, Rest)>,
    agenda: Vec<Part>,
    decisions: Vec<Decision>,
    sections: Vec<Section>,
    dead_ends: Vec<u64>,
    pub work: u64,
}

impl<'a> Skyline<'a> {
    pub fn new(problem: &'a Problem) -> Self {
        let (open, rests, trail, agenda, decisions, sections) = Default::default();
        let dead_ends = vec![0; problem.sections];
        Self {
            items: &problem.items,
            open,
            rests,
            trail,
            agenda,
            decisions,
            sections,
            dead_ends,
            work: 0,
        }
    }

    /// About the work of placing every buffer without a wrong turn.
    pub fn descent_work(&self) -> u64 {
        self.items
            .iter()
            .map(|item| VISIT + item.length())
            .sum::<u64>()
            .saturating_mul(self.items.len() as u64)
            / 2
    }

    /// The plan, after [`Outcome::Found`].
    pub fn offsets(&self) -> Vec<u64> {
        self.rests.iter().map(|rest| rest.offset).collect()
    }

    /// Starts afresh. Among the choices for a section, the buffer with the highest `preference` is tried first.
    pub fn search<K: Ord>(&mut self, height: u64, preference: &[K], work: u64) -> Outcome {
        let most_work = self.work + work;
        self.restart();
        while let Some(part) = self.agenda.pop() {
            if self.work > most_work {
                return Outcome::OutOfWork;
            }
            match (self.choose(&part, height, preference), part.cause) {
                (Some(position), _) => self.put_down(part, position),
                (None, Some(cause)) => self.take_back(cause),
                (None, None) => return Outcome::Impossible,
            }
        }
        Outcome::Found
    }

    fn restart(&mut self) {
        self.dead_ends.iter_mut().for_each(|count| *count = *count * 3 / 4);
        self.open = (0..self.items.len() as u32).collect();
        self.open.sort_by_key(|&index| self.items[index as usize].first);
        self.rests = vec![Rest::default(); self.items.len()];
        self.trail.clear();
        self.agenda.clear();
        self.decisions.clear();
        self.split(0..self.open.len(), None);
    }

    /// Puts the independent parts of some buffers on the agenda. The smallest is on top, as the quickest to refute.
    fn split(&mut self, members: Range<usize>, cause: Option<usize>) {
        let (earlier, mut reach) = (self.agenda.len(), 0);
        for position in members {
            let item = self.items[self.open[position] as usize];
            match self.agenda.last_mut().filter(|_| item.first < reach) {
                Some(part) => part.members.end += 1,
                None => self.agenda.push(Part {
                    members: position..position + 1,
                    cause,
                }),
            }
            reach = reach.max(item.end);
        }
        self.agenda[earlier..].sort_by_key(|part| std::cmp::Reverse(part.members.len()));
    }

    fn put_down(&mut self, part: Part, position: usize) {
        let members = &mut self.open[part.members.clone()];
        members[..=position].rotate_right(1);
        let (placed, trail_len) = (self.items[members[0] as usize], self.trail.len());
        let top = self.rests[members[0] as usize].offset + placed.size;
        for &index in &members[1..] {
            let (item, rest) = (self.items[index as usize], &mut self.rests[index as usize]);
            if item.first < placed.end && placed.first < item.end && rest.offset < top {
                self.trail.push((
                    index,
                    std::mem::replace(
                        rest,
                        Rest {
                            offset: top,
                            is_barred: false,
                        },
                    ),
                ));
            }
        }
        let others = part.members.start + 1..part.members.end;
        self.decisions.push(Decision {
            part,
            position,
            trail_len,
            agenda_len: self.agenda.len(),
        });
        self.split(others, Some(self.decisions.len() - 1));
    }

    /// Undoes a decision and all later ones, and bars its buffer and every buffer like it.
    fn take_back(&mut self, wrong: usize) {
        for Decision { part, position, .. } in self.decisions[wrong..].iter().rev() {
            self.open[part.members.clone()][..=*position].rotate_left(1);
        }
        let Some(Decision {
            part,
            position,
            trail_len,
            agenda_len,
        }) = self.decisions.drain(wrong..).next()
        else {
            return;
        };
        self.trail
            .drain(trail_len..)
            .rev()
            .for_each(|(index, rest)| self.rests[index as usize] = rest);
        let members = &self.open[part.members.clone()];
        let tried = self.items[members[position] as usize];
        for &index in members.iter().filter(|&&index| self.items[index as usize] == tried) {
            self.trail.push((index, self.rests[index as usize]));
            self.rests[index as usize].is_barred = true;
        }
        self.agenda.truncate(agenda_len);
        self.agenda.push(part);
    }

    /// The position of the buffer to try next, or `None` at a dead end.
    fn choose<K: Ord>(&mut self, part: &Part, height: u64, preference: &[K]) -> Option<usize> {
        let (level, span) = self.survey(part)?;
        let mut fits = true;
        for (section, dead_ends) in self.sections[span.clone()]
            .iter()
            .zip(&mut self.dead_ends[span.clone()])
        {
            let overflows = section.floor + section.load > height;
            *dead_ends += u64::from(overflows);
            fits &= !overflows;
        }
        let tightest = span
            .filter(|&at| fits && self.sections[at].choices > 0)
            .min_by_key(|&at| {
                let slack = height - level - self.sections[at].load;
                // With slack, leaving the level empty is one more choice.
                let choices = self.sections[at].choices + u64::from(slack > 0);
                ((choices << 20) / (1 + self.dead_ends[at]), slack)
            })?;
        let choices = self.open[part.members.clone()]
            .iter()
            .enumerate()
            .filter(|&(_, &index)| {
                let rest = self.rests[index as usize];
                !rest.is_barred && rest.offset == level && self.items[index as usize].sections().contains(&tightest)
            });
        choices
            .max_by_key(|&(_, &index)| &preference[index as usize])
            .map(|(position, _)| position)
    }

    /// Fills in a part's sections. Returns its lowest open level and those sections, unless it is a dead end.
    fn survey(&mut self, part: &Part) -> Option<(u64, Range<usize>)> {
        let members = self.open[part.members.clone()]
            .iter()
            .map(|&index| (self.items[index as usize], self.rests[index as usize]));
        self.work += VISIT * members.len() as u64;
        let level = members
            .clone()
            .filter(|(_, rest)| !rest.is_barred)
            .map(|(_, rest)| rest.offset)
            .min()?;
        let barred = members.clone().filter(|(_, rest)| rest.is_barred);
        // It would fit in the hole that it leaves, and that plan has been tried.
        if barred.clone().any(|(item, rest)| rest.offset + item.size <= level) {
            return None;
        }
        let span = members
            .clone()
            .map(|(item, _)| item.sections())
            .reduce(|a, b| a.start..a.end.max(b.end))?;
        let empty = Section {
            load: 0,
            floor: u64::MAX,
            top: u64::MAX,
            choices: 0,
        };
        self.sections.resize(self.dead_ends.len(), empty);
        self.sections[span.clone()].fill(empty);
        for (item, rest) in members {
            self.work += item.length();
            let (floor, top) = (
                if rest.is_barred { u64::MAX } else { rest.offset },
                rest.offset.max(level) + item.size,
            );
            for section in &mut self.sections[item.sections()] {
                section.load += item.size;
                (section.floor, section.top) = (section.floor.min(floor), section.top.min(top));
                section.choices += u64::from(floor == level);
            }
        }
        for (item, _) in barred {
            let sections = &mut self.sections[item.sections()];
            let lowest = sections.iter().map(|section| section.top).min()?;
            sections
                .iter_mut()
                .for_each(|section| section.floor = section.floor.min(lowest));
        }
        Some((level, span))
    }
}
