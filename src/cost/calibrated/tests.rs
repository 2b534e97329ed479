//! Worked examples and invariants of the calibrated estimator.

use proptest::prelude::*;

use super::Calibrated;
use crate::cluster::Constant::{self, *};
use crate::cluster::{Cluster, Constants, Device, Unit};
use crate::cost::{Estimator, Kernel, Roofline};
use crate::graph::{Attention, Conv, ConvResult, DType, Func, Graph, Node, Op, Product, Sequences, Tensor};
use crate::testing::random::seeded;

/// An op with the element counts of its fp16 inputs and, last, of its output.
type Case = (Op, Vec<u64>);

fn seconds(estimator: &dyn Estimator, device: &Device, (op, sizes): &Case) -> f64 {
    let mut graph = Graph::default();
    let values: Vec<_> = sizes
        .iter()
        .map(|&size| graph.add_value(Tensor::new(DType::Fp16, [size])))
        .collect();
    let (inputs, outputs) = values.split_at(values.len() - 1);
    let node = Node::named("", "").derive("", "", op.clone(), inputs, outputs);
    estimator.estimate(&Kernel::new(&graph, &node), device).total.seconds()
}

fn catalogued(name: &str) -> Device {
    Device::clone(&Cluster::from_spec(name).unwrap().main().device)
}

/// 100 cores, 100 TFLOP/s and 1 TB/s, which lose nothing beyond what `given` says.
fn micros(given: &[(Constant, f64)], case: &Case) -> f64 {
    let sheet =
        "name = 'round'\ncores = 100\nbandwidth = '1 TB/s'\npeak = { fp16 = '100 TFLOP/s', fp32 = '1000 TFLOP/s' }";
    let mut device = crate::files::from_toml::<crate::cluster::DeviceEntry>(sheet)
        .unwrap()
        .into_device()
        .unwrap();
    device.constants = Constants::from_fn(|constant| match constant.unit() {
        Unit::Fraction | Unit::Factor => 1.0,
        Unit::Micros | Unit::Nanos => 0.0,
        Unit::GigabytesPerSecond => f64::INFINITY,
    });
    given
        .iter()
        .for_each(|&(constant, value)| device.constants[constant] = value);
    seconds(&Calibrated, &device, case) * 1e6
}

#[track_caller]
fn assert_near(actual: f64, expected: f64) {
    assert!((actual / expected - 1.0).abs() < 1e-4, "{actual} is not {expected}");
}

fn product(m: u64, n: u64, k: u64) -> Case {
    (Op::contract(Product { batch: 1, m, n, k }), vec![m * k, k * n, m * n])
}

fn conv(channels: u64, groups: u64, taps: u64, channels_last: bool) -> Case {
    let (batch, pixels, result) = (32, 784, ConvResult::Output);
    let (in_channels, out_channels, in_pixels, out_pixels) = (channels, channels, pixels, pixels);
    let conv = Conv {
        batch,
        in_channels,
        out_channels,
        groups,
        in_pixels,
        out_pixels,
        taps,
        stride: 1,
        channels_last,
        result,
    };
    let image = batch * channels * pixels;
    (
        Op::Conv(Box::new(conv)),
        vec![image, channels * channels / groups * taps, image],
    )
}

fn attention(count: u64, queries: u64, context: u64) -> Case {
    let op = Attention {
        causal: true,
        ..Attention::new(
            Sequences {
                count,
                queries,
                context,
            },
            32,
            8,
            128,
        )
    };
    let (query, keys) = (count * 32 * queries * 128, count * 8 * context * 128);
    (Op::Attention(Box::new(op)), vec![query, keys, keys, query])
}

#[test]
fn a_map_takes_its_floor_and_its_traffic() {
    let add = (Op::Map(Func::Add), vec![100_000_000; 3]);
    assert_near(micros(&[(Floor, 2.0), (MemoryFraction, 0.8)], &add), 2.0 + 600.0 / 0.8);
    assert_eq!(micros(&[(Floor, 2.0)], &(Op::Map(Func::Add), vec![0; 3])), 0.0);
}

