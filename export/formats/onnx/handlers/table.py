"""Choose how each TensorFlow node is converted, and mark those that cannot be."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import tf2onnx.onnx_opset  # noqa: F401  (registers tf2onnx's own handlers)
from onnx import TensorProto, helper
from onnx.defs import onnx_opset_version
from tf2onnx.handler import tf_op

from ....errors import gist
from ..graph_edits import Tables
from ..refusals import NO_COMPLEX, REFUSED
from . import (
    arithmetic,
    complex_numbers,
    convolutions,
    fourier,
    functions,
    hashing,
    logic,
    lookups,
    ordering,
    reductions,
    resizing,
    scattering,
    slicing,
)
from .tensors import Builder, Call, Graph, Node, Tensor, Unsupported

_REAL = {
    name: builder
    for module in (
        *(arithmetic, convolutions, functions, hashing, logic),
        *(ordering, reductions, resizing, scattering, slicing),
    )
    for name, builder in module.BUILDERS.items()
}
_COMPLEX = complex_numbers.BUILDERS | fourier.BUILDERS
_COMPLEX_TYPES = (TensorProto.COMPLEX64, TensorProto.COMPLEX128)
# tf2onnx's rewriters call these handlers themselves, in a way that only its own allow.
_LEFT_ALONE = {"Conv2D", "Fill"}


@functools.cache
def _stock(opset: int) -> dict[str, tuple[Callable[..., None], dict[str, str]]]:
    """tf2onnx's own handlers, with their options."""
    versions = tf_op.get_opsets()[""][: opset + 1]
    return {kind: entry for version in versions for kind, entry in version.items()}


class _Converter:
    def __init__(self, tables: Tables) -> None:
        self.builders: dict[str, Builder] = _REAL | lookups.builders(tables)

    def handle(self, graph: Graph, node: Node, *_: object) -> None:
        """tf2onnx would log a failure and go on, with the node half converted."""
        kind, inputs, outputs = node.type, list(node.input), list(node.output)
        ends = {"dtypes": node.output_dtypes, "shapes": node.output_shapes}
        try:
            self._convert(Call(graph, node))
        except Exception as error:
            marker = graph.make_node(
                REFUSED,
                [name for name in inputs if graph.get_node_by_output(name)],
                {"op": kind, "cause": gist(error)},
                output_count=len(outputs),
                op_name_scope=node.name,
                infer_shape_dtype=False,
                **ends,
            )
            for old, new in zip(outputs, marker.output, strict=True):
                graph.replace_all_inputs(old, new)

    def _convert(self, call: Call) -> None:
        graph, node = call.graph, call.node
        is_complex = any(graph.get_dtype(x) in _COMPLEX_TYPES for x in node.input + node.output)
        builder = self._complex(call.kind) if is_complex else self.builders.get(call.kind)
        results = builder and builder(call, *(Tensor(graph, name) for name in node.input))
        if results is None:
            self._leave_to_tf2onnx(call)
        else:
            _replace(call, [results] if isinstance(results, Tensor) else results)

    def _leave_to_tf2onnx(self, call: Call) -> None:
        kind = call.kind
        handler, options = _stock(call.graph.opset)[kind]
        call.node.type = options.get("onnx_op", kind)
        handler(call.graph, call.node, **options | {"tf_op": kind})

    def _complex(self, kind: str) -> Builder | None:
        if kind in _COMPLEX or kind == "Const":
            return _COMPLEX.get(kind)
        if kind in complex_numbers.LINEAR:
            return self._part_by_part
        raise Unsupported(NO_COMPLEX)

    def _part_by_part(self, call: Call, *inputs: Tensor) -> Tensor:
        pairs = [complex_numbers.parts(x) if x.dtype.kind == "c" else (x, x) for x in inputs]
        real, imaginary = (self._again(call, operands) for operands in zip(*pairs, strict=True))
        return complex_numbers.joined(real, imaginary)

    def _again(self, call: Call, inputs: Sequence[Tensor]) -> Tensor:
        """The same TensorFlow op on other inputs, converted."""
        graph = call.graph
        ends = {
            "dtypes": [helper.np_dtype_to_tensor_dtype(inputs[0].dtype)],
            "shapes": call.node.output_shapes,
            "infer_shape_dtype": False,
        }
        twin = graph.make_node(call.kind, [x.name for x in inputs], call.node.attr, **ends)
        # Some handlers give their result another name, and tell only the nodes that read it.
        reader = graph.make_node("Identity", twin.output, **ends)
        self._convert(Call(graph, twin))
        return Tensor(graph, reader.output[0])


def _replace(call: Call, results: Sequence[Tensor]) -> None:
    """Each result takes over an output's name, and the shape that TensorFlow knows for it."""
    node = call.node
    ends = list(zip(results, node.output, node.output_dtypes, node.output_shapes, strict=True))
    call.graph.remove_node(node.name)
    for result, name, dtype, shape in ends:
        call.graph.make_node(
            "Identity",
            [result.name],
            outputs=[name],
            op_name_scope=node.name,
            dtypes=[dtype],
            shapes=[shape],
            infer_shape_dtype=False,
        )


def handlers(tables: Tables) -> dict[str, Any]:
    """tf2onnx's `custom_op_handlers`, given the content of the graph's lookup tables."""
    converter = _Converter(tables)
    kinds = {*converter.builders, *_COMPLEX, *_stock(onnx_opset_version())} - _LEFT_ALONE
    return dict.fromkeys(kinds, (converter.handle, []))
