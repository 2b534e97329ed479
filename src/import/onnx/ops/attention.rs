//! Fused attention. Projections, rotations and cache updates become nodes of their own, before the attention itself.

use super::Rule::With;
use super::{Call, Row, transformers};
use crate::error::{Result, bail, ensure, error};
use crate::graph::{Func, Lowered, Movement, Op, Tensor, ValueId, Values, product, rules, shape_from};

pub const ROWS: &[Row] = &[
    ("Attention preview.FlexAttention", With(standard)),
    ("ms.MultiHeadAttention", With(multi_head)),
    ("ms.GroupQueryAttention", With(group_query)),
    ("ms.Attention", With(|call| projecting(call, 3, 4, 0))),
    ("ms.QAttention", With(|call| projecting(call, 5, 8, 3))),
    ("LinearAttention ms.LinearAttention", With(linear)),
];

/// Queries, keys or values.
#[derive(Clone)]
struct Heads {
    value: ValueId,
    /// `[batch, heads, length, size]`, whatever the layout of the value.
    sizes: [u64; 4],
}

impl Heads {
    /// From `[batch, heads, length, size]`, or from `[batch, length, heads x size]` with the count in an attribute.
    fn of(call: &Call<'_>, value: ValueId, key: &str) -> Result<Self> {
        let x = call.tensor(value);
        let Ok([batch, length, width]) = x.dims() else {
            return Ok(Self {
                value,
                sizes: x.dims()?,
            });
        };
        let heads = call.count(key, None)?;
        ensure!(
            width.is_multiple_of(heads),
            "shape {x} does not split into {heads} heads"
        );
        Ok(Self {
            value,
            sizes: [batch, heads, length, width / heads],
        })
    }

    fn length(&self) -> u64 {
        self.sizes[2]
    }

    fn with_length(&self, length: u64) -> [u64; 4] {
        [self.sizes[0], self.sizes[1], length, self.sizes[3]]
    }

    fn tensor(&self, call: &Call<'_>) -> Tensor {
        call.tensor(self.value).with_shape(self.sizes)
    }
}

/// The three operands, from inputs 0 to 2.
fn separate(call: &Call<'_>, query_heads: &str, key_heads: &str) -> Result<[Heads; 3]> {
    let operand = |index, key| Heads::of(call, call.value(index)?, key);
    Ok([operand(0, query_heads)?, operand(1, key_heads)?, operand(2, key_heads)?])
}

/// Views of operands that lie side by side in one tensor, each with a count of heads and their size.
fn unpack<const N: usize>(call: &mut Call<'_>, packed: ValueId, parts: [(u64, u64); N]) -> Result<[Heads; N]> {
    let x = call.tensor(packed).like();
    let (batch, length) = (x.dim(0)?, x.dim(1)?);
    let sizes = parts.map(|(heads, size)| [batch, heads, length, size]);
    let total = sizes
        .iter()
        .fold(0u64, |total, sizes| total.saturating_add(product(sizes)));
    ensure!(
        total == x.elements(),
        "shape {x} does not split into queries, keys and values"
    );
    let values = call.step(
        "/unpack",
        &[packed],
        Lowered::many(Op::View, sizes.map(|sizes| x.with_shape(sizes))),
    )?;
    Ok(std::array::from_fn(|part| Heads {
        value: values[part],
        sizes: sizes[part],
    }))
}

/// Adds new keys or values to the cache in input `past`, as output `port`. A cache that already has room for the
/// `total` length is written in place.
fn cached(call: &mut Call<'_>, new: &Heads, past: usize, port: usize, total: Option<u64>) -> Result<Heads> {
    let suffix = format!("/cache_{port}");
    let Some(old) = call.optional(past).map(Tensor::like) else {
        if call.wants(port) {
            let is_in_order = call.tensor(new.value).shape[..] == new.sizes;
            let op = if is_in_order {
                Op::View
            } else {
                Op::Copy(Movement::Transpose { innermost: false })
            };
            let present = call.step(&suffix, &[new.value], Lowered::new(op, new.tensor(call)))?[0];
            call.give(port, present);
        }
        return Ok(new.clone());
    };
    let room = old.dim(2)?;
    ensure!(
        old.shape[..] == new.with_length(room),
        "a cache of shape {old} does not suit heads of {:?}",
        new.sizes
    );
    let sizes = new.with_length(total.unwrap_or(room + new.length()).max(new.length()));
    let lowered = match sizes[2] <= room {
        true => rules::scatter(&old).overwriting(),
        false => Lowered::new(Op::Copy(Movement::Concat), old.with_shape(sizes)),
    };
    let present = call.step(&suffix, &[call.value(past)?, new.value], lowered)?[0];
    call.give(port, present);
    Ok(Heads {
        value: call.glimpse(&format!("{suffix}_filled"), present, product(&sizes))?,
        sizes,
    })
}

