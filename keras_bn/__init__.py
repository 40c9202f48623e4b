"""Batch normalization for Keras 3: the layer, population statistics and folding."""

from .conversion import convert
from .errors import InputError
from .folding import Block, FoldReport, FoldResult, Outcome, fold
from .layer import BatchNorm
from .statistics import Recalibrate, recalibrate

__all__ = [
    "BatchNorm",
    "Block",
    "FoldReport",
    "FoldResult",
    "InputError",
    "Outcome",
    "Recalibrate",
    "convert",
    "fold",
    "recalibrate",
]
