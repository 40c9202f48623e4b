"""Mend the graphs inside Loop and If nodes."""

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


def name_apart(graph: ir.Graph) -> None:
    """Rewrites name new values graph by graph, but an inner name may not repeat an outer one."""
    for index, inner in enumerate(graph.subgraphs()):
        for value in [*inner.initializers.values(), *(y for node in inner for y in node.outputs)]:
            # An empty name stands for an optional output that is not wanted.
            if value.name:
                value.name = f"{value.name}_in_{index}"
