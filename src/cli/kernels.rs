//! `dryfit kernels`

use std::io::Write;
use std::path::PathBuf;

use clap::{Arg, ArgMatches, Command, value_parser};
use serde_json::{Map, Value, json};

use super::{Answer, flags, view};
use crate::cluster::Evidence;
use crate::error::Result;
use crate::files::{FORMAT, csv_line};
use crate::planning::calibration::price_table;
use crate::scenario::Settings;
use crate::units::show;

const PREDICTED: &str = "predicted_seconds";

const EXAMPLES: &str = "The columns decide the kind of table; docs/calibration.md lists them.

Examples:
  dryfit kernels matmul.csv --cluster h100-sxm
  dryfit kernels collectives.csv --network 400Gbit/s";

/// Adds these flags of `run`.
pub fn with_settings(command: Command, names: &[&str]) -> Command {
    let given = Settings::FLAGS.iter().filter(|flag| names.contains(&flag.name));
    command
        .args_override_self(true)
        .args(given.map(flags::from_table))
        .arg(flags::json())
}

pub fn settings(matches: &ArgMatches) -> Result<Settings> {
    let mut settings = Settings::default();
    flags::each_given(matches, Settings::FLAGS, |flag, text| settings.set(flag, text))?;
    settings.check().map(|()| settings)
}

pub fn define(command: Command) -> Command {
    let table = Arg::new("table")
        .value_name("TABLE.csv")
        .required(true)
        .value_parser(value_parser!(PathBuf));
    let uncalibrated = flags::switch(
        "uncalibrated",
        "Price as if neither the device nor its family had been measured",
    );
    with_settings(command, &["cluster", "network", "runtime", "estimator", "launch-time"])
        .mut_arg("cluster", |arg| {
            arg.help("The device for every row [default: the row's `device`]")
        })
        .arg(table.help("Products, convolutions, attention, memory-bound ops or collectives"))
        .arg(uncalibrated.help_heading("Cluster"))
        .after_help(EXAMPLES)
}

pub fn act(matches: &ArgMatches) -> Result<Answer> {
    let evidence = if matches.get_flag("uncalibrated") {
        Evidence::Strangers
    } else {
        Evidence::All
    };
    let path = matches.get_one::<PathBuf>("table").cloned().unwrap_or_default();
    let priced = price_table(&path, &settings(matches)?, evidence)?;
    let (table, guesses) = (&priced.table, priced.guesses.clone().into_vec());
    guesses
        .iter()
        .for_each(|guess| view::warn(&format!("{}: {}", guess.subject, guess.message)));
    if let Some(errors) = priced.errors {
        let [median, mean, p90] = [errors.median_error, errors.mean_error, errors.p90_error].map(show::percent);
        let (rows, bias) = (show::grouped(errors.rows as u64), errors.bias * 100.0);
        let _ = writeln!(
            std::io::stderr(),
            "error on {rows} rows: median {median}, mean {mean}, p90 {p90}; bias {bias:+.1}%"
        );
    }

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
    let rows = table
        .rows()
        .map(|row| kept(priced.cells(row)))
        .zip(&priced.predicted_seconds);
    if !matches.get_flag("json") {
        let line = |cells: Vec<String>, last: String| csv_line(cells.into_iter().chain([last]));
        let lines = rows.map(|(cells, seconds)| line(cells, format!("{seconds:.5e}")));
        return Ok(Answer::text(
            std::iter::once(line(titles, PREDICTED.to_owned()))
                .chain(lines)
                .collect(),
        ));
    }
    let object = |(cells, seconds): (Vec<String>, &f64)| -> Map<String, Value> {
        let typed = |cell: String| cell.parse().map_or(Value::String(cell), Value::Number);
        titles
            .iter()
            .cloned()
            .zip(cells.into_iter().map(typed))
            .chain([(PREDICTED.to_owned(), json!(seconds))])
            .collect()
    };
    let rows: Vec<_> = rows.map(object).collect();
    Answer::of(
        matches,
        &json!({ "format": FORMAT, "rows": rows, "errors": priced.errors, "guesses": guesses }),
        |_| String::new(),
    )
}
