"""How much a model's predictions change, where they are not expected to stay exact."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from .reference import to_array
from .signature import Arrays, Inputs

# Two classes tie if their log-probabilities are closer than this: 0.56 against 0.44.
_TIE = 0.25
_BATCH_BYTES = 2**22


@dataclass(frozen=True)
class Change:
    """For a classifier, `error` is the share of answers that changed and were no near-tie.

    Otherwise it is the RMS difference over the RMS spread of the output, and `agreement` is None.
    """

    error: float
    agreement: float | None


def batches(inputs: Inputs, rows: Arrays) -> list[Arrays]:
    """`rows` in batches of bounded size, or in whole ones of the size that the model fixes."""
    fixed, count = inputs.ports[0].shape[0], len(rows[0])
    size = fixed or int(np.clip(_BATCH_BYTES // sum(x[0:1].nbytes for x in rows), 1, 64))
    stop = count - count % fixed if fixed else count
    return [[x[start : start + size] for x in rows] for start in range(0, stop, size)]


def predict(run: Callable[[Arrays], list[Any]], parts: list[Arrays]) -> Arrays:
    results = [[np.atleast_1d(to_array(y)) for y in run(part)] for part in parts]
    return [np.concatenate(output) for output in zip(*results, strict=True)]


def _probabilities(output: np.ndarray, *, one_sigmoid: bool) -> np.ndarray:
    return np.concatenate([1 - output, output], -1) if one_sigmoid else output


def change(wanted: np.ndarray, got: np.ndarray, *, squashed: bool) -> Change:
    """`squashed` says that a softmax, sigmoid or tanh made the output."""
    if wanted.dtype.kind != "f":
        same = float((wanted == got).mean())
        return Change(1 - same, same)
    if not np.isfinite(got).all():
        return Change(float("inf"), None)
    one_sigmoid = squashed and wanted.shape[1:] == (1,)
    p, q = (_probabilities(y, one_sigmoid=one_sigmoid) for y in (wanted, got))
    if p.ndim < 2 or p.shape[-1] < 2 or p.min() < 0 or not np.allclose(p.sum(-1), 1, atol=0.02):
        spread = np.sqrt(wanted.var(0).mean()) or np.abs(wanted).max() or 1.0
        return Change(float(np.sqrt(np.square(wanted - got).mean()) / spread), None)
    scores = np.log(np.maximum(p, 1e-30))
    gap = scores.max(-1) - np.take_along_axis(scores, q.argmax(-1)[..., None], -1)[..., 0]
    # A model whose classes are all close would otherwise have nothing but ties.
    tie = _TIE * min(1.0, float(np.sqrt(scores.var(-1).mean())))
    return Change(float((gap > tie).mean()), float((p.argmax(-1) == q.argmax(-1)).mean()))
