//! Element types.

use crate::names::choice;

choice! {
    /// The type of a tensor's elements, or a quantization format.
    ///
    /// As in llama.cpp, a name such as `q4_0` is both a kind of block and the recipe that uses mostly that kind.
    #[allow(missing_docs)]
    pub enum DType as "type" {
        Fp64 = "fp64" | "float64" | "double",
        Fp32 = "fp32" | "float32" | "float" | "f32",
        Tf32 = "tf32",
        Fp16 = "fp16" | "float16" | "half" | "f16",
        Bf16 = "bf16" | "bfloat16",
        Fp8 = "fp8" | "float8" | "fp8_e4m3" | "fp8_e5m2",
        Fp6 = "fp6",
        Fp4 = "fp4" | "float4",
        Int64 = "int64",
        Int32 = "int32",
        Int16 = "int16",
        Int8 = "int8",
        Int4 = "int4",
        Int2 = "int2",
        Uint64 = "uint64",
        Uint32 = "uint32",
        Uint16 = "uint16",
        Uint8 = "uint8",
        Uint4 = "uint4",
        Uint2 = "uint2",
        Bool = "bool",
        Complex32 = "complex32",
        Complex64 = "complex64",
        Complex128 = "complex128",
        /// QLoRA's 4-bit format, with its block scales.
        Nf4 = "nf4",
        /// llama.cpp's mix of 4-bit and 6-bit blocks.
        Q4KM = "q4_k_m",
        /// Text, whose size the graph does not say.
        String = "string",
        /// A handle to a variable or a table.
        Resource = "resource",
        /// A handle to a list or another container.
        Variant = "variant",
        Int3 = "int3",
        Int5 = "int5",
        Int6 = "int6",
        /// 4-bit floats with an 8-bit scale for every 16.
        Nvfp4 = "nvfp4",
        /// 4-bit floats with an 8-bit scale for every 32.
        Mxfp4 = "mxfp4",
        /// 8-bit floats with an 8-bit scale for every 32.
        Mxfp8 = "mxfp8",
        /// llama.cpp's recipe with `mxfp4` experts, and `q8_0` elsewhere.
        Mxfp4Moe = "mxfp4_moe",
        Q1_0 = "q1_0",
        Q2_0 = "q2_0",
        Q4_0 = "q4_0",
        Q4_1 = "q4_1",
        Q5_0 = "q5_0",
        Q5_1 = "q5_1",
        Q8_0 = "q8_0",
        Q8_1 = "q8_1",
        Q2K = "q2_k",
        Q2KS = "q2_k_s",
        Q3K = "q3_k",
        Q3KS = "q3_k_s",
        Q3KM = "q3_k_m",
        Q3KL = "q3_k_l",
        Q4K = "q4_k",
        Q4KS = "q4_k_s",
        Q5K = "q5_k",
        Q5KS = "q5_k_s",
        Q5KM = "q5_k_m",
        Q6K = "q6_k",
        Q8K = "q8_k",
        Iq1S = "iq1_s",
        Iq1M = "iq1_m",
        Iq2Xxs = "iq2_xxs",
        Iq2Xs = "iq2_xs",
        Iq2S = "iq2_s",
        Iq2M = "iq2_m",
        Iq3Xxs = "iq3_xxs",
        Iq3Xs = "iq3_xs",
        Iq3S = "iq3_s",
        Iq3M = "iq3_m",
        Iq4Nl = "iq4_nl",
        Iq4Xs = "iq4_xs",
        Tq1_0 = "tq1_0",
        Tq2_0 = "tq2_0",
    }
}

