"""The shapes that users give as `--input-shape` or `input_shape=`."""

import numbers
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

from keras_bn import InputError

Shape: TypeAlias = tuple[int | None, ...]
_One: TypeAlias = str | Sequence[int | None]
# One shape, one for each input in order, or some by name. As text: "None,None,3" or "image=8,8,3".
InputShape: TypeAlias = _One | Sequence[_One] | Mapping[str, _One]

_FREE = ("none", "-1", "?")


def read_shapes(given: Any) -> dict[str, Shape] | list[Shape]:
    """An `InputShape`, or None, as shapes by name or in order."""
    if given is None:
        return []
    if isinstance(given, Mapping):
        return {name: _shape(sizes) for name, sizes in given.items()}
    several = isinstance(given, list | tuple) and all(
        isinstance(item, str | list | tuple) for item in given
    )
    items = list(given) if several else [given]
    if items and all(isinstance(item, str) and "=" in item for item in items):
        return read_shapes(dict(item.rsplit("=", 1) for item in items))
    return [_shape(item) for item in items]


def _shape(given: Any) -> Shape:
    sizes = given
    if isinstance(given, str):
        words = given.strip("()[] ").lower().replace(",", " ").split()
        sizes = [None if w in _FREE else int(w) if w.isdecimal() else w for w in words]
    if not isinstance(sizes, list | tuple) or not all(map(_is_size, sizes)):
        raise InputError(
            "An input shape lists the sizes after the batch axis, with None for a free one, "
            f"as in None,None,3. Received: {given!r}"
        )
    return tuple(size and int(size) for size in sizes)


def _is_size(size: object) -> bool:
    return size is None or (isinstance(size, numbers.Integral) and int(size) > 0)


def text(shape: Shape) -> str:
    return ",".join(map(str, shape)) or "()"
