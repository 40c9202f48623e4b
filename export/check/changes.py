"""How much a model's predictions change, where they are not expected to stay exact."""

from dataclasses import dataclass

import numpy as np

# Two classes tie if their log-probabilities are closer than this: 0.56 against 0.44.
_TIE = 0.25


@dataclass(frozen=True)
class Change:
    """For a classifier, `error` is the share of answers that changed and were no near-tie.

    Otherwise it is the RMS difference over the RMS spread of the output, and `agreement` is None.
    """

    error: float
    agreement: float | None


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
