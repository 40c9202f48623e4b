"""Sums and products along axes."""

import string

from .ordering import doublings
from .tensors import END, Builder, Call, Tensor, op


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


def _einsum(call: Call, *_: Tensor) -> None:
    """tf2onnx puts the equation in lower case, which would merge the axes "a" and "A"."""
    equation = call.attribute("equation")
    capitals = sorted(set(equation) & set(string.ascii_uppercase))
    spare = [letter for letter in string.ascii_lowercase if letter not in equation]
    renaming = str.maketrans("".join(capitals), "".join(spare[: len(capitals)]))
    call.node.set_attr("equation", equation.translate(renaming))


BUILDERS: dict[str, Builder] = {"Cumprod": _cumprod, "Einsum": _einsum}
