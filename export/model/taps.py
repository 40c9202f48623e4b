"""The tensors inside a Keras model during one call, and what each came from."""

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
    """A layer's output, and whether the call had `training=True`.

    A nonlinearity, or a step from floats to integers, also has its input, `before`, which no
    fold changes. It `squashes` if it is a softmax, sigmoid or tanh.
    """

    layer: str
    tensor: tf.Tensor
    parents: list["Point"]
    before: tf.Tensor | None = None
    squashes: bool = False
    training: bool = False

    def ancestors(self) -> list["Point"]:
        """Itself and all that it came from, nearest first."""
        found = {self: None}
        for point in (queue := [self]):
            fresh = [parent for parent in point.parents if parent not in found]
            found.update(dict.fromkeys(fresh))
            queue += fresh
        return list(found)


@dataclass(frozen=True)
class _Tap:
    layer: str
    standard: bool
    gate: bool
    squashes: bool


@dataclass
class Recording:
    """With `everything` false it keeps only softmax and its kin, and no parents."""

    everything: bool
    points: list[Point] = field(default_factory=list)
    by_tensor: dict[int, Point] = field(default_factory=dict)
    graph: tf.Graph = field(default_factory=tf.compat.v1.get_default_graph)

    def add(self, tap: _Tap, inputs: Any, output: Any, training: bool) -> None:
        if tf.compat.v1.get_default_graph() is not self.graph:
            # Tensors cannot leave the body of a loop.
            return
        given = [x for x in tree.flatten(inputs) if isinstance(x, tf.Tensor)]
        # A cast or a custom layer's own ops break the trail; then it is the last point's.
        known = [self.by_tensor[id(x)] for x in given if id(x) in self.by_tensor]
        parents = (known or self.points[-1:]) if self.everything else []
        from_floats = tap.standard and bool(given) and given[0].dtype.is_floating
        for y in tree.flatten(output):
            if not isinstance(y, tf.Tensor):
                continue
            if id(y) not in self.by_tensor:
                gate = tap.gate or (from_floats and (y.dtype.is_integer or y.dtype.is_bool))
                before = given[0] if gate else None
                self.points.append(Point(tap.layer, y, parents, before, tap.squashes, training))
                self.by_tensor[id(y)] = self.points[-1]
            elif known and self.by_tensor[id(y)].layer == tap.layer:
                # The layer's own activation made this tensor, without knowing the layer's inputs.
                self.by_tensor[id(y)].parents = known

    def point_of(self, output: Any) -> Point | None:
        """The last point that is this tensor or holds its values, in any shape or dtype."""
        if id(output) in self.by_tensor:
            return self.by_tensor[id(output)]
        values = np.ravel(output)
        for point in reversed(self.points):
            if point.tensor.shape.num_elements() == values.size and np.array_equal(
                np.ravel(point.tensor), values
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
    """Record the calls of `model` that are made inside this block."""
    record = Recording(everything)

    def tapped(function: Callable[..., Any], tap: _Tap) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            output = function(*args, **kwargs)
            record.add(tap, (args, kwargs), output, kwargs.get("training") is True)
            return output

        return call

    def stand_ins(path: str, operation: Any) -> dict[str, Any]:
        found, standard = {}, is_standard(operation)
        kind = type(operation).__name__ if standard else ""
        squashes = kind in _SQUASHING_NAMES
        if (everything or squashes) and not (standard and isinstance(operation, keras.Model)):
            tap = _Tap(path, standard, kind in _GATE_NAMES, squashes)
            found["call"] = tapped(operation.call, tap)
        activation: Any = vars(operation).get("activation") if standard else None
        if activation in (None, activations.linear) or isinstance(activation, keras.Layer):
            return found
        last_step = isinstance(operation, layers.Activation) or hasattr(operation, "kernel")
        if last_step and (everything or activation in _SQUASHING):
            tap = _Tap(path, standard, gate=True, squashes=activation in _SQUASHING)
            found["activation"] = tapped(activation, tap)
        return found

    with standing_in((op, stand_ins(path, op)) for path, op in _operations(model)):
        yield record
