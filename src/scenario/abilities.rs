//! What a device cannot do, and the defaults that follow from it.

use super::{AttentionKernel, Settings};
use crate::cluster::Device;
use crate::graph::DType;
use crate::import::Model;
use crate::runtime::Runtime;

/// The stack's only fused attention does not run on the device.
pub fn lacks_fused_attention(device: &Device, runtime: &Runtime) -> bool {
    runtime.needs_flash_attention && device.entry.is_before_ampere()
}

/// Replaces the default type if the device lacks it, and gives the warning. A type that the user asks for stays.
pub(super) fn choose_precision(settings: &mut Settings, model: &Model, device: &Device) -> Option<String> {
    if !device.entry.is_before_ampere() {
        return None;
    }
    let name = &device.name;
    let own = model.architecture.as_ref().map(|architecture| architecture.dtype);
    match settings.precision {
        Some(DType::Bf16) => Some(format!(
            "{name} has no bf16, so most stacks stop or emulate it slowly; it is priced as fp16, which you should use"
        )),
        None if own == Some(DType::Bf16) => {
            settings.precision = Some(DType::Fp16);
            Some(format!(
                "{name} has no bf16, so the model runs in fp16, in which some models overflow"
            ))
        }
        _ => None,
    }
}

/// The same for the attention kernel. `given` is the user's choice.
pub(super) fn choose_attention(
    settings: &mut Settings,
    given: Option<AttentionKernel>,
    device: &Device,
    runtime: &Runtime,
) -> Option<String> {
    if !runtime.fuses_attention && given.is_none() {
        settings.attention = settings.attention.and(Some(AttentionKernel::Unfused));
    }
    if settings.attention != Some(AttentionKernel::Flash) || !device.entry.is_before_ampere() {
        return None;
    }
    let consequence = match given {
        Some(_) => "it is priced as an older fused kernel, which your stack may lack",
        None if lacks_fused_attention(device, runtime) => {
            settings.attention = Some(AttentionKernel::Unfused);
            "this runtime writes out the scores"
        }
        None => return None,
    };
    Some(format!(
        "FlashAttention does not run on {}, so {consequence}",
        device.name
    ))
}
