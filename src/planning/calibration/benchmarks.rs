//! The results of `vllm bench serve --save-result`, as runs.

use std::path::Path;

use serde::Deserialize;
use serde_json::Value;

use super::run_table::Run;
use crate::error::{Located, Result, ensure, error};
use crate::evidence::Quantity;
use crate::files;
use crate::scenario::{Scenario, Settings};
use crate::serving::Service;

/// The key that tells such a file from a profile.
const FIRST_TOKEN: &str = "mean_ttft_ms";

#[derive(Deserialize)]
struct Benchmark {
    model_id: Option<String>,
    completed: u64,
    total_input_tokens: u64,
    total_output_tokens: u64,
    /// A number, or `"inf"`.
    #[serde(default)]
    request_rate: Value,
    max_concurrency: Option<u64>,
    burstiness: Option<f64>,
    mean_ttft_ms: f64,
    mean_tpot_ms: Option<f64>,
}

pub fn is_benchmark(path: &Path) -> bool {
    files::read_text(path).is_ok_and(|text| files::is_json(&text) && text.contains(FIRST_TOKEN))
}

/// The file names no device or layout, so `common` gives those. `model` replaces the one that it names.
pub fn read_benchmark(path: &Path, model: Option<&str>, common: &Settings) -> Result<Run> {
    let document = files::read_document(path)?;
    run_of(&document, &path.display().to_string(), model, common).at(|| path.display())
}

fn run_of(document: &Value, place: &str, model: Option<&str>, common: &Settings) -> Result<Run> {
    let result: Benchmark = files::from_json(document)?;
    ensure!(
        result.completed > 0 && result.mean_ttft_ms > 0.0,
        "no request completed",
        help("leave this run out")
    );
    ensure!(
        common.cluster.is_some(),
        "the result names no device",
        help("give --cluster, and --tp as the server had it")
    );
    ensure!(
        result.burstiness.is_none_or(|shape| shape == 1.0),
        "its arrivals were not Poisson",
        help("measure again without --burstiness")
    );
    let model = model
        .or(result.model_id.as_deref())
        .ok_or_else(|| error!("the result names no model", help("give --model")))?;
    let mean = |tokens: u64| (tokens as f64 / result.completed as f64).round();
    let service = Service::new(Scenario {
        settings: common.clone(),
        ..Scenario::new(model)
    })
    .with("prompt", mean(result.total_input_tokens))?
    .with("output", mean(result.total_output_tokens))?;
    let service = match (result.request_rate.as_f64(), result.max_concurrency) {
        (Some(rate), clients) => {
            ensure!(
                clients.is_none(),
                "the run had both a rate and a limit on its clients",
                help("measure with either --request-rate or --max-concurrency")
            );
            service.with("rate", rate)?
        }
        (None, Some(clients)) => service.with("concurrency", clients.min(result.completed))?,
        (None, None) => service.with("arrivals", "burst")?,
    };
    let per_token = result
        .mean_tpot_ms
        .filter(|&ms| ms > 0.0)
        .map(|ms| (Quantity::PerToken, ms / 1e3));
    Ok(Run {
        place: place.to_owned(),
        source: String::new(),
        service: service.with("count", result.completed)?,
        weight: 1.0,
        memory: None,
        did_fit: None,
        measured: [(Quantity::FirstToken, result.mean_ttft_ms / 1e3)]
            .into_iter()
            .chain(per_token)
            .collect(),
    })
}
