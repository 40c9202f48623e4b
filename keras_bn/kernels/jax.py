"""The kernel for JAX: the definition, arranged so that XLA stores no centred copy of x."""

import functools
import math

import jax
import jax.numpy as jnp

from . import portable
from .portable import Moments, ReplicaSum, Tensor

# Short rows leave the vector units idle, so several are joined, up to this many values.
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
    """See `portable.normalize`."""
    if mask is not None or across is not None or x.size == 0:
        return portable.normalize(
            x, gamma, beta, axis=axis, epsilon=epsilon, mask=mask, across=across
        )
    count, channels = portable.count_values(x, axis), x.shape[axis]
    view, joined = x.astype(gamma.dtype), 1
    # XLA fuses more of a matrix, unless it has to be converted from half precision.
    if axis == x.ndim - 1 and x.dtype == gamma.dtype:
        # Only rows of one example are joined, since the batch may be sharded.
        rows = math.prod(x.shape[1:-1])
        joined = max(n for n in range(1, max(_ROW // channels, 1) + 1) if rows % n == 0)
        view, axis = x.reshape(-1, joined * channels), 1
    means, variances = (part.reshape(joined, channels) for part in _moments(view, axis))
    mean, variance = means.mean(0), variances.mean(0) + means.var(0)
    scale = gamma * jax.lax.rsqrt(variance + epsilon)
    scale, shift = (
        portable.along(jnp.tile(vector, joined), axis, view.ndim)
        for vector in (scale, beta - mean * scale)
    )
    return (view * scale + shift).reshape(x.shape), Moments(mean, variance, count)


def _average(x: Tensor, axis: int) -> Tensor:
    return portable.channel_total(x, axis) / portable.count_values(x, axis)


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def _moments(x: Tensor, axis: int) -> tuple[Tensor, Tensor]:
    mean = _average(x, axis)
    return mean, _average(jnp.square(x - portable.along(mean, axis, x.ndim)), axis)


@_moments.defjvp
def _moments_derivative(
    axis: int, primals: tuple[Tensor], tangents: tuple[Tensor]
) -> tuple[tuple[Tensor, Tensor], tuple[Tensor, Tensor]]:
    """d variance = 2 (E[x dx] - mean E[dx]), which needs no centred x."""
    (x,), (dx,) = primals, tangents
    mean, variance = _moments(x, axis)
    dmean = _average(dx, axis)
    return (mean, variance), (dmean, 2 * (_average(x * dx, axis) - mean * dmean))
