"""The user's model: load it, describe its inputs and outputs, and look inside a call."""

from .devices import on_the_cpu
from .loading import import_modules
from .original import Original, Source, open_model
from .shapes import InputShape
from .signature import (
    Arrays,
    Inputs,
    Port,
    declares_inputs,
    inputs_of,
    outputs_of,
    to_array,
    weight_bytes,
)
from .taps import Point, Recording, recording

__all__ = [
    "Arrays",
    "InputShape",
    "Inputs",
    "Original",
    "Point",
    "Port",
    "Recording",
    "Source",
    "declares_inputs",
    "import_modules",
    "inputs_of",
    "on_the_cpu",
    "open_model",
    "outputs_of",
    "recording",
    "to_array",
    "weight_bytes",
]
