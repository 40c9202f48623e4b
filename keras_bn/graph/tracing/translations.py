"""The `keras.ops` call that means the same as a TensorFlow op.

These have fold rules, and load without keras-bn.
"""

from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf
from keras import ops, tree

from ..ir import Value
from ..structure import maker

# A constant operand is written into the model's config as text.
_LARGEST_CONSTANT = 4096

# Ops that take nothing but their operands.
_PLAIN = {
    "AddV2": ops.add,
    "Sub": ops.subtract,
    "Mul": ops.multiply,
    "RealDiv": ops.divide,
    "Neg": ops.negative,
    "Identity": ops.copy,
    "StopGradient": ops.stop_gradient,
}
_SAME_NAME = (
    "Relu Relu6 Elu Selu Sigmoid Tanh Softplus Softmax Maximum Minimum "
    "Abs Exp Log Sqrt Rsqrt Square Erf"
)
_PLAIN |= {name: getattr(ops, name.lower()) for name in _SAME_NAME.split()}

# A function of symbolic tensors, and the operands that its operation is called with.
Translation = tuple[Callable[..., keras.KerasTensor], list[Any]]


def as_keras_operation(op: tf.Operation, operands: list[Any]) -> tuple[Any, list[Any]] | None:
    """The operation and its arguments, or None if `keras.ops` has no exact match.

    `operands` holds a Value or an eager tensor for each input of `op`.
    """
    if len(op.outputs) != 1 or not op.outputs[0].dtype.is_floating:
        return None
    operands = [x if isinstance(x, Value) else _constant(x) for x in operands]
    if any(x is None for x in operands) or not (found := _translate(op, operands)):
        return None
    function, args = found
    result = function(*tree.map_structure(_symbol, args))
    wanted = op.outputs[0]
    if (result.dtype, list(result.shape[1:])) != (wanted.dtype.name, wanted.shape.as_list()[1:]):
        return None
    return maker(result), args


def _constant(tensor: tf.Tensor) -> Any:
    """A number or an array that a config can hold, else None."""
    if tensor.shape.rank == 0:
        return tensor.numpy().item()
    fits = tensor.shape.num_elements() <= _LARGEST_CONSTANT and tensor.dtype != tf.bfloat16
    return tensor.numpy() if fits else None


def _symbol(leaf: Any) -> Any:
    return keras.KerasTensor(leaf.shape, leaf.dtype) if isinstance(leaf, Value) else leaf


def _translate(op: tf.Operation, operands: list[Any]) -> Translation | None:
    if op.type in _PLAIN:
        return _PLAIN[op.type], operands
    if op.type == "BiasAdd" and op.get_attr("data_format") == b"NHWC":
        return ops.add, operands
    if op.type == "MatMul" and not (op.get_attr("transpose_a") or op.get_attr("transpose_b")):
        return ops.matmul, operands
    if op.type == "ConcatV2" and all(isinstance(x, Value) for x in operands[:-1]):
        return lambda parts: ops.concatenate(parts, operands[-1]), [operands[:-1]]
    x, *settings = operands
    if not isinstance(x, Value) or any(isinstance(setting, Value) for setting in settings):
        return None
    if op.type == "StridedSlice":
        return lambda x, key: x[key], [x, _index(op, *(part.tolist() for part in settings))]
    setting: Any = settings[0] if settings else None
    function = _with_setting(op, tuple(setting.tolist()) if hasattr(setting, "shape") else setting)
    return (function, [x]) if function else None


def _with_setting(op: tf.Operation, setting: Any) -> Callable[[Any], keras.KerasTensor] | None:
    """The function of one tensor that `op` is, given its second operand, if it has one."""
    attribute = op.get_attr
    match op.type:
        case "Cast" if op.inputs[0].dtype.is_floating or op.inputs[0].dtype.is_integer:
            return lambda x: ops.cast(x, op.outputs[0].dtype.name)
        case "LeakyRelu":
            return lambda x: ops.leaky_relu(x, attribute("alpha"))
        case "Mean" | "Max" | "Min" if setting != ():
            return lambda x: getattr(ops, op.type.lower())(x, setting, attribute("keep_dims"))
        case "Reshape" if setting != ():
            return lambda x: ops.reshape(x, setting)
        case "Transpose":
            return lambda x: ops.transpose(x, setting)
        case "ExpandDims":
            return lambda x: ops.expand_dims(x, setting)
        case "Squeeze" if attribute("squeeze_dims"):
            return lambda x: ops.squeeze(x, tuple(attribute("squeeze_dims")))
        case "MaxPool" | "AvgPool" if _pools_images(op):
            pool = ops.max_pool if op.type == "MaxPool" else ops.average_pool
            size, strides = (tuple(attribute(name)[1:3]) for name in ("ksize", "strides"))
            padding = attribute("padding").decode().lower()
            return lambda x: pool(x, size, strides, padding, "channels_last")
    return None


def _pools_images(op: tf.Operation) -> bool:
    if op.get_attr("data_format") != b"NHWC" or op.get_attr("padding") == b"EXPLICIT":
        return False
    return all(op.get_attr(name)[axis] == 1 for name in ("ksize", "strides") for axis in (0, 3))


def _index(op: tf.Operation, begin: list[int], end: list[int], steps: list[int]) -> tuple[Any, ...]:
    """The key of `x[key]`. Bit i of each mask speaks of the key's entry i."""

    def entry(i: int) -> Any:
        def marked(mask: str) -> bool:
            return bool(op.get_attr(f"{mask}_mask") >> i & 1)

        if marked("ellipsis"):
            return ...
        if marked("new_axis"):
            return None
        if marked("shrink_axis"):
            return begin[i]
        start, stop = None if marked("begin") else begin[i], None if marked("end") else end[i]
        return slice(start, stop, None if steps[i] == 1 else steps[i])

    return tuple(map(entry, range(len(begin))))
