//! `dryfit sweep`

use std::sync::atomic::Ordering;

use clap::{Arg, ArgAction, ArgMatches, Command};

use super::view::{self, Progress};
use super::{Answer, flags};
use crate::error::{Located, Result, error};
use crate::export::page;
use crate::files::csv_line;
use crate::report::{Report, SweepReport};
use crate::{Simulator, Sweep};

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

pub fn define(command: Command) -> Command {
    let vary = Arg::new("vary")
        .long("vary")
        .value_name("FLAG=A,B")
        .required(true)
        .action(ArgAction::Append)
        .help("Try each value of a flag, `model` or `dim.NAME`; 1..8, 8..64+8 and 1..256x2 are ranges");
    let shard = Arg::new("shard")
        .long("shard")
        .value_name("I/N")
        .help("Do only the Ith of N parts, counting from 1");
    flags::with_scenario(command.args([vary, shard].map(|arg| arg.help_heading("Sweep"))), |_| {
        true
    })
    .arg(flags::switch("csv", "Print one CSV row for each combination").conflicts_with("json"))
    .arg(flags::html())
    .after_help(EXAMPLES)
}

pub fn act(matches: &ArgMatches) -> Result<Answer> {
    let scenario = flags::scenario(matches)?;
    let files = flags::outputs(matches, flags::PAGE, &scenario)?;
    let mut sweep = Sweep::new(scenario);
    for text in matches.get_many::<String>("vary").into_iter().flatten() {
        sweep = sweep.vary_as_typed(text).at(|| "--vary")?;
    }
    if let Some(text) = matches.get_one::<String>("shard") {
        sweep = parse_shard(text)
            .and_then(|(number, count)| sweep.shard(number, count))
            .at(|| "--shard")?;
    }
    let progress = Progress::new("combinations");
    let advance = |total| {
        if flags::caller_has_left(matches).is_some_and(|has_left| has_left.load(Ordering::Relaxed)) {
            // Nobody waits for the answer any more.
            std::panic::resume_unwind(Box::new(()));
        }
        progress.advance(total);
    };
    let swept = Simulator::new().sweep_with_progress(&sweep, &advance)?;
    drop(progress);
    let answer = Answer::of(matches, &swept, if matches.get_flag("csv") { csv } else { view::sweep })?;
    answer
        .with_warnings(view::distinct(swept.reports().flat_map(|report| &report.warnings)))
        .with_page(matches, files, move || page::sweep(&swept))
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
