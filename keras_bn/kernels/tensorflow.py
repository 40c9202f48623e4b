"""The kernels for TensorFlow, each a forward pass and its gradient in closed form.

Automatic differentiation of the definition writes a dozen input-sized tensors. On a CPU, a large
input costs two here, y and dx: by oneDNN's fused operations, or else compiled by XLA.

On a CPU, `reduce_sum` and `FusedBatchNormV3` add rows one after another in float32. Over 100,000
ReLU outputs that puts the normalized values off by 1e-3. So the moments add a few hundred values
at most in float32, and the partial sums in float64.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import tensorflow as tf
from tensorflow.python.util._pywrap_util_port import IsMklEnabled

from . import portable
from .portable import Moments, ReplicaSum, Tensor, Total

# Elements from which the fused operations repay their set-up, and XLA soon repays compiling.
LARGE = 100_000
WORTH_COMPILING = 500_000
_SMALL_BATCH = 512
_BLOCK = 128
_SHARDS = 4  # A sum of products runs one shard per thread.
# E[x^2] - mean^2 multiplies the sums' rounding error by 1 + mean^2 / variance.
_MAX_SQUARED_OFFSET = 9.0

Two = tuple[Tensor, Tensor]
Three = tuple[Tensor, Tensor, Tensor]


class Kernel(NamedTuple):
    """The two passes. `count` is the number of values per channel, but at least 1."""

    forward: Callable[..., Three]  # x, gamma, beta, count -> y, mean, variance
    backward: Callable[..., Three]  # dy, x, gamma, mean, variance, count -> dx, dgamma, dbeta


class Sums(NamedTuple):
    """What the plain kernel adds up, for each channel."""

    moments: Callable[..., Two]  # x, count -> mean, variance
    gradients: Callable[..., Two]  # dy, x, mean -> the sums of dy and of dy * (x - mean)


def moments(x: Tensor, axis: int, mask: Tensor = None) -> Moments:
    """See `portable.moments`."""
    return portable.moments(x, axis, mask, _total_in_blocks)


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
    x.set_shape([gamma.shape[0] if i == axis else None for i in range(x.shape.rank)])
    if mask is not None or across is not None:
        return portable.normalize(
            x,
            gamma,
            beta,
            axis=axis,
            epsilon=epsilon,
            mask=mask,
            across=across,
            total=_total_in_blocks,
        )
    x, size = tf.cast(x, gamma.dtype), _size(x)
    count = (size if isinstance(size, int) else tf.cast(size, x.dtype)) / x.shape[axis]
    divisor = portable.at_least_one(count)
    kernel = _fastest(x, size, axis, epsilon)

    # Tapes are kept from watching the kernels, which would then store intermediate tensors.
    @tf.custom_gradient
    def forward(x: Tensor, gamma: Tensor, beta: Tensor) -> tuple[Three, Callable[..., Three]]:
        y, mean, variance = kernel.forward(*map(tf.stop_gradient, (x, gamma, beta)), divisor)
        for tensor, like in ((y, x), (mean, gamma), (variance, gamma)):
            tensor.set_shape(like.shape)

        @tf.custom_gradient
        def backward(*inputs: Tensor) -> tuple[Three, Callable[..., Three]]:
            gradients = kernel.backward(*map(tf.stop_gradient, inputs), mean, variance, divisor)
            return gradients, functools.partial(_second_order, inputs, axis, epsilon)

        def gradient(dy: Tensor, *_: Tensor) -> Tensor:
            # The identity brings each tensor into the backward graph, where the next can find it.
            return backward(*(tf.identity(tf.convert_to_tensor(t)) for t in (dy, x, gamma)))

        return (y, mean, variance), gradient

    y, mean, variance = forward(x, tf.convert_to_tensor(gamma), tf.convert_to_tensor(beta))
    return y, Moments(mean, variance, count)


def _second_order(
    inputs: tuple[Tensor, ...], axis: int, epsilon: float, *upstream: Tensor
) -> Three:
    """The gradients of dy, x and gamma, given those of dx, dgamma and dbeta.

    They follow from dx = gamma * inverse * project(dy) and dgamma = sum(dy * xhat).
    """
    dy, x, gamma = inputs
    spread = functools.partial(portable.along, axis=axis, rank=x.shape.rank)
    ddx, ddgamma, ddbeta = upstream[0], spread(upstream[1]), spread(upstream[2])
    batch = moments(x, axis)
    inverse = spread(tf.math.rsqrt(batch.variance + epsilon))
    xhat, scale = (x - spread(batch.mean)) * inverse, spread(gamma) * inverse

    def mean(values: Tensor) -> Tensor:
        return spread(_total_in_blocks(values, axis)) / portable.at_least_one(batch.count)

    def project(values: Tensor) -> Tensor:
        return values - mean(values) - xhat * mean(values * xhat)

    of_dy, of_ddx = project(dy), project(ddx)
    curvature = xhat * mean(ddx * of_dy) + of_ddx * mean(dy * xhat) + of_dy * mean(ddx * xhat)
    return (
        scale * of_ddx + ddgamma * xhat + ddbeta,
        inverse * (ddgamma * of_dy - scale * curvature),
        _total_in_blocks(inverse * ddx * of_dy, axis),
    )


# Choosing a kernel


def _fastest(x: Tensor, size: Tensor, axis: int, epsilon: float) -> Kernel:
    """The kernel for x. Where the shape is free, it chooses at run time."""
    if x.dtype != tf.float32 or not _on_cpu_kernels():
        return _plain(axis, epsilon, _sums(axis))
    channels, view_rank = x.shape[axis], 2 if axis == x.shape.rank - 1 else 3
    # With one or two channels the fused operations leave the vector units idle.
    fused = IsMklEnabled() and view_rank == 2 and channels > 2
    large = _uncompiled(view_rank, fused, epsilon)
    if not isinstance(size, int):
        large = _shared_uncompiled((None, channels, None)[:view_rank], fused, epsilon)
    if not fused and _shape_may_recur(x):
        large = _either(_worth_compiling(x, size), _compiled(view_rank, epsilon), large)
    small = _plain(axis, epsilon, _sums(axis, _small_total))
    return _either(size <= LARGE, small, _on_view(large, axis))


def _on_cpu_kernels() -> bool:
    """XLA and accelerators sum as a tree, and XLA fuses by itself."""
    return tf.__internal__.get_enclosing_xla_context() is None and all(
        device.device_type == "CPU" for device in tf.config.get_visible_devices()
    )


def _shape_may_recur(x: Tensor) -> bool:
    """XLA takes 0.1 s for each new shape, so it gets only those where at most the batch is free."""
    return not tf.executing_eagerly() and x.shape[1:].is_fully_defined()


def _worth_compiling(x: Tensor, size: Tensor) -> Tensor:
    """Of free batch sizes only the powers of two are compiled: the usual ones, and few."""
    if isinstance(size, int):
        return size >= WORTH_COMPILING
    batch = tf.shape(x)[0]
    return (size >= WORTH_COMPILING) & (tf.bitwise.bitwise_and(batch, batch - 1) == 0)


def _either(condition: Tensor, then: Kernel, otherwise: Kernel) -> Kernel:
    if isinstance(condition, bool):
        return then if condition else otherwise

    def choosing(first: Callable[..., Three], second: Callable[..., Three]) -> Callable[..., Three]:
        return lambda *inputs: tf.cond(condition, lambda: first(*inputs), lambda: second(*inputs))

    return Kernel(*map(choosing, then, otherwise))


def _on_view(kernel: Kernel, axis: int) -> Kernel:
    """A kernel for any shape, from one for the shapes of `_view`."""

    def forward(x: Tensor, *others: Tensor) -> Three:
        y, mean, variance = kernel.forward(_view(x, axis), *others)
        return tf.reshape(y, tf.shape(x)), mean, variance

    def backward(dy: Tensor, x: Tensor, *others: Tensor) -> Three:
        dy.set_shape(x.shape)
        dx, dgamma, dbeta = kernel.backward(_view(dy, axis), _view(x, axis), *others)
        return tf.reshape(dx, tf.shape(x)), dgamma, dbeta

    return Kernel(forward, backward)


def _view(x: Tensor, axis: int) -> Tensor:
    """x as (rows, channels) or, if axes follow the channels, as (rows, channels, values)."""
    if axis == x.shape.rank - 1:
        return tf.reshape(x, [-1, x.shape[axis]])
    before, after = tf.shape(x)[:axis], tf.shape(x)[axis + 1 :]
    return tf.reshape(x, [tf.reduce_prod(before), x.shape[axis], tf.reduce_prod(after)])


def _size(x: Tensor) -> Tensor:
    """The number of elements: an int where it is known."""
    known = x.shape.num_elements()
    return tf.size(x, tf.int64) if known is None else known


def _traced(kernel: Kernel, shape: tuple[int | None, ...], **options: object) -> Kernel:
    """`kernel` as two TensorFlow functions, for views of that shape."""
    view, vector, count = tf.TensorSpec(shape), tf.TensorSpec([shape[1]]), tf.TensorSpec([])

    def trace(function: Callable[..., Three], *specs: tf.TensorSpec) -> Callable[..., Three]:
        with tf.init_scope():
            traced = tf.function(function, autograph=False, **options).get_concrete_function(*specs)
        return lambda *inputs: traced(*map(tf.convert_to_tensor, inputs))

    return Kernel(
        trace(kernel.forward, view, vector, vector, count),
        trace(kernel.backward, view, view, vector, vector, vector, count),
    )


@functools.cache
def _compiled(rank: int, epsilon: float) -> Kernel:
    """The plain kernel under XLA. All layers share it, and so what it has compiled."""
    return _traced(_plain(1, epsilon, _sums(1)), (None,) * rank, jit_compile=True)


def _uncompiled(rank: int, fused: bool, epsilon: float) -> Kernel:
    if fused:
        return _fused(epsilon)
    if rank == 2:
        by_columns = Sums(lambda x, count: _column_moments(x, epsilon), _column_gradients)
        return _plain(1, epsilon, by_columns)
    return _plain(1, epsilon, _sums(1, _total_in_blocks, _total_in_blocks))


@functools.cache
def _shared_uncompiled(shape: tuple[int | None, ...], fused: bool, epsilon: float) -> Kernel:
    """`_uncompiled` as one call: it is traced once, and costs a step nothing unless it runs."""
    return _traced(
        _uncompiled(len(shape), fused, epsilon), shape, experimental_attributes={"_noinline": True}
    )


# The kernels


def _plain(axis: int, epsilon: float, sums: Sums) -> Kernel:
    """The definition in the fewest operations."""

    def forward(x: Tensor, gamma: Tensor, beta: Tensor, count: Tensor) -> Three:
        spread = functools.partial(portable.along, axis=axis, rank=x.shape.rank)
        mean, variance = sums.moments(x, count)
        scale = gamma * tf.math.rsqrt(variance + epsilon)
        return x * spread(scale) + spread(beta - mean * scale), mean, variance

    def backward(
        dy: Tensor, x: Tensor, gamma: Tensor, mean: Tensor, variance: Tensor, count: Tensor
    ) -> Three:
        spread = functools.partial(portable.along, axis=axis, rank=x.shape.rank)
        inverse = tf.math.rsqrt(variance + epsilon)
        dbeta, covariation = sums.gradients(dy, x, mean)
        dgamma = covariation * inverse
        # Using the centred values here too would make XLA store them.
        slope = dgamma * inverse / count
        dx = dy - x * spread(slope) + spread(mean * slope - dbeta / count)
        return dx * spread(gamma * inverse), dgamma, dbeta

    return Kernel(forward, backward)


def _fused(epsilon: float) -> Kernel:
    """Our own moments of a matrix's columns, then the fused operations for y and the gradients."""

    def forward(x: Tensor, gamma: Tensor, beta: Tensor, count: Tensor) -> Three:
        mean, variance = _column_moments(x, epsilon)
        y, *_ = tf.raw_ops.FusedBatchNormV3(
            x=tf.reshape(x, [-1, 1, 1, x.shape[1]]),
            scale=gamma,
            offset=beta,
            mean=mean,
            variance=variance,
            epsilon=epsilon,
            is_training=False,
        )
        return tf.squeeze(y, [1, 2]), mean, variance

    def backward(
        dy: Tensor, x: Tensor, gamma: Tensor, mean: Tensor, variance: Tensor, count: Tensor
    ) -> Three:
        # On a CPU the two reserve spaces are the mean and the biased variance.
        dx, dgamma, dbeta, *_ = tf.raw_ops.FusedBatchNormGradV3(
            y_backprop=tf.reshape(dy, [-1, 1, 1, x.shape[1]]),
            x=tf.reshape(x, [-1, 1, 1, x.shape[1]]),
            scale=gamma,
            reserve_space_1=mean,
            reserve_space_2=variance,
            reserve_space_3=tf.zeros([0]),
            epsilon=epsilon,
            is_training=True,
        )
        return tf.squeeze(dx, [1, 2]), dgamma, dbeta

    return Kernel(forward, backward)


