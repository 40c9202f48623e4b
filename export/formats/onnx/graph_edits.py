"""Edits that make a traced GraphDef fit for tf2onnx."""

from typing import Any

import numpy as np
import tensorflow as tf

from ..tracing import all_nodes, flattened, make_constant

Tables = dict[str, tuple[np.ndarray, np.ndarray]]


def bind_captures(graph_def: Any, function: Any) -> Tables:
    """Put captured tensors and variables into the graph, and return its lookup tables' content.

    Left as placeholders, they would become inputs that the file's user has to feed.
    """
    captured = {inner.op.name: outer for outer, inner in function.graph.captures}
    variables = {id(variable.handle): variable for variable in function.variables}
    nodes = {node.name: node for node in graph_def.node}
    tables: Tables = {}
    for node in graph_def.node:
        handle = captured.get(node.input[0]) if node.input else None
        if node.name in captured and captured[node.name].dtype != tf.resource:
            make_constant(node, captured[node.name].numpy())
        elif node.op == "ReadVariableOp" and id(handle) in variables:
            make_constant(node, variables[id(handle)].numpy())
        elif node.op == "LookupTableFindV2" and handle is not None:
            table, types = nodes[node.input[0]], (node.attr["Tin"].type, node.attr["Tout"].type)
            table.op = "HashTableV2"
            table.ClearField("attr")
            table.attr["key_dtype"].type, table.attr["value_dtype"].type = types
            table.attr["shared_name"].s = table.name.encode()
            keys, values = tf.raw_ops.LookupTableExportV2(
                table_handle=handle, Tkeys=types[0], Tvalues=types[1]
            )
            tables[table.name] = keys.numpy(), values.numpy()
    return tables


def fix_reshapes(graph_def: Any, graph: tf.Graph) -> None:
    """Give each Reshape with one free axis a constant target, which needs no shape ops."""
    for node in list(graph_def.node):
        shape = (
            graph.get_operation_by_name(node.name).outputs[0].shape
            if node.op == "Reshape"
            else None
        )
        if shape and shape.as_list().count(None) == 1 and 0 not in shape:
            target = graph_def.node.add(name=f"{node.name}/fixed_shape")
            sizes = [size or -1 for size in shape]
            make_constant(
                target, np.array(sizes, tf.as_dtype(node.attr["Tshape"].type).as_numpy_dtype)
            )
            node.input[1] = target.name


def to_float32(graph_def: Any, dtypes: list[str]) -> list[str]:
    """Compute in float32 wherever the graph uses one of `dtypes`; return those that it used."""
    codes = {tf.as_dtype(name).as_datatype_enum: name for name in dtypes}
    found = set()

    def lowered(code: int) -> int:
        if code not in codes:
            return code
        found.add(codes[code])
        return int(tf.float32.as_datatype_enum)

    for node in all_nodes(graph_def):
        node.ClearField("experimental_type")
        for attribute in node.attr.values():
            if attribute.HasField("type"):
                attribute.type = lowered(attribute.type)
            elif attribute.HasField("list") and attribute.list.type:
                attribute.list.type[:] = [lowered(code) for code in attribute.list.type]
            elif attribute.HasField("tensor") and attribute.tensor.dtype in codes:
                value = tf.make_ndarray(attribute.tensor).astype("float32")
                attribute.tensor.CopyFrom(tf.make_tensor_proto(value))
    for function in graph_def.library.function:
        for argument in (*function.signature.input_arg, *function.signature.output_arg):
            argument.type = lowered(argument.type)
    return sorted(found)


def prepare(function: Any, fed: list[str], fetched: list[str]) -> tuple[Any, Tables, list[str]]:
    """A concrete function as a GraphDef for tf2onnx, its tables, and the dtypes it lost."""
    graph_def = function.graph.as_graph_def()
    fix_reshapes(graph_def, function.graph)
    tables = bind_captures(graph_def, function)
    lowered = to_float32(graph_def, ["float16", "bfloat16"])
    return flattened(graph_def, fed, fetched), tables, lowered
