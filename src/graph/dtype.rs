//! Element types.

use crate::names::choice;

/// Integer weights come in groups of this many, which share a scale and a zero point.
pub const GROUP_ELEMENTS: u64 = 128;

choice! {
    /// The type of a tensor's elements, or a weight-only quantization format.
    #[allow(missing_docs)]
    pub enum DType as "type" {
        Fp64 = "fp64" | "float64" | "double",
        Fp32 = "fp32" | "float32" | "float",
        Tf32 = "tf32",
        Fp16 = "fp16" | "float16" | "half",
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
    }
}

impl DType {
    /// Bits in a block of 256 elements, which is whole for the block formats too.
    fn block_bits(self) -> u128 {
        let bits = match self {
            // A scale of one byte for each 64 weights, and one float for each 256 scales.
            Self::Nf4 => return 256 * 4 + 33,
            // Blocks of 4.5 and of 6.56 bits a weight; about a sixth of a model is in the wider ones.
            Self::Q4KM => return 1242,
            Self::String | Self::Resource | Self::Variant => 0,
            Self::Int2 | Self::Uint2 => 2,
            Self::Fp4 | Self::Int4 | Self::Uint4 => 4,
            Self::Fp6 => 6,
            Self::Fp8 | Self::Int8 | Self::Uint8 | Self::Bool => 8,
            Self::Fp16 | Self::Bf16 | Self::Int16 | Self::Uint16 => 16,
            Self::Fp32 | Self::Tf32 | Self::Int32 | Self::Uint32 | Self::Complex32 => 32,
            Self::Fp64 | Self::Int64 | Self::Uint64 | Self::Complex64 => 64,
            Self::Complex128 => 128,
        };
        256 * bits
    }

    /// Bytes for one element; a fraction for packed types.
    pub fn width(self) -> f64 {
        self.block_bits() as f64 / 2048.0
    }

    /// Bytes for this many packed elements.
    pub(crate) fn bytes(self, elements: u64) -> u64 {
        u64::try_from((u128::from(elements) * self.block_bits()).div_ceil(2048)).unwrap_or(u64::MAX)
    }

    pub(crate) fn is_float(self) -> bool {
        matches!(
            self,
            Self::Fp64 | Self::Fp32 | Self::Tf32 | Self::Fp16 | Self::Bf16 | Self::Fp8 | Self::Fp6 | Self::Fp4
        )
    }

    pub(crate) fn is_integer(self) -> bool {
        (Self::Int64..=Self::Uint2).contains(&self)
    }
}
