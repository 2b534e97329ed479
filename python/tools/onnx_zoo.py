"""Exports small models to ONNX, and checks every tensor that dryfit infers against a run in onnxruntime.

Each model goes through both of PyTorch's exporters, and some through onnxruntime's optimizers and quantizers too.
They run at other sizes than they were traced at, with their declared shapes removed. Exits 1 on any opaque op or
wrong tensor. An export that PyTorch or onnxruntime cannot make or run is listed and skipped.

    python python/tools/onnx_zoo.py target/release/dryfit FOLDER [NAME...]
"""

import argparse
import contextlib
import io
import logging
import sys
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import onnx
import onnxruntime
import timm
import torch
import torchvision
import transformers
from onnxruntime import quantization
from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer
from onnxruntime.transformers.optimizer import optimize_model

from onnx_common import faults

Inputs = dict[str, torch.Tensor]


@dataclass
class Architecture:
    build: Callable[[], torch.nn.Module]
    inputs: Callable[[int, int], Inputs]  # from a batch and a length
    variants: tuple[str, ...] = ()


class FirstOutput(torch.nn.Module):
    def __init__(self, model: torch.nn.Module, names: list[str]) -> None:
        super().__init__()
        self.model, self.names = model, names

    def forward(self, *inputs: torch.Tensor) -> Any:
        by_name = isinstance(self.model, transformers.PreTrainedModel)
        result = self.model(**dict(zip(self.names, inputs, strict=True))) if by_name else self.model(*inputs)
        while not isinstance(result, torch.Tensor):
            result = next(iter(result.values() if isinstance(result, dict) else result))
        return result


class Accumulate(torch.nn.Module):
    """A scripted loop that appends to a list."""

    def __init__(self) -> None:
        super().__init__()
        self.step = torch.nn.Linear(8, 8)

    def forward(self, frames: torch.Tensor) -> torch.Tensor:
        state, states = frames[:, 0], []
        for index in range(frames.size(1)):
            state = torch.tanh(self.step(state) + frames[:, index])
            states.append(state)
        return torch.stack(states, 1)


def image(side: int, name: str = "image") -> Callable[[int, int], Inputs]:
    return lambda batch, _: {name: torch.rand(batch, 3, side, side)}


def text(batch: int, length: int, *more: str) -> Inputs:
    ids = {name: torch.randint(3, 90, (batch, length)) for name in ("input_ids", *more)}
    return ids | {"attention_mask": torch.ones(batch, length, dtype=torch.int64)}


def two_texts(batch: int, length: int) -> Inputs:
    return text(batch, length, "decoder_input_ids")


def frames(batch: int, length: int) -> Inputs:
    return {"frames": torch.rand(batch, length, 8)}


def hugging(kind: str, **sizes: Any) -> Callable[[], torch.nn.Module]:
    small = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 4, "vocab_size": 100, "use_cache": False}
    config = partial(transformers.AutoConfig.for_model, kind, **(small | sizes))
    return lambda: transformers.AutoModel.from_config(config(), attn_implementation="eager")


def detector() -> torch.nn.Module:
    build = torchvision.models.detection.fasterrcnn_mobilenet_v3_large_320_fpn
    model: torch.nn.Module = build(weights_backbone=None, num_classes=3, min_size=96, max_size=96, rpn_score_thresh=0.0)
    return model


WIDE = {"intermediate_size": 64}
DECODER = WIDE | {"num_key_value_heads": 2, "head_dim": 8, "pad_token_id": 0}
AUDIO = WIDE | {"conv_dim": [8, 8], "conv_stride": [5, 2], "conv_kernel": [10, 3], "num_conv_pos_embedding_groups": 4}
ZOO = {
    "squeezenet": Architecture(torchvision.models.squeezenet1_1, image(64), ("optimized", "qdq", "qlinear")),
    "shufflenet": Architecture(torchvision.models.shufflenet_v2_x0_5, image(64)),
    "lraspp": Architecture(
        partial(torchvision.models.segmentation.lraspp_mobilenet_v3_large, weights_backbone=None), image(64)
    ),
    "faster_rcnn": Architecture(detector, lambda *_: {"image": torch.rand(1, 3, 96, 96)}),
    "mobilevit": Architecture(partial(timm.create_model, "mobilevit_xxs"), image(64)),
    "nfnet": Architecture(partial(timm.create_model, "test_nfnet"), image(64)),
    "poolformer": Architecture(partial(timm.create_model, "poolformer_s12"), image(64)),
    "segformer": Architecture(
        lambda: transformers.SegformerModel(transformers.SegformerConfig(depths=[1] * 4)), image(64, "pixel_values")
    ),
    "roberta": Architecture(hugging("roberta", **WIDE), text, ("optimized", "fused", "dynamic", "int4")),
    "distilbert": Architecture(hugging("distilbert", hidden_dim=64), text, ("fused",)),
    "deberta": Architecture(hugging("deberta-v2", relative_attention=True, pos_att_type=["c2p", "p2c"], **WIDE), text),
    "t5": Architecture(hugging("t5", d_kv=8, d_ff=64, num_decoder_layers=1), two_texts, ("optimized",)),
    "gpt_neox": Architecture(hugging("gpt_neox", **WIDE), text),
    "qwen3": Architecture(hugging("qwen3", **DECODER), text, ("optimized", "int4")),
    "gemma2": Architecture(hugging("gemma2", sliding_window=4, **DECODER), text),
    "wav2vec2": Architecture(
        hugging("wav2vec2", **AUDIO), lambda batch, length: {"input_values": torch.rand(batch, 100 * length)}
    ),
    "gru": Architecture(partial(torch.nn.GRU, 8, 16, 2, batch_first=True, bidirectional=True), frames),
    "lstm": Architecture(partial(torch.nn.LSTM, 8, 16, batch_first=True), frames, ("dynamic",)),
    "scripted_loop": Architecture(Accumulate, frames),
}


