//! Unrolls a training step, for exports and for the list of nodes.

use super::Step;
use super::lanes::{Happening, Lanes, Network};
use super::timing::Times;
use crate::error::Result;
use crate::graph::{CollectiveKind, Group, Id};
use crate::memory::ByKind;
use crate::report::NodeReport;
use crate::scenario::simulation::{Event, PassLabel, Replay, Traffic};
use crate::schedule::Clocks;
use crate::schedule::pipeline::Task;

pub struct Unroller {
    pub step: Step,
    pub times: Times,
}

/// Where a stage has got to.
#[derive(Clone, Copy, Default)]
struct Progress {
    clocks: Clocks,
    network: Network,
    /// The tensors of the trips that are not running.
    waiting: ByKind,
}

impl Unroller {
    /// Each node once, at its first run. Those of the update are the first stage's.
    pub fn nodes(&self) -> Vec<NodeReport> {
        let (step, passes) = (&self.step, &self.times.passes);
        let (names, mut list) = (&step.compiled.placement.names, Vec::new());
        let mut is_listed: Vec<_> = step
            .compiled
            .segments
            .iter()
            .map(|segment| segment.blocks.each_ref().map(|blocks| vec![false; blocks.len()]))
            .collect();
        step.pipeline
            .shortened(3)
            .unroll(&passes.chunks, step.blocks_on_sends(), |task, timing| {
                let mut observer = |happening| {
                    let (
                        Happening::Block {
                            segment, index, entry, ..
                        },
                        way,
                    ) = (happening, usize::from(task.is_backward))
                    else {
                        return;
                    };
                    if !std::mem::replace(&mut is_listed[segment][way][index], true) {
                        let segment = step.segment(segment);
                        let runs = segment.trips.saturating_mul(step.pipeline.micro_batches);
                        NodeReport::list(
                            &segment.graph,
                            &segment.blocks[way][index].timeline,
                            entry,
                            runs,
                            names,
                            &mut list,
                        );
                    }
                };
                if task.micro_batch == 0 {
                    let entry = passes.entry(timing.start, task.is_backward);
                    Lanes::new(step, entry, Network::default(), Some(&mut observer)).pass(
                        task.position,
                        task.is_backward,
                        false,
                    );
                }
            });
        let update = self.times.update(0);
        NodeReport::list(
            &update.graph,
            &update.timeline,
            Clocks::idle_at(self.times.update_at),
            1,
            names,
            &mut list,
        );
        list
    }

