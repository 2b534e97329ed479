//! Fitting constants to measurements.
