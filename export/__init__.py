"""Checked export of Keras models. Importing this package loads no framework."""

import importlib
from typing import TYPE_CHECKING, Any

from .errors import CheckFailed
from .quiet import quietly

if TYPE_CHECKING:
    from keras_bn import InputError

    from .inspection import InspectReport, inspect
    from .int8 import Accuracy, Int8Report, Measure
    from .model import Port
    from .pipeline import export, verify
    from .report import CheckedFile, Report

_HOMES = {
    "Accuracy": ".int8",
    "CheckedFile": ".report",
    "InputError": "keras_bn",
    "InspectReport": ".inspection",
    "Int8Report": ".int8",
    "Measure": ".int8",
    "Port": ".model",
    "Report": ".report",
    "export": ".pipeline",
    "inspect": ".inspection",
    "verify": ".pipeline",
}

__all__ = [
    "Accuracy",
    "CheckFailed",
    "CheckedFile",
    "InputError",
    "InspectReport",
    "Int8Report",
    "Measure",
    "Port",
    "Report",
    "export",
    "inspect",
    "quietly",
    "verify",
]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name], __name__), name)
