"""Keras makes negative indices count from the end. ONNX's Gather does that by itself."""

from typing import Any

import onnx_ir as ir
from onnxscript.rewriter.pattern import RewriteRule

from .constants import array, is_scalar


def _rows(op: Any, table: Any, index: Any, negative: Any, size: Any) -> Any:
    return op.Gather(table, op.Where(negative, op.Add(index, size), index), _outputs=["rows"])


def _wrapped(op: Any, table: Any, index: Any, zero: Any, size: Any) -> Any:
    return _rows(op, table, index, op.Less(index, zero), size)


def _widened_and_wrapped(op: Any, table: Any, index: Any, zero: Any, size: Any) -> Any:
    return _rows(op, table, index, op.Less(op.Cast(index, to=ir.DataType.INT64), zero), size)


def _gather(op: Any, table: Any, index: Any, zero: Any, size: Any, rows: Any) -> Any:
    axis, added = rows.producer().attributes.get_int("axis", 0), array(size)
    if table.shape is None or added is None or added.ndim or not is_scalar(zero, 0):
        return None
    return op.Gather(table, index, axis=axis) if added.item() == table.shape[axis] else None


RULES = [RewriteRule(pattern, _gather) for pattern in (_wrapped, _widened_and_wrapped)]
