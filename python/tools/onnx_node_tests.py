"""Scores dryfit's shape inference on ONNX's own operator tests.

Small integer and scalar inputs become constants, as they are in real models, and every declared output shape is
removed. Each case is then compared with the outputs that ONNX expects. Exits 1 if under 90% are right, or if any
is wrong without a guess.

    python python/tools/onnx_node_tests.py target/release/dryfit [--floats] [--expanded] [-v]
"""

import argparse
import sys
import tempfile
import warnings
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import numpy_helper
from onnx.backend.test.loader import load_model_tests

from onnx_common import agrees, forget_shapes, inspect, is_opaque

MOST_CONSTANT_ELEMENTS = 64
LEAST_RIGHT = 0.9
SILENTLY_WRONG = "wrong, with no guess"


def as_array(value: Any) -> Any:
    return numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else np.asarray(value)


def is_tensor_valued(model: onnx.ModelProto) -> bool:
    return all(value.type.HasField("tensor_type") for value in [*model.graph.input, *model.graph.output])


def is_constant(array: Any, floats: bool) -> bool:
    is_small = array.dtype.kind in ("iuf" if floats else "iu") and array.size <= MOST_CONSTANT_ELEMENTS
    return bool(array.ndim == 0 or is_small)


def score(binary: Path, case: Any, path: Path, floats: bool) -> tuple[str, str]:
    """The verdict on one case, and its evidence."""
    model = onnx.ModelProto()
    model.CopyFrom(case.model)
    inputs, outputs = ([as_array(value) for value in values] for values in case.data_sets[0])
    shapes = {}
    for declared, array in zip(model.graph.input, inputs, strict=False):
        if is_constant(array, floats):
            model.graph.initializer.append(numpy_helper.from_array(array, declared.name))
        elif 0 not in array.shape:
            shapes[declared.name] = array.shape
    forget_shapes(model.graph)
    onnx.save(model, path)

    report = inspect(binary, path, shapes)
    if "error" in report:
        return "refused", report["error"].splitlines()[0]
    pairs = [(report["tensors"][value.name], array) for value, array in zip(model.graph.output, outputs, strict=True)]
    guessed = ", ".join(guess["subject"] for guess in report["guesses"])
    for tensor, array in pairs:
        if not agrees(tensor, array):
            evidence = f"{tensor['dtype']} {tensor['shape']} for {array.dtype} {list(array.shape)}; {guessed}"
            return "wrong, with a guess" if guessed else SILENTLY_WRONG, evidence
    if any(map(is_opaque, report["guesses"])):
        return "right by luck, with a guess", guessed
    return "bound" if any(tensor["dynamic"] for tensor, _ in pairs) else "exact", ""


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("binary", type=Path)
    parser.add_argument("--floats", action="store_true", help="make small float inputs constant too, such as scales")
    parser.add_argument("--expanded", action="store_true", help="the cases that spell an op out in simpler ops instead")
    parser.add_argument("-v", "--verbose", action="store_true", help="list every case that is not right")
    arguments = parser.parse_args()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        cases = load_model_tests(kind="node")

    verdicts: Counter[str] = Counter()
    with tempfile.TemporaryDirectory() as folder:
        for case in cases:
            if ("_expanded" in case.name) == arguments.expanded and is_tensor_valued(case.model):
                verdict, evidence = score(arguments.binary, case, Path(folder) / "case.onnx", arguments.floats)
                verdicts[verdict] += 1
                if verdict == SILENTLY_WRONG or (arguments.verbose and evidence):
                    print(f"{case.name}: {verdict}: {evidence}")
    right = (verdicts["exact"] + verdicts["bound"]) / verdicts.total()
    print(f"onnx {onnx.__version__}: {right:.1%} of {verdicts.total()} cases are right: {dict(verdicts.most_common())}")
    return int(right < LEAST_RIGHT or verdicts[SILENTLY_WRONG] > 0)


if __name__ == "__main__":
    sys.exit(main())
