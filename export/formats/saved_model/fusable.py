"""Spell layers in the ops that TensorFlow's graph optimiser fuses, while a model is traced."""

import contextlib
from typing import Any

import keras
import tensorflow as tf
from keras import activations, layers

from keras_bn.folding import layer_state
from keras_bn.graph import standing_in, walk

from ..recurrent import with_steps
from .cells import steps_for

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


def _changes(layer: keras.Layer) -> dict[str, Any]:
    kind = type(layer)
    if layer.compute_dtype != "float32":
        return {}
    if isinstance(layer, layers.RNN):
        return with_steps(layer, steps_for)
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
