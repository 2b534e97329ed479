//! Protocol buffers: the messages generated from `proto/`, and the text format.

mod schema;
mod text_reader;
mod text_writer;

use bytes::Buf;
use prost::encoding::{WireType, decode_key, decode_varint};
pub use text_reader::{first_field_name, text_to_wire};
pub use text_writer::wire_to_text;

use crate::error::{Error, Result, error};
use crate::graph::DType;

#[allow(clippy::all, dead_code, missing_docs)]
pub mod chakra {
    include!(concat!(env!("OUT_DIR"), "/chakra.rs"));
}

#[allow(clippy::all, dead_code, missing_docs)]
pub mod onnx {
    include!(concat!(env!("OUT_DIR"), "/onnx.rs"));
}

#[allow(clippy::all, dead_code, missing_docs)]
pub mod tensorflow {
    include!(concat!(env!("OUT_DIR"), "/tensorflow.rs"));
}

/// TensorFlow's type numbers. The first entry for a type is the one that is written.
const TENSORFLOW_TYPES: [(i32, DType); 33] = {
    use DType::*;
    [
        (1, Fp32),
        (2, Fp64),
        (3, Int32),
        (4, Uint8),
        (5, Int16),
        (6, Int8),
        (7, String),
        (8, Complex64),
        (9, Int64),
        (10, Bool),
        (11, Int8),
        (12, Uint8),
        (13, Int32),
        (14, Bf16),
        (15, Int16),
        (16, Uint16),
        (17, Uint16),
        (18, Complex128),
        (19, Fp16),
        (20, Resource),
        (21, Variant),
        (22, Uint32),
        (23, Uint64),
        (25, Fp8),
        (24, Fp8),
        (26, Fp8),
        (27, Fp8),
        (28, Fp8),
        (29, Int4),
        (30, Uint4),
        (31, Int2),
        (32, Uint2),
        (33, Fp4),
    ]
};

pub fn dtype_from_tensorflow(number: i32) -> Option<DType> {
    TENSORFLOW_TYPES
        .iter()
        .find(|(known, _)| *known == number % 100)
        .map(|&(_, dtype)| dtype)
}

/// A type that TensorFlow lacks is written as the one that stores it.
pub fn dtype_to_tensorflow(dtype: DType) -> i32 {
    let stored = match dtype.unscaled() {
        DType::Tf32 | DType::Complex32 => DType::Fp32,
        DType::Fp6 => DType::Fp8,
        DType::Nf4 | DType::Int3 => DType::Uint4,
        DType::Int5 | DType::Int6 => DType::Uint8,
        block if block.is_ggml() => DType::Uint4,
        other => other,
    };
    TENSORFLOW_TYPES
        .iter()
        .find(|(_, known)| *known == stored)
        .map_or(0, |&(number, _)| number)
}

pub fn damaged(what: &str, cause: impl std::fmt::Display) -> Error {
    error!(
        "this {what} is truncated or damaged ({cause})",
        help("copy or export it again")
    )
}

/// One field of an encoded message.
#[derive(Debug, Clone, Copy)]
pub enum Field<'a> {
    /// A varint, or the bits of a fixed-width number.
    Number(u64),
    Bytes(&'a [u8]),
}

/// Takes the next field off `bytes`, and says whether all of it was there.
#[inline]
fn take_field<'a>(bytes: &mut &'a [u8]) -> Option<(u32, Field<'a>, bool)> {
    let (number, wire_type) = decode_key(bytes).ok()?;
    let (field, is_whole) = match wire_type {
        WireType::Varint => (Field::Number(decode_varint(bytes).ok()?), true),
        WireType::SixtyFourBit => (Field::Number(bytes.try_get_u64_le().ok()?), true),
        WireType::ThirtyTwoBit => (Field::Number(bytes.try_get_u32_le().ok()?.into()), true),
        WireType::LengthDelimited => {
            let length = usize::try_from(decode_varint(bytes).ok()?).ok()?;
            let content = bytes.split_off(..length.min(bytes.len()))?;
            (Field::Bytes(content), content.len() == length)
        }
        WireType::StartGroup | WireType::EndGroup => return None,
    };
    Some((number, field, is_whole))
}

/// The top-level fields of a message, up to the first damage. A field that is cut short is given as far as it goes.
pub fn fields(mut bytes: &[u8]) -> impl Iterator<Item = (u32, Field<'_>)> {
    std::iter::from_fn(move || take_field(&mut bytes).map(|(number, field, _)| (number, field)))
}

/// A `NodeDef` that borrows from the file. A generated one counts a reference for each of its fields, which takes a
/// tenth of the run on a large graph.
#[derive(Debug, Default)]
pub struct NodeView<'a> {
    pub name: &'a str,
    pub op: &'a str,
    pub inputs: Vec<&'a str>,
    pub device: &'a str,
    /// Each is an encoded entry of the map.
    pub attributes: Vec<&'a [u8]>,
}

impl<'a> NodeView<'a> {
    /// Replaces its fields, and keeps its vectors.
    pub fn read(&mut self, mut bytes: &'a [u8]) -> Result<()> {
        let text = |bytes| str::from_utf8(bytes).map_err(|_| damaged("node", "a name is not valid UTF-8"));
        (self.name, self.op, self.device) = Default::default();
        self.inputs.clear();
        self.attributes.clear();
        while !bytes.is_empty() {
            match take_field(&mut bytes) {
                Some((1, Field::Bytes(name), true)) => self.name = text(name)?,
                Some((2, Field::Bytes(op), true)) => self.op = text(op)?,
                Some((3, Field::Bytes(input), true)) => self.inputs.push(text(input)?),
                Some((4, Field::Bytes(device), true)) => self.device = text(device)?,
                Some((5, Field::Bytes(entry), true)) => self.attributes.push(entry),
                Some((6.., _, true)) => {}
                _ => return Err(damaged("node", "a field is malformed")),
            }
        }
        Ok(())
    }
}
