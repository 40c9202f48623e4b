"""Comparing and choosing. tf2onnx compares integers as float32, and chooses by multiplying."""

import numpy as np

from .lookups import positions
from .tensors import Builder, Call, Tensor, Unsupported, op, where


def is_negative(x: Tensor) -> Tensor:
    """True for -0.0 too, whose reciprocal is -inf."""
    return x + op("Reciprocal", x) < 0


def _equal(_: Call, x: Tensor, y: Tensor) -> Tensor:
    if x.dtype != object:
        return x.equals(y)
    for free, fixed in ((x, y), (y, x)):
        if fixed.value is not None:
            words, wanted = np.unique(fixed.value, return_inverse=True)
            return positions(free, words).equals(wanted.reshape(fixed.value.shape).astype("int64"))
    raise Unsupported("ONNX can compare strings with constants only")


def _less(call: Call, x: Tensor, y: Tensor) -> Tensor:
    """A loop's counter, an int32 input of its condition, will be made int64 by tf2onnx."""
    if x.dtype == "int32" and call.node.inputs[0].is_graph_input():
        return x.cast("int64") < y.cast("int64")
    return x < y


def _select(_: Call, condition: Tensor, x: Tensor, y: Tensor) -> Tensor:
    """The older of TensorFlow's two ops, in which a vector chooses whole rows."""
    if condition.rank == 1 and x.rank > 1:
        condition = condition.expanded(*range(1, x.rank))
    return where(condition, x, y)


def _bitcast(call: Call, x: Tensor) -> Tensor:
    """Between integers of one width, or as in Keras's `signbit`, which masks all other bits."""
    dtype = call.output().dtype
    if x.dtype == dtype or (
        {x.dtype.kind, dtype.kind} == {"i", "u"} and x.dtype.itemsize == dtype.itemsize
    ):
        return x.cast(dtype)
    for user in call.graph.find_output_consumers(call.output().name):
        mask = Tensor(call.graph, user.input[1]).value if user.type == "BitwiseAnd" else None
        if x.dtype != "float32" or mask is None or (mask != -(2**31)).any():
            raise Unsupported("ONNX cannot read the bits of one dtype as another")
    return -is_negative(x).cast(dtype)


BUILDERS: dict[str, Builder] = {
    "Bitcast": _bitcast,
    "Equal": _equal,
    "Greater": lambda _, x, y: x > y,
    "Less": _less,
    "NotEqual": lambda call, x, y: ~_equal(call, x, y),
    "Select": _select,
    "SelectV2": lambda _, condition, x, y: where(condition, x, y),
}
