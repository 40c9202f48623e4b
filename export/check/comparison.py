"""How far a tensor is from the reference, as a share of the reference's size."""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np

from ..model import to_array

# A channel is judged by its own size, but as no smaller than this share of the largest.
_SMALLEST_CHANNEL = 1e-2
# Softmax turns an absolute error in logits into a relative one. Up to this size they fit in the
# tolerance; beyond it the output's allowance grows with them, and the logits' own check rules.
_ORDINARY_LOGIT = 20.0


def output_scale(outputs: list[np.ndarray], *, by_channel: bool) -> Any:
    """The size of one output over all cases: a single row may be near zero by chance."""
    largest = max(np.abs(y).max(initial=0) for y in outputs) or 1.0
    if not by_channel or len({y.shape[-1:] for y in outputs}) > 1 or outputs[0].ndim < 2:
        return largest
    rows = np.concatenate([np.abs(y).reshape(-1, y.shape[-1]) for y in outputs])
    return np.maximum(rows.max(0), _SMALLEST_CHANNEL * largest) if len(rows) >= 8 else largest


def logit_allowance(logits: np.ndarray) -> float:
    return max(1.0, float(np.abs(logits[np.isfinite(logits)]).max(initial=0)) / _ORDINARY_LOGIT)


def error(wanted: np.ndarray, got: np.ndarray, scale: Any) -> float:
    """The largest difference over `scale`. NaN, or any change in exact values, is infinite."""
    if wanted.dtype.kind != "f" or got.dtype.kind == "O":
        return 0.0 if np.array_equal(wanted, got) else math.inf
    worst = float((np.abs(wanted - got) / scale).max(initial=0))
    return math.inf if math.isnan(worst) else worst


def closest(wanted: np.ndarray, candidates: Iterable[Any], good_enough: float) -> float:
    """The error of the candidate that is most like `wanted`; infinite if none has its size.

    Values are compared in sorted order, because an exporter may lay them out as it likes.
    """
    ordered, best = np.sort(wanted, None), math.inf
    scale = np.abs(wanted).max(initial=0) or 1.0
    for candidate in candidates:
        if not hasattr(candidate, "shape") or math.prod(candidate.shape) != wanted.size:
            continue
        values = to_array(candidate)
        # The extremes rule most candidates out without a sort.
        if values.dtype.kind == "f" and abs(values.max() - ordered[-1]) / scale < best:
            best = min(best, error(ordered, np.sort(values, None), scale))
        if best <= good_enough:
            break
    return best
