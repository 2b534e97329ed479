//! One step laid out flat: what every track does and when, and what is in memory. Traces draw this, and
//! the page streams it.

mod collect;
pub mod reader;
mod waits;

use std::collections::BTreeMap;

use compact_str::CompactString;
use smallvec::SmallVec;

use crate::cluster::Peers;
use crate::cost::KernelClass;
use crate::graph::{CollectiveKind, DType, Group, Phase};
use crate::machine::PassLabel;
use crate::memory::ByKind;
use crate::report::{Bound, Report};
use crate::schedule::HostPhase;
use crate::units::Picos;

/// A resource of one place. Tracks are drawn in this order.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Track {
    /// No resource: it brackets the kernels of each micro-batch or token.
    Passes,
    Compute(u16),
    /// Collectives among the kernels.
    Collectives,
    /// Collectives between blocks, such as gradient buckets.
    Network(Group),
    Send {
        to: usize,
    },
    Link {
        from: usize,
    },
    /// What is offloaded, and what is fetched back.
    ToHost,
    FromHost,
    Worker(u16),

    Host(HostPhase, u16),
}

/// The part of a step that some work belongs to.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Part {
    Phase(Phase),
    Prefill,
    Decode,
    /// Traffic between blocks.
    Between,
}

#[derive(Debug, Clone, PartialEq)]
pub enum Activity {
    /// `matrix_type` is set when matrix units can run it.
    Kernel {
        class: KernelClass,
        bound: Bound,
        matrix_type: Option<DType>,
        output: String,
    },
    Collective(CollectiveKind, Group, Peers),
    Transfer,
    /// Work of the host alone, or a bracket around a pass.
    Other,
}

/// What all runs of the same work have in common.
#[derive(Debug, Clone, PartialEq)]
pub struct Label {
    pub name: CompactString,
    pub op: CompactString,
    pub part: Part,
    pub flops: f64,
    pub bytes: u64,
    pub activity: Activity,
}

#[derive(Debug, Clone, PartialEq)]
pub struct Span {
    /// Indexes the report's devices.
    pub place: usize,
    pub track: Track,
    pub start: Picos,
    pub end: Picos,
    pub label: u32,
    pub pass: PassLabel,
    /// Of the enclosing loop or run of layers.
    pub trip: Option<u32>,
    /// The earlier spans whose results it needs.
    pub parents: SmallVec<[u32; 4]>,
}

/// Spans of one track that do not overlap, in order.
pub struct Row {
    pub place: usize,
    pub title: String,
    pub spans: Vec<usize>,
}

#[derive(Debug, Default)]
pub struct Chart {
    pub labels: Vec<Label>,
    /// By start.
    pub spans: Vec<Span>,
    /// For each place: the live bytes from each time on.
    pub memory: Vec<Vec<(Picos, ByKind)>>,
}

impl Part {
    pub fn name(self) -> &'static str {
        match self {
            Self::Phase(phase) => phase.name(),
            Self::Prefill => "prefill",
            Self::Decode => "decode",
            Self::Between => "traffic",
        }
    }
}

impl Track {
    /// It holds the work of a device or of its links.
    pub fn is_device(self) -> bool {
        !matches!(self, Self::Passes | Self::Worker(_) | Self::Host(..))
    }

    /// Of its row with this index, where spans that overlap need several.
    pub fn title(self, row: usize, report: &Report) -> String {
        match row {
            0 => self.name(report),
            _ => format!("{} ({})", self.name(report), row + 1),
        }
    }

    fn name(self, report: &Report) -> String {
        let numbered = |name: &str, index: u16| {
            if index == 0 {
                name.to_owned()
            } else {
                format!("{name} {index}")
            }
        };
        match self {
            Self::Passes => "passes".to_owned(),
            Self::Compute(stream) => numbered("compute", stream),
            Self::Collectives => "collectives".to_owned(),
            Self::Network(group) => format!("{} group", group_name(group)),
            Self::Send { to } => format!("to {}", report.devices[to].short_name()),
            Self::Link { from } => format!("from {}", report.devices[from].short_name()),
            Self::ToHost => "to the host".to_owned(),
            Self::FromHost => "from the host".to_owned(),
            Self::Worker(worker) => numbered("host worker", worker),
            Self::Host(phase, thread) => numbered(&format!("host {phase}"), thread),
        }
    }
}

pub fn group_name(group: Group) -> &'static str {
    match group {
        Group::Tensor => "tensor",
        Group::Context => "context",
        Group::Expert => "expert",
        Group::Data => "data",
        Group::ExpertTensor => "expert tensor",
        Group::ExpertData => "expert data",
        Group::Pipeline => "pipeline",
    }
}

impl Span {
    /// The sender and the receiver, if this moves a tensor from one place to another.
    pub fn route(&self) -> Option<(usize, usize)> {
        match self.track {
            Track::Send { to } => Some((self.place, to)),
            Track::Link { from } => Some((from, self.place)),
            _ => None,
        }
    }
}

impl Chart {
    pub fn label(&self, span: &Span) -> &Label {
        &self.labels[span.label as usize]
    }

    /// Every track, by place. Where a track's spans overlap, it gets as many rows as they need.
    pub fn rows(&self, report: &Report) -> Vec<Row> {
        let mut tracks = BTreeMap::<(usize, Track), Vec<Vec<usize>>>::new();
        for (index, span) in self.spans.iter().enumerate() {
            let rows = tracks.entry((span.place, span.track)).or_default();
            match rows
                .iter_mut()
                .find(|row| row.last().is_none_or(|&last| self.spans[last].end <= span.start))
            {
                Some(row) => row.push(index),
                None => rows.push(vec![index]),
            }
        }
        let rows_of = |((place, track), rows): ((usize, Track), Vec<Vec<usize>>)| {
            rows.into_iter().enumerate().map(move |(index, spans)| Row {
                place,
                title: track.title(index, report),
                spans,
            })
        };
        tracks.into_iter().flat_map(rows_of).collect()
    }
}