impl DType {
    /// Bits in 256 elements with their scales, which is whole for the block formats too. A recipe counts as its most
    /// common block.
    fn block_bits(self) -> u128 {
        let blocks = |elements: u128, bytes: u128| 256 / elements * bytes * 8;
        match self {
            Self::String | Self::Resource | Self::Variant => 0,
            Self::Int2 | Self::Uint2 => 256 * 2,
            Self::Int3 => 256 * 3,
            Self::Fp4 | Self::Int4 | Self::Uint4 => 256 * 4,
            Self::Int5 => 256 * 5,
            Self::Fp6 | Self::Int6 => 256 * 6,
            Self::Fp8 | Self::Int8 | Self::Uint8 | Self::Bool => 256 * 8,
            Self::Fp16 | Self::Bf16 | Self::Int16 | Self::Uint16 => 256 * 16,
            Self::Fp32 | Self::Tf32 | Self::Int32 | Self::Uint32 | Self::Complex32 => 256 * 32,
            Self::Fp64 | Self::Int64 | Self::Uint64 | Self::Complex64 => 256 * 64,
            Self::Complex128 => 256 * 128,
            // A scale of one byte for each 64 weights, and one float for each 256 scales.
            Self::Nf4 => 256 * 4 + 33,
            // Blocks of 4.5 and of 6.56 bits a weight; about a sixth of a model is in the wider ones.
            Self::Q4KM => 1242,
            Self::Nvfp4 => blocks(16, 9),
            Self::Mxfp4 | Self::Mxfp4Moe => blocks(32, 17),
            Self::Mxfp8 => blocks(32, 33),
            Self::Q1_0 => blocks(128, 18),
            Self::Q2_0 => blocks(64, 18),
            Self::Q4_0 | Self::Iq4Nl => blocks(32, 18),
            Self::Q4_1 => blocks(32, 20),
            Self::Q5_0 => blocks(32, 22),
            Self::Q5_1 => blocks(32, 24),
            Self::Q8_0 => blocks(32, 34),
            Self::Q8_1 => blocks(32, 36),
            Self::Q2K | Self::Q2KS => blocks(256, 84),
            Self::Q3K | Self::Q3KS | Self::Q3KM | Self::Q3KL => blocks(256, 110),
            Self::Q4K | Self::Q4KS => blocks(256, 144),
            Self::Q5K | Self::Q5KS | Self::Q5KM => blocks(256, 176),
            Self::Q6K => blocks(256, 210),
            Self::Q8K => blocks(256, 292),
            Self::Iq1S => blocks(256, 50),
            Self::Iq1M => blocks(256, 56),
            Self::Iq2Xxs | Self::Tq2_0 => blocks(256, 66),
            Self::Iq2Xs => blocks(256, 74),
            Self::Iq2S | Self::Iq2M => blocks(256, 82),
            Self::Iq3Xxs => blocks(256, 98),
            Self::Iq3Xs | Self::Iq3S | Self::Iq3M => blocks(256, 110),
            Self::Iq4Xs => blocks(256, 136),
            Self::Tq1_0 => blocks(256, 54),
        }
    }

    /// Bytes for one element; a fraction for packed types.
    pub fn width(self) -> f64 {
        self.block_bits() as f64 / 2048.0
    }

    /// Bytes for this many packed elements.
    pub(crate) fn bytes(self, elements: u64) -> u64 {
        u64::try_from((u128::from(elements) * self.block_bits()).div_ceil(2048)).unwrap_or(u64::MAX)
    }

    /// The type without its scales, which is the one that a device has a peak for.
    pub(crate) fn unscaled(self) -> Self {
        match self {
            Self::Nvfp4 | Self::Mxfp4 => Self::Fp4,
            Self::Mxfp8 => Self::Fp8,
            other => other,
        }
    }

    pub(crate) fn is_float(self) -> bool {
        matches!(
            self.unscaled(),
            Self::Fp64 | Self::Fp32 | Self::Tf32 | Self::Fp16 | Self::Bf16 | Self::Fp8 | Self::Fp6 | Self::Fp4
        )
    }

    pub(crate) fn is_integer(self) -> bool {
        (Self::Int64..=Self::Uint2).contains(&self) || (Self::Int3..=Self::Int6).contains(&self)
    }

    /// Narrower than 16 bits, so that it is stored with scales.
    pub(crate) fn is_narrow(self) -> bool {
        self.width() < 2.0
    }

    /// One of llama.cpp's own blocks or recipes.
    pub(crate) fn is_ggml(self) -> bool {
        self == Self::Q4KM || (Self::Mxfp4Moe..=Self::Tq2_0).contains(&self)
    }
}
