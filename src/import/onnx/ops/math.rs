//! Element-wise functions, reductions and products.

use super::Rule::{Like, Map, Reduce, With};
use super::{Call, Row};
use crate::error::{Result, bail, ensure};
use crate::graph::{Attributes, DType, Func, Lowered, Op, Reduction, Tensor, rules};

pub const ROWS: &[Row] = &[
    ("Add Sum", Map(Func::Add)),
    ("Sub", Map(Func::Sub)),
    ("Mul", Map(Func::Mul)),
    ("Div", Map(Func::Div)),
    (
        "Mod",
        With(|call| rules::map(if call.flag("fmod") { Func::Rem } else { Func::FloorRem }, &call.all())),
    ),
    ("Pow", Map(Func::Pow)),
    ("Min", Map(Func::Min)),
    ("Max", Map(Func::Max)),
    ("Neg", Map(Func::Neg)),
    ("Abs", Map(Func::Abs)),
    ("Sign", Map(Func::Sign)),
    ("Floor", Map(Func::Floor)),
    ("Ceil", Map(Func::Ceil)),
    ("Round", Map(Func::Round)),
    ("Sqrt", Map(Func::Sqrt)),
    ("Reciprocal", Map(Func::Reciprocal)),
    ("Exp", Map(Func::Exp)),
    ("Log", Map(Func::Log)),
    ("Expm1", Like(Func::Exp)),
    ("Log1p", Like(Func::Log)),
    ("Erf", Map(Func::Erf)),
    ("Tanh", Map(Func::Tanh)),
    ("Sigmoid", Map(Func::Sigmoid)),
    ("Relu", Map(Func::Relu)),
    ("Clip", With(clip)),
    (
        "LeakyRelu PRelu HardSigmoid HardSwish ThresholdedRelu Shrink Softsign",
        Like(Func::Piecewise),
    ),
    (
        "Sin Cos Tan Asin Acos Atan Sinh Cosh Asinh Acosh Atanh Elu Selu Celu Softplus Mish ScaledTanh",
        Like(Func::Transcendental),
    ),
    ("Gelu ms.Gelu ms.FastGelu ms.BiasGelu", Like(Func::Gelu)),
    ("Swish ms.QuickGelu", Like(Func::Silu)),
    ("SwiGLU GeGLU", Map(Func::Gate)),
    ("ms.BiasAdd", Map(Func::Add)),
    (
        "Mean BitShift BitwiseAnd BitwiseOr BitwiseXor BitwiseNot StringConcat",
        Map(Func::Other),
    ),
    (
        "Trilu ms.Trilu Affine Scale ImageScaler ml.Binarizer ml.Imputer",
        Like(Func::Other),
    ),
    ("Equal", Map(Func::Equal)),
    ("Less", Map(Func::Less)),
    ("LessOrEqual", Map(Func::LessEqual)),
    ("Greater", Map(Func::Greater)),
    ("GreaterOrEqual", Map(Func::GreaterEqual)),
    ("And", Map(Func::And)),
    ("Or", Map(Func::Or)),
    ("Xor", Map(Func::NotEqual)),
    ("Not", Map(Func::Not)),
    ("IsNaN IsInf RegexFullMatch", Map(Func::Test)),
    ("Where", Map(Func::Select)),
    ("Cast", With(|call| cast(call.input(0)?, target_type(call)?))),
    ("CastLike", With(cast_like)),
    (
        "BitCast",
        With(|call| Ok(Lowered::new(Op::View, call.input(0)?.with_dtype(target_type(call)?)))),
    ),
    ("RandomNormal RandomUniform", With(random)),
    (
        "RandomNormalLike RandomUniformLike Bernoulli",
        With(|call| {
            let x = call.input(0)?;
            Ok(rules::map_like(Func::Random, x).typed(call.dtype_or("dtype", x.dtype)?))
        }),
    ),
    (
        "Multinomial",
        With(|call| {
            let shape = [call.input(0)?.dim(0)?, call.count("sample_size", Some(1))?];
            Ok(Lowered::new(
                Op::Map(Func::Random),
                Tensor::new(call.dtype_or("dtype", DType::Int32)?, shape),
            ))
        }),
    ),
    ("ReduceSum", Reduce(Reduction::Sum)),
    ("ReduceMean", Reduce(Reduction::Mean)),
    ("ReduceProd", Reduce(Reduction::Product)),
    ("ReduceMax", Reduce(Reduction::Max)),
    ("ReduceMin", Reduce(Reduction::Min)),
    (
        "ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceSumSquare",
        Reduce(Reduction::Other),
    ),
    (
        "ArgMax ArgMin",
        With(|call| {
            rules::arg_reduce(
                call.input(0)?,
                call.int_or("axis", 0),
                call.int_or("keepdims", 1) != 0,
                DType::Int64,
            )
        }),
    ),
    ("CumSum", With(running_sum)),
    ("CumProd LogCumSumExp", With(|call| Ok(rules::scan(call.input(0)?)))),
    (
        "Det",
        With(|call| rules::reduce(Reduction::Other, call.input(0)?, Some(&[-2, -1]), false)),
    ),
    (
        "MatMul ms.GemmFastGelu",
        With(|call| rules::matmul(call.input(0)?, call.input(1)?, false, false)),
    ),
    ("Gemm ms.FusedGemm", With(|call| gemm(call, 1))),
    (
        "ms.GemmFloat8",
        With(|call| Ok(gemm(call, 1)?.typed(call.dtype_or("dtype", DType::Fp32)?))),
    ),
    (
        "ms.FusedMatMul ms.TransposeMatMul ms.FusedMatMulActivation",
        With(fused_matmul),
    ),
    (
        "Einsum",
        With(|call| rules::einsum(call.attributes().need("equation", Attributes::text)?, &call.all())),
    ),
    ("DFT", With(fourier)),
    ("STFT", With(short_time_fourier)),
];

