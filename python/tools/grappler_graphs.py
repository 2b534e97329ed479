"""The graphs that grappler_parity.py compares: frozen Keras models, and graphs built for a TensorFlow 1 session."""

import random
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import keras
import tensorflow as tf
from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2

v1, layers = tf.compat.v1, keras.layers
BATCH = 4
# A constant of more bytes holds weights, on which no shape depends.
MOST_KEPT_BYTES = 256


@dataclass
class Built:
    graph: Any
    """A GraphDef with `_output_shapes`."""
    fetches: list[str]
    flops: int | None = None
    """Of its products, where loops or branches make that differ from the sum over the nodes."""
    twin: "Built | None" = None
    """The same at batch 1, if the batch is open."""


def frozen(make: Callable[[], Any], batch: int | None = BATCH) -> Built:
    return freeze(model := make(), batch, None if batch else freeze(model, 1))


def freeze(model: Any, batch: int | None, twin: Built | None = None) -> Built:
    specs = [tf.TensorSpec((batch, *tensor.shape[1:]), tensor.dtype) for tensor in model.inputs]
    traced = tf.function(lambda *inputs: model(list(inputs) if len(inputs) > 1 else inputs[0]), autograph=False)
    function = convert_variables_to_constants_v2(traced.get_concrete_function(*specs))
    graph = function.graph.as_graph_def(add_shapes=True)
    for tensor in (node.attr["value"].tensor for node in graph.node if node.op == "Const"):
        if tensor.dtype == tf.float32 and len(tensor.tensor_content) > MOST_KEPT_BYTES:
            tensor.ClearField("tensor_content")
    return Built(graph, [output.op.name for output in function.outputs], twin=twin)


def application(name: str, size: int, batch: int | None = BATCH) -> Built:
    return frozen(lambda: getattr(keras.applications, name)(weights=None, input_shape=(size, size, 3)), batch)


def session_graph(make: Callable[[], list[Any]], frames: bool = False, flops: int | None = None) -> Built:
    """`frames` asks for TensorFlow 1's Switch and Merge instead of If and While."""
    (v1.disable_control_flow_v2 if frames else v1.enable_control_flow_v2)()
    with tf.Graph().as_default() as graph:
        fetches = [fetch.name.split(":")[0] for fetch in make()]
    v1.enable_control_flow_v2()
    return Built(graph.as_graph_def(add_shapes=True), fetches, flops)


def unet() -> Any:
    x = image = keras.Input((96, 96, 3))
    skips = []
    for width in (16, 32, 64):
        x = layers.LeakyReLU()(layers.GroupNormalization(4)(layers.Conv2D(width, 3, padding="same")(x)))
        skips.append(x)
        x = layers.MaxPooling2D()(x)
    x = layers.Conv2D(64, 3, padding="same", dilation_rate=2, activation="elu")(x)
    x = layers.SeparableConv2D(64, 3, padding="same", dilation_rate=3, activation="mish")(x)
    for skip, size in zip(skips[::-1], (2, 3, 4), strict=True):
        x = layers.Conv2DTranspose(skip.shape[-1], size, strides=2, padding="same")(x)
        x = layers.Conv2D(skip.shape[-1], 3, padding="same")(layers.Concatenate()([x, skip]))
    x = layers.UpSampling2D(interpolation="bilinear")(layers.Cropping2D(8)(layers.PReLU()(x)))
    return keras.Model(image, layers.Conv2D(1, 1, activation="sigmoid")(layers.UpSampling2D()(x)))


def decoder() -> Any:
    words = keras.Input((48,), dtype="int32")
    x = layers.Embedding(2000, 128)(words)
    for attention in (layers.MultiHeadAttention(4, 32), layers.GroupQueryAttention(32, 4, 2)):
        normed = layers.LayerNormalization()(x)
        x = x + attention(normed, normed, use_causal_mask=True)
        widened = layers.EinsumDense("abc,cd->abd", (48, 512), "gelu", "d")(layers.RMSNormalization()(x))
        x = x + layers.Dense(128)(widened)
    return keras.Model(words, layers.Dense(2000, activation="log_softmax")(x))


