//! Decoding types, tensors and attributes. Weights are never read, and external data is never opened.

use bytes::Bytes;
use prost::Message;

use crate::error::{Located, Result, error};
use crate::graph::{Attribute, DType, MOST_LITERAL_ELEMENTS, Tensor, shape_from};
use crate::import::Dim;
use crate::protobuf::damaged;
use crate::protobuf::onnx::type_proto::Value as Type;
use crate::protobuf::onnx::{AttributeProto, SparseTensorProto, TensorHeader, TensorNumbers, TypeProto};

pub fn message<M: Message + Default>(bytes: &Bytes) -> Result<M> {
    M::decode(bytes.clone()).map_err(|cause| damaged("ONNX model", cause))
}

pub fn dtype(number: i64) -> Result<DType> {
    use DType::*;
    #[rustfmt::skip]
    const FROM_ONE: [DType; 28] = [
        Fp32, Uint8, Int8, Uint16, Int16, Int32, Int64, String, Bool, Fp16, Fp64, Uint32, Uint64, Complex64, Complex128,
        Bf16, Fp8, Fp8, Fp8, Fp8, Uint4, Int4, Fp4, Fp8, Uint2, Int2, Fp6, Fp6,
    ];
    let known = (1..).zip(FROM_ONE).find(|&(known, _)| known == number);
    known.map(|(_, dtype)| dtype).ok_or_else(|| {
        error!(
            "{number} is not a data type that dryfit knows",
            help("export the model again, in another type")
        )
    })
}

/// A tensor's name and description, with its elements if it is small.
pub fn tensor(bytes: &Bytes) -> Result<(String, Tensor)> {
    let header: TensorHeader = message(bytes)?;
    let tensor = described(&header, &header.dims)?;
    if tensor.elements() > MOST_LITERAL_ELEMENTS {
        return Ok((header.name, tensor));
    }
    let (dtype, raw) = (tensor.dtype, &header.raw_data);
    let is_half = matches!(dtype, DType::Fp16 | DType::Bf16);
    let tensor = if raw.is_empty() {
        let listed: TensorNumbers = message(bytes)?;
        // Narrow types are listed as their bits, and those under a byte are packed.
        let int32 = listed
            .int32_data
            .iter()
            .filter(|_| is_half || (!dtype.is_float() && dtype.width() >= 1.0));
        let numbers = (int32.map(|&bits| if is_half { half(dtype, bits as u16) } else { bits.into() }))
            .chain(listed.float_data.iter().map(|&number| number.into()))
            .chain(listed.double_data.iter().copied())
            .chain(listed.int64_data.iter().map(|&number| number as f64))
            .chain(listed.uint64_data.iter().map(|&number| number as f64));
        tensor.holding(|| numbers)
    } else if is_half {
        tensor.holding(|| {
            raw.as_chunks()
                .0
                .iter()
                .map(|&bits| half(dtype, u16::from_le_bytes(bits)))
        })
    } else {
        tensor.holding_bytes(raw)
    };
    Ok((header.name, tensor))
}

/// Runtimes store a sparse tensor as a dense one.
pub fn sparse_tensor(proto: SparseTensorProto) -> Result<(String, Tensor)> {
    let header = proto.values.unwrap_or_default();
    let tensor = described(&header, &proto.dims)?;
    Ok((header.name, tensor))
}

fn described(header: &TensorHeader, dims: &[i64]) -> Result<Tensor> {
    let tensor = || Ok(Tensor::new(dtype(header.data_type.into())?, shape_from(dims)?));
    tensor().at(|| format!("tensor `{}`", header.name))
}

fn half(dtype: DType, bits: u16) -> f64 {
    if dtype == DType::Bf16 {
        return f32::from_bits(u32::from(bits) << 16).into();
    }
    let fraction = f64::from(bits & 0x3FF);
    let size = match i32::from(bits >> 10 & 0x1F) {
        0 => fraction * 2f64.powi(-24),
        31 if fraction == 0.0 => f64::INFINITY,
        31 => f64::NAN,
        exponent => (1024.0 + fraction) * 2f64.powi(exponent - 25),
    };
    if bits >> 15 == 1 { -size } else { size }
}

/// An attribute's value, unless it is a graph or of a kind that no rule reads.
pub fn attribute(proto: AttributeProto) -> Result<Option<Attribute>> {
    let text = |bytes: &Bytes| String::from_utf8_lossy(bytes).into_owned();
    // Writers may leave out a value that is zero or empty, so the declared kind counts too.
    let is = |kind: i32, is_given: bool| proto.r#type == kind || (proto.r#type == 0 && is_given);
    Ok(Some(if let Some(bytes) = &proto.t {
        Attribute::Tensor(tensor(bytes)?.1)
    } else if let Some(sparse) = proto.sparse_tensor {
        Attribute::Tensor(sparse_tensor(sparse)?.1)
    } else if is(1, proto.f.is_some()) {
        Attribute::Float(proto.f.unwrap_or_default().into())
    } else if is(2, proto.i.is_some()) {
        Attribute::Int(proto.i.unwrap_or_default())
    } else if is(3, proto.s.is_some()) {
        Attribute::Text(text(&proto.s.unwrap_or_default()))
    } else if is(6, !proto.floats.is_empty()) {
        Attribute::Floats(proto.floats.iter().map(|&float| float.into()).collect())
    } else if is(7, !proto.ints.is_empty()) {
        Attribute::Ints(proto.ints)
    } else if is(8, !proto.strings.is_empty()) {
        Attribute::Texts(proto.strings.iter().map(text).collect())
    } else {
        return Ok(None);
    }))
}

/// What the file says about a value. A sequence is described as its members stacked along a first axis.
#[derive(Debug, Clone, Default)]
pub struct Declared {
    pub dtype: Option<DType>,
    pub dims: Option<Vec<Dim>>,
    pub is_optional: bool,
}

pub fn declared(name: &str, proto: Option<&TypeProto>) -> Declared {
    match proto.and_then(|proto| proto.value.as_ref()) {
        None => Declared::default(),
        Some(Type::TensorType(tensor) | Type::SparseTensorType(tensor)) => {
            let dims = tensor.shape.as_ref().map(|shape| {
                let dims = shape
                    .dim
                    .iter()
                    .map(|dim| match (dim.dim_value.map(u64::try_from), dim.dim_param.trim()) {
                        (Some(Ok(size)), _) => Dim::Fixed(size),
                        (_, "" | "?" | "-1" | "None") => Dim::Open,
                        (_, name) => name.parse().map_or_else(|_| Dim::Named(name.to_owned()), Dim::Fixed),
                    });
                dims.collect()
            });
            Declared {
                dtype: dtype(tensor.elem_type.into()).ok(),
                dims,
                is_optional: false,
            }
        }
        Some(Type::OptionalType(inner)) => Declared {
            is_optional: true,
            ..declared(name, inner.elem_type.as_deref())
        },
        Some(Type::SequenceType(inner)) => {
            let mut stacked = declared(name, inner.elem_type.as_deref());
            stacked
                .dims
                .iter_mut()
                .for_each(|dims| dims.insert(0, Dim::Named(format!("{name}_count"))));
            stacked
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn halves_follow_ieee_754() {
        let values = [0x3C00, 0xC500, 0x7BFF, 0x0001, 0xFC00].map(|bits| half(DType::Fp16, bits));
        assert_eq!(values, [1.0, -5.0, 65504.0, 2f64.powi(-24), f64::NEG_INFINITY]);
        assert_eq!(half(DType::Bf16, 0x4040), 3.0);
    }
}
