"""Dense and EinsumDense as one product of two matrices, which runtimes fuse with the bias."""

import math
import re
from typing import Any

import keras
import tensorflow as tf
from keras import layers, ops

# The input's last axes are the kernel's first, and the kernel's other axes take their place.
_PRODUCT = re.compile(
    r"(?P<rows>[\w.]+?)(?P<summed>\w+),(?P=summed)(?P<new>\w+)->(?P=rows)(?P=new)"
)


def _summed_axes(layer: keras.Layer) -> int | None:
    """How many axes the layer sums over, if it is such a product."""
    if type(layer) is layers.Dense:
        return 1
    match = _PRODUCT.fullmatch(layer.equation)
    if match and (layer.bias is None or sorted(layer.bias_axes) == sorted(match["new"])):
        return len(match["summed"])
    return None


def as_matrix_product(layer: layers.Dense | layers.EinsumDense) -> dict[str, Any]:
    """The attributes that make the layer run on a matrix of all its rows, if it can."""
    summed = _summed_axes(layer) if layer.built and not layer.quantization_mode else None
    if summed is None:
        return {}
    original = layer.call

    def call(inputs: tf.Tensor, training: bool | None = None) -> tf.Tensor:
        plain = isinstance(inputs, tf.Tensor) and inputs.dtype == layer.compute_dtype
        if not plain or (inputs.shape.rank or 0) < 3:
            return original(inputs, training)
        kernel = ops.cast(layer.kernel, layer.compute_dtype)
        width, new = math.prod(kernel.shape[:summed]), kernel.shape[summed:]
        y = tf.reshape(inputs, (-1, width)) @ tf.reshape(kernel, (width, -1))
        if layer.bias is not None:
            y = tf.nn.bias_add(y, tf.reshape(ops.cast(layer.bias, y.dtype), (-1,)))
        # A ReLU fuses with the product too. Other activations may depend on the shape.
        fused = layer.activation is keras.activations.relu
        y = tf.reshape(tf.nn.relu(y) if fused else y, (*ops.shape(inputs)[:-summed], *new))
        return y if fused else layer.activation(y)

    return {"call": call}
