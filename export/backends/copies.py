"""A model on its way from one backend to another, and its answers on the one it came from."""

import contextlib
import inspect
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from keras import ops, tree

from keras_bn import InputError
from keras_bn.graph import is_standard, require_built, standing_in, walk

from ..errors import gist
from ..model import Original, open_model
from .channel import Kept


@dataclass(frozen=True)
class Copy:
    """A saved model, the custom classes and functions in it, and the model that it was."""

    path: Path
    custom: dict[str, Any]
    answer: Any

    @staticmethod
    def of(model: keras.Model, path: Path) -> "Copy":
        require_built(model)
        custom: dict[str, Any] = {}
        changes = []
        for _, layer in walk(model):
            functions = [f for f in vars(layer).values() if inspect.isfunction(f)]
            custom |= {f.__name__: f for f in functions if not f.__module__.startswith("keras.")}
            if not is_standard(layer):
                custom[keras.saving.get_registered_name(type(layer))] = type(layer)
            if (config := _better_config(layer, custom)) is not None:
                changes.append((layer, {"get_config": config.copy}))
        try:
            with standing_in(changes):
                model.save(path)
        except (TypeError, ValueError, NotImplementedError) as error:
            raise InputError(_NEEDS_CONFIG.format(gist(error))) from error
        return Copy(path, custom, Kept(lambda x: _answer(model, x)))

    def open(self) -> Original:
        """In the second process: the copy, with the answers of the model that it came from."""
        keras.saving.get_custom_objects().update(self.custom)
        try:
            copy = open_model(self.path, safe_mode=False)
        except InputError as error:
            reason = gist(error.__cause__ or error)
            raise InputError(_NEEDS_CONFIG.format(reason)) from error

        def truth(x: Any, training: bool = False) -> Any:
            # The check learns from the ops that it sees which inputs have a proper answer.
            y = copy.model(x, training=False)
            answers = self.answer(tree.map_structure(np.asarray, x))
            return tree.pack_sequence_as(y, list(map(tf.constant, answers)))

        return Original(copy.model, truth, copy.notes, copy.losses)


_NEEDS_CONFIG = (
    "The model cannot be rebuilt on TensorFlow, which writes the files: {}\n"
    "Write custom layers with keras.ops, and give them a `get_config`."
)


def _better_config(layer: keras.Layer, custom: dict[str, Any]) -> dict[str, Any] | None:
    """A config that rebuilds the layer, where its own would not."""
    if type(layer) is keras.layers.Lambda:
        # Keras would store the bytecode alone, without the modules and values that it uses.
        custom[name := f"lambda_{id(layer)}"] = layer.function
        return dict(layer.get_config(), function=name)
    taken = inspect.signature(type(layer).__init__).parameters
    if is_standard(layer) or any(p.kind is p.VAR_KEYWORD for p in taken.values()):
        return None
    # Keras adds these to each config, though the class may not take them.
    unwanted = {"name", "trainable", "dtype"} - taken.keys()
    with contextlib.suppress(NotImplementedError):
        return {key: value for key, value in layer.get_config().items() if key not in unwanted}
    return None


def _answer(model: keras.Model, x: Any) -> list[np.ndarray]:
    """The flat outputs. A `ValueError` tells the check that this input has no answer."""
    try:
        tensors = tree.map_structure(ops.convert_to_tensor, x)
        for given, kept in zip(tree.flatten(x), tree.flatten(tensors), strict=True):
            if given.dtype.kind in "iu" and not np.array_equal(given, ops.convert_to_numpy(kept)):
                raise OverflowError("JAX keeps integers in 32 bits")
        with _at_full_precision():
            return [ops.convert_to_numpy(y) for y in tree.flatten(model(tensors, training=False))]
    except Exception as error:
        raise ValueError(gist(error)) from None


def _at_full_precision() -> Any:
    """On a GPU both backends multiply in TF32 by default, which is coarser than the tolerance."""
    if keras.config.backend() == "jax":
        return sys.modules["jax"].default_matmul_precision("highest")
    if keras.config.backend() == "torch":
        return sys.modules["torch"].backends.cudnn.flags(enabled=False)
    return contextlib.nullcontext()
