"""Read a model into the IR, with nested models inlined."""

import contextlib
import functools
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import keras
from keras import tree

from ..layer import BN_TYPES
from .ir import Ends, EnterTime, Graph, LeaveTime, Node, Obstacle, SingleOp, Slot, Value
from .masks import may_be_masked
from .stand_ins import standing_in
from .structure import (
    batch_norms,
    building,
    call_parameters,
    has_graph,
    input_structure,
    is_standard,
    maker,
    output_names,
    replay,
)
from .tracing import Unreadable, trace


def read(
    model: keras.Model, *, open_time_distributed: bool = True, open_blocks: bool = False
) -> Graph:
    """The graph of a model for which `has_graph` holds.

    Args:
        model: The model, which is not changed.
        open_time_distributed: Whether the layer inside a TimeDistributed gets calls of its own.
        open_blocks: Whether a custom layer with a BN in it is replaced by the calls that its
            `call` makes at inference.
    """
    reader = _Reader(open_time_distributed, open_blocks)
    inputs = [Value(tuple(x.shape), x.dtype) for x in model.inputs]
    with building(0):
        outputs = reader.body(model, inputs, "")
    ends = Ends(input_structure(model), outputs, output_names(model))
    return reader.graph(model, ends, inputs, outputs)


def read_subclass(model: keras.Model, inputs: Any) -> Graph:
    """The graph of what the model's own `call` does at inference on these `keras.Input`s.

    Raises:
        Unreadable: If no graph says the same.
    """
    reader = _Reader(open_time_distributed=True, open_blocks=True)
    values = tree.map_structure(lambda x: Value(tuple(x.shape), x.dtype), inputs)
    with building(0):
        outputs = reader.block(model, "", (values,), {})
    if isinstance(outputs, list | tuple) and len(outputs) == 1:
        # A Functional model would unwrap it, and `model(x)[0]` would become the first row.
        raise Unreadable(Obstacle.OPAQUE)
    declared = len(getattr(model, "outputs", None) or ()) == len(tree.flatten(outputs))
    ends = Ends(inputs, outputs, output_names(model) if declared else [])
    return reader.graph(model, ends, tree.flatten(values), outputs)


