//! The results that no other beats in both time and cost.

use std::collections::BTreeMap;

use crate::report::{Point, SweepResult, Swept};

/// Figures this close are one figure, reached by different roundings.
const TIE: f64 = 1e-9;

/// Marks each result that works, and that no other of its group beats.
pub fn mark<R: Swept>(results: &mut [SweepResult<R>]) {
    let mut groups = BTreeMap::<u64, (Vec<usize>, Vec<Point>)>::new();
    for (position, result) in results.iter().enumerate() {
        if let Some(point) = result.working().and_then(R::point) {
            let (positions, points) = groups.entry(result.group).or_default();
            positions.push(position);
            points.push(point);
        }
    }
    for (positions, points) in groups.into_values() {
        for (position, is_on) in positions.into_iter().zip(frontier(&points)) {
            results[position].frontier = is_on;
        }
    }
}

/// A device with no price is dearer than any with one. Where none has a price, devices cost the same.
fn frontier(points: &[Point]) -> Vec<bool> {
    let has_prices = points.iter().any(|point| point.dollars.is_some());
    let place = |point: &Point| match has_prices {
        true => (point.seconds, point.dollars.unwrap_or(f64::MAX)),
        false => (point.seconds, point.device_seconds),
    };
    unbeaten(&points.iter().map(place).collect::<Vec<_>>())
}

fn unbeaten(points: &[(f64, f64)]) -> Vec<bool> {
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
