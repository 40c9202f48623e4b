"""The entry points that the pipeline calls until it builds the gate itself."""

from pathlib import Path
from typing import Any

import onnx

from keras_bn import InputError

from ..data import Data, inputs_for
from ..formats import FORMATS
from ..formats.artifact import Subject
from ..model import Original, Port, open_model
from .files import write
from .gate import Gate


def load_data(model: Any, data: Any) -> Any:
    if data is None:
        raise InputError("int8 needs real inputs to calibrate on. Pass --data (data=).")
    opened = Data(model, data)
    return inputs_for(model, opened), opened.sample(2**16)[0].arrays


def quantize(reference: Any, rows: Any, source: Path, _: Path, limit: Any, progress: Any) -> Any:
    model, inputs = reference.model, reference.inputs
    original: Original = open_model(model)
    gate = Gate.of(original, reference, Data(model, inputs.pack(rows)), limit, progress)
    ports = tuple(Port(y.name, (), "float32") for y in onnx.load(source).graph.output)
    return write(gate, FORMATS["onnx"], Subject(model, inputs, ports), source.parent, progress)
