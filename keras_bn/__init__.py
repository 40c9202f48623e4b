"""Batch normalization for Keras 3: the layer, population statistics and folding."""

from .conversion import convert
from .errors import InputError
from .folding.driver import fold
from .folding.report import FoldReport, FoldResult
from .layer import BatchNorm
from .recalibration import Recalibrate, recalibrate

__all__ = [
    "BatchNorm",
    "FoldReport",
    "FoldResult",
    "InputError",
    "Recalibrate",
    "convert",
    "fold",
    "recalibrate",
]
