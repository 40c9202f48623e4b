"""A Transpose that moves only axes of size 1 copies nothing as a Reshape."""

from typing import Any

import numpy as np
import onnx_ir as ir
from onnxscript.rewriter.pattern import RewriteRule


def _transpose(op: Any, x: Any) -> Any:
    return op.Transpose(x, _outputs=["y"])


def _reshape(op: Any, x: Any, y: Any) -> Any:
    order = y.producer().attributes.get_ints("perm")
    if x.shape is None or order is None:
        return None
    long_axes = [axis for axis in order if x.shape[axis] != 1]
    # In a Reshape's target, 0 keeps the size of the axis in that place.
    target = [0 if axis == place else x.shape[axis] for place, axis in enumerate(order)]
    if long_axes != sorted(long_axes) or not all(isinstance(size, int) for size in target):
        return None
    return op.Reshape(x, op.Constant(value=ir.tensor(np.array(target, "int64"))))


RULES = [RewriteRule(_transpose, _reshape)]
