"""The model that every file is held to."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

import keras

from keras_bn import InputError
from keras_bn.graph import require_built

from .loading import load_model


@dataclass(frozen=True)
class Original:
    """`model` is folded and written. `truth` gives the right answers, when called like a model.

    They are one object unless `model` is a translation.
    """

    model: keras.Model
    truth: Callable[..., Any]


Source: TypeAlias = Original | keras.Model | str | os.PathLike[str]


def open_model(source: Source, *, safe_mode: bool = True) -> Original:
    """A built model, from memory or from a file."""
    if keras.config.backend() != "tensorflow":
        raise InputError(
            f"Export needs the TensorFlow backend, not {keras.config.backend()}. "
            "Save the model as .keras, and run the keras-bn command on that file."
        )
    if isinstance(source, Original):
        return source
    model: Any = source
    if isinstance(source, str | os.PathLike):
        model = load_model(Path(source), safe_mode=safe_mode)
    require_built(model)
    return Original(model, model)
