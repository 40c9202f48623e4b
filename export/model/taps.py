"""The tensors inside a Keras model during one eager call, and what each came from."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from keras import activations, layers, tree

from keras_bn.graph import is_standard, standing_in, walk

_SQUASHING = (activations.softmax, activations.sigmoid, activations.tanh)
_SQUASHING_NAMES = ("Softmax", "Sigmoid", "Tanh")
_GATE_NAMES = (*_SQUASHING_NAMES, "ReLU", "Relu", "Relu6", "LeakyReLU", "ELU")


@dataclass(eq=False)
class Point:
    """A layer's output. A nonlinearity also has its input, `before`, which no fold changes."""

    layer: str
    tensor: tf.Tensor
    parents: list["Point"]
    before: tf.Tensor | None = None
    squashes: bool = False

    def ancestors(self) -> list["Point"]:
        """Itself and all that it came from, nearest first."""
        found = {self: None}
        for point in (queue := [self]):
            fresh = [parent for parent in point.parents if parent not in found]
            found.update(dict.fromkeys(fresh))
            queue += fresh
        return list(found)


@dataclass
class Recording:
    """With `everything` false it keeps only softmax and its kin, and no parents."""

    everything: bool
    points: list[Point] = field(default_factory=list)
    by_tensor: dict[int, Point] = field(default_factory=dict)

    def add(self, layer: str, inputs: Any, output: Any, gate: bool, squashes: bool) -> None:
        if not (self.everything or squashes) or not tf.executing_eagerly():
            return
        given = [x for x in tree.flatten(inputs) if isinstance(x, tf.Tensor)]
        # A cast or a custom layer's own ops break the trail; then it is the last point's.
        known = [self.by_tensor[id(x)] for x in given if id(x) in self.by_tensor]
        parents = (known or self.points[-1:]) if self.everything else []
        for y in tree.flatten(output):
            if isinstance(y, tf.Tensor) and y.dtype.is_floating and id(y) not in self.by_tensor:
                point = Point(layer, y, parents, given[0] if gate else None, squashes)
                self.points.append(point)
                self.by_tensor[id(y)] = point
            elif id(y) in self.by_tensor and known and self.by_tensor[id(y)].layer == layer:
                # The layer's own activation made this tensor, without knowing the layer's inputs.
                self.by_tensor[id(y)].parents = known

    def point_of(self, output: np.ndarray) -> Point | None:
        """The last point that holds these values, whatever their shape or dtype."""
        for point in reversed(self.points):
            if point.tensor.shape.num_elements() == output.size and np.array_equal(
                np.asarray(point.tensor, "float64").ravel(), output.ravel()
            ):
                return point
        return None


def _operations(model: keras.Model) -> Iterator[tuple[str, Any]]:
    """Layers and `keras.ops` calls, with nested models and custom layers opened."""
    for path, layer in walk(model, into=lambda x: isinstance(x, keras.Model) or not is_standard(x)):
        prefix = "" if layer is model else f"{path}/"
        if layer is not model:
            yield path, layer
        for operation in getattr(layer, "operations", ()):
            if not isinstance(operation, keras.Layer):
                yield prefix + operation.name, operation


@contextlib.contextmanager
def recording(model: keras.Model, *, everything: bool) -> Iterator[Recording]:
    record = Recording(everything)

    def tap(path: str, function: Callable[..., Any], gate: bool, squashes: bool) -> Any:
        def tapped(*args: Any, **kwargs: Any) -> Any:
            output = function(*args, **kwargs)
            record.add(path, (args, kwargs), output, gate, squashes)
            return output

        return tapped

    def taps(path: str, operation: Any) -> dict[str, Any]:
        found = {}
        kind = type(operation).__name__ if is_standard(operation) else ""
        squashes = kind in _SQUASHING_NAMES
        if (everything or squashes) and not isinstance(operation, keras.Model):
            found["call"] = tap(path, operation.call, kind in _GATE_NAMES, squashes)
        activation: Any = vars(operation).get("activation") if kind else None
        plain = isinstance(operation, layers.Activation) or hasattr(operation, "kernel")
        skipped = activation in (None, activations.linear) or isinstance(activation, keras.Layer)
        if plain and not skipped and (everything or activation in _SQUASHING):
            found["activation"] = tap(path, activation, True, activation in _SQUASHING)
        return found

    with standing_in((operation, taps(path, operation)) for path, operation in _operations(model)):
        yield record
