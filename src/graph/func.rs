//! Element-wise functions: their arithmetic cost, and their values on small tensors.

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Func {
    /// The sum of all inputs.
    Add,
    Sub,
    Mul,
    /// Rounds toward zero on integers.
    Div,
    FloorDiv,
    /// The remainder with the sign of the dividend.
    Rem,
    /// The remainder with the sign of the divisor.
    FloorRem,
    Pow,
    Min,
    Max,
    Neg,
    Abs,
    Sign,
    Floor,
    Ceil,
    Round,
    Square,
    Sqrt,
    Rsqrt,
    Reciprocal,
    Exp,
    Log,
    Erf,
    Tanh,
    Sigmoid,
    Relu,
    /// Between inputs 1 and 2, where given: also ReLU6 and hard tanh.
    Clip,
    /// Leaky ReLU, PReLU, hard sigmoid, hard swish and the like.
    Piecewise,
    /// Any other function that needs a series: trigonometry, ELU, softplus, Mish.
    Transcendental,
    Gelu,
    Silu,
    /// An activation of input 0, times input 1.
    Gate,
    Rotary,
    /// A short causal convolution of each channel by itself, with its activation.
    Convolve,
    /// Any weighted blend of its inputs that is one kernel each way, as between residual streams.
    Mix,
    Equal,
    NotEqual,
    Less,
    LessEqual,
    Greater,
    GreaterEqual,
    And,
    Or,
    Not,
    /// Any other test that gives a boolean, such as "is NaN".
    Test,
    /// Inputs are the condition, then the two choices.
    Select,
    Cast,
    /// Quantizing or dequantizing, with a scale.
    Rescale,
    /// Dropout that really drops; at inference it is a view.
    Dropout,
    Random,
    /// The gradient of an element-wise function.
    Gradient,
    /// An optimizer's update.
    Update,
    /// Any other cheap function, such as a bit shift.
    Other,
}

impl Func {
    /// Rough operations per element on a vector unit. They decide the time only where bandwidth does not.
    pub fn flops(self) -> f64 {
        match self {
            Self::Clip | Self::Rescale => 2.0,
            Self::Piecewise | Self::Rotary | Self::Gradient => 3.0,
            Self::Div | Self::FloorDiv | Self::Rem | Self::FloorRem | Self::Sqrt | Self::Rsqrt | Self::Reciprocal => {
                4.0
            }
            Self::Exp | Self::Log | Self::Pow | Self::Erf | Self::Tanh | Self::Transcendental => 8.0,
            Self::Sigmoid | Self::Silu | Self::Dropout | Self::Random => 10.0,
            Self::Mix => 6.0,
            Self::Convolve => 18.0,
            Self::Gelu | Self::Gate | Self::Update => 12.0,
            _ => 1.0,
        }
    }

    pub fn gives_bool(self) -> bool {
        use Func::*;
        matches!(
            self,
            Equal | NotEqual | Less | LessEqual | Greater | GreaterEqual | And | Or | Not | Test
        )
    }

    /// One element of the result, or `None` where no shape computation needs this function. NaN means unknown.
    pub fn evaluate(self, operands: &[f64]) -> Option<f64> {
        if let (Self::Select, &[condition, yes, no]) = (self, operands) {
            return Some(if condition.is_nan() {
                f64::NAN
            } else if condition != 0.0 {
                yes
            } else {
                no
            });
        }
        if operands.iter().any(|operand| operand.is_nan()) {
            return Some(f64::NAN);
        }
        let all = operands.iter().copied();
        Some(match (self, operands) {
            (Self::Add, _) => all.sum(),
            (Self::Min, _) => all.fold(f64::INFINITY, f64::min),
            (Self::Max, _) => all.fold(f64::NEG_INFINITY, f64::max),
            (Self::Sub, &[a, b]) => a - b,
            (Self::Mul, &[a, b]) => a * b,
            (Self::Div, &[a, b]) => a / b,
            (Self::FloorDiv, &[a, b]) => (a / b).floor(),
            (Self::Rem, &[a, b]) => a % b,
            (Self::FloorRem, &[a, b]) => a - b * (a / b).floor(),
            (Self::Pow, &[a, b]) => a.powf(b),
            (Self::Neg, &[a]) => -a,
            (Self::Abs, &[a]) => a.abs(),
            (Self::Sign, &[a]) => f64::from(i8::from(a > 0.0) - i8::from(a < 0.0)),
            (Self::Floor, &[a]) => a.floor(),
            (Self::Ceil, &[a]) => a.ceil(),
            (Self::Round, &[a]) => a.round_ties_even(),
            (Self::Square, &[a]) => a * a,
            (Self::Sqrt, &[a]) => a.sqrt(),
            (Self::Rsqrt, &[a]) => a.sqrt().recip(),
            (Self::Reciprocal, &[a]) => a.recip(),
            (Self::Exp, &[a]) => a.exp(),
            (Self::Log, &[a]) => a.ln(),
            (Self::Relu, &[a]) => a.max(0.0),
            (Self::Clip, &[a, low, high]) => a.max(low).min(high),
            (Self::Cast, &[a]) => a,
            (Self::Equal, &[a, b]) => f64::from(a == b),
            (Self::NotEqual, &[a, b]) => f64::from(a != b),
            (Self::Less, &[a, b]) => f64::from(a < b),
            (Self::LessEqual, &[a, b]) => f64::from(a <= b),
            (Self::Greater, &[a, b]) => f64::from(a > b),
            (Self::GreaterEqual, &[a, b]) => f64::from(a >= b),
            (Self::And, &[a, b]) => f64::from(a != 0.0 && b != 0.0),
            (Self::Or, &[a, b]) => f64::from(a != 0.0 || b != 0.0),
            (Self::Not, &[a]) => f64::from(a == 0.0),
            _ => return None,
        })
    }
}