#[test]
fn a_product_blends_arithmetic_and_traffic() {
    // 100 tiles of 128 x 256, one for each core.
    let (arithmetic, traffic) = (
        2.0 * 1280.0 * 2560.0 * 1000.0 / 1e8,
        2.0 * (3840.0 * 1000.0 + 1280.0 * 2560.0) / 1e6,
    );
    let taken = micros(&[(ProductFloor, 3.0), (HalfFraction, 0.5)], &product(1280, 2560, 1000));
    assert_near(taken, 3.0 + f64::hypot(arithmetic / 0.5, traffic));
}

#[test]
fn one_more_row_of_tiles_costs_another_wave() {
    let taken = |m| micros(&[(TileTime, 50.0), (SplitTime, 1e3)], &product(m, 2560, 1024));
    assert!(taken(1281) > 1.5 * taken(1280));
}

#[test]
fn long_products_run_at_the_sustained_rate_and_short_ones_above_it() {
    let gain = |side| {
        let taken = |burst| micros(&[(HalfFraction, 0.5), (BurstFactor, burst)], &product(side, side, side));
        taken(1.0) / taken(1.5)
    };
    assert!(gain(1024) > 1.2 && gain(32_768) < 1.001);
}

#[test]
fn only_a_window_makes_matrix_units_convert_the_layout() {
    let converting = |taps| micros(&[], &conv(64, 1, taps, false)) - micros(&[], &conv(64, 1, taps, true));
    let bytes = 2.0 * (2.0 * 32.0 * 64.0 * 784.0 + 64.0 * 64.0 * 9.0);
    assert_near(converting(9), 2.0 * bytes / 1e6);
    assert_eq!(converting(1), 0.0);
}

#[test]
fn a_large_decode_is_bound_by_its_keys() {
    let keys = 2.0 * 2.0 * 256.0 * 8.0 * 4096.0 * 128.0 / 1e6;
    assert!((1.0..1.01).contains(&(micros(&[(KeysFraction, 0.8)], &attention(256, 1, 4096)) / (keys / 0.8))));
}

fn cases() -> impl Strategy<Value = Case> {
    let size = || (0.0..14.0_f64).prop_map(|log| log.exp2() as u64);
    prop_oneof![
        (size(), size(), size()).prop_map(|(m, n, k)| product(m, n, k)),
        (size(), any::<[bool; 2]>()).prop_map(|(n, [depthwise, last])| conv(
            n,
            if depthwise { n } else { 1 },
            25,
            last
        )),
        (size(), size()).prop_map(|(count, history)| attention(count, 1, history)),
        (size(), size()).prop_map(|(rows, columns)| (Op::Softmax { columns }, vec![rows * columns; 2])),
    ]
}

proptest! {
    #![proptest_config(seeded(400))]

    #[test]
    fn no_kernel_beats_the_data_sheet(
        case in cases(), name in "t4|l4|rtx-4090|h100-sxm|b200-sxm|tpu-v5e|ethos-u55-128",
    ) {
        let device = catalogued(&name);
        let (taken, least) = (seconds(&Calibrated, &device, &case), seconds(&Roofline, &device, &case));
        prop_assert!(taken.is_finite() && taken >= least * 0.9999, "{taken} beats {least}");
    }

    #[test]
    fn a_larger_product_takes_no_less(
        m in 1..5000u64, n in 1..5000u64, k in 1..5000u64, name in "t4|a100-sxm-80gb|h100-sxm",
    ) {
        let taken = |m, n, k| seconds(&Calibrated, &catalogued(&name), &product(m, n, k));
        prop_assert!(taken(m, n, k) <= taken(2 * m, n, k).min(taken(m, 2 * n, k)).min(taken(m, n, 2 * k)));
    }
}
