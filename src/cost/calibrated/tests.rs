//! Invariants of the calibrated estimator.
