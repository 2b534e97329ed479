//! The five kinds of kernel table, and the call that a row of each stands for.

use super::sample::{Call, SampledKernel};
use crate::cluster::{MOST_DEVICES, Span};
use crate::error::{Result, bail, ensure, error};
use crate::files::{Row, Table};
use crate::graph::{
    Attention, Conv, ConvResult, DType, Func, Movement, Norm, NormKind, Op, Product, Reduction, Sequences, Tensor,
};
use crate::names::choice;
use crate::units::ByteRate;

/// No size of a real kernel is larger, and sums of two stay far from overflow.
const MOST_SIZE: u64 = 1 << 40;

pub struct Layout {
    name: &'static str,
    columns: &'static [&'static str],
    pub read: fn(Row<'_>) -> Result<Call>,
}

const LAYOUTS: [Layout; 5] = [
    Layout {
        name: "matmul",
        columns: &["dtype", "batch", "m", "n", "k"],
        read: matmul,
    },
    Layout {
        name: "attention",
        columns: &[
            "dtype",
            "batch",
            "query_len",
            "context_len",
            "heads",
            "kv_heads",
            "head_dim",
        ],
        read: attention,
    },
    Layout {
        name: "memory-bound",
        columns: &["dtype", "op", "rows", "cols"],
        read: memory_bound,
    },
    Layout {
        name: "conv",
        columns: &[
            "dtype",
            "batch",
            "in_channels",
            "out_channels",
            "height",
            "width",
            "kernel_h",
            "kernel_w",
            "stride_h",
            "stride_w",
            "pad_h",
            "pad_w",
        ],
        read: conv,
    },
    Layout {
        name: "collective",
        columns: &["op", "ranks", "nodes", "bytes"],
        read: collective,
    },
];

pub const OPTIONAL_COLUMNS: [&str; 6] = ["weight_dtype", "phase", "groups", "layout", "pass", "network"];

/// Every column that some kind of table needs.
pub fn known_columns() -> impl Iterator<Item = &'static str> {
    LAYOUTS.iter().flat_map(|layout| layout.columns).copied()
}

/// The kind of table that has the largest share of its columns here.
pub fn layout_of(table: &Table) -> Result<&'static Layout> {
    let share =
        |layout: &Layout| 100 * layout.columns.iter().filter(|column| table.has(column)).count() / layout.columns.len();
    let mut complete = LAYOUTS.iter().filter(|layout| share(layout) == 100);
    if let (Some(one), Some(other)) = (complete.next(), complete.next()) {
        let error = error!(
            "it has the columns of both a {} and a {} table",
            one.name,
            other.name,
            help("keep each kind in a file of its own")
        );
        return Err(error.at(table.source()));
    }
    let Some(nearest) = LAYOUTS
        .iter()
        .filter(|layout| share(layout) > 40)
        .max_by_key(|layout| share(layout))
    else {
        let kinds: Vec<String> = LAYOUTS
            .iter()
            .map(|layout| format!("{} ({})", layout.columns.join(","), layout.name))
            .collect();
        return Err(error!(
            "this is not a table of kernels",
            help("give it the columns {}", kinds.join(", or "))
        )
        .at(table.source()));
    };
    table.require(nearest.columns).map(|()| nearest)
}

choice! {
    enum Pass as "pass" {
        Forward = "forward",
        InputGradient = "input_gradient",
        FilterGradient = "filter_gradient",
    }
}

choice! {
    enum Order as "layout" {
        ChannelsFirst = "nchw",
        ChannelsLast = "nhwc",
    }
}

choice! {
    enum Phase as "phase" {
        Prefill = "prefill",
        Decode = "decode",
        Forward = "forward",
        Backward = "backward",
    }
}

choice! {
    enum Streamed as "memory-bound op" {
        Add = "add",
        Mul = "mul",
        SiluMul = "silu_mul",
        Relu = "relu",
        Gelu = "gelu",
        Tanh = "tanh",
        Softmax = "softmax",
        LayerNorm = "layer_norm",
        RmsNorm = "rms_norm",
        CastFp8 = "cast_fp8",
        Sum = "sum",
        Transpose = "transpose",
    }
}

fn size(row: Row<'_>, column: &str, least: u64) -> Result<u64> {
    let size = row.count(column)?;
    row.parse(column, |_| {
        ensure!(
            (least..=MOST_SIZE).contains(&size),
            "a kernel cannot have a size of {size}",
            help("give a number from {least} to {MOST_SIZE}")
        );
        Ok(size)
    })
}

