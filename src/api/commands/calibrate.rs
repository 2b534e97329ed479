//! `dryfit calibrate`

use std::path::{Path, PathBuf};

use serde::Serialize;

use super::Command;
use crate::api::view::{Align, Page, Table};
use crate::api::{Call, Parameter, Response, Role};
use crate::cluster::Evidence;
use crate::error::{Result, ensure, error};
use crate::files::{FORMAT, Sink};
use crate::planning::calibration::{
    Comparison, Errors, Fitted, Moved, calibrate_device, calibrate_runtime, is_run_table,
};
use crate::units::show;

pub const COMMAND: Command = Command {
    name: "calibrate",
    about: "Fit a device to your measured kernel times, or a runtime to your measured runs",
    examples: EXAMPLES,
    parameters,
    act,
};

const EXAMPLES: &str = "Examples:
  dryfit calibrate matmul.csv conv.csv --cluster rtx-4090 --runtime compiled \\
      -o mine.toml
  dryfit calibrate trace.json.gz --cluster a100-sxm-80gb -o mine.toml
  dryfit calibrate profile.json --model model.onnx --cluster host -o mine.toml
  dryfit calibrate runs.csv --runtime vllm -o my-vllm.toml";

const FLAGS: &[&str] = &[
    "cluster",
    "network",
    "runtime",
    "launch-time",
    "batch",
    "seq",
    "dim",
    "shape",
    "tp",
    "pp",
    "ep",
    "precision",
    "weight-precision",
    "kv-precision",
    "step-tokens",
    "step-sequences",
    "memory-fraction",
];

fn parameters() -> Vec<Parameter> {
    let own = [
        Parameter::operand(
            "files",
            "FILE",
            "Kernel tables with `seconds`, PyTorch profiler traces, onnxruntime profiles, tables of whole runs, or results of `vllm bench serve`",
        )
        .repeated(),
        Parameter::option(
            "model",
            "MODEL",
            "The model that was measured: one for each onnxruntime profile, in order, since those omit shapes; or that of a vLLM benchmark",
        )
        .repeated()
        .under("Sizes"),
        Parameter::switch("fresh", "Start from the data sheet, not from earlier fits").under("Cluster"),
        Parameter::option("fit", "KEY,…", "When fitting to whole runs, change only these keys of the runtime's profile")
            .repeated()
            .under("Runtime"),
        Parameter {
            short: Some('o'),
            role: Role::Output,
            ..Parameter::option("output", "FILE", "The file to write")
                .required()
                .under("Output")
        },
        Parameter::switch("force", "Replace that file if it exists").under("Output"),
    ];
    Parameter::settings(|name| FLAGS.contains(&name))
        .map(|flag| match flag.name {
            "cluster" => flag.with_help("The device to start from: a name, host, or a cluster file"),
            _ => flag,
        })
        .chain(own)
        .collect()
}

#[derive(Serialize)]
struct FitReport<'a> {
    format: u64,
    name: &'a str,
    file: String,
    moved: &'a [Moved],
    errors: &'a [Comparison],
    warnings: &'a [String],
}

fn act(call: Call<'_>) -> Result<Response> {
    call.refuse_files_in_memory()?;
    let Call { arguments, outputs, .. } = call;
    let settings = arguments.settings()?;
    let paths: Vec<PathBuf> = arguments.paths("files").map(Path::to_owned).collect();
    let models: Vec<String> = arguments.texts("model").map(String::from).collect();
    let output = arguments.path("output");
    outputs.check(&[output.to_owned()])?;
    if output.is_file() && !arguments.has("force") {
        return Err(error!(
            "this file exists",
            help("choose another path, or replace it with --force")
        )
        .at(output.display()));
    }

    let mut keys = Vec::new();
    for list in arguments.texts("fit") {
        keys.extend(list.split(',').map(str::to_owned));
    }
    // With no device to fit, what is wrong with a file is what is wrong with it as a table of runs.
    let names_only_a_runtime = settings.runtime.is_some() && settings.cluster.is_none();
    let Fitted {
        name,
        text,
        moved,
        errors,
        warnings,
    } = &if names_only_a_runtime || paths.iter().any(|path| is_run_table(path)) {
        ensure!(
            models.len() <= 1 && !arguments.has("fresh"),
            "--fresh and several of --model are for fitting a device",
            help("drop them")
        );
        calibrate_runtime(&paths, models.first().map(String::as_str), &settings, &keys)?
    } else {
        ensure!(
            keys.is_empty(),
            "--fit is for tables of whole runs",
            help("drop it, or give a table with `model` and `step_seconds`")
        );
        ensure!(
            settings.cluster.is_some(),
            "there is no device to start from",
            help("name the nearest one with --cluster, or `host`")
        );
        let evidence = if arguments.has("fresh") {
            Evidence::None
        } else {
            Evidence::All
        };
        calibrate_device(&paths, &models, &settings, evidence)?
    };

    outputs.write(output, &mut |out| out.write_all(text.as_bytes()))?;
    let report = FitReport {
        format: FORMAT,
        name,
        file: output.display().to_string(),
        moved,
        errors,
        warnings,
    };
    Ok(Response::ready(&report, draw(&report))?.with_warnings(warnings))
}

fn columns(first: &str, rest: &[&str]) -> Table {
    let figures = rest.iter().map(|&title| (title, Align::Right));
    Table::new(&[(first, Align::Left)].into_iter().chain(figures).collect::<Vec<_>>())
}

pub(super) fn moved_table(all: &[Moved]) -> Table {
    let mut moved = columns("Constant", &["Before", "After", "Change"]);
    for Moved { name, before, after } in all {
        let change = if *before > 0.0 {
            format!("{:+.0}%", 100.0 * (after / before - 1.0))
        } else {
            "new".to_owned()
        };
        moved.row([
            (*name).to_owned(),
            show::rounded(*before),
            show::rounded(*after),
            change,
        ]);
    }
    moved
}

fn draw(report: &FitReport<'_>) -> String {
    let mut page = Page::default();
    page.title(&format!("Fitted {}, and wrote {}", report.name, report.file));
    page.table(moved_table(report.moved));
    let mut errors = columns("Error", &["Rows", "Median before", "after", "p90 before", "after"]);
    for Comparison { kind, before, after } in report.errors {
        let both = |of: fn(&Errors) -> f64| [before, after].map(|errors| show::percent(of(errors)));
        let figures = [both(|errors| errors.median_error), both(|errors| errors.p90_error)].concat();
        errors.row(
            [kind.clone(), show::grouped(after.rows as u64)]
                .into_iter()
                .chain(figures),
        );
    }
    page.table(errors);
    page.note(
        "These errors are on the rows that were fitted. Constants that the rows say nothing about are unchanged.",
    );
    page.finish()
}
