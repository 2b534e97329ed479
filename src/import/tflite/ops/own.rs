//! Ops that TensorFlow lacks, or whose inputs TFLite lays out in its own way.

use super::Rule::With;
use super::{Call, Row};
use crate::error::{Result, bail, ensure};
use crate::graph::rules::{self, Padding, Window};
use crate::graph::{Attribute, Attributes, Func, Lowered, Movement, Op, Product, Recurrent, Shape, Tensor, shape_from};

pub const ROWS: &[Row] = &[
    ("CONV_2D", With(|call| conv(call, 4, false))),
    ("DEPTHWISE_CONV_2D", With(|call| conv(call, 5, true))),
    ("CONV_3D", With(conv_3d)),
    ("TRANSPOSE_CONV CONV_3D_TRANSPOSE", With(transposed_conv)),
    ("MAX_POOL_2D", With(|call| pool(call, true))),
    ("AVERAGE_POOL_2D L2_POOL_2D", With(|call| pool(call, false))),
    ("FULLY_CONNECTED", With(fully_connected)),
    ("SVDF", With(svdf)),
    (
        "LSTM",
        With(|call| recurrent(call, None, if call.operands.len() == 5 { &BASIC_LSTM } else { &LSTM })),
    ),
    ("RNN", With(|call| recurrent(call, None, &RNN))),
    (
        "UNIDIRECTIONAL_SEQUENCE_LSTM",
        With(|call| recurrent(call, Some(call.options.flag(3)?), &LSTM)),
    ),
    (
        "UNIDIRECTIONAL_SEQUENCE_RNN",
        With(|call| recurrent(call, Some(call.options.flag(0)?), &RNN)),
    ),
    (
        "BIDIRECTIONAL_SEQUENCE_LSTM",
        With(|call| recurrent(call, Some(call.options.flag_or(4, true)?), &TWO_LSTMS)),
    ),
    (
        "BIDIRECTIONAL_SEQUENCE_RNN",
        With(|call| recurrent(call, Some(call.options.flag(0)?), &TWO_RNNS)),
    ),
    ("GELU", With(|call| Ok(rules::map_like(Func::Gelu, call.input(0)?)))),
    ("RESHAPE", With(reshape)),
    ("CONCATENATION", With(concatenation)),
    ("GATHER", With(gather)),
    (
        "EMBEDDING_LOOKUP",
        With(|call| {
            call.reorder(&[1, 0]);
            rules::gather(call.input(1)?, call.input(0)?, 0, 0)
        }),
    ),
    (
        "MATRIX_DIAG",
        With(|call| {
            call.input(0)
                .map(|x| rules::copy(&x.with_shape([&x.shape[..], &[x.last_dim()]].concat())))
        }),
    ),
    ("RFFT2D", With(fourier)),
    (
        "READ_VARIABLE",
        With(|call| Ok(Lowered::new(Op::Copy(Movement::Plain), call.input(0)?.like()))),
    ),
    ("ASSIGN_VARIABLE", With(assign)),
    // Its subgraph runs before the first pass only.
    ("CALL_ONCE", With(|_| Ok(Lowered::many(Op::Control, [])))),
];

/// Which inputs of a recurrent op are what.
struct Places {
    state: usize,
    is_matrix: fn(usize) -> bool,
}

const LSTM: Places = Places {
    state: 18,
    is_matrix: |place| matches!(place, 1..=8 | 16),
};
const BASIC_LSTM: Places = Places {
    state: 1,
    is_matrix: |place| place == 2,
};
const TWO_LSTMS: Places = Places {
    state: 35,
    is_matrix: |place| matches!(place, 1..=8 | 16 | 18..=25 | 33 | 40..),
};
const RNN: Places = Places {
    state: 4,
    is_matrix: |place| matches!(place, 1 | 2),
};
const TWO_RNNS: Places = Places {
    state: 4,
    is_matrix: |place| matches!(place, 1 | 2 | 5 | 6 | 10 | 11),
};

