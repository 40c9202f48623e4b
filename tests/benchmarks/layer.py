"""The layer against Keras's: python -m tests.benchmarks.layer [passes fit start memory]

oneDNN and the backend are fixed at import, so each setting runs in a process of its own.
"""

import itertools
import json
import math
import os
import resource
import subprocess
import sys
import time
from typing import NamedTuple

import keras
import numpy as np
from keras import layers, ops

from keras_bn import BatchNorm
from tests.benchmarks.timing import geometric_mean, header, race, row, times


class Floor(layers.BatchNormalization):
    """No normalization, only the least memory traffic that one needs: an addition each way."""

    def call(self, x, training=None):
        import tensorflow as tf

        return tf.custom_gradient(lambda x: (x + 1, lambda dy: dy + x))(x)

    @property
    def trainable_weights(self):
        return []


LAYERS = {"keras": layers.BatchNormalization, "ours": BatchNorm}
WITH_FLOOR = LAYERS | {"floor": Floor}
TENSORFLOW = {
    "TensorFlow, oneDNN off": {"KERAS_BACKEND": "tensorflow", "TF_ENABLE_ONEDNN_OPTS": "0"},
    "TensorFlow, oneDNN on": {"KERAS_BACKEND": "tensorflow", "TF_ENABLE_ONEDNN_OPTS": "1"},
}
SETTINGS = TENSORFLOW | {"PyTorch": {"KERAS_BACKEND": "torch"}, "JAX": {"KERAS_BACKEND": "jax"}}


class Case(NamedTuple):
    name: str
    shape: tuple
    axis: int = -1
    dtype: str = "float32"
    free_axes: tuple = ()  # Left unknown in TensorFlow's trace.


# The kernels were tuned on none of these shapes.
CASES = [
    Case("large", (1536, 768)),
    Case("large", (48, 20, 20, 80)),
    Case("large", (24, 600, 144)),
    Case("large", (16, 38, 38, 120)),
    Case("large", (40, 48, 48, 48)),
    Case("large", (4, 12, 40, 40, 72)),
    Case("free batch", (32, 20, 20, 96), free_axes=(0,)),
    Case("free length", (20, 450, 112), free_axes=(0, 1)),
    Case("prime row count", (1, 12011, 96)),
    Case("medium", (28, 11, 11, 56)),
    Case("small", (48, 96)),
    Case("small", (12, 10, 10, 24)),
    Case("small, free batch", (48, 96), free_axes=(0,)),
    Case("few channels", (40, 44, 44, 3)),
    Case("few channels", (56, 52, 52, 1)),
    Case("channels first", (24, 80, 26, 26), axis=1),
    Case("mask", (48, 200, 80)),
    Case("mask", (12, 30, 40)),
    Case("half precision", (40, 22, 22, 88), dtype="mixed_bfloat16"),
    Case("frozen", (48, 20, 20, 80)),
    Case("inference", (48, 20, 20, 80)),
]


