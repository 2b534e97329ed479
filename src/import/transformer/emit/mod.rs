//! From a plan to the graph of one pass or one step of generation. Every tensor is given with the labels of its axes.

mod layers;
mod mixing;
mod pieces;

use std::rc::Rc;
use std::sync::Arc;

use compact_str::{CompactString, format_compact};
use smallvec::smallvec;

use super::plan::{Action, Body, Dims, PlannedOp, Stream, Weight, Width};
use super::{Architecture, Build};
use crate::error::{Result, ensure, error};
use crate::graph::{
    Axis, Builder, DType, Func, Lowered, Movement, Node, Op, Origin, Part, Role, Sequences, Shape, Tensor, ValueId,
    Values,
};

/// A tensor, with the sequences that its rows belong to. A weight has none.
#[derive(Debug, Clone)]
struct Flow {
    value: ValueId,
    batch: Rc<[Sequences]>,
}

/// The inputs or the results of a step. One that is not there belongs to a tower at rest.
type Flows = Vec<Option<Flow>>;

struct Emitter<'a> {
    builder: &'a mut Builder,
    architecture: &'a Architecture,
    build: &'a Build,
    /// The model's own input.
    batch: &'a [Sequences],
    /// The layers that the body stands for.
    layers: Vec<u32>,
    /// What the names of the body start with.
    prefix: CompactString,
    /// The module and the part of the step at hand.
    module: CompactString,
    part: Part,
}

pub fn emit(architecture: &Architecture, builder: &mut Builder, build: &Build, whole: Sequences) -> Result<()> {
    let plan = architecture.plan_for(build)?;
    let batch = build
        .step
        .as_ref()
        .map_or(std::slice::from_ref(&whole), |step| &step.batch);
    ensure!(
        rows(batch) > 0,
        "the input has no tokens",
        help("give a batch and a length of 1 or more")
    );
    let mut emitter = Emitter {
        builder,
        architecture,
        build,
        batch,
        layers: Vec::new(),
        prefix: CompactString::default(),
        module: CompactString::default(),
        part: Part::Other,
    };
    let results = emitter.body(&plan.body, Vec::new())?;
    builder.graph.outputs = results.into_iter().flatten().map(|flow| flow.value).collect();
    ensure!(
        !builder.graph.outputs.is_empty(),
        "the model computes nothing from this input"
    );
    builder.guesses.extend(&plan.guesses);
    Ok(())
}

fn rows(batch: &[Sequences]) -> u64 {
    batch.iter().fold(0, |total, group| {
        total.saturating_add(group.count.saturating_mul(group.queries))
    })
}

fn sequences(batch: &[Sequences]) -> u64 {
    batch.iter().fold(0, |total, group| total.saturating_add(group.count))
}

fn whole(count: u64, length: u64) -> Sequences {
    Sequences {
        count,
        queries: length,
        context: length,
    }
}

fn present(flows: &[Option<Flow>]) -> Values {
    flows.iter().flatten().map(|flow| flow.value).collect()
}

