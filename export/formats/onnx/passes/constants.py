"""Reading constants in rewrite conditions."""

from typing import Any

import numpy as np
import onnx_ir as ir


def array(value: ir.Value | None) -> np.ndarray | None:
    tensor = ir.convenience.get_const_tensor(value) if value is not None else None
    return None if tensor is None else tensor.numpy()


def is_scalar(value: ir.Value, number: float) -> bool:
    found = array(value)
    return found is not None and found.ndim == 0 and bool(np.isclose(found, number, 1e-6, 0))


def rank(value: Any) -> int | None:
    return None if value.shape is None else len(value.shape)


def is_float32(value: ir.Value) -> bool:
    return value.dtype == ir.DataType.FLOAT