def recommender() -> Any:
    ids = [keras.Input((count,), dtype="int64") for count in (1, 1, 20)]
    features = keras.Input((13,))
    vectors = [layers.GlobalAveragePooling1D()(layers.Embedding(5000, 32)(each)) for each in ids]
    vectors.append(layers.Dense(32, activation="selu")(layers.BatchNormalization()(features)))
    stacked = keras.ops.stack(vectors, axis=1)
    pairs = layers.Flatten()(layers.Dot(2)([stacked, stacked]))
    x = layers.Concatenate()([pairs, layers.Dot(1, normalize=True)(vectors[:2]), *vectors])
    return keras.Model([*ids, features], layers.Dense(1, activation="sigmoid")(layers.Dense(256, "softplus")(x)))


def recurrent(unroll: bool) -> Any:
    frames = keras.Input((16, 40))
    x = layers.AveragePooling1D(2)(layers.Conv1D(48, 3, padding="causal")(frames))
    x = layers.Bidirectional(layers.LSTM(64, return_sequences=True, unroll=unroll))(x)
    return keras.Model(frames, layers.Dense(10, activation="softmax")(layers.GRU(32, unroll=unroll)(x)))


def weight(*shape: int, resource: bool = True) -> Any:
    return v1.Variable(tf.random.truncated_normal(shape), use_resource=resource)


def classified(logits: Any) -> Any:
    labels = v1.placeholder(tf.int32, logits.shape[:-1])
    return tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(labels, logits))


def train_convolutions(resource: bool, layout: str) -> list[Any]:
    new = partial(weight, resource=resource)
    x = v1.placeholder(tf.float32, (8, 32, 32, 16) if layout == "NHWC" else (8, 16, 32, 32))
    updates = []
    for stride in (1, 2):
        y = tf.nn.conv2d(x, new(3, 3, 16, 16), stride, "SAME", layout)
        y, mean, _ = v1.nn.fused_batch_norm(y, new(16), new(16), data_format=layout)
        average = new(16)
        updates.append(v1.assign_sub(average, 0.1 * (average - mean)))
        y = tf.nn.depthwise_conv2d(tf.nn.relu6(y), new(3, 3, 16, 1), [1, 1, 1, 1], "SAME", layout)
        y = tf.nn.bias_add(y, new(16), layout)
        x = tf.nn.dropout(tf.nn.leaky_relu(y + tf.nn.avg_pool2d(x, 3, stride, "SAME", layout)), 0.2)
    x = tf.nn.max_pool2d(x, 3, 2, "VALID", layout)
    x = tf.concat([tf.reshape(x, (8, -1)), tf.reduce_mean(x, (1, 2) if layout == "NHWC" else (2, 3))], 1)
    dense = new(x.shape[1], 10)
    loss = classified(tf.matmul(x, dense)) + 1e-4 * tf.nn.l2_loss(dense)
    with tf.control_dependencies(updates):
        return [v1.train.AdamOptimizer().minimize(loss, v1.train.get_or_create_global_step())]


