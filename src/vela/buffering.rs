//! Weight buffering: the DMA brings slices of a job's weights into SRAM, where reading them again is cheap.

use std::ops::RangeInclusive;

use super::cycles::{Ends, Execution};
use super::job::{BRICK, Extent, Tile};
use super::plan::{Plan, Slack, WeightBuffers};
use super::weights::Weights;

/// A wait for weights that Vela takes as unavoidable.
const STARTUP_CYCLES: f64 = 1000.0;
/// Vela plans with no more than this, however large the SRAM.
const MOST_BYTES: u64 = 1 << 30;

impl Plan<'_> {
    /// Gives `steps` the buffers that pay, in the room that `limit` leaves.
    pub fn buffer_weights(&mut self, steps: RangeInclusive<usize>, limit: u64) {
        let usage = self.usage();
        // The buffers that earlier steps of the same cascade have taken.
        let mut taken = 0;
        for step in steps {
            if !self.is_cascaded(step) {
                taken = 0;
            }
            let (Some(run), Some(choice)) = (self.run(step), self.choice(step)) else {
                continue;
            };
            let run = Execution {
                is_buffered: false,
                ..run
            };
            let room = limit
                .min(MOST_BYTES)
                .saturating_sub((usage.at(step) + taken).saturating_sub(choice.buffer_bytes()));
            let mut slack = Slack {
                cycles: run.cycles(run.job.whole(), Ends::BOTH),
                bytes: room,
            };
            let proposal = run.job.weights.and_then(|weights| {
                let case = Case {
                    run,
                    weights,
                    stripe: run.job.stripe(choice.rows),
                    room,
                    before: self.slack_before(step),
                    is_in_cascade: self.is_in_cascade(step),
                    can_prefetch: step > 0 && !self.is_cascaded(step),
                };
                case.propose()
            });
            if let Some((buffers, estimate)) = &proposal {
                taken += buffers.sizes.iter().sum::<u64>();
                slack = Slack {
                    cycles: estimate.last_slice,
                    bytes: room - buffers.sizes[buffers.last()],
                };
            }
            if let Some(choice) = &mut self.choices[step] {
                choice.buffers = proposal.map(|(buffers, _)| buffers);
                choice.slack = slack;
            }
        }
    }
}

/// One job whose weights might be buffered.
struct Case<'a> {
    /// Reading its weights where they are stored.
    run: Execution<'a>,
    weights: Weights,
    stripe: Tile,
    room: u64,
    /// `None` after the CPU.
    before: Option<Slack>,
    is_in_cascade: bool,
    can_prefetch: bool,
}

/// The cycles of a job, by what may bound it.
#[derive(Default)]
struct Estimate {
    busy: f64,
    /// For slices of weights to arrive.
    waiting: f64,
    reading_weights: f64,
    reading_input: f64,
    last_slice: f64,
}