fn sizes<const N: usize>(row: Row<'_>, columns: [&str; N]) -> Result<[u64; N]> {
    let mut sizes = [0; N];
    for (slot, column) in sizes.iter_mut().zip(columns) {
        *slot = size(row, column, 1)?;
    }
    Ok(sizes)
}

pub fn optional<T>(row: Row<'_>, column: &str, parse: impl FnOnce(&str) -> Result<T>) -> Result<Option<T>> {
    row.get(column).map(|_| row.parse(column, parse)).transpose()
}

fn number_type(text: &str) -> Result<DType> {
    let dtype: DType = text.trim_start_matches("torch.").parse()?;
    ensure!(
        dtype.width() > 0.0,
        "`{text}` is not a type of number",
        help("give one such as fp32, bf16 or int8")
    );
    Ok(dtype)
}

/// Blames the row for an error that names no cell.
fn checked(row: Row<'_>, build: impl FnOnce() -> Result<Call>) -> Result<Call> {
    build().map_err(|error| row.blame(error))
}

fn cast_to_fp8(source: Tensor) -> SampledKernel {
    let result = source.with_dtype(DType::Fp8);
    SampledKernel::new(Op::Map(Func::Rescale), [source], result)
}

fn matmul(row: Row<'_>) -> Result<Call> {
    let (dtype, [batch, m, n, k]) = (row.parse("dtype", number_type)?, sizes(row, ["batch", "m", "n", "k"])?);
    let weights = Tensor::new(
        optional(row, "weight_dtype", number_type)?.unwrap_or(dtype),
        [batch, k, n],
    );
    // An fp8 row is a whole layer, from bf16 to bf16.
    let outer = if dtype == DType::Fp8 { DType::Bf16 } else { dtype };
    let cast = (outer != dtype).then(|| cast_to_fp8(Tensor::new(outer, [batch, m, k])));
    let operands = [Tensor::new(dtype, [batch, m, k]), weights];
    let product = SampledKernel::new(
        Op::contract(Product { batch, m, n, k }),
        operands,
        Tensor::new(outer, [batch, m, n]),
    );
    checked(row, || Call::of(cast.into_iter().chain([product])))
}

fn attention(row: Row<'_>) -> Result<Call> {
    let [count, queries, context, heads, kv_heads, head_size] = sizes(
        row,
        ["batch", "query_len", "context_len", "heads", "kv_heads", "head_dim"],
    )?;
    let (dtype, phase) = (
        row.parse("dtype", number_type)?,
        optional(row, "phase", str::parse)?.unwrap_or(Phase::Prefill),
    );
    let tensor = |heads, length| Tensor::new(dtype, [count, heads, length, head_size]);
    let (query, keys, new_keys) = (
        tensor(heads, queries),
        tensor(kv_heads, context),
        tensor(kv_heads, queries),
    );
    let backward = phase == Phase::Backward;
    let op = Attention {
        causal: true,
        backward,
        ..Attention::new(
            Sequences {
                count,
                queries,
                context,
            },
            heads,
            kv_heads,
            head_size,
        )
    };
    let mut kernel = SampledKernel::new(
        Op::Attention(Box::new(op)),
        [query.clone(), keys.clone(), keys.clone()],
        query.clone(),
    );
    if backward {
        kernel.inputs.extend([query.clone().into(), query.into()]);
        kernel.outputs.extend([keys.clone().into(), keys.clone().into()]);
    }
    let storing = SampledKernel {
        in_place: true,
        ..SampledKernel::new(Op::Scatter, [keys.clone(), new_keys.clone(), new_keys], keys)
    };
    checked(row, || {
        ensure!(
            queries <= context,
            "`query_len` is longer than `context_len`",
            help("the context counts the queries too")
        );
        ensure!(
            kv_heads <= heads,
            "there are more `kv_heads` than `heads`",
            help("swap the two")
        );
        Call::of(
            matches!(phase, Phase::Prefill | Phase::Decode)
                .then_some(storing)
                .into_iter()
                .chain([kernel]),
        )
    })
}

