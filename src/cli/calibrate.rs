//! `dryfit calibrate`

use std::path::{Path, PathBuf};

use clap::{Arg, ArgAction, ArgMatches, Command, value_parser};
use serde::Serialize;

use super::view::{self, Align, Page, Table};
use super::{Answer, flags, kernels};
use crate::cluster::{Cluster, Evidence};
use crate::error::{Result, ensure, error};
use crate::files::{FORMAT, FileSet, Sink};
use crate::planning::calibration::{
    Comparison, Errors, Fitted, Moved, calibrate_device, calibrate_runtime, is_run_table,
};
use crate::units::show;

const EXAMPLES: &str = "Examples:
  dryfit calibrate matmul.csv conv.csv --cluster rtx-4090 --runtime compiled \\
      -o mine.toml
  dryfit calibrate trace.json.gz --cluster a100-sxm-80gb -o mine.toml
  dryfit calibrate profile.json --model model.onnx --cluster host -o mine.toml
  dryfit calibrate runs.csv --runtime vllm -o my-vllm.toml";

pub fn define(command: Command) -> Command {
    let inputs = Arg::new("files")
        .value_name("FILE")
        .required(true)
        .num_args(1..)
        .value_parser(value_parser!(PathBuf));
    let model = Arg::new("model")
        .long("model")
        .value_name("MODEL")
        .action(ArgAction::Append)
        .help_heading("Sizes");
    let keys = Arg::new("fit")
        .long("fit")
        .value_name("KEY,…")
        .value_delimiter(',')
        .action(ArgAction::Append);
    kernels::with_settings(
        command,
        &[
            "cluster",
            "network",
            "runtime",
            "launch-time",
            "batch",
            "seq",
            "dim",
            "shape",
        ],
    )
    .mut_arg("cluster", |arg| {
        arg.help("The device to start from: a name, host, or a cluster file")
    })
    .arg(
        inputs.help(
            "Kernel tables with `seconds`, PyTorch profiler traces, onnxruntime profiles, or tables of whole runs",
        ),
    )
    .arg(model.help("The model of each onnxruntime profile, in their order, for the shapes that they omit"))
    .arg(flags::switch("fresh", "Start from the data sheet, not from earlier fits").help_heading("Cluster"))
    .arg(
        keys.help("With whole runs: move only these keys of the runtime")
            .help_heading("Runtime"),
    )
    .arg(flags::output("output", "The file to write").short('o').required(true))
    .arg(flags::switch("force", "Replace that file if it exists"))
    .after_help(EXAMPLES)
}

#[derive(Serialize)]
struct Outcome<'a> {
    format: u64,
    name: &'a str,
    file: String,
    moved: &'a [Moved],
    errors: &'a [Comparison],
    warnings: &'a [String],
}

pub fn act(matches: &ArgMatches) -> Result<Answer> {
    let settings = kernels::settings(matches)?;
    let paths: Vec<PathBuf> = matches.get_many("files").into_iter().flatten().cloned().collect();
    let models: Vec<String> = matches.get_many("model").into_iter().flatten().cloned().collect();
    let output = matches.get_one::<PathBuf>("output").cloned().unwrap_or_default();
    let base_files = [
        settings.cluster.as_deref().and_then(Cluster::file_in),
        settings.runtime.as_deref().and_then(crate::runtime::file_in),
    ];
    let others = base_files
        .into_iter()
        .flatten()
        .chain(models.iter().map(Path::new))
        .map(Path::to_owned);
    let mut files = FileSet::open(&others.chain(paths.clone()).collect::<Vec<_>>());
    files.check(std::slice::from_ref(&output))?;
    if output.is_file() && !matches.get_flag("force") {
        return Err(error!(
            "this file exists",
            help("choose another path, or replace it with --force")
        )
        .at(output.display()));
    }

    let keys: Vec<String> = matches.get_many("fit").into_iter().flatten().cloned().collect();
    let Fitted {
        name,
        text,
        moved,
        errors,
        warnings,
    } = &if paths.iter().any(|path| is_run_table(path)) {
        ensure!(
            models.is_empty() && !matches.get_flag("fresh"),
            "--model and --fresh are for fitting a device",
            help("drop them")
        );
        calibrate_runtime(&paths, &settings, &keys)?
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
        let evidence = if matches.get_flag("fresh") {
            Evidence::None
        } else {
            Evidence::All
        };
        calibrate_device(&paths, &models, &settings, evidence)?
    };

    files.write(&output, &mut |out| out.write_all(text.as_bytes()))?;
    files.commit()?;
    warnings.iter().for_each(|warning| view::warn(warning));
    let file = output.display().to_string();
    Answer::of(
        matches,
        &Outcome {
            format: FORMAT,
            name,
            file,
            moved,
            errors,
            warnings,
        },
        draw,
    )
}

fn draw(outcome: &Outcome<'_>) -> String {
    let mut page = Page::default();
    page.title(&format!("Fitted {}, and wrote {}", outcome.name, outcome.file));
    let columns = |first, rest: &[&'static str]| {
        Table::new(
            &[(first, Align::Left)]
                .into_iter()
                .chain(rest.iter().map(|&title| (title, Align::Right)))
                .collect::<Vec<_>>(),
        )
    };
    let mut moved = columns("Constant", &["Before", "After", "Change"]);
    for Moved { name, before, after } in outcome.moved {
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
    page.table(moved);
    let mut errors = columns("Error", &["Rows", "Median before", "after", "p90 before", "after"]);
    for Comparison { kind, before, after } in outcome.errors {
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
