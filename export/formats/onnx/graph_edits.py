"""Edits that make a traced function fit for tf2onnx."""

from typing import Any, TypeAlias

import numpy as np
import tensorflow as tf
from tensorflow.python.framework.convert_to_constants import (
    convert_variables_to_constants_v2_as_graph,
)

from ..divisions import keep_divisions
from ..precision import to_float32
from ..tracing import flattened, make_constant
from .control_flow import refuse_control_flow

GraphDef: TypeAlias = Any
ConcreteFunction: TypeAlias = Any
# The keys and values of each lookup table, by the name of the node that holds it.
Tables: TypeAlias = dict[str, tuple[np.ndarray, np.ndarray]]
# An op, which of its inputs, the op that makes that input, and the attribute with its dtype.
_LOOSE_PATTERNS = {
    "Cast": (0, "Greater", "SrcT"),
    "Reshape": (1, "Pack", "Tshape"),
    "MatrixDiagV3": (0, "Fill", "T"),
    "MatrixSetDiagV3": (0, "Fill", "T"),
}


def _frozen(function: ConcreteFunction) -> GraphDef:
    """With what it captured as constants, which would otherwise be inputs of the file."""
    if not function.captured_inputs:
        return function.graph.as_graph_def()
    return convert_variables_to_constants_v2_as_graph(function, lower_control_flow=False)[1]


def _bind_tables(graph_def: GraphDef, function: ConcreteFunction) -> Tables:
    """Declare the captured lookup tables in the graph, and return their content."""
    handles = {inner.op.name: outer for outer, inner in function.graph.captures}
    nodes = {node.name: node for node in graph_def.node}
    tables: Tables = {}
    for node in graph_def.node:
        if node.op != "LookupTableFindV2":
            continue
        table = nodes[node.input[0]]
        while table.op == "Identity":
            table = nodes[table.input[0]]
        if table.name in handles:
            node.input[0], types = table.name, (node.attr["Tin"].type, node.attr["Tout"].type)
            table.op = "HashTableV2"
            table.ClearField("attr")
            table.attr["key_dtype"].type, table.attr["value_dtype"].type = types
            table.attr["shared_name"].s = table.name.encode()
            keys, values = tf.raw_ops.LookupTableExportV2(
                table_handle=handles[table.name], Tkeys=types[0], Tvalues=types[1]
            )
            tables[table.name] = keys.numpy(), values.numpy()
    return tables


def _shapes(graph: tf.Graph, *kinds: str) -> dict[str, tf.TensorShape]:
    return {op.name: op.outputs[0].shape for op in graph.get_operations() if op.type in kinds}


def _fix_reshapes(graph_def: GraphDef, graph: tf.Graph) -> None:
    """Give each Reshape with one free axis a constant target, which needs no shape ops."""
    shapes = _shapes(graph, "Reshape")
    for node in list(graph_def.node):
        shape = shapes.get(node.name)
        if shape and shape.as_list().count(None) == 1 and 0 not in shape:
            target = graph_def.node.add(name=f"{node.name}/fixed_shape")
            dtype = tf.as_dtype(node.attr["Tshape"].type).as_numpy_dtype
            make_constant(target, np.array([size or -1 for size in shape], dtype))
            node.input[1] = target.name


def _keep_shapes(graph_def: GraphDef, graph: tf.Graph) -> None:
    """For these ops only the Python code that made them knows the shape of the result."""
    shapes = _shapes(graph, "DenseBincount", "LookupTableFindV2", "SparseToDense")
    for node in graph_def.node:
        if node.name in shapes:
            node.attr["_output_shapes"].list.ClearField("shape")
            node.attr["_output_shapes"].list.shape.append(shapes[node.name].as_proto())


def _hide_from_rewriters(graph_def: GraphDef) -> None:
    """Put an Identity into the patterns that tf2onnx matches too loosely.

    It takes `x * (limit > x)` for a ReLU with a threshold, as it does `x * (x > limit)`. It takes
    a reshape to (the rows of any other tensor, -1) for a Flatten. And its identity matrices come in
    dtypes that onnxruntime lacks.
    """
    # Inside a function, an input also names which output of its node it is.
    functions = [(function.node_def, ":output:0") for function in graph_def.library.function]
    for nodes, output in [(graph_def.node, ""), *functions]:
        kinds = {node.name: node.op for node in nodes}
        for node in [node for node in nodes if node.op in _LOOSE_PATTERNS]:
            index, source, dtype = _LOOSE_PATTERNS[node.op]
            if kinds.get(node.input[index].partition(":")[0]) == source:
                spacer = nodes.add(name=f"{node.name}/spacer", op="Identity")
                spacer.attr["T"].type = node.attr[dtype].type
                spacer.input.append(node.input[index])
                node.input[index] = spacer.name + output


def prepare(
    function: ConcreteFunction, fed: list[str], fetched: list[str]
) -> tuple[GraphDef, Tables, list[str]]:
    """The function as a GraphDef for tf2onnx, its tables, and the dtypes that became float32."""
    graph_def = _frozen(function)
    _fix_reshapes(graph_def, function.graph)
    tables = _bind_tables(graph_def, function)
    lowered = to_float32(graph_def, ["float16", "bfloat16"])
    keep_divisions(graph_def)
    graph_def = flattened(graph_def, fed, fetched)
    refuse_control_flow(graph_def)
    _keep_shapes(graph_def, function.graph)
    _hide_from_rewriters(graph_def)
    return graph_def, tables, lowered
