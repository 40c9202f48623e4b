"""Moving averages that warm up, ignore bad batches and agree across replicas."""

from typing import NamedTuple

import keras
from keras import ops

from .kernels import Moments, Tensor, replica_sum
from .kernels.portable import at_least_one

# The update count of statistics that need no warm-up. A float32 counter stops here by itself.
WARM = float(2**24)
_WARM_UP_SCALE = 10.0


class Sample(NamedTuple):
    """What one batch says about the population, and whether to believe it."""

    mean: Tensor
    variance: Tensor
    usable: Tensor


def sample(batch: Moments, *, pool_replicas: bool) -> Sample:
    """The batch's mean and unbiased variance; unusable if not finite, or from under two values."""
    mean, variance, count = batch
    if pool_replicas and (across := replica_sum()):
        own, own_mean = ops.convert_to_tensor(count, mean.dtype), mean
        count = across(own)
        mean = across(own * own_mean) / at_least_one(count)
        variance = across(own * (variance + ops.square(own_mean - mean))) / at_least_one(count)
    variance = variance * (count / at_least_one(count - 1))
    # A NaN or infinite mean makes the variance NaN, and NaN fails every comparison.
    usable = ops.all(variance < float("inf"))
    if not (isinstance(count, float) and count > 1):
        usable = ops.logical_and(usable, count > 1)
    return Sample(ops.stop_gradient(mean), ops.stop_gradient(variance), usable)


def rate(momentum: float, updates: Tensor) -> Tensor:
    """The weight of the next batch: 1 - min(momentum, t / (t + 10)) after t updates.

    A momentum of 1 means that the statistics never move, so it gets no warm-up.
    """
    if momentum == 1:
        return 0.0
    return ops.maximum(_WARM_UP_SCALE / (updates + _WARM_UP_SCALE), 1 - momentum)


def blend(average: keras.Variable, value: Tensor, weight: Tensor, usable: Tensor) -> Tensor:
    """Move `average` toward `value` if the sample is usable, and return its new value."""
    old = ops.convert_to_tensor(average)
    new = ops.where(usable, old + (ops.cast(value, old.dtype) - old) * weight, old)
    average.assign(new)
    return new
