//! Constants, variables, lists and the plumbing of control flow.
//!
//! A handle is lowered as the tensor that it stands for, so that its storage counts and reading it is a view.

use std::sync::Arc;

use super::Rule::With;
use super::{Call, Row};
use crate::error::{Result, bail, error};
use crate::graph::{Attributes, DType, Func, Lowered, Movement, Op, Role, Tensor, rules, shape_from};

pub const ROWS: &[Row] = &[
    (
        "Const HostConst",
        With(|call| Ok(stored(call.attributes().need("value", Attributes::tensor)?.clone()))),
    ),
    (
        "Variable VariableV2 AutoReloadVariable",
        With(|call| variable(call, None)),
    ),
    ("VarHandleOp", With(|call| variable(call, Some(DType::Resource)))),
    (
        "ReadVariableOp",
        With(|call| Ok(Lowered::new(Op::View, call.input(0)?.like()))),
    ),
    (
        "_ReadVariablesOp",
        With(|call| {
            Ok(Lowered::many(
                Op::Forward,
                call.all().iter().map(|variable| variable.like()),
            ))
        }),
    ),
    (
        "Identity RefIdentity StopGradient PreventGradient GuaranteeConst EnsureShape PlaceholderWithDefault Print \
         DebugIdentity DebugIdentityV2 Enter RefEnter Exit RefExit NextIteration RefNextIteration LoopCond",
        With(|call| Ok(rules::identity(call.input(0)?))),
    ),
    (
        "IdentityN",
        With(|call| Ok(Lowered::many(Op::Forward, call.all().into_iter().cloned()))),
    ),
    (
        "Switch RefSwitch",
        With(|call| Ok(rules::identity(call.input(0)?).and(call.input(0)?.clone()))),
    ),
    (
        "Merge RefMerge",
        With(|call| {
            let first = call.input(0)?;
            let literal = first.literal.clone().filter(|_| call.inputs.len() == 1);
            Ok(Lowered::many(
                Op::View,
                [
                    Tensor {
                        literal,
                        ..first.clone()
                    },
                    Tensor::new(DType::Int32, []),
                ],
            ))
        }),
    ),
    (
        "NoOp ControlTrigger Assert PrintV2 DestroyResourceOp DisableCopyOnRead TensorArrayCloseV3 StackCloseV2",
        With(|_| Ok(Lowered::many(Op::Control, []))),
    ),
    (
        "VarIsInitializedOp IsVariableInitialized",
        With(|_| Ok(Lowered::new(Op::Control, Tensor::new(DType::Bool, [])))),
    ),
    ("Assign AssignVariableOp", With(|call| update(call, Op::Scatter))),
    (
        "AssignAdd AssignSub AssignAddVariableOp AssignSubVariableOp",
        With(|call| update(call, Op::Map(Func::Add))),
    ),
    (
        "ScatterUpdate ScatterAdd ScatterSub ScatterMul ScatterDiv ScatterMin ScatterMax ScatterNdUpdate ScatterNdAdd \
         ScatterNdSub StridedSliceAssign ResourceScatterUpdate ResourceScatterAdd ResourceScatterSub \
         ResourceScatterMul ResourceScatterDiv ResourceScatterMin ResourceScatterMax ResourceScatterNdUpdate \
         ResourceScatterNdAdd ResourceScatterNdSub ResourceStridedSliceAssign",
        With(|call| update(call, Op::Scatter)),
    ),
    (
        "TensorListReserve",
        With(|call| Ok(empty_list(call, call.size(1)?, call.input(0)?.ints()))),
    ),
    (
        "EmptyTensorList",
        With(|call| Ok(empty_list(call, 0, call.input(0)?.ints()))),
    ),
    (
        "TensorListFromTensor TensorListScatter TensorListScatterV2",
        With(|call| Ok(rules::copy(&list(call.input(0)?.like())))),
    ),
    ("TensorListStack", With(|call| Ok(rules::copy(&call.input(0)?.like())))),
    (
        "TensorListGetItem",
        With(|call| Ok(Lowered::new(Op::View, item_of(call.input(0)?)))),
    ),
    (
        "TensorListGather",
        With(|call| rules::gather(call.input(0)?, call.input(1)?, 0, 0)),
    ),
    (
        "TensorListSetItem",
        With(|call| set_item(call, 0, call.attributes().flag("resize_if_index_out_of_bounds"))),
    ),
    ("TensorListPushBack", With(push)),
    // The list keeps its length here, so that its storage stays counted while a loop drains it.
    (
        "TensorListPopBack",
        With(|call| Ok(rules::identity(call.input(0)?).and(popped(call.input(0)?)))),
    ),
    (
        "TensorListLength",
        With(|call| Ok(rules::measure(DType::Int32, call.input(0)?.dim(0)?))),
    ),
    (
        "TensorListElementShape",
        With(|call| {
            Ok(rules::shape_of(
                &item_of(call.input(0)?),
                call.dtype_or("shape_type", DType::Int32),
            ))
        }),
    ),
    // A TensorFlow 1 array's contents travel with its `flow` value, which every read and write passes on.
    (
        "TensorArrayV3",
        With(|call| {
            let element = call.attributes().shape("element_shape").flatten().map(<[i64]>::to_vec);
            let contents = flow(empty_list(call, call.size(0)?, element)).into_tensor();
            let mut handle = Tensor::new(DType::Resource, [2]);
            // Only the handle reaches the writes, so it carries the mark of an array that may grow.
            handle.literal = call.attributes().flag("dynamic_size").then(|| [f64::NAN; 2].into());
            handle.item = Some(Arc::new(contents.clone()));
            Ok(Lowered::many(Op::Control, [handle, contents]))
        }),
    ),
    (
        "TensorArrayGradV3",
        With(|call| Ok(Lowered::many(Op::Forward, call.all().into_iter().cloned()))),
    ),
    (
        "TensorArrayScatterV3",
        With(|call| Ok(flow(rules::copy(&call.input(2)?.like())))),
    ),
    (
        "TensorArrayWriteV3",
        With(|call| {
            let may_grow = call.input(0)?.literal.is_some();
            let mut lowered = flow(set_item(call, 3, may_grow)?);
            lowered.in_place = false;
            Ok(lowered.by(Op::Control))
        }),
    ),
    (
        "TensorArrayReadV3",
        With(|call| Ok(Lowered::new(Op::Control, item_of(contents(call, 2)?)))),
    ),
    (
        "TensorArrayGatherV3",
        With(|call| Ok(rules::gather(contents(call, 2)?, call.input(1)?, 0, 0)?.by(Op::Copy(Movement::Plain)))),
    ),
    (
        "TensorArraySizeV3",
        With(|call| Ok(rules::measure(DType::Int32, contents(call, 1)?.dim(0)?))),
    ),
    // A stack is a bare handle until a loop fills it, which `frames` turns into pushes onto a list.
    (
        "StackV2",
        With(|_| Ok(Lowered::new(Op::Control, Tensor::new(DType::Resource, [2])))),
    ),
    ("StackPushV2", With(|call| Ok(rules::copy(call.input(1)?)))),
    ("StackPopV2", With(pop_stack)),
    // The arms of an `If` hand their intermediate results to its gradient in optionals.
    (
        "OptionalNone",
        With(|_| Ok(Lowered::new(Op::Control, list(Tensor::new(DType::Fp32, [0]))))),
    ),
    (
        "OptionalFromValue",
        With(|call| {
            let item = call.input(0)?;
            Ok(Lowered::new(
                Op::View,
                list(Tensor {
                    item: Some(Arc::new(item.clone())),
                    ..item.like()
                }),
            ))
        }),
    ),
    ("OptionalGetValue", With(optional_value)),
];

