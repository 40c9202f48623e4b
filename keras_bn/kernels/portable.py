"""The definition of training-mode batch normalization, on `keras.ops`.

    y = gamma * (x - mean) / sqrt(variance + epsilon) + beta

The variance is taken of centred values: E[x^2] - E[x]^2 is 0 in float32 at a mean of 1e4.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from keras import ops

Tensor = Any
Constant = float | tuple["Constant", ...]
Total = Callable[[Tensor, int], Tensor]
ReplicaSum = Callable[[Tensor], Tensor]


class Moments(NamedTuple):
    """The mean and biased variance of each channel, over `count` values per channel."""

    mean: Tensor
    variance: Tensor
    count: Tensor


def constant(value: Constant, like: Tensor) -> Tensor:
    """A number, or nested tuples of numbers, in the dtype of `like` and on its device."""
    return ops.convert_to_tensor(value, like.dtype)


def channel_total(x: Tensor, axis: int) -> Tensor:
    """Sum over every axis but `axis`."""
    return ops.sum(x, axis=tuple(i for i in range(len(x.shape)) if i != axis))


def along(vector: Tensor, axis: int, rank: int) -> Tensor:
    """Shape a per-channel vector so that it broadcasts along `axis`."""
    return vector if axis == rank - 1 else ops.reshape(vector, (-1,) + (1,) * (rank - 1 - axis))


def count_values(x: Tensor, axis: int) -> Tensor:
    """How many values each channel has: a Python float where the shape is known."""
    count = math.prod(size for i, size in enumerate(ops.shape(x)) if i != axis)
    return float(count) if isinstance(count, int) else ops.cast(count, x.dtype)


def at_least_one(count: Tensor) -> Tensor:
    """A safe divisor, so that an empty batch gives zeros and not NaN."""
    return max(count, 1.0) if isinstance(count, float) else ops.maximum(count, 1.0)


def positions(mask: Tensor, x: Tensor, axis: int) -> Tensor:
    """`mask` as booleans in x's shape, but with one channel."""
    shape = [1 if i == axis else size for i, size in enumerate(ops.shape(x))]
    return ops.broadcast_to(ops.expand_dims(ops.cast(mask, "bool"), axis), shape)


def _centre(
    x: Tensor, axis: int, mask: Tensor, total: Total, across: ReplicaSum | None
) -> tuple[Tensor, Moments]:
    if mask is None:
        count = count_values(x, axis)
    else:
        mask = positions(mask, x, axis)
        count = ops.cast(ops.sum(mask), x.dtype)
    if across:
        count = across(ops.convert_to_tensor(count, x.dtype))
    divisor = at_least_one(count)

    def average(values: Tensor) -> Tensor:
        summed = total(values if mask is None else ops.where(mask, values, 0), axis)
        return (across(summed) if across else summed) / divisor

    mean = average(x)
    centred = x - along(mean, axis, len(x.shape))
    return centred, Moments(mean, average(ops.square(centred)), count)


def moments(x: Tensor, axis: int, mask: Tensor = None, total: Total = channel_total) -> Moments:
    """The moments of `x` by channel, where `mask` (x's shape without `axis`) is true."""
    return _centre(x, axis, mask, total, None)[1]


def normalize(
    x: Tensor,
    gamma: Tensor,
    beta: Tensor,
    *,
    axis: int,
    epsilon: float,
    mask: Tensor = None,
    across: ReplicaSum | None = None,
    total: Total = channel_total,
) -> tuple[Tensor, Moments]:
    """Normalize `x` with its own moments, taken over all replicas if `across` is given.

    `gamma` and `beta` are in the working dtype, and so are the moments. y is in that or in x's.
    """
    centred, batch = _centre(ops.cast(x, gamma.dtype), axis, mask, total, across)
    rank = len(x.shape)
    scale = gamma * ops.rsqrt(batch.variance + epsilon)
    return centred * along(scale, axis, rank) + along(beta, axis, rank), batch
