"""The reference networks, compiled. Those for images take raw pixels, 0 to 255.

`norm` picks the normalization: "ours", "keras" or "none".
"""

from typing import Any, Literal

import keras
from keras import layers, optimizers

from keras_bn import BatchNorm

Norm = Literal["ours", "keras", "none"]
Shape = tuple[int, int, int]

_LAYERS = {"ours": [BatchNorm], "keras": [layers.BatchNormalization], "none": []}


def _bn(norm: Norm) -> list[keras.Layer]:
    if norm not in _LAYERS:
        raise ValueError(f"`norm` must be one of {list(_LAYERS)}. Received: {norm!r}")
    return [kind() for kind in _LAYERS[norm]]


def _pixels(shape: Shape) -> list[Any]:
    return [keras.Input(shape, name="image"), layers.Rescaling(1 / 255)]


def _compiled(model: keras.Model, optimizer: Any) -> keras.Model:
    model.compile(optimizer, "sparse_categorical_crossentropy", metrics=["accuracy"])
    return model


def course_classifier(features: int, *, norm: Norm = "ours", units: int = 32) -> keras.Model:
    """Dense -> BatchNorm -> one sigmoid output."""
    stack = [layers.Dense(units, "relu"), *_bn(norm), layers.Dense(1, "sigmoid")]
    model = keras.Sequential([keras.Input((features,), name="features"), *stack], name="course")
    model.compile("adam", "binary_crossentropy", metrics=["accuracy"])
    return model


def mlp(
    shape: Shape = (28, 28, 1),
    *,
    norm: Norm = "ours",
    before_activation: bool = False,
    learning_rate: float = 0.01,
    weight_scale: float = 1.0,
) -> keras.Model:
    """784-512-256-10 with ReLUs, for SGD with momentum at batch 64.

    `weight_scale` multiplies the standard deviation of Glorot's initialisation.
    """

    def dense(units: int, **options: Any) -> keras.Layer:
        initializer = keras.initializers.VarianceScaling(weight_scale**2, "fan_avg", "uniform")
        return layers.Dense(units, kernel_initializer=initializer, **options)

    stack = [*_pixels(shape), layers.Flatten()]
    for units in (512, 256):
        if before_activation:
            stack += [dense(units, use_bias=norm == "none"), *_bn(norm), layers.ReLU()]
        else:
            stack += [dense(units, activation="relu"), *_bn(norm)]
    model = keras.Sequential([*stack, dense(10, activation="softmax")], name="mlp")
    return _compiled(model, optimizers.SGD(learning_rate, momentum=0.9))


def paper_network(
    shape: Shape = (28, 28, 1), *, norm: Norm = "ours", learning_rate: float = 0.05
) -> keras.Model:
    """Section 4.1 of Ioffe and Szegedy (2015), for 50,000 steps at batch 60.

    The paper gives neither a learning rate nor the size of its "small random Gaussian values".
    Plain SGD at 0.05 and a standard deviation of 0.1 are our choices.
    """

    def dense(units: int, **options: Any) -> keras.Layer:
        initializer = keras.initializers.RandomNormal(stddev=0.1)
        return layers.Dense(units, kernel_initializer=initializer, **options)

    image = keras.Input(shape, name="image")
    x = layers.Flatten()(keras.ops.cast(image > 127.5, "float32"))
    for depth in (1, 2, 3):
        sigmoid = layers.Activation("sigmoid", name=f"sigmoid_{depth}")
        for layer in (dense(100, use_bias=norm == "none"), *_bn(norm), sigmoid):
            x = layer(x)
    model = keras.Model(image, dense(10, activation="softmax")(x), name="paper")
    return _compiled(model, optimizers.SGD(learning_rate))


def _conv(norm: Norm, filters: int, size: int = 3, stride: int = 1) -> list[keras.Layer]:
    return [layers.Conv2D(filters, size, stride, "same", use_bias=norm == "none"), *_bn(norm)]


def cnn(shape: Shape = (28, 28, 1), *, norm: Norm = "ours") -> keras.Model:
    """Three blocks of Conv, BN, ReLU and max pooling, with 32, 64 and 128 channels."""
    stack = _pixels(shape)
    for filters in (32, 64, 128):
        stack += [*_conv(norm, filters), layers.ReLU(), layers.MaxPooling2D()]
    model = keras.Sequential([*stack, layers.Flatten(), layers.Dense(10, "softmax")], name="cnn")
    return _compiled(model, "adam")


def residual_network(shape: Shape = (28, 28, 1), *, norm: Norm = "ours") -> keras.Model:
    """A stem and three residual blocks, with 16, 32 and 64 channels."""

    def through(x: Any, *stack: keras.Layer) -> Any:
        for layer in stack:
            x = layer(x)
        return x

    image, rescale = _pixels(shape)
    x = through(image, rescale, *_conv(norm, 16), layers.ReLU())
    for filters, stride in ((16, 1), (32, 2), (64, 2)):
        y = through(x, *_conv(norm, filters, 3, stride), layers.ReLU(), *_conv(norm, filters))
        shortcut = x if stride == 1 else through(x, *_conv(norm, filters, 1, stride))
        x = layers.ReLU()(layers.Add()([shortcut, y]))
    scores = through(x, layers.GlobalAveragePooling2D(), layers.Dense(10, "softmax"))
    return _compiled(keras.Model(image, scores, name="residual"), "adam")
