"""Refuse data that a model's BNs have plainly never seen the like of."""

import keras

from keras_bn import InputError, statistics
from keras_bn.data import Data, Rows

from ..model import Arrays, Inputs

_ROWS = 256


def scale_advice(model: keras.Model, data: Data | None) -> str | None:
    return statistics.scale_advice(data) if data else None


def require_trained_scale(data: Data) -> None:
    """Raise `InputError` unless `data` is scaled about as the training data was."""
    statistics.require_pixel_range(data)
    _require(data, data.sample(min(_ROWS, data.rows_in(2**25))))


def require_familiar_scale(
    model: keras.Model, source: Data | Inputs, rows: Arrays | None = None
) -> None:
    if isinstance(source, Data):
        return require_trained_scale(source)
    _require(Data(model, source.pack(rows)), [Rows(rows or [])])


def _require(data: Data, parts: list[Rows]) -> None:
    if finding := statistics.unfamiliar_scale(data, parts):
        fix = statistics.scale_advice(data) or (
            "Preprocess it as in training (0-1 or 0-255?), or run `keras-bn inspect --data` if it "
            "already is."
        )
        raise InputError(f"The data is scaled differently from the training data. {finding} {fix}")
