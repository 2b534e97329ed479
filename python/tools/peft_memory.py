"""Compare dryfit's peak memory for LoRA with what transformers and PEFT allocate on fake tensors.

Each case is one step as Hugging Face's Trainer takes it: a bf16 model under autocast, its own loss, and fused AdamW,
whose state exists. The storages that operators return are counted while they live. Needs torch, transformers and peft.

    python python/tools/peft_memory.py --bin target/release/dryfit
"""

import argparse
import json
import subprocess
import sys
import tempfile
import weakref
from pathlib import Path
from typing import Any

import peft
import torch
import transformers
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

LIMIT, RANK, BATCH, LENGTH = 0.05, 16, 2, 2048
# Llama 3.2 3B's layers. There are few of them, and a small vocabulary, so that activations decide the peaks.
CONFIG = {
    "model_type": "llama",
    "hidden_size": 3072,
    "intermediate_size": 8192,
    "num_hidden_layers": 4,
    "num_attention_heads": 24,
    "num_key_value_heads": 8,
    "vocab_size": 16384,
    "max_position_embeddings": 8192,
    "tie_word_embeddings": False,
    "dtype": "bfloat16",
}
# By dryfit's --lora-targets.
TARGETS: dict[str, dict[str, Any]] = {
    "q,v": {"target_modules": ["q_proj", "v_proj"]},
    "all": {"target_modules": "all-linear"},
    "all,embeddings": {"target_modules": "all-linear", "modules_to_save": ["embed_tokens", "lm_head"]},
}
RUNTIME = """
format = 1
base = "eager"
peft_adapters = true
stops_recompute_early = true
fused_optimizer = true
"""


class Meter(TorchDispatchMode):
    """The bytes of the storages that are alive, and the most of them so far."""

    def __init__(self) -> None:
        super().__init__()
        self.known: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
        self.live = 0
        self.peak = 0

    def count(self, tensor: torch.Tensor) -> None:
        storage = tensor.untyped_storage()
        if storage not in self.known:
            self.known.add(storage)
            self.live += storage.nbytes()
            self.peak = max(self.peak, self.live)
            weakref.finalize(storage, self.release, storage.nbytes())

    def release(self, size: int) -> None:
        self.live -= size

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        for leaf in tree_leaves(result):
            if isinstance(leaf, torch.Tensor):
                self.count(leaf)
        return result


def flash_attention(module: Any, query: Any, key: Any, value: Any, mask: Any, **_: Any) -> tuple[Any, None]:
    """Causal attention with no mask tensor. transformers decides that from positions, which fakes lack."""
    result = torch.nn.functional.scaled_dot_product_attention(query, key, value, is_causal=True, enable_gqa=True)
    return result.transpose(1, 2).contiguous(), None


def measured_peak(targets: str, recomputes: bool) -> int:
    config = transformers.AutoConfig.for_model(**CONFIG, use_cache=False)
    with torch.device("meta"):
        base = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="causal_only")
        if recomputes:
            base.activation_checkpointing_enable()
        model = peft.get_peft_model(base, peft.LoraConfig(r=RANK, **TARGETS[targets])).train()
    with FakeTensorMode(allow_non_fake_inputs=True), Meter() as meter:
        for module in model.modules():
            for name, weight in list(module.named_parameters(recurse=False)):
                fake = torch.empty(weight.shape, dtype=weight.dtype)
                module.register_parameter(name, torch.nn.Parameter(fake, weight.requires_grad))
            for name, buffer in list(module.named_buffers(recurse=False)):
                module.register_buffer(name, torch.empty(buffer.shape, dtype=buffer.dtype))
        # A fused update needs nothing beyond the two moments.
        moments = [torch.empty_like(weight) for weight in model.parameters() if weight.requires_grad for _ in range(2)]
        ids = torch.zeros(BATCH, LENGTH, dtype=torch.long)
        with torch.autocast("cpu", torch.bfloat16):
            loss = model(input_ids=ids, labels=ids).loss
        loss.backward()
        del moments
        return int(meter.peak)


def predicted_peak(binary: str, targets: str, recomputes: bool) -> int:
    with tempfile.TemporaryDirectory() as folder:
        config, runtime = Path(folder, "config.json"), Path(folder, "peft.toml")
        config.write_text(json.dumps(CONFIG))
        runtime.write_text(RUNTIME)
        flags = f"--train --cluster h100-sxm --batch {BATCH} --seq {LENGTH} --lora {RANK} --lora-targets {targets}"
        flags += f" --master-weights none --recompute {'full' if recomputes else 'none'} --json"
        command = [binary, "run", str(config), "--runtime", str(runtime), *flags.split()]
        report = json.loads(subprocess.run(command, check=True, capture_output=True).stdout)
    return int(report["devices"][0]["peak_bytes"])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--bin", default="dryfit")
    binary = parser.parse_args().bin
    transformers.AttentionInterface.register("causal_only", flash_attention)
    errors = []
    print(f"{'targets':16}{'recompute':>10}{'PyTorch MiB':>13}{'dryfit MiB':>12}{'error':>8}")
    for targets in TARGETS:
        for recomputes in (False, True):
            measured, predicted = measured_peak(targets, recomputes), predicted_peak(binary, targets, recomputes)
            errors.append(predicted / measured - 1)
            print(f"{targets:16}{recomputes!s:>10}{measured / 2**20:13.0f}{predicted / 2**20:12.0f}{errors[-1]:+8.1%}")
    return int(max(map(abs, errors)) > LIMIT)


if __name__ == "__main__":
    sys.exit(main())
