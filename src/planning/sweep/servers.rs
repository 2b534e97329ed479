//! A sweep whose combinations are servers under load: the curve of throughput against latency.

use rayon::prelude::*;

use super::{Sweep, frontier};
use crate::error::Result;
use crate::planning::Watch;
use crate::report::{FormatVersion, ServingSweep, ServingSweepResult};
use crate::serving::{Options, Service};
use crate::simulator::Simulator;

impl Sweep {
    /// It varies a flag that only a server has.
    pub(crate) fn varies_a_server(&self) -> bool {
        self.axes.iter().any(|axis| axis.is_for_servers())
    }

    fn service_at(&self, index: u64, options: &Options) -> Result<Service> {
        let values = self.values_at(index);
        let mut service = Service {
            scenario: self.scenario_with(&values)?,
            options: options.clone(),
        };
        self.axes
            .iter()
            .zip(values)
            .try_for_each(|(axis, value)| axis.apply_to_server(value, &mut service.options))?;
        Ok(service)
    }
}

impl Simulator {
    /// Once stopped, it gives the combinations that are done.
    pub(crate) fn sweep_servers(&self, sweep: &Sweep, options: &Options, watch: &Watch<'_>) -> Result<ServingSweep> {
        let (combinations, indices) = sweep.indices()?;
        self.check_values(sweep)?;
        let services = indices
            .iter()
            .map(|&index| Ok((index, sweep.service_at(index, options)?)));
        let services: Vec<(u64, Service)> = services.collect::<Result<_>>()?;
        let serve = |(index, service): &(u64, Service)| {
            let served = self.serve(service);
            (watch.advance)(indices.len());
            ServingSweepResult {
                index: *index,
                values: sweep.values_at(*index).into_iter().map(str::to_owned).collect(),
                args: service.args(),
                group: sweep.group_at(*index),
                frontier: false,
                error: served
                    .as_ref()
                    .err()
                    .map(|error| error.to_string().replace("\n  help: ", "; ")),
                report: served.ok(),
            }
        };
        let mut results: Vec<_> = services.par_iter().filter(|_| !watch.is_stopped()).map(serve).collect();
        // One complaint about every combination is not about the varied flags.
        if results.len() > 1
            && results
                .iter()
                .all(|result| result.error.is_some() && result.error == results[0].error)
        {
            self.serve(&services[0].1)?;
        }
        mark_frontiers(&mut results);
        Ok(ServingSweep {
            format: FormatVersion::default(),
            varied: sweep.varied(),
            combinations,
            interrupted: watch.is_stopped(),
            results,
        })
    }
}

fn mark_frontiers(results: &mut [ServingSweepResult]) {
    for group in crate::names::distinct(results.iter().map(|result| result.group)) {
        let point = |result: &ServingSweepResult| {
            let report = result
                .report
                .as_ref()
                .filter(|report| report.meets_limits && result.group == group)?;
            let [first_token, per_token] = report.limited_latencies();
            let cost = report
                .dollars_per_million_requests
                .unwrap_or(report.devices as f64 / report.requests_per_second);
            Some((per_token.or(first_token)?, cost))
        };
        let (positions, points): (Vec<usize>, Vec<_>) = results
            .iter()
            .enumerate()
            .filter_map(|(position, result)| Some((position, point(result)?)))
            .unzip();
        for (position, is_on) in positions.into_iter().zip(frontier::unbeaten(&points)) {
            results[position].frontier = is_on;
        }
    }
}
