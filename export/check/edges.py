"""The awkward values of real data. Each edge turns an ordinary array into one that has them."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from .observation import Observation

Change = Callable[[np.random.Generator, np.ndarray], np.ndarray]

_TEXTS = ("", " ", "never seen", "Ünïcode ✓", "UPPER, lower!", "007", "NA")
# Beyond these, float32 and then float64 no longer hold every integer. 1.7e9 is a Unix time.
_LARGE = (2**7, 2**8, 2**15, 2**24, 1_700_000_000, 2**31, 2**32, 2**53)
# Factors and offsets that give a number, its neighbours and its negative.
_NEAR = ((1, 0), (1, 1), (1, -1), (1, 30), (-1, 0), (-1, -1))


@dataclass(frozen=True)
class Edge:
    """`change` applies to arrays whose dtype is of one of these NumPy `kinds`."""

    name: str
    kinds: str
    change: Change


def edges(seen: Observation, pads: set[float], *, costly: bool, float16: bool) -> Iterator[Edge]:
    """The edges worth trying. `pads` are the values that the model masks.

    A `costly` model skips those that only repeat another at a new scale, unless it clips.
    """
    for pad in sorted({0.0, *pads}):
        yield Edge("zeros and padding", "fiubO", _padded(pad))
    if seen.landmarks - {0} or not costly:
        yield Edge("large negative values", "f", lambda _, x: x * -30)
    yield Edge("negative integers", "i", _drawn(range(-9, 10)))
    yield Edge("large integers", "iu", _drawn([s * n + d for n in _LARGE for s, d in _NEAR]))
    yield Edge("unknown text", "O", _drawn(_TEXTS))
    if seen.landmarks - {0}:
        near = [s * mark + d for mark in sorted(seen.landmarks) for s, d in (*_NEAR, (2, 0))]
        yield Edge("values at its limits", "fiu", _drawn(near))
    if seen.handles_missing:
        yield Edge("missing values", "f", _sprinkled([np.nan]))
        yield Edge("infinite values", "f", _sprinkled([np.inf, -np.inf]))
    if costly:
        return
    yield Edge("a blank row", "fiubO", _blank_row)
    yield Edge("whole numbers", "f", _drawn(range(-3, 4)))
    yield Edge("tiny values", "f", lambda _, x: x * 1e-3)
    if not float16:
        # float16 overflows inside the model, which no file should copy.
        yield Edge("huge values", "f", lambda _, x: x * 1e3)


def _filler(x: np.ndarray, pad: float) -> Any:
    return "" if x.dtype == object else np.asarray(pad).astype(x.dtype)


def _padded(pad: float) -> Change:
    """Steps are padded at the end, at the start or in the middle; odd rows also lose values."""

    def change(rng: np.random.Generator, x: np.ndarray) -> np.ndarray:
        gone = rng.random(x.shape) < 0.4
        gone[::2] &= len(x) == 1
        steps = x.shape[1] if x.ndim > 1 else 0
        for row in range(len(x)) if steps > 1 else ():
            count = rng.integers(1, steps // 2 + 1)
            start = (steps - count, steps - count, 0, (steps - count + 1) // 2)[row % 4]
            gone[row, start : start + count] = True
            # A row with no step left is another edge.
            gone[row, 0 if start else -1] = False
        return np.where(gone, _filler(x, pad), x)

    return change


def _blank_row(_: np.random.Generator, x: np.ndarray) -> np.ndarray:
    x = x.copy()
    x[0] = _filler(x, 0)
    return x


def _drawn(values: Sequence[Any]) -> Change:
    def change(rng: np.random.Generator, x: np.ndarray) -> np.ndarray:
        pool = list(values)
        if x.dtype.kind in "iu":
            limits = np.iinfo(x.dtype)
            pool = [int(value) for value in pool if limits.min <= value <= limits.max] or [0]
        # Dealt out, not drawn one by one, so that a small array misses as few as it can.
        dealt = np.resize(rng.permutation(np.array(pool, x.dtype)), x.size)
        return rng.permutation(dealt).reshape(x.shape)

    return change


def _sprinkled(values: list[float]) -> Change:
    return lambda rng, x: np.where(rng.random(x.shape) < 0.4, rng.choice(values, x.shape), x)
