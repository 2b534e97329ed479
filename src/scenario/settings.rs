//! Every setting of a run. `None` means that the user did not say.

use super::flag::{Extent, Spelled, settings};
use crate::error::{Result, ensure};
use crate::graph::{DType, Shape};
use crate::runtime::{Allocator, EstimatorKind, Order};
use crate::schedule::FailWhen;
use crate::units::{ByteRate, ByteSize, Duration, Share};

macro_rules! spelled {
    ($($type:ty),+) => { $(impl Spelled for $type {})+ };
}
spelled!(ByteRate, ByteSize, Duration, Share, DType, Allocator, EstimatorKind, Order, FailWhen);

settings! {
    pub struct Settings {
        "Sizes" {
            /// Samples for each replica and pass; `max` finds the largest that fits
            batch = "batch" "N": Option<Extent>,
            /// Sequence length; `max` finds the longest that fits
            seq = "seq" "N": Option<Extent>,
            /// Bind a named dimension
            dims = "dim" "NAME=N": Vec<(String, u64)>,
            /// Bind a whole input, as in image=2x3x224x224
            shapes = "shape" "INPUT=SHAPE": Vec<(String, Shape)>,
            /// The trip count of one loop, or of all whose count depends on data
            trips = "trips" "[LOOP=]N": Vec<(String, u64)>,
            /// The usual size of one result, or of all, whose size depends on data
            expect = "expect" "[NODE=]N": Vec<(String, u64)>,
        }
        "Part of the graph" {
            /// Simulate only what this node or tensor needs
            fetches = "fetch" "NAME": Vec<String>,
            /// Start from this tensor, as if it were an input
            feeds = "feed" "NAME": Vec<String>,
            /// Also return this inner tensor, through a copy
            taps = "tap" "NAME": Vec<String>,
        }
        "Cluster" {
            /// A device (h100-sxm), several (64xh100-sxm), host, or a cluster file [default: host]
            cluster = "cluster" "SPEC": Option<String>,
            /// Devices in one node
            per_node = "per-node" "N": Option<u64>,
            /// Bandwidth between nodes, for each device and direction, as in 400Gbit/s
            network = "network" "RATE": Option<ByteRate>,
            /// Override each device's working memory, as in 40GiB
            capacity = "capacity" "SIZE": Option<ByteSize>,
            /// Override each device's price per hour
            price = "price" "DOLLARS": Option<f64>,
        }
        "Runtime" {
            /// The software stack: a name from `dryfit runtimes`, or a file
            runtime = "runtime" "NAME|FILE": Option<String>,
            /// calibrated, roofline or grappler
            estimator = "estimator" "NAME": Option<EstimatorKind>,
            /// first-ready, fifo, lifo, composite, priority, program or min-memory
            order = "order" "NAME": Option<Order>,
            /// A node's rank under `--order priority`; smaller goes first [default: 0]
            priorities = "priority" "NODE=N": Vec<(String, i64)>,
            /// ideal, greedy, best or caching
            allocator = "allocator" "NAME": Option<Allocator>,
            /// Whether element-wise ops may overwrite an input
            in_place = "in-place" "true|false": Option<bool>,
            /// Compute streams for each device (for each worker, with chains)
            streams = "streams" "N": Option<u64>,
            /// Host workers that launch kernels
            workers = "workers" "N": Option<u64>,
            /// Host time to launch one kernel, as in 5us
            launch_time = "launch-time" "TIME": Option<Duration>,
            /// A table of `name,seconds`: these nodes take exactly this long
            costs = "costs" "CSV": Option<String>,
        }
        "Iterations and faults" {
            /// Also simulate this many iterations from cold
            iterations = "iterations" "N": Option<u64>,
            /// A table whose rows bind each iteration's dimensions
            inputs = "inputs" "CSV": Option<String>,
            /// Fail this node: the run drains and stops
            fail_at = "fail-at" "NODE": Option<String>,
            /// The iteration in which it fails, from 0
            fail_iteration = "fail-iteration" "N": Option<u64>,
            /// Whether it fails at its `launch` or at its `end`
            fail_when = "fail-when" "MOMENT": Option<FailWhen>,
        }
        "Output" {
            /// List every node
            nodes = "nodes" "": bool,
        }
    }
}

impl Settings {
    /// Refuses values that mean nothing, whatever the model.
    pub fn check(&self) -> Result<()> {
        let counts = [
            ("batch", self.batch.and_then(Extent::exact)),
            ("seq", self.seq.and_then(Extent::exact)),
            ("per-node", self.per_node),
            ("iterations", self.iterations),
        ];
        for (flag, count) in counts {
            ensure!(count != Some(0), "--{flag} cannot be 0"; "give 1 or more");
        }
        let has_bare = [
            ("dim", self.dims.iter().any(|(name, _)| name.is_empty())),
            ("shape", self.shapes.iter().any(|(name, _)| name.is_empty())),
        ];
        for (flag, is_bare) in has_bare {
            ensure!(!is_bare, "--{flag} needs a name"; "write --{flag} NAME=SIZE; `dryfit inspect MODEL` lists the inputs");
        }
        ensure!(self.price.is_none_or(|price| price < 1e9), "--price is too large");
        ensure!(self.fail_at.is_some() || (self.fail_iteration.is_none() && self.fail_when.is_none()),
            "--fail-iteration and --fail-when need a node"; "add --fail-at NODE");
        Ok(())
    }
}
