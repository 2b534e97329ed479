use proptest::prelude::*;

use super::checker::check_times;
use super::*;
use crate::graph::{CollectiveKind, Group};
use crate::testing::random::seeded;
use crate::units::Picos;

fn transfer(time: u64) -> Transfer {
    let kind = CollectiveKind::SendReceive;
    Transfer {
        name: "",
        kind,
        group: Group::Pipeline,
        peers: crate::cluster::Peers::All,
        bytes: 1,
        time: Picos(time),
        crosses_nodes: false,
    }
}

fn working(library: &mut Library, time: u64) -> RoutineId {
    let mut routine = Routine::waiting_for_device();
    routine.push(Work::Host(Picos(time)));
    library.routines.push(routine)
}

/// Each stage works and then sends, with these times.
fn forward_pipeline(stages: &[(u64, u64)], blocks: bool, passes: u64) -> Trace {
    let mut program = Program::empty(stages.len());
    let mut calls = Vec::new();
    let mut receives = None;
    for (index, &(work, send)) in stages.iter().enumerate() {
        let channel = Channel {
            transfer: Some(transfer(send)),
            blocks,
            ..Channel::signal(index + 1)
        };
        let sends = (index + 1 < stages.len()).then(|| program.library.channels.push(channel));
        calls.push(Call {
            receives,
            sends,
            ..Call::of(working(&mut program.library, work))
        });
        receives = sends;
    }
    program.add_section(&calls, passes);
    Trace::of(program).unwrap()
}

#[test]
fn tasks_overlap_on_different_resources_and_queue_on_one() {
    let mut program = Program::empty(1);
    let mut routine = Routine::waiting_for_device();
    routine.push_on(Resource::Network, Work::Transfer(transfer(7)), None);
    let work = routine.push(Work::Host(Picos(5)));
    routine.push_on(Resource::Network, Work::Transfer(transfer(4)), [After::End(work)]);
    routine.push_on(Resource::Compute, Work::Join, [After::Drained(Resource::Network)]);
    let call = Call::of(program.library.routines.push(routine));
    program.add_section(&[call], 1000);
    let trace = Trace::of(program).unwrap();
    // The second transfer is ready at 5, waits for the first until 7, and ends at 11.
    let each = Split {
        host: Picos(5),
        communication: Picos(6),
        ..Split::default()
    };
    assert_eq!((trace.duration, trace.split()), (Picos(11_000), each * 1000));
}

/// A flow shop of equal jobs takes one job's way through it, and then its bottleneck's time for each further one.
#[test]
fn a_forward_pipeline_of_any_length_keeps_the_pace_of_its_bottleneck() {
    for passes in [1, 7, 1 << 40] {
        let stages = [(10, 25), (30, 4), (20, 0)];
        assert_eq!(
            forward_pipeline(&stages, true, passes).duration,
            Picos(89 + 35 * (passes - 1))
        );
        assert_eq!(
            forward_pipeline(&stages, false, passes).duration,
            Picos(89 + 30 * (passes - 1))
        );
    }
}

#[test]
fn a_message_that_never_comes_is_an_error() {
    let mut program = Program::empty(2);
    let channel = program.library.channels.push(Channel::signal(1));
    program.add_section(&[Call::default(), Call::receiving(channel)], 1);
    assert_eq!(
        Trace::of(program).err().unwrap().cause(),
        "stage 1 of the schedule waits for ever"
    );
}

proptest! {
    #![proptest_config(seeded(64))]

    #[test]
    fn forward_pipelines_pass_the_audit(
        stages in prop::collection::vec((1..50u64, 0..50u64), 1..6), blocks: bool, passes in 1..200u64,
    ) {
        check_times(&forward_pipeline(&stages, blocks, passes));
    }

    /// A ring, on which some messages circle. Its period may be several iterations.
    #[test]
    fn rings_pass_the_audit(
        stages in prop::collection::vec((1..50u64, 0..90u64), 2..6), tokens in 1..5usize, rounds in 1..200u64,
    ) {
        let mut program = Program::empty(stages.len());
        let channels: Vec<ChannelId> = (stages.iter().enumerate())
            .map(|(index, &(_, send))| {
                let to = (index + 1) % stages.len();
                program.library.channels.push(Channel { transfer: Some(transfer(send)), ..Channel::signal(to) })
            })
            .collect();
        let last = stages.len() - 1;
        let calls: Vec<Call> = (0..=last)
            .map(|index| Call {
                receives: Some(channels[(index + last) % stages.len()]),
                sends: Some(channels[index]),
                ..Call::of(working(&mut program.library, stages[index].0))
            })
            .collect();
        let mut opening = vec![Call::default(); stages.len()];
        opening[last].sends = Some(channels[last]);
        program.add_section(&opening, tokens as u64);
        program.add_section(&calls, rounds);
        program.add_section(&[Call::receiving(channels[last])], tokens as u64);
        check_times(&Trace::of(program).unwrap());
    }
}
