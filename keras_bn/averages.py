"""Moving averages that warm up and ignore bad batches.

Mean and variance are the two rows of one tensor here, which halves the number of operations.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import keras

from .kernels import Moments, Tensor, constant
from .kernels import quick_ops as ops
from .kernels.portable import at_least_one

# The update count of statistics that need no warm-up. A float32 counter stops here by itself.
_WARM = float(2**24)
_WARM_UP_SCALE = 10.0


class Step(NamedTuple):
    """One update: whether its batch is to be believed, and how many updates came before."""

    usable: Tensor
    updates: Tensor

    def move(self, average: Tensor, value: Tensor, momentum: float) -> Tensor:
        """`average`, moved toward `value` with the momentum min(momentum, t / (t + 10))."""
        if momentum == 1:  # This means that the statistics never move, so it gets no warm-up.
            return average
        scale = constant(_WARM_UP_SCALE, self.updates)
        rate = ops.maximum(scale / (self.updates + scale), constant(1 - momentum, scale))
        # A compiler may compute this twice, and `_updates_so_far` needs the same bits each time.
        # Selecting first leaves it only one way to fuse a multiplication with an addition.
        return average + (ops.where(self.usable, value, average) - average) * rate


# Given the layer, its averages, the batch's statistics and the step, returns the new averages.
Blend = Callable[[keras.Layer, Tensor, Tensor, Step], Tensor]


def blend(layer: keras.Layer, old: Tensor, sample: Tensor, step: Step) -> Tensor:
    """The plain moving average of mean and variance."""
    return step.move(old, sample, layer.momentum)


def update(layer: keras.Layer, batch: Moments, blend: Blend) -> None:
    """Take the batch's mean and unbiased variance into the layer's averages.

    A batch that is not finite, or has under two values per channel, changes nothing.
    """
    old = ops.stack([layer.moving_mean.value, layer.moving_variance.value])
    variance = batch.variance * (batch.count / at_least_one(batch.count - 1))
    sample = ops.cast(ops.stop_gradient(ops.stack([batch.mean, variance])), old.dtype)
    # A mean that is not finite makes the variance NaN, and NaN fails every comparison.
    usable = ops.all(sample < constant(math.inf, sample))
    if not (isinstance(batch.count, float) and batch.count > 1):
        usable = usable & (batch.count > 1)
    updates = _updates_so_far(layer, old)
    new = blend(layer, old, sample, Step(usable, updates))
    layer.moving_mean.assign(new[0])
    layer.moving_variance.assign(new[1])
    layer.last_averages.assign(new)
    layer.updates.assign(updates + ops.cast(usable, updates.dtype))


def _updates_so_far(layer: keras.Layer, averages: Tensor) -> Tensor:
    """The count of updates, judged by the values: no hook sees every way of assigning them.

    Averages that the last update did not write came from somewhere and are warm, unless they
    are mean 0 and variance 1, as in a new layer.
    """
    untouched = ops.all(averages == layer.last_averages.value)
    new = ops.all(averages == constant(((0.0,), (1.0,)), averages))
    count = ops.where(untouched, layer.updates.value, constant(_WARM, averages))
    return ops.where(new, constant(0.0, averages), count)
