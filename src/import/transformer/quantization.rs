//! The types that a quantized checkpoint's config names.

use serde_json::Value;

use crate::error::{Located, Result, bail, error};
use crate::graph::{DType, GROUP_ELEMENTS, Guesses};

const HELP: &str = "remove the key, and pass --weight-precision";
/// Parts of the names of modules that are never quantized here, are small, or are not simulated.
const USUALLY_SPARED: [&str; 10] = [
    "lm_head",
    "embed",
    "router",
    "norm",
    "bias",
    "vision",
    "visual",
    "audio",
    "projector",
    "shared_expert_gate",
];

#[derive(Debug, Clone, Copy, Default)]
pub struct Quantization {
    pub products: Option<DType>,
    /// Where they differ from the products.
    pub weights: Option<DType>,
    pub cache: Option<DType>,
}

fn integers(bits: &Value) -> Result<DType> {
    match bits.as_u64() {
        Some(8) => Ok(DType::Int8),
        Some(4) => Ok(DType::Int4),
        Some(2) => Ok(DType::Int2),
        _ => Err(error!("weights of {bits} bits are not known", help("{HELP}"))),
    }
}

/// The type of one of compressed-tensors' schemes, if there is one.
fn type_of(scheme: &Value) -> Result<Option<DType>> {
    let read = || match scheme["type"] == "float" {
        true => Ok(if scheme["num_bits"] == 4 {
            DType::Fp4
        } else {
            DType::Fp8
        }),
        false => integers(&scheme["num_bits"]),
    };
    scheme.is_object().then(read).transpose()
}

impl Quantization {
    pub fn read(document: &Value, guesses: &mut Guesses) -> Result<Self> {
        let keys = ["quantization_config", "compression_config", "quantization"];
        let places = keys
            .into_iter()
            .flat_map(|key| [(key, &document[key]), (key, &document["text_config"][key])]);
        let Some((key, config)) = places.into_iter().find(|(_, config)| !config.is_null()) else {
            return Ok(Self::default());
        };
        let groups = config["config_groups"]
            .as_object()
            .into_iter()
            .flat_map(|groups| groups.values());
        let group = groups.clone().next().unwrap_or(&Value::Null);
        let types = Self::of(config, group).at(|| format!("`{key}`"))?;
        if groups.clone().any(|other| other["weights"] != group["weights"]) {
            guesses.add(
                "config_groups",
                "the layers are quantized in several ways, and all are counted as the first",
            );
        }
        types.guess_scales(
            config["group_size"]
                .as_i64()
                .or(group["weights"]["group_size"].as_i64()),
            guesses,
        );
        guess_spared_modules(config, guesses);
        Ok(types)
    }

    fn of(config: &Value, group: &Value) -> Result<Self> {
        let (products, weights) = match config["quant_method"].as_str() {
            _ if config["load_in_4bit"] == true => (None, Some(DType::Nf4)),
            _ if config["load_in_8bit"] == true => (None, Some(DType::Int8)),
            Some("fp8" | "fbgemm_fp8") => (Some(DType::Fp8), None),
            Some("mxfp4") => (None, Some(DType::Fp4)),
            Some("gptq" | "awq" | "auto-round") => (
                None,
                Some(integers(if config["bits"].is_null() {
                    &config["w_bit"]
                } else {
                    &config["bits"]
                })?),
            ),
            _ if group["weights"].is_object() => {
                let (inputs, weights) = (&group["input_activations"], &group["weights"]);
                let is_like_weights = inputs.is_object() && inputs["num_bits"].is_null();
                (
                    type_of(if is_like_weights { weights } else { inputs })?,
                    type_of(weights)?,
                )
            }
            Some(method) => bail!("the method `{method}` is not known", help("{HELP}")),
            None => bail!("it names no `quant_method`", help("{HELP}")),
        };
        let weights = weights.filter(|_| weights != products);
        Ok(Self {
            products,
            weights,
            cache: type_of(&config["kv_cache_scheme"])?,
        })
    }

    fn guess_scales(&self, group_size: Option<i64>, guesses: &mut Guesses) {
        let smaller = group_size.filter(|size| (1..GROUP_ELEMENTS as i64).contains(size));
        let message = match (self.weights.or(self.products), smaller) {
            (Some(DType::Fp4), _) => "the scales of fp4 weights are not counted; they add 6 to 13% to them".to_owned(),
            (_, Some(size)) => {
                format!(
                    "groups of {size} weights have more scales than the groups of {GROUP_ELEMENTS} that are counted"
                )
            }
            _ => return,
        };
        guesses.add("scales", message);
    }
}

fn guess_spared_modules(config: &Value, guesses: &mut Guesses) {
    let lists = [
        "ignore",
        "ignored_layers",
        "modules_to_not_convert",
        "llm_int8_skip_modules",
    ];
    let names = lists
        .iter()
        .flat_map(|key| config[key].as_array())
        .flatten()
        .filter_map(Value::as_str);
    // A router is called `gate`.
    let is_usual = |name: &&str| {
        name.trim_end_matches('$').ends_with("gate") || USUALLY_SPARED.iter().any(|part| name.contains(part))
    };
    if let Some(name) = names.into_iter().find(|name| !is_usual(name)) {
        guesses.add(
            "unquantized",
            format!(
                "modules such as `{name:.80}` stay wide, but are counted as quantized: the real weights are larger"
            ),
        );
    }
}
