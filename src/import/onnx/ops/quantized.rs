//! Quantizing, and ops on quantized tensors. Their operands are put before their scales and zero points.

use super::Rule::{Like, With};
use super::{Call, Row, images, math};
use crate::error::{Result, ensure};
use crate::graph::{Attributes, DType, Func, Lowered, Tensor, rules, shape_from};

pub const ROWS: &[Row] = &[
    (
        "QuantizeLinear ms.QuantizeLinear",
        With(|call| {
            let dtype = call.dtype_or("output_dtype", call.optional(2).map_or(DType::Uint8, |zero| zero.dtype))?;
            Ok(rescaled(call.input(0)?, dtype))
        }),
    ),
    (
        "DequantizeLinear ms.DequantizeLinear",
        With(|call| {
            Ok(rescaled(
                call.input(0)?,
                call.dtype_or("output_dtype", call.input(1)?.dtype)?,
            ))
        }),
    ),
    (
        "DynamicQuantizeLinear",
        With(|call| {
            let quantized = rescaled(call.input(0)?, DType::Uint8);
            Ok(quantized
                .and(Tensor::new(DType::Fp32, []))
                .and(Tensor::new(DType::Uint8, [])))
        }),
    ),
    (
        "DequantizePacked",
        With(|call| {
            let shape = shape_from(call.attributes().need("shape", Attributes::ints)?)?;
            Ok(rescaled(
                &call.input(0)?.with_shape(shape),
                call.dtype_or("output_dtype", DType::Fp32)?,
            ))
        }),
    ),
    ("Pack", With(pack)),
    ("Unpack", With(|call| repacked(call, call.size(1)?, DType::Uint8))),
    (
        "MatMulInteger ms.MatMulInteger16",
        With(|call| Ok(matmul(call, 1)?.typed(DType::Int32))),
    ),
    (
        "ms.MatMulIntegerToFloat",
        With(|call| Ok(matmul(call, 1)?.typed(call.input(2)?.dtype))),
    ),
    ("ms.DynamicQuantizeMatMul", With(|call| matmul(call, 1))),
    (
        "QLinearMatMul",
        With(|call| Ok(matmul(call, 3)?.typed(call.input(7)?.dtype))),
    ),
    (
        "ms.QGemm",
        With(|call| {
            call.lead(&[0, 3, 6]);
            Ok(math::gemm(call, 3)?.typed(call.optional(8).map_or(DType::Fp32, |zero| zero.dtype)))
        }),
    ),
    ("ms.MatMulNBits ms.MatMulBnb4", With(packed_matmul)),
    (
        "ConvInteger",
        With(|call| Ok(images::conv(call, 1)?.typed(DType::Int32))),
    ),
    (
        "QLinearConv ms.QLinearConv",
        With(|call| {
            call.lead(&[0, 3, 8]);
            Ok(images::conv(call, 3)?.typed(call.input(7)?.dtype))
        }),
    ),
    ("ms.QLinearAdd", With(|call| elementwise(call, Func::Add, &[0, 3]))),
    ("ms.QLinearMul", With(|call| elementwise(call, Func::Mul, &[0, 3]))),
    (
        "ms.QLinearWhere",
        With(|call| elementwise(call, Func::Select, &[0, 1, 4])),
    ),
    ("ms.QLinearSigmoid", Like(Func::Sigmoid)),
    ("ms.QLinearLeakyRelu", Like(Func::Piecewise)),
    (
        "ms.QLinearConcat",
        With(|call| {
            let parts: Vec<&Tensor> = call.all().into_iter().skip(2).step_by(3).collect();
            rules::concat(&parts, call.attributes().need("axis", Attributes::int)?)
        }),
    ),
    ("ms.GatherBlockQuantized", With(gather)),
];

fn rescaled(x: &Tensor, dtype: DType) -> Lowered {
    rules::map_like(Func::Rescale, x).typed(dtype)
}

fn matmul(call: &mut Call<'_>, second: usize) -> Result<Lowered> {
    call.lead(&[0, second]);
    rules::matmul(call.input(0)?, call.input(second)?, false, false)
}

fn packed_matmul(call: &mut Call<'_>) -> Result<Lowered> {
    let (x, k) = (call.input(0)?, call.count("K", None)?);
    ensure!(
        x.last_dim() == k,
        "shape {x} cannot be multiplied by weights of {k} rows"
    );
    rules::linear(x, call.count("N", None)?)
}

fn elementwise(call: &mut Call<'_>, func: Func, operands: &[usize]) -> Result<Lowered> {
    call.lead(operands);
    // The stored integers are not the numbers that they stand for.
    let operands = operands
        .iter()
        .map(|&index| Ok(call.input(index)?.like()))
        .collect::<Result<Vec<_>>>()?;
    rules::map(func, &operands.iter().collect::<Vec<_>>())
}

fn repacked(call: &Call<'_>, length: u64, dtype: DType) -> Result<Lowered> {
    let mut result = call.input(0)?.with_dtype(dtype);
    let axis = result.axis(call.int_or("axis", -1))?;
    result.shape[axis] = length;
    Ok(rules::map_like(Func::Other, &result))
}

/// Each group of codes becomes one number in the base `radix`, of as many bits as that takes.
fn pack(call: &mut Call<'_>) -> Result<Lowered> {
    let (group, dtype) = (
        call.count("group_size", Some(1))?,
        call.dtype_or("output_type", DType::Uint8)?,
    );
    let bits = match call.attributes().int("radix") {
        None => call.count("bits", None)?,
        Some(_) => ((call.count("radix", None)? as f64).log2() * group as f64).ceil() as u64,
    };
    let total = call
        .input(0)?
        .dim(call.int_or("axis", -1))?
        .div_ceil(group)
        .saturating_mul(bits);
    repacked(call, total.div_ceil(dtype.bytes(8).max(1)), dtype)
}

fn gather(call: &mut Call<'_>) -> Result<Lowered> {
    let mut table = call.input(0)?.with_dtype(call.input(2)?.dtype);
    if call.input(0)?.dtype == DType::Uint8 {
        let axis = table.axis(call.int_or("quantize_axis", 1))?;
        table.shape[axis] = table.shape[axis] * 8 / call.count("bits", Some(4))?;
    }
    let lowered = rules::gather(&table, call.input(1)?, call.int_or("gather_axis", 0), 0)?;
    let blocks = lowered.outputs[0].elements() / call.count("block_size", Some(128))?;
    let mut reads = call.values([0, 1]);
    for (value, suffix) in call.values([2, 3]).into_iter().zip(["/scales", "/zero_points"]) {
        reads.push(call.glimpse(suffix, value, blocks)?);
    }
    call.read(reads);
    Ok(lowered)
}
