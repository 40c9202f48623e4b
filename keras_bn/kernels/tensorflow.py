"""The kernels for TensorFlow, each a forward pass and its gradient in closed form.

Automatic differentiation of the definition writes a dozen input-sized tensors. On a CPU, a large
input costs two here, y and dx: by oneDNN's fused operations, or else compiled by XLA.

On a CPU, `reduce_sum` and `FusedBatchNormV3` add rows one after another in float32. Over 100,000
ReLU outputs that puts the normalized values off by 1e-3. So the moments add a few hundred values
at most in float32, and the partial sums in float64.
"""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import tensorflow as tf
from keras import ops
from tensorflow.python.util._pywrap_util_port import IsMklEnabled

from . import portable
from .portable import Constant, Moments, ReplicaSum, Tensor, Total, channel_total

# Elements from which a kernel repays its set-up, the call of a shared function, and compiling.
LARGE = 150_000
WORTH_A_CALL = 300_000
WORTH_COMPILING = 1_000_000
_VECTOR = 16  # Channels in one of oneDNN's widest vectors.
_SHORT_AXES = range(8, 513)  # Long enough to shrink a sum, and short enough for float32.
_BLOCK = 128
_SHARDS = 4  # A sum of products runs one shard per thread.
# E[x^2] - mean^2 multiplies the sums' rounding error by 1 + mean^2 / variance.
_MAX_SQUARED_OFFSET = 9.0

Two = tuple[Tensor, Tensor]
Three = tuple[Tensor, Tensor, Tensor]


class Kernel(NamedTuple):
    """The two passes."""

    forward: Callable[..., Three]  # x, gamma, beta -> y, mean, variance
    backward: Callable[..., Three]  # dy, x, gamma, mean, variance -> dx, dgamma, dbeta


class Sums(NamedTuple):
    """What the plain kernel adds up, for each channel."""

    moments: Callable[..., Two]  # x -> mean, variance
    gradients: Callable[..., Two]  # dy, x, mean -> the sums of dy and of dy * (x - mean)


class QuickOps:
    """The part of `keras.ops` that each training step needs, without its cost in eager mode."""

    all, minimum, where = tf.reduce_all, tf.minimum, tf.where
    stack, unstack = tf.stack, tf.unstack
    cast, stop_gradient = tf.cast, tf.stop_gradient


def constant(value: Constant, like: Tensor) -> Tensor:
    """See `portable.constant`."""
    return tf.constant(value, like.dtype)


def moments(x: Tensor, axis: int, mask: Tensor = None) -> Moments:
    """See `portable.moments`."""
    return portable.moments(x, axis, mask, _total_in_stages)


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
    if across is not None:
        return portable.normalize(
            x,
            gamma,
            beta,
            axis=axis,
            epsilon=epsilon,
            mask=mask,
            across=across,
            total=_total_in_stages,
        )
    x = tf.cast(x, gamma.dtype)
    kept = None
    if mask is not None:
        kept = tf.stop_gradient(tf.cast(portable.positions(mask, x, axis), x.dtype))
    kernel = _fastest(x, kept, axis, epsilon)

    # Tapes are kept from watching the kernels, which would then store intermediate tensors.
    @tf.custom_gradient
    def forward(x: Tensor, gamma: Tensor, beta: Tensor) -> tuple[Three, Callable[..., Three]]:
        y, mean, variance = kernel.forward(*map(tf.stop_gradient, (x, gamma, beta)))
        for tensor, like in ((y, x), (mean, gamma), (variance, gamma)):
            tensor.set_shape(like.shape)

        @tf.custom_gradient
        def backward(*inputs: Tensor) -> tuple[Three, Callable[..., Three]]:
            gradients = kernel.backward(*map(tf.stop_gradient, inputs), mean, variance)
            found = None if kept is None else tf.identity(kept)
            return gradients, functools.partial(_second_order, inputs, found, axis, epsilon)

        def gradient(dy: Tensor, *_: Tensor) -> Tensor:
            # The identity brings each tensor into the backward graph, where the next can find it.
            return backward(*(tf.identity(tf.convert_to_tensor(t)) for t in (dy, x, gamma)))

        return (y, mean, variance), gradient

    y, mean, variance = forward(x, tf.convert_to_tensor(gamma), tf.convert_to_tensor(beta))
    return y, Moments(mean, variance, _count(x, axis, kept))


