"""Spell layers in the ops that TensorFlow's graph optimiser fuses, while a model is traced."""

import contextlib
from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf
from keras import activations, layers

from keras_bn.folding import layer_state
from keras_bn.graph import standing_in, walk

from ..projections import as_matrix_product
from .cells import recurrent

_CONVOLUTIONS = (layers.Conv2D, layers.DepthwiseConv2D, layers.SeparableConv2D)


def _silu(x: tf.Tensor) -> tf.Tensor:
    """Spelled like this it fuses into the convolution before it; `tf.nn.silu` does not."""
    return x * tf.sigmoid(x)


def _batch_norm(layer: keras.Layer) -> dict[str, Any]:
    """One pass together with the next ReLU, where Mul and Add make three."""
    original = layer.call

    with tf.init_scope():
        state = [v.astype("float32") for v in layer_state(layer).values()]

    def call(inputs: tf.Tensor, training: Any = None, mask: Any = None) -> tf.Tensor:
        if training or inputs.shape.rank != 4 or layer.axis % 4 != 3 or inputs.dtype != tf.float32:
            return original(inputs, training=training, mask=mask)
        gamma, beta, mean, variance = state
        return tf.raw_ops.FusedBatchNormV3(
            x=inputs,
            # The optimiser splits this op into Mul and Add again if all four are constants.
            scale=tf.compat.v1.placeholder_with_default(gamma, gamma.shape),
            offset=beta,
            mean=mean,
            variance=variance,
            epsilon=layer.epsilon,
            is_training=False,
        )[0]

    return {"call": call}


def _conv1d(layer: layers.Conv1D) -> dict[str, Any]:
    """TensorFlow runs it in 2D, and fuses the bias only if that comes before the Squeeze."""

    def call(inputs: tf.Tensor) -> tf.Tensor:
        x = tf.expand_dims(inputs, 1)
        kernel = tf.expand_dims(layer.kernel, 0)
        y = tf.nn.conv2d(x, kernel, (1, *layer.strides), layer.padding.upper())
        y = tf.nn.bias_add(y, layer.bias)
        fused = layer.activation is activations.relu
        y = tf.squeeze(tf.nn.relu(y) if fused else y, 1)
        return y if fused else layer.activation(y)

    plain = layer.groups == 1 and layer.dilation_rate == (1,) and layer.padding != "causal"
    return {"call": call} if plain and layer.use_bias and _is_plain(layer) else {}


def _conv2d_transpose(layer: layers.Conv2DTranspose) -> dict[str, Any]:
    """A plain convolution makes each stride x stride cell of the output, as so many channels.

    Without oneDNN, TensorFlow runs that up to four times as fast.
    """
    stride, size = layer.strides[0], layer.kernel_size[0]
    taps = size // stride
    cropped = (size - stride) if layer.padding == "same" else 0

    def call(inputs: tf.Tensor) -> tf.Tensor:
        # Output q * stride + p is the sum over j of input q - j times weight j * stride + p.
        kernel = tf.reshape(layer.kernel, (taps, stride, taps, stride, layer.filters, -1))
        kernel = tf.transpose(tf.reverse(kernel, (0, 2)), (0, 2, 5, 1, 3, 4))
        kernel = tf.reshape(kernel, (taps, taps, -1, stride * stride * layer.filters))
        y = tf.nn.conv2d(inputs, kernel, 1, [[0, 0], *[[taps - 1] * 2] * 2, [0, 0]])
        if layer.use_bias:
            y = tf.nn.bias_add(y, tf.tile(layer.bias, [stride * stride]))
        y = tf.nn.depth_to_space(y, stride)
        kept = slice(cropped // 2, cropped // 2 - cropped)
        return layer.activation(y[:, kept, kept] if cropped else y)

    square = layer.strides == (stride, stride) and layer.kernel_size == (size, size)
    cells = square and stride > 1 and size % stride == 0 and layer.output_padding is None
    return {"call": call} if cells and _is_plain(layer) else {}


def _upsampling(layer: layers.UpSampling2D) -> dict[str, Any]:
    """One copy, where Keras's repeats make two slow ones."""
    original = layer.call

    def call(inputs: tf.Tensor) -> tf.Tensor:
        if inputs.dtype != tf.float32:
            return original(inputs)
        size = [a * b for a, b in zip(keras.ops.shape(inputs)[1:3], layer.size, strict=True)]
        return tf.raw_ops.ResizeNearestNeighbor(images=inputs, size=size, half_pixel_centers=True)

    return {"call": call} if layer.interpolation == "nearest" and _is_plain(layer) else {}


def _is_plain(layer: keras.Layer) -> bool:
    return bool(layer.built and layer.data_format == "channels_last")


_SPELLINGS: dict[type, Callable[[Any], dict[str, Any]]] = {
    layers.Conv1D: _conv1d,
    layers.Conv2DTranspose: _conv2d_transpose,
    layers.Dense: as_matrix_product,
    layers.EinsumDense: as_matrix_product,
    layers.UpSampling2D: _upsampling,
}


def _changes(layer: keras.Layer) -> dict[str, Any]:
    kind = type(layer)
    if layer.compute_dtype != "float32":
        return {}
    if isinstance(layer, layers.RNN):
        return recurrent(layer)
    if kind in _SPELLINGS:
        return _SPELLINGS[kind](layer)
    if kind is layers.BatchNormalization and layer.built:
        return _batch_norm(layer)
    if kind not in (*_CONVOLUTIONS, layers.Activation):
        return {}
    if isinstance(layer.activation, keras.Layer):
        return {}
    activation = _silu if layer.activation is activations.silu else layer.activation
    if kind in _CONVOLUTIONS and layer.use_bias and layer.data_format == "channels_last":
        # Keras adds a reshaped bias, which fewer patterns recognise than BiasAdd.
        return {
            "use_bias": False,
            "activation": lambda y: activation(tf.nn.bias_add(y, layer.bias)),
        }
    return {"activation": activation}


def fusable(model: keras.Model) -> contextlib.AbstractContextManager[None]:
    return standing_in((layer, _changes(layer)) for _, layer in walk(model))
