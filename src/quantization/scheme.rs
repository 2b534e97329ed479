//! One way to store a matrix: its elements, and the scales beside them.

use super::{Stored, Weight};
use crate::graph::{DType, Guesses};

/// The group size of GPTQ and AWQ, unless a config gives another.
pub const USUAL_GROUP: u64 = 128;
/// As the size of a group: the whole axis.
pub const WHOLE: u64 = u64::MAX;

/// The block of a matrix that shares a scale.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Group {
    pub inputs: u64,
    pub outputs: u64,
    /// Of the scale, and any zero point.
    pub bytes: f64,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Scheme {
    pub dtype: DType,
    /// Bytes for each element, before the groups.
    pub width: f64,
    pub group: Option<Group>,
    /// For the index that reorders the inputs, or a scale that smooths them.
    pub input_bytes: u64,
    /// For global scales and code books.
    pub matrix_bytes: u64,
    pub products: Option<DType>,
}

impl Scheme {
    /// Nothing but what the type itself holds.
    pub fn of(dtype: DType) -> Self {
        Self {
            dtype,
            width: dtype.width(),
            group: None,
            input_bytes: 0,
            matrix_bytes: 0,
            products: None,
        }
    }

    /// What `--weight-precision` means when no checkpoint says more.
    pub fn for_flag(dtype: DType, guesses: &mut Guesses) -> Self {
        match dtype {
            DType::Int2 | DType::Int3 | DType::Int4 | DType::Uint4 | DType::Int5 | DType::Int6 => {
                Self::of(dtype).with_zero_points(USUAL_GROUP)
            }
            DType::Fp4 => {
                guesses.add("scales", "fp4 weights are counted as nvfp4; name `nvfp4` or `mxfp4`");
                Self::of(DType::Nvfp4)
            }
            _ if dtype.is_ggml() => {
                let message = "llama.cpp's recipes need a config, so all matrices are counted at one width";
                guesses.add("weight-precision", message);
                Self::of(dtype)
            }
            _ => Self::of(dtype),
        }
    }

    /// So many neighbouring inputs of one output share `bytes`.
    pub fn grouped(self, inputs: u64, bytes: f64) -> Self {
        self.blocked(inputs, 1, bytes)
    }

    pub fn blocked(self, inputs: u64, outputs: u64, bytes: f64) -> Self {
        Self {
            group: Some(Group { inputs, outputs, bytes }),
            ..self
        }
    }

    /// Each group has a 16-bit scale, and a zero point as narrow as the elements.
    pub fn with_zero_points(self, inputs: u64) -> Self {
        self.grouped(inputs, 2.0 + self.width)
    }

    /// So many 32-bit numbers for each matrix.
    pub fn with_global_scales(self, count: u64) -> Self {
        Self {
            matrix_bytes: self.matrix_bytes + 4 * count,
            ..self
        }
    }

    /// GPTQ's `g_idx`.
    pub fn with_input_order(self) -> Self {
        Self { input_bytes: 4, ..self }
    }

    pub fn multiplied_in(self, products: impl Into<Option<DType>>) -> Self {
        Self {
            products: products.into(),
            ..self
        }
    }

    pub fn store(&self, weight: &Weight<'_>) -> Option<Stored> {
        let matrix = weight.matrix?;
        let scales = self.group.map_or(0.0, |group| {
            matrix.inputs.div_ceil(group.inputs) as f64 * matrix.outputs.div_ceil(group.outputs) as f64 * group.bytes
        });
        let beside = scales + self.input_bytes as f64 * matrix.inputs as f64 + self.matrix_bytes as f64;
        Some(Stored {
            dtype: self.dtype,
            width: self.width + beside / (matrix.inputs as f64 * matrix.outputs as f64),
            products: self.products,
        })
    }
}
