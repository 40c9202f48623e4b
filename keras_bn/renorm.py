"""Batch renormalization (Ioffe, 2017), with the state and options of Keras's layer.

    y = gamma * (r * xhat + d) + beta,   r = batch std / moving std,
                                         d = (batch mean - moving mean) / moving std

r and d are clipped, and are constants to the gradient.
"""

import math

import keras
from keras import ops

from .averages import Step
from .kernels import Moments, Tensor


def correction(layer: keras.Layer, batch: Moments) -> tuple[Tensor, Tensor]:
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


def blend(layer: keras.Layer, old: Tensor, sample: Tensor, step: Step) -> Tensor:
    """Average the standard deviation, as the paper does, and derive the moving variance."""
    mean, stddev = sample[0], ops.sqrt(sample[1] + layer.epsilon)
    for average, value, momentum in (
        (layer.renorm_mean, mean, layer.renorm_momentum),
        (layer.renorm_stddev, stddev, layer.renorm_momentum),
        (layer.moving_stddev, stddev, layer.momentum),
    ):
        average.assign(step.move(ops.convert_to_tensor(average), value, momentum))
    variance = ops.relu(ops.square(layer.moving_stddev) - layer.epsilon)
    return ops.stack(
        [step.move(old[0], mean, layer.momentum), ops.where(step.usable, variance, old[1])]
    )
