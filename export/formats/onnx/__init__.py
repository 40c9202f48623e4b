"""ONNX, written through tf2onnx and run in onnxruntime."""

from pathlib import Path

import keras

from keras_bn import InputError

from ...model import weight_bytes
from ..artifact import Subject, Written
from .reader import OnnxFile
from .writer import MAX_BYTES, write_onnx


def refuse(model: keras.Model) -> None:
    if weight_bytes(model) > MAX_BYTES:
        raise InputError(
            f"The weights take {weight_bytes(model) / 1e9:.1f} GB, and an ONNX file holds "
            "2 GB. Export with --format saved_model (formats=['saved_model'])."
        )


def write(subject: Subject, path: Path) -> Written:
    return Written(tuple(write_onnx(subject.model, subject.inputs, subject.outputs, path)))


def load(subject: Subject, path: Path) -> OnnxFile:
    return OnnxFile(path, subject.inputs, subject.outputs)
