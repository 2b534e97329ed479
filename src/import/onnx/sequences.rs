//! Sequences and optionals.
//!
//! A sequence is followed member by member, and costs nothing. One that a loop carries, or that is an input of the
//! model, is a single tensor instead, with the members along its first axis.

use super::lower::{Scope, Site, Slot};
use super::ops::Row;
use super::ops::Rule::{self, Whole};
use crate::error::{Result, bail, ensure, error};
use crate::graph::{Attributes, Builder, DType, Lowered, Movement, Op, Tensor, ValueId, resolve_axis, rules};

pub const ROWS: &[Row] = &[
    ("Identity", Whole(identity)),
    (
        "Optional OptionalGetElement",
        Whole(|site, builder| site.forward(builder, &[site.slot(0).clone()])),
    ),
    (
        "OptionalHasElement",
        Whole(|site, builder| {
            measure(
                site,
                builder,
                DType::Bool,
                u64::from(!matches!(site.slot(0), Slot::Absent)),
            )
        }),
    ),
    (
        "SequenceEmpty SequenceConstruct",
        Whole(|site, builder| listed(site, builder, &site.reads())),
    ),
    (
        "SequenceLength",
        Whole(|site, builder| measure(site, builder, DType::Int64, length(site.slot(0), builder)?)),
    ),
    ("SequenceAt", Whole(member)),
    ("SequenceInsert", Whole(insert)),
    ("SequenceErase", Whole(erase)),
    ("SplitToSequence", Whole(split)),
    ("ConcatFromSequence", Whole(concat)),
    ("SequenceMap", Whole(map)),
];

fn identity(site: &Site<'_>, builder: &mut Builder) -> Result<Vec<Slot>> {
    match site.slot(0) {
        Slot::Tensor(_) => site.lower_by_rule(builder, Rule::With(|call| Ok(rules::identity(call.input(0)?)))),
        container => site.forward(builder, std::slice::from_ref(container)),
    }
}

fn single(site: &Site<'_>, builder: &mut Builder, reads: &[ValueId], lowered: Lowered) -> Result<Vec<Slot>> {
    Ok(vec![Slot::Tensor(builder.add(site.node.clone(), reads, lowered)?[0])])
}

fn measure(site: &Site<'_>, builder: &mut Builder, dtype: DType, number: u64) -> Result<Vec<Slot>> {
    single(
        site,
        builder,
        site.slot(0).tensor().as_slice(),
        rules::measure(dtype, number),
    )
}

fn listed(site: &Site<'_>, builder: &mut Builder, members: &[ValueId]) -> Result<Vec<Slot>> {
    ensure!(
        members.len() as u64 <= rules::MOST_OUTPUTS,
        "a sequence has more than {} members",
        rules::MOST_OUTPUTS
    );
    builder.add(site.node.clone(), &[], Lowered::many(Op::Control, []))?;
    Ok(vec![Slot::Sequence(members.into())])
}

fn length(sequence: &Slot, builder: &Builder) -> Result<u64> {
    sequence
        .tensor()
        .map_or(Ok(sequence.values().len() as u64), |stack| builder.tensor(stack).dim(0))
}

/// The place that an input names among `length` members; `last` when it is left out, and `None` if it depends on data.
fn position(site: &Site<'_>, builder: &Builder, input: usize, length: usize, last: i64) -> Result<Option<usize>> {
    let given = site
        .slot(input)
        .tensor()
        .map_or(Some(last as f64), |value| builder.tensor(value).number());
    let resolve = |at: f64| {
        let place = if at < 0.0 { at + length as f64 } else { at };
        ensure!(
            (0.0..=last as f64).contains(&place),
            "a sequence of {length} has no position {at}"
        );
        Ok(place as usize)
    };
    given.map(resolve).transpose()
}

/// A stack of `count` tensors, each with room for any of these.
fn stack_of(site: &Site<'_>, builder: &mut Builder, count: u64, members: &[Tensor]) -> Tensor {
    let Some(largest) = members.iter().max_by_key(|member| member.elements()) else {
        return Tensor::new(DType::Fp32, [0]);
    };
    if members.iter().any(|member| member.shape != largest.shape) {
        let message = "the members of its sequence differ in shape, and each is taken as the largest";
        builder.guesses.add(site.node.name.as_str(), message);
    }
    largest.with_shape([&[count], &largest.shape[..]].concat())
}

fn tensors(builder: &Builder, values: &[ValueId]) -> Vec<Tensor> {
    values.iter().map(|&value| builder.tensor(value).clone()).collect()
}

fn one_of(stack: &Tensor) -> Tensor {
    stack.with_shape(stack.shape.get(1..).unwrap_or_default())
}

/// A slot as one tensor, which a loop can carry.
pub fn as_tensor(site: &Site<'_>, builder: &mut Builder, slot: &Slot) -> Result<ValueId> {
    if let Some(value) = slot.tensor() {
        return Ok(value);
    }
    let members = tensors(builder, slot.values());
    let stack = stack_of(site, builder, members.len() as u64, &members);
    Ok(builder.add(site.part("/sequence"), slot.values(), Lowered::new(Op::Control, stack))?[0])
}

fn member(site: &Site<'_>, builder: &mut Builder) -> Result<Vec<Slot>> {
    if let Slot::Sequence(members) = site.slot(0)
        && let Some(place) = position(site, builder, 1, members.len(), members.len() as i64 - 1)?
    {
        return single(
            site,
            builder,
            &members[place..=place],
            rules::identity(builder.tensor(members[place])),
        );
    }
    let stack = as_tensor(site, builder, site.slot(0))?;
    single(
        site,
        builder,
        &[stack, site.input(1)?],
        Lowered::new(Op::View, one_of(builder.tensor(stack))),
    )
}

