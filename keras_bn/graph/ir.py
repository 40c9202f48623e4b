"""The intermediate representation. A node is one call, so shared layers need no special case."""

import enum
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import keras
import numpy as np
from numpy.typing import NDArray

Array = NDArray[np.floating[Any]]
Shape = tuple[int | None, ...]
# The weights of one projection by name, in Keras's order: {"kernel": ..., "bias": ...}.
Group = dict[str, Array]


@dataclass(eq=False)
class Value:
    """A tensor. `uses` has one entry for each argument that it is passed as.

    `masked` is False only where no Keras mask can be attached to it.
    """

    shape: Shape
    dtype: str
    producer: "Node | None" = None
    uses: list["Node"] = field(default_factory=list)
    masked: bool = False

    @property
    def readers(self) -> list["Node"]:
        """The uses that see its numbers, not only its shape."""
        return [
            node
            for node in self.uses
            if not (isinstance(node.operation, SingleOp) and node.operation.reads_only_shapes)
        ]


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


class SingleOp(keras.Layer):
    """A layer of ours that only wraps an op of the backend. It makes and keeps no mask."""

    reads_only_shapes = False

    def compute_mask(self, inputs: Any, previous_mask: Any) -> None:
        """Drop a mask as the op would, without Keras's warning."""


class Obstacle(enum.StrEnum):
    """Why a custom `call` cannot be read as a graph."""

    OPAQUE = "opaque"
    BRANCH = "branch"
    MASK = "mask"
    UNKNOWN_INPUTS = "unknown_inputs"


@dataclass(eq=False)
class Node:
    """One call of a layer or of a `keras.ops` operation. `order` is topological.

    `obstacle` is set on a custom layer that could not be replaced by the calls inside it.
    """

    operation: Any
    path: str
    order: int
    args: Any
    kwargs: dict[str, Any]
    inputs: list[Value]
    outputs: list[Value] = field(default_factory=list)
    edit: Edit | None = None
    obstacle: Obstacle | None = None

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


@dataclass(frozen=True)
class Ends:
    """A model's `keras.Input`s, the nesting of its outputs, and their names if they have any."""

    inputs: Any
    outputs: Any
    output_names: list[str]


@dataclass(eq=False)
class Graph:
    """`sink` is a node without an operation; its inputs are the model's outputs."""

    model: keras.Model
    ends: Ends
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

    def prune(self) -> None:
        """Remove the calls that no output depends on."""
        for node in reversed(list(self.calls)):
            if not any(value.uses for value in node.outputs):
                for value in node.inputs:
                    value.uses.remove(node)
                del self.calls[node]

    def insert(self, layer: keras.Layer, user: Node, index: int) -> Node:
        """Put a call of `layer` on input number `index` of `user`."""
        old = user.inputs[index]
        node = Node(layer, user.path, user.order, (Slot(0),), {}, [old])
        node.outputs = [Value(layer.compute_output_shape(old.shape), old.dtype, node, [user])]
        old.uses[old.uses.index(user)] = node
        user.inputs[index] = node.outputs[0]
        nodes = [*self.calls, self.sink]
        nodes.insert(nodes.index(user), node)
        for order, each in enumerate(nodes):
            each.order = order
        self.calls = dict.fromkeys(nodes[:-1])
        return node

    def replace(self, node: Node, like: Node) -> None:
        """Make `node` the call that `like` is, between the tensors that `node` already has."""
        node.operation, node.path, node.edit = like.operation, like.path, like.edit
        node.args, node.kwargs = like.args, like.kwargs

    def validate(self) -> None:
        """Raise `BrokenGraph` unless the order is topological and every link runs both ways."""
        readers: dict[Value, list[Node]] = {value: [] for value in self.inputs}
        order = -1
        for node in [*self.calls, self.sink]:
            if node.order <= order:
                raise BrokenGraph(f"{node.path!r} is out of order")
            order = node.order
            for value in node.inputs:
                if value not in readers:
                    raise BrokenGraph(f"{node.path!r} reads a tensor that nothing before it makes")
                readers[value].append(node)
            for value in node.outputs:
                if value.producer is not node:
                    raise BrokenGraph(f"an output of {node.path!r} names another producer")
                readers[value] = []
        for value, nodes in readers.items():
            if Counter(value.uses) != Counter(nodes):
                source = value.producer.path if value.producer else "an input"
                raise BrokenGraph(f"the readers of {source!r} are not those that it lists")


class BrokenGraph(Exception):
    """An edit left the graph inconsistent. This is a fault of keras-bn, never of the model."""


def channel_axis(node: Node) -> int:
    """The axis that holds the channels of the node's tensors: 1 or -1."""
    return 1 if getattr(node.operation, "data_format", None) == "channels_first" else -1


def descendants(
    values: Iterable[Value], past: Callable[[Node], bool] = lambda _: True
) -> Iterator[Node]:
    """The nodes after `values`, nearest first. The walk goes on only `past` some of them."""
    queue = list(dict.fromkeys(user for value in values for user in value.uses))
    seen = set(queue)
    for node in queue:
        yield node
        for value in node.outputs if past(node) else ():
            for user in value.uses:
                if user not in seen:
                    seen.add(user)
                    queue.append(user)
