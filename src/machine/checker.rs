//! A slow audit of traces and of the ledger. It runs a program again from the rules alone, with nothing folded, and
//! calls no code of the scheduler, of folding or of the ledger's accounts.

use std::collections::{HashMap, VecDeque};

use super::ledger::Ledger;
use super::{After, BlockId, Call, ChannelId, Event, Lot, Program, Replay, Resource, Stage, Trace, Work};
use crate::graph::Id;
use crate::memory::{Area, Buffer};
use crate::units::Picos;

fn unrolled(stage: &Stage) -> VecDeque<Call> {
    let sections = stage.sections.iter();
    sections
        .flat_map(|section| (0..section.repeats).flat_map(|_| section.calls.iter().copied()))
        .collect()
}

#[derive(Default)]
struct Rank {
    calls: VecDeque<Call>,
    host: Picos,
    free_at: HashMap<Resource, Picos>,
    links: [Picos; 2],
    in_kernels: Picos,
    in_receives: Picos,
    /// The wait that belongs to the step before.
    lead: Option<Picos>,
}

impl Rank {
    fn device(&mut self) -> &mut Picos {
        self.free_at.entry(Resource::Compute).or_default()
    }

    /// Every kernel of every trip is placed by itself, from its two offsets in its block.
    fn run(&mut self, program: &Program, call: &Call) {
        let Some(routine) = call.routine.map(|id| &program.library.routines[id]) else {
            return;
        };
        let entry = *self.device();
        if routine.waits_for_device {
            self.host = entry;
        }
        let mut spans: Vec<std::ops::Range<Picos>> = Vec::new();
        for task in routine.tasks.iter() {
            let free_at = |resource| self.free_at.get(&resource).copied().unwrap_or_default();
            let awaited = task.after.iter().map(|after| match *after {
                After::Start(other) => spans[other.index()].start,
                After::End(other) => spans[other.index()].end,
                After::Drained(resource) => free_at(resource),
            });
            let start = awaited.chain([entry, free_at(task.on)]).max().unwrap();
            let mut end = start;
            match &task.work {
                Work::Run { block, trips } => {
                    let timeline = &program.library.block(*block).timeline;
                    for _ in trips.clone() {
                        let ends = timeline
                            .slots
                            .iter()
                            .map(|slot| (self.host + slot.end.cold).max(end + slot.end.queued));
                        end = ends.chain([end, self.host + timeline.summary.cold]).max().unwrap();
                        self.host += timeline.summary.host;
                        self.in_kernels += timeline.summary.compute;
                    }
                }
                Work::Host(time) | Work::HostUpdate(time) => {
                    self.host += *time;
                    end = end.max(self.host);
                }
                Work::Transfer(transfer) => end += transfer.time,
                Work::Copy(copy) => end += copy.time,
                Work::Nested { time, .. } => {
                    end += *time;
                    self.host = end;
                    self.in_kernels += *time;
                }
                Work::Contention(time) => end += *time,
                Work::Take(_) | Work::Free(_) | Work::Join => {}
            }
            self.free_at.insert(task.on, end);
            spans.push(start..end);
        }
    }
}

/// The trace has the length and the split that the rules give, to the picosecond.
pub fn check_times(trace: &Trace) {
    let program = &trace.program;
    let repeats = |stage: &Stage| stage.sections.iter().map(|section| section.repeats).collect::<Vec<_>>();
    assert!(
        program
            .stages
            .iter()
            .all(|stage| repeats(stage) == repeats(&program.stages[0]))
    );
    let mut ranks: Vec<Rank> = program
        .stages
        .iter()
        .map(|stage| Rank {
            calls: unrolled(stage),
            ..Rank::default()
        })
        .collect();
    let mut messages = HashMap::<ChannelId, VecDeque<Picos>>::new();
    loop {
        let has_message = |channel| messages.get(&channel).is_some_and(|queue| !queue.is_empty());
        let can_go = |rank: &Rank| {
            rank.calls
                .front()
                .is_some_and(|call| call.receives.is_none_or(has_message))
        };
        let Some(stage) = ranks.iter().rposition(can_go) else {
            break;
        };
        let rank = &mut ranks[stage];
        let call = rank.calls.pop_front().unwrap();
        if let Some(channel) = call.receives {
            assert_eq!(
                program.library.channels[channel].to, stage,
                "a message goes where its channel does"
            );
            let arrival = messages
                .get_mut(&channel)
                .unwrap()
                .pop_front()
                .unwrap()
                .max(*rank.device());
            let before = std::mem::replace(rank.device(), arrival);
            let is_lead = program.is_staggered && rank.in_kernels == Picos::ZERO;
            rank.lead
                .get_or_insert(if is_lead { arrival - before } else { Picos::ZERO });
            if !program.library.channels[channel].is_collective {
                rank.in_receives += arrival - before;
            }
        }
        rank.run(program, &call);
        if let Some(id) = call.sends {
            let channel = program.library.channels[id];
            let mut arrival = *rank.device();
            if let Some(transfer) = channel.transfer {
                arrival = arrival.max(rank.links[channel.way as usize]) + transfer.time;
                rank.links[channel.way as usize] = arrival;
            }
            if channel.blocks {
                *rank.device() = arrival;
            }
            messages.entry(id).or_default().push_back(arrival);
        }
    }
    assert!(ranks.iter().all(|rank| rank.calls.is_empty()), "every call is made");
    let all_ends = ranks.iter().flat_map(|rank| {
        rank.free_at
            .values()
            .chain(&rank.links)
            .map(|&end| end - rank.lead.unwrap_or_default().min(end))
    });
    assert_eq!(all_ends.max(), Some(trace.duration), "the step ends with its last task");
    for (rank, split) in ranks.iter_mut().zip(&trace.splits) {
        assert_eq!(
            split.busy() + split.bubble,
            trace.duration,
            "the parts add up to the step"
        );
        assert_eq!(split.compute, rank.in_kernels);
        assert_eq!(split.bubble, rank.in_receives + trace.duration - *rank.device());
    }
}