fn stored(tensor: Tensor) -> Lowered {
    let is_parameter = tensor.dtype.is_float() && tensor.rank() > 0;
    Lowered::new(
        Op::Source(if is_parameter { Role::Weight } else { Role::Constant }),
        tensor,
    )
}

fn variable(call: &Call<'_>, handle: Option<DType>) -> Result<Lowered> {
    let dims = call
        .attributes()
        .shape("shape")
        .flatten()
        .filter(|dims| dims.iter().all(|&dim| dim >= 0));
    call.lacks_value.set(dims.is_none());
    let shape = shape_from(dims.ok_or_else(|| error!("the variable's shape is not declared"))?)?;
    Ok(stored(Tensor {
        handle,
        ..Tensor::new(call.attributes().need("dtype", Attributes::dtype)?, shape)
    }))
}

/// An op that changes the variable in its input 0. One that takes a reference passes it on.
fn update(call: &Call<'_>, op: Op) -> Result<Lowered> {
    let takes_handle = call.op().starts_with("Resource") || call.op().ends_with("VariableOp");
    Ok(Lowered::many(op, (!takes_handle).then_some(call.input(0)?.like())).overwriting())
}

pub fn apply_update(call: &mut Call<'_>) -> Result<Lowered> {
    update(
        call,
        if call.op().contains("Sparse") {
            Op::Gather
        } else {
            Op::Map(Func::Update)
        },
    )
}

fn list(contents: Tensor) -> Tensor {
    Tensor {
        handle: Some(DType::Variant),
        ..contents
    }
}

