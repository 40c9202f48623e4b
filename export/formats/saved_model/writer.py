"""Write a SavedModel that holds each weight once, the small ones as constants."""

import itertools
from pathlib import Path
from typing import Any

import keras
import tensorflow as tf
from keras import tree
from tensorflow.core.protobuf.saved_model_pb2 import SavedModel
from tensorflow.core.protobuf.saved_object_graph_pb2 import SavedObjectGraph
from tensorflow.python.saved_model.fingerprinting_utils import write_fingerprint

from keras_bn import InputError
from keras_bn.graph import walk

from ...model import Inputs, Port
from ..divisions import keep_divisions
from ..tracing import all_nodes, captured, concrete, constant, run_with
from .fusable import fusable

# TensorFlow computes with constants ahead of time and lays them out for its kernels. But it copies
# them some twenty times to save, load and optimise a graph, and a variable not at all.
MAX_FROZEN_BYTES = 2**24
# oneDNN lays a constant matrix out for the first batch size that it meets, and again in every
# call with another. For a matrix larger than this, that takes longer than the product.
_MAX_MATRIX_BYTES = 2**14


def _frozen(model: keras.Model) -> set[int]:
    """The ids of the variables that become constants: the smallest, as far as there is room."""

    def size(variable: keras.Variable) -> int:
        return int(variable.shape.num_elements() * tf.as_dtype(variable.dtype).size)

    einsums = [layer for _, layer in walk(model) if isinstance(layer, keras.layers.EinsumDense)]
    matrices = {id(v) for v in model.variables if v.ndim == 2}
    matrices |= {id(v) for layer in einsums for v in layer.variables}
    gaining = [v for v in model.variables if id(v) not in matrices or size(v) <= _MAX_MATRIX_BYTES]
    ranked = sorted(gaining, key=size)
    totals = itertools.accumulate(map(size, ranked))
    return {id(v) for v, total in zip(ranked, totals, strict=True) if total <= MAX_FROZEN_BYTES}


def _serve(infer: Any, inputs: Inputs, specs: list[tf.TensorSpec]) -> Any:
    """The function that takes what the model takes."""

    def serve(x: Any) -> Any:
        return infer(*tree.flatten(x))

    def serve_one(x: tf.Tensor) -> Any:
        """Takes both `x` and `[x]`. TensorFlow stacks that list, which adds an axis of 1."""
        shape = specs[0].shape
        return infer(tf.ensure_shape(tf.reshape(x, tf.shape(x)[tf.rank(x) - shape.rank :]), shape))

    if inputs.structure in ([0], (0,)):
        return tf.function(serve_one, [tf.TensorSpec(None, specs[0].dtype)], autograph=False)
    return tf.function(serve, [inputs.pack(specs)], autograph=False)


def _hold_captured(objects: SavedObjectGraph) -> None:
    """Make each endpoint an owner of the variables, as the loaded module is.

    Otherwise they are freed with the module, and `tf.saved_model.load(path).serve(x)` fails.
    """

    def child(parent: int, name: str) -> int:
        return int(next(c.node_id for c in objects.nodes[parent].children if c.local_name == name))

    for endpoint in (child(0, "serve"), child(child(0, "signatures"), "serving_default")):
        objects.nodes[endpoint].children.add(node_id=child(0, "captured"), local_name="captured")


def _mend(path: Path, model: keras.Model) -> None:
    """What can only be seen or done in the saved graph, with all its functions."""
    file = path / "saved_model.pb"
    saved = SavedModel.FromString(file.read_bytes())
    graph_def = saved.meta_graphs[0].graph_def
    # Such a file would work in this process, where it is checked, and in no other.
    if python := next((node for node in all_nodes(graph_def) if "PyFunc" in node.op), None):
        raise InputError(
            f"{model.name!r} calls back into Python at {python.name!r}, and no format stores "
            "Python code. Write that layer with keras.ops or TensorFlow's ops."
        )
    keep_divisions(graph_def)
    _hold_captured(saved.meta_graphs[0].object_graph_def)
    file.write_bytes(saved.SerializeToString(deterministic=True))
    write_fingerprint(str(path))


def write_saved_model(
    model: keras.Model, inputs: Inputs, outputs: tuple[Port, ...], path: Path
) -> None:
    frozen = _frozen(model)
    specs = [tf.TensorSpec(port.shape, port.dtype, port.key) for port in inputs.ports]

    def stand_in(variable: keras.Variable) -> tf.Tensor:
        # One read, since TensorFlow copies a variable for each read once it has gathered from it.
        return (
            constant(variable) if id(variable) in frozen else tf.convert_to_tensor(variable.value)
        )

    def inference(*flat: tf.Tensor) -> Any:
        return run_with(model, inputs.pack(flat), stand_in)

    # Both endpoints call this one graph.
    with fusable(model):
        infer = concrete(model, inference, *specs)

    @tf.function(input_signature=specs, autograph=False)
    def serving_default(*flat: tf.Tensor) -> dict[str, tf.Tensor]:
        results = tree.flatten(infer(*flat))
        return {port.key: result for port, result in zip(outputs, results, strict=True)}

    module = tf.Module()
    module.serve = _serve(infer, inputs, specs)
    module.captured = captured(model, infer)
    options = tf.saved_model.SaveOptions(experimental_custom_gradients=False)
    tf.saved_model.save(module, str(path), {"serving_default": serving_default}, options)
    _mend(path, model)
