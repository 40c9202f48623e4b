"""The kernel for JAX: the definition, arranged so that XLA stores no centred copy of x."""

import functools
import math

import jax
import jax.numpy as jnp

from . import portable
from .portable import Moments, ReplicaSum, Tensor

# Rows of few channels leave the vector units idle, so several are joined, up to `_ROW` values.
_FEW_CHANNELS = 16
_ROW = 128


def normalize(
    x: Tensor,
    gamma: Tensor,
    beta: Tensor,
    *,
    axis: int,
    epsilon: float,
    mask: Tensor = None,
    across: ReplicaSum | None = None,
) -> tuple[Tensor, Moments]:
    """See `portable.normalize`. JAX shards one logical batch, so there is never an `across`."""
    channels = x.shape[axis]
    view, joined = x.astype(gamma.dtype), 1
    # XLA fuses more of a matrix, unless it has to be converted from half precision.
    if axis == x.ndim - 1 and x.dtype == gamma.dtype and mask is None:
        joined = _rows_to_join(x)
        view, axis = x.reshape(-1, joined * channels), 1
    parts = _moments(view, mask, axis)
    means, variances = (part.reshape(joined, channels) for part in parts[:2])
    mean, variance = means.mean(0), variances.mean(0) + means.var(0)
    scale = gamma * jax.lax.rsqrt(variance + epsilon)
    scale, shift = (
        portable.along(jnp.tile(vector, joined), axis, view.ndim)
        for vector in (scale, beta - mean * scale)
    )
    return (view * scale + shift).reshape(x.shape), Moments(mean, variance, parts.count * joined)


def _rows_to_join(x: Tensor) -> int:
    """Only rows of one example are joined, since the batch may be sharded."""
    rows, channels = math.prod(x.shape[1:-1]), x.shape[-1]
    if channels >= _FEW_CHANNELS:
        return 1
    return max(n for n in range(1, _ROW // channels + 1) if rows % n == 0)


@functools.partial(jax.custom_jvp, nondiff_argnums=(2,))
def _moments(x: Tensor, mask: Tensor, axis: int) -> Moments:
    batch = portable.moments(x, axis, mask)
    return batch._replace(count=jnp.asarray(batch.count, x.dtype))


@_moments.defjvp
def _moments_derivative(
    axis: int, primals: tuple[Tensor, Tensor], tangents: tuple[Tensor, Tensor]
) -> tuple[Moments, Moments]:
    """d variance = 2 (E[x dx] - mean E[dx]), which needs no centred x."""
    (x, mask), (dx, _) = primals, tangents
    batch = _moments(x, mask, axis)

    def average(values: Tensor) -> Tensor:
        if mask is not None:
            values = jnp.where(jnp.expand_dims(mask, axis), values, 0)
        return portable.channel_total(values, axis) / portable.at_least_one(batch.count)

    dmean = average(dx)
    dvariance = 2 * (average(x * dx) - batch.mean * dmean)
    return batch, Moments(dmean, dvariance, jnp.zeros_like(batch.count))
