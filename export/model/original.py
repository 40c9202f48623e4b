"""The model that every file is held to."""

import os
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

import keras

from keras_bn.graph import require_built

from .loading import load_model
from .losses import loss_names
from .stored import Container, describe


@dataclass(frozen=True)
class Original:
    """`model` is folded and written. `truth` gives the right answers, when called like a model.

    They are one object unless `model` is a translation. `notes` tell the user how it was read, and
    `losses` name the loss of each output, if the model was compiled.
    """

    model: keras.Model
    truth: Callable[..., Any]
    notes: tuple[str, ...] = ()
    losses: tuple[str, ...] = ()


Source: TypeAlias = Original | keras.Model | str | os.PathLike[str]


def open_model(source: Source, *, safe_mode: bool = True) -> Original:
    """A built model, from memory or from a file."""
    if isinstance(source, Original):
        return source
    model: Any = source
    notes: tuple[str, ...] = ()
    loss = getattr(source, "loss", None)
    if isinstance(source, str | os.PathLike):
        stored = describe(Path(source))
        model = load_model(stored, safe_mode=safe_mode)
        loss = (stored.training or {}).get("loss")
        if stored.container is Container.JSON:
            notes = (f"The layers are from {stored.path}, and the weights from {stored.weights}.",)
    if "tf_keras" in sys.modules and isinstance(model, sys.modules["tf_keras"].Model):
        from .keras2.translation import answers, translate

        translation, remarks = translate(model)
        return Original(translation, answers(model), notes + remarks, loss_names(translation, loss))
    require_built(model)
    return Original(model, model, notes, loss_names(model, loss))
