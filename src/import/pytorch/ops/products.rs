//! Matrix products, attention and recurrent layers.

use super::Rule::With;
use super::{Call, Row};
use crate::error::{Result, bail, ensure};
use crate::graph::{Func, Movement, Op, Product, Recurrent, Shape, Tensor, product, rules};
use crate::import::pytorch::strides;

pub const ROWS: &[Row] = &[
    ("matmul linalg_matmul", With(batched)),
    (
        "mm bmm mv dot vdot _int_mm _scaled_mm _scaled_mm_v2",
        With(|call| matmul(call)),
    ),
    (
        "addmm baddbmm addmv _addmm_activation",
        With(|call| call.put_first_after(2).and_then(|()| matmul(call))),
    ),
    (
        "addbmm",
        With(|call| call.put_first_after(2).and_then(|()| einsum(call, "bmk,bkn->mn", 2))),
    ),
    ("linear", With(linear)),
    // The weights are packed, so only the result tells their shape.
    (
        "_weight_int8pack_mm _weight_int4pack_mm _weight_int4pack_mm_for_cpu _dyn_quant_matmul_4bit inner",
        With(|call| summed_over(call, call.input(0)?.last_dim())),
    ),
    (
        "einsum",
        With(|call| einsum(call, call.text("equation").unwrap_or_default(), call.operands.len())),
    ),
    ("tensordot", With(tensordot)),
    ("bilinear", With(bilinear)),
    (
        "cdist _cdist_forward _euclidean_dist",
        With(|call| call.agreed(rules::matmul(call.input(0)?, call.input(1)?, false, true)?)),
    ),
    (
        "_grouped_mm _scaled_grouped_mm transformers.grouped_mm_fallback",
        With(grouped),
    ),
    (
        "scaled_dot_product_attention _scaled_dot_product_flash_attention _scaled_dot_product_flash_attention_for_cpu \
         _scaled_dot_product_efficient_attention _scaled_dot_product_cudnn_attention \
         _scaled_dot_product_attention_math _scaled_dot_product_fused_attention_overrideable \
         higher_order.flex_attention",
        With(attention),
    ),
    ("lstm gru rnn_tanh rnn_relu", With(recurrent)),
    ("lstm_cell gru_cell rnn_tanh_cell rnn_relu_cell", With(cell)),
];

fn matmul(call: &Call<'_, '_>) -> Result<Op> {
    call.agreed(rules::matmul(call.input(0)?, call.input(1)?, false, false)?)
}

/// PyTorch expands two batches of matrices to one shape, and flattens each for `bmm`. That copies, unless it is a view.
fn batched(call: &mut Call<'_, '_>) -> Result<Op> {
    let (op, y) = (matmul(call)?, call.output()?.shape.clone());
    let operands = [call.input(0)?, call.input(1)?];
    if operands.iter().any(|x| x.rank() < 3 || x.rank() > y.len()) {
        return Ok(op);
    }
    let batch = &y[..y.len() - 2];
    for (port, x) in operands.into_iter().enumerate() {
        let Some(own) = call.strides_of(port).filter(|own| own.len() == x.rank()) else {
            continue;
        };
        let matrix = &x.shape[x.rank() - 2..];
        let shape: Shape = batch.iter().chain(matrix).copied().collect();
        let kept = x
            .shape
            .iter()
            .zip(&own)
            .map(|(&dim, &stride)| if dim == 1 { 0 } else { stride });
        let expanded: Shape = std::iter::repeat_n(0, shape.len() - x.rank()).chain(kept).collect();
        if !strides::can_view(&shape, &expanded, &[product(batch), matrix[0], matrix[1]]) {
            let innermost = strides::innermost_axis(&shape, &expanded) != Some(shape.len() - 1);
            let grows = product(&shape) > x.elements();
            call.copies.push((
                port,
                shape,
                if grows {
                    Movement::Broadcast
                } else {
                    Movement::Transpose { innermost }
                },
            ));
        }
    }
    Ok(op)
}

/// For a trainable weight PyTorch folds the batch axes into the rows, which copies an input that it cannot view so.
fn linear(call: &mut Call<'_, '_>) -> Result<Op> {
    let (x, weight) = (call.input(0)?, call.input(1)?);
    if let Some(own) = call
        .input_strides()
        .filter(|_| x.rank() > 2 && call.operands[1].meta.requires_grad)
        && !strides::can_view(&x.shape, &own, &[product(&x.shape[..x.rank() - 1]), x.last_dim()])
    {
        let innermost = strides::innermost_axis(&x.shape, &own) != Some(x.rank() - 1);
        call.copies
            .push((0, x.shape.clone(), Movement::Transpose { innermost }));
    }
    call.agreed(rules::matmul(x, weight, false, true)?)
}

/// A product in which each element of the result sums `k` terms.
fn summed_over(call: &Call<'_, '_>, k: u64) -> Result<Op> {
    call.input(1)?;
    let y = call.output()?;
    Ok(Op::contract(Product {
        batch: 1,
        m: y.elements() / y.last_dim().max(1),
        n: y.last_dim(),
        k,
    }))
}

