//! Each importer behind its decoder, and on through a whole simulation. TFLite's fuzzers are with its importer.

use std::fs;
use std::io::{Cursor, Read};
use std::path::Path;

use super::tree::{Mutator, Tree};
use super::{run, samples};
use crate::error::Result;
use crate::import::transformer::presets::PRESETS;
use crate::import::zipped;
use crate::{Scenario, Simulator};

pub const FIXTURES: &str = "datasets/fixtures";

const GRAPH_FLAGS: &[&str] = &[
    "nodes=true",
    "batch=3",
    "expect=1",
    "trips=3",
    "runtime=grappler",
    "runtime=eager order=min-memory",
    "runtime=compiled precision=fp16",
    "runtime=caffe2",
    "runtime=graphengine iterations=2",
    "runtime=tflite-micro",
    "runtime=eager train=true",
];

/// Inspects a model, and simulates it under one of the sets of flags, which its content picks.
fn simulate_under(flag_sets: &[&str], input: &[u8], path: &Path) -> Result<()> {
    let (simulator, scenario) = (Simulator::new(), Scenario::new(path));
    assert!(simulator.inspect_tensors(&scenario)?.matmul_flops.is_finite());
    let flags = flag_sets[input.iter().map(|&byte| usize::from(byte)).sum::<usize>() % flag_sets.len()];
    let mut settings = flags.split(' ').filter_map(|setting| setting.split_once('='));
    let scenario = settings.try_fold(scenario.with("cluster", "t4")?, |scenario, (flag, value)| {
        scenario.with(flag, value)
    })?;
    let report = simulator.evaluate(&scenario)?.into_verdict().into_report();
    assert!(report.step_seconds.is_finite() && report.step_seconds >= 0.0, "{flags}");
    Ok(())
}

pub fn simulate(input: &[u8], path: &Path) -> Result<()> {
    simulate_under(GRAPH_FLAGS, input, path)
}

/// The words in the string literals of a folder's code, so that a new op or attribute is tried without being listed.
pub fn words_in(folder: &str) -> Vec<String> {
    let mut words = std::collections::BTreeSet::new();
    for code in fs::read_dir(folder)
        .unwrap()
        .flatten()
        .filter_map(|entry| fs::read_to_string(entry.path()).ok())
    {
        let literals = code
            .split('"')
            .skip(1)
            .step_by(2)
            .filter(|literal| !literal.contains(['{', '`', ',']));
        words.extend(
            literals
                .flat_map(|literal| literal.split([' ', '\n', '\\', '.']))
                .map(str::to_owned),
        );
    }
    words.into_iter().collect()
}

fn fuzz_protobuf(name: &str, samples: &[Vec<u8>], op_kind: &'static str) {
    let trees = samples.iter().filter_map(|bytes| Tree::from_wire(bytes));
    let mutator = Mutator::new(trees, words_in(&format!("src/import/{name}/ops")), op_kind);
    run(name, 300, |dice| mutator.mutated(dice).to_wire(), simulate);
}

#[test]
fn tensorflow() {
    let saved_model = fs::read(Path::new(FIXTURES).join("saved_model/saved_model.pb")).unwrap();
    fuzz_protobuf(
        "tensorflow",
        &[samples(FIXTURES, "pb"), vec![saved_model]].concat(),
        "1.2",
    );
}

#[test]
fn onnx() {
    fuzz_protobuf("onnx", &samples(FIXTURES, "onnx"), "1.4");
}

#[test]
fn pytorch() {
    let program = |archive: Vec<u8>| {
        let config = zip::read::Config {
            archive_offset: zip::read::ArchiveOffset::Known(0),
        };
        let mut archive = zip::ZipArchive::with_config(config, Cursor::new(archive)).unwrap();
        let name = archive
            .file_names()
            .flatten()
            .find(|name| name.contains("/models/"))
            .unwrap()
            .to_string();
        let mut json = String::new();
        archive.by_name(&name).unwrap().read_to_string(&mut json).unwrap();
        Tree::from_json(&serde_json::from_str(&json).unwrap())
    };
    let programs = samples(FIXTURES, "pt2").into_iter().map(program);
    let mutator = Mutator::new(programs, words_in("src/import/pytorch/ops"), "target");
    let archive = |json: String| zipped(&[("m/models/model.json", json.as_bytes())], false).to_vec();
    run(
        "pytorch",
        300,
        |dice| archive(mutator.mutated(dice).into_json().to_string()),
        simulate,
    );
}

#[test]
fn config() {
    const FLAGS: &[&str] = &[
        "prompt=64 output=4",
        "prompt=64 output=4 cluster=2xh100-sxm tp=2 weight-precision=int4 kv-precision=fp8",
        "seq=64 attention=unfused",
        "train=true seq=64 lora=4 recompute=full",
        "train=true seq=64 cluster=8xh100-sxm zero=3",
        "train=true seq=64 cluster=8xh100-sxm tp=2 pp=2 global-batch=8 sequence-parallel=true",
        "train=true seq=64 cluster=8xh100-sxm ep=2 cp=2",
    ];
    let more = samples(FIXTURES, "json")
        .into_iter()
        .flat_map(|bytes| serde_json::from_slice(&bytes));
    let configs = PRESETS
        .values()
        .cloned()
        .chain(more)
        .map(|config| Tree::from_json(&config));
    let mutator = Mutator::new(configs, words_in("src/import/transformer"), "model_type");
    let make = |dice: &mut _| mutator.mutated(dice).into_json().to_string().into();
    run("config", 60, make, |input, path| simulate_under(FLAGS, input, path));
}
