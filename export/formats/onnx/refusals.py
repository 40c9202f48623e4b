"""Say which layer ONNX cannot express, and why."""

from typing import Any

import keras
import tensorflow as tf

from keras_bn import InputError
from keras_bn.graph import has_graph, read

from ..tracing import all_nodes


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
