//! A program: for each stage, calls of routines, which are lists of tasks. Stages meet only through channels.

use std::ops::Range;
use std::sync::Arc;

use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use crate::cluster::Peers;
use crate::compile::{Block, Pass, Segment};
use crate::graph::{Arena, CollectiveKind, Group, MemoryKind, NodeId, id};
use crate::memory::Area;
use crate::units::Picos;

id!(SegmentId);
id!(RoutineId);
id!(ChannelId);
id!(BufferSetId);
id!(
    /// A task's place in its routine.
    TaskId
);

pub struct Program {
    pub library: Library,
    /// One rank stands for all that do the same work.
    pub stages: Vec<Stage>,
    /// The stages never meet, so a step is as long as the slowest takes from its first message to its end.
    pub is_staggered: bool,
}

/// What the stages of a program refer to.
#[derive(Default)]
pub struct Library {
    pub segments: Arena<SegmentId, Arc<Segment>>,
    pub routines: Arena<RoutineId, Routine>,
    pub channels: Arena<ChannelId, Channel>,
    pub buffer_sets: Arena<BufferSetId, Vec<StateBuffer>>,
}

#[derive(Debug, Clone, Default)]
pub struct Stage {
    /// The buffers that are there before the step and after it.
    pub resident: Vec<Lot>,
    /// Every stage has as many, with the same `repeats`. They are no barriers.
    pub sections: Vec<Section>,
    /// What a caching allocator holds beyond its needs while there is room, since the host frees ahead of the device.
    pub deferred_bytes: u64,
}

/// Calls that are made again and again. One that repeats must leave memory as it found it.
#[derive(Debug, Clone)]
pub struct Section {
    pub calls: Calls,
    pub repeats: u64,
}

#[derive(Debug, Clone)]
pub enum Calls {
    Listed(Vec<Call>),
    /// A deep pipeline makes the same few calls thousands of times, in an order that many plans share.
    Ordered {
        kinds: Arc<[Call]>,
        order: Arc<[u16]>,
    },
}

/// A stage waits for a message, runs a routine, and sends a message. Each part may be missing.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Call {
    pub receives: Option<ChannelId>,
    pub routine: Option<RoutineId>,
    pub sends: Option<ChannelId>,
    pub series: Series,
}

/// The calls of one series on a stage are numbered in turn: those are the micro-batches, or the tokens.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash)]
pub enum Series {
    #[default]
    None,
    /// One kind of pass through one of the stage's chunks.
    MicroBatches {
        chunk: u16,
        pass: Pass,
    },
    Prefill,
    Decode,
}

#[derive(Debug, Clone, Default)]
pub struct Routine {
    /// The host starts level with the device, having waited for data. Otherwise it keeps its lead.
    pub waits_for_device: bool,
    /// In the order of issue, which is also their order on each resource.
    pub tasks: Arena<TaskId, Task>,
}

#[derive(Debug, Clone)]
pub struct Task {
    pub work: Work,
    pub on: Resource,
    /// No task starts before its routine does.
    pub after: SmallVec<[After; 2]>,
}

/// A part of a stage that does one thing at a time.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Resource {
    /// The device's kernels, with the host that launches them.
    Compute,
    /// The stream of data-parallel collectives.
    Network,
    /// The two directions of the link to the host.
    ToHost,
    FromHost,
}

impl Resource {
    pub const COUNT: usize = 4;
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum After {
    Start(TaskId),
    End(TaskId),
    /// All that was issued there so far, by earlier routines too.
    Drained(Resource),
}

#[derive(Debug, Clone, PartialEq)]
pub enum Work {
    /// A block, once for each of these trips.
    Run {
        block: BlockId,
        trips: Range<u64>,
    },
    Transfer(Transfer),
    Copy(HostCopy),
    /// Kernels that another program has timed.
    Nested {
        name: &'static str,
        time: Picos,
    },

    /// The host's own work, which the next kernel waits for.
    Host(Picos),
    /// The same, for an optimizer that runs there.
    HostUpdate(Picos),
    /// What kernels have lost to the traffic beside them.
    Contention(Picos),
    Take(Lot),
    Free(Lot),
    /// Only waits.
    Join,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct BlockId {
    pub segment: SegmentId,
    pub index: usize,
}

/// Communication between blocks.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Transfer {
    pub name: &'static str,
    pub kind: CollectiveKind,
    pub group: Group,
    pub peers: Peers,
    /// The larger of a rank's input and output.
    pub bytes: u64,
    pub time: Picos,
    pub crosses_nodes: bool,
}

/// Between a device and its host's memory.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct HostCopy {
    pub name: &'static str,
    pub bytes: u64,
    pub time: Picos,
}

/// Messages from one stage to another, which arrive in the order of their sending.
#[derive(Debug, Clone, Copy)]
pub struct Channel {
    pub to: usize,
    /// `None` is a signal, which takes no time.
    pub transfer: Option<Transfer>,
    /// The channels of a stage that go the same way share a link.
    pub way: Way,
    /// The sender waits until the message has arrived.
    pub blocks: bool,
    /// It is a part of a collective, so the wait for it is communication, and no bubble.
    pub is_collective: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Way {
    Onward,
    Back,
}

impl Channel {
    pub fn signal(to: usize) -> Self {
        Self {
            to,
            transfer: None,
            way: Way::Onward,
            blocks: false,
            is_collective: false,
        }
    }
}

/// Some copies of a set of buffers.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Lot {
    pub set: BufferSetId,
    pub copies: u64,
}

