//! `dryfit inspect`

use std::sync::Arc;

use super::Command;
use crate::api::view::{Align, Page, Table};
use crate::api::{Call, Parameter, Response};
use crate::error::Result;
use crate::report::{Inspection, TensorReport, WorkShare};
use crate::units::show;

pub const COMMAND: Command = Command {
    name: "inspect",
    about: "List a model's inputs, outputs, parameters and FLOPs",
    examples: EXAMPLES,
    parameters,
    act,
};

const EXAMPLES: &str = "Example:
  dryfit inspect model.onnx --batch 8 --tensors";

/// The flags of `run` that need no device.
const FLAGS: &[&str] = &[
    "download",
    "batch",
    "seq",
    "dim",
    "shape",
    "trips",
    "expect",
    "family",
    "images",
    "image-size",
    "audio",
    "fetch",
    "feed",
    "precision",
    "weight-precision",
];
const LISTED_ROWS: usize = 40;
const LISTED_ENDS: usize = 12;

fn parameters() -> Vec<Parameter> {
    let tensors = Parameter::switch("tensors", "List every tensor").under("Output");
    Parameter::settings(|name| FLAGS.contains(&name))
        // With no device, there is no `max`.
        .map(|flag| match flag.name {
            "batch" => flag.with_help("Batch size"),
            "seq" => flag.with_help("Sequence length"),
            _ => flag,
        })
        .chain([Parameter::MODEL, tensors])
        .collect()
}

fn act(call: Call<'_>) -> Result<Response> {
    let scenario = call.start(crate::recipes::Aim::Run)?.scenario;
    let inspection = call.simulator.describe(&scenario, call.arguments.has("tensors"))?;
    let inspection = Arc::new(inspection);
    Ok(Response::of(&inspection, view).with_warnings(&inspection.warnings))
}

fn tensor_table<'a>(title: &str, tensors: impl Iterator<Item = (&'a String, &'a TensorReport)>) -> Table {
    let mut table = Table::new(&[
        (title, Align::Name),
        ("Type", Align::Left),
        ("Shape", Align::Left),
        ("Size", Align::Right),
    ]);
    for (name, tensor) in tensors {
        let shape = format!(
            "{}{}",
            if tensor.dynamic { "up to " } else { "" },
            show::shape(&tensor.shape)
        );
        table.row([name.clone(), tensor.dtype.to_string(), shape, show::bytes(tensor.bytes)]);
    }
    table
}

fn work_table(title: &str, shares: &[WorkShare]) -> Table {
    let total: f64 = shares.iter().map(|share| share.flops).sum::<f64>().max(1.0);
    let numbers = ["Runs", "Parameters", "Work", "Share", "Traffic"].map(|title| (title, Align::Right));
    let mut table = Table::new(&[&[(title, Align::Name)], &numbers[..]].concat());
    for share in shares {
        let name = if share.name.is_empty() {
            "(top level)".to_owned()
        } else {
            share.name.clone()
        };
        let (runs, parameters) = (show::grouped(share.runs), show::count(share.parameters as f64));
        table.row([
            name,
            runs,
            parameters,
            show::flops(share.flops),
            show::percent(share.flops / total),
            show::bytes(share.bytes as u64),
        ]);
    }
    table.at_most(LISTED_ROWS)
}

fn view(inspection: &Inspection) -> String {
    let mut page = Page::default();
    page.title(&format!(
        "{}: {}, {} nodes",
        inspection.model,
        inspection.model_format,
        show::grouped(inspection.node_count)
    ));
    let mut parameters = show::grouped(inspection.parameters);
    if inspection.active_parameters != inspection.parameters {
        parameters += &format!(
            ", of which {} for each token",
            show::grouped(inspection.active_parameters)
        );
    }
    page.fact("Parameters", &parameters);
    page.fact("Weights", &show::bytes(inspection.weight_bytes));
    page.fact(
        "Matmuls",
        &format!("{} in one pass", show::flops(inspection.matmul_flops)),
    );
    let dims: Vec<String> = inspection
        .dims
        .iter()
        .map(|(name, size)| format!("{name}={size}"))
        .collect();
    page.fact("Dimensions", &dims.join(", "));
    for (title, ends) in [("Input", &inspection.inputs), ("Output", &inspection.outputs)] {
        page.table(tensor_table(title, ends.iter().map(|end| (&end.name, &end.tensor))).at_most(LISTED_ENDS));
    }
    page.table(work_table("Op", &inspection.ops));
    if inspection.modules.len() > 1 {
        page.table(work_table("Module", &inspection.modules));
    }
    page.table(tensor_table("Tensor", inspection.tensors.iter().flatten()).with_whole_names());
    page.guesses(&inspection.guesses);
    page.finish()
}
