//! `dryfit run`

use std::sync::Arc;

use super::Command;
use crate::api::{Call, Parameter, Response, view};
use crate::error::Result;
use crate::export::page;
use crate::{Export, Simulation};

pub const COMMAND: Command = Command {
    name: "run",
    about: "Does the model fit, how long is a step, and what does it cost",
    examples: EXAMPLES,
    parameters,
    act,
};

const EXAMPLES: &str = "Examples:
  dryfit run model.onnx --cluster l4 --batch 32 --precision fp16 --html run.html
  dryfit run llama-3-8b --cluster h100-sxm --prompt 4096 --batch max
  dryfit run llama-3-8b --train --cluster 8xa100-sxm-80gb --seq 8192 --zero 3
  dryfit run axolotl.yaml --cluster rtx-4090 --seq max --launch";

const EXPORTS: [Parameter; 6] = [
    Parameter::HTML,
    Parameter::TRACE,
    Parameter {
        value_name: "PREFIX",
        ..Parameter::export(
            "chakra",
            Export::Chakra,
            "Write Chakra traces: PREFIX.RANK.et and PREFIX.groups.json",
        )
    },
    Parameter::export(
        "cost-graph",
        Export::CostGraph,
        "Write TensorFlow's CostGraphDef; as text if FILE ends in .pbtxt",
    ),
    Parameter::export(
        "run-metadata",
        Export::RunMetadata,
        "Write TensorFlow's RunMetadata, with step stats",
    ),
    Parameter::export("offsets", Export::Offsets, "Write a static allocator's offsets as CSV"),
];

fn parameters() -> Vec<Parameter> {
    Parameter::settings(|_| true)
        .chain([Parameter::MODEL_OR_RECIPE])
        .chain(EXPORTS)
        .collect()
}

fn act(call: Call<'_>) -> Result<Response> {
    let simulation = Arc::new(call.simulator.run(&call.scenario()?)?);
    let report = simulation.report();
    Ok(Response::of_part(&simulation, Simulation::report, view::report)
        .against_if(!report.fits || report.failure.is_some())
        .with_warnings(&report.warnings)
        .with_page(&simulation, page::run)
        .with_exports(Some(simulation.clone())))
}
