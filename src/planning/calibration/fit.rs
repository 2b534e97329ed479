//! Robust least squares over positive, bounded parameters: MINPACK's Levenberg-Marquardt on their logarithms.

use rayon::prelude::*;
use rmpfit::{MPConfig, MPError, MPFitter, MPPar, MPResult, MPSide};

use crate::error::{Error, Result, ensure, error};

/// Residuals below this count as squares, and larger ones by their size, so that an outlier cannot drag the fit.
const ROBUST_SCALE: f64 = 0.08;
/// The step of the numeric derivative: wide enough to see over kinks and over whole picoseconds.
const PROBE: f64 = 0.01;
/// The cost of moving a parameter by a factor of e: this much, and this much again for each residual that it touches.
const PULL: (f64, f64) = (0.2, 0.002);
const MOST_ROUNDS: usize = 60;
/// A round that gains less than this share of the loss is the last.
const LEAST_GAIN: f64 = 1e-4;

#[derive(Debug, Clone, PartialEq)]
pub struct Parameter {
    pub name: &'static str,
    pub start: f64,
    /// Above zero.
    pub low: f64,
    pub high: f64,
}

#[derive(Debug, Clone, PartialEq)]
pub struct Fit {
    pub values: Vec<f64>,
    /// Whether the residuals depend on each parameter enough to tell its value. The others keep their start.
    pub informed: Vec<bool>,
}

/// To three digits, as values are stored.
pub fn rounded(number: f64) -> f64 {
    format!("{number:.2e}").parse().unwrap_or(number)
}

/// Finds the values that bring `residuals`, usually `ln(predicted / measured)`, nearest to zero. Scaling a residual
/// weighs it. The answer is the same at any thread count.
pub fn fit(parameters: &[Parameter], residuals: impl Fn(&[f64]) -> Result<Vec<f64>> + Sync) -> Result<Fit> {
    solve(parameters, residuals, true)
}

/// Likewise, but a parameter that the residuals say little about moves as far as they take it.
pub fn fit_all(parameters: &[Parameter], residuals: impl Fn(&[f64]) -> Result<Vec<f64>> + Sync) -> Result<Fit> {
    solve(parameters, residuals, false)
}

fn solve(
    parameters: &[Parameter],
    residuals: impl Fn(&[f64]) -> Result<Vec<f64>> + Sync,
    is_wary: bool,
) -> Result<Fit> {
    let start: Vec<f64> = parameters
        .iter()
        .map(|each| each.start.clamp(each.low, each.high).ln())
        .collect();
    let mut problem = Problem {
        parameters,
        residuals,
        start: &start,
        pulls: Vec::new(),
    };
    let (mut logs, mut free) = (start.clone(), (0..start.len()).collect::<Vec<_>>());
    let slopes = problem.slopes(&logs, &problem.at(&logs)?, &free)?;
    let touched: Vec<usize> = slopes
        .iter()
        .map(|slopes| slopes.iter().filter(|&&slope| slope != 0.0).count())
        .collect();
    problem.pulls = touched.iter().map(|&rows| PULL.0 + PULL.1 * rows as f64).collect();
    free.retain(|&index| touched[index] > 0);
    problem.descend(&mut logs, &free)?;
    let tried = free.len();
    if is_wary {
        free = problem.informed(&logs, free)?;
    }
    if free.len() < tried {
        logs = (0..logs.len())
            .map(|index| {
                if free.contains(&index) {
                    logs[index]
                } else {
                    start[index]
                }
            })
            .collect();
        problem.descend(&mut logs, &free)?;
    }
    let informed: Vec<bool> = (0..logs.len()).map(|index| free.contains(&index)).collect();
    let value = |index: usize| {
        if informed[index] {
            logs[index].exp()
        } else {
            parameters[index].start
        }
    };
    Ok(Fit {
        values: (0..logs.len()).map(value).collect(),
        informed,
    })
}

struct Problem<'a, R> {
    parameters: &'a [Parameter],
    residuals: R,
    start: &'a [f64],
    pulls: Vec<f64>,
}

impl<R: Fn(&[f64]) -> Result<Vec<f64>> + Sync> Problem<'_, R> {
    fn at(&self, logs: &[f64]) -> Result<Vec<f64>> {
        let residuals = (self.residuals)(&logs.iter().map(|log| log.exp()).collect::<Vec<_>>())?;
        ensure!(
            residuals.iter().all(|residual| residual.is_finite()),
            "a prediction is zero or without bound",
            help("check the sizes")
        );
        Ok(residuals)
    }

    fn bounded(&self, index: usize, log: f64) -> f64 {
        log.clamp(self.parameters[index].low.ln(), self.parameters[index].high.ln())
    }

    /// The slope of every residual, for each free parameter.
    fn slopes(&self, logs: &[f64], residuals: &[f64], free: &[usize]) -> Result<Vec<Vec<f64>>> {
        let along = |&index: &usize| {
            let step = if self.bounded(index, logs[index] + PROBE) < logs[index] + PROBE {
                -PROBE
            } else {
                PROBE
            };
            let mut probed = logs.to_vec();
            probed[index] += step;
            Ok(self
                .at(&probed)?
                .iter()
                .zip(residuals)
                .map(|(moved, here)| (moved - here) / step)
                .collect())
        };
        free.par_iter().map(along).collect::<Vec<_>>().into_iter().collect()
    }

    /// The parameters that fully decide half a residual's worth, or less where there are few.
    fn informed(&self, logs: &[f64], free: Vec<usize>) -> Result<Vec<usize>> {
        let residuals = self.at(logs)?;
        let least = (residuals.len() as f64 / 200.0).min(0.5);
        let slopes = self.slopes(logs, &residuals, &free)?;
        let is_informed = |slopes: &[f64]| slopes.iter().map(|slope| slope * slope).sum::<f64>() > least;
        Ok(free
            .into_iter()
            .zip(slopes)
            .filter(|(_, slopes)| is_informed(slopes))
            .map(|(index, _)| index)
            .collect())
    }

    fn descend(&self, logs: &mut [f64], free: &[usize]) -> Result<()> {
        if free.is_empty() {
            return Ok(());
        }
        let bounds = |(index, parameter): (usize, &Parameter)| MPPar {
            fixed: !free.contains(&index),
            limited_low: true,
            limited_up: true,
            limit_low: parameter.low.ln(),
            limit_up: parameter.high.ln(),
            side: MPSide::User,
            ..MPPar::new()
        };
        let mut descent = Descent {
            problem: self,
            free,
            rows: self.at(logs)?.len(),
            bounds: self.parameters.iter().enumerate().map(bounds).collect(),
            config: MPConfig {
                ftol: LEAST_GAIN,
                max_iter: MOST_ROUNDS,
                ..MPConfig::new()
            },
            failure: None,
        };
        let outcome = descent.mpfit(logs).map(drop);
        outcome.map_err(|cause| descent.failure.unwrap_or_else(|| error!("the fit failed: {cause}")))
    }
}

