//! `dryfit kernels`

use serde_json::{Map, Value, json};

use super::Command;
use crate::api::{Call, Parameter, Response};
use crate::cluster::Evidence;
use crate::error::Result;
use crate::files::{FORMAT, csv_line};
use crate::planning::calibration::{Errors, price_table};
use crate::units::show;

pub const COMMAND: Command = Command {
    name: "kernels",
    about: "Predict the time of each kernel in a table",
    examples: EXAMPLES,
    parameters,
    act,
};

const PREDICTED: &str = "predicted_seconds";

const EXAMPLES: &str = "The columns decide the kind of table; docs/calibration.md lists them.

Examples:
  dryfit kernels matmul.csv --cluster h100-sxm
  dryfit kernels collectives.csv --network 400Gbit/s";

const FLAGS: &[&str] = &["cluster", "network", "runtime", "estimator", "launch-time"];

fn parameters() -> Vec<Parameter> {
    let own = [
        Parameter::operand(
            "table",
            "TABLE.csv",
            "A table of matmuls, convolutions, attention, memory-bound ops or collectives",
        ),
        Parameter::switch(
            "uncalibrated",
            "Predict as if neither the device nor its family had been measured",
        )
        .under("Cluster"),
    ];
    Parameter::settings(|name| FLAGS.contains(&name))
        .map(|flag| match flag.name {
            "cluster" => flag.with_help("The device for every row [default: the row's `device`]"),
            _ => flag,
        })
        .chain(own)
        .collect()
}

fn summary(errors: Errors) -> String {
    let [median, mean, p90] = [errors.median_error, errors.mean_error, errors.p90_error].map(show::percent);
    let rows = show::grouped(errors.rows as u64);
    let bias = errors.bias * 100.0;
    format!("error on {rows} rows: median {median}, mean {mean}, p90 {p90}; bias {bias:+.1}%")
}

fn act(call: Call<'_>) -> Result<Response> {
    call.refuse_files_in_memory()?;
    let Call { arguments, .. } = call;
    let evidence = if arguments.has("uncalibrated") {
        Evidence::Strangers
    } else {
        Evidence::All
    };
    let priced = price_table(arguments.path("table"), &arguments.settings()?, evidence)?;
    let table = &priced.table;

    // A prediction from an earlier run is replaced.
    let kept = |cells: Vec<String>| -> Vec<String> {
        cells
            .into_iter()
            .zip(table.columns())
            .filter(|(_, column)| *column != PREDICTED)
            .map(|(cell, _)| cell)
            .collect()
    };
    let titles = kept(table.titles().to_vec());
    let line = |cells: &[String], last: &str| csv_line(cells.iter().map(String::as_str).chain([last]));
    let mut text = line(&titles, PREDICTED);
    let mut rows = Vec::new();
    for (row, seconds) in table.rows().zip(&priced.predicted_seconds) {
        let cells = kept(priced.cells(row));
        text += &line(&cells, &format!("{seconds:.5e}"));
        let typed = |cell: String| cell.parse().map_or(Value::String(cell), Value::Number);
        let mut object: Map<String, Value> = titles.iter().cloned().zip(cells.into_iter().map(typed)).collect();
        object.insert(PREDICTED.to_owned(), json!(seconds));
        rows.push(object);
    }
    let guesses = priced.guesses.clone().into_vec();
    let document = json!({ "format": FORMAT, "rows": rows, "errors": priced.errors, "guesses": guesses });
    Ok(Response::ready(&document, text)?
        .with_warnings(
            guesses
                .iter()
                .map(|guess| format!("{}: {}", guess.subject, guess.message)),
        )
        .with_summary(priced.errors.map(summary)))
}
