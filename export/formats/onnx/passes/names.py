"""Keep the names inside Loop and If nodes apart from those outside."""

import onnx_ir as ir


def name_apart(graph: ir.Graph) -> None:
    """Rewrites name new values graph by graph, but an inner name may not repeat an outer one."""
    for index, inner in enumerate(graph.subgraphs()):
        for value in [*inner.initializers.values(), *(y for node in inner for y in node.outputs)]:
            # An empty name stands for an optional output that is not wanted.
            if value.name:
                value.name = f"{value.name}_in_{index}"