/// A buffer that no segment's footprint has: a shard, a master weight, a moment.
#[derive(Debug, Clone, Copy)]
pub struct StateBuffer {
    /// The stored tensor that it belongs to, whose name goes before `name`.
    pub owner: Option<(SegmentId, NodeId)>,
    pub name: &'static str,
    pub kind: MemoryKind,
    pub bytes: u64,
    pub area: Area,
}

impl StateBuffer {
    /// In the working memory of a stage's main device, and of no one tensor.
    pub fn of_stage(name: &'static str, kind: MemoryKind, bytes: u64) -> Self {
        Self {
            owner: None,
            name,
            kind,
            bytes,
            area: Area::working(0),
        }
    }
}

/// A call within a program, in any iteration of its section.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct CallPosition {
    pub stage: usize,
    pub section: usize,
    pub index: usize,
}

impl Library {
    pub fn block(&self, id: BlockId) -> &Block {
        &self.segments[id.segment].blocks[id.index]
    }

    pub fn tasks_of(&self, call: &Call) -> impl Iterator<Item = (TaskId, &Task)> {
        call.routine
            .into_iter()
            .flat_map(|routine| self.routines[routine].tasks.entries())
    }

    /// The buffers of a lot that lie in `area`.
    pub fn buffers_in(&self, lot: Lot, area: Area) -> impl Iterator<Item = &StateBuffer> {
        self.buffer_sets[lot.set]
            .iter()
            .filter(move |buffer| buffer.area == area)
    }
}

impl Routine {
    pub fn waiting_for_device() -> Self {
        Self {
            waits_for_device: true,
            ..Self::default()
        }
    }

    /// Adds a task for the device, after those that it has.
    pub fn push(&mut self, work: Work) -> TaskId {
        self.push_on(Resource::Compute, work, None)
    }

    pub fn push_on(&mut self, on: Resource, work: Work, after: impl IntoIterator<Item = After>) -> TaskId {
        self.tasks.push(Task {
            work,
            on,
            after: after.into_iter().collect(),
        })
    }
}

impl Call {
    pub fn of(routine: RoutineId) -> Self {
        Self {
            routine: Some(routine),
            ..Self::default()
        }
    }

    pub fn receiving(channel: ChannelId) -> Self {
        Self {
            receives: Some(channel),
            ..Self::default()
        }
    }

    pub fn sending(channel: ChannelId) -> Self {
        Self {
            sends: Some(channel),
            ..Self::default()
        }
    }
}

impl Calls {
    pub fn len(&self) -> usize {
        match self {
            Self::Listed(calls) => calls.len(),
            Self::Ordered { order, .. } => order.len(),
        }
    }

    #[inline]
    pub fn get(&self, index: usize) -> Option<&Call> {
        match self {
            Self::Listed(calls) => calls.get(index),
            Self::Ordered { kinds, order } => Some(&kinds[usize::from(*order.get(index)?)]),
        }
    }

    pub fn iter(&self) -> impl Iterator<Item = &Call> {
        (0..).map_while(|index| self.get(index))
    }
}

impl FromIterator<Call> for Calls {
    fn from_iter<I: IntoIterator<Item = Call>>(calls: I) -> Self {
        Self::Listed(calls.into_iter().collect())
    }
}

impl Section {
    pub fn once(calls: Vec<Call>) -> Self {
        Self {
            calls: Calls::Listed(calls),
            repeats: 1,
        }
    }
}

impl Stage {
    /// The calls of one iteration of each section, for a stage of this number.
    pub fn calls(&self, stage: usize) -> impl Iterator<Item = (CallPosition, &Call)> {
        self.sections
            .iter()
            .enumerate()
            .flat_map(move |(section, Section { calls, .. })| {
                calls
                    .iter()
                    .enumerate()
                    .map(move |(index, call)| (CallPosition { stage, section, index }, call))
            })
    }
}

impl Program {
    /// Each task of the program, with how often it runs.
    pub fn task_counts(&self) -> impl Iterator<Item = (&Task, u64)> {
        let mut calls = Arena::<RoutineId, u64>::filled(self.library.routines.len(), 0);
        for section in self.stages.iter().flat_map(|stage| &stage.sections) {
            for routine in section.calls.iter().filter_map(|call| call.routine) {
                calls[routine] = calls[routine].saturating_add(section.repeats);
            }
        }
        let called = self.library.routines.iter().zip(calls).filter(|&(_, count)| count > 0);
        called.flat_map(|(routine, count)| routine.tasks.iter().map(move |task| (task, count)))
    }

    /// Each block that runs, with how often, in the order of the segments.
    pub fn block_counts(&self) -> std::collections::BTreeMap<BlockId, u64> {
        let mut counts = std::collections::BTreeMap::<BlockId, u64>::new();
        for (task, count) in self.task_counts() {
            if let Work::Run { block, trips } = &task.work {
                let total = counts.entry(*block).or_default();
                *total = total.saturating_add(count.saturating_mul(trips.end - trips.start));
            }
        }
        counts
    }

    /// Whether any traffic between blocks leaves its node.
    pub fn crosses_nodes(&self) -> bool {
        let crosses = |task: &Task| matches!(task.work, Work::Transfer(transfer) if transfer.crosses_nodes);
        let mut sends = self.library.channels.iter().filter_map(|channel| channel.transfer);
        sends.any(|transfer| transfer.crosses_nodes) || self.task_counts().any(|(task, _)| crosses(task))
    }
}

/// Numbers the calls of one stage within their series.
#[derive(Debug, Clone, Default)]
pub struct Numbering(FxHashMap<Series, u64>);

impl Numbering {
    pub fn next(&mut self, series: Series) -> u64 {
        let count = self.0.entry(series).or_default();
        *count += 1;
        *count - 1
    }
}