/// A residual whose square is its robust loss, and the slope of that.
fn softened(residual: f64) -> (f64, f64) {
    let size = residual.hypot(ROBUST_SCALE);
    let root = (size + ROBUST_SCALE).sqrt();
    (residual / root, root / (2.0 * size))
}

/// The problem as the solver sees it: the softened residuals, and then the pull on each parameter.
struct Descent<'a, R> {
    problem: &'a Problem<'a, R>,
    free: &'a [usize],
    rows: usize,
    bounds: Vec<MPPar>,
    config: MPConfig,
    failure: Option<Error>,
}

impl<R: Fn(&[f64]) -> Result<Vec<f64>> + Sync> Descent<'_, R> {
    fn keeping_failure<T>(&mut self, result: Result<T>) -> MPResult<T> {
        result.map_err(|error| {
            self.failure = Some(error);
            MPError::Eval
        })
    }

    /// Returns the plain residuals.
    fn fill(&mut self, logs: &[f64], deviates: &mut [f64]) -> MPResult<Vec<f64>> {
        let Problem { start, pulls, .. } = self.problem;
        let residuals = self.keeping_failure(self.problem.at(logs))?;
        let pulled = (0..logs.len()).map(|index| pulls[index].sqrt() * (logs[index] - start[index]));
        let all = residuals.iter().map(|&residual| softened(residual).0).chain(pulled);
        deviates.iter_mut().zip(all).for_each(|(deviate, own)| *deviate = own);
        Ok(residuals)
    }
}

impl<R: Fn(&[f64]) -> Result<Vec<f64>> + Sync> MPFitter for Descent<'_, R> {
    fn eval(&mut self, logs: &[f64], deviates: &mut [f64]) -> MPResult<()> {
        self.fill(logs, deviates).map(drop)
    }

    fn number_of_points(&self) -> usize {
        self.rows + self.bounds.len()
    }

    fn config(&self) -> &MPConfig {
        &self.config
    }

    fn parameters(&self) -> &[MPPar] {
        &self.bounds
    }

    /// The solver's own differences would take one parameter after another, on one thread.
    fn jacobian(&mut self, logs: &[f64], deviates: &mut [f64], columns: &mut [Option<Vec<f64>>]) -> MPResult<()> {
        let residuals = self.fill(logs, deviates)?;
        let slopes = self.keeping_failure(self.problem.slopes(logs, &residuals, self.free))?;
        for (&index, slopes) in self.free.iter().zip(slopes) {
            let chained = slopes
                .iter()
                .zip(&residuals)
                .map(|(slope, &residual)| slope * softened(residual).1);
            let pulled = (0..logs.len()).map(|other| {
                if other == index {
                    self.problem.pulls[index].sqrt()
                } else {
                    0.0
                }
            });
            columns[index] = Some(chained.chain(pulled).collect());
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Times of `3 + size / 50`, every tenth of them ten times too long, and a third parameter that nothing reads.
    fn fit_line(highest_rate: f64) -> Fit {
        let parameter = |name, start, high| Parameter {
            name,
            start,
            low: 0.01,
            high,
        };
        let parameters = [
            parameter("floor", 1.0, 100.0),
            parameter("rate", 10.0, highest_rate),
            parameter("idle", 7.0, 9.0),
        ];
        let residual = |values: &[f64], row: i32| {
            let size = 1.1_f64.powi(row);
            ((values[0] + size / values[1]) / (3.0 + size / 50.0) / if row % 10 == 0 { 10.0 } else { 1.0 }).ln()
        };
        fit(&parameters, |values| {
            Ok((0..100).map(|row| residual(values, row)).collect())
        })
        .unwrap()
    }

    #[test]
    fn finds_the_line_despite_outliers() {
        let Fit { values, informed } = fit_line(1000.0);
        assert!(
            (values[0] / 3.0 - 1.0).abs() < 0.02 && (values[1] / 50.0 - 1.0).abs() < 0.02,
            "{values:?}"
        );
        assert_eq!((values[2], informed), (7.0, vec![true, true, false]));
    }

    #[test]
    fn stops_at_a_bound() {
        assert!((fit_line(20.0).values[1] - 20.0).abs() < 1e-9);
    }
}
