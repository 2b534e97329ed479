//! Arithmetic, reductions, products and random numbers.

use super::Rule::{Like, Map, Reduce, With};
use super::{Call, Row};
use crate::error::Result;
use crate::graph::{Attributes, DType, Func, Lowered, Op, Reduction, Tensor, rules};

pub const ROWS: &[Row] = &[
    ("Add AddV2 AddN AccumulateNV2", With(add)),
    ("Sub", Map(Func::Sub)),
    ("Mul MulNoNan", Map(Func::Mul)),
    ("Div RealDiv TruncateDiv DivNoNan Xdivy", Map(Func::Div)),
    ("FloorDiv", Map(Func::FloorDiv)),
    ("Mod TruncateMod", Map(Func::Rem)),
    ("FloorMod", Map(Func::FloorRem)),
    ("Pow", Map(Func::Pow)),
    ("Minimum", Map(Func::Min)),
    ("Maximum", Map(Func::Max)),
    ("Neg", Map(Func::Neg)),
    ("Abs", Map(Func::Abs)),
    ("Sign", Map(Func::Sign)),
    ("Floor", Map(Func::Floor)),
    ("Ceil", Map(Func::Ceil)),
    ("Round Rint", Map(Func::Round)),
    ("Square", Map(Func::Square)),
    ("Sqrt", Map(Func::Sqrt)),
    ("Rsqrt", Map(Func::Rsqrt)),
    ("Inv Reciprocal", Map(Func::Reciprocal)),
    ("Exp", Map(Func::Exp)),
    ("Log", Map(Func::Log)),
    ("Erf", Map(Func::Erf)),
    ("Tanh", Map(Func::Tanh)),
    ("Sigmoid", Map(Func::Sigmoid)),
    ("Relu", Map(Func::Relu)),
    ("Relu6 ClipByValue", Map(Func::Clip)),
    ("LeakyRelu Softsign SquaredDifference", Map(Func::Piecewise)),
    (
        "Sin Cos Tan Asin Acos Atan Atan2 Sinh Cosh Asinh Acosh Atanh Expm1 Log1p Erfc Erfinv Ndtri Lgamma Digamma \
         Igamma Igammac Zeta Polygamma Betainc BesselI0e BesselI1e Xlogy Xlog1py Elu Selu Softplus",
        Map(Func::Transcendental),
    ),
    ("Equal", Map(Func::Equal)),
    ("NotEqual", Map(Func::NotEqual)),
    ("Less", Map(Func::Less)),
    ("LessEqual", Map(Func::LessEqual)),
    ("Greater", Map(Func::Greater)),
    ("GreaterEqual", Map(Func::GreaterEqual)),
    ("LogicalAnd", Map(Func::And)),
    ("LogicalOr", Map(Func::Or)),
    ("LogicalNot", Map(Func::Not)),
    ("ApproximateEqual IsNan IsInf IsFinite", Map(Func::Test)),
    ("SelectV2", Map(Func::Select)),
    (
        "BitwiseAnd BitwiseOr BitwiseXor Invert LeftShift RightShift NextAfter Conj",
        Map(Func::Other),
    ),
    (
        "ReluGrad Relu6Grad LeakyReluGrad EluGrad SeluGrad SoftplusGrad SoftsignGrad TanhGrad SigmoidGrad SqrtGrad \
         RsqrtGrad InvGrad ReciprocalGrad",
        Map(Func::Gradient),
    ),
    (
        "QuantizeAndDequantize QuantizeAndDequantizeV2 QuantizeAndDequantizeV3 QuantizeAndDequantizeV4 \
         FakeQuantWithMinMaxArgs FakeQuantWithMinMaxVars FakeQuantWithMinMaxVarsPerChannel",
        Like(Func::Rescale),
    ),
    (
        "CheckNumerics CheckNumericsV2 MatrixBandPart MatrixSetDiag MatrixSetDiagV2 MatrixSetDiagV3 AdjustContrastv2 \
         AdjustHue AdjustSaturation RGBToHSV HSVToRGB",
        Like(Func::Other),
    ),
    ("Select", With(select)),
    (
        "Cast",
        With(|call| rules::cast(call.input(0)?, call.attributes().need("DstT", Attributes::dtype)?)),
    ),
    (
        "Complex",
        With(|call| rules::map_to(Func::Other, &call.all(), call.dtype_or("Tout", DType::Complex64))),
    ),
    (
        "Real Imag Angle ComplexAbs",
        With(|call| rules::map_to(Func::Other, &call.all(), call.dtype_or("Tout", DType::Fp32))),
    ),
    (
        "Bucketize",
        With(|call| rules::map_to(Func::Other, &call.all(), DType::Int32)),
    ),
    (
        "Dequantize",
        With(|call| Ok(rules::map_like(Func::Rescale, call.input(0)?).typed(call.dtype_or("dtype", DType::Fp32)))),
    ),
    (
        "QuantizeV2",
        With(|call| {
            Ok(with_range(
                rules::map_like(Func::Rescale, call.input(0)?).typed(call.dtype_or("T", DType::Uint8)),
            ))
        }),
    ),
    (
        "QuantizedAdd",
        With(|call| {
            Ok(with_range(rules::map_to(
                Func::Add,
                &[call.input(0)?, call.input(1)?],
                DType::Int32,
            )?))
        }),
    ),
    (
        "QuantizedMul",
        With(|call| {
            Ok(with_range(rules::map_to(
                Func::Mul,
                &[call.input(0)?, call.input(1)?],
                DType::Int32,
            )?))
        }),
    ),
    ("Sum", Reduce(Reduction::Sum)),
    ("Mean", Reduce(Reduction::Mean)),
    ("Prod", Reduce(Reduction::Product)),
    ("Max Any", Reduce(Reduction::Max)),
    ("Min All", Reduce(Reduction::Min)),
    ("EuclideanNorm", Reduce(Reduction::Other)),
    (
        "L2Loss",
        With(|call| rules::reduce(Reduction::Other, call.input(0)?, None, false)),
    ),
    (
        "ArgMax ArgMin",
        With(|call| {
            rules::arg_reduce(
                call.input(0)?,
                call.int(1)?,
                false,
                call.dtype_or("output_type", DType::Int64),
            )
        }),
    ),
    (
        "Cumsum Cumprod CumulativeLogsumexp",
        With(|call| Ok(rules::scan(call.input(0)?))),
    ),
    (
        "MatMul SparseMatMul",
        With(|call| matmul(call, "transpose_a", "transpose_b")),
    ),
    (
        "QuantizedMatMul",
        With(|call| {
            Ok(with_range(
                matmul(call, "transpose_a", "transpose_b")?.typed(DType::Int32),
            ))
        }),
    ),
    (
        "BatchMatMul BatchMatMulV2 BatchMatMulV3",
        With(|call| matmul(call, "adj_x", "adj_y")),
    ),
    (
        "Einsum XlaEinsum",
        With(|call| rules::einsum(call.attributes().need("equation", Attributes::text)?, &call.all())),
    ),
    ("SparseTensorDenseMatMul", With(sparse_matmul)),
    (
        "RandomUniform RandomStandardNormal TruncatedNormal StatelessRandomUniform StatelessRandomUniformV2 \
         StatelessRandomNormal StatelessRandomNormalV2 StatelessTruncatedNormal StatelessTruncatedNormalV2 \
         StatelessRandomUniformInt StatelessRandomUniformIntV2 StatelessRandomUniformFullIntV2 RandomUniformInt",
        With(|call| {
            Ok(Lowered::new(
                Op::Map(Func::Random),
                Tensor::new(call.source.dtype().unwrap_or(DType::Fp32), call.shape(0)?),
            ))
        }),
    ),
    (
        "Multinomial StatelessMultinomial",
        With(|call| {
            let samples = Tensor::new(
                call.dtype_or("output_dtype", DType::Int64),
                [call.input(0)?.dim(0)?, call.size(1)?],
            );
            Ok(Lowered::new(Op::Reduce(Reduction::Other), samples))
        }),
    ),
    (
        "StatelessRandomGetKeyCounter",
        With(|_| {
            Ok(Lowered::many(
                Op::Control,
                [[1], [2]].map(|shape| Tensor::new(DType::Uint64, shape)),
            ))
        }),
    ),
    (
        "StatelessRandomGetAlg",
        With(|_| Ok(Lowered::new(Op::Control, Tensor::new(DType::Int32, [])))),
    ),
];

