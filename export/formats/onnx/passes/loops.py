"""Mend the loops that tf2onnx writes."""

import onnx_ir as ir


def mend_loops(graph: ir.Graph) -> None:
    """A Loop counts in int64, and tf2onnx hands that count to ops made for TensorFlow's int32."""
    for node in list(ir.traversal.RecursiveGraphIterator(graph)):
        if node.op_type == "Loop":
            body = node.attributes["body"].as_graph()
            count = body.inputs[0]
            users = list(count.uses())
            cast = ir.node("Cast", [count], {"to": int(ir.DataType.INT32)})
            body.insert_before(body[0], cast)
            for user, index in users:
                user.replace_input_with(index, cast.outputs[0])
