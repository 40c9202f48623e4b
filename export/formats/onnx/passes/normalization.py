"""Per-channel arithmetic as a BatchNormalization node, or as the bias of the node before.

onnxruntime runs BatchNormalization in its blocked layout and fuses the next activation into it.
Mul and Add cost two layout changes and three passes over the tensor.
"""

from typing import Any

import numpy as np
import onnx_ir as ir
from onnxscript.rewriter.pattern import RewriteRule

from .constants import array, is_float32, rank

# With a variance of 1 - EPSILON the node divides by exactly 1.
_EPSILON = 2.0**-10


def _vector(value: ir.Value, x: Any) -> np.ndarray | None:
    """The constant as one number per channel of `x`, if that is what it holds."""
    found, dimensions = array(value), rank(x) or 0
    if found is None or not 1 <= found.ndim <= dimensions or dimensions < 3:
        return None
    shape = (1,) * (dimensions - found.ndim) + found.shape
    return found.ravel() if found.size == shape[1] == x.shape[1] else None


def _is_per_channel(_: Any, x: Any, scale: Any, shift: Any) -> bool:
    return is_float32(x) and _vector(scale, x) is not None and _vector(shift, x) is not None


def _batch_normalization(op: Any, x: Any, scale: Any, shift: Any) -> Any:
    ones = np.ones(x.shape[1], "float32")
    vectors: list[Any] = [_vector(scale, x), _vector(shift, x), 0 * ones, ones - _EPSILON]
    constants = [op.Constant(value=ir.tensor(vector)) for vector in vectors]
    return op.BatchNormalization(x, *constants, epsilon=_EPSILON)


def _shifted_transpose(op: Any, x: Any, kernel: Any, shift: Any) -> Any:
    return op.Add(op.ConvTranspose(x, kernel, _allow_other_inputs=False, _outputs=["y"]), shift)


def _transpose_with_bias(op: Any, x: Any, kernel: Any, shift: Any, y: Any) -> Any:
    """onnxruntime takes a shift into a Conv by itself, but not into a ConvTranspose."""
    vector = _vector(shift, y)
    if vector is None:
        return None
    bias = op.Constant(value=ir.tensor(vector))
    return op.ConvTranspose(x, kernel, bias, **y.producer().attributes)


RULES = [
    RewriteRule(_shifted_transpose, _transpose_with_bias),
    RewriteRule(
        lambda op, x, scale, shift: op.Add(op.Mul(x, scale), shift),
        _batch_normalization,
        _is_per_channel,
    ),
]
