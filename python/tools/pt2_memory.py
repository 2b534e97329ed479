"""Compare dryfit's peak memory and training FLOPs for public architectures with PyTorch's own.

Each model is exported on the meta device, in training mode and without dropout. Its graph then runs on fake CPU
tensors, dropping each value after its last use, while the storages that operators return are counted. Inference is one
pass under `no_grad`. Training is one step of cross-entropy on the first output and of AdamW, whose state exists.
Batches are large and vocabularies small, so that the layers' activations decide the peaks.

    python python/tools/pt2_memory.py --bin target/release/dryfit --out /tmp/peaks [NAME ...]
"""

import argparse
import json
import math
import subprocess
import sys
import weakref
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.export.graph_signature import InputKind
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.flop_counter import flop_registry

import pt2_zoo
from pt2_zoo import Case, Inputs, both, floats, from_timm, hugging_face, vision

BATCH, CPU = 16, torch.device("cpu")
# The largest relative error of each figure that passes.
LIMITS = {"inference": 0.10, "training": 0.03, "flops": 0.001}


def tokens(name: str, length: int = 512) -> Callable[[int], Inputs]:
    return lambda batch: {name: torch.zeros(batch, length, dtype=torch.long)}


TEXT, ANSWER = tokens("input_ids"), tokens("decoder_input_ids", 128)
SMALL = {"num_hidden_layers": 2, "vocab_size": 1024, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
DECODER = SMALL | {"hidden_size": 1024, "intermediate_size": 4096, "num_attention_heads": 8}
GROUPED = DECODER | {"num_key_value_heads": 2}
PAIR = SMALL | {"encoder_layers": 2, "decoder_layers": 2, "decoder_start_token_id": 1}
CASES: dict[str, Case] = {
    **{name: pt2_zoo.CASES[name] for name in ("densenet", "efficientnet", "convnext", "swin", "deeplab")},
    "regnet": from_timm("regnety_004"),
    "inception": vision("inception_v3", 3, 299, 299, aux_logits=False, init_weights=False),
    "roberta": hugging_face("RobertaForMaskedLM", tokens("input_ids", 256), **SMALL),
    "t5": hugging_face("T5ForConditionalGeneration", both(TEXT, ANSWER), num_layers=2, vocab_size=1024),
    "bart": hugging_face("BartForConditionalGeneration", both(TEXT, ANSWER), **PAIR),
    "gpt_neox": hugging_face("GPTNeoXForCausalLM", TEXT, **DECODER),
    "gemma2": hugging_face("Gemma2ForCausalLM", TEXT, **GROUPED),
    "phi3": hugging_face("Phi3ForCausalLM", TEXT, **GROUPED),
    "whisper": hugging_face(
        "WhisperForConditionalGeneration", both(floats("input_features", 80, 3000), ANSWER), **PAIR
    ),
    "wav2vec2": hugging_face("Wav2Vec2ForCTC", floats("input_values", 80000), mask_time_prob=0.0, **SMALL),
    **{name: pt2_zoo.CASES[name] for name in ("shufflenet", "mobilevit", "poolformer", "segformer")},
    "mixer": from_timm("mixer_s16_224"),
    "bloom": hugging_face("BloomForCausalLM", TEXT, hidden_size=1024, **SMALL),
    "qwen2": hugging_face("Qwen2ForCausalLM", TEXT, **GROUPED),
    **{name: pt2_zoo.CASES[name] for name in ("mobilenet_v3", "nfnet", "eva02", "r2plus1d")},
    "deberta": hugging_face(
        "DebertaV2ForMaskedLM", TEXT, relative_attention=True, pos_att_type=["p2c", "c2p"], **DECODER
    ),
    "falcon": hugging_face("FalconForCausalLM", TEXT, hidden_size=1024, num_attention_heads=8, **SMALL),
    "albert": hugging_face("AlbertForMaskedLM", TEXT, **DECODER),
    "gptj": hugging_face("GPTJForCausalLM", TEXT, n_embd=1024, **SMALL),
}


def product_flops(op: Any, args: Any, kwargs: Any, result: Any) -> int:
    """As `FlopCounterMode`, except that each gradient of a convolution or of attention costs one forward pass."""
    name = op.overloadpacket.__name__
    if name == "convolution_backward":
        gradient, x, weight, transposed, wanted = (args[index] for index in (0, 1, 2, 7, 10))
        return int(2 * (x if transposed else gradient).numel() * math.prod(weight.shape[1:]) * sum(wanted[:2]))
    if name.startswith("_scaled_dot_product_flash_attention_for_cpu"):
        is_backward = name.endswith("backward")
        query, key, value = args[is_backward:][:3]
        sums = math.prod(query.shape[:-1]) * key.shape[-2] * (query.shape[-1] + value.shape[-1])
        return int(2 * sums * (1 + is_backward))
    formula = flop_registry.get(op.overloadpacket)
    return int(formula(*args, **kwargs, out_val=result)) if formula else 0


class Watch(TorchDispatchMode):
    """Follows the storages that operators return, and sums the FLOPs of products."""

    def __init__(self, existing: list[torch.Tensor]) -> None:
        super().__init__()
        self.live: dict[int, tuple[str, int]] = {}
        self.bytes = self.peak = self.flops = 0
        self.at_peak: list[tuple[str, int]] = []
        self.note("existing", existing)

    def note(self, origin: str, tensors: Any) -> None:
        for tensor in tree_leaves(tensors):
            if isinstance(tensor, torch.Tensor) and id(storage := tensor.untyped_storage()) not in self.live:
                label = origin if origin == "existing" else f"{origin} {list(tensor.shape)}"
                self.live[id(storage)] = (label, storage.nbytes())
                self.bytes += storage.nbytes()
                weakref.finalize(storage, self.forget, id(storage))
        if self.bytes > self.peak:
            self.peak, self.at_peak = self.bytes, list(self.live.values())

    def forget(self, key: int) -> None:
        self.bytes -= self.live.pop(key)[1]

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # The gradient of `gather` fills its zeros in place, but only while no dispatch mode is watching.
        if func is torch.ops.aten.scatter_add.default and torch._C._current_graph_task_id() >= 0:
            func = torch.ops.aten.scatter_add_.default
        result = func(*args, **(kwargs or {}))
        self.note(func.overloadpacket.__name__, result)
        self.flops += product_flops(func, args, kwargs or {}, result)
        return result

    def holders(self) -> list[str]:
        """What was live at the peak, oldest first, for finding the cause of a miss."""
        return [f"{count} x {size} {label}" for (label, size), count in Counter(self.at_peak).items()]


def remove_dropout(model: torch.nn.Module) -> None:
    for module in model.modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = 0.0
        config = getattr(module, "config", None)
        for owner in (module, config) if isinstance(config, transformers.PretrainedConfig) else (module,):
            for key, value in vars(owner).items():
                if isinstance(value, float) and ("dropout" in key or "layerdrop" in key):
                    setattr(owner, key, 0.0)


def export(case: Case) -> torch.export.ExportedProgram:
    build, inputs = case
    with torch.device("meta"):
        model, example = build().train(), inputs(BATCH)
    remove_dropout(model)
    return torch.export.export(model, (), example)


def measure(program: torch.export.ExportedProgram) -> dict[str, Any]:
    for module in program.graph_module.modules():
        if not isinstance(module, torch.fx.GraphModule):
            continue
        for node in module.graph.nodes:
            node.args, node.kwargs = tree_map_only(torch.device, lambda _: CPU, (node.args, node.kwargs))
        module.recompile()
    with FakeTensorMode():
        arguments, weights = [], []
        for node, spec in zip(
            program.graph.find_nodes(op="placeholder"), program.graph_signature.input_specs, strict=True
        ):
            traced = node.meta["val"]
            tensor = torch.empty_strided(traced.shape, traced.stride(), dtype=traced.dtype)
            arguments.append(tensor.requires_grad_(spec.kind == InputKind.PARAMETER and traced.requires_grad))
            # A tied weight is listed under each of its names, and read under one.
            if node.users and spec.kind != InputKind.USER_INPUT:
                weights.append(tensor)
        existing = weights + arguments[-len(program.graph_signature.user_inputs) :]
        with torch.no_grad(), Watch(existing) as inference:
            shape = program.graph_module(*arguments)[0].shape
        parameters = [weight for weight in weights if weight.requires_grad]
        moments = [torch.empty_like(parameter) for parameter in parameters * 2]
        labels = torch.empty(math.prod(shape[:-1]), dtype=torch.long)
        with Watch([*existing, *moments, labels]) as training:
            loss = torch.nn.functional.cross_entropy(program.graph_module(*arguments)[0].flatten(0, -2), labels)
            loss.backward()
            # The one temporary of AdamW with `foreach=True`.
            torch._foreach_sqrt([parameter.grad for parameter in parameters if parameter.grad is not None])
    weight_bytes = sum(weight.untyped_storage().nbytes() for weight in weights)
    return {
        "weights": weight_bytes,
        "inference": inference.peak - weight_bytes,
        "training": training.peak,
        "flops": training.flops,
        "live_at_peak": {"inference": inference.holders(), "training": training.holders()},
    }


def errors(binary: str, archive: Path, truth: dict[str, Any]) -> dict[str, float]:
    def run(*flags: str) -> Any:
        command = [binary, "run", str(archive), "--cluster", "h100-sxm", "--runtime", "eager", "--json", *flags]
        outcome = subprocess.run(command, capture_output=True, text=True, check=False)
        if not outcome.stdout:
            sys.exit(f"{archive}: {outcome.stderr.strip()}")
        return json.loads(outcome.stdout)

    inference, training = run(), run("--train")
    found = {
        "inference": inference["devices"][0]["peak_bytes"] - truth["weights"],
        "training": training["devices"][0]["peak_bytes"],
        "flops": training["matmul_flops"],
    }
    return {key: value / truth[key] - 1 for key, value in found.items()}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"default: all of {', '.join(CASES)}")
    parser.add_argument("--bin", default="dryfit")
    parser.add_argument("--out", type=Path, required=True, help="a folder for archives and answers, which are reused")
    options = parser.parse_args()
    options.out.mkdir(parents=True, exist_ok=True)
    torch.set_num_threads(1)
    names, passed = options.names or list(CASES), 0
    for name in names:
        archive, answers = options.out / f"{name}.pt2", options.out / f"{name}.json"
        if not (archive.exists() and answers.exists()):
            try:
                program = export(CASES[name])
                torch.export.save(program, archive)
                answers.write_text(json.dumps(measure(program), indent=1))
            except RuntimeError as error:
                print(f"{name}: PyTorch cannot export or run it: {error!s:.200}", flush=True)
                continue
        found = errors(options.bin, archive, json.loads(answers.read_text()))
        agrees = all(abs(error) <= LIMITS[key] for key, error in found.items())
        passed += agrees
        figures = "  ".join(f"{key} {error:+7.2%}" for key, error in found.items())
        print(f"{name:14}{figures}{'' if agrees else '  MISS'}", flush=True)
    print(f"{passed} of {len(names)} models agree")
    return int(passed < len(names))


if __name__ == "__main__":
    sys.exit(main())
