"""The user's example data, as `keras_bn.data` reads it: the inputs it implies, and its batches."""

from keras_bn.data import Data, PixelRange, Rows, by_shape

from .cutting import batches, cut
from .opening import inputs_for, open_data
from .scale import require_trained_scale

__all__ = [
    "Data",
    "PixelRange",
    "Rows",
    "batches",
    "by_shape",
    "cut",
    "inputs_for",
    "open_data",
    "require_trained_scale",
]
