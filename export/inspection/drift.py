"""The distance between a BN's stored statistics and those of some data."""

from dataclasses import dataclass

import keras
import numpy as np

from keras_bn import statistics
from keras_bn.graph import to_numpy


@dataclass(frozen=True)
class Drift:
    """Over channels: the RMS of the mean's error in standard deviations, and the median ratio
    of the data's standard deviation to the stored one."""

    mean_shift: float
    std_ratio: float

    @staticmethod
    def of(layer: keras.Layer, data: statistics.Running) -> "Drift":
        actual = np.sqrt(data.variance + layer.epsilon)
        stored = np.sqrt(to_numpy(layer.moving_variance) + layer.epsilon)
        shift = (to_numpy(layer.moving_mean) - data.mean) / actual
        return Drift(float(np.sqrt(np.square(shift).mean())), float(np.median(actual / stored)))
