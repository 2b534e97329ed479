//! Files for other tools. Each is a pure function of a finished simulation.

mod cost_graph;
mod offsets;

use std::path::Path;

use crate::error::{Located, Result, ensure};
use crate::files;
use crate::scenario::Simulation;
use crate::units::show;

/// The most events that an export unrolls.
const MOST_EVENTS: u64 = 5_000_000;

/// A file that a [`Simulation`] can be written as.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Export {
    /// TensorFlow's `CostGraphDef`: text when the path ends in `.pbtxt`, else binary.
    CostGraph,
    /// TensorFlow's `RunMetadata`, with step stats and the cost graph; likewise.
    RunMetadata,
    /// A CSV table of the offsets that a static allocator gave.
    Offsets,
}

impl Simulation {
    /// Writes a file, whole or not at all. It never overwrites a file that the simulation read.
    pub fn export(&self, export: Export, path: impl AsRef<Path>) -> Result<()> {
        let path = path.as_ref();
        files::check_writable(path, &self.files)?;
        match export {
            Export::CostGraph => cost_graph::write_cost_graph(self, path),
            Export::RunMetadata => cost_graph::write_run_metadata(self, path),
            Export::Offsets => offsets::write(self, path),
        }
    }

    /// Unrolls the step for an export, or says which flags would make it small enough.
    fn unroll(&self, path: &Path, visitor: &mut dyn FnMut(crate::scenario::Event<'_>)) -> Result<()> {
        let check = |events: u64| {
            ensure!(events <= MOST_EVENTS, "the step unrolls to {} events, and an export holds {}", show::grouped(events), show::grouped(MOST_EVENTS);
                "narrow it with a smaller --global-batch or --output, or with --fetch or --trips");
            Ok(())
        };
        check(self.replay.event_count()).at(|| path.display())?;
        self.replay.unroll(visitor)
    }
}
