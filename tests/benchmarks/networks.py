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
WORDS = 10_000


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


def series(*recurrent):
    return keras.Sequential([keras.Input((100, 32)), BN(), *recurrent, L.Dense(10, "softmax")])


def padded_text():
    stack = [keras.Input((None,), dtype="int32"), L.Embedding(WORDS, 64, mask_zero=True)]
    stack += [L.Bidirectional(L.LSTM(64)), L.Dense(64, "relu"), BN()]
    return keras.Sequential([*stack, L.Dense(1, "sigmoid")])


def transformer():
    tokens = keras.Input((128,), dtype="int32")
    x = L.Embedding(WORDS, 128)(tokens)
    for _ in range(2):
        x = L.LayerNormalization()(x + L.MultiHeadAttention(4, 32)(x, x))
        x = L.LayerNormalization()(x + L.Dense(128)(L.Dense(256, "relu")(x)))
    return keras.Model(tokens, L.Dense(2, "softmax")(L.GlobalAveragePooling1D()(x)))


def lookups():
    """Eight categorical columns and sixteen numeric ones."""
    columns = [keras.Input((1,), dtype="int64", name=f"column_{index}") for index in range(8)]
    numbers = keras.Input((16,), name="numbers")
    known = list(range(1, WORDS, 2))
    embedded = [
        L.Flatten()(L.Embedding(len(known) + 1, 16)(L.IntegerLookup(vocabulary=known)(column)))
        for column in columns
    ]
    x = L.Concatenate()([*embedded, BN()(numbers)])
    for units in (256, 128):
        x = BN()(L.Dense(units, "relu")(x))
    return keras.Model([*columns, numbers], L.Dense(1, "sigmoid")(x))


def unet():
    def block(x, filters):
        for _ in range(2):
            x = L.ReLU()(BN()(L.Conv2D(filters, 3, padding="same")(x)))
        return x

    x = image = keras.Input((128, 128, 3))
    skips = []
    for filters in (16, 32, 64):
        skips.append(block(x, filters))
        x = L.MaxPooling2D()(skips[-1])
    x = block(x, 128)
    for skip in reversed(skips):
        x = L.Concatenate()([L.Conv2DTranspose(skip.shape[-1], 2, 2)(x), skip])
        x = block(x, skip.shape[-1])
    return keras.Model(image, L.Conv2D(1, 1, activation="sigmoid")(x))


def autoencoder():
    stack = [keras.Input((64, 64, 1))]
    for filters in (32, 64):
        stack += [L.Conv2D(filters, 3, padding="same"), BN(), L.ReLU(), L.MaxPooling2D()]
    for filters in (64, 32):
        stack += [L.Conv2D(filters, 3, padding="same"), BN(), L.ReLU(), L.UpSampling2D()]
    return keras.Sequential([*stack, L.Conv2D(1, 3, padding="same", activation="sigmoid")])


def generator():
    stack = [keras.Input((100,)), L.Dense(4 * 4 * 256), BN(), L.ReLU(), L.Reshape((4, 4, 256))]
    for filters in (128, 64, 32):
        stack += [L.Conv2DTranspose(filters, 4, 2, "same", use_bias=False), BN(), L.LeakyReLU(0.2)]
    return keras.Sequential([*stack, L.Conv2DTranspose(3, 4, 2, "same", activation="tanh")])


class Block(keras.Layer):
    def __init__(self, filters, stride, **options):
        super().__init__(**options)
        self.convolutions = [L.Conv2D(filters, 3, s, "same", use_bias=False) for s in (stride, 1)]
        self.norms = [BN(), BN()]
        self.shortcut = [L.Conv2D(filters, 1, stride, use_bias=False), BN()] if stride > 1 else []

    def call(self, x, training=None):
        y = tf.nn.relu(self.norms[0](self.convolutions[0](x), training=training))
        y = self.norms[1](self.convolutions[1](y), training=training)
        for layer in self.shortcut:
            x = layer(x)
        return tf.nn.relu(x + y)


