"""Export public architectures without weights, and compare dryfit's reading of each with PyTorch's own counts.

Each model is exported in the training and the core ATen op sets, with a dynamic batch of 2, and read at a batch of 3.

    python python/tools/pt2_zoo.py --bin target/release/dryfit --out /tmp/zoo [NAME ...]
"""

import argparse
import json
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import timm
import torch
import torchvision
import transformers
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils.flop_counter import FlopCounterMode

EXPORTED_BATCH, READ_BATCH = 2, 3
Inputs = dict[str, torch.Tensor]
# How to build the model, and its inputs for a batch size.
Case = tuple[Callable[[], Any], Callable[[int], Inputs]]


def tokens(*names: str) -> Callable[[int], Inputs]:
    return lambda batch: {name: torch.zeros(batch, 64, dtype=torch.long) for name in names}


def floats(name: str, *shape: int) -> Callable[[int], Inputs]:
    return lambda batch: {name: torch.zeros(batch, *shape)}


def both(first: Callable[[int], Inputs], second: Callable[[int], Inputs]) -> Callable[[int], Inputs]:
    return lambda batch: first(batch) | second(batch)


def vision(name: str, *shape: int, **options: Any) -> Case:
    return lambda: torchvision.models.get_model(name, **options), floats("x", *(shape or (3, 224, 224)))


def from_timm(name: str, size: int = 224) -> Case:
    return lambda: timm.create_model(name), floats("x", 3, size, size)


def hugging_face(name: str, inputs: Callable[[int], Inputs], **options: Any) -> Case:
    def build() -> Any:
        model = getattr(transformers, name)
        config = model.config_class(**options)
        config.use_cache = False
        return model(config)

    return build, inputs


TEXT, IMAGE = tokens("input_ids"), floats("pixel_values", 3, 224, 224)
DECODER = {"num_hidden_layers": 2}
CASES: dict[str, Case] = {
    "mobilenet_v3": vision("mobilenet_v3_small"),
    "efficientnet": vision("efficientnet_b0"),
    "convnext": vision("convnext_tiny"),
    "densenet": vision("densenet121"),
    "shufflenet": vision("shufflenet_v2_x0_5"),
    "vgg": vision("vgg11"),
    "swin": vision("swin_t"),
    "deeplab": vision("deeplabv3_mobilenet_v3_large", weights_backbone=None),
    "r2plus1d": vision("r2plus1d_18", 3, 8, 112, 112),
    "mixer": from_timm("mixer_s32_224"),
    "nfnet": from_timm("nf_resnet26"),
    "mobilevit": from_timm("mobilevit_xxs", 256),
    "poolformer": from_timm("poolformer_s12"),
    "eva02": from_timm("eva02_tiny_patch14_224"),
    "t5": hugging_face("T5ForConditionalGeneration", tokens("input_ids", "decoder_input_ids"), num_layers=2),
    "deberta": hugging_face("DebertaV2Model", TEXT, relative_attention=True, pos_att_type=["p2c", "c2p"], **DECODER),
    "gemma2": hugging_face("Gemma2ForCausalLM", TEXT, **DECODER),
    "gpt_neox": hugging_face("GPTNeoXForCausalLM", TEXT, **DECODER),
    "bloom": hugging_face("BloomForCausalLM", TEXT),
    "mixtral": hugging_face("MixtralForCausalLM", TEXT, experts_implementation="batched_mm", **DECODER),
    "whisper": hugging_face(
        "WhisperForConditionalGeneration", both(floats("input_features", 80, 3000), tokens("decoder_input_ids"))
    ),
    "wav2vec2": hugging_face("Wav2Vec2Model", floats("input_values", 16000), mask_time_prob=0.0, **DECODER),
    "clip": hugging_face("CLIPModel", both(TEXT, IMAGE)),
    "segformer": hugging_face("SegformerForSemanticSegmentation", IMAGE),
}


def export(case: Case, paths: dict[str, Path]) -> int:
    """Writes the archives that are missing, and returns the FLOPs at the batch size that they are read at."""
    build, inputs = case
    with torch.device("meta"):
        model = build().eval()
        example, larger = inputs(EXPORTED_BATCH), inputs(READ_BATCH)
    if not all(path.exists() for path in paths.values()):
        shapes = {name: {0: torch.export.Dim.DYNAMIC} for name in example}
        program = torch.export.export(model, (), example, dynamic_shapes=shapes)
        torch.export.save(program, paths["training"])
        torch.export.save(program.run_decompositions(), paths["core"])
    # On plain meta tensors, transformers tries to look at the values of its masks.
    with FakeTensorMode(allow_non_fake_inputs=True) as mode, FlopCounterMode(display=False) as counter:
        model(**{name: mode.from_tensor(tensor) for name, tensor in larger.items()})
    return int(counter.get_total_flops())


def faults(binary: str, path: Path, flops: int) -> list[str]:
    command = [binary, "inspect", str(path), "--batch", str(READ_BATCH), "--json"]
    outcome = subprocess.run(command, capture_output=True, text=True, check=False)
    if outcome.returncode:
        return [f"exit {outcome.returncode}: {outcome.stderr.strip()}"]
    report = json.loads(outcome.stdout)
    found = [f"guessed {guess['subject']}" for guess in report["guesses"] if guess["subject"] != "unused parameters"]
    if report["matmul_flops"] != flops:
        found.append(f"{report['matmul_flops']:.0f} FLOPs, where PyTorch counts {flops}")
    return found


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"default: all of {', '.join(CASES)}")
    parser.add_argument("--bin", default="dryfit")
    parser.add_argument("--out", type=Path, required=True, help="a folder for the archives, which later runs reuse")
    options = parser.parse_args()
    options.out.mkdir(parents=True, exist_ok=True)
    torch.set_num_threads(1)
    passed = total = 0
    for name in options.names or CASES:
        paths = {op_set: options.out / f"{name}_{op_set}.pt2" for op_set in ("training", "core")}
        total += len(paths)
        try:
            flops = export(CASES[name], paths)
        except RuntimeError as error:
            print(f"{name}: PyTorch cannot export it: {error!s:.200}", flush=True)
            continue
        for path in paths.values():
            found = faults(options.bin, path, flops)
            passed += not found
            print(f"{path.name}: {'; '.join(found) or f'{flops} FLOPs, as PyTorch counts'}", flush=True)
    print(f"{passed} of {total} archives agree")
    return int(passed < total)


if __name__ == "__main__":
    sys.exit(main())
