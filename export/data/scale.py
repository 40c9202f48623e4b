"""Refuse data that a model's BNs have plainly never seen the like of."""

from keras_bn import InputError, statistics
from keras_bn.data import Data

_ROWS, _BYTES = 256, 2**25


def require_trained_scale(data: Data) -> None:
    """Raise `InputError` unless `data` is scaled about as the training data was."""
    statistics.require_pixel_range(data)
    parts = data.sample(min(_ROWS, data.rows_in(_BYTES)))
    if finding := statistics.unfamiliar_scale(data, parts):
        fix = statistics.scale_advice(data) or (
            "Preprocess it as in training (0-1 or 0-255?), or run `keras-bn inspect --data` if it "
            "already is."
        )
        raise InputError(f"The data is scaled differently from the training data. {finding} {fix}")
