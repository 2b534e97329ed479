"""Convert small TensorFlow programs to TFLite, and compare dryfit's shapes with those of the real interpreter.

Each file is read at a batch of 1 and of 3, and every tensor that the main graph computes is compared.

    python python/tools/tflite_zoo.py --bin target/release/dryfit --out /tmp/zoo [NAME ...]

The `fixture_` files are those of datasets/fixtures, where they lack that prefix.
"""

import argparse
import json
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf

# The shape of the input after its batch axis, and the program.
Case = tuple[tuple[int, ...], Callable[[Any], Any]]
IMAGE = (12, 10, 4)


def weights(*shape: int) -> Any:
    return tf.constant(np.random.default_rng(0).normal(size=shape), tf.float32)


def windows(x: Any) -> Any:
    size = tf.stack([tf.shape(x)[0], 24, 20, 5])
    return [
        tf.nn.conv2d(x, weights(3, 2, 4, 6), [1, 2, 1, 1], "VALID"),
        tf.nn.conv2d(x, weights(3, 3, 2, 6), 1, "SAME"),
        tf.nn.conv2d(x, weights(3, 2, 4, 6), 1, "VALID", dilations=[1, 3, 2, 1]),
        tf.nn.depthwise_conv2d(x, weights(2, 3, 4, 2), [1, 2, 2, 1], "SAME"),
        tf.nn.conv2d_transpose(x, weights(3, 3, 5, 4), size, 2),
        tf.nn.conv3d(x[..., None], weights(3, 2, 1, 1, 2), [1, 3, 2, 1, 1], "VALID"),
        tf.nn.max_pool2d(x, [3, 2], [2, 1], "VALID"),
        tf.nn.avg_pool2d(x, [2, 3], [1, 3], "SAME"),
        tf.image.resize(x, [7, 21]),
        tf.image.resize(x, [24, 20], "nearest"),
        tf.nn.local_response_normalization(x),
    ]


def layouts(x: Any) -> Any:
    blocks = tf.space_to_batch(x, [2, 2], [[0, 0], [1, 1]])
    return [
        tf.reshape(x, [tf.shape(x)[0], -1]),
        tf.transpose(x, [0, 3, 1, 2]),
        tf.concat([x, x[:, ::2]], 1),
        tf.stack([x, -x], 2),
        *tf.unstack(x, axis=3),
        *tf.split(x, 2, 1),
        *tf.split(x, [3, -1], 2),
        x[:, -1, None, ..., 1:3],
        tf.slice(x, [0, 1, 0, 0], [-1, 5, -1, 2]),
        tf.pad(x, [[0, 0], [1, 2], [0, 1], [0, 0]], "REFLECT"),
        tf.pad(x, [[0, 0], [1, 2], [0, 1], [0, 0]], constant_values=1),
        tf.tile(x, [1, 2, 1, 3]),
        tf.reverse(x, [1]),
        tf.nn.space_to_depth(x, 2),
        tf.nn.depth_to_space(x, 2),
        tf.batch_to_space(tf.abs(blocks), [2, 2], [[1, 0], [0, 0]]),
        tf.zeros_like(x) + tf.fill(tf.shape(x), x[0, 0, 0, 0]),
        tf.broadcast_to(x[:, :1], tf.shape(x)),
        tf.range(tf.shape(x)[0]),
    ]


def arithmetic(x: Any) -> Any:
    unary = [tf.nn.relu6, tf.nn.elu, tf.nn.gelu, tf.nn.leaky_relu, tf.nn.softmax, tf.nn.log_softmax, tf.sigmoid]
    unary += [tf.tanh, tf.exp, tf.sin, tf.floor, tf.round, tf.sign, tf.square, tf.math.rsqrt, tf.cumsum]
    binary = [tf.maximum, tf.divide, tf.pow, tf.math.squared_difference, tf.math.floormod, tf.less]
    reductions = [tf.reduce_sum, tf.reduce_mean, tf.reduce_max, tf.reduce_prod]
    return [
        *(function(x) for function in unary),
        *(function(x, weights(4)) for function in binary),
        *(function(x, [1, -1], keepdims=index % 2 == 0) for index, function in enumerate(reductions)),
        tf.where(x > 0, x, weights(10, 1)),
        tf.reduce_any(x > 1, 1),
        tf.math.l2_normalize(x, -1),
        tf.matmul(x, x, transpose_a=True),
        tf.matmul(x, weights(4, 7)),
        tf.signal.rfft2d(x, [8, 4]),
    ]


def indexing(x: Any) -> Any:
    best = tf.argmax(x, -1, tf.int32)
    return [
        tf.gather(weights(4, 6), best),
        tf.gather(x, best[..., None], axis=3, batch_dims=3),
        tf.gather_nd(weights(4, 4, 3), best[..., :2]),
        tf.one_hot(best, 5, axis=1),
        *tf.math.top_k(x, 2),
        tf.math.unsorted_segment_sum(x, best, 4),
        tf.linalg.diag(x),
        tf.cast(x, tf.int64),
    ]


