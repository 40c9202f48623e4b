"""Spell layers in the ONNX ops that onnxruntime runs fastest, while a model is traced."""

import contextlib
from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf
from keras import layers, ops

from keras_bn.graph import standing_in, walk

from ..projections import as_matrix_product
from ..recurrent import with_steps
from .cells import steps_for
from .native import native

_RESIZE_MODES: dict[str, dict[str, Any]] = {
    "nearest": {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"},
    "bilinear": {"mode": "linear"},
}


def _layer_normalization(layer: layers.LayerNormalization) -> dict[str, Any]:
    """One pass over the last axis, where the formula makes eight."""
    original = layer.call

    def call(inputs: tf.Tensor) -> tf.Tensor:
        axes = [axis % len(inputs.shape) for axis in keras.tree.flatten(layer.axis)]
        if axes != [len(inputs.shape) - 1] or layer.rms_scaling or inputs.shape[-1] is None:
            return original(inputs)
        dtype = keras.backend.result_type(inputs.dtype, "float32")
        gamma = ops.cast(layer.gamma, dtype) if layer.scale else tf.ones(inputs.shape[-1], dtype)
        beta = ops.cast(layer.beta, dtype) if layer.center else None
        operands = [ops.cast(inputs, dtype), gamma, beta]
        (y,) = native("LayerNormalization", operands, [inputs.shape], epsilon=float(layer.epsilon))
        return ops.cast(y, layer.compute_dtype)

    # The op keeps its epsilon and its statistics in float32.
    return {} if layer.compute_dtype == "float64" else {"call": call}


def _upsampling(layer: layers.UpSampling2D) -> dict[str, Any]:
    """Resize stays in the blocked layout, where Keras's repeats leave it and copy twice."""
    original, last = layer.call, layer.data_format == "channels_last"

    def call(inputs: tf.Tensor) -> tf.Tensor:
        if inputs.dtype != tf.float32:
            return original(inputs)
        x = tf.transpose(inputs, (0, 3, 1, 2)) if last else inputs
        scales = (1, 1, *layer.size)
        shape = [size and size * scale for size, scale in zip(x.shape, scales, strict=True)]
        operands = [x, None, tf.constant(scales, tf.float32)]
        (y,) = native("Resize", operands, [shape], **_RESIZE_MODES[layer.interpolation])
        return tf.transpose(y, (0, 2, 3, 1)) if last else y

    # Only for powers of two is the place of each pixel free of rounding.
    exact = all(size.bit_count() == 1 for size in layer.size)
    return {"call": call} if exact and layer.interpolation in _RESIZE_MODES else {}


_SPELLINGS: dict[type, Callable[[Any], dict[str, Any]]] = {
    layers.Dense: as_matrix_product,
    layers.EinsumDense: as_matrix_product,
    layers.LayerNormalization: _layer_normalization,
    layers.UpSampling2D: _upsampling,
}


def _changes(layer: keras.Layer) -> dict[str, Any]:
    if isinstance(layer, layers.RNN):
        return with_steps(layer, steps_for)
    return _SPELLINGS[type(layer)](layer) if type(layer) in _SPELLINGS else {}


def spelled_for_onnx(model: keras.Model) -> contextlib.AbstractContextManager[None]:
    return standing_in((layer, _changes(layer)) for _, layer in walk(model))
