use proptest::prelude::*;
use proptest::sample::select;

use super::checker::{Audit, check_timeline};
use super::executors::phases::{self, HostWork};
use super::{Clocks, HostPhase, Summary, Timeline};
use crate::graph::{Builder, Collective, CollectiveKind, Group, Op, ValueId};
use crate::memory::Area;
use crate::memory::packing::Strategy as Packing;
use crate::testing::Pass;
use crate::testing::random::{self, Style, seeded};
use crate::testing::{Rig, bytes, micros};
use crate::units::Picos;

fn whole(time: Picos) -> u64 {
    assert_eq!(time.0 % 1_000_000, 0);
    time.0 / 1_000_000
}

/// `load` feeds `a1`, `a2` and `b`, which `join` reads for `save`. The tensors are empty, so that transfers are free.
fn fork_and_join() -> Rig {
    let rig = Rig::of(|graph| {
        let on_cpu = |graph: &mut Builder, name, inputs: &[ValueId]| {
            let output = graph.kernel(name, inputs, 0);
            graph.newest().details.placement = Some("/device:CPU:0".into());
            output
        };
        let load = on_cpu(graph, "load", &[]);
        let a1 = graph.kernel("a1", &[load], 0);
        let a2 = graph.kernel("a2", &[a1], 0);
        let b = graph.kernel("b", &[load], 0);
        let join = graph.kernel("join", &[a2, b], 0);
        vec![on_cpu(graph, "save", &[join])]
    });
    let transfers = [("Send_load_0_from_cpu_to_gpu", 0), ("Send_join_0_from_gpu_to_cpu", 0)];
    rig.runtime("executor = 'chains'\nstreams = 2\nlaunch_time = '2us'")
        .costs(
            &[
                &[
                    ("load", 10),
                    ("a1", 20),
                    ("a2", 20),
                    ("b", 30),
                    ("join", 5),
                    ("save", 4),
                ],
                &transfers[..],
            ]
            .concat(),
        )
}

#[test]
fn chains_overlap_on_two_streams() {
    let report = fork_and_join().report();
    let chains: Vec<_> = (report.chains.unwrap().iter())
        .map(|chain| {
            let times = [
                chain.submitted_seconds,
                chain.pool_wait_seconds,
                chain.run_seconds,
                chain.to_succeeded_seconds,
            ];
            (
                chain.nodes.join(" "),
                times.map(micros),
                chain.to_scheduled_seconds.map(micros),
            )
        })
        .collect();
    let expected = [
        ("load", [0., 0., 10., 10.], None),
        ("a1 a2", [10., 0., 4., 42.], Some(4.)),
        ("b", [10., 4., 2., 36.], Some(6.)),
        ("join", [16., 0., 2., 41.], Some(2.)),
        ("save", [57., 0., 4., 4.], None),
    ];
    assert_eq!(
        chains,
        expected.map(|(nodes, times, scheduled)| (nodes.to_owned(), times, scheduled))
    );
    let nodes = report.nodes.unwrap();
    let kernels: Vec<_> = (nodes.iter().filter(|node| node.seconds > 0.0))
        .map(|node| {
            (
                &*node.name,
                micros(node.start_seconds),
                micros(node.start_seconds + node.seconds),
                &*node.stream,
            )
        })
        .collect();
    let expected = [
        ("load", 0., 10., "compute"),
        ("a1", 12., 32., "compute"),
        ("b", 16., 46., "compute 1"),
        ("a2", 32., 52., "compute"),
        ("join", 52., 57., "compute"),
        ("save", 57., 61., "compute"),
    ];
    assert_eq!((&kernels[..], micros(report.step_seconds)), (&expected[..], 61.));
}

#[test]
fn chains_are_slower_on_one_stream_or_without_launching_ahead() {
    assert_eq!(micros(fork_and_join().flag("streams", 1).report().step_seconds), 91.);
    assert_eq!(
        micros(fork_and_join().runtime("launch_ahead = false").report().step_seconds),
        63.
    );
}

#[test]
fn a_failed_launch_drains_the_other_chain() {
    let failure = fork_and_join().flag("fail-at", "b").report().failure.unwrap();
    assert_eq!(
        (
            &*failure.node,
            micros(failure.failed_seconds),
            micros(failure.ended_seconds)
        ),
        ("b", 16., 52.)
    );
}

