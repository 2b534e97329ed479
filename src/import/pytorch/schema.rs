//! The parts of an archive's `model.json` that a cost model needs.

use std::collections::BTreeMap;
use std::fmt;

use arcstr::ArcStr;
use rustc_hash::FxHashMap;
use serde::Deserialize;
use serde::de::{self, DeserializeOwned, Deserializer, IgnoredAny, MapAccess, Visitor};

use super::expression::Expr;
use crate::error::{Error, Result, bail, error};
use crate::graph::DType;

/// Reads a JSON entry. Tracking the path is slow, so only a failure is read again for it.
pub fn from_json<T: DeserializeOwned>(bytes: &[u8]) -> Result<T> {
    serde_json::from_slice(bytes).map_err(|cause| {
        let traced = serde_path_to_error::deserialize::<_, T>(&mut serde_json::Deserializer::from_slice(bytes));
        let path = traced
            .err()
            .map(|failure| failure.path().to_string())
            .unwrap_or_default();
        error!("{:.300}", cause.to_string(), help("export the model again")).at(format!("`{path:.300}`"))
    })
}

#[derive(Debug, Deserialize)]
pub struct Exported {
    pub graph_module: GraphModule,
    #[serde(default)]
    pub range_constraints: BTreeMap<String, Range>,
    #[serde(default)]
    pub guards_code: Vec<String>,
    pub schema_version: Version,
}

/// What can still be read of a program whose layout has changed.
#[derive(Debug, Deserialize)]
pub struct Header {
    pub schema_version: Version,
}

#[derive(Debug, Deserialize)]
pub struct Version {
    pub major: u64,
}

#[derive(Debug, Deserialize)]
pub struct Range {
    pub min_val: Option<f64>,
    pub max_val: Option<f64>,
}

#[derive(Debug, Deserialize)]
pub struct GraphModule {
    pub graph: FxGraph,
    pub signature: Signature,
}

/// One entry for each input and output of the graph, in order.
#[derive(Debug, Deserialize)]
pub struct Signature {
    pub input_specs: Vec<InputSpec>,
    /// Each has one key, which is its kind.
    pub output_specs: Vec<BTreeMap<String, IgnoredAny>>,
}

#[derive(Debug, Deserialize)]
pub struct InputSpec {
    pub parameter: Option<Stored>,
    pub buffer: Option<Stored>,
    pub tensor_constant: Option<Stored>,
}

#[derive(Debug, Deserialize)]
pub struct Stored {
    /// Its path among the modules.
    #[serde(alias = "parameter_name", alias = "buffer_name", alias = "tensor_constant_name")]
    pub path: String,
}

impl InputSpec {
    pub fn stored(&self) -> Option<&Stored> {
        self.parameter
            .as_ref()
            .or(self.buffer.as_ref())
            .or(self.tensor_constant.as_ref())
    }
}

/// The index of an archive's constants.
#[derive(Debug, Deserialize)]
pub struct Payloads {
    pub config: FxHashMap<String, Payload>,
}

#[derive(Debug, Deserialize)]
pub struct Payload {
    pub path_name: String,
    pub use_pickle: bool,
}

#[derive(Debug, Deserialize)]
pub struct FxGraph {
    pub inputs: Vec<Argument>,
    pub outputs: Vec<Argument>,
    pub nodes: Vec<FxNode>,
    tensor_values: FxHashMap<String, TensorMeta>,
    #[serde(default)]
    sym_int_values: FxHashMap<String, Size>,
    #[serde(default)]
    sym_bool_values: FxHashMap<String, Size>,
    #[serde(default)]
    sym_float_values: FxHashMap<String, Size>,
}

impl FxGraph {
    pub fn tensor(&self, name: &str) -> Result<&TensorMeta> {
        self.tensor_values
            .get(name)
            .ok_or_else(|| error!("the tensor `{name}` has no type and shape"))
    }

