//! One stage's resources, and what the tasks of a routine do to them.

use std::ops::{Add, Mul, Sub};

use super::{After, Library, Resource, Routine, RoutineId, Task, TaskId, Work};
use crate::graph::Id;
use crate::schedule::Clocks;
use crate::units::Picos;

/// What a device's time is spent on. Each advance of its clock is added to one part, so nothing is a residual.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Split {
    pub compute: Picos,
    /// Kernels wait for traffic.
    pub communication: Picos,
    /// They wait for their launch, or for other work of the host.
    pub host: Picos,
    /// They wait for another stage.
    pub bubble: Picos,
}

impl Split {
    pub fn busy(&self) -> Picos {
        self.compute + self.communication + self.host
    }

    fn zip(self, other: Self, combine: impl Fn(Picos, Picos) -> Picos) -> Self {
        Self {
            compute: combine(self.compute, other.compute),
            communication: combine(self.communication, other.communication),
            host: combine(self.host, other.host),
            bubble: combine(self.bubble, other.bubble),
        }
    }
}

impl Add for Split {
    type Output = Self;
    fn add(self, other: Self) -> Self {
        self.zip(other, Add::add)
    }
}

impl Sub for Split {
    type Output = Self;
    fn sub(self, other: Self) -> Self {
        self.zip(other, Sub::sub)
    }
}

impl Mul<u64> for Split {
    type Output = Self;
    fn mul(self, times: u64) -> Self {
        self.zip(self, |part, _| part * times)
    }
}

#[derive(Debug, Clone, Copy, Default)]
pub struct Lanes {
    /// How far the host has got with its launches.
    pub host: Picos,
    /// By resource.
    pub free_at: [Picos; Resource::COUNT],
    pub split: Split,
}

/// One run of a task.
#[derive(Debug, Clone, Copy)]
pub struct TaskRun<'a> {
    pub id: TaskId,
    pub task: &'a Task,
    /// The host's clock, and the start on the task's resource.
    pub entry: Clocks,
    pub end: Picos,
}

impl Lanes {
    pub fn device(&self) -> Picos {
        self.free_at[Resource::Compute as usize]
    }

    pub fn set_device(&mut self, time: Picos) {
        self.free_at[Resource::Compute as usize] = time;
    }

    /// Idles the device until `time`, and returns for how long.
    pub fn wait_until(&mut self, time: Picos) -> Picos {
        let before = self.device();
        self.set_device(before.max(time));
        self.device() - before
    }

    /// No resource is busy beyond the device.
    pub fn is_quiet(&self) -> bool {
        self.free_at.iter().all(|&time| time <= self.device())
    }

    /// Each task starts once its resource is free and all that it waits for has happened. `runs` gets them all.
    pub fn execute<'a>(&mut self, routine: &'a Routine, library: &Library, runs: &mut Vec<TaskRun<'a>>) {
        let entry = self.device();
        if routine.waits_for_device {
            self.host = entry;
        }
        runs.clear();
        for (id, task) in routine.tasks.entries() {
            let time_of = |after: &After| match *after {
                After::Start(other) => runs[other.index()].entry.device,
                After::End(other) => runs[other.index()].end,
                After::Drained(resource) => self.free_at[resource as usize],
            };
            let ready = task.after.iter().map(time_of).fold(entry, Picos::max);
            let clocks = Clocks {
                host: self.host,
                device: ready.max(self.free_at[task.on as usize]),
            };
            match task.on {
                Resource::Compute => self.compute(&task.work, clocks, library),
                beside => self.free_at[beside as usize] = clocks.device + duration(&task.work),
            }
            runs.push(TaskRun {
                id,
                task,
                entry: clocks,
                end: self.free_at[task.on as usize],
            });
        }
    }

    fn compute(&mut self, work: &Work, entry: Clocks, library: &Library) {
        let waited = self.wait_until(entry.device);
        self.split.communication += waited;
        match work {
            Work::Run { block, trips } => {
                let all = library.block(*block).timeline.summary.repeated(trips.end - trips.start);
                self.split.compute += all.compute;
                self.split.communication += all.queued - all.compute;
                self.set_device(entry.device + all.queued);
                let exit = all.advance(entry, 1);
                self.host = exit.host;
                let waited = self.wait_until(exit.device);
                self.split.host += waited;
            }
            Work::Host(time) | Work::HostUpdate(time) => {
                self.host += *time;
                let waited = self.wait_until(self.host);
                self.split.host += waited;
            }
            Work::Nested { time, .. } => {
                self.split.compute += *time;
                self.set_device(entry.device + *time);
                self.host = self.device();
            }
            other => {
                self.split.communication += duration(other);
                self.set_device(entry.device + duration(other));
            }
        }
    }
}

/// Of work that is one span on its resource.
fn duration(work: &Work) -> Picos {
    match work {
        Work::Transfer(transfer) => transfer.time,
        Work::Copy(copy) => copy.time,
        Work::Host(time) | Work::HostUpdate(time) | Work::Contention(time) | Work::Nested { time, .. } => *time,
        Work::Run { .. } | Work::Take(_) | Work::Free(_) | Work::Join => Picos::ZERO,
    }
}

/// How long each of some routines keeps the device, when an idle stage runs them in turn.
pub fn idle_durations<const N: usize>(library: &Library, routines: [RoutineId; N]) -> [Picos; N] {
    let mut lanes = Lanes::default();
    let mut runs = Vec::new();
    routines.map(|routine| {
        let start = lanes.device();
        lanes.execute(&library.routines[routine], library, &mut runs);
        lanes.device() - start
    })
}