/// Options list the padding first, then the width before the height.
fn window(call: &Call<'_>, size: &[u64], dilation_slot: Option<usize>) -> Result<Window> {
    let along_axes = |first: usize, default| {
        let slots = if size.len() == 3 {
            vec![first, first + 2, first + 1]
        } else {
            vec![first + 1, first]
        };
        slots
            .into_iter()
            .map(|slot| call.options.int_or(slot, default))
            .collect::<Result<Vec<_>>>()
    };
    let window = Window {
        size: size.iter().map(|&size| size as i64).collect(),
        strides: along_axes(1, 0)?,
        dilations: dilation_slot.map_or(Ok(Vec::new()), |slot| along_axes(slot, 1))?,
        padding: if call.options.flag(0)? {
            Padding::Valid
        } else {
            Padding::Same
        },
        channels_last: true,
        ..Window::default()
    };
    call.window.set(Some(Attributes(vec![
        ("window".into(), Attribute::Ints(window.size.clone())),
        ("strides".into(), Attribute::Ints(window.strides.clone())),
        ("dilations".into(), Attribute::Ints(window.dilations.clone())),
        ("valid".into(), Attribute::Int(call.options.flag(0)?.into())),
    ])));
    Ok(window)
}

fn conv(call: &Call<'_>, dilation_slot: usize, is_depthwise: bool) -> Result<Lowered> {
    let [first, height, width, last] = call.input(1)?.dims()?;
    let (depth, count) = if is_depthwise { (1, last) } else { (last, first) };
    rules::conv(
        call.input(0)?,
        &window(call, &[height, width], Some(dilation_slot))?,
        depth,
        count,
    )
}

fn conv_3d(call: &mut Call<'_>) -> Result<Lowered> {
    let [size @ .., depth, count] = call.input(1)?.dims::<5>()?;
    rules::conv(call.input(0)?, &window(call, &size, Some(5))?, depth, count)
}

/// Its inputs are the result's shape, the filter, the data and a bias.
fn transposed_conv(call: &mut Call<'_>) -> Result<Lowered> {
    call.reorder(&[2, 1, 3, 0]);
    let (x, filter) = (call.input(2)?, call.input(1)?);
    let (window, count) = match filter.shape[..] {
        [count, height, width, _] => (window(call, &[height, width], None)?, count),
        [depth, height, width, count, _] => (window(call, &[depth, height, width], Some(5))?, count),
        _ => bail!("shape {filter} is not a filter's"),
    };
    let shape = match call.input(0)?.ints() {
        Some(sizes) => shape_from(&sizes)?,
        None => call.declared()?.shape.clone(),
    };
    ensure!(
        shape.len() == filter.rank(),
        "a filter of shape {filter} cannot give a result of {} axes",
        shape.len()
    );
    let sizes = &shape[1..shape.len() - 1];
    let lowered = rules::conv_transposed(x, &window, 1, count, sizes)?;
    let fits = x.last_dim() == filter.last_dim() && window.positions(sizes)?[..] == x.shape[1..x.rank() - 1];
    ensure!(
        fits,
        "data of shape {x} and a filter of shape {filter} do not give shape {}",
        lowered.outputs[0]
    );
    Ok(lowered)
}

fn pool(call: &Call<'_>, is_max: bool) -> Result<Lowered> {
    let size = shape_from(&[call.options.int(4)?, call.options.int(3)?])?;
    rules::pool(call.input(0)?, &window(call, &size, None)?, is_max)
}

fn fully_connected(call: &mut Call<'_>) -> Result<Lowered> {
    let (x, weights) = (call.input(0)?, call.input(1)?);
    let [_, depth] = weights.dims()?;
    let keeps_axes = call.options.flag(2)?;
    let rows = if keeps_axes {
        x.clone()
    } else {
        rules::reshape(x, &[-1, depth as i64])?.into_tensor()
    };
    rules::matmul(&rows, weights, false, true)
}

