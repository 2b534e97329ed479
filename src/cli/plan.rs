//! `dryfit plan`

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use clap::{Arg, ArgAction, ArgMatches, Command};

use super::view::{self, Progress};
use super::{Answer, flags};
use crate::error::{Located, Result};
use crate::export::page;
use crate::planning::search::Watch;
use crate::scenario::Flag;
use crate::units::{Share, parse_count};
use crate::{Search, Simulator};

/// The flags of `run` that a search does not take.
const FLAGS_OF_ONE_RUN: &[&str] = &[
    "iterations",
    "inputs",
    "fail-at",
    "fail-iteration",
    "fail-when",
    "nodes",
];

const EXAMPLES: &str = "Examples:
  dryfit plan gpt3-175b --train --seq 2048 --global-batch 1536 \\
      --cluster 512xa100-sxm-80gb
  dryfit plan llama-3-8b --train --seq 8192 --global-batch 128 \\
      --objective cost --cluster 16xh100-sxm --cluster 32xa100-sxm-80gb";

pub fn define(command: Command) -> Command {
    let option = |name: &'static str, value: &'static str, help: &'static str| {
        Arg::new(name).long(name).value_name(value).help(help)
    };
    let own = [
        option("objective", "time|cost", "What to rank plans by [default: time]"),
        option("top", "N", "How many plans to list [default: 5]"),
        option(
            "margin",
            "SHARE",
            "The part of each device's memory that a plan must leave free [default: 5%]",
        ),
        flags::switch("exhaustive", "Simulate every plan, with no pruning"),
    ];
    let applies = |flag: &Flag| !FLAGS_OF_ONE_RUN.contains(&flag.name);
    flags::with_scenario(command.args(own.map(|arg| arg.help_heading("Search"))), applies)
        .mut_arg("cluster", |arg| {
            arg.action(ArgAction::Append)
                .help("A cluster to choose from, as in 64xh100-sxm; may be repeated")
        })
        .arg(flags::html())
        .after_help(EXAMPLES)
}

fn search(matches: &ArgMatches, scenario: crate::Scenario) -> Result<Search> {
    let text = |name: &str| matches.get_one::<String>(name);
    let mut search = Search::new(scenario).exhaustive(matches.get_flag("exhaustive"));
    for spec in matches.get_many::<String>("cluster").into_iter().flatten() {
        search = search.cluster(spec);
    }
    if let Some(objective) = text("objective") {
        search = search.objective(objective.parse().at(|| "--objective")?);
    }
    if let Some(top) = text("top") {
        search = search.top(parse_count(top).at(|| "--top")? as usize);
    }
    if let Some(margin) = text("margin") {
        search = search.margin(margin.parse::<Share>().at(|| "--margin")?.0);
    }
    Ok(search)
}

/// The first Ctrl-C ends the search with what it has, and a second one the process.
fn set_by_interrupt() -> Arc<AtomicBool> {
    let stop = Arc::new(AtomicBool::new(false));
    let flag = stop.clone();
    super::signals::handle(move || !flag.swap(true, Ordering::Relaxed));
    stop
}

pub fn act(matches: &ArgMatches) -> Result<Answer> {
    let scenario = flags::scenario(matches)?;
    let files = flags::outputs(matches, flags::PAGE, &scenario)?;
    // A calling program keeps its own signals.
    let (search, stop) = (
        search(matches, scenario)?,
        flags::caller_has_left(matches)
            .cloned()
            .unwrap_or_else(set_by_interrupt),
    );
    let progress = Progress::new("plans");
    let found = Simulator::new().search_watched(
        &search,
        &Watch {
            advance: &|total| progress.advance(total),
            stop: &stop,
        },
    )?;
    drop(progress);
    let warnings = found.plans.iter().take(1).flat_map(|plan| &plan.report.warnings);
    Answer::of(matches, &found, view::search)?
        .with_warnings(warnings)
        .against_if(found.plans.is_empty())
        .with_page(matches, files, move || page::plan(&found))
}
