//! The results that no other beats in both time and cost.

use crate::report::Report;

/// Figures this close are one figure, reached by different roundings.
const TIE: f64 = 1e-9;

/// Whether each of some reports of the same work is on their frontier. Where none has a price, devices cost the same.
pub fn frontier(reports: &[&Report]) -> Vec<bool> {
    let has_prices = reports.iter().any(|report| report.dollars_per_hour.is_some());
    let cost = |report: &Report| match has_prices {
        true => report.dollars_per_million().unwrap_or(f64::MAX),
        false => report.devices.iter().map(|device| device.count).sum::<u64>() as f64 / report.rate().0,
    };
    unbeaten(
        &reports
            .iter()
            .map(|report| (report.waiting_seconds(), cost(report)))
            .collect::<Vec<_>>(),
    )
}

pub fn unbeaten(points: &[(f64, f64)]) -> Vec<bool> {
    let mut order: Vec<usize> = (0..points.len()).collect();
    order.sort_by(|&a, &b| points[a].0.total_cmp(&points[b].0));
    let (mut marks, mut cheapest) = (vec![false; points.len()], f64::INFINITY);
    for tied in order.chunk_by(|&a, &b| points[b].0 * (1.0 - TIE) <= points[a].0) {
        let least = tied.iter().map(|&index| points[index].1).fold(f64::INFINITY, f64::min);
        for &index in tied {
            marks[index] = least < cheapest * (1.0 - TIE) && points[index].1 * (1.0 - TIE) <= least;
        }
        cheapest = cheapest.min(least);
    }
    marks
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_agrees_with_the_definition_on_every_small_grid() {
        for code in 0..9u32.pow(4) {
            let digit = |place: u32| f64::from(code / 3u32.pow(place) % 3);
            let points: Vec<(f64, f64)> = (0..4).map(|point| (digit(2 * point), digit(2 * point + 1))).collect();
            let is_best = |own: &(f64, f64)| {
                !points
                    .iter()
                    .any(|other| other.0 <= own.0 && other.1 <= own.1 && other != own)
            };
            assert_eq!(
                unbeaten(&points),
                points.iter().map(is_best).collect::<Vec<_>>(),
                "{points:?}"
            );
        }
    }
}
