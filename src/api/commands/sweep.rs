//! `dryfit sweep`

use std::sync::Arc;

use super::Command;
use super::sweep_json::PackedReports;
use crate::api::{Call, Parameter, Response, view};
use crate::error::{Located, Result, error};
use crate::export::page;
use crate::files::csv_line;
use crate::report::{Report, ServingReport, ServingSweep, SweepReport};
use crate::serving::{Options, Service};
use crate::{Scenario, Sweep};

pub const COMMAND: Command = Command {
    name: "sweep",
    about: "Try every combination of some flags, and mark the best",
    examples: EXAMPLES,
    parameters,
    act,
};

const EXAMPLES: &str = "Examples:
  dryfit sweep model.onnx --precision fp16 \\
      --vary cluster=t4,l4,a10g --vary batch=1..256x4
  dryfit sweep llama-3-8b --cluster l40s --batch max \\
      --vary weight-precision=none,int8,int4
  dryfit sweep model.onnx --cluster l4 \\
      --vary dim.sequence=128..4096+128 --csv --shard 3/8";

type Column = (&'static str, fn(&Report) -> Option<f64>);

const FIGURES: &[Column] = &[
    ("step_seconds", |report| Some(report.step_seconds)),
    ("step_low_seconds", |report| Some(report.step_low_seconds)),
    ("step_high_seconds", |report| Some(report.step_high_seconds)),
    ("first_token_seconds", |report| report.first_token_seconds),
    ("per_token_seconds", |report| report.per_token_seconds),
    ("samples_per_second", |report| report.samples_per_second),
    ("tokens_per_second", |report| report.tokens_per_second),
    ("dollars_per_hour", |report| report.dollars_per_hour),
    ("dollars_per_step", |report| report.dollars_per_step),
    ("peak_bytes", |report| Some(report.fullest_device()?.peak_bytes as f64)),
    ("required_bytes", |report| {
        Some(report.fullest_device()?.required_bytes as f64)
    }),
    ("capacity_bytes", |report| {
        Some(report.fullest_device()?.capacity_bytes? as f64)
    }),
];

fn parameters() -> Vec<Parameter> {
    let vary = Parameter::option(
        "vary",
        "FLAG=A,B",
        "Try each value of a flag, `model` or `dim.NAME`; 1..8, 8..64+8 and 1..256x2 are ranges",
    );
    let shard = Parameter::option("shard", "I/N", "Do only the Ith of N parts, counting from 1");
    let csv = Parameter::text_style("csv", "Print one CSV row for each combination");
    [vary.required().repeated(), shard]
        .into_iter()
        .map(|flag| flag.under("Sweep"))
        .chain(Parameter::settings(|_| true))
        .chain(
            Service::FLAGS
                .iter()
                .map(|flag| Parameter::of(flag).under("A server, as in `dryfit serving`")),
        )
        .chain([Parameter::MODEL_OR_RECIPE, csv, Parameter::HTML])
        .collect()
}

fn sweep(call: &Call<'_>, base: Scenario) -> Result<Sweep> {
    let mut sweep = Sweep::new(base);
    for text in call.arguments.texts("vary") {
        sweep = sweep.vary_as_typed(&text).at(|| "--vary")?;
    }
    match call.arguments.parse("shard", parse_shard)? {
        Some((number, count)) => sweep.shard(number, count).at(|| "--shard"),
        None => Ok(sweep),
    }
}

fn act(call: Call<'_>) -> Result<Response> {
    let given = sweep(&call, call.scenario()?)?;
    if given.varies_a_server() || call.server_options()? != Options::default() {
        let start = call.start(given.aim(true))?;
        let sweep = sweep(&call, start.scenario.clone())?;
        let mut swept = call.monitor.watch("servers", |watch| {
            call.simulator.sweep_servers(&sweep, &start.options, watch)
        })?;
        for result in &mut swept.results {
            result
                .report
                .iter_mut()
                .for_each(|report| start.finish_serving(call.simulator, &result.args, report));
        }
        let swept = Arc::new(swept);
        let draw = if call.arguments.has("csv") {
            serving_csv
        } else {
            view::serving_sweep
        };
        let reports = swept.results.iter().filter_map(|result| result.report.as_ref());
        return Ok(Response::of(&swept, draw)
            .with_warnings(view::distinct(reports.flat_map(|report| &report.warnings)))
            .interrupted_if(swept.interrupted)
            .with_page(&swept, page::serving_sweep));
    }
    let reports = PackedReports::default();
    let swept = call.monitor.watch("combinations", |watch| {
        call.simulator
            .sweep_watched(&given, watch, &|index, report| reports.add(index, report))
    });
    let swept = Arc::new(swept?);
    let draw = if call.arguments.has("csv") { csv } else { view::sweep };
    Ok(Response::of(&swept, draw)
        .with_json(&swept, move |swept, out| reports.write_json(swept, out))
        .with_warnings(view::distinct(swept.reports().flat_map(|report| &report.warnings)))
        .interrupted_if(swept.interrupted)
        .with_page(&swept, page::sweep))
}

fn parse_shard(text: &str) -> Result<(u64, u64)> {
    let numbers = text
        .split_once('/')
        .and_then(|(number, count)| number.trim().parse().ok().zip(count.trim().parse().ok()));
    numbers.ok_or_else(|| {
        error!(
            "`{text}` is not a shard",
            help("write its number and the count of shards, as in 3/8")
        )
    })
}

fn csv(swept: &SweepReport) -> String {
    let titles = ["index"]
        .into_iter()
        .chain(swept.varied.iter().map(String::as_str))
        .chain(["fits", "frontier"]);
    let mut text = csv_line(
        titles
            .chain(FIGURES.iter().map(|&(title, _)| title))
            .chain(["guesses", "error", "command"]),
    );
    for result in &swept.results {
        let report = result.report.as_ref();
        let mut cells = vec![Some(result.index.to_string())];
        cells.extend(result.values.iter().cloned().map(Some));
        cells.extend([
            report.map(|report| report.fits.to_string()),
            Some(result.frontier.to_string()),
        ]);
        cells.extend(
            FIGURES
                .iter()
                .map(|(_, figure)| report.and_then(figure).map(|number| number.to_string())),
        );
        let subjects = |report: &Report| {
            report
                .guesses
                .iter()
                .map(|guess| guess.subject.as_str())
                .collect::<Vec<_>>()
                .join("; ")
        };
        cells.extend([
            report.map(subjects),
            result.error.clone(),
            Some(view::command_line("run", &result.args)),
        ]);
        text += &csv_line(cells.into_iter().map(Option::unwrap_or_default));
    }
    text
}

fn serving_csv(swept: &ServingSweep) -> String {
    type Column = (&'static str, fn(&ServingReport) -> Option<f64>);
    let figures: [Column; 9] = [
        ("requests_per_second", |report| Some(report.requests_per_second)),
        ("capacity_requests_per_second", |report| {
            Some(report.capacity_requests_per_second)
        }),
        ("output_tokens_per_second", |report| {
            Some(report.output_tokens_per_second)
        }),
        ("first_token_p50_seconds", |report| {
            Some(report.first_token.as_ref()?.p50_seconds)
        }),
        ("first_token_p90_seconds", |report| {
            Some(report.first_token.as_ref()?.p90_seconds)
        }),
        ("per_token_p50_seconds", |report| {
            Some(report.per_token.as_ref()?.p50_seconds)
        }),
        ("per_token_p90_seconds", |report| {
            Some(report.per_token.as_ref()?.p90_seconds)
        }),
        ("dollars_per_hour", |report| report.dollars_per_hour),
        ("dollars_per_million_output_tokens", |report| {
            report.dollars_per_million_output_tokens
        }),
    ];
    let titles = ["index"]
        .into_iter()
        .chain(swept.varied.iter().map(String::as_str))
        .chain(["meets_limits", "frontier"]);
    let mut text = csv_line(
        titles
            .chain(figures.map(|(title, _)| title))
            .chain(["error", "command"]),
    );
    for result in &swept.results {
        let report = result.report.as_ref();
        let mut cells = vec![Some(result.index.to_string())];
        cells.extend(result.values.iter().cloned().map(Some));
        cells.extend([
            report.map(|report| report.meets_limits.to_string()),
            Some(result.frontier.to_string()),
        ]);
        cells.extend(figures.map(|(_, figure)| report.and_then(figure).map(|number| number.to_string())));
        cells.extend([result.error.clone(), Some(view::command_line("serving", &result.args))]);
        text += &csv_line(cells.into_iter().map(Option::unwrap_or_default));
    }
    text
}
