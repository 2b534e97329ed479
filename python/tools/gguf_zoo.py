"""Compares dryfit with llama.cpp on a small random model of each architecture that dryfit reads as GGUF.

    python python/tools/gguf_zoo.py LLAMA_CPP_SOURCE FOLDER [--dryfit BINARY]

Needs torch and transformers, and llama.cpp's programs on the PATH. llama.cpp's own converter writes the files, which
are kept in FOLDER. It checks that dryfit builds the file's parameters from its metadata, that the caches agree,
and that a recipe applied to the config gives the size that `llama-quantize` gives.
"""

import argparse
import json
import re
import subprocess
import sys
from pathlib import Path
from typing import Any

CONTEXT = 12288
RECIPES = ["q2_k", "q3_k_l", "q4_k_m", "q5_k_s", "iq3_xs", "iq4_nl", "q4_1", "mxfp4_moe"]
SIZES = {
    "hidden_size": 256,
    "intermediate_size": 768,
    "num_hidden_layers": 8,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "vocab_size": 512,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
HEADS = {"head_dim": 64}
MIXTRAL = {"num_local_experts": 8, "num_experts_per_tok": 2}
QWEN = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 256}
SHARED = {"shared_expert_intermediate_size": 512}
DELTA = {"linear_key_head_dim": 32, "linear_value_head_dim": 32, "linear_num_key_heads": 4, "linear_num_value_heads": 8}
DEEPSEEK = {
    "n_routed_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 256,
    "n_group": 1,
    "topk_group": 1,
    "first_k_dense_replace": 1,
    "num_nextn_predict_layers": 0,
}
MAMBA = {"mamba_num_heads": 8, "ssm_state_size": 32, "moe_shared_expert_intermediate_size": 512}
LATENT = {"num_key_value_heads": 8, "q_lora_rank": 256, "kv_lora_rank": 256}
FAMILIES: dict[str, dict[str, Any]] = {
    "llama": HEADS,
    "mixtral": MIXTRAL,
    "smollm3": {},
    "granite": {},
    "granitemoe": MIXTRAL,
    "olmo2": {},
    "olmo3": {},
    "olmoe": {"num_experts": 4, "num_experts_per_tok": 2, "num_key_value_heads": 8},
    "phi3": {},
    "cohere": {},
    "cohere2": {"rotary_pct": 1.0},
    "starcoder2": {},
    "seed_oss": HEADS,
    "ernie4_5": HEADS,
    "gemma": HEADS,
    "gemma2": HEADS,
    "gemma3_text": HEADS,
    "gemma4_text": HEADS
    | {"global_head_dim": 128, "vocab_size_per_layer_input": 512, "num_hidden_layers": 18, "num_kv_shared_layers": 6},
    "gpt_oss": HEADS | MIXTRAL,
    "llama4_text": HEADS | MIXTRAL | {"intermediate_size_mlp": 512, "num_local_experts": 16, "num_experts_per_tok": 1},
    "qwen2": {},
    "qwen2_moe": QWEN | SHARED,
    "qwen3": HEADS,
    "qwen3_moe": HEADS | QWEN,
    "qwen3_next": HEADS | QWEN | SHARED | DELTA,
    "qwen3_5_text": HEADS | DELTA,
    "qwen3_5_moe_text": HEADS | QWEN | SHARED | DELTA,
    "deepseek_v3": DEEPSEEK | LATENT,
    "deepseek_v32": DEEPSEEK | LATENT | {"index_n_heads": 4},
    "glm_moe_dsa": DEEPSEEK | LATENT | {"index_n_heads": 4},
    "glm4": HEADS,
    "glm4_moe": HEADS | DEEPSEEK,
    "minimax_m2": HEADS | MIXTRAL | {"rotary_dim": 32, "scoring_func": "sigmoid"},
    "exaone4": {"num_hidden_layers": 64},
    "phi": {"num_key_value_heads": 8, "intermediate_size": 1024},
    "lfm2": {"full_attn_idxs": [2, 5], "block_ff_dim": 768, "block_auto_adjust_ff_dim": False},
    "nemotron_h": HEADS | DEEPSEEK | MAMBA | {"layers_block_type": ["linear_attention", "moe", "full_attention"] * 3},
}


