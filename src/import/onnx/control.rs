//! Functions, branches and loops. Calls and branches are inlined, and a loop becomes a `Repeat`.

use std::sync::Arc;

use super::lower::{Scope, Site, Slot};
use super::ops::Row;
use super::ops::Rule::Whole;
use super::program::{Function, Subgraph};
use super::sequences;
use crate::error::{Result, bail, ensure, error};
use crate::graph::{
    Attributes, Builder, DType, Func, Loop, Lowered, Movement, Node, Op, Role, Tensor, Trip, ValueId, Values,
    resolve_axis, rules,
};

pub const ROWS: &[Row] = &[("If", Whole(branch)), ("Loop", Whole(repeat)), ("Scan", Whole(scan))];

/// Exporters write a `while` loop as one of very many trips.
const LEAST_ENDLESS_TRIPS: f64 = i32::MAX as f64;

fn flattened(slots: &[Slot]) -> Values {
    slots.iter().flat_map(Slot::values).copied().collect()
}

/// The same slots in another graph, where `values` stand for theirs.
fn rebound(slots: &[Slot], mut values: &[ValueId]) -> Vec<Slot> {
    let rebind = |slot: &Slot| match (slot, values.split_off(..slot.values().len())) {
        (Slot::Tensor(_), Some(&[value])) => Slot::Tensor(value),
        (Slot::Sequence(_), Some(members)) => Slot::Sequence(members.into()),
        _ => Slot::Absent,
    };
    slots.iter().map(rebind).collect()
}

fn truth(builder: &Builder, value: ValueId) -> Option<bool> {
    builder.tensor(value).number().map(|number| number != 0.0)
}

impl Site<'_> {
    pub fn captured(&self, inner: &Subgraph) -> Vec<Slot> {
        inner.captured.iter().map(|&name| self.slots[name].clone()).collect()
    }

    /// The scope of a body that is lowered into a graph of its own, which control edges cannot enter.
    fn detached(&self) -> Scope<'_> {
        Scope {
            after: &[],
            ..self.scope
        }
    }

    /// Adds the node itself, as one that hands these results on.
    pub fn forward(&self, builder: &mut Builder, results: &[Slot]) -> Result<Vec<Slot>> {
        let values = flattened(results);
        let lowered = Lowered::many(Op::Forward, values.iter().map(|&value| builder.tensor(value).clone()));
        Ok(rebound(results, &builder.add(self.node.clone(), &values, lowered)?))
    }

    /// A node that does a part of this one's work.
    pub fn part(&self, suffix: &str) -> Node {
        self.node.derive(suffix, &self.node.op_name, Op::Control, &[], &[])
    }

    pub fn call(&self, builder: &mut Builder, function: &Function) -> Result<Vec<Slot>> {
        let attributes = Attributes([&self.attributes().0[..], &function.defaults.0].concat());
        let mut caller = self.node.clone();
        caller.details.attributes = Some(Arc::new(attributes));
        let mut arguments: Vec<Slot> = self.inputs().cloned().collect();
        arguments.resize(arguments.len().max(function.body.inputs.len()), Slot::Absent);
        let scope = Scope {
            caller: Some(&caller),
            ..self.scope
        };
        let results = builder.nested(|builder| scope.run(builder, &function.body, arguments))?;
        self.forward(builder, &results)
    }
}

fn branch(site: &Site<'_>, builder: &mut Builder) -> Result<Vec<Slot>> {
    let condition = site.input(0)?;
    let arms = [
        site.source.subgraph("then_branch")?,
        site.source.subgraph("else_branch")?,
    ];
    let captured = arms.map(|arm| site.captured(arm));
    let taken = match builder.decided(&site.node.name, condition) {
        Some(holds) => usize::from(holds == 0.0),
        None => {
            let [first, second] = captured.each_ref().map(|slots| flattened(slots));
            let values = [&first[..], &second].concat();
            builder.costliest_arm(&site.node.name, 2, &values, |trial, arm, values| {
                let arguments = rebound(&captured[arm], &values[arm * first.len()..]);
                site.detached().run(trial, &arms[arm].body, arguments).map(drop)
            })?
        }
    };
    site.keep_stored(builder, &arms[1 - taken].body)?;
    let after = [site.scope.after, &[condition]].concat();
    let scope = Scope {
        after: &after,
        ..site.scope
    };
    let results = builder.nested(|builder| scope.run(builder, &arms[taken].body, captured[taken].clone()))?;
    site.forward(builder, &results)
}

fn stacked(site: &Site<'_>, builder: &mut Builder, slots: &[Slot]) -> Result<Vec<ValueId>> {
    slots
        .iter()
        .map(|slot| sequences::as_tensor(site, builder, slot))
        .collect()
}