def _second_order(
    inputs: tuple[Tensor, ...], kept: Tensor, axis: int, epsilon: float, *upstream: Tensor
) -> Three:
    """The gradients of dy, x and gamma, given those of dx, dgamma and dbeta.

    They follow from dx = gamma * inverse * project(dy) and dgamma = sum(dy * xhat).
    """
    dy, x, gamma = inputs
    spread = functools.partial(portable.along, axis=axis, rank=x.shape.rank)
    ddx, ddgamma, ddbeta = upstream[0], spread(upstream[1]), spread(upstream[2])
    batch = moments(x, axis, None if kept is None else tf.squeeze(kept, axis))
    inverse = spread(tf.math.rsqrt(batch.variance + epsilon))
    xhat, scale = (x - spread(batch.mean)) * inverse, spread(gamma) * inverse

    def mean(values: Tensor) -> Tensor:
        return spread(_total_in_stages(values, axis)) / portable.at_least_one(batch.count)

    def project(values: Tensor) -> Tensor:
        return values - _only(kept, mean(values) + xhat * mean(values * xhat))

    of_dy, kept_ddx = project(dy), _only(kept, ddx)
    slope = mean(kept_ddx * xhat)
    curvature = (
        _only(kept, xhat) * mean(ddx * of_dy) + project(kept_ddx) * mean(dy * xhat) + of_dy * slope
    )
    return (
        scale * (ddx - mean(kept_ddx) - xhat * slope) + ddgamma * xhat + ddbeta,
        inverse * (ddgamma * of_dy - scale * curvature),
        _total_in_stages(inverse * ddx * of_dy, axis),
    )


# Choosing a kernel


def _fastest(x: Tensor, kept: Tensor, axis: int, epsilon: float) -> Kernel:
    """The kernel for x. Where the shape is free, it chooses at run time."""
    if x.dtype != tf.float32 or not _on_cpu_kernels():
        return _plain(axis, epsilon, _centred(axis, channel_total, kept), kept)
    small = _plain(axis, epsilon, _centred(axis, _total_in_stages, kept), kept)
    rank, channels, size = x.shape.rank, x.shape[axis], _size(x)
    # The other kernels take no mask, and gain nothing where one channel needs no broadcasting.
    if kept is not None or channels == 1:
        return small
    # With two channels the fused operations leave the vector units idle.
    fused = IsMklEnabled() and axis == rank - 1 and channels > 2
    # XLA takes 0.1 s for each new shape, so it gets none that may change.
    if tf.executing_eagerly() or not x.shape.is_fully_defined():
        shared = _shared(rank, axis, epsilon, fused)
        # A choice at run time takes each layer 50 ms to trace, and large examples need none.
        if (x.shape[1:].num_elements() or 0) > LARGE:
            return shared
        return _either(size <= WORTH_A_CALL, small, shared)
    if size <= LARGE:
        return small
    # Where the channels fill whole vectors, the fused operations match XLA.
    if size < WORTH_COMPILING or (fused and channels % _VECTOR == 0):
        return _uncompiled(rank, axis, epsilon, fused)
    return _on_view(_compiled(2 if axis == rank - 1 else 3, epsilon), axis)


def _on_cpu_kernels() -> bool:
    """XLA and accelerators sum as a tree, and XLA fuses by itself."""
    return tf.__internal__.get_enclosing_xla_context() is None and all(
        device.device_type == "CPU" for device in tf.config.get_visible_devices()
    )


def _uncompiled(rank: int, axis: int, epsilon: float, fused: bool) -> Kernel:
    if axis != rank - 1:
        return _plain(axis, epsilon, _uncentred(axis, epsilon, _total_in_blocks))
    sums = _uncentred(1, epsilon, lambda matrix, _: _column_sums(matrix), _column_products)
    return _on_view(_fused(epsilon, sums) if fused else _plain(1, epsilon, sums), axis)


@functools.cache
def _shared(rank: int, axis: int, epsilon: float, fused: bool) -> Kernel:
    """`_uncompiled` as one call for all layers and shapes, so it is traced and optimised once."""
    kernel = _uncompiled(rank, axis, epsilon, fused)
    return _traced(kernel, rank, experimental_attributes={"_noinline": True})


@functools.cache
def _compiled(rank: int, epsilon: float) -> Kernel:
    """The plain kernel under XLA. All layers share it, and so what it has compiled."""
    # XLA centres on the fly. That is nearly free in the moments, but not in the gradients.
    sums = Sums(_centred(1, channel_total).moments, _uncentred(1, epsilon, channel_total).gradients)
    return _traced(_plain(1, epsilon, sums), rank, jit_compile=True)


def _traced(kernel: Kernel, rank: int, **options: object) -> Kernel:
    """`kernel` as two TensorFlow functions, for any input of that rank."""
    whole, vector = tf.TensorSpec([None] * rank), tf.TensorSpec([None])

    def trace(
        function: Callable[..., Three], *specs: tf.TensorSpec
    ) -> tf.types.experimental.Callable:
        with tf.init_scope():
            return tf.function(function, autograph=False, **options).get_concrete_function(*specs)

    return Kernel(
        trace(kernel.forward, whole, vector, vector),
        trace(kernel.backward, whole, whole, vector, vector, vector),
    )


