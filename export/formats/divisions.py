"""Keep TensorFlow's optimiser from changing a quotient that is then rounded or compared.

It replaces `x / 7` by `x * (1 / 7)`, which can be one bit less, so that `floor(21 / 7)` gives 2.
It leaves DivNoNan alone, and that is the same division if the divisor has no zero.
"""

from collections.abc import Iterable
from typing import Any, TypeAlias

import tensorflow as tf

NodeDef: TypeAlias = Any

_STEPS = {
    *("Bucketize", "Ceil", "Floor", "FloorDiv", "FloorMod", "Rint", "Round", "Sign"),
    *("Equal", "Greater", "GreaterEqual", "Less", "LessEqual", "NotEqual"),
}
_CARRIERS = {
    *("Abs", "AddV2", "Maximum", "Minimum", "Mul", "Neg", "RealDiv", "Relu", "SelectV2", "Sub"),
    *("Cast", "ConcatV2", "ExpandDims", "Identity", "Pack", "Reshape", "Squeeze", "StridedSlice"),
    "Transpose",
}


def _is_step(node: NodeDef) -> bool:
    return node.op in _STEPS or (
        node.op == "Cast" and tf.as_dtype(node.attr["DstT"].type).is_integer
    )


def _keep_in(nodes: Iterable[NodeDef]) -> bool:
    by_name = {node.name: node for node in nodes}

    def source(name: str) -> NodeDef | None:
        return by_name.get(name.partition(":")[0])

    def never_zero(name: str) -> bool:
        node = source(name)
        if node is None:
            return False
        if node.op in ("Cast", "Identity") and not _is_step(node):
            return never_zero(node.input[0])
        return node.op == "Const" and bool(tf.make_ndarray(node.attr["value"].tensor).all())

    pending, seen = [node for node in by_name.values() if _is_step(node)], {}
    while pending:
        for node in map(source, pending.pop().input):
            if node is not None and node.op in _CARRIERS and node.name not in seen:
                seen[node.name] = node
                pending.append(node)
    divisions = [n for n in seen.values() if n.op == "RealDiv" and never_zero(n.input[1])]
    for node in divisions:
        node.op = "DivNoNan"
    return bool(divisions)


def keep_divisions(graph_def: Any) -> bool:
    """Edit a GraphDef and its functions, and say whether anything changed."""
    bodies = [graph_def.node, *(function.node_def for function in graph_def.library.function)]
    changed = [_keep_in(body) for body in bodies]
    return any(changed)