def export(architecture: Architecture, dynamo: bool, path: Path) -> None:
    traced, other = architecture.inputs(2, 7), architecture.inputs(3, 11)
    axes = {
        name: {
            axis: ("batch", "sequence")[axis] for axis, size in enumerate(x.shape) if size != other[name].shape[axis]
        }
        for name, x in traced.items()
    }
    inner = architecture.build().eval()
    model = torch.jit.script(inner) if isinstance(inner, Accumulate) else FirstOutput(inner, list(traced)).eval()
    sizes: dict[str, Any] = {"dynamic_shapes": (tuple(axes.values()),)} if dynamo else {"dynamic_axes": axes}
    torch.onnx.export(
        model, tuple(traced.values()), path, input_names=list(traced), dynamo=dynamo, external_data=False, **sizes
    )


def convert(variant: str, source: Path, feeds: dict[str, Any], path: Path) -> None:
    if variant == "optimized":
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
        options.optimized_model_filepath = str(path)
        onnxruntime.InferenceSession(source, options)
    elif variant == "fused":
        optimize_model(str(source), "bert", num_heads=4, hidden_size=32, opt_level=0).save_model_to_file(str(path))
    elif variant == "dynamic":
        quantization.quantize_dynamic(source, path, per_channel=True)
    elif variant == "int4":
        quantizer = MatMulNBitsQuantizer(onnx.load(source), block_size=16, op_types_to_quantize=("MatMul", "Gather"))
        quantizer.process()
        quantizer.model.save_model_to_file(str(path))
    else:
        batches = iter([feeds])
        reader = type("Reader", (), {"get_next": lambda _: next(batches, None)})()
        form = quantization.QuantFormat.QDQ if variant == "qdq" else quantization.QuantFormat.QOperator
        unsigned = quantization.QuantType.QUInt8
        quantization.quantize_static(source, path, reader, form, per_channel=True, activation_type=unsigned)


def files(name: str, folder: Path, feeds: dict[str, Any]) -> Iterator[tuple[Path, Callable[[Path], None]]]:
    """Each file of one architecture, and how to make it."""
    plain = folder / f"{name}.torchscript.onnx"
    yield plain, partial(export, ZOO[name], False)
    yield folder / f"{name}.dynamo.onnx", partial(export, ZOO[name], True)
    for variant in ZOO[name].variants:
        yield folder / f"{name}.{variant}.onnx", partial(convert, variant, plain, feeds)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("binary", type=Path)
    parser.add_argument("folder", type=Path, help="where the exports are kept between runs")
    parser.add_argument("names", nargs="*", help=f"some of: {', '.join(ZOO)}")
    arguments = parser.parse_args()
    arguments.folder.mkdir(parents=True, exist_ok=True)
    warnings.simplefilter("ignore")
    logging.disable(logging.ERROR)
    torch.set_num_threads(1)

    verdicts: Counter[str] = Counter()
    for name in arguments.names or ZOO:
        torch.manual_seed(0)
        feeds = {key: value.numpy() for key, value in ZOO[name].inputs(3, 11).items()}
        for path, make in files(name, arguments.folder, feeds):
            try:
                with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
                    if not path.exists():
                        make(path)
                found, report = faults(arguments.binary, onnx.load(path), feeds, arguments.folder / "bare.onnx")
            except ChildProcessError:
                raise
            except Exception as error:  # noqa: BLE001 - the exporters raise errors of every kind
                verdict, detail = "skipped", " ".join(str(error).split())[:150]
            else:
                verdict = "wrong" if found else "right"
                detail = "; ".join(found[:3]) or f"{len(report['tensors'])} tensors, {report['parameters']} parameters"
            verdicts[verdict] += 1
            print(f"{path.name}: {verdict}: {detail}", flush=True)
    print(dict(verdicts))
    return int(verdicts["wrong"] > 0)


if __name__ == "__main__":
    sys.exit(main())
