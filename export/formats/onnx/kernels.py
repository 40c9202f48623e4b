"""Compute each op in a dtype for which onnxruntime has a kernel."""

import functools
from collections import defaultdict
from collections.abc import Sequence

import onnx
import onnx_ir as ir
from onnx_ir.passes import common
from onnxruntime.capi.onnxruntime_pybind11_state import get_all_opkernel_def

from .refusals import Inexpressible, refuse_unconverted

Type = ir.DataType
# Each holds every value of its key, except that float32 rounds float64.
_WIDER = {
    Type.BOOL: (Type.UINT8, Type.INT32, Type.FLOAT),
    Type.INT8: (Type.INT32, Type.INT64, Type.FLOAT),
    Type.UINT8: (Type.INT32, Type.INT64, Type.FLOAT),
    Type.INT16: (Type.INT32, Type.INT64, Type.FLOAT),
    Type.UINT16: (Type.INT32, Type.INT64, Type.FLOAT),
    Type.INT32: (Type.INT64, Type.DOUBLE),
    Type.UINT32: (Type.INT64, Type.DOUBLE),
    Type.DOUBLE: (Type.FLOAT,),
}


@functools.cache
def _kernels(opset: int) -> dict[tuple[str, str], set[str]]:
    """The types, as in "tensor(float)", that each op runs with for each of its type parameters."""
    table = defaultdict(set)
    for kernel in get_all_opkernel_def():
        first, last = kernel.version_range
        if (
            kernel.provider == "CPUExecutionProvider"
            and not kernel.domain
            and first <= opset <= last
        ):
            for parameter, types in kernel.type_constraints.items():
                table[kernel.op_name, parameter].update(types)
    # These are listed, and fail when they run.
    for recurrent in ("GRU", "LSTM"):
        table[recurrent, "T"].discard("tensor(double)")
    return dict(table)


def _cast(value: ir.Value, dtype: Type, name: str) -> ir.Node:
    """Left to itself, each loop's body would give its new values the same names."""
    result = ir.Value(name=name, type=ir.TensorType(dtype), shape=value.shape)
    return ir.node("Cast", [value], {"to": int(dtype)}, outputs=[result])


def _parameters(formal: Sequence[onnx.defs.OpSchema.FormalParameter], count: int) -> list[str]:
    """The type parameter of each input or output. The last may stand for several."""
    return [formal[min(index, len(formal) - 1)].type_str for index in range(count)]


def _fit(node: ir.Node, opset: int) -> set[Type]:
    """Put casts around the node if it needs them, and return the dtypes that it gave up."""
    schema = onnx.defs.get_schema(node.op_type, opset)
    chosen: dict[str, tuple[Type, Type]] = {}
    for index, parameter in enumerate(_parameters(schema.inputs, len(node.inputs))):
        value, available = node.inputs[index], _kernels(opset).get((node.op_type, parameter))
        if value is None or not value.dtype or not available:
            continue
        options = (value.dtype, *_WIDER.get(value.dtype, ()))
        dtype = next((t for t in options if f"tensor({t.name.lower()})" in available), None)
        if dtype is None:
            cause = f"onnxruntime cannot run {node.op_type} on {value.dtype.numpy().name}."
            raise Inexpressible(node, cause)
        if dtype != value.dtype:
            chosen[parameter] = value.dtype, dtype
            node.prepend(cast := _cast(value, dtype, f"{node.outputs[0].name}/input_{index}"))
            node.replace_input_with(index, cast.outputs[0])
    for result, parameter in zip(
        node.outputs, _parameters(schema.outputs, len(node.outputs)), strict=True
    ):
        if parameter in chosen:
            cast = _cast(result, chosen[parameter][0], f"{result.name}/own_dtype")
            result.dtype = chosen[parameter][1]
            result.replace_all_uses_with(cast.outputs[0], replace_graph_outputs=True)
            cast.replace_input_with(0, result)
            node.append(cast)
    return {own for own, _ in chosen.values()}


def fit_to_runtime(model: ir.Model) -> list[str]:
    """Make tf2onnx's output runnable, and return ["float64"] if some op computes it in float32.

    Raises:
        Inexpressible: if an op was not converted, or has no kernel in any suitable dtype.
    """
    refuse_unconverted(model.graph)
    common.ShapeInferencePass(check_type=False, strict_mode=False)(model)
    nodes = [node for node in ir.traversal.RecursiveGraphIterator(model.graph) if not node.domain]
    given_up = {dtype for node in nodes for dtype in _fit(node, model.opset_imports[""])}
    return ["float64"] if Type.DOUBLE in given_up else []