fn memory_bound(row: Row<'_>) -> Result<Call> {
    let [rows, columns] = sizes(row, ["rows", "cols"])?;
    let x = Tensor::new(row.parse("dtype", number_type)?, [rows, columns]);
    let of = |op, operands| SampledKernel::new(op, vec![x.clone(); operands], x.clone());
    let step = match row.parse("op", str::parse)? {
        Streamed::Add => of(Op::Map(Func::Add), 2),
        Streamed::Mul => of(Op::Map(Func::Mul), 2),
        Streamed::SiluMul => of(Op::Map(Func::Gate), 2),
        Streamed::Relu => of(Op::Map(Func::Relu), 1),
        Streamed::Gelu => of(Op::Map(Func::Gelu), 1),
        Streamed::Tanh => of(Op::Map(Func::Tanh), 1),
        Streamed::Softmax => of(Op::Softmax { columns }, 1),
        Streamed::LayerNorm => of(
            Op::Norm(Norm {
                kind: NormKind::Layer,
                columns,
            }),
            1,
        ),
        Streamed::RmsNorm => of(
            Op::Norm(Norm {
                kind: NormKind::Rms,
                columns,
            }),
            1,
        ),
        Streamed::Transpose => of(Op::Copy(Movement::Transpose { innermost: true }), 1),
        Streamed::Sum => SampledKernel::new(Op::Reduce(Reduction::Sum), [x.clone()], x.with_shape([rows])),
        Streamed::CastFp8 => cast_to_fp8(x),
    };
    checked(row, || Call::of([step]))
}

/// The kernel that computes one of a convolution's three tensors from the other two.
pub fn conv_step(conv: Conv, dtype: DType) -> SampledKernel {
    let input = Tensor::new(dtype, [conv.batch, conv.in_channels, conv.in_pixels]);
    let filter = Tensor::new(dtype, [conv.out_channels, conv.in_channels / conv.groups, conv.taps]);
    let output = Tensor::new(dtype, [conv.batch, conv.out_channels, conv.out_pixels]);
    let (operands, result) = match conv.result {
        ConvResult::Output => ([input, filter], output),
        ConvResult::Input => ([output, filter], input),
        ConvResult::Filter => ([input, output], filter),
    };
    SampledKernel::new(Op::Conv(Box::new(conv)), operands, result)
}

fn conv(row: Row<'_>) -> Result<Call> {
    let dtype = row.parse("dtype", number_type)?;
    let [batch, in_channels, out_channels] = sizes(row, ["batch", "in_channels", "out_channels"])?;
    let groups = row.get("groups").map_or(Ok(1), |_| size(row, "groups", 1))?;
    let mut products = [1u64; 4];
    for [length, kernel, stride, pad] in [
        ["height", "kernel_h", "stride_h", "pad_h"],
        ["width", "kernel_w", "stride_w", "pad_w"],
    ] {
        let [length, taps, stride] = sizes(row, [length, kernel, stride])?;
        let Some(room) = (length + 2 * size(row, pad, 0)?).checked_sub(taps) else {
            return Err(row.blame(error!(
                "`{kernel}` is larger than the padded input",
                help("check the sizes")
            )));
        };
        for (product, factor) in products.iter_mut().zip([length, room / stride + 1, taps, stride]) {
            *product = product.saturating_mul(factor);
        }
    }
    let [in_pixels, out_pixels, taps, stride] = products;
    // Without a layout, each type has the one that its kernels prefer.
    let channels_last =
        optional(row, "layout", str::parse)?.map_or(dtype.width() < 4.0, |order: Order| order == Order::ChannelsLast);
    let result = match optional(row, "pass", str::parse)?.unwrap_or(Pass::Forward) {
        Pass::Forward => ConvResult::Output,
        Pass::InputGradient => ConvResult::Input,
        Pass::FilterGradient => ConvResult::Filter,
    };
    checked(row, || {
        ensure!(
            in_channels.is_multiple_of(groups) && out_channels.is_multiple_of(groups),
            "the channels do not split into {groups} groups",
            help("check `groups`")
        );
        let conv = Conv {
            batch,
            in_channels,
            out_channels,
            groups,
            in_pixels,
            out_pixels,
            taps,
            stride,
            channels_last,
            result,
        };
        Call::of([conv_step(conv, dtype)])
    })
}

fn collective(row: Row<'_>) -> Result<Call> {
    let (kind, bytes) = (row.parse("op", str::parse)?, size(row, "bytes", 0)?);
    let [ranks, nodes] = sizes(row, ["ranks", "nodes"])?;
    let network = optional(row, "network", str::parse)?.map(|rate: ByteRate| rate.0);
    checked(row, || match ranks {
        2..=MOST_DEVICES if nodes <= ranks => Ok(Call::Collective {
            kind,
            bytes,
            span: Span::new(ranks, nodes),
            network,
        }),
        _ => {
            bail!(
                "{ranks} ranks on {nodes} nodes make no collective",
                help("give 2 ranks or more in all, and at least one for each node")
            )
        }
    })
}
