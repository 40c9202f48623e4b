"""An ONNX graph's layers, which are the nodes with weights, and what runs in int8 with them."""

from collections.abc import Collection
from typing import cast

import numpy as np
import onnx_ir as ir

from ..formats.onnx.passes.constants import array

_PRODUCTS = ("Gemm", "MatMul")
# Where their input is rounded already, these round nothing further.
_EXACT = ("Relu", "Clip", "MaxPool", "Transpose", "Reshape", "Flatten", "Squeeze", "Unsqueeze")
# The others with an int8 kernel. Softmax is not among them: 8 bits would make ties.
_INEXACT = (
    *("Add", "Mul", "Concat", "Sigmoid", "Pad", "Resize"),
    *("AveragePool", "GlobalAveragePool", "Identity"),
)
_WITH_WEIGHTS = ("Conv", "ConvTranspose", "Einsum", "LSTM", "GRU", "RNN", "Loop", *_PRODUCTS)


def is_layer(node: ir.Node) -> bool:
    """Whether it multiplies its first input by constant float32 weights, as int8 kernels can."""
    if node.op_type not in ("Conv", *_PRODUCTS):
        return False
    kernel, *biases = (array(value) for value in node.inputs[1:] if value)
    if kernel is None or kernel.dtype != "float32":
        return False
    options = node.attributes
    plain = options.get_float("alpha", 1) == options.get_float("beta", 1) == 1
    return (
        plain
        and not options.get_int("transA", 0)
        and (node.op_type == "Conv" or kernel.ndim == 2)
        and all(bias is not None and bias.ndim == 1 for bias in biases)
    )


def input_name(node: ir.Node, index: int) -> str:
    return str(cast(ir.Value, node.inputs[index]).name)


def weights(layer: ir.Node) -> np.ndarray:
    return cast(np.ndarray, array(layer.inputs[1]))


def bias(layer: ir.Node) -> np.ndarray:
    found = array(layer.inputs[2]) if len(layer.inputs) > 2 else None
    return np.zeros((), "float32") if found is None else found


def set_constant(node: ir.Node, index: int, content: np.ndarray) -> None:
    """Give `node` an input of its own: the one that it had may have other readers."""
    initializers, name = cast(ir.Graph, node.graph).initializers, f"{node.name}/{index}"
    while name in initializers:
        name += "_"
    stored = content.astype("float32") if content.dtype.kind == "f" else content
    initializers.add(value := ir.val(name, const_value=ir.tensor(stored, name=name)))
    node.resize_inputs(max(len(node.inputs), index + 1))
    node.replace_input_with(index, value)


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
        free = node.op_type in _EXACT and _has_kernel(node) and set(sources).isdisjoint(_PRODUCTS)
        if node in layers or (sources and (node in leading or free)):
            found[node] = None
    return list(found)


def _has_kernel(node: ir.Node) -> bool:
    if node.outputs[0].dtype != ir.DataType.FLOAT:
        return False
    constants = [found for found in map(array, node.inputs) if found is not None]
    if node.op_type == "MatMul":
        return not constants
    return node.op_type in (*_EXACT, *_INEXACT) and all(np.isfinite(c).all() for c in constants)


def reads_rounded(node: ir.Node) -> bool:
    """Whether, in a QDQ graph, its first input comes unchanged from a DequantizeLinear."""
    source = cast(ir.Value, node.inputs[0]).producer()
    if source and source.op_type in _EXACT:
        return reads_rounded(source)
    return source is not None and source.op_type == "DequantizeLinear"


def unrounded(nodes: Collection[ir.Node]) -> list[ir.Node]:
    """The int8 `nodes` whose results are not to be rounded as the quantiser would.

    A matrix product that no int8 node reads can write float32. An average pool would get the range
    of its input; the Identity that `passes.prepare` puts behind it has one that fits.
    """
    int8 = set(nodes)
    last = [n for n in nodes if n.op_type in _PRODUCTS and int8.isdisjoint(n.successors())]
    return last + [node for node in nodes if node.op_type == "AveragePool"]
