//! `dryfit run`

use clap::{ArgMatches, Command};

use super::{Answer, flags, view};
use crate::error::Result;
use crate::{Export, Simulator};

const EXPORTS: [(&str, Export, &str); 3] = [
    ("cost-graph", Export::CostGraph, "Write TensorFlow's CostGraphDef; as text if FILE ends in .pbtxt"),
    ("run-metadata", Export::RunMetadata, "Write TensorFlow's RunMetadata, with step stats"),
    ("offsets", Export::Offsets, "Write a static allocator's offsets as CSV"),
];

const EXAMPLES: &str = "Examples:
  dryfit run model.onnx --cluster l4 --batch 32 --precision fp16
  dryfit run llama-3-8b --cluster h100-sxm --prompt 4096 --output 512 --batch max
  dryfit run llama-3-8b --train --cluster 8xa100-sxm-80gb --seq 8192 --zero 3";

pub fn define(command: Command) -> Command {
    flags::with_scenario(command, |_| true)
        .args(EXPORTS.map(|(name, _, help)| flags::output(name, help)))
        .after_help(EXAMPLES)
}

pub fn act(matches: &ArgMatches) -> Result<Answer> {
    let scenario = flags::scenario(matches)?;
    let paths = flags::outputs(matches, &EXPORTS.map(|(name, ..)| name), &scenario)?;
    let simulator = Simulator::new();
    let simulation = simulator.run(&scenario)?;
    for ((_, export, _), path) in EXPORTS.into_iter().zip(paths) {
        path.map_or(Ok(()), |path| simulation.export(export, path))?;
    }
    let report = simulation.report();
    report.warnings.iter().for_each(|warning| view::warn(warning));
    let answer = Answer::of(matches, report, view::report)?.against_if(!report.fits || report.failure.is_some());
    // The process is about to end, and freeing a large graph node by node takes a tenth of the run.
    std::mem::forget((simulation, simulator));
    Ok(answer)
}
