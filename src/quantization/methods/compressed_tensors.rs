//! compressed-tensors, which llm-compressor writes: groups of targets, each with a scheme.

use serde_json::Value;

use super::super::scheme::{Scheme, WHOLE};
use super::{Method, Reach, entries, group_size, in_blocks, integers, scaled_float, texts};
use crate::error::{Result, bail};
use crate::graph::DType;

/// A packed matrix keeps its shape as two 64-bit numbers.
const SHAPE_BYTES: u64 = 16;

pub fn read(config: &Value) -> Result<Method> {
    if let Some(format) = config["sparsity_config"]["format"]
        .as_str()
        .filter(|&format| format != "dense")
    {
        bail!("weights that are stored as `{format:.80}` are not known");
    }
    let mut method = Method::default();
    if config["ignore"].is_array() {
        method.reach = Reach::Linear;
    }
    for (_, group) in entries(&config["config_groups"]).filter(|(_, group)| group["weights"].is_object()) {
        let scheme = scheme(group)?;
        let (classes, modules): (Vec<&str>, Vec<&str>) =
            texts(&group["targets"]).partition(|target| target.starts_with(char::is_uppercase));
        if classes.contains(&"Linear") || group["targets"].is_null() {
            method.usual = Some(scheme);
        }
        let embeddings = classes.contains(&"Embedding").then_some("embed_tokens");
        let named = modules.into_iter().chain(embeddings);
        method
            .named
            .extend(named.map(|module| (module.to_owned(), Some(scheme))));
    }
    // An exact name goes before a regular expression.
    method.named.sort_by_key(|(pattern, _)| pattern.starts_with("re:"));
    Ok(method)
}

pub fn element_type(arguments: &Value) -> Result<DType> {
    let element = match (arguments["type"] == "float", arguments["num_bits"].as_u64()) {
        (true, Some(4)) => DType::Fp4,
        (true, Some(8)) => DType::Fp8,
        (true, _) => bail!("floats of {:.80} bits are not known", arguments["num_bits"].to_string()),
        (false, _) => integers(&arguments["num_bits"])?,
    };
    Ok(scaled_float(element, group_size(&arguments["group_size"], WHOLE)?))
}

fn scheme(group: &Value) -> Result<Scheme> {
    let (weights, inputs) = (&group["weights"], &group["input_activations"]);
    let dtype = element_type(weights)?;
    let products = match inputs {
        Value::Null => None,
        _ if inputs["num_bits"].is_null() => Some(dtype),
        _ if inputs["num_bits"] == 16 => None,
        _ => Some(element_type(inputs)?),
    };
    let mut scheme = Scheme::of(dtype).multiplied_in(products);
    if dtype.unscaled() != dtype {
        let global = if dtype == DType::Nvfp4 {
            1 + u64::from(products.is_some())
        } else {
            0
        };
        return Ok(scheme.with_global_scales(global));
    }
    if dtype.is_integer() && (dtype != DType::Int8 || products.is_none()) {
        scheme.matrix_bytes += SHAPE_BYTES;
    }
    if weights["actorder"] == "group" || weights["actorder"] == true {
        scheme = scheme.with_input_order();
    }
    let bytes = 2.0
        + if weights["symmetric"] == false {
            dtype.width()
        } else {
            0.0
        };
    match weights["strategy"].as_str() {
        Some("tensor") => Ok(scheme.blocked(WHOLE, WHOLE, bytes)),
        Some("block") => in_blocks(scheme, &weights["block_structure"], bytes),
        None if weights["group_size"].is_null() => Ok(scheme.blocked(WHOLE, WHOLE, bytes)),
        None | Some("channel" | "group") => Ok(scheme.grouped(group_size(&weights["group_size"], WHOLE)?, bytes)),
        Some(strategy) => bail!("the strategy `{strategy:.80}` is not known"),
    }
}
