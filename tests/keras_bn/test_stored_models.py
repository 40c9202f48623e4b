"""Files written by earlier releases. Add to `stored/`; never regenerate what is there."""

import io
import zipfile

import h5py
import keras
import numpy as np
import pytest
from keras import layers

from keras_bn import BatchNorm
from tests.support import ROOT, numpy, tensorflow_only

STORED = ROOT / "tests/stored"


def rebuilt():
    return keras.Sequential([keras.Input((2,)), BatchNorm(), BatchNorm(renorm=True)])


def assert_is_the_stored_model(model):
    first, second = model.layers
    assert type(first) is type(second) is BatchNorm
    # One step on the rows (0, 1) and (2, 5).
    np.testing.assert_array_equal(first.get_weights(), [[1, 1], [0, 0], [1, 3], [2, 8]])
    variance = 2 * np.array([1 / 1.001, 4 / 4.001])
    stddev = np.sqrt(variance + 1e-3)
    wanted = [[1, 1], [0, 0], [0, 0], variance, stddev, [0, 0], stddev]
    np.testing.assert_allclose(second.get_weights(), wanted, atol=1e-5)
    first(np.zeros((2, 2), "float32"), training=True)
    assert numpy(first.moving_variance) == pytest.approx([1.98, 7.92])


def stored_arrays(file):
    """Every BN's arrays in a weights file, by path."""
    found = {}
    with h5py.File(file) as weights:
        for name, group in weights["layers"].items():
            if name.startswith("batch_norm"):
                found[name] = [array[()] for array in group["vars"].values()]
    return found


@pytest.mark.parametrize("name", ["v1.keras", "v1.h5"])
def test_models_of_version_1(name):
    assert_is_the_stored_model(keras.saving.load_model(STORED / name))


@pytest.mark.parametrize("name", ["v1.keras", "v1.weights.h5", "v1.h5"])
@pytest.mark.parametrize("skip_mismatch", [False, True])
def test_weights_of_version_1(name, skip_mismatch):
    model = rebuilt()
    model.load_weights(STORED / name, skip_mismatch=skip_mismatch)
    assert_is_the_stored_model(model)


@tensorflow_only
def test_checkpoint_of_version_1():
    import tensorflow as tf

    model = rebuilt()
    tf.train.Checkpoint(model=model).read(str(STORED / "v1.checkpoint/model")).assert_consumed()
    assert_is_the_stored_model(model)


def test_a_network_of_version_1():
    model = keras.saving.load_model(STORED / "v1.source.keras")
    with zipfile.ZipFile(STORED / "v1.source.keras") as archive:
        stored = stored_arrays(io.BytesIO(archive.read("model.weights.h5")))
    ours = [layer.get_weights() for layer in model.layers if type(layer) is BatchNorm]
    assert ours
    np.testing.assert_equal(ours, [arrays[:-1] for arrays in stored.values()])


class Block(keras.Model):
    """Both layers side by side: in a list, in a nested model, and as attributes.

    Keras files an attribute under its own name if that sorts before "layers", else by its class.
    """

    def __init__(self):
        super().__init__()
        stock = layers.BatchNormalization
        self.batch_norm, self.norm = BatchNorm(), stock()
        self.stack = [stock(), BatchNorm(), stock(), BatchNorm(scale=False), stock()]
        self.tail = keras.Sequential([BatchNorm(), stock(), BatchNorm()])

    def call(self, x):
        for layer in (self.batch_norm, self.norm, *self.stack, self.tail):
            x = layer(x)
        return x


@pytest.mark.parametrize("name", ["v1.mixed.weights.h5", "v1.mixed.sharded.weights.json"])
def test_version_1_numbered_the_two_layers_apart(name):
    model = Block()
    model(np.ones((1, 2)))
    model.load_weights(STORED / name)
    assert [weight[0] for weight in model.get_weights()] == list(range(39))
