"""Functions of real numbers that ONNX lacks, or that onnxruntime computes too roughly."""

import math

from .logic import is_negative
from .tensors import Builder, Call, Tensor, op, where

# Ops that turn a tiny value into a large one, and ops that pass a tiny value on.
_MAGNIFIERS = {"Log", "Pow", "Reciprocal", "Rsqrt", "Sqrt", "Xlogy"}
_DIVISIONS = {"DivNoNan", "RealDiv", "Xdivy"}
_CARRIERS = {
    *(
        "Abs",
        "AddV2",
        "Max",
        "Maximum",
        "Mean",
        "Min",
        "Minimum",
        "Mul",
        "Neg",
        "Prod",
        "Sub",
        "Sum",
    ),
    *("Cast", "ConcatV2", "Cumprod", "Cumsum", "ExpandDims", "GatherV2", "Identity", "Pack"),
    *("Reshape", "SelectV2", "Split", "Squeeze", "StridedSlice", "Transpose", *_DIVISIONS),
}
# erfc(z) = t exp(p(t) - z^2) with t = 1 / (1 + z / 2), to a relative 1.2e-7, where p has these
# factors from the highest power down (Press et al., Numerical Recipes, section 6.2).
_ERFC_FIT = (
    *(0.17087277, -0.82215223, 1.48851587, -1.13520398, 0.27886807),
    *(-0.18628806, 0.09678418, 0.37409196, 1.00002368, -1.26551223),
)


def _is_magnified(call: Call) -> bool:
    """Whether the result reaches a logarithm or a divisor, where its far tail matters."""
    pending, seen = list(call.node.output), set()
    while pending:
        name = pending.pop()
        for user in call.graph.find_output_consumers(name):
            if user.type in _MAGNIFIERS or (user.type in _DIVISIONS and user.input[1] == name):
                return True
            if user.type in _CARRIERS and user.name not in seen:
                seen.add(user.name)
                pending += user.output
    return False


def _sigmoid(call: Call, x: Tensor) -> Tensor | None:
    """onnxruntime's own is fast and within 1e-7, but gives 0 below -18."""
    return op("Reciprocal", op("Exp", -x) + 1) if _is_magnified(call) else None


def _erfc(call: Call, x: Tensor) -> Tensor:
    """1 - erf(x) is within 1e-7 too, and is the form in which GELU gets fused."""
    if not _is_magnified(call):
        return 1 - op("Erf", x)
    t = op("Reciprocal", abs(x) * 0.5 + 1)
    tail = t * op("Exp", t.polynomial(*_ERFC_FIT) - x * x)
    return where(x < 0, 2 - tail, tail)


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
    "Erfc": _erfc,
    "Expm1": _expm1,
    # tf2onnx would compute float64 in float32, and not say so.
    "Log": lambda _, x: op("Log", x),
    "Log1p": _log1p,
    "Sigmoid": _sigmoid,
}