fn einsum(call: &Call<'_, '_>, equation: &str, operands: usize) -> Result<Op> {
    call.input(operands.saturating_sub(1))?;
    Ok(
        match call.agreed(rules::einsum(equation, &call.inputs()[..operands])?)? {
            // With nothing to sum, PyTorch multiplies element by element.
            Op::Contract(product) if product.k == 1 => Op::Map(Func::Mul),
            op => op,
        },
    )
}

fn tensordot(call: &mut Call<'_, '_>) -> Result<Op> {
    let a = call.input(0)?;
    let k = product(
        &call
            .ints("dims_self")
            .iter()
            .map(|&axis| a.dim(axis))
            .collect::<Result<Vec<_>>>()?,
    );
    let kept = |x: &Tensor| x.elements() / k.max(1);
    Ok(Op::contract(Product {
        batch: 1,
        m: kept(a),
        n: kept(call.input(1)?),
        k,
    }))
}

/// The first input times the weights, and that times the second input.
fn bilinear(call: &mut Call<'_, '_>) -> Result<Op> {
    let [_, first, second] = call.input(2)?.dims()?;
    call.node.inputs.swap(1, 2);
    summed_over(call, first.saturating_add(1).saturating_mul(second))
}

/// Each group of rows has a matrix of its own, as the experts of a mixture do.
fn grouped(call: &mut Call<'_, '_>) -> Result<Op> {
    let (a, b) = (call.input(0)?, call.input(1)?);
    Ok(Op::contract(match (&a.shape[..], &b.shape[..]) {
        (&[rows, k], &[groups, _, n]) => {
            // Equal groups, as many as divide the rows, so that the work is exact.
            let batch = (1..=groups.min(rows).min(1 << 16))
                .rfind(|&count| rows.is_multiple_of(count))
                .unwrap_or(1);
            Product {
                batch,
                m: rows / batch,
                n,
                k,
            }
        }
        (&[batch, m, k], &[_, _, n]) => Product { batch, m, n, k },
        (&[.., m, k], &[_, n]) => Product { batch: 1, m, n, k },
        _ => bail!("shapes {a} and {b} cannot be multiplied in groups"),
    }))
}

fn attention(call: &mut Call<'_, '_>) -> Result<Op> {
    let [query, key, value] = [call.input(0)?, call.input(1)?, call.input(2)?];
    // Queries that a whole batch shares count once for each sample.
    let y = call.output()?;
    let queries = query.with_shape(
        [
            y.shape.split_last().map_or(&[][..], |(_, front)| front),
            &[query.last_dim()],
        ]
        .concat(),
    );
    ensure!(
        queries.dim(-2)? == query.dim(-2)? || call.is_dynamic(),
        "queries {query} cannot give a result of shape {y}"
    );
    let mut op = call.agreed(rules::attention(&queries, key, value, call.flag("is_causal"))?)?;
    if let Op::Attention(attention) = &mut op {
        attention.dropout = call.flag("dropout_p");
    }
    // The meta device traces the unfused form. A fused kernel lays its result out like the queries, which makes the
    // usual transpose and reshape after it free.
    call.real_strides = call
        .input_strides()
        .filter(|_| query.rank() == 4)
        .map(|model| strides::dense_like(&y.shape, &model));
    Ok(op)
}

/// The elements of the weight matrices among the last `count` tensor arguments.
fn matrix_elements(call: &Call<'_, '_>, count: usize) -> u64 {
    let inputs = call.inputs();
    inputs
        .iter()
        .rev()
        .take(count)
        .filter(|x| x.rank() == 2)
        .map(|x| x.elements())
        .fold(0, u64::saturating_add)
}

fn recurrent(call: &mut Call<'_, '_>) -> Result<Op> {
    let weights = matrix_elements(
        call,
        call.source.argument("params").map_or(0, |list| list.tensors().count()),
    );
    let (steps, batch) = match call.input(0)?.shape[..] {
        [batch, steps, _] if call.flag("batch_first") => (steps, batch),
        [steps, batch, _] => (steps, batch),
        // A packed batch, with the number of sequences at each step beside it.
        _ => {
            let steps = call.input(1)?.elements();
            (steps, call.input(0)?.dim(0)?.div_ceil(steps.max(1)))
        }
    };
    Ok(Op::recurrent(Recurrent { steps, batch, weights }))
}

fn cell(call: &mut Call<'_, '_>) -> Result<Op> {
    let states = call.source.argument("hx").map_or(0, |list| list.tensors().count());
    let x = call.input(0)?;
    let weights = matrix_elements(call, call.operands.len().saturating_sub(1 + states));
    Ok(Op::recurrent(Recurrent {
        steps: 1,
        batch: x.elements() / x.last_dim().max(1),
        weights,
    }))
}
