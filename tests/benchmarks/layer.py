"""The layer against Keras's: python -m tests.benchmarks.layer [kernel fit memory backends]"""

import os
import resource
import subprocess
import sys

import keras
import numpy as np
from keras import layers

from keras_bn import BatchNorm
from tests.benchmarks.timing import geometric_mean, header, race, row, times

LAYERS = {"keras": layers.BatchNormalization, "ours": BatchNorm}
LARGE = [
    (1024, 1024),
    (8192, 512),
    (64, 256, 128),
    (32, 1000, 96),
    (64, 28, 28, 32),
    (32, 56, 56, 64),
    (32, 14, 14, 512),
    (8, 16, 32, 32, 32),
]
OTHERS = [
    ("small", (32, 64), -1, True),
    ("small", (64, 512), -1, True),
    ("small", (16, 8, 8, 32), -1, True),
    ("few channels", (64, 32, 32, 3), -1, True),
    ("few channels", (64, 64, 64, 1), -1, True),
    ("channels first", (32, 64, 28, 28), 1, True),
    ("channels first", (8, 16, 8, 8), 1, True),
    ("inference", (64, 512), -1, False),
    ("inference", (32, 56, 56, 64), -1, False),
]


def normal(shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype("float32")


def label(shape):
    return " x ".join(map(str, shape))


def tensorflow_step(layer, shape, training=True, jit=False):
    import tensorflow as tf

    layer.build(shape)
    x, dy = tf.constant(normal(shape)), tf.constant(normal(shape, 1))

    @tf.function(jit_compile=jit)
    def step(x, dy):
        if not training:
            return layer(x)
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = layer(x, training=True)
        return y, tape.gradient(y, [x, *layer.trainable_weights], dy)

    return lambda: step(x, dy)


def torch_step(layer, shape):
    import torch

    layer.build(shape)
    x, dy = torch.tensor(normal(shape), requires_grad=True), torch.tensor(normal(shape, 1))
    wanted = [x, *(weight.value for weight in layer.trainable_weights)]
    return lambda: torch.autograd.grad(layer(x, training=True), wanted, dy)


def jax_step(layer, shape):
    import jax

    layer.build(shape)
    weights = [v.value for v in layer.trainable_variables]
    state = [v.value for v in layer.non_trainable_variables]

    @jax.jit
    def step(weights, state, x, dy):
        y, pull, state = jax.vjp(
            lambda w, x: layer.stateless_call(w, state, x, training=True), weights, x, has_aux=True
        )
        return y, pull(dy), state

    x, dy = jax.numpy.asarray(normal(shape)), jax.numpy.asarray(normal(shape, 1))
    return lambda: jax.block_until_ready(step(weights, state, x, dy))


def native_step(shape, axis, training):
    """PyTorch's own kernel, on the same memory layout."""
    import torch

    x, dy = (torch.tensor(normal(shape, seed)) for seed in (0, 1))
    if axis == -1:
        x, dy = (t.reshape(-1, shape[-1]) for t in (x, dy))
    mean, variance, gamma, beta = (torch.ones(shape[axis]) for _ in range(4))
    wanted = [t.requires_grad_(training) for t in (x, gamma, beta)]

    def step():
        y = torch.nn.functional.batch_norm(x, mean, variance, gamma, beta, training)
        return torch.autograd.grad(y, wanted, dy) if training else y

    return step


def kernel():
    header(
        "Forward + backward with updates, ms",
        *("Case", "Input", "Keras", "Ours", "Speed-up", "Keras + XLA", "PyTorch native"),
    )
    ratios = []
    for case, shape, axis, training in [("large", s, -1, True) for s in LARGE] + OTHERS:
        steps = {k: tensorflow_step(bn(axis=axis), shape, training) for k, bn in LAYERS.items()}
        steps["xla"] = tensorflow_step(LAYERS["keras"](axis=axis), shape, training, jit=True)
        steps["torch"] = native_step(shape, axis, training)
        ms = race(steps)
        ratios += [ms["keras"] / ms["ours"]] * (case == "large")
        ratio = times(ms["keras"] / ms["ours"])
        row(case, label(shape), ms["keras"], ms["ours"], ratio, ms["xla"], ms["torch"])
    row("large", "geometric mean", "", "", geometric_mean(ratios), "", "")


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


NETWORKS = {"MobileNet-style": (mobile, 8), "CNN": (cnn, 8), "MLP": (mlp, 200)}


def epoch(network, bn, batch=64):
    make, steps = NETWORKS[network]
    model = keras.Sequential([*make(LAYERS[bn]), layers.Dense(10, "softmax")])
    model.compile("sgd", "sparse_categorical_crossentropy")
    x = normal((batch * steps, *model.input_shape[1:]))
    y = np.arange(len(x)) % 10
    return lambda: model.fit(x, y, batch_size=batch, verbose=0)


def fit():
    header("One `fit` step at batch 64, ms", "Network", "Keras", "Ours", "Speed-up")
    for network, (_, steps) in NETWORKS.items():
        ms = race({bn: epoch(network, bn) for bn in LAYERS}, rounds=7)
        row(network, ms["keras"] / steps, ms["ours"] / steps, times(ms["keras"] / ms["ours"]))


def in_new_process(*arguments, **environment):
    command = [sys.executable, "-m", "tests.benchmarks.layer", "--child", *arguments]
    return subprocess.check_output(command, env=os.environ | environment, text=True).strip()


def peak(network, bn):
    epoch(network, bn, batch=256)()
    print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024)


def memory():
    header("Peak resident memory of `fit` at batch 256, MB", "Network", "Keras", "Ours")
    for network in NETWORKS:
        row(network, *(in_new_process("peak", network, bn) for bn in LAYERS))


def backend_rows():
    backend = keras.config.backend()
    step = {"jax": jax_step, "torch": torch_step}[backend]
    for shape in [(64, 512), (1024, 1024), (64, 28, 28, 32), (32, 56, 56, 64)]:
        ms = race({name: step(bn(), shape) for name, bn in LAYERS.items()})
        row(backend, label(shape), ms["keras"], ms["ours"], times(ms["keras"] / ms["ours"]))


def backends():
    header("Other backends, ms", "Backend", "Input", "Keras", "Ours", "Speed-up")
    for backend in ("jax", "torch"):
        print(in_new_process("backend_rows", KERAS_BACKEND=backend))


if __name__ == "__main__":
    if sys.argv[1:2] == ["--child"]:
        globals()[sys.argv[2]](*sys.argv[3:])
    else:
        for part in sys.argv[1:] or ["memory", "kernel", "fit", "backends"]:
            globals()[part]()
