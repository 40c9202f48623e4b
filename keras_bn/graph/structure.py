"""What can be learnt about a Keras model or layer without running it."""

import contextlib
import functools
import inspect
import sys
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import keras

from ..errors import InputError
from ..layer import BN_TYPES


@functools.cache
def functional_type() -> Any:
    """The class of Functional models, which Keras does not export."""
    x = keras.Input((1,), name="x")
    return type(keras.Model(x, keras.layers.Identity(name="y")(x), name="probe"))


def has_graph(layer: Any) -> bool:
    """Whether this is a model that computes exactly what its graph of layers says."""
    base = keras.Sequential if isinstance(layer, keras.Sequential) else functional_type()
    if not isinstance(layer, base):
        return False
    if type(layer).call is not base.call or type(layer).__call__ is not base.__call__:
        return False
    return bool(getattr(layer, "inputs", None))


def require_built(model: keras.Model) -> None:
    """Raise `InputError` unless `model` is a Keras model that has its weights."""
    if not isinstance(model, keras.Model):
        raise InputError(
            f"Expected a keras.Model, received {type(model).__name__}. "
            "Load a saved model with keras.saving.load_model first."
        )
    if not model.built:
        raise InputError(
            f"{model.name!r} has no weights yet. Start it with keras.Input, or call it on data."
        )


def input_structure(model: keras.Model) -> Any:
    """The symbolic inputs, nested as the model takes them."""
    return model.inputs[0] if isinstance(model, keras.Sequential) else model.input


def output_names(model: keras.Model) -> list[str]:
    """The name of the layer behind each output."""
    if isinstance(model, keras.Sequential):
        return [model.layers[-1].name] * len(model.outputs)
    return list(model.output_names)


def input_layers(model: keras.Model) -> list[keras.layers.InputLayer]:
    """The layer behind each of `model.inputs`. A Sequential model does not list its own."""
    return [maker(x) for x in model.inputs]


def maker(tensor: keras.KerasTensor) -> keras.Operation:
    """The layer or operation that made a symbolic tensor."""
    return tensor._keras_history.operation


def new_inputs(inputs: Any) -> Any:
    """Fresh `keras.Input`s with the names, shapes, dtypes, flags and nesting of `inputs`."""

    def renewed(old: keras.KerasTensor) -> keras.KerasTensor:
        new = keras.layers.InputLayer.from_config(maker(old).get_config()).output
        new.name = old.name
        return new

    return keras.tree.map_structure(renewed, inputs)


def replay(model: keras.Model, inputs: list[Any], visit: Callable[..., Any]) -> Any:
    """Run `visit(operation, *args, **kwargs)` for each call in a model's graph of layers.

    `inputs` are flat, and may be any objects. The result is the model's outputs, nested.
    """
    if not isinstance(model, keras.Sequential):
        return model._run_through_graph(inputs, lambda operation: operation, call_fn=visit)
    (x,) = inputs
    for layer in model.layers:
        x = visit(layer, x)
    return x


def is_standard(operation: Any) -> bool:
    """Whether Keras itself defines this layer's or operation's class."""
    return type(operation).__module__.startswith("keras.")


def is_operation(operation: Any, *names: str) -> bool:
    """Whether this is a `keras.ops` call of one of these classes, which Keras does not export."""
    named = type(operation).__name__ in names
    return named and is_standard(operation) and not isinstance(operation, keras.Layer)


def call_parameters(layer: Any) -> tuple[str, ...]:
    """The names of the parameters of a layer's or operation's `call`."""
    return _parameters(type(layer).call)[1:]


@functools.lru_cache(maxsize=1024)
def _parameters(function: Callable[..., Any]) -> tuple[str, ...]:
    return tuple(inspect.signature(function).parameters)


def walk(
    root: keras.Layer, into: Callable[[keras.Layer], bool] = lambda _: True
) -> Iterator[tuple[str, keras.Layer]]:
    """Each layer in `root`, itself first, with its path. The walk goes only `into` some layers."""
    seen: set[int] = set()
    stack: list[tuple[str, Any]] = [("", root)]
    while stack:
        prefix, item = stack.pop()
        if id(item) in seen:
            continue
        seen.add(id(item))
        if isinstance(item, keras.Layer):
            path = prefix + item.name
            yield path, item
            if not into(item):
                continue
            prefix = "" if item is root else f"{path}/"
            children = item.layers if has_graph(item) else list(vars(item).values())
        else:
            children = list(item.values() if isinstance(item, Mapping) else item)
        containers = (keras.Layer, list, tuple, dict)
        stack += [(prefix, child) for child in reversed(children) if isinstance(child, containers)]


def batch_norms(root: keras.Layer) -> dict[str, keras.Layer]:
    """Every built BN in `root`, ours or Keras's, subclasses too, by a path that is unique."""
    found: dict[str, keras.Layer] = {}
    for path, layer in walk(root):
        if isinstance(layer, BN_TYPES) and layer.built:
            found[f"{path}#{len(found)}" if path in found else path] = layer
    return found


@contextlib.contextmanager
def building(layers: int) -> Iterator[None]:
    """Make room for Keras, which recurses once per layer when it builds a model."""
    limit = sys.getrecursionlimit()
    sys.setrecursionlimit(limit + 2 * layers)
    try:
        with warnings.catch_warnings():
            # Whatever Keras has to say about this graph, it said when the user built it.
            warnings.simplefilter("ignore")
            yield
    finally:
        sys.setrecursionlimit(limit)
