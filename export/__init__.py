"""Checked export of Keras models. Importing this package loads no framework."""

import importlib
from typing import TYPE_CHECKING, Any

from .errors import CheckFailed

if TYPE_CHECKING:
    from keras_bn import InputError

    from .inspection import InspectReport, inspect
    from .pipeline import export, verify
    from .report import Report

_HOMES = {
    "InputError": "keras_bn",
    "InspectReport": ".inspection",
    "Report": ".report",
    "export": ".pipeline",
    "inspect": ".inspection",
    "verify": ".pipeline",
}

__all__ = ["CheckFailed", "InputError", "InspectReport", "Report", "export", "inspect", "verify"]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name], __name__), name)
