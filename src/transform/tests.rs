//! Idioms, fusion and precision, by the kernels that they leave and the bytes that those move.

use proptest::prelude::*;

use crate::graph::rules::{self, Window};
use crate::graph::{Builder, DType, Func, Lowered, Node, NormKind, Op, Reduction, Role, Tensor, ValueId};
use crate::testing::Rig;
use crate::testing::random::{self, Style, seeded};

/// The bytes of [`Sketch::x`].
const X: u64 = 2 * 4 * 16 * 8 * 4;

struct Sketch<'a>(&'a mut Builder);

impl Sketch<'_> {
    fn given(&mut self, role: Role, shape: &[u64]) -> ValueId {
        let name = format!("given{}", self.0.graph.nodes.len());
        self.0.given(&name, role, Tensor::new(DType::Fp32, shape))
    }

    fn x(&mut self) -> ValueId {
        self.given(Role::Input, &[2, 4, 16, 8])
    }

    fn add(&mut self, op: &str, inputs: &[ValueId], rule: impl Fn(&[&Tensor]) -> crate::Result<Lowered>) -> ValueId {
        let lowered = rule(&inputs.iter().map(|&input| self.0.tensor(input)).collect::<Vec<_>>()).unwrap();
        self.0
            .add(
                Node::named(format!("{op}{}", self.0.graph.nodes.len()), op),
                inputs,
                lowered,
            )
            .unwrap()[0]
    }

    fn map(&mut self, func: Func, inputs: &[ValueId]) -> ValueId {
        self.add(&format!("{func:?}"), inputs, |tensors| rules::map(func, tensors))
    }

    fn with_scalar(&mut self, func: Func, x: ValueId) -> ValueId {
        let scalar = self.given(Role::Constant, &[]);
        self.map(func, &[x, scalar])
    }

    fn mean(&mut self, x: ValueId) -> ValueId {
        self.add("Mean", &[x], |x| {
            rules::reduce(Reduction::Mean, x[0], Some(&[-1]), true)
        })
    }

    fn matmul(&mut self, a: ValueId, b: ValueId) -> ValueId {
        self.add("MatMul", &[a, b], |x| rules::matmul(x[0], x[1], false, false))
    }

    fn linear(&mut self, x: ValueId) -> ValueId {
        let weights = self.given(Role::Weight, &[8, 8]);
        self.matmul(x, weights)
    }

    /// The result, and the weights after the softmax.
    fn attention(&mut self) -> [ValueId; 2] {
        let [query, key, value] = [self.x(), self.x(), self.x()];
        let key = self.add("Transpose", &[key], |x| rules::transpose(x[0], &[0, 1, 3, 2]));
        let scores = self.matmul(query, key);
        let scaled = self.with_scalar(Func::Div, scores);
        let weights = self.add("Softmax", &[scaled], |x| rules::softmax(x[0], -1));
        [self.matmul(weights, value), weights]
    }
}

