"""Refuse the branches and loops that tf2onnx would crash on, or convert wrongly."""

from typing import Any, TypeAlias

import onnx_ir as ir

from ..tracing import all_nodes
from .refusals import Inexpressible

GraphDef: TypeAlias = Any
FunctionDef: TypeAlias = Any


def _writes_backwards(body: FunctionDef) -> bool:
    """Whether a loop counts down the index at which it stores its results."""
    nodes = {node.name: node for node in body.node_def}

    def source(name: str) -> str:
        name = name.partition(":")[0]
        return (
            source(nodes[name].input[0]) if name in nodes and nodes[name].op == "Identity" else name
        )

    indices = {source(node.input[1]) for node in nodes.values() if node.op == "TensorListSetItem"}
    for before, after in zip(body.signature.input_arg, body.signature.output_arg, strict=True):
        update = nodes.get(source(body.ret[after.name]))
        if before.name in indices and update and update.op == "Sub":
            return True
    return False


def refuse_control_flow(graph_def: GraphDef) -> None:
    """Raise `Inexpressible` for a switch, and for a loop that runs backwards."""
    functions = {function.signature.name: function for function in graph_def.library.function}
    for node in all_nodes(graph_def):
        if "branches" in node.attr:
            cause = f"it uses {node.op}, for which ONNX has no op. Nested keras.ops.cond converts."
        elif "body" in node.attr and _writes_backwards(functions[node.attr["body"].func.name]):
            cause = "its loop stores results in reverse order. Flip the input and result instead."
        else:
            continue
        raise Inexpressible(ir.node(node.op, [], name=node.name), cause)
