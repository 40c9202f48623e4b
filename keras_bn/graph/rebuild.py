"""Replay the IR as a new model of standard layers that shares no weights with its source."""

from typing import Any

import keras
import numpy as np
from keras import tree

from ..layer import BN_TYPES
from .copying import Copier
from .ir import Edit, EnterTime, Graph, LeaveTime, Node, Value
from .remaking import edited, retyped
from .structure import building, maker, new_inputs


def rebuild(graph: Graph) -> tuple[keras.Model, list[str]]:
    """The new model, and the paths of layers whose weights could not be copied and are shared."""
    with building(len(graph.calls)):
        builder = _Builder(graph)
        return builder.model(), builder.copier.shared(graph.model)


def _input(value: Value) -> keras.KerasTensor:
    return keras.Input(batch_shape=value.shape, dtype=value.dtype)


def _weights(edit: Edit | None) -> list[Any]:
    return [w for group in edit.groups.values() for w in group.values()] if edit else []


class _Builder:
    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.inputs = new_inputs(graph.ends.inputs)
        self.tensors: dict[Value, Any] = dict(
            zip(graph.inputs, tree.flatten(self.inputs), strict=True)
        )
        self.copier = Copier()
        self.copies: dict[int, list[tuple[Edit | None, Any]]] = {}
        # The calls made so far, as (layer, whether it fits a Sequential), for each open model.
        self.scopes: list[list[tuple[Any, bool]]] = [[]]
        self.entries: list[Node] = []
        # The name of the layer that made each tensor, by the tensor's id.
        self.maker = {id(x): maker(x).name for x in self.tensors.values()}
        self.output_names = graph.ends.output_names
        self.taken = {*self.maker.values(), *self.output_names}
        # An output keeps its name: on its own layer if that is still last, else on an Identity.
        self.owners = {
            name: value.producer
            for name, value in zip(self.output_names, graph.sink.inputs, strict=False)
            if value.producer and value.producer.path == name
        }

    def model(self) -> keras.Model:
        for node in self.graph:
            self.emit(node)
        source = self.graph.model
        outputs = self.named_outputs()
        layers = self.scopes[0]
        nested = tree.is_nested(self.inputs) or tree.is_nested(self.graph.ends.outputs)
        if isinstance(source, keras.Sequential) and not nested and all(fits for _, fits in layers):
            model = keras.Sequential(name=source.name)
            model.dtype_policy = source.dtype_policy
            for layer in (self.inputs, *(layer for layer, _ in layers)):
                model.add(layer, rebuild=False)
            model.build(self.inputs.shape)
            return model
        structure = tree.pack_sequence_as(self.graph.ends.outputs, outputs)
        return keras.Model(self.inputs, structure, name=source.name)

    def named_outputs(self) -> list[Any]:
        if not self.output_names:
            return [self.tensors[value] for value in self.graph.sink.inputs]
        outputs, labels = [], {}
        for name, value in zip(self.output_names, self.graph.sink.inputs, strict=True):
            x = self.tensors[value]
            if self.maker.get(id(x)) != name:
                if name not in labels:
                    labels[name] = keras.layers.Identity(name=name, dtype=x.dtype, autocast=False)
                x = labels[name](x)
                self.scopes[0].append((labels[name], len(self.output_names) == 1))
            outputs.append(x)
        return outputs

    def name(self, node: Node, wish: str) -> str:
        """`wish`, unless inlining or an edit of a shared layer has made it ambiguous."""
        owner = self.owners.get(wish)
        if owner and owner.operation is node.operation and _same(owner.edit, node.edit):
            del self.owners[wish]
            return wish
        name, count = wish, 1
        while name in self.taken:
            count += 1
            name = f"{node.path.replace('/', '_')}_{count}"
        self.taken.add(name)
        return name

    def emit(self, node: Node) -> None:
        if isinstance(node.operation, EnterTime):
            self.tensors[node.outputs[0]] = _input(node.outputs[0])
            self.scopes.append([])
            self.entries.append(node)
            return
        args, kwargs = node.arguments([self.tensors[value] for value in node.inputs])
        if isinstance(node.operation, LeaveTime):
            layer, result = self.close_time(node, args[0])
        else:
            layer, result = self.call(node, args, kwargs)
        results = tree.flatten(result)
        self.tensors.update(zip(node.outputs, results, strict=True))
        if layer is not None:
            self.maker.update((id(x), layer.name) for x in results)
            single = len(node.inputs) == len(results) == 1 and len(node.inputs[0].uses) == 1
            plain = single and isinstance(layer, keras.Layer) and not kwargs and len(args) == 1
            self.scopes[-1].append((layer, plain and not tree.is_nested(args[0])))

    def close_time(self, node: Node, y: Any) -> tuple[Any, Any]:
        entry, body, wrapper = self.entries.pop(), self.scopes.pop(), node.operation.wrapper
        outer = self.tensors[entry.inputs[0]]
        if not body:
            # Even around nothing, the wrapper casts its input and may drop its mask.
            if outer.dtype == y.dtype and entry.inputs[0].masked == node.outputs[0].masked:
                return None, outer
            inner = keras.layers.Identity(name=wrapper.layer.name, dtype=wrapper.dtype_policy)
        elif len(body) == 1 and body[0][1] and not isinstance(wrapper.layer, keras.Model):
            inner = body[0][0]
        else:
            inner = keras.Model(self.tensors[entry.outputs[0]], y, name=wrapper.layer.name)
        name = self.name(node, wrapper.name)
        layer = keras.layers.TimeDistributed(inner, name=name, dtype=wrapper.dtype_policy)
        layer.supports_masking = wrapper.supports_masking
        return layer, layer(outer)

    def call(self, node: Node, args: Any, kwargs: dict[str, Any]) -> tuple[Any, Any]:
        source = node.operation
        versions = self.copies.setdefault(id(source), [])
        for edit, layer in versions:
            if _same(edit, node.edit):
                return layer, layer(*args, **kwargs)
        name = self.name(node, source.name)
        layer = self.layer(node, name)
        if layer.name != name:
            return self.enclosed(node, name)
        versions.append((node.edit, layer))
        return layer, layer(*args, **kwargs)

    def layer(self, node: Node, name: str) -> keras.Operation:
        """The node's new operation. A layer that cannot be copied is the source's own."""
        source = node.operation
        if not isinstance(source, keras.Layer):
            return type(source).from_config(source.get_config() | {"name": name})
        if type(source) in BN_TYPES:
            source = retyped(source, keras.layers.BatchNormalization, name)
            return edited(source, node, name) if node.edit else source
        if node.edit:
            return edited(source, node, name)
        copy = self.copier.copy(source)
        if copy is not source:
            copy.name = name
        return copy

    def enclosed(self, node: Node, name: str) -> tuple[Any, Any]:
        """Call the source's own layer, whose name is taken, inside a model of its own."""
        inputs = [_input(value) for value in node.inputs]
        args, kwargs = node.arguments(inputs)
        single = len(inputs) == 1
        outputs = node.operation(*args, **kwargs)
        wrapper = keras.Model(inputs[0] if single else inputs, outputs, name=name)
        tensors = [self.tensors[value] for value in node.inputs]
        return wrapper, wrapper(tensors[0] if single else tensors)


def _same(a: Edit | None, b: Edit | None) -> bool:
    """Calls of one layer stay shared if they were edited alike."""
    if a and b and a.config != b.config:
        return False
    left, right = _weights(a), _weights(b)
    return len(left) == len(right) and all(map(np.array_equal, left, right))
