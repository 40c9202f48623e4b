"""Stateless training-mode batch normalization: x, gamma, beta -> y and the batch's moments."""

import keras

from .portable import Moments, Tensor

if keras.config.backend() == "tensorflow":
    from .tensorflow import moments, normalize, pooled, replica_sum
else:
    from .portable import moments, normalize, pooled, replica_sum

__all__ = ["Moments", "Tensor", "moments", "normalize", "pooled", "replica_sum"]
