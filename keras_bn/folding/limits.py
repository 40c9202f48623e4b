"""Folds that are exact on paper but not in floating point."""

import numpy as np

from ..graph.ir import Edit, Node
from .reasons import Reason, Refusal
from .rules.batch_norms import state
from .rules.step import current

_LARGEST = {"float16": float(np.finfo("float16").max), "float64": float(np.finfo("float64").max)}
_LARGEST_OTHERWISE = 3.38e38  # float32 and bfloat16
# A folded layer adds terms this many times the size of its result, and rounds each of them.
_MAX_OFFSET = {"float16": 8.0, "bfloat16": 8.0, "float32": 256.0, "float64": 1e9}
_SPREAD = 6  # standard deviations


def check_weights(node: Node, edit: Edit) -> None:
    """Refuse weights that the layer's dtype would turn into infinities or zeros."""
    dtype = "float32" if "" in edit.groups else node.operation.compute_dtype
    for owner, group in edit.groups.items():
        for name, weight in group.items():
            largest = _LARGEST.get(dtype, _LARGEST_OTHERWISE)
            if not max(weight.max(initial=0), -weight.min(initial=0)) <= largest:
                raise Refusal(Reason.OVERFLOW)
            if dtype == "float16" and name != "bias":
                _check_underflow(current(node).groups[owner][name], weight)


def _check_underflow(old: np.ndarray, new: np.ndarray) -> None:
    """No input or output channel may sink from normal numbers to subnormal ones."""
    tiny = np.finfo("float16").tiny
    for axis in (-1, -2):
        before, after = (
            np.abs(np.moveaxis(w, axis, 0)).reshape(w.shape[axis], -1).max(1) for w in (old, new)
        )
        if ((before >= tiny) & (after > 0) & (after < tiny / 8)).any():
            raise Refusal(Reason.OVERFLOW)


def check_statistics(bn: Node, dtypes: set[str], *, forward: bool) -> None:
    """Refuse where layers that compute in `dtypes` cannot hold the BN's raw input."""
    gamma, beta, mean, variance = state(bn).values()
    std = np.sqrt(variance + bn.operation.epsilon)
    offset, size = np.linalg.norm(gamma * mean / std), np.linalg.norm([gamma, beta])
    for dtype in dtypes & _MAX_OFFSET.keys():
        if offset > _MAX_OFFSET[dtype] * size:
            raise Refusal(Reason.CANCELLATION)
        largest = _LARGEST.get(dtype, _LARGEST_OTHERWISE)
        if forward and (np.abs(mean) + _SPREAD * std).max() > largest:
            raise Refusal(Reason.OVERFLOW)
