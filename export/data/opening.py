"""Open the user's data for a model, and take from it what the model does not declare."""

from collections.abc import Sequence

import keras
import numpy as np

from keras_bn import InputError
from keras_bn.data import Data, Nest, PixelRange

from ..model import Inputs, InputShape, declares_inputs, inputs_of

# The rows in which an axis may show that its size varies.
_ROWS_FOR_SHAPES = 16


def open_data(
    model: keras.Model,
    data: Nest,
    *,
    labels: Nest = None,
    pixel_range: PixelRange | None = None,
    input_shape: InputShape | None = None,
) -> Data | None:
    """`data` as rows that fit `model`, or None if there is none.

    Raises:
        InputError: If the data cannot be read, or options come without it.
    """
    if data is None and (labels is not None or pixel_range is not None):
        raise InputError("--labels and --pixel-range describe the data. Pass --data (data=) too.")
    if data is None or isinstance(data, Data):
        return data
    shapes = (
        [port.shape for port in inputs_of(model, None, input_shape).ports] if input_shape else []
    )
    return Data(model, data, labels=labels, pixel_range=pixel_range, shapes=shapes)


def inputs_for(
    model: keras.Model, data: Data | None, input_shape: InputShape | None = None
) -> Inputs:
    """The declared inputs or, for a subclassed model, those of the data.

    An axis whose size varies in the data is free.
    """
    if data is None or declares_inputs(model):
        return inputs_of(model, None, input_shape)
    inputs = inputs_of(model, data.pack(data.first.arrays), input_shape)
    is_stream = data.count is None
    if input_shape or not is_stream:
        return inputs
    parts = [data.first, *data.sample(_ROWS_FOR_SHAPES)]
    arrays = zip(*(part.arrays for part in parts), strict=True)
    return inputs.with_shapes(_common_shape(each) for each in arrays)


def _common_shape(arrays: Sequence[np.ndarray]) -> tuple[int | None, ...]:
    axes = zip(*(x.shape[1:] for x in arrays), strict=False)
    return (None, *(sizes[0] if len(set(sizes)) == 1 else None for sizes in axes))
