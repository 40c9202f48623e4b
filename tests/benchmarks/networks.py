"""The models of the export benchmarks, with lifelike statistics."""

import contextlib
import functools
import io

import keras
import numpy as np
import tensorflow as tf
from keras import layers as L

from keras_bn_export.formats.onnx.runtime import session
from tests.support import lifelike

BN = L.BatchNormalization


def mlp():
    stack = [keras.Input((784,)), L.Dense(512, "relu"), BN(), L.Dense(256, "relu"), BN()]
    return keras.Sequential([*stack, L.Dense(10, "softmax")])


def conv1d():
    stack = [keras.Input((256, 8))]
    for filters in (32, 64, 64, 128):
        stack += [L.Conv1D(filters, 5, padding="same"), BN(), L.ReLU(), L.MaxPooling1D()]
    return keras.Sequential([*stack, L.GlobalAveragePooling1D(), L.Dense(10, "softmax")])


def cnn():
    stack = [keras.Input((32, 32, 3))]
    for filters in (32, 64, 128):
        for _ in range(2):
            stack += [L.Conv2D(filters, 3, padding="same", activation="relu"), BN()]
        stack += [L.MaxPooling2D()]
    return keras.Sequential([*stack, L.Flatten(), L.Dense(10, "softmax")])


def application(name):
    return lambda: getattr(keras.applications, name)(weights=None, input_shape=(224, 224, 3))


# name: (how to build it, the large batch)
NETWORKS = {
    "MLP": (mlp, 256),
    "Conv1D": (conv1d, 64),
    "CNN": (cnn, 64),
    **{
        name: (application(name), 8)
        for name in ("MobileNetV2", "MobileNetV3Large", "DenseNet121", "ResNet50")
    },
}


def data(model, rows, seed=0):
    top = 255 if isinstance(model.layers[1], L.Rescaling) else 1
    shape = (rows, *model.input_shape[1:])
    return np.random.default_rng(seed).uniform(0, top, shape).astype("float32")


def build(name):
    keras.utils.set_random_seed(0)
    make, batch = NETWORKS[name]
    model = make()
    return lifelike(model, data(model, batch))


def usual_export(model, folder):
    """Keras's own export, then onnxslim."""
    import onnxslim

    folder.mkdir()
    model(data(model, 1))
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        model.export(folder / "saved_model")
        model.export(folder / "model.onnx", format="onnx")
        onnxslim.slim(str(folder / "model.onnx"), str(folder / "model.onnx"))


def onnx_runner(path):
    """Given a batch, returns a function that runs the file on it."""
    runtime = session(path)
    name = runtime.get_inputs()[0].name
    return lambda x: functools.partial(runtime.run, None, {name: x})


def saved_model_runner(path):
    loaded = tf.saved_model.load(str(path))
    return lambda x: functools.partial(lambda tensor: loaded.serve(tensor), tf.constant(x))


RUNTIMES = {
    "onnxruntime": lambda folder: onnx_runner(folder / "model.onnx"),
    "SavedModel": lambda folder: saved_model_runner(folder / "saved_model"),
}
