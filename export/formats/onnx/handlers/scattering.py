"""Ops that write values to computed positions, which may repeat or lie outside."""

import functools

import numpy as np

from .tensors import END, Builder, Call, Tensor, arange, op, vector, where


def _one_hot(call: Call, x: Tensor, depth: Tensor, on: Tensor, off: Tensor) -> Tensor:
    """ONNX's own op counts a negative class from the end, where TensorFlow sets none."""
    axis = call.attribute("axis")
    classes = arange(depth.cast("int64"))
    if axis != -1 and axis < x.rank:
        classes = classes.expanded(*range(1, x.rank - axis + 1))
    hot = x.cast("int64").expanded(axis).equals(classes)
    return hot.cast(on.dtype) if on.value == 1 and off.value == 0 else where(hot, on, off)


def _scatter_rows(target: Tensor, rows: Tensor, updates: Tensor, reduction: str) -> Tensor:
    """Merge `updates[i]` into `target[rows[i]]`, for matrices.

    ScatterND would take one node, but onnxruntime runs its updates on several threads, which
    lose some of them where a row repeats.
    """
    places = op("Expand", rows.reshaped(-1, 1), op("Shape", updates))
    return op("ScatterElements", target, places, updates, axis=0, reduction=reduction)


def _product(sizes: Tensor) -> Tensor:
    return op("ReduceProd", sizes, keepdims=0)


def _scatter(reduction: str, _: Call, target: Tensor, indices: Tensor, updates: Tensor) -> Tensor:
    """The last axis of `indices` holds positions on the first axes of `target`."""
    shape, indices = op("Shape", target), indices.cast("int64")
    depth = indices.size(-1).fixed("number of indexed axes")
    rows = indices.at(0, axis=-1)
    for axis in range(1, depth):
        rows = rows * shape.at(axis) + indices.at(axis, axis=-1)
    updates = updates.reshaped(op("Size", rows), _product(shape.part(depth, END, 0)))
    matrix = op("Flatten", target, axis=depth)
    return _scatter_rows(matrix, rows, updates, reduction).reshaped(shape)


def _scatter_into_zeros(call: Call, indices: Tensor, updates: Tensor, shape: Tensor) -> Tensor:
    zeros = op("Expand", updates.constant(0), shape.cast("int64"))
    return _scatter("add", call, zeros, indices, updates)


def _neutral(reduction: str, x: Tensor) -> Tensor:
    limits = np.finfo(x.dtype) if x.is_float else np.iinfo(x.dtype)
    return x.constant({"add": 0, "mul": 1, "max": limits.min, "min": limits.max}[reduction])


def _segments(reduction: str, _: Call, x: Tensor, ids: Tensor, count: Tensor) -> Tensor:
    """Values with a negative id go to a spare row, which is dropped."""
    ids, count = ids.cast("int64"), count.cast("int64")
    inner = op("Shape", x, start=ids.rank)
    start = op("Expand", _neutral(reduction, x), vector(x, count + 1, _product(inner)))
    rows = where(ids < 0, count, ids)
    updates = op("Flatten", x, axis=ids.rank)
    merged = _scatter_rows(start, rows, updates, reduction)
    if x.is_float and reduction in ("max", "min"):
        # Those pass over NaN, where TensorFlow returns it.
        merged = _scatter_rows(merged, rows, where(op("IsNaN", updates), updates, 0), "add")
    return merged.part(0, -1, 0).reshaped(count, inner)


def _sorted_segments(reduction: str, call: Call, x: Tensor, ids: Tensor) -> Tensor:
    """Here the highest id gives the count, and an empty segment's extremes are 0."""
    count = op("ReduceMax", ids, keepdims=0) + 1
    merged = _segments(reduction, call, x, ids, count)
    if reduction in ("add", "mul"):
        return merged
    ones = op("Expand", np.int32(1), op("Shape", x))
    return where(_segments("add", call, ones, ids, count) > 0, merged, 0)


def _bincount(call: Call, x: Tensor, size: Tensor, weights: Tensor) -> Tensor:
    """Counts along the last axis. Values of `size` or more go to a spare bin, which is dropped."""
    x, size = x.cast("int64"), size.cast("int64")
    if weights.value is not None and not weights.value.size:
        weights = op("Expand", weights.constant(1), op("Shape", x))
    if call.kind == "Bincount":
        x, weights = x.reshaped(-1), weights.reshaped(-1)
    zeros = op("Expand", weights.constant(0), vector(x, op("Shape", x, end=-1), size + 1))
    reduction = "max" if call.attribute("binary_output") else "add"
    counts = op("ScatterElements", zeros, op("Min", x, size), weights, axis=-1, reduction=reduction)
    return counts.part(0, -1, -1)


def _invert_permutation(_: Call, x: Tensor) -> Tensor:
    return op("ScatterElements", x, x, arange(x.size(0)).cast(x.dtype))


_REDUCTIONS = {"Sum": "add", "Prod": "mul", "Max": "max", "Min": "min"}
_UPDATES = {"Update": "none", "Add": "add", "Max": "max", "Min": "min"}
BUILDERS: dict[str, Builder] = {
    "Bincount": _bincount,
    "DenseBincount": _bincount,
    "InvertPermutation": _invert_permutation,
    "OneHot": _one_hot,
    "ScatterNd": _scatter_into_zeros,
    "TensorScatterSub": lambda call, x, at, updates: _scatter("add", call, x, at, -updates),
    **{f"TensorScatter{k}": functools.partial(_scatter, how) for k, how in _UPDATES.items()},
    **{f"Segment{k}": functools.partial(_sorted_segments, how) for k, how in _REDUCTIONS.items()},
    **{f"UnsortedSegment{k}": functools.partial(_segments, how) for k, how in _REDUCTIONS.items()},
}
