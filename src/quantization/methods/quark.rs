//! AMD's Quark: a scheme for the whole model, and others for some layers.

use serde_json::Value;

use super::super::scheme::{Scheme, WHOLE};
use super::{Method, Reach, entries, group_size, in_blocks, scaled_float};
use crate::error::{Result, bail};
use crate::graph::DType;

pub fn read(config: &Value) -> Result<Method> {
    let mut method = Method {
        usual: scheme(&config["global_quant_config"])?,
        reach: Reach::Layers,
        ..Method::default()
    };
    for (pattern, own) in entries(&config["layer_quant_config"]) {
        method.named.push((pattern.clone(), scheme(own)?));
        // The results of the key and value projections are the cache.
        let is_cached = |list: &Vec<Value>| list.iter().any(|name| name == pattern);
        if config["export"]["kv_cache_group"].as_array().is_some_and(is_cached) {
            method.cache = element_type(&own["output_tensors"])?;
        }
    }
    if method.narrowest().is_none() {
        bail!("Quark's `global_quant_config` gives no `weight`");
    }
    Ok(method)
}

fn element_type(tensor: &Value) -> Result<Option<DType>> {
    let element = match tensor["dtype"].as_str() {
        _ if tensor.is_null() => return Ok(None),
        Some("bfloat16" | "float16") => return Ok(None),
        Some("fp8_e4m3" | "fp8_e5m2") => DType::Fp8,
        Some("fp6_e2m3" | "fp6_e3m2") => DType::Fp6,
        Some("fp4") => DType::Fp4,
        Some("int8" | "uint8") => DType::Int8,
        Some("int4" | "uint4") => DType::Int4,
        _ => bail!("Quark's type {:.80} is not known", tensor["dtype"].to_string()),
    };
    Ok(Some(scaled_float(element, group_size(&tensor["group_size"], WHOLE)?)))
}

fn scheme(config: &Value) -> Result<Option<Scheme>> {
    let weight = &config["weight"];
    let Some(dtype) = element_type(weight)? else {
        return Ok(None);
    };
    let scheme = Scheme::of(dtype).multiplied_in(element_type(&config["input_tensors"])?);
    let group = group_size(&weight["group_size"], WHOLE)?;
    Ok(Some(match weight["qscheme"].as_str() {
        _ if dtype.unscaled() != dtype => scheme,
        Some("per_tensor") => scheme.with_global_scales(1),
        Some("per_block") => in_blocks(scheme, &weight["block_size"], 4.0)?,
        _ if dtype.is_integer() => scheme.with_zero_points(group),
        _ => scheme.grouped(group, if weight["scale_format"] == "e8m0" { 1.0 } else { 2.0 }),
    }))
}
