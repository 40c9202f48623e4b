"""Convert a model with tf2onnx, bind its weights, optimise it and write it."""

import contextlib
import logging
from collections.abc import Iterator, Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any

import keras
import numpy as np
import onnx_ir as ir
import tensorflow as tf
from keras import tree
from tf2onnx.tfonnx import process_tf_graph

from ...errors import gist
from ...model import Inputs, Port
from ..tracing import concrete, constant, inner_functions_inlined, run_with
from .graph_edits import prepare
from .handlers import handlers
from .kernels import fit_to_runtime
from .native import restore_native
from .passes import optimise
from .refusals import Inexpressible, explained
from .runtime import PRODUCER
from .spellings import spelled_for_onnx

OPSET = 18
# Protobuf's limit, less room for the graph.
MAX_BYTES = 2**31 - 2**26
# Kernels larger than this bypass the converter, which would copy them a dozen times.
_LATE_SIZE = 4096


def write_onnx(
    model: keras.Model, inputs: Inputs, outputs: tuple[Port, ...], path: Path
) -> list[str]:
    """Write the file, and return the dtypes that it computes in float32 instead."""
    with explained(model, inputs):
        converted, lowered = _convert(model, inputs, outputs)
        optimise(converted, path)
    return lowered


def _convert(
    model: keras.Model, inputs: Inputs, outputs: tuple[Port, ...]
) -> tuple[ir.Model, list[str]]:
    late = [v for v in model.variables if v.ndim > 1 and v.shape.num_elements() > _LATE_SIZE]

    def function(x: list[tf.Tensor], kernels: list[tf.Tensor]) -> list[tf.Tensor]:
        given = dict(zip(map(id, late), kernels, strict=True))
        results = run_with(
            model, inputs.pack(x), lambda v: given[id(v)] if id(v) in given else constant(v)
        )
        return [tf.identity(result) for result in tree.flatten(results)]

    specs = [port.spec for port in inputs.ports], [tf.TensorSpec(v.shape, v.dtype) for v in late]
    with inner_functions_inlined(), spelled_for_onnx(model):
        traced = concrete(model, function, *specs)
    fed = [tensor.name for tensor in traced.inputs[: len(inputs.ports) + len(late)]]
    fetched = [tensor.name for tensor in traced.outputs]
    graph_def, tables, lowered = prepare(traced, fed, fetched)
    with tf.Graph().as_default() as graph, _quiet():
        tf.import_graph_def(graph_def, name="")
        try:
            proto = process_tf_graph(
                graph,
                opset=OPSET,
                continue_on_error=True,
                custom_op_handlers=handlers(tables),
                input_names=fed,
                output_names=fetched,
            ).make_model("")
        except Exception as error:
            raise Inexpressible(None, gist(error)) from error
    converted = ir.from_proto(proto)
    restore_native(converted.graph)
    _name_ports(converted.graph, inputs.ports, outputs)
    lowered += fit_to_runtime(converted)
    _bind_kernels(converted.graph, dict(zip(fed[len(inputs.ports) :], late, strict=True)))
    converted.producer_name, converted.producer_version = PRODUCER, version("keras-bn")
    return converted, lowered


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """tf2onnx logs a traceback for each op that it cannot convert; we raise one error instead."""
    logger = logging.getLogger("tf2onnx")
    level = logger.level
    logger.setLevel(logging.CRITICAL)
    try:
        yield
    finally:
        logger.setLevel(level)


def _bind_kernels(graph: ir.Graph, kernels: dict[str, keras.Variable]) -> None:
    for value in list(graph.inputs):
        if value.name in kernels and value.dtype:
            graph.inputs.remove(value)
            # Of a tensor, unlike a variable, NumPy makes no copy.
            tensor = tf.convert_to_tensor(kernels[value.name].value)
            array = np.asarray(tf.cast(tensor, value.dtype.numpy()))
            value.const_value = ir.tensor(array, name=value.name)
            graph.register_initializer(value)


def _name_ports(graph: ir.Graph, inputs: tuple[Port, ...], outputs: tuple[Port, ...]) -> None:
    """Give the ends the model's names, shapes and dtypes. NumPy cannot feed or fetch bfloat16."""

    def declared(port: Port, shape: Sequence[int | str | None]) -> ir.Value:
        dtype = tf.as_dtype("float32" if port.dtype == "bfloat16" else port.dtype)
        value = ir.Value(name=port.name, shape=ir.Shape(shape) if shape else None)
        value.dtype = ir.DataType.from_numpy(np.dtype(dtype.as_numpy_dtype))
        return value

    for index, (old, port) in enumerate(zip(graph.inputs[: len(inputs)], inputs, strict=True)):
        # Axes of one name are taken to be of one size, and inputs may differ in their rows.
        rows = "batch" if len(inputs) == 1 else f"{port.name}_batch"
        free = [f"{port.name}_{axis}" if axis else rows for axis in range(len(port.shape))]
        shape = [size or name for size, name in zip(port.shape, free, strict=True)]
        graph.inputs[index] = new = declared(port, shape)
        cast = _cast(new, old.dtype, ir.Value(name=old.name))
        old.replace_all_uses_with(cast.outputs[0], replace_graph_outputs=True)
        graph.insert_before(graph[0], cast)
    for index, (old, port) in enumerate(zip(list(graph.outputs), outputs, strict=True)):
        graph.outputs[index] = new = declared(port, port.shape)
        graph.append(_cast(old, new.dtype, new))


def _cast(source: ir.Value, dtype: Any, target: ir.Value) -> ir.Node:
    if source.dtype == dtype:
        return ir.node("Identity", [source], outputs=[target])
    return ir.node("Cast", [source], {"to": int(dtype)}, outputs=[target])
