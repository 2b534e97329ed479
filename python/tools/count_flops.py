"""Checks dryfit's matmul FLOPs against PyTorch's counter, on small models of families that cover every block.

Each model runs one pass on the CPU, with eager attention. Exits 1 if any differs by more than 2%. With --write, the
counts are stored for the unit tests.

    python python/tools/count_flops.py target/release/dryfit [--write]
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
import transformers
from torch.utils.flop_counter import FlopCounterMode

ROOT = Path(__file__).resolve().parents[2]
TOLERANCE = 0.02
BATCH, LENGTH = 2, 128
IMAGE_TOKEN, IMAGE_SIDE, IMAGE_TOKENS = 999, 128, 16

SIZES = {"hidden_size": 512, "num_hidden_layers": 4, "num_attention_heads": 8, "vocab_size": 1000, "pad_token_id": 0}
DENSE = SIZES | {"intermediate_size": 1024, "num_key_value_heads": 2, "head_dim": 64}
EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 256}
ROUTED = EXPERTS | {"n_routed_experts": 8, "n_group": 1, "topk_group": 1}
LATENT = SIZES | ROUTED | {"intermediate_size": 1024, "num_key_value_heads": 8, "first_k_dense_replace": 1}
LATENT |= {"q_lora_rank": 128, "kv_lora_rank": 64, "qk_nope_head_dim": 32, "qk_rope_head_dim": 16, "v_head_dim": 32}
INDEXER = {"index_n_heads": 4, "index_head_dim": 32, "index_topk": 16}
DELTA = {"linear_num_key_heads": 4, "linear_num_value_heads": 8, "linear_key_head_dim": 64, "linear_value_head_dim": 64}
TOWER = {"depth": 2, "hidden_size": 256, "intermediate_size": 512, "num_heads": 4, "out_hidden_size": 512}
PAIR = {"d_model": 256, "encoder_layers": 2, "decoder_layers": 2, "encoder_ffn_dim": 512, "decoder_ffn_dim": 512}

# For each family: its class, and its keys. The comment names what it covers.
CASES: dict[str, tuple[str, dict[str, Any]]] = {
    # Grouped attention.
    "llama": ("LlamaForCausalLM", DENSE),
    # Windows, sinks, and experts with biases.
    "gpt_oss": ("GptOssForCausalLM", DENSE | {"num_local_experts": 8, "num_experts_per_tok": 2, "sliding_window": 32}),
    # Chunks. The library runs every expert on every token, so the layers are dense.
    "llama4_text": (
        "Llama4ForCausalLM",
        DENSE | {"intermediate_size_mlp": 1024, "moe_layers": [], "attention_chunk_size": 32},
    ),
    # A shared cache, and an embedding for each layer.
    "gemma4_text": (
        "Gemma4ForCausalLM",
        DENSE
        | {"num_hidden_layers": 12, "num_kv_shared_layers": 6, "global_head_dim": 128}
        | {"vocab_size_per_layer_input": 1000, "hidden_size_per_layer_input": 32},
    ),
    # Latent attention, and shared experts.
    "deepseek_v3": ("DeepseekV3ForCausalLM", LATENT),
    # An indexer.
    "deepseek_v32": ("DeepseekV32ForCausalLM", LATENT | INDEXER),
    # Compressed attention, and hyper-connections.
    "deepseek_v4": (
        "DeepseekV4ForCausalLM",
        SIZES | ROUTED | INDEXER | {"head_dim": 64, "q_lora_rank": 256, "o_lora_rank": 256, "o_groups": 4},
    ),
    # Gated attention, and the gated delta rule.
    "qwen3_next": (
        "Qwen3NextForCausalLM",
        DENSE | DELTA | EXPERTS | {"num_experts": 8, "shared_expert_intermediate_size": 256},
    ),
    # Mamba 1.
    "jamba": (
        "JambaForCausalLM",
        DENSE | {"num_experts": 4, "attn_layer_period": 4, "attn_layer_offset": 2, "use_mamba_kernels": False},
    ),
    # Mamba 2, and experts on a latent.
    "nemotron_h": (
        "NemotronHForCausalLM",
        DENSE
        | ROUTED
        | {"hybrid_override_pattern": "ME*-", "mamba_num_heads": 16, "ssm_state_size": 32, "n_groups": 2}
        | {"chunk_size": 32, "moe_latent_size": 128, "moe_shared_expert_intermediate_size": 512},
    ),
    # Lightning attention.
    "minimax": ("MiniMaxForCausalLM", DENSE | {"num_local_experts": 4, "block_size": 32}),
    # Short convolutions.
    "lfm2": ("Lfm2ForCausalLM", DENSE | {"full_attn_idxs": [2]}),
    # An encoder with a classifier.
    "bert": ("BertForSequenceClassification", SIZES | {"intermediate_size": 1024}),
    # Cross-attention.
    "t5": ("T5ForConditionalGeneration", {"d_model": 256, "d_ff": 512, "num_layers": 2, "vocab_size": 1000}),
    # An audio tower.
    "whisper": (
        "WhisperForConditionalGeneration",
        PAIR | {"encoder_attention_heads": 4, "decoder_attention_heads": 4, "max_source_positions": 200},
    ),
    # A vision tower, with its projectors.
    "qwen3_vl": (
        "Qwen3VLForConditionalGeneration",
        {"text_config": DENSE, "vision_config": TOWER | {"deepstack_visual_indexes": [0]}},
    ),
}


def inputs_of(config: dict[str, Any]) -> dict[str, torch.Tensor]:
    ids = torch.ones(BATCH, LENGTH, dtype=torch.long)
    if "max_source_positions" in config:
        return {"input_features": torch.zeros(BATCH, 80, 2 * config["max_source_positions"]), "decoder_input_ids": ids}
    if "d_model" in config:
        return {"input_ids": ids, "decoder_input_ids": ids}
    if "vision_config" not in config:
        return {"input_ids": ids}
    ids[:, 1 : 1 + IMAGE_TOKENS] = IMAGE_TOKEN
    side = IMAGE_SIDE // 16
    return {
        "input_ids": ids,
        "mm_token_type_ids": (ids == IMAGE_TOKEN).int(),
        "pixel_values": torch.zeros(BATCH * side * side, 3 * 2 * 16 * 16),
        "image_grid_thw": torch.tensor([[1, side, side]] * BATCH),
    }


def library_count(config: dict[str, Any]) -> int:
    parsed = transformers.AutoConfig.for_model(**json.loads(json.dumps(config)), image_token_id=IMAGE_TOKEN)
    model_class = getattr(transformers, config["architectures"][0])
    model = model_class._from_config(parsed, attn_implementation="eager", experts_implementation="eager")
    with torch.no_grad(), FlopCounterMode(display=False) as counter:
        model.eval().requires_grad_(False)(**inputs_of(config))
    return int(counter.get_total_flops())


def own_count(dryfit: str, config: dict[str, Any], flags: dict[str, str]) -> float:
    with tempfile.TemporaryDirectory() as folder:
        (Path(folder) / "config.json").write_text(json.dumps(config))
        words = [word for flag, value in flags.items() for word in (f"--{flag}", value)]
        done = subprocess.run([dryfit, "inspect", folder, *words, "--json"], stdout=subprocess.PIPE, check=True)
    return float(json.loads(done.stdout)["matmul_flops"])


def main() -> int:
    transformers.logging.set_verbosity_error()
    lines, wrong = [], 0
    for family, (model_class, keys) in CASES.items():
        config = {"model_type": family, "architectures": [model_class]} | keys
        flags = {"batch": str(BATCH), "seq": str(LENGTH)}
        if "vision_config" in config:
            flags |= {"images": "1", "image-size": f"{IMAGE_SIDE}x{IMAGE_SIDE}"}
        expected = library_count(config)
        error = own_count(sys.argv[1], config, flags) / expected - 1
        wrong += abs(error) > TOLERANCE
        lines.append(json.dumps([expected, config, flags]) + "\n")
        print(f"{family:14} {expected:>14,} {error:+.2%}")
    print(f"{len(CASES) - wrong} of {len(CASES)} are within {TOLERANCE:.0%} of PyTorch {torch.__version__}")
    if "--write" in sys.argv:
        (ROOT / "datasets/fixtures/flop_counts.jsonl").write_text("".join(lines))
    return int(wrong > 0)


if __name__ == "__main__":
    sys.exit(main())