    pub fn scalar(&self, name: &str) -> Option<&Size> {
        [&self.sym_int_values, &self.sym_bool_values, &self.sym_float_values]
            .iter()
            .find_map(|values| values.get(name))
    }
}

#[derive(Debug, Deserialize)]
pub struct TensorMeta {
    dtype: u64,
    pub sizes: Vec<Size>,
    #[serde(default)]
    pub strides: Vec<Size>,
    #[serde(default)]
    pub requires_grad: bool,
}

impl TensorMeta {
    pub fn dtype(&self) -> Result<DType> {
        use DType::*;
        const FIRST: [DType; 13] = [
            Uint8, Int8, Int16, Int32, Int64, Fp16, Fp32, Fp64, Complex32, Complex64, Complex128, Bool, Bf16,
        ];
        Ok(match self.dtype {
            code @ 1..=13 => FIRST[code as usize - 1],
            28 => Uint16,
            29..=33 => Fp8,
            34 => Uint32,
            35 => Uint64,
            code => {
                bail!(
                    "element type {code} is unknown",
                    help("upgrade dryfit, or export the model in another type")
                )
            }
        })
    }
}

/// A number that may depend on symbols.
#[derive(Debug, Deserialize)]
#[serde(try_from = "RawSize")]
pub struct Size {
    pub expr: Expr,
    /// Its value for the example inputs.
    pub hint: Option<f64>,
}

#[derive(Deserialize)]
enum RawSize {
    #[serde(rename = "as_expr")]
    Expr { expr_str: String, hint: Option<Argument> },
    #[serde(rename = "as_int")]
    Int(i64),
    #[serde(rename = "as_float")]
    Float(Float),
    #[serde(rename = "as_bool")]
    Bool(bool),
}

impl TryFrom<RawSize> for Size {
    type Error = Error;
    fn try_from(raw: RawSize) -> Result<Self> {
        let number = match raw {
            RawSize::Expr { expr_str, hint } => {
                let hint = if let Some(Argument::Number(hint)) = hint {
                    Some(hint)
                } else {
                    None
                };
                return Ok(Self {
                    expr: Expr::parse(&expr_str)?,
                    hint,
                });
            }
            RawSize::Int(int) => int as f64,
            RawSize::Float(float) => float.value(),
            RawSize::Bool(truth) => truth.into(),
        };
        Ok(Self {
            expr: Expr::Number(number),
            hint: Some(number),
        })
    }
}

/// Infinities and NaN are written as text.
#[derive(Deserialize)]
#[serde(untagged)]
enum Float {
    Finite(f64),
    Text(String),
}

impl Float {
    fn value(self) -> f64 {
        match self {
            Self::Finite(number) => number,
            Self::Text(text) => text.parse().unwrap_or(f64::NAN),
        }
    }
}

#[derive(Debug, Deserialize)]
pub struct FxNode {
    target: String,
    pub inputs: Vec<NamedArgument>,
    pub outputs: Vec<Argument>,
    #[serde(default)]
    pub metadata: Metadata,
    name: Option<String>,
}

impl FxNode {
    /// Such as `aten.linear.default`.
    pub fn op(&self) -> &str {
        self.target.strip_prefix("torch.ops.").unwrap_or(&self.target)
    }

    pub fn name(&self) -> &str {
        self.name
            .as_deref()
            .or_else(|| self.results().next())
            .unwrap_or_else(|| self.op())
    }

    pub fn argument(&self, name: &str) -> Option<&Argument> {
        self.inputs
            .iter()
            .find(|input| input.name == name)
            .map(|input| &input.arg)
    }

    /// The names of the tensors that it reads.
    pub fn operands(&self) -> impl Iterator<Item = &str> {
        self.inputs.iter().flat_map(|input| input.arg.tensors())
    }

    /// The names of the tensors that it gives.
    pub fn results(&self) -> impl Iterator<Item = &str> {
        self.outputs.iter().flat_map(Argument::tensors)
    }
}

