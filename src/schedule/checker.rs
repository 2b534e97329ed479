//! A slow audit of timelines and of what the tracker makes of them. It works from the rules alone, and calls no code of
//! the scheduler or the tracker.

use std::collections::{BTreeMap, BTreeSet};

use super::{Lane, Slot, Timeline};
use crate::graph::{Graph, Id, Node, Op, Role, ValueId};
use crate::memory::{Area, Buffer, Lifetimes};
use crate::runtime::Runtime;
use crate::units::Picos;

type Span = (Picos, Picos);

fn span(slot: &Slot) -> Span {
    (slot.start.cold, slot.end.cold)
}

fn intersect<T: Ord + Copy>(a: (T, T), b: (T, T)) -> bool {
    a.0.max(b.0) < a.1.min(b.1)
}

/// Every node runs once, after what it waits for, and alone on its resource.
pub fn check_timeline(graph: &Graph, timeline: &Timeline) {
    let mut ran: Vec<usize> = timeline.slots.iter().map(|slot| slot.node.index()).collect();
    ran.sort_unstable();
    assert_eq!(ran, (0..graph.nodes.len()).collect::<Vec<_>>(), "each node runs once");
    let mut bodies = timeline.bodies.iter();
    for (position, slot) in timeline.slots.iter().enumerate() {
        let (node, (start, end)) = (&graph[slot.node], span(slot));
        let name = &node.name;
        assert!(
            start <= end && end <= timeline.summary.cold,
            "{name} runs within the pass"
        );
        match &node.op {
            Op::Repeat(repeat) => check_timeline(&repeat.body, bodies.next().expect("a timeline for each body")),
            _ => assert_eq!(end - start, slot.cost.total, "{name} takes its cost"),
        }
        assert!(start == end || slot.launch.0 <= start, "{name} starts after its launch");
        for (other_position, other) in timeline
            .slots
            .iter()
            .enumerate()
            .filter(|&(other, _)| other != position)
        {
            let earlier = &graph[other.node];
            let gives = |value: &ValueId| earlier.outputs.contains(value) || earlier.token == Some(*value);
            if node.inputs.iter().chain(&node.after).any(gives) {
                assert!(
                    other_position < position && other.end.cold <= start,
                    "{name} waits for {}",
                    earlier.name
                );
            }
            let shares_lane = (earlier.device, other.lane) == (node.device, slot.lane);
            assert!(
                !(shares_lane && intersect(span(slot), span(other))),
                "{name} and {} share a lane",
                earlier.name
            );
            // Chains have a pool of workers for each device.
            let is_pooled_apart = !timeline.chains.is_empty()
                && (earlier.device != node.device
                    || [slot.lane, other.lane]
                        .iter()
                        .any(|lane| matches!(lane, Lane::Link { .. })));
            let shares_worker = other.worker == slot.worker && !is_pooled_apart;
            assert!(
                !(shares_worker && intersect(slot.launch, other.launch)),
                "{name} and {} share a worker",
                earlier.name
            );
        }
    }
    for (index, one) in timeline.host_spans.iter().enumerate() {
        for other in timeline.host_spans[..index]
            .iter()
            .filter(|other| (other.phase, other.thread) == (one.phase, one.thread))
        {
            let is_direct_callback = matches!(graph[one.node].op, Op::Collective(_));
            assert!(
                is_direct_callback || !intersect((one.start, one.end), (other.start, other.end)),
                "a host thread does one thing"
            );
        }
    }
    let summary = timeline.summary;
    assert!(
        summary.compute <= summary.queued && summary.queued <= summary.cold,
        "the parts of the step add up"
    );
}

fn touches_data(node: &Node) -> bool {
    !matches!(node.op, Op::Source(_) | Op::View | Op::Forward | Op::Control)
}

/// The memory of a graph without loops, worked out again.
pub struct Audit<'a> {
    graph: &'a Graph,
    timeline: &'a Timeline,
    runtime: &'a Runtime,
    /// The value that each value is stored in, as the file has it and after the tracker's merges.
    file_owners: BTreeMap<ValueId, ValueId>,
    owners: BTreeMap<ValueId, ValueId>,
    /// The node that makes each owner.
    makers: BTreeMap<ValueId, &'a Node>,
}

