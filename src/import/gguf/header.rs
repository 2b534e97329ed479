//! The header of one GGUF file: its metadata and its table of tensors. The weights behind it are never read.

use rustc_hash::FxHashMap;
use serde_json::Value;

use crate::error::{Error, Located, Result, bail, ensure, error};
use crate::graph::DType;
use crate::quantization::ggml::block_elements;

pub const MAGIC: &[u8] = b"GGUF";
pub const CUT_SHORT: &str = "it ends inside its header";
const MOST_KEYS: u64 = 1 << 16;
const MOST_TENSORS: u64 = 1 << 18;
const MOST_AXES: u32 = 4;
const MOST_ELEMENTS: u64 = 1 << 44;
/// A list with a number for each layer is kept. Longer ones, and long texts, are the tokenizer's.
const MOST_KEPT_ITEMS: u64 = 4096;
const MOST_KEPT_TEXT: usize = 256;
const TEXT: u32 = 8;
const LIST: u32 = 9;

#[derive(Debug)]
pub struct Tensor {
    pub name: String,
    /// The length of a row comes first.
    pub shape: Vec<u64>,
    pub dtype: DType,
}

impl Tensor {
    pub fn elements(&self) -> u64 {
        crate::graph::product(&self.shape)
    }

    pub fn bytes(&self) -> u64 {
        self.dtype.bytes(self.elements())
    }

    /// Its layer if it has one, and its name within that.
    pub fn place(&self) -> (Option<u32>, &str) {
        let in_layer = || {
            let (layer, name) = self.name.strip_prefix("blk.")?.split_once('.')?;
            Some((Some(layer.parse().ok()?), name))
        };
        in_layer().unwrap_or((None, &self.name))
    }
}

#[derive(Debug)]
pub struct Header {
    pub metadata: FxHashMap<String, Value>,
    pub tensors: Vec<Tensor>,
}

pub fn damaged(cause: impl std::fmt::Display) -> Error {
    error!(
        "this GGUF file is truncated or damaged: {cause}",
        help("copy or download it again")
    )
}

impl Header {
    pub fn read(bytes: &[u8]) -> Result<Self> {
        let mut reader = Reader(
            bytes
                .strip_prefix(MAGIC)
                .ok_or_else(|| damaged("it does not start with `GGUF`"))?,
        );
        let version = reader.u32()?;
        ensure!(
            !(2..=3).contains(&version.swap_bytes()),
            "this GGUF file is big-endian",
            help("convert it with llama.cpp's gguf_convert_endian.py")
        );
        ensure!(
            (2..=3).contains(&version),
            "this GGUF file has version {version}, and dryfit reads 2 and 3",
            help("convert the model again with a current llama.cpp")
        );
        let tensor_count = reader.count("tensors", MOST_TENSORS)?;
        let mut metadata = FxHashMap::default();
        for _ in 0..reader.count("keys", MOST_KEYS)? {
            let key = reader.name()?;
            let value = reader
                .u32()
                .and_then(|kind| reader.value(kind))
                .at(|| format!("key `{key}`"))?;
            metadata.insert(key, value);
        }
        let tensors = (0..tensor_count).map(|_| reader.tensor()).collect::<Result<_>>()?;
        Ok(Self { metadata, tensors })
    }

    pub fn get(&self, key: &str) -> &Value {
        self.metadata.get(key).unwrap_or(&Value::Null)
    }
}

struct Reader<'a>(&'a [u8]);