/// A quantized result comes with its minimum and maximum.
fn with_range(lowered: Lowered) -> Lowered {
    lowered
        .and(Tensor::new(DType::Fp32, []))
        .and(Tensor::new(DType::Fp32, []))
}

/// Gradients also add lists and the flows of arrays, which gathers items that were written one by one.
fn add(call: &mut Call<'_>) -> Result<Lowered> {
    let terms = call.all();
    match terms
        .iter()
        .filter(|term| term.handle.is_some())
        .max_by_key(|list| list.elements())
    {
        Some(&list) => Ok(Lowered::new(Op::Control, list.clone())),
        None => rules::map(Func::Add, &terms),
    }
}

/// The condition of the first `Select` may be a vector that picks whole rows.
fn select(call: &mut Call<'_>) -> Result<Lowered> {
    match call.input(0)?.rank() {
        1 if call.input(1)?.rank() > 1 => Ok(rules::map_like(Func::Select, call.input(1)?)),
        _ => rules::map(Func::Select, &call.all()),
    }
}

fn matmul(call: &Call<'_>, swap_a: &str, swap_b: &str) -> Result<Lowered> {
    let (a, attributes) = (call.input(0)?, call.attributes());
    let dtype = if call.op() == "SparseMatMul" {
        DType::Fp32
    } else {
        call.dtype_or("Tout", a.dtype)
    };
    Ok(rules::matmul(a, call.input(1)?, attributes.flag(swap_a), attributes.flag(swap_b))?.typed(dtype))
}

/// Each stored element scales one row of the dense operand.
fn sparse_matmul(call: &mut Call<'_>) -> Result<Lowered> {
    let dense = call.input(3)?;
    let sparse = dense.with_shape(call.shape(2)?);
    Ok(rules::matmul(
        &sparse,
        dense,
        call.attributes().flag("adjoint_a"),
        call.attributes().flag("adjoint_b"),
    )?
    .by(Op::Gather))
}