/// `grad` has a shape of its own for each batch, and feeds `allreduce` and `other`, which `update` reads.
fn gradient_step() -> Rig {
    let rig = Rig::new(|graph, binding| {
        let x = graph.input("x", binding.sizes.batch.unwrap_or(1));
        let grad = graph.kernel("grad", &[x], 64);
        let collective = Collective {
            forward: Some(CollectiveKind::AllReduce),
            backward: None,
            group: Group::Data,
        };
        let reduced = graph.op("allreduce", Op::Collective(collective), &[grad], bytes(64));
        let other = graph.kernel("other", &[grad], 64);
        Ok(vec![graph.kernel("update", &[reduced, other], 64)])
    });
    rig.runtime(
        "executor = 'phases'\nlaunch_time = '2us'\ncallback_time = '1us'\nshape_time = '5us'\ncompile_time = '50us'",
    )
    .costs(&[("grad", 40), ("allreduce", 30), ("other", 25), ("update", 10)])
}

/// Only `grad` infers its shape, unless `edit` says otherwise. The nodes are `x`, then the four kernels.
fn with_host_work(pass: &Pass, edit: impl Fn(&mut [HostWork; 5])) -> Timeline {
    let mut work = [HostWork::default(); 5];
    work[1].infers_shape = true;
    edit(&mut work);
    let work = work.into_iter().collect();
    pass.site()
        .with_scheduler(|scheduler| phases::schedule(scheduler, pass.graph(), &work))
        .unwrap()
}

#[test]
fn host_phases_hide_most_of_a_collective() {
    let timeline = with_host_work(&gradient_step().pass(), |_| {});
    let rows: Vec<_> = (timeline.slots[1..].iter())
        .map(|slot| {
            let phase = |phase| {
                let span = timeline
                    .host_spans
                    .iter()
                    .find(|span| (span.node, span.phase) == (slot.node, phase));
                span.map(|span| [span.start, span.end].map(whole))
            };
            let (launch, device) = ([slot.launch.0, slot.launch.1], [slot.start.cold, slot.end.cold]);
            (
                phase(HostPhase::ShapeInference),
                launch.map(whole),
                device.map(whole),
                phase(HostPhase::Callback).unwrap(),
            )
        })
        .collect();
    let expected = [
        (Some([0, 5]), [5, 7], [7, 47], [47, 48]),
        (None, [48, 50], [50, 80], [80, 81]),
        (None, [50, 52], [52, 77], [77, 78]),
        (None, [81, 83], [83, 93], [93, 94]),
    ];
    assert_eq!(rows, expected);
    assert_eq!(timeline.slots[2].lane, super::Lane::Collective);
    let Summary {
        cold, queued, compute, ..
    } = timeline.summary;
    assert_eq!((whole(cold), whole(queued - compute)), (94, 30 - 25));
}

#[test]
fn compiling_a_shared_stream_and_a_late_shape_each_cost_time() {
    let pass = gradient_step().pass();
    assert_eq!(
        whole(with_host_work(&pass, |work| work[1].compiles = true).duration()),
        144
    );
    let late_shape = |work: &mut [HostWork; 5]| (work[3].publishes_shape, work[4].infers_shape) = (true, true);
    assert_eq!(whole(with_host_work(&pass, late_shape).duration()), 96);
    let one_stream = gradient_step().runtime("collective_stream = false").pass();
    assert_eq!(whole(with_host_work(&one_stream, |_| {}).duration()), 116);
}

fn five_iterations() -> Rig {
    gradient_step()
        .file("inputs", "csv", "batch\n8\n8\n16\n")
        .flag("iterations", 5)
}

#[test]
fn the_input_runs_out_after_two_compilations() {
    let report = five_iterations().report();
    let times: Vec<f64> = report
        .iterations
        .unwrap()
        .iter()
        .map(|iteration| micros(iteration.seconds))
        .collect();
    assert_eq!(
        (times, report.end_of_input, report.failure),
        (vec![144., 94., 144.], true, None)
    );
}

