"""Compare dryfit's peak memory under FSDP2 with what PyTorch's own tracker counts on fake tensors.

Each case is a transformers model in fp32, sharded layer by layer over a fake process group, which computes in bf16 and
reduces in fp32. The second step is measured, so that the optimizer's state exists. Needs torch and transformers.

    python python/tools/fsdp_memory.py --bin target/release/dryfit
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
import transformers
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.distributed._composable import checkpoint
from torch.distributed._tools.fsdp2_mem_tracker import FSDPMemTracker
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.testing._internal.distributed.fake_pg import FakeStore

LIMIT, RANKS = 0.05, 8
# Llama 3 8B, with fewer layers.
CONFIG = {
    "model_type": "llama",
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 8,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 32768,
    "max_position_embeddings": 8192,
    "tie_word_embeddings": False,
}
# The stage of ZeRO, the length, and whether layers are recomputed.
CASES = [(3, 512, False), (3, 4096, False), (3, 4096, True), (2, 512, False), (2, 4096, False)]


def causal_attention(module: Any, query: Any, key: Any, value: Any, mask: Any, **_: Any) -> tuple[Any, None]:
    """transformers' own reads the positions to decide on a mask, and fakes have none."""
    result = torch.nn.functional.scaled_dot_product_attention(query, key, value, is_causal=True, enable_gqa=True)
    return result.transpose(1, 2).contiguous(), None


def measured_peak(mesh: Any, zero: int, length: int, recomputes: bool) -> int:
    config = transformers.AutoConfig.for_model(**CONFIG, use_cache=False, attn_implementation="causal_only")
    policy = MixedPrecisionPolicy(param_dtype=torch.bfloat16, reduce_dtype=torch.float32)
    with torch.device("meta"):
        model = transformers.LlamaForCausalLM(config).train()
    with FakeTensorMode(allow_non_fake_inputs=True):
        for module in model.modules():
            for name, weight in list(module.named_parameters(recurse=False)):
                module.register_parameter(name, torch.nn.Parameter(torch.empty(weight.shape)))
            for name, buffer in list(module.named_buffers(recurse=False)):
                module.register_buffer(name, torch.empty(buffer.shape))
        for layer in model.model.layers if recomputes else ():
            checkpoint(layer)
        for unit in [model.model.embed_tokens, *model.model.layers, model.lm_head, model]:
            fully_shard(unit, mesh=mesh, mp_policy=policy, reshard_after_forward=zero == 3)
        optimizer = torch.optim.AdamW(model.parameters(), foreach=False)
        ids = torch.zeros(1, length, dtype=torch.long)
        tracker = FSDPMemTracker(model, optimizer)
        with tracker:
            for _ in range(2):
                tracker.reset_mod_stats()
                model(input_ids=ids, labels=ids).loss.backward()
                optimizer.step()
                optimizer.zero_grad()
    return int(tracker.get_tracker_snapshot("peak")[torch.device("cpu")]["Total"])


def predicted_peak(binary: str, zero: int, length: int, recomputes: bool) -> int:
    with tempfile.TemporaryDirectory() as folder:
        config, runtime = Path(folder, "config.json"), Path(folder, "runtime.toml")
        config.write_text(json.dumps(CONFIG))
        # An update of one tensor at a time has no large temporary.
        runtime.write_text('format = 1\nbase = "eager"\nfused_optimizer = true\n')
        flags = f"--train --cluster {RANKS}xh100-sxm --precision bf16 --zero {zero} --seq {length} --json"
        flags += f" --recompute {'full' if recomputes else 'none'}"
        command = [binary, "run", str(config), "--runtime", str(runtime), *flags.split()]
        report = json.loads(subprocess.run(command, check=True, capture_output=True).stdout)
    return int(report["devices"][0]["peak_bytes"])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--bin", default="dryfit")
    binary = parser.parse_args().bin
    transformers.AttentionInterface.register("causal_only", causal_attention)
    torch.distributed.init_process_group("fake", rank=0, world_size=RANKS, store=FakeStore())
    mesh = init_device_mesh("cpu", (RANKS,))
    errors = []
    print(f"{'zero':>4}{'length':>8}{'recompute':>11}{'PyTorch MiB':>13}{'dryfit MiB':>12}{'error':>8}")
    for zero, length, recomputes in CASES:
        measured = measured_peak(mesh, zero, length, recomputes)
        predicted = predicted_peak(binary, zero, length, recomputes)
        errors.append(predicted / measured - 1)
        sizes = f"{measured / 2**20:13.0f}{predicted / 2**20:12.0f}"
        print(f"{zero:4}{length:8}{recomputes!s:>11}{sizes}{errors[-1]:+8.1%}", flush=True)
    return int(max(map(abs, errors)) > LIMIT)


if __name__ == "__main__":
    sys.exit(main())
