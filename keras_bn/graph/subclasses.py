"""Choose the inputs on which a subclassed model is read, since it does not declare them."""

import dis
import inspect
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np
from keras import layers, tree

from ..errors import InputError
from .ir import Graph, Node, Obstacle, Shape, Value, channel_axis, descendants
from .reading import read, read_subclass
from .structure import call_parameters, has_graph, input_structure, is_operation, is_standard
from .tracing import Unreadable

_TAKE_TEXT = (layers.StringLookup, layers.TextVectorization)
_TAKE_INTEGERS = (layers.Embedding, layers.IntegerLookup, layers.CategoryEncoding)
_NEVER_TAKE_FLOATS = (*_TAKE_TEXT, layers.IntegerLookup, layers.Hashing, layers.HashedCrossing)

Spec = tuple[Shape, str]


def read_whole(model: keras.Model, inputs: Any = None) -> Graph:
    """The graph of any built model, with its custom blocks opened.

    Args:
        model: The model, which is not changed.
        inputs: For a model that does not declare its inputs: objects with a `shape` and a
            `dtype`, nested as it takes them. By default they follow from what it was built on.

    Raises:
        Unreadable: If no graph says what the model's own `call` does.
        InputError: If `inputs` are not as described.
    """
    if has_graph(model):
        return read(model, open_blocks=True)
    if inputs is None and _has_options(model):
        raise Unreadable(Obstacle.BRANCH)
    if getattr(model, "inputs", None):
        return read_subclass(model, input_structure(model))
    if inputs is None:
        return _read_as_built(model)
    return _read_on(model, inputs, list(map(_spec, tree.flatten(inputs))))


def _spec(x: Any) -> Spec:
    if not (hasattr(x, "shape") and hasattr(x, "dtype")):
        raise InputError(
            "`inputs` must be a keras.Input, or several nested as the model takes them. "
            f"Received: {type(x).__name__}"
        )
    return tuple(x.shape), keras.backend.standardize_dtype(x.dtype)


def _has_options(model: keras.Model) -> bool:
    """Whether `call` reads an argument, such as `return_features`, that a graph would not take."""
    call = inspect.unwrap(type(model).call)
    names = tree.flatten([step.argval for step in dis.get_instructions(call)])
    options = set(call_parameters(model)[1:]) - {"training", "kwargs"}
    return not is_standard(model) and any(option in names for option in options)


def _read_on(model: keras.Model, nesting: Any, specs: list[Spec]) -> Graph:
    inputs = [
        keras.Input(batch_shape=shape, dtype=dtype, name=f"input_{index}")
        for index, (shape, dtype) in enumerate(specs)
    ]
    return read_subclass(model, tree.pack_sequence_as(nesting, inputs))


def _read_as_built(model: keras.Model) -> Graph:
    """Read the model on the shapes of its first call, then free each axis that nothing needs."""
    built_on = (model.get_build_config() or {}).get("input_shape")
    if not built_on:
        raise Unreadable(Obstacle.UNKNOWN_INPUTS)
    dtype = "float64" if model.compute_dtype == "float64" else "float32"
    nesting = tree.map_shape_structure(keras.KerasTensor, built_on)
    specs = [((None, *x.shape[1:]), dtype) for x in tree.flatten(nesting)]
    graph = _read_on(model, nesting, specs)
    typed = [(value.shape, _dtype_wanted(value)) for value in graph.inputs]
    if typed != specs:
        specs, graph = typed, _read_on(model, nesting, typed)
    if any(map(_gets_wrong_dtype, graph)) or _treats_bytes_apart(graph, nesting, specs):
        raise Unreadable(Obstacle.UNKNOWN_INPUTS)
    for index, axis in list(_axes_to_try(specs)):
        shape, dtype = specs[index]
        freer = list(specs)
        freer[index] = (*shape[:axis], None, *shape[axis + 1 :]), dtype
        try:
            candidate = _read_on(model, nesting, freer)
        except Unreadable as unreadable:
            # The model takes other sizes, and may treat them differently.
            if unreadable.obstacle == Obstacle.BRANCH:
                raise
            continue
        if sum(map(_lacks_size, candidate)) <= sum(map(_lacks_size, graph)):
            specs, graph = freer, candidate
    return graph


def _dtype_wanted(value: Value) -> str:
    """Keras records no dtypes, so they are those that the first layers take."""
    for node in descendants([value], past=_only_casts):
        if isinstance(node.operation, _TAKE_TEXT):
            return "string"
        if isinstance(node.operation, _TAKE_INTEGERS) and _gets_floats(node):
            return "int64"
    return value.dtype


def _only_casts(node: Node) -> bool:
    layer = node.operation
    if type(layer) is layers.Rescaling:
        return bool(np.all(layer.scale == 1) and np.all(layer.offset == 0))
    if type(layer) is layers.Activation:
        return layer.activation is keras.activations.linear
    return is_operation(layer, "Cast", "Copy")


def _gets_floats(node: Node) -> bool:
    return bool(keras.backend.is_float_dtype(node.inputs[0].dtype))


def _gets_wrong_dtype(node: Node) -> bool:
    """Whether ids or text reach the node as floats that cannot hold them."""
    if isinstance(node.operation, layers.Embedding):
        return node.inputs[0].dtype in ("float16", "bfloat16")
    return isinstance(node.operation, _NEVER_TAKE_FLOATS) and _gets_floats(node)


def _treats_bytes_apart(graph: Graph, nesting: Any, specs: list[Spec]) -> bool:
    """Whether `call` does more with uint8 inputs than cast them, as in `convert_image_dtype`."""
    as_bytes = [(shape, "uint8" if "float" in dtype else dtype) for shape, dtype in specs]
    try:
        other = _read_on(graph.model, nesting, as_bytes)
    except Unreadable:
        return False
    if sum(bool(node.obstacle) for node in other) > sum(bool(node.obstacle) for node in graph):
        return False
    counts = {sum(not _only_casts(node) for node in each) for each in (graph, other)}
    return len(counts) > 1


def _axes_to_try(specs: list[Spec]) -> Iterator[tuple[int, int]]:
    for index, (shape, dtype) in enumerate(specs):
        features = len(shape) == 2 and keras.backend.is_float_dtype(dtype)
        if not features:
            yield from ((index, axis) for axis in range(1, len(shape)) if shape[axis])


def _lacks_size(node: Node) -> bool:
    """Whether a free axis may be what keeps a block closed, or meets weights of one size."""
    layer, x = node.operation, node.inputs[0]
    if node.obstacle not in (None, Obstacle.BRANCH):
        return True
    known = is_standard(layer) or isinstance(layer, layers.BatchNormalization)
    if not (known and isinstance(layer, keras.Layer) and _gets_floats(node)):
        return False
    axes = getattr(layer.input_spec, "axes", None) or [channel_axis(node)]
    return bool(layer.weights) and any(x.shape[axis] is None for axis in axes)
