//! How far predictions lie from measurements.

use serde::Serialize;

use crate::cluster::median;

/// Of `|predicted / measured - 1|`, as shares.
#[derive(Debug, Clone, Copy, PartialEq, Serialize)]
pub struct Errors {
    pub rows: usize,
    pub median_error: f64,
    pub mean_error: f64,
    pub p90_error: f64,
    /// The median with its sign: above zero, predictions are too long.
    pub bias: f64,
}

impl Errors {
    /// From ratios of predicted to measured time. `None` when there are none.
    pub fn of(ratios: impl IntoIterator<Item = f64>) -> Option<Self> {
        let signed: Vec<f64> = ratios.into_iter().map(|ratio| ratio - 1.0).collect();
        let mut sizes: Vec<f64> = signed.iter().map(|error| error.abs()).collect();
        sizes.sort_by(f64::total_cmp);
        Some(Self {
            rows: sizes.len(),
            bias: median(signed)?,
            mean_error: sizes.iter().sum::<f64>() / sizes.len() as f64,
            p90_error: sizes[sizes.len() * 9 / 10],
            median_error: median(sizes)?,
        })
    }
}

/// The errors on some of the rows that a fit used.
#[derive(Debug, Clone, PartialEq, Serialize)]
pub struct Comparison {
    pub kind: String,
    pub before: Errors,
    pub after: Errors,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn worked_example() {
        let expected = Errors {
            rows: 4,
            median_error: 0.375,
            mean_error: 0.4375,
            p90_error: 1.0,
            bias: -0.125,
        };
        assert_eq!(Errors::of([0.5, 0.75, 1.0, 2.0]), Some(expected));
        assert_eq!(Errors::of([]), None);
    }
}
