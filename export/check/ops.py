"""What the check knows about TensorFlow's ops, and how it watches them."""

import contextlib
from collections.abc import Callable, Iterator, Sequence

import tensorflow as tf
from tensorflow.python.framework import op_callbacks

# Each value of the result is a sum over many values of the first operand.
SUMS = frozenset(
    """MatMul BatchMatMulV2 BatchMatMulV3 Einsum Conv Conv2D Conv3D DepthwiseConv2dNative AvgPool
    AvgPool3D Sum Mean Cumsum FusedBatchNormV3 ResizeBilinear ResizeBicubic ScaleAndTranslate
    RFFT RFFT2D""".split()
)
ARITHMETIC = frozenset(
    """Add AddV2 AddN BiasAdd Sub Mul RealDiv DivNoNan Reciprocal Square SquaredDifference Pow Sqrt
    Rsqrt Exp Expm1 Log Log1p Tanh Erf Softmax Softsign LeakyRelu Prod Cumprod Tan Asin Acos Atan
    Atan2 Sinh Cosh ComplexAbs Conv2DBackpropInput Conv3DBackpropInputV2""".split()
)
# Runtimes compute these with formulas whose error is a share of 1, however small the result.
APPROXIMATED = frozenset(
    "Sigmoid Softplus Elu Selu Erfc LogSoftmax Sin Cos Asinh Acosh Atanh".split()
)
# Whether these keep or drop a NaN depends on the kernel, in TensorFlow itself too.
CHOICES = frozenset(
    """Relu Relu6 Maximum Minimum ClipByValue Max Min MaxPool MaxPool3D ArgMax ArgMin TopKV2 Sign
    Bucketize Elu Selu""".split()
)
COMPARISONS = frozenset(
    "Equal NotEqual Greater GreaterEqual Less LessEqual Maximum Minimum ClipByValue".split()
)
TESTS_FOR_MISSING = frozenset("IsNan IsInf IsFinite".split())

Tensors = Sequence[tf.Tensor]
# Given an op's type, operands and results. While tracing, it may return other results.
Watcher = Callable[[str, Tensors, Tensors], Tensors | None]


@contextlib.contextmanager
def watching(watcher: Watcher, *, eager: bool) -> Iterator[None]:
    """Show `watcher` each op that this thread runs (`eager`) or traces, but not its own."""
    busy = False

    def callback(
        kind: str | bytes,
        operands: Tensors,
        _: object,
        results: Tensors,
        op_name: str | None = None,
        graph: tf.Graph | None = None,
    ) -> Tensors | None:
        nonlocal busy
        if busy or eager != (graph is None):
            return None
        busy = True
        try:
            return watcher(tf.compat.as_str(kind), operands, results)
        finally:
            busy = False

    op_callbacks.add_op_callback(callback)
    try:
        yield
    finally:
        op_callbacks.remove_op_callback(callback)