impl Case<'_> {
    fn propose(&self) -> Option<(WeightBuffers, Estimate)> {
        let (npu, job, bytes) = (self.run.npu, self.run.job, self.weights.bytes());
        let (channels, before) = (job.output.extent.depth, self.before.unwrap_or_default());
        let stripes = job.output.extent.height.div_ceil(self.stripe.output.height) as f64;
        let reads = self.run.weight_reads(job.whole()) as f64 * stripes;
        let unbuffered = npu.store.read_cycles(bytes as f64) * reads;
        let buffered = npu.sram.read_cycles(bytes as f64) * reads;
        if buffered >= unbuffered {
            return None;
        }
        let plain = self.estimate(self.run, &[channels], 0.0, false);
        let is_compute_bound = plain.busy > unbuffered;
        let fetch = npu.fetch_cycles(bytes);
        let first_fetch = fetch * channels.min(BRICK) as f64 / channels as f64;
        let exposed = (fetch - before.cycles).max(0.0);
        let pays_whole = buffered + exposed < unbuffered;
        let starts_cold =
            self.before.is_none() && reads > 1.0 && (first_fetch < unbuffered / 10.0 || first_fetch <= STARTUP_CYCLES);

        // Every stripe of a cascade needs all the weights, so they are buffered whole or not at all.
        let slices = if self.is_in_cascade {
            let is_hidden = exposed < fetch / 20.0 || exposed / stripes < STARTUP_CYCLES;
            ((is_hidden || starts_cold) && (pays_whole || !is_compute_bound)).then(|| vec![channels])?
        } else {
            let can_hide = self.can_prefetch && first_fetch < before.cycles && reads > 1.0;
            let may_pay = starts_cold || pays_whole || can_hide || channels / self.run.block.output.depth > 2;
            may_pay.then(|| self.slices(is_compute_bound))??
        };
        let sizes = self.sizes(&slices)?;
        let is_prefetched = self.can_prefetch && sizes[0] < before.bytes;
        let head_start = match (is_prefetched, starts_cold) {
            (true, _) => before.cycles,
            (false, true) => STARTUP_CYCLES,
            (false, false) => 0.0,
        };
        let estimate = self.estimate(
            Execution {
                is_buffered: true,
                ..self.run
            },
            &slices,
            head_start,
            sizes.len() == 2,
        );

        let old = plain.busy.max(plain.reading_weights).max(estimate.reading_input);
        let running = estimate.busy + estimate.waiting;
        let mut new = running.max(estimate.reading_weights).max(estimate.reading_input);
        let count = slices.len() as f64;
        if is_compute_bound && estimate.waiting / count < STARTUP_CYCLES {
            new -= estimate.waiting;
        }
        if is_compute_bound && starts_cold && count > 1.0 && new == running {
            new -= count * STARTUP_CYCLES / 2.0;
        }
        let pays = new <= old && (reads > 1.0 || fetch + estimate.reading_weights <= old);
        pays.then_some((
            WeightBuffers {
                slices,
                sizes,
                is_prefetched,
            },
            estimate,
        ))
    }

    /// A first slice that arrives during the step before, and then slices that arrive as fast as they are used.
    fn slices(&self, is_compute_bound: bool) -> Option<Vec<u64>> {
        let (channels, bytes) = (self.run.job.output.extent.depth, self.weights.bytes());
        let (fetch, half_room) = (self.run.npu.fetch_cycles(bytes), self.room / 2);
        let least = (BRICK as f64 / channels as f64).min(1.0);
        let hidden = (self.before.unwrap_or_default().cycles / fetch).min(1.0);
        let mut share = if 1.0 - (hidden / least).floor() * least < least / 2.0 {
            1.0
        } else {
            hidden
        };
        if is_compute_bound && share > 0.5 && share < 1.0 {
            share = ((channels / 2).next_multiple_of(BRICK) as f64 / channels as f64).clamp(0.5, 1.0);
        }
        let fitting = half_room as f64 / bytes as f64;
        let share = share.max(least).min(fitting);
        let mut first = ((channels as f64 * share) as u64 / BRICK * BRICK).max(BRICK);
        if share >= 1.0 || first >= channels {
            return Some(vec![channels]);
        }

        let block_depth = self.run.block.output.depth;
        let whole = self.run.job.whole();
        let tile = Tile {
            output: Extent {
                depth: first,
                ..whole.output
            },
            ..whole
        };
        let busy = Execution {
            is_buffered: true,
            ..self.run
        }
        .cycles(
            tile,
            Ends {
                first: true,
                last: false,
            },
        );
        let arriving = ((channels as f64 * busy / fetch) as u64)
            .clamp(BRICK, MOST_BYTES)
            .next_multiple_of(block_depth);
        let mut next = arriving.min((fitting * channels as f64) as u64);
        if next == 0 {
            return Some(vec![channels]);
        }
        loop {
            let unit = if next > block_depth { block_depth } else { BRICK };
            next = (next / unit * unit).max(BRICK);
            let largest = self.weights.slice_bytes(first.max(next.min(channels - first)));
            if largest <= half_room || (first == BRICK && next == BRICK) {
                break;
            }
            let larger = if next > first { &mut next } else { &mut first };
            *larger = (*larger / 2).next_multiple_of(BRICK);
        }
        let later = (first..channels)
            .step_by(next as usize)
            .map(|start| next.min(channels - start));
        let slices: Vec<u64> = std::iter::once(first).chain(later).collect();
        let wastes_blocks = (next as f64) < 0.3 * next.next_multiple_of(block_depth) as f64;
        (!(slices.len() > 2 && wastes_blocks && is_compute_bound)).then_some(slices)
    }

    /// Two buffers if they fit, or else one.
    fn sizes(&self, slices: &[u64]) -> Option<Vec<u64>> {
        let largest = |turn: usize| {
            slices
                .iter()
                .skip(turn)
                .step_by(2)
                .map(|&slice| self.weights.slice_bytes(slice))
                .max()
        };
        let both: Vec<u64> = (0..2).filter_map(largest).collect();
        let single = both.iter().copied().max().into_iter().collect();
        [both, single]
            .into_iter()
            .find(|sizes| sizes.iter().sum::<u64>() <= self.room)
    }

    fn estimate(&self, run: Execution<'_>, slices: &[u64], mut head_start: f64, has_two_buffers: bool) -> Estimate {
        let (job, mut estimate) = (run.job, Estimate::default());
        let mut input_bytes = 0.0;
        for (index, &depth) in slices.iter().enumerate() {
            let tile = Tile {
                output: Extent {
                    depth,
                    ..self.stripe.output
                },
                ..self.stripe
            };
            let bytes = self.weights.slice_bytes(depth);
            estimate.last_slice = run.cycles(
                tile,
                Ends {
                    first: index == 0,
                    last: index + 1 == slices.len(),
                },
            );
            estimate.busy += estimate.last_slice;
            estimate.reading_weights += run.weight_reads(tile) as f64 * run.weight_memory().read_cycles(bytes as f64);
            input_bytes += run.elements_read(&job.input, tile) * job.input.element_bytes as f64;
            if run.is_buffered {
                estimate.waiting += (run.npu.fetch_cycles(bytes) - head_start).max(0.0);
            }
            head_start = if has_two_buffers { estimate.last_slice } else { 0.0 };
        }
        let stripes = job.output.extent.height as f64 / self.stripe.output.height as f64;
        Estimate {
            busy: estimate.busy * stripes,
            reading_weights: estimate.reading_weights * stripes,
            reading_input: run.memory_of(&job.input).read_cycles(input_bytes) * stripes,
            ..estimate
        }
    }
}
