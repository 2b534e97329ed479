//! Layers as `Repeat`s: each run of a repeating pattern is built once.

use compact_str::format_compact;

use super::{Emitter, Flow, Flows, present};
use crate::error::{Result, ensure};
use crate::graph::{Op, Repeat, Role};
use crate::import::transformer::plan::{Action, Dims, Layers, Width};

/// The longest pattern of layer kinds that is folded as one body.
const LONGEST_PERIOD: usize = 8;

/// `count` times the `period` layers from `start` on.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
struct RepeatedLayers {
    start: usize,
    period: usize,
    count: usize,
}

/// From each place on, the pattern that covers the most layers.
fn runs<Kind: PartialEq>(kinds: &[Kind], longest_period: usize) -> Vec<RepeatedLayers> {
    let (mut runs, mut start) = (Vec::new(), 0);
    while start < kinds.len() {
        let rest = &kinds[start..];
        let run = |period| RepeatedLayers {
            start,
            period,
            count: rest
                .chunks(period)
                .take_while(|chunk| **chunk == rest[..period])
                .count(),
        };
        let longer = (2..=longest_period.min(rest.len() / 2))
            .map(run)
            .filter(|run| run.count > 1);
        let best = longer.fold(run(1), |best, run| {
            if run.period * run.count > best.period * best.count {
                run
            } else {
                best
            }
        });
        start += best.period * best.count;
        runs.push(best);
    }
    runs
}

impl Emitter<'_> {
    pub(super) fn layers(
        &mut self,
        name: &str,
        layers: &Layers,
        inputs: &[Option<Flow>],
        carried: usize,
    ) -> Result<Flows> {
        let class = |index: usize| self.architecture.class_of(layers.tower, layers.first + index as u64);
        let kinds: Vec<_> = layers
            .order
            .iter()
            .enumerate()
            .map(|(index, &body)| (body, class(index)))
            .collect();
        let longest_period = if self.build.single_layers { 1 } else { LONGEST_PERIOD };
        let (runs, module, mut flows) = (runs(&kinds, longest_period), self.module.clone(), inputs.to_vec());
        for &run in &runs {
            let name = match runs.len() {
                1 => format_compact!("{module}{name}"),
                _ => format_compact!("{module}{name}_from_{}", layers.first + run.start as u64),
            };
            if flows[0].is_some() {
                self.repeat(&name, layers, run, &mut flows, carried)?;
            } else {
                self.resting_weights(&name, layers, run)?;
            }
        }
        Ok(flows)
    }

    /// Makes the emitter stand for one place in the pattern of a run.
    fn stand_for(&mut self, name: &str, layers: &Layers, run: RepeatedLayers, place: usize) {
        let index = |trip: usize| (layers.first as usize + run.start + trip * run.period + place) as u32;
        self.layers = (0..run.count).map(index).collect();
        self.prefix = match run.period {
            1 => format_compact!("{name}/"),
            _ => format_compact!("{name}/{place}/"),
        };
    }

    fn repeat(
        &mut self,
        name: &str,
        layers: &Layers,
        run: RepeatedLayers,
        flows: &mut Flows,
        carried: usize,
    ) -> Result<()> {
        let outer = present(flows);
        let types: Vec<_> = outer
            .iter()
            .map(|&value| (self.builder.tensor(value).dtype, self.dims(value)))
            .collect();
        let mut child = self.builder.child()?;
        let mut inner = Emitter {
            builder: &mut child,
            layers: Vec::new(),
            prefix: "".into(),
            module: format_compact!("{name}/"),
            ..*self
        };
        let mut slots = flows.clone();
        for (index, flow) in slots.iter_mut().flatten().enumerate() {
            let name = if index == 0 {
                "input".to_owned()
            } else {
                format!("input_{index}")
            };
            flow.value = inner.add(
                &name,
                "Argument",
                Op::Source(Role::Argument),
                &[],
                &types[index..=index],
            )?[0];
        }
        let arguments = present(&slots);
        for place in 0..run.period {
            inner.stand_for(name, layers, run, place);
            let results = inner.body(&layers.bodies[layers.order[run.start + place]], slots.clone())?;
            slots.splice(..carried, results);
        }
        let results = present(&slots[..carried]);
        let keeps_shapes = results
            .iter()
            .zip(&types)
            .all(|(&result, (_, dims))| inner.dims(result) == *dims);
        ensure!(
            keeps_shapes && results.len() == present(&flows[..carried]).len(),
            "the layers of `{name}` return other rows than they are given"
        );
        child.graph.inputs = arguments.to_vec();
        child.graph.outputs = results.to_vec();
        let repeat = Repeat {
            count: run.count as u64,
            carried: results.len(),
            layers: true,
            body: self.builder.adopt(child),
        };
        self.module.clear();
        let values = self.add(
            name,
            "Layers",
            Op::Repeat(Box::new(repeat)),
            &outer,
            &types[..results.len()],
        )?;
        flows
            .iter_mut()
            .flatten()
            .zip(values)
            .for_each(|(flow, value)| flow.value = value);
        Ok(())
    }

    /// A tower at rest still takes its memory: each of its weights is one tensor for all the layers of a run.
    fn resting_weights(&mut self, name: &str, layers: &Layers, run: RepeatedLayers) -> Result<()> {
        for place in 0..run.period {
            self.stand_for(name, layers, run, place);
            for step in &layers.bodies[layers.order[run.start + place]].steps {
                if let Action::Weight(weight) = &step.action {
                    self.enter(step);
                    let dims: Dims = [Width::whole(run.count as u64)]
                        .iter()
                        .chain(&weight.dims)
                        .copied()
                        .collect();
                    self.weight(&step.name, weight, dims)?;
                }
            }
        }
        self.layers.clear();
        self.prefix.clear();
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_layer_is_in_one_run_of_its_own_kind() {
        let shapes = |kinds: &str| {
            runs(kinds.as_bytes(), LONGEST_PERIOD)
                .iter()
                .map(|run| (run.period, run.count))
                .collect::<Vec<_>>()
        };
        assert_eq!(shapes("dddeeeee"), [(1, 3), (1, 5)]);
        assert_eq!(shapes("ssfssfssfss"), [(3, 3), (1, 2)]);
        assert_eq!(shapes("dabababc"), [(1, 1), (2, 3), (1, 1)]);
    }
}
