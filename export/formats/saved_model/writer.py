"""Write a SavedModel whose weights are constants, so that TensorFlow can fuse and prepack them."""

from pathlib import Path
from typing import Any

import keras
import tensorflow as tf
from keras import tree

from keras_bn.graph import walk

from ...model import Inputs, Port, weight_bytes
from ..tracing import constant, run_with
from .fusable import fusable

# Constants live in the graph, which protobuf limits to 2 GB. Larger models keep variables.
MAX_FROZEN_BYTES = 2**30


def write_saved_model(
    model: keras.Model, inputs: Inputs, outputs: tuple[Port, ...], path: Path
) -> None:
    stand_in = constant if weight_bytes(model) <= MAX_FROZEN_BYTES else lambda v: v.value
    specs = [tf.TensorSpec(port.shape, port.dtype, port.key) for port in inputs.ports]

    @tf.function(input_signature=[inputs.pack(specs)])
    def serve(x: Any) -> Any:
        with fusable(model):
            return run_with(model, x, stand_in)

    @tf.function(input_signature=specs)
    def serving_default(*flat: tf.Tensor) -> dict[str, tf.Tensor]:
        results = tree.flatten(serve(inputs.pack(flat)))
        return {port.key: result for port, result in zip(outputs, results, strict=True)}

    module = tf.Module()
    module.serve = serve
    # What the function captures must be reachable from the module: lookup tables, and variables
    # that a layer made without Keras.
    module.captured = list(serve.get_concrete_function().variables) + [
        value
        for _, layer in walk(model)
        for value in vars(layer).values()
        if isinstance(value, tf.saved_model.experimental.TrackableResource)
    ]
    options = tf.saved_model.SaveOptions(experimental_custom_gradients=False)
    tf.saved_model.save(module, str(path), {"serving_default": serving_default}, options)