fn insert(site: &Site<'_>, builder: &mut Builder) -> Result<Vec<Slot>> {
    let new = site.input(1)?;
    if let Slot::Sequence(members) = site.slot(0)
        && let Some(place) = position(site, builder, 2, members.len(), members.len() as i64)?
    {
        return listed(site, builder, &[&members[..place], &[new], &members[place..]].concat());
    }
    let stack = as_tensor(site, builder, site.slot(0))?;
    let count = builder.tensor(stack).dim(0)?;
    let earlier = (count > 0).then(|| one_of(builder.tensor(stack)));
    let members: Vec<Tensor> = earlier.into_iter().chain([builder.tensor(new).like()]).collect();
    let longer = stack_of(site, builder, count + 1, &members);
    single(site, builder, &[stack, new], rules::scatter(&longer).overwriting())
}

fn erase(site: &Site<'_>, builder: &mut Builder) -> Result<Vec<Slot>> {
    if let Slot::Sequence(members) = site.slot(0)
        && let Some(place) = position(site, builder, 1, members.len(), members.len() as i64 - 1)?
    {
        return listed(site, builder, &[&members[..place], &members[place + 1..]].concat());
    }
    let stack = as_tensor(site, builder, site.slot(0))?;
    let all_but_one = rules::AxisRange {
        axis: 0,
        start: Some(1),
        end: None,
        step: 1,
    };
    single(
        site,
        builder,
        &[stack],
        rules::slice(&builder.tensor(stack).like(), &[all_but_one])?.by(Op::View),
    )
}

fn split(site: &Site<'_>, builder: &mut Builder) -> Result<Vec<Slot>> {
    let (x, axis) = (
        builder.tensor(site.input(0)?),
        site.attributes().int("axis").unwrap_or(0),
    );
    let whole = x.dim(axis)?;
    let lowered = match site.slot(1).tensor().map(|sizes| builder.tensor(sizes)) {
        None if whole == 0 => Lowered::many(Op::Control, []),
        None if site.attributes().int("keepdims") == Some(0) => rules::unstack(x, axis)?,
        None => rules::split_evenly(x, axis, whole)?,
        Some(sizes) => match (sizes.ints(), sizes.rank()) {
            (None, _) => return site.opaque(builder, Some(&error!("it depends on the values in its input 1"))),
            (Some(size), 0) => {
                let size = size[0].max(0) as u64;
                ensure!(
                    size > 0 && whole / size < rules::MOST_OUTPUTS,
                    "{whole} cannot be split into parts of {size}"
                );
                let sizes = (0..whole.div_ceil(size)).map(|part| (whole - part * size).min(size) as i64);
                rules::split(x, axis, &sizes.collect::<Vec<_>>())?
            }
            (Some(sizes), _) => rules::split(x, axis, &sizes)?,
        },
    };
    Ok(vec![Slot::Sequence(
        builder.add(site.node.clone(), &site.reads(), lowered)?[..].into(),
    )])
}

fn concat(site: &Site<'_>, builder: &mut Builder) -> Result<Vec<Slot>> {
    let (axis, is_stacked) = (
        site.attributes().need("axis", Attributes::int)?,
        site.attributes().flag("new_axis"),
    );
    let lowered = match site.slot(0) {
        Slot::Tensor(stack) => {
            let stack = builder.tensor(*stack);
            let (count, mut result) = (stack.dim(0)?, one_of(stack));
            if is_stacked {
                result.shape.insert(resolve_axis(axis, stack.rank())?, count);
            } else {
                let axis = result.axis(axis)?;
                result.shape[axis] *= count;
            }
            Lowered::new(Op::Copy(Movement::Concat), result)
        }
        members => {
            let parts: Vec<&Tensor> = members.values().iter().map(|&member| builder.tensor(member)).collect();
            if is_stacked {
                rules::stack(&parts, axis)?
            } else {
                rules::concat(&parts, axis)?
            }
        }
    };
    single(site, builder, &site.reads(), lowered)
}

/// The body is inlined for each member.
fn map(site: &Site<'_>, builder: &mut Builder) -> Result<Vec<Slot>> {
    let inner = site.source.subgraph("body")?;
    let Slot::Sequence(members) = site.slot(0) else {
        return site.opaque(
            builder,
            Some(&error!("the members of its sequence are not known one by one")),
        );
    };
    let mut results = vec![Vec::new(); inner.body.outputs.len()];
    for index in 0..members.len() {
        let argument = |slot: &Slot| match slot {
            Slot::Sequence(members) => members.get(index).copied().map_or(Slot::Absent, Slot::Tensor),
            shared => shared.clone(),
        };
        let arguments = site.inputs().map(argument).chain(site.captured(inner)).collect();
        // References to attributes are those of the enclosing function.
        let mut caller = site.part(&format!("/{index}"));
        caller.details.attributes = site.scope.caller.and_then(|outer| outer.details.attributes.clone());
        let scope = Scope {
            caller: Some(&caller),
            ..site.scope
        };
        for (list, result) in results
            .iter_mut()
            .zip(builder.nested(|builder| scope.run(builder, &inner.body, arguments))?)
        {
            let Some(value) = result.tensor() else {
                bail!("its body must return tensors")
            };
            list.push(value);
        }
    }
    site.forward(
        builder,
        &results
            .into_iter()
            .map(|list| Slot::Sequence(list.into()))
            .collect::<Vec<_>>(),
    )
}
