use proptest::prelude::*;

use super::Area;
use crate::graph::{Builder, DType, Func, Graph, Lowered, Node, Op, Repeat, Role, Tensor, ValueId};
use crate::report::{FailureCause, Report};
use crate::testing::Pass;
use crate::testing::random::{self, Instruction, Style, seeded};
use crate::testing::{KERNEL, Rig, bytes};
use crate::transform::{add_companions, copy_taps, mark_taps, unroll};
use crate::units::MIB;

const MAIN: Area = Area {
    device: 0,
    holds_weights: false,
};

/// An NPU with its weights in flash, beside a CPU that shares its SRAM.
fn on_microcontroller(rig: &Rig, supported_ops: &str) -> Rig {
    let cluster = format!(
        "device = [{{ base = 'ethos-u55-128', {supported_ops} name = 'npu' }}, \
         {{ name = 'cpu', kind = 'cpu', bandwidth = '1 GB/s', peak = {{ fp32 = '1 GFLOP/s' }} }}]"
    );
    rig.file("cluster", "toml", &cluster)
        .runtime("allocator = 'greedy'\nalignment = 16")
}

/// The live bytes at each op that is not a source.
fn live_by_op(pass: &Pass) -> Vec<u64> {
    let lifetimes = pass.lifetimes();
    let steps = lifetimes.points.iter().zip(lifetimes.live_bytes(MAIN));
    steps
        .filter(|(step, _)| step.node().role().is_none())
        .map(|(_, live)| live)
        .collect()
}

fn merged(report: &Report) -> String {
    let made = report.merges.iter().flatten().filter(|merge| merge.refused.is_none());
    made.map(|merge| format!("{}+{}", merge.input, merge.node))
        .collect::<Vec<_>>()
        .join(" ")
}

#[derive(Clone, Copy, PartialEq)]
enum Case {
    AsWritten,
    InnerOutput,
    SkipConnection,
    Wider,
}

/// `a = conv(x)`, `b = tanh(a)`, `c = add(b, constant)`, `y = conv(c)`
fn conv_chain(case: Case) -> Rig {
    let rig = Rig::of(move |graph| {
        let (x, constant) = (
            graph.input("x", 300),
            graph.given("constant", Role::Constant, bytes(1000)),
        );
        let a = graph.kernel("a", &[x], 1000);
        let dtype = if case == Case::Wider { DType::Int16 } else { DType::Int8 };
        let b = graph.op("b", Op::Map(Func::Tanh), &[a], Tensor::new(dtype, [1000]));
        let c = graph.map("c", &[b, if case == Case::SkipConnection { a } else { constant }]);
        [graph.kernel("y", &[c], 100)]
            .into_iter()
            .chain((case == Case::InnerOutput).then_some(b))
            .collect()
    });
    on_microcontroller(&rig, "")
}

#[test]
fn element_wise_ops_merge_only_where_it_is_safe() {
    let plain = conv_chain(Case::AsWritten);
    let falling_back = on_microcontroller(&plain, "supported_ops = ['a', 'c', 'y'],");
    for (rig, apart, arena, in_place, merges) in [
        (
            plain.clone(),
            [1312, 2016, 2016, 1120],
            2016,
            [1312, 1008, 1008, 1120],
            "a+b b+c",
        ),
        (
            conv_chain(Case::InnerOutput),
            [1312, 2016, 2016, 2128],
            2128,
            [1312, 2016, 2016, 2128],
            "",
        ),
        (
            conv_chain(Case::SkipConnection),
            [1312, 2016, 3024, 1120],
            3024,
            [1312, 2016, 2016, 1120],
            "b+c",
        ),
        (
            falling_back,
            [1312, 2016, 2016, 1120],
            2016,
            [1312, 2016, 2016, 1120],
            "",
        ),
        (
            conv_chain(Case::Wider),
            [1312, 3008, 4000, 2112],
            4000,
            [1312, 3008, 2000, 2112],
            "b+c",
        ),
        (
            plain.runtime("alignment = 64"),
            [1344, 2048, 2048, 1152],
            2048,
            [1344, 1024, 1024, 1152],
            "a+b b+c",
        ),
    ] {
        assert_eq!(
            (live_by_op(&rig.pass()), rig.report().devices[0].reserved_bytes),
            (apart.to_vec(), arena)
        );
        let rig = rig.flag("in-place", true);
        assert_eq!(
            (live_by_op(&rig.pass()), &*merged(&rig.report())),
            (in_place.to_vec(), merges)
        );
    }
}

#[test]
fn an_operand_is_not_overwritten_while_it_is_read_through_a_view() {
    let rig = Rig::of(|graph| {
        let x = graph.input("x", 16);
        let a = graph.kernel("a", &[x], 1024);
        let transposed = graph.op("transposed", Op::View, &[a], bytes(1024));
        let sum = graph.map("sum", &[a, transposed]);
        vec![graph.kernel("y", &[sum], 16)]
    });
    let report = rig.flag("in-place", true).report();
    assert_eq!((&*merged(&report), report.devices[0].peak_bytes), ("", 2048));
}

