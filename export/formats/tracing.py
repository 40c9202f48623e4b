"""A model's inference as a TensorFlow graph."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import keras
import tensorflow as tf
from keras import ops
from tf2onnx.tf_loader import tf_optimize

from keras_bn.graph import call_parameters, standing_in, walk

from ..model import Inputs
from .origins import untraceable
from .stand_ins import stand_ins


def run_with(model: keras.Model, x: Any, stand_in: Callable[[keras.Variable], Any]) -> Any:
    """Call the model at inference, with `stand_in(variable)` in the place of each variable.

    Passing `training=False` ourselves is what turns the Random* layers off.
    """
    mapping = [(variable, stand_in(variable)) for variable in model.variables]
    layers = [layer for _, layer in walk(model)]
    wrappers = [layer for layer in layers if type(layer) is keras.layers.TimeDistributed]
    with (
        keras.StatelessScope(mapping, initialize_variables=False),
        standing_in((layer, {"call": _all_steps_at_once(layer)}) for layer in wrappers),
        standing_in((layer, stand_ins(layer)) for layer in layers),
    ):
        return model(x, training=False)


def _all_steps_at_once(wrapper: keras.layers.TimeDistributed) -> Callable[..., Any]:
    """Keras traces a copy of the layer for each step, or a loop that tf2onnx gets wrong."""

    def merged(x: tf.Tensor) -> tf.Tensor:
        return ops.reshape(x, (-1, *ops.shape(x)[2:]))

    def call(inputs: tf.Tensor, training: Any = None, mask: Any = None) -> tf.Tensor:
        options = {"training": training, "mask": None if mask is None else merged(mask)}
        taken = {k: v for k, v in options.items() if k in call_parameters(wrapper.layer)}
        y = wrapper.layer.call(merged(inputs), **taken)
        return ops.reshape(y, (*ops.shape(inputs)[:2], *ops.shape(y)[1:]))

    return call


def constant(variable: keras.Variable) -> tf.Tensor:
    """The variable's value, embedded in the graph, where optimisers can fold it."""
    with tf.init_scope():
        value = variable.numpy()
    return tf.constant(value)


def concrete(model: keras.Model, function: Callable[..., Any], *specs: Any) -> Any:
    try:
        return tf.function(function).get_concrete_function(*specs)
    except Exception as error:
        raise untraceable(model, error, function, *specs) from error


def captured(model: keras.Model, function: Any) -> list[Any]:
    """The variables and lookup tables that must be saved along with a concrete function."""
    handles = set(map(id, function.captured_inputs))
    attributes = [value for _, layer in walk(model) for value in vars(layer).values()]
    listed = [item for value in attributes if isinstance(value, list) for item in value]
    resource = tf.saved_model.experimental.TrackableResource
    tables = [value for value in attributes + listed if isinstance(value, resource)]
    return [variable for variable in function.variables if id(variable.handle) in handles] + tables


def traced_outputs(model: keras.Model, inputs: Inputs) -> Any:
    """Symbolic outputs, in the model's own structure."""

    def inference(*flat: tf.Tensor) -> Any:
        return run_with(model, inputs.pack(flat), lambda variable: variable.value)

    return concrete(model, inference, *(port.spec for port in inputs.ports)).structured_outputs


@contextlib.contextmanager
def inner_functions_inlined() -> Iterator[None]:
    """Keras wraps grouped and channels-first convolutions in XLA calls; trace through them."""
    before = tf.config.functions_run_eagerly()
    tf.config.run_functions_eagerly(True)
    try:
        yield
    finally:
        tf.config.run_functions_eagerly(before)


def all_nodes(graph_def: Any) -> Iterator[Any]:
    """The nodes of a GraphDef, and of the functions in its library."""
    yield from graph_def.node
    for function in graph_def.library.function:
        yield from function.node_def


def make_constant(node: Any, value: Any) -> None:
    node.op = "Const"
    node.ClearField("attr")
    del node.input[:]
    node.attr["value"].tensor.CopyFrom(tf.make_tensor_proto(value))
    node.attr["dtype"].type = node.attr["value"].tensor.dtype


def flattened(graph_def: Any, inputs: list[str], outputs: list[str]) -> Any:
    """The graph with function calls inlined and constants folded. Loops stay functions."""
    for node in all_nodes(graph_def):
        node.attr.pop("_lower_using_switch_merge", None)
    # The optimiser skips graphs of under four nodes, even if one of them calls a whole model.
    for index in range(4):
        graph_def.node.add(name=f"filler_{index}", op="NoOp")
    with tf.Graph().as_default():
        return tf_optimize(inputs, outputs, graph_def)
