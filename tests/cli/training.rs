//! Training steps and parallel plans.
