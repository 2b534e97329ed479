"""Calibrates this machine's CPU from onnxruntime profiles of three models, and predicts five others.

Needs torch, torchvision, onnx and onnxruntime. Every model runs on one thread, at batch 1, with graph optimisation off.
A model's time is the thread's own CPU time, the least of several runs, so that a busy machine disturbs it little.
"""

import argparse
import json
import statistics
import subprocess
import tempfile
import time
import tomllib
import warnings
from pathlib import Path

import numpy as np
import onnxruntime

ROOT = Path(__file__).resolve().parents[2]
PROFILED = ("resnet18", "mobilenet_v3_small", "encoder_small")
PREDICTED = ("resnet50", "mobilenet_v2", "squeezenet1_1", "efficientnet_b0", "encoder_wide")
# Tokens, width and layers.
ENCODERS = {"encoder_small": (64, 256, 3), "encoder_wide": (128, 512, 2)}
# Small enough for a kernel to end within one turn on a shared CPU, since a profile holds clock times.
IMAGE_SIDE = 96
RUNS = 20


def export(name: str, folder: Path) -> Path:
    path = folder / f"{name}.onnx"
    if not path.exists():
        import torch
        import torchvision

        if name in ENCODERS:
            tokens, width, layers = ENCODERS[name]
            blocks = [torch.nn.TransformerEncoderLayer(width, 8, 4 * width, batch_first=True) for _ in range(layers)]
            model, example = torch.nn.Sequential(*blocks), torch.zeros(1, tokens, width)
        else:
            model, example = torchvision.models.get_model(name), torch.zeros(1, 3, IMAGE_SIDE, IMAGE_SIDE)
        with warnings.catch_warnings(action="ignore"):
            torch.onnx.export(model.eval(), (example,), path, dynamo=False, opset_version=20)
    return path


def run(model: Path, profile: bool) -> tuple[float, str]:
    """The time of one inference, and the profile's file if one is wanted."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.enable_profiling, options.profile_file_prefix = profile, str(model.with_suffix(""))
    session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    feeds = {each.name: np.random.default_rng(0).normal(size=each.shape).astype("f") for each in session.get_inputs()}
    times = []
    for _ in range(RUNS):
        start = time.thread_time()
        session.run(None, feeds)
        times.append(time.thread_time() - start)
    return min(times), session.end_profiling()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--bin", type=Path, default=ROOT / "target/release/dryfit")
    parser.add_argument("--keep", type=Path, help="a folder that keeps the models, the profiles and the fitted device")
    options = parser.parse_args()

    def dryfit(*args: object) -> str:
        return subprocess.check_output([options.bin, *map(str, args)], text=True)

    with tempfile.TemporaryDirectory() as scratch:
        folder = options.keep or Path(scratch)
        folder.mkdir(exist_ok=True)
        models = {name: export(name, folder) for name in PROFILED + PREDICTED}
        profiles = [run(models[name], profile=True)[1] for name in PROFILED]
        device, named = folder / "host.toml", [f"--model={models[name]}" for name in PROFILED]
        print(dryfit("calibrate", *profiles, *named, "--cluster", "host", "--force", "-o", device))
        print(tomllib.loads(device.read_text())["device"][0].get("source", ""), end="\n\n")
        print("| Model | Measured | Predicted | Error | Uncalibrated |\n| --- | ---: | ---: | ---: | ---: |")
        errors = []
        for name in PREDICTED:
            measured, _ = run(models[name], profile=False)
            after, before = (
                json.loads(dryfit("run", models[name], "--cluster", cluster, "--json"))["step_seconds"]
                for cluster in (device, "host")
            )
            errors.append(abs(after / measured - 1))
            times = f"{measured * 1e3:.1f} ms | {after * 1e3:.1f} ms"
            print(f"| {name} | {times} | {after / measured - 1:+.0%} | {before / measured - 1:+.0%} |")
        print(f"\nmedian error: {statistics.median(errors):.1%}")


if __name__ == "__main__":
    main()
