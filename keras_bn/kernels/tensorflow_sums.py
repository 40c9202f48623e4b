"""Accurate per-channel sums on TensorFlow's CPU kernels.

`reduce_sum` and `FusedBatchNormV3` add rows one after another in float32. Over 100,000 ReLU
outputs that puts the normalized values off by 1e-3. Here float32 adds at most `BLOCK` values,
and float64 adds the partial sums. A matrix of shape (m, C) is viewed as (rows, m / rows * C),
which costs no copy, and keeps the vector units full however few the channels.
"""

import tensorflow as tf

from .portable import Tensor

BLOCK = 128
_SHARDS = 4  # The sum of squares runs one shard per thread.


def _rows(matrix: Tensor) -> Tensor:
    return tf.shape(matrix)[0] if matrix.shape[0] is None else matrix.shape[0]


def _largest_divisor(number: Tensor, limit: int) -> Tensor:
    if isinstance(number, int):
        return max(d for d in range(1, limit + 1) if number % d == 0)
    candidates = tf.range(1, limit + 1)
    return tf.reduce_max(tf.where(number % candidates == 0, candidates, 1))


def _combine(partial_sums: Tensor, channels: int) -> Tensor:
    return tf.reduce_sum(tf.cast(tf.reshape(partial_sums, [-1, channels]), tf.float64), 0)


def column_sums(matrix: Tensor) -> Tensor:
    """The float64 sum of each column."""
    rows = _largest_divisor(_rows(matrix), BLOCK)
    # A product with ones runs at memory speed, twice as fast as reduce_sum.
    partial = tf.matmul(tf.ones([1, rows], matrix.dtype), tf.reshape(matrix, [rows, -1]))
    return _combine(partial, matrix.shape[1])


def column_square_sums(matrix: Tensor) -> Tensor:
    """The float64 sum of squares of each column of a non-empty matrix, with no squared copy."""
    size, channels = _rows(matrix), matrix.shape[1]
    shards = _largest_divisor(size, _SHARDS)
    rows = _largest_divisor(size // shards, BLOCK // _SHARDS)
    width = size // (shards * rows) * channels
    view = tf.reshape(matrix, [shards, 1, rows, width])
    # The filter gradient of a 1 x 1 depthwise convolution is sum(input * output gradient).
    partial = tf.nn.depthwise_conv2d_backprop_filter(
        view, [1, 1, width, 1], view, strides=[1, 1, 1, 1], padding="VALID"
    )
    return _combine(partial, channels)


def channel_total(x: Tensor, axis: int) -> Tensor:
    """Sum over every axis but `axis`; differentiable."""
    rank, channels = len(x.shape), x.shape[axis]
    if axis < rank - 1:
        # TensorFlow sums trailing axes as a tree, which is accurate.
        x = tf.reduce_sum(x, list(range(axis + 1, rank)))
    matrix = x if len(x.shape) == 2 else tf.reshape(x, [-1, channels])
    if matrix.shape[0] is not None and matrix.shape[0] <= BLOCK:
        return tf.reduce_sum(matrix, 0)
    return tf.cast(column_sums(matrix), x.dtype)
