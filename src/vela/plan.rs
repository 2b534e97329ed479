//! What Vela decides for each step, and the SRAM that follows from it.

use std::ops::RangeInclusive;

use super::blocks;
use super::cycles::Execution;
use super::job::{Extent, Job, Layout, Port, Tile};
use super::npu::Npu;
use super::program::{FeatureMap, Program};

/// Buffers in SRAM that the DMA fills with slices of a job's weights.
#[derive(Debug, Clone, PartialEq)]
pub struct WeightBuffers {
    /// The channels of each slice.
    pub slices: Vec<u64>,
    /// One buffer, or two that take turns.
    pub sizes: Vec<u64>,
    /// The first slice is fetched while the step before runs.
    pub is_prefetched: bool,
}

impl WeightBuffers {
    /// The buffer that the last slice is in.
    pub fn last(&self) -> usize {
        (self.slices.len() - 1) % self.sizes.len()
    }
}

/// What a step leaves for the DMA to fetch the next one's weights in.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub struct Slack {
    pub cycles: f64,
    pub bytes: u64,
}

#[derive(Debug, Clone, PartialEq)]
pub struct Choice {
    /// The rows of the result in one stripe.
    pub rows: u64,
    pub block: Tile,
    /// It reads each stripe of the step before from a rolling buffer.
    pub is_cascaded: bool,
    pub buffers: Option<WeightBuffers>,
    pub slack: Slack,
}

impl Choice {
    pub fn new(npu: &Npu, job: &Job, rows: u64) -> Self {
        let rows = rows.min(job.output.extent.height);
        let block = blocks::choose(npu, job, job.stripe(rows));
        Self {
            rows,
            block,
            is_cascaded: false,
            buffers: None,
            slack: Slack::default(),
        }
    }

    pub fn buffer_bytes(&self) -> u64 {
        self.buffers.iter().flat_map(|buffers| &buffers.sizes).sum()
    }
}

#[derive(Clone)]
pub struct Plan<'a> {
    pub npu: &'a Npu,
    pub program: &'a Program,
    /// One for each step; `None` on the CPU.
    pub choices: Vec<Option<Choice>>,
}

impl<'a> Plan<'a> {
    /// Each job makes `rows` of its result at a time.
    pub fn new(npu: &'a Npu, program: &'a Program, rows: impl Fn(usize) -> u64) -> Self {
        let choice = |step| Some(Choice::new(npu, program.job(step)?, rows(step)));
        Self {
            npu,
            program,
            choices: (0..program.steps.len()).map(choice).collect(),
        }
    }

    pub fn choice(&self, step: usize) -> Option<&Choice> {
        self.choices.get(step)?.as_ref()
    }

