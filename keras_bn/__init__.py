"""Batch normalization for Keras 3: the layer, population statistics and folding."""

from .conversion import convert
from .errors import InputError
from .folding import FoldReport, FoldResult, fold
from .layer import BatchNorm
from .statistics import Recalibrate, recalibrate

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