fn repeat(site: &Site<'_>, builder: &mut Builder) -> Result<Vec<Slot>> {
    let inner = site.source.subgraph("body")?;
    let (limit, condition) = (site.slot(0).tensor(), site.slot(1).tensor());
    let most = limit.and_then(|limit| builder.tensor(limit).number());
    let bound = most.filter(|&most| most < LEAST_ENDLESS_TRIPS).map(|most| most as u64);

    let counter = builder.source(site.part("/counter"), Role::Constant, Tensor::scalar(DType::Int64, 0.0))?;
    let variables: Vec<Slot> = site.inputs().skip(2).cloned().collect();
    let carried = [vec![counter], stacked(site, builder, &variables)?].concat();
    let outer = site.captured(inner);
    // The limit and the condition are listed so that the loop waits for them.
    let captured: Values = flattened(&outer).into_iter().chain(limit).chain(condition).collect();

    // One trip, and whether the body asks for another.
    let trip = |builder: &mut Builder, values: &[ValueId]| -> Result<Trip> {
        let (state, rest) = values.split_at(carried.len());
        let running = builder.source(site.part("/running"), Role::Constant, Tensor::scalar(DType::Bool, 1.0))?;
        let arguments = [state[0], running]
            .into_iter()
            .chain(state[1..].iter().copied())
            .map(Slot::Tensor);
        let results = site
            .detached()
            .run(builder, &inner.body, arguments.chain(rebound(&outer, rest)).collect())?;
        let mut outputs = stacked(site, builder, &results)?;
        ensure!(!outputs.is_empty(), "the loop's body returns no condition");
        let runs = truth(builder, outputs[0]);
        let next = rules::map(
            Func::Add,
            &[builder.tensor(state[0]), &Tensor::scalar(DType::Int64, 1.0)],
        )?;
        outputs[0] = builder.add(site.part("/count"), &state[..1], next)?[0];
        Ok(Trip { runs, outputs })
    };

    let mut spec = Loop {
        carried: &carried,
        captured: &captured,
        count: None,
        bound,
    };
    spec.count = match condition.map(|condition| truth(builder, condition)) {
        _ if bound == Some(0) => bound,
        Some(Some(false)) => Some(0),
        Some(None) => None,
        None if bound.is_some() => bound,
        _ if limit.is_some() && most.is_none() => None,
        // The condition is tested after each trip, so one more trip runs than asks for another.
        _ => {
            let asking = builder.count_trips(&spec, |builder, values| {
                match builder.tensor(values[0]).number().zip(bound) {
                    Some((index, bound)) if index + 1.0 >= bound as f64 => Ok(Trip::stopped(&values[..carried.len()])),
                    _ => trip(builder, values),
                }
            })?;
            asking.map(|trips| trips + 1)
        }
    };
    let results = builder.repeat(site.node.clone(), &spec, |builder, values| {
        Ok(Trip {
            runs: None,
            ..trip(builder, values)?
        })
    })?;
    Ok(results[1..].iter().copied().map(Slot::Tensor).collect())
}

fn scan(site: &Site<'_>, builder: &mut Builder) -> Result<Vec<Slot>> {
    if site.source.opset < 9 {
        return site.opaque(builder, Some(&error!("before opset 9 it is another op")));
    }
    let (inner, inputs) = (site.source.subgraph("body")?, site.reads());
    let scanned = usize::try_from(site.attributes().need("num_scan_inputs", Attributes::int)?).unwrap_or(0);
    let Some(states) = inputs.len().checked_sub(scanned).filter(|_| scanned > 0) else {
        bail!("it cannot scan {scanned} of its {} inputs", inputs.len())
    };
    let axis = |key, index: usize| {
        site.attributes()
            .ints(key)
            .and_then(|axes| axes.get(index).copied())
            .unwrap_or(0)
    };
    let count = builder.tensor(inputs[states]).dim(axis("scan_input_axes", 0))?;
    let outer = site.captured(inner);
    let captured = [&inputs[states..], &flattened(&outer)].concat();
    let spec = Loop {
        carried: &inputs[..states],
        captured: &captured,
        count: Some(count),
        bound: None,
    };
    let results = builder.repeat(site.node.clone(), &spec, |builder, values| {
        let mut arguments: Vec<Slot> = values[..states].iter().copied().map(Slot::Tensor).collect();
        for (index, &whole) in values[states..inputs.len()].iter().enumerate() {
            let step = Tensor::new(DType::Int64, []);
            let part = rules::gather(builder.tensor(whole), &step, axis("scan_input_axes", index), 0)?;
            let node = site.part(&format!("/input_{index}"));
            arguments.push(Slot::Tensor(
                builder.add(node, &[whole], part.by(Op::Copy(Movement::Slice)))?[0],
            ));
        }
        arguments.extend(rebound(&outer, &values[inputs.len()..]));
        let results = site.detached().run(builder, &inner.body, arguments)?;
        Ok(Trip {
            runs: Some(true),
            outputs: stacked(site, builder, &results)?,
        })
    })?;
    for (index, &result) in results[states..].iter().enumerate() {
        let shape = &mut builder.graph[result].shape;
        let place = resolve_axis(axis("scan_output_axes", index), shape.len())?;
        shape[..=place].rotate_left(1);
    }
    Ok(results.into_iter().map(Slot::Tensor).collect())
}
