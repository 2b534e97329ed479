//! Runs a schedule on chunks of known length.

use super::{FoldedOrder, Pipeline, Wiring, order_of};
use crate::compile::Pass;
use crate::machine::{Channel, Library, Program, Routine, Stage, Trace, Work, checker};
use crate::scenario::Schedule;
use crate::units::Picos;

/// The step's length where a forward pass takes one slot of time, each half of a backward pass one, and a send none. A
/// short step is also audited.
pub fn slots(name: Schedule, pipeline: Pipeline) -> u64 {
    let schedule = order_of(name);
    let wiring = Wiring::new(schedule, pipeline);
    let mut library = Library {
        channels: wiring.channels(|hop| Channel::signal(hop.to)),
        ..Library::default()
    };
    let is_split = schedule
        .order(
            Pipeline {
                micro_batches: 64,
                ..pipeline
            },
            0,
        )
        .iter()
        .any(|action| action.pass == Pass::WeightGradients);
    let [short, long] = [1, 2].map(|slots| {
        let mut routine = Routine::waiting_for_device();
        routine.push(Work::Host(Picos(slots)));
        library.routines.push(routine)
    });
    let order = FoldedOrder::of(name, pipeline).unwrap();
    let stage = |stage| {
        let sections = order.sections(stage, |turn| {
            let routine = if turn.action.pass == Pass::Backward && !is_split {
                long
            } else {
                short
            };
            wiring.call(wiring.position_of(stage, turn.action), turn.action, routine)
        });
        Stage {
            sections: sections.into(),
            ..Stage::default()
        }
    };
    let trace = Trace::of(Program {
        library,
        is_staggered: schedule.is_staggered(),
        stages: (0..pipeline.stages).map(stage).collect(),
    })
    .unwrap();
    if pipeline.micro_batches < 1000 {
        checker::check_times(&trace);
    }
    trace.duration.0
}