def normal(shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype("float32")


def prepared(kind, case):
    """The built layer, x, dy and the options of the call."""
    layer = kind(axis=case.axis, dtype=case.dtype, trainable=case.name != "frozen")
    layer.build(case.shape)
    x, dy = (ops.cast(normal(case.shape, seed), layer.compute_dtype) for seed in (0, 1))
    options = {"training": case.name != "inference"}
    if case.name == "mask":
        options["mask"] = ops.convert_to_tensor(normal(case.shape[:-1]) < 1)
    return layer, x, dy, options


def tensorflow_step(kind, case, jit=False):
    import tensorflow as tf

    layer, x, dy, options = prepared(kind, case)
    shape = [None if i in case.free_axes else n for i, n in enumerate(case.shape)]

    @tf.function(jit_compile=jit, input_signature=[tf.TensorSpec(shape, x.dtype)] * 2)
    def step(x, dy):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = layer(x, **options)
        return y, options["training"] and tape.gradient(y, [x, *layer.trainable_weights], dy)

    return lambda: step(x, dy)


def torch_step(kind, case):
    import torch

    layer, x, dy, options = prepared(kind, case)
    if not options["training"]:
        return torch.no_grad()(lambda: layer(x))
    wanted = [x.requires_grad_(), *(weight.value for weight in layer.trainable_weights)]
    return lambda: torch.autograd.grad(layer(x, **options), wanted, dy)


def jax_step(kind, case):
    import jax

    layer, x, dy, options = prepared(kind, case)
    weights = [v.value for v in layer.trainable_variables]
    state = [v.value for v in layer.non_trainable_variables]

    @jax.jit
    def step(weights, state, x, dy):
        y, pull, state = jax.vjp(
            lambda w, x: layer.stateless_call(w, state, x, **options), weights, x, has_aux=True
        )
        return (y, pull(dy), state) if options["training"] else y

    return lambda: jax.block_until_ready(step(weights, state, x, dy))


class NativeTorch(layers.BatchNormalization):
    """`torch.nn.functional.batch_norm` in a Keras layer, for channels last."""

    def call(self, x, training=None):
        import torch

        weights = (w.value for w in (self.moving_mean, self.moving_variance, self.gamma, self.beta))
        y = torch.nn.functional.batch_norm(x.reshape(-1, x.shape[-1]), *weights, training)
        return y.reshape(x.shape)


def time_passes():
    backend = keras.config.backend()
    step = {"tensorflow": tensorflow_step, "torch": torch_step, "jax": jax_step}[backend]
    results = []
    for case in CASES:
        steps = {name: step(kind, case) for name, kind in LAYERS.items()}
        if backend == "tensorflow" and case.name == "large":
            steps["rival"] = step(LAYERS["keras"], case, jit=True)
            steps["floor"] = step(Floor, case)
        if backend == "torch" and case.name == "large":
            steps["rival"] = step(NativeTorch, case)
        results.append(race(steps, seconds=0.4 * len(steps), rounds=15))
    return results


def passes():
    results = {name: in_new_process(time_passes, setting) for name, setting in SETTINGS.items()}
    header("Forward + backward with updates: speed-up (our ms)", "Case", "Input", *SETTINGS)
    for case, *timings in zip(CASES, *results.values(), strict=True):
        cells = [f"{times(ms['keras'] / ms['ours'])} ({ms['ours']:.2g})" for ms in timings]
        row(case.name, " x ".join(map(str, case.shape)), *cells)
    header(
        "Geometric means of the speed-up; the rival is Keras's layer under XLA, or F.batch_norm",
        *("Where", "Large", "1 to 3 million elements", "Large, over the rival"),
        *("Large, the floor", "Worst case"),
    )
    for name, timings in results.items():
        ratios = {case: ms["keras"] / ms["ours"] for case, ms in zip(CASES, timings, strict=True)}
        large = [case for case in CASES if case.name == "large"]
        over_rival = [ms["rival"] / ms["ours"] for ms in timings if "rival" in ms]
        floor = [ms["keras"] / ms["floor"] for ms in timings if "floor" in ms]
        worst = min(ratios, key=ratios.get)
        row(
            name,
            geometric_mean(ratios[case] for case in large),
            geometric_mean(ratios[case] for case in large if math.prod(case.shape) < 3e6),
            geometric_mean(over_rival) if over_rival else "",
            geometric_mean(floor) if floor else "",
            f"{times(ratios[worst])} ({worst.name})",
        )


def mobile(bn):
    stack = [keras.Input((64, 64, 3)), layers.Conv2D(32, 3, 2, "same", use_bias=False)]
    for filters, stride in [(64, 1), (128, 2), (128, 1), (256, 2), (256, 1)]:
        stack += [bn(), layers.ReLU(6), layers.DepthwiseConv2D(3, stride, "same", use_bias=False)]
        stack += [bn(), layers.ReLU(6), layers.Conv2D(filters, 1, use_bias=False)]
    return [*stack, bn(), layers.ReLU(6), layers.GlobalAveragePooling2D()]


def cnn(bn):
    stack = [keras.Input((32, 32, 3))]
    for filters in (32, 64, 128):
        stack += [layers.Conv2D(filters, 3, padding="same"), bn(), layers.ReLU()]
        stack += [layers.MaxPooling2D()]
    return [*stack, layers.Flatten()]


def mlp(bn):
    return [keras.Input((784,)), layers.Dense(512, "relu"), bn(), layers.Dense(256, "relu"), bn()]


NETWORKS = {"MobileNet-style": (mobile, 6), "CNN": (cnn, 6), "MLP": (mlp, 100)}


def training(network, bn, batch_sizes):
    """A function that runs `fit` on batches of those sizes."""
    import tensorflow as tf

    model = keras.Sequential([*NETWORKS[network][0](WITH_FLOOR[bn]), layers.Dense(10, "softmax")])
    model.compile("sgd", "sparse_categorical_crossentropy")
    x = tf.constant(normal((max(batch_sizes), *model.input_shape[1:])))
    data = tf.data.Dataset.from_tensor_slices(batch_sizes).map(lambda n: (x[:n], tf.range(n) % 10))
    # With tf.data's autotuning, whole runs took 0.64, 1.28, 5.12 or 10.24 s: its timer's periods.
    options = tf.data.Options()
    options.autotune.enabled = False
    data = data.with_options(options)
    return lambda: model.fit(data, verbose=0, shuffle=False)


def time_fit():
    runs = {network: (network, [64] * steps) for network, (_, steps) in NETWORKS.items()}
    runs["MobileNet-style, batches of 59 to 70"] = ("MobileNet-style", [*range(59, 71)])
    results = {}
    for name, (network, sizes) in runs.items():
        ms = race({bn: training(network, bn, sizes) for bn in WITH_FLOOR}, 3.0, rounds=9)
        results[name] = {bn: ms[bn] / len(sizes) for bn in ms}
    return results


def fit():
    columns = ("Where", "Network", "Keras", "Ours", "Speed-up", "The floor")
    header("One `fit` step, at batch 64 unless named, ms", *columns)
    for name, setting in TENSORFLOW.items():
        for network, ms in in_new_process(time_fit, setting).items():
            ratios = (times(ms["keras"] / ms[bn]) for bn in ("ours", "floor"))
            row(name, network, ms["keras"], ms["ours"], *ratios)


SHORT_RUNS = {"batch 64": [64] * 40, "batches of 41 to 80": [*range(41, 81)]}


def time_start(run, bn):
    training("MLP", "keras", [64])()  # TensorFlow's own start is neither layer's cost.
    train = training("MobileNet-style", bn, SHORT_RUNS[run])
    began = time.perf_counter()
    train()
    return time.perf_counter() - began


def start():
    """Each run has a new process, so that nothing is traced or compiled yet."""
    title = "The first 40 steps of the MobileNet-style network, with tracing and compiling, s"
    header(title, "Where", "Run", "Keras", "Ours", "Speed-up")
    for (name, setting), run in itertools.product(TENSORFLOW.items(), SHORT_RUNS):
        turns = [[in_new_process(time_start, setting, run, bn) for bn in LAYERS] for _ in range(3)]
        theirs, ours = map(float, np.median(turns, 0))
        row(name, run, theirs, ours, times(theirs / ours))


def peak_megabytes(bn):
    training("MobileNet-style", bn, [256] * 2)()
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024


def memory():
    header("Peak memory of the MobileNet-style `fit` at batch 256, MB", "Where", "Keras", "Ours")
    for name, setting in TENSORFLOW.items():
        row(name, *(in_new_process(peak_megabytes, setting, bn) for bn in LAYERS))


def in_new_process(function, setting, *arguments):
    command = [sys.executable, "-m", "tests.benchmarks.layer", "--child", function.__name__]
    return json.loads(subprocess.check_output([*command, *arguments], env=os.environ | setting))


if __name__ == "__main__":
    if sys.argv[1:2] == ["--child"]:
        print(json.dumps(globals()[sys.argv[2]](*sys.argv[3:])))
    else:
        for part in sys.argv[1:] or ["passes", "fit", "start", "memory"]:
            globals()[part]()