    /// Lets `work` move a stage on, and gives the events of that. `state` is what the stage holds anyway.
    fn observe(
        &self,
        task: Task,
        pass: PassLabel,
        state: ByKind,
        progress: &mut Progress,
        visitor: &mut dyn FnMut(Event<'_>),
        work: impl FnOnce(&mut Lanes<'_>),
    ) {
        let (place, waiting) = (task.stage, &mut progress.waiting);
        let mut observer = |happening| match happening {
            Happening::Traffic {
                name,
                kind,
                group,
                bytes,
                start,
                end,
            } => {
                visitor(Event::Traffic(Traffic {
                    place,
                    pass,
                    name,
                    kind,
                    group,
                    peer: None,
                    bytes,
                    start,
                    end,
                }));
            }
            Happening::Block {
                segment,
                trip,
                index,
                entry,
            } => {
                let segment = self.step.segment(segment);
                let (footprint, blocks) = (&segment.footprint, &segment.blocks[usize::from(task.is_backward)]);
                if task.is_backward && index == 0 {
                    *waiting = *waiting + footprint.saved.bytes.times(-1);
                }
                blocks[index]
                    .timeline
                    .unroll(&segment.graph, entry, (segment.trips > 1).then_some(trip), &mut |run| {
                        visitor(Event::Node {
                            place,
                            pass,
                            run,
                            live: state + *waiting + footprint.curve[run.slot.node.index()],
                        });
                    });
                if index + 1 == blocks.len() {
                    *waiting = *waiting
                        + if task.is_backward {
                            footprint.kept.bytes
                        } else {
                            footprint.saved.bytes
                        };
                }
            }
        };
        let mut lanes = Lanes::new(&self.step, progress.clocks, progress.network, Some(&mut observer));
        work(&mut lanes);
        (progress.clocks, progress.network) = (lanes.clocks, lanes.network);
    }
}

impl Replay for Unroller {
    fn event_count(&self) -> u64 {
        let segments = self.step.compiled.segments.iter();
        let pass = segments.fold(0u64, |total, segment| {
            total.saturating_add(segment.trips.saturating_mul(segment.graph.nodes.len() as u64))
        });
        pass.saturating_mul(self.step.pipeline.micro_batches)
    }

    fn unroll(&self, visitor: &mut dyn FnMut(Event<'_>)) -> Result<()> {
        let (step, times, pipeline) = (&self.step, &self.times, self.step.pipeline);
        let states: Vec<[ByKind; 2]> = (0..pipeline.stages).map(|stage| step.state_bytes(stage)).collect();
        let mut stages = vec![Progress::default(); pipeline.stages];
        pipeline.unroll(&times.passes.chunks, step.blocks_on_sends(), |task, timing| {
            let (place, is_last) = (task.stage, task.micro_batch + 1 == pipeline.micro_batches);
            let pass = if pipeline.micro_batches == 1 {
                PassLabel::Only
            } else {
                PassLabel::MicroBatch(task.micro_batch)
            };
            stages[place].clocks = times.passes.entry(timing.start, task.is_backward);
            self.observe(task, pass, states[place][0], &mut stages[place], visitor, |lanes| {
                lanes.pass(task.position, task.is_backward, is_last)
            });
            let receiver = if task.is_backward {
                task.position.checked_sub(1)
            } else {
                Some(task.position + 1).filter(|&next| next < step.chunks.len())
            };
            if let Some(receiver) = receiver {
                let name = if task.is_backward {
                    "activation gradients"
                } else {
                    "activations"
                };
                let (kind, group, peer) = (
                    CollectiveKind::SendReceive,
                    Group::Pipeline,
                    Some(receiver % pipeline.stages),
                );
                let (bytes, (start, end)) = (times.passes.sent_bytes[receiver.min(task.position)], timing.sent);
                visitor(Event::Traffic(Traffic {
                    place,
                    pass,
                    name,
                    kind,
                    group,
                    peer,
                    bytes,
                    start,
                    end,
                }));
            }
        });

        let (pass, last_stage) = (PassLabel::Only, pipeline.stages - 1);
        for (place, progress) in stages.iter_mut().enumerate() {
            let task = Task {
                stage: place,
                position: place,
                micro_batch: 0,
                is_backward: true,
            };
            self.observe(task, pass, states[place][0], progress, visitor, |lanes| lanes.drain());
            let (bytes, start, end) = times.tied;
            if bytes > 0 && (place == 0 || place == last_stage) {
                // Each of the two sends its gradient to the other.
                let (kind, group, peer) = (CollectiveKind::SendReceive, Group::Pipeline, Some(last_stage - place));
                visitor(Event::Traffic(Traffic {
                    place,
                    pass,
                    name: "tied gradients",
                    kind,
                    group,
                    peer,
                    bytes,
                    start,
                    end,
                }));
            }
            let (update, live) = (times.update(place), states[place][1] + progress.waiting);
            update
                .timeline
                .unroll(&update.graph, Clocks::idle_at(times.update_at), None, &mut |run| {
                    visitor(Event::Node { place, pass, run, live })
                });
            progress.clocks = Clocks::idle_at(times.update_at + update.timeline.duration());
            self.observe(task, pass, live, progress, visitor, |lanes| {
                _ = step.gather_weights(place, lanes)
            });
        }
        Ok(())
    }
}