struct Mask {
    causal: bool,
    window: Option<u64>,
    /// The masks, then whatever else the kernel reads.
    values: Values,
}

/// The attention itself, which gives `[batch, length, heads x size]` unless it is asked to keep the heads apart.
fn attend(call: &mut Call<'_>, operands: &[Heads; 3], mask: Mask, keeps_heads: bool) -> Result<Lowered> {
    let [query, key, value] = operands.each_ref().map(|operand| operand.tensor(call));
    let mut lowered = rules::attention(&query, &key, &value, mask.causal)?;
    if let Op::Attention(attention) = &mut lowered.op {
        attention.window = mask.window;
    }
    let [batch, heads, length, _] = operands[0].sizes;
    if !keeps_heads {
        lowered.outputs[0] = query.with_shape([batch, length, product(&[heads, value.last_dim()])]);
    }
    call.read(operands.iter().map(|operand| operand.value).chain(mask.values));
    // Outputs 1 and 2 are the caches. Where one is left out, this fills its port.
    lowered
        .outputs
        .extend((1..3).filter(|&port| !call.is_given(port)).map(|_| key.clone()));
    Ok(lowered.and(query.with_shape([batch, heads, length, operands[1].length()])))
}

fn optional_size(call: &Call<'_>, key: &str) -> Option<u64> {
    u64::try_from(call.int_or(key, -1)).ok()
}

fn standard(call: &mut Call<'_>) -> Result<Lowered> {
    let [query, key, value] = separate(call, "q_num_heads", "kv_num_heads")?;
    let operands = [
        query,
        cached(call, &key, 4, 1, None)?,
        cached(call, &value, 5, 2, None)?,
    ];
    let causal = call.flag("is_causal");
    let ahead = if causal {
        Some(0)
    } else {
        optional_size(call, "right_window_size")
    };
    let window = optional_size(call, "left_window_size")
        .zip(ahead)
        .map(|(left, right)| (left + right).saturating_add(1));
    attend(
        call,
        &operands,
        Mask {
            causal,
            window,
            values: call.values([3, 6]),
        },
        call.input(0)?.rank() == 4,
    )
}

fn multi_head(call: &mut Call<'_>) -> Result<Lowered> {
    let heads = call.count("num_heads", None)?;
    let [query, key, value] = match (call.optional(1), call.optional(2)) {
        (None, _) => {
            let size = product(call.input(0)?.shape.get(2..).unwrap_or_default()) / (3 * heads);
            unpack(call, call.value(0)?, [(heads, size); 3])?
        }
        (Some(both), None) => {
            let [key, value] = unpack(call, call.value(1)?, [(heads, both.last_dim()); 2])?;
            [Heads::of(call, call.value(0)?, "num_heads")?, key, value]
        }
        _ => separate(call, "num_heads", "num_heads")?,
    };
    let total = shared_length(call, 6, 8, key.length())?;
    let operands = [
        query,
        cached(call, &key, 6, 1, total)?,
        cached(call, &value, 7, 2, total)?,
    ];
    let mask = Mask {
        causal: call.flag("unidirectional"),
        window: None,
        values: call.values([5, 4, 8, 9, 3]),
    };
    attend(call, &operands, mask, false)
}

/// How much of a cache of fixed size is filled after `new` tokens, where input `filled` says how much was before.
fn shared_length(call: &mut Call<'_>, past: usize, filled: usize, new: u64) -> Result<Option<u64>> {
    let (Some(cache), Some(before)) = (call.optional(past), call.optional(filled)) else {
        return Ok(None);
    };
    let (room, before) = (cache.dim(-2)?, before.number());
    if before.is_none() {
        call.guess("the filled length of the key/value cache depends on data, and the cache is taken as full");
    }
    Ok(Some(
        before.map_or(room, |before| (before as u64).saturating_add(new).min(room)),
    ))
}

fn group_query(call: &mut Call<'_>) -> Result<Lowered> {
    call.refuse(&["sliding_window_cache"])?;
    let (heads, kv_heads) = (call.count("num_heads", None)?, call.count("kv_num_heads", None)?);
    let [mut query, mut key, value] = if call.optional(1).is_some() {
        separate(call, "num_heads", "kv_num_heads")?
    } else {
        let size = call.input(0)?.last_dim() / (heads + 2 * kv_heads);
        unpack(
            call,
            call.value(0)?,
            [(heads, size), (kv_heads, size), (kv_heads, size)],
        )?
    };
    if call.optional(3).is_some_and(|cache| cache.last_dim() < key.sizes[3]) && call.flag("kv_cache_bit_width") {
        return Err(call.excuse(error!("its cache is packed")));
    }
    if call.flag("do_rotary") {
        let tables = transformers::rotary_tables(call, [7, 8], product(&[query.sizes[0], query.length()]))?;
        for (operand, suffix) in [(&mut query, "/rotate_query"), (&mut key, "/rotate_key")] {
            let rotated = rules::map_like(Func::Rotary, call.tensor(operand.value));
            operand.value = call.step(suffix, &[&[operand.value], &tables[..]].concat(), rotated)?[0];
        }
    }
    let total = call.input(6)?.number().map(|total| total as u64);
    if total.is_none() && call.optional(3).is_some() {
        call.guess("the total length depends on data, and is taken as that of the cache plus that of the new tokens");
    }
    let operands = [
        query,
        cached(call, &key, 3, 1, total)?,
        cached(call, &value, 4, 2, total)?,
    ];
    let window = optional_size(call, "local_window_size").filter(|&size| size > 0);
    let mask = Mask {
        causal: call.int_or("causal", 1) != 0,
        window,
        values: call.values([10, 5, 6, 9, 11, 12, 13, 14, 15]),
    };
    attend(call, &operands, mask, false)
}

