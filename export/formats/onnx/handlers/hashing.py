"""TensorFlow's hashes of integers, in 64-bit arithmetic. ONNX cannot read a string's bytes.

The `Hashing` layer hashes an integer's decimal text with FarmHash's Fingerprint64, which has one
formula for each range of lengths.
"""

from dataclasses import dataclass

import numpy as np

from ..refusals import NO_STRING_HASH
from .tensors import Builder, Call, Tensor, Unsupported, arange, op, vector, where

_K0, _K1, _K2 = 0xC3A5C85C97CB3127, 0xB492B66FBE98F273, 0x9AE16A3B2F90404F
_CROSSING = 0xC6A4A7935BD1E995
# The longest int64 has 19 digits and a sign.
_WIDTH = 20


@dataclass(frozen=True)
class _Text:
    """The decimal text of a vector of integers, as rows of characters aligned to the right."""

    characters: Tensor
    length: Tensor

    @classmethod
    def of(cls, x: Tensor) -> "_Text":
        x = x.expanded(1)
        places = np.array([10**power for power in reversed(range(_WIDTH))], "uint64")
        leading = abs(x).cast("uint64") / places
        digits = op("Max", (leading > 0).cast("int64").summed(keepdims=True), 1)
        is_digit = _WIDTH - digits <= list(range(_WIDTH))
        characters = where(is_digit, (leading % 10).cast("int64") + ord("0"), ord("-"))
        return cls(characters.cast("uint64"), digits + (x < 0).cast("int64"))

    def read(self, start: Tensor | int, count: int) -> Tensor:
        """`count` characters as one little-endian number."""
        columns = (_WIDTH - self.length + start + list(range(count))).clipped(0, _WIDTH - 1)
        weights = np.array([[256**place] for place in range(count)], "uint64")
        return op("MatMul", op("GatherElements", self.characters, columns, axis=1), weights)


def _rotated(x: Tensor, bits: int) -> Tensor:
    return (x >> bits) | (x << (64 - bits))


def _stirred(x: Tensor) -> Tensor:
    return x ^ (x >> 47)


def _fingerprint(text: _Text) -> Tensor:
    n, read = text.length, text.read
    length = n.cast("uint64")
    factor = length * 2 + _K2

    def merged(u: Tensor, v: Tensor) -> Tensor:
        return _stirred((v ^ _stirred((u ^ v) * factor)) * factor) * factor

    a, b = read(0, 1) + (read(n / 2, 1) << 8), length + (read(n - 1, 1) << 2)
    from_1 = _stirred((a * _K2) ^ (b * _K0)) * _K2
    from_4 = merged(length + (read(0, 4) << 3), read(n - 4, 4))
    head, tail = read(0, 8), read(n - 8, 8)
    a = head + _K2
    from_8 = merged(_rotated(tail, 37) * factor + a, (_rotated(a, 25) + tail) * factor)
    a, b, c, d = head * _K1, read(8, 8), tail * factor, read(n - 16, 8) * _K2
    from_17 = merged(_rotated(a + b, 43) + _rotated(c, 30) + d, a + _rotated(b + _K2, 18) + c)
    result = from_1.cast("int64")
    for shortest, candidate in ((4, from_4), (8, from_8), (17, from_17)):
        # onnxruntime has no Where for uint64.
        result = where(n >= shortest, candidate.cast("int64"), result)
    return result.cast("uint64")


def _as_string(call: Call, x: Tensor) -> Tensor:
    if x.dtype.kind not in "iu" or call.attribute("width", -1) >= 0:
        raise Unsupported("ONNX can write only integers as text, and cannot pad them")
    return x.cast(object)


def _hash_bucket(call: Call, strings: Tensor) -> Tensor:
    numbers = strings.inputs_of("Cast")
    if not numbers or not np.can_cast(numbers[0].dtype, "int64"):
        raise Unsupported(NO_STRING_HASH)
    hashes = _fingerprint(_Text.of(numbers[0].cast("int64").reshaped(-1)))
    buckets = hashes % int(call.attribute("num_buckets"))
    return buckets.cast("int64").reshaped(op("Shape", strings))


def _cross(call: Call, *columns: Tensor) -> list[Tensor]:
    """One hash a row, as a sparse matrix of one column."""
    if any(column.dtype == object for column in columns):
        raise Unsupported(NO_STRING_HASH)
    if call.attribute("N") or any(column.shape[1] != 1 for column in columns):
        raise Unsupported("only dense columns of one value each can be crossed")
    result = columns[0].constant(call.attribute("hash_key"), "uint64")
    for column in columns:
        feature = _stirred(column.cast("uint64") * _CROSSING) * _CROSSING
        result = _stirred(_stirred((result ^ _CROSSING ^ feature) * _CROSSING) * _CROSSING)
    values = (result % (call.attribute("num_buckets") or 2**63 - 1)).cast("int64").reshaped(-1)
    rows = columns[0].size(0)
    return [arange(rows).expanded(1) * [1, 0], values, vector(rows, rows, 1)]


BUILDERS: dict[str, Builder] = {
    "AsString": _as_string,
    "SparseCross": _cross,
    "StringToHashBucketFast": _hash_bucket,
}
