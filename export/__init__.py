"""Checked export of Keras models. Importing this package loads no framework."""

import importlib
from typing import TYPE_CHECKING, Any

from .errors import CheckFailed
from .quiet import quietly

if TYPE_CHECKING:
    from keras_bn import InputError

    from .inspection import Drift, Effect, Flag, Inspected, InspectReport, Score, Scores, inspect
    from .int8 import Accuracy, Int8Report, Measure
    from .model import Port
    from .pipeline import export, verify
    from .report import CheckedFile, Report

# Where each name lives. Those modules load TensorFlow, so they are imported on first use.
_NAMES = {
    "keras_bn": "InputError",
    ".inspection": "Drift Effect Flag InspectReport Inspected Score Scores inspect",
    ".int8": "Accuracy Int8Report Measure",
    ".model": "Port",
    ".pipeline": "export verify",
    ".report": "CheckedFile Report",
}
_HOMES = {name: module for module, names in _NAMES.items() for name in names.split()}

__all__ = [
    "Accuracy",
    "CheckFailed",
    "CheckedFile",
    "Drift",
    "Effect",
    "Flag",
    "InputError",
    "InspectReport",
    "Inspected",
    "Int8Report",
    "Measure",
    "Port",
    "Report",
    "Score",
    "Scores",
    "export",
    "inspect",
    "quietly",
    "verify",
]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name], __name__), name)