def train_attention() -> list[Any]:
    def norm(x: Any) -> Any:
        mean, variance = tf.nn.moments(x, -1, keepdims=True)
        return tf.nn.batch_normalization(x, mean, variance, weight(64), weight(64), 1e-5)

    x = tf.nn.embedding_lookup(weight(1000, 64), v1.placeholder(tf.int32, (BATCH, 32))) + weight(64, 64)[:32]
    for _ in range(2):
        q, k, v = tf.unstack(tf.einsum("btd,dphk->pbhtk", norm(x), weight(64, 3, 4, 16)))
        scores = tf.matmul(q, k, transpose_b=True) / 4 - 1e9 * (1 - tf.linalg.band_part(tf.ones((32, 32)), -1, 0))
        mixed = tf.transpose(tf.nn.dropout(tf.nn.softmax(scores), 0.1) @ v, (0, 2, 1, 3))
        x += tf.tensordot(mixed, weight(4, 16, 64), 2)
        gate, value = tf.split(norm(x) @ weight(64, 256), 2, -1)
        x += (tf.nn.gelu(gate, approximate=True) * value) @ weight(128, 64)
    variables = v1.trainable_variables()
    clipped, _ = tf.clip_by_global_norm(tf.gradients(classified(x @ weight(64, 1000)), variables), 1.0)
    return [v1.train.AdamOptimizer().apply_gradients(zip(clipped, variables, strict=True))]


def train_autoencoder() -> list[Any]:
    image = v1.placeholder(tf.float32, (BATCH, 28, 28, 1))
    x = tf.nn.conv2d(tf.pad(image, [[0, 0], [1, 1], [1, 1], [0, 0]], "REFLECT"), weight(4, 4, 1, 8), 2, "VALID")
    x = tf.nn.conv2d(tf.nn.lrn(tf.nn.elu(x)), weight(3, 3, 8, 8), 1, [[0, 0], [2, 2], [2, 2], [0, 0]], dilations=2)
    mean, spread = tf.split(tf.reshape(x, (BATCH, -1)) @ weight(1568, 40), [20, 20], 1)
    x = tf.tanh((mean + tf.exp(spread) * tf.random.normal((BATCH, 20))) @ weight(20, 784))
    x = tf.image.resize(tf.reshape(x, (BATCH, 7, 7, 16)), (14, 14))
    x = tf.nn.conv2d_transpose(x, weight(3, 3, 1, 16), image.shape, 2)
    loss = tf.reduce_sum(tf.nn.sigmoid_cross_entropy_with_logits(image, x)) + tf.reduce_max(tf.abs(spread))
    return [v1.train.RMSPropOptimizer(0.01).minimize(loss), loss]


def train_towers() -> list[Any]:
    """Weights on the host, and a half of the batch on each of two GPUs."""
    with tf.device("/cpu:0"):
        table, first, second = weight(1000, 64), weight(64, 256), weight(256, 10, resource=False)
        halves = tf.split(tf.gather(table, v1.placeholder(tf.int32, (64,))), 2)
    losses = []
    for index, half in enumerate(halves):
        with tf.device(f"/gpu:{index}"):
            losses.append(classified(tf.nn.relu(half @ first) @ second))
    with tf.device("/cpu:0"):
        optimizer = v1.train.MomentumOptimizer(0.1, 0.9)
        return [optimizer.minimize(tf.add_n(losses), colocate_gradients_with_ops=True)]


def two_stages() -> list[Any]:
    """Three micro-batches, which cross from the host to a GPU and back."""
    filters = [weight(3, 3, 8, 8) for _ in range(4)]
    results: list[Any] = []
    for x in tf.split(v1.placeholder(tf.float32, (6, 32, 32, 8)), 3):
        for device, kernel in zip(("/cpu:0", "/gpu:0", "/gpu:0", "/cpu:0"), filters, strict=True):
            with tf.device(device), tf.control_dependencies(results[-1:] if device == "/gpu:0" else []):
                x = x + tf.nn.relu(tf.nn.conv2d(x, kernel, 1, "SAME"))
        results.append(x)
    return [tf.math.top_k(tf.reshape(tf.concat(results, 0), (6, -1)), 5).values]


