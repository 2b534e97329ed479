//! Element-wise ops.

use super::Rule::{Creates, Is, Map, With};
use super::{Call, Row};
use crate::error::{Result, ensure};
use crate::graph::Func::*;
use crate::graph::{Func, Op, Shape, rules};

pub const ROWS: &[Row] = &[
    ("add", With(|call| arithmetic(call, Add))),
    ("sub subtract", With(|call| arithmetic(call, Sub))),
    ("mul multiply", With(|call| arithmetic(call, Mul))),
    ("eq", With(|call| arithmetic(call, Equal))),
    ("ne not_equal", With(|call| arithmetic(call, NotEqual))),
    ("lt less", With(|call| arithmetic(call, Less))),
    ("le less_equal", With(|call| arithmetic(call, LessEqual))),
    ("gt greater", With(|call| arithmetic(call, Greater))),
    ("ge greater_equal", With(|call| arithmetic(call, GreaterEqual))),
    ("logical_and", With(|call| arithmetic(call, And))),
    ("logical_or", With(|call| arithmetic(call, Or))),
    ("logical_not", With(|call| arithmetic(call, Not))),
    ("bitwise_and __and__ __iand__", Map(And)),
    ("bitwise_or __or__ __ior__", Map(Or)),
    ("bitwise_not __invert__", Map(Not)),
    ("logical_xor bitwise_xor __xor__ __ixor__", Map(NotEqual)),
    ("rsub", Map(Sub)),
    ("addcmul lerp ldexp", Map(Mul)),
    (
        "div divide true_divide",
        With(|call| {
            broadcast(
                call,
                if call.text("rounding_mode").is_some() {
                    FloorDiv
                } else {
                    Div
                },
            )
        }),
    ),
    ("addcdiv", Map(Div)),
    ("floor_divide", Map(FloorDiv)),
    ("fmod", Map(Rem)),
    ("remainder", Map(FloorRem)),
    (
        "pow float_power",
        With(|call| {
            broadcast(
                call,
                if call.number("exponent") == Some(2.0) {
                    Square
                } else {
                    Pow
                },
            )
        }),
    ),
    ("square", Map(Square)),
    ("minimum fmin", Map(Min)),
    ("maximum fmax", Map(Max)),
    ("neg negative", Map(Neg)),
    ("abs absolute", Map(Abs)),
    ("sign sgn", Map(Sign)),
    ("floor trunc fix", Map(Floor)),
    ("ceil", Map(Ceil)),
    ("round", Map(Round)),
    ("sqrt", Map(Sqrt)),
    ("rsqrt", Map(Rsqrt)),
    ("reciprocal", Map(Reciprocal)),
    ("exp exp2 expm1 special_exp2 special_expm1", Map(Exp)),
    ("log log2 log10 log1p special_log1p", Map(Log)),
    ("erf erfc special_erf special_erfc special_ndtr", Map(Erf)),
    ("tanh", Map(Tanh)),
    ("sigmoid special_expit", Map(Sigmoid)),
    ("relu", Map(Relu)),
    ("gelu", Map(Gelu)),
    ("silu", Map(Silu)),
    ("clamp clip clamp_min clamp_max hardtanh relu6", Map(Clip)),
    (
        "leaky_relu rrelu hardsigmoid hardswish hardshrink softshrink threshold nan_to_num heaviside copysign",
        Map(Piecewise),
    ),
    (
        "sin cos tan asin acos atan atan2 sinh cosh asinh acosh atanh arcsin arccos arctan arctan2 arcsinh arccosh \
         arctanh sinc elu selu celu softplus mish log_sigmoid log_sigmoid_forward logit special_logit erfinv \
         special_erfinv lgamma digamma i0 special_i0 hypot logaddexp logaddexp2 xlogy special_xlogy special_entr \
         polar angle igamma igammac mvlgamma polygamma special_erfcx special_i0e special_i1 special_i1e \
         special_log_ndtr special_ndtri special_xlog1py special_zeta",
        Map(Transcendental),
    ),
    (
        "isnan isinf isfinite isposinf isneginf isreal isclose signbit",
        Map(Test),
    ),
    (
        "bitwise_left_shift bitwise_right_shift __lshift__ __rshift__ __ilshift__ __irshift__ frac complex \
         conj_physical _conj_physical frexp deg2rad rad2deg nextafter gcd lcm",
        Map(Other),
    ),
    // These do not broadcast their operands.
    ("prelu _prelu_kernel", Is(Op::Map(Piecewise))),
    ("glu", Is(Op::Map(Gate))),
    ("outer ger addr kron cross linalg_cross", Is(Op::Map(Mul))),
    ("diff", Is(Op::Map(Sub))),
    ("isin", Is(Op::Map(Test))),
    ("bernoulli poisson normal binomial _standard_gamma", With(sample)),
    (
        "rand randn randint randperm rand_like randn_like randint_like uniform random exponential geometric cauchy \
         log_normal",
        Creates(Op::Map(Random)),
    ),
    (
        "where",
        With(|call| {
            if call.target.overload == "default" {
                Ok(Op::Sort)
            } else {
                broadcast(call, Select)
            }
        }),
    ),
    ("masked_fill", With(masked_fill)),
    (
        "dropout feature_dropout alpha_dropout feature_alpha_dropout native_dropout",
        With(dropout),
    ),
    (
        "quantize_per_tensor quantize_per_channel dequantize fake_quantize_per_tensor_affine \
         fake_quantize_per_channel_affine fake_quantize_per_tensor_affine_cachemask \
         fake_quantize_per_channel_affine_cachemask fused_moving_avg_obs_fake_quant \
         quantized_decomposed.quantize_per_tensor quantized_decomposed.dequantize_per_tensor \
         quantized_decomposed.quantize_per_channel quantized_decomposed.dequantize_per_channel \
         quantized_decomposed.quantize_per_token quantized_decomposed.dequantize_per_token \
         quantized_decomposed.quantize_per_channel_group quantized_decomposed.dequantize_per_channel_group \
         torchao.quantize_affine torchao.dequantize_affine",
        Is(Op::Map(Rescale)),
    ),
    (
        "threshold_backward gelu_backward silu_backward sigmoid_backward tanh_backward hardtanh_backward \
         native_dropout_backward",
        Is(Op::Map(Gradient)),
    ),
];

