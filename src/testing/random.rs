//! Random graphs, as lists of instructions that proptest can shrink.

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::{KERNEL, Rig, bytes};
use crate::graph::{
    Builder, Collective, CollectiveKind, Func, Group, Lowered, Node, Op, Repeat, Role, Tensor, ValueId,
};

pub fn seeded(cases: u32) -> ProptestConfig {
    // For a longer search.
    let cases = std::env::var("PROPTEST_CASES")
        .ok()
        .and_then(|cases| cases.parse().ok())
        .unwrap_or(cases);
    ProptestConfig {
        cases,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    }
}

#[derive(Debug, Clone)]
pub enum Kind {
    Source(Role),
    Kernel,
    /// A kernel with two results.
    Split,
    /// A kernel whose result has a size that depends on data.
    Select,
    Map,
    View,
    /// A question about a shape.
    Measure,
    /// An op that the file puts in place.
    Overwrite,
    /// A kernel with a control input.
    After,
    Collective,
    Repeat(Box<Loop>),
}

#[derive(Debug, Clone)]
pub struct Loop {
    count: u64,
    layers: bool,
    body: Vec<Instruction>,
    /// For each of the two variables: the value that replaces it, or from which its replacement is computed.
    next: [u8; 2],
    stacked: Option<u8>,
}

#[derive(Debug, Clone)]
pub struct Instruction {
    kind: Kind,
    /// Which of the values so far it reads.
    reads: [u8; 3],
    size: u64,
    device: usize,
}

fn instruction(kind: impl Strategy<Value = Kind>) -> impl Strategy<Value = Instruction> {
    // Few sizes, so that operands often match.
    let size = prop::sample::select(&[24, 300, 1000, 4096][..]);
    (kind, any::<[u8; 3]>(), size, 0..5usize).prop_map(|(kind, reads, size, device)| Instruction {
        kind,
        reads,
        size,
        device,
    })
}

fn plain(has_everything: bool) -> BoxedStrategy<Kind> {
    use Kind::*;
    let kinds = [
        Kernel, Kernel, Kernel, Map, Map, Map, Map, Split, View, Measure, Overwrite, After,
    ];
    let kinds = kinds
        .into_iter()
        .chain([Role::Input, Role::Weight].map(Source))
        .chain([Select, Collective].into_iter().filter(|_| has_everything));
    prop::sample::select(kinds.collect::<Vec<_>>()).boxed()
}

/// Without loops.
pub fn flat(most: usize) -> impl Strategy<Value = Vec<Instruction>> {
    prop::collection::vec(instruction(plain(true)), 1..=most)
}

/// With loops and layers, two deep. Collectives and dynamic tensors are left out unless it `has_everything`.
pub fn nested(has_everything: bool) -> impl Strategy<Value = Vec<Instruction>> {
    let with_loops = move |inner: BoxedStrategy<Kind>| {
        let body = prop::collection::vec(instruction(inner), 0..8);
        let repeat = (
            0..9u64,
            any::<bool>(),
            body,
            any::<[u8; 2]>(),
            prop::option::weighted(0.3, any::<u8>()),
        )
            .prop_map(|(count, layers, body, next, stacked)| {
                Kind::Repeat(Box::new(Loop {
                    count,
                    layers,
                    body,
                    next,
                    stacked,
                }))
            });
        prop_oneof![4 => plain(has_everything), 1 => repeat].boxed()
    };
    prop::collection::vec(instruction(with_loops(with_loops(plain(has_everything)))), 1..10)
}

#[derive(Debug, Clone, Copy)]
pub struct Style {
    /// Nodes ask for either GPU or the CPU.
    pub is_spread: bool,
    /// Multiplies every size.
    pub scale: u64,
}

impl Default for Style {
    fn default() -> Self {
        Self {
            is_spread: false,
            scale: 1,
        }
    }
}

/// The graph has an input, the instructions, and two outputs.
pub fn build(builder: &mut Builder, program: &[Instruction], style: Style) -> Vec<ValueId> {
    let mut values = vec![builder.input("x", 1000 * style.scale)];
    extend(builder, &mut values, "n", program, style);
    vec![values[values.len() - 1], values[values.len() * 2 / 3]]
}

