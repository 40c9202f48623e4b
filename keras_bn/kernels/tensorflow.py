"""The kernel tuned for TensorFlow on a CPU, and the sum over `tf.distribute` replicas.

Automatic differentiation of the portable kernel writes a dozen input-sized tensors. This one
writes two: y and dx. It compiles nothing, so shapes may change at every step for free.
"""

import math
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from . import portable
from .portable import Moments, ReplicaSum, Tensor
from .tensorflow_sums import channel_total, column_square_sums, column_sums

# Below this many elements the fused ops' set-up costs more than they save.
LARGE = 100_000
_TYPICAL_FREE_SIZE = 64
# E[x^2] - mean^2 multiplies the sums' rounding error by 1 + mean^2 / variance.
_MAX_SQUARED_OFFSET = 9.0

Forward = tuple[tuple[Tensor, Tensor, Tensor], Callable[..., Any]]


def replica_sum() -> ReplicaSum | None:
    """A differentiable sum over the replicas, or None where there is only one."""
    context = tf.distribute.get_replica_context()
    if context is None or context.num_replicas_in_sync == 1:
        return None
    return lambda value: context.all_reduce(tf.distribute.ReduceOp.SUM, value)


def pooled(batch: Moments) -> Moments:
    """The moments of all replicas' batches together, or `batch` where the replicas cannot meet.

    They cannot in a loop or a branch, which each may run a different number of times, and
    MirroredStrategy does not let them inside a nested `tf.function`.
    """
    across = replica_sum()
    graph = tf.compat.v1.get_default_graph()
    if across is None or _in_control_flow(graph):
        return batch
    own = tf.convert_to_tensor(batch.count, batch.mean.dtype)
    try:
        count = across(own)
    except RuntimeError:
        return batch
    divisor = portable.at_least_one(count)
    mean = across(own * batch.mean) / divisor
    return Moments(mean, across(own * (batch.variance + (batch.mean - mean) ** 2)) / divisor, count)


def _in_control_flow(graph: tf.Graph) -> bool:
    if not hasattr(graph, "outer_graph"):
        return False
    return graph.is_control_flow_graph or _in_control_flow(graph.outer_graph)


def _on_cpu_kernels() -> bool:
    """XLA and accelerators sum as a tree and fuse by themselves: they get the portable kernel."""
    return tf.__internal__.get_enclosing_xla_context() is None and all(
        device.device_type == "CPU" for device in tf.config.get_visible_devices()
    )


def moments(x: Tensor, axis: int, mask: Tensor = None) -> Moments:
    """See `portable.moments`."""
    return portable.moments(x, axis, mask, channel_total)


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
    tuned = _on_cpu_kernels()
    if not tuned or mask is not None or across is not None:
        total = channel_total if tuned else portable.channel_total
        return portable.normalize(
            x, gamma, beta, axis=axis, epsilon=epsilon, mask=mask, across=across, total=total
        )
    size = math.prod(_TYPICAL_FREE_SIZE if n is None else n for n in x.shape)
    # With one or two channels the fused ops leave the vector units idle.
    fused = size >= LARGE and x.shape[axis] > 2 and x.dtype == tf.float32
    kernel = _large if fused else _small
    y, mean, variance = tf.custom_gradient(lambda x, g, b: kernel(x, g, b, axis, epsilon))(
        x, tf.convert_to_tensor(gamma), tf.convert_to_tensor(beta)
    )
    # The gradients below are those of y alone.
    batch = Moments(
        tf.stop_gradient(mean), tf.stop_gradient(variance), portable.count_values(x, axis)
    )
    return y, batch


def _small(x: Tensor, gamma: Tensor, beta: Tensor, axis: int, epsilon: float) -> Forward:
    """The portable forward pass, with its gradient in closed form."""
    y, batch = portable.normalize(x, gamma, beta, axis=axis, epsilon=epsilon, total=channel_total)
    rank = len(x.shape)
    others = [i for i in range(rank) if i != axis]

    def spread(vector: Tensor) -> Tensor:
        return portable.along(vector, axis, rank)

    def gradient(dy: Tensor, *_: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        count = portable.at_least_one(batch.count)
        inverse = tf.math.rsqrt(batch.variance + epsilon)
        centred = x - spread(batch.mean)
        dbeta = tf.reduce_sum(dy, others)
        dgamma = tf.reduce_sum(dy * centred, others) * inverse
        dx = dy - spread(dbeta / count) - centred * spread(dgamma * inverse / count)
        return dx * spread(gamma * inverse), dgamma, dbeta

    return (y, batch.mean, batch.variance), gradient


def _large(x: Tensor, gamma: Tensor, beta: Tensor, axis: int, epsilon: float) -> Forward:
    """Our own moments, then the fused ops for y and for the gradient."""
    rank, channels = len(x.shape), x.shape[axis]
    order = [*range(axis), *range(axis + 1, rank), axis]

    def to_pixels(tensor: Tensor) -> Tensor:
        moved = tensor if axis == rank - 1 else tf.transpose(tensor, order)
        return tf.reshape(moved, [-1, 1, 1, channels])

    shape = tf.gather(tf.shape(x), order)

    def from_pixels(tensor: Tensor) -> Tensor:
        moved = tf.reshape(tensor, shape)
        if axis != rank - 1:
            moved = tf.transpose(moved, [order.index(i) for i in range(rank)])
        moved.set_shape(x.shape)
        return moved

    pixels = to_pixels(x)
    mean, variance = _fast_moments(tf.stop_gradient(tf.reshape(pixels, [-1, channels])), epsilon)
    y, *_ = tf.raw_ops.FusedBatchNormV3(
        x=pixels,
        scale=gamma,
        offset=beta,
        mean=mean,
        variance=variance,
        epsilon=epsilon,
        is_training=False,
    )

    def gradient(dy: Tensor, *_: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        # On a CPU the two reserve spaces are the mean and the biased variance. This op's own
        # gradient derives both from x again, so second-order gradients are right.
        dx, dgamma, dbeta, *_unused = tf.raw_ops.FusedBatchNormGradV3(
            y_backprop=to_pixels(dy),
            x=pixels,
            scale=gamma,
            reserve_space_1=mean,
            reserve_space_2=variance,
            reserve_space_3=tf.zeros([0]),
            epsilon=epsilon,
            is_training=True,
        )
        return from_pixels(dx), dgamma, dbeta

    return (from_pixels(y), mean, variance), gradient


def _fast_moments(matrix: Tensor, epsilon: float) -> tuple[Tensor, Tensor]:
    """Mean and variance of each column in two reads; centred first only where that matters."""
    count = tf.cast(tf.shape(matrix)[0], tf.float64)
    divisor = tf.maximum(count, 1)
    exact_mean = column_sums(matrix) / divisor
    mean, offset = tf.cast(exact_mean, tf.float32), tf.square(exact_mean)
    estimate = tf.maximum(column_square_sums(matrix) / divisor - offset, 0)
    variance = tf.cond(
        tf.reduce_all(offset <= _MAX_SQUARED_OFFSET * (estimate + epsilon)),
        lambda: estimate,
        lambda: column_square_sums(matrix - mean) / divisor,
    )
    return mean, tf.cast(variance, tf.float32)