def control_flow() -> list[Any]:
    """Five trips of three, then a branch on a constant: 16 products of 32 x 64 x 64."""
    x, w = v1.placeholder(tf.float32, (32, 64)), weight(64, 64)

    def outer(index: Any, state: Any, history: Any) -> tuple[Any, Any, Any]:
        _, state = tf.while_loop(lambda at, _: at < 3, lambda at, h: (at + 1, tf.tanh(h @ w)), (0, state))
        state = tf.cond(tf.reduce_sum(state) > 0, lambda: tf.nn.relu(state), lambda: -state)
        return index + 1, state, history.write(index, state)

    _, x, history = tf.while_loop(lambda index, *_: index < 5, outer, (0, x, tf.TensorArray(tf.float32, 5)))
    return [tf.cond(tf.constant(True), lambda: x @ w, lambda: tf.exp(x)) + tf.reduce_mean(history.stack(), 0)]


def train_loop() -> list[Any]:
    """Six trips, each of one product forward and two backward: 18 of 32 x 64 x 64."""
    steps, w = v1.placeholder(tf.float32, (6, 32, 64)), weight(64, 64)
    states = tf.scan(lambda state, step: tf.tanh(state @ w + step), steps, tf.zeros((32, 64)))
    return [v1.train.AdagradOptimizer(0.1).minimize(tf.reduce_sum(tf.square(states)))]


def train_nested_loops() -> list[Any]:
    """Six trips of two, each of three products, for an open batch. The inputs and the first state are learned too."""
    steps = tf.gather(weight(100, 64), v1.placeholder(tf.int32, (6, None)))
    w, first = weight(64, 64), tf.tile(weight(1, 64), (tf.shape(steps)[1], 1))

    def cell(state: Any, step: Any) -> Any:
        state = tf.while_loop(lambda at, _: at < 2, lambda at, h: (at + 1, tf.tanh(h @ w + step)), (0, state))[1]
        return tf.cond(tf.reduce_sum(state) > 0, lambda: state * step, lambda: state - step)

    return [v1.train.GradientDescentOptimizer(0.1).minimize(tf.reduce_mean(tf.scan(cell, steps, first)))]


def odd_ops() -> list[Any]:
    """Ops that Grappler has a formula for, at seeded sizes that models seldom have."""
    raw, pick = tf.raw_ops, random.Random(0).choice
    results: list[Any] = []

    def given(*shape: int, dtype: Any = tf.float32) -> Any:
        return v1.placeholder(dtype, shape)

    for _ in range(40):
        n, c, m, k = (pick((1, 2, 3, 8)) for _ in range(4))
        h, w, layout, padding = pick((9, 16)), pick((7, 12)), pick(("NHWC", "NCHW")), pick(("SAME", "VALID"))
        window, strides = [[pick((1, 2, 3)), pick((1, 2, 3))] for _ in range(2)]
        dtype = pick((tf.float32, tf.float16, tf.bfloat16, tf.float64))
        x = given(*((n, h, w, c) if layout == "NHWC" else (n, c, h, w)), dtype=dtype)
        kernel, image, cube = given(*window, c, m, dtype=dtype), given(n, h, w, c), given(n, c, m)
        square = [1, strides[0], strides[0], 1] if layout == "NHWC" else [1, 1, strides[0], strides[0]]
        differentiated = [
            tf.nn.conv2d(x, kernel, strides, padding, layout),
            tf.nn.depthwise_conv2d(x, kernel, square, padding, layout),
            tf.nn.max_pool2d(x, window, strides, padding, layout),
            tf.nn.avg_pool2d(x, window, strides, padding, layout),
        ]
        for y in differentiated:
            results += [
                y,
                *(each for each in tf.gradients(y, [x, kernel], given(*y.shape, dtype=dtype)) if each is not None),
            ]
        scale, ids = given(c), given(k, 2, dtype=tf.int64)
        statistics = {"scale": scale, "offset": scale, "mean": scale, "variance": scale}
        results += [
            raw.FusedBatchNorm(x=image, **statistics, is_training=pick((True, False))).y,
            pick((tf.reduce_sum, tf.reduce_max, tf.reduce_prod))(
                cube, pick(([0], [0, 1], [0, 1, 2])), pick((True, False))
            ),
            v1.where(given(n, dtype=tf.bool), cube, cube),
            tf.where(given(c, 1, dtype=tf.bool), cube, given(m)),
            tf.add_n([cube] * (k + 1)),
            tf.argmax(cube, 1),
            tf.nn.softmax(cube),
            tf.nn.bias_add(given(n, c, h, 1), scale, "NCHW"),
            raw.BatchMatMulV2(x=given(k, 1, m, h), y=cube[:, :1] * given(n, w, m), adj_x=True, adj_y=True),
            raw.BatchMatMulV3(x=cube, y=given(m, k), Tout=tf.float32),
            tf.einsum(pick(("abc,cd->abd", "abc,cd->dba", "abc,cd->ad")), cube, given(m, k)),
            tf.gather(cube, ids, axis=pick((0, 1, 2))),
            tf.gather_nd(cube, ids),
            tf.slice(image, (0, 1, 2, 0), (-1, 3, 4, c)),
            image[..., ::-2, None, 0],
            tf.image.crop_and_resize(
                image, given(k, 4), given(k, dtype=tf.int32), window, pick(("bilinear", "nearest"))
            ),
            v1.image.resize_bilinear(image, (h + m, 5), half_pixel_centers=pick((True, False))),
            v1.scatter_add(weight(h, m, resource=False), ids, given(k, 2, m)),
            weight(c).assign_add(scale),
            tf.one_hot(ids, h),
            tf.cumsum(cube, 1),
            tf.cast(cube, pick((tf.int8, tf.bool, tf.complex64))),
        ]
    return results