impl Emitter<'_> {
    fn body(&mut self, body: &Body, mut slots: Flows) -> Result<Flows> {
        for step in &body.steps {
            let inputs: Flows = step
                .inputs
                .iter()
                .map(|slot| slot.and_then(|slot| slots[slot].clone()))
                .collect();
            self.enter(step);
            let mut results = self.step(step, &inputs)?;
            results.resize(step.results, None);
            slots.extend(results);
        }
        Ok(body.results.iter().map(|&slot| slots[slot].clone()).collect())
    }

    fn enter(&mut self, step: &PlannedOp) {
        self.part = step.part;
        self.module = match step.module.is_empty() {
            true => self.prefix.clone(),
            false => format_compact!("{}{}/", self.prefix, step.module),
        };
    }

    fn step(&mut self, step: &PlannedOp, inputs: &[Option<Flow>]) -> Result<Flows> {
        let name = step.name.as_str();
        let x = match (&step.action, inputs.first()) {
            (&Action::Tokens(stream), _) => return Ok(vec![self.tokens(name, stream)?]),
            (&Action::Signal { copies, length, width }, _) => {
                let starting = self.batch.iter().filter(|group| group.queries == group.context);
                let count = starting.map(|group| group.count).sum::<u64>().saturating_mul(copies);
                let dims = smallvec![
                    Width::whole(count),
                    Width::new(length, Axis::Sequence),
                    Width::whole(width)
                ];
                let batch = Rc::from([whole(count, length)]);
                return Ok(vec![self.input(name, self.architecture.dtype, dims, batch)?]);
            }
            (Action::Weight(weight), _) => {
                let value = self.weight(name, weight, weight.dims.clone())?;
                return Ok(vec![Some(Flow {
                    value,
                    batch: Rc::default(),
                })]);
            }
            (Action::Layers(layers), _) => return self.layers(name, layers, inputs, step.results),
            (_, Some(Some(x))) => x,
            _ => return Ok(Vec::new()),
        };
        ensure!(
            !x.batch.is_empty(),
            "`{name}` is given a weight in the place of its first tensor"
        );
        let mut batch = x.batch.clone();
        let all = present(inputs);
        let values: Values = match &step.action {
            Action::Lookup => {
                let table = *all.get(1).ok_or_else(|| error!("`{name}` has no table"))?;
                let mut dims = self.dims(x.value);
                dims.extend(self.dims(table).pop());
                smallvec![self.op(name, "Embedding", Op::Gather, &[table, x.value], dims)?]
            }
            Action::Project { targets, is_joined } => self.project(inputs, targets, *is_joined)?,
            &Action::Norm { kind, columns } => smallvec![self.norm(name, &all, kind, columns)?],
            // A sum that has lost its other terms.
            Action::Map { func: Func::Add, .. } | Action::Splice if all.len() == 1 => all,
            &Action::Map { func, width } => smallvec![self.element_wise(name, func, &all, width)?],
            Action::Gate { func, product } => smallvec![self.gate(name, product, *func, &all)?],
            Action::Rotary => self.rotary(name, &all)?,
            Action::Dropout if self.build.training => smallvec![self.map(name, "Dropout", Func::Dropout, &all)?],
            Action::Dropout => all,
            Action::Pick { to_generate: true } if self.build.step.is_none() => all,
            &Action::View(width) => smallvec![self.op(name, "View", Op::View, &all, self.widened(x.value, width))?],
            &Action::Regroup { length, width } => {
                let count = sequences(&batch);
                batch = Rc::from([whole(count, length)]);
                let dims = smallvec![Width::whole(count), Width::new(length, Axis::Sequence), width];
                smallvec![self.op(name, "Regroup", Op::Copy(Movement::Plain), &all, dims)?]
            }
            Action::Pick { .. } => {
                let count = sequences(&batch);
                batch = Rc::from([whole(count, 1)]);
                let dims = smallvec![Width::whole(count), self.width(x.value)];
                smallvec![self.op(name, "Slice", Op::Copy(Movement::Slice), &all, dims)?]
            }
            Action::Splice => smallvec![self.op(name, "Splice", Op::Scatter, &all, self.dims(x.value))?],
            Action::Provided if all.len() == inputs.len() => return Ok(inputs[all.len() - 1..].to_vec()),
            Action::Cache(cache) => self.cache(name, x, cache)?.into_iter().collect(),
            &Action::State { width, in_fp32 } => self.state(name, x, width, in_fp32)?.into_iter().collect(),
            Action::Attention(scores) => smallvec![self.attention(name, x, inputs, scores)?],
            Action::Select { scores, top } => smallvec![self.select(name, x, inputs, scores, *top)?],
            Action::Recurrence(update) => smallvec![self.recurrence(name, x, &all, update)?],
            &Action::Dispatch { top } if all.len() == 2 => self.dispatch(name, &all, top)?,
            Action::Combine if all.len() == 4 => {
                let dims = self.widened(x.value, self.width(all[1]));
                smallvec![self.op(name, "Combine", Op::Route, &all[1..], dims)?]
            }
            _ => Values::new(),
        };
        let flow = |value| {
            Some(Flow {
                value,
                batch: batch.clone(),
            })
        };
        Ok(values.into_iter().map(flow).collect())
    }

    /// In a step of generation, an encoder reads the prompts, and its decoder writes one token for each sequence.
    fn tokens(&mut self, name: &str, stream: Stream) -> Result<Option<Flow>> {
        let is_prompt = |group: &Sequences| group.queries > 1 || group.context == 1;
        let groups = self.batch.iter().copied();
        let batch: Rc<[Sequences]> = match (stream, &self.build.step) {
            (Stream::Whole, _) | (_, None) => groups.collect(),
            (Stream::Source, _) => groups.filter(is_prompt).collect(),
            (Stream::Target, _) => groups
                .map(|group| {
                    if is_prompt(&group) {
                        whole(group.count, 1)
                    } else {
                        group
                    }
                })
                .collect(),
        };
        // A step of generation packs its sequences into one row.
        let count = if self.build.step.is_some() {
            1
        } else {
            sequences(&batch)
        };
        let dims = smallvec![Width::whole(count), Width::new(rows(&batch) / count, Axis::Sequence)];
        self.input(name, DType::Int64, dims, batch)
    }

    fn input(&mut self, name: &str, dtype: DType, dims: Dims, batch: Rc<[Sequences]>) -> Result<Option<Flow>> {
        if rows(&batch) == 0 {
            return Ok(None);
        }
        let value = self.add(name, "Input", Op::Source(Role::Input), &[], &[(dtype, dims)])?[0];
        self.builder.graph.inputs.push(value);
        Ok(Some(Flow { value, batch }))
    }

    fn weight(&mut self, name: &str, weight: &Weight, dims: Dims) -> Result<ValueId> {
        let value = self.op(name, "Weight", Op::Source(Role::Weight), &[], dims)?;
        if let Some(id) = self.builder.last() {
            self.builder.graph[id].details.origin = Some(Arc::new(Origin {
                tower: weight.tower,
                layers: self.layers.clone(),
                module: weight.stored_as.clone(),
                is_bias: weight.is_bias,
            }));
        }
        Ok(value)
    }

    fn dims(&self, value: ValueId) -> Dims {
        let value = &self.builder.graph[value];
        value
            .shape
            .iter()
            .zip(value.axes)
            .map(|(&size, axis)| Width::new(size, axis))
            .collect()
    }

    fn width(&self, value: ValueId) -> Width {
        self.dims(value).pop().unwrap_or(Width::whole(1))
    }

    /// The dimensions of `value`, with another last axis.
    fn widened(&self, value: ValueId, width: Width) -> Dims {
        let mut dims = self.dims(value);
        dims.pop();
        dims.push(width);
        dims
    }

    fn add(
        &mut self,
        name: &str,
        op_name: &str,
        op: Op,
        inputs: &[ValueId],
        outputs: &[(DType, Dims)],
    ) -> Result<Values> {
        let shape = |dims: &Dims| dims.iter().map(|width| width.size).collect::<Shape>();
        let tensors = outputs.iter().map(|(dtype, dims)| Tensor::new(*dtype, shape(dims)));
        let node = Node {
            part: self.part,
            ..Node::named(format_compact!("{}{name}", self.module), op_name)
        };
        let values = self.builder.add(node, inputs, Lowered::many(op, tensors))?;
        for (&value, (_, dims)) in values.iter().zip(outputs) {
            let labels = self.builder.graph[value].axes.iter_mut();
            labels.zip(dims).for_each(|(label, width)| *label = width.axis);
        }
        Ok(values)
    }

    /// A node with one result, in the model's type.
    fn op(&mut self, name: &str, op_name: &str, op: Op, inputs: &[ValueId], dims: Dims) -> Result<ValueId> {
        Ok(self.add(name, op_name, op, inputs, &[(self.architecture.dtype, dims)])?[0])
    }

    /// An element-wise node shaped like its first input.
    fn map(&mut self, name: &str, op_name: &str, func: Func, inputs: &[ValueId]) -> Result<ValueId> {
        self.op(name, op_name, Op::Map(func), inputs, self.dims(inputs[0]))
    }
}
