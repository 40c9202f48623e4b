"""Sums, products and extremes along axes."""

import string

import numpy as np

from .ordering import doublings
from .tensors import END, Builder, Call, Tensor, op, vector, where


def _extreme(call: Call, x: Tensor, axes: Tensor) -> Tensor | None:
    """onnxruntime passes over NaN, where TensorFlow returns it. A global pool stays one node."""
    if not x.is_float or (call.kind == "Max" and _is_global_pool(x, axes)):
        return None
    options = {"keepdims": call.attribute("keep_dims"), "noop_with_empty_axes": 1}
    # Unlike a plain sum, that of the magnitudes is NaN only if one of them is.
    extreme, total = (
        op(kind, x, vector(x, axes), **options) for kind in (f"Reduce{call.kind}", "ReduceL1")
    )
    return where(op("IsNaN", total), total, extreme)


def _is_global_pool(x: Tensor, axes: Tensor) -> bool:
    if axes.value is None or x.rank < 3:
        return False
    reduced = sorted(axes.value.ravel() % x.rank)
    return reduced in (list(range(1, x.rank - 1)), list(range(2, x.rank)))


def _running_product(x: Tensor, axis: int) -> Tensor:
    """Each step doubles the number of factors that every position holds."""
    for step in doublings(x.shape[axis]):
        later = x.part(step, END, axis) * x.part(0, -step, axis)
        x = op("Concat", x.part(0, step, axis), later, axis=axis)
    return x


def _cumprod(call: Call, x: Tensor, axis: Tensor) -> Tensor:
    along = axis.fixed("axis")
    if call.attribute("reverse"):
        x = x.reversed(along)
    y = _running_product(x, along)
    if call.attribute("exclusive"):
        y = op("Pad", y, [1, 0], 1, [along]).part(0, -1, along)
    return y.reversed(along) if call.attribute("reverse") else y


def _integer_total(call: Call, x: Tensor, axes: Tensor) -> Tensor | None:
    """onnxruntime sums and multiplies integers in float64, which drops low bits and never wraps."""
    is_shape = call.kind == "Prod" and x.dtype == "int32" and x.rank == 1
    if x.is_float or is_shape:
        return None
    along = np.ravel(axes.fixed("axis")).tolist()
    # TensorFlow takes a mean in 64 bits.
    total = x.cast("int64") if call.kind == "Mean" else x
    for axis in along:
        # The padding is the result for an empty axis.
        padded = op("Pad", total, [1, 0], int(call.kind == "Prod"), [axis])
        if call.kind == "Prod":
            total = _running_product(padded, axis).part(-1, END, axis)
        else:
            total = op("CumSum", padded, np.int64(axis)).part(-1, END, axis)
    if call.kind == "Mean":
        total = (total / (op("Size", x) / op("Max", op("Size", total), 1))).cast(x.dtype)
    return op("Squeeze", total, along) if along and not call.attribute("keep_dims") else total


def _einsum(call: Call, *_: Tensor) -> None:
    """tf2onnx puts the equation in lower case, which would merge the axes "a" and "A"."""
    equation = call.attribute("equation")
    capitals = sorted(set(equation) & set(string.ascii_uppercase))
    spare = [letter for letter in string.ascii_lowercase if letter not in equation]
    renaming = str.maketrans("".join(capitals), "".join(spare[: len(capitals)]))
    call.node.set_attr("equation", equation.translate(renaming))


BUILDERS: dict[str, Builder] = {
    "Cumprod": _cumprod,
    "Einsum": _einsum,
    "Max": _extreme,
    "Mean": _integer_total,
    "Min": _extreme,
    "Prod": _integer_total,
    "Sum": _integer_total,
}