pub fn rig(program: &[Instruction], style: Style) -> Rig {
    let program = program.to_vec();
    Rig::of(move |builder| build(builder, &program, style))
}

fn pick(values: &[ValueId], choice: u8) -> ValueId {
    values[values.len() * usize::from(choice) / 256]
}

fn extend(builder: &mut Builder, values: &mut Vec<ValueId>, prefix: &str, program: &[Instruction], style: Style) {
    for (
        number,
        Instruction {
            kind,
            reads,
            size,
            device,
        },
    ) in program.iter().enumerate()
    {
        let name = format!("{prefix}{number}");
        // The first operand is a recent value, so that there are chains.
        let a = pick(&values[values.len().saturating_sub(3)..], reads[0]);
        let (b, c) = (pick(values, reads[1]), pick(values, reads[2]));
        let (fresh, like_a) = (bytes(size * style.scale), builder.tensor(a).like());
        let mut node = Node::named(&name, "Op");
        let devices = ["/device:GPU:1", "/device:CPU:0"];
        node.details.placement = devices
            .get(*device)
            .filter(|_| style.is_spread)
            .map(|&name| name.into());
        let all_reduce = Some(CollectiveKind::AllReduce);
        let (inputs, lowered) = match kind {
            // Only the outermost graph has inputs.
            &Kind::Source(role) => (
                vec![],
                Lowered::new(Op::Source(if prefix == "n" { role } else { Role::Weight }), fresh),
            ),
            Kind::Kernel => (vec![a, b], Lowered::new(KERNEL, fresh)),
            Kind::Split => (vec![b], Lowered::many(KERNEL, [fresh, like_a])),
            Kind::Select => (vec![a], Lowered::new(Op::Sort, fresh).dynamic()),
            Kind::Map => (
                if size % 8 == 0 { vec![a] } else { vec![a, b] },
                Lowered::new(Op::Map(Func::Add), like_a),
            ),
            Kind::View => (vec![a], Lowered::new(Op::View, like_a)),
            Kind::Measure => (vec![b], Lowered::new(Op::Control, bytes(8))),
            Kind::Overwrite => (vec![a, b], Lowered::new(Op::Map(Func::Add), like_a).overwriting()),
            Kind::After => {
                let earlier = builder.graph.producers()[c].unwrap();
                node.after.push(builder.graph.token_of(earlier));
                (vec![b], Lowered::new(KERNEL, fresh))
            }
            Kind::Collective => {
                let collective = Collective {
                    forward: all_reduce,
                    backward: None,
                    group: Group::Data,
                };
                (vec![a], Lowered::new(Op::Collective(collective), like_a))
            }
            Kind::Repeat(spec) => (vec![a, b, c], repeat(builder, &name, spec, [a, b, c], style)),
        };
        values.extend(builder.add(node, &inputs, lowered).unwrap());
    }
}

/// Carries the first two inputs, and captures the third.
fn repeat(outer: &Builder, name: &str, spec: &Loop, inputs: [ValueId; 3], style: Style) -> Lowered {
    let mut body = outer.child().unwrap();
    let argument = |(index, &input): (usize, &ValueId)| {
        body.given(
            &format!("{name}/argument{index}"),
            Role::Argument,
            outer.tensor(input).clone(),
        )
    };
    let mut values: Vec<ValueId> = inputs.iter().enumerate().map(argument).collect();
    extend(&mut body, &mut values, &format!("{name}/n"), &spec.body, style);
    let mut results: Vec<Tensor> = inputs[..2].iter().map(|&input| outer.tensor(input).clone()).collect();
    for (index, (&choice, variable)) in spec.next.iter().zip(&results).enumerate() {
        let picked = pick(&values, choice);
        let next = match body.tensor(picked).shape == variable.shape {
            true => picked,
            false => body.op(&format!("{name}/next{index}"), KERNEL, &[picked], variable.like()),
        };
        body.graph.outputs.push(next);
    }
    if let Some(slice) = spec.stacked.map(|choice| pick(&values, choice)) {
        body.graph.outputs.push(slice);
        results.push(bytes(body.tensor(slice).bytes() * spec.count));
    }
    let repeat = Repeat {
        count: spec.count,
        carried: 2,
        layers: spec.layers,
        body: body.graph,
    };
    Lowered::many(Op::Repeat(Box::new(repeat)), results)
}
