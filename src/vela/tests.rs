//! The expected figures are those of Vela 5.2.0, from `python/tools/vela_compare.py`, which also makes the fixtures.

use crate::{Report, Scenario, Simulator};

fn try_run(fixture: &str, flags: &[(&str, &str)]) -> crate::error::Result<Report> {
    let scenario = Scenario::new(format!("datasets/fixtures/{fixture}")).with("cluster", "ethos-u55-128")?;
    let scenario = flags
        .iter()
        .try_fold(scenario, |scenario, (flag, value)| scenario.with(flag, value))?;
    Ok(Simulator::new().evaluate(&scenario)?.into_verdict().into_report())
}

fn run(fixture: &str, flags: &[(&str, &str)]) -> Report {
    try_run(fixture, flags).unwrap()
}

#[track_caller]
fn assert_near(ours: f64, theirs: f64, share: f64) {
    assert!((ours / theirs - 1.0).abs() <= share, "{ours} against {theirs}");
}

#[test]
fn sram_flash_and_time_are_those_of_vela() {
    let check = |flags: &[(&str, &str)], sram: f64, flash: f64, micros: f64| {
        let report = run("squeezed.tflite", flags);
        assert_near(report.devices[0].reserved_bytes as f64, sram, 0.01);
        assert_near(report.devices[0].areas[0].required_bytes as f64, flash, 0.03);
        assert_near(report.step_seconds * 1e6, micros, 0.02);
        assert_eq!(report.warnings, [""; 0]);
    };
    check(&[], 190_336.0, 70_080.0, 833.2);
    check(&[("runtime", "vela-size")], 87_808.0, 70_112.0, 900.7);
    check(&[("capacity", "139072B")], 127_216.0, 70_048.0, 836.0);
    check(&[("cluster", "ethos-u65-512")], 190_432.0, 71_504.0, 121.1);
}

#[test]
fn slices_pads_and_concatenations_take_the_sram_that_vela_gives_them() {
    for (runtime, sram) in [("vela", 79_920.0), ("vela-size", 57_600.0)] {
        assert_near(
            run("assorted.tflite", &[("runtime", runtime)]).devices[0].reserved_bytes as f64,
            sram,
            0.01,
        );
    }
}

#[test]
fn every_capacity_above_the_smallest_plan_fits_and_keeps_the_work() {
    let smallest = run("squeezed.tflite", &[("runtime", "vela-size")]);
    let least = smallest.devices[0].required_bytes;
    for capacity in (least..240_000).step_by(6_007) {
        let report = run("squeezed.tflite", &[("capacity", &format!("{capacity}B"))]);
        assert!(report.fits, "{capacity}: {:?}", report.devices[0].required_bytes);
        assert_eq!(report.matmul_flops, smallest.matmul_flops);
    }
    assert!(!run("squeezed.tflite", &[("capacity", &format!("{}B", least - 16))]).fits);
}

#[test]
fn an_op_that_the_npu_lacks_runs_on_the_cpu_with_a_warning() {
    let report = run("assorted.tflite", &[("nodes", "true")]);
    assert!(
        matches!(&report.warnings[..], [warning] if warning.contains("(SPACE_TO_DEPTH)")),
        "{:?}",
        report.warnings
    );
    let elsewhere = report
        .nodes
        .iter()
        .flatten()
        .filter(|node| node.seconds > 0.0 && node.device != "ethos-u55-128");
    assert_eq!(
        elsewhere.map(|node| node.op.as_str()).collect::<Vec<_>>(),
        ["SPACE_TO_DEPTH"]
    );
}

#[test]
fn a_float_model_is_not_accelerated_and_has_the_arena_of_the_interpreter() {
    let report = run("cnn.tflite", &[]);
    assert!(
        matches!(&report.warnings[..], [warning] if warning.starts_with("nothing runs") && warning.contains("quantize"))
    );
    // The head of TFLite Micro's arena for this file.
    assert_eq!(report.devices[0].reserved_bytes, 768);
}

#[test]
fn a_tapped_feature_map_stays_whole() {
    // The first convolution gives 56 x 56 x 48 bytes, which a cascade would never hold at once.
    let report = run("squeezed.tflite", &[("runtime", "vela-size"), ("tap", "t3")]);
    assert!(report.devices[0].reserved_bytes > 56 * 56 * 48);
}

#[test]
fn vela_needs_a_tflite_file_and_an_ethos_u() {
    for (fixture, cluster) in [("cnn.tflite", "t4"), ("resnet50.onnx", "ethos-u55-128")] {
        let error = try_run(fixture, &[("runtime", "vela"), ("cluster", cluster)]).unwrap_err();
        assert!(error.cause().contains("Vela") && error.help().is_some(), "{error}");
    }
}

#[test]
fn the_interpreters_structures_are_counted_beside_the_arena() {
    // The tail of the arena in TFLite Micro's recording allocator, on x86-64.
    for (fixture, tail) in [("squeezed.tflite", 9_280.0), ("cnn.tflite", 1_328.0)] {
        let device = &run(fixture, &[("runtime", "tflite-micro")]).devices[0];
        assert_near((device.required_bytes - device.reserved_bytes) as f64, tail, 0.15);
    }
}
