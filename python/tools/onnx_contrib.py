"""Checks dryfit's rules for `com.microsoft` ops, one node at a time, against onnxruntime on the CPU.

python python/tools/onnx_contrib.py target/release/dryfit
"""

import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from onnx_common import faults

Case = tuple[str, list[Any], int, dict[str, Any]]  # the op, its inputs, the count of its outputs, its attributes
BATCH, NEW, PAST, HEADS, SIZE = 2, 3, 5, 4, 16
HIDDEN = HEADS * SIZE


def floats(*shape: int) -> Any:
    return np.ones(shape, np.float32)


def octets(*shape: int) -> Any:
    return np.ones(shape, np.uint8)


def ints(*shape: int, value: int = 1) -> Any:
    return np.full(shape, value, np.int32)


def attention_cases() -> Iterator[Case]:
    x, heads = floats(BATCH, NEW, HIDDEN), {"num_heads": HEADS}
    projection, both = [floats(HIDDEN, 3 * HIDDEN), floats(3 * HIDDEN)], floats(2, BATCH, HEADS, PAST, SIZE)
    yield "Attention", [x, *projection, ints(BATCH, NEW)], 1, heads
    yield "Attention", [x, *projection, None, both], 2, heads | {"unidirectional": 1}
    yield "Attention", [x, floats(HIDDEN, 96), floats(96)], 1, heads | {"qkv_hidden_sizes": [16, 16, 64]}
    quantized = [octets(BATCH, NEW, HIDDEN), octets(HIDDEN, 3 * HIDDEN), floats(3 * HIDDEN), floats(), floats()]
    yield "QAttention", [*quantized, None, None, None, both], 2, heads
    cache = floats(BATCH, HEADS, PAST, SIZE)
    yield "MultiHeadAttention", [x, floats(BATCH, 7, HIDDEN), floats(BATCH, 7, 32)], 1, heads
    yield "MultiHeadAttention", [x, x, x], 3, heads
    yield "MultiHeadAttention", [x, cache, cache], 1, heads
    yield "MultiHeadAttention", [x, x, x, floats(3 * HIDDEN), None, None, cache, cache], 3, heads

    grouped, new = heads | {"kv_num_heads": 2}, floats(1, NEW, 2 * SIZE)
    lengths, tables = [ints(1, value=PAST + NEW - 1), ints(value=PAST + NEW)], [floats(64, SIZE // 2)] * 2
    for room in (PAST, 32):
        caches = [floats(1, 2, room, SIZE)] * 2
        yield "GroupQueryAttention", [floats(1, NEW, HIDDEN), new, new, *caches, *lengths], 3, grouped
        packed = [floats(1, NEW, 2 * HIDDEN), None, None, *caches, *lengths, *tables]
        yield "GroupQueryAttention", packed, 3, grouped | {"do_rotary": 1, "local_window_size": 4}
    yield "RotaryEmbedding", [x, np.zeros((BATCH, NEW), np.int64), *tables], 1, {}
    yield "LinearAttention", [x, x, x], 2, {"q_num_heads": HEADS, "kv_num_heads": HEADS, "update_rule": "linear"}


def other_cases() -> Iterator[Case]:
    x, row = floats(BATCH, NEW, HIDDEN), floats(HIDDEN)
    tables = [floats(rows, HIDDEN) for rows in (50, 20, 2)]
    yield "EmbedLayerNormalization", [ints(BATCH, NEW), ints(BATCH, NEW), *tables, row, row, ints(BATCH, NEW)], 3, {}
    yield "SkipLayerNormalization", [x, x, row, row, row], 4, {}
    yield "SkipSimplifiedLayerNormalization", [x, x, row], 4, {}
    yield from ((op, [x, row], 1, {}) for op in ("BiasGelu", "FastGelu"))
    yield "QuickGelu", [x], 1, {}
    yield "FusedMatMul", [floats(5, 2, 7), floats(2, 9, 7)], 1, {"transBatchA": 1, "transB": 1}
    yield "FusedMatMul", [floats(7, 2, 5), floats(2, 7, 9)], 1, {"transBatchA": 1, "transA": 1}
    yield "CausalConvWithState", [floats(BATCH, 8, 6), floats(8, 1, 4)], 2, {}
    yield "MatMulNBits", [x, octets(24, 2, 16), floats(24, 2)], 1, {"K": HIDDEN, "N": 24, "bits": 4, "block_size": 32}
    yield "GatherBlockQuantized", [octets(50, 32), ints(BATCH, NEW), floats(50, 2)], 1, {"block_size": 32}
    yield "DynamicQuantizeMatMul", [x, octets(HIDDEN, 24), floats()], 1, {}
    yield "MatMulIntegerToFloat", [octets(NEW, HIDDEN), octets(HIDDEN, 24), floats(), floats()], 1, {}
    scale = [floats(), octets()]
    yield "QGemm", [octets(NEW, HIDDEN), *scale, octets(24, HIDDEN), *scale], 1, {"transB": 1}
    yield "QLinearAdd", [octets(NEW, 1), *scale, octets(24), *scale, *scale], 1, {}
    pool = {"kernel_shape": [2, 2], "channels_last": 1}
    yield "QLinearAveragePool", [octets(1, 6, 6, 8), *scale, *scale], 1, pool
    yield "QLinearGlobalAveragePool", [octets(1, 6, 6, 8), *scale, *scale], 1, {"channels_last": 1}
    routed, gated = [x, floats(BATCH * NEW, 8)], {"k": 2, "activation_type": "swiglu", "swiglu_fusion": 1}
    yield "MoE", [*routed, floats(8, 64, HIDDEN), None, floats(8, HIDDEN, 32)], 1, gated
    yield "QMoE", [*routed, octets(8, 64, 32), floats(8, 64), None, octets(8, HIDDEN, 16), floats(8, HIDDEN)], 1, gated


def model_of(case: Case) -> onnx.ModelProto:
    op, inputs, count, attributes = case
    names = ["" if array is None else f"input_{index}" for index, array in enumerate(inputs)]
    stored = [numpy_helper.from_array(array, name) for name, array in zip(names, inputs, strict=True) if name]
    outputs = [onnx.ValueInfoProto(name=f"output_{port}") for port in range(count)]
    node = helper.make_node(op, names, [output.name for output in outputs], domain="com.microsoft", **attributes)
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    return helper.make_model(helper.make_graph([node], op, [], outputs, stored), opset_imports=opsets, ir_version=10)


def main() -> int:
    cases, wrong = [*attention_cases(), *other_cases()], 0
    with tempfile.TemporaryDirectory() as folder:
        for case in cases:
            found, _ = faults(Path(sys.argv[1]), model_of(case), {}, Path(folder) / "case.onnx")
            wrong += bool(found)
            for fault in found:
                print(f"{case[0]}: {fault}")
    print(f"{len(cases) - wrong} of {len(cases)} cases are right")
    return int(wrong > 0)


if __name__ == "__main__":
    sys.exit(main())
