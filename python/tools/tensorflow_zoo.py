"""Export Keras models with their weights, simulate each, and have TensorFlow read dryfit's exports back.

    python python/tools/tensorflow_zoo.py --bin target/release/dryfit [NAME...]

Needs tensorflow-cpu. Parameter counts are held against Keras's, and output shapes against a real run.
"""

import argparse
import contextlib
import io
import json
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import keras
import numpy as np
from google.protobuf import text_format
from tensorflow.core.framework.cost_graph_pb2 import CostGraphDef
from tensorflow.core.protobuf.config_pb2 import RunMetadata

BATCH = 3
# Keras keeps such constants as the epsilon of a norm apart from its parameters; a graph may not.
PARAMETER_TOLERANCE = 0.001


def tagger() -> Any:
    layers = keras.layers
    words = keras.Input((20,), dtype="int32")
    hidden = layers.Bidirectional(layers.LSTM(64, return_sequences=True))(layers.Embedding(1000, 32)(words))
    return keras.Model(words, layers.Dense(5, activation="softmax")(layers.GRU(32)(hidden)))


def encoder() -> Any:
    layers = keras.layers
    tokens = keras.Input((64, 128))
    attended = layers.LayerNormalization()(tokens + layers.MultiHeadAttention(4, 32)(tokens, tokens))
    widened = layers.Dense(512, activation="gelu")(attended)
    return keras.Model(tokens, layers.LayerNormalization()(attended + layers.Dense(128)(widened)))


MODELS: dict[str, Callable[[], Any]] = {
    "resnet50": lambda: keras.applications.ResNet50(weights=None),
    "efficientnet_b0": lambda: keras.applications.EfficientNetB0(weights=None),
    "tagger": tagger,
    "encoder": encoder,
}


def dryfit(binary: str, *args: object) -> Any:
    ran = subprocess.run([binary, *map(str, args), "--json"], capture_output=True, text=True, check=False)
    if ran.returncode > 1:
        raise RuntimeError(ran.stderr)
    return json.loads(ran.stdout)


def export_faults(binary: str, model: Path) -> list[str]:
    """Both messages, in both encodings, must parse to the same thing and hold no field that TensorFlow lacks."""
    faults = []
    for ending in ("pb", "pbtxt"):
        outputs = ("--cost-graph", model / f"cost-graph.{ending}", "--run-metadata", model / f"run-metadata.{ending}")
        dryfit(binary, "run", model, "--cluster", "t4", "--batch", BATCH, *outputs)
    for name, message in (("cost-graph", CostGraphDef), ("run-metadata", RunMetadata)):
        binary_form = message.FromString((model / f"{name}.pb").read_bytes())
        text_form = text_format.Parse((model / f"{name}.pbtxt").read_text(), message())
        if binary_form != text_form or text_form.ByteSize() == 0:
            faults.append(f"the encodings of --{name} differ")
    return faults


def check(binary: str, name: str, folder: Path) -> bool:
    model = MODELS[name]()
    shape = list(model(np.zeros((BATCH, *model.input.shape[1:]), model.input.dtype)).shape)
    with contextlib.redirect_stdout(io.StringIO()):
        model.export(str(folder))
    seen = dryfit(binary, "inspect", folder, "--batch", BATCH)
    faults = export_faults(binary, folder) + [guess["message"] for guess in seen["guesses"]]
    if abs(seen["parameters"] / model.count_params() - 1) > PARAMETER_TOLERANCE:
        faults.append(f"Keras counts {model.count_params():,} parameters")
    if [output["shape"] for output in seen["outputs"]] != [shape]:
        faults.append(f"the output should be {shape}")
    print(f"{name}: {seen['parameters']:,} parameters, {seen['matmul_flops']:.4g} FLOP; {'; '.join(faults) or 'ok'}")
    return not faults


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--bin", required=True)
    parser.add_argument("names", nargs="*", default=list(MODELS))
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        passed = [check(args.bin, name, Path(folder) / name) for name in args.names]
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())
