//! The tables of a `.tflite` file, decoded, with every index checked.

use std::ops::Range;

use bytes::Bytes;
use compact_str::{CompactString, format_compact};
use rustc_hash::{FxHashMap, FxHashSet};

use super::builtins;
use super::flatbuffer::{FlatBuffer, Table};
use crate::error::{Result, ensure, error};
use crate::graph::{MOST_AXES, Tensor, shape_from};

const SCHEMA: u32 = 3;

pub struct Model {
    pub bytes: Bytes,
    /// The first is the main one.
    pub subgraphs: Vec<Subgraph>,
    pub signatures: Vec<Signature>,
}

pub struct Subgraph {
    pub tensors: Vec<FileTensor>,
    pub inputs: Vec<usize>,
    pub outputs: Vec<usize>,
    pub operators: Vec<Operator>,
}

pub struct FileTensor {
    /// Unique within its subgraph.
    pub name: CompactString,
    /// An open axis has size 1 here.
    pub tensor: Tensor,
    /// For each axis, whether its size is open. Empty when none is.
    pub open_axes: Vec<bool>,
    pub data: Option<Data>,
    pub is_variable: bool,
    pub is_quantized: bool,
    pub is_sparse: bool,
}

/// Where a constant is stored. Tensors with equal data share it.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub enum Data {
    Inside(Range<usize>),
    /// In another file, which is never opened.
    Outside {
        id: u32,
        bytes: u64,
    },
}

impl Data {
    pub fn bytes(&self) -> u64 {
        match self {
            Self::Inside(span) => span.len() as u64,
            Self::Outside { bytes, .. } => *bytes,
        }
    }
}

pub struct Operator {
    /// Such as `CONV_2D`, or the name of a custom op.
    pub op: CompactString,
    pub is_custom: bool,
    /// An optional input may be left out.
    pub inputs: Vec<Option<usize>>,
    pub outputs: Vec<usize>,
    /// The position of its options in the file.
    pub options: Option<usize>,
}

/// An entry point.
pub struct Signature {
    pub key: String,
    pub subgraph: usize,
    /// Its names for the inputs, and their tensors.
    pub inputs: Vec<(String, usize)>,
}

fn index(number: impl Into<i64>, count: usize, what: &str) -> Result<usize> {
    let number = number.into();
    usize::try_from(number)
        .ok()
        .filter(|&index| index < count)
        .ok_or_else(|| {
            error!(
                "it refers to {what} {number}, and there are only {count}",
                help("copy or convert the model again")
            )
        })
}

impl Model {
    pub fn decode(bytes: Bytes) -> Result<Self> {
        let file = FlatBuffer::new(&bytes);
        let root = file.root()?;
        let version = root.number(0, 0u32)?;
        ensure!(
            version == SCHEMA,
            "the file has version {version} of the TFLite schema, and dryfit reads version {SCHEMA}",
            help("convert the model again")
        );
        let codes = root.tables(1, "op code", op_code)?;
        let buffers = root.tables(4, "buffer", |table| buffer(table, bytes.len()))?;
        let subgraphs = root.tables(2, "subgraph", |table| subgraph(table, &codes, &buffers))?;
        ensure!(
            !subgraphs.is_empty(),
            "the file has no graph",
            help("convert the model again")
        );
        let signatures = root.tables(7, "signature", |table| {
            let subgraph = index(table.number(4, 0u32)?, subgraphs.len(), "subgraph")?;
            let count = subgraphs[subgraph].tensors.len();
            let input = |entry: Table<'_>| Ok((entry.text(0)?, index(entry.number(1, 0u32)?, count, "tensor")?));
            Ok(Signature {
                key: table.text(2)?,
                subgraph,
                inputs: table.tables(0, "input", input)?,
            })
        })?;
        Ok(Self {
            bytes,
            subgraphs,
            signatures,
        })
    }

    pub fn subgraph(&self, number: i64) -> Result<&Subgraph> {
        Ok(&self.subgraphs[index(number, self.subgraphs.len(), "subgraph")?])
    }

    /// The bytes of all constants, each buffer once.
    pub fn stored_bytes(&self) -> u64 {
        let tensors = self.subgraphs.iter().flat_map(|subgraph| &subgraph.tensors);
        let distinct: FxHashSet<&Data> = tensors.filter_map(|tensor| tensor.data.as_ref()).collect();
        distinct.into_iter().map(Data::bytes).fold(0, u64::saturating_add)
    }
}

fn op_code(table: Table<'_>) -> Result<(CompactString, bool)> {
    // The first field has room for 127 ops, and older files lack the second.
    let code = i32::from(table.number(0, 0i8)?).max(table.number(3, 0i32)?);
    Ok(match builtins::op_name(code) {
        Some("CUSTOM") => (table.text(1)?.chars().take(200).collect(), true),
        Some(name) => (name.into(), false),
        None => (format_compact!("BUILTIN_{code}"), false),
    })
}

fn buffer(table: Table<'_>, file_length: usize) -> Result<Range<usize>> {
    // The weights of a model over 2 GB follow the FlatBuffer.
    let (offset, size) = (table.number(1, 0u64)?, table.number(2, 0u64)?);
    if offset <= 1 {
        return table.span(0, 1);
    }
    ensure!(
        offset.saturating_add(size) <= file_length as u64,
        "its data lies beyond the end of the file",
        help("copy the model again")
    );
    Ok(offset as usize..(offset + size) as usize)
}

