//! `dryfit sweep`

use std::sync::Arc;

use serde::Serialize;

use super::Command;
use super::sweep_csv::{Tabular, csv};
use super::sweep_json::PackedReports;
use crate::Sweep;
use crate::api::{Call, Parameter, Response, view};
use crate::error::{Located, Result, error};
use crate::export::page;
use crate::report::SweepReport;
use crate::serving::Service;

pub const COMMAND: Command = Command {
    name: "sweep",
    about: "Simulate every combination of some flags, and mark the Pareto frontier",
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

fn parameters() -> Vec<Parameter> {
    let vary = Parameter::option(
        "vary",
        "FLAG=A,B",
        "Try each value of a flag, `model` or `dim.NAME`; 1..8, 8..64+8 and 1..256x2 are ranges",
    );
    let shard = Parameter::option(
        "shard",
        "I/N",
        "Simulate only the Ith of N parts of the sweep, counting from 1",
    );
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

fn sweep(call: &Call<'_>) -> Result<Sweep> {
    let mut sweep = Sweep::new(call.scenario()?).with_options(call.server_options()?);
    for text in call.arguments.texts("vary") {
        sweep = sweep.vary_as_typed(&text).at(|| "--vary")?;
    }
    match call.arguments.parse("shard", parse_shard)? {
        Some((number, count)) => sweep.shard(number, count).at(|| "--shard"),
        None => Ok(sweep),
    }
}

fn act(call: Call<'_>) -> Result<Response> {
    let sweep = sweep(&call)?;
    Ok(simulate(&call, &sweep)?.with_warnings(sweep.warnings()))
}

fn simulate(call: &Call<'_>, sweep: &Sweep) -> Result<Response> {
    if sweep.serves() {
        let swept = call.monitor.watch("servers", |watch| {
            call.simulator.sweep_watched(sweep, watch, &|_, _| {})
        });
        return Ok(respond(
            call,
            &Arc::new(swept?),
            view::serving_sweep,
            page::serving_sweep,
        ));
    }
    let reports = PackedReports::default();
    let swept = call.monitor.watch("combinations", |watch| {
        call.simulator
            .sweep_watched(sweep, watch, &|index, report| reports.add(index, report))
    });
    let swept = Arc::new(swept?);
    Ok(respond(call, &swept, view::sweep, page::sweep)
        .with_json(&swept, move |swept, out| reports.write_json(swept, out)))
}

fn respond<R: Tabular + Serialize + Send + Sync>(
    call: &Call<'_>,
    swept: &Arc<SweepReport<R>>,
    text: fn(&SweepReport<R>) -> String,
    page: fn(&SweepReport<R>) -> page::Page,
) -> Response {
    Response::of(swept, if call.arguments.has("csv") { csv } else { text })
        .with_warnings(swept.warnings())
        .interrupted_if(swept.interrupted)
        .with_page(swept, page)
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