def control(x: Any) -> Any:
    """Five products in a loop, then a branch with one more on its costlier side."""
    _, x = tf.while_loop(lambda i, _: i < 5, lambda i, x: (i + 1, tf.tanh(x @ weights(8, 8))), (0, x))
    return tf.cond(tf.reduce_sum(x) > 0, lambda: -x, lambda: x @ (2 * weights(8, 8)))


def streaming() -> Callable[[Any], Any]:
    """Keeps the last four rows in a variable."""
    rows = tf.Variable(tf.zeros([4, 8]))

    def step(x: Any) -> Any:
        recent = tf.concat([rows[1:], x[:1]], 0)
        rows.assign(recent)
        return x + tf.reduce_sum(recent, 0)

    return step


def application(name: str, **options: Any) -> Case:
    return (64, 64, 3), getattr(keras.applications, name)(weights=None, input_shape=(64, 64, 3), **options)


def encoder() -> Case:
    x = keras.Input((6, 16))
    y = keras.layers.LayerNormalization()(x + keras.layers.MultiHeadAttention(2, 8)(x, x))
    return (6, 16), keras.Model(x, keras.layers.Conv1D(4, 3)(keras.layers.Dense(16, "gelu")(y)))


CASES: dict[str, Callable[[], Case]] = {
    "windows": lambda: (IMAGE, windows),
    "layouts": lambda: (IMAGE, layouts),
    "arithmetic": lambda: (IMAGE, arithmetic),
    "indexing": lambda: (IMAGE, indexing),
    "encoder": encoder,
    "mobilenet_v3": lambda: application("MobileNetV3Small"),
    "efficientnet": lambda: application("EfficientNetB0"),
    "fixture_cnn": lambda: (
        (8, 8, 2),
        lambda x: tf.reshape(tf.nn.conv2d(x, weights(3, 3, 2, 4), 2, "SAME"), [-1, 64]) @ weights(64, 3),
    ),
    "fixture_control": lambda: ((8,), control),
    "fixture_streaming": lambda: ((8,), streaming()),
}


def convert(case: Case, folder: Path) -> bytes:
    shape, program = case
    module = tf.Module()
    module.serve = tf.function(lambda x: program(x), input_signature=[tf.TensorSpec((None, *shape), name="x")])
    traced = module.serve.get_concrete_function()
    if isinstance(program, keras.Model):
        program.export(folder, verbose=False)
        return bytes(tf.lite.TFLiteConverter.from_saved_model(str(folder)).convert())
    module.state = list(traced.variables)
    return bytes(tf.lite.TFLiteConverter.from_concrete_functions([traced], module).convert())


def real_shapes(path: Path, batch: int) -> dict[str, list[int]]:
    interpreter = tf.lite.Interpreter(str(path), experimental_preserve_all_tensors=True)
    (source,) = interpreter.get_input_details()
    interpreter.resize_tensor_input(source["index"], [batch, *source["shape"][1:]])
    interpreter.allocate_tensors()
    interpreter.set_tensor(source["index"], np.ones([batch, *source["shape"][1:]], source["dtype"]))
    interpreter.invoke()
    # The interpreter has no public list of its operators.
    operators = interpreter._get_ops_details()
    computed = {index for op in operators for index in op["outputs"]}
    # dryfit gives a handle the shape of its variable.
    computed -= {op["inputs"][0] for op in operators if op["op_name"].endswith("_VARIABLE")}
    return {each["name"]: list(each["shape"]) for each in interpreter.get_tensor_details() if each["index"] in computed}


def faults(binary: str, path: Path, batch: int) -> tuple[int, list[str]]:
    command = [binary, "inspect", str(path), "--batch", str(batch), "--tensors", "--json"]
    outcome = subprocess.run(command, capture_output=True, text=True, check=False)
    if outcome.returncode:
        return 0, [f"exit {outcome.returncode}: {outcome.stderr.strip()}"]
    report, real = json.loads(outcome.stdout), real_shapes(path, batch)
    found = [f"guessed {guess['subject']}" for guess in report["guesses"] if "branch" not in guess["message"]]
    wrong = [name for name, shape in real.items() if report["tensors"].get(name, {}).get("shape") != shape]
    return len(real), found + [f"{name} is not {real[name]}" for name in wrong]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"default: all of {', '.join(CASES)}")
    parser.add_argument("--bin", default="dryfit")
    parser.add_argument("--out", type=Path, required=True, help="a folder for the files, which later runs reuse")
    options = parser.parse_args()
    options.out.mkdir(parents=True, exist_ok=True)
    tensors = failures = 0
    for name in options.names or CASES:
        path = options.out / f"{name}.tflite"
        if not path.exists():
            path.write_bytes(convert(CASES[name](), options.out / name))
        for batch in (1, 3):
            count, found = faults(options.bin, path, batch)
            tensors, failures = tensors + count, failures + len(found)
            print(f"{name} at a batch of {batch}: {'; '.join(found) or f'{count} shapes agree'}", flush=True)
    print(f"{tensors} shapes compared, {failures} faults")
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
