"""Padding masks, which say which steps of a sequence count. The versions hand them on unalike."""

from typing import Any

import keras
import tf_keras

from .layers import MERGES, OldLayer, Untranslatable

RECURRENT = (tf_keras.layers.RNN, tf_keras.layers.Bidirectional)
# Under a mask, these give other values or another mask in Keras 3.
_UNLIKE = {*MERGES, "GroupNormalization", "MultiHeadAttention", "Softmax", "TimeDistributed"}


def mask_of(tensor: Any) -> Any:
    """The mask on a tensor of either version, if any."""
    return getattr(tensor, "_keras_mask", None)


def as_argument(old: OldLayer, kwargs: dict[str, Any], mask: keras.KerasTensor | None) -> None:
    """Give a layer that reads its input's mask that mask as an argument, which copies keep.

    Otherwise Keras 3 finds it on the input when it runs, but not beside an `initial_state`.
    """
    readers = (*RECURRENT, tf_keras.layers.GlobalAveragePooling1D, tf_keras.Model)
    if mask is None and "initial_state" in kwargs:
        raise Untranslatable
    if mask is not None and isinstance(old, readers):
        kwargs.setdefault("mask", mask)


def hand_on(
    old: OldLayer, new: keras.Layer, mask: keras.KerasTensor | None, output: keras.KerasTensor
) -> None:
    """See that `output` has the mask that it had in Keras 2, or raise `Untranslatable`.

    `mask` is that of the layer's input, if the graph holds it.
    """
    per_step = isinstance(old, tf_keras.layers.TimeDistributed) and not _reads_mask(old.layer)
    if type(old).__name__ in _UNLIKE and not per_step:
        raise Untranslatable
    if old.supports_masking == new.supports_masking:
        return
    if isinstance(old, RECURRENT) and not old.return_sequences:
        return
    if mask is None or not (per_step or isinstance(old, RECURRENT)):
        raise Untranslatable
    output._keras_mask = mask


def _reads_mask(layer: OldLayer) -> bool:
    kinds = (tf_keras.layers.Activation, tf_keras.layers.Dense, tf_keras.layers.Dropout)
    return not isinstance(layer, kinds)
