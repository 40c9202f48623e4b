"""Read a Sequential or Functional model into the IR, with nested models inlined."""

from collections.abc import Callable
from typing import Any

import keras
from keras import tree

from .ir import EnterTime, Graph, LeaveTime, Node, Slot, Value
from .structure import building, call_parameters, has_graph, input_structure, is_standard

Visit = Callable[..., Any]


def read(model: keras.Model, *, open_time_distributed: bool = True) -> Graph:
    """The graph of a model for which `has_graph` holds."""
    reader = _Reader(open_time_distributed)
    inputs = [Value(tuple(x.shape), x.dtype) for x in model.inputs]
    outputs = reader.body(model, inputs, "", None)
    sink = reader.add(None, "output", [outputs], {}, [])
    del reader.calls[sink]
    return Graph(model, inputs, reader.calls, sink)


def replay(model: keras.Model, inputs: Any, visit: Visit) -> Any:
    """Run `visit(operation, *args, **kwargs)` for each call in a model; return the outputs."""
    if isinstance(model, keras.Sequential):
        for layer in model.layers:
            inputs = visit(layer, inputs)
        return inputs
    # The wrapper sheds the model's subclass and its compile state, which cloning would rebuild.
    with building(len(model.operations)):
        return keras.models.clone_model(
            keras.Model(model.input, model.output, name=model.name),
            input_tensors=inputs,
            clone_function=lambda layer: layer,
            call_function=visit,
        ).output


def symbol(value: Value) -> keras.KerasTensor:
    """A new symbolic tensor like `value`."""
    return keras.Input(batch_shape=value.shape, dtype=value.dtype)


class _Reader:
    def __init__(self, open_time_distributed: bool) -> None:
        self.open_time_distributed = open_time_distributed
        self.calls: dict[Node, None] = {}

    def add(self, operation: Any, path: str, args: Any, kwargs: Any, results: list[Any]) -> Node:
        """Append a call whose arguments hold Values, and whose outputs look like `results`."""
        inputs: list[Value] = []

        def to_slot(leaf: Any) -> Any:
            if not isinstance(leaf, Value):
                return leaf
            inputs.append(leaf)
            return Slot(len(inputs) - 1)

        # The first parameter comes first, also where it was passed by keyword.
        if not args and isinstance(operation, keras.Layer):
            first = call_parameters(operation)[0]
            if first in kwargs:
                args = (kwargs.pop(first),)
        args, kwargs = tree.map_structure(to_slot, args), tree.map_structure(to_slot, kwargs)
        node = Node(operation, path, len(self.calls), args, kwargs, inputs)
        node.outputs = [
            Value(tuple(getattr(x, "shape", ())), getattr(x, "dtype", ""), node) for x in results
        ]
        for value in inputs:
            value.uses.append(node)
        self.calls[node] = None
        return node

    def body(
        self, model: keras.Model, inputs: list[Value], prefix: str, training: bool | None
    ) -> list[Value]:
        """Append the calls inside `model`, and return its outputs."""
        symbols = [symbol(value) for value in inputs]
        # Holding the tensors keeps their ids from being used again.
        known = {id(x): (x, value) for x, value in zip(symbols, inputs, strict=True)}

        def to_value(leaf: Any) -> Any:
            return known[id(leaf)][1] if isinstance(leaf, keras.KerasTensor) else leaf

        def visit(operation: Any, *args: Any, **kwargs: Any) -> Any:
            result = operation(*args, **kwargs)
            args, kwargs = tree.map_structure(to_value, (args, kwargs))
            results = tree.flatten(result)
            outputs = self.call(operation, prefix, args, kwargs, results, training)
            known.update((id(x), (x, value)) for x, value in zip(results, outputs, strict=True))
            return result

        with building(len(model.layers)):
            result = replay(model, tree.pack_sequence_as(input_structure(model), symbols), visit)
        return [to_value(x) for x in tree.flatten(result)]

    def call(
        self,
        operation: Any,
        prefix: str,
        args: Any,
        kwargs: dict[str, Any],
        results: list[Any],
        training: bool | None,
    ) -> list[Value]:
        path = prefix + operation.name
        if kwargs.get("training") is not None:
            training = kwargs["training"]
        plain = all(tree.flatten(v) == [None] or k == "training" for k, v in kwargs.items())
        if plain and len(args) == 1:
            if has_graph(operation) and (inputs := self.enter(operation, args[0], path)):
                return self.body(operation, inputs, f"{path}/", training)
            wrapper = type(operation) is keras.layers.TimeDistributed
            if wrapper and self.open_time_distributed and isinstance(args[0], Value):
                return self.time_distributed(operation, path, args[0], results, training)
        # Inlining removes the model that would have handed `training` down.
        # A custom layer passes it on to its own layers even if its `call` does not take it.
        listens = "training" in call_parameters(operation) or not is_standard(operation)
        if training is not None and listens and isinstance(operation, keras.Layer):
            kwargs["training"] = training
        return self.add(operation, path, args, kwargs, results).outputs

    def enter(self, model: keras.Model, given: Any, path: str) -> list[Value] | None:
        """A nested model's inputs as it would convert them; None if it does more than cast."""
        values, expected = tree.flatten(given), input_structure(model)
        if [getattr(v, "shape", None) and len(v.shape) for v in values] != [
            len(x.shape) for x in model.inputs
        ]:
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
            x = symbol(value)
            operation = keras.Model(x, keras.ops.cast(x, dtype)).operations[-1]
        return self.add(operation, path, (value,), {}, [Value(value.shape, dtype)]).outputs[0]

    def time_distributed(
        self, wrapper: Any, path: str, x: Value, results: list[Any], training: bool | None
    ) -> list[Value]:
        dtype = wrapper.compute_dtype if keras.backend.is_float_dtype(x.dtype) else x.dtype
        step = Value((x.shape[0], *x.shape[2:]), dtype)
        (step,) = self.add(EnterTime(), path, (x,), {}, [step]).outputs
        inner = [wrapper.layer(symbol(step))]
        outputs = self.call(wrapper.layer, f"{path}/", (step,), {}, inner, training)
        return self.add(LeaveTime(wrapper), path, tuple(outputs), {}, results).outputs


def cast_layer(value: Value, dtype: Any, name: str) -> keras.Layer:
    """A standard layer that only casts `value` to a float dtype or policy."""
    if keras.backend.is_float_dtype(value.dtype):
        return keras.layers.Activation("linear", dtype=dtype, name=name)
    return keras.layers.Rescaling(1.0, dtype=dtype, name=name)