#[test]
fn the_wide_branch_goes_first() {
    let rig = Rig::of(|graph| {
        let x = graph.input("x", 1024);
        let q1 = graph.kernel("q1", &[x], 2048);
        let q2 = graph.kernel("q2", &[q1], 4096);
        let p1 = graph.kernel("p1", &[x], 8192);
        let p2 = graph.kernel("p2", &[p1], 256);
        vec![graph.kernel("y", &[p2, q2], 4352)]
    });
    assert_eq!(rig.report().devices[0].peak_bytes, 13312);
    let report = rig.flag("order", "min-memory").report();
    let order: Vec<String> = report.nodes.unwrap().into_iter().map(|node| node.name).collect();
    assert_eq!(
        (report.devices[0].peak_bytes, &*order.join(" ")),
        (9472, "x p1 p2 q1 q2 y")
    );
}

/// `kept = select(x)`, `scaled = scale(kept)`, and perhaps `y = sum(scaled)`
fn selection(graph: &mut Builder, has_sum: bool) -> crate::Result<Vec<ValueId>> {
    let x = graph.given("x", Role::Input, Tensor::new(DType::Fp32, [100, 4]));
    let rows = Tensor::new(DType::Fp32, [graph.data_size("kept", 100)?, 4]);
    let kept = graph.add(
        Node::named("kept", "Select"),
        &[x],
        Lowered::new(Op::Sort, rows).dynamic(),
    )?[0];
    let scaled = graph.map("scaled", &[kept]);
    Ok(vec![if has_sum {
        graph.op("y", KERNEL, &[scaled], Tensor::new(DType::Fp32, [4]))
    } else {
        scaled
    }])
}

#[test]
fn a_tap_costs_one_copy_of_the_data_and_one_of_the_shape() {
    let rig = |has_sum| Rig::new(move |graph, _| selection(graph, has_sum)).runtime("alignment = 16");
    for (rig, copies, live) in [
        (rig(true), &[][..], &[3216, 3216, 1632][..]),
        (
            rig(true).flag("tap", "kept"),
            &["kept@shape", "kept@copy"],
            &[3216, 1632, 3232, 4832, 3248],
        ),
        (
            rig(true).flag("tap", "scaled"),
            &["scaled@shape", "scaled@copy"],
            &[3216, 3216, 1632, 3232, 3248],
        ),
        (rig(false).flag("tap", "scaled"), &["scaled@shape"], &[3216, 3216, 1632]),
    ] {
        for (rows, data_bytes) in [(30, 480), (0, 0)] {
            let pass = rig.flag("expect", rows).pass();
            let graph = pass.graph();
            let added = graph.nodes.iter().filter(|node| matches!(node.op, Op::Copy(_)));
            let added: Vec<_> = added
                .map(|node| (&*node.name, graph[node.outputs[0]].touched_bytes()))
                .collect();
            assert_eq!(added, copies.iter().copied().zip([8, data_bytes]).collect::<Vec<_>>());
            assert_eq!(live_by_op(&pass), live);
        }
        assert_eq!(Some(&rig.report().devices[0].peak_bytes), live.iter().max());
        assert!(
            rig.flag("expect", "kept=101")
                .try_report()
                .unwrap_err()
                .cause()
                .contains("at most 100")
        );
    }
}

#[test]
fn fragmentation_is_named_as_the_cause() {
    // `c` pins a 20 MiB segment, in which `d` leaves a gap 512 bytes too small for `f` or `g`.
    let rig = Rig::of(|graph| {
        let a = graph.input("a", 1);
        let c = graph.kernel("c", &[a], MIB + 1);
        let f = graph.kernel("f", &[c], 19 * MIB);
        vec![graph.kernel("g", &[c, f], 19 * MIB)]
    });
    let cause = |capacity| {
        let failure = rig
            .flag("allocator", "caching")
            .flag("capacity", capacity)
            .report()
            .failure;
        failure.map(|failure| (failure.node, failure.cause))
    };
    assert_eq!(cause("62MiB"), None);
    assert_eq!(cause("44MiB"), Some(("g".to_owned(), FailureCause::Fragmentation)));
    assert_eq!(cause("10MiB"), Some(("c".to_owned(), FailureCause::OutOfMemory)));
}

/// `count` layers, each with one weight of `size` bytes.
fn layers(graph: &mut Builder, count: u64, size: u64) -> Vec<ValueId> {
    let (x, mut body) = (graph.input("x", 16), Builder::default());
    let reads = [
        body.given("argument", Role::Argument, bytes(16)),
        body.given("weight", Role::Weight, bytes(size)),
    ];
    body.graph.outputs = vec![body.kernel("layer", &reads, 16)];
    let repeat = Repeat {
        count,
        carried: 1,
        layers: true,
        body: body.graph,
    };
    vec![graph.op("layers", Op::Repeat(Box::new(repeat)), &[x], bytes(16))]
}

