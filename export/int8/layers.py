"""Which nodes of an ONNX graph run in int8, given the layers that do."""

from collections.abc import Collection

import onnx_ir as ir

from ..formats.onnx.passes.constants import array

_PRODUCTS = ("Gemm", "MatMul")
# Where their input is rounded already, these round nothing further.
_EXACT = ("Relu", "Clip", "MaxPool", "Transpose", "Reshape", "Flatten", "Squeeze", "Unsqueeze")
# The others with an int8 kernel. Softmax is not among them: 8 bits would make ties.
_INEXACT = ("Add", "Mul", "Concat", "Sigmoid", "Pad", "Resize", "AveragePool", "GlobalAveragePool")
_WITH_WEIGHTS = ("Conv", "ConvTranspose", "Einsum", "LSTM", "GRU", "RNN", "Loop", *_PRODUCTS)


def is_layer(node: ir.Node) -> bool:
    """Whether it multiplies its first input by constant float32 weights, as int8 kernels can."""
    if node.op_type not in ("Conv", *_PRODUCTS) or node.attributes.get_int("transA", 0):
        return False
    weights = array(node.inputs[1])
    if weights is None or weights.dtype != "float32":
        return False
    if node.op_type == "Conv":
        return len(node.inputs) < 3 or array(node.inputs[2]) is not None
    return weights.ndim == 2


def last_convolutions(graph: ir.Graph) -> list[ir.Node]:
    """Those that no other weights follow. In int8 a convolution has to round its outputs."""
    followed: set[ir.Node] = set()
    for node in reversed(graph):
        if node in followed or node.op_type in _WITH_WEIGHTS:
            followed.update(node.predecessors())
    return [node for node in graph if node.op_type == "Conv" and node not in followed]


def int8_nodes(graph: ir.Graph, layers: Collection[ir.Node]) -> list[ir.Node]:
    """`layers`, and the nodes on the way from one of them to another.

    All else would only add rounding: preprocessing, what follows the last layer, and sums that go
    to a float32 op, such as an attention mask or a transformer's residual stream.
    """
    leading = set(layers)
    for node in reversed(graph):
        if _has_kernel(node) and not leading.isdisjoint(node.successors()):
            leading.add(node)
    found: dict[ir.Node, None] = {}
    for node in graph:
        sources = [source.op_type for source in node.predecessors() if source in found]
        # A product can write float32, so its output is not rounded already.
        free = node.op_type in _EXACT and not set(sources) & set(_PRODUCTS)
        if node in layers or (sources and (node in leading or free)):
            found[node] = None
    return list(found)


def _has_kernel(node: ir.Node) -> bool:
    if node.outputs[0].dtype != ir.DataType.FLOAT:
        return False
    if node.op_type == "MatMul":
        return all(array(value) is None for value in node.inputs)
    return node.op_type in (*_EXACT, *_INEXACT)


def float32_products(nodes: Collection[ir.Node]) -> list[ir.Node]:
    """The matrix products among the int8 `nodes` whose results no int8 node reads."""
    int8 = set(nodes)
    return [n for n in nodes if n.op_type in _PRODUCTS and int8.isdisjoint(n.successors())]