/// The most bytes of a stage's area, by allocating and freeing each buffer of each trip.
fn peak(ledger: &Ledger<'_>, stage: &Stage, area: Area) -> u64 {
    let library = &ledger.program.library;
    let bytes_of = |lot: Lot| {
        library
            .buffers_in(lot, area)
            .map(|buffer| buffer.bytes * lot.copies)
            .sum::<u64>()
    };
    let mut live: u64 = stage.resident.iter().map(|&lot| bytes_of(lot)).sum();
    let mut most = live;
    let mut waiting = HashMap::<BlockId, u64>::new();
    let mut taken = Vec::new();
    for call in unrolled(stage) {
        for (_, task) in library.tasks_of(&call) {
            match &task.work {
                Work::Take(lot) => {
                    taken.push(*lot);
                    live += bytes_of(*lot);
                }
                Work::Free(lot) => {
                    taken.remove(
                        taken
                            .iter()
                            .position(|own| own == lot)
                            .expect("only what was taken is freed"),
                    );
                    live -= bytes_of(*lot);
                }
                Work::Run { block, trips } => {
                    let footprint = ledger.footprint(block.segment);
                    let is_last = block.index + 1 == footprint.blocks.len();
                    let kept: u64 = footprint
                        .held_after(area, footprint.blocks.len() - 1)
                        .map(Buffer::bytes)
                        .sum();
                    let sum = |counts: &dyn Fn(&&Buffer) -> bool| {
                        footprint
                            .lifetimes
                            .in_area(area)
                            .filter(counts)
                            .map(Buffer::bytes)
                            .sum::<u64>()
                    };
                    for _ in trips.clone() {
                        if block.index > 0 {
                            let count = waiting.entry(*block).or_default();
                            *count = count.checked_sub(1).expect("a trip runs its blocks in order");
                        }
                        for point in footprint.blocks[block.index].clone() {
                            live += sum(&|buffer| buffer.first == point);
                            most = most.max(live);
                            live -= sum(&|buffer| buffer.last == point);
                        }
                        match is_last {
                            true => live += kept,
                            false => {
                                *waiting
                                    .entry(BlockId {
                                        index: block.index + 1,
                                        ..*block
                                    })
                                    .or_default() += 1
                            }
                        }
                    }
                }
                _ => {}
            }
            most = most.max(live);
        }
    }
    assert!(
        taken.is_empty() && waiting.values().all(|&count| count == 0),
        "a step ends all that it begins"
    );
    most
}

/// The ledger's peaks are those of the rules, and its snapshots and the exported events reach them.
pub fn check_memory_and_events(trace: &Trace) {
    let ledger = Ledger::new(&trace.program, false);
    let devices = ledger.site().placement.devices.len();
    let mut drawn_peaks = vec![0; trace.program.stages.len() * devices];
    let mut busy_until = HashMap::new();
    let mut end = Picos::ZERO;
    let visitor = &mut |event: Event<'_>| match event {
        Event::Node { place, run, live, .. } => {
            end = end.max(run.end);
            drawn_peaks[place] = live.total().max(drawn_peaks[place]);
            if run.end > run.start {
                let free_at = busy_until.insert((place, run.slot.lane), run.end).unwrap_or_default();
                assert!(free_at <= run.start, "{} overlaps", run.node.name);
            }
        }
        Event::Span { end: own, .. } => end = end.max(own),
        Event::Traffic(traffic) => end = end.max(traffic.end),
        Event::Host { .. } | Event::Served(_) => {}
    };
    trace.unroll(visitor).unwrap();
    assert!(
        end == trace.duration || trace.program.is_staggered,
        "the events end with the step"
    );
    for (index, stage) in trace.program.stages.iter().enumerate() {
        for area in (0..).take(devices).map(Area::working) {
            let account = ledger.account(index, area);
            assert_eq!(account.peak, peak(&ledger, stage, area), "stage {index}");
            let snapshot = account.snapshot(&account.peak_position().unwrap());
            assert_eq!(snapshot.bytes.total(), account.peak as i64);
            let drawn = drawn_peaks[index * devices + usize::from(area.device)];
            assert!(
                drawn == account.peak as i64 || (devices > 1 && drawn < account.peak as i64),
                "{drawn} are drawn"
            );
        }
    }
}
