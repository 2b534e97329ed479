//! Files for other tools. Each is a pure function of a finished simulation.

mod chakra;
mod cost_graph;
mod offsets;
pub mod page;
pub mod schema;
mod sinks;
mod step;
mod tensorflow;
mod trace;

use std::io::Write;
use std::path::{Path, PathBuf};

pub use self::cost_graph::{CostEdge, CostGraph, CostNode, CostOutput};
pub use self::sinks::into_writer;
use crate::error::{Result, ensure};
use crate::files::{FileSet, Sink};
use crate::simulator::Simulation;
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
    /// Chrome's JSON trace, for Perfetto; compressed when the path ends in `.gz`.
    Trace,
    /// MLCommons Chakra traces. The path is a prefix, for `PREFIX.RANK.et` and `PREFIX.groups.json`.
    Chakra,
    /// A page that works offline.
    Html,
}

impl Export {
    /// The files that this export at `path` is sure to write.
    pub(crate) fn least_files(self, path: &Path) -> Result<Vec<PathBuf>> {
        match self {
            Self::Chakra => chakra::least_files(path),
            _ => Ok(vec![path.to_owned()]),
        }
    }
}

impl Simulation {
    /// Writes a file, or a set of them, whole or not at all. It never overwrites a file that the simulation read.
    ///
    /// ```
    /// use dryfit::{Export, Scenario, Simulator};
    ///
    /// let scenario = Scenario::new("llama-3-8b").with("cluster", "h100-sxm")?.with("output", 2)?;
    /// # let folder = tempfile::tempdir()?;
    /// let path = folder.path().join("trace.json");
    /// Simulator::new().run(&scenario)?.export(Export::Trace, &path)?;
    /// assert!(std::fs::read_to_string(path)?.contains("traceEvents"));
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn export(&self, export: Export, path: impl AsRef<Path>) -> Result<()> {
        let path = path.as_ref();
        let mut files = FileSet::open(&self.files);
        files.check(&export.least_files(path)?)?;
        self.export_into(export, path, &mut files)?;
        files.commit()
    }

    /// Writes to `out` what [`Self::export`] would put in a file called `name`, whose ending chooses text or gzip. The
    /// files of [`Export::Chakra`] come as one zip archive.
    pub fn export_to(&self, export: Export, name: impl AsRef<Path>, mut out: impl Write) -> Result<()> {
        into_writer(export, &mut out, |sink| self.export_into(export, name.as_ref(), sink))
    }

    pub(crate) fn export_into(&self, export: Export, path: &Path, sink: &mut dyn Sink) -> Result<()> {
        match export {
            Export::CostGraph => tensorflow::write_cost_graph(self, path, sink),
            Export::RunMetadata => tensorflow::write_run_metadata(self, path, sink),
            Export::Offsets => offsets::write(self, path, sink),
            Export::Trace => trace::write(self, path, sink),
            Export::Chakra => chakra::write(self, path, sink),
            Export::Html => sink.write(path, &mut |out| out.write_all(page::run(self).document().as_bytes())),
        }
    }

    /// What to tell the user about a finished export.
    pub(crate) fn export_warning(&self, export: Export, path: &Path) -> Option<String> {
        (export == Export::Chakra).then(|| chakra::stale_files(self, path))?
    }

    /// Unrolls the step for an export, or says which flags would make it small enough.
    fn unroll(&self, visitor: &mut dyn FnMut(crate::machine::Event<'_>)) -> Result<()> {
        let events = self.replay.event_count();
        ensure!(
            events <= MOST_EVENTS,
            "the step unrolls to {} events, and an export holds {}",
            show::grouped(events),
            show::grouped(MOST_EVENTS),
            help("narrow it with a smaller --global-batch or --output, or with --fetch or --trips")
        );
        self.replay.unroll(visitor)
    }
}
