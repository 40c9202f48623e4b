"""What a rule is, and what it answers."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import keras
import numpy as np

from ...graph.ir import Array, Edit, Group, Node
from ..affine import Affine
from ..reasons import Reason, Refusal

# The affine that each input of a node carries, or None.
Carried = Sequence[Affine | None]
# A node either absorbs, or hands an affine to each of its inputs (backward) or to its output.
Backward = Callable[[Node, Affine], Edit | Carried]
Forward = Callable[[Node, Carried], Edit | Affine]


def refuse(reason: Reason) -> Callable[..., NoReturn]:
    def rule(*_: Any) -> NoReturn:
        raise Refusal(reason)

    return rule


_NO_RULE = refuse(Reason.NO_RULE)


@dataclass(frozen=True)
class Rule:
    backward: Backward = _NO_RULE
    forward: Forward = _NO_RULE


def first(carried: Carried) -> Affine:
    """The affine on the main input; masks and initial states cannot take one."""
    if carried[0] is None or any(carried[1:]):
        raise Refusal(Reason.NO_RULE)
    return carried[0]


def passing(
    backward: Callable[[Node, Affine], Affine],
    forward: Callable[[Node, Affine], Affine] | None = None,
) -> Rule:
    """The rule of a layer with one input that hands the affine on, changed by these functions."""
    return Rule(
        lambda node, affine: [backward(node, affine)],
        lambda node, carried: (forward or backward)(node, first(carried)),
    )


def current(node: Node) -> Edit:
    """A private copy of the node's edit so far: at first, the source layer's own weights."""
    if node.edit:
        return Edit(dict(node.edit.config), {k: dict(g) for k, g in node.edit.groups.items()})
    layer = node.operation
    if layer.quantization_mode:
        raise Refusal(Reason.QUANTIZED)
    groups: dict[str, Group] = {}
    for weight in layer.weights:
        if weight.name.startswith("lora_"):
            raise Refusal(Reason.LORA)
        owner = weight.path.rpartition("/")[0]
        groups.setdefault(owner, {})[weight.name] = _at_least_float32(weight)
    return Edit({}, groups)


def _at_least_float32(weight: keras.Variable) -> Array:
    return np.asarray(weight.numpy(), "float64" if weight.dtype == "float64" else "float32")


def scaled(weight: Array, scale: Array) -> Array:
    """The product, computed in float64 and stored like `weight`, to need no more memory."""
    with np.errstate(over="ignore"):  # The limits refuse what overflows.
        return np.asarray(np.multiply(weight, scale, out=np.empty_like(weight)))


def only_group(edit: Edit) -> Group:
    """The weights of a layer that has one projection."""
    if len(edit.groups) != 1:
        # An activation with weights of its own, such as PReLU.
        raise Refusal(Reason.NO_RULE)
    return next(iter(edit.groups.values()))
