//! Other tools' names for dryfit's flags.

use crate::names;

/// Those that mean the same, and take the same values.
const ALIASES: &[(&str, &[&str])] = &[
    ("tp", &["tensor-parallel-size", "tensor-model-parallel-size", "tp-size"]),
    (
        "pp",
        &["pipeline-parallel-size", "pipeline-model-parallel-size", "pp-size"],
    ),
    ("cp", &["context-parallel-size", "cp-size"]),
    ("ep", &["expert-parallel-size", "expert-model-parallel-size", "ep-size"]),
    ("expert-tp", &["expert-tensor-parallel-size"]),
    ("virtual-stages", &["num-virtual-stages-per-pipeline-rank"]),
    ("zero", &["zero-stage"]),
    (
        "batch",
        &["batch-size", "micro-batch-size", "per-device-train-batch-size"],
    ),
    ("global-batch", &["global-batch-size"]),
    ("accumulate", &["gradient-accumulation-steps"]),
    ("seq", &["seq-len", "seq-length", "sequence-len", "cutoff-len"]),
    ("epochs", &["num-epochs", "num-train-epochs"]),
    ("lora", &["lora-r", "lora-rank"]),
    ("precision", &["dtype"]),
    ("kv-precision", &["kv-cache-dtype"]),
    ("memory-fraction", &["gpu-memory-utilization", "mem-fraction-static"]),
    (
        "step-sequences",
        &["max-num-seqs", "max-running-requests", "max-batch-size"],
    ),
    (
        "step-tokens",
        &[
            "max-num-batched-tokens",
            "chunked-prefill-size",
            "max-num-tokens",
            "ubatch-size",
        ],
    ),
    ("gpu-layers", &["n-gpu-layers"]),
    ("cpu-experts", &["n-cpu-moe"]),
    ("prompt", &["input-len", "random-input-len", "isl"]),
    ("output", &["output-len", "random-output-len", "osl"]),
    ("rate", &["request-rate"]),
    ("concurrency", &["max-concurrency"]),
    ("speculate", &["num-speculative-tokens"]),
];

/// Those that come near, each with what to do in their place.
const ADVICE: &[(&str, &str)] = &[
    ("tensor-parallel", "use --tp N"),
    ("pipeline-parallel", "use --pp N"),
    ("context-parallel", "use --cp N"),
    ("expert-parallel enable-expert-parallel", "use --ep N"),
    ("enable-dp-attention attn-dp-size", "use --attention-dp N"),
    ("fsdp", "use --zero 3"),
    ("use-distributed-optimizer", "use --zero 1"),
    ("deepspeed", "use --zero N, or --from FILE"),
    ("config config-file", "use --from FILE"),
    (
        "gradient-checkpointing activation-checkpointing checkpointing recompute-granularity recompute-activations",
        "use --recompute full",
    ),
    ("micro-batch", "use --batch N"),
    ("grad-accum", "use --accumulate N, or --global-batch N"),
    (
        "context context-length ctx-size max-seq-len max-seq-length",
        "use --seq N for the length that is run, or --max-model-len N for an engine's limit",
    ),
    ("input-length", "use --prompt N"),
    ("max-tokens max-new-tokens", "use --output N"),
    ("bf16 fp16 fp8", "use --precision TYPE"),
    ("quantization quant", "use --weight-precision int4, or --precision fp8"),
    ("load-in-4bit quantization-bit", "use --weight-precision nf4"),
    ("load-in-8bit", "use --weight-precision int8"),
    ("ngl", "use --gpu-layers N"),
    ("qps rps", "use --rate N"),
    ("num-prompts", "use --count N, for each replica"),
    ("prefix prefix-len", "use --shared-prefix N"),
    (
        "enable-prefix-caching disable-radix-cache",
        "use --prefix-caching true, or false",
    ),
    ("ttft", "use --first-token-limit TIME"),
    ("tpot itl", "use --per-token-limit TIME"),
    ("model model-path", "give the model first, with no flag"),
    (
        "gpu gpus device num-gpus nproc-per-node nnodes data-parallel-size dp-size dp",
        "give the devices, as in --cluster 8xh100-sxm; replicas take those that are left",
    ),
];

/// The other names of one of dryfit's flags.
pub fn aliases(flag: &str) -> &'static [&'static str] {
    let found = ALIASES.iter().find(|(own, _)| *own == flag);
    found.map_or(&[], |(_, aliases)| aliases)
}

/// What to give in place of another tool's flag, with or without its dashes.
pub fn advice(typed: &str) -> Option<String> {
    let name = names::fold(typed.split('=').next().unwrap_or_default());
    let name = name.trim_start_matches('-');
    let same = ALIASES
        .iter()
        .find(|(own, aliases)| aliases.contains(&name) || (*own == name && !typed.starts_with("--")));
    let other = || {
        ADVICE
            .iter()
            .find(|(flags, _)| flags.split(' ').any(|flag| flag == name))
            .map(|&(_, advice)| advice.to_owned())
    };
    same.map(|(own, _)| format!("dryfit's name for it is --{own}"))
        .or_else(other)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::api::Command;

    #[test]
    fn an_alias_stands_for_a_flag_and_hides_none() {
        let flags: Vec<&str> = Command::ALL
            .iter()
            .flat_map(Command::parameters)
            .map(|flag| flag.name)
            .collect();
        for (own, aliases) in ALIASES {
            assert!(flags.contains(own), "{own}");
            assert!(aliases.iter().all(|alias| !flags.contains(alias)), "{own}");
        }
    }
}
