//! `dryfit run`

use clap::{ArgMatches, Command};

use super::{Answer, flags, view};
use crate::error::Result;
use crate::export::page;
use crate::{Export, Simulator};

const EXPORTS: [(&str, Export); 6] = [
    ("html", Export::Html),
    ("trace", Export::Trace),
    ("chakra", Export::Chakra),
    ("cost-graph", Export::CostGraph),
    ("run-metadata", Export::RunMetadata),
    ("offsets", Export::Offsets),
];

const EXAMPLES: &str = "Examples:
  dryfit run model.onnx --cluster l4 --batch 32 --precision fp16 --html run.html
  dryfit run llama-3-8b --cluster h100-sxm --prompt 4096 --batch max
  dryfit run llama-3-8b --train --cluster 8xa100-sxm-80gb --seq 8192 --zero 3";

pub fn define(command: Command) -> Command {
    flags::with_scenario(command, |_| true)
        .args([
            flags::html(),
            flags::output("trace", "Write a trace for Perfetto; compressed if FILE ends in .gz"),
            flags::output("chakra", "Write Chakra traces: PREFIX.RANK.et and PREFIX.groups.json").value_name("PREFIX"),
            flags::output(
                "cost-graph",
                "Write TensorFlow's CostGraphDef; as text if FILE ends in .pbtxt",
            ),
            flags::output("run-metadata", "Write TensorFlow's RunMetadata, with step stats"),
            flags::output("offsets", "Write a static allocator's offsets as CSV"),
        ])
        .after_help(EXAMPLES)
}

pub fn act(matches: &ArgMatches) -> Result<Answer> {
    let scenario = flags::scenario(matches)?;
    let mut files = flags::outputs(matches, &EXPORTS, &scenario)?;
    let simulation = Simulator::new().run(&scenario)?;
    let mut warnings = simulation.report().warnings.clone();
    for (name, export) in EXPORTS.into_iter().filter(|&(_, export)| export != Export::Html) {
        let Some(path) = matches.get_one::<std::path::PathBuf>(name) else {
            continue;
        };
        simulation.export_into(export, path, &mut files)?;
        warnings.extend(simulation.export_warning(export, path));
    }
    let report = simulation.report();
    Answer::of(matches, report, view::report)?
        .against_if(!report.fits || report.failure.is_some())
        .with_warnings(&warnings)
        .with_page(matches, files, move || page::run(&simulation))
}
