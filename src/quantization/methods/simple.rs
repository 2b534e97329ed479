//! The methods that a few keys describe.

use serde_json::Value;

use super::super::scheme::{Scheme, USUAL_GROUP, WHOLE};
use super::{Method, Reach, entries, group_size, in_blocks, integers};
use crate::error::{Result, bail};
use crate::graph::DType;

pub fn fp8(config: &Value) -> Result<Scheme> {
    let scheme = Scheme::of(DType::Fp8)
        .multiplied_in(DType::Fp8)
        .with_global_scales(u64::from(config["activation_scheme"] == "static"));
    match &config["weight_block_size"] {
        Value::Null => Ok(scheme.with_global_scales(1)),
        sizes => in_blocks(scheme, sizes, 4.0),
    }
}

pub fn bitsandbytes(config: &Value) -> Method {
    const BLOCK: u64 = 64;
    let nibbles = Scheme {
        width: 0.5,
        ..Scheme::of(DType::Nf4)
    };
    // The global numbers are code books. Double quantization keeps a byte for each scale, and a float for 256 of them.
    let scheme = if config["load_in_4bit"] != true {
        Scheme::of(DType::Int8).grouped(WHOLE, 4.0)
    } else if config["bnb_4bit_use_double_quant"] == true {
        nibbles.grouped(BLOCK, 1.0 + 4.0 / 256.0).with_global_scales(16 + 256)
    } else {
        nibbles.grouped(BLOCK, 4.0).with_global_scales(16)
    };
    Method::uniform(scheme, Reach::Layers)
}

/// Packed integers with zero points. `own` overrides `config` for some modules.
fn packed(config: &Value, own: &Value) -> Result<Scheme> {
    let get = |keys: [&str; 2]| {
        let values = [own, config].into_iter().flat_map(|place| keys.map(|key| &place[key]));
        values
            .into_iter()
            .find(|value| !value.is_null())
            .unwrap_or(&Value::Null)
    };
    let group = group_size(get(["group_size", "q_group_size"]), USUAL_GROUP)?;
    Ok(Scheme::of(integers(get(["bits", "w_bit"]))?).with_zero_points(group))
}

pub fn awq(config: &Value) -> Result<Method> {
    Ok(Method::uniform(packed(config, config)?, Reach::TextLayers))
}

pub fn gptq(config: &Value) -> Result<Method> {
    let reach = if config["lm_head"] == true {
        Reach::TextLayersAndHead
    } else {
        Reach::TextLayers
    };
    let mut method = Method::uniform(packed(config, config)?.with_input_order(), reach);
    for (pattern, own) in entries(&config["dynamic"]) {
        method.named.push(match pattern.strip_prefix("-:") {
            Some(spared) => (format!("re:{spared}"), None),
            None => (
                format!("re:{}", pattern.trim_start_matches("+:")),
                Some(packed(config, own)?.with_input_order()),
            ),
        });
    }
    Ok(method)
}

pub fn auto_round(config: &Value) -> Result<Method> {
    if let Some(name) = config["data_type"].as_str().filter(|name| !name.starts_with("int")) {
        bail!("a `data_type` of `{name:.80}` is not known");
    }
    let mut method = awq(config)?;
    for (pattern, own) in entries(&config["extra_config"]) {
        let is_wide = own["bits"].as_u64().is_some_and(|bits| bits >= 16);
        let scheme = (!is_wide).then(|| packed(config, own)).transpose()?;
        method.named.push((pattern.clone(), scheme));
    }
    Ok(method)
}

/// Every other key of MLX's section is a module that differs from the rest.
pub fn mlx(config: &Value) -> Result<Method> {
    let scheme = |own: &Value| -> Result<Scheme> {
        match own["mode"].as_str().unwrap_or("affine") {
            // A scale and a bias of 16 bits each.
            "affine" => Ok(Scheme::of(integers(&own["bits"])?).grouped(group_size(&own["group_size"], 64)?, 4.0)),
            "mxfp4" => Ok(Scheme::of(DType::Mxfp4)),
            "mxfp8" => Ok(Scheme::of(DType::Mxfp8)),
            "nvfp4" => Ok(Scheme::of(DType::Nvfp4)),
            mode => bail!("MLX's mode `{mode:.80}` is not known"),
        }
    };
    let mut method = Method::uniform(scheme(config)?, Reach::Text);
    for (module, own) in entries(config) {
        match own {
            Value::Bool(false) => method.named.push((module.clone(), None)),
            Value::Object(_) => method.named.push((module.clone(), Some(scheme(own)?))),
            _ => {}
        }
    }
    Ok(method)
}

pub fn by_name(name: &str, config: &Value) -> Result<Method> {
    let multiplied = |dtype: DType| Scheme::of(dtype).multiplied_in(dtype);
    let scheme = match name {
        // The transformers library converts only the experts.
        "mxfp4" => {
            return Ok(Method {
                named: vec![("experts".to_owned(), Some(Scheme::of(DType::Mxfp4)))],
                ..Method::default()
            });
        }
        "mxfp8" => multiplied(DType::Mxfp8),
        "nvfp4" => multiplied(DType::Nvfp4).with_global_scales(1),
        "fp_quant" if config["forward_dtype"] == "mxfp4" => multiplied(DType::Mxfp4),
        "fp_quant" => multiplied(DType::Nvfp4).with_global_scales(2),
        "fbgemm_fp8" => multiplied(DType::Fp8).grouped(WHOLE, 4.0),
        "eetq" => Scheme::of(DType::Int8).grouped(WHOLE, 2.0),
        "hqq" if config["quant_config"]["weight_quant_params"].is_object() => {
            let own = &config["quant_config"]["weight_quant_params"];
            Scheme::of(integers(&own["nbits"])?).grouped(group_size(&own["group_size"], WHOLE)?, 4.0)
        }
        _ => bail!("the method `{name:.80}` is not known"),
    };
    Ok(Method::uniform(scheme, Reach::Layers))
}
