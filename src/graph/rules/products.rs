//! Matrix products, einsum and attention.

use std::collections::BTreeMap;

use super::{Lowered, broadcast_shapes};
use crate::error::{Result, bail, ensure};
use crate::graph::{Attention, Movement, Op, Product, Reduction, Sequences, Shape, Tensor, product};

/// NumPy's `matmul`, with either operand's last two axes optionally swapped first.
pub fn matmul(a: &Tensor, b: &Tensor, swap_a: bool, swap_b: bool) -> Result<Lowered> {
    // Batch axes, the axis that is kept (a vector has none), and the axis that is summed.
    fn parts(x: &Tensor, sums_last: bool) -> Result<(&[u64], Option<u64>, u64)> {
        Ok(match &x.shape[..] {
            [] => bail!("a scalar cannot be multiplied as a matrix"),
            [k] => (&[], None, *k),
            [batch @ .., kept, k] if sums_last => (batch, Some(*kept), *k),
            [batch @ .., k, kept] => (batch, Some(*kept), *k),
        })
    }
    let ((batch_a, m, k), (batch_b, n, other_k)) = (parts(a, !swap_a)?, parts(b, swap_b)?);
    ensure!(
        k == other_k || a.dynamic || b.dynamic,
        "shapes {a} and {b} cannot be multiplied: {k} is not {other_k}"
    );
    let mut shape = broadcast_shapes(batch_a, batch_b)?;
    let mut sizes = Product {
        batch: product(&shape),
        m: m.unwrap_or(1),
        n: n.unwrap_or(1),
        k,
    };
    if product(batch_b) == 1 {
        // One right operand for the whole batch makes one tall product.
        sizes = Product {
            batch: 1,
            m: sizes.m.saturating_mul(sizes.batch),
            ..sizes
        };
    }
    shape.extend(m.into_iter().chain(n));
    Ok(Lowered::new(Op::contract(sizes), a.with_shape(shape)))
}

/// A dense layer from the last axis of `x` to `features`, however its weights are stored.
pub fn linear(x: &Tensor, features: u64) -> Result<Lowered> {
    let mut shape = x.shape.clone();
    let Some(k) = shape.pop() else {
        bail!("a scalar cannot be multiplied as a matrix")
    };
    let sizes = Product {
        batch: 1,
        m: product(&shape),
        n: features,
        k,
    };
    shape.push(features);
    Ok(Lowered::new(Op::contract(sizes), x.with_shape(shape)))
}

/// Letters are their code points; the axes of an ellipsis count down from -1, from the right.
fn einsum_labels(term: &str, ellipsis_axes: usize) -> Vec<i64> {
    let letters = |text: &str| {
        text.chars()
            .map(|letter| i64::from(u32::from(letter)))
            .collect::<Vec<_>>()
    };
    match term.split_once("...") {
        Some((front, back)) => [letters(front), (-(ellipsis_axes as i64)..0).collect(), letters(back)].concat(),
        None => letters(term),
    }
}

/// An einsum. With more than two operands it is priced as products from left to right.
pub fn einsum(equation: &str, operands: &[&Tensor]) -> Result<Lowered> {
    let equation: String = equation.split_whitespace().collect();
    let (left, right) = equation
        .split_once("->")
        .map_or((&equation[..], None), |(left, right)| (left, Some(right)));
    ensure!(
        left.split(',').count() == operands.len(),
        "`{equation}` does not have {} operands",
        operands.len()
    );
    let mut sizes = BTreeMap::<i64, u64>::new();
    let mut terms = Vec::new();
    for (term, operand) in left.split(',').zip(operands) {
        let labels = einsum_labels(
            term,
            operand.rank().saturating_sub(term.replace("...", "").chars().count()),
        );
        ensure!(
            labels.len() == operand.rank(),
            "`{term}` does not describe shape {operand}"
        );
        for (&label, &dim) in labels.iter().zip(&operand.shape) {
            let size = sizes.entry(label).or_insert(dim);
            ensure!(
                *size == dim || *size == 1 || dim == 1,
                "`{equation}` gives one letter the sizes {size} and {dim}"
            );
            *size = if *size == 1 { dim } else { *size };
        }
        terms.push(labels);
    }
    let is_alone = |label: &i64| terms.iter().flatten().filter(|&other| other == label).count() == 1;
    let kept: Vec<i64> = match right {
        Some(term) => einsum_labels(term, sizes.range(..0).count()),
        None => sizes
            .keys()
            .copied()
            .filter(|label| *label < 0 || is_alone(label))
            .collect(),
    };
    let Some(shape) = kept
        .iter()
        .map(|label| sizes.get(label).copied())
        .collect::<Option<Shape>>()
    else {
        bail!("the result of `{equation}` has a letter that no operand has");
    };
    let result = operands[0].with_shape(shape);
    let op = match chain_of_products(&terms, &kept, &sizes)[..] {
        [] if kept.len() < sizes.len() => Op::Reduce(Reduction::Sum),
        [] => Op::Copy(Movement::Transpose {
            innermost: kept.last() != terms[0].last(),
        }),
        [only] => Op::contract(only),
        [ref earlier @ .., last] => {
            let more = earlier.iter().map(Product::flops).sum::<f64>() / Product { k: 1, ..last }.flops().max(1.0);
            Op::contract(Product {
                k: last.k.saturating_add(more.round() as u64),
                ..last
            })
        }
    };
    Ok(Lowered::new(op, result))
}

fn chain_of_products(terms: &[Vec<i64>], kept: &[i64], sizes: &BTreeMap<i64, u64>) -> Vec<Product> {
    let mut held = terms[0].clone();
    let multiply = |index: usize| {
        let is_needed =
            |label: &i64| kept.contains(label) || terms[index + 1..].iter().any(|term| term.contains(label));
        let mut step = Product {
            batch: 1,
            m: 1,
            n: 1,
            k: 1,
        };
        for (label, &size) in sizes {
            let factor = match (held.contains(label), terms[index].contains(label), is_needed(label)) {
                (false, false, _) => continue,
                (_, _, false) => &mut step.k,
                (true, true, _) => &mut step.batch,
                (true, false, _) => &mut step.m,
                (false, true, _) => &mut step.n,
            };
            *factor = factor.saturating_mul(size);
        }
        held = held.iter().chain(&terms[index]).copied().filter(is_needed).collect();
        step
    };
    (1..terms.len()).map(multiply).collect()
}

/// Fused attention over `[batch.., heads, length, size]` tensors. Keys and values may have fewer heads.
pub fn attention(query: &Tensor, key: &Tensor, value: &Tensor, causal: bool) -> Result<Lowered> {
    let heads_of = |x: &Tensor| x.dim(-3).unwrap_or(1);
    let (queries, key_size) = (query.dim(-2)?, query.dim(-1)?);
    ensure!(
        key.dim(-1)? == key_size && key.dim(-2)? == value.dim(-2)?,
        "queries {query}, keys {key} and values {value} do not go together"
    );
    let count = product(&query.shape[..query.rank().saturating_sub(3)]);
    let sequences = Sequences {
        count,
        queries,
        context: key.dim(-2)?,
    };
    let plain = Attention::new(sequences, heads_of(query), heads_of(key), key_size);
    let attention = Attention {
        value_size: value.last_dim(),
        causal,
        ..plain
    };
    let shape = [&query.shape[..query.rank() - 1], &[value.last_dim()]].concat();
    Ok(Lowered::new(
        Op::Attention(Box::new(attention)),
        query.with_shape(shape),
    ))
}
