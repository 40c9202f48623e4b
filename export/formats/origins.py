"""Find the layer behind an op of a traced graph, or behind a failure to trace it."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import keras
import tensorflow as tf

from keras_bn import InputError
from keras_bn.graph import standing_in, walk

from ..errors import gist


@dataclass
class Origins:
    """The innermost layer, as "Layer 'block/dense' (Dense)", behind each op's name and error."""

    ops: dict[str, str] = field(default_factory=dict)
    errors: list[tuple[str, Exception]] = field(default_factory=list)

    def noting(self, call: Callable[..., Any], title: str) -> Callable[..., Any]:
        def noted(*args: Any, **kwargs: Any) -> Any:
            graph = tf.compat.v1.get_default_graph()
            before = graph.version
            try:
                result = call(*args, **kwargs)
            except Exception as error:
                self.errors.append((title, error))
                raise
            for made in graph.get_operations()[before:]:
                self.ops.setdefault(made.name, title)
            return result

        return noted


def _titles(model: keras.Model) -> Iterator[tuple[keras.Operation, str]]:
    for path, layer in walk(model):
        yield layer, f"{'Model' if layer is model else 'Layer'} {path!r} ({type(layer).__name__})"
        for operation in getattr(layer, "operations", ()):
            if not isinstance(operation, keras.Layer):
                yield operation, f"The operation {type(operation).__name__} in {path!r}"


def origins(model: keras.Model, function: Callable[..., Any], *specs: Any) -> Origins:
    """Trace `function`, which calls `model`, and watch each layer at work."""
    found = Origins()
    changes = [(part, {"call": found.noting(part.call, title)}) for part, title in _titles(model)]
    with standing_in(changes), contextlib.suppress(Exception):
        tf.function(function).get_concrete_function(*specs)
    return found


def untraceable(
    model: keras.Model, error: Exception, function: Callable[..., Any], *specs: Any
) -> InputError:
    """The error to raise where tracing `function` has raised `error`."""
    errors = origins(model, function, *specs).errors
    culprit, cause = errors[0] if errors else (f"Model {model.name!r}", error)
    return InputError(
        f"{culprit} cannot be traced as a TensorFlow graph: {gist(cause)}\n"
        "Write it with keras.ops, and without NumPy, a fixed batch size or an `if` on a tensor."
    )
