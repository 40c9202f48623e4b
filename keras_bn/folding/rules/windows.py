"""Rules for layers that pick or average positions, and leave each channel to itself.

Weights that sum to 1 commute with any affine. A maximum commutes with one that keeps the order.
"""

import keras
import numpy as np

from ...graph.ir import Node, channel_axis
from ..affine import Affine
from ..reasons import Reason, Refusal
from .step import Rule, passing


def _per_channel(node: Node, affine: Affine) -> Affine:
    if getattr(node.operation, "pad_to_aspect_ratio", False):
        raise Refusal(Reason.ZERO_PADDING)
    affine.require_only([channel_axis(node)])
    return affine


def _increasing(affine: Affine) -> Affine:
    if (affine.scale < 0).any():
        raise Refusal(Reason.NEGATIVE_SCALE)
    return affine


def _unshifted(node: Node, affine: Affine) -> Affine:
    if affine.shift.any() and np.any(node.operation.padding):
        raise Refusal(Reason.ZERO_PADDING)
    return _per_channel(node, affine)


def _reduced_axes(node: Node) -> tuple[int, ...]:
    operation, rank = node.operation, len(node.inputs[0].shape)
    if isinstance(operation, keras.Layer):
        return tuple(range(2, rank) if channel_axis(node) == 1 else range(1, rank - 1))
    extras = (getattr(operation, "initial", None), node.kwargs.get("weights"), *node.args[1:])
    if operation.axis is None or any(extra is not None for extra in extras):
        raise Refusal(Reason.NO_RULE)
    return tuple(int(axis) % rank for axis in np.atleast_1d(operation.axis))


def _reduction(*, ordered: bool) -> Rule:
    def checked(node: Node, affine: Affine) -> Affine:
        if set(affine.axes) & set(_reduced_axes(node)):
            raise Refusal(Reason.WRONG_AXIS)
        return _increasing(affine) if ordered else affine

    def dropped(node: Node) -> tuple[int, ...]:
        return () if getattr(node.operation, "keepdims", False) else _reduced_axes(node)

    return passing(
        lambda node, a: checked(node, a.map(lambda v: np.expand_dims(v, dropped(node)))),
        lambda node, a: checked(node, a).map(lambda v: v.squeeze(dropped(node))),
    )


def _along_other_axis(node: Node, affine: Affine) -> Affine:
    if node.operation.axis is None or node.operation.axis % affine.scale.ndim in affine.axes:
        raise Refusal(Reason.WRONG_AXIS)
    return affine


def _between_floats(node: Node, affine: Affine) -> Affine:
    if not all(keras.backend.is_float_dtype(v.dtype) for v in (node.inputs[0], node.outputs[0])):
        raise Refusal(Reason.NO_RULE)
    return affine


def _activation(node: Node, affine: Affine) -> Affine:
    if node.operation.activation is not keras.activations.linear:
        raise Refusal(Reason.ACTIVATION)
    return affine


def _single(node: Node, affine: Affine) -> Affine:
    if len(node.outputs) != 1:
        raise Refusal(Reason.NO_RULE)
    return _between_floats(node, affine)


IDENTITY = passing(_single)
ACTIVATION = passing(_activation)
SPATIAL = passing(_per_channel)
MAX_POOL = passing(lambda node, affine: _increasing(_per_channel(node, affine)))
ZERO_PADDING = passing(_unshifted)
REPEAT = passing(_along_other_axis)
MEAN = _reduction(ordered=False)
EXTREME = _reduction(ordered=True)