fn rig(profile: &str, recipe: fn(&mut Sketch<'_>) -> Vec<ValueId>) -> Rig {
    Rig::of(move |builder| recipe(&mut Sketch(builder))).runtime(profile)
}

/// Each kernel's op and traffic.
fn kernels(rig: &Rig) -> Vec<(String, u64)> {
    let nodes = rig.report().nodes.unwrap();
    nodes
        .into_iter()
        .filter(|node| node.bytes > 0)
        .map(|node| (node.op, node.bytes))
        .collect()
}

fn ops(rig: &Rig) -> Vec<String> {
    kernels(rig).into_iter().map(|(op, _)| op).collect()
}

const IDIOMS: &str = "recover_idioms = true";

#[test]
fn spelled_activations_become_one_kernel() {
    let gelu = rig(IDIOMS, |s| {
        let x = s.x();
        let scaled = s.with_scalar(Func::Div, x);
        let erf = s.map(Func::Erf, &[scaled]);
        let shifted = s.with_scalar(Func::Add, erf);
        let gated = s.map(Func::Mul, &[x, shifted]);
        vec![s.with_scalar(Func::Mul, gated)]
    });
    assert_eq!(kernels(&gelu), [("Gelu".into(), 2 * X)]);
    assert_eq!(
        ops(&gelu.runtime("recover_idioms = false")),
        ["Div", "Erf", "Add", "Mul", "Mul"]
    );
    let silu = rig(IDIOMS, |s| {
        let x = s.x();
        let gate = s.map(Func::Sigmoid, &[x]);
        vec![s.map(Func::Mul, &[x, gate])]
    });
    assert_eq!(kernels(&silu), [("Silu".into(), 2 * X)]);
}

#[test]
fn a_spelled_layer_norm_takes_its_scale_and_offset() {
    let norm = rig(IDIOMS, |s| {
        let x = s.x();
        let mean = s.mean(x);
        let centred = s.map(Func::Sub, &[x, mean]);
        let squares = s.with_scalar(Func::Pow, centred);
        let variance = s.mean(squares);
        let padded = s.with_scalar(Func::Add, variance);
        let deviation = s.map(Func::Sqrt, &[padded]);
        let unit = s.map(Func::Div, &[centred, deviation]);
        let [scale, offset] = [s.given(Role::Weight, &[8]), s.given(Role::Weight, &[8])];
        let scaled = s.map(Func::Mul, &[unit, scale]);
        vec![s.map(Func::Add, &[scaled, offset])]
    });
    assert_eq!(kernels(&norm), [("LayerNorm".into(), 2 * X + 2 * 8 * 4)]);
}

#[test]
fn attention_never_writes_its_scores_unless_they_are_wanted() {
    let fused = rig(IDIOMS, |s| vec![s.attention()[0]]);
    assert_eq!(kernels(&fused), [("Attention".into(), 4 * X)]);
    let unfused = fused.flag("attention", "unfused");
    assert_eq!(ops(&unfused), ["MatMul", "Mul", "Softmax", "MatMul", "Transpose"]);
    // On each of two GPUs: two products, for 2 x 4 heads, 16 x 16 pairs and 8 elements.
    for rig in [&fused, &unfused] {
        assert_eq!(rig.report().matmul_flops, f64::from(2 * 2 * 2 * 8 * 256 * 8));
    }
    assert_eq!(
        ops(&rig(IDIOMS, |s| s.attention().to_vec())),
        ["Transpose", "MatMul", "Div", "Softmax", "MatMul"]
    );
}

#[test]
fn only_a_real_bias_costs_a_second_kernel() {
    fn conv(s: &mut Sketch<'_>) -> ValueId {
        let inputs = [s.x(), s.given(Role::Weight, &[4, 4, 1, 1]), s.given(Role::Weight, &[4])];
        let window = Window {
            size: vec![1, 1],
            strides: vec![1, 1],
            dilations: vec![1, 1],
            ..Window::default()
        };
        s.add("Conv", &inputs, |x| rules::conv(x[0], &window, 4, 4))
    }
    let extra_seconds = |rig: Rig| {
        let rig = rig.runtime("estimator = 'calibrated'");
        rig.runtime("separate_bias = true").report().step_seconds - rig.report().step_seconds
    };
    // At a byte a nanosecond.
    assert!(extra_seconds(rig(IDIOMS, |s| vec![conv(s)])) > 2.0 * X as f64 * 1e-9);
    let normalised = rig(IDIOMS, |s| {
        let result = conv(s);
        vec![s.add("BatchNorm", &[result], |x| rules::batch_norm(x[0], 1, false))]
    });
    assert_eq!(extra_seconds(normalised), 0.0);
}

#[test]
fn fusion_stops_at_products_and_keeps_what_others_read() {
    let block = rig("fusion = 'all'", |s| {
        let x = s.x();
        let y = s.linear(x);
        let active = s.map(Func::Relu, &[y]);
        let sum = s.map(Func::Add, &[active, x]);
        let normal = s.add("Norm", &[sum], |x| rules::norm_from(NormKind::Layer, x[0], -1));
        vec![s.linear(normal), sum]
    });
    let product = || ("MatMul".to_owned(), 2 * X + 8 * 8 * 4);
    // It reads two tensors, and writes the sum and the norm.
    assert_eq!(kernels(&block), [product(), ("Norm".into(), 4 * X), product()]);
    assert_eq!(
        ops(&block.costs(&[("Add4", 1)])),
        ["MatMul", "Relu", "Add", "Norm", "MatMul"]
    );
}

#[test]
fn precision_narrows_everything_or_only_the_weights() {
    let layer = rig("", |s| {
        let x = s.x();
        vec![s.linear(x)]
    });
    assert_eq!(
        kernels(&layer.flag("precision", "fp16")),
        [("MatMul".into(), X + 8 * 8 * 2)]
    );
    assert_eq!(
        kernels(&layer.flag("precision", "tf32")),
        [("MatMul".into(), 2 * X + 8 * 8 * 4)]
    );
    assert_eq!(
        kernels(&layer.flag("weight-precision", "int8")),
        [("MatMul".into(), 2 * X + 8 * 8)]
    );
    // From bf16 to fp8, and back in the product.
    let narrow = kernels(&layer.flag("precision", "fp8"));
    assert_eq!(
        narrow,
        [
            ("Quantize".into(), X / 2 + X / 4),
            ("MatMul".into(), X / 4 + 8 * 8 + X / 2)
        ]
    );
}

/// The activations at the peak of a training step, in whole [`X`].
fn training_peak(rig: &Rig) -> u64 {
    rig.flag("train", true).flag("optimizer", "sgd").report().devices[0]
        .memory
        .activations_bytes
        / X
}

impl Sketch<'_> {
    fn total(&mut self, x: ValueId) -> Vec<ValueId> {
        vec![self.add("Sum", &[x], |x| rules::reduce(Reduction::Sum, x[0], None, false))]
    }
}

