"""Times PyTorch's kernels on your own device, and writes the tables that `dryfit calibrate` reads.

    python time_kernels.py timings
    dryfit calibrate timings/*.csv --cluster NEAREST_DEVICE -o mine.toml

It needs only PyTorch. On a GPU each call is replayed from a CUDA graph, so that no launch cost is in the times.
"""

import argparse
import csv
import math
import random
import statistics
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch
from torch.nn import functional

Row = dict[str, int | str]
Call = Callable[[], object]

TYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}
# Calls in one CUDA graph, each on operands of its own, so that small ones do not all come from the cache.
COPIES = 4
REPEATS = 7


@dataclass
class Bench:
    device: torch.device
    type_name: str
    # No kernel is drawn with more FLOPs, or with a tensor of more elements.
    most_flops: float
    most_elements: float
    draw: random.Random

    def tensor(self, *shape: int) -> torch.Tensor:
        return torch.randn(shape, dtype=TYPES[self.type_name], device=self.device)

    def size(self, low: int, high: int, step: int = 1) -> int:
        """A multiple of `step`, evenly spread over the logarithm."""
        return step * max(1, round(math.exp(self.draw.uniform(math.log(low), math.log(high))) / step))

    def allows(self, flops: int, *elements: int) -> bool:
        return flops <= self.most_flops and max(elements) <= self.most_elements


# A row's sizes, and what makes its operands and returns the call. None when the draw is too large.
Case = tuple[Row, Callable[[], Call]] | None


def matmul(bench: Bench) -> Case:
    batch = bench.draw.choice([1, 1, 1, 16, 64])
    m, n, k = bench.size(1, 32768), bench.size(64, 16384, 64), bench.size(64, 16384, 64)

    def prepare() -> Call:
        x, weights = bench.tensor(batch, m, k).squeeze(0), bench.tensor(batch, n, k).squeeze(0)
        return lambda: x @ weights.mT

    allowed = bench.allows(2 * batch * m * n * k, batch * m * k, batch * n * k, batch * m * n)
    return ({"batch": batch, "m": m, "n": n, "k": k}, prepare) if allowed else None