pub fn broadcast(call: &Call<'_, '_>, func: Func) -> Result<Op> {
    if !call.is_dynamic() {
        let shape = call
            .inputs()
            .iter()
            .try_fold(Shape::new(), |shape, x| rules::broadcast_shapes(&shape, &x.shape))?;
        let declared = call.output()?;
        ensure!(
            shape == declared.shape,
            "its operands do not broadcast to the shape {declared} that the file has"
        );
    }
    Ok(Op::Map(func))
}

/// A function whose values are followed, as far as they are known.
fn arithmetic(call: &mut Call<'_, '_>, func: Func) -> Result<Op> {
    let mut numbers: Vec<Option<f64>> = call.inputs().iter().map(|input| input.number()).collect();
    numbers.extend(call.number("other").map(Some));
    let is_plain = call.source.inputs.len() == numbers.len();
    let numbers = numbers.into_iter().collect::<Option<Vec<_>>>().filter(|_| is_plain);
    call.hold(numbers.and_then(|numbers| func.evaluate(&numbers)));
    broadcast(call, func)
}

fn masked_fill(call: &mut Call<'_, '_>) -> Result<Op> {
    // In place, the data has to stay input 0. A product with the mask moves and saves the same tensors.
    if call.target.in_place {
        return broadcast(call, Mul);
    }
    call.put_first_after(1)?;
    broadcast(call, Select)
}

fn dropout(call: &mut Call<'_, '_>) -> Result<Op> {
    let drops = call.number("p") != Some(0.0) && call.number("train") != Some(0.0);
    // The core op returns new tensors whatever it is given.
    if drops || call.target.name == "native_dropout" {
        broadcast(call, Dropout)
    } else {
        super::layout::alias(call)
    }
}

/// Draws from distributions whose parameters may be tensors or numbers.
fn sample(call: &mut Call<'_, '_>) -> Result<Op> {
    call.node.no_gradient = true;
    call.output().map(|_| Op::Map(Random))
}