    pub fn run(&self, step: usize) -> Option<Execution<'a>> {
        let choice = self.choice(step)?;
        Some(Execution {
            npu: self.npu,
            job: self.program.job(step)?,
            block: choice.block,
            is_buffered: choice.buffers.is_some(),
        })
    }

    /// `None` at the start, and after the CPU.
    pub fn slack_before(&self, step: usize) -> Option<Slack> {
        Some(self.choice(step.checked_sub(1)?)?.slack)
    }

    pub fn is_cascaded(&self, step: usize) -> bool {
        self.choice(step).is_some_and(|choice| choice.is_cascaded)
    }

    pub fn is_in_cascade(&self, step: usize) -> bool {
        self.is_cascaded(step) || self.is_cascaded(step + 1)
    }

    /// The steps that run together: each cascade, and each other step by itself.
    pub fn groups(&self) -> Vec<RangeInclusive<usize>> {
        let mut groups: Vec<RangeInclusive<usize>> = Vec::new();
        for step in 0..self.choices.len() {
            match groups.last_mut().filter(|_| self.is_cascaded(step)) {
                Some(group) => *group = *group.start()..=step,
                None => groups.push(step..=step),
            }
        }
        groups
    }

    /// The buffer that would hold a stripe of the step before while `step` reads one.
    pub fn rolling_buffer(&self, step: usize) -> Option<Port> {
        let job = self.program.job(step)?;
        let read = job.stripe(self.choice(step)?.rows).input;
        let written = self.choice(step.checked_sub(1)?)?.rows;
        let extent = Extent {
            height: (written + read.height).next_multiple_of(read.height),
            ..read
        }
        .in_bricks();
        Some(Port { extent, ..job.input })
    }

    pub fn rolling_bytes(&self, step: usize) -> u64 {
        self.rolling_buffer(step)
            .map_or(0, |port| port.extent.elements() * port.element_bytes)
    }

    /// Whether a step within a cascade writes its stripes over those that it reads.
    pub fn reuses_rolling_buffer(&self, step: usize) -> bool {
        let size = |step| self.rolling_buffer(step).map(|port| (port.extent, port.element_bytes));
        self.program.job(step).is_some_and(Job::is_one_to_one) && size(step) == size(step + 1)
    }

    /// The input that a step writes its result over, if it runs by itself.
    pub fn overwritable(&self, step: usize) -> Option<&'a Port> {
        let (program, node) = (self.program, &self.program.steps[step].node);
        let job = program
            .job(step)
            .filter(|job| job.is_one_to_one() && !job.keeps_inputs && !node.in_place && node.outputs.len() == 1)?;
        let result = program.map(job.output.value)?;
        job.inputs().find(|port| {
            let is_alike = Port {
                value: job.output.value,
                ..**port
            } == job.output
                && port.layout != Layout::Constant;
            is_alike
                && program
                    .map(port.value)
                    .is_some_and(|map| map.is_passing() && map.bytes == result.bytes)
        })
    }

    /// The input that a step writes its result over in this plan.
    pub fn overwritten(&self, step: usize) -> Option<&'a Port> {
        match (self.is_cascaded(step), self.is_cascaded(step + 1)) {
            (false, false) => self.overwritable(step),
            (true, true) if self.reuses_rolling_buffer(step) => self.program.job(step).map(|job| &job.input),
            _ => None,
        }
    }

    /// The bytes in SRAM while each step runs.
    pub fn usage(&self) -> Usage {
        let count = self.choices.len();
        let mut spans = Vec::with_capacity(count);
        for group in self.groups() {
            spans.extend(group.clone().map(|_| Span {
                from: 2 * group.start(),
                to: 2 * group.end() + 2,
            }));
        }
        let mut changes = vec![0i128; 2 * count + 2];
        let mut hold = |from: usize, to: usize, bytes: u64| {
            changes[from] += i128::from(bytes);
            changes[to.max(from)] -= i128::from(bytes);
        };
        for FeatureMap {
            bytes,
            is_input,
            is_output,
            writers,
            readers,
            ..
        } in self.program.maps.values()
        {
            let writer = writers.first().copied().filter(|_| !is_input);
            let last = writers.last().max(readers.last());
            let to = if *is_output {
                2 * count + 1
            } else {
                last.map_or(0, |&step| spans[step].to)
            };
            match writer {
                // Its input stands for it while the step runs.
                Some(step) if self.overwritten(step).is_some() => hold(spans[step].to, to, *bytes),
                Some(step) if self.is_cascaded(step + 1) => hold(spans[step].from, to, self.rolling_bytes(step + 1)),
                Some(step) => hold(spans[step].from, to, *bytes),
                None => hold(0, to, *bytes),
            }
        }
        for (choice, span) in self.choices.iter().zip(&spans) {
            let Some(buffers) = choice.as_ref().and_then(|choice| choice.buffers.as_ref()) else {
                continue;
            };
            for (index, &bytes) in buffers.sizes.iter().enumerate() {
                let from = span
                    .from
                    .saturating_sub(usize::from(index == 0 && buffers.is_prefetched));
                hold(from, span.to - usize::from(index != buffers.last()), bytes);
            }
        }
        let mut live = 0;
        Usage(
            changes
                .into_iter()
                .map(|change| {
                    live += change;
                    u64::try_from(live).unwrap_or(u64::MAX)
                })
                .collect(),
        )
    }
}

/// Half steps, without the last.
#[derive(Clone, Copy)]
struct Span {
    from: usize,
    to: usize,
}

/// The bytes alive in each half of each step. In the second half, the next step's weights may arrive.
pub struct Usage(Vec<u64>);

impl Usage {
    pub fn at(&self, step: usize) -> u64 {
        self.0[2 * step]
    }

    pub fn peak(&self) -> u64 {
        self.0.iter().copied().max().unwrap_or(0)
    }
}
