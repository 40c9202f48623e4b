"""TensorFlow functions between Keras 2 layers, as `keras.ops`. The parameters are TensorFlow's."""

from collections.abc import Callable
from typing import Any

import numpy as np
from keras import KerasTensor, ops

Operation = Callable[..., KerasTensor]


def _binary(function: Operation) -> Operation:
    def apply(x: Any, y: Any) -> KerasTensor:
        # TensorFlow gives a constant the dtype of the tensor, where Keras would promote both.
        dtype = (x if isinstance(x, KerasTensor) else y).dtype
        return function(*(v if isinstance(v, KerasTensor) else _constant(v, dtype) for v in (x, y)))

    return apply


def _constant(value: Any, dtype: str) -> Any:
    array = np.asarray(value, dtype)
    return array if array.ndim else array.item()


def _reduction(function: Operation) -> Operation:
    return lambda input_tensor, axis=None, keepdims=False: function(input_tensor, axis, keepdims)


def _item(tensor: KerasTensor, slice_spec: Any) -> KerasTensor:
    """Keras 2 stores a slice as a dict."""
    parts = slice_spec if isinstance(slice_spec, list | tuple) else [slice_spec]
    key = [slice(p["start"], p["stop"], p["step"]) if isinstance(p, dict) else p for p in parts]
    return tensor[tuple(key)]


def _bias_add(value: KerasTensor, bias: Any, data_format: str | None = None) -> KerasTensor:
    if data_format not in (None, "NHWC"):
        raise NotImplementedError(data_format)
    return _binary(ops.add)(value, bias)


OPERATIONS: dict[str, Operation] = {
    "__operators__.add": _binary(ops.add),
    "__operators__.getitem": _item,
    "cast": lambda x, dtype: ops.cast(x, getattr(dtype, "name", dtype)),
    "clip_by_value": lambda t, clip_value_min, clip_value_max: ops.clip(
        t, float(clip_value_min), float(clip_value_max)
    ),
    "compat.v1.squeeze": lambda input, axis=None: ops.squeeze(input, axis),
    "compat.v1.transpose": lambda a, perm=None, conjugate=False: ops.transpose(a, perm),
    "concat": lambda values, axis: ops.concatenate(values, axis),
    "expand_dims": lambda input, axis: ops.expand_dims(input, axis),
    "math.abs": ops.absolute,
    "math.add": _binary(ops.add),
    "math.exp": ops.exp,
    "math.log": ops.log,
    "math.maximum": _binary(ops.maximum),
    "math.minimum": _binary(ops.minimum),
    "math.multiply": _binary(ops.multiply),
    "math.negative": ops.negative,
    "math.pow": _binary(ops.power),
    "math.reduce_max": _reduction(ops.max),
    "math.reduce_mean": _reduction(ops.mean),
    "math.reduce_sum": _reduction(ops.sum),
    "math.sigmoid": ops.sigmoid,
    "math.sqrt": ops.sqrt,
    "math.square": ops.square,
    "math.subtract": _binary(ops.subtract),
    "math.tanh": ops.tanh,
    "math.truediv": _binary(ops.divide),
    "nn.bias_add": _bias_add,
    "nn.relu": ops.relu,
    "nn.relu6": ops.relu6,
    "nn.silu": ops.silu,
    "nn.softmax": lambda logits, axis=None: ops.softmax(logits, -1 if axis is None else axis),
    "reshape": lambda tensor, shape: ops.reshape(tensor, [int(size) for size in shape]),
}
