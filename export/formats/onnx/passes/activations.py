"""Activations that TensorFlow spells out, in the forms that onnxruntime fuses."""

import math
from typing import Any

import numpy as np
import onnx_ir as ir
from onnxscript.rewriter.pattern import RewriteRule

from .constants import array, is_float32, is_scalar


def _ramp(op: Any, x: Any, low: Any, high: Any, sixth: Any) -> Any:
    return op.Mul(op.Clip(x, low, high), sixth)


def _is_ramp(_: Any, x: Any, low: Any, high: Any, sixth: Any) -> bool:
    return is_float32(x) and all(map(is_scalar, (low, high, sixth), (0, 6, 1 / 6)))


def _hard_sigmoid(op: Any, x: Any, **_: Any) -> Any:
    """relu6(x + 3) / 6, where TensorFlow may already have merged the 3 into a bias."""
    add = x.producer()
    if add and add.op_type == "Add":
        for term, three in (add.inputs, add.inputs[::-1]):
            if is_scalar(three, 3):
                return op.HardSigmoid(term, alpha=1 / 6, beta=0.5)
    return op.HardSigmoid(x, alpha=1 / 6, beta=0.0)


def _gelu(op: Any, x: Any, half: Any, one: Any, root: Any) -> Any:
    return op.Mul(op.Mul(half, x), op.Sub(one, op.Erf(op.Mul(op.Neg(x), root))))


def _is_gelu(_: Any, half: Any, one: Any, root: Any, **__: Any) -> bool:
    return all(map(is_scalar, (half, one, root), (0.5, 1, math.sqrt(0.5))))


def _erf_form(op: Any, x: Any, half: Any, one: Any, root: Any) -> Any:
    divisor = op.Constant(value=ir.tensor(np.full_like(array(root), math.sqrt(2))))
    return op.Mul(op.Mul(x, op.Add(op.Erf(op.Div(x, divisor)), one)), half)


RULES = [
    RewriteRule(_ramp, _hard_sigmoid, _is_ramp),
    RewriteRule(_gelu, _erf_form, _is_gelu),
]
