//! NVIDIA's ModelOpt, in `hf_quant_config.json` or in the config: one algorithm, or one for each layer.

use serde_json::Value;

use super::super::scheme::{Scheme, USUAL_GROUP, WHOLE};
use super::{Method, Reach, entries, group_size};
use crate::error::{Result, bail, ensure};
use crate::graph::DType;

pub fn read(config: &Value) -> Result<Method> {
    if config["quant_algo"] != "MIXED_PRECISION" {
        return Ok(Method::uniform(scheme(config)?, Reach::Layers));
    }
    let named = named_layers(config)?;
    ensure!(!named.is_empty(), "`MIXED_PRECISION` comes with no `quantized_layers`");
    Ok(Method {
        named,
        ..Method::default()
    })
}

pub fn named_layers(config: &Value) -> Result<Vec<(String, Option<Scheme>)>> {
    entries(&config["quantized_layers"])
        .map(|(module, own)| Ok((module.clone(), Some(scheme(own)?))))
        .collect()
}

fn scheme(config: &Value) -> Result<Scheme> {
    use DType::{Fp8, Int4, Int8, Mxfp4, Mxfp8, Nvfp4};
    let of = Scheme::of;
    let groups = || group_size(&config["group_size"], USUAL_GROUP);
    Ok(
        match config["quant_algo"]
            .as_str()
            .unwrap_or_default()
            .to_uppercase()
            .as_str()
        {
            "FP8" => of(Fp8).with_global_scales(2).multiplied_in(Fp8),
            "FP8_PER_CHANNEL_PER_TOKEN" => of(Fp8).grouped(WHOLE, 4.0).multiplied_in(Fp8),
            "FP8_PB_WO" | "FP8_BLOCK_SCALES" => of(Fp8).blocked(128, 128, 4.0).multiplied_in(Fp8),
            "MXFP8" => of(Mxfp8).multiplied_in(Mxfp8),
            "MXFP4" => of(Mxfp4).multiplied_in(Mxfp4),
            "W4A16_MXFP4" => of(Mxfp4),
            "W4A8_MXFP4_FP8" => of(Mxfp4).multiplied_in(Fp8),
            "NVFP4" | "NVFP4_AWQ" => of(Nvfp4).with_global_scales(2).multiplied_in(Nvfp4),
            "W4A16_NVFP4" => of(Nvfp4).with_global_scales(1),
            "W4A8_NVFP4_FP8" => of(Nvfp4).with_global_scales(2).multiplied_in(Fp8),
            "W4A16_AWQ" | "INT4_AWQ" => of(Int4).grouped(groups()?, 4.0),
            "W4A8_AWQ" => of(Int4).grouped(groups()?, 4.0).multiplied_in(Fp8),
            "W8A16" => of(Int8).grouped(WHOLE, 4.0),
            "W8A8_SQ_PER_CHANNEL" => of(Int8).grouped(WHOLE, 4.0).multiplied_in(Int8),
            name => bail!("the `quant_algo` `{name:.80}` is not known"),
        },
    )
}
