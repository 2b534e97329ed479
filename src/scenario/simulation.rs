//! A finished run: its report, and the folded timeline that exports unroll.

use crate::cluster::Mesh;
use crate::graph::{CollectiveKind, Group, Node};
use crate::memory::ByKind;
use crate::report::{Report, Verdict};
use crate::schedule::{HostPhase, Run};
use crate::units::Picos;

/// A report, with what [`Export`](crate::Export) needs to draw the run.
pub struct Simulation {
    pub(crate) report: Report,
    pub(crate) mesh: Mesh,
    /// The main one.
    pub(crate) device: std::sync::Arc<crate::cluster::Device>,
    /// Sizes and channels are to be exported as Grappler would.
    pub(crate) parity: bool,
    /// The files that it was made from.
    pub(crate) files: Vec<std::path::PathBuf>,
    pub(crate) replay: Box<dyn Replay>,
}

impl std::fmt::Debug for Simulation {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Simulation")
            .field("report", &self.report)
            .finish_non_exhaustive()
    }
}

impl Simulation {
    /// The figures.
    pub fn report(&self) -> &Report {
        &self.report
    }

    /// The figures, as a verdict.
    pub fn into_verdict(self) -> Verdict {
        self.report.into()
    }
}

/// Which of the passes of a step an event belongs to.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum PassLabel {
    Only,
    MicroBatch(u64),
    /// Token 0 is the prefill.
    Token(u64),
}

/// One thing that happens in a step. `place` indexes the report's devices.
#[derive(Debug, Clone, Copy)]
pub enum Event<'a> {
    /// A node runs, while `live` bytes are alive on its device.
    Node {
        place: usize,
        pass: PassLabel,
        run: Run<'a>,
        live: ByKind,
    },
    /// The host works on a node, besides launching it.
    Host {
        place: usize,
        node: &'a Node,
        phase: HostPhase,
        thread: u16,
        start: Picos,
        end: Picos,
    },
    Traffic(Traffic),
}

/// Communication between blocks: gradient buckets, parameter gathers, and sends from one stage to another.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Traffic {
    pub place: usize,
    pub pass: PassLabel,
    pub name: &'static str,
    pub kind: CollectiveKind,
    pub group: Group,
    /// The stage that receives a send.
    pub peer: Option<usize>,
    /// The larger of a rank's input and output.
    pub bytes: u64,
    pub start: Picos,
    pub end: Picos,
}

/// One buffer of a static plan.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct PlacedBuffer {
    pub name: String,
    pub device: String,
    /// Steps, with `upper` the first at which it is free again.
    pub lower: u64,
    pub upper: u64,
    pub size: u64,
    pub offset: u64,
}

/// Unrolls a folded step.
pub trait Replay: Send + Sync {
    /// About how many events [`Self::unroll`] gives.
    fn event_count(&self) -> u64;

    /// Gives every event. Those of one place and lane come in order, and a node comes after all that it waits for.
    fn unroll(&self, visitor: &mut dyn FnMut(Event<'_>)) -> crate::Result<()>;

    /// The offsets of a static allocator, where there is one.
    fn offsets(&self) -> Option<Vec<PlacedBuffer>> {
        None
    }
}
