"""Small models with lifelike weights, and comparisons, for all tests."""

import os
import subprocess
import sys
from pathlib import Path

import keras
import numpy as np
import pytest

from keras_bn import BatchNorm, recalibrate
from keras_bn.graph.structure import batch_norms, input_structure

ROOT = Path(__file__).parent.parent
tensorflow_only = pytest.mark.skipif(
    keras.config.backend() != "tensorflow", reason="needs the TensorFlow backend"
)
both_layers = pytest.mark.parametrize("bn", [BatchNorm, keras.layers.BatchNormalization])


def numpy(tensor):
    return np.asarray(keras.ops.convert_to_numpy(tensor), "float64")


def randomised(model, seed=0):
    """A fresh BN is nearly the identity. Gamma gets negative and zero entries unless 'positive'."""
    rng = np.random.default_rng(seed)
    for weight in model.weights:
        shape = tuple(weight.shape)
        if weight.name in ("bias", "beta", "moving_mean"):
            weight.assign(rng.normal(0, 0.5, shape))
        elif weight.name == "moving_variance":
            weight.assign(rng.uniform(0.3, 2, shape))
        elif weight.name == "gamma":
            gamma = rng.uniform(0.5, 1.5, shape)
            if "positive" not in weight.path and len(gamma) > 1:
                gamma[::2] *= -1
                gamma[-1] = 0
            weight.assign(gamma)
    return model


def chain(shape, *layers, dtype=None):
    return randomised(keras.Sequential([keras.Input(shape, dtype=dtype), *layers]))


def graph(shape, connect):
    x = keras.Input(shape)
    return randomised(keras.Model(x, connect(x)))


def sample(model, batch=3, seed=1, free=7):
    rng = np.random.default_rng(seed)

    def draw(x):
        shape = (batch, *(size or free for size in x.shape[1:]))
        values = rng.normal(size=shape) if "float" in x.dtype else rng.integers(0, 5, shape)
        return values.astype(x.dtype)

    return keras.tree.map_structure(draw, input_structure(model))


def assert_same_outputs(wanted, got, tolerance=1e-5):
    for a, b in zip(keras.tree.flatten(wanted), keras.tree.flatten(got), strict=True):
        a, b = numpy(a), numpy(b)
        assert a.shape == b.shape
        assert np.abs(a - b).max() <= tolerance * max(np.abs(a).max(), 1)


def lifelike(model, x):
    """Untrained deep networks have vanishing activations: give the BNs the data's statistics."""
    rng = np.random.default_rng(0)
    for layer in batch_norms(model).values():
        if layer.scale:
            layer.gamma.assign(rng.uniform(0.2, 0.6, tuple(layer.gamma.shape)))
        layer.beta.assign(rng.normal(0.2, 0.3, tuple(layer.beta.shape)))
    for weight in model.weights:
        if weight.name == "bias":
            weight.assign(rng.normal(0, 0.1, tuple(weight.shape)))
    recalibrate(model, x, exact=False, verbose=0)
    return model


def python(*arguments, cwd=ROOT, **environment):
    """Run Python in a new process, and return it, finished."""
    command = [sys.executable, *map(str, arguments)]
    env = os.environ | environment
    return subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True, timeout=280)
