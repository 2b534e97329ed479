"""Compare dryfit's `vela` runtimes with Vela itself, on given files and on int8 networks with random weights.

    pip install ethos-u-vela tflite-micro
    python python/tools/vela_compare.py --bin target/release/dryfit --out /tmp/vela [--device NAME] [FILE ...]

Each model is compiled for speed, for size, and for speed within an SRAM halfway between the two.
`squeezed` and `assorted` are the files of those names in datasets/fixtures.
"""

import argparse
import csv
import json
import statistics
import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import flatbuffers
import numpy as np
from tflite_micro.tensorflow.lite.micro.python import schema_py_generated as schema

SYSTEMS = {"u55": "Ethos_U55_High_End_Embedded", "u65": "Ethos_U65_High_End", "u85": "Ethos_U85_SYS_DRAM_Low"}
TYPES = {"int8": schema.TensorType.INT8, "int32": schema.TensorType.INT32}


class Network:
    """Writes a TFLite file op by op. A tensor is known by its index."""

    def __init__(self) -> None:
        self.graph = schema.SubGraphT()
        self.graph.tensors, self.graph.operators = [], []
        self.buffers = [schema.BufferT()]
        self.codes: list[int] = []
        self.random = np.random.default_rng(0)

    def shape(self, tensor: int) -> list[int]:
        return list(self.graph.tensors[tensor].shape)

    def tensor(self, shape: list[int], data: Any = None, scale: float = 0.05, zero: int = 0) -> int:
        tensor = schema.TensorT()
        tensor.name, tensor.shape = f"t{len(self.graph.tensors)}", shape
        tensor.type = TYPES["int8" if data is None else data.dtype.name]
        if scale:
            tensor.quantization = schema.QuantizationParametersT()
            tensor.quantization.scale, tensor.quantization.zeroPoint = [scale], [zero]
        if data is not None:
            tensor.buffer = len(self.buffers)
            self.buffers.append(schema.BufferT())
            self.buffers[-1].data = np.frombuffer(data.tobytes(), np.uint8)
        self.graph.tensors.append(tensor)
        return len(self.graph.tensors) - 1

    def ints(self, numbers: list[Any]) -> int:
        data = np.array(numbers, np.int32)
        return self.tensor(list(data.shape), data, scale=0)

    def weights(self, shape: list[int], channels: int) -> list[int]:
        values = self.random.normal(0, self.random.uniform(15, 45), shape).clip(-127, 127).round().astype(np.int8)
        bias = self.random.integers(-999, 999, channels, np.int32)
        return [self.tensor(shape, values, 0.01), self.tensor([channels], bias, 0.0005)]

    def op(self, name: str, inputs: list[int], shape: list[int], options: str = "", **fields: Any) -> int:
        code = getattr(schema.BuiltinOperator, name)
        if code not in self.codes:
            self.codes.append(code)
        is_share = name in ("SOFTMAX", "LOGISTIC")
        result = self.tensor(shape, scale=1 / 256, zero=-128) if is_share else self.tensor(shape)
        operator = schema.OperatorT()
        operator.opcodeIndex, operator.inputs, operator.outputs = self.codes.index(code), inputs, [result]
        if options:
            operator.builtinOptionsType = getattr(schema.BuiltinOptions, options)
            operator.builtinOptions = getattr(schema, options + "T")()
            vars(operator.builtinOptions).update(fields)
        self.graph.operators.append(operator)
        return result

    def strided(self, x: int, stride: int, channels: int) -> list[int]:
        _, height, width, _ = self.shape(x)
        return [1, -(-height // stride), -(-width // stride), channels]

    def conv(self, x: int, channels: int, size: int = 1, stride: int = 1) -> int:
        inputs = [x, *self.weights([channels, size, size, self.shape(x)[3]], channels)]
        shape = self.strided(x, stride, channels)
        return self.op("CONV_2D", inputs, shape, "Conv2DOptions", strideW=stride, strideH=stride)

    def depthwise(self, x: int, size: int, stride: int = 1) -> int:
        channels = self.shape(x)[3]
        inputs = [x, *self.weights([1, size, size, channels], channels)]
        fields = {"strideW": stride, "strideH": stride, "depthMultiplier": 1}
        shape = self.strided(x, stride, channels)
        return self.op("DEPTHWISE_CONV_2D", inputs, shape, "DepthwiseConv2DOptions", **fields)

    def pool(self, x: int, size: int = 2, stride: int = 2) -> int:
        fields = {"strideW": stride, "strideH": stride, "filterWidth": size, "filterHeight": size}
        return self.op("MAX_POOL_2D", [x], self.strided(x, stride, self.shape(x)[3]), "Pool2DOptions", **fields)

    def dense(self, x: int, width: int) -> int:
        depth = self.shape(x)[-1]
        shape = [int(np.prod(self.shape(x))) // depth, width]
        return self.op("FULLY_CONNECTED", [x, *self.weights([width, depth], width)], shape, "FullyConnectedOptions")

    def binary(self, name: str, x: int, y: int) -> int:
        return self.op(name, [x, y], self.shape(x), name.capitalize() + "Options")

    def unary(self, name: str, x: int) -> int:
        return self.op(name, [x], self.shape(x))

    def reshape(self, x: int, shape: list[int]) -> int:
        return self.op("RESHAPE", [x, self.ints(shape)], shape)

    def concat(self, *parts: int) -> int:
        shape = [*self.shape(parts[0])[:3], sum(self.shape(part)[3] for part in parts)]
        return self.op("CONCATENATION", list(parts), shape, "ConcatenationOptions", axis=3)

    def mean(self, x: int) -> int:
        return self.op("MEAN", [x, self.ints([1, 2])], [1, 1, 1, self.shape(x)[3]], "ReducerOptions", keepDims=True)

    def doubled(self, x: int) -> int:
        _, height, width, channels = self.shape(x)
        inputs, shape = [x, self.ints([2 * height, 2 * width])], [1, 2 * height, 2 * width, channels]
        return self.op("RESIZE_NEAREST_NEIGHBOR", inputs, shape, "ResizeNearestNeighborOptions")

    def softmax(self, x: int) -> int:
        return self.op("SOFTMAX", [x], self.shape(x), "SoftmaxOptions", beta=1.0)

    def write(self, path: Path, result: int) -> None:
        self.graph.inputs, self.graph.outputs = [0], [result]
        model = schema.ModelT()
        model.version, model.subgraphs, model.buffers = 3, [self.graph], self.buffers
        model.operatorCodes = [schema.OperatorCodeT() for _ in self.codes]
        for entry, code in zip(model.operatorCodes, self.codes, strict=True):
            entry.builtinCode, entry.deprecatedBuiltinCode = code, min(code, 127)
        builder = flatbuffers.Builder()
        builder.Finish(model.Pack(builder), b"TFL3")
        path.write_bytes(builder.Output())


def vgg(net: Network) -> int:
    x = net.tensor([1, 64, 64, 3])
    for channels in (24, 48, 96):
        x = net.pool(net.conv(net.conv(x, channels, 3), channels, 3))
    return net.softmax(net.dense(net.dense(net.reshape(x, [1, 8 * 8 * 96]), 64), 10))


def residual(net: Network) -> int:
    x = net.pool(net.conv(net.tensor([1, 128, 128, 3]), 32, 7, 2), 3)
    for channels in (64, 128):
        x = net.binary("ADD", x, net.conv(net.conv(x, channels // 2, 3), channels // 2, 3))
        main = net.conv(net.conv(x, channels, 3, 2), channels, 3)
        x = net.binary("ADD", main, net.conv(x, channels, 1, 2))
    return net.dense(net.mean(x), 100)


def excited(net: Network) -> int:
    x = net.unary("HARD_SWISH", net.conv(net.tensor([1, 160, 160, 3]), 16, 3, 2))
    for channels, size in ((24, 3), (40, 5), (80, 5)):
        x = net.conv(net.depthwise(net.conv(x, 3 * channels), size, 2), channels)
        wide = net.depthwise(net.unary("HARD_SWISH", net.conv(x, 4 * channels)), size)
        gate = net.unary("LOGISTIC", net.conv(net.conv(net.mean(wide), channels), 4 * channels))
        x = net.binary("ADD", x, net.conv(net.binary("MUL", wide, gate), channels))
    return net.softmax(net.dense(net.mean(x), 20))


def squeezed(net: Network) -> int:
    x = net.pool(net.conv(net.tensor([1, 112, 112, 3]), 48, 3, 2), 3)
    for channels in (16, 24, 32):
        narrow = net.conv(x, channels)
        x = net.pool(net.concat(net.conv(narrow, 3 * channels), net.conv(narrow, 3 * channels, 3)))
    return net.mean(net.conv(x, 10))


def unet(net: Network) -> int:
    fine = net.conv(net.conv(net.tensor([1, 96, 96, 1]), 8, 3), 16, 3)
    coarse = net.conv(net.pool(fine), 32, 3)
    x = net.conv(net.pool(coarse), 64, 3)
    for skip in (coarse, fine):
        x = net.conv(net.concat(net.doubled(x), skip), net.shape(skip)[3], 3)
    return net.conv(x, 2)


def separable(net: Network) -> int:
    x = net.conv(net.tensor([1, 192, 192, 3]), 16, 3, 2)
    for channels, stride in ((32, 1), (64, 2), (64, 1), (128, 2), (128, 1), (256, 2), (256, 1), (512, 2)):
        x = net.conv(net.depthwise(x, 3, stride), channels)
    return net.softmax(net.dense(net.mean(x), 1000))


def attention(net: Network) -> int:
    x = net.dense(net.tensor([49, 40]), 64)
    queries, keys, values = (net.reshape(net.dense(x, 64), [1, 49, 64]) for _ in range(3))
    scores = net.op("BATCH_MATMUL", [queries, keys], [1, 49, 49], "BatchMatMulOptions", adjY=True)
    mixed = net.op("BATCH_MATMUL", [net.softmax(scores), values], [1, 49, 64], "BatchMatMulOptions")
    x = net.binary("ADD", x, net.dense(mixed, 64))
    return net.binary("ADD", x, net.dense(net.dense(x, 256), 64))


def assorted(net: Network) -> int:
    x = net.conv(net.tensor([1, 48, 40, 3]), 24, 3)
    x = net.op("SLICE", [x, net.ints([0, 0, 0, 0]), net.ints([1, 48, 40, 16])], [1, 48, 40, 16])
    x = net.op("PAD", [net.conv(x, 16), net.ints([[0, 0], [1, 1], [1, 1], [0, 0]])], [1, 50, 42, 16])
    fields = {"strideW": 2, "strideH": 2, "padding": schema.Padding.VALID}
    x = net.op("CONV_2D", [x, *net.weights([16, 3, 3, 16], 16)], [1, 24, 20, 16], "Conv2DOptions", **fields)
    x = net.op("SPACE_TO_DEPTH", [x], [1, 12, 10, 64], "SpaceToDepthOptions", blockSize=2)
    kernel, bias = net.weights([8, 2, 2, 64], 8)
    inputs = [net.ints([1, 24, 20, 8]), kernel, x, bias]
    x = net.op("TRANSPOSE_CONV", inputs, [1, 24, 20, 8], "TransposeConvOptions", strideW=2, strideH=2)
    x = net.concat(net.unary("LOGISTIC", x), net.depthwise(x, 3))
    x = net.op("TRANSPOSE", [net.binary("MUL", x, net.mean(x)), net.ints([0, 2, 1, 3])], [1, 20, 24, 16])
    return net.softmax(net.dense(net.reshape(net.pool(net.doubled(x), 3, 3), [1, 14 * 16 * 16]), 2))


NETWORKS: list[Callable[[Network], int]] = [vgg, residual, excited, squeezed, unet, separable, attention, assorted]


@dataclass
class Figures:
    sram: float
    flash: float
    seconds: float


def vela(model: Path, device: str, out: Path, strategy: str, limit: int | None) -> Figures:
    system = SYSTEMS[device.split("-")[1]]
    command = [sys.executable, "-m", "ethosu.vela", str(model), "--accelerator-config", device, "--optimise", strategy]
    command += ["--config", "Arm/vela.ini", "--system-config", system, "--memory-mode", "Shared_Sram"]
    command += ["--output-dir", str(out), *(["--arena-cache-size", str(limit)] if limit else [])]
    subprocess.run(command, check=True, capture_output=True)
    with (out / f"{model.stem}_summary_{system}.csv").open() as file:
        row = next(csv.DictReader(file))
    stored = float(row["off_chip_flash_memory_used"]) + float(row["dram_memory_used"])
    return Figures(1024 * float(row["sram_memory_used"]), 1024 * stored, float(row["inference_time"]))


def dryfit(binary: str, model: Path, device: str, strategy: str, limit: int | None) -> Figures:
    runtime = "vela-size" if strategy == "Size" else "vela"
    command = [binary, "run", str(model), "--cluster", device, "--runtime", runtime, "--json"]
    report = json.loads(subprocess.run(command, check=True, capture_output=True).stdout)
    if limit:
        # Vela's limit is without the interpreter's own part of the arena.
        interpreter = report["devices"][0]["required_bytes"] - report["devices"][0]["reserved_bytes"]
        command += ["--capacity", f"{limit + interpreter}B"]
        report = json.loads(subprocess.run(command, check=False, capture_output=True).stdout)
    npu = report["devices"][0]
    return Figures(npu["reserved_bytes"], npu["areas"][0]["required_bytes"], report["step_seconds"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--bin", required=True)
    parser.add_argument("--out", required=True, type=Path)
    parser.add_argument("--device", default="ethos-u55-128")
    parser.add_argument("files", nargs="*", type=Path)
    args = parser.parse_args()
    args.out.mkdir(parents=True, exist_ok=True)
    models = list(args.files)
    for build in NETWORKS:
        net = Network()
        models.append(args.out / f"{build.__name__}.tflite")
        net.write(models[-1], build(net))

    errors: dict[str, list[float]] = {}
    for model in models:
        real = {name: vela(model, args.device, args.out, name, None) for name in ("Performance", "Size")}
        halfway = int(real["Performance"].sram + real["Size"].sram) // 2
        if halfway > 1.1 * real["Size"].sram:
            real["Limited"] = vela(model, args.device, args.out, "Performance", halfway)
        for name, theirs in real.items():
            ours = dryfit(args.bin, model, args.device, name, halfway if name == "Limited" else None)
            line = f"{model.stem:24} {name:12}"
            for figure, expected in vars(theirs).items():
                error = getattr(ours, figure) / expected - 1
                errors.setdefault(f"{name} {figure}", []).append(abs(error))
                line += f" {figure} {expected:9.4g} {error:+6.1%}"
            print(line, flush=True)
    for name, found in errors.items():
        print(f"{name:20} median {statistics.median(found):5.1%}, worst {max(found):5.1%} of {len(found)}")


if __name__ == "__main__":
    main()
