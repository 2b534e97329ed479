//! Decoding attributes. Most nodes repeat the op, device and attributes of another, so each kind is decoded once.

use std::sync::Arc;

use bytes::Bytes;
use prost::Message;
use rustc_hash::FxHashMap;

use super::body::NodeKind;
use crate::error::{Result, error};
use crate::graph::{Attribute, Attributes, DType, Tensor, shape_from};
use crate::protobuf::tensorflow::attr_value::{ListValue, Value};
use crate::protobuf::tensorflow::{AttrEntry, LazyTensorAttr, TensorProto, TensorShapeProto};
use crate::protobuf::{NodeView, damaged, dtype_from_tensorflow};

/// A longer entry holds weights, whose values no shape depends on.
const MOST_DECODED_BYTES: usize = 16 << 10;
const MOST_SHARED_BYTES: usize = 512;
/// No UTF-8 has this byte.
const END_OF_TEXT: u8 = 0xff;

#[derive(Default)]
pub struct KindReader {
    shared: FxHashMap<Vec<u8>, Arc<NodeKind>>,
    key: Vec<u8>,
}

impl KindReader {
    pub fn read(&mut self, node: &NodeView<'_>) -> Result<Arc<NodeKind>> {
        let decode = || {
            let attributes = node.attributes.iter().filter_map(|entry| decode(entry).transpose());
            let attributes = Attributes(attributes.collect::<Result<_>>()?);
            let device = (!node.device.is_empty()).then(|| node.device.into());
            Ok(Arc::new(NodeKind::new(node.op, device, attributes)))
        };
        if node.attributes.iter().map(|entry| entry.len()).sum::<usize>() > MOST_SHARED_BYTES {
            return decode();
        }
        self.key.clear();
        for text in [node.op, node.device] {
            self.key.extend_from_slice(text.as_bytes());
            self.key.push(END_OF_TEXT);
        }
        node.attributes
            .iter()
            .for_each(|entry| self.key.extend_from_slice(entry));
        if let Some(known) = self.shared.get(&self.key) {
            return Ok(known.clone());
        }
        let kind = decode()?;
        self.shared.insert(self.key.clone(), kind.clone());
        Ok(kind)
    }
}

fn decode(entry: &[u8]) -> Result<Option<(compact_str::CompactString, Attribute)>> {
    let failed = |cause| damaged("attribute", cause);
    if entry.len() > MOST_DECODED_BYTES {
        let lazy = LazyTensorAttr::decode(entry).map_err(failed)?;
        if let Some(header) = lazy.value.and_then(|value| value.tensor) {
            return Ok(Some((
                lazy.key.into(),
                Attribute::Tensor(described(header.dtype, header.tensor_shape.as_ref())?),
            )));
        }
    }
    let entry = AttrEntry::decode(entry).map_err(failed)?;
    let attribute = match entry.value.and_then(|value| value.value) {
        None => return Ok(None),
        Some(Value::List(list)) => decode_list(&list)?,
        Some(Value::S(bytes)) => Attribute::Text(text(&bytes)),
        Some(Value::I(int)) => Attribute::Int(int),
        Some(Value::F(float)) => Attribute::Float(float.into()),
        Some(Value::B(flag)) => Attribute::Int(flag.into()),
        Some(Value::Type(0)) => return Ok(None),
        Some(Value::Type(number)) => Attribute::Type(dtype(number)?),
        Some(Value::Shape(proto)) => Attribute::Shape(shape(&proto)),
        Some(Value::Tensor(proto)) => Attribute::Tensor(tensor(&proto)?),
        Some(Value::Func(function)) => Attribute::Text(function.name),
    };
    Ok(Some((entry.key.into(), attribute)))
}

fn decode_list(list: &ListValue) -> Result<Attribute> {
    Ok(if !list.s.is_empty() || !list.func.is_empty() {
        Attribute::Texts(
            list.s
                .iter()
                .map(text)
                .chain(list.func.iter().map(|function| function.name.clone()))
                .collect(),
        )
    } else if !list.f.is_empty() {
        Attribute::Floats(list.f.iter().map(|&float| float.into()).collect())
    } else if !list.r#type.is_empty() {
        Attribute::Types(list.r#type.iter().map(|&number| dtype(number)).collect::<Result<_>>()?)
    } else if !list.shape.is_empty() {
        Attribute::Shapes(list.shape.iter().map(shape).collect())
    } else {
        Attribute::Ints(
            list.i
                .iter()
                .copied()
                .chain(list.b.iter().map(|&flag| flag.into()))
                .collect(),
        )
    })
}

fn text(bytes: &Bytes) -> String {
    String::from_utf8_lossy(bytes).into_owned()
}

fn dtype(number: i32) -> Result<DType> {
    dtype_from_tensorflow(number).ok_or_else(|| {
        error!(
            "{number} is not a data type that dryfit knows",
            help("export the graph again")
        )
    })
}

fn shape(proto: &TensorShapeProto) -> Option<Vec<i64>> {
    (!proto.unknown_rank).then(|| proto.dim.iter().map(|dim| dim.size).collect())
}

fn described(dtype_number: i32, proto: Option<&TensorShapeProto>) -> Result<Tensor> {
    Ok(Tensor::new(
        dtype(dtype_number)?,
        shape_from(&proto.and_then(shape).unwrap_or_default())?,
    ))
}

fn tensor(proto: &TensorProto) -> Result<Tensor> {
    let tensor = described(proto.dtype, proto.tensor_shape.as_ref())?;
    if !proto.tensor_content.is_empty() {
        return Ok(tensor.holding_bytes(&proto.tensor_content));
    }
    let listed: Vec<f64> = match tensor.dtype {
        DType::Fp32 => proto.float_val.iter().map(|&number| number.into()).collect(),
        DType::Fp64 => proto.double_val.clone(),
        DType::Int64 => proto.int64_val.iter().map(|&number| number as f64).collect(),
        DType::Uint32 => proto.uint32_val.iter().map(|&number| number.into()).collect(),
        DType::Uint64 => proto.uint64_val.iter().map(|&number| number as f64).collect(),
        DType::Bool => proto.bool_val.iter().map(|&flag| flag.into()).collect(),
        dtype if dtype.is_integer() => proto.int_val.iter().map(|&number| number.into()).collect(),
        _ => return Ok(tensor),
    };
    // A short list repeats its last entry, and an empty one means zeros.
    let last = listed.last().copied().unwrap_or(0.0);
    Ok(tensor.holding(|| listed.into_iter().chain(std::iter::repeat(last))))
}