def conv(bench: Bench) -> Case:
    batch, side, inputs = bench.size(1, 256), bench.draw.choice([7, 14, 28, 56, 112]), bench.size(16, 1024, 16)
    window, groups = bench.draw.choice([(1, 1), (3, 1), (3, 1), (3, inputs), (5, inputs)])
    outputs = inputs if groups > 1 else bench.size(16, 1024, 16)
    stride, layout = bench.draw.choice([1, 1, 2]), bench.draw.choice(["nchw", "nhwc"])
    order = torch.channels_last if layout == "nhwc" else torch.contiguous_format

    def prepare() -> Call:
        x = bench.tensor(batch, inputs, side, side).contiguous(memory_format=order)
        weights = bench.tensor(outputs, inputs // groups, window, window).contiguous(memory_format=order)
        return lambda: functional.conv2d(x, weights, None, stride, window // 2, 1, groups)

    row: Row = {"batch": batch, "in_channels": inputs, "out_channels": outputs, "height": side, "width": side}
    for name, value in (("kernel", window), ("stride", stride), ("pad", window // 2)):
        row |= {f"{name}_h": value, f"{name}_w": value}
    pixels = batch * side * side
    flops = 2 * pixels * outputs * inputs * window**2 // (groups * stride**2)
    allowed = bench.allows(flops, pixels * inputs, pixels * outputs)
    return (row | {"groups": groups, "layout": layout}, prepare) if allowed else None


def attention(bench: Bench) -> Case:
    batch, context = bench.size(1, 128), bench.size(64, 16384, 64)
    queries, heads, size = bench.draw.choice([1, context]), bench.draw.choice([8, 32]), bench.draw.choice([64, 128])

    def prepare() -> Call:
        query, key, value = (bench.tensor(batch, heads, length, size) for length in (queries, context, context))
        return lambda: functional.scaled_dot_product_attention(query, key, value, is_causal=queries > 1)

    row: Row = {"phase": "forward", "batch": batch, "query_len": queries, "context_len": context}
    elements = batch * heads * context * size
    allowed = bench.allows(2 * elements * queries, elements)
    return (row | {"heads": heads, "kv_heads": heads, "head_dim": size}, prepare) if allowed else None


def memory_bound(bench: Bench) -> Case:
    ops: dict[str, Callable[[torch.Tensor, torch.Tensor], object]] = {
        "add": torch.add,
        "relu": lambda x, _: x.relu(),
        "gelu": lambda x, _: functional.gelu(x),
        "softmax": lambda x, _: x.softmax(-1),
        "layer_norm": lambda x, y: functional.layer_norm(x, x.shape[-1:], y[0], y[0]),
        "sum": lambda x, _: x.sum(-1),
        "transpose": lambda x, _: x.mT.contiguous(),
    }
    op, rows, columns = bench.draw.choice(list(ops)), bench.size(8, 131072, 8), bench.size(64, 16384, 64)

    def prepare() -> Call:
        x, y = bench.tensor(rows, columns), bench.tensor(rows, columns)
        return lambda: ops[op](x, y)

    return ({"op": op, "rows": rows, "cols": columns}, prepare) if bench.allows(0, rows * columns) else None


def cpu_seconds(prepare: Callable[[], Call]) -> float:
    """The least time, since other programs only ever add to it."""
    call, times = prepare(), []
    for _ in range(REPEATS):
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return min(times)


def gpu_seconds(prepare: Callable[[], Call]) -> float:
    calls, graph, times = [prepare() for _ in range(COPIES)], torch.cuda.CUDAGraph(), []
    # Libraries choose their algorithms in the first call, which a graph cannot record.
    calls[0]()
    torch.cuda.synchronize()
    with torch.cuda.graph(graph):
        for call in calls:
            call()
    for _ in range(REPEATS):
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        # The first replay keeps the device busy while the host queues the one that is timed.
        graph.replay()
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end) / 1e3 / COPIES)
    return float(statistics.median(times))


def time_table(bench: Bench, kind: Callable[[Bench], Case], count: int) -> list[Row]:
    seconds = gpu_seconds if bench.device.type == "cuda" else cpu_seconds
    rows: list[Row] = []
    while len(rows) < count:
        if case := kind(bench):
            rows.append({"dtype": bench.type_name} | case[0] | {"seconds": f"{seconds(case[1]):.4g}"})
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, help="a new folder for the tables")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--dtype", choices=TYPES, action="append", help="repeatable; default: fp16, or fp32 on a CPU")
    parser.add_argument("--rows", type=int, default=80, help="kernels of each kind and type (default: 80)")
    parser.add_argument("--seed", type=int, default=0, help="another seed gives other shapes, to check a fit on")
    options = parser.parse_args()
    if options.rows < 1:
        parser.error("--rows must be at least 1")
    if options.folder.exists():
        parser.error(f"{options.folder} exists; name a new folder")
    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error("PyTorch sees no GPU; give --device cpu")
    options.folder.mkdir(parents=True)

    torch.set_grad_enabled(False)
    torch.backends.cudnn.benchmark = True
    torch.backends.cudnn.allow_tf32 = False
    usual_type, limits = ("fp16", (2e12, 1e8)) if options.device == "cuda" else ("fp32", (2e9, 8e6))
    for kind in (matmul, conv, attention, memory_bound):
        rows: list[Row] = []
        for type_name in options.dtype or [usual_type]:
            bench = Bench(torch.device(options.device), type_name, *limits, random.Random(options.seed))
            rows += time_table(bench, kind, options.rows)
        path = options.folder / f"{kind.__name__}.csv"
        with path.open("w", newline="") as file:
            writer = csv.DictWriter(file, list(rows[0]))
            writer.writeheader()
            writer.writerows(rows)
        print(f"wrote {path}", file=sys.stderr)


if __name__ == "__main__":
    main()
