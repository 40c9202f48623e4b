"""Spell layers in the ONNX ops that onnxruntime runs fastest, while a model is traced."""

import contextlib
from typing import Any

import keras
from keras import layers

from keras_bn.graph import standing_in, walk

from ..recurrent import with_steps
from .cells import steps_for


def _changes(layer: keras.Layer) -> dict[str, Any]:
    if isinstance(layer, layers.RNN):
        return with_steps(layer, steps_for)
    return {}


def spelled_for_onnx(model: keras.Model) -> contextlib.AbstractContextManager[None]:
    return standing_in((layer, _changes(layer)) for _, layer in walk(model))
