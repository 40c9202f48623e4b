"""Moving averages that warm up and ignore bad batches.

Each operation here is a launch on a GPU, and most of a small layer's time on a CPU. So mean and
variance are the two rows of one tensor, and all checks share one reduction.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import keras

from .kernels import Moments, Tensor, constant
from .kernels import quick_ops as ops
from .kernels.portable import at_least_one

# An average over a span of s batches moves 1 / s of the way to each. The warm-up starts at 1 and
# adds a tenth with each update, so update t has the momentum t / (t + 10).
_GROWTH = 0.1
_WARM = 1e30  # The span of statistics that need no warm-up.
_NEW_LAYER = ((0.0,), (1.0,))


class Step(NamedTuple):
    """One update: whether its batch is to be believed, and the longest span the warm-up allows."""

    usable: Tensor
    span: Tensor

    def move(self, average: Tensor, value: Tensor, momentum: float) -> Tensor:
        """`average`, moved toward `value` with `momentum`, or faster during the warm-up."""
        if momentum == 1:  # This means that the statistics never move, so it gets no warm-up.
            return average
        span = ops.minimum(self.span, constant(1 / (1 - momentum), self.span))
        # A compiler may compute this twice, and `_step` needs the same bits each time.
        # Selecting first leaves it only one way to fuse a multiplication with an addition.
        return average + (ops.where(self.usable, value, average) - average) / span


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
    step = _step(layer, old, sample, batch.count)
    new = blend(layer, old, sample, step)
    mean, variance = ops.unstack(new)
    layer.moving_mean.assign(mean)
    layer.moving_variance.assign(variance)
    layer.last_averages.assign(new)
    layer.span.assign(ops.where(step.usable, step.span + constant(_GROWTH, old), step.span))


def _step(layer: keras.Layer, old: Tensor, sample: Tensor, count: Tensor) -> Step:
    """The warm-up is judged by the averages' values: no hook sees every way of assigning them.

    Averages that the last update did not write came from somewhere and are warm, unless they
    are mean 0 and variance 1, as in a new layer.
    """
    checks = [
        # A mean that is not finite makes the variance NaN, and NaN fails every comparison.
        sample < constant(math.inf, sample),
        old == layer.last_averages.value,
        old == constant(_NEW_LAYER, old),
    ]
    usable, untouched, new = ops.unstack(ops.all(ops.stack(checks), (1, 2)))
    if not (isinstance(count, float) and count > 1):
        usable = usable & (count > 1)
    span = ops.where(untouched, layer.span.value, constant(_WARM, old))
    return Step(usable, ops.where(new, constant(1.0, old), span))