impl<'a> Audit<'a> {
    /// Also checks every overwrite.
    pub fn new(graph: &'a Graph, timeline: &'a Timeline, runtime: &'a Runtime, tracked: &Lifetimes<'_>) -> Self {
        let (file_owners, owners, makers) = Default::default();
        let mut audit = Self {
            graph,
            timeline,
            runtime,
            file_owners,
            owners,
            makers,
        };
        let merge_of = |node: &Node| {
            tracked
                .merges
                .iter()
                .find(|merge| std::ptr::eq(merge.node, node) && merge.refused.is_none())
                .map(|merge| merge.input)
        };
        for node in graph.nodes.iter() {
            for (port, &output) in node.outputs.iter().enumerate() {
                let shared = match node.op {
                    Op::Forward => Some(node.inputs[port]),
                    _ if node.op == Op::View || (node.in_place && port == 0) => Some(node.inputs[0]),
                    _ => None,
                };
                audit
                    .file_owners
                    .insert(output, shared.map_or(output, |input| audit.file_owners[&input]));
                audit.owners.insert(
                    output,
                    shared.or(merge_of(node)).map_or(output, |input| audit.owners[&input]),
                );
                audit.makers.insert(output, node);
                if let Some(companion) = graph[output].companion {
                    audit.owners.insert(companion, companion);
                    audit.makers.entry(companion).or_insert(node);
                }
            }
        }
        for slot in &timeline.slots {
            let node = &graph[slot.node];
            node.in_place.then(|| audit.check_overwrite(slot));
            merge_of(node)
                .into_iter()
                .for_each(|input| audit.check_merge(slot, input));
        }
        audit
    }

    /// The other kernels that read the same bytes as `value`.
    fn other_readers(&self, slot: &Slot, value: ValueId) -> impl Iterator<Item = &Slot> {
        let (writer, owner) = (slot.node, self.file_owners[&value]);
        self.timeline.slots.iter().filter(move |other| {
            let node = &self.graph[other.node];
            other.node != writer
                && touches_data(node)
                && node.inputs.iter().any(|input| self.file_owners[input] == owner)
        })
    }

    /// Each reader sees the bytes that it would see in program order.
    fn check_overwrite(&self, slot: &Slot) {
        let node = &self.graph[slot.node];
        for reader in self.other_readers(slot, node.inputs[0]) {
            let (first, second) = if reader.node < slot.node {
                (reader, slot)
            } else {
                (slot, reader)
            };
            assert!(
                first.end.cold <= second.start.cold,
                "{} races with {}",
                node.name,
                self.graph[reader.node].name
            );
        }
    }

    fn check_merge(&self, slot: &Slot, input: ValueId) {
        let (node, owner) = (&self.graph[slot.node], self.file_owners[&input]);
        let name = &node.name;
        assert!(
            self.other_readers(slot, input)
                .all(|reader| reader.end.cold <= slot.start.cold),
            "{name} destroys an operand"
        );
        assert!(
            node.inputs
                .iter()
                .all(|other| *other == input || self.file_owners[other] != owner),
            "{name} destroys its own operand"
        );
        assert!(
            !self
                .graph
                .outputs
                .iter()
                .any(|output| self.file_owners.get(output) == Some(&owner)),
            "{name} destroys an output"
        );
        assert!(
            !matches!(self.makers[&owner].op, Op::Source(_)),
            "{name} destroys an input or a weight"
        );
        assert_eq!(
            self.graph[owner].bytes(),
            self.graph[node.outputs[0]].bytes(),
            "{name} fits its input"
        );
        assert_eq!(
            self.makers[&owner].device, node.device,
            "{name} writes on its own device"
        );
    }

    fn owners_of(&self, values: impl Iterator<Item = ValueId>) -> BTreeSet<ValueId> {
        let with_companions = values
            .flat_map(|value| [Some(value), self.graph[value].companion])
            .flatten();
        with_companions
            .filter_map(|value| self.owners.get(&value).copied())
            .collect()
    }

    fn size(&self, owner: ValueId) -> u64 {
        self.graph[owner].bytes().div_ceil(self.runtime.alignment.0) * self.runtime.alignment.0
    }