/// Each filter is applied to the features, and then along its own memory of earlier results.
fn svdf(call: &mut Call<'_>) -> Result<Lowered> {
    let (x, [filters, features], [_, memory]) = (call.input(0)?, call.input(1)?.dims()?, call.input(2)?.dims()?);
    let (batch, rank) = (x.dim(0)?, call.options.int(0)?);
    ensure!(
        rank > 0 && x.last_dim() == features,
        "shape {x} does not suit {features} features at a rank of {rank}"
    );
    check_state(call.input(4)?, batch)?;
    let product = Product {
        batch: 1,
        m: batch,
        n: filters,
        k: features + memory,
    };
    Ok(Lowered::new(
        Op::contract(product),
        x.with_shape([batch, filters / rank as u64]),
    ))
}

/// A variable cannot be resized with the inputs.
fn check_state(state: &Tensor, batch: u64) -> Result<()> {
    ensure!(
        state.rank() != 2 || state.shape[0] == batch,
        "its state of shape {state} does not suit a batch of {batch}"
    );
    Ok(())
}

/// `time_major` is `None` for a single step.
fn recurrent(call: &Call<'_>, time_major: Option<bool>, places: &Places) -> Result<Lowered> {
    let x = call.input(0)?;
    let (steps, batch) = match (time_major, &x.shape[..]) {
        (Some(true), &[steps, batch, _]) | (Some(false), &[batch, steps, _]) | (None, &[steps, batch, _]) => {
            (steps, batch)
        }
        (None, &[batch, _]) => (1, batch),
        _ => bail!("shape {x} is not that of a batch of sequences"),
    };
    check_state(call.input(places.state)?, batch)?;
    let matrices = (0..call.operands.len())
        .filter(|&place| (places.is_matrix)(place))
        .filter_map(|at| call.optional(at));
    let weights = matrices.map(Tensor::elements).fold(0, u64::saturating_add);
    let result = |declared: &&Tensor| x.with_shape([&x.shape[..x.rank() - 1], &[declared.last_dim()]].concat());
    call.declared()?;
    Ok(Lowered::many(
        Op::recurrent(Recurrent { steps, batch, weights }),
        call.declared.iter().map(result),
    ))
}

fn reshape(call: &mut Call<'_>) -> Result<Lowered> {
    let dims = match call.optional(1) {
        Some(shape) if shape.rank() == 1 => call.sizes(1)?,
        // Old files have the shape among the options, and write that of a scalar as [0].
        _ => Some(call.options.ints(0)?)
            .filter(|dims| dims[..] != [0])
            .unwrap_or_default(),
    };
    rules::reshape(call.input(0)?, &dims)
}

fn concatenation(call: &mut Call<'_>) -> Result<Lowered> {
    let parts: Vec<&Tensor> = call.inputs.iter().map(|&input| call.builder.tensor(input)).collect();
    rules::concat(&parts, call.options.int(0)?)
}

fn gather(call: &mut Call<'_>) -> Result<Lowered> {
    let (indices, batch_axes) = (call.input(1)?, call.options.int(1)?);
    let batch_axes = if batch_axes < 0 {
        indices.axis(batch_axes)?
    } else {
        batch_axes as usize
    };
    rules::gather(call.input(0)?, indices, call.options.int(0)?, batch_axes)
}

/// A Fourier transform has the n log n work of a sort.
fn fourier(call: &mut Call<'_>) -> Result<Lowered> {
    let (x, lengths) = (call.input(0)?, shape_from(&call.sizes(1)?)?);
    let ([front @ .., _, _], &[height, width]) = (&x.shape[..], &lengths[..]) else {
        bail!("shape {x} cannot be transformed over lengths {lengths:?}")
    };
    Ok(Lowered::new(
        Op::Sort,
        x.with_shape(front.iter().copied().chain([height, width / 2 + 1]).collect::<Shape>()),
    ))
}

fn assign(call: &mut Call<'_>) -> Result<Lowered> {
    let (variable, value) = (call.input(0)?, call.input(1)?);
    ensure!(
        value.elements() <= variable.elements() || variable.guessed,
        "a variable of shape {variable} cannot hold shape {value}"
    );
    Ok(Lowered::many(Op::Scatter, []).overwriting())
}
