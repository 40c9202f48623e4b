"""Batch renormalization (Ioffe, 2017), with the state and options of Keras's layer.

    y = gamma * (r * xhat + d) + beta,   r = batch std / moving std,
                                         d = (batch mean - moving mean) / moving std

r and d are clipped, and are constants to the gradient.
"""

import math
from collections.abc import Mapping
from typing import Any

from keras import ops

from . import averages
from .kernels import Moments, Tensor


def checked_clipping(clipping: Mapping[str, float] | None) -> dict[str, float]:
    """Return `renorm_clipping` as a dict, or say what is wrong with it."""
    limits = dict(clipping or {})
    given = {key: value for key, value in limits.items() if value is not None}
    if set(limits) - {"rmin", "rmax", "dmax"}:
        expected = "only the keys 'rmin', 'rmax' and 'dmax'"
    elif given.get("rmax", math.inf) < given.get("rmin", 0) or given.get("dmax", 0) < 0:
        expected = "rmin <= rmax and dmax >= 0"
    else:
        return limits
    raise ValueError(f"`renorm_clipping` must have {expected}. Received: {clipping}")


def add_weights(layer: Any) -> None:
    """Add the three extra statistics, under the names and in the order that Keras has them."""

    def stddev(shape: tuple[int], dtype: str) -> Tensor:
        return ops.sqrt(layer.moving_variance_initializer(shape, dtype=dtype))

    layer.moving_stddev = layer.add_statistic("moving_stddev", stddev)
    layer.renorm_mean = layer.add_statistic("renorm_mean", layer.moving_mean_initializer)
    layer.renorm_stddev = layer.add_statistic("renorm_stddev", stddev)


def correction(layer: Any, batch: Moments) -> tuple[Tensor, Tensor]:
    """r and d for this batch."""
    limits, dtype = layer.renorm_clipping, batch.mean.dtype
    stddev = ops.maximum(ops.cast(layer.renorm_stddev, dtype), math.sqrt(layer.epsilon))
    r = ops.sqrt(batch.variance + layer.epsilon) / stddev
    d = (batch.mean - ops.cast(layer.renorm_mean, dtype)) / stddev
    if limits.get("rmin") is not None:
        r = ops.maximum(r, limits["rmin"])
    if limits.get("rmax") is not None:
        r = ops.minimum(r, limits["rmax"])
    if limits.get("dmax") is not None:
        d = ops.clip(d, -limits["dmax"], limits["dmax"])
    return ops.stop_gradient(r), ops.stop_gradient(d)


def update(layer: Any, sample: averages.Sample, weight: Tensor, updates: Tensor) -> None:
    """Average the standard deviation, as the paper does, and derive the moving variance."""
    stddev, usable = ops.sqrt(sample.variance + layer.epsilon), sample.usable
    renorm_weight = averages.rate(layer.renorm_momentum, updates)
    averages.blend(layer.renorm_mean, sample.mean, renorm_weight, usable)
    averages.blend(layer.renorm_stddev, stddev, renorm_weight, usable)
    moving = averages.blend(layer.moving_stddev, stddev, weight, usable)
    variance = ops.relu(ops.square(moving) - layer.epsilon)
    averages.blend(layer.moving_variance, variance, 1.0, usable)
