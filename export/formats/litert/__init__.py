"""LiteRT, once TensorFlow Lite: written by TensorFlow's converter, run in ai-edge-litert."""

import importlib.util
from pathlib import Path
from typing import TYPE_CHECKING

import keras

from keras_bn import InputError

from ...model import Arrays, weight_bytes
from ..artifact import Subject, Written

if TYPE_CHECKING:
    from .reader import LiteRtFile

# A flatbuffer's limit, less room for the graph.
MAX_BYTES = 2**31 - 2**26


def _require_runtime() -> None:
    if not importlib.util.find_spec("ai_edge_litert"):
        raise InputError("A .tflite file is checked in LiteRT: pip install 'keras-bn[litert]'.")


def refuse(model: keras.Model) -> None:
    _require_runtime()
    if weight_bytes(model) > MAX_BYTES:
        raise InputError(
            f"The weights take {weight_bytes(model) / 1e9:.1f} GB, and a .tflite file holds "
            "2 GB. Export with --format saved_model (formats=['saved_model'])."
        )


def write(subject: Subject, path: Path) -> Written:
    from .writer import write_litert

    return write_litert(subject, path)


def write_int8(subject: Subject, path: Path, batches: list[Arrays]) -> Written:
    """Write a file that computes in integers. `batches` show the range of each tensor."""
    from .writer import write_litert

    return write_litert(subject, path, batches)


def load(subject: Subject, path: Path) -> "LiteRtFile":
    _require_runtime()
    from .reader import LiteRtFile

    return LiteRtFile(path, subject.inputs, subject.outputs)
