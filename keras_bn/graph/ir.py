"""The intermediate representation. A node is one call, so shared layers need no special case."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import keras
import numpy as np
from numpy.typing import NDArray

Array = NDArray[np.float64]
Shape = tuple[int | None, ...]
# The weights of one projection by name, in Keras's order: {"kernel": ..., "bias": ...}.
Group = dict[str, Array]


@dataclass(eq=False)
class Value:
    """A tensor. `uses` has one entry for each argument that it is passed as."""

    shape: Shape
    dtype: str
    producer: "Node | None" = None
    uses: list["Node"] = field(default_factory=list)


@dataclass(frozen=True)
class Slot:
    """Stands for `node.inputs[index]` among a call's arguments."""

    index: int


@dataclass(frozen=True)
class Edit:
    """How a node's layer differs from the source's: new config entries, and all its weights."""

    config: dict[str, Any]
    groups: dict[str, Group]


@dataclass(frozen=True)
class EnterTime:
    """Opens the body of a TimeDistributed layer: (batch, time, ...) -> (batch, ...)."""


@dataclass(frozen=True)
class LeaveTime:
    """Closes that body, and puts the time axis back."""

    wrapper: keras.layers.TimeDistributed


@dataclass(eq=False)
class Node:
    """One call of a layer or of a `keras.ops` operation. `order` is topological."""

    operation: Any
    path: str
    order: int
    args: Any
    kwargs: dict[str, Any]
    inputs: list[Value]
    outputs: list[Value] = field(default_factory=list)
    edit: Edit | None = None

    def arguments(self, tensors: Sequence[Any]) -> tuple[Any, dict[str, Any]]:
        """The call's arguments, with `tensors` in the place of its inputs."""
        args, kwargs = keras.tree.map_structure(
            lambda leaf: tensors[leaf.index] if isinstance(leaf, Slot) else leaf,
            (self.args, self.kwargs),
        )
        return args, kwargs

    def run(self, values: dict[Value, Any]) -> None:
        """Call the source's operation at inference, and add the results to `values`."""
        args, kwargs = self.arguments([values[value] for value in self.inputs])
        if isinstance(self.operation, keras.Layer) and kwargs.get("training") is None:
            # Called on their own, the Random* layers default to training.
            kwargs["training"] = False
        results = keras.tree.flatten(self.operation(*args, **kwargs))
        values.update(zip(self.outputs, results, strict=True))


@dataclass(eq=False)
class Graph:
    """`sink` is a node without an operation; its inputs are the model's outputs."""

    model: keras.Model
    inputs: list[Value]
    calls: dict[Node, None]  # an ordered set
    sink: Node

    def __iter__(self) -> Iterator[Node]:
        return iter(list(self.calls))

    def bypass(self, node: Node) -> None:
        """Remove a node with one output, and hand its first input to its consumers."""
        old, new = node.outputs[0], node.inputs[0]
        for value in node.inputs:
            value.uses.remove(node)
        for user in old.uses:
            user.inputs = [new if value is old else value for value in user.inputs]
        new.uses += old.uses
        del self.calls[node]

    def insert_before(self, user: Node, node: Node) -> None:
        nodes = list(self.calls)
        nodes.insert(nodes.index(user), node)
        self.calls = dict.fromkeys(nodes)
