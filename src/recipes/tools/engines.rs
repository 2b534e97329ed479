//! What the options of vLLM, SGLang and TensorRT-LLM share.

use crate::error::Result;
use crate::graph::DType;
use crate::recipes::draft::{Draft, Plan};
use crate::recipes::keys::{Keys, look_up};
use crate::recipes::reading::Reading;
use crate::units::Share;

/// Options of the front end, of sampling and of loading.
pub const HARMLESS: &str = "*_parser*|*tool*|*reasoning*|*generation_config|*sampling*|*structured_output*|\
    guided_decoding*|*grammar*|allowed_*|allow_*|middleware|root_path|uvicorn_*|api_server_count|response_role|\
    load_format|*loader*|safetensors_*|stream_interval|*_stats|*_details|*_headers|*_cache_report|*watchdog*|\
    max_logprobs|*fastapi*|skip_server_warmup|sleep_on_idle|enable_sleep_mode|distributed_executor_backend|\
    base_gpu_id|gpus_per_node|nnodes|enable_p2p_check|*_events_config|headless|grpc*|uds";

const TYPES: &[(&str, DType)] = &[
    ("bfloat16|bf16", DType::Bf16),
    ("float16|half|fp16", DType::Fp16),
    ("float32|float|fp32", DType::Fp32),
];

const CACHE_TYPES: &[(&str, DType)] = &[
    ("bfloat16|bf16", DType::Bf16),
    ("float16|fp16", DType::Fp16),
    ("fp8*|mxfp8", DType::Fp8),
    ("nvfp4*", DType::Nvfp4),
    ("*fp4*", DType::Fp4),
    ("int8*", DType::Int8),
    ("int4*", DType::Int4),
];

/// The type of the products, and that of the weights alone.
type Narrowing = (Option<DType>, Option<DType>);

/// What `--quantization` makes narrow.
const METHODS: &[(&str, Narrowing)] = &[
    ("mxfp8|modelopt_mxfp8", (Some(DType::Mxfp8), None)),
    (
        "fp8|fp8_*|fbgemm_fp8|w8a8_fp8|modelopt|modelopt_fp8",
        (Some(DType::Fp8), None),
    ),
    ("nvfp4_weight_only|petit_nvfp4", (None, Some(DType::Nvfp4))),
    ("modelopt_fp4|nvfp4_*", (Some(DType::Nvfp4), None)),
    ("w8a8_int8|modelopt_int8", (Some(DType::Int8), None)),
    ("int8_per_channel_weight_only", (None, Some(DType::Int8))),
    ("*mxfp4", (None, Some(DType::Mxfp4))),
    ("*awq*|*gptq*|marlin|moe_wna16|auto-round", (None, Some(DType::Int4))),
    ("bitsandbytes", (None, Some(DType::Nf4))),
];

pub fn read_types(reading: &mut Reading<'_>, keys: &Keys, cache: &str) -> Result<()> {
    let stored = reading
        .model()?
        .quantization()
        .is_some_and(|own| own.products.or(own.weights).is_some());
    let method = keys.text("quantization|q").filter(|_| !stored);
    let narrow = method.as_deref().and_then(|name| look_up(METHODS, name));
    if let Some(name) = method.filter(|_| narrow.is_none()) {
        reading.guess(
            "quantization",
            format!("the model's config does not say what `{name:.40}` makes of it"),
        );
    }
    let (products, weights) = narrow.unwrap_or_default();
    let settings = &mut reading.stated.settings;
    // In a quantized checkpoint it is only the type of what is left wide.
    settings.precision = products.or(keys.choice("dtype", TYPES)?.filter(|_| !stored));
    settings.weight_precision = weights;
    settings.kv_precision = keys.known(cache, CACHE_TYPES);
    Ok(())
}

pub fn fraction(keys: &Keys, names: &str) -> Result<Option<Share>> {
    match (keys.number(names)?, keys.get(names)) {
        (Some(share), Some(entry)) if share <= 0.0 || share > 1.0 => Err(entry.unfit("a number above 0 and up to 1")),
        (share, _) => Ok(share.map(Share)),
    }
}

