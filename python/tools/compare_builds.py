"""Runs two builds through over 200 scenarios, and lists where their JSON or their traces differ.

A change that is meant to move no figure is checked with it. Run it from the project's root:

    python python/tools/compare_builds.py OLD_BINARY NEW_BINARY [WORD]

With WORD, only the commands that contain it are run, and every difference is shown.
"""

import itertools
import json
import math
import pathlib
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from typing import Any

TOLERANCE = 1e-9
SHOWN = 3
FIXTURES = pathlib.Path("datasets/fixtures")
RESNET = f"{FIXTURES}/resnet50.onnx"


def forward_commands() -> Iterator[str]:
    for model in sorted(path for path in FIXTURES.iterdir() if path.suffix != ".jsonl"):
        yield f"run {model} --cluster t4 --nodes --trace"
        yield f"run {model} --cluster l4 --runtime eager --capacity 800MiB"
    for runtime in ("graph", "compiled", "caffe2", "graphengine", "tflite-micro", "grappler"):
        yield f"run {FIXTURES}/resnet50.pb --cluster t4 --runtime {runtime} --trace"
        yield f"run {FIXTURES}/two_devices.pb --cluster 2xt4 --runtime {runtime} --nodes"
    for flags in (
        "--batch max",
        "--batch 4096",
        "--allocator best --in-place true",
        "--order min-memory",
        "--streams 2 --workers 2",
        "--iterations 3 --runtime graphengine",
        "--batch 8 --global-batch 256 --pp 2 --trace",
    ):
        yield f"run {RESNET} --cluster 2xt4 {flags}"
    yield f"run {FIXTURES}/diamond.pbtxt --cluster t4 --fail-at left --fail-iteration 1"


def generation_commands() -> Iterator[str]:
    loads = ("--output 4 --trace", "--batch 32", "--prompt 20000 --output 9 --batch 2", "--tp 2", "--pp 2 --batch 16")
    for runtime, load in itertools.product(("vllm", "tensorrt-llm", "llama-cpp", "eager"), loads):
        yield f"run llama-3-8b --cluster 2xh100-sxm --runtime {runtime} {load}"
    yield "run mixtral-8x7b --cluster 4xh100-sxm --ep 4"
    yield "run llama-3.1-70b --cluster h100-sxm"
    yield "run gemma-2-9b --cluster l40s --seq max"


def training_commands() -> Iterator[str]:
    plans = (
        "--global-batch 8",
        "--global-batch 64 --zero 1",
        "--global-batch 8 --zero 2",
        "--global-batch 16 --zero 3 --recompute full --trace",
        "--global-batch 8 --tp 2 --sequence-parallel --nodes",
        "--global-batch 4 --cp 2 --zero 1",
        "--global-batch 8 --pp 4 --trace",
        "--global-batch 512 --pp 4 --zero 1",
        "--global-batch 64 --pp 4 --tp 2 --virtual-stages 2",
        "--lora 16 --weight-precision nf4 --recompute full",
    )
    runtimes = ("eager", "compiled", "megatron", "deepspeed", "nanotron")
    for model, runtime, plan in itertools.product(("llama-3-8b", "gpt2"), runtimes, plans):
        yield f"run {model} --train --seq 1024 --cluster 8xa100-sxm-80gb --per-node 4 --runtime {runtime} {plan}"
    for plan in ("", "--zero 3", "--pp 2 --global-batch 128", "--recompute full --precision fp16", "--trace"):
        yield f"run {RESNET} --train --batch 8 --cluster 4xa10g {plan}"
    for model in ("mlp.pt2", "core.pt2", "loops.pt2", "lstm_tagger.onnx", "whisper_tiny_encoder.onnx", "resnet50.pb"):
        yield f"run {FIXTURES}/{model} --train --cluster t4"
    yield "run mixtral-8x7b --train --cluster 64xh100-sxm --ep 8 --pp 4 --zero 1 --global-batch 256"
    yield "run llama-3.1-405b --train --seq 8192 --global-batch 2048 --cluster 16384xh100-sxm --tp 8 --pp 16 --zero 1"


def decision_commands() -> Iterator[str]:
    for runtime, load in itertools.product(("vllm", "sglang"), ("--concurrency 1", "--concurrency 64", "--rate 5")):
        yield f"serving llama-3-8b --cluster 2xh100-sxm --runtime {runtime} {load}"
    yield "serving llama-3-8b --rate 2 --per-token-limit 50ms --cheapest --cluster l40s"
    yield "plan llama-3-8b --train --seq 4096 --global-batch 32 --cluster 8xh100-sxm"
    yield f"sweep {RESNET} --vary cluster=t4,l4 --vary batch=1,64"


def answer(binary: str, command: str) -> dict[str, Any]:
    """A command that ends in `--trace` also gives its slices, in a fixed order."""
    with tempfile.TemporaryDirectory() as folder:
        trace = pathlib.Path(folder, "trace.json")
        words = [binary, *command.split(), *([str(trace)] if command.endswith("--trace") else []), "--json"]
        done = subprocess.run(words, capture_output=True, text=True, check=False)
        events = json.loads(trace.read_text())["traceEvents"] if trace.exists() else []
    slices = sorted([event["pid"], event["name"], event["ts"], event["dur"]] for event in events if event["ph"] == "X")
    return {"exit": done.returncode, "error": done.stderr, "json": json.loads(done.stdout or "null"), "trace": slices}


def differences(old: Any, new: Any, path: str = "") -> Iterator[tuple[float, str]]:
    """Each difference with its relative size. Keys that only the new build has are no difference."""
    if isinstance(old, dict) and isinstance(new, dict):
        for key in old:
            yield from differences(old[key], new.get(key), f"{path}.{key}")
    elif isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        for index, pair in enumerate(zip(old, new, strict=True)):
            yield from differences(*pair, path=f"{path}[{index}]")
    elif isinstance(old, int | float) and isinstance(new, int | float):
        if not math.isclose(old, new, rel_tol=TOLERANCE):
            yield abs(new - old) / max(abs(old), abs(new)), f"{path}: {old} -> {new}"
    elif old != new:
        yield 1.0, f"{path}: {str(old)[:60]} -> {str(new)[:60]}"


def main() -> int:
    old, new, *word = sys.argv[1:]
    every = itertools.chain(forward_commands(), generation_commands(), training_commands(), decision_commands())
    commands = [command for command in every if not word or word[0] in command]
    differing = 0
    for command in commands:
        found = sorted(differences(answer(old, command), answer(new, command)), reverse=True)
        if found:
            differing += 1
            print(f"{command}: {len(found)} differences")
            print(*(f"    {text}" for _, text in found[: None if word else SHOWN]), sep="\n")
    print(f"{differing} of {len(commands)} scenarios differ")
    return 1 if differing else 0


if __name__ == "__main__":
    sys.exit(main())
