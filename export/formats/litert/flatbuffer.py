"""Read and edit what the converter wrote."""

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from ...model import Port

_OP_NAMES = {code: name for name, code in vars(schema.BuiltinOperator).items() if name.isupper()}


def order_ends(content: bytearray, inputs: tuple[Port, ...], outputs: tuple[Port, ...]) -> None:
    """The converter lists the ends in an order of its own, which `get_input_details` shows."""
    model = schema.Model.GetRootAs(content)
    signature = model.SignatureDefs(0)
    graph = model.Subgraphs(signature.SubgraphIndex())
    for listed, entry, ports in (
        (graph.InputsAsNumpy(), signature.Inputs, inputs),
        (graph.OutputsAsNumpy(), signature.Outputs, outputs),
    ):
        tensors = {entry(i).Name().decode(): entry(i).TensorIndex() for i in range(len(ports))}
        # `listed` is a view of `content`.
        listed[:] = [tensors[port.key] for port in ports]


def ops_in(content: bytes | bytearray) -> list[tuple[str, bool]]:
    """The name of each op in each graph of the file, and whether it reads or writes a float."""
    model, found = schema.Model.GetRootAs(content), []
    for graph in map(model.Subgraphs, range(model.SubgraphsLength())):
        for op in map(graph.Operators, range(graph.OperatorsLength())):
            code = model.OperatorCodes(op.OpcodeIndex())
            ends = np.append(op.InputsAsNumpy(), op.OutputsAsNumpy())
            types = {graph.Tensors(int(index)).Type() for index in ends if index >= 0}
            name = _OP_NAMES[max(code.BuiltinCode(), code.DeprecatedBuiltinCode())]
            found.append((name, schema.TensorType.FLOAT32 in types))
    return found