class _Reader:
    def __init__(self, open_time_distributed: bool, open_blocks: bool) -> None:
        self.open_time_distributed, self.open_blocks = open_time_distributed, open_blocks
        self.calls: dict[Node, None] = {}
        # What Keras would hand to a call that does not set `training` itself.
        self.training: bool | None = None
        self.depth_in_blocks = 0

    def graph(self, model: keras.Model, ends: Ends, inputs: list[Value], outputs: Any) -> Graph:
        sink = self.add(None, "output", [tree.flatten(outputs)], {})
        del self.calls[sink]
        graph = Graph(model, ends, inputs, self.calls, sink)
        if self.open_blocks:
            graph.prune()
        if any(node.kwargs.get("training") for node in graph):
            # A rebuilt model may run its calls in another order, so none may inherit its mode.
            for node in filter(lambda node: _takes_training(node.operation), graph):
                node.kwargs["training"] = bool(node.kwargs.get("training"))
        return graph

    def add(self, operation: Any, path: str, args: Any, kwargs: dict[str, Any]) -> Node:
        """Append a call whose arguments hold Values. It has no outputs yet."""
        inputs: list[Value] = []

        def to_slot(leaf: Any) -> Any:
            if not isinstance(leaf, Value):
                return leaf
            inputs.append(leaf)
            return Slot(len(inputs) - 1)

        args, kwargs = tree.map_structure(to_slot, (args, kwargs))
        node = Node(operation, path, len(self.calls), args, kwargs, inputs)
        for value in inputs:
            value.uses.append(node)
        self.calls[node] = None
        return node

    def body(self, model: keras.Model, inputs: list[Value], prefix: str) -> Any:
        """Append the calls inside `model`, and return its outputs."""
        return replay(model, inputs, functools.partial(self.call, prefix))

    def block(self, layer: keras.Layer, prefix: str, args: Any, kwargs: dict[str, Any]) -> Any:
        """Append the calls that the layer's own `call` makes, and return its outputs."""
        kwargs = kwargs | {"training": bool(self.training)}
        self.depth_in_blocks += 1
        try:
            return trace(layer, args, kwargs, functools.partial(self.call, prefix))
        finally:
            self.depth_in_blocks -= 1

    def call(self, prefix: str, operation: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Append a call, or the calls inside it, and return its outputs."""
        path = prefix + operation.name
        # The first parameter comes first, also where it was passed by keyword.
        if not args and isinstance(operation, keras.Layer):
            first = call_parameters(operation)[0]
            if first in kwargs:
                args = (kwargs.pop(first),)
        with self.mode(kwargs.get("training")):
            plain = all(tree.flatten(v) == [None] or k == "training" for k, v in kwargs.items())
            if plain and len(args) == 1:
                if has_graph(operation) and (inputs := self.enter(operation, args[0], path)):
                    outputs = self.body(operation, inputs, f"{path}/")
                    single = isinstance(outputs, list | tuple) and len(outputs) == 1
                    return outputs[0] if single else outputs
                if self.opens_steps(operation, args[0]):
                    return self.time_distributed(operation, path, args[0])
            if not self.opens_block(operation):
                return self.leaf(operation, path, args, kwargs)
            training = self.training
            try:
                return self.block(operation, f"{path}/", args, kwargs)
            except Unreadable as unreadable:
                self.training, obstacle = training, unreadable.obstacle
            return self.leaf(operation, path, args, kwargs, obstacle)

    @contextlib.contextmanager
    def mode(self, training: bool | None) -> Iterator[None]:
        outer = self.training
        if training is not None:
            self.training = training
        yield
        if self.training is not outer and not _training_lingers():
            self.training = outer

    def leaf(
        self,
        operation: Any,
        path: str,
        args: Any,
        kwargs: dict[str, Any],
        obstacle: Obstacle | None = None,
    ) -> Any:
        # Inlining removes the model that would have handed `training` down.
        if self.training is not None and _takes_training(operation):
            kwargs = kwargs | {"training": self.training}
        node = self.add(operation, path, args, kwargs)
        node.obstacle = obstacle

        def to_value(x: Any) -> Value:
            value = Value(tuple(getattr(x, "shape", ())), getattr(x, "dtype", ""), node)
            value.masked = may_be_masked(node, value)
            node.outputs.append(value)
            return value

        args, kwargs = node.arguments([symbol(value) for value in node.inputs])
        try:
            # Keras would list this call among the source layer's.
            with standing_in([(operation, {"_inbound_nodes": []})]):
                results = operation(*args, **kwargs)
        except Exception as error:
            if obstacle and self.depth_in_blocks:
                raise Unreadable(obstacle) from error
            raise
        return tree.pack_sequence_as(results, list(map(to_value, tree.flatten(results))))

    def opens_block(self, layer: Any) -> bool:
        """Inside a block every custom layer is opened: only the block knew how to make it."""
        if not self.open_blocks or not isinstance(layer, keras.Layer):
            return False
        if isinstance(layer, (*BN_TYPES, SingleOp)):
            return False
        custom = not is_standard(layer) or type(layer) is keras.layers.Lambda
        return custom and bool(self.depth_in_blocks or batch_norms(layer))

    def opens_steps(self, layer: Any, x: Any) -> bool:
        if not self.open_time_distributed or type(layer) is not keras.layers.TimeDistributed:
            return False
        # The layers of a block get no mask from the wrapper, but those of a model would.
        return isinstance(x, Value) and not (x.masked and self.opens_block(layer.layer))

    def enter(self, model: keras.Model, given: Any, path: str) -> list[Value] | None:
        """A nested model's inputs as it would convert them; None if it does more than cast."""
        values, expected = tree.flatten(given), input_structure(model)
        ranks = [len(v.shape) if isinstance(v, Value) else None for v in values]
        if ranks != [len(x.shape) for x in model.inputs]:
            return None
        keys = [[path for path, _ in tree.flatten_with_path(s)] for s in (given, expected)]
        if len(values) > 1 and keys[0] != keys[1]:
            return None
        return [self.cast(v, x.dtype, path) for v, x in zip(values, model.inputs, strict=True)]

    def cast(self, value: Value, dtype: str, path: str) -> Value:
        if value.dtype == dtype:
            return value
        if keras.backend.is_float_dtype(dtype):
            operation = cast_layer(value, dtype, f"{path.replace('/', '_')}_input")
        else:
            operation = maker(keras.ops.cast(symbol(value), dtype))
        node = self.add(operation, path, (value,), {})
        node.outputs = [Value(value.shape, dtype, node, masked=value.masked)]
        return node.outputs[0]

    def time_distributed(self, wrapper: Any, path: str, x: Value) -> Value:
        dtype = wrapper.compute_dtype if keras.backend.is_float_dtype(x.dtype) else x.dtype
        enter = self.add(EnterTime(), path, (x,), {})
        enter.outputs = [Value((x.shape[0], *x.shape[2:]), dtype, enter, masked=x.masked)]
        y = self.call(f"{path}/", wrapper.layer, enter.outputs[0])
        leave = self.add(LeaveTime(wrapper), path, (y,), {})
        shape, masked = (*x.shape[:2], *y.shape[1:]), x.masked and wrapper.supports_masking
        leave.outputs = [Value(shape, wrapper.compute_dtype, leave, masked=masked)]
        return leave.outputs[0]


def symbol(value: Value) -> keras.KerasTensor:
    """A new symbolic tensor like `value`."""
    return keras.KerasTensor(value.shape, value.dtype, name="symbol")


def cast_layer(value: Value, dtype: Any, name: str) -> keras.Layer:
    """A standard layer that only casts `value` to a float dtype or policy."""
    if keras.backend.is_float_dtype(value.dtype):
        return keras.layers.Activation("linear", dtype=dtype, name=name)
    return keras.layers.Rescaling(1.0, dtype=dtype, name=name)


def _takes_training(operation: Any) -> bool:
    """A custom layer passes `training` on to its own layers even if its `call` does not take it."""
    if isinstance(operation, SingleOp) or not isinstance(operation, keras.Layer):
        return False
    return "training" in call_parameters(operation) or not is_standard(operation)


@functools.cache
def _training_lingers() -> bool:
    """Whether this Keras hands one call's explicit `training` on to the calls after it."""
    modes = []

    class Inner(keras.Layer):
        def call(self, x: Any, training: bool | None = None) -> Any:
            modes.append(training)
            return x

    class Outer(keras.Layer):
        def call(self, x: Any) -> Any:
            return inner(inner(x, training=True))

    def probe() -> None:
        Outer(name="outer")(keras.ops.zeros(1), training=False)

    inner = Inner(name="inner")
    # Keras keeps the mode for each thread, and a call may be under way in this one.
    with ThreadPoolExecutor() as pool:
        pool.submit(probe).result()
    return bool(modes[-1])