fn flow(mut lowered: Lowered) -> Lowered {
    lowered.outputs[0].handle = Some(DType::Fp32);
    lowered
}

/// What a list or a flow holds. A gradient's flow may be a plain zero, and the array is then as it was declared.
fn contents<'a>(call: &'a Call<'_>, input: usize) -> Result<&'a Tensor> {
    let given = call.input(input)?;
    Ok(call
        .input(0)?
        .item
        .as_deref()
        .filter(|_| given.handle.is_none())
        .unwrap_or(given))
}

fn item_of(list: &Tensor) -> Tensor {
    list.with_shape(list.shape.get(1..).unwrap_or_default())
}

fn popped(list: &Tensor) -> Tensor {
    let item = item_of(list);
    list.item
        .as_deref()
        .filter(|known| known.shape == item.shape)
        .cloned()
        .unwrap_or(item)
}

/// The later item, with only the elements that the earlier one has too.
fn in_common(earlier: Option<&Tensor>, later: &Tensor) -> Arc<Tensor> {
    let literal = later
        .literal
        .clone()
        .filter(|_| earlier.is_some_and(|earlier| earlier.literal == later.literal));
    let item = later
        .item
        .as_ref()
        .map(|item| in_common(earlier.and_then(|earlier| earlier.item.as_deref()), item));
    Arc::new(Tensor {
        literal,
        item,
        ..later.clone()
    })
}

/// The gradient of a loop pops shapes and trip counts, so a value that every trip pushes is kept.
fn push(call: &mut Call<'_>) -> Result<Lowered> {
    let (before, item) = (call.input(0)?, call.input(1)?);
    let length = if before.dtype == DType::Resource && before.handle.is_none() {
        0
    } else {
        before.dim(0)?
    };
    let mut lowered = written(length + 1, item);
    lowered.outputs[0].item = Some(in_common(
        if length == 0 {
            Some(item)
        } else {
            before.item.as_deref()
        },
        item,
    ));
    Ok(lowered)
}

fn pop_stack(call: &mut Call<'_>) -> Result<Lowered> {
    if call.input(0)?.handle.is_some() {
        return Ok(Lowered::new(Op::View, popped(call.input(0)?)));
    }
    call.builder.guesses.add(
        "StackPopV2",
        "what a stack holds could not be worked out, and is taken as a scalar",
    );
    Ok(Lowered::new(
        Op::Control,
        Tensor {
            guessed: true,
            ..Tensor::new(call.dtype_or("elem_type", DType::Fp32), [])
        },
    ))
}

fn optional_value(call: &mut Call<'_>) -> Result<Lowered> {
    let optional = call.input(0)?;
    match &optional.item {
        Some(item) if call.source.ports_used <= 1 => Ok(Lowered::new(Op::View, Tensor::clone(item))),
        // This keeps the gradient of a branch to the arm that was taken.
        None if optional.handle.is_some() && optional.elements() == 0 => bail!("the optional is empty"),
        _ => Err(call.lacking(0)),
    }
}

/// Until an item is written, an unknown size is taken as 1.
fn empty_list(call: &Call<'_>, length: u64, element: Option<Vec<i64>>) -> Lowered {
    let dtype = call
        .attributes()
        .dtype("element_dtype")
        .unwrap_or(call.dtype_or("dtype", DType::Fp32));
    let is_guess = element.as_ref().is_none_or(|dims| dims.iter().any(|&dim| dim < 0));
    let sizes = element.into_iter().flatten().map(|dim| u64::try_from(dim).unwrap_or(1));
    let contents = Tensor::new(dtype, std::iter::once(length).chain(sizes).collect::<Vec<_>>());
    Lowered::new(
        Op::Control,
        list(Tensor {
            guessed: is_guess,
            ..contents
        }),
    )
}

/// Writes input 2 at the index in input 1 of the list in input `list`.
fn set_item(call: &mut Call<'_>, list: usize, may_grow: bool) -> Result<Lowered> {
    let length = contents(call, list)?.dim(0)?;
    let length = match call.input(1)?.number() {
        _ if !may_grow => length,
        Some(index) => length.max((index as u64).saturating_add(1)),
        None => {
            let message = "it writes to a growing list at an index that depends on data, and is taken to add one item";
            call.builder.guesses.add(call.name, message);
            length + 1
        }
    };
    Ok(written(length, call.input(2)?))
}

/// A list of `length` items like this one, which was just written into it.
fn written(length: u64, item: &Tensor) -> Lowered {
    Lowered::new(
        Op::Scatter,
        list(item.with_shape([&[length], &item.shape[..]].concat())),
    )
    .overwriting()
}