/// Lays out each of so many servers.
pub fn lay_out(reading: &mut Reading<'_>, [tp, attention, pp]: [u64; 3], ep: u64, replicas: u64) -> Result<()> {
    let has_experts = reading
        .model()?
        .architecture
        .as_ref()
        .is_some_and(|own| own.labels.experts > 0);
    let stated = &mut reading.stated;
    (stated.settings.tp, stated.settings.pp) = (Some(tp), Some(pp));
    stated.settings.ep = Some(ep).filter(|&size| has_experts && size > 1);
    stated.options.attention_dp = Some(attention).filter(|&size| size > 1);
    stated.devices = Some([tp, attention, pp].into_iter().fold(replicas, u64::saturating_mul));
    Ok(())
}

/// So many `drafts` in each step, by `draft_model` or else by the prediction layers.
pub fn speculate(reading: &mut Reading<'_>, method: &str, drafts: u64, draft_model: Option<String>) -> Result<()> {
    let has_layers = reading.architecture()?.prediction_layers() > 0;
    let known = draft_model.as_deref().and_then(|name| reading.find_model(name));
    let is_own = has_layers && draft_model.is_none() && !method.to_lowercase().contains("gram");
    if known.is_none() && !is_own {
        let message = format!(
            "`{method:.40}` is left out, since dryfit has no config of what drafts; give --speculate and --draft"
        );
        reading.guess("speculation", message);
        return Ok(());
    }
    (reading.stated.options.speculate, reading.stated.options.draft) = (Some(drafts), known);
    Ok(())
}

pub fn guess_pools(reading: &mut Reading<'_>) {
    let message = "it is taken to serve whole requests; for a pool that reads prompts, give --prefill-replicas";
    reading.guess("disaggregation", message);
}

/// For `--dtype`.
pub fn type_name(plan: &Plan<'_>) -> Option<&'static str> {
    let known = TYPES.iter().find(|(_, dtype)| Some(*dtype) == plan.settings.precision);
    known.and_then(|(names, _)| names.split('|').next())
}

/// The narrow type that the plan asks for and the checkpoint does not have: that of the products, or else of the weights.
pub fn narrowing(plan: &Plan<'_>) -> Option<(DType, bool)> {
    let (settings, stored) = (plan.settings, &plan.architecture.quantization);
    let products = settings
        .precision
        .filter(|dtype| dtype.is_narrow() && Some(*dtype) != stored.products);
    let weights = settings
        .weight_precision
        .filter(|dtype| dtype.is_narrow() && Some(*dtype) != stored.weights);
    products
        .map(|dtype| (dtype, true))
        .or(weights.map(|dtype| (dtype, false)))
}

/// For `--quantization`. `online` has the methods by which this engine narrows a checkpoint as it loads it.
pub fn write_quantization(plan: &Plan<'_>, draft: &mut Draft, online: &[(DType, bool, &str)]) {
    let Some((dtype, has_products)) = narrowing(plan) else {
        return;
    };
    let stored = [
        (DType::Nvfp4, true, "modelopt_fp4"),
        (DType::Int4, false, "awq"),
        (DType::Mxfp4, false, "mxfp4"),
    ];
    let find = |methods: &[(DType, bool, &str)]| {
        let found = methods
            .iter()
            .find(|method| (method.0, method.1) == (dtype, has_products));
        found.map(|method| method.2.to_owned())
    };
    draft.options.set("--quantization", find(online).or(find(&stored)));
    if find(online).is_none() {
        note_checkpoint(plan, draft, dtype);
    }
}

pub fn note_checkpoint(plan: &Plan<'_>, draft: &mut Draft, dtype: DType) {
    draft.note(format!(
        "in place of {}, name a checkpoint of it that is quantized to {dtype}",
        plan.checkpoint
    ));
}

pub fn nodes(plan: &Plan<'_>) -> u64 {
    plan.replica_devices().div_ceil(plan.per_node)
}

/// As a number that an engine reads.
pub fn share(plan: &Plan<'_>) -> Option<f64> {
    plan.settings.memory_fraction.map(|share| (share.0 * 1e6).round() / 1e6)
}