# Accurate sums. A matrix of shape (m, C) is viewed as (rows, m / rows * C), which costs no copy,
# and keeps the vector units full however few the channels.


def _sums(
    axis: int, total: Total = portable.channel_total, gradient_total: Total = portable.channel_total
) -> Sums:
    """The sums as defined, of centred copies."""

    def moments(x: Tensor, count: Tensor) -> Two:
        mean = total(x, axis) / count
        squares = tf.math.squared_difference(x, portable.along(mean, axis, x.shape.rank))
        return mean, total(squares, axis) / count

    def gradients(dy: Tensor, x: Tensor, mean: Tensor) -> Two:
        centred = x - portable.along(mean, axis, x.shape.rank)
        return gradient_total(dy, axis), gradient_total(dy * centred, axis)

    return Sums(moments, gradients)


def _small_total(x: Tensor, axis: int) -> Tensor:
    """Sum over every axis but `axis`, in the fewest operations."""
    if axis > 0 and x.shape[0] is not None and x.shape[0] <= _SMALL_BATCH:
        x, axis = tf.reduce_sum(x, 0), axis - 1
    if x.shape.rank == 1:
        return x
    return tf.cast(portable.channel_total(tf.cast(x, tf.float64), axis), x.dtype)


def _total_in_blocks(x: Tensor, axis: int) -> Tensor:
    """Sum over every axis but `axis`, at memory speed."""
    if not _on_cpu_kernels():
        return portable.channel_total(x, axis)
    view = _view(x, axis)
    # TensorFlow sums a trailing axis as a tree, which is accurate.
    matrix = view if view.shape.rank == 2 else tf.reduce_sum(view, 2)
    block = _largest_divisor(_size(matrix) // x.shape[axis], _BLOCK)
    partial = tf.reduce_sum(tf.reshape(matrix, [block, -1]), 0)
    return tf.cast(_combine(partial, x.shape[axis]), x.dtype)


def _column_moments(matrix: Tensor, epsilon: float) -> Two:
    """Mean and variance of each column in two reads; centred first only where that matters."""
    count = tf.cast(tf.shape(matrix)[0], tf.float64)
    exact_mean = _column_sums(matrix) / count
    mean, offset = tf.cast(exact_mean, tf.float32), tf.square(exact_mean)
    estimate = tf.maximum(_column_products(matrix, matrix) / count - offset, 0)

    def of_centred() -> Tensor:
        centred = matrix - mean
        return _column_products(centred, centred) / count

    accurate = tf.reduce_all(offset <= _MAX_SQUARED_OFFSET * (estimate + epsilon))
    return mean, tf.cast(tf.cond(accurate, lambda: estimate, of_centred), tf.float32)


def _column_gradients(dy: Tensor, matrix: Tensor, mean: Tensor) -> Two:
    """See `Sums.gradients`; this makes no copy."""
    total = tf.cast(_column_sums(dy), tf.float32)
    return total, tf.cast(_column_products(dy, matrix), tf.float32) - mean * total


def _column_sums(matrix: Tensor) -> Tensor:
    """A product with ones runs at memory speed, twice as fast as reduce_sum."""
    block = _largest_divisor(_size(matrix) // matrix.shape[1], _BLOCK)
    partial = tf.matmul(tf.ones([1, block]), tf.reshape(matrix, [block, -1]))
    return _combine(partial, matrix.shape[1])


def _column_products(a: Tensor, b: Tensor) -> Tensor:
    """The sum of a * b for each column: the filter gradient of a 1 x 1 depthwise convolution."""
    rows = _size(a) // a.shape[1]
    shards = _largest_divisor(rows, _SHARDS)
    shape = [shards, 1, _largest_divisor(rows // shards, _BLOCK // _SHARDS), -1]
    image, gradient = tf.reshape(a, shape), tf.reshape(b, shape)
    partial = tf.nn.depthwise_conv2d_backprop_filter(
        image, [1, 1, tf.shape(image)[3], 1], gradient, strides=[1, 1, 1, 1], padding="VALID"
    )
    return _combine(partial, a.shape[1])


def _largest_divisor(number: Tensor, limit: int) -> Tensor:
    if isinstance(number, int):
        return max(d for d in range(1, limit + 1) if number % d == 0)
    candidates = tf.range(1, limit + 1, dtype=tf.int64)
    return tf.reduce_max(tf.where(number % candidates == 0, candidates, 1))


def _combine(partial_sums: Tensor, channels: int) -> Tensor:
    return tf.reduce_sum(tf.cast(tf.reshape(partial_sums, [-1, channels]), tf.float64), 0)
