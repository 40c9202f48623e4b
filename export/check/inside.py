"""Tensors inside a model: those that show what its outputs hide, and the first that is wrong."""

import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from keras_bn.statistics import restoring

from ..model import Point, to_array
from .comparison import NEGLIGIBLE
from .reference import Case, Reference


@dataclass(frozen=True)
class Witness:
    """The input of a `layer`'s activation. A runtime that fuses a ReLU has only its output."""

    layer: str
    forms: tuple[np.ndarray, ...]


def witnesses(reference: Reference, tolerance: float) -> list[Witness]:
    """For each output, the last tensor before it that still tells rows apart.

    A softmax, sigmoid or tanh can saturate and an integer is coarse, so what goes into them is
    always compared. If even that hardly changes from row to row, the search goes on upstream.
    """

    def lively(tensor: Any) -> bool:
        """Whether a fault of 1% in what varies between rows would exceed the tolerance."""
        x = to_array(tensor)
        if x.dtype.kind != "f":
            return False
        if x.ndim == 0 or len(x) < 2:
            return True
        return bool(np.ptp(x, axis=0).max() > min(100 * tolerance, 0.01) * np.abs(x).max())

    with restoring(reference.model):
        record, outputs = reference.record(reference.usual, everything=False)
        ends = [record.point_of(y) for y in outputs]
        found = [end for end in ends if end]
        dull = [
            i
            for i, end in enumerate(ends)
            if np.size(outputs[i]) and not lively(end.before if end else outputs[i])
        ]
        if dull:
            record, outputs = reference.record(reference.usual, everything=True)
    for index in dull:
        end = record.point_of(outputs[index]) or next(reversed(record.points), None)
        upstream = (point for point in (end.ancestors() if end else ()) if _is_gate(point))
        if point := next((point for point in upstream if lively(point.before)), None):
            found.append(point)
    return [witness for point in found if (witness := _witness(point))]


def _is_gate(point: Point) -> bool:
    """Optimisers drop a softmax before an argmax, so only the softmax's own input counts."""
    after_squash = any(p.squashes and p.tensor is point.before for p in point.parents)
    return point.before is not None and not after_squash


def _witness(point: Point) -> Witness | None:
    before, after = to_array(point.before), to_array(point.tensor)
    if not np.isfinite(before).all() or np.abs(before).max(initial=0) <= NEGLIGIBLE:
        return None
    fusable = not point.squashes and after.dtype.kind == "f" and np.ptp(after) > 0
    return Witness(point.layer, (before, after) if fusable else (before,))


class Candidates:
    """The float tensors that a file computes. They are compared in sorted order, because an
    exporter may name them and lay them out as it likes."""

    def __init__(self, tensors: Iterable[Any], sizes: set[int] | None = None) -> None:
        self.unread, self.sizes = iter(tensors), sizes
        self.by_size: dict[int, list[tuple[float, np.ndarray]]] = defaultdict(list)

    def closest(self, wanted: np.ndarray, good_enough: float) -> float:
        """The largest difference from the tensor most like `wanted`; infinite if there is none."""
        ordered, best, tried = np.sort(_comparable(wanted), None), math.inf, 0
        alike = self.by_size[wanted.size]
        while best > good_enough and (tried < len(alike) or self.read(wanted.size)):
            largest, values = alike[tried]
            tried += 1
            # The extremes rule most candidates out without a sort.
            if abs(largest - ordered[-1]) < best:
                best = min(best, float(np.abs(np.sort(values, None) - ordered).max()))
        return best

    def read(self, size: int) -> bool:
        """Read on to the next tensor of this size."""
        for tensor in self.unread:
            count = math.prod(getattr(tensor, "shape", (0,)))
            if count and (self.sizes is None or count in self.sizes):
                values = to_array(tensor)
                if values.dtype.kind == "f":
                    values = _comparable(values)
                    self.by_size[count].append((values.max(), values))
                    if count == size:
                        return True
        return False


def _comparable(values: np.ndarray) -> np.ndarray:
    """NaN and the infinities as numbers that equal themselves and nothing else."""
    return np.asarray(np.nan_to_num(values, nan=2e300, posinf=1e300, neginf=-1e300))


def first_difference(
    reference: Reference, case: Case, tensors: Iterable[Any], tolerance: float
) -> str | None:
    """The first layer from which on nothing matches. Fused layers are skipped that way."""
    with restoring(reference.model):
        points = reference.record(case, everything=True)[0].points
    points = [point for point in points if point.tensor.dtype.is_floating]
    candidates = Candidates(tensors)

    def matches(tensor: Any) -> bool:
        values = to_array(tensor)
        allowed = tolerance * np.abs(values).max(initial=NEGLIGIBLE, where=np.isfinite(values))
        return not values.size or candidates.closest(values, allowed) <= allowed

    sound: set[Point] = set()
    for point in reversed(points):
        # A saturated or dead tensor matches whatever came before it.
        telling = not point.squashes and np.any(point.tensor)
        if point in sound or (telling and matches(point.tensor)):
            sound.update([point, *point.parents])
        elif point.before is not None and matches(point.before):
            sound.update(point.parents)
            if matches(point.tensor):
                sound.add(point)
    return next((point.layer for point in points if point not in sound), None)
