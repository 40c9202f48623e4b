"""Conversions for TensorFlow ops that tf2onnx lacks or gets wrong."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from onnx import TensorProto, helper
from tf2onnx import utils

from .graph_edits import Tables


class _Replacement:
    """Builds the ONNX nodes that stand in for one TensorFlow node."""

    def __init__(self, graph: Any, node: Any) -> None:
        self.graph, self.node = graph, node
        self.dtype = helper.tensor_dtype_to_np_dtype(graph.get_dtype(node.output[0]))

    def constant(self, value: Any, dtype: Any = None) -> str:
        array = np.asarray(value, dtype or self.dtype)
        return str(self.graph.make_const(utils.make_name("constant"), array).output[0])

    def integers(self, values: Any) -> str:
        return self.constant(values, np.int64)

    def op(self, kind: str, *inputs: str, **attributes: Any) -> str:
        return str(self.graph.make_node(kind, list(inputs), attr=attributes).output[0])

    def finish(self, result: str) -> None:
        self.node.type = "Identity"
        self.node.attr.clear()
        self.graph.replace_inputs(self.node, [result])


def _erfc(new: _Replacement, x: str) -> str:
    return new.op("Sub", new.constant(1), new.op("Erf", x))


def _expm1(new: _Replacement, x: str) -> str:
    # exp(x) - 1 cancels near 0, where this identity does not: expm1 = tanh(x / 2) (exp(x) + 1).
    half = new.op("Tanh", new.op("Mul", x, new.constant(0.5)))
    return new.op("Mul", half, new.op("Add", new.op("Exp", x), new.constant(1)))


def _conv_transpose(new: _Replacement, sizes: str, kernel: str, x: str, *bias: str) -> str:
    """The full transposed convolution, cropped or zero-extended to the size TensorFlow gives.

    tf2onnx leaves that to `auto_pad`, which goes wrong where the kernel is under the stride.
    """
    node, graph = new.node, new.graph
    window = np.array(graph.get_shape(kernel)[:-2])
    rank = len(window)
    last = node.get_attr_value("data_format").endswith(b"C")
    spatial = slice(1, -1) if last else slice(2, None)
    strides, dilations = (
        np.array(node.get_attr_value(k)[spatial]) for k in ("strides", "dilations")
    )
    same = node.get_attr_value("padding") == b"SAME"
    known = np.array(
        [(graph.get_shape(t) or [-1] * (rank + 2))[spatial] for t in (x, node.output[0])]
    )
    if last:
        x = new.op("Transpose", x, perm=[0, rank + 1, *range(1, rank + 1)])
    kernel = new.op("Transpose", kernel, perm=[rank + 1, rank, *range(rank)])
    options = {"strides": strides.tolist(), "dilations": dilations.tolist()}
    excess = (known[0] - 1) * strides + (window - 1) * dilations + 1 - known[1]
    if (known > 0).all() and (excess >= 0).all():
        before = excess // 2 * same
        y = new.op(
            "ConvTranspose",
            x,
            kernel,
            pads=[*before.tolist(), *(excess - before).tolist()],
            **options,
        )
    else:
        y = new.op("ConvTranspose", x, kernel, **options)
        axes = new.integers(np.arange(rank + 2)[spatial])
        wanted = new.op("Gather", new.op("Cast", sizes, to=TensorProto.INT64), axes)
        extra = new.op("Sub", new.op("Shape", y, start=2), wanted)
        zeros = new.integers([0] * rank)
        start = new.op("Div", new.op("Max", extra, zeros), new.integers(2)) if same else zeros
        none = new.integers([0, 0])
        # Negative pads crop.
        ends = (new.op("Neg", start), new.op("Sub", start, extra))
        y = new.op("Pad", y, new.op("Concat", none, ends[0], none, ends[1], axis=0))
    for vector in bias:
        y = new.op("Add", y, new.op("Reshape", vector, new.integers([-1] + [1] * rank)))
    return new.op("Transpose", y, perm=[0, *range(2, rank + 2), 1]) if last else y


def _bucketize(new: _Replacement, x: str) -> str:
    """How many of the boundaries each value has reached."""
    boundaries = new.constant(new.node.get_attr("boundaries").floats, np.float32)
    column = new.op("Unsqueeze", new.op("Cast", x, to=TensorProto.FLOAT), new.integers([-1]))
    reached = new.op("Cast", new.op("GreaterOrEqual", column, boundaries), to=TensorProto.INT32)
    return new.op("ReduceSum", reached, new.integers([-1]), keepdims=0)


def _sign_bits(new: _Replacement, x: str) -> str:
    """Keras's argmax reads the sign bit, to tell -0.0 from 0.0; x + 1 / x has that sign too."""
    for user in new.graph.find_output_consumers(new.node.output[0]):
        mask = user.inputs[1].get_tensor_value() if user.type == "BitwiseAnd" else None
        utils.make_sure(mask == -(2**31), "ONNX has no Bitcast")
    sign = new.op("Sign", new.op("Add", x, new.op("Reciprocal", x)))
    return new.op("Cast", sign, to=new.graph.get_dtype(new.node.output[0]))


def _lookup(tables: Tables, new: _Replacement, _: str, x: str, __: str) -> str:
    """tf2onnx's own handler cannot map integers to integers."""
    table, _, default = new.node.inputs
    keys, values = tables[table.name]
    key, value = ("string" if array.dtype == object else "int64" for array in (keys, values))
    attributes = {
        f"keys_{key}s": keys.tolist(),
        f"values_{value}s": values.tolist(),
        f"default_{value}": default.get_tensor_value(),
    }
    return str(new.graph.make_node("LabelEncoder", [x], attributes, domain="ai.onnx.ml").output[0])


def _handler(build: Callable[..., str]) -> tuple[Callable[..., None], list[str]]:
    def handle(graph: Any, node: Any, *_: Any) -> None:
        new = _Replacement(graph, node)
        new.finish(build(new, *node.input))

    return handle, []


def handlers(tables: Tables) -> dict[str, Any]:
    """tf2onnx's `custom_op_handlers`."""
    builders: dict[str, Callable[..., str]] = {
        "Bitcast": _sign_bits,
        "Bucketize": _bucketize,
        "Conv2DBackpropInput": _conv_transpose,
        "Conv3DBackpropInputV2": _conv_transpose,
        "Erfc": _erfc,
        "Expm1": _expm1,
        "LookupTableFindV2": functools.partial(_lookup, tables),
    }
    return {op: _handler(build) for op, build in builders.items()}
