//! Robust least squares over positive, bounded parameters: Levenberg-Marquardt on their logarithms.

use rayon::prelude::*;

use crate::error::{Result, ensure};

/// Residuals below this count as squares, and larger ones by their size, so that an outlier cannot drag the fit.
const ROBUST_SCALE: f64 = 0.08;
/// The step of the numeric derivative: wide enough to see over kinks and over whole picoseconds.
const PROBE: f64 = 0.01;
/// The cost of moving a parameter by a factor of e: this much, and this much again for each residual that it touches.
const PULL: (f64, f64) = (0.2, 0.002);
const MOST_ROUNDS: usize = 60;
const MOST_TRIES: usize = 8;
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

/// Finds the values that bring `residuals`, usually `ln(predicted / measured)`, nearest to zero. Scaling a residual
/// weighs it. The answer is the same at any thread count.
pub fn fit(parameters: &[Parameter], residuals: impl Fn(&[f64]) -> Result<Vec<f64>> + Sync) -> Result<Fit> {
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
    free = problem.informed(&logs, free)?;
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

    fn loss(&self, logs: &[f64], residuals: &[f64]) -> f64 {
        let pulled: f64 = (0..logs.len())
            .map(|index| self.pulls[index] * (logs[index] - self.start[index]).powi(2))
            .sum();
        residuals
            .iter()
            .map(|residual| residual.hypot(ROBUST_SCALE) - ROBUST_SCALE)
            .sum::<f64>()
            + pulled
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

    fn descend(&self, logs: &mut Vec<f64>, free: &[usize]) -> Result<()> {
        let mut residuals = self.at(logs)?;
        let (mut loss, mut damping) = (self.loss(logs, &residuals), 0.01);
        for _ in 0..MOST_ROUNDS {
            let (moving, equations) = self.equations(logs, &residuals, free)?;
            let before = loss;
            for _ in 0..MOST_TRIES {
                let mut next = logs.clone();
                for (&index, step) in moving.iter().zip(solve(equations.clone(), damping)) {
                    next[index] = self.bounded(index, logs[index] + step.clamp(-1.0, 1.0));
                }
                let there = self.at(&next)?;
                if self.loss(&next, &there) < loss {
                    (loss, damping) = (self.loss(&next, &there), damping / 4.0);
                    (*logs, residuals) = (next, there);
                    break;
                }
                damping = (damping * 5.0).max(0.01);
            }
            if before - loss <= LEAST_GAIN * before {
                break;
            }
        }
        Ok(())
    }

    /// The normal equations, each with its right side last, for the parameters that no bound holds back.
    fn equations(&self, logs: &[f64], residuals: &[f64], free: &[usize]) -> Result<(Vec<usize>, Vec<Vec<f64>>)> {
        let weights: Vec<f64> = residuals
            .iter()
            .map(|residual| residual.hypot(ROBUST_SCALE).recip())
            .collect();
        let dot = |a: &[f64], b: &[f64]| {
            a.iter()
                .zip(b)
                .zip(&weights)
                .map(|((a, b), weight)| a * b * weight)
                .sum::<f64>()
        };
        let stiffness = |index: usize| 2.0 * self.pulls[index];
        let mut moving = Vec::new();
        for (&index, slopes) in free.iter().zip(self.slopes(logs, residuals, free)?) {
            let downhill = -dot(&slopes, residuals) - stiffness(index) * (logs[index] - self.start[index]);
            if self.bounded(index, logs[index] + downhill.signum()) != logs[index] {
                moving.push((index, slopes, downhill));
            }
        }
        let equation = |(index, slopes, downhill): &(usize, Vec<f64>, f64)| {
            let terms = moving
                .iter()
                .map(|(other, its, _)| dot(slopes, its) + if other == index { stiffness(*index) } else { 0.0 });
            terms.chain([*downhill]).collect()
        };
        Ok((
            moving.iter().map(|(index, ..)| *index).collect(),
            moving.iter().map(equation).collect(),
        ))
    }
}

/// Gauss-Jordan elimination. The matrix is positive definite, so it needs no pivoting.
fn solve(mut equations: Vec<Vec<f64>>, damping: f64) -> Vec<f64> {
    equations
        .iter_mut()
        .enumerate()
        .for_each(|(index, row)| row[index] *= 1.0 + damping);
    for column in 0..equations.len() {
        let pivot = equations[column].clone();
        for (_, row) in equations.iter_mut().enumerate().filter(|&(index, _)| index != column) {
            let factor = row[column] / pivot[column];
            row.iter_mut()
                .zip(&pivot)
                .for_each(|(term, above)| *term -= factor * above);
        }
    }
    equations
        .iter()
        .enumerate()
        .map(|(index, row)| row[equations.len()] / row[index])
        .collect()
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
