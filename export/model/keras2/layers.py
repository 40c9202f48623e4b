"""A stock Keras 2 layer as the Keras 3 layer that computes the same."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import keras
import numpy as np
import tf_keras
from keras import layers

from ..stored import Config
from .guests import Keras3Layer

OldLayer: TypeAlias = tf_keras.layers.Layer


class Untranslatable(Exception):
    """Keras 3 has no layer that is known to compute the same."""


@dataclass(frozen=True)
class Twin:
    """A Keras 3 layer, and the values for the weights of its parts, to set once it is built."""

    layer: keras.Layer
    values: list[tuple[keras.Layer, list[np.ndarray]]] = field(default_factory=list)

    def set_weights(self) -> None:
        for part, values in self.values:
            part.set_weights(values)
            if isinstance(part, layers.Normalization):
                part.finalize_state()


def _each_rank(*stems: str) -> set[str]:
    return {stem.format(f"{rank}D") for stem in stems for rank in (1, 2, 3)}


MERGES = {"Add", "Average", "Concatenate", "Dot", "Maximum", "Minimum", "Multiply", "Subtract"}
# For each recurrent layer, which of the equal parts of its kernel feed `recurrent_activation`.
_GATES = {
    **dict.fromkeys(("LSTM", "LSTMCell", *_each_rank("ConvLSTM{}")), (True, True, False, True)),
    **dict.fromkeys(("GRU", "GRUCell"), (True, True, False)),
}
# The same name, settings and order of weights in both versions.
ALIKE = {
    *MERGES,
    *_GATES,
    *_each_rank("Conv{}", "Conv{}Transpose", "MaxPooling{}", "AveragePooling{}"),
    *_each_rank("GlobalMaxPooling{}", "GlobalAveragePooling{}", "SpatialDropout{}"),
    *_each_rank("Cropping{}", "UpSampling{}", "ZeroPadding{}"),
    *("DepthwiseConv1D", "DepthwiseConv2D", "SeparableConv1D", "SeparableConv2D"),
    *("Dense", "EinsumDense", "Embedding", "SimpleRNN", "SimpleRNNCell", "MultiHeadAttention"),
    *("Activation", "ELU", "LeakyReLU", "PReLU", "ReLU", "Softmax"),
    *("Flatten", "Identity", "Masking", "Permute", "RepeatVector", "Reshape"),
    *("GroupNormalization", "LayerNormalization", "Normalization", "Rescaling", "Resizing"),
    *("ActivityRegularization", "Dropout", "GaussianDropout", "GaussianNoise"),
    *("CategoryEncoding", "Discretization", "Hashing"),
    *("IntegerLookup", "StringLookup", "TextVectorization"),
}
_IDLE_AT_INFERENCE = {
    *("AlphaDropout", "RandomBrightness", "RandomContrast", "RandomFlip"),
    *("RandomRotation", "RandomTranslation", "RandomZoom"),
}
_ACTIVATIONS = {
    *("elu", "exponential", "gelu", "linear", "mish", "relu", "relu6", "selu", "sigmoid"),
    *("silu", "softmax", "softplus", "softsign", "swish", "tanh"),
}
# Settings that only matter to training, or that repeat the input's shape.
_DROPPED = (
    *("_initializer", "_regularizer", "_constraint", "implementation", "batch_input_shape"),
    *("input_length", "query_shape", "key_shape", "value_shape", "vocabulary_size"),
    *("has_input_vocabulary", "vocabulary_dtype", "noise_shape"),
)
# Keras 3 lacks these settings or differs in them, which is no matter while they have this value.
_NEUTRAL = {
    "time_major": False,
    "ragged": False,
    "crop_to_aspect_ratio": False,
    "softmax_robust_masking": False,
}
_SYNCHRONIZED = tf_keras.layers.experimental.SyncBatchNormalization
# Keras 2's hard_sigmoid is 0.2 x + 0.5, clipped. Keras 3's is x / 6 + 0.5, so it needs 1.2 x.
_STEEPER = 1.2


def twin_of(old: OldLayer, inner: Callable[[OldLayer], Twin]) -> Twin:
    """`inner` translates what a wrapper holds, which may be a model."""
    name = type(old).__name__
    if isinstance(old, Keras3Layer):
        return Twin(old.guest())
    if isinstance(old, tf_keras.layers.BatchNormalization | _SYNCHRONIZED) and _is_stock(old):
        return _batch_norm(old)
    if not _is_stock(old):
        raise Untranslatable
    if name in ALIKE:
        return _alike(old, inner)
    if name in _IDLE_AT_INFERENCE:
        return Twin(layers.Rescaling(1.0, **_identity(old)))
    if name == "TimeDistributed":
        part = inner(old.layer)
        return Twin(layers.TimeDistributed(part.layer, **_identity(old)), part.values)
    if name == "Bidirectional":
        parts = inner(old.forward_layer), inner(old.backward_layer)
        new = layers.Bidirectional(
            parts[0].layer, old.merge_mode, backward_layer=parts[1].layer, **_identity(old)
        )
        # It works with copies of the layers that it is given.
        return Twin(new, [(new, [x for part in parts for _, xs in part.values for x in xs])])
    if name == "StackedRNNCells":
        cells = [inner(cell) for cell in old.cells]
        new = layers.StackedRNNCells([cell.layer for cell in cells], **_identity(old))
        return Twin(new, [pair for cell in cells for pair in cell.values])
    if name == "RNN":
        cell = inner(old.cell)
        return Twin(layers.RNN(**_settings(old) | {"cell": cell.layer}), cell.values)
    raise Untranslatable


def _is_stock(old: OldLayer) -> bool:
    """A subclass, or a layer that a SavedModel revives from its graph, may do anything."""
    return type(old) in (getattr(tf_keras.layers, type(old).__name__, None), _SYNCHRONIZED)


def _identity(old: OldLayer) -> Config:
    return {"name": new_name(old), "trainable": old.trainable, "dtype": old.dtype_policy.name}


def new_name(old: OldLayer) -> str:
    """Keras 3 forbids the slash, which DenseNet and MobileNetV3 have in their names."""
    return str(old.name).replace("/", ".")


def _settings(old: OldLayer) -> Config:
    config = {key: x for key, x in old.get_config().items() if not key.endswith(_DROPPED)}
    if any(config.pop(key, neutral) != neutral for key, neutral in _NEUTRAL.items()):
        raise Untranslatable
    return config | _identity(old)


def _alike(old: OldLayer, inner: Callable[[OldLayer], Twin]) -> Twin:
    name, config, values = type(old).__name__, _settings(old), old.get_weights()
    if name == "LeakyReLU":
        config["negative_slope"] = float(config.pop("alpha"))
    if config.get("groups") == 1:
        # Keras 2 stores it for every kind of convolution, and Keras 3 takes it for one.
        del config["groups"]
    if hasattr(old, "get_vocabulary"):
        if config["output_mode"] == "tf_idf":
            raise Untranslatable
        config["vocabulary"], values = old.get_vocabulary(), []
        config["max_tokens"] = config["max_tokens"] if config["pad_to_max_tokens"] else None
        del config["dtype"]
    if name == "Discretization":
        config |= {"bin_boundaries": list(old.bin_boundaries), "num_bins": None}
        values = []
    for key in config.keys() & {"activation", "recurrent_activation"}:
        function = getattr(old, key)
        if function is not tf_keras.activations.hard_sigmoid:
            config[key] = _activation(function, inner)
            continue
        config[key] = "hard_sigmoid"
        if name == "Activation":
            steeper = layers.Rescaling(_STEEPER, dtype=config["dtype"])
            return Twin(
                keras.Sequential([steeper, layers.Activation(**config)], name=config["name"])
            )
        values = _steeper(name, key, values)
    trainable = config.pop("trainable")
    new = getattr(layers, name)(**config)
    new.trainable = trainable
    return Twin(new, [(new, values)] if values else [])


def _activation(function: Any, inner: Callable[[OldLayer], Twin]) -> Any:
    """A stock activation's name. Any other function computes on TensorFlow's tensors as it is."""
    if isinstance(function, tf_keras.layers.Layer):
        if function.weights:
            raise Untranslatable
        return inner(function).layer
    stock = function.__module__.startswith(("tf_keras.", "tensorflow."))
    return function.__name__ if stock and function.__name__ in _ACTIVATIONS else function


def _steeper(name: str, key: str, values: list[np.ndarray]) -> list[np.ndarray]:
    """The weights with which Keras 3's hard_sigmoid gives what Keras 2's did."""
    if key == "recurrent_activation":
        factors = np.where(_GATES[name], _STEEPER, 1)
        return [x * np.repeat(factors, x.shape[-1] // len(factors)) for x in values]
    if name in _GATES:
        # There it also squashes the state, which no weight scales.
        raise Untranslatable
    first = 1 if name.startswith("Separable") else 0
    return values[:first] + [x * _STEEPER for x in values[first:]]


def _batch_norm(old: OldLayer) -> Twin:
    """Keras 3 normalises one axis, so several become one for the length of the layer."""
    axes, rank = sorted(old.axis), old.input_spec.ndim
    new = layers.BatchNormalization(
        axis=-1 if len(axes) > 1 or axes == [rank - 1] else axes[0],
        **{key: getattr(old, key) for key in ("epsilon", "center", "scale")},
        momentum=float(old.momentum),
        **_identity(old),
    )
    weights = (old.gamma, old.beta, old.moving_mean, old.moving_variance)
    values = [(new, [np.ravel(weight) for weight in weights if weight is not None])]
    if len(axes) == 1:
        return Twin(new, values)
    order = [axis for axis in range(1, rank) if axis not in axes] + axes
    given = old.get_input_shape_at(0)
    sizes = [given[axis] or -1 for axis in order]
    if 0 in axes or sizes.count(-1) > 1:
        raise Untranslatable
    dtype = old.dtype_policy.name
    merged = (*sizes[: -len(axes)], math.prod(given[axis] for axis in axes))
    steps = [layers.Reshape(merged, dtype=dtype), new, layers.Reshape(sizes, dtype=dtype)]
    if order != sorted(order):
        back = [order.index(axis) + 1 for axis in range(1, rank)]
        steps = [layers.Permute(order, dtype=dtype), *steps, layers.Permute(back, dtype=dtype)]
    x = keras.Input(given[1:], dtype=old.compute_dtype)
    return Twin(keras.Sequential([x, *steps], name=new.name), values)