/// Self-attention with its own projection. The arguments are the inputs that hold the mask, the cache (keys and
/// values in one tensor), and the type of the result.
fn projecting(call: &mut Call<'_>, mask: usize, past: usize, typed: usize) -> Result<Lowered> {
    let (heads, weights) = (call.count("num_heads", None)?, call.input(1)?);
    let widths = match call
        .attributes()
        .ints("qkv_hidden_sizes")
        .map(shape_from)
        .transpose()?
        .as_deref()
    {
        Some(&[query, key, value]) => [query, key, value],
        None | Some([]) => [weights.last_dim() / 3; 3],
        Some(_) => bail!("`qkv_hidden_sizes` should have three sizes"),
    };
    let projection = rules::matmul(call.input(0)?, weights, false, false)?.typed(call.input(typed)?.dtype);
    let is_quantized = typed != 0;
    let reads = if is_quantized {
        call.values([0, 1, 2, 3, 4, 6, 7])
    } else {
        call.values(0..3)
    };
    let packed = call.step("/projection", &reads, projection)?[0];
    let [query, mut key, mut value] = unpack(call, packed, widths.map(|width| (heads, width / heads)))?;

    if call.optional(past).is_some() || call.wants(1) {
        let room = call.optional(past).map_or(Ok(0), |cache| cache.dim(3))?;
        let shared = if is_quantized {
            None
        } else {
            shared_length(call, past, 6, key.length())?
        };
        let sizes = key.with_length(shared.unwrap_or(room + key.length()));
        let each = key.tensor(call).with_shape(sizes);
        let lowered = match shared {
            Some(_) => rules::scatter(call.input(past)?).overwriting(),
            None => rules::stack(&[&each, &each], 0)?,
        };
        let present = call.step(
            "/cache",
            &[&call.values([past])[..], &[key.value, value.value]].concat(),
            lowered,
        )?[0];
        call.give(1, present);
        let halves = call.step("/cached", &[present], Lowered::many(Op::View, [each.clone(), each]))?;
        (key, value) = (
            Heads {
                value: halves[0],
                sizes,
            },
            Heads {
                value: halves[1],
                sizes,
            },
        );
    }
    let values = if is_quantized {
        call.values([mask])
    } else {
        call.values([5, mask, 6])
    };
    attend(
        call,
        &[query, key, value],
        Mask {
            causal: call.flag("unidirectional"),
            window: None,
            values,
        },
        false,
    )
}

/// Each token writes a state of `key size x value size` for each head, and reads it for each query. The delta rule
/// reads it once more. Kernels work on chunks of tokens, so this is priced as one product.
fn linear(call: &mut Call<'_>) -> Result<Lowered> {
    call.refuse(&["state_window"])?;
    let own_values = call.flag("v_num_heads");
    let [batch, query_heads, length, key_size] = Heads::of(call, call.value(0)?, "q_num_heads")?.sizes;
    let [_, value_heads, _, value_size] = Heads::of(
        call,
        call.value(2)?,
        if own_values { "v_num_heads" } else { "kv_num_heads" },
    )?
    .sizes;
    let heads = if own_values {
        value_heads
    } else {
        query_heads.max(value_heads)
    };
    let is_delta = call
        .attributes()
        .text("update_rule")
        .is_none_or(|rule| rule.contains("delta"));
    let passes = heads + value_heads * (1 + u64::from(is_delta));
    let sizes = crate::graph::Product {
        batch: product(&[batch, passes]),
        m: length,
        n: value_size,
        k: key_size,
    };
    let (x, state) = (call.input(0)?, call.optional(3).map_or(call.input(0), Ok)?);
    let outputs = [
        x.with_shape([batch, length, product(&[heads, value_size])]),
        state.with_shape([batch, value_heads, key_size, value_size]),
        state.with_shape([batch, length, value_heads, key_size, value_size]),
    ];
    Ok(Lowered::many(Op::contract(sizes), outputs))
}