fn subgraph(table: Table<'_>, codes: &[(CompactString, bool)], buffers: &[Range<usize>]) -> Result<Subgraph> {
    let mut tensors = table.tables(0, "tensor", |table| tensor(table, buffers))?;
    let mut uses = FxHashMap::<CompactString, u32>::default();
    tensors
        .iter()
        .for_each(|tensor| *uses.entry(tensor.name.clone()).or_default() += 1);
    for (index, tensor) in tensors.iter_mut().enumerate() {
        if tensor.name.is_empty() {
            tensor.name = format_compact!("tensor_{index}");
        } else if uses[&tensor.name] > 1 {
            tensor.name = format_compact!("{}#{index}", tensor.name);
        }
    }
    let tensor_at = |number: i32| index(number, tensors.len(), "tensor");
    let list = |table: Table<'_>, slot| {
        table
            .numbers(slot)?
            .into_iter()
            .map(tensor_at)
            .collect::<Result<Vec<_>>>()
    };
    let operators = table.tables(3, "operator", |table| {
        let (op, is_custom) = codes[index(table.number(0, 0u32)?, codes.len(), "op code")?].clone();
        let optional = |number: i32| (number != -1).then(|| tensor_at(number)).transpose();
        let inputs = table.numbers(1)?.into_iter().map(optional).collect::<Result<_>>()?;
        // The options of newer ops are in a second union.
        let options = table.table(4)?.or(table.table(12)?).map(|options| options.at);
        Ok(Operator {
            op,
            is_custom,
            inputs,
            outputs: list(table, 2)?,
            options,
        })
    })?;
    Ok(Subgraph {
        inputs: list(table, 1)?,
        outputs: list(table, 2)?,
        operators,
        tensors,
    })
}

fn tensor(table: Table<'_>, buffers: &[Range<usize>]) -> Result<FileTensor> {
    let dims: Vec<i32> = table.numbers(0)?;
    ensure!(
        dims.len() <= MOST_AXES,
        "it has {} axes; at most {MOST_AXES} are supported",
        dims.len()
    );
    let signature = table.numbers::<i32>(7)?;
    let mut open_axes: Vec<bool> = (0..dims.len())
        .map(|axis| dims[axis] == -1 || signature.get(axis) == Some(&-1))
        .collect();
    if !open_axes.contains(&true) {
        open_axes.clear();
    }
    let shape = shape_from(
        &dims
            .iter()
            .map(|&dim| if dim == -1 { 1 } else { dim.into() })
            .collect::<Vec<_>>(),
    )?;
    let tensor = Tensor::new(builtins::dtype(table.number(1, 0u8)?)?, shape);
    let data = match (table.number(2, 0u32)?, table.number(10, 0u32)?) {
        (0, 0) => None,
        (buffer, 0) => Some(Data::Inside(buffers[index(buffer, buffers.len(), "buffer")?].clone())),
        (_, id) => Some(Data::Outside {
            id,
            bytes: tensor.bytes(),
        }),
    }
    .filter(|data| data.bytes() > 0);
    let is_sparse = table.table(6)?.is_some();
    if let Some(data) = data.as_ref().filter(|_| !is_sparse) {
        ensure!(
            data.bytes() >= tensor.bytes(),
            "it has {} bytes of data, too few for {} of shape {tensor}",
            data.bytes(),
            tensor.dtype,
            help("copy or convert the model again")
        );
    }
    let is_quantized = match table.table(4)? {
        Some(quantization) => !quantization.span(2, 4)?.is_empty() || quantization.table(5)?.is_some(),
        None => false,
    };
    let is_variable = table.number(5, 0u8)? != 0;
    Ok(FileTensor {
        name: table.text(3)?.into(),
        tensor,
        open_axes,
        data,
        is_variable,
        is_quantized,
        is_sparse,
    })
}

/// The options of one operator. Without a table, each has its default.
#[derive(Clone, Copy)]
pub struct Options<'a>(Option<Table<'a>>);

impl<'a> Options<'a> {
    pub fn of(operator: &Operator, file: &'a FlatBuffer<'a>) -> Result<Self> {
        operator.options.map(|at| file.table_at(at)).transpose().map(Self)
    }

    pub fn int_or(self, slot: usize, default: i32) -> Result<i64> {
        self.0
            .map_or(Ok(default), |table| table.number(slot, default))
            .map(i64::from)
    }

    pub fn int(self, slot: usize) -> Result<i64> {
        self.int_or(slot, 0)
    }

    /// A boolean, or an enum of one byte.
    pub fn flag_or(self, slot: usize, default: bool) -> Result<bool> {
        self.0
            .map_or(Ok(default), |table| Ok(table.number(slot, u8::from(default))? != 0))
    }

    pub fn flag(self, slot: usize) -> Result<bool> {
        self.flag_or(slot, false)
    }

    pub fn ints(self, slot: usize) -> Result<Vec<i64>> {
        Ok(self
            .0
            .map_or(Ok(Vec::new()), |table| table.numbers::<i32>(slot))?
            .into_iter()
            .map(i64::from)
            .collect())
    }

    pub fn text(self, slot: usize) -> Result<String> {
        self.0.map_or(Ok(String::new()), |table| table.text(slot))
    }
}
