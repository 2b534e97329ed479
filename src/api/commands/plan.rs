//! `dryfit plan`

use std::sync::Arc;

use super::Command;
use crate::Search;
use crate::api::{Call, Parameter, Response, view};
use crate::error::Result;
use crate::export::page;
use crate::recipes::{Aim, Start};
use crate::units::{Share, parse_count};

pub const COMMAND: Command = Command {
    name: "plan",
    about: "Search for the fastest or cheapest parallel plan",
    examples: EXAMPLES,
    parameters,
    act,
};

const EXAMPLES: &str = "Examples:
  dryfit plan gpt3-175b --train --seq 2048 --global-batch 1536 \\
      --cluster 512xa100-sxm-80gb
  dryfit plan llama-3-8b --train --seq 8192 --global-batch 128 \\
      --objective cost --cluster 16xh100-sxm --cluster 32xa100-sxm-80gb";

/// The flags of `run` that a search does not take.
const FLAGS_OF_ONE_RUN: &[&str] = &[
    "iterations",
    "inputs",
    "fail-at",
    "fail-iteration",
    "fail-when",
    "nodes",
];

fn parameters() -> Vec<Parameter> {
    let own = [
        Parameter::option("objective", "time|cost", "What to rank plans by [default: time]"),
        Parameter::option("top", "N", "How many plans to list [default: 5]"),
        Parameter::option(
            "margin",
            "SHARE",
            "The share of each device's memory that a plan must leave free [default: 5%]",
        ),
        Parameter::switch("exhaustive", "Simulate every plan, with no pruning"),
    ];
    let settings = Parameter::settings(|name| !FLAGS_OF_ONE_RUN.contains(&name)).map(|flag| match flag.name {
        "cluster" => flag
            .repeated()
            .with_help("A cluster to choose from, as in 64xh100-sxm; may be repeated"),
        _ => flag,
    });
    own.into_iter()
        .map(|flag| flag.under("Search"))
        .chain(settings)
        .chain([Parameter::MODEL_OR_RECIPE, Parameter::HTML])
        .collect()
}

fn search(call: &Call<'_>, start: &Start) -> Result<Search> {
    let arguments = call.arguments;
    let mut search = Search::new(start.scenario.clone()).exhaustive(arguments.has("exhaustive"));
    for spec in arguments.texts("cluster") {
        search = search.cluster(&start.cluster(call.simulator, &spec)?);
    }
    if let Some(objective) = arguments.parse("objective", str::parse)? {
        search = search.objective(objective);
    }
    if let Some(top) = arguments.parse("top", parse_count)? {
        search = search.top(top as usize);
    }
    if let Some(Share(margin)) = arguments.parse("margin", str::parse)? {
        search = search.margin(margin);
    }
    Ok(search)
}

fn act(call: Call<'_>) -> Result<Response> {
    let start = call.start(Aim::BestPlan)?;
    let search = search(&call, &start)?;
    let found = call
        .monitor
        .watch("plans", |watch| call.simulator.search_watched(&search, watch));
    let mut found = found?;
    for plan in found
        .plans
        .iter_mut()
        .chain(&mut found.other_clusters)
        .chain(&mut found.best_measured)
    {
        start.finish(call.simulator, &plan.args, &mut plan.report);
    }
    let found = Arc::new(found);
    Ok(Response::of(&found, view::search)
        .with_warnings(found.plans.iter().take(1).flat_map(|plan| &plan.report.warnings))
        .against_if(found.plans.is_empty())
        .interrupted_if(found.interrupted)
        .with_page(&found, page::plan))
}
