//! The switches of a profile that have more than two positions.

use crate::names::choice;

choice! {
    pub enum EstimatorKind as "estimator" {
        Calibrated = "calibrated",
        Roofline = "roofline",
        Grappler = "grappler",
    }
}

choice! {
    pub enum Order as "order" {
        FirstReady = "first-ready",
        Fifo = "fifo",
        Lifo = "lifo",
        Composite = "composite",
        Priority = "priority",
        Program = "program",
        MinMemory = "min-memory",
    }
}

choice! {
    /// How the host hands kernels to a device.
    pub enum Executor as "executor" {
        /// One launch after another, running ahead of the device.
        Direct = "direct",
        /// Chains of ops, on pools of workers.
        Chains = "chains",
        /// Shape inference, compilation, launch and callback, each on threads of its own.
        Phases = "phases",
    }
}

choice! {
    pub enum Allocator as "allocator" {
        Ideal = "ideal",
        Greedy = "greedy",
        Best = "best",
        Caching = "caching",
    }
}

choice! {
    /// Which ops share their input's storage.
    pub enum Views as "kind of view" {
        None = "none",
        /// Reshapes.
        Contiguous = "contiguous",
        /// Also transposes, slices and broadcasts.
        Strided = "strided",
    }
}

choice! {
    /// What a config's layers are dealt to pipeline stages by.
    pub enum Balance as "balance" {
        /// Equal counts.
        Layers = "layers",
        /// The slowest stage is as fast as can be, with the embedding and the output layer counted.
        Time = "time",
        /// Each stage takes layers until it has passed its share of the weights, the output layer's included.
        Weights = "weights",
    }
}

choice! {
    pub enum Fusion as "kind of fusion" {
        None = "none",
        /// Hand-written kernels for the usual pairs, such as bias with GELU, or a residual with its norm.
        Pairs = "pairs",
        /// A compiler's: runs of element-wise ops, with the reductions around them.
        All = "all",
    }
}

choice! {
    /// Vela's `--optimise`.
    pub enum VelaStrategy as "strategy of Vela" {
        Performance = "performance",
        Size = "size",
    }
}
