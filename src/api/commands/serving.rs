//! `dryfit serving`

use std::sync::Arc;

use super::Command;
use crate::api::{Call, Parameter, Response, view};
use crate::error::{ErrorKind, Result, ensure, error};
use crate::export::page;
use crate::recipes::{Aim, Start};
use crate::units::parse_count;
use crate::{Service, ServiceSearch};

pub const COMMAND: Command = Command {
    name: "serving",
    about: "Latency and cost of a model under load, or the cheapest way to serve it",
    examples: EXAMPLES,
    parameters,
    act,
};

const EXAMPLES: &str = "Examples:
  dryfit serving llama-3.1-8b --cluster h100-sxm \\
      --prompt 1024 --output 256 --concurrency 32
  dryfit serving llama-3.1-70b --cluster 16xh100-sxm --tp 4 --requests trace.csv
  dryfit serving llama-3.1-70b --prompt 2048 --output 256 --rate 20 \\
      --first-token-limit 1s --per-token-limit 50ms --cheapest
  dryfit serving --from-command 'vllm serve Qwen/Qwen3-32B -tp 2' \\
      --cluster 2xh100-sxm --concurrency 32 --launch";

fn parameters() -> Vec<Parameter> {
    let search = [
        Parameter::switch(
            "cheapest",
            "Find the cheapest device, count and parallelism for the load, among the --cluster devices [default: every GPU with a price]",
        ),
        Parameter::option("top", "N", "How many plans to list [default: 10]"),
        Parameter::switch("exhaustive", "Simulate every layout, even those that a bound rules out"),
    ];
    Parameter::settings(|name| Service::SCENARIO_FLAGS.contains(&name) || Start::FLAGS.contains(&name))
        .map(|flag| match flag.name {
            "cluster" => flag.repeated(),
            "tp" => flag.with_help("Tensor-parallel size. The remaining devices run more replicas"),
            _ => flag,
        })
        .chain(Service::FLAGS.iter().map(Parameter::of))
        .chain(search.map(|flag| flag.under("Search")))
        .chain([Parameter::MODEL_OR_RECIPE, Parameter::HTML, Parameter::TRACE])
        .collect()
}

fn act(call: Call<'_>) -> Result<Response> {
    if call.arguments.has("cheapest") {
        cheapest(&call, &call.start(Aim::CheapestService)?)
    } else {
        serve(&call, &call.start(Aim::Serve)?)
    }
}

fn serve(call: &Call<'_>, start: &Start) -> Result<Response> {
    let service = &start.service();
    if let Some(flag) = ["top", "exhaustive"].into_iter().find(|flag| call.arguments.has(flag)) {
        return Err(error!("--{flag} is for a search", help("add --cheapest, or drop it")).with_kind(ErrorKind::Usage));
    }
    let clusters = call.arguments.texts("cluster").count();
    ensure!(
        clusters <= 1,
        "--cluster is given {clusters} times",
        help("give one, or add --cheapest to compare them")
    );
    let mut report = call.simulator.serve(service)?;
    let typed = [call.scenario()?.settings.given(), call.server_options()?.given()].concat();
    let idle = call.simulator.idle_server_flags(&typed, service, &report);
    report.warnings.extend(idle);
    start.finish_serving(call.simulator, &service.args(), &mut report);
    let report = Arc::new(report);
    let steps = call
        .arguments
        .has("trace")
        .then(|| call.simulator.trace_service(service))
        .transpose()?;
    Ok(Response::of(&report, view::serving::report)
        .with_warnings(&report.warnings)
        .against_if(!report.meets_limits)
        .with_page(&report, page::serving)
        .with_exports(steps.map(Arc::new)))
}

fn cheapest(call: &Call<'_>, start: &Start) -> Result<Response> {
    ensure!(
        !call.arguments.has("trace"),
        "--trace draws one deployment",
        help("drop --cheapest, and give the plan that it finds")
    );
    let mut search = ServiceSearch::new(start.service()).exhaustive(call.arguments.has("exhaustive"));
    for spec in call.arguments.texts("cluster") {
        search = search.cluster(&spec);
    }
    if let Some(top) = call.arguments.parse("top", parse_count)? {
        search = search.top(top as usize);
    }
    let found = call.monitor.watch("layouts", |watch| {
        call.simulator.cheapest_service_watched(&search, watch)
    });
    let mut found = found?;
    for plan in found.plans.iter_mut().chain(&mut found.best_measured) {
        start.finish_serving(call.simulator, &plan.args, &mut plan.report);
    }
    let found = Arc::new(found);
    Ok(Response::of(&found, view::serving::plans)
        .with_warnings(found.plans.iter().take(1).flat_map(|plan| &plan.report.warnings))
        .against_if(found.plans.is_empty())
        .interrupted_if(found.interrupted)
        .with_page(&found, page::serving_plans))
}
