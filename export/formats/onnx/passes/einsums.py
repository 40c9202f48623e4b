"""The Einsums of attention as MatMul, which onnxruntime runs faster and fuses with a scale."""

from typing import Any

from onnxscript.rewriter.pattern import RewriteRule

from .constants import is_float32

_Orders = tuple[list[int], list[int], list[int]]


def _orders(einsum: Any) -> _Orders | None:
    """How to transpose both operands and the result, if this is a stack of matrix products."""
    equation = einsum.producer().attributes.get_string("equation").replace(" ", "")
    operands, _, result = equation.partition("->")
    first, second = operands.split(",")
    stack = [axis for axis in result if axis in first and axis in second]
    rows = [axis for axis in result if axis not in second]
    columns = [axis for axis in result if axis not in first]
    summed = [axis for axis in first if axis not in result]
    wanted = [*stack, *rows, *summed], [*stack, *summed, *columns], [*stack, *rows, *columns]
    same_axes = list(map(sorted, wanted)) == list(map(sorted, (first, second, result)))
    if "." in equation or not same_axes or not len(rows) == len(columns) == len(summed) == 1:
        return None
    return (
        [first.index(axis) for axis in wanted[0]],
        [second.index(axis) for axis in wanted[1]],
        [wanted[2].index(axis) for axis in result],
    )


def _einsum(op: Any, a: Any, b: Any) -> Any:
    return op.Einsum(a, b, _outputs=["einsum"])


def _matmul(op: Any, a: Any, b: Any, einsum: Any) -> Any:
    orders = _orders(einsum)
    if orders is None or not is_float32(a):
        return None
    first, second, result = orders
    product = op.MatMul(op.Transpose(a, perm=first), op.Transpose(b, perm=second))
    return op.Transpose(product, perm=result)


RULES = [RewriteRule(_einsum, _matmul)]
