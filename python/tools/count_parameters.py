"""Checks dryfit's parameter counts against the transformers library, which builds each model on the meta device.

It covers every preset, and the variants of each family below. Exits 1 on any difference. With --write, the library's
counts are stored for the unit tests.

    python python/tools/count_parameters.py target/release/dryfit [--write]
"""

import json
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path
from typing import Any

import torch
import transformers

ROOT = Path(__file__).resolve().parents[2]
ALIASES = {"kimi_k2": "deepseek_v3"}
SIZES = {"hidden_size": 256, "num_hidden_layers": 4, "num_attention_heads": 32, "vocab_size": 1000}
GATED = SIZES | {"intermediate_size": 384, "pad_token_id": 0}
GPT = {"n_embd": 256, "n_layer": 2, "n_head": 4}
LATENT = GATED | {
    "num_key_value_heads": 32,
    "n_routed_experts": 8,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 48,
}
BIASED = {"attention_bias": True}
# Each family with its own defaults, and then with each of these keys.
VARIANTS: dict[str, tuple[dict[str, Any], list[dict[str, Any]]]] = {
    "llama": (
        GATED,
        [BIASED | {"mlp_bias": True, "head_dim": 16, "num_key_value_heads": 2, "tie_word_embeddings": True}],
    ),
    "mistral": (GATED, [{"head_dim": 16}]),
    "mixtral": (GATED, [{"num_local_experts": 4}]),
    "qwen2": (GATED, [{"use_sliding_window": True, "max_window_layers": 1, "num_key_value_heads": 4}]),
    "qwen2_moe": (GATED, [{"decoder_sparse_step": 2, "qkv_bias": False}, {"mlp_only_layers": [0]}]),
    "qwen3": (GATED, [BIASED]),
    "qwen3_moe": (GATED, [BIASED | {"mlp_only_layers": [1], "num_experts": 16}]),
    "gemma": (GATED, [BIASED | {"tie_word_embeddings": False}]),
    "gemma2": (GATED, [BIASED]),
    "gemma3_text": (GATED, [BIASED | {"num_hidden_layers": 14}]),
    "phi3": (GATED, [{"num_key_value_heads": 8}]),
    "deepseek_v3": (LATENT, [{"q_lora_rank": None, "n_shared_experts": 2, "first_k_dense_replace": 1}, BIASED]),
    "minimax_m2": (GATED, []),
    "gpt2": (GPT, [{"n_inner": 300, "tie_word_embeddings": False}]),
    "gptj": (GPT, [{"n_inner": 300}]),
    "gpt_neox": (GATED, [{"attention_bias": False, "use_parallel_residual": False}]),
    "falcon": (
        SIZES,
        [
            {"new_decoder_architecture": True, "num_kv_heads": 2},
            {"new_decoder_architecture": True, "num_kv_heads": 2, "num_ln_in_parallel_attn": 1, "ffn_hidden_size": 300},
            {"multi_query": False, "parallel_attn": False, "bias": True, "alibi": True},
        ],
    ),
    "opt": (
        SIZES | {"ffn_dim": 384},
        [
            {"word_embed_proj_dim": 128, "do_layer_norm_before": False},
            {"enable_bias": False, "layer_norm_elementwise_affine": False},
        ],
    ),
    "bert": (
        GATED | {"architectures": ["BertForMaskedLM"]},
        [
            {"architectures": [f"Bert{head}"]}
            for head in (
                "Model",
                "ForPreTraining",
                "ForSequenceClassification",
                "ForTokenClassification",
                "ForQuestionAnswering",
            )
        ],
    ),
}


def library_count(config: dict[str, Any]) -> int:
    keys = {key: value for key, value in config.items() if key not in ("quantization_config", "hub")}
    keys["model_type"] = ALIASES.get(keys["model_type"], keys["model_type"])
    parsed = transformers.AutoConfig.for_model(**json.loads(json.dumps(keys)))
    with torch.device("meta"):
        if "architectures" in config:
            model = getattr(transformers, config["architectures"][0])(parsed)
        elif "text_config" in config:
            model = transformers.AutoModelForImageTextToText.from_config(parsed)
        else:
            model = transformers.AutoModelForCausalLM.from_config(parsed)
    return int(sum(parameter.numel() for parameter in model.parameters()))


def own_count(dryfit: str, config: dict[str, Any]) -> int | str:
    with tempfile.TemporaryDirectory() as folder:
        (Path(folder) / "config.json").write_text(json.dumps(config))
        done = subprocess.run([dryfit, "inspect", folder, "--json"], capture_output=True, text=True, check=False)
    return done.stderr if done.returncode else int(json.loads(done.stdout)["parameters"])


def main() -> int:
    transformers.logging.set_verbosity_error()
    cases: list[tuple[Any, dict[str, Any]]] = list(tomllib.loads((ROOT / "datasets/models.toml").read_text()).items())
    for family, (sizes, variants) in VARIANTS.items():
        cases += [(config := {"model_type": family} | sizes | keys, config) for keys in [{}, *variants]]
    lines, wrong = [], 0
    for model, config in cases:
        expected, counted = library_count(config), own_count(sys.argv[1], config)
        lines.append(json.dumps([expected, model]) + "\n")
        if counted != expected:
            wrong += 1
            print(f"{model}: transformers has {expected}, dryfit {counted}")
    print(f"{len(cases) - wrong} of {len(cases)} agree with transformers {transformers.__version__}")
    if "--write" in sys.argv:
        (ROOT / "datasets/fixtures/parameter_counts.jsonl").write_text("".join(lines))
    return int(wrong > 0)


if __name__ == "__main__":
    sys.exit(main())