def _either(condition: Tensor, then: Kernel, otherwise: Kernel) -> Kernel:
    def choosing(first: Callable[..., Three], second: Callable[..., Three]) -> Callable[..., Three]:
        return lambda *inputs: _choose(condition, lambda: first(*inputs), lambda: second(*inputs))

    return Kernel(*map(choosing, then, otherwise))


def _choose(
    condition: Tensor, then: Callable[[], Tensor], otherwise: Callable[[], Tensor]
) -> Tensor:
    """`tf.cond`, which traces only one branch where the condition is known."""
    if isinstance(condition, bool):
        return then() if condition else otherwise()
    return tf.cond(condition, then, otherwise)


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
    shape = ops.shape(x)
    if axis == x.shape.rank - 1:
        return tf.reshape(x, [-1, shape[axis]])
    return tf.reshape(x, [math.prod(shape[:axis]), shape[axis], math.prod(shape[axis + 1 :])])


def _size(x: Tensor) -> Tensor:
    """The number of elements: an int where it is known."""
    known = x.shape.num_elements()
    return tf.size(x, tf.int64) if known is None else known


def _only(kept: Tensor, values: Tensor) -> Tensor:
    """`values`, with 0 at the positions that a mask leaves out."""
    return values if kept is None else tf.math.multiply_no_nan(values, kept)


def _count(x: Tensor, axis: int, kept: Tensor = None) -> Tensor:
    """How many values each channel has: a Python float where that is known."""
    if kept is not None:
        return tf.reduce_sum(kept)
    size, channels = _size(x), x.shape[axis] or tf.cast(tf.shape(x)[axis], x.dtype)
    return (size if isinstance(size, int) else tf.cast(size, x.dtype)) / channels


# The kernels


def _plain(axis: int, epsilon: float, sums: Sums, kept: Tensor = None) -> Kernel:
    """The definition in the fewest operations. `kept` is the mask, as ones and zeros."""

    def forward(x: Tensor, gamma: Tensor, beta: Tensor) -> Three:
        spread = functools.partial(portable.along, axis=axis, rank=x.shape.rank)
        mean, variance = sums.moments(x)
        scale = gamma * tf.math.rsqrt(variance + epsilon)
        return x * spread(scale) + spread(beta - mean * scale), mean, variance

    def backward(dy: Tensor, x: Tensor, gamma: Tensor, mean: Tensor, variance: Tensor) -> Three:
        spread = functools.partial(portable.along, axis=axis, rank=x.shape.rank)
        inverse = tf.math.rsqrt(variance + epsilon)
        count = portable.at_least_one(_count(x, axis, kept))
        dbeta, covariation = sums.gradients(dy, x, mean)
        dgamma = covariation * inverse
        # Using the centred values here too would make XLA store them.
        slope = dgamma * inverse / count
        dx = dy - _only(kept, x * spread(slope) - spread(mean * slope - dbeta / count))
        return dx * spread(gamma * inverse), dgamma, dbeta

    return Kernel(forward, backward)


def _fused(epsilon: float, sums: Sums) -> Kernel:
    """Our own moments of a matrix's columns, then the fused operations for y and the gradients."""

    def forward(x: Tensor, gamma: Tensor, beta: Tensor) -> Three:
        mean, variance = sums.moments(x)
        y, *_ = tf.raw_ops.FusedBatchNormV3(
            x=tf.reshape(x, [-1, 1, 1, ops.shape(x)[1]]),
            scale=gamma,
            offset=beta,
            mean=mean,
            variance=variance,
            epsilon=epsilon,
            is_training=False,
        )
        return tf.squeeze(y, [1, 2]), mean, variance

    def backward(dy: Tensor, x: Tensor, gamma: Tensor, mean: Tensor, variance: Tensor) -> Three:
        # On a CPU the two reserve spaces are the mean and the biased variance.
        dx, dgamma, dbeta, *_ = tf.raw_ops.FusedBatchNormGradV3(
            y_backprop=tf.reshape(dy, [-1, 1, 1, ops.shape(x)[1]]),
            x=tf.reshape(x, [-1, 1, 1, ops.shape(x)[1]]),
            scale=gamma,
            reserve_space_1=mean,
            reserve_space_2=variance,
            reserve_space_3=tf.zeros([0]),
            epsilon=epsilon,
            is_training=True,
        )
        return tf.squeeze(dx, [1, 2]), dgamma, dbeta

    return Kernel(forward, backward)


