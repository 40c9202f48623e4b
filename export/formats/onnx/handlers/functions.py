"""Functions of real numbers that ONNX lacks."""

import math

from .logic import is_negative
from .tensors import Builder, Call, Tensor, op, where


def _expm1(_: Call, x: Tensor) -> Tensor:
    # exp(x) - 1 cancels near 0, where this identity does not: expm1 = tanh(x / 2) (exp(x) + 1).
    return op("Tanh", x * 0.5) * (op("Exp", x) + 1)


def _log1p(_: Call, x: Tensor) -> Tensor:
    # The factor x / ((1 + x) - 1) makes up for what the sum rounds away.
    total = x + 1
    unchanged = total.equals(1) | x.equals(math.inf)
    return where(unchanged, x, op("Log", total) * (x / (total - 1)))


def atan2(y: Tensor, x: Tensor) -> Tensor:
    """The angle in the first quadrant, mirrored. 0 / 0 counts as 0, and inf / inf as 1."""
    height, width = abs(y), abs(x)
    slope = where(height.equals(width), op("Sign", width), height / width)
    angle = op("Atan", slope)
    angle = where(is_negative(x), math.pi - angle, angle)
    return where(is_negative(y), -angle, angle)


BUILDERS: dict[str, Builder] = {
    "Atan2": lambda _, y, x: atan2(y, x),
    "Erfc": lambda _, x: 1 - op("Erf", x),
    "Expm1": _expm1,
    # tf2onnx would compute float64 in float32, and not say so.
    "Log": lambda _, x: op("Log", x),
    "Log1p": _log1p,
}