    /// When each buffer is needed, with `when` placing each node that counts between `whole.0` and `whole.1`.
    fn needs<T: Ord + Copy>(
        &self,
        whole: (T, T),
        when: impl Fn(usize, &Slot) -> Option<(T, T)>,
    ) -> BTreeMap<ValueId, (T, T)> {
        let mut needs = BTreeMap::<ValueId, (T, T)>::new();
        let mut need = |owner, (from, to): (T, T)| {
            let known = needs.entry(owner).or_insert((from, to));
            *known = (known.0.min(from), known.1.max(to));
        };
        for (position, slot) in self.timeline.slots.iter().enumerate() {
            let node = &self.graph[slot.node];
            for owner in self.owners_of(node.inputs.iter().chain(&node.outputs).copied()) {
                when(position, slot).into_iter().for_each(|time| need(owner, time));
                match self.makers[&owner].op {
                    Op::Source(Role::Input) if !self.runtime.holds_inputs => need(owner, (whole.0, whole.0)),
                    Op::Source(_) => need(owner, whole),
                    _ => {}
                }
            }
        }
        self.owners_of(self.graph.outputs.iter().copied())
            .into_iter()
            .for_each(|owner| need(owner, (whole.1, whole.1)));
        needs
    }

    /// From the first kernel that touches each buffer to the last.
    fn needs_in_time(&self) -> BTreeMap<ValueId, Span> {
        self.needs((Picos::ZERO, Picos::MAX), |_, slot| {
            Some(span(slot)).filter(|(start, end)| start < end)
        })
    }

    fn live_at<T: Ord + Copy>(&self, needs: &BTreeMap<ValueId, (T, T)>, device: u16, moment: T) -> u64 {
        let is_live = |&(owner, need): &(&ValueId, &(T, T))| {
            self.makers[owner].device == device && need.0 <= moment && moment < need.1
        };
        needs.iter().filter(is_live).map(|(&owner, _)| self.size(owner)).sum()
    }

    /// While a kernel runs, the tracker's peak covers all that is needed. Where kernels take turns, its figure for
    /// each step is exact.
    pub fn check_live_bytes(&self, device: u16, live: &[u64], peak: u64) {
        assert_eq!(live.iter().max(), Some(&peak));
        let kernels: Vec<Span> = self
            .timeline
            .slots
            .iter()
            .map(span)
            .filter(|(start, end)| start < end)
            .collect();
        let needs = self.needs_in_time();
        for &(start, _) in &kernels {
            assert!(
                self.live_at(&needs, device, start) <= peak,
                "more than the peak is needed at {start:?}"
            );
        }
        if kernels.windows(2).all(|pair| pair[0].1 <= pair[1].0) {
            let needs = self.needs((0, live.len()), |position, _| Some((position, position + 1)));
            let expected: Vec<u64> = (0..live.len()).map(|step| self.live_at(&needs, device, step)).collect();
            assert_eq!(live, expected);
        } else {
            let all: u64 = needs
                .keys()
                .chain(self.owners.values())
                .collect::<BTreeSet<_>>()
                .into_iter()
                .map(|&owner| self.size(owner))
                .sum();
            assert!(peak <= all, "no buffer is counted twice");
        }
    }

    /// Every buffer has a place, which it shares with none that is needed at the same time.
    pub fn check_plan(&self, area: Area, plan: &[(&Buffer, u64)], arena: u64) {
        let is_planned = |owner: &ValueId| {
            let maker = self.makers[owner];
            maker.device == area.device && self.size(*owner) > 0 && matches!(maker.role(), None | Some(Role::Input))
        };
        let place = |(owner, need): (ValueId, Span)| {
            let &(_, offset) = plan
                .iter()
                .find(|(buffer, _)| buffer.value == Some(owner))
                .expect("a place for each buffer");
            assert!(offset % self.runtime.alignment.0 == 0 && offset + self.size(owner) <= arena);
            (need, (offset, offset + self.size(owner)))
        };
        let boxes: Vec<_> = self
            .needs_in_time()
            .into_iter()
            .filter(|(owner, _)| is_planned(owner))
            .map(place)
            .collect();
        for (index, one) in boxes.iter().enumerate() {
            let clash = boxes[..index]
                .iter()
                .find(|other| intersect(one.0, other.0) && intersect(one.1, other.1));
            assert_eq!(clash, None, "it overlaps {one:?}");
        }
    }
}
