//! From the events of a replay to a [`Chart`]: every span, with those that it waits for.

use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use super::reader::{Reader, memory_at, sample};
use super::{Chart, Span, waits};
use crate::error::Result;
use crate::graph::{Graph, Role, ValueId};
use crate::machine::{Event, PassLabel};
use crate::schedule::NodeRun;
use crate::simulator::Simulation;

struct Dependencies {
    /// The span after which each value of each graph was last there, and in which pass.
    producers: FxHashMap<(*const Graph, ValueId), (PassLabel, Option<u32>)>,
    /// The latest node of each place.
    latest: Vec<Option<u32>>,
}

impl Chart {
    pub fn of(simulation: &Simulation) -> Result<Self> {
        let places = simulation.report.devices.len();
        let mut step = Self {
            memory: vec![Vec::new(); places],
            ..Self::default()
        };
        let mut reader = Reader::new(simulation);
        let mut dependencies = Dependencies {
            producers: FxHashMap::default(),
            latest: vec![None; places],
        };
        simulation.unroll(&mut |event| {
            let first = step.spans.len();
            step.spans.extend(reader.spans(&event));
            if let Event::Node { place, pass, run, .. } = event {
                let kernel = (run.start < run.end).then_some(first as u32);
                dependencies.link(place, pass, &run, kernel, &mut step.spans);
            }
            if let Some((place, time, live)) = memory_at(&event) {
                sample(&mut step.memory[place], time, live);
            }
        })?;
        step.spans
            .extend(reader.take_passes().map(|pass| reader.bracket(&pass)));
        step.labels = reader.labels;
        step.sort();
        waits::link_traffic(&mut step);
        Ok(step)
    }

    fn sort(&mut self) {
        let mut order: Vec<u32> = (0..self.spans.len() as u32).collect();
        order.sort_by_key(|&index| self.spans[index as usize].start);
        let mut moved_to = vec![0; order.len()];
        (0..).zip(order).for_each(|(new, old)| moved_to[old as usize] = new);
        for (span, &own) in self.spans.iter_mut().zip(&moved_to) {
            span.parents
                .iter_mut()
                .for_each(|parent| *parent = moved_to[*parent as usize]);
            // Grappler's scheduler may start a node before one of its inputs.
            span.parents.retain(|parent| *parent < own);
        }
        self.spans.sort_by_key(|span| span.start);
    }
}

impl Dependencies {
    /// `kernel` is the span of the run, unless that takes no time.
    fn link(&mut self, place: usize, pass: PassLabel, run: &NodeRun<'_>, kernel: Option<u32>, spans: &mut [Span]) {
        let NodeRun { graph, node, .. } = *run;
        let level = std::ptr::from_ref(graph);
        // What a body or a block is handed, or hands back, comes from whatever ran before.
        let producer = |value| match self.producers.get(&(level, value)) {
            Some(&(made_in, span)) if made_in == pass => span,
            _ => self.latest[place],
        };
        let handed = self.latest[place].filter(|_| node.role() == Some(Role::Argument));
        let mut parents: SmallVec<[u32; 4]> = node.awaited().filter_map(producer).chain(handed).collect();
        parents.sort_unstable();
        parents.dedup();
        let last_parent = parents.iter().copied().max_by_key(|&parent| spans[parent as usize].end);
        if let Some(own) = kernel {
            spans[own as usize].parents = parents;
            self.latest[place] = kernel;
        }
        let done = kernel.or(last_parent);
        self.producers
            .extend(node.produced().map(|value| ((level, value), (pass, done))));
    }
}