#[test]
fn a_product_of_elements_holds_both_factors_until_it_has_both_gradients() {
    let gated = rig("", |s| {
        let x = s.x();
        let factors = [s.linear(x), s.linear(x)];
        let product = s.map(Func::Mul, &factors);
        s.total(product)
    });
    // The input, two factors and their two gradients.
    assert_eq!(training_peak(&gated), 5);
}

#[test]
fn the_gradient_of_a_mean_is_a_view() {
    let pooled = rig("", |s| {
        let x = s.x();
        let y = s.linear(x);
        vec![s.add("Mean", &[y], |x| rules::reduce(Reduction::Mean, x[0], None, false))]
    });
    let nodes = pooled.flag("train", true).report().nodes.unwrap();
    // One number is read, divided and written.
    assert_eq!(
        nodes
            .iter()
            .filter(|node| node.op == "MeanBackward")
            .map(|node| node.bytes)
            .sum::<u64>(),
        2 * 4
    );
}

#[test]
fn the_gradient_of_a_power_has_two_temporaries() {
    let squared = rig("", |s| {
        let x = s.x();
        let y = s.linear(x);
        let squares = s.map(Func::Square, &[y]);
        s.total(squares)
    });
    // The input, the base, its power, that times the exponent, and the gradient.
    assert_eq!(training_peak(&squared), 5);
}

#[test]
fn gathering_elements_saves_the_data() {
    let gathered = rig("", |s| {
        let x = s.x();
        let y = s.linear(x);
        let indices =
            s.0.given("indices", Role::Input, Tensor::new(DType::Int64, [2, 4, 16, 1]));
        let picked = s.add("Gather", &[y, indices], |x| {
            Ok(Lowered::new(Op::Gather, x[1].with_dtype(DType::Fp32)))
        });
        s.total(picked)
    });
    // The input, the data and its gradient.
    assert_eq!(training_peak(&gathered), 3);
}

proptest! {
    #![proptest_config(seeded(200))]

    #[test]
    fn fusion_keeps_the_arithmetic_and_adds_no_traffic(program in random::flat(24), is_spread: bool) {
        let rig = random::rig(&program, Style { is_spread, ..Style::default() });
        let totals = |fusion: &str| {
            let graph = rig.runtime(&format!("fusion = '{fusion}'")).pass().graph().clone();
            assert_eq!(graph.verify(), Ok(()));
            let work = || graph.nodes.iter().map(|node| graph.work(node));
            (work().map(|work| work.flops).sum::<f64>(), work().map(|work| work.bytes).sum::<u64>())
        };
        let (flops, bytes) = totals("none");
        for fused in ["pairs", "all"].map(totals) {
            prop_assert!(fused.0 >= flops && fused.1 <= bytes, "{fused:?} from {flops} and {bytes}");
        }
    }
}