fn target_type(call: &Call<'_>) -> Result<DType> {
    crate::import::onnx::decode::dtype(call.attributes().need("to", Attributes::int)?)
}

fn cast(x: &Tensor, dtype: DType) -> Result<Lowered> {
    if x.dtype == dtype {
        Ok(rules::identity(x))
    } else {
        rules::cast(x, dtype)
    }
}

fn cast_like(call: &mut Call<'_>) -> Result<Lowered> {
    call.read([call.value(0)?]);
    cast(call.input(0)?, call.input(1)?.dtype)
}

fn clip(call: &mut Call<'_>) -> Result<Lowered> {
    let x = call.input(0)?;
    let limit = |key, index, default| {
        let number = call
            .optional(index)
            .map_or(call.attributes().float(key).or(Some(default)), Tensor::number);
        Tensor::scalar(x.dtype, number.unwrap_or(f64::NAN))
    };
    rules::map(
        Func::Clip,
        &[x, &limit("min", 1, f64::NEG_INFINITY), &limit("max", 2, f64::INFINITY)],
    )
}

fn random(call: &mut Call<'_>) -> Result<Lowered> {
    let shape = crate::graph::shape_from(call.attributes().need("shape", Attributes::ints)?)?;
    Ok(Lowered::new(
        Op::Map(Func::Random),
        Tensor::new(call.dtype_or("dtype", DType::Fp32)?, shape),
    ))
}

pub fn reduce(call: &Call<'_>, kind: Reduction) -> Result<Lowered> {
    let (x, axes) = (call.input(0)?, call.list("axes", 1)?.filter(|axes| !axes.is_empty()));
    if axes.is_none() && call.flag("noop_with_empty_axes") {
        return Ok(if kind == Reduction::Other {
            rules::map_like(Func::Other, x)
        } else {
            rules::identity(x)
        });
    }
    rules::reduce(kind, x, axes.as_deref(), call.int_or("keepdims", 1) != 0)
}

/// The offsets of the parts of a split are worked out with this.
fn running_sum(call: &mut Call<'_>) -> Result<Lowered> {
    let x = call.input(0)?;
    let Some(numbers) = x
        .numbers()
        .filter(|_| x.rank() == 1 && !call.flag("exclusive") && !call.flag("reverse"))
    else {
        return Ok(rules::scan(x));
    };
    let sums = numbers.iter().scan(0.0, |sum, number| {
        *sum += number;
        Some(*sum)
    });
    Ok(Lowered::new(Op::Scan, x.like().holding(|| sums)))
}

/// A product of input 0 and input `second`.
pub fn gemm(call: &Call<'_>, second: usize) -> Result<Lowered> {
    let (a, b) = (call.input(0)?, call.input(second)?);
    ensure!(b.rank() == 2, "shape {b} is not that of a matrix");
    let lowered = rules::matmul(a, b, call.flag("transA"), call.flag("transB"))?;
    if let Some(bias) = call.optional(if call.op() == "QGemm" { 6 } else { 2 }) {
        rules::check_spreads(bias, &lowered.outputs[0])?;
    }
    Ok(lowered)
}

fn fused_matmul(call: &mut Call<'_>) -> Result<Lowered> {
    let operand = |index, key| -> Result<Tensor> {
        let mut x = call.input(index)?.like();
        if let ([_, _, .., _], true) = (&x.shape[..], call.flag(key)) {
            let last = x.rank() - 1;
            x.shape[..last].rotate_left(1);
        }
        Ok(x)
    };
    rules::matmul(
        &operand(0, "transBatchA")?,
        &operand(1, "transBatchB")?,
        call.flag("transA"),
        call.flag("transB"),
    )
}

/// A fast transform takes `n log n` operations, as a sort does.
fn fourier(call: &mut Call<'_>) -> Result<Lowered> {
    let x = call.input(0)?;
    let default_axis = call.int_or("axis", if call.opset() < 20 { 1 } else { -2 });
    let axis = x.axis(
        call.optional(2)
            .map_or(Ok(default_axis), |_| call.number(2).map(|axis| axis as i64))?,
    )?;
    let (is_half, is_inverse) = (call.flag("onesided"), call.flag("inverse"));
    let whole = if is_half && is_inverse {
        2 * x.shape[axis].saturating_sub(1)
    } else {
        x.shape[axis]
    };
    let length = call.optional(1).map_or(Ok(whole), |_| call.size(1))?;
    let mut shape = x.shape.clone();
    shape[axis] = if is_half && !is_inverse { length / 2 + 1 } else { length };
    shape[x.rank() - 1] = if is_half && is_inverse { 1 } else { 2 };
    Ok(Lowered::new(Op::Sort, x.with_shape(shape)))
}

fn short_time_fourier(call: &mut Call<'_>) -> Result<Lowered> {
    let (x, step) = (call.input(0)?, call.size(1)?);
    let frame = match call.optional(3) {
        Some(_) => call.size(3)?,
        None => call.input(2)?.elements(),
    };
    let Some(room) = x.dim(1)?.checked_sub(frame).filter(|_| step > 0) else {
        bail!("frames of {frame} in steps of {step} do not suit shape {x}")
    };
    let bins = if call.int_or("onesided", 1) != 0 {
        frame / 2 + 1
    } else {
        frame
    };
    Ok(Lowered::new(
        Op::Sort,
        x.with_shape([x.dim(0)?, room / step + 1, bins, 2]),
    ))
}