def _centred(axis: int, total: Total, kept: Tensor = None) -> Sums:
    """The sums as defined, of centred copies. Only the moments need an accurate `total`."""

    def moments(x: Tensor) -> Two:
        count = portable.at_least_one(_count(x, axis, kept))
        mean = total(_only(kept, x), axis) / count
        squares = tf.math.squared_difference(x, portable.along(mean, axis, x.shape.rank))
        return mean, total(_only(kept, squares), axis) / count

    def gradients(dy: Tensor, x: Tensor, mean: Tensor) -> Two:
        centred = x - portable.along(mean, axis, x.shape.rank)
        return channel_total(dy, axis), channel_total(dy * centred, axis)

    return Sums(moments, gradients)


def _uncentred(
    axis: int, epsilon: float, total: Total, products: Callable[..., Tensor] | None = None
) -> Sums:
    """The sums of x itself, centred only where that matters. `products` is the total of a * b."""
    products = products or (lambda a, b: total(a * b, axis))

    def moments(x: Tensor) -> Two:
        count = portable.at_least_one(_count(x, axis))
        mean = total(x, axis) / count
        offset = tf.square(mean)
        estimate = tf.maximum(products(x, x) / count - offset, 0)

        def of_centred() -> Tensor:
            centred = x - portable.along(mean, axis, x.shape.rank)
            return products(centred, centred) / count

        accurate = tf.reduce_all(offset <= _MAX_SQUARED_OFFSET * (estimate + epsilon))
        return mean, tf.cond(accurate, lambda: estimate, of_centred)

    def gradients(dy: Tensor, x: Tensor, mean: Tensor) -> Two:
        of_dy = total(dy, axis)
        return of_dy, products(dy, x) - mean * of_dy

    return Sums(moments, gradients)


# Accurate sums. A matrix of shape (m, C) is viewed as (rows, m / rows * C), which costs no copy,
# and keeps the vector units full however few the channels.


def _total_in_stages(x: Tensor, axis: int) -> Tensor:
    """Sum over every axis but `axis` in the fewest operations: one short axis first, if any."""
    if not _on_cpu_kernels():
        return channel_total(x, axis)
    short = [i for i, n in enumerate(x.shape) if i != axis and (n or 0) in _SHORT_AXES]
    if not short:
        return _choose(
            _size(x) <= _SHORT_AXES[-1] * x.shape[axis],
            lambda: channel_total(x, axis),
            lambda: _total_in_blocks(x, axis),
        )
    partial = tf.reduce_sum(x, short[0])
    if partial.shape.rank == 1:
        return partial
    axis = axis - 1 if short[0] < axis else axis
    return tf.cast(channel_total(tf.cast(partial, tf.float64), axis), x.dtype)


def _total_in_blocks(x: Tensor, axis: int) -> Tensor:
    """Sum over every axis but `axis`, at memory speed."""
    view = _view(x, axis)
    # TensorFlow sums a trailing axis as a tree, which is accurate.
    return _column_sums(view if view.shape.rank == 2 else tf.reduce_sum(view, 2))


def _column_sums(matrix: Tensor) -> Tensor:
    """A product with ones runs at memory speed, twice as fast as reduce_sum."""

    def of_blocks(blocks: Tensor) -> Tensor:
        return tf.matmul(tf.ones([1, _BLOCK], matrix.dtype), tf.reshape(blocks, [_BLOCK, -1]))

    return _by_blocks(of_blocks, matrix)


def _column_products(a: Tensor, b: Tensor) -> Tensor:
    """The sum of a * b for each column: the filter gradient of a 1 x 1 depthwise convolution."""

    def of_blocks(*blocks: Tensor) -> Tensor:
        image, gradient = (tf.reshape(t, [_SHARDS, 1, _BLOCK // _SHARDS, -1]) for t in blocks)
        size = [1, 1, ops.shape(image)[3], 1]
        return tf.nn.depthwise_conv2d_backprop_filter(image, size, gradient, [1] * 4, "VALID")

    return _by_blocks(of_blocks, a, b)


def _by_blocks(of_blocks: Callable[..., Tensor], *factors: Tensor) -> Tensor:
    """The column sums of the product of some matrices.

    `of_blocks` gets as many of their rows as divide by `_BLOCK`, and adds that many together.
    """
    rows, channels = ops.shape(factors[0])

    def total(*blocks: Tensor) -> Tensor:
        partial = tf.cast(tf.reshape(of_blocks(*blocks), [-1, channels]), tf.float64)
        return tf.cast(tf.reduce_sum(partial, 0), blocks[0].dtype)

    if isinstance(rows, int) and rows % _BLOCK == 0:
        return total(*factors)
    rest = [matrix[rows - rows % _BLOCK :] for matrix in factors]
    # A slice from the start of a vector is no copy.
    whole = [tf.reshape(matrix, [-1])[: _size(matrix) - _size(rest[0])] for matrix in factors]
    return total(*whole) + tf.reduce_sum(functools.reduce(tf.multiply, rest), 0)
