//! Files as users stored them with a release. Never edit those in `tests/stored`: a new format gets a new folder.

use crate::support::{json, number, run};

const FORMAT_1: &str = "tests/stored/format-1";

#[test]
fn a_cluster_file_of_format_1_opens() {
    let report = json(&format!(
        "run datasets/fixtures/diamond.pbtxt --cluster {FORMAT_1}/cluster.toml"
    ));
    assert_eq!(number(&report, "/devices/0/capacity_bytes"), 12.0 * 1024f64.powi(3));
    assert_eq!(
        number(&report, "/devices/0/areas/0/capacity_bytes"),
        2.0 * 1024f64.powi(3)
    );
    assert_eq!(
        [
            number(&report, "/dollars_per_hour"),
            number(&report, "/scenario/per-node")
        ],
        [4.0 * 0.5, 2.0]
    );
}

#[test]
fn a_scenario_of_format_1_opens_with_its_device_and_runtime() {
    let report = json(&format!("run {FORMAT_1}/scenario.toml"));
    let figures = ["/scenario/batch", "/scenario/prompt", "/devices/0/count"].map(|key| number(&report, key));
    assert_eq!(figures, [4.0, 128.0, 2.0]);
    assert_eq!(report["scenario"]["allocator"], "caching");
}

#[test]
fn a_baseline_of_format_1_is_compared() {
    // Predictions may improve, so only a hundredfold change would fail.
    let checked = run(&format!("check {FORMAT_1}/scenario.toml --tolerance 10000%"));
    assert_eq!(checked.code, 0, "{}{}", checked.stdout, checked.stderr);
}