class ResNet(keras.Model):
    """Subclassed, as in TensorFlow's tutorials."""

    inputs_like = keras.KerasTensor((None, 32, 32, 3))

    def __init__(self, **options):
        super().__init__(**options)
        blocks = [Block(*sizes) for sizes in ((32, 1), (32, 1), (64, 2), (64, 1), (128, 2))]
        self.stack = [L.Conv2D(32, 3, padding="same"), BN(), L.ReLU(), *blocks]
        self.stack += [L.GlobalAveragePooling2D(), L.Dense(10, "softmax")]

    def call(self, x):
        for layer in self.stack:
            x = layer(x)
        return x


def repvgg():
    x = image = keras.Input((64, 64, 3))
    for filters in (32, 64, 128):
        for stride in (2, 1, 1):
            branches = [L.Conv2D(filters, k, stride, "same", use_bias=False)(x) for k in (3, 1)]
            identity = [x] if stride == 1 else []
            x = L.ReLU()(L.Add()([BN()(branch) for branch in branches + identity]))
    return keras.Model(image, L.Dense(10, "softmax")(L.GlobalAveragePooling2D()(x)))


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
EVERY_KIND = NETWORKS | {
    "LSTM": (lambda: series(L.LSTM(128)), 32),
    "GRU": (lambda: series(L.GRU(64, return_sequences=True), L.GRU(64)), 32),
    "SimpleRNN": (lambda: series(L.SimpleRNN(64)), 32),
    "BiLSTM": (lambda: series(L.Bidirectional(L.LSTM(64, return_sequences=True))), 32),
    "Padded text": (padded_text, 32),
    "Transformer": (transformer, 16),
    "Lookups": (lookups, 256),
    "U-Net": (unet, 8),
    "Autoencoder": (autoencoder, 16),
    "Generator": (generator, 32),
    "Subclassed ResNet": (ResNet, 32),
    "RepVGG": (repvgg, 32),
}


def data(model, rows, seed=0):
    """An array for each input. A free axis has 100 steps, of which the last quarter is padding."""
    rng = np.random.default_rng(seed)
    top = 255 if isinstance(model.layers[1], L.Rescaling) else 1

    def draw(x):
        shape = (rows, *(size or 100 for size in x.shape[1:]))
        if "float" in x.dtype:
            return rng.uniform(0, top, shape).astype(x.dtype)
        tokens = rng.integers(1, WORDS, shape, x.dtype)
        if x.shape[1] is None:
            tokens[:, 75:] = 0
        return tokens

    inputs = [model.inputs_like] if isinstance(model, ResNet) else model.inputs
    return [draw(x) for x in inputs] if len(inputs) > 1 else draw(inputs[0])


def build(name):
    keras.utils.set_random_seed(0)
    make, batch = EVERY_KIND[name]
    model = make()
    model(data(model, 1))
    return lifelike(model, data(model, batch))


def usual_export(model, folder):
    """Keras's own export, then onnxslim."""
    import onnxslim

    folder.mkdir()
    model(data(model, 1))
    # Left to itself, Keras fixes a subclassed model's batch size to that of its last call.
    signature = [tf.TensorSpec(model.inputs_like.shape)] if isinstance(model, ResNet) else None
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        model.export(folder / "saved_model", input_signature=signature)
        model.export(folder / "model.onnx", format="onnx", input_signature=signature)
        onnxslim.slim(str(folder / "model.onnx"), str(folder / "model.onnx"))


def onnx_runner(path):
    """Given a batch, returns a function that runs the file on it."""
    runtime = session(path)
    names = [port.name for port in runtime.get_inputs()]
    return lambda x: functools.partial(
        runtime.run, None, dict(zip(names, keras.tree.flatten(x), strict=True))
    )


def saved_model_runner(path):
    loaded = tf.saved_model.load(str(path))
    return lambda x: functools.partial(
        lambda tensor: loaded.serve(tensor), keras.tree.map_structure(tf.constant, x)
    )


RUNTIMES = {
    "onnxruntime": lambda folder: onnx_runner(folder / "model.onnx"),
    "SavedModel": lambda folder: saved_model_runner(folder / "saved_model"),
}
