//! `dryfit serving`

use clap::{Arg, ArgAction, ArgMatches, Command};

use super::{Answer, flags, view};
use crate::error::{Located, Result, ensure};
use crate::export::page;
use crate::units::parse_count;
use crate::{Service, ServiceSearch, Simulator};

const EXAMPLES: &str = "Examples:
  dryfit serving llama-3.1-8b --cluster h100-sxm \\
      --prompt 1024 --output 256 --concurrency 32
  dryfit serving llama-3.1-70b --cluster 16xh100-sxm --tp 4 --requests trace.csv
  dryfit serving llama-3.1-70b --prompt 2048 --output 256 --rate 20 \\
      --first-token-limit 1s --per-token-limit 50ms --cheapest";

pub fn define(command: Command) -> Command {
    let cheapest = flags::switch(
        "cheapest",
        "Search each --cluster device, count and layout [default: every GPU with a price]",
    );
    let top = Arg::new("top")
        .long("top")
        .value_name("N")
        .requires("cheapest")
        .help("How many plans to list [default: 10]");
    flags::with_scenario(command, |flag| Service::SCENARIO_FLAGS.contains(&flag.name))
        .mut_arg("cluster", |arg| arg.action(ArgAction::Append))
        .mut_arg("tp", |arg| {
            arg.help("Tensor parallelism. The devices that are left hold more replicas")
        })
        .args(Service::FLAGS.iter().map(flags::from_table))
        .args([cheapest, top].map(|arg| arg.help_heading("Search")))
        .arg(flags::html())
        .after_help(EXAMPLES)
}

pub fn act(matches: &ArgMatches) -> Result<Answer> {
    let scenario = flags::scenario(matches)?;
    let files = flags::outputs(matches, flags::PAGE, &scenario)?;
    let mut service = Service::new(scenario);
    flags::each_given(matches, Service::FLAGS, |flag, text| service.options.set(flag, text))?;
    let clusters: Vec<&str> = matches
        .get_many::<String>("cluster")
        .into_iter()
        .flatten()
        .map(String::as_str)
        .collect();
    if matches.get_flag("cheapest") {
        let mut search = clusters
            .into_iter()
            .fold(ServiceSearch::new(service), ServiceSearch::cluster);
        if let Some(top) = matches.get_one::<String>("top") {
            search = search.top(parse_count(top).at(|| "--top")? as usize);
        }
        let answer = Simulator::new().cheapest_service(&search)?;
        return Answer::of(matches, &answer, view::serving::plans)?
            .with_warnings(answer.plans.iter().take(1).flat_map(|plan| &plan.report.warnings))
            .against_if(answer.plans.is_empty())
            .with_page(matches, files, move || page::serving_plans(&answer));
    }
    ensure!(
        clusters.len() <= 1,
        "--cluster is given {} times",
        clusters.len(),
        help("give one, or add --cheapest to compare them")
    );
    let report = Simulator::new().serve(&service)?;
    Answer::of(matches, &report, view::serving::report)?
        .with_warnings(&report.warnings)
        .against_if(!report.meets_limits)
        .with_page(matches, files, move || page::serving(&report))
}