def convert(family: str, folder: Path) -> None:
    import conversion
    import gguf
    import tokenizers
    import transformers

    config = transformers.AutoConfig.for_model(family, **(SIZES | FAMILIES[family]))
    model = transformers.AutoModelForCausalLM.from_config(config).bfloat16()
    model.save_pretrained(folder)
    vocabulary = {f"t{number}": number for number in range(SIZES["vocab_size"])}
    tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [])).save(str(folder / "tokenizer.json"))
    converter_class = conversion.get_model_class(type(model).__name__)
    converter_class.no_mtp = True
    converter = converter_class(folder, gguf.LlamaFileType.MOSTLY_F16, folder / "model.gguf", eager=True)

    def no_tokenizer() -> None:
        converter.gguf_writer.add_tokenizer_model("none")
        converter.gguf_writer.add_vocab_size(SIZES["vocab_size"])

    converter.set_vocab = no_tokenizer
    converter.write()


def output(*command: object) -> str:
    done = subprocess.run([str(word) for word in command], capture_output=True, text=True, check=False)
    if done.returncode > 0:
        raise RuntimeError(f"{command[0]}: {done.stderr.strip()[-300:]}")
    return done.stdout if "--json" in command else done.stderr


def faults_of(dryfit: str, folder: Path, recipes: list[str]) -> list[str]:
    file = folder / "model.gguf"
    faults: list[str] = json.loads(output(dryfit, "inspect", file, "--json"))["warnings"]
    faults += json.loads(output(dryfit, "inspect", folder, "--json"))["warnings"]
    for recipe in recipes:
        sizes = re.findall(r"quant size += +([\d.]+) MiB", output("llama-quantize", "--dry-run", file, recipe))
        ours = json.loads(output(dryfit, "inspect", folder, "--weight-precision", recipe, "--json"))["weight_bytes"]
        if abs(ours / 2**20 - float(sizes[-1])) > 0.011:
            faults.append(f"{recipe}: {ours / 2**20:.2f} MiB, and llama.cpp {sizes[-1]}")
    log = output("llama-fit-params", "-m", file, "--fit-print", "on", "-v", "-c", CONTEXT, "-np", 1, "-fa", "on")
    theirs = sum(map(float, re.findall(r"llama_(?:kv_cache|memory_recurrent): size = +([\d.]+) MiB", log)))
    run = ["run", file, "--cluster", "h100-sxm", "--prompt", CONTEXT - 256, "--json"]
    ours = json.loads(output(dryfit, *run))["devices"][0]["memory"]["kv_cache_bytes"]
    if abs(ours / 2**20 - theirs) > 0.021:
        faults.append(f"cache: {ours / 2**20:.2f} MiB, and llama.cpp {theirs:.2f}")
    return faults


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", type=Path)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--dryfit", default="dryfit")
    parser.add_argument("--only", nargs="+", default=list(FAMILIES))
    parser.add_argument("--recipes", nargs="+", default=RECIPES)
    args = parser.parse_args()
    sys.path[:0] = [str(args.source), str(args.source / "gguf-py")]
    failed = 0
    for family in args.only:
        folder = args.folder / family
        try:
            if not (folder / "model.gguf").exists():
                convert(family, folder)
            faults = faults_of(args.dryfit, folder, args.recipes)
        except Exception as error:  # One family's failure should not hide the others.
            faults = [repr(error)]
        print(f"{family}: {'; '.join(faults) or 'agrees'}", flush=True)
        failed += bool(faults)
    return int(failed > 0)


if __name__ == "__main__":
    sys.exit(main())
