"""Move a stride up the graph, so that positions which nothing reads are not computed."""

import keras
from keras import layers

from ..folding.branches import is_sum
from ..folding.rules.step import current
from ..graph.ir import Edit, Graph, Node, Value, channel_axis
from ..graph.structure import is_operation
from .convolutions import pointwise, strides


def earlier_strides(graph: Graph) -> None:
    for node in graph:
        _stride_earlier(graph, node.outputs[0])


def _plain_conv(node: Node) -> bool:
    layer = node.operation
    if type(layer) is not layers.Conv2D or channel_axis(node) != -1 or layer.lora_enabled:
        return False
    return layer.dilation_rate == (1, 1) and not isinstance(layer.activation, keras.Layer)


def _set(node: Node, **config: object) -> None:
    edit = current(node)
    node.edit = Edit(edit.config | config, edit.groups)


def _stride_earlier(graph: Graph, value: Value) -> None:
    """Where only 1 x 1 convolutions with stride 2 read a tensor, compute only what they read.

    In a ResNet that drops three quarters of the last block of each stage.
    """
    readers = list(value.uses)
    if not readers or not all(_plain_conv(r) and pointwise(r, 2) for r in readers):
        return
    # The nodes that can work on every second position, and the inputs that must be thinned.
    inside: list[Node] = []
    thinned: list[tuple[Node, int]] = []
    stack = [value.producer]
    while stack:
        node = stack.pop()
        if node is None or not (_positionwise(node) or _can_stride(node)):
            return
        inside.append(node)
        for index, x in enumerate(node.inputs if _positionwise(node) else ()):
            source = x.producer
            if source and len(x.uses) == 1 and (_positionwise(source) or _can_stride(source)):
                stack.append(source)
            else:
                thinned.append((node, index))
    if not any(map(_plain_conv, inside)):
        return
    strided = [node for node in inside if not _positionwise(node)]
    for reader in readers:
        _set(reader, strides=(1, 1))
    for node, index in thinned:
        _insert(graph, node, index, layers.MaxPooling2D, pool_size=1, strides=2)
    for node in strided:
        if node.operation.padding == "same":
            sides = [((k - 1) // 2, k // 2) for k in node.operation.kernel_size]
            _insert(graph, node, 0, layers.ZeroPadding2D, padding=sides)
        _set(node, strides=(2, 2), padding="valid")
    for node in inside:
        batch, *sizes, channels = node.outputs[0].shape
        node.outputs[0].shape = (batch, *(size and (size + 1) // 2 for size in sizes), channels)


def _positionwise(node: Node) -> bool:
    kind = type(node.operation)
    if kind is layers.Activation:
        return node.operation.activation is keras.activations.relu
    if is_sum(node):
        return all(node.outputs[0].shape[1:])
    if kind is layers.ReLU or is_operation(node.operation, "Relu", "Relu6"):
        return True
    return _can_stride(node) and pointwise(node)


def _can_stride(node: Node) -> bool:
    simple = (keras.activations.linear, keras.activations.relu)
    return _plain_conv(node) and strides(node) == (1, 1) and node.operation.activation in simple


def _insert(graph: Graph, user: Node, index: int, kind: type, **options: object) -> None:
    name, dtype = f"{user.operation.name}_{kind.__name__.lower()}", user.inputs[index].dtype
    graph.insert(kind(name=name, data_format="channels_last", dtype=dtype, **options), user, index)
