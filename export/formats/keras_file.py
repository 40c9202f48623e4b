"""The folded model as a `.keras` file."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import keras
from keras import tree

from keras_bn import InputError
from keras_bn.graph import known_classes

from ..errors import gist
from ..model import Arrays, Inputs, Original, open_model, recording
from .artifact import Runner, Subject, Written


class KerasModel:
    def __init__(self, opened: Original, inputs: Inputs) -> None:
        self.model, self.truth = opened.model, opened.truth
        self.inputs, self.shapes = inputs, inputs.shapes

    def runners(self) -> Iterator[tuple[str, Runner]]:
        yield "Keras", lambda arrays: tree.flatten(self.inputs.call(self.truth, arrays))

    def inner_tensors(self, arrays: Arrays) -> Iterator[Any]:
        with recording(self.model, everything=True) as record:
            self.inputs.call(self.model, arrays)
        for point in reversed(record.points):
            yield from (x for x in (point.before, point.tensor) if x is not None)


def refuse(model: keras.Model) -> None:
    """Only saving it tells whether a model can be saved."""


def write(subject: Subject, path: Path) -> Written:
    try:
        subject.model.save(path)
    except (TypeError, ValueError, NotImplementedError) as error:
        raise InputError(
            f"The model cannot be saved as .keras: {gist(error)}\n"
            "Give its custom layers a `get_config`, or leave this format out."
        ) from error
    return Written()


def load(subject: Subject, path: Path) -> KerasModel:
    with known_classes(subject.model):
        return KerasModel(open_model(path, safe_mode=not subject.trusted), subject.inputs)