#[derive(Debug, Default, Deserialize)]
pub struct Metadata {
    #[serde(default, rename = "nn_module_stack", deserialize_with = "innermost_module")]
    pub module: ArcStr,
}

/// The stack is `key,path,class` triples joined by `;`. A path with commas has as many in its key.
fn innermost_module<'de, D: Deserializer<'de>>(deserializer: D) -> Result<ArcStr, D::Error> {
    let stack = String::deserialize(deserializer)?;
    let parts: Vec<&str> = stack.rsplit(';').next().unwrap_or_default().split(',').collect();
    let path = parts[parts.len() / 2..parts.len() - 1].join(",");
    Ok(if path.starts_with("_empty_nn_module_stack") {
        ArcStr::new()
    } else {
        path.into()
    })
}

#[derive(Debug, Deserialize)]
pub struct NamedArgument {
    pub name: String,
    pub arg: Argument,
}

#[derive(Debug)]
pub enum Argument {
    Tensor(String),
    /// Also booleans, and the codes of types and memory formats.
    Number(f64),
    /// The name of a symbolic number.
    Scalar(String),
    Text(String),
    List(Vec<Argument>),
    Graph(Box<FxGraph>),
    /// `None`, and whatever does not bear on cost.
    Other,
}

impl Argument {
    /// The members of a list, or else the argument itself.
    pub fn items(&self) -> &[Self] {
        if let Self::List(items) = self {
            items
        } else {
            std::slice::from_ref(self)
        }
    }

    pub fn tensors(&self) -> impl Iterator<Item = &str> {
        self.items().iter().filter_map(|item| {
            if let Self::Tensor(name) = item {
                Some(name.as_str())
            } else {
                None
            }
        })
    }
}

/// A union is an object with one key. Later versions add keys, so an unknown one is no error.
impl<'de> Deserialize<'de> for Argument {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(ArgumentVisitor)
    }
}

struct ArgumentVisitor;

impl<'de> Visitor<'de> for ArgumentVisitor {
    type Value = Argument;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an argument")
    }

    fn visit_map<M: MapAccess<'de>>(self, mut map: M) -> Result<Argument, M::Error> {
        #[derive(Deserialize)]
        struct Named {
            name: String,
        }
        #[derive(Deserialize)]
        struct Nested {
            graph: Box<FxGraph>,
        }
        fn list<T>(items: Vec<T>, each: impl Fn(T) -> Argument) -> Argument {
            Argument::List(items.into_iter().map(each).collect())
        }
        let tensor = |named: Named| Argument::Tensor(named.name);
        let float = |float: Float| Argument::Number(float.value());
        let truth = |truth: bool| Argument::Number(truth.into());
        Ok(
            match &*map
                .next_key::<String>()?
                .ok_or_else(|| de::Error::custom("an argument is empty"))?
            {
                "as_tensor" => tensor(map.next_value()?),
                "as_tensors" => list(map.next_value()?, tensor),
                "as_nested_tensors" => list(map.next_value::<Vec<Vec<_>>>()?.into_iter().flatten().collect(), tensor),
                "as_int" | "as_scalar_type" | "as_memory_format" => Argument::Number(map.next_value()?),
                "as_ints" => list(map.next_value()?, Argument::Number),
                "as_float" => float(map.next_value()?),
                "as_floats" => list(map.next_value()?, float),
                "as_bool" => truth(map.next_value()?),
                "as_bools" => list(map.next_value()?, truth),
                "as_string" => Argument::Text(map.next_value()?),
                "as_name" => Argument::Scalar(map.next_value()?),
                "as_sym_int" | "as_sym_bool" | "as_sym_float" | "as_optional_tensor" => map.next_value()?,
                "as_sym_ints" | "as_sym_bools" | "as_sym_floats" | "as_optional_tensors" => {
                    Argument::List(map.next_value()?)
                }
                "as_graph" => Argument::Graph(map.next_value::<Nested>()?.graph),
                _ => map.next_value::<IgnoredAny>().map(|_| Argument::Other)?,
            },
        )
    }
}