#[test]
fn absurdly_many_layers_are_added_up_without_walking_them() {
    let device = |count, size| {
        let rig = Rig::of(move |graph| layers(graph, count, size)).costs(&[("layer", 0)]);
        rig.flag("allocator", "caching")
            .flag("capacity", "80GiB")
            .report()
            .devices
            .remove(0)
    };
    // Six blocks of 3 MiB fill a segment of 20.
    let many = device(600_000_000, 3 * MIB);
    assert_eq!(many.peak_bytes, 600_000_000 * 3 * MIB + 32);
    assert!((many.reserved_bytes as f64 / (100_000_000 * 20 * MIB) as f64 - 1.0).abs() < 0.01);
    assert!(!device(1 << 40, 1 << 40).fits);

    let mut graph = Builder::default();
    layers(&mut graph, 1 << 40, 1);
    assert!(
        unroll(&mut graph.graph)
            .unwrap_err()
            .cause()
            .contains("unrolling `layers`")
    );
}

fn tap(graph: &mut Graph, names: &[String]) {
    let taps = mark_taps(graph, names).unwrap();
    add_companions(graph);
    copy_taps(graph, &taps);
}

fn folded_and_unrolled(program: &[Instruction], scale: u64, profile: &str) -> [Pass; 2] {
    let (style, copy) = (
        Style {
            scale,
            ..Style::default()
        },
        program.to_vec(),
    );
    let unrolled = Rig::new(move |graph, _| {
        graph.graph.outputs = random::build(graph, &copy, style);
        unroll(&mut graph.graph)?;
        Ok(graph.graph.outputs.clone())
    });
    [random::rig(program, style), unrolled].map(|rig| {
        // Each kernel takes from 1 to 7 us, by its name. A folded loop does not charge for joining its slices.
        let (priced, mut costs) = (rig.pass(), Vec::new());
        priced.graph().visit(&mut |_, node, _| {
            let time = 1 + node.name.bytes().map(u64::from).sum::<u64>() % 7;
            costs.extend((!node.is_free()).then_some((&*node.name, if node.op_name == "Concat" { 0 } else { time })));
        });
        rig.costs(&costs).runtime(profile).pass()
    })
}

fn has_loops(graph: &Graph) -> bool {
    graph
        .nodes
        .iter()
        .filter_map(Node::repeat)
        .any(|repeat| !repeat.layers || has_loops(&repeat.body))
}

proptest! {
    #![proptest_config(seeded(300))]

    #[test]
    fn tapping_again_changes_nothing(program in random::flat(12), picks: [prop::sample::Index; 3]) {
        let mut builder = Builder::default();
        builder.graph.outputs = random::build(&mut builder, &program, Style::default());
        let (mut graph, names) = (builder.graph, picks.map(|pick| format!("n{}", pick.index(program.len()))));
        tap(&mut graph, &names);
        let once = graph.clone();
        tap(&mut graph, &names);
        prop_assert_eq!(graph.verify(), Ok(()));
        prop_assert!(graph == once);
    }

    #[test]
    fn folding_changes_neither_time_nor_peak(
        program in random::nested(false), launch in 0..6u8, in_place: bool, holds_inputs: bool
    ) {
        let profile = format!(
            "launch_time = '{launch}us'\nview_time = '{launch}00ns'\nalignment = 16\n\
             in_place = {in_place}\nholds_inputs = {holds_inputs}"
        );
        let passes = folded_and_unrolled(&program, 1, &profile);
        let [folded, unrolled] = passes
            .each_ref()
            .map(|pass| (pass.timeline().summary, pass.lifetimes().live_bytes(MAIN).into_iter().max()));
        prop_assert_eq!(folded.0, unrolled.0);
        // The ends of a loop's body are never overwritten, and unrolling takes those ends away.
        match in_place && has_loops(passes[0].graph()) {
            true => prop_assert!(folded.1 >= unrolled.1),
            false => prop_assert_eq!(folded.1, unrolled.1),
        }
    }

    #[test]
    fn folding_keeps_reserved_bytes_close(program in random::nested(false), is_cached: bool) {
        let profile = if is_cached { "allocator = 'caching'" } else { "allocator = 'greedy'" };
        let passes = folded_and_unrolled(&program, 1 << 16, profile);
        let [folded, unrolled] =
            passes.map(|pass| pass.report.devices[0].reserved_bytes as f64);
        prop_assert!(folded <= 1.5 * unrolled && unrolled <= 1.5 * folded, "{folded} against {unrolled}");
    }
}
