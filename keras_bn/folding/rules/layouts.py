"""Rules for layers that only move values: the affine moves the same way."""

import math
from collections.abc import Callable
from typing import Any

import keras
import numpy as np

from ...graph.ir import Array, Node, Shape, channel_axis
from ..affine import Affine
from ..reasons import Reason, Refusal
from .step import Rule, passing


def _reshape(node: Node, affine: Affine, old: Shape, new: Shape) -> Affine:
    if not affine.axes:
        return affine.map(lambda v: v.reshape((1,) * len(new)))
    start, stop = affine.axes[0], affine.axes[-1] + 1
    # A layer keeps the batch axis. If the axes up to the last that varies stay too, so does all.
    if isinstance(node.operation, keras.Layer) and old[1:stop] == new[1:stop] and all(old[1:stop]):
        return affine.map(lambda v: v.reshape(v.shape[:stop] + (1,) * (len(new) - stop)))
    # In memory order the affine repeats with this period, whatever the free axes before it.
    block = tuple(size or 0 for size in old[start:])
    period = math.prod(block)
    for axis in range(len(new) - 1, 0, -1):
        tail = tuple(size or 0 for size in new[axis:])
        if period and all(tail) and math.prod(tail) % period == 0:
            source, target = (1,) * start + block, (1,) * axis + tail
            return affine.map(lambda v: np.resize(np.broadcast_to(v, source), target))  # noqa: B023
    raise Refusal(Reason.WRONG_AXIS)


def _flattened_shape(node: Node) -> tuple[list[int], Shape]:
    """Flatten with channels first moves them last before it flattens."""
    shape = node.inputs[0].shape
    order = list(range(len(shape)))
    if channel_axis(node) == 1 and len(shape) > 1:
        order.append(order.pop(1))
    return order, tuple(shape[axis] for axis in order)


def _reshape_backward(node: Node, affine: Affine) -> Affine:
    order, shape = _flattened_shape(node)
    moved = _reshape(node, affine, node.outputs[0].shape, shape)
    return moved.map(lambda v: v.transpose(np.argsort(order)))


def _reshape_forward(node: Node, affine: Affine) -> Affine:
    order, shape = _flattened_shape(node)
    return _reshape(node, affine.map(lambda v: v.transpose(order)), shape, node.outputs[0].shape)


def _rearranging(move: Callable[[Any, Array], Array]) -> Rule:
    """The rule of a layer that reorders, adds or drops axes as `move(layer, array)` does."""

    def backward(node: Node, affine: Affine) -> Affine:
        # Give each axis that is not 1 a size of its own, and see where it ends up.
        shape = node.inputs[0].shape
        sizes = [1 if size == 1 else axis + 2 for axis, size in enumerate(shape)]
        moved = move(node.operation, np.broadcast_to(0.0, sizes)).shape
        if any(moved[axis] == 1 for axis in affine.axes):
            raise Refusal(Reason.WRONG_AXIS)
        homes = [moved[axis] - 2 for axis in affine.axes]
        target = [shape[axis] or 1 if axis in homes else 1 for axis in range(len(shape))]
        return affine.map(lambda v: v.squeeze().transpose(np.argsort(homes)).reshape(target))

    return passing(backward, lambda node, affine: affine.map(lambda v: move(node.operation, v)))


def _squeeze(operation: Any, array: Array) -> Array:
    if operation.axis is None:
        raise Refusal(Reason.NO_RULE)
    return array.squeeze(tuple(np.atleast_1d(operation.axis)))


def _key(node: Node) -> list[Any]:
    """The index of `x[key]`, with one entry for each axis and None for each new one."""
    key = node.args[1] if isinstance(node.args[1], tuple) else (node.args[1],)
    parts = [p for k in key for p in ((k.start, k.stop, k.step) if isinstance(k, slice) else (k,))]
    if len(node.inputs) > 1 or not all(p is None or p is ... or type(p) is int for p in parts):
        raise Refusal(Reason.NO_RULE)
    rest = [slice(None)] * (len(node.inputs[0].shape) - sum(k not in (None, ...) for k in key))
    at = key.index(...) if ... in key else len(key)
    return [*key[:at], *rest, *key[at + 1 :]]


def _index(key: list[Any], sizes: Any) -> tuple[Any, ...]:
    """`key` for an array that has size 1 along the axes where it is constant."""
    size = iter(sizes)
    return tuple(
        k if k is None or next(size) != 1 else slice(None) if isinstance(k, slice) else 0
        for k in key
    )


def _slice_backward(node: Node, affine: Affine) -> Affine:
    key, varies, shape = _key(node), iter(affine.scale.shape), iter(node.inputs[0].shape)
    sizes = []
    for k in key:
        wanted = not isinstance(k, int) and next(varies) != 1
        if k is not None:
            size = next(shape)
            sizes.append(size or 1 if wanted else 1)
    # What the slice leaves out has no other consumer, so any value will do there.
    scale, shift, index = np.ones(sizes), np.zeros(sizes), _index(key, sizes)
    scale[index], shift[index] = affine.scale, affine.shift
    return Affine.of(scale, shift)


def _drop_time(_: Node, affine: Affine) -> Affine:
    if 1 in affine.axes:
        raise Refusal(Reason.WRONG_AXIS)
    return affine.map(lambda v: v[:, 0])


def _add_time(_: Node, affine: Affine) -> Affine:
    return affine.map(lambda v: v[:, None])


RESHAPE = passing(_reshape_backward, _reshape_forward)
PERMUTE = _rearranging(lambda layer, v: v.transpose(0, *layer.dims))
TRANSPOSE = _rearranging(lambda op, v: v.transpose(op.axes))
MOVE_AXIS = _rearranging(lambda op, v: np.moveaxis(v, op.source, op.destination))
SWAP_AXES = _rearranging(lambda op, v: v.swapaxes(op.axis1, op.axis2))
EXPAND_DIMS = _rearranging(lambda op, v: np.expand_dims(v, op.axis))
SQUEEZE = _rearranging(_squeeze)
SLICE = passing(
    _slice_backward, lambda node, affine: affine.map(lambda v: v[_index(_key(node), v.shape)])
)
ADD_TIME = passing(_drop_time, _add_time)
DROP_TIME = passing(_add_time, _drop_time)
