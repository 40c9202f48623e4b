"""TensorFlow's SavedModel."""

from pathlib import Path

import keras
import tensorflow as tf

from ...errors import gist
from ..artifact import Subject, Written
from .reader import SavedModelFolder
from .writer import write_saved_model


def refuse(model: keras.Model) -> None:
    """A SavedModel holds whatever TensorFlow can trace."""


def write(subject: Subject, path: Path) -> Written:
    try:
        write_saved_model(subject.model, subject.inputs, subject.outputs, path)
    except tf.errors.OpError as error:
        # TensorFlow reports a full or read-only disk with errors of its own.
        raise OSError(gist(error)) from error
    return Written()


def load(subject: Subject, path: Path) -> SavedModelFolder:
    return SavedModelFolder(path, subject.inputs, subject.outputs)
