"""Keras makes negative indices count from the end. ONNX's Gather does that by itself."""

from typing import Any

from onnxscript.rewriter.pattern import RewriteRule

from .constants import array, is_scalar


def _wrapped(op: Any, table: Any, index: Any, zero: Any, size: Any) -> Any:
    wrapped = op.Where(op.Less(index, zero), op.Add(index, size), index)
    return op.Gather(table, wrapped, _outputs=["rows"])


def _gather(op: Any, table: Any, index: Any, zero: Any, size: Any, rows: Any) -> Any:
    axis, added = rows.producer().attributes.get_int("axis", 0), array(size)
    if table.shape is None or added is None or added.ndim or not is_scalar(zero, 0):
        return None
    return op.Gather(table, index, axis=axis) if added.item() == table.shape[axis] else None


RULES = [RewriteRule(_wrapped, _gather)]
