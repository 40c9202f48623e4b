"""Rules for layers that join tensors: concatenation, and sums with constant factors."""

from collections.abc import Callable
from typing import Any

import keras
import numpy as np

from ...graph.ir import Array, Node, Slot
from ..affine import Affine
from ..reasons import Reason, Refusal
from .step import Carried, Rule

# y = sum(factors[i] * inputs[i]) + constant
Terms = tuple[list[Any], Any]


def _parts(node: Node) -> tuple[int, list[int | None]]:
    """The axis of a concatenation, and each input's size along it."""
    operands = keras.tree.flatten(node.args)
    if node.operation.axis is None or len(operands) != len(node.inputs):
        raise Refusal(Reason.NO_RULE)
    axis = node.operation.axis % len(node.outputs[0].shape)
    return axis, [value.shape[axis] for value in node.inputs]


def _split(node: Node, affine: Affine) -> Carried:
    axis, sizes = _parts(node)
    if axis not in affine.axes:
        return [affine] * len(sizes)
    cuts = np.cumsum([size or 0 for size in sizes[:-1]], dtype=int)
    scales, shifts = np.split(affine.scale, cuts, axis), np.split(affine.shift, cuts, axis)
    return list(map(Affine.of, scales, shifts))


def _filled(node: Node, carried: Carried) -> list[Affine]:
    return [affine or Affine.identity(len(node.outputs[0].shape)) for affine in carried]


def _join(node: Node, carried: Carried) -> Affine:
    (axis, sizes), affines = _parts(node), _filled(node, carried)
    if all(axis not in affine.axes and affine.same(affines[0]) for affine in affines):
        return affines[0]
    if not all(sizes):
        raise Refusal(Reason.WRONG_AXIS)
    common = np.max([affine.scale.shape for affine in affines], 0)

    def joined(arrays: list[Array]) -> Array:
        shapes: list[Any] = [(*common[:axis], size, *common[axis + 1 :]) for size in sizes]
        return np.concatenate(list(map(np.broadcast_to, arrays, shapes)), axis)

    return Affine.of(joined([a.scale for a in affines]), joined([a.shift for a in affines]))


def _linear(terms: Callable[[Node], Terms]) -> Rule:
    def checked(node: Node) -> Terms:
        # Keras's merge layers and NumPy line up unequal ranks in different ways.
        if any(len(value.shape) != len(node.outputs[0].shape) for value in node.inputs):
            raise Refusal(Reason.WRONG_AXIS)
        return terms(node)

    def backward(node: Node, affine: Affine) -> Carried:
        factors, constant = checked(node)
        if not np.all(factors[0]):
            raise Refusal(Reason.NO_RULE)
        shift = (affine.scale * constant + affine.shift - constant) / factors[0]
        scaled = Affine.of(affine.scale, np.zeros(()))
        carried = [Affine.of(affine.scale, shift)] + [scaled] * (len(factors) - 1)
        for value, part in zip(node.inputs, carried, strict=True):
            if any(value.shape[axis] != part.scale.shape[axis] for axis in part.axes):
                raise Refusal(Reason.WRONG_AXIS)
        return carried

    def forward(node: Node, carried: Carried) -> Affine:
        (factors, constant), affines = checked(node), _filled(node, carried)
        scale = affines[0].scale
        if not all((affine.scale == scale).all() for affine in affines):
            raise Refusal(Reason.UNEQUAL_SCALES)
        shift = sum(f * affine.shift for f, affine in zip(factors, affines, strict=True))
        return Affine.of(scale, shift + constant - scale * constant)

    return Rule(backward, forward)


def _constant(operand: Any) -> Array:
    if isinstance(operand, keras.Variable | Slot) or keras.tree.is_nested(operand):
        raise Refusal(Reason.NO_RULE)
    return np.asarray(keras.ops.convert_to_numpy(operand), np.float64)


def _signed(*signs: int) -> Callable[[Node], Terms]:
    """A sum of operands, of which some may be constants."""

    def terms(node: Node) -> Terms:
        operands = node.args[0] if isinstance(node.operation, keras.Layer) else node.args
        pairs = list(zip(signs or [1] * len(operands), operands, strict=True))
        constant = sum(sign * _constant(x) for sign, x in pairs if not isinstance(x, Slot))
        return [sign for sign, x in pairs if isinstance(x, Slot)], constant

    return terms


def _product(node: Node) -> Terms:
    left, right = node.args
    return [_constant(right if isinstance(left, Slot) else left)], 0


def _quotient(node: Node) -> Terms:
    divisor = _constant(node.args[1])
    if not divisor.all():
        raise Refusal(Reason.NO_RULE)
    return [1 / divisor], 0


def _rescaling(node: Node) -> Terms:
    scale, offset = (np.asarray(v, float) for v in (node.operation.scale, node.operation.offset))
    if (scale.ndim or offset.ndim) and keras.config.image_data_format() == "channels_first":
        raise Refusal(Reason.WRONG_AXIS)
    return [scale], offset


CONCATENATE = Rule(_split, _join)
ADD = _linear(_signed())
SUBTRACT = _linear(_signed(1, -1))
NEGATIVE = _linear(_signed(-1))
AVERAGE = _linear(lambda node: ([1 / len(node.inputs)] * len(node.inputs), 0))
MULTIPLY = _linear(_product)
DIVIDE = _linear(_quotient)
RESCALING = _linear(_rescaling)
