"""Division, powers and bit shifts, with TensorFlow's rounding and wrap-around."""

import numpy as np

from .tensors import Builder, Call, Tensor, op, where


def _quotient(x: Tensor, y: Tensor) -> Tensor:
    """Rounded towards zero. Dividing the lowest integer by -1 would end the process."""
    if x.dtype.kind != "i" or (y.value is not None and -1 not in y.value):
        return x / y
    negates = y.equals(-1)
    return where(negates, -x, x / where(negates, 1, y))


def _remainder(x: Tensor, y: Tensor) -> Tensor:
    """With the sign of `x`."""
    return op("Mod", x, y, fmod=1) if x.is_float else x - _quotient(x, y) * y


def _opposed(remainder: Tensor, y: Tensor) -> Tensor:
    """Where rounding towards zero has rounded up."""
    return op("Sign", remainder) * op("Sign", y) < 0


def _floor_div(_: Call, x: Tensor, y: Tensor) -> Tensor:
    if x.is_float:
        return op("Floor", x / y)
    quotient = _quotient(x, y)
    return quotient - _opposed(x - quotient * y, y).cast(x.dtype)


def _floor_mod(_: Call, x: Tensor, y: Tensor) -> Tensor:
    remainder = _remainder(x, y)
    return where(_opposed(remainder, y), remainder + y, remainder)


def _truncate_div(_: Call, x: Tensor, y: Tensor) -> Tensor:
    quotient = _quotient(x, y)
    return op("Sign", quotient) * op("Floor", abs(quotient)) if x.is_float else quotient


def _zero_where_zero(guard: Tensor, result: Tensor) -> Tensor:
    if guard.value is not None and guard.value.all():
        return result
    return where(guard.equals(0), 0, result)


def _power(_: Call, x: Tensor, y: Tensor) -> Tensor | None:
    """By squaring. onnxruntime raises integers in float64, which drops their low bits."""
    if x.is_float:
        return None
    largest = np.iinfo(y.dtype).max if y.value is None else y.value.max(initial=1)
    result = x.constant(1)
    for bit in range(int(largest).bit_length()):
        result = where((y & (1 << bit)).equals(0), result, result * x)
        x = x * x
    return result


def _shift(call: Call, x: Tensor, y: Tensor) -> Tensor:
    """ONNX shifts unsigned integers only. TensorFlow limits the distance to the width."""
    bits = 8 * x.dtype.itemsize
    unsigned = f"uint{bits}"
    distance = y.clipped(0, bits - 1).cast(unsigned)
    if call.kind == "LeftShift":
        return (x.cast(unsigned) << distance).cast(x.dtype)
    # Flipping a negative number's bits before and after shifts ones in.
    flip = 0 - (x < 0).cast(x.dtype)
    return ((x ^ flip).cast(unsigned) >> distance).cast(x.dtype) ^ flip


def _cross(_: Call, x: Tensor, y: Tensor) -> Tensor:
    ahead, behind = [1, 2, 0], [2, 0, 1]
    return x.at(ahead, -1) * y.at(behind, -1) - x.at(behind, -1) * y.at(ahead, -1)


def _add_n(_: Call, first: Tensor, *others: Tensor) -> Tensor | None:
    return None if first.is_float else sum(others, first)


BUILDERS: dict[str, Builder] = {
    "AddN": _add_n,
    "ClipByValue": lambda _, x, low, high: x.clipped(low, high),
    "Cross": _cross,
    "DivNoNan": lambda _, x, y: _zero_where_zero(y, x / y),
    "FloorDiv": _floor_div,
    "FloorMod": _floor_mod,
    "LeftShift": _shift,
    "Mod": lambda _, x, y: _remainder(x, y),
    "MulNoNan": lambda _, x, y: _zero_where_zero(y, x * y),
    "Pow": _power,
    "Relu": lambda _, x: None if x.is_float else op("Max", x, 0),
    "RightShift": _shift,
    "Round": lambda _, x: None if x.is_float else x,
    "TruncateDiv": _truncate_div,
    "TruncateMod": lambda _, x, y: _remainder(x, y),
    "Xdivy": lambda _, x, y: _zero_where_zero(x, x / y),
    "Xlogy": lambda _, x, y: _zero_where_zero(x, x * op("Log", y)),
}
