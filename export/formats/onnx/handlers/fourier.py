"""Fourier transforms.

ONNX's DFT op takes the two parts of its numbers on one more axis, the last. It runs in float64,
because onnxruntime's float32 kernel loses three digits where the length is no power of two.
"""

import functools

from .complex_numbers import joined, parts
from .tensors import Builder, Call, Tensor, op


def _stacked(*pieces: Tensor) -> Tensor:
    """With a leading axis too, since the op never transforms the first."""
    return op("Concat", *(x.cast("float64").expanded(0, -1) for x in pieces), axis=-1)


def _part(call: Call, stacked: Tensor, index: int) -> Tensor:
    single = call.output().dtype in ("float32", "complex64")
    return op("Squeeze", stacked.at(index, axis=-1), [0]).cast("float32" if single else "float64")


def _transform(axes: int, inverse: bool, call: Call, z: Tensor) -> Tensor:
    stacked = _stacked(*parts(z))
    for axis in range(z.rank - axes + 1, z.rank + 1):
        stacked = op("DFT", stacked, axis=axis, inverse=int(inverse))
    return joined(_part(call, stacked, 0), _part(call, stacked, 1))


def _from_real(axes: int, call: Call, x: Tensor, lengths: Tensor) -> Tensor:
    """The last axis keeps only the half that does not mirror the other."""
    stacked = _stacked(x)
    for back in range(axes):
        axis = x.rank - back
        stacked = stacked.part(0, lengths.at(-1 - back), axis)
        stacked = op("DFT", stacked, axis=axis, onesided=int(back == 0))
    return joined(_part(call, stacked, 0), _part(call, stacked, 1))


def _to_real(axes: int, call: Call, z: Tensor, lengths: Tensor) -> Tensor:
    """The missing half of the last axis is the conjugate of the given one, mirrored."""
    length, last = lengths.at(-1), z.rank
    stacked = _stacked(*parts(z)).part(0, length / 2 + 1, last)
    for back in range(1, axes):
        stacked = stacked.part(0, lengths.at(-1 - back), last - back)
        stacked = op("DFT", stacked, axis=last - back, inverse=1)
    mirrored = stacked.part(1, (length + 1) / 2, last).reversed(last) * stacked.constant([1, -1])
    whole = op("Concat", stacked, mirrored, axis=last)
    return _part(call, op("DFT", whole, axis=last, inverse=1), 0)


BUILDERS: dict[str, Builder] = {
    name + suffix: builder
    for axes, suffix in ((1, ""), (2, "2D"), (3, "3D"))
    for name, builder in {
        "FFT": functools.partial(_transform, axes, False),
        "IFFT": functools.partial(_transform, axes, True),
        "RFFT": functools.partial(_from_real, axes),
        "IRFFT": functools.partial(_to_real, axes),
    }.items()
}
