"""Runs the layer on two replicas and prints the results as JSON. Devices are set up per process."""

import json
import os

import keras
import numpy as np
import tensorflow as tf

from keras_bn import BatchNorm

X = np.random.default_rng(0).normal(size=(8, 3, 2)).astype("float32")
MASK = np.random.default_rng(1).random((8, 3)) < 0.7
# name: (synchronized, offset, masked, rows on the first replica)
CASES = {
    "synchronized": (True, 0, False, 3),
    "large mean": (True, 1e4, False, 4),
    "masked": (True, 0, True, 4),
    "empty shard": (True, 0, False, 8),
    "not synchronized": (False, 0, False, 3),
    "not synchronized, empty shard": (False, 0, False, 8),
}


def step(layer, x, mask):
    with tf.GradientTape() as tape:
        tape.watch(x)
        y = layer(x, training=True, mask=mask)
        loss = tf.reduce_sum(tf.sin(y))
    return y, tape.gradient(loss, x)


def run(strategy, synchronized, offset, masked, split):
    with strategy.scope():
        layer = BatchNorm(synchronized=synchronized)
        layer.build(X.shape)

    def shard(context):
        rows = slice(split, None) if context.replica_id_in_sync_group else slice(split)
        return tf.constant(X[rows] + np.float32(offset)), tf.constant(MASK[rows])

    shards = strategy.experimental_distribute_values_from_function(shard)
    y, dx = tf.function(
        lambda x, mask: strategy.run(lambda x, m: step(layer, x, m if masked else None), (x, mask))
    )(*shards)
    found = {"y": y, "dx": dx, "mean": layer.moving_mean.value, "var": layer.moving_variance.value}
    local = strategy.experimental_local_results
    return {name: [part.numpy().tolist() for part in local(v)] for name, v in found.items()}


def fit(strategy):
    with strategy.scope():
        layer = BatchNorm()
        model = keras.Sequential([keras.Input((3, 2)), layer])
        model.compile("sgd", "mse")
    model.fit(X, X, batch_size=8, verbose=0)
    return [
        v.numpy().tolist() for v in strategy.experimental_local_results(layer.moving_mean.value)
    ]


class Cell(keras.Layer):
    state_size = 2

    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def build(self, shape):
        self.layer.build(shape)

    def call(self, x, states, training=False):
        y = self.layer(x + states[0], training=training)
        return y, [y]


class Traced(keras.Layer):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def build(self, shape):
        self.layer.build(shape)

    def compute_output_shape(self, shape):
        return shape[0], shape[2]

    @tf.function
    def call(self, x, training=False):
        return self.layer(x, training=training)[:, 0]


def fit_nested(strategy, wrap):
    """Gamma and the moving mean after one step, with the layer in a graph of its own."""
    with strategy.scope():
        layer = BatchNorm()
        model = keras.Sequential([keras.Input((3, 2)), wrap(layer)])
        model.compile("sgd", "mse")
    model.fit(X, X[:, 0], batch_size=8, shuffle=False, verbose=0)
    return [layer.gamma.numpy().tolist(), layer.moving_mean.numpy().tolist()]


if __name__ == "__main__":
    if "TF_CONFIG" in os.environ:
        strategy, results = tf.distribute.MultiWorkerMirroredStrategy(), {}
    else:
        halves = [tf.config.LogicalDeviceConfiguration()] * 2
        tf.config.set_logical_device_configuration(
            tf.config.list_physical_devices("CPU")[0], halves
        )
        strategy = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])
        results = {
            "fit": fit(strategy),
            "cell": fit_nested(strategy, lambda layer: keras.layers.RNN(Cell(layer))),
            "function": fit_nested(strategy, Traced),
        }
    print(json.dumps(results | {name: run(strategy, *case) for name, case in CASES.items()}))
