//! Reading a config's section on quantization, which every tool writes in its own way.

mod compressed_tensors;
mod modelopt;
mod quark;
mod simple;

use serde_json::Value;

use super::scheme::{Scheme, WHOLE};
use crate::error::{Result, bail, error};
use crate::graph::DType;

const HELP: &str = "pass --weight-precision with the nearest type that dryfit knows, such as int4, nvfp4 or fp8";
const IGNORE_KEYS: [&str; 8] = [
    "ignore",
    "ignored_layers",
    "exclude",
    "exclude_modules",
    "modules_to_not_convert",
    "llm_int8_skip_modules",
    "skip_modules",
    "not_convert_module",
];

/// The matrices that a method's usual scheme covers, from the fewest to the most.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum Reach {
    /// The layers of the language model.
    TextLayers,
    /// The layers of every tower.
    #[default]
    Layers,
    /// The language model's layers, and its output layer.
    TextLayersAndHead,
    /// Every `torch.nn.Linear`, so the output layer too.
    Linear,
    /// The language model with its embeddings and routers, wherever whole groups fit in a row.
    Text,
}

/// A config's quantization, with its modules still as the config names them.
#[derive(Debug, Clone, Default)]
pub struct Method {
    /// Patterns of modules with their schemes; `None` leaves them wide. The first that matches decides.
    pub named: Vec<(String, Option<Scheme>)>,
    /// For the modules that no pattern matches.
    pub usual: Option<Scheme>,
    pub reach: Reach,
    pub cache: Option<DType>,
}

impl Method {
    fn uniform(scheme: Scheme, reach: Reach) -> Self {
        Self {
            usual: Some(scheme),
            reach,
            ..Self::default()
        }
    }

    /// The bulk of a mixed checkpoint is in its narrowest type.
    pub fn narrowest(&self) -> Option<Scheme> {
        let named = self.named.iter().filter_map(|(_, scheme)| *scheme);
        let schemes = self.usual.into_iter().chain(named);
        schemes.min_by(|a, b| a.width.total_cmp(&b.width))
    }
}

pub struct Section<'a> {
    pub key: &'static str,
    config: &'a Value,
    document: &'a Value,
    /// It stands in `text_config`, and so leaves the other towers alone.
    is_nested: bool,
}

impl<'a> Section<'a> {
    pub fn find(document: &'a Value) -> Option<Self> {
        let keys = ["quantization_config", "compression_config", "quantization"];
        let places = keys.into_iter().flat_map(|key| [(key, false), (key, true)]);
        places
            .map(|(key, is_nested)| Self {
                key,
                config: &(if is_nested { &document["text_config"] } else { document })[key],
                document,
                is_nested,
            })
            .find(|section| !section.config.is_null())
    }

    pub fn read(&self) -> Result<Method> {
        self.read_method().map_err(|error| error.or_help(HELP))
    }

    fn read_method(&self) -> Result<Method> {
        let config = self.config;
        let name = config["quant_method"].as_str().map(str::to_lowercase);
        let mut method = match name.as_deref() {
            _ if config["load_in_4bit"] == true || config["load_in_8bit"] == true => simple::bitsandbytes(config),
            Some("fp8") => return self.read_fp8(),
            _ if config["quant_algo"].is_string() => modelopt::read(config)?,
            _ if config["config_groups"].is_object() => compressed_tensors::read(config)?,
            Some("quark") => quark::read(config)?,
            Some("gptq" | "gptq_marlin") => simple::gptq(config)?,
            Some("awq") => simple::awq(config)?,
            Some("auto-round" | "auto_round") => simple::auto_round(config)?,
            Some(name) => simple::by_name(name, config)?,
            None if config["bits"].is_number() && config["group_size"].is_number() => simple::mlx(config)?,
            None if config["kv_cache_quant_algo"].is_string() => Method::default(),
            None => bail!("it names no `quant_method`"),
        };
        method.named.splice(..0, ignored(config));
        method.cache = method.cache.or(cache_type(config)?);
        if self.is_nested && matches!(method.reach, Reach::Layers | Reach::Linear) {
            method.reach = Reach::TextLayers;
        }
        Ok(method)
    }

    /// DeepSeek's experts may be narrower than the rest, as published or as ModelOpt rewrote them.
    fn read_fp8(&self) -> Result<Method> {
        let config = self.config;
        let mut method = Method::uniform(simple::fp8(config)?, Reach::Layers);
        method.named = modelopt::named_layers(config)?;
        // With named layers, the ignore list is of what ModelOpt left in fp8.
        if method.named.is_empty() {
            method.named.extend(ignored(config));
            if self.document["expert_dtype"] == "fp4" {
                let experts = Scheme::of(DType::Mxfp4).multiplied_in(DType::Fp8);
                method.named.push(("experts".to_owned(), Some(experts)));
            }
        }
        method.cache = cache_type(config)?;
        Ok(method)
    }
}

fn ignored(config: &Value) -> impl Iterator<Item = (String, Option<Scheme>)> {
    let lists = IGNORE_KEYS.iter().flat_map(|key| texts(&config[key]));
    lists.map(|pattern| (pattern.to_owned(), None))
}

fn texts(list: &Value) -> impl Iterator<Item = &str> {
    list.as_array().into_iter().flatten().filter_map(Value::as_str)
}

fn entries(map: &Value) -> impl Iterator<Item = (&String, &Value)> {
    map.as_object().into_iter().flatten()
}

fn cache_type(config: &Value) -> Result<Option<DType>> {
    let keys = ["kv_cache_scheme", "kv_cache_quant_algo"];
    match keys.iter().map(|key| &config[key]).find(|scheme| !scheme.is_null()) {
        Some(Value::String(name)) if name.eq_ignore_ascii_case("none") => Ok(None),
        Some(Value::String(name)) => match name.parse() {
            Ok(dtype @ (DType::Fp8 | DType::Nvfp4 | DType::Int8)) => Ok(Some(dtype)),
            _ => bail!("a cache in `{name:.80}` is not known"),
        },
        Some(scheme) => compressed_tensors::element_type(scheme).map(Some),
        None => Ok(None),
    }
}

fn integers(bits: &Value) -> Result<DType> {
    Ok(match bits.as_u64() {
        Some(2) => DType::Int2,
        Some(3) => DType::Int3,
        Some(4) => DType::Int4,
        Some(5) => DType::Int5,
        Some(6) => DType::Int6,
        Some(8) => DType::Int8,
        _ => bail!("weights of {:.80} bits are not known", bits.to_string()),
    })
}

/// A group's size, where -1 means the whole row.
fn group_size(size: &Value, default: u64) -> Result<u64> {
    match size {
        Value::Null => Ok(default),
        _ if *size == -1 => Ok(WHOLE),
        _ => (size.as_u64().filter(|&size| size > 0))
            .ok_or_else(|| error!("{:.80} is no size of a group", size.to_string())),
    }
}

/// `scheme` with a scale for each block of `[outputs, inputs]`.
fn in_blocks(scheme: Scheme, sizes: &Value, bytes: f64) -> Result<Scheme> {
    Ok(scheme.blocked(group_size(&sizes[1], 128)?, group_size(&sizes[0], 128)?, bytes))
}

/// Floats in groups of 16 or 32 are the formats that hardware multiplies.
fn scaled_float(element: DType, group: u64) -> DType {
    match (element, group) {
        (DType::Fp4, 16) => DType::Nvfp4,
        (DType::Fp4, 32) => DType::Mxfp4,
        (DType::Fp8, 32) => DType::Mxfp8,
        _ => element,
    }
}
