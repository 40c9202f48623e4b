"""How far the stored statistics are from those of some data, and what that does to the model."""

from dataclasses import dataclass

import keras
import numpy as np

from keras_bn import InputError, statistics
from keras_bn.graph import to_numpy

from ..data import Data, Rows, cut
from ..model import Inputs, Original
from .effect import Effect, effect_of

ROWS, MIN_ROWS, MAX_BYTES = 2048, 32, 2**28


@dataclass(frozen=True)
class Drift:
    """The distance between a BN's stored statistics and the data's.

    Attributes:
        mean_shift: The error of the stored mean in standard deviations, as RMS over the channels.
        std_ratio: The data's standard deviation over the stored one, as the channels' median.
        learns: Whether training normalizes with the batch's own statistics here. If not, the
            stored ones are part of what the model learnt, and the distance is only information.
    """

    mean_shift: float
    std_ratio: float
    learns: bool

    @staticmethod
    def of(layer: keras.Layer, data: statistics.Running, *, learns: bool) -> "Drift":
        actual = np.sqrt(data.variance + layer.epsilon)
        stored = np.sqrt(to_numpy(layer.moving_variance) + layer.epsilon)
        shift = (to_numpy(layer.moving_mean) - data.mean) / actual
        rms = float(np.sqrt(np.square(shift).mean()))
        return Drift(rms, float(np.median(actual / stored)), learns)


@dataclass(frozen=True)
class Comparison:
    """`effect` is None if no BN learns its statistics."""

    drifts: dict[str, Drift]
    effect: Effect | None
    notes: tuple[str, ...]


def compare(
    original: Original, inputs: Inputs, layers: dict[str, keras.Layer], data: Data
) -> Comparison:
    """Measure the statistics of `layers` on a sample of `data`, and try them out."""
    statistics.require_pixel_range(data)
    parts = [batch for rows in _sample(data) for batch in cut(inputs, rows)]
    # A model from a file does not say how it was trained, and advice must not do harm.
    learning = statistics.learning_batch_norms(data, by_fit=True)
    fixed = {path: layer for path, layer in layers.items() if path not in learning}
    fresh = statistics.measure(data, learning, lambda: parts, method="exact")
    found = fresh | statistics.measure(data, fixed, lambda: parts, method="as_stored")
    drifts = {
        path: Drift.of(layer, found[path], learns=path in learning)
        for path, layer in layers.items()
        if path in found
    }
    effect = effect_of(original, inputs, parts, learning, fresh) if fresh else None
    notes = [*data.notes, statistics.scale_advice(data) if data.pixel_range else None]
    if effect and effect.advised and (finding := statistics.unfamiliar_scale(data, parts[:4])):
        notes.append(f"{finding} First make sure that it is preprocessed as in training.")
    if effect and not effect.scores and parts[0].labels:
        notes.append("The labels do not fit the model's outputs, and were not used.")
    if fixed:
        notes.append(
            f"{len(fixed)} BN(s) use their stored statistics in training too, so the model has "
            "learnt to rely on those. Their figures only show how this data differs."
        )
    return Comparison(drifts, effect, tuple(filter(None, notes)))


def _sample(data: Data) -> list[Rows]:
    at_least = max(MIN_ROWS, 2 * (data.fixed_batch or 0))
    parts = data.sample(max(at_least, min(ROWS, data.rows_in(MAX_BYTES))))
    if (found := sum(map(len, parts))) < at_least:
        raise InputError(
            f"To judge statistics, {found} rows of data are too few. Pass at least {at_least}, "
            "and better a thousand."
        )
    return parts