#[test]
fn a_fault_names_its_node_stream_and_iteration() {
    let rig = five_iterations()
        .flag("fail-at", "allreduce")
        .flag("fail-iteration", 1)
        .flag("fail-when", "end");
    let report = rig.report();
    let failure = report.failure.unwrap();
    assert_eq!(
        (&*failure.node, &*failure.stream, failure.iteration),
        ("allreduce", "collective", 1)
    );
    // Had `update` been launched, the run would have drained at 237.
    assert_eq!(
        (micros(failure.failed_seconds), micros(failure.ended_seconds)),
        (224., 224.)
    );
    assert_eq!((report.iterations.unwrap().len(), report.end_of_input), (1, false));
}

/// Every executor, and every order of the direct one, with streams, workers and host costs.
fn profiles() -> impl Strategy<Value = String> {
    let orders = [
        "first-ready",
        "fifo",
        "lifo",
        "composite",
        "priority",
        "program",
        "min-memory",
    ];
    let dispatch = orders.map(|order| format!("order = '{order}'")).into_iter();
    let dispatch = dispatch.chain(["chains", "chains", "phases"].map(|executor| format!("executor = '{executor}'")));
    (
        select(dispatch.collect::<Vec<_>>()),
        1..4u8,
        1..3u8,
        select(&[0, 1, 5][..]),
        any::<[bool; 4]>(),
    )
        .prop_map(
            |(dispatch, streams, workers, launch, [in_place, holds_inputs, collective_stream, is_aligned])| {
                let alignment = if is_aligned { 64 } else { 1 };
                format!(
                    "{dispatch}\nstreams = {streams}\nworkers = {workers}\n\
                 launch_time = '{launch}us'\nview_time = '{launch}00ns'\n\
                 shape_time = '{launch}us'\ncallback_time = '{launch}00ns'\n\
                 in_place = {in_place}\nholds_inputs = {holds_inputs}\n\
                 collective_stream = {collective_stream}\nalignment = {alignment}"
                )
            },
        )
}

fn audit(pass: &Pass) {
    let (graph, timeline, runtime, tracked) = (
        pass.graph(),
        pass.timeline(),
        &*pass.site().target.runtime,
        pass.lifetimes(),
    );
    check_timeline(graph, timeline);
    let audit = Audit::new(graph, timeline, runtime, &tracked);
    for area in (0..).take(pass.site().placement.devices.len()).map(Area::working) {
        let peak = pass.report.devices[usize::from(area.device)].peak_bytes;
        audit.check_live_bytes(area.device, &tracked.live_bytes(area), peak);
        for plan in [Packing::Greedy, Packing::Best].map(|strategy| tracked.plan(area, strategy)) {
            audit.check_plan(
                area,
                &plan,
                plan.iter()
                    .map(|(buffer, offset)| offset + buffer.size)
                    .max()
                    .unwrap_or(0),
            );
        }
    }
}

fn summaries() -> impl Strategy<Value = Summary> {
    (0..50u64, 0..50u64, 0..50u64).prop_map(|(host, queued, part)| {
        let cold = Picos(host.max(queued) + part.min(host).min(queued));
        Summary {
            host: Picos(host),
            cold,
            queued: Picos(queued),
            compute: Picos(queued / 2),
        }
    })
}

proptest! {
    #![proptest_config(seeded(300))]

    #[test]
    fn any_run_passes_the_audit(program in random::flat(24), profile in profiles(), is_spread: bool, taps: bool) {
        let rig = random::rig(&program, Style { is_spread, ..Style::default() }).runtime(&profile);
        audit(&if taps { rig.flag("tap", "x").flag("tap", "n0") } else { rig }.pass());
    }

    #[test]
    fn loops_are_scheduled_soundly(program in random::nested(true), profile in profiles(), is_spread: bool) {
        let pass = random::rig(&program, Style { is_spread, ..Style::default() }).runtime(&profile).pass();
        check_timeline(pass.graph(), pass.timeline());
        let tracked = pass.lifetimes();
        prop_assert!(tracked.buffers.iter().all(|buffer| (buffer.first..=buffer.last).contains(&buffer.origin)));
    }

    #[test]
    fn a_repeated_summary_is_its_block_run_many_times(a in summaries(), count in 0..6u64, lead in 0..99u64) {
        let entry = Clocks { host: Picos(7), device: Picos(7 + lead) };
        prop_assert_eq!(a.advance(entry, count), (0..count).fold(entry, |clocks, _| a.advance(clocks, 1)));
    }
}