PRODUCT = 2 * 32 * 64 * 64
# The convolution, 8 steps of two LSTMs and of a GRU, and the classifier.
RECURRENT = 2 * BATCH * (16 * 3 * 40 * 48 + 8 * (2 * (48 + 64) * 4 * 64 + (128 + 32) * 3 * 32) + 32 * 10)

GRAPHS: dict[str, Callable[[], Built]] = {
    "densenet121": partial(application, "DenseNet121", 64),
    "efficientnet_b0": partial(application, "EfficientNetB0", 96),
    "mobilenet_v3": partial(application, "MobileNetV3Small", 96),
    "nasnet_mobile": partial(application, "NASNetMobile", 64),
    "xception": partial(application, "Xception", 99),
    "convnext_tiny": partial(application, "ConvNeXtTiny", 64),
    "vgg16": partial(application, "VGG16", 32),
    "efficientnet_v2_open_batch": partial(application, "EfficientNetV2B0", 96, None),
    "unet": partial(frozen, unet),
    "decoder": partial(frozen, decoder),
    "decoder_open_batch": partial(frozen, decoder, None),
    "recommender": partial(frozen, recommender),
    "recurrent_unrolled": partial(frozen, partial(recurrent, True)),
    "recurrent_loops": lambda: replace(frozen(partial(recurrent, False)), flops=RECURRENT),
    "train_convolutions": partial(session_graph, partial(train_convolutions, True, "NHWC")),
    "train_convolutions_refs": partial(session_graph, partial(train_convolutions, False, "NCHW")),
    "train_attention": partial(session_graph, train_attention),
    "train_autoencoder": partial(session_graph, train_autoencoder),
    "train_towers": partial(session_graph, train_towers),
    "two_stages": partial(session_graph, two_stages),
    "odd_ops": partial(session_graph, odd_ops),
    "control_flow_v1": partial(session_graph, control_flow, True, 16 * PRODUCT),
    "control_flow_v2": partial(session_graph, control_flow, False, 16 * PRODUCT),
    "train_loop_v1": partial(session_graph, train_loop, True, 18 * PRODUCT),
    "train_loop_v2": partial(session_graph, train_loop, False, 18 * PRODUCT),
    "train_nested_loops_v1": partial(session_graph, train_nested_loops, True, 36 * PRODUCT // 32),
    "train_nested_loops_v2": partial(session_graph, train_nested_loops, False, 36 * PRODUCT // 32),
}
