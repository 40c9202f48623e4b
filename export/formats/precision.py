"""Change the precision in which a graph computes."""

from typing import Any

import tensorflow as tf

from .tracing import all_nodes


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