impl<'a> Reader<'a> {
    fn take(&mut self, count: u64) -> Result<&'a [u8]> {
        let taken = usize::try_from(count).ok().and_then(|count| self.0.split_off(..count));
        taken.ok_or_else(|| damaged(CUT_SHORT))
    }

    fn array<const N: usize>(&mut self) -> Result<[u8; N]> {
        Ok(self.take(N as u64)?.try_into().expect("that many were taken"))
    }

    fn u32(&mut self) -> Result<u32> {
        self.array().map(u32::from_le_bytes)
    }

    fn u64(&mut self) -> Result<u64> {
        self.array().map(u64::from_le_bytes)
    }

    fn count(&mut self, what: &str, most: u64) -> Result<u64> {
        match self.u64()? {
            count if count > most => Err(damaged(format!("it claims {count} {what}, and the limit is {most}"))),
            count => Ok(count),
        }
    }

    fn text(&mut self) -> Result<&'a [u8]> {
        let length = self.u64()?;
        self.take(length)
    }

    fn name(&mut self) -> Result<String> {
        match self.text()? {
            name if name.len() > MOST_KEPT_TEXT => Err(damaged(format!("a name has {} bytes", name.len()))),
            name => Ok(String::from_utf8_lossy(name).into_owned()),
        }
    }

    fn value(&mut self, kind: u32) -> Result<Value> {
        Ok(match kind {
            0 => u8::from_le_bytes(self.array()?).into(),
            1 => i8::from_le_bytes(self.array()?).into(),
            2 => u16::from_le_bytes(self.array()?).into(),
            3 => i16::from_le_bytes(self.array()?).into(),
            4 => self.u32()?.into(),
            5 => i32::from_le_bytes(self.array()?).into(),
            6 => f32::from_le_bytes(self.array()?).into(),
            7 => (self.array()? != [0]).into(),
            10 => self.u64()?.into(),
            11 => i64::from_le_bytes(self.array()?).into(),
            12 => f64::from_le_bytes(self.array()?).into(),
            TEXT => match self.text()? {
                text if text.len() > MOST_KEPT_TEXT => Value::Null,
                text => String::from_utf8_lossy(text).into(),
            },
            LIST => self.list()?,
            _ => return Err(damaged(format!("there is no type of value {kind}"))),
        })
    }

    fn list(&mut self) -> Result<Value> {
        let (kind, count) = (self.u32()?, self.u64()?);
        let width: u64 = match kind {
            0 | 1 | 7 => 1,
            2 | 3 => 2,
            4..=6 => 4,
            10..=12 => 8,
            // Each has its length before it, so the file's end stops a false count.
            TEXT => return (0..count).try_for_each(|_| self.text().map(drop)).map(|()| Value::Null),
            _ => return Err(damaged(format!("there is no list of type {kind}"))),
        };
        if count > MOST_KEPT_ITEMS {
            return self.take(count.saturating_mul(width)).map(|_| Value::Null);
        }
        (0..count).map(|_| self.value(kind)).collect()
    }

    fn tensor(&mut self) -> Result<Tensor> {
        let name = self.name()?;
        let place = format!("tensor `{name}`");
        self.layout(name).at(|| place)
    }

    fn layout(&mut self, name: String) -> Result<Tensor> {
        let rank = self.u32()?;
        if !(1..=MOST_AXES).contains(&rank) {
            return Err(damaged(format!("it has {rank} axes")));
        }
        let shape: Vec<u64> = (0..rank).map(|_| self.u64()).collect::<Result<_>>()?;
        let dtype = tensor_type(self.u32()?)?;
        let _offset = self.u64()?;
        if crate::graph::product(&shape) > MOST_ELEMENTS || !shape[0].is_multiple_of(block_elements(dtype)) {
            return Err(damaged(format!("no tensor of type {dtype} has the shape {shape:?}")));
        }
        Ok(Tensor { name, shape, dtype })
    }
}

/// By the numbers of `ggml_type`. The gaps are types that llama.cpp has dropped.
fn tensor_type(number: u32) -> Result<DType> {
    use DType::*;
    const FROM_6: [DType; 25] = [
        Q5_0, Q5_1, Q8_0, Q8_1, Q2K, Q3K, Q4K, Q5K, Q6K, Q8K, Iq2Xxs, Iq2Xs, Iq3Xxs, Iq1S, Iq4Nl, Iq3S, Iq2S, Iq4Xs,
        Int8, Int16, Int32, Int64, Fp64, Iq1M, Bf16,
    ];
    let index = number as usize;
    Ok(match number {
        0..=3 => [Fp32, Fp16, Q4_0, Q4_1][index],
        6..=30 => FROM_6[index - 6],
        34..=35 => [Tq1_0, Tq2_0][index - 34],
        39..=43 => [Mxfp4, Nvfp4, Q1_0, Q2_0, Fp8][index - 39],
        _ => bail!(
            "the GGUF tensor type {number} is not known",
            help("pass the model's config.json, with --runtime llama-cpp and the nearest --weight-precision")
        ),
    })
}

/// The recipe that `general.file_type` names, by the numbers of `llama_ftype`.
pub fn recipe(file_type: u64) -> Option<DType> {
    use DType::*;
    const FROM_7: [DType; 26] = [
        Q8_0, Q5_0, Q5_1, Q2K, Q3KS, Q3KM, Q3KL, Q4KS, Q4KM, Q5KS, Q5KM, Q6K, Iq2Xxs, Iq2Xs, Q2KS, Iq3Xs, Iq3Xxs, Iq1S,
        Iq4Nl, Iq3S, Iq3M, Iq2S, Iq2M, Iq4Xs, Iq1M, Bf16,
    ];
    let index = file_type as usize;
    match file_type {
        0..=3 => Some([Fp32, Fp16, Q4_0, Q4_1][index]),
        7..=32 => Some(FROM_7[index - 7]),
        36..=42 => Some([Tq1_0, Tq2_0, Mxfp4Moe, Nvfp4, Q1_0, Q2_0, Fp8][index - 36]),
        _ => None,
    }
}
