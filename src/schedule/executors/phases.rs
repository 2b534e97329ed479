//! GraphEngine's hybrid executor: shape inference and compilation on a pool, launches on one thread, callbacks on
//! another.

use super::{Streams, earliest, finish, special_lane};
use crate::error::Result;
use crate::graph::{Arena, Graph, NodeId, Op, ValueId};
use crate::schedule::timeline::HostSpan;
use crate::schedule::{HostPhase, Lane, Moment, Scheduler, Slot, Timeline};
use crate::units::Picos;

const SHAPE_THREADS: usize = 4;
/// Nodes that may wait between shape inference and launch.
const QUEUE_LENGTH: usize = 16;

/// What the host must do for a node in one iteration, besides launching it.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct HostWork {
    pub infers_shape: bool,
    pub compiles: bool,
    /// Its output's shape is known only once it has run.
    pub publishes_shape: bool,
}

/// When the facts about a value are there.
#[derive(Debug, Clone, Copy, Default)]
struct Known {
    shape: Picos,
    data: Picos,
    /// The end of its producer's callback.
    called_back: Picos,
    /// The same, if that producer is a collective.
    collective_called_back: Picos,
}

pub fn schedule(scheduler: &Scheduler<'_>, graph: &Graph, host_work: &Arena<NodeId, HostWork>) -> Result<Timeline> {
    let runtime = scheduler.pricer.runtime;
    let (mut timeline, mut bodies, mut streams) = (Timeline::default(), Vec::new(), Streams::default());
    let mut known = Arena::<ValueId, Known>::filled(graph.values.len(), Known::default());
    let mut shape_threads = [runtime.pass_time.0; SHAPE_THREADS];
    let (mut launcher, mut callbacks, mut last) = (runtime.pass_time.0, Picos::ZERO, Picos::ZERO);
    let mut launches = Vec::new();

    for (id, node) in graph.nodes.entries() {
        let latest = |fact: fn(&Known) -> Picos| {
            node.awaited()
                .map(|value| fact(&known[value]))
                .max()
                .unwrap_or_default()
        };
        let mut facts = Known {
            shape: latest(|known| known.shape),
            data: latest(|known| known.data),
            called_back: latest(|known| known.called_back),
            collective_called_back: latest(|known| known.collective_called_back),
        };
        let cost = scheduler.whole_cost(graph, node, &mut bodies, id)?;
        let (lane, work) = (special_lane(node, runtime).unwrap_or(Lane::Compute(0)), host_work[id]);
        let (mut launch, mut span) = ((launcher, launcher), (facts.data, facts.data));
        if cost.total > Picos::ZERO {
            let mut record = |phase, thread: usize, start: Picos, length: Picos| {
                timeline.host_spans.push(HostSpan {
                    node: id,
                    phase,
                    thread: thread as u16,
                    start,
                    end: start + length,
                });
                start + length
            };
            if work.infers_shape {
                let thread = earliest(shape_threads.iter());
                let has_room = launches
                    .len()
                    .checked_sub(QUEUE_LENGTH)
                    .map_or(Picos::ZERO, |index| launches[index]);
                facts.shape = record(
                    HostPhase::ShapeInference,
                    thread,
                    facts.shape.max(shape_threads[thread]).max(has_room),
                    runtime.shape_time.0,
                );
                shape_threads[thread] = if work.compiles {
                    record(HostPhase::Compile, thread, facts.shape, runtime.compile_time.0)
                } else {
                    facts.shape
                };
                launcher = launcher.max(shape_threads[thread]);
            }
            let is_collective = matches!(node.op, Op::Collective(_));
            let began = launcher.max(if is_collective {
                facts.called_back
            } else {
                facts.collective_called_back
            });
            launcher = began + runtime.launch_time.0;
            launches.push(began);
            launch = (began, launcher);
            span = streams.run(node.device, lane, launcher.max(facts.data), cost.total);
            // A collective calls back directly, and does not queue behind the kernels.
            let callback_start = if is_collective { span.1 } else { span.1.max(callbacks) };
            let called_back = record(
                HostPhase::Callback,
                usize::from(is_collective),
                callback_start,
                runtime.callback_time.0,
            );
            callbacks = if is_collective { callbacks } else { called_back };
            last = last.max(called_back);
            facts = Known {
                shape: if work.publishes_shape { called_back } else { facts.shape },
                data: span.1,
                called_back,
                collective_called_back: if is_collective { called_back } else { Picos::ZERO },
            };
        }
        node.produced().for_each(|value| known[value] = facts);
        timeline.slots.push(Slot {
            node: id,
            lane,
            worker: 0,
            launch,
            start: Moment::fixed(span.0),
            end: Moment::fixed(span.1),
            cost,
        });
    }
    Ok(finish(graph, timeline, bodies, last))
}
