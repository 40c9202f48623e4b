"""Write an ONNX node straight from traced code, where tf2onnx would spell it in many.

The node travels through tf2onnx as a TensorFlow op that it has no conversion for. That op takes
any inputs and outputs, and its token has room for the node's type and attributes. It never runs.
"""

import json
from collections.abc import Sequence

import onnx_ir as ir
import tensorflow as tf

_CARRIER = "PyFuncStateless"
_MARK = "onnx:"
Attribute = int | float | str | Sequence[int] | Sequence[float] | Sequence[str]


def native(
    op_type: str,
    inputs: Sequence[tf.Tensor | None],
    shapes: Sequence[Sequence[int | None]],
    **attributes: Attribute,
) -> list[tf.Tensor]:
    """The outputs of an ONNX op, with these `shapes` and the dtype of its first input."""
    given = [x for x in inputs if x is not None]
    token = _MARK + json.dumps([op_type, [x is not None for x in inputs], attributes])
    dtypes = [given[0].dtype] * len(shapes)
    outputs = tf.raw_ops.PyFuncStateless(input=given, token=token, Tout=dtypes)
    return [tf.ensure_shape(y, shape) for y, shape in zip(outputs, shapes, strict=True)]


def restore_native(graph: ir.Graph) -> None:
    """Give the nodes that `native` made their own type, inputs and attributes."""
    for node in ir.traversal.RecursiveGraphIterator(graph):
        token = node.attributes.get_string("token", "")
        if node.op_type != _CARRIER or not token.startswith(_MARK):
            continue
        node.op_type, present, attributes = json.loads(token.removeprefix(_MARK))
        given = iter(node.inputs)
        node.resize_inputs(len(present))
        for index, is_present in enumerate(present):
            node.replace_input_with(index, next(given) if is_present else None)
        node.attributes.clear()
        node.attributes.update({a.name: a for a in ir.convenience.convert_attributes(attributes)})
