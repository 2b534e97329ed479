//! The post-mortem of a run that stops: where, when, and what was alive.

use super::memory::largest_tensors;
use crate::error::Result;
use crate::machine::Trace;
use crate::machine::ledger::{Ledger, Position};
use crate::memory::Area;
use crate::names;
use crate::report::{Failure, FailureCause, MemorySplit};
use crate::scenario::Fault;
use crate::schedule::{Clocks, FailWhen, Timeline, cut_at};

/// A block as it ran.
struct Attempt<'a> {
    timeline: &'a Timeline,
    entry: Clocks,
    when: FailWhen,
}

/// Memory runs out at `position`. `None` where no node runs.
pub(super) fn exhaustion(
    trace: &Trace,
    ledger: &Ledger<'_>,
    position: &Position,
    cause: FailureCause,
) -> Result<Option<Failure>> {
    let attempt = Attempt {
        timeline: &trace.program.library.block(position.block).timeline,
        entry: trace.entry_at(position)?,
        when: FailWhen::Launch,
    };
    Ok(dump(ledger, position, &attempt, cause))
}

/// A node of a program of one pass is made to fail, in a run of that pass with this `timeline`.
pub fn injected_failure(trace: &Trace, timeline: &Timeline, fault: &Fault) -> Result<Option<Failure>> {
    let ledger = Ledger::new(&trace.program, false);
    let Some(start) = ledger.account(0, Area::working(0)).first_reaching(0) else {
        return Ok(None);
    };
    let points = &ledger.footprint(start.block.segment).lifetimes.points;
    let Some(point) = points.iter().position(|point| point.node().answers_to(&fault.node)) else {
        let known = points.iter().map(|point| point.node().name.as_str());
        return Err(names::unknown("node", &fault.node, known).at("--fail-at"));
    };
    let attempt = Attempt {
        timeline,
        entry: Clocks::default(),
        when: fault.when,
    };
    Ok(dump(
        &ledger,
        &Position {
            point: point as u32,
            ..start
        },
        &attempt,
        FailureCause::Injected,
    ))
}

fn dump(ledger: &Ledger<'_>, position: &Position, attempt: &Attempt<'_>, cause: FailureCause) -> Option<Failure> {
    let graph = &ledger.program.library.segments[position.block.segment].graph;
    let placement = &ledger.site().placement;
    let node = ledger.node_at(position)?;
    // A node within a loop fails the loop, whose point is the nearest one before it at the top level.
    let so_far = ledger
        .footprint(position.block.segment)
        .lifetimes
        .points
        .get(..=position.point as usize);
    let so_far = so_far.unwrap_or_default();
    let top = so_far
        .iter()
        .rfind(|point| std::ptr::eq(point.graph, graph))
        .map_or(node, |point| point.node());
    let slots = &attempt.timeline.slots;
    let index = slots
        .iter()
        .position(|slot| std::ptr::eq(&graph[slot.node], top))
        .unwrap_or(0);
    let lane = so_far.last().map_or(slots.get(index)?.lane, |point| point.lane);
    let stop = cut_at(graph, attempt.timeline, attempt.entry, index, attempt.when);
    let area = Area::working(placement.homes[usize::from(node.device)].0);
    let account = ledger.account(position.call.stage, area);
    let snapshot = account.snapshot(position);
    Some(Failure {
        cause,
        node: node.name.to_string(),
        device: placement.names[usize::from(node.device)].clone(),
        stream: lane.to_string(),
        phase: node.phase,
        iteration: 0,
        failed_seconds: stop.failed.seconds(),
        ended_seconds: stop.drained.seconds(),
        live_tensors: largest_tensors(ledger, &snapshot, area),
        live: MemorySplit::of(snapshot.bytes),
        room_bytes: None,
    })
}
