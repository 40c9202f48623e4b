"""The one rule of the check: a value may be off by the tolerance, plus what rounding moves it."""

from collections.abc import Iterable
from dataclasses import dataclass

import keras
import numpy as np

from keras_bn.graph import walk

from .rounding import distance

# Of a channel's largest value. About 800 roundings of float32, and 10 and 6 of the half types.
TOLERANCES = {"float64": 1e-9, "float32": 1e-4, "float16": 1e-2, "bfloat16": 5e-2}
# The largest nudge that stands for one rounding, as a share of the tolerance.
NUDGE = 0.25
# Below this, runtimes differ in how they flush tiny products to zero.
NEGLIGIBLE = 1e-25


def default_tolerance(model: keras.Model, at_best: str = "float64") -> float:
    """That of the least precise dtype which any layer computes in."""
    working = (layer for _, layer in walk(model) if not isinstance(layer, keras.Model))
    dtypes = {
        layer.compute_dtype for layer in working if not isinstance(layer, keras.layers.InputLayer)
    }
    return max(
        TOLERANCES[dtype] for dtype in (dtypes & TOLERANCES.keys() or {"float32"}) | {at_best}
    )


def channel_sizes(y: np.ndarray) -> np.ndarray:
    """The largest magnitude in each channel (the last axis); 0 for integers and text."""
    if y.dtype.kind != "f":
        return np.zeros(())
    axes = tuple(range(y.ndim - 1)) if y.ndim > 1 else None
    return np.asarray(np.abs(y).max(axes, initial=NEGLIGIBLE, where=np.isfinite(y)))


@dataclass(frozen=True)
class Verdict:
    """The worst value: its flat `index`, how far `off` it is, and how far it may be."""

    index: int
    off: float
    allowed: float

    @property
    def passed(self) -> bool:
        return self.off <= self.allowed

    @property
    def share(self) -> float:
        """How much of its allowance the value uses."""
        return self.off / self.allowed if self.allowed else 0.0


def compare(
    wanted: np.ndarray, got: np.ndarray, allowed: np.ndarray | float, moves: Iterable[np.ndarray]
) -> Verdict:
    """Hold `got` to `wanted` wherever that is finite. `moves` is read only as far as needed."""
    if not wanted.size:
        return Verdict(0, 0.0, 0.0)
    off = distance(wanted, got)
    if wanted.dtype.kind == "f":
        off = np.where(np.isfinite(wanted), off, 0.0)
    limit = np.broadcast_to(allowed, off.shape)
    for move in moves if np.isfinite(off).all() and (off > limit).any() else ():
        if move.shape in (off.shape, ()):
            limit = np.maximum(limit, allowed + move)
        if (off <= limit).all():
            break
    with np.errstate(divide="ignore", invalid="ignore"):
        worst = int(np.argmax(np.where(off > 0, off / limit, 0)))
    return Verdict(worst, float(off.flat[worst]), float(limit.flat[worst]))
