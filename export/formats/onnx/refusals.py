"""Say which layer ONNX cannot express, and why."""

import contextlib
from collections.abc import Iterator
from typing import Any

import keras
import onnx
import onnx_ir as ir
import tensorflow as tf

from keras_bn import InputError
from keras_bn.graph import has_graph, read

from ...errors import gist
from ...model import Inputs
from ..tracing import all_nodes
from .runtime import RUNTIME_ERRORS


def inexpressible(model: keras.Model, ops: set[str], cause: str) -> InputError:
    return InputError(
        f"{_user_of(model, ops)} cannot be written as ONNX: {cause}\n"
        "Export with --format saved_model (formats=['saved_model']), or replace that layer."
    )


def _user_of(model: keras.Model, ops: set[str]) -> str:
    """The first layer whose own graph has one of these TensorFlow ops."""
    for node in read(model) if ops and has_graph(model) else ():
        if not isinstance(node.operation, keras.Operation):
            continue

        def function(*tensors: tf.Tensor, node: Any = node) -> None:
            node.run(dict(zip(node.inputs, tensors, strict=True)))

        specs = [tf.TensorSpec(value.shape, value.dtype) for value in node.inputs]
        graph_def = tf.function(function).get_concrete_function(*specs).graph.as_graph_def()
        if any(inner.op in ops for inner in all_nodes(graph_def)):
            return f"Layer {node.path!r}"
    return f"Model {model.name!r}"


class Inexpressible(Exception):
    """`node` has no right form in ONNX. `remedy` is what to try besides another format."""

    def __init__(self, node: ir.Node, cause: str, remedy: str = "") -> None:
        super().__init__(cause)
        self.node, self.remedy = node, remedy


def refuse_unconverted(graph: ir.Graph) -> None:
    for node in ir.traversal.RecursiveGraphIterator(graph):
        if not onnx.defs.has(node.op_type, node.domain):
            raise Inexpressible(node, f"ONNX has no op for {node.op_type}.")


@contextlib.contextmanager
def explained(model: keras.Model, inputs: Inputs) -> Iterator[None]:
    """Turn a failure to convert into an `InputError` that names the layer."""
    try:
        yield
    except Inexpressible as error:
        raise inexpressible(model, {error.node.op_type}, str(error)) from error
    except RUNTIME_ERRORS as error:
        raise inexpressible(model, set(), gist(error)) from error
