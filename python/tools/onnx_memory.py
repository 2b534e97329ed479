"""Measures the peak resident size of `dryfit run` on ONNX files of 1 GiB with their weights inline. Linux only.

Each file is a chain of products, with its weights as raw data, as lists of floats or in `Constant` nodes.

    python python/tools/onnx_memory.py target/release/dryfit
"""

# The files are encoded by hand: a child's peak counts its parent's, which importing onnx would raise.

import math
import os
import subprocess
import sys
import tempfile
from pathlib import Path

TOTAL_BYTES = 1 << 30
# Bytes, or a number of zero bytes.
Pieces = list[bytes | int]


def varint(number: int) -> bytes:
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + varint(number >> 7)


def integer(field: int, number: int) -> bytes:
    return varint(field << 3) + varint(number)


def nested(field: int, *pieces: bytes | int) -> Pieces:
    length = sum(piece if isinstance(piece, int) else len(piece) for piece in pieces)
    return [varint(field << 3 | 2) + varint(length), *pieces]


def node(op: bytes, inputs: list[bytes], output: bytes, attribute: Pieces) -> Pieces:
    read = [piece for name in inputs for piece in nested(1, name)]
    return nested(1, *read, *nested(2, output), *nested(4, op), *attribute)


def row(field: int, name: bytes, width: int) -> Pieces:
    shape = nested(2, *nested(1, integer(1, 1)), *nested(1, integer(1, width)))
    return nested(field, *nested(1, name), *nested(2, *nested(1, integer(1, 1), *shape)))


def chain(products: int, storage: str) -> Pieces:
    width = math.isqrt(TOTAL_BYTES // 4 // products)
    graph = row(11, b"x0", width) + row(12, b"x%d" % products, width)
    for index in range(products):
        name, data = b"w%d" % index, nested(4 if storage == "lists" else 9, 4 * width * width)
        tensor = nested(5, integer(1, width) * 2, integer(2, 1), *nested(8, name), *data)
        value = nested(5, *nested(1, b"value"), *tensor, integer(20, 4))
        graph += node(b"Constant", [], name, value) if storage == "constants" else tensor
        graph += node(b"MatMul", [b"x%d" % index, name], b"x%d" % (index + 1), [])
    return [integer(1, 10), *nested(8, integer(2, 20)), *nested(7, *graph)]


def write(path: Path, pieces: Pieces) -> None:
    with path.open("wb") as file:
        for piece in pieces:
            if isinstance(piece, int):
                file.seek(piece, os.SEEK_CUR)
            else:
                file.write(piece)


def main(binary: str) -> int:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "chain.onnx")
        for products in (64, 1024, 4096):
            for storage in ("raw", "lists", "constants"):
                write(path, chain(products, storage))
                child = subprocess.Popen([binary, "run", path, "--cluster", "t4"], stdout=subprocess.DEVNULL)
                _, status, usage = os.wait4(child.pid, 0)
                if status:
                    return 1
                print(f"{products} products, {storage}: {usage.ru_maxrss / 1024:.0f} MiB")
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]))
