"""Run as a script under JAX or PyTorch, so that its classes are those of `__main__`."""

import sys
from pathlib import Path

import keras
import numpy as np
import onnxruntime
import pytest
from keras import layers as L
from keras import ops

from keras_bn import BatchNorm, InputError
from keras_bn_export import CheckFailed, export, inspect, verify

OFFSET = 0.5
folder = Path(sys.argv[1])
keras.utils.set_random_seed(0)
x = np.random.default_rng(0).normal(size=(40, 6, 3)).astype("float32")


def squash(x):
    return ops.tanh(x) * 2


class Net(keras.Model):
    def __init__(self):
        super().__init__()
        self.conv, self.norm = L.Conv1D(4, 3, activation=squash), BatchNorm()
        self.shift, self.head = L.Lambda(lambda x: ops.relu(x) + OFFSET), L.Dense(2)

    def call(self, x, training=False):
        return self.head(self.shift(self.norm(self.conv(x), training=training)))


class Batches(keras.utils.PyDataset):
    def __len__(self):
        return 5

    def __getitem__(self, index):
        return (ops.convert_to_tensor(x[8 * index : 8 * index + 8]),)


class Changed(keras.Layer):
    """Its config does not show what is done to it later."""

    factor = 1.0

    def call(self, x):
        return self.factor * x


def exports():
    model, steps = Net(), []
    model(x, training=True)
    batches = (ops.convert_to_tensor(x[start : start + 8]) for start in range(0, 40, 8))
    report = export(model, folder, data=batches, formats=["onnx"], progress=steps.append)
    assert report.files and steps
    (y,) = onnxruntime.InferenceSession(folder / "model.onnx").run(None, {"input": x})
    np.testing.assert_allclose(y, ops.convert_to_numpy(model(x)), atol=1e-5)


def the_rest():
    model = keras.Sequential([keras.Input((6, 3)), BatchNorm(), Changed()])
    assert inspect(model, data=Batches()).batch_norms[0].drift
    export(model, folder, data=ops.convert_to_tensor(x), formats=["onnx"])
    model.save(folder / "m.keras")
    with pytest.raises(InputError, match="'Changed'"):
        verify(folder / "m.keras", folder / "model.onnx")
    model.layers[-1].factor = 1.01
    with pytest.raises(CheckFailed):
        export(model, folder, data=[x], formats=["onnx"])


globals()[sys.argv[2]]()
