"""Keep 1D convolutions four-dimensional from end to end.

TensorFlow runs each one as Unsqueeze, 2D convolution, Squeeze. Every Squeeze makes onnxruntime
leave its blocked layout, and keeps it from fusing the bias and the activation. This pass moves
each Squeeze down the graph until it meets an Unsqueeze.
"""

import numpy as np
import onnx_ir as ir

from .constants import array, rank

_ELEMENTWISE = frozenset(
    [
        "Add",
        "Sub",
        "Mul",
        "Div",
        "Max",
        "Min",
        "Neg",
        "Clip",
        "Relu",
        "LeakyRelu",
        "Elu",
        "Selu",
        "Sigmoid",
        "Tanh",
        "Erf",
        "Softplus",
    ]
)
_REDUCTIONS = frozenset({"ReduceMean", "ReduceMax"})


def _only_axis(node: ir.Node | None, kind: str, wide: ir.Value | None) -> int | None:
    """The one axis that a Squeeze or Unsqueeze has, where its wider end has rank 4."""
    if node is None or node.op_type != kind or len(node.inputs) != 2 or rank(wide) != 4:
        return None
    axes = array(node.inputs[1])
    return int(axes.ravel()[0]) % 4 if axes is not None and axes.size == 1 else None


def _squeezed(value: ir.Value | None) -> tuple[ir.Value, int] | None:
    node = value.producer() if value else None
    wide = node.inputs[0] if node and node.inputs else None
    axis = _only_axis(node, "Squeeze", wide)
    return None if wide is None or axis is None else (wide, axis)


def _constant(node: ir.Node, value: np.ndarray) -> ir.Value:
    constant = ir.node("Constant", [], {"value": ir.tensor(value)})
    node.prepend(constant)
    return constant.outputs[0]


def _widened(node: ir.Node, axis: int) -> list[ir.Value | np.ndarray | None] | None:
    """The node's inputs if it is to work on rank 4; None if it cannot."""
    inputs: list[ir.Value | np.ndarray | None] = []
    for index, value in enumerate(node.inputs):
        source, constant = _squeezed(value), array(value)
        if source and source[1] == axis:
            inputs.append(source[0])
        elif value is None or (constant is not None and constant.ndim == 0):
            inputs.append(value)
        elif constant is None:
            return None
        elif node.op_type == "Pad" and index == 1:
            inputs.append(np.insert(constant.reshape(2, 3), axis, 0, 1).ravel())
        elif node.op_type in _ELEMENTWISE and constant.ndim <= 3:
            inputs.append(np.expand_dims(constant[(None,) * (3 - constant.ndim)], axis))
        else:
            return None
    return inputs


def _sink(node: ir.Node, axis: int) -> None:
    inputs = _widened(node, axis)
    if inputs is None:
        return
    for index, value in enumerate(inputs):
        node.replace_input_with(
            index, _constant(node, value) if isinstance(value, np.ndarray) else value
        )
    if node.op_type == "Concat":
        along = node.attributes.get_int("axis", 0) % 3
        node.attributes["axis"] = ir.AttrInt64("axis", along + (along >= axis))
    wide, users = node.outputs[0], list(node.outputs[0].uses())
    squeeze = ir.node("Squeeze", [wide, _constant(node, np.array([axis]))])
    node.append(squeeze)
    narrow = squeeze.outputs[0]
    narrow.type, narrow.shape = wide.type, wide.shape
    sizes = list(wide.shape or [None] * 3)
    wide.shape = ir.Shape([*sizes[:axis], 1, *sizes[axis:]])
    for user, index in users:
        user.replace_input_with(index, narrow)


def sink_squeezes(graph: ir.Graph) -> None:
    for node in list(graph):
        source = next(filter(None, map(_squeezed, node.inputs)), None)
        if source is None or (
            node.outputs[0].is_graph_output() and node.op_type not in _REDUCTIONS
        ):
            continue
        wide, axis = source
        if _only_axis(node, "Unsqueeze", node.outputs[0]) == axis:
            node.outputs[0].replace_all_uses_with(wide)
        elif node.op_type in _ELEMENTWISE or node.op_type in ("Pad", "Concat"):
            _sink(node, axis)
        elif node.op_type in _REDUCTIONS and not node.attributes.get_int("keepdims", 1):
            axes = array(node.inputs[1]) if len(node.inputs) == 2 else None
            if axes is not None and axes.size:
                moved = [a + (a >= axis) for a in axes.ravel() % 3]
                node.replace_input_with(0, wide)
                node.replace_input_with(1, _constant(node, np.array(sorted([axis, *moved]))))
